"""What an operator is, and the one way in which each kind is applied to a batch."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from packing.core.checks import check_whole, shown
from packing.prepare.formats.user_code import source_digest
from packing.prepare.ops import batches, intermediates
from packing.prepare.ops.batches import CONTEXT, STATS, Batch, Dataset, row_count, where, with_scratch, without
from packing.prepare.ops.intermediates import Roles
from packing.prepare.rows import Record

KEPT = -1
DEFAULT_BATCH_SIZE = 1000
_DECODED_IMAGE_ROWS = 32  # Of photographs, that is already a gigabyte.


class Operator:
    """The settings that all operators have. A subclass sets those that differ, and need not call `__init__`."""

    name: str
    reads: Sequence[str] | None = None  # Columns and statistics. None: any.
    writes: Sequence[str] | None = None  # A mapper's columns, a filter's statistics. None: any.
    shares: Sequence[str] = ()  # The intermediates that it asks `shared` for.
    roles: Roles = None
    batch_size = DEFAULT_BATCH_SIZE
    num_proc = 1
    accelerator = "cpu"
    _counted = ""  # Which of `word_scan.COUNTS` a shipped filter takes, in place of the lines or words themselves.
    _source_digest: ClassVar[str]

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if "name" not in vars(cls):
            cls.name = cls.__name__
        if "images" in cls.shares and cls.batch_size == DEFAULT_BATCH_SIZE:
            cls.batch_size = _DECODED_IMAGE_ROWS
        # Read now, so that the digest is of the code that runs even if the file is edited later.
        cls._source_digest = source_digest(cls)

    def shared(self, kind: str, samples: Batch) -> list[Any]:
        """Each row's "text", "lines", "words", "image_sizes" or "images". Others get the same lists: change none."""
        return intermediates.shared(kind, samples, self.roles and tuple(self.roles))

    def stats(self, samples: Batch) -> list[Record]:
        """Each row's statistics."""
        if STATS not in samples:
            samples[STATS] = [{} for _ in range(row_count(samples))]
        return samples[STATS]

    def run(self, dataset: Dataset, *, exporter: object = None, tracer: object = None) -> Dataset:
        """Applies the operator to a dataset in memory, and returns a new one of the same form."""
        batch = batches.with_own_stats(batches.to_batch(dataset))
        results = list(map(self._apply, batches.split(batch, check_whole("batch_size", self.batch_size))))
        return batches.in_form_of(dataset, batches.join(results) if results else batch)

    def _work_out_shared(self, batch: Batch) -> None:
        for kind in self.shares:
            self.shared(kind, batch)

    def _apply(self, batch: Batch, rank: int | None = None) -> Batch:
        """What is left of a batch that has statistics. The batch itself keeps its columns."""
        raise NotImplementedError

    def _call(self, method: Callable[..., Batch], batch: Batch, rank: int | None) -> Batch:
        return method(batch, rank=rank) if self.accelerator == "cuda" else method(batch)


class Filter(Operator):
    """Measures each row, and then decides from the measurements whether to keep it."""

    # A promise that it raises on no row, and so needs no guard before it. Only such filters change places.
    movable = False

    def compute_stats_batched(self, samples: Batch) -> Batch:
        """Fills `self.stats(samples)` and returns `samples`."""
        return samples

    def process_batched(self, samples: Batch) -> Iterable[bool]:
        """For each row, whether to keep it."""
        raise NotImplementedError("a filter must define process_batched")

    def _measure(self, batch: Batch, rank: int | None = None) -> Batch:
        view = dict(batch)
        result = self._call(self.compute_stats_batched, view, rank) or view
        if result[STATS] is not batch[STATS]:
            for stats, measured in zip(batch[STATS], result[STATS], strict=True):
                stats.update(measured)
        return view

    def _verdicts(self, batch: Batch, rank: int | None = None) -> list[bool]:
        if batches.has_pairs(batch):  # A pair stays if both of its sides do.
            sides, owners = batches.sides_of(batch)
            gone = {owner for owner, keep in zip(owners, self._verdicts(sides, rank), strict=True) if not keep}
            return [position not in gone for position in range(row_count(batch))]
        verdicts = list(map(bool, self.process_batched(self._measure(batch, rank))))
        if len(verdicts) != row_count(batch):
            raise ValueError(f"{self.name} gave {len(verdicts)} decisions for {row_count(batch)} rows; give one a row.")
        return verdicts

    def _apply(self, batch: Batch, rank: int | None = None) -> Batch:
        return where(batch, self._verdicts(batch, rank))


class Mapper(Operator):
    """Rewrites rows, and neither adds nor removes any."""

    num_cpus: float = 1
    num_gpus: float = 0
    runtime_env: object = None
    estimated_vram_fraction: float | None = None
    _fused_sequential_batch_op_safe = False

    def process_batched(self, samples: Batch) -> Batch:
        """The columns that take the place of those in `samples`. The others stay."""
        raise NotImplementedError("a mapper must define process_batched")

    def rewrite(self, samples: Batch, change: Callable[[str], str]) -> Batch:
        """Puts each document, turn and text part through `change`."""
        return intermediates.rewrite_texts(samples, change, self.roles)

    def _apply(self, batch: Batch, rank: int | None = None) -> Batch:
        count = row_count(batch)
        if batches.has_pairs(batch):
            sides, owners = batches.sides_of(without(batch, CONTEXT))
            pairs = batches.pairs_of(self._apply(sides, rank), owners, batch)
            return with_scratch(pairs) if CONTEXT in batch else pairs
        written = self._call(self.process_batched, {name: list(column) for name, column in batch.items()}, rank)
        if not isinstance(written, Mapping):
            raise ValueError(f"{self.name} returned {shown(written)}; return a dictionary of columns.")
        result = {**batch, **{name: list(column) for name, column in written.items()}}
        for name, column in result.items():
            if len(column) != count:
                raise ValueError(
                    f"{self.name} returned {len(column)} values in {name!r} for {count} rows; "
                    "give one a row, and use a Filter to remove rows."
                )
        result[STATS] = [{} for _ in range(count)]  # They describe the rows as they were.
        if CONTEXT in batch:
            result[CONTEXT] = [intermediates.still_fresh(context, self.writes) for context in batch[CONTEXT]]
        return result


def first_rejections(filters: Sequence[Filter], batch: Batch, rank: int | None = None) -> list[int]:
    """For each row, the index of the first filter that rejects it, or KEPT. No later filter sees that row."""
    outcomes = [KEPT] * row_count(batch)
    batch, positions = with_scratch(batch), list(range(len(outcomes)))
    for index, member in enumerate(filters):
        if not positions:
            break
        verdicts = member._verdicts(batch, rank)
        if not all(verdicts):
            for position, keep in zip(positions, verdicts, strict=True):
                if not keep:
                    outcomes[position] = index
            batch, positions = where(batch, verdicts), list(itertools.compress(positions, verdicts))
    return outcomes
