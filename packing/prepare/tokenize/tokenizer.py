# MOVED
# ruff: noqa
from packing.prepare.tokenize import ENCODING_VERSION
from packing.pretrained.facts import CHATML, TokenizerFacts
from packing.pretrained.tokenizers import BYTES, TOKENIZER_FILE, vocabulary_digest
