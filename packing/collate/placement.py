"""Where each token goes in a batch: the rows, the padding and the boundaries."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch

from packing.collate.arrays import Numbers
from packing.collate.positions import counting
from packing.core.checks import check_whole, shown


def round_up(value: Any, multiple: int) -> Any:
    return value if multiple == 1 else -(-value // multiple) * multiple


def offsets(lengths: list[int], size: int = 0) -> Numbers:
    """int32 offsets from 0, lengthened to `size` by repeating the last."""
    result = [0, *accumulate(lengths)]
    return np.array(result + result[-1:] * (size - len(result)), dtype=np.int32)


def flash_attention_arguments(segments: list[int], size: int = 0, longest: int | None = None) -> dict[str, Any]:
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


_MESH_ATTRIBUTES = ("cp_world_size", "cp_rank", "tp_world_size", "sequence_parallel")
_CP_NAMES = ("cp", "context", "context_parallel")
_TP_NAMES = ("tp", "tensor", "tensor_parallel")


def alignment(cp: int, tp: int, sequence_parallel: bool) -> int:
    """The multiple to which Megatron needs each sample padded."""
    return math.lcm(2 * cp if cp > 1 else 1, cp * tp if sequence_parallel and tp > 1 else 1)


def zigzag_indices(segments: Numbers, cp: int, rank: int) -> Numbers:
    """Each segment is cut into 2 * cp chunks. A rank keeps an early and a late one, to even out causal attention."""
    chunks, rest = np.divmod(segments, 2 * cp)
    if rest.any():
        raise ValueError(
            f"a sequence of {segments[rest.argmax()]} positions cannot be cut into {2 * cp} equal chunks "
            f"for {cp} context-parallel ranks; call pad_cp first."
        )
    chunk = counting(segments) // np.repeat(chunks, segments)
    return np.flatnonzero((chunk == rank) | (chunk == 2 * cp - 1 - rank))


@dataclass(frozen=True)
class Mesh:
    """The four facts that batches depend on. Unlike a live mesh, it pickles."""

    cp_world_size: int = 1
    cp_rank: int = 0
    tp_world_size: int = 1
    sequence_parallel: bool = False


def read_mesh(mesh: Any, sequence_parallel: bool | None = None) -> Mesh:
    """Takes None, a torch `DeviceMesh`, or any object with `Mesh`'s attributes, where size 0 means absent."""
    if mesh is None:
        return Mesh()
    if all(hasattr(mesh, attribute) for attribute in _MESH_ATTRIBUTES):
        cp, rank, tp, own_flag = (getattr(mesh, attribute) for attribute in _MESH_ATTRIBUTES)
    elif getattr(mesh, "mesh_dim_names", None):
        (cp, rank), (tp, _), own_flag = _dimension(mesh, _CP_NAMES), _dimension(mesh, _TP_NAMES), False
    else:
        raise ValueError(
            f"device_mesh is {shown(mesh)}; give a torch DeviceMesh with mesh_dim_names such as ('dp', 'cp', 'tp'), "
            f"or an object with the attributes {', '.join(_MESH_ATTRIBUTES)}."
        )
    cp = check_whole("device_mesh.cp_world_size", cp or 1)
    return Mesh(
        cp,
        check_whole("device_mesh.cp_rank", rank, low=0, high=cp - 1) if cp > 1 else 0,
        check_whole("device_mesh.tp_world_size", tp or 1),
        bool(own_flag if sequence_parallel is None else sequence_parallel),
    )


def _dimension(mesh: Any, names: tuple[str, ...]) -> tuple[int, int]:
    for axis, name in enumerate(mesh.mesh_dim_names):
        if name.lower() in names:
            return mesh.size(axis), mesh.get_local_rank(axis)
    return 1, 0
