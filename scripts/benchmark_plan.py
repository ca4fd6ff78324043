"""Times planning beside Megatron-Bridge's loader, and measures how it scales.

    .venv-bridge/bin/python scripts/benchmark_plan.py [--data FOLDER] [--largest 100000000] [--only PART ...]

`make test` sets that environment up. In one without Bridge, the comparison is left out.
"""

import argparse
import gc
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from packing import PackPlan, build_plan

MAX_LENGTH = 2048


class Sized:
    """A sample with nothing but a length, the cheapest that Bridge can measure."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length


def make_lengths(samples, sources, data):
    rng = np.random.default_rng(0)
    pool = rng.lognormal(5.5, 0.7, 100_000).astype(np.int32).clip(1, MAX_LENGTH)
    if data:
        lengths, counts = np.loadtxt(data / "lengths/openchat_2048.csv", delimiter=",", skiprows=1, dtype=np.int32).T
        pool = np.repeat(lengths, counts)
    shares = np.array([0.513, 0.301, 0.186]) if sources == 3 else rng.dirichlet(np.full(sources, 5))
    sizes = np.diff((np.cumsum(shares) * samples).round().astype(int), prepend=0)
    return [np.resize(rng.choice(pool, min(size, 1_000_003)), size) for size in sizes]


def best_time(work, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def first_call(data, who):
    """A job plans once, so this runs in a process of its own. Importing the loader is not counted; loading numba is."""
    if who == "bridge":
        from megatron.bridge.models.stepfun.data.flickr8k.packed_dataloader import MixedPackedDataloader
    else:
        from packing import MixedPackedDataloader
    lengths = make_lengths(1_000_000, 3, data)
    datasets = [[Sized(length) for length in array.tolist()] for array in lengths]
    arguments, options = (datasets, [1, 1, 1], MAX_LENGTH), {"lengths": lengths} if who == "given" else {}
    gc.freeze()  # Collections should not charge anyone for the objects above.
    start = time.perf_counter()
    loader = MixedPackedDataloader(*arguments, **options)
    figures = {"first": time.perf_counter() - start}
    figures["packs"] = zlib.crc32(np.array(loader.packing_result.packed_sample_ranges, np.int64).tobytes())
    if who == "given":
        again = {"loader": partial(MixedPackedDataloader, *arguments, **options)}
        again["build_plan"] = partial(build_plan, lengths, *arguments[1:])
        figures |= {name: best_time(work, 10) for name, work in again.items()}
    print(json.dumps(figures))


def beside_bridge(data, _):
    def measured(who):
        command = [sys.executable, __file__, "--first-call", who, *(["--data", str(data)] if data else [])]
        return json.loads(subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).splitlines()[-1])

    build_plan(make_lengths(100, 3, data), [1, 1, 1], MAX_LENGTH)  # Compiles, as the first call after installing does.
    ours = {"measuring the samples": measured("measured"), "with lengths=": measured("given")}
    print("The loader's first call in a fresh process, 1M samples from 3 sources")
    for label, figures in ours.items():
        print(f"  packplan, {label}: {figures.pop('first'):.2f} s")
    packs = {figures.pop("packs") for figures in ours.values()}
    print("  later calls:", "; ".join(f"{name} {best * 1e3:.0f} ms" for name, best in ours["with lengths="].items()))
    if not importlib.util.find_spec("megatron"):
        print("Bridge is not installed here; run `make test-bridge`, then use .venv-bridge/bin/python.")
        return
    theirs = measured("bridge")
    assert packs == {theirs["packs"]}
    print(f"  Megatron-Bridge, measuring the samples: {theirs['first']:.1f} s, for the same packs")


def many_sources(data, samples):
    few, many = make_lengths(samples, 3, data), make_lengths(samples, 1000, data)
    for mixing in "bridge", "exact":
        a, b = (
            best_time(lambda x=x, m=mixing: build_plan(x, [1] * len(x), MAX_LENGTH, mixing=m), 5) for x in (few, many)
        )
        print(f"{samples:,} samples, {mixing}: 3 sources {a:.3f} s, 1,000 sources {b:.3f} s, {b / a:.1f} times")


def peak_memory():
    return next(int(line.split()[1]) * 1024 for line in Path("/proc/self/status").open() if "VmHWM" in line)


def at_scale(data, samples, mixing):
    lengths = make_lengths(samples, 3, data)
    build_plan([array[:100] for array in lengths], [1, 1, 1], MAX_LENGTH, mixing=mixing)
    Path("/proc/self/clear_refs").write_text("5")  # Restarts the peak.
    before = psutil.Process().memory_info().rss
    seconds = best_time(lambda: build_plan(lengths, [1, 1, 1], MAX_LENGTH, mixing=mixing), 2)
    peak = peak_memory() - before
    with tempfile.TemporaryDirectory() as folder:
        build_plan(lengths, [1, 1, 1], MAX_LENGTH, mixing=mixing).save(folder)
        stored = sum(path.stat().st_size for path in Path(folder).iterdir())
        loading = best_time(lambda: PackPlan.load(folder), 10)
    print(
        f"{samples:>11,} samples, {mixing}: {seconds:.2f} s, {seconds / samples * 1e9:.0f} ns a sample; "
        f"{peak / samples:.1f} bytes a sample at the peak, {stored / samples:.1f} stored; load {loading * 1e3:.1f} ms"
    )


class Zeros:
    def __init__(self, lengths):
        self.lengths = lengths

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return np.zeros(self.lengths[index], np.int8)


def worker_memory(data):
    from packing import MixedPackedDataloader

    dataset = MixedPackedDataloader([Zeros(array) for array in make_lengths(1_000_000, 3, data)], [1, 1, 1], MAX_LENGTH)
    sys.stdout.flush()
    if os.fork():
        os.wait()
        return
    readings = []
    for index in range(len(dataset)):
        dataset[index]
        if index in (1000, len(dataset) // 2, len(dataset) - 1):
            readings.append(f"{psutil.Process().memory_full_info().uss / 2**20:.1f}")
    print(f"A forked worker's private MiB at the start, middle and end of an epoch: {', '.join(readings)}", flush=True)
    os._exit(0)


def compiling(*_):
    script = (
        "import time; from packing import build_plan; start = time.perf_counter();"
        "build_plan([[1, 2], [3]], [1, 1], 8); print(f'{time.perf_counter() - start:.1f}')"
    )
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"NUMBA_CACHE_DIR": folder}
        cold, warm = (subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) for _ in "12")
    print(f"First call: {cold.strip()} s while compiling, {warm.strip()} s in later processes")


def scaling(data, largest):
    for mixing in "bridge", "exact":
        for samples in largest // 100, largest // 10, largest:
            at_scale(data, samples, mixing)
    for samples in 1_000_000, 10_000_000:
        many_sources(data, samples)
    worker_memory(data)


def continuing(data, largest):
    lengths, options = make_lengths(largest // 10, 3, data), {"mixing": "exact", "strategy": "steady"}
    old = build_plan(lengths, [1, 1, 1], MAX_LENGTH, **options)
    for label, past in ("a new plan", None), ("continued halfway", (old, len(old) // 2)):
        Path("/proc/self/clear_refs").write_text("5")
        before = psutil.Process().memory_info().rss
        seconds = best_time(partial(build_plan, lengths, [1, 1, 1], MAX_LENGTH, **options, continue_from=past), 2)
        peak = (peak_memory() - before) / (largest // 10)
        print(f"{largest // 10:,} samples, {label}: {seconds:.2f} s, {peak:.0f} bytes a sample at the peak")


def main():
    parts = {part.__name__: part for part in (compiling, scaling, continuing, beside_bridge)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a folder with lengths/openchat_2048.csv; else lengths are generated")
    parser.add_argument("--largest", type=int, default=100_000_000, help="samples in the largest plan")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--first-call", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.first_call:
        first_call(args.data, args.first_call)
        return
    for name in args.only:
        parts[name](args.data, args.largest)


if __name__ == "__main__":
    main()
