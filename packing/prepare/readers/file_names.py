"""What a file's name says about it."""

import functools
import glob
import os
import re
import string
from collections import defaultdict
from pathlib import PurePosixPath
from typing import NamedTuple

from packing.core import paths

FORMAT_OF_ENDING = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".txt", ".text", ".token"), "lines"),
    **dict.fromkeys((".tar", ".tgz"), "tar"),
    ".csv": "csv",
    ".idx": "megatron",
}
_COMPRESSED = (".gz", ".zst", ".zstd", ".gzip", ".bz2", ".xz")
_HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w.-]+")


def split_ending(name: str) -> tuple[str, str]:
    """As pathlib's stem and suffix, at a tenth of the cost."""
    stem, dot, ending = name.rpartition(".")
    return (stem, dot + ending) if stem and ending and "/" not in ending and stem[-1] != "/" else (name, "")


def without_compression(name: str) -> str:
    stem, ending = split_ending(name)
    return stem if ending.lower() in _COMPRESSED else name


@functools.lru_cache(maxsize=1 << 14)  # Finding, keying and reading each ask.
def stem_and_ending(file: str) -> tuple[str, str]:
    """Both `a.JSONL` and `a.jsonl.gz` give "a" and ".jsonl"."""
    stem, ending = split_ending(without_compression(paths.name(file)))
    return stem, ending.lower()


def format_of_name(file: str) -> str | None:
    return FORMAT_OF_ENDING.get(stem_and_ending(file)[1])


def default_name(path: str) -> str:
    """`data/maths.jsonl.gz` is "maths", and `chats/*.json` is "chats"."""
    # Other braces may be part of a folder's name.
    patterns = r"[*?[]|\{\d+\.\.\d+\}"
    plain_parts = [part for part in PurePosixPath(path).parts if not re.search(patterns, part)] or [path]
    compressed = "|".join(map(re.escape, _COMPRESSED))
    return re.sub(rf"(?<=.)(\.[A-Za-z]+)?({compressed})?$", "", plain_parts[-1], count=1)


def looks_like_hub(text: str) -> bool:
    """Whether a path that leads nowhere has the form `owner/dataset`."""
    return bool(_HUB_NAME.fullmatch(text)) and format_of_name(text) is None


_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_ALSO_TOPICS = ("dev", "eval", "evaluation", "testing")
_SPLIT_WORD = re.compile(rf"(?i)(?<![a-z])({'|'.join(_SPLITS)})(?:set)?(?![a-z])")
_WORD = re.compile(r"(?<![a-z0-9])[a-z]{3,}(?![a-z0-9])")  # Not shard numbers, hashes, or the "of" between them.


class _Named(NamedTuple):
    word: str
    others: tuple[str, ...]  # The other words in that name.
    path: str  # The folder that has the name, or a glob for the file and its fellow shards.


def paths_by_split(files: list[str]) -> dict[str, list[str]]:
    """Paths that part the files into their splits, with "train" first. Empty unless some are held out and some not."""
    shared = os.path.commonprefix(files)  # noqa: RUF071 - A word in the start of every name tells none apart.
    top, own = shared.rfind("/") + 1, len(shared.rstrip(string.ascii_letters))
    named = {file: name for file in files if (name := _named(file, own))}
    if not _are_splits(files, list(named.values())):
        return {}
    groups: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for file in files:
        if name := named.get(file):
            groups[_SPLITS[name.word], name.path].append(file)
        else:
            groups["train", _numbered_like(file, top)].append(file)
    paths: dict[str, list[str]] = {split: [] for split in ("train", "validation", "test")}
    for (split, path), members in groups.items():
        paths[split].append(members[0] if len(members) == 1 and glob.has_magic(path) else path)
    return {split: found for split, found in paths.items() if found} if paths["train"] else {}


def _are_splits(files: list[str], names: list[_Named]) -> bool:
    trained = {name.others for name in names if _SPLITS[name.word] == "train"}
    held = [name for name in names if _SPLITS[name.word] != "train"]
    paired = any(name.others in trained for name in held)
    if all(format_of_name(file) in ("lines", None) for file in files):  # Documents are named after their subjects.
        return paired and 2 * len(names) > len(files)
    if held and (paired or () in trained or (trained and len(names) == len(files))):
        return True
    return any(not name.others and name.word not in _ALSO_TOPICS for name in held)


def _named(file: str, own: int) -> _Named | None:
    """By the first split's word in `file[own:]`."""
    if (found := _SPLIT_WORD.search(file, own)) is None:
        return None
    start, stop = file.rfind("/", 0, found.start()) + 1, file.find("/", found.end())
    if stop >= 0:
        name, path = file[start:stop], file[:stop]
    else:
        name = stem_and_ending(file)[0]
        path = glob.escape(file[: found.end() + 1]) + "*" + file[max(start + len(name), found.end() + 1) :]
    return _Named(found[1].lower(), tuple(_WORD.findall(_SPLIT_WORD.sub(" ", name).lower())), path)


def _numbered_like(file: str, top: int) -> str:
    return glob.escape(file[:top]) + re.sub(r"\d+", "[0-9]*", glob.escape(file[top:]))
