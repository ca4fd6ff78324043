from hypothesis import given
from hypothesis import strategies as st

from packing import pack_lengths
from tests.algorithms import reference
from tests.algorithms.reference import packs_of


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
