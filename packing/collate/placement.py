"""Where each token goes in a batch: the rows, the padding and the boundaries."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch

from packing.collate.arrays import Numbers
from packing.collate.positions import counting
from packing.samples import Batch


def round_up(value: Any, multiple: int) -> Any:
    return value if multiple == 1 else -(-value // multiple) * multiple


def offsets(lengths: list[int], size: int = 0) -> Numbers:
    """int32 offsets from 0, lengthened to `size` by repeating the last."""
    result = [0, *accumulate(lengths)]
    return np.array(result + result[-1:] * (size - len(result)), dtype=np.int32)


def flash_attention_arguments(segments: list[int], size: int = 0, longest: int | None = None) -> Batch:
    """What a transformers model needs, beside restarting positions, to keep the segments of one row apart."""
    boundaries = torch.from_numpy(offsets(segments, size))
    longest = longest or max(segments)
    return {
        "cu_seq_lens_q": boundaries,
        "cu_seq_lens_k": boundaries,
        "max_length_q": longest,
        "max_length_k": longest,
        # With a cache, sdpa and eager attention do not look for restarting positions.
        "use_cache": False,
    }


class Placement:
    """Rows of one width, cut into segments. A segment is a sample and its padding, or the rest of a row.

    `lengths` are the samples' tokens, `slots` the positions they take, and `counts` the samples in each row.
    """

    def __init__(
        self,
        lengths: Numbers,
        slots: Numbers | None = None,
        counts: Sequence[int] | None = None,
        width: int | None = None,
        *,
        left: bool = False,
        multiple: int = 1,
    ) -> None:
        # Plain lists: a row has few segments, and at that size numpy costs more than it saves.
        tokens = lengths.tolist()
        room = tokens if slots is None else slots.tolist()
        rows = [slice(*span) for span in pairwise([0, *accumulate(counts)])] if counts else [slice(None)]
        self.row_segments: list[list[int]] = [room[row] for row in rows]
        self.row_lengths: list[list[int]] = [tokens[row] for row in rows]
        self.used = list(map(sum, self.row_segments))
        self.width = width or round_up(max(self.used), multiple)
        for row, used in enumerate(self.used):
            if used < self.width:
                place = 0 if left else len(self.row_segments[row])
                self.row_segments[row].insert(place, self.width - used)
                self.row_lengths[row].insert(place, 0)
        self.shape = (len(rows), self.width)
        self.segments = list(chain.from_iterable(self.row_segments))

    @cached_property
    def real(self) -> Numbers:
        """For each position of the rows laid end to end, whether a sample's token is there."""
        real = np.zeros(self.shape[0] * self.width, dtype=bool)
        for start, length in zip(accumulate([0, *self.segments[:-1]]), chain(*self.row_lengths), strict=True):
            real[start : start + length] = True
        return real

    def merge_rows(self) -> None:
        """Makes one long row of them all. The segments stay as they are."""
        self.width *= self.shape[0]
        self.shape = (1, self.width)
        self.used = [sum(self.used)]
        self.row_segments, self.row_lengths = [self.segments], [list(chain(*self.row_lengths))]

    def positions(self) -> Numbers:
        """Counts from 0 in each segment, through its padding."""
        return counting(self.segments)

    def place(self, values: Numbers | torch.Tensor, fill: Any) -> torch.Tensor:
        """Spreads joined tokens over `[rows, width, ...]`. Where there is no padding, nothing is copied."""
        shape = (self.shape[0] * self.width, *values.shape[1:])
        if len(values) == shape[0]:
            placed = values
        elif isinstance(values, torch.Tensor):
            placed = values.new_full(shape, fill)
            placed[torch.from_numpy(self.real)] = values
        else:
            placed = np.full(shape, fill, dtype=values.dtype)
            placed[self.real] = values
        rows = placed.reshape(*self.shape, *shape[1:])
        return rows if isinstance(rows, torch.Tensor) else torch.from_numpy(rows)

    def place_positions(self, positions: Numbers, fill: Any) -> torch.Tensor:
        """`[rows, width]`, or `[4, rows, width]` for three-axis positions."""
        placed = self.place(positions, fill)
        return placed if placed.ndim == 2 else placed.permute(2, 0, 1).contiguous()


def alignment(cp: int, tp: int, sequence_parallel: bool) -> int:
    """The multiple to which Megatron needs each sample padded."""
    return math.lcm(2 * cp if cp > 1 else 1, cp * tp if sequence_parallel and tp > 1 else 1)
