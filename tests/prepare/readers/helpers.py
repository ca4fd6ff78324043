"""Writes small files and reads them back."""

import json

from packing.prepare.readers import ReadOptions, plan_shards, read_shard
from packing.prepare.rows import RowError


def write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return file


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def read(file, shard_bytes=1 << 20, **options):
    shards = list(plan_shards([file], ReadOptions(**options), shard_bytes=shard_bytes))
    return [row for shard in shards for row in read_shard(shard)]


def fields(file, **options):
    rows = read(file, **options)
    for row in rows:
        if isinstance(row, RowError):
            raise row
    return [row.fields for row in rows]


def outline(rows):
    """Each row's line, with its fields or None where it is broken."""
    return [(row.line, None if isinstance(row, RowError) else row.fields) for row in rows]
