"""Times `packplan inspect` and `show` on a large stored plan, beside the time that building the plan took.

    python scripts/benchmark_inspect.py [--samples 100000000] [--data FOLDER]

Each job is a fresh process, and its time includes its imports. Memory is the peak of private pages: a stored plan
is mapped, so its own pages belong to the file cache.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

SETTINGS = {"next_fit": "bridge", "lookahead": "exact"}  # The quickest plan to build, and the command's default.
BUILD = """
import sys, time
start = time.perf_counter()
import numpy as np
from packing import build_plan
lengths = np.array_split(np.load(sys.argv[1]), 3)
plan = build_plan(lengths, [1, 1, 1], int(sys.argv[2]), "drop", strategy=sys.argv[3], mixing=sys.argv[4])
print(time.perf_counter() - start)
plan.save(sys.argv[5])
"""


def make_lengths(samples: int, data: Path | None) -> tuple[np.ndarray, int]:
    """Wikipedia's lengths at 512 put two samples in a pack, and many packs are the hard case for a report."""
    rng = np.random.default_rng(0)
    if data is None:
        pool = np.clip(rng.lognormal(5.3, 0.8, 1_000_000), 5, 512)
    else:
        lengths, counts = np.loadtxt(data / "lengths/wikipedia_512.csv", delimiter=",", skiprows=1, unpack=True)
        pool = rng.choice(lengths, 1_000_000, p=counts / counts.sum())
    return np.resize(pool.astype(np.int32), samples), 512


def run(*arguments: object) -> tuple[float, float, str]:
    """Seconds, peak private megabytes, and the output."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=output, stderr=errors)
        while process.poll() is None:
            memory = process.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.01)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise subprocess.SubprocessError(errors.read())
        return seconds, peak / 1e6, output.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=100_000_000)
    parser.add_argument("--data", type=Path, help="a folder with lengths/wikipedia_512.csv; else lengths are generated")
    options = parser.parse_args()

    print(f"--help: {min(run('-m', 'packing', '--help')[0] for _ in range(3)):.2f} s")
    print(f"{options.samples:,} samples\n{'plan':<11}{'job':<16}{'seconds':>8}{'of build':>10}{'MB':>7}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        plan, page, small, large = (folder / name for name in ("plan", "page.html", "small.npy", "large.npy"))
        lengths, max_length = make_lengths(options.samples, options.data)
        np.save(small, lengths[:10_000])
        np.save(large, lengths)
        del lengths
        for strategy, mixing in SETTINGS.items():
            run("-c", BUILD, small, max_length, strategy, mixing, plan)  # So that nothing is timed while it compiles.
            run("-m", "packing", "inspect", plan)
            _, memory, output = run("-c", BUILD, large, max_length, strategy, mixing, plan)
            build = float(output)
            print(f"{strategy:<11}{'build_plan':<16}{build:>8.2f}{1:>10.2f}{memory:>7.0f}")
            jobs = {
                "inspect": ["inspect", plan],
                "inspect --html": ["inspect", plan, "--html", page],
                "show --step": ["show", plan, "--step", options.samples // 500, "--global-batch-size", 64],
                "show --sample": ["show", plan, "--sample", "1:5"],
            }
            for name, arguments in jobs.items():
                seconds, memory, _ = run("-m", "packing", *arguments)
                print(f"{strategy:<11}{name:<16}{seconds:>8.2f}{seconds / build:>10.2f}{memory:>7.0f}", flush=True)
        print(f"The page has {page.stat().st_size / 1000:.0f} kB.")


if __name__ == "__main__":
    main()
