from itertools import zip_longest

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packing import build_plan
from packing.plan.cost import StepShape
from packing.report.diff import as_text, difference
from tests.report.plans import in_order, tiny_chunks


def first_unequal(a, b):
    return next((place for place, (x, y) in enumerate(zip_longest(a, b)) if x != y), None)


@settings(max_examples=80)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=60), st.data())
def test_the_first_pack_and_step_that_differ_equal_a_plain_comparison(lengths, data):
    other, batch = list(lengths), data.draw(st.sampled_from([2, 4, 10]))
    other[data.draw(st.integers(0, len(other) - 1))] = data.draw(st.integers(1, 9))
    a, b = in_order(lengths), in_order(other, epochs=[data.draw(st.sampled_from([1, 1, 2]))])
    if data.draw(st.booleans()):
        b = b.balanced(global_batch_size=batch, data_parallel_size=2)
    packs = [[[(i, each[i]) for _, i in pack] for pack in plan] for plan, each in ((a, lengths), (b, other))]
    steps = [[sorted(each[start : start + batch]) for start in range(0, len(each), batch)] for each in packs]
    with tiny_chunks():
        found = difference(a, b, StepShape(batch, 1, 1))
    assert (found.first_pack, found.first_step) == (first_unequal(*packs), first_unequal(*steps))


def test_equal_plans_do_not_differ():
    assert not difference(in_order([3, 4]), in_order([3, 4]), None)


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ({"seed": 7}, "seed: 1234 -> 7"),
        ({"max_length": 12}, "max_length: 10 -> 12"),
        ({"epochs": [1, 2]}, "'dataset 1' epochs: 1 -> 2"),
        ({"dataset_sampling": ["sequential", "random"]}, "'dataset 0' sampling: random -> sequential"),
        ({"lengths": [[3, 4, 5], [5]]}, "'dataset 0' rows: 2 -> 3"),
        ({"lengths": [[3, 3], [5]]}, "the samples' lengths or costs differ"),
        ({"lengths": [[3, 4]], "epochs": [1]}, "'dataset 1' is only in A"),
    ],
)
def test_what_changed_is_named_and_nothing_else(change, line):
    base = {"lengths": [[3, 4], [5]], "epochs": [1, 1], "max_length": 10}
    found = difference(build_plan(**base), build_plan(**base | change), None)
    assert found.settings + found.data == [line]


def test_plans_that_differ_only_in_what_they_drop_are_not_the_same():
    assert difference(in_order([3, 20]), in_order([3, 21]), None).data == ["the dropped samples' lengths differ"]


def test_another_loss_over_the_same_lengths_is_found_at_its_step():
    a, b = (in_order([10] * 6, limits={"supervised_tokens": ([[9] * 5 + [last]], None)}) for last in (9, 4))
    found = difference(a, b, StepShape(2, 1, 1))
    assert (found.first_pack, found.first_step) == (5, 2)


def test_a_source_that_replaces_another_does_not_take_over_its_share_unnamed():
    a, b = (in_order([3], [4]).with_metadata(names=["kept", name]) for name in ("old", "new"))
    assert "\nold -> new " in as_text(difference(a, b, None), None, False)


def test_other_data_of_the_same_lengths_is_a_difference():
    a, b = (in_order([3, 4]).with_metadata(fingerprints=[each]) for each in "ab")
    assert "holds other samples" in as_text(difference(a, b, None), None, False)


def test_shares_follow_a_source_by_name_when_it_moves():
    a = in_order([1, 1, 1], [7]).with_metadata(names=["short", "long"])
    b = in_order([7], [1, 1, 1], epochs=[3, 1], mixing="exact").with_metadata(names=["long", "short"])
    rows = {
        line.split()[0]: line.split()[1:] for line in as_text(difference(a, b, None), None, False).split("\n") if line
    }
    assert rows["long"] == ["25.0%", "->", "50.0%", "+25.0", "70.0%", "->", "87.5%", "+17.5"]
