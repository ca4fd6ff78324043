#!/usr/bin/env bash
# Installs torch into a virtual environment, as the CPU build where there is one.
# Usage: install_torch.sh VENV [PIP OPTIONS]
set -euo pipefail
install=("$1/bin/python" -m pip install --quiet "${@:2}")
release=2.13.0
"${install[@]}" "torch==$release+cpu" 2>/dev/null ||
  "${install[@]}" --retries 0 --timeout 15 --index-url https://download.pytorch.org/whl/cpu "torch==$release" ||
  "${install[@]}" "torch==$release"
