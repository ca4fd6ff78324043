"""Sorting must not show."""

from collections import Counter
from itertools import combinations

import numpy as np
import pytest

from packing import build_plan, pack_lengths
from packing.algorithms import Problem, pack_problem
from tests.algorithms.reference import int32, packs_of, passes

reordering = pytest.mark.parametrize("strategy", ["lookahead", "steady", "best_fit", "optimal"])
sorting = pytest.mark.parametrize("strategy", ["best_fit", "optimal"])


def long_tail():
    """Nearly every length is unique, so that no sample has a stand-in."""
    return np.random.default_rng(0).lognormal(9, 1, 3000).clip(1, 131_072), 131_072


def chat():
    return np.random.default_rng(0).normal(1900, 700, 3000).clip(20, 2048) // 4, 2048


def samples_in_packs(problem, strategy):
    return [problem.indices[pack].tolist() for pack in packs_of(pack_problem(problem, strategy))]


def drift(plan, values):
    """How far the mean of a thousand packs strays from the plan's at most, in units of sampling noise."""
    starts, ends = plan.offsets[:-1000], plan.offsets[1000:]
    sums = np.append(0, np.cumsum(values))
    noise = values.std() / np.sqrt(ends - starts)
    return np.abs(((sums[ends] - sums[starts]) / (ends - starts) - values.mean()) / noise).max()


@reordering
@pytest.mark.parametrize("max_samples", [None, 3])
def test_any_thousand_packs_have_the_mix_and_the_mean_length_of_the_whole(strategy, max_samples):
    rng = np.random.default_rng(0)
    lengths = [rng.integers(5, 100, 20_000), rng.integers(100, 300, 30_000), rng.integers(300, 513, 10_000)]
    plan = build_plan(lengths, [1, 1, 1], 512, mixing="exact", strategy=strategy, max_samples=max_samples)
    for values in plan.lengths, plan.sources == 0, plan.sources == 1, plan.sources == 2:
        assert drift(plan, values) < 4


@pytest.mark.parametrize("strategy", ["lookahead", "steady", "optimal"])
def test_the_mix_stays_level_where_lengths_differ_a_hundredfold(strategy):
    rng = np.random.default_rng(0)
    lengths = [rng.integers(5, 200, 60_000), rng.integers(2000, 20_000, 30_000)]
    plan = build_plan(lengths, [1, 1], 131_072, mixing="exact", strategy=strategy)
    assert max(drift(plan, plan.lengths), drift(plan, plan.sources == 0)) < 4


@sorting
def test_no_rank_of_a_job_gets_the_longer_samples(strategy):
    lengths = np.random.default_rng(0).integers(1, 513, 40_000)
    held = np.diff(pack_lengths(lengths, 1024, strategy).offsets)
    for ranks in 2, 3, 8, 13:
        for rank in range(ranks):
            own = held[rank::ranks]
            assert abs(own.mean() - held.mean()) < 4 * held.std() / np.sqrt(len(own))


@sorting
def test_samples_of_one_length_keep_their_order(strategy):
    lengths = np.random.default_rng(0).integers(1, 20, 500)
    order = pack_lengths(lengths, 32, strategy).order
    assert all((np.diff(order[lengths[order] == length]) > 0).all() for length in range(1, 20))


@sorting
def test_the_seed_decides_the_order(strategy):
    first, again, other = (packs_of(pack_lengths(range(1, 60), 64, strategy, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


@sorting
def test_oversize_and_empty_samples_are_spread_along_the_run(strategy):
    sizes = int32([99] * 10 + [0] * 200 + [5] * 200)
    packs = [sizes[pack].tolist() for pack in packs_of(pack_problem(Problem(sizes, 10, extend=True), strategy))]
    assert [place for place, pack in enumerate(packs) if pack == [99]] == list(range(5, 110, 11))
    assert max(pack.count(0) for pack in packs) <= 3


@reordering
@pytest.mark.parametrize("source", [long_tail, chat])
@pytest.mark.parametrize(("epochs", "shuffled"), [(2, True), (2, False), (3, True)])
def test_repeats_are_kept_apart_and_meet_other_neighbours_at_no_cost(strategy, source, epochs, shuffled):
    lengths, capacity = source()
    problem = passes(lengths, epochs, capacity, shuffled)
    packs = samples_in_packs(problem, strategy)
    assert all(len(set(pack)) == len(pack) for pack in packs)
    meetings = Counter(pair for pack in packs for pair in combinations(sorted(pack), 2))
    assert len(meetings) > 0.9 * meetings.total()
    assert len(packs) <= len(pack_problem(Problem(problem.sizes, capacity), strategy)) + 2 * (
        strategy in ("lookahead", "steady")
    )


@sorting
def test_many_epochs_hold_no_repeats_either(strategy):
    lengths, capacity = chat()
    problem = passes(lengths, 50, capacity, extend=True)
    packs = samples_in_packs(problem, strategy)
    assert all(len(set(pack)) == len(pack) for pack in packs)
    assert sum(map(len, packs)) == len(problem.sizes)
    assert len(packs) <= len(pack_lengths(problem.sizes, capacity))


@reordering
def test_a_small_source_repeats_nothing_while_there_are_packs_enough(strategy):
    packs = samples_in_packs(passes(range(160, 250), 40, 3000), strategy)
    assert all(len(set(pack)) == len(pack) for pack in packs)
    assert len(packs) <= 256


@reordering
def test_a_tiny_source_still_fills_its_packs(strategy):
    packs = samples_in_packs(passes([10, 10, 10], 100, 300), strategy)
    assert len(packs) == 10
    assert max(max(Counter(pack).values()) for pack in packs) == 10


@sorting
def test_a_repeat_that_no_trade_can_place_gets_a_spare_pack(strategy):
    packs = samples_in_packs(passes([5] + [10] * 50, 2, 10), strategy)
    assert sorted(packs) == [[sample] for sample in range(51) for _ in range(2)]
    assert samples_in_packs(passes([5, 10], 2, 10), strategy).count([0, 0]) == 1  # Too few packs to spare one.


@reordering
def test_a_plan_of_two_epochs_tells_the_same_index_of_two_sources_apart(strategy):
    lengths = long_tail()[0][:400].astype(int)
    plan = build_plan([lengths, lengths], [2, 2], 131_072, mixing="exact", strategy=strategy)
    assert all(len(set(plan[i])) == len(plan[i]) for i in range(len(plan)))
    assert len(plan) <= plan.lower_bound + 1
