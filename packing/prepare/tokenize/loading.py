# MOVED
# ruff: noqa
from packing.pretrained.loading import load_tokenizer, model_file, saved_copy
