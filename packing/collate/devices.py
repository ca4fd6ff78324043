"""Where batches go: the last step of a collate function that was given a device, and a trap among GPUs."""

import os
import sys
import warnings

import torch
from torch.utils.data import get_worker_info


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


DATA_PARALLEL = (
    "one process with several GPUs makes Trainer use DataParallel, which cuts a packed row's offsets apart, so that "
    "flash attention goes wrong. Start a process for each GPU with torchrun, or show one with CUDA_VISIBLE_DEVICES."
)


def warn_of_data_parallel() -> None:
    """Only a warning: a collator cannot see the Trainer, which spares a model that is spread over the GPUs."""
    if "transformers.trainer" in sys.modules and "LOCAL_RANK" not in os.environ and torch.cuda.device_count() > 1:
        warnings.warn(f"unless the model is spread with device_map, {DATA_PARALLEL}", stacklevel=2)
