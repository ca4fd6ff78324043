"""What a collator can tell of the libraries around it. In a plain Trainer it is all of packplan that runs."""

import re
import sys
import warnings
import weakref
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from typing import Any

# The first release whose sdpa and eager attention take restarting positions for boundaries.
_FIRST_SAFE = (4, 53, 1)
CONTEXT_PARALLEL = (
    "accelerate's context parallelism drops the attention mask, so the samples of a pack would see each other. "
    "Set cp_size=1, or train with Megatron-Bridge, whose context parallelism keeps them apart."
)
# The live trainers whose loss reads `loss_weights`.
WEIGHING_TRAINERS: weakref.WeakSet[Any] = weakref.WeakSet()


def check_trainer(batch: Mapping[str, Any]) -> None:
    """Looks at the state that accelerate shares within a process."""
    module = sys.modules.get("accelerate.state")
    state = module.AcceleratorState._shared_state if module else {}
    if getattr(state.get("parallelism_config"), "cp_enabled", False):
        raise ValueError(CONTEXT_PARALLEL)
    if "loss_weights" in batch and state and "transformers.trainer" in sys.modules and not WEIGHING_TRAINERS:
        warnings.warn(
            "the batch has loss_weights, which Trainer and a model's own loss ignore; "
            "train with PackTrainer, or compute the loss with weighted_loss.",
            stacklevel=3,
        )


def check_transformers_keeps_samples_apart() -> None:
    version = getattr(sys.modules.get("transformers"), "__version__", None) or _installed()
    if version is not None and tuple(map(int, re.findall(r"\d+", version)[:3])) < _FIRST_SAFE:
        raise ValueError(
            f"transformers {version} ignores the boundaries in a packed row unless the model has flash attention, so "
            'the samples would see each other. Upgrade it (pip install -U "transformers>=5.6"), or collate with '
            "PackCollator(block_mask=True)."
        )


@cache
def _installed() -> str | None:
    try:
        return metadata.version("transformers")
    except metadata.PackageNotFoundError:
        return None
