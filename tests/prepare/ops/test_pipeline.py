import json
import pickle
import re
from pathlib import Path

import pytest

from packing.prepare.ops import Pipeline, ShardSummary
from packing.prepare.rows import Row, RowError
from tests.prepare.ops.helpers import build, chat, numbered, own

SHORT = {"text_length_filter": {"min_len": 3}}


def test_the_report_gives_counts_and_examples_for_each_step():
    rows, report = build(["whitespace_normalization_mapper", SHORT, "document_deduplicator"], ["abc", " a  ", "abc "])
    assert rows == [Row("a.jsonl", 1, {"text": "abc"})]
    assert [(s["name"], s["kind"], s["rows_in"], s["rows_out"], s["estimated"]) for s in report["steps"]] == [
        ("1_whitespace_normalization_mapper", "mapper", 3, 3, False),
        ("2_text_length_filter", "filter", 3, 2, False),
        ("3_document_deduplicator", "deduplicator", 2, 1, False),
    ]
    assert [step["examples"] for step in report["steps"]] == [
        [],
        [{"file": "a.jsonl", "line": 2, "reason": "text_len is 1", "text": "a"}],
        [{"file": "a.jsonl", "line": 3, "reason": "the same as line 1", "text": "abc"}],
    ]
    assert json.loads(json.dumps(report, allow_nan=False)) == report


@pytest.mark.parametrize("shard_rows", [1, 2, 3, 6])
def test_deduplication_keeps_the_first_row_across_shards(shard_rows):
    rows, report = build(["document_deduplicator", SHORT], ["abc", "x", "abcd", "abc", "x", "abcd"], shard_rows)
    assert [row.line for row in rows] == [1, 3]
    assert [[example["line"] for example in step["examples"]] for step in report["steps"]] == [[4, 5, 6], [2]]


def test_a_probe_moves_a_costly_filter_back_and_changes_nothing_else():
    texts = ["a", "b", "c", "long"] * 2000
    plain = Pipeline([{own("Counting"): {"reject": "a", "work": 2000}}, SHORT])
    tuned = plain.tuned(numbered(texts), workers=2)
    assert (plain.order, tuned.order, tuned.key) == ([0, 1], [1, 0], plain.key)
    tuned.ops[0].seen = 0
    rows, report = build(tuned, texts)
    assert tuned.ops[0].seen == 2000 + 1000  # The rows that are long enough, and the traced ones.
    assert (rows, report) == build(plain, texts)
    assert [step["estimated"] for step in report["steps"]] == [True, True]
    assert [step["rows_out"] for step in report["steps"]] == [pytest.approx(6000, abs=200), 2000]


def test_a_filter_with_no_neighbour_is_counted_exactly():
    (step,) = build([SHORT], ["a"] * 3000 + ["abc"])[1]["steps"]
    assert (step["rows_out"], step["estimated"]) == (1, False)


def test_a_probe_leaves_its_rows_alone():
    rows = numbered([chat("hi", "yes")])
    kept, _ = Pipeline([own("ShoutInPlace")]).tuned(rows).run(rows, 0)
    assert kept[0].fields == chat("hi!", "yes")


def test_an_operator_that_raises_names_itself_the_file_and_the_line():
    texts = ["abc", "abc", "", ""]
    pipeline = Pipeline(["fix_unicode_mapper", own("Reciprocal"), SHORT]).tuned(numbered(texts))
    with pytest.raises(ValueError) as caught:
        build(pipeline, texts)
    assert not isinstance(caught.value, RowError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == (
        "a.jsonl, line 3: operator Reciprocal (step 2) failed: ZeroDivisionError: division by zero"
    )


def test_a_guard_protects_the_filter_after_it():
    rows, report = build([{"text_length_filter": {"min_len": 1}}, own("Reciprocal")], ["", "abc", "a"])
    assert [row.line for row in rows] == [2]
    assert report["steps"][1]["examples"][0]["reason"] == "reciprocal is 1.0"


@pytest.mark.parametrize("columns", [{"text": [None]}, {"text": [3]}, {"prompt": ["a"], "completion": ["b"]}])
def test_a_mapper_must_leave_a_row_of_one_shape(columns):
    with pytest.raises(ValueError, match=r"a.jsonl, line 1: operator Returning .* A row needs one of"):
        build([{own("Returning"): {"columns": columns}}], ["a"])


def test_an_error_that_no_single_row_causes_names_the_batch():
    with pytest.raises(ValueError, match=r"Returning failed on the 2 rows from a.jsonl, line 1"):
        build([{own("Returning"): {"columns": {"text": ["a"]}}}], ["a", "b"])


def test_the_step_that_removes_every_row_is_named():
    message = "step 2, text_length_filter, removed every row of source 'web' that reached it (2 of 3), such as a.jsonl"
    with pytest.raises(ValueError, match=re.escape(message)):
        build(["document_deduplicator", SHORT, "fix_unicode_mapper"], ["a", "b", "a"], shard_rows=1)


def test_a_shard_may_be_empty():
    pipeline = Pipeline(["document_deduplicator", SHORT])
    summaries = [pipeline.run(rows, shard)[1] for shard, rows in enumerate([[], numbered(["abc"]), []])]
    assert pipeline.merge(summaries, source="web")[1]["rows_out"] == 1


def test_a_stored_summary_of_version_1_still_opens(monkeypatch):
    stored = (Path(__file__).parent / "summary_v1.npz").read_bytes()
    pipeline = Pipeline(["document_deduplicator", SHORT])
    _, fresh = pipeline.run(numbered(["abc", "a", "abc"]), 0)
    assert ShardSummary.from_bytes(stored).sample == fresh.sample
    duplicates, report = pipeline.merge([ShardSummary.from_bytes(stored), fresh], source="web")
    assert ([each.tolist() for each in duplicates], report["rows_out"]) == ([[], [0]], 1)
    monkeypatch.setattr("packing.prepare.ops.shard.VERSION", 2)
    with pytest.raises(ValueError, match="version 1, not 2"):
        ShardSummary.from_bytes(stored)
