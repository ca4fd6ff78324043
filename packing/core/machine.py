"""The cores and memory that this process may really use, container limits included."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def _cgroup_numbers(*names: str) -> list[int]:
    """The numbers in the first of these files that exists (version 2, then 1); none where it sets no limit."""
    for name in names:
        try:
            return [int(word) for word in (_CGROUP / name).read_text().split()]
        except ValueError:  # "max"
            return []
        except OSError:
            continue
    return []


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _cgroup_numbers("cpu.max") or (
        _cgroup_numbers("cpu/cpu.cfs_quota_us") + _cgroup_numbers("cpu/cpu.cfs_period_us")
    )
    return min(cores, math.ceil(quota[0] / quota[1])) if len(quota) == 2 and quota[0] > 0 else cores


def total_memory() -> int:
    """In bytes."""
    return min([psutil.virtual_memory().total, *_cgroup_numbers("memory.max", "memory/memory.limit_in_bytes")])
