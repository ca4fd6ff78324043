"""Samples in, tensors out. Nothing here knows of plans."""

from packing.collate.input_processor import InputProcessor
from packing.collate.next_token import pack_samples
from packing.collate.pack_collator import PackCollator
from packing.collate.padded import custom_collate_fn
from packing.collate.unpacking import sequence_logprobs, unpack

__all__ = [
    "InputProcessor",
    "PackCollator",
    "custom_collate_fn",
    "pack_samples",
    "sequence_logprobs",
    "unpack",
]
