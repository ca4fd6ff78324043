# The recipe of docs/tutorial.md. The data is generated from model-written templates.
tokenizer: bytes
max_length: 512
validation: 0.1
multiple_of: 4
sources:
  - {name: sums, path: data/sums.jsonl, epochs: 2}
  - {name: spelling, path: data/spelling.jsonl, epochs: 3}
