"""Times what a build does beside tokenizing: what is not shared out, small changes, `rows`, checksums and Ray.

python scripts/benchmark_build.py [--chats FILE] [--megabytes 300] [--only NAME,...]

The chats are those of benchmark_prepare.py, repeated with a number in front. Each timed build has a process of its own.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from benchmark_prepare import OPTIONS, last_line, made_chats, medians, read_rows, report, seconds, write_rows
from loopback_ray import loopback_cluster

from packing.core.cache import cache_folder
from packing.core.folders import CheckedArray
from packing.prepare import SourceOptions, TokenStore, prepare_source
from packing.recipe import Recipe, build_folder

TIMED_BUILD = """
import json, sys, time
from packing.prepare import SourceOptions, prepare_source
from packing.prepare.build import building, workers
from packing.prepare.build.row_limit import RowLimit
tokenizer, cache, count, rows, *sources = sys.argv[1:]
attempt, in_tasks, times = workers._attempt, [], []

def timed(*task):
    began = time.thread_time()
    outcome = attempt(*task)
    in_tasks.append(time.thread_time() - began)
    return outcome

workers._attempt = timed
for source in sources:
    in_tasks.clear()
    how = {"cache_dir": cache, "num_workers": int(count), "limit": RowLimit(int(rows), 1234) if int(rows) else None}
    cpu, wall, own = time.process_time(), time.perf_counter(), time.thread_time()
    prepare_source(source, SourceOptions(tokenizer=tokenizer), **how)
    times.append([time.process_time() - cpu, time.perf_counter() - wall, time.thread_time() - own - sum(in_tasks)])
print(json.dumps(times))
"""
FILES = 30


class Times(NamedTuple):
    cpu: float  # Of the first process.
    wall: float
    serial: float  # CPU seconds outside the tasks and the threads that hash files.


def timed_builds(cache: Path, workers: int, *sources: Path, rows: int = 0) -> list[Times]:
    printed = last_line(sys.executable, "-c", TIMED_BUILD, OPTIONS.tokenizer, cache, workers, rows, *sources)
    return [Times(*each) for each in json.loads(printed)]


def after_loading(source: Path, cache: Path, rows: int = 0) -> Times:
    """A little new text comes first, which loads the tokenizer."""
    start = write_rows(cache.parent / "start.jsonl", iter([{"text": f"{time.time()} " + "Some words. " * 10_000}]), 0)
    return timed_builds(cache, 1, start, source, rows=rows)[1]


def in_files(chats: Path, files: int) -> tuple[Path, list[bytes]]:
    """A folder with all but the last 2% of the chats, and those."""
    lines, folder = chats.read_bytes().splitlines(keepends=True), chats.parent / f"{files} files"
    kept = len(lines) * 98 // 100
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for number in range(files):
        own = lines[kept * number // files : kept * (number + 1) // files]
        (folder / f"b{number:02}.jsonl").write_bytes(b"".join(own))
    time.sleep(2)  # A file that is fresher is hashed at every start.
    return folder, lines[kept:]


def emptied(cache: Path) -> Path:
    for name in ("stores", "shards", "digests"):
        shutil.rmtree(cache / name, ignore_errors=True)
    return cache


def text_changes(chats: Path, cache: Path, files: int) -> None:
    folder, rest = in_files(chats, files)
    full = after_loading(folder, emptied(cache))
    report(
        f"not shared out, {files} file(s)",
        f"{full.cpu:.2f} s",
        f"{full.serial:.3f} s",
        full.serial / full.cpu,
        "< 0.005",
    )
    half = len(rest) // 2
    for what, name, lines in ("rows appended", f"b{files - 1:02}", rest[:half]), ("a file added", "a", rest[half:]):
        with (folder / f"{name}.jsonl").open("ab") as file:
            file.writelines(lines)
        time.sleep(2)
        again = after_loading(folder, cache)
        report(f"1% more, {what}", f"{full.cpu:.2f} s", f"{again.cpu:.3f} s", again.cpu / full.cpu, "<= 0.03")
    store = prepare_source(folder, OPTIONS, cache_dir=cache)
    tokens, stored = int(store.lengths.sum()), store.manifest
    print(
        f"{tokens:,} tokens, {len(store):,} samples, {len(stored.parts)} parts, {stored.bytes / tokens:.2f} B a token"
    )
    print(
        f"{tokens / full.cpu:,.0f} tokens a second; the index has {stored.index.bytes / len(store):.0f} bytes a sample"
    )
    if files > 1:
        few = after_loading(folder, cache, rows=len(store) // 100)
        report("`rows` at 1% of the source", f"{full.cpu:.2f} s", f"{few.cpu:.2f} s", few.cpu / full.cpu, "")


def cores(chats: Path, cache: Path) -> None:
    folder, _ = in_files(chats, FILES)
    one, two = (timed_builds(emptied(cache), workers, folder)[0].wall for workers in (1, 2))
    report("two cores over one", f"{one:.1f} s", f"{two:.1f} s", one / two, ">= 1.85")
    # Two virtual cores may be one real one. Builds that share nothing show what the machine allows.
    caches = emptied(cache), shutil.copytree(cache, cache.with_name("second cache"))
    with ThreadPoolExecutor(2) as pool:
        both = max(pool.map(lambda own: timed_builds(own, 1, folder)[0].wall, caches))
    report("two separate builds at once, over one", f"{one:.1f} s", f"{both:.1f} s", 2 * one / both, "")


def for_each_sample(cache: Path, count: int = 3_000_000) -> None:
    """What is left for one core once a large source's parts are made: its index, the splits, the plan, the folder."""
    file = write_rows(cache.parent / "short.jsonl", ({"text": f"{n:x}" + "." * (n % 19)} for n in range(count)), 1e6)
    keys = {"tokenizer": "bytes", "max_length": 256, "validation": 0.001, "cache_dir": str(cache)}
    recipe = Recipe.load(keys | {"sources": [str(file)]})
    time.sleep(2)  # A file that is fresher is hashed at every start.
    build_folder(recipe, cache.parent / "first plan")
    shutil.rmtree(cache / "stores")
    taken = seconds(lambda: build_folder(recipe, cache.parent / "second plan"))
    shutil.rmtree(cache / "stores")
    tracemalloc.start()
    build_folder(recipe, cache.parent / "third plan")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"on one core, for each of {count:,} samples: {taken / count * 1e6:.2f} µs and {peak / count:.0f} bytes")


def image_change(cache: Path, count: int = 10_000) -> None:
    from PIL import Image

    folder, pixels = cache.parent / "images", np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
    rows = ({"image": f"{number}.jpg", "caption": f"Picture number {number}."} for number in range(count))
    file = write_rows(folder / "rows.jsonl", rows, 1e6)
    Image.fromarray(pixels).save(folder / "0.jpg")
    for number in range(1, count):
        shutil.copyfile(folder / "0.jpg", folder / f"{number}.jpg")
    time.sleep(2)  # A file that is fresher is hashed at every start.
    full = seconds(lambda: prepare_source(file, cache_dir=cache, num_workers=1))
    for how in ("all", "sample", "none"):
        options = SourceOptions(check_images=how)
        warm = seconds(lambda options=options: prepare_source(file, options, cache_dir=cache))
        print(f"a warm start on {count:,} images, check_images: {how}: {warm * 1e3:.0f} ms")
    Image.fromarray(pixels[::-1]).save(folder / "5000.jpg")
    again = seconds(lambda: prepare_source(file, cache_dir=cache, num_workers=1))
    report(f"one of {count:,} images replaced", f"{full:.2f} s", f"{again:.2f} s", again / full, "< 0.1")


def checksums(chats: Path, cache: Path) -> None:
    """One pass over a store that has just been opened, with its checks and without."""
    from packing import PackCollator

    checked, collate = prepare_source(chats, OPTIONS, cache_dir=cache), PackCollator()
    packs = [
        each.tolist() for each in np.array_split(np.random.default_rng(0).permutation(len(checked)), len(checked) // 10)
    ]

    def fetch(store: TokenStore) -> float:
        return seconds(lambda: sum(len(store.__getitems__(pack)) for pack in packs))

    def unchecked() -> float:
        with mock.patch.object(CheckedArray, "_check", lambda *_: None):
            return fetch(TokenStore(checked.folder))

    fetch(checked)
    first, later = medians(lambda: fetch(TokenStore(checked.folder)), unchecked, rounds=7)
    served = seconds(lambda: sum(len(collate([checked.__getitems__(pack)])) for pack in packs))
    for what, whole in ("reading", later), ("reading and collating", served):
        report(
            f"checking blocks, against {what}", f"{whole:.3f} s", f"{first - later:.3f} s", (first - later) / whole, ""
        )


def on_ray(chats: Path, cache: Path) -> None:
    """Each round has a cluster of its own, as a worker that has seen the text would remember its words."""
    start = write_rows(cache.parent / "start.jsonl", ({"text": f"{n} " * 999} for n in range(1200)), 1e6)

    def clustered() -> float:
        with loopback_cluster() as address:
            prepare_source(start, OPTIONS, cache_dir=emptied(cache), ray=address)  # It has both workers started.
            began = time.perf_counter()
            prepare_source(chats, OPTIONS, cache_dir=cache, ray=address)
            return time.perf_counter() - began

    two, taken = medians(lambda: timed_builds(emptied(cache), 2, chats)[0].wall, clustered, rounds=5)
    report("two Ray nodes against two cores", f"{two:.1f} s", f"{taken:.1f} s", two / taken, ">= 0.8")


def main() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    parts = {
        "files": lambda: text_changes(chats, cache, FILES),
        "file": lambda: text_changes(chats, cache, 1),
        "cores": lambda: cores(chats, cache),
        "samples": lambda: for_each_sample(cache),
        "image": lambda: image_change(cache),
        "checksums": lambda: checksums(chats, cache),
        "ray": lambda: on_ray(chats, cache),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chats", type=Path, help="a JSONL file of chats to use")
    parser.add_argument("--megabytes", type=float, default=300)
    parser.add_argument("--only", default=",".join(parts))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder, cache = Path(temporary), Path(temporary, "cache")
        if (cache_folder() / "tokenizers").is_dir():  # Saves importing transformers.
            shutil.copytree(cache_folder() / "tokenizers", cache / "tokenizers")
        given = [row["messages"] for row in read_rows(arguments.chats)] if arguments.chats else made_chats()
        rows = (
            {"messages": [first | {"content": f"{number}. {first['content']}"}, *rest]}
            for number, (first, *rest) in enumerate(cycle(given))
        )
        chats = write_rows(folder / "chats.jsonl", rows, arguments.megabytes)
        first = write_rows(folder / "first.jsonl", iter([{"text": "Reads the tokenizer."}]), 0)
        prepare_source(first, OPTIONS, cache_dir=cache)
        print(f"{f'{chats.stat().st_size / 1e6:.1f} MB of chats':<48}{'against':>20}{'ours':>20}{'ratio':>8}  target")
        for name in arguments.only.split(","):
            parts[name]()


if __name__ == "__main__":
    main()
