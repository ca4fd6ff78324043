"""Multiples, shuffles by name, sources that are switched off, and what a plan records of its data."""

import inspect
import pickle
from pathlib import Path

import numpy as np
import pytest

from packing import MixedPackedDataloader, PackPlan, build_plan, pack_lengths
from packing.algorithms import STRATEGIES
from packing.plan import OPTIONS, replan

A, B, C = (np.random.default_rng(seed).integers(10, 300, 200) for seed in range(3))


@pytest.mark.parametrize("function", [build_plan, MixedPackedDataloader])
def test_the_signatures_have_every_option_with_its_default(function):
    parameters = inspect.signature(function).parameters
    expected = OPTIONS | {"limits": None}
    if function is build_plan:  # Which has lengths, and no tokens to compare.
        del expected["share_prefixes"]
    assert {name: parameters[name].default for name in expected} == expected


def test_later_options_are_stored_only_when_they_are_used(tmp_path):
    plain = build_plan([A], [1], 512)
    assert (
        build_plan([A], [1], 512, multiple_of=1, shuffle_by="position", names=["a"], continue_from=(plain, 0)) == plain
    )
    assert list(plain.settings.as_json())[-1] == "limits"
    plan = build_plan([A], [1], 512, multiple_of=8, shuffle_by="name", names=["a"])
    plan.save(tmp_path)
    assert PackPlan.load(tmp_path).settings == plan.settings
    assert replan(PackPlan.load(tmp_path)) == plan


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_stage_has_a_multiple_and_the_same_samples_in_the_same_order(strategy):
    arguments, options = ([A, B], [[1, 0.5], [0, 1]], 256, "drop"), {"mixing": "exact", "strategy": strategy}
    tight, plan = build_plan(*arguments, **options), build_plan(*arguments, **options, multiple_of=16)
    assert np.diff(plan.totals.stage_offsets).tolist() == [n + -n % 16 for n in np.diff(tight.totals.stage_offsets)]
    assert plan.piece_order == tight.piece_order
    assert np.diff(plan.offsets).min() > 0
    assert plan.lower_bound % 16 == 0
    assert len(pack_lengths(A, 512, strategy, multiple_of=16)) == -(-len(pack_lengths(A, 512, strategy)) // 16) * 16


def test_the_packs_that_are_cut_lie_apart():
    plan = build_plan([[4] * 200], [1], 8, multiple_of=8)
    assert np.flatnonzero(np.diff(plan.offsets) == 1).tolist() == [12, 13, 38, 39, 64, 65, 90, 91]


def test_too_few_samples_for_a_multiple_name_their_stage():
    with pytest.raises(ValueError, match="in stage 1, multiple_of=8 needs 8 packs, but there are only 4 samples"):
        build_plan([A], [[1], [0.02]], 512, multiple_of=8)


@pytest.mark.parametrize("mixing", ["exact", "bridge"])
def test_shuffles_by_name_do_not_depend_on_the_other_sources(mixing):
    def order_of_b(names, **options):
        lengths = [{"a": A, "b": B, "c": C}[name] for name in names]
        plan = build_plan(lengths, [0.5] * len(names), 512, mixing=mixing, names=list(names), **options)
        return plan.indices[plan.sources == names.index("b")].tolist()

    assert order_of_b("abc", shuffle_by="name") == order_of_b("b", shuffle_by="name")
    assert order_of_b("abc", shuffle_by="name") != order_of_b("abc", shuffle_by="name", seed=1)
    assert order_of_b("abc") != order_of_b("b")


@pytest.mark.filterwarnings("error")
def test_0_epochs_give_the_packs_of_a_mix_without_the_source():
    options = {"mixing": "exact", "strategy": "steady", "shuffle_by": "name"}
    off = build_plan([A, B, C], [1, 0, 0.5], 512, names=["a", "b", "c"], **options)
    gone = build_plan([A, C], [1, 0.5], 512, names=["a", "c"], **options)
    assert [[(source // 2, index) for source, index in pack] for pack in off] == list(gone)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle_by": "name"}, "give names="),
        ({"shuffle_by": "names"}, "Did you mean 'name'"),
        ({"names": ["a", "a"]}, "a string of its own"),
        ({"names": "ab"}, "names is 'ab'; give a list"),
        ({"multiple_of": 0}, "multiple_of is 0"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        build_plan([A, B], [1, 1], 512, **options)


def test_provenance_is_a_view_of_the_metadata(tmp_path):
    bare = build_plan([A, B], [1, 1], 512)
    assert bare.provenance.names == ["dataset 0", "dataset 1"]
    plan = bare.with_source_facts(name=["a", "b"]).with_provenance(split="test").with_metadata(mine=1)
    assert plan.metadata == {"names": ["a", "b"], "split": "test", "mine": 1}
    assert (bare.metadata, plan) == ({}, bare)
    plan.save(tmp_path)
    stored = pickle.loads(pickle.dumps(PackPlan.load(tmp_path)))
    assert (stored.provenance.sources[1].name, stored.provenance.split) == ("b", "test")


@pytest.mark.parametrize("entries", [{"sources": "web"}, {"rows": 5}, {"origin": "hub"}, {"ancestors": ["v1"]}])
def test_a_users_own_metadata_is_not_taken_for_facts(entries):
    bare = build_plan([A, B], [1, 1], 512)
    assert bare.with_metadata(**entries).provenance == bare.provenance


def test_the_first_stored_continued_plan_opens_whole():
    plan = PackPlan.load(Path(__file__).parents[1] / "fixtures" / "plan_v2")
    assert (plan.settings.continued_at, plan.settings.multiple_of, plan.settings.source_names) == (2, 2, ["new", "old"])
    assert [(each.packs, each.sources[0]["name"]) for each in plan.provenance.ancestors] == [(2, "old")]
    assert [array.tolist() for array in plan.also_seen] == [[0] * 4, plan.samples(0, 2).indices.tolist()]
    assert sorted(plan.indices) == list(range(10))
    assert replan(plan).fingerprint == plan.content_fingerprint()
