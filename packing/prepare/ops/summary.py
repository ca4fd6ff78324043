"""What one shard's run leaves behind for the report and for de-duplication across shards."""

import io
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

VERSION = 1
NOT_A_ROW = -1  # The fate of a record of which `convert` made nothing.
_ARRAYS = ("fates", "lines", "file_numbers", "digests")


@dataclass
class ShardSummary:
    # For each row: the index of the step that removed it (or the number of steps), and where it came from.
    fates: NDArray[np.int32]
    lines: NDArray[np.int64]
    file_numbers: NDArray[np.int32]
    files: list[str]
    digests: NDArray[np.bytes_]  # [de-duplication steps, rows]; empty for a row that did not get that far.
    # The shard's rows whose draw is below `cutoff`: {"row", "draw", "states"}, with one state at the start and one
    # after each mapper that the row reached.
    sample: list[dict[str, Any]]
    cutoff: int
    examples: list[dict[str, Any]] = field(default_factory=list)  # {"row", "step", "reason", "text"[, "benchmark"]}
    estimated: list[int] = field(default_factory=list)  # Steps among which some fates were shared out.
    overlaps: list[list[int]] = field(default_factory=list)  # [row, step, benchmark]
    further_rows: int = 0  # Rows that `convert` made of a record after its first.

    def kept(self, steps: int) -> NDArray[np.intp]:
        """The positions, among the rows that the operators were given, of those that they left."""
        return np.flatnonzero(self.fates == steps)

    def to_bytes(self) -> bytes:
        rest = {name: value for name, value in vars(self).items() if name not in _ARRAYS}
        text = json.dumps({"version": VERSION, **rest}).encode()
        file = io.BytesIO()
        np.savez_compressed(file, json=np.frombuffer(text, np.uint8), **{name: vars(self)[name] for name in _ARRAYS})
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "ShardSummary":
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            rest = json.loads(arrays["json"].tobytes())
            if (version := rest.pop("version")) != VERSION:
                raise ValueError(f"this shard's summary has version {version}, not {VERSION}; build the store again.")
            return cls(**{name: arrays[name] for name in _ARRAYS}, **rest)
