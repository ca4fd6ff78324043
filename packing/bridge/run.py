"""What Bridge's context and Megatron's global state tell of the run, and what its checkpoint tells of its past."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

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
from megatron.core import num_microbatches_calculator, parallel_state
from megatron.core.msc_utils import MultiStorageClientFeature
from megatron.core.process_groups_config import ProcessGroupCollection

from packing.bridge.options import ProviderOptions
from packing.pretrained.loading import load_tokenizer, model_file


@dataclass(frozen=True)
class Run:
    packs_needed: dict[str, int] = field(default_factory=dict)  # By split.
    packs_per_evaluation: int = 0
    data_parallel: int = 1
    context_parallel: int = 1
    tensor_parallel: int = 1
    global_batch_size: int | None = None  # None outside Bridge's own set-up.
    vocab_size: int | None = None
    vocabulary: dict[str, int] | None = None
    vocabulary_of: str = "the run's tokenizer"
    max_positions: int | None = None

    @classmethod
    def of(cls, context: Any, provider: ProviderOptions) -> Self:
        groups = context.pg_collection
        if groups is None and parallel_state.is_initialized():
            groups = ProcessGroupCollection.use_mpu_process_groups(["dp", "cp", "tp"])
        dp, cp, tp = (
            1 if (group := getattr(groups, name, None)) is None else group.size() for name in ("dp", "cp", "tp")
        )
        needed = {"train": context.train_samples, "validation": context.valid_samples, "test": context.test_samples}
        size = provider.vocab_size or getattr(context.tokenizer, "vocab_size", None)
        model, vocabulary, owner = provider.pretrained_model, _vocabulary(context.tokenizer), cls.vocabulary_of
        if vocabulary is None and model and model_file(model, "tokenizer_config.json"):
            with suppress(ValueError):  # It may need code that the user has not chosen to trust.
                vocabulary = load_tokenizer(model, bool(provider.trust_remote_code)).get_vocab()
                owner = f"the tokenizer of {model!r}"
        positions = provider.max_positions or _positions_of(model)
        return cls(needed, context.test_samples, dp, cp, tp, _global_batch_size(), size, vocabulary, owner, positions)


def _positions_of(model: str | None) -> int | None:
    """Bridge's config keeps no trace of it, once a recipe has set `seq_length`."""
    if not model or (file := model_file(model, "config.json")) is None:
        return None
    config = json.loads(file.read_bytes())
    return (config.get("text_config") or config).get("max_position_embeddings")


def _global_batch_size() -> int | None:
    with suppress(AttributeError):  # The calculator is not there yet.
        return num_microbatches_calculator.get_current_global_batch_size()
    return None


def _vocabulary(tokenizer: Any) -> dict[str, int] | None:
    """That of the Hugging Face tokenizer inside Megatron's wrappers. Other libraries spell tokens their own way."""
    while tokenizer is not None and not hasattr(tokenizer, "get_vocab"):
        tokenizer = getattr(tokenizer, "_tokenizer", None) or getattr(tokenizer, "tokenizer", None)
    return None if tokenizer is None else tokenizer.get_vocab()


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
    return None if (step := latest_step(load)) < 0 else get_checkpoint_name(load, step)


def latest_step(folder: str) -> int:
    """Of the checkpoints in a folder, or -1."""
    if latest := _train_state(get_checkpoint_train_state_filename(folder, prefix=TRACKER_PREFIX)):
        return int(latest["step"])
    tracker = _path(get_checkpoint_tracker_filename(folder))
    step = tracker.read_text().strip() if tracker.exists() else ""
    return int(step) if step.isdecimal() else -1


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
