#!/usr/bin/env bash
# Installs the real, unedited Megatron-Bridge for tests on a CPU. Usage: install.sh VENV
set -euo pipefail
venv=$1
here=$(cd "$(dirname "$0")" && pwd)
"${PYTHON:-python3}" -m venv "$venv"
pip=("$venv/bin/python" -m pip install --quiet --no-compile)
site=$("$venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')

"$here/../install_torch.sh" "$venv"
# The third line is for Energon, which Bridge's recipes import.
"${pip[@]}" triton==3.9.0 transformers==5.23.0 diffusers==0.43.0 datasets==5.2.0 nvidia-modelopt==0.49.0 \
  hydra-core==1.3.8 einops==0.8.2 tensorboard==2.22.0 hypothesis pytest \
  braceexpand==0.1.7 filetype==1.2.0 multi-storage-client==1.7.0 rapidyaml==0.15.2 webdataset==1.0.2 \
  --editable "$here/../..[all]"
# Bridge asks for Python 3.12 and for GPU-only packages; the shim makes up for both.
"${pip[@]}" --no-deps --ignore-requires-python --only-binary :all: --python-version 3.12 --upgrade --target "$site" \
  megatron-core==0.21.0 megatron-bridge==0.8.0 megatron-energon==7.4.1
cp "$here/shim.py" "$site/bridge_cpu_shim.py"
echo 'import bridge_cpu_shim' >"$site/bridge_cpu_shim.pth"

# A smoke test that also writes bytecode for just the modules in use. Bridge logs a harmless traceback here.
WANDB_MODE=disabled PYTHONDONTWRITEBYTECODE= "$venv/bin/python" -W ignore \
  -c 'import megatron.bridge.training.pretrain, megatron.bridge.recipes' 2>"$venv/import.log" ||
  { cat "$venv/import.log" >&2; exit 1; }
