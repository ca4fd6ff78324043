"""Samples in, tensors out. Nothing here knows of plans."""

from typing import TYPE_CHECKING

from packing.collate.input_processor import InputProcessor
from packing.collate.next_token import pack_samples
from packing.collate.pack_collator import PackCollator
from packing.collate.padded import custom_collate_fn
from packing.collate.unpacking import sequence_logprobs, unpack
from packing.core.lazy import lazy_names

if TYPE_CHECKING:
    from packing.train.isolation import check_isolation as check_isolation
    from packing.train.loss import weighted_loss as weighted_loss
    from packing.train.plan_order import trainer_arguments as trainer_arguments
    from packing.train.weighted_trainer import WeightedLossTrainer as WeightedLossTrainer

__all__ = [
    "InputProcessor",
    "PackCollator",
    "check_isolation",
    "custom_collate_fn",
    "pack_samples",
    "sequence_logprobs",
    "trainer_arguments",
    "unpack",
    "weighted_loss",
]

# Released under this path too, so they stay here as aliases.
_FROM_TRAIN = ("WeightedLossTrainer", "check_isolation", "trainer_arguments", "weighted_loss")
__getattr__, __dir__ = lazy_names(__name__, dict.fromkeys(_FROM_TRAIN, "packing"))
