"""The figures that a trainer logs, over all sources and for each."""

from collections.abc import Sequence

import torch

from packing.loader.ranks import from_all_ranks

_MOST_WAITING = 256  # Batches' sums stay on their device this long, as fetching them makes the CPU wait for a GPU.


class SourceMeans:
    """Every target or sample counts once, whatever its weight, so that different runs can be compared."""

    def __init__(self, sources: Sequence[str], figures: Sequence[str]) -> None:
        self._sources, self._figures = sources, figures
        # The first row is for unknown sources, and the last column counts.
        self._sums = torch.zeros(1 + len(sources), len(figures) + 1, dtype=torch.float64)
        self._waiting: list[torch.Tensor] = []

    def add(self, sources: torch.Tensor, *figures: torch.Tensor) -> None:
        """One entry in each for every target or sample. A source of -1 is unknown."""
        values = torch.stack([*figures, torch.ones_like(figures[0])], dim=1).detach()
        rows = torch.where(sources < len(self._sources), sources + 1, 0).to(values.device)
        self._waiting.append(values.new_zeros(self._sums.shape).index_add_(0, rows, values))
        if len(self._waiting) == _MOST_WAITING:
            self._fetch()

    def take(self, prefix: str = "") -> dict[str, float]:
        """Each figure's mean, also as `FIGURE_SOURCE` for each source seen; then starts anew. Every rank must call."""
        self._fetch()
        sums, self._sums = torch.stack(from_all_ranks(self._sums)).sum(dim=0), torch.zeros_like(self._sums)
        rows = {"": sums.sum(dim=0)} | {f"_{name}": row for name, row in zip(self._sources, sums[1:], strict=True)}
        return {
            f"{prefix}{figure}{suffix}": float(row[column] / row[-1])
            for column, figure in enumerate(self._figures)
            for suffix, row in rows.items()
            if row[-1]
        }

    def _fetch(self) -> None:
        if self._waiting:
            self._sums += torch.stack(self._waiting).cpu().double().sum(dim=0)
            self._waiting.clear()
