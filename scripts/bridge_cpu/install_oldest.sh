#!/usr/bin/env bash
# Installs the oldest supported Megatron-Bridge into VENV/oldest, to be put before VENV's own on PYTHONPATH.
# Usage: install_oldest.sh VENV, after install.sh.
set -euo pipefail
venv=$1
pip=("$venv/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts --only-binary :all:)
rm -rf "$venv/oldest"

# This release imports Energon whether or not it is used, and Energon these.
"${pip[@]}" --target "$venv/oldest" braceexpand==0.1.7 filetype==1.2.0 multi-storage-client==1.7.0 rapidyaml==0.15.2
rm -rf "$venv/oldest/bin"
"${pip[@]}" --target "$venv/oldest" --no-deps --ignore-requires-python --python-version 3.12 \
  megatron-bridge==0.6.0 megatron-core==0.19.0 megatron-energon==7.4.1 webdataset==1.0.2
