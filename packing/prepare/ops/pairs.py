"""Operators on preference pairs. Each side is shown to an operator as an ordinary row."""

from packing.prepare.ops.batch import CONTEXT, SEQUENCE_COLUMNS, STATS, Batch, from_rows, to_rows

SEQUENCES = "sequences"
SIDES = ("chosen", "rejected")


def has_pairs(batch: Batch) -> bool:
    return SEQUENCES in batch and any(batch[SEQUENCES])


def sides_of(batch: Batch) -> tuple[Batch, list[int]]:
    """A batch with a row for each side, and the pair that each belongs to.

    A side's statistics and intermediates lie within its pair's, under the side's name.
    """
    rows, owners = [], []
    for position, row in enumerate(to_rows(batch)):
        sequences = row.pop(SEQUENCES, None)
        for side, sequence in zip(SIDES, sequences, strict=True) if sequences else [("", dict[str, object]())]:
            own = {name: row[name].setdefault(side, {}) for name in (STATS, CONTEXT) if side and name in row}
            rows.append(row | sequence | own)
            owners.append(position)
    return from_rows(rows), owners


def pairs_of(sides: Batch, owners: list[int], original: Batch) -> Batch:
    """Undoes `sides_of`. Columns that belong to a whole pair are taken from its chosen side."""
    rows: dict[int, dict[str, object]] = {}
    for owner, row in zip(owners, to_rows(sides), strict=True):
        if not original[SEQUENCES][owner]:
            rows[owner] = row
            continue
        sequence = {name: row.pop(name) for name in SEQUENCE_COLUMNS if name in row}
        rows.setdefault(owner, row | {SEQUENCES: []})[SEQUENCES].append(sequence)  # type: ignore[attr-defined]
    return from_rows(list(rows.values()))
