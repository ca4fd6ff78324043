import json
import logging
import os
import random
import subprocess
import sys
import tracemalloc
from collections import UserList
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from packing import PackingResult, build_plan, pack
from packing.plan import options as settings
from packing.plan.build import replan

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures/bridge_schedules.json").read_text())
LENGTHS = st.lists(st.lists(st.integers(0, 12), min_size=1, max_size=12), min_size=1, max_size=3)


@pytest.mark.parametrize("case", RECORDED)
def test_packs_equal_those_recorded_from_bridge(case):
    plan = build_plan(
        *(case[key] for key in ("lengths", "epochs", "max_length", "oversize_policy", "dataset_sampling"))
    )
    assert [[list(piece) for piece in each] for each in plan] == case["packs"]
    assert len(plan.dropped) == case["num_droped"]


def test_pack_is_next_fit():
    assert pack([4, 3, 9, 2], 8, "drop") == PackingResult(2, 1, [(0, 2), (3, 1)])
    assert pack([4, 3, 9, 2], 8, "extend") == PackingResult(3, 0, [(0, 2), (2, 1), (3, 1)])
    assert pack([8, 0, 1], 8, "error").packed_sample_ranges == [(0, 1), (1, 2)]
    assert pack([], 8, "drop") == PackingResult(0, 0, [])
    with pytest.raises(ValueError, match=r"sizes\[2\] is 9"):
        pack([4, 3, 9, 2], 8, "error")


@given(LENGTHS, st.sampled_from(["drop", "extend"]), st.sampled_from(["next_fit", "lookahead"]), st.data())
def test_the_views_act_like_bridges_lists(lengths, policy, strategy, data):
    assume(min(map(min, lengths)) <= 8)
    plan = build_plan(lengths, [[2] * len(lengths)] * 2, 8, policy, mixing="exact", strategy=strategy)
    order, ranges = list(plan.piece_order), list(plan.packing_result.packed_sample_ranges)
    assert [order[start : start + count] for start, count in ranges] == list(plan)
    assert sorted(order) == sorted([piece for each in plan for piece in each] + list(plan.dropped))
    for view, expected in (plan.piece_order, order), (plan.packing_result.packed_sample_ranges, ranges):
        cut = data.draw(st.slices(len(expected)))
        assert view == expected and expected == view and view != expected[1:] and view != [*expected[1:], (9, 99)]
        assert (view[cut], view[-1]) == (expected[cut], expected[-1])
        assert np.asarray(view).tolist() == [list(pair) for pair in expected]
        with pytest.raises(IndexError):
            view[len(expected)]


def test_dropped_draws_keep_their_place_in_piece_order():
    plan = build_plan([[9, 4, 3, 9, 9, 2, 9]], [1], 8, "drop", "sequential")
    assert plan.piece_order == [(0, i) for i in range(7)]
    assert plan.packing_result == PackingResult(2, 4, [(1, 2), (5, 1)])
    assert plan.dropped == [(0, 0), (0, 3), (0, 4), (0, 6)]
    assert (plan.lengths.tolist(), plan.offsets.tolist(), plan.fill) == ([4, 3, 2], [0, 2, 3], 9 / 16)


@pytest.mark.parametrize("strategy", ["next_fit", "lookahead", "best_fit", "optimal"])
def test_no_pack_mixes_two_stages_and_a_further_stage_changes_no_earlier_pack(strategy):
    lengths = np.random.default_rng(0).integers(1, 30, (2, 101))
    stages = [[1, 0], [0, 0.5], [1.5, 0]]
    plan = build_plan(lengths, stages, 64, mixing="exact", strategy=strategy)
    packs, spans = list(plan), list(pairwise(plan.totals.stage_offsets))
    assert [{source for each in packs[a:b] for source, _ in each} for a, b in spans] == [{0}, {1}, {0}]
    assert list(build_plan(lengths, stages[:2], 64, mixing="exact", strategy=strategy)) == packs[: spans[2][0]]


def test_stages_under_bridges_mixing_carry_each_source_on():
    plan = build_plan([[1] * 4, [1] * 2], [[0.5, 1], [0.5, 0.5]], 99, dataset_sampling="sequential")
    assert list(plan) == [[(0, 0), (1, 0), (0, 1), (1, 1)], [(0, 2), (1, 0), (0, 3)]]


def test_costs_follow_their_samples_and_a_budget_of_none_limits_nothing():
    arguments = [[1, 1, 1, 1]], [1], 8, "drop", "sequential"
    limited = build_plan(*arguments, limits={"images": ([[1, 3, 2, 1]], 2)})
    assert (list(limited), limited.dropped.costs["images"].tolist()) == ([[(0, 0)], [(0, 2)], [(0, 3)]], [3])
    recorded = build_plan(*arguments, limits={"images": ([[1, 3, 2, 1]], None)})
    assert recorded == build_plan(*arguments)
    assert recorded.costs["images"].tolist() == [1, 3, 2, 1]


@given(LENGTHS, st.sampled_from([0.7, 1, 2.2]))
def test_replanning_equals_building_anew(lengths, epoch):
    lengths = [[1] * 9, *lengths]
    arguments = {"lengths": lengths, "epochs": [epoch] * len(lengths), "limits": {"n": (lengths, 11)}}
    plan = build_plan(max_length=5, oversize_policy="drop", **arguments)
    assert replan(plan, max_length=12) == build_plan(max_length=12, oversize_policy="drop", **arguments)


def test_the_fingerprint_follows_content_and_not_its_spelling():
    plan = build_plan([[3, 4, 5]], [1], 8)
    assert plan == build_plan(torch.tensor([[3.0, 4.0, 5.0]]), np.array([[1.0]]), np.int64(8), "extend", ["random"])
    others = build_plan([[3, 4, 4]], [1], 8), build_plan([[3, 4, 5]], [1], 9), build_plan([[3, 4, 5]], [1], 8, seed=2)
    assert len({each.fingerprint for each in (plan, *others)}) == 4


def test_another_process_builds_the_same_plan_without_torch():
    call = "build_plan([range(99), range(50)], [2, 1], 128, mixing='exact', limits={'a': ([[1] * 99, [2] * 50], 3)})"
    script = f"import sys; from packing import build_plan; print({call}.fingerprint, 'torch' in sys.modules)"
    output = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "7"}, text=True
    )
    assert output.split() == [eval(call).fingerprint, "False"]


@pytest.mark.parametrize("mixing", ["bridge", "exact"])
def test_planning_leaves_global_random_state_and_its_inputs_alone(mixing):
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before, lengths = state(), np.arange(50, dtype=np.int32)
    plan = build_plan([lengths], [2], 64, mixing=mixing, strategy="lookahead")
    assert state() == before
    assert lengths.flags.writeable and lengths.tolist() == list(range(50))
    with pytest.raises(ValueError, match="read-only"):
        plan.indices[0] = 1


def test_memory_does_not_grow_with_max_length():
    build_plan([[1, 2**30]], [1], 2**31 - 1)
    tracemalloc.start()
    plan = build_plan([[2**30, 2**30, 2**30 - 1]], [1], 2**31 - 1, dataset_sampling="sequential")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(plan) == [[(0, 0)], [(0, 1), (0, 2)]]
    assert peak < 20e6


@pytest.mark.parametrize(
    ("lengths", "policy", "level", "line"),
    [
        ([4, 4], "drop", logging.INFO, "1 packs of 8 hold 2 samples, fill 100.00%; 0 samples dropped, 0 extended"),
        ([4, 9], "drop", logging.WARNING, "1 packs of 8 hold 1 samples, fill 50.00%; 1 sample dropped, 0 extended"),
        ([4, 12], "extend", logging.WARNING, "2 packs of 8 hold 2 samples, fill 80.00%; 0 samples dropped, 1 extended"),
    ],
)
def test_one_line_is_logged(caplog, lengths, policy, level, line):
    with caplog.at_level(logging.INFO, "packplan"):
        build_plan([lengths], [1], 8, policy)
    assert caplog.record_tuples == [("packplan", level, line)]


def test_a_source_that_rounds_to_no_draws_is_named():
    with pytest.warns(UserWarning, match="dataset 1 gets no draws: 0.01 epochs of 10 samples"):
        build_plan([[1], [1] * 10], [1, 0.01], 8, mixing="exact")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({"epochs": [1, bad]}, rf"epochs\[1\] is {bad!r}") for bad in (float("nan"), float("inf"), 0, -1, "1", None)),
        ({"epochs": 1}, "epochs is 1; give a list"),
        ({"epochs": [1]}, "epochs has 1 entries but there are 2 datasets"),
        ({"epochs": [[1, 0]]}, r'epochs\[0\]\[1\] is 0.*mixing="exact"'),
        ({"epochs": [[1, 1], [0, 0]], "mixing": "exact"}, r"epochs\[1\] is 0 for every dataset"),
        ({"epochs": [1, 1e12]}, "1e\\+12 draws, and the limit is 2,147,483,647. Most come from dataset 1"),
        ({"epochs": [1e308, 1e308]}, "inf draws"),
        ({"epochs": [0.01, 0.01]}, "no sample is drawn"),
        *(({"max_length": bad}, f"max_length is {bad}") for bad in (0, -5, float("nan"), 7.5, True, None, 2**31)),
        ({"oversize_policy": "Extend"}, "oversize_policy is 'Extend'.*Did you mean 'extend'"),
        ({"dataset_sampling": ["random", "shuffle"]}, r"dataset_sampling\[1\] is 'shuffle'"),
        ({"mixing": "exactly"}, "Did you mean 'exact'"),
        ({"strategy": "bestfit"}, "Did you mean 'best_fit'"),
        ({"seed": -1}, "seed is -1"),
        ({"align": 16}, "align is 16, more than max_length=8"),
        ({"max_samples": 0}, "max_samples is 0"),
        ({"limits": {"images": 8}}, r"limits\['images'\] is 8"),
        ({"limits": {"images": ([[1], [1]], 8)}}, r"costs\[0\] has 1 entries but its dataset has 2"),
        ({"limits": {"images": ([[1, 1], [1]], 8)}, "strategy": "optimal"}, "lookahead"),
        ({"lengths": []}, "lengths is empty"),
        ({"lengths": np.array([1, 2])}, "one flat array"),
        ({"lengths": [[1], []]}, r"lengths\[1\] is empty"),
        ({"lengths": [[1]] * 65_536}, "the limit is 65,535"),
        *(
            ({"lengths": [[1], [1, bad]]}, rf"lengths\[1\]\[1\] is {bad!r}")
            for bad in (-1, 1.5, np.nan, 2**31, "3", None)
        ),
        ({"lengths": [[9], [20]], "oversize_policy": "drop"}, "every sample is dropped.*dataset 0 has length 9"),
        ({"lengths": [[1], [1, 9]], "oversize_policy": "error"}, "sample 1 of dataset 1 has length 9"),
        ({"max_length": 5, "align": 4, "oversize_policy": "error"}, "length 5.*padded for align=4"),
    ],
)
def test_bad_input_names_the_argument_the_source_and_the_value(changes, message):
    with pytest.raises(ValueError, match=message):
        build_plan(**{"lengths": [[3, 4], [5]], "epochs": [1, 1], "max_length": 8} | changes)


def test_a_plan_that_cannot_fit_in_memory_is_refused(monkeypatch):
    monkeypatch.setattr(settings, "total_memory", lambda: 2**30)
    with pytest.raises(ValueError, match="1 GiB of memory can plan about 33,554,432"):
        build_plan([[1]], [1e8], 8)


def test_epochs_may_be_any_sequence():
    expected = build_plan([[1], [2]], [1, 2], 8)
    assert build_plan([[1], [2]], UserList([UserList([1, 2])]), 8) == expected
    assert build_plan([[1], [2]], pandas.Series([1, 2], index=["a", "b"]), 8) == expected
