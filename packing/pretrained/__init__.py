"""A model's tokenizer and processor: loading them, what is known of them, and one interface to encode with."""
