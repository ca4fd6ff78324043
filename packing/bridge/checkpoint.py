"""What a Bridge checkpoint says about the data that it was trained on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from megatron.bridge.training.utils.checkpoint_utils import (
    CONFIG_FILE,
    TRACKER_PREFIX,
    get_checkpoint_name,
    get_checkpoint_tracker_filename,
    get_checkpoint_train_state_filename,
    is_checkpoint_iteration_directory,
)
from megatron.core.msc_utils import MultiStorageClientFeature


@dataclass(frozen=True)
class Checkpoint:
    plan_identity: Any = None
    consumed_train_samples: int = 0
    consumed_valid_samples: int = 0
    stand_ins: int = 0  # Those among the consumed training samples.

    @property
    def consumed_packs(self) -> int:
        return self.consumed_train_samples - self.stand_ins


def read_checkpoint(resume_from: str | None, allow_changed_data: bool) -> Checkpoint:
    """Bridge's own readers are collectives, and cache for good."""
    load = str(Path(resume_from).expanduser()) if resume_from and resume_from.startswith("~") else resume_from
    if load is None or (folder := _iteration_folder(load)) is None:
        return Checkpoint()
    path = _path(folder) / CONFIG_FILE
    try:
        config = yaml.safe_load(path.read_bytes()) if path.exists() else {}
        provider = config.get("dataset") or {}
        identity, stand_ins = provider.get("plan_identity"), provider.get("stand_ins")
    except (yaml.YAMLError, AttributeError) as error:
        raise ValueError(f"{path} is damaged ({error}); resume from an earlier checkpoint.") from error
    state = _train_state(get_checkpoint_train_state_filename(folder))
    train, valid = (int(state.get(f"consumed_{split}_samples", 0)) for split in ("train", "valid"))
    if identity is None and train and not allow_changed_data:
        raise ValueError(
            f"the checkpoint {folder} was trained on another dataset, and resuming it would skip the first {train:,} "
            "packs. To start from its weights, give it as checkpoint.pretrained_checkpoint and another folder as "
            "checkpoint.load. If it was trained on those very packs, set allow_changed_data=True."
        )
    passed = stand_ins["passed"] + max(train - stand_ins["start"], 0) if stand_ins else 0
    return Checkpoint(identity, train, valid, passed)


def _iteration_folder(load: str) -> str | None:
    """The checkpoint that Bridge loads from this folder."""
    if is_checkpoint_iteration_directory(load):
        return load
    if latest := _train_state(get_checkpoint_train_state_filename(load, prefix=TRACKER_PREFIX)):
        return get_checkpoint_name(load, int(latest["step"]))
    tracker = _path(get_checkpoint_tracker_filename(load))
    step = tracker.read_text().strip() if tracker.exists() else ""
    return get_checkpoint_name(load, int(step)) if step.isdecimal() else None


def _train_state(path: str) -> dict[str, Any]:
    if not _path(path).exists():
        return {}
    with _path(path).open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def _path(path: str) -> Any:
    """Megatron's checkpoints may lie in an object store."""
    return (
        MultiStorageClientFeature.import_package().Path(path) if MultiStorageClientFeature.is_enabled() else Path(path)
    )
