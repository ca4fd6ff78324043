"""Times what a build does beside tokenizing: small changes, checksums, and Ray.

python scripts/benchmark_build.py [--chats FILE] [--megabytes 100] [--only NAME,...]

The chats are those of benchmark_prepare.py. Each timed build has a process of its own, and loads the tokenizer.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from benchmark_prepare import OPTIONS, last_line, made_chats, medians, report, seconds, write_rows
from loopback_ray import loopback_cluster

from packing.core.cache import cache_folder
from packing.core.folders import CheckedArray
from packing.prepare import SourceOptions, TokenStore, prepare_source

TIMED_BUILD = """
import json, sys, time
import packing.prepare.build.building
from packing.prepare import SourceOptions, prepare_source
tokenizer, cache, workers, *sources = sys.argv[1:]
times = []
for source in sources:
    cpu, wall = time.process_time(), time.perf_counter()
    prepare_source(source, SourceOptions(tokenizer=tokenizer), cache_dir=cache, num_workers=int(workers))
    times.append([time.process_time() - cpu, time.perf_counter() - wall])
print(json.dumps(times))
"""


def timed_builds(cache: Path, workers: int, *sources: Path) -> list[list[float]]:
    """For each source in turn, the CPU seconds of the first process, and the seconds."""
    return json.loads(last_line(sys.executable, "-c", TIMED_BUILD, OPTIONS.tokenizer, cache, workers, *sources))


def start_and_build(source: Path, cache: Path) -> tuple[float, float]:
    """CPU seconds for a little new text, which loads the tokenizer, and then for the source."""
    start = write_rows(cache.parent / "start.jsonl", iter([{"text": f"{time.time()} " + "Some words. " * 10_000}]), 0)
    (loading, _), (building, _) = timed_builds(cache, 1, start, source)
    return loading, building


def emptied(cache: Path) -> Path:
    for name in ("stores", "shards", "digests"):
        shutil.rmtree(cache / name, ignore_errors=True)
    return cache


def text_changes(chats: Path, cache: Path) -> None:
    lines, folder = chats.read_bytes().splitlines(keepends=True), cache.parent / "changing"
    share = len(lines) // 100
    folder.mkdir()
    (folder / "b.jsonl").write_bytes(b"".join(lines[: -2 * share]))
    loading, full = start_and_build(folder, emptied(cache))
    for what, name, rows in ("rows appended", "b", lines[:-share]), ("a file added", "a", lines[-share:]):
        (folder / f"{name}.jsonl").write_bytes(b"".join(rows))
        _, again = start_and_build(folder, cache)
        for how, more in ("", 0.0), (", with loading", loading):
            shown = f"{full + more:.2f} s", f"{again + more:.2f} s"
            report(f"1% more, {what}{how}", *shown, (again + more) / (full + more), "< 0.1")
    store = prepare_source(folder, OPTIONS, cache_dir=cache)
    tokens, size = int(store.lengths.sum()), (store.folder / "arrays.bin").stat().st_size
    print(f"{tokens:,} tokens in {len(store):,} samples: {size / tokens:.2f} bytes a token in the store")
    shutil.rmtree(store.folder)
    (cache / "digests").rename(cache / "old digests")
    ((alone, _),) = timed_builds(cache, 1, folder)
    report("all but the shards: hashing, cutting, merging", f"{full:.2f} s", f"{alone:.2f} s", alone / full, "")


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
        with mock.patch.object(CheckedArray, "covering", lambda self, _: self._array):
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

    two, taken = medians(lambda: timed_builds(emptied(cache), 2, chats)[0][1], clustered, rounds=5)
    report("two Ray nodes against two cores", f"{two:.1f} s", f"{taken:.1f} s", two / taken, ">= 0.8")


def main() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    parts = {
        "text": lambda: text_changes(chats, cache),
        "image": lambda: image_change(cache),
        "checksums": lambda: checksums(chats, cache),
        "ray": lambda: on_ray(chats, cache),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chats", type=Path, help="a JSONL file of chats to use")
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--only", default=",".join(parts))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder, cache = Path(temporary), Path(temporary, "cache")
        if (cache_folder() / "tokenizers").is_dir():  # Saves importing transformers.
            shutil.copytree(cache_folder() / "tokenizers", cache / "tokenizers")
        rows = ({"messages": chat} for chat in made_chats())
        chats = arguments.chats or write_rows(folder / "chats.jsonl", rows, arguments.megabytes)
        first = write_rows(folder / "first.jsonl", iter([{"text": "Reads the tokenizer."}]), 0)
        prepare_source(first, OPTIONS, cache_dir=cache)
        print(f"{f'{chats.stat().st_size / 1e6:.1f} MB of chats':<48}{'against':>20}{'ours':>20}{'ratio':>8}  target")
        for name in arguments.only.split(","):
            parts[name]()


if __name__ == "__main__":
    main()
