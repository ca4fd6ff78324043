import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packing import pack_lengths
from packing.algorithms import STRATEGIES, Problem, optimal, pack_problem
from tests.algorithms import reference
from tests.algorithms.reference import int32, packs_of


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


def fill(kind, strategy, **options):
    lengths, max_length = generated(kind)
    lengths = lengths.astype(int)
    return 100 * lengths.sum() / max_length / len(pack_lengths(lengths, max_length, strategy, **options))


@given(st.lists(st.integers(1, 50), max_size=120), st.integers(50, 200), st.sampled_from([1, 10**7]))
def test_best_fit_fills_its_packs_as_best_fit_decreasing_does(sizes, capacity, scale):
    sizes, capacity = [size * scale for size in sizes], capacity * scale
    loads = [sum(sizes[i] for i in pack) for pack in packs_of(pack_lengths(sizes, capacity))]
    assert sorted(loads) == reference.best_fit_loads(sizes, capacity)


def test_best_fit_tops_up_the_same_packs_many_times():
    # Each size goes into every pack, which takes more steps than best fit first sets aside.
    sizes = [10**6 - 1000 - pack for pack in range(40)] + [size for size in range(1, 30) for _ in range(40)]
    loads = [sum(sizes[i] for i in pack) for pack in packs_of(pack_lengths(sizes, 10**6, max_samples=30))]
    assert len(loads) == 40
    assert sum(loads) == sum(sizes)


@pytest.mark.parametrize(("kind", "behind"), [("chat", 0.1), ("long tail", 0.1), ("questions", 1)])
def test_lookahead_is_nearly_as_tight_as_sorting(kind, behind):
    assert fill(kind, "lookahead") > fill(kind, "best_fit") - behind


@pytest.mark.parametrize("kind", ["captions", "bell", "threes"])
def test_lookahead_beats_sorting_on_a_narrow_range(kind):
    assert fill(kind, "lookahead") > fill(kind, "best_fit") + 1.5


@pytest.mark.parametrize("kind", ["chat", "long tail", "questions", "captions", "bell", "threes"])
def test_optimal_proves_that_it_is_within_a_pack_of_the_best(kind):
    lengths, max_length = generated(kind)
    groups = pack_lengths(lengths.astype(int), max_length, "optimal")
    assert len(groups) <= groups.lower_bound + 1


@pytest.mark.parametrize("scale", [1, 1000])
def test_optimal_finds_a_hidden_perfect_packing(scale):
    first, second = np.random.default_rng(1).integers(75, 112, (2, 300))
    lengths = np.concatenate([first, second, 300 - first - second]).repeat(scale)
    assert len(pack_lengths(lengths, 300, "best_fit")) > 320 * scale
    assert len(pack_lengths(lengths, 300, "optimal")) <= 300 * scale + 1


def test_optimal_minds_max_samples_and_empty_samples():
    lengths = [50] * 200 + [5] * 500 + [0] * 100
    assert len(pack_lengths(lengths, 100, "best_fit", max_samples=4)) == 225
    assert len(pack_lengths(lengths, 100, "optimal", max_samples=4)) == 200


@pytest.mark.parametrize(("work", "helps"), [(1, False), (10**9, True)])
def test_optimal_is_honest_when_lengths_are_too_many_or_work_runs_out(monkeypatch, work, helps):
    monkeypatch.setattr(optimal, "_ROUGH", (16, work))
    monkeypatch.setattr(optimal, "_FINE", (64, work))
    capacity = 3 * 10**8
    first, second = np.random.default_rng(1).integers(capacity // 4, capacity * 3 // 8, (2, 500))
    lengths = np.concatenate([first, second, capacity - first - second])
    groups = pack_lengths(lengths, capacity, "optimal")
    assert groups.lower_bound == 500 <= len(groups) <= (510 if helps else len(pack_lengths(lengths, capacity)))
    assert np.add.reduceat(lengths[groups.order], groups.offsets[:-1]).max() <= capacity
    assert sorted(groups.order) == list(range(1500))


@pytest.mark.parametrize("max_samples", [2, 4, 7])
def test_lookahead_stays_tight_under_max_samples(max_samples):
    lengths = generated("chat")[0].astype(int)
    groups = pack_lengths(lengths, 4096, "lookahead", max_samples=max_samples)
    assert len(groups) < 1.02 * groups.lower_bound


@pytest.mark.parametrize("budget", [3, 4, 8])
def test_lookahead_fills_whichever_limit_is_tightest(budget):
    lengths = generated("chat")[0].astype(int)
    images = np.random.default_rng(1).choice([0, 0, 0, 0, 1, 3], len(lengths))
    groups = pack_lengths(lengths, 4096, "lookahead", limits={"images": (images, budget)})
    assert len(groups) < 1.03 * groups.lower_bound


@pytest.mark.parametrize(
    ("problem", "bound"),
    [
        (Problem(int32([4] * 10), 11), 5),  # By room alone, 4.
        (Problem(int32([1] * 10), 100, max_samples=3), 4),
        (Problem(int32([0, 0]), 5), 1),
        (Problem(int32([1] * 3), 100, costs=int32([[5, 5, 5]]), budgets=int32([9])), 3),
        (Problem(int32([9, 9, 1, 1]), 5, extend=True), 3),
        (Problem(int32([9, 9]), 5), 0),
    ],
)
def test_the_lower_bound_counts_every_limit(problem, bound):
    assert pack_problem(problem, "next_fit").lower_bound == bound


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_memory_follows_the_samples_and_not_the_capacity_or_the_window(strategy):
    def run():
        return pack_lengths([2**30, 2**30 - 1, 5, 2**31 - 6], 2**31 - 1, strategy, window=2**31 - 1)

    assert len(run()) == 2
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6
