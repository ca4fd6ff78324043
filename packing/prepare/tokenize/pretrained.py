# MOVED
# ruff: noqa
from packing.prepare.tokenize.learning import backend_file, check_tokenizer_files, tokenizer_facts, tokenizer_files
from packing.pretrained.tokenizers import open_tokenizer
