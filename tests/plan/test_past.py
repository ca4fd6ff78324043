"""A plan that goes on from the packs that another has served."""

import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from packing import PackPlan, build_plan
from packing.algorithms import STRATEGIES
from packing.plan import Past, cached_plan, make_plan, replan

A, B, C = (np.random.default_rng(seed).integers(10, 200, 2000) for seed in range(3))
EXACT = {"mixing": "exact", "strategy": "lookahead"}


def named_packs(plan, start=0, stop=None):
    names = plan.provenance.names
    return [[(names[source], index) for source, index in pack] for pack in list(plan)[start:stop]]


def times_served(plan, start=0, stop=None):
    return Counter(sample for pack in named_packs(plan, start, stop) for sample in pack)


def plan_of(sources, epochs, max_length=512, **options):
    return build_plan(list(sources.values()), epochs, max_length, names=list(sources), **EXACT | options)


@pytest.mark.parametrize(
    ("sources", "epochs"),
    [
        ({"a": A, "b": np.append(B, C[:10])}, [1, 1]),
        ({"c": C, "a": A, "b": B}, [1, 1, 1]),
        ({"b": B, "a": A}, [0.75, 1]),
    ],
    ids=["rows appended", "a source put first", "epochs lowered"],
)
@pytest.mark.parametrize("mixing", ["exact", "bridge"])
def test_no_row_is_repeated_or_skipped(sources, epochs, mixing):
    old = plan_of({"a": A, "b": B}, [1, 1], mixing=mixing)
    new = plan_of(sources, epochs, mixing=mixing, continue_from=(old, len(old) // 2))
    assert named_packs(new, 0, len(old) // 2) == named_packs(old, 0, len(old) // 2)
    assert set(times_served(new).values()) == {1}
    wanted = {name: len(rows) * share for (name, rows), share in zip(sources.items(), epochs, strict=True)}
    assert Counter(name for name, _ in times_served(new)) == wanted


@pytest.mark.parametrize("strategy", [name for name in STRATEGIES if name != "optimal"])  # It is the slow one.
@settings(max_examples=40)
@given(data=st.data())
@pytest.mark.filterwarnings("ignore:.* gets no draws")
def test_continuing_again_and_again_agrees_with_a_plain_count(strategy, data):
    rows = st.lists(st.integers(1, 24), min_size=1, max_size=12)
    sources, plan, packs = {"first": [5, *data.draw(rows)]}, None, 0
    options = {"strategy": strategy, "oversize_policy": data.draw(st.sampled_from(["drop", "extend"]))}
    for turn in range(3):
        sources = {name: [*old, *data.draw(rows)[1:]] for name, old in sources.items()} | {str(turn): data.draw(rows)}
        sources = dict(data.draw(st.permutations(list(sources.items()))))
        seen = times_served(plan, 0, packs) if plan else Counter()
        stage = st.lists(st.sampled_from([1, 1, 2, 0.5]), min_size=len(sources), max_size=len(sources))
        epochs = data.draw(st.lists(stage, min_size=1, max_size=2))
        asked = {name: int(sum(e[s] for e in epochs) * len(sources[name]) + 0.5) for s, name in enumerate(sources)}
        options |= {"seed": turn, "multiple_of": data.draw(st.sampled_from([1, 1, 2]))}
        options["continue_from"] = plan and (plan, packs)
        longest = 24 if options["oversize_policy"] == "extend" else 20
        # A whole epoch means every row, so these draws come whatever the other rows have had.
        lacking = {
            name: sum(
                max(asked[name] // len(lengths) - seen[name, i], 0) for i, n in enumerate(lengths) if n <= longest
            )
            for name, lengths in sources.items()
        }
        served = Counter(name for name, _ in seen.elements())
        if any(served[name] > asked[name] and not lacking[name] for name in sources):
            with pytest.raises(ValueError, match="Give it at least"):
                plan_of(sources, epochs, 20, **options)
            return
        try:
            old, plan = plan, plan_of(sources, epochs, 20, **options)
        except ValueError as error:
            assume(not re.search("no pack may be empty|every sample is dropped", str(error)))
            raise
        assert old is None or named_packs(plan, 0, packs) == named_packs(old, 0, packs)
        whole = plan_of(sources, epochs, 24, seed=turn)  # The draws of a run from the start.
        drawn, afresh = times_served(plan), times_served(whole)
        assert Counter(name for name, _ in afresh.elements()) == asked
        assert drawn.total() + len(plan.dropped) >= afresh.total()
        for name, lengths in sources.items():
            fitting = [i for i, length in enumerate(lengths) if length <= 20 or options["oversize_policy"] == "extend"]
            counts = {i: drawn[name, i] for i in fitting}
            assert sum(counts.values()) == max(sum(afresh[name, i] for i in fitting), served[name] + lacking[name])
            # A row is drawn again only once all the others have caught up with it.
            assert all(n <= min(counts.values()) + 1 for i, n in counts.items() if n > seen[name, i])
        assert plan.lengths.tolist() == [sources[name][i] for pack in named_packs(plan) for name, i in pack]
        assert all(sum(sources[name][i] for name, i in pack) <= 20 or len(pack) == 1 for pack in named_packs(plan))
        assert len(plan.totals.stage_offsets) == len(epochs) + 1
        assert all(end % options["multiple_of"] == 0 for end in plan.totals.stage_offsets if end > packs)
        assert plan.lower_bound <= len(plan) == plan.totals.stage_offsets[-1]
        assert replan(plan) == plan
        packs = data.draw(st.integers(0, len(plan)))


def test_an_unchanged_mix_serves_the_samples_that_it_would_have():
    arguments = [A, B], [0.6, 2.3], 150, "drop"
    old = build_plan(*arguments, **EXACT)
    new = build_plan(*arguments, **EXACT, continue_from=(old, 700))
    assert times_served(new) == times_served(old)
    assert sorted(new.dropped) == sorted(old.dropped)


def test_unseen_rows_come_before_any_repeat():
    old = plan_of({"a": A[:100]}, [3], strategy="next_fit")
    new = plan_of({"a": A[:130]}, [3], strategy="next_fit", continue_from=(old, len(old) // 2))
    assert sorted(new.samples(len(old) // 2).indices[:30]) == list(range(100, 130))


def test_a_source_with_dropped_rows_keeps_its_share_right_after_the_change():
    arguments = [np.where(np.arange(2000) % 2, A, 999), B], [1, 0.5], 512, "drop"
    old = build_plan(*arguments, mixing="exact")
    new = build_plan(*arguments, mixing="exact", continue_from=(old, len(old) // 2))
    assert new.samples(len(old) // 2).sources[:100].mean() == pytest.approx(0.5, abs=0.03)


def test_part_of_an_epoch_serves_no_more_for_the_rows_that_are_dropped():
    lengths = np.where(np.arange(2000) % 2, A, 999)
    old = build_plan([lengths], [0.5], 512, "drop", **EXACT)
    new = build_plan([np.append(lengths, 7)], [0.5], 512, "drop", **EXACT, continue_from=(old, len(old) * 4 // 5))
    assert len(new.sources) == pytest.approx(500, abs=30)


@pytest.mark.parametrize("mixing", ["exact", "bridge"])
def test_0_epochs_serve_no_more_of_a_source(mixing):
    old = build_plan([A, B], [1, 1], 512, mixing=mixing)
    new = build_plan([A, B], [0, 1], 512, mixing=mixing, continue_from=(old, 100))
    assert set(new.samples(100).sources) == {1}
    assert sorted(new.indices[new.sources == 1]) == list(range(2000))


def test_stages_that_are_over_stay_over():
    stages = [[1, 0], [0, 1]]
    old = build_plan([A, B], stages, 512, **EXACT)
    first_stage = old.totals.stage_offsets[1]
    new = build_plan([np.append(A, 7), B], stages, 512, **EXACT, continue_from=(old, first_stage + 50))
    assert new.totals.stage_offsets[:2] == [0, first_stage]
    assert (0, 2000) in new.samples(first_stage + 50)
    longer = build_plan([A, B], [[2, 0], [0, 1]], 512, **EXACT, continue_from=(old, first_stage))
    assert set(longer.samples(0, longer.totals.stage_offsets[1]).sources) == {0}
    assert set(longer.samples(longer.totals.stage_offsets[1]).sources) == {1}


def test_rows_too_few_for_a_step_go_on_into_the_next_stage():
    stages, options = [[1, 0], [0, 1]], EXACT | {"multiple_of": 64}
    old = build_plan([A, B], stages, 512, **options)
    new = build_plan(
        [np.append(A, C[:10]), B], stages, 512, **options, continue_from=(old, old.totals.stage_offsets[1])
    )
    assert new.totals.stage_offsets[:2] == old.totals.stage_offsets[:2]
    assert (len(new) % 64, len(new.sources), len(times_served(new))) == (0, 4010, 4010)


def test_the_least_epochs_that_the_error_names_can_be_had():
    old = plan_of({"a": A[:1777], "b": B}, [1, 1])
    with pytest.raises(ValueError, match=r"source 'a' is to get 178 samples .* first 400 packs") as error:
        plan_of({"a": A[:1777], "b": B}, [0.1, 1], continue_from=(old, 400))
    least = float(re.search(r"at least (\S+) epochs", str(error.value))[1])
    assert 0 not in plan_of({"a": A[:1777], "b": B}, [least, 1], continue_from=(old, 400)).samples(400).sources


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"continue_from": "folder"}, r"such as \(plan, 6400\)"),
        ({"packs": 10**6}, "served packs in continue_from is 1000000; give a whole number from 0 to"),
        ({"lengths": [A], "epochs": [1]}, "of 'dataset 1' has been served, and is no longer"),
        ({"lengths": [A, B[:100]]}, "of 'dataset 1' has been served, and is no longer"),
        ({"lengths": [B, A]}, "was served with length .* give both plans names="),
        ({"max_length": 300}, "max_length must be at least 512"),
        ({"max_samples": 2}, "max_samples must be at least"),
        ({"limits": {"images": ([A * 0 + 1, B * 0 + 1], 2)}}, "the limit of 'images' must be at least"),
        ({"multiple_of": 10**5}, "after the 100 served packs, multiple_of=100,000 needs 99,900 packs"),
    ],
)
def test_what_the_past_rules_out_is_refused(change, message):
    old, change = build_plan([A, B], [1, 1], 512, **EXACT), dict(change)
    arguments = {
        "lengths": [A, B],
        "epochs": [1, 1],
        "max_length": 512,
        "continue_from": (old, change.pop("packs", 100)),
    }
    with pytest.raises(ValueError, match=message):
        build_plan(**arguments | EXACT | change)


def test_a_continued_plan_is_stored_with_its_ancestors_and_balancing_leaves_its_past(tmp_path):
    shape = {"global_batch_size": 8, "data_parallel_size": 4}
    first = build_plan([A, B], [1, 1], 512)
    first.balanced(**shape).save(tmp_path / "first")
    second = build_plan([A, B], [1, 2], 1024, continue_from=(tmp_path / "first", 203)).balanced(**shape)
    assert list(second)[:203] == list(first.balanced(**shape))[:203]
    build_plan([A, B], [2, 2], 1024, continue_from=(second, 80)).save(tmp_path / "third")
    ancestors = PackPlan.load(tmp_path / "third").provenance.ancestors
    assert [(each.fingerprint, each.packs) for each in ancestors] == [
        (first.fingerprint, 80),
        (replan(second).fingerprint, 80),
    ]


def test_rows_served_in_another_form_count_as_seen(tmp_path):
    old = build_plan([A], [1], 512, **EXACT)
    served, now = old.samples(0, 100), [(A + 1).astype(np.int32), A.astype(np.int32)]
    past = Past.of(old, 100, served.sources + 1, served.indices, also_seen=(served.sources, served.indices))
    changed = old.settings.changed(source_sizes=[2000, 2000], epochs=[1, 0], dataset_sampling="random")
    cached_plan(tmp_path, now, changed, {})  # Must not be taken for the continued one.
    new = cached_plan(tmp_path, now, changed, {}, past=past)
    assert sorted(new.indices) == list(range(2000))
    assert new == make_plan(now, changed, {}, past=past)
    assert new == replan(new.balanced(global_batch_size=4, data_parallel_size=2))
