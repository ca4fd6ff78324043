import math
from fractions import Fraction
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samplers import WeightedRandomSampler
from samplers.mixing import bridge_sources, exact_counts, exact_sources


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


@given(st.integers(1, 10**8), st.integers(0, 20_000))
def test_exact_counts_round_to_the_nearest_with_halves_up(size, thousandths):
    expected = math.floor(Fraction(thousandths, 1000) * size + Fraction(1, 2))
    assert exact_counts([size], [[thousandths / 1000]]).item() == expected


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
