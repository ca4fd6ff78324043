"""Plans are broken in memory, so that their checksums hold and only the guarantee can notice."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings

from packing import PackPlan
from packing.plan.storage import Arrays
from packing.report.verify import verify
from tests.report.plans import cases, in_order, tiny_chunks


def problems(plan):
    with tiny_chunks():
        return " ".join(problem for outcome in verify(plan) for problem in outcome.problems)


def altered(plan, totals=None, **columns):
    arrays = plan._arrays.read_all()
    arrays |= {name: np.array(values, arrays[name].dtype) for name, values in columns.items()}
    return PackPlan(Arrays(arrays), plan.settings, dataclasses.replace(plan.totals, **totals or {}), plan.metadata)


@settings(max_examples=60)
@given(cases())
def test_every_honest_plan_passes(case):
    assert problems(case.plan) == ""
    assert problems(case.plan.balanced(global_batch_size=4, data_parallel_size=2)) == ""


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"indices": [0, 1, 2, 2, 4]}, "holds other samples"),
        ({"indices": [0, 1, 2, 5, 4]}, "no source has"),
        ({"indices": [0, 1, 2, -1, 4]}, "no source has"),
        ({"sources": [0, 0, 0, 1, 0]}, "no source has"),
        ({"offsets": [0, 3, 4]}, "pack 0 takes 15 of max_length, which allows 10"),
        ({"offsets": [0, 2, 3]}, "do not cover the samples"),
        ({"offsets": [0, 0, 4]}, "pack 0 is empty"),
        ({"lengths": [5, 5, 5, 5, 6]}, "1 dropped sample would have fitted"),
        ({"indices": [1, 0, 2, 3, 4]}, "packing again gives other packs"),
        ({"totals": {"tokens": 19}}, "recorded totals"),
        ({"totals": {"lower_bound": 3}}, "lower bound"),
        ({"totals": {"stage_offsets": [0, 1]}}, "stages do not cover"),
    ],
)
def test_each_broken_guarantee_is_named(change, problem):
    assert problem in problems(altered(in_order([5, 5, 5, 5, 11]), **change))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"max_samples": 2}, "max_samples"),
        ({"limits": {"images": ([[1] * 4], 2)}}, "'images'"),
        ({"align": 4}, "max_length"),
    ],
)
def test_every_limit_of_a_pack_is_checked(options, name):
    assert f"of {name}, which allows" in problems(altered(in_order([1] * 4, **options), offsets=[0, 3, 4]))


def test_a_sample_in_another_stage_is_noticed():
    plan = in_order([5] * 4, epochs=[[0.5], [0.5]], mixing="exact")
    assert "stage 0 holds other samples" in problems(altered(plan, indices=[0, 2, 1, 3]))


def test_a_balanced_plan_whose_steps_changed_is_noticed():
    plan = in_order([10] * 4).balanced(global_batch_size=2, data_parallel_size=2)
    assert "from one step to another" in problems(altered(plan, indices=[0, 2, 1, 3]))
