"""Samples in, tensors out. Nothing here knows of plans."""

from packing.collate.collator import Collator
from packing.collate.input_processor import InputProcessor
from packing.collate.next_token import pack_samples
from packing.collate.padded import custom_collate_fn
from packing.collate.unpacking import sequence_logprobs, unpack

__all__ = [
    "Collator",
    "InputProcessor",
    "custom_collate_fn",
    "pack_samples",
    "sequence_logprobs",
    "unpack",
]
