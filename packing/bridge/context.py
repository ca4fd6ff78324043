"""What Bridge's context, and Megatron's global state, tell of the run."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from megatron.core import num_microbatches_calculator, parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection

from packing.prepare.tokenize.loading import load_tokenizer, model_file

if TYPE_CHECKING:
    from packing.bridge.provider import MixedPackedDataProvider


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
    def of(cls, context: Any, provider: "MixedPackedDataProvider") -> Self:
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
