"""What a file's name says about it."""

import functools
import re
from pathlib import PurePosixPath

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


@functools.lru_cache(maxsize=1 << 14)  # Finding, keying and reading each ask.
def stem_and_ending(file: str) -> tuple[str, str]:
    """Both `a.JSONL` and `a.jsonl.gz` give "a" and ".jsonl"."""
    stem, ending = split_ending(paths.name(file))
    if ending.lower() in _COMPRESSED:
        stem, ending = split_ending(stem)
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
