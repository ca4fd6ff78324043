"""Sums of the loss for each source, over batches and ranks."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from packing.loader.ranks import is_started
from packing.samples import IGNORE_INDEX

_MOST_WAITING = 256  # Batches' sums stay on their device this long, as fetching them makes the CPU wait for a GPU.


class SourceLosses:
    """Every target counts once, whatever its weight, so that the figures of different runs can be compared."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._sums = torch.zeros(1 + len(names), 2, dtype=torch.float64)  # The first row is for unknown sources.
        self._waiting: list[torch.Tensor] = []

    def add(self, losses: torch.Tensor, targets: torch.Tensor, batch: Mapping[str, Any]) -> None:
        values = torch.stack([losses.detach(), targets.flatten().to(losses.device) != IGNORE_INDEX], dim=1)
        # A target lies in the sample of the token that predicts it, so the sources need no shift.
        sources = batch.get("source_ids", torch.full_like(targets, -1)).flatten().to(losses.device)
        rows = torch.where(sources < len(self._names), sources + 1, 0)
        self._waiting.append(values.new_zeros(self._sums.shape).index_add_(0, rows, values))
        if len(self._waiting) == _MOST_WAITING:
            self._fetch()

    def _fetch(self) -> None:
        if self._waiting:
            self._sums += torch.stack(self._waiting).cpu().double().sum(dim=0)
            self._waiting.clear()

    def take(self, key: str) -> dict[str, float]:
        """The mean under `key`, and under `key_NAME` for each source seen; then starts anew. Every rank must call."""
        self._fetch()
        by_rank: list[Any] = [self._sums]
        if is_started():
            by_rank *= dist.get_world_size()
            dist.all_gather_object(by_rank, self._sums)
        sums, self._sums = torch.stack(by_rank).sum(dim=0), torch.zeros_like(self._sums)
        rows = {key: sums.sum(dim=0)} | {f"{key}_{name}": row for name, row in zip(self._names, sums[1:], strict=True)}
        return {name: float(loss / tokens) for name, (loss, tokens) in rows.items() if tokens}
