"""`pack_for_ranks` beside Karmarkar-Karp partitioning, on one step of rollouts.

    python scripts/benchmark_rollouts.py [--data FOLDER] [--steps N]

The peer works as RL trainers such as verl do. It shares the rollouts out among the ranks by cost, as many to each,
and then parts each rank's rollouts into micro batches, as many for every rank, by the same method. Costs come from the
model in packing/plan/cost.py. Nothing here is timed on a GPU.
"""

import argparse
import heapq
import time
from functools import partial
from pathlib import Path

import numpy as np
from benchmark_strategies import lengths_of, timed

from packing.plan import HIDDEN_SIZE, pack_for_ranks
from packing.plan.cost import modelled_cost

RANKS = 8
CASES = ("mooncake_conv", 131_072), ("openchat_2048", 8192), ("openchat_2048", 32_768)


def karmarkar_karp(weights, parts, equal_sizes=False):
    """Joins the two most uneven partitions, the heaviest part with the lightest, until one is left."""
    by_weight = sorted(range(len(weights)), key=weights.__getitem__, reverse=True)
    at_once, heap = parts if equal_sizes else 1, []
    for start in range(0, len(weights), at_once):
        partition = [(weights[item], [item]) for item in by_weight[start : start + at_once]]
        partition += [(0, [])] * (parts - len(partition))
        heap.append((partition[-1][0] - partition[0][0], start, partition))
    heapq.heapify(heap)
    while len(heap) > 1:
        (_, tie, first), (_, _, second) = heapq.heappop(heap), heapq.heappop(heap)
        joined = [(a + b, of_a + of_b) for (a, of_a), (b, of_b) in zip(first, reversed(second), strict=True)]
        joined.sort(key=lambda part: -part[0])
        heapq.heappush(heap, (joined[-1][0] - joined[0][0], tie, joined))
    return [items for _, items in heap[0][2]]


def peer(lengths, costs, max_length):
    """Its slowest rank, its seconds, its packs if they may overflow and the fullest of them, and its packs if not."""

    def fullest(count):
        parted = (own[part] for own in shares for part in karmarkar_karp(costs[own].tolist(), count))
        return max(lengths[pack].sum() for pack in parted)

    start = time.process_time()
    shares = [np.array(share) for share in karmarkar_karp(costs.tolist(), RANKS, equal_sizes=True)]
    least = fitting = max(-(-int(lengths[own].sum()) // max_length) for own in shares)
    widest, seconds = fullest(least), time.process_time() - start
    if widest > max_length:
        fitting += 1
        while fitting < 1.05 * least + 3 and fullest(fitting) > max_length:  # Beyond that it is only a lower bound.
            fitting += 1
    return max(costs[own].sum() for own in shares), seconds, least * RANKS, widest / max_length, fitting * RANKS


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a folder whose lengths/ holds the histograms (default: generated)")
    parser.add_argument("--steps", type=int, default=20, help="how many steps to draw of the smaller size")
    arguments = parser.parse_args()
    print(f"Means over the steps, on {RANKS} ranks. Slowest: the slowest rank's cost over the mean rank's.")
    for name, max_length in CASES:
        whole, rng = lengths_of(name, arguments.data).astype(np.int64), np.random.default_rng(0)
        for rollouts, steps in (256, arguments.steps), (4096, max(arguments.steps // 4, 1)):
            rows, behind = [], []
            for _ in range(steps):
                lengths = rng.choice(whole, rollouts)
                costs = modelled_cost(lengths, lengths * lengths, HIDDEN_SIZE)
                seconds, ours = timed(partial(pack_for_ranks, lengths, max_length, RANKS), 3)
                packs = len(ours.offsets) - 1
                slowest, *rest = peer(lengths, costs, max_length)
                rows.append((packs, ours.costs.max() / ours.costs.mean(), seconds, slowest / ours.costs.mean(), *rest))
                behind.append(ours.costs.max() - slowest)
            columns = np.array(rows).T
            packs, slowest, seconds, peer_slowest, peer_seconds, least, widest, fitting = columns.mean(axis=1)
            slower, fewer = np.array(behind) > 1e-6, columns[0] < columns[7]
            print(
                f"{name} at {max_length:,}, {rollouts:,} rollouts. Of {steps} steps, "
                f"{(columns[0] > columns[7]).sum()} have more packs and {slower.sum()} are slower "
                f"(at worst by {max(behind):+.1f} tokens), {(slower & fewer).sum()} of those with fewer packs\n"
                f"  packplan        {packs:6.1f} packs  slowest {slowest:.6f} {seconds * 1000:7.1f} ms\n"
                f"  Karmarkar-Karp  {least:6.1f} packs  slowest {peer_slowest:.6f} {peer_seconds * 1000:7.1f} ms  "
                f"fullest {widest:.0%} of max_length; at least {fitting:.1f} packs to fit",
                flush=True,
            )


if __name__ == "__main__":
    main()
