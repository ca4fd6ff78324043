# Paths are relative to this file. The data is generated from model-written templates.
tokenizer: bytes # Built in. For training, name your model's, such as HuggingFaceTB/SmolLM2-135M-Instruct.
max_length: 512
image_tokens: 16
image_size: 32
limits: {images: 2}
sources:
  - {name: sums, path: data/sums.jsonl, epochs: 2, validation: 0.1}
  - {name: spelling, path: data/spelling.jsonl, epochs: 1.5}
  - {name: shapes, path: data/shapes/metadata.csv, epochs: 3}
