"""What every strategy promises: through a problem, a plan and the loader."""

import os
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packing import MixedPackedDataloader, build_plan
from packing.algorithms import STRATEGIES, Problem, cut_to_multiple, pack_problem
from tests.algorithms import reference
from tests.algorithms.reference import fits, int32, packs_of

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)
TAKE_LIMITS = ("next_fit", "lookahead", "steady")
HUGE = 2**31 - 1


@st.composite
def problems(draw, strategy, most=60, repeats=True):
    capacity = draw(st.sampled_from([1, 7, 20, 100, 40_000, 10**6, HUGE]))
    low, high = draw(st.sampled_from([(0, 1.2), (0, 0.3), (0.2, 0.55), (0.09, 0.12)]))
    size = st.integers(int(low * capacity), min(int(high * capacity) + 1, HUGE))
    count = draw(st.integers(0, most))
    lengths = int32(draw(st.lists(size, min_size=count, max_size=count)))
    indices, identities = np.arange(count), {}
    if repeats and count and draw(st.booleans()):
        indices = int32(draw(st.lists(st.integers(0, count - 1), min_size=count, max_size=count))) // 2
        spacing = draw(st.sampled_from([1, 10**7]))
        identities = {"sources": (indices % 3).astype(np.uint16), "indices": indices // 3 * spacing}
    elif count:
        identities = {"sources": np.array(draw(st.lists(st.integers(0, 3), min_size=count, max_size=count)), np.uint16)}
    budgets = draw(st.lists(st.sampled_from([0, 3, 8, HUGE]), max_size=2 * (strategy in TAKE_LIMITS)))
    costs = [draw(st.lists(st.integers(0, min(b + 1, HUGE)), min_size=count, max_size=count)) for b in budgets]
    return Problem(
        lengths[indices],
        capacity,
        extend=draw(st.booleans()),
        max_samples=draw(st.sampled_from([HUGE, HUGE, 1, 2, 3, 5])),
        costs=np.ascontiguousarray(int32(costs).reshape(len(budgets), count)[:, indices]),
        budgets=int32(budgets),
        window=draw(st.sampled_from([1, 2, 3, 8, 4096, HUGE])),
        seed=(draw(st.integers(0, 3)),),
        **identities,
    )


@st.composite
def plan_arguments(draw, strategy):
    lengths = draw(st.lists(st.lists(st.integers(0, 40), min_size=1, max_size=25), min_size=1, max_size=3))
    lengths[0][0] = 5  # Something always fits.
    mix = st.lists(st.sampled_from([1, 2, 3]), min_size=len(lengths), max_size=len(lengths))
    options = {
        "epochs": draw(st.lists(mix, min_size=1, max_size=2)),
        "max_length": draw(st.sampled_from([16, 33, 100])),
        "oversize_policy": draw(st.sampled_from(["drop", "extend"])),
        "dataset_sampling": draw(st.sampled_from(["random", "sequential"])),
        "mixing": "exact",
        "strategy": strategy,
        "seed": draw(st.integers(0, 3)),
        "window": draw(st.sampled_from([2, 4096])),
        "align": draw(st.sampled_from([1, 4, 5])),
        "max_samples": draw(st.sampled_from([None, 2, 4])),
    }
    if strategy in TAKE_LIMITS and draw(st.booleans()):
        options["limits"] = {"images": ([[length % 5 for length in source] for source in lengths], 3)}
    return lengths, options


@every_strategy
@settings(max_examples=200)
@given(data=st.data())
def test_each_sample_is_packed_once_and_only_an_extended_one_breaks_a_limit(strategy, data):
    problem = data.draw(problems(strategy))
    groups = pack_problem(problem, strategy)
    assert sorted(groups.order) == np.flatnonzero(~problem.oversize() | problem.extend).tolist()
    assert groups.order.dtype == groups.offsets.dtype == np.int32
    assert (groups.offsets[0], groups.offsets[-1]) == (0, len(groups.order))
    for pack in packs_of(groups):
        assert pack
        assert fits(problem, pack) or (len(pack) == 1 and problem.extend)
    assert groups.lower_bound <= len(groups)
    assert packs_of(pack_problem(problem, strategy)) == packs_of(groups)


@every_strategy
@given(data=st.data())
def test_no_packing_beats_the_lower_bound(strategy, data):
    problem = data.draw(problems(strategy, most=9))
    assert pack_problem(problem, strategy).lower_bound <= reference.fewest_packs(problem)


@every_strategy
@given(st.lists(st.integers(0, 30), max_size=40), st.integers(30, 45))
def test_the_lower_bound_is_at_least_martello_and_toths(strategy, sizes, capacity):
    bound = pack_problem(Problem(int32(sizes), capacity), strategy).lower_bound
    assert bound >= reference.martello_toth(sizes, capacity)


@given(problems("next_fit"))
def test_next_fit_follows_its_rule(problem):
    assert packs_of(pack_problem(problem, "next_fit")) == reference.next_fit(problem)


@pytest.mark.parametrize("strategy", ["lookahead", "steady"])
@settings(max_examples=200)
@given(problem=problems("lookahead"))
def test_no_sample_moves_further_than_the_window(strategy, problem):
    order = pack_problem(problem, strategy).order
    scheduled_place = np.searchsorted(np.sort(order), order)
    assert np.abs(scheduled_place - np.arange(len(order))).max(initial=0) <= problem.window


@every_strategy
@settings(max_examples=50)
@given(data=st.data())
def test_a_multiple_is_reached_by_the_fewest_cuts_or_refused(strategy, data):
    tight, multiple = pack_problem(data.draw(problems(strategy)), strategy), data.draw(st.integers(1, 24))
    wanted = next(count for count in range(0, 100, multiple) if count >= len(tight))
    if wanted > len(tight.order):
        with pytest.raises(ValueError, match=f"needs {wanted} packs, but there are only {len(tight.order)} samples"):
            cut_to_multiple(tight, multiple)
        return
    groups = cut_to_multiple(tight, multiple)
    assert groups.lower_bound <= len(groups) == wanted
    assert groups.order.tolist() == tight.order.tolist()
    assert groups.offsets.dtype == np.int32
    assert set(tight.offsets) <= set(groups.offsets)
    assert all(packs_of(groups))


@given(problems("optimal"))
def test_optimal_is_never_worse_than_best_fit(problem):
    optimal, best_fit = (pack_problem(problem, strategy) for strategy in ("optimal", "best_fit"))
    assert len(optimal) <= len(best_fit)
    assert optimal.lower_bound >= best_fit.lower_bound


@every_strategy
@settings(max_examples=50)
@given(data=st.data())
def test_a_plan_serves_or_drops_each_draw_whole_within_the_limits(strategy, data):
    lengths, options = data.draw(plan_arguments(strategy))
    plan = build_plan(lengths, **options)
    align, max_length = options["align"], options["max_length"]

    def within_limits(pack):
        sizes = [lengths[source][index] for source, index in pack]
        return (
            sum(-(-size // align) * align for size in sizes) <= max_length
            and len(pack) <= (options["max_samples"] or len(pack))
            and ("limits" not in options or sum(size % 5 for size in sizes) <= 3)
        )

    packs = [plan[i] for i in range(len(plan))]
    served = [sample for pack in packs for sample in pack]
    dropped = list(zip(plan.dropped.sources.tolist(), plan.dropped.indices.tolist(), strict=True))
    draws = np.sum(options["epochs"], axis=0)
    assert Counter(served + dropped) == {(s, i): draws[s] for s, each in enumerate(lengths) for i in range(len(each))}
    assert plan.lengths.tolist() == [lengths[source][index] for source, index in served]
    extend = options["oversize_policy"] == "extend"
    assert all(within_limits(pack) or (extend and len(pack) == 1) for pack in packs)
    assert not any(extend or within_limits([sample]) for sample in dropped)
    assert plan.lower_bound <= len(plan)

    # The first stage ends where a pack does.
    left = Counter({(s, i): options["epochs"][0][s] for s, i in served})
    assert left.total() in plan.offsets
    assert Counter(served[: left.total()]) == left


@every_strategy
@settings(max_examples=25)
@given(data=st.data())
def test_the_loader_serves_the_plan_the_same_on_every_call(strategy, data):
    lengths, options = data.draw(plan_arguments(strategy))
    datasets = [[[(s, i)] * length for i, length in enumerate(each)] for s, each in enumerate(lengths)]
    loader, plan = MixedPackedDataloader(datasets, **options), build_plan(lengths, **options)
    expected = [[datasets[source][index] for source, index in plan[i]] for i in range(len(plan))]
    assert list(loader) == expected
    assert [loader[i] for i in reversed(range(len(loader)))] == expected[::-1]


DIGESTS = """
import hashlib, sys
import numpy as np
from packing import build_plan
lengths = [np.arange(700) ** 3 % 89 + 40, np.arange(90) ** 2 % 257]
for strategy in sys.argv[1:]:
    plan = build_plan(lengths, [1, 2], 256, mixing="exact", strategy=strategy, dataset_sampling="sequential")
    arrays = [np.asarray(array, "<i8") for array in (plan.sources, plan.indices, plan.offsets)]
    print(strategy, hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:12])
"""


def test_plans_are_the_same_in_a_process_with_other_threads_and_hash_seed(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", *STRATEGIES])
    exec(DIGESTS, {})
    here = capsys.readouterr().out
    settings = {"PYTHONHASHSEED": "7", "OMP_NUM_THREADS": "3", "NUMBA_NUM_THREADS": "3"}
    command = [sys.executable, "-c", DIGESTS, *STRATEGIES]
    assert subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=True).stdout == here


@every_strategy
def test_packing_leaves_its_input_and_the_global_generators_alone(strategy):
    problem = reference.passes([*range(20, 60), 101], 2, 100, extend=True)
    before = problem.sizes.tolist(), random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    pack_problem(problem, strategy)
    after = problem.sizes.tolist(), random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    assert after == before
