import math
from fractions import Fraction
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from samplers import LoopedShuffleSampler, WeightedRandomSampler, shuffles
from samplers.bridge_schedule import bridge_sources
from samplers.exact_schedule import exact_counts, exact_sources
from samplers.schedule import make_schedule


def exact(sizes, stages, seed=1, sampling="random"):
    return make_schedule(sizes, stages, [sampling] * len(sizes), "exact", seed)


def assert_drawn_like_the_sampler(sizes, epochs):
    sources = bridge_sources(sizes, epochs).tolist()
    sampler = WeightedRandomSampler(
        len(sizes), weights=[size * epoch for size, epoch in zip(sizes, epochs, strict=True)]
    )
    assert sources == list(islice(sampler, len(sources)))


@given(st.lists(st.tuples(st.integers(1, 2000), st.sampled_from([1e-50, 0.01, 0.29, 1, 2.5])), min_size=1, max_size=12))
def test_the_compiled_schedule_equals_the_sampler(sources):
    assert_drawn_like_the_sampler(*zip(*sources, strict=True))


@pytest.mark.parametrize("spread", [0, 1e-7, 1e-3, 1])
def test_a_thousand_sources_of_nearly_equal_weight_keep_the_samplers_order(spread):
    assert_drawn_like_the_sampler([30] * 1000, 1 + spread * np.random.default_rng(0).random(1000))


def test_the_draws_are_counted_with_a_compensated_sum():
    assert len(bridge_sources([100, 100, 100], [0.1, 0.29, 0.57])) == 95


@pytest.mark.parametrize("size", [1, 2, 7, 623, 624, 625, 1249, 50_000])
@pytest.mark.parametrize("seed", [0, 1234, 2**32 - 1, 2**62 + 5])
def test_the_compiled_shuffle_equals_torchs(size, seed):
    stream = np.empty(size * 2 + size // 3, np.int32)
    shuffles.fill_like_torch(stream, size, seed)
    passes = [torch.randperm(size, generator=torch.Generator().manual_seed(seed + e)) for e in range(3)]
    assert stream.tolist() == torch.cat(passes)[: len(stream)].tolist()


def test_very_large_sources_are_shuffled_by_torch(monkeypatch):
    monkeypatch.setattr(shuffles, "_TORCH_LARGE_SIZE", 5)
    stream = np.empty(17, np.int32)
    shuffles.fill_like_torch(stream, 7, 3)
    assert stream.tolist() == list(islice(LoopedShuffleSampler(7, 3), 17))


@given(st.integers(1, 10**8), st.integers(0, 20_000))
def test_exact_counts_round_to_the_nearest_with_halves_up(size, thousandths):
    expected = math.floor(Fraction(thousandths, 1000) * size + Fraction(1, 2))
    assert exact_counts([size], [[thousandths / 1000]]).item() == expected


def test_exact_counts_have_none_of_bridges_faults():
    assert exact_counts([100, 100, 3], [[0.29, 0.145, 1 / 6]]).tolist() == [[29, 15, 1]]
    assert exact_counts([1000] + [10] * 100, [[1] + [0.01] * 100]).tolist() == [[1000] + [0] * 100]
    assert np.bincount(exact([10, 10], [[99.9, 0.1]]).sources).tolist() == [999, 1]


def assert_within_one_draw(counts):
    sources, total = exact_sources(np.array(counts)), sum(counts)
    assert np.bincount(sources, minlength=len(counts)).tolist() == counts
    for source, count in enumerate(counts):
        lead = np.cumsum(sources == source) * total - np.arange(1, total + 1) * count
        assert np.abs(lead).max() < total


@given(st.lists(st.integers(0, 5) | st.integers(0, 3000), min_size=1, max_size=15).filter(any))
def test_every_source_is_always_within_one_draw_of_its_share(counts):
    assert_within_one_draw(counts)


@pytest.mark.parametrize("counts", [[5000] + [1] * 999, [20] * 1000, [10_000 // rank for rank in range(1, 1001)]])
def test_a_thousand_sources_stay_within_one_draw(counts):
    assert_within_one_draw(counts)


def test_a_rare_source_is_not_drawn_first():
    assert 400 < exact_sources(np.array([999, 1])).argmax() < 600


def test_large_sources_lose_and_repeat_nothing():
    sizes = [1_944_301, 17_530_561, 525_139]  # Bridge's schedule goes wrong on these.
    assert np.bincount(bridge_sources(sizes, [1, 1, 1])).tolist() != sizes
    assert np.bincount(exact_sources(exact_counts(sizes, [[1, 1, 1]])[0])).tolist() == sizes


@given(
    st.lists(st.integers(1, 30), min_size=3, max_size=3),
    st.lists(st.lists(st.sampled_from([0, 0.2, 1 / 3, 0.5, 1, 1.7]), min_size=3, max_size=3), min_size=1, max_size=4),
    st.integers(0, 2**63 - 1),
    st.sampled_from(["random", "sequential"]),
)
def test_each_source_carries_on_through_the_stages_without_a_gap_or_an_early_repeat(sizes, stages, seed, sampling):
    schedule = exact(sizes, stages, seed, sampling)
    for source, size in enumerate(sizes):
        stream = schedule.indices[schedule.sources == source].tolist()
        assert abs(len(stream) - size * sum(stage[source] for stage in stages)) <= 0.5 + 1e-9
        for start in range(0, len(stream), size):
            one_pass = stream[start : start + size]
            assert len(set(one_pass) & set(range(size))) == len(one_pass)
            assert sampling == "random" or one_pass == list(range(len(one_pass)))
    shorter = exact(sizes, stages[:1], seed, sampling)
    assert schedule.indices[: len(shorter.indices)].tolist() == shorter.indices.tolist()


def test_every_seed_source_and_pass_has_its_own_order():
    orders = set()
    for seed in range(4):
        schedule = exact([30] * 4, [[4] * 4], seed)
        for source in range(4):
            orders |= set(map(tuple, schedule.indices[schedule.sources == source].reshape(4, 30).tolist()))
    assert len(orders) == 4 * 4 * 4


def test_all_orders_of_a_pass_are_equally_likely():
    _, seen = np.unique(exact([4], [[24_000]]).indices.reshape(-1, 4), axis=0, return_counts=True)
    assert len(seen) == 24
    assert ((seen - 1000) ** 2 / 1000).sum() < 50  # Chi-square with 23 degrees of freedom, at p = 0.001.


def test_a_seed_keeps_its_exact_schedule():
    schedule = exact([5, 3], [[2, 1]], seed=1234)
    assert schedule.sources.tolist() == [0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0]
    assert schedule.indices.tolist() == [2, 1, 1, 3, 0, 4, 0, 3, 2, 0, 2, 4, 1]
