# For dpo.py. Paths are relative to this file. The data is generated from model-written templates.
task: preference
tokenizer: bytes # Built in. For training, name your model's.
max_length: 2048
sources:
  - {path: data/sum-pairs.jsonl}
