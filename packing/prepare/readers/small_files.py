"""Many small JSON files as if they were one, since finding a format costs more than reading a row."""

from collections.abc import Sequence

from packing.core import paths
from packing.prepare.formats.columns import plain
from packing.prepare.formats.records import images_of, rows_of
from packing.prepare.readers import json_files
from packing.prepare.readers.names import format_of_name
from packing.prepare.readers.options import ReadOptions
from packing.prepare.readers.reading import Planner
from packing.prepare.readers.shard import Shard
from packing.prepare.rows import Row


def read_together(pieces: Sequence[Shard], options: ReadOptions, planner: Planner) -> list[Row] | None:
    """The rows that the files give one by one, or None where that is not certain or a row is broken."""
    if options.convert or options.encoding or options.format not in (None, "json", "jsonl"):
        return None
    places: list[tuple[str, int]] = []
    texts: list[bytes] = []
    for piece in pieces:
        data = paths.read_range(piece.file, 0, piece.stop) if format_of_name(piece.file) == "json" else b""
        if not (objects := json_files.plain_objects(data)):
            return None
        places += [(piece.file, line) for line, _ in objects]
        texts += [text for _, text in objects]
    try:
        records = json_files.parsed_together(texts)
    except ValueError:
        return None
    if len(set(map(tuple, records))) > 1 or any(plain(key).startswith("image") for key in records[0]):
        return None
    file, numbered = pieces[0].file, list(enumerate(records))  # Only `convert` changes a record, so these serve twice.
    row_format = planner.row_format(file, numbered[:1], paths.parent(file))
    rows = [row for row in rows_of(file, row_format, numbered) if isinstance(row, Row) and not images_of(row.fields)]
    if len(rows) < len(records):  # Images start in each file's own folder.
        return None
    if row_format.classes or any("refusals" in row.fields or "notes" in row.fields for row in rows):
        return None  # These depend on each file's own first records.
    return [Row(*places[row.line], row.fields) for row in rows]
