"""Samples in, tensors out. Nothing here knows of plans."""

from packing.collate.next_token import pack_samples
from packing.collate.pack_collator import PackCollator

__all__ = ["PackCollator", "pack_samples"]
