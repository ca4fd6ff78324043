"""`packplan cache`: what the cache holds, and pruning it."""

import argparse
import json
import re
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from packing.cli.output import has_colour, tell, terminal_width

if TYPE_CHECKING:
    from packing.prepare.build.pruning import Entry

_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_BYTES = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_BYTE_SPELLINGS = {name.lower(): size for name, size in _BYTES.items()}
_BYTE_SPELLINGS |= {f"{letter}ib": 1024**power for power, letter in enumerate("kmgt", 1)}
_BYTE_SPELLINGS |= {letter: 1000**power for power, letter in enumerate("kmgt", 1)}
_OTHER_KINDS = {"shard": "finished shards", "plan": "plans", "copy": "copies of plans at URLs"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--older-than", type=_age, metavar="AGE", help="remove what has not been used for this long, such as 30d")
    add("--max-size", type=_size, metavar="SIZE", help="remove the longest unused until this much is left: 200GB")
    add("--dry-run", action="store_true", help="only say what would be removed")
    add("--cache-dir", metavar="FOLDER", help="the cache (default: $PACKPLAN_CACHE, or ~/.cache/packplan)")
    add("--json", action="store_true", help="print JSON")


def cache(arguments: argparse.Namespace) -> int:
    from packing.core.cache import cache_folder
    from packing.prepare.build.pruning import entries, prune

    folder = cache_folder(arguments.cache_dir)
    is_pruning = arguments.older_than is not None or arguments.max_size is not None
    if arguments.dry_run and not is_pruning:
        raise ValueError("--dry-run needs something to try; give --older-than or --max-size too.")
    found = entries(folder)
    about = {entry.path: entry.about() for entry in found if entry.kind == "store"}
    in_use: list[Entry] = []
    if is_pruning:
        limits = {"older_than": arguments.older_than, "max_bytes": arguments.max_size}
        found, in_use = prune(folder, **limits, dry_run=arguments.dry_run)
    stores = [_totals([each]) | {"folder": str(each.path)} | about[each.path] for each in found if each.path in about]
    others = {kind: _totals([entry for entry in found if entry.kind == kind]) for kind in _OTHER_KINDS}
    total = sum(entry.bytes for entry in found)
    if arguments.json:
        listing = {"folder": str(folder), "removed": is_pruning and not arguments.dry_run, "bytes": total}
        print(json.dumps(listing | {"stores": stores[::-1], "others": others, "in_use": len(in_use)}, indent=1))
    else:
        if found:
            print(_as_table(stores[::-1], others))
        verb = "would be removed from" if arguments.dry_run else "removed from" if is_pruning else "in"
        print(f"{_shown_size(total)} {verb} {folder}")
    if in_use:
        tell(f"{_shown_size(sum(entry.bytes for entry in in_use))} stay, as a build or a loader is using them.")
    return 0


def _totals(entries: Sequence["Entry"]) -> dict[str, Any]:
    last_use = max((entry.last_use for entry in entries), default=None)
    return {"count": len(entries), "bytes": sum(entry.bytes for entry in entries), "last_use": last_use}


def _as_table(stores: list[dict[str, Any]], others: dict[str, dict[str, Any]]) -> str:
    from packing.report.text import Table, rendered, tabled

    labelled = [([each["source"] or "(unfinished or damaged)", _files(each["files"])], each) for each in stores]
    labelled += [([f"({_OTHER_KINDS[kind]}: {each['count']:,})", ""], each) for kind, each in others.items()]
    rows = [
        [*labels, _shown_size(each["bytes"]), time.strftime("%Y-%m-%d %H:%M", time.localtime(each["last_use"]))]
        for labels, each in labelled
        if each["count"]
    ]
    table = Table(header=["Source", "Files", "Size", "Last use"], rows=rows, labels=2)
    return rendered([tabled(table, terminal_width())], terminal_width(), has_colour())


def _files(files: list[str]) -> str:
    return f"{files[0]} and {len(files) - 1:,} more" if len(files) > 1 else "".join(files)


def _shown_size(size: int) -> str:
    unit = next((unit for unit in reversed(_BYTES) if size >= _BYTES[unit] * 0.9995), "B")
    return f"{size / _BYTES[unit]:.3g} {unit}"


def _amount(text: str, units: Mapping[str, int], advice: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]*)", text.strip().lower())
    if not match or (match[2] not in units and (match[2] or float(match[1]))):
        raise argparse.ArgumentTypeError(f"{text!r} is not {advice}")
    return float(match[1]) * units.get(match[2], 0)


def _age(text: str) -> float:
    return _amount(text, _SECONDS, "an age; give one such as 90min, 12h, 30d or 2w")


def _size(text: str) -> int:
    return int(_amount(text, _BYTE_SPELLINGS, "a size; give one such as 500MB or 2TB"))
