import json
import sys

import numpy as np
import pytest
import scipy.stats

from packing.prepare.ops import Pipeline, with_oversize_step, write_insights
from packing.prepare.ops.insight import compare, draw_order
from tests.prepare.ops.helpers import build, numbered, own

VALUES = np.random.default_rng(0).normal(size=1000)


@pytest.mark.parametrize(
    ("after", "significant"),
    [(VALUES + 100, True), (VALUES[100:], False), (np.sort(VALUES)[:900], True), (VALUES * 3, True), (VALUES, False)],
    ids=["100 more", "a random tenth gone", "the top tenth gone", "wider", "unchanged"],
)
def test_a_change_in_values_is_significant_and_one_in_count_is_not(after, significant):
    found = compare(VALUES, after)
    assert found["significant"] is significant
    assert found["welch"]["p_value"] == scipy.stats.ttest_ind(VALUES, after, equal_var=False).pvalue


def test_the_effect_size_is_in_standard_deviations():
    assert compare([1, 3], [5, 7])["effect_size"] == 4


def test_categories_are_compared_by_their_shares():
    before = ["en"] * 50 + ["de"] * 30 + ["fr"] * 20
    found = compare(before, before[:80])
    assert [found[key] for key in ("significant", "category", "before", "after")] == [True, "fr", 0.2, 0]
    assert found["effect_size"] == pytest.approx(scipy.stats.contingency.association([[50, 30, 20], [50, 30, 0]]))
    assert not compare(before, before[::2])["significant"]
    assert not compare([f"id {n}" for n in range(500)], [f"id {n}" for n in range(50)])["significant"]


@pytest.mark.parametrize(
    ("before", "after", "significant"),
    [([0.1] * 50, [0.1] * 7, False), ([1] * 50, [101] * 50, True), ([1], [2], False), (["a", 1], ["a"], False)],
)
def test_constants_and_single_values_give_valid_json(before, after, significant):
    assert json.loads(json.dumps(compare(before, after), allow_nan=False))["significant"] is significant


def test_the_sample_is_the_same_in_every_release():
    assert draw_order(2).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_a_report_shows_the_shifts_of_each_step_in_statistics_and_meta():
    rows = [{"text": "x" * (10 + n % 50), "meta": {"site": "ab"[n % 50 < 10], "n": np.nan}} for n in range(600)]
    rows[::10] = [{**row, "text": "y" * len(row["text"])} for row in rows[::10]]
    entries = [{own("Counting"): {"reject": "y" * 30}}, own("Double"), {"text_length_filter": {"min_len": 41}}]
    steps = build(entries, rows)[1]["steps"]
    assert [{shift["stat"] for shift in step["shifts"]} for step in steps] == [
        set(),
        {"text_len"},
        {"text_len", "meta.site"},
    ]


def test_the_sample_is_bounded_and_fair_to_shards_of_any_size():
    pipeline = Pipeline(["fix_unicode_mapper"])
    shards = [numbered(["x" * 101] * 1000), numbered(["x"] * 9000), *[numbered(["x"] * 10)] * 3]
    summaries = [pipeline.run(rows, number)[1] for number, rows in enumerate(shards)]
    found = pipeline.merge(summaries, source="web")[1]["steps"][0]["comparisons"]["text_len"]
    assert 400 < found["values"][0] <= 1000
    assert found["before"] == pytest.approx(11, abs=3)


@pytest.mark.parametrize("count", [1000, 50_000])
def test_the_oversize_drop_is_a_last_step(count, tmp_path):
    lengths = np.arange(count, dtype=np.int32) % 100
    stored = build(["fix_unicode_mapper"], ["a"])[1]
    report = with_oversize_step(stored, lengths, lengths > 79, lambda index: ("a.jsonl", np.int64(index + 1)))
    step = report["steps"][-1]
    assert (step["name"], step["rows_in"], report["rows_out"]) == ("2_oversize", count, count * 0.8)
    assert step["examples"][0] == {"file": "a.jsonl", "line": 81, "reason": "it has 80 tokens", "text": ""}
    assert step["shifts"][0]["after"] == pytest.approx(39.5, abs=1)
    assert len(stored["steps"]) == 1
    write_insights(tmp_path, {"web": json.loads(json.dumps(report))})
    written = json.loads((tmp_path / "insight_mining" / "insight_mining.json").read_text())
    assert written["sources"]["web"]["2_oversize"]["tokens"]["significant"]


@pytest.mark.parametrize("dropped", [False, True])
def test_dropping_nothing_or_everything_shifts_nothing(dropped):
    (step,) = with_oversize_step(None, np.array([5, 6]), np.array([dropped] * 2))["steps"]
    assert (step["name"], step["rows_out"], step["shifts"]) == ("1_oversize", 0 if dropped else 2, [])


def test_without_scipy_a_plan_warns_and_operators_are_refused_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    monkeypatch.setitem(sys.modules, "scipy.stats", None)
    with pytest.warns(UserWarning, match="went unchecked"):
        assert with_oversize_step(None, np.array([5, 6]), np.array([False, True]))["rows_out"] == 1
    with pytest.raises(ModuleNotFoundError, match="needs scipy"):
        Pipeline(["fix_unicode_mapper"])
