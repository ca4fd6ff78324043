"""Writes small files and reads them back."""

import io
import json
import pickle
import struct
import tarfile
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image

from packing.core.cache import cache_folder
from packing.media.images import decode_image
from packing.prepare.formats.refusals import check_refusals
from packing.prepare.readers import ReadOptions, open_source
from packing.prepare.readers.file_formats import Planner, records_in, rows_in
from packing.prepare.readers.finding import FoundFiles
from packing.prepare.readers.source import Sizes
from packing.prepare.rows import RowError
from packing.store.megatron import open_pairs


def write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return file


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def plan_shards(file, shard_bytes=1 << 20, **options):
    sizes = Sizes(shard_bytes, shard_bytes)
    shards = list(Planner(ReadOptions(**options)).shards_of(str(file), (), sizes))
    return shards or opened(file, **options).shards()  # That says that it has no rows.


def read_shard(shard):
    return [row for row in rows_in(shard, records_in(shard)) if isinstance(row, RowError) or row.fields]


def read(file, shard_bytes=1 << 20, **options):
    return [row for shard in plan_shards(file, shard_bytes, **options) for row in read_shard(shard)]


def find_files(paths):
    """Local ones as paths. It says the warnings, as a build would."""
    found = FoundFiles(paths)
    for message in found.warnings:
        warnings.warn(message, stacklevel=2)
    return [file if "://" in file else Path(file) for file in found.files]


def fields(file, **options):
    """Each row's fields, with its notes and refusals among them. Raises for a row that a build would refuse."""
    found = []
    for row in read(file, **options):
        if isinstance(row, RowError):
            raise row
        check_refusals(row, "assistant")
        remarks = {"notes": list(row.notes), "refusals": row.refusals}
        found.append(row.fields | {name: value for name, value in remarks.items() if value})
    return found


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


def tar(file, members):
    with tarfile.open(file, "w") as archive:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return file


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


def serving(source):
    """What a store keeps of Megatron pairs."""
    return SimpleNamespace(**{"files": source.files, "whole_documents": False} | source.serving()), source.identity()


def served_tokens(given, **options):
    """The samples of Megatron pairs, as a store would serve them after its build."""
    source = opened(given, **options)
    lengths = [length for run in all_rows(source) for length in run.lengths]
    tokens = pickle.loads(pickle.dumps(open_pairs(*serving(source))))
    samples = [tokens.ids(index).tolist() for index in range(len(tokens))]
    assert lengths == list(map(len, samples))
    return samples
