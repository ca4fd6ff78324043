#!/usr/bin/env bash
# Makes an environment in which LLaMA-Factory or Axolotl trains on a CPU, without packplan.
# Usage: install_trainer.sh llama-factory|axolotl VENV
# Each goes in without its own list of dependencies, which would bring CUDA and a web interface.
set -euo pipefail
"${PYTHON:-python3}" -m venv "$2"
"$(dirname "$0")/install_torch.sh" "$2" --no-compile
install=("$2/bin/python" -m pip install --quiet --no-compile)
case "$1" in
llama-factory)
  "${install[@]}" accelerate==1.11.0 av==16.0.0 datasets==4.0.0 peft==0.18.1 transformers==5.6.0 trl==0.24.0 \
    einops fire matplotlib omegaconf pillow protobuf pydantic scipy sentencepiece 'tyro<0.9'
  "${install[@]}" --no-deps llamafactory==0.9.5 torchaudio
  # It imports torchaudio, whose compiled part needs CUDA. Without that part torchaudio imports, and text needs no more.
  rm "$2"/lib/python*/site-packages/torchaudio/lib/*.so
  ;;
axolotl)
  "${install[@]}" accelerate==1.13.0 datasets==4.8.4 huggingface_hub==1.17.0 peft==0.20.0 transformers==5.16.1 \
    trl==1.9.0 evaluate==0.4.1 mistral-common==1.11.5 nvidia-ml-py==12.560.30 posthog==6.7.11 pydantic==2.12.5 \
    addict art colorama einops fastcore fire numba pillow python-dotenv requests scipy wandb
  "${install[@]}" --no-deps axolotl==0.19.0 axolotl-contribs-lgpl==0.0.7 axolotl-contribs-mit==0.0.6 \
    bitsandbytes==0.50.2 optimum==1.16.2 torchao==0.17.0 triton
  ;;
*) echo "There is no trainer $1; give llama-factory or axolotl." >&2 && exit 2 ;;
esac
