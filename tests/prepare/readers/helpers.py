"""Writes small files and reads them back."""

import io
import json
import pickle
import struct

import numpy as np
from PIL import Image

from packing.core.cache import cache_folder
from packing.media.image_files import decode_image
from packing.prepare.formats.refusals import check_refusals
from packing.prepare.readers import ReadOptions, open_source, plan_shards, read_shard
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
        check_refusals(row.fields, "assistant")
    return [row.fields for row in rows]


def outline(rows):
    """Each row's line, with its fields or None where it is broken."""
    return [(row.line, None if isinstance(row, RowError) else row.fields) for row in rows]


def opened(given, **options):
    return open_source(given, ReadOptions(**options), cache_folder())


def all_rows(source, shard_bytes=1 << 20):
    """As a worker would read them."""
    shards = list(source.shards(shard_bytes))
    copy = pickle.loads(pickle.dumps(source))
    return [row for shard in shards for row in copy.read(pickle.loads(pickle.dumps(shard)))]


def png(colour, size=(4, 3)):
    Image.new("RGB", size, colour).save(saved := io.BytesIO(), "PNG")
    return saved.getvalue()


def colours(row):
    return [decode_image(image).getpixel((0, 0)) for image in row.fields["images"]]


def answer(row):
    return row.fields["messages"][-1]["content"]


def megatron_pair(prefix, sequences, documents=None):
    lengths = np.array([len(each) for each in sequences], "<i4")
    documents = np.array(range(len(sequences) + 1) if documents is None else documents, "<i8")
    pointers = (2 * (np.cumsum(lengths) - lengths)).astype("<i8")
    write(prefix.with_suffix(".bin"), np.array([token for each in sequences for token in each], "<u2").tobytes())
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(lengths), len(documents))
    return write(prefix.with_suffix(".idx"), header + lengths.tobytes() + pointers.tobytes() + documents.tobytes())
