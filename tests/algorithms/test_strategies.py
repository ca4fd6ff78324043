import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from packing import pack_lengths
from packing.algorithms import STRATEGIES
from tests.algorithms.reference import packs_of


def test_the_default_is_best_fit():
    groups = pack_lengths([4, 3, 7, 2, 4], 10)
    assert sorted(map(sorted, packs_of(groups))) == [[0, 3, 4], [1, 2]]
    assert len(groups) == groups.lower_bound == 2


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_no_samples_make_no_packs(strategy):
    groups = pack_lengths([], 8, strategy)
    assert (groups.order.tolist(), groups.offsets.tolist(), groups.lower_bound) == ([], [0], 0)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_padding_counts_against_the_room(strategy):
    assert len(pack_lengths([5] * 6, 31, strategy)) == 1
    assert len(pack_lengths([5] * 6, 31, strategy, align=8)) == 2


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_any_array_of_whole_numbers_will_do(strategy):
    lengths = np.arange(1, 41, dtype=np.int32)
    frozen = lengths.copy()
    frozen.flags.writeable = False
    expected = packs_of(pack_lengths(lengths, 50, strategy))
    for other in frozen, lengths.repeat(2)[::2], lengths.astype(np.uint8), lengths.astype(float), range(1, 41):
        assert packs_of(pack_lengths(other, 50, strategy)) == expected


def test_further_limits_close_packs():
    limits = {"images": ([2, 2, 1, 0], 3), "patches": ([0, 0, 5, 6], 10)}
    assert packs_of(pack_lengths([1] * 4, 9, "next_fit", limits=limits)) == [[0], [1, 2], [3]]
    assert packs_of(pack_lengths([1] * 4, 9, "lookahead", limits=limits)) == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lengths": [3, 11, 12]}, r"lengths\[1\] is 11, above max_length 10 \(the first of 2"),
        ({"lengths": [3, 9], "align": 4}, r"lengths\[1\] is 9 \(12 with align=4\), above max_length 10\."),
        ({"lengths": [3, -1]}, r"lengths\[1\] is -1"),
        ({"lengths": [[3, 4]]}, "flat list"),
        ({"max_length": 0}, "max_length is 0"),
        ({"align": 16}, "align is 16, above max_length 10"),
        ({"max_samples": 0}, "max_samples is 0"),
        ({"window": 0}, "window is 0"),
        ({"seed": -1}, "seed is -1"),
        ({"strategy": "bestfit"}, "Did you mean 'best_fit'"),
        ({"strategy": "best_fit", "limits": {"images": ([1, 1], 2)}}, "use 'next_fit' or 'lookahead'"),
        ({"strategy": "optimal", "limits": {"images": ([1, 1], 2)}}, "use 'next_fit' or 'lookahead'"),
        ({"limits": [1, 1]}, "give a mapping"),
        ({"limits": {"images": 8}}, "give the costs and a pack's budget"),
        ({"limits": {"images": ([1], 8)}}, "1 costs for 2 samples"),
        ({"limits": {"images": ([1, 9], 8)}}, r"sample 1 costs 9 under limits\['images'\], above the budget of 8"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        pack_lengths(**{"lengths": [3, 4], "max_length": 10, "strategy": "lookahead"} | arguments)


def test_optimal_names_its_extra_even_where_best_fit_would_do(monkeypatch):
    monkeypatch.setitem(sys.modules, "highspy", None)
    with pytest.raises(ModuleNotFoundError, match=r"packplan\[optimal\]"):
        pack_lengths([1], 8, "optimal")


def test_packing_lengths_loads_neither_torch_nor_the_solver():
    code = "import sys, packing; packing.pack_lengths([1], 8); print({'torch', 'highspy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"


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
