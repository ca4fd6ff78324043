import pickle
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import packing.plan.walk
from packing import PackPlan, build_plan
from packing.plan import fingerprint_before_balancing
from packing.plan.cost import StepShape, pack_costs, pack_images, slowest_over_mean


def one_a_pack(lengths, images=None):
    limits = images and {"images": ([images], None)}
    return build_plan([lengths], [1], 100, "drop", "sequential", max_samples=1, limits=limits)


def long_tailed(samples=3000):
    return [np.clip(np.random.RandomState(0).lognormal(9, 1.1, samples), 1, 120_000).astype(int)]


def test_a_pack_costs_its_tokens_its_attention_and_its_images():
    plan = build_plan([[6, 6, 12]], [1], 12, "drop", "sequential", limits={"images": ([[1, 1, 0]], None)})
    assert pack_costs(plan, hidden_size=2).tolist() == [18, 24]
    assert pack_costs(plan, 0, 1, hidden_size=2, image_cost=5).tolist() == [28]
    assert pack_costs(plan, 1).tolist() == [12 + 144 / (6 * 4096)]


def test_waiting_counts_whole_steps_as_bridge_deals_them():
    costs = np.array([1.0, 1, 3, 3, 1, 1, 3, 3, 50])
    assert slowest_over_mean(costs, StepShape.checked(8, 2, 2)) == 1.5
    assert slowest_over_mean(costs, StepShape.checked(8, 2)) == 1
    assert slowest_over_mean(costs, StepShape.checked(10, 2)) is None


def test_a_released_plan_keeps_its_balanced_order():
    balanced = one_a_pack([90, 10, 80, 20, 70, 30, 5]).balanced(global_batch_size=6, data_parallel_size=2)
    assert balanced.lengths.tolist() == [90, 80, 30, 70, 20, 10, 5]


def test_the_slowest_rank_of_a_long_tailed_run_is_within_two_percent_of_the_mean():
    plan, shape = build_plan(long_tailed(), [1], 131_072), StepShape.checked(64, 8)
    balanced = plan.balanced(global_batch_size=64, data_parallel_size=8)
    assert slowest_over_mean(pack_costs(balanced), shape) < 1.02 < 1.1 < slowest_over_mean(pack_costs(plan), shape)


@given(
    samples=st.lists(st.tuples(st.integers(1, 24), st.integers(0, 1)), min_size=8, max_size=60),
    ranks=st.integers(1, 4),
    turns=st.integers(1, 3),
    micro=st.integers(1, 2),
    stages=st.integers(1, 2),
)
def test_packs_stay_whole_in_their_step_and_stage_and_images_reach_every_rank(samples, ranks, turns, micro, stages):
    lengths, images = np.array([(3, 0), *samples]).T
    plan = build_plan([lengths], [[1]] * stages, 20, "drop", limits={"images": ([images], None)})
    size = ranks * turns * micro
    balanced = plan.balanced(global_batch_size=size, data_parallel_size=ranks, micro_batch_size=micro, hidden_size=1)

    borders = sorted({*range(0, len(plan), size), *plan.totals.stage_offsets})
    before, after = list(plan), list(balanced)
    for start, stop in pairwise(borders):
        assert sorted(after[start:stop]) == sorted(before[start:stop])
    whole = len(plan) - len(plan) % size
    assert after[whole:] == before[whole:]
    assert balanced.dropped == plan.dropped and sorted(balanced.piece_order) == sorted(plan.piece_order)
    assert (balanced.lengths == lengths[balanced.indices]).all()
    assert (balanced.costs["images"] == images[balanced.indices]).all()

    shape = StepShape.checked(size, ranks, micro)
    seen, seen_before = (shape.by_rank(pack_images(each, 0, len(plan)) > 0) for each in (balanced, plan))
    if micro == 1 or stages == 1:
        assert (seen[seen.sum(axis=1) >= ranks] > 0).all()
    slowest, slowest_before = (shape.by_rank(pack_costs(each, hidden_size=1)).max(axis=1) for each in (balanced, plan))
    assert ((slowest <= slowest_before + 1e-9) | ((seen > 0).sum(axis=1) > (seen_before > 0).sum(axis=1))).all()


@given(
    samples=st.lists(st.tuples(st.integers(1, 24), st.integers(0, 1)), min_size=8, max_size=80),
    ranks=st.integers(1, 4),
    turns=st.integers(1, 3),
    micro=st.integers(1, 3),
    stages=st.integers(1, 2),
)
def test_by_forward_pass_leaves_no_uneven_pass_that_an_order_could_avoid(samples, ranks, turns, micro, stages):
    lengths, images = np.array(samples).T
    plan = build_plan([lengths], [[1]] * stages, 24, max_samples=1, limits={"images": ([images], None)})
    size = ranks * turns * micro
    shape = {"global_batch_size": size, "data_parallel_size": ranks, "micro_batch_size": micro}
    balanced = plan.balanced(**shape, by_forward_pass=True)
    assert balanced.metadata["balanced"]["by_forward_pass"]
    assert not balanced.balanced(**shape).metadata["balanced"]["by_forward_pass"]
    before, after = list(plan), list(balanced)
    for start, stop in pairwise(sorted({*range(0, len(plan), size), *plan.totals.stage_offsets})):
        assert sorted(after[start:stop]) == sorted(before[start:stop])
        if stop - start == size:
            packs = balanced.costs["images"][start:stop]
            sees = packs.reshape(turns, ranks, micro).any(axis=2)
            unavoidable = packs.sum() % ranks > 0 if micro == 1 else 0 < packs.sum() < ranks
            assert (sees.any(axis=1) & ~sees.all(axis=1)).sum() == unavoidable


@pytest.mark.parametrize("micro", [1, 2])
def test_by_forward_pass_cuts_the_waiting_in_each_pass_and_in_the_step(micro):
    plan = build_plan(long_tailed(), [1], 131_072)
    shape = {"global_batch_size": 64, "data_parallel_size": 8, "micro_batch_size": micro}
    plain, by_step, by_pass = map(
        pack_costs, (plan, plan.balanced(**shape), plan.balanced(**shape, by_forward_pass=True))
    )
    a_pass, a_step = StepShape.checked(8 * micro, 8, micro), StepShape.checked(**shape)
    assert slowest_over_mean(by_pass, a_pass) < slowest_over_mean(by_step, a_pass)
    assert slowest_over_mean(by_pass, a_step) < slowest_over_mean(plain, a_step)


def test_an_image_for_each_rank_goes_before_an_even_load():
    balanced = one_a_pack([90, 50, 1, 41], [1, 0, 1, 0]).balanced(global_batch_size=4, data_parallel_size=2)
    assert balanced.lengths.tolist() in ([90, 50, 41, 1], [50, 90, 1, 41])


def test_long_plans_are_balanced_piece_by_piece_to_the_same_order(monkeypatch):
    plan = build_plan(long_tailed(500), [1], 131_072)
    whole = plan.balanced(global_batch_size=6, data_parallel_size=2)
    monkeypatch.setattr(packing.plan.walk, "SAMPLES_AT_ONCE", 50)
    assert plan.balanced(global_batch_size=6, data_parallel_size=2) == whole


def test_a_balanced_plan_has_its_own_fingerprint_and_remembers_the_first(tmp_path):
    plan = build_plan(long_tailed(500), [1], 131_072)
    balanced = plan.balanced(global_batch_size=8, data_parallel_size=2)
    balanced.save(tmp_path)
    stored = pickle.loads(pickle.dumps(PackPlan.load(tmp_path)))
    assert stored.content_fingerprint() == balanced.fingerprint != plan.fingerprint
    again = stored.balanced(global_batch_size=8, data_parallel_size=4)
    assert {fingerprint_before_balancing(each) for each in (plan, stored, again)} == {plan.fingerprint}
    with pytest.raises(ValueError, match="already balanced for global_batch_size=8"):
        stored.balanced(global_batch_size=6, data_parallel_size=2)


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"data_parallel_size": 3}, "give a multiple of 3"),
        ({"micro_batch_size": 0}, "micro_batch_size is 0"),
        ({"hidden_size": -1}, "hidden_size is -1"),
        ({"image_cost": 5}, "does not know its samples' images"),
    ],
)
def test_mistakes_are_named_even_where_there_is_no_whole_step(options, told):
    with pytest.raises(ValueError, match=told):
        one_a_pack([1, 2]).balanced(**{"global_batch_size": 4, "data_parallel_size": 2} | options)
