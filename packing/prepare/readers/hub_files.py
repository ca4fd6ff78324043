"""A hub dataset that is plain files. Our readers read them, and the rows are numbered through the split."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

from packing.core import paths
from packing.core.digests import digest_of
from packing.core.imports import require
from packing.prepare.formats.values import parse_json
from packing.prepare.readers.arrow_files import label_names
from packing.prepare.readers.file_formats import cut_file, records_in
from packing.prepare.readers.file_names import format_of_name, stem_and_ending
from packing.prepare.readers.options import ReadOptions
from packing.prepare.readers.source import Records, Shard, Sizes, piece_key
from packing.prepare.readers.streams import raw_chunks, small_text
from packing.prepare.rows import Record, RowError

_PLAIN = ("json", "csv", "text", "parquet", "arrow", "webdataset")
_FOLDERS = ("imagefolder", "audiofolder", "videofolder")  # Their rows are in files called `metadata`.
# A card's settings that say nothing of how a file is read, and those for which we have a key.
_ASIDE = ("name", "version", "data_dir", "data_files", "description", "features", "chunksize", "batch_size", "field")
_OUR_KEYS = {"sep": "delimiter", "delimiter": "delimiter", "encoding": "encoding", "sample_by": "format"}
_FORMATS = {"paragraph": "paragraphs", "document": "document"}
_NAMES_A_FILE = re.compile(r"(?:(.+)_)?file_names?")


class Layout(TypedDict):
    files: dict[str, list[str]]  # By split, from the dataset's own folder.
    reading: dict[str, str]  # Options that its card gives.
    field: str | None  # The key under which each JSON file has its rows.
    labels: list[Any]
    names_files: bool


def plain_layout(builder: Any, folder: str, commit: str | None) -> Layout | None:
    """From a builder of `datasets`. None where only that can read the dataset."""
    config, kind = builder.config, type(builder).__module__.rpartition(".")[2]
    if kind not in (*_PLAIN, *_FOLDERS) or not config.data_files:
        return None
    settings = {
        each.name: value
        for each in dataclasses.fields(config)
        if each.name not in _ASIDE and (value := getattr(config, each.name)) != each.default
    }
    start = f"hf://datasets/{folder}@{commit}/" if commit else f"{folder}/"
    files = {str(split): [str(file) for file in listed] for split, listed in config.data_files.items()}
    if kind in _FOLDERS:
        settings = {}
        files = {split: [file for file in listed if _is_rows(file)] for split, listed in files.items()}
    are_ours = (file.startswith(start) and format_of_name(file) for listed in files.values() for file in listed)
    if not (all(files.values()) and all(are_ours)) or settings.keys() - _OUR_KEYS.keys():
        return None
    if any(len(settings.get(key, ",")) > 1 for key in ("sep", "delimiter")):
        return None
    features = builder.info.features
    return Layout(
        files={split: [file.removeprefix(start) for file in listed] for split, listed in files.items()},
        reading={_OUR_KEYS[key]: _FORMATS.get(value, value) for key, value in settings.items()},
        field=getattr(config, "field", None),
        labels=list(label_names(features.arrow_schema)) if features else [],
        names_files=kind in _FOLDERS,
    )


def _is_rows(file: str) -> bool:
    stem, ending = stem_and_ending(file)
    return stem == "metadata" or ending == ".zip"  # `datasets` looks inside a zip, so that is left to it.


class HubFiles:
    def __init__(self, layout: Layout, local: Callable[[str], str], options: ReadOptions, content: str) -> None:
        """`local` gives a file's path on this machine, and `content` stands for all of the dataset's."""
        self._layout, self._local, self._content = layout, local, content
        self._options = options.changed(**{k: v for k, v in layout["reading"].items() if getattr(options, k) is None})
        self._labels = tuple((column, tuple(names)) for column, names in layout["labels"])

    def pieces(self, name: str, split: str, sizes: Sizes, *, raw: bool = False) -> Iterator[Shard]:
        """`split` is as `datasets` takes it, such as `train[:10%]+test`."""
        files, line = self._layout["files"], 1
        for part in list(files) if split == "all" else split.split("+"):
            own = files[base := part.partition("[")[0].strip()]
            counted: Any = ((piece, self._count(piece)) for file in own for piece in self._cut(file, sizes, raw))
            first, last = 0, None
            if "[" in part:
                counted = list(counted)
                first, last = _stretch(part, base, sum(count for _, count in counted))
            passed = 0
            for piece, count in counted:
                taken = range(count)[max(first - passed, 0) : None if last is None else max(last - passed, 0)]
                passed += count
                if taken:
                    content = (
                        self._content if piece.container in ("tar", "field") else ""
                    )  # These have no whole digest.
                    digest = digest_of([piece_key(piece, piece.file, ""), content, taken.start, taken.stop])
                    place = taken.start, taken.stop, line, piece.size
                    yield Shard(name, "rows", *place, digest=digest, labels=self._labels or piece.labels, inner=piece)
                    line += len(taken)

    def _cut(self, file: str, sizes: Sizes, raw: bool) -> Iterator[Shard]:
        local = self._local(file)
        if self._layout["field"]:
            yield Shard(file, "field", 0, 0, 1, paths.info(local).size)
            return
        for piece in cut_file(local, (), self._options, sizes, raw=raw):
            # A tar's media go into the store, as the download may be deleted or on another machine.
            yield dataclasses.replace(piece, file=file, seekable=piece.seekable and piece.container != "tar")

    def _count(self, piece: Shard) -> int:
        is_columnar = piece.container in ("parquet", "arrow")
        return piece.stop - piece.start if is_columnar else sum(1 for _ in self._in_file(piece))

    def _in_file(self, piece: Shard) -> Records:
        local, field = self._local(piece.file), self._layout["field"]
        if not field:
            return records_in(dataclasses.replace(piece, file=local))
        whole = parse_json(small_text(b"".join(raw_chunks(local)), local, self._options.encoding))
        if not isinstance(whole, dict) or not isinstance(whole.get(field), list):
            raise ValueError(f"{local} has no list of rows under {field!r}, which its dataset's card names.")
        return enumerate(whole[field], 1)

    def records(self, shard: Shard) -> Records:
        piece = shard.inner or shard
        for line, record in enumerate(itertools.islice(self._in_file(piece), shard.start, shard.stop), shard.line):
            if isinstance(record, RowError):
                yield RowError(shard.file, line, f"{record.reason} (in {piece.file}, line {record.line})")
            else:
                yield line, self._as_carded(record[1], piece.file) if isinstance(record[1], dict) else record[1]

    def _as_carded(self, record: Record, file: str) -> Record:
        """A class label is a number, also where its file has the name. A folder's `file_name` is a whole path."""
        for column, names in self._labels:
            if isinstance(value := record.get(column), str):
                record[column] = (
                    int(value) if re.fullmatch(r"-?\d+", value) else names.index(value) if value in names else None
                )
        for column in filter(_NAMES_A_FILE.fullmatch, list(record)) if self._layout["names_files"] else ():
            given, folder = record.pop(column), file.removesuffix(paths.name(file))
            found = [self._local(folder + each) for each in (given if isinstance(given, list) else [given]) if each]
            record[re.sub(r"(?<=.)_file_names?$", "", column)] = found
        return record


def _stretch(part: str, split: str, rows: int) -> tuple[int, int]:
    datasets = require("datasets", "Slicing a split")
    (found,) = datasets.ReadInstruction.from_spec(part).to_absolute({split: rows})
    return found.from_ or 0, rows if found.to is None else found.to
