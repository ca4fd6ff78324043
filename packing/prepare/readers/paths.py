"""From the paths that a user gives to the files that hold the rows."""

import glob
import json
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from packing.core.checks import nearest, shown
from packing.prepare.formats.images import IMAGE_NAME

FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".txt", ".text", ".token"), "lines"),
    ".csv": "csv",
    ".idx": "megatron",
}
_COMPRESSED = re.compile(r"(?i)\.(?:gz|gzip|zst|zstd|bz2|xz)$")
_PAPERWORK = re.compile(
    r"(?i)(?:readme|licen[cs]e|notice|changelog|citation)(?:\.(?:md|txt|rst|cff))?|dataset_infos?\.json"
    r"|_success|_(?:common_)?metadata|thumbs\.db|desktop\.ini"
)
_SPLIT = re.compile(r"(?i)(?<![a-z])(?:(train(?:ing)?)|test|val|valid|validation|dev|eval)(?![a-z])")

PathLike = str | os.PathLike[str]


def _bare(file: Path) -> Path:
    return Path(_COMPRESSED.sub("", file.name))


def format_of_name(file: Path) -> str | None:
    return FORMAT_OF_SUFFIX.get(_bare(file).suffix.lower())


def find_files(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    """The data files under each file, folder or glob: in the order given, and by name within each."""
    entries = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(entries, list | tuple) or not entries or not all(map(_is_path, entries)):
        raise ValueError(f"path is {shown(paths)}; give a file, a folder, a glob, or a list of them.")
    files = [file for entry in entries for file in _expand(Path(entry).expanduser())]
    distinct = _distinct(files)
    if len(distinct) < len(files):
        twice = list(Counter(files) - Counter(distinct))
        _warn(f"{_some(twice)}: named more than once, and read once. To repeat data, raise `epochs`.")
    return distinct


def _distinct(files: list[Path]) -> list[Path]:
    """Each file once, by its shortest path where links to folders lead to it by several."""
    real = {folder: folder.resolve() for folder in {file.parent for file in files}}
    shortest = {(real[file.parent], file.name): file for file in sorted(files, key=lambda file: -len(file.parts))}
    kept = set(shortest.values())
    return [file for file in dict.fromkeys(files) if file in kept]


def _is_path(entry: object) -> bool:
    return isinstance(entry, str | os.PathLike) and bool(os.fspath(entry))


def _expand(given: Path) -> list[Path]:
    # Links stay as they are: in Hugging Face's cache, their targets have lost their names and their neighbours.
    path = given.absolute()
    if path.is_dir():
        return _data_files(path, list(_walk(path, frozenset())))
    if path.is_file():
        return [_index_of(path)]
    if path.exists():
        raise ValueError(f"{given} is not a regular file; it is read more than once, so save it to a file first.")
    if (index := path.with_name(path.name + ".idx")).is_file():
        return [index]
    # The folders that exist are not patterns, whatever brackets their names have.
    base = next(folder for folder in path.parents if folder.is_dir())
    pattern = str(path.relative_to(base))
    matches = sorted(base / match for match in glob.glob(pattern, root_dir=base, recursive=True))  # noqa: PTH207
    if not matches:
        if re.search(r"\w:/", str(given)):
            raise FileNotFoundError(f"{given} is a URL, and nothing is downloaded; save the data and give its path.")
        hint = nearest(Path(pattern).parts[0], [each.name for each in base.iterdir()])
        raise FileNotFoundError(f"No file or folder matches {path}.{hint}")
    # `**` matches a folder and also what is in it.
    folders = {match for match in matches if match.is_dir()}
    tops = [match for match in matches if folders.isdisjoint(match.parents)]
    files = [file for top in tops for file in (_walk(top, frozenset()) if top in folders else [top])]
    if folders or (pattern.endswith("*") and any(map(format_of_name, files))):
        return _data_files(path, files)
    return _distinct(list(map(_index_of, files)))


def _index_of(file: Path) -> Path:
    return file.with_suffix(".idx") if file.suffix == ".bin" and file.with_suffix(".idx").is_file() else file


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        return
    if (splits := _saved(folder / "dataset_dict.json", "splits")) is not None:
        yield from _walk(folder / _training_split(folder, splits), above | {real})
    elif (parts := _saved(folder / "state.json", "_data_files")) is not None:
        yield from (folder / part for part in parts)
    else:
        for entry in sorted(folder.iterdir()):
            if not entry.name.startswith((".", "~$", "__MACOSX")):
                yield from _walk(entry, above | {real}) if entry.is_dir() else [entry]


def _saved(file: Path, key: str) -> list[str] | None:
    """The splits or files that `datasets`' save_to_disk listed, or None where the file is something else."""
    try:
        return [entry if isinstance(entry, str) else entry["filename"] for entry in json.loads(file.read_bytes())[key]]
    except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):
        return None


def _training_split(folder: Path, splits: list[str]) -> str:
    if len(splits) == 1:
        return splits[0]
    if "train" not in splits:
        raise ValueError(f"{folder} has the splits {splits} and no 'train'; give the folder of the one to read.")
    others = ", ".join(split for split in splits if split != "train")
    _warn(f"{folder}: only the train split is read, not {others}. The path {folder / 'train'} ends this warning.")
    return "train"


def _data_files(source: Path, found: list[Path]) -> list[Path]:
    """Leaves out what is plainly not data, and warns of whatever else it leaves out."""
    pictures = {file.with_suffix("") for file in found if IMAGE_NAME.fullmatch(file.name)}
    others = (file for file in found if not IMAGE_NAME.fullmatch(file.name) and not _PAPERWORK.fullmatch(file.name))
    formats = {file: format_of_name(file) for file in _distinct(list(map(_index_of, others)))}
    # Beside structured data, a text file is more often a note or a list of names than a corpus.
    wanted = set(formats.values()) - {None, "lines"} or {"lines"}
    files = [file for file, kind in formats.items() if kind in wanted]
    left = [file for file, kind in formats.items() if kind not in wanted]
    if not files:
        advice = f" It has {_some(left)}; to read those, give a glob and `format`." if left else ""
        raise ValueError(f"{source} has no JSON, CSV, TSV, Parquet, Arrow, text or Megatron file.{advice}")
    if left:
        _warn(f"{source}: {len(left):,} file(s) are not read: {_some(left)}. List paths or globs to choose the files.")
    if beside := [file for file in files if formats[file] == "lines" and file.with_suffix("") in pictures]:
        raise ValueError(
            f"{source}: {_some(beside)} seem to be captions, and would be read without their images. "
            "List them in a metadata.csv with `file_name` and `caption`, or give a glob to read the text alone."
        )
    _check_overlap(source, files)
    return files


def _check_overlap(source: Path, files: list[Path]) -> None:
    stems = [file.with_name(_bare(file).stem) for file in files]
    counts = Counter(stems)
    if copies := [file for file, stem in zip(files, stems, strict=True) if counts[stem] > 1]:
        _warn(f"{source}: {_some(copies)} may hold the same rows, and all are read. A glob chooses among them.")
    shared = len(os.path.commonpath([file.parent for file in files]))
    splits = {file: found for file in files if (found := _SPLIT.search(str(file)[shared:]))}
    held_out = [file for file, found in splits.items() if not found[1]]
    if 0 < len(held_out) < len(splits):
        _warn(f"{source}: {_some(held_out)} would be trained on with the rest. A glob chooses the training files.")


def _some(files: list[Path]) -> str:
    names = ", ".join(f"{file.parent.name}/{file.name}" for file in files[:5])
    return names + (f" and {len(files) - 5:,} more" if len(files) > 5 else "")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
