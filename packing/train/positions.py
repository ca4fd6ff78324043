"""Checks that no sequence is longer than a model's positions. A pack may be, as each sequence counts from 0."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from packing.store.token_store import TokenStore
from packing.store.views import StoreView, store_of
from packing.train import models
from packing.train.probes import length_of, sequences_at

_LIMIT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")
# Their factor may be given on top of the config's limit. That of other kinds of rope is always counted in it.
_STRETCHING = ("linear", "dynamic", "yarn")


@dataclass(frozen=True)
class Positions:
    """How many a model has. Rotary ones can be extended, and a learnt table cannot."""

    limit: int
    model_name: str
    is_rotary: bool

    @classmethod
    def of(cls, model: Any) -> Self | None:
        """None for a model without a limit, such as Bloom or Mamba."""
        config = models.text_config(model)
        limit = next(filter(None, (getattr(config, name, None) for name in _LIMIT_NAMES)), 0)
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") in _STRETCHING:
            unscaled = rope.get("original_max_position_embeddings") or limit
            limit = max(limit, int(unscaled * (rope.get("factor") or 1)))
        return cls(limit, models.name_of(model), bool(rope)) if limit > 0 else None

    def check(self, length: int, whose: str) -> None:
        if length > self.limit:
            extend = f" To extend the model, load it with max_position_embeddings={length}." * self.is_rotary
            raise ValueError(
                f"{whose} has a sequence of {length:,} tokens, and {self.model_name} has only {self.limit:,} "
                f"positions. Plan with max_length={self.limit}, and with oversize_policy='drop' unless these are a "
                f"recipe's documents, which it splits.{extend}"
            )

    def check_dataset(self, dataset: Any) -> None:
        for pack in self._suspects(dataset):
            self.check(max(map(length_of, sequences_at(dataset, [pack]))), f"pack {pack:,}")

    def _suspects(self, dataset: Any) -> Iterator[int]:
        """The packs to look into, the worst first. A plan knows a group's length only as the sum of its sequences."""
        if (plan := getattr(dataset, "plan", None)) is None:
            yield from range(len(dataset) if isinstance(dataset, list) else 0)
        elif plan.settings.max_length > self.limit or plan.totals.extended:
            unsure = [number for number, source in enumerate(dataset.datasets) if not self._is_known_to_fit(source)]
            long = np.flatnonzero((plan.lengths > self.limit) & np.isin(plan.sources, unsure))
            packs = np.searchsorted(plan.offsets, long[np.argsort(-plan.lengths[long], kind="stable")], side="right")
            yield from dict.fromkeys((packs - 1).tolist())

    def _is_known_to_fit(self, source: Any) -> bool:
        is_stored = isinstance(source, TokenStore | StoreView)
        return is_stored and store_of(source).column("sequence_lengths").max(initial=0) <= self.limit
