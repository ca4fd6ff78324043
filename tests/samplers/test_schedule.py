import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from samplers.mixing import exact_counts
from samplers.schedule import Mix, make_schedule


def exact(sizes, stages, seed=1, sampling="random"):
    return make_schedule(Mix(sizes, stages, [sampling] * len(sizes), "exact", seed))


def test_exact_counts_have_none_of_bridges_faults():
    assert exact_counts([100, 100, 3], [[0.29, 0.145, 1 / 6]]).tolist() == [[29, 15, 1]]
    assert exact_counts([1000] + [10] * 100, [[1] + [0.01] * 100]).tolist() == [[1000] + [0] * 100]
    assert np.bincount(exact([10, 10], [[99.9, 0.1]]).sources).tolist() == [999, 1]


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
