"""Where batches go: the last step of a collate function that was given a device."""

import warnings

import torch
from torch.utils.data import get_worker_info

from packing.collate.guards import DATA_PARALLEL as DATA_PARALLEL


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
