"""Context and sequence parallelism: how far a sample is padded, and which tokens a rank keeps."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from packing.collate.columns import Numbers
from packing.collate.positions import counting
from packing.core.checks import check_whole, shown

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
