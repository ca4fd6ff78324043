"""What a Bridge checkpoint says about the data that it was trained on."""

import logging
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

logger = logging.getLogger("packplan")


@dataclass(frozen=True)
class Checkpoint:
    plan_identity: Any = None
    consumed_train_samples: int = 0
    consumed_valid_samples: int = 0


def read_checkpoint(resume_from: str | None) -> Checkpoint:
    """Logs why, wherever there is nothing to compare. Bridge's own readers are collectives, and cache for good."""
    if resume_from is None:
        return _unchecked("resume_from is not set; give it the folder in checkpoint.load")
    folder = _iteration_folder(str(Path(resume_from).expanduser()))
    if folder is None:
        return _unchecked(f"there is no checkpoint in {resume_from}, as is right for a new run")
    path = Path(folder, CONFIG_FILE)
    try:
        config = yaml.safe_load(path.read_bytes()) if path.exists() else {}
        identity = (config.get("dataset") or {}).get("plan_identity")
    except (yaml.YAMLError, AttributeError) as error:
        raise ValueError(f"{path} is damaged ({error}); resume from an earlier checkpoint.") from error
    if identity is None:
        _unchecked(f"the checkpoint {folder} was not trained through MixedPackedDataProvider")
    state = _train_state(get_checkpoint_train_state_filename(folder))
    return Checkpoint(identity, *(int(state.get(f"consumed_{split}_samples", 0)) for split in ("train", "valid")))


def _unchecked(reason: str) -> Checkpoint:
    logger.warning("If this run resumes, it goes unchecked whether its data has changed: %s.", reason)
    return Checkpoint()


def _iteration_folder(load: str) -> str | None:
    """The checkpoint that Bridge loads from this folder."""
    if is_checkpoint_iteration_directory(load):
        return load
    if latest := _train_state(get_checkpoint_train_state_filename(load, prefix=TRACKER_PREFIX)):
        return get_checkpoint_name(load, int(latest["step"]))
    tracker = Path(get_checkpoint_tracker_filename(load))
    step = tracker.read_text().strip() if tracker.exists() else ""
    return get_checkpoint_name(load, int(step)) if step.isdecimal() else None


def _train_state(path: str) -> dict[str, Any]:
    return torch.load(path, map_location="cpu", weights_only=True) if Path(path).exists() else {}
