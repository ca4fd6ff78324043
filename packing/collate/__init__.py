"""Samples in, tensors out. Nothing here knows of plans."""

from typing import TYPE_CHECKING, Any

from packing.collate.input_processor import InputProcessor
from packing.collate.isolation import check_isolation
from packing.collate.loss import weighted_loss
from packing.collate.next_token import pack_samples
from packing.collate.pack_collator import PackCollator
from packing.collate.padded import custom_collate_fn
from packing.collate.plan_order import trainer_arguments

if TYPE_CHECKING:
    from packing.collate.weighted_trainer import WeightedLossTrainer as WeightedLossTrainer

__all__ = [
    "InputProcessor",
    "PackCollator",
    "check_isolation",
    "custom_collate_fn",
    "pack_samples",
    "trainer_arguments",
    "weighted_loss",
]


def __getattr__(name: str) -> Any:
    if name != "WeightedLossTrainer":  # It needs transformers, so it loads on first use.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from packing.collate.weighted_trainer import WeightedLossTrainer

    return WeightedLossTrainer
