"""Measures the packing strategies beside other packers.

    python scripts/benchmark_strategies.py [--data FOLDER] [--only quality speed mixes memory peers] [--samples N ...]

A peer that is missing is left out, with a line that says how to install it. Megatron-Bridge's packer is found in
the environment that `make test` sets up for it, .venv-bridge.
"""

import argparse
import gc
import importlib
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import numpy as np

from packing import pack_lengths
from packing.algorithms import STRATEGIES, Problem, pack_problem
from samplers.schedule import Mix, look_up, make_schedule

# Stand-ins for the public histograms: samples, longest length, and the mean and deviation of the logarithm.
GENERATED = {
    "wikipedia_512": (16_279_552, 512, 5.4, 0.8),
    "squad_384": (88_641, 384, 5.1, 0.35),
    "openchat_2048": (6_144, 2048, 7.5, 0.8),
    "mooncake_conv": (12_031, 131_072, 8.9, 1.0),
}
QUALITY = [
    ("wikipedia_512", 512),
    ("squad_384", 384),
    ("squad_384", 512),
    ("squad_384", 1024),
    ("openchat_2048", 2048),
    ("mooncake_conv", 131_072),
    ("captions", 2048),
    ("threes", 2048),
]
SPEED = [("wikipedia_512", 512), ("openchat_2048", 2048), ("openchat_2048", 32_768), ("mooncake_conv", 131_072)]
MIXES = [  # Histograms, each with the number of sources that it is cut into; and max_length.
    ({"wikipedia_512": 1, "squad_384": 1}, 512),
    ({"squad_384": 1, "openchat_2048": 1}, 2048),
    ({"wikipedia_512": 1, "squad_384": 1, "openchat_2048": 1}, 8192),
    (dict.fromkeys(GENERATED, 1), 131_072),
    ({"wikipedia_512": 500, "openchat_2048": 500}, 2048),
    ({"wikipedia_512": 1, "openchat_2048": 999}, 2048),
]
PEERS = {
    "lightbinpack": ("lightbinpack", "pip install lightbinpack"),
    "TRL pack_dataset": ("trl.data_utils", "pip install --no-deps trl"),
    "Bridge first fit": ("megatron.bridge.data.packing.algorithms", "run this script with .venv-bridge/bin/python"),
    "seqpacker": ("seqpacker", "pip install seqpacker"),
}


def lengths_of(name, data, samples=None):
    """The whole histogram in a random order, or so many draws from it."""
    rng = np.random.default_rng(0)
    if name in ("captions", "threes"):
        whole = rng.integers(*{"captions": (190, 231), "threes": (500, 900)}[name], 100_000)
    elif data:
        whole = np.repeat(*np.loadtxt(data / f"lengths/{name}.csv", delimiter=",", skiprows=1, dtype=np.int32).T)
    else:
        count, longest, mean, deviation = GENERATED[name]
        whole = rng.lognormal(mean, deviation, count).clip(1, longest)
    whole = whole.astype(np.int32)
    return rng.permutation(whole) if samples is None else rng.choice(whole, samples)


@cache
def peer_module(name):
    module, how = PEERS[name]
    try:
        return importlib.import_module(module)
    except ImportError:
        print(f"({name} is left out: {how})")
        return None


def peer_job(name, lengths, max_length):
    """A call that packs the lengths. Putting them in the peer's own form is not part of it."""
    module = peer_module(name)
    if module is None:
        return None
    if name == "lightbinpack":
        return partial(module.obfd, lengths.tolist(), max_length)
    if name == "Bridge first fit":
        return partial(module.first_fit_decreasing, lengths.tolist(), max_length)
    if name == "seqpacker":
        as_list = lengths.tolist()
        return lambda: module.pack_sequences(as_list, capacity=max_length, strategy="obfd").bins
    import datasets
    import pyarrow

    datasets.disable_progress_bars()
    offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
    tokens = pyarrow.ListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int8))
    rows = datasets.Dataset(pyarrow.table({"input_ids": tokens}), fingerprint="benchmark")
    # One batch, or it would pack each thousand rows apart.
    return partial(module.pack_dataset, rows, max_length, "bfd", {"batch_size": len(lengths)})


def timed(job, repeats=1):
    """The least processor time of some runs with the garbage collector off, and the last result."""
    times = []
    gc.disable()
    for _ in range(repeats):
        result = None
        start = time.process_time()
        result = job()
        times.append(time.process_time() - start)
    gc.enable()
    return min(times), result


def quality(data, _):
    print("\nPacks (fill) for each whole histogram")
    print(f"{'':24}", *(f"{strategy:>20}" for strategy in STRATEGIES), f"{'bound':>11} {'optimal in':>10}")
    for name, max_length in QUALITY:
        lengths = lengths_of(name, data)
        cells = []
        for strategy in STRATEGIES:
            seconds, groups = timed(partial(pack_lengths, lengths, max_length, strategy))
            cells.append(f"{len(groups):,} ({lengths.sum() / max_length / len(groups):.2%})".rjust(20))
        print(f"{name:16} {max_length:7,}", *cells, f"{groups.lower_bound:11,} {seconds:8.1f} s")


def speed(data, sizes):
    print("\nTime beside lightbinpack.obfd")
    for samples in sizes:
        for name, max_length in SPEED:
            lengths = lengths_of(name, data, samples)
            line = f"{name:16} {max_length:7,} {samples:11,} samples"
            peer_seconds = peer_packs = None
            if job := peer_job("lightbinpack", lengths, max_length):
                peer_seconds, peer_packs = timed(job, 2 if samples <= 10**6 else 1)
                peer_packs = len(peer_packs)
                line += f" | peer {peer_seconds * 1000:6.0f} ms"
            for strategy in "next_fit", "lookahead", "best_fit":
                seconds, groups = timed(partial(pack_lengths, lengths, max_length, strategy), 3)
                line += f" | {strategy} {seconds * 1000:6.1f} ms" + (f" {peer_seconds / seconds:4.1f}x" if job else "")
            print(line + (f", {len(groups) - peer_packs:+} packs" if job else ""), flush=True)


def mixes(data, sizes):
    print("\nsteady beside lookahead and lightbinpack.obfd, with as many samples from each histogram")
    for names, max_length in MIXES:
        each, sources = sizes[0] // len(names), sum(names.values())
        lengths = [
            part for name, parts in names.items() for part in np.array_split(lengths_of(name, data, each), parts)
        ]
        schedule = make_schedule(Mix(list(map(len, lengths)), [[1] * sources], ["random"] * sources, "exact", 0))
        problem = Problem(look_up(schedule, lengths), max_length, sources=schedule.sources)
        line = f"{' + '.join(name.split('_')[0] for name in names):40} {sources:5} sources {max_length:7,}"
        for strategy in "lookahead", "steady":
            seconds, groups = timed(partial(pack_problem, problem, strategy), 3)
            strays = np.abs(np.cumsum(schedule.sources[groups.order] == 0) - np.cumsum(schedule.sources == 0)).max()
            line += f" | {strategy} {len(groups):7,} packs, strays {strays:4} samples, {seconds * 1000:4.0f} ms"
        if job := peer_job("lightbinpack", problem.sizes, max_length):
            line += f" | {timed(job, 2)[0] / seconds:.1f}x the peer's speed"
        print(line, flush=True)


def peers(data, _):
    print("\nOther packers beside best_fit, on 100,000 samples")
    for name, max_length in SPEED[:2]:
        lengths = lengths_of(name, data, 100_000)
        ours, groups = timed(partial(pack_lengths, lengths, max_length), 5)
        print(f"{name:16} {max_length:7,} {'best_fit':18} {ours * 1000:8.1f} ms {len(groups):8,} packs")
        for peer in PEERS:
            if job := peer_job(peer, lengths, max_length):
                seconds, packs = timed(job, 2)
                print(f"{'':24} {peer:18} {seconds * 1000:8.1f} ms {len(packs):8,} packs {seconds / ours:7.0f}x")


def memory(data, sizes):
    print("\nPeak memory beyond the lengths, in bytes a sample")
    if sys.platform != "linux":
        print("(left out: it reads Linux's /proc)")
        return
    packers = ["lookahead", "best_fit"] + ["lightbinpack"] * bool(peer_module("lightbinpack"))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "lengths.npy"
        for name, max_length in SPEED[0], SPEED[-1]:
            np.save(path, lengths_of(name, data, max(sizes)))
            line = f"{name:16} {max_length:7,} {max(sizes):11,} samples"
            for packer in packers:
                command = [sys.executable, __file__, "--peak-of", packer, str(path), str(max_length)]
                line += f" | {packer} {subprocess.check_output(command, text=True).strip()}"
            print(line, flush=True)


def print_peak(packer, path, max_length):
    """Runs in a process of its own, whose heap has no freed memory to reuse."""

    def job(lengths):
        if packer in PEERS:
            return peer_job(packer, lengths, int(max_length))
        return partial(pack_lengths, lengths, int(max_length), packer)

    def status(field):
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024

    lengths = np.load(path)
    job(lengths[:1000])()
    ready = job(lengths)
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    before = status("VmRSS")
    timed(ready)
    print(f"{(status('VmHWM') - before) / len(lengths):.1f}")


def main():
    parts = {part.__name__: part for part in (quality, speed, mixes, memory, peers)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a folder whose lengths/ holds the histograms (default: generated)")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--samples", nargs="+", type=int, default=[10**6, 10**7])
    parser.add_argument("--peak-of", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peak_of:
        print_peak(*arguments.peak_of)
        return
    for strategy in STRATEGIES:  # Compiles.
        pack_lengths(lengths_of("captions", None, 1000), 2048, strategy)
    for name in arguments.only:
        parts[name](arguments.data, arguments.samples)


if __name__ == "__main__":
    main()
