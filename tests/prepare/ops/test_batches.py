import pytest

from packing.prepare.ops import Mapper, fuse_operators, load_ops
from tests.prepare.ops.helpers import build, chat, own, through
from tests.prepare.support import prepare


def pair(chosen, rejected, **more):
    return {"sequences": [chat("Q", chosen), chat("Q", rejected)], **more}


def test_a_pair_stays_only_if_both_sides_pass():
    entries = [{"words_num_filter": {"min_num": 2, "roles": "assistant"}}, {"word_repetition_filter": {"max_ratio": 1}}]
    rows = [pair("a b", "c d"), pair("a b", "c"), pair("a", "c d"), chat("Q", "a b")]
    left, report = build(entries, rows)
    assert [row.line for row in left] == [1, 4]
    assert report["steps"][0]["examples"][0]["reason"] == (
        "chosen: assistant_num_words is 2; rejected: assistant_num_words is 1"
    )
    assert "chosen.assistant_num_words" in report["steps"][0]["comparisons"]
    assert through(fuse_operators(load_ops(entries)), rows) == [rows[0], rows[3]]


def test_a_mapper_rewrites_both_sides_and_the_rest_of_the_row_stays():
    more = {"keep": {"margin": 1.0}, "template_args": {"a": 1}, "meta": {"id": 1}}
    (row,), _ = build([own("Double"), {"text_length_filter": {"min_len": 7}}], [pair("a", "b", **more)])
    assert row.fields == {"sequences": [chat("Q Q", "a a"), chat("Q Q", "b b")], **more}


def test_a_mapper_that_spoils_a_side_is_named():
    with pytest.raises(ValueError, match=r"line 1: operator Returning .* A row needs one of"):
        build([{own("Returning"): {"columns": {"text": ["T", "T"]}}}], [pair("a", "b")])


def test_a_mapper_takes_a_text_that_was_cut_in_two_as_one():
    def cut(prompt):
        return {"sequences": [{"prompt": prompt, "completion": end, "plain": True} for end in (" blue.", " green.")]}

    (row,), _ = build(["whitespace_normalization_mapper"], [cut(" The  sky is")])
    assert row.fields == cut("The sky is")


class AsChat(Mapper):
    def process_batched(self, samples):
        chats = [chat(*texts)["messages"] for texts in zip(samples["prompt"], samples["completion"], strict=True)]
        return {"messages": chats, "prompt": [None] * len(chats), "completion": [None] * len(chats)}


@pytest.mark.parametrize(
    ("row", "task"), [({"completion": "A"}, None), ({"chosen": "A", "rejected": "B"}, "preference")]
)
def test_a_row_of_weight_0_stays_without_loss_in_the_shape_that_a_mapper_gives_it(tmp_path, row, task):
    rows = [{"prompt": "Q", "weight": weight, **row} for weight in (0, 1)]
    store = prepare(tmp_path, rows, task=task, ops=[f"{__name__}.AsChat"])
    assert (store.supervised > 0).tolist() == [False, True]
