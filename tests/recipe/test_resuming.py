"""A checkpoint resumes on any plan whose served packs are the same, and on no other."""

import json

import numpy as np
import pytest

from packing import MixedPackedDataloader, build_plan
from packing.loader.resume import check_resume, identity_of

LENGTHS = [np.random.default_rng(source).integers(5, 60, 3000) for source in range(3)]
FIRST_STAGE = [1, 0.5, 0]


def plan_of(*stages, lengths=LENGTHS, names="abc", **options):
    options = {"mixing": "exact", "shuffle_by": "name", "names": list(names)} | options
    return build_plan(lengths, list(stages), 64, **options)


def resumes(plan, saved, consumed, **serving):
    try:
        check_resume(plan, json.loads(json.dumps(saved)), consumed, allow_changed_data=False, **serving)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize(
    "new",
    [
        lambda: plan_of(FIRST_STAGE, [0, 0.3, 0], [0, 0, 1]),
        lambda: plan_of(FIRST_STAGE, [0.2, 0, 1]),
        lambda: plan_of(FIRST_STAGE),
        lambda: plan_of(FIRST_STAGE, [0, 0.6, 0]),
        lambda: plan_of(FIRST_STAGE, [0, 0.3, 0], seed=1),
        lambda: plan_of(FIRST_STAGE, [0, 0.3, 0], max_samples=2),
    ],
)
def test_exactly_the_same_served_packs_resume(new):
    old, new = plan_of(FIRST_STAGE, [0, 0.3, 0]), new()
    marks, boundary, packs = identity_of(old), old.totals.stage_offsets[1], (list(old), list(new))
    for consumed in 1, 1024, 1500, boundary, boundary + 1, len(old) - 1, len(old):
        alike = sorted(map(sorted, packs[0][:consumed])) == sorted(map(sorted, packs[1][:consumed]))
        assert resumes(new, identity_of(old, consumed), consumed) == alike
        assert resumes(new, marks, consumed) <= alike
        assert resumes(new, marks, consumed) or packs[0][:boundary] != packs[1][:boundary] or consumed > boundary


def test_a_stage_may_bring_a_new_source_at_any_place():
    old = plan_of([1], lengths=LENGTHS[:1], names="a")
    new = plan_of([0, 1], [1, 0], lengths=LENGTHS[1::-1], names="ba")
    assert resumes(new, identity_of(old), len(old))
    assert not resumes(new, identity_of(old), None)
    assert not resumes(new, identity_of(old, loader="single"), 5, loader="cyclic")


def test_the_same_packs_in_another_order_do_not_pass_for_the_served_ones():
    old, new = (plan_of([1, 0, 0], max_samples=1, seed=seed) for seed in (1, 2))
    assert not resumes(new, identity_of(old), len(old) - 1)


def test_balancing_does_not_hide_the_served_packs():
    old = plan_of(FIRST_STAGE).balanced(global_batch_size=8, data_parallel_size=4)
    new = plan_of(FIRST_STAGE, [0, 0, 1]).balanced(global_batch_size=8, data_parallel_size=2)
    assert resumes(new, identity_of(old, 800), 800)
    assert resumes(new, identity_of(old), 800)


def test_a_changed_source_is_refused_only_if_it_was_served():
    old = plan_of(FIRST_STAGE, [0, 0, 1]).with_source_facts(fingerprint=["a", "b", "c"])
    assert resumes(old.with_source_facts(fingerprint=["a", "b", "x"]), identity_of(old), 100)
    assert not resumes(old.with_source_facts(fingerprint=["a", "x", "c"]), identity_of(old), 100)


def test_a_loader_continues_by_position_and_says_from_where():
    rows = [{"input_ids": [i] * (5 + i % 20)} for i in range(300)]
    old = MixedPackedDataloader([rows[:200]], [1], 64)
    new = MixedPackedDataloader([rows], [1], 64, continue_from=(old.plan, 20), multiple_of=4)
    assert (list(new)[:20], len(new) % 4) == (list(old)[:20], 0)
    assert sorted(sample["input_ids"][0] for pack in new for sample in pack) == list(range(300))
    assert resumes(new.plan, identity_of(old.plan), 20)
    assert list(new.lasting(300))[: len(new)] == list(new)
    with pytest.raises(ValueError, match="has the first 20 packs of the checkpoint's; continue from 24 instead"):
        check_resume(new.plan, identity_of(old.plan), 24, allow_changed_data=False)
