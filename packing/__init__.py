"""Mix training datasets on a seeded schedule, pack their samples whole, and serve the packs by index."""

import importlib
from typing import TYPE_CHECKING, Any

from packing.shadowing import check_samplers_is_ours

check_samplers_is_ours()

if TYPE_CHECKING:
    from packing.algorithms import pack_lengths as pack_lengths
    from packing.batch_sampler import PackBatchSampler as PackBatchSampler
    from packing.collate import InputProcessor as InputProcessor
    from packing.collate import PackCollator as PackCollator
    from packing.collate import WeightedLossTrainer as WeightedLossTrainer
    from packing.collate import check_isolation as check_isolation
    from packing.collate import custom_collate_fn as custom_collate_fn
    from packing.collate import pack_samples as pack_samples
    from packing.collate import trainer_arguments as trainer_arguments
    from packing.collate import weighted_loss as weighted_loss
    from packing.dataset import MixedPackedDataloader as MixedPackedDataloader
    from packing.plan import PackingResult as PackingResult
    from packing.plan import PackPlan as PackPlan
    from packing.plan import build_plan as build_plan
    from packing.plan import pack as pack
    from packing.samples import NextTokenSample as NextTokenSample
    from samplers import epochs_for as epochs_for

# Names load on first use, so that the command and stored plans do without torch.
_HOMES = {
    "InputProcessor": "packing.collate",
    "MixedPackedDataloader": "packing.dataset",
    "NextTokenSample": "packing.samples",
    "PackBatchSampler": "packing.batch_sampler",
    "PackCollator": "packing.collate",
    "PackPlan": "packing.plan",
    "PackingResult": "packing.plan",
    "WeightedLossTrainer": "packing.collate",
    "build_plan": "packing.plan",
    "check_isolation": "packing.collate",
    "custom_collate_fn": "packing.collate",
    "epochs_for": "samplers",
    "pack": "packing.plan",
    "pack_lengths": "packing.algorithms",
    "pack_samples": "packing.collate",
    "trainer_arguments": "packing.collate",
    "weighted_loss": "packing.collate",
}
__all__ = sorted(_HOMES.keys() - {"WeightedLossTrainer"})  # That one needs an extra.


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
