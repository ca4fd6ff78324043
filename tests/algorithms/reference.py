"""Slow, plain versions of the algorithms, and helpers that the tests share."""

from functools import cache
from itertools import combinations, pairwise

import numpy as np

from packing.algorithms import Problem


def int32(values):
    return np.array(values, dtype=np.int32)


def packs_of(groups):
    return [groups.order[start:end].tolist() for start, end in pairwise(groups.offsets)]


def generated(kind, count=20_000):
    rng = np.random.default_rng(0)
    return {
        "chat": (rng.lognormal(6, 0.8, count).clip(1, 2048), 2048),
        "long tail": (rng.lognormal(9, 1, count).clip(1, 131_072), 131_072),
        "questions": (rng.gamma(9, 19, count).clip(36, 384), 384),
        "captions": (rng.integers(190, 231, count), 2048),
        "bell": (rng.normal(210, 7, count), 2048),
        "threes": (rng.integers(125, 225, count), 512),
    }[kind]


def passes(lengths, count, capacity, shuffled=True, **options):
    """The problem of serving one source several times."""
    rng = np.random.default_rng(5)
    indices = int32([rng.permutation(len(lengths)) if shuffled else range(len(lengths)) for _ in range(count)]).ravel()
    sources = np.zeros(len(indices), np.uint16)
    return Problem(int32(lengths)[indices], capacity, sources=sources, indices=indices, **options)


def fits(problem, pack):
    return (
        len(pack) <= problem.max_samples
        and sum(problem.sizes[pack].tolist()) <= problem.capacity
        and all(sum(cost[pack].tolist()) <= budget for cost, budget in zip(problem.costs, problem.budgets, strict=True))
    )


def next_fit(problem):
    packs, is_open = [], False
    for sample in range(len(problem.sizes)):
        if not fits(problem, [sample]):
            packs += [[sample]] * problem.extend
            is_open = False
            continue
        if is_open and fits(problem, [*packs[-1], sample]):
            packs[-1].append(sample)
        else:
            packs.append([sample])
        is_open = sum(problem.sizes[packs[-1]].tolist()) < problem.capacity
    return packs


def best_fit_loads(sizes, capacity):
    loads = []
    for size in sorted(sizes, reverse=True):
        roomy = [pack for pack, load in enumerate(loads) if load + size <= capacity]
        if roomy:
            loads[max(roomy, key=loads.__getitem__)] += size
        else:
            loads.append(size)
    return sorted(loads)


def martello_toth(sizes, capacity):
    bound = 0
    for threshold in range(capacity // 2 + 1):
        large = [size for size in sizes if 2 * size > capacity]
        spare = sum(capacity - size for size in large if size <= capacity - threshold)
        small = sum(size for size in sizes if threshold <= size and 2 * size <= capacity)
        bound = max(bound, len(large) + max(0, -(-(small - spare) // capacity)))
    return bound


def fewest_packs(problem):
    """By trying everything."""

    @cache
    def fewest(left):
        if not left:
            return 0
        return 1 + min(
            fewest(tuple(sample for sample in left[1:] if sample not in others))
            for count in range(len(left))
            for others in combinations(left[1:], count)
            if fits(problem, [left[0], *others])
        )

    fitting = tuple(sample for sample in range(len(problem.sizes)) if fits(problem, [sample]))
    return fewest(fitting) + problem.extend * (len(problem.sizes) - len(fitting))
