"""What a collator can tell of the libraries around it. In a plain Trainer it is all of packplan that runs."""

import sys
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import get_worker_info

from packing.core.callers import calling_instance

CONTEXT_PARALLEL = (
    "accelerate's context parallelism drops the attention mask, so the samples of a pack would see each other. "
    "Set cp_size=1, or train with Megatron-Bridge, whose context parallelism keeps them apart."
)
DATA_PARALLEL = (
    "one process with several GPUs makes Trainer use DataParallel, which cuts a packed row's offsets apart, so that "
    "flash attention goes wrong. Start a process for each GPU with torchrun, or show one with CUDA_VISIBLE_DEVICES."
)
WEIGHING_TRAINERS: weakref.WeakSet[Any] = weakref.WeakSet()


def check_rows_stay_whole() -> None:
    """Refuses what would cut a packed row apart."""
    module = sys.modules.get("accelerate.state")
    state = module.AcceleratorState._shared_state if module else {}
    if getattr(state.get("parallelism_config"), "cp_enabled", False):
        raise ValueError(CONTEXT_PARALLEL)
    if (trainer := _calling_trainer()) is not None and trainer.args.n_gpu > 1:
        raise ValueError(DATA_PARALLEL)


def check_trainer_loss(batch: Mapping[str, Any]) -> None:
    """Refuses a batch that Trainer's own loss would learn wrongly."""
    if not batch.keys() & {"loss_weights", "sample_index"} or (trainer := _calling_trainer()) is None:
        return
    libraries = {method.__module__.partition(".")[0] for method in (trainer.compute_loss, trainer.training_step)}
    if not libraries <= {"transformers", "trl"}:
        return
    name = type(trainer).__name__
    if "loss_weights" in batch:
        raise ValueError(f"the batch has loss_weights, which {name} would ignore; train with PackTrainer.")
    if trainer.compute_loss_func is None and (batch["sample_index"].diff() == 0).any():
        raise ValueError(
            f"a sample has several sequences, as a preference pair does, and {name} would teach the model all of them, "
            "the rejected too; override compute_loss, with sequence_logprobs."
        )


def _calling_trainer() -> Any:
    """A forked worker keeps the call stack of the Trainer that started it. Lightning's class has the same name."""
    module = sys.modules.get("transformers.trainer")
    return trainer if module and isinstance(trainer := calling_instance("Trainer"), module.Trainer) else None


def to_device(tensor: torch.Tensor, device: torch.device | str | int | None) -> torch.Tensor:
    if device is None:
        return tensor
    if get_worker_info() is not None and (isinstance(device, int) or torch.device(device).type != "cpu"):
        warnings.warn(
            f"a DataLoader worker cannot safely use device {str(device)!r}, so its batches stay on the CPU; "
            "move them in the training loop.",
            stacklevel=2,
        )
        return tensor
    return tensor.to(device)
