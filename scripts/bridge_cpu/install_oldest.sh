#!/usr/bin/env bash
# Installs the oldest supported Megatron-Bridge into VENV/oldest, to be put before VENV's own on PYTHONPATH.
# Usage: install_oldest.sh VENV, after install.sh.
set -euo pipefail
venv=$1
pip=("$venv/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts --only-binary :all:)
rm -rf "$venv/oldest"

"${pip[@]}" --target "$venv/oldest" --no-deps --ignore-requires-python --python-version 3.12 \
  megatron-bridge==0.6.0 megatron-core==0.19.0
