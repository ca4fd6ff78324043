"""How far `plan.balanced` cuts the slowest rank's modelled cost, beside greedy assignment alone.

    .venv/bin/python scripts/benchmark_balance.py [--data FOLDER]

Costs come from the model in packing/plan/cost.py. Nothing here is timed on a GPU.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from packing import build_plan
from packing.plan.cost import StepShape, pack_costs, pack_images, slowest_over_mean

MAX_LENGTH = 131_072
SHAPES = (64, 8), (16, 8), (1024, 128)


def read_lengths(data):
    if data is None:
        return np.random.default_rng(0).lognormal(8.9, 1.1, 12_000).clip(1, MAX_LENGTH).astype(np.int32)
    return np.repeat(*np.loadtxt(data / "lengths/mooncake_conv.csv", delimiter=",", skiprows=1, dtype=np.int32).T)


def greedy(costs, size, ranks):
    """The usual method: the costliest pack first, each to the least loaded rank that still has a place."""
    steps = -np.sort(-costs[: len(costs) // size * size].reshape(-1, size))
    loads, taken = np.zeros((2, len(steps), ranks))
    for packs in steps.T:
        chosen = np.arange(len(steps)), np.where(taken < size // ranks, loads, np.inf).argmin(axis=1)
        loads[chosen] += packs
        taken[chosen] += 1
    return loads.max(axis=1).sum() / loads.mean(axis=1).sum()


def forward_passes(lengths):
    """Steps of 32 packs on 8 ranks, where one sample in 15 has an image."""
    images = (np.random.default_rng(0).random(len(lengths)) < 1 / 15).astype(int)
    options = {"strategy": "lookahead", "mixing": "exact", "limits": {"images": ([images], None)}}
    plan = build_plan([lengths], [20], MAX_LENGTH, "drop", **options)
    print("\nmicro batch  order            passes with uneven images  slowest in a pass  slowest in a step")
    for micro in 1, 2:
        step, a_pass = StepShape.checked(32, 8, micro), StepShape.checked(8 * micro, 8, micro)
        orders = {"as planned": plan, "balanced": plan.balanced(**vars(step))}
        for label, each in (orders | {"by_forward_pass": plan.balanced(**vars(step), by_forward_pass=True)}).items():
            sees, costs = a_pass.by_rank(pack_images(each, 0, len(each))) > 0, pack_costs(each)
            print(
                f"{micro:11}  {label:16} {(sees.any(axis=1) & ~sees.all(axis=1)).mean():25.1%} "
                f"{slowest_over_mean(costs, a_pass):18.3f} {slowest_over_mean(costs, step):18.3f}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a folder with lengths/mooncake_conv.csv; else lengths are generated")
    data = parser.parse_args().data
    lengths = read_lengths(data)
    build_plan([[1]], [1], 1).balanced(global_batch_size=1, data_parallel_size=1)  # Loads the compiled loops.
    print(
        f"{'Mooncake' if data else 'Generated'} lengths at {MAX_LENGTH:,}, 20 epochs: slowest rank over mean, modelled"
    )
    print("strategy   batch  ranks  as planned  greedy  balanced  balanced/greedy  us a pack")
    for strategy in "lookahead", "next_fit":
        plan = build_plan([lengths], [20], MAX_LENGTH, "drop", strategy=strategy, mixing="exact")
        costs = pack_costs(plan)
        for size, ranks in SHAPES:
            start = time.process_time()
            balanced = plan.balanced(global_batch_size=size, data_parallel_size=ranks)
            spent = time.process_time() - start
            shape, peer = StepShape.checked(size, ranks), greedy(costs, size, ranks)
            before, ours = slowest_over_mean(costs, shape), slowest_over_mean(pack_costs(balanced), shape)
            print(
                f"{strategy:9} {size:6} {ranks:6} {before:11.3f} {peer:7.3f} {ours:9.4f} {ours / peer:16.3f} "
                f"{spent / len(plan) * 1e6:10.1f}"
            )
    forward_passes(lengths)


if __name__ == "__main__":
    main()
