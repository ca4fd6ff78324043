"""Every figure against a plain count over `plan[i]` and the lengths that went in."""

import json
import math
import re
import statistics
import tracemalloc
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from packing import PackPlan, build_plan
from packing.report import describe
from packing.report.charts import Series
from packing.report.compare import compare, packs_under
from packing.report.page import as_page
from tests.report.plans import cases, in_order, tiny_chunks

shapes = st.sampled_from([(1, 1, 1), (2, 2, 1), (4, 2, 1), (6, 3, 1), (8, 2, 2)])


def described(plan, batch=None, ranks=None, micro=None):
    with tiny_chunks():
        return describe(plan, global_batch_size=batch, data_parallel_size=ranks, micro_batch_size=micro)


def spread(values):
    ordered = sorted(values)
    median, p99 = (ordered[math.ceil(len(ordered) * percent / 100) - 1] for percent in (50, 99))
    return {
        "min": ordered[0],
        "median": median,
        "mean": approx(statistics.mean(ordered)),
        "p99": p99,
        "max": ordered[-1],
    }


def broken_limit(case, source, index, max_length=None):
    chosen, length = case.plan.settings, case.lengths[source][index]
    max_length = max_length or chosen.max_length
    if length > max_length:
        return "max_length"
    if math.ceil(length / chosen.align) * chosen.align > max_length:
        return "align"
    return "images" if case.images[source][index] > chosen.limits.get("images", math.inf) else None


def ranks_of(plan, step, batch, ranks, micro):
    """The samples of each rank, which takes a micro batch in its turn."""
    packs, dealt = [plan[pack] for pack in range(step * batch, (step + 1) * batch)], [[] for _ in range(ranks)]
    while packs:
        for rank in dealt:
            for _ in range(micro):
                rank += packs.pop(0)
    return dealt


def cost(case, samples):
    return sum((length := case.lengths[s][i]) + length**2 / (6 * 4096) for s, i in samples)


@settings(max_examples=60)
@given(cases())
def test_totals_equal_a_plain_count(case):
    plan, report = case.plan, described(case.plan)
    served, dropped = [sample for pack in plan for sample in pack], list(plan.dropped)
    tokens, room = case.tokens(served), sum(max(case.tokens(pack), plan.settings.max_length) for pack in plan)
    expected = {
        "packs": len(list(plan)),
        "samples": len(served),
        "tokens": tokens,
        "supervised_tokens": sum(case.supervised[s][i] for s, i in served),
        "fill": approx(tokens / room),
        "dropped": len(dropped),
        "dropped_tokens": case.tokens(dropped),
        "extended": sum(broken_limit(case, *sample) is not None for sample in served),
        "oversize": Counter(filter(None, (broken_limit(case, *sample) for sample in served + dropped))),
        "lengths": spread(case.lengths[s][i] for s, i in served),
        "samples_per_pack": spread(map(len, plan)),
    }
    assert {name: report[name] for name in expected} == expected
    assert report["lower_bound"] <= report["packs"] == sum(report["stages"])
    assert json.loads(json.dumps(report, allow_nan=False)) == report


@settings(max_examples=60)
@given(cases())
def test_each_source_equals_a_plain_count(case):
    plan, report = case.plan, described(case.plan)
    asked = [sum(stage[s] for stage in plan.settings.epochs) * len(each) for s, each in enumerate(case.lengths)]
    for source, figures in enumerate(report["sources"]):
        served = [index for pack in plan for s, index in pack if s == source]
        dropped = [index for s, index in plan.dropped if s == source]
        lengths, supervised, drawn = case.lengths[source], case.supervised[source], served + dropped
        expected = {
            "rows": len(lengths),
            "samples": len(served),
            "tokens": sum(lengths[i] for i in served),
            "supervised_tokens": sum(supervised[i] for i in served),
            "asked_share": approx(asked[source] / sum(asked)),
            "sample_share": approx(len(served) / report["samples"]),
            "token_share": approx(sum(lengths[i] for i in served) / max(report["tokens"], 1)),
            "supervised_share": approx(sum(supervised[i] for i in served) / max(report["supervised_tokens"], 1)),
            "epochs": approx(len(drawn) / len(lengths)),
            "repeats": len(drawn) - len(set(drawn)),
            "dropped": len(dropped),
            "dropped_tokens": sum(lengths[i] for i in dropped),
            "extended": sum(broken_limit(case, source, i) is not None for i in served),
            "without_loss": sum(supervised[i] == 0 for i in served),
        }
        assert {name: figures[name] for name in expected} == expected


@settings(max_examples=40)
@given(st.integers(0, 1000), st.sampled_from([300, 70_000, 2**31 - 9]), st.sampled_from([1, 8]))
def test_the_suggested_max_length_is_the_least_that_keeps_99_percent(seed, longest, align):
    rng = np.random.default_rng(seed)
    lengths = [[1, *(rng.random(size) ** power * longest).astype(int)] for size, power in ((450, 1), (320, 400))]
    max_length = longest // 3
    report = describe(in_order(*lengths, max_length=max_length, align=align))
    for each, source in zip(lengths, report["sources"], strict=True):
        needed = math.ceil(spread(each)["p99"] / align) * align
        assert source["max_length_for_99"] == (needed if needed > max_length else None)


@settings(max_examples=50)
@given(cases(), shapes)
def test_steps_waiting_and_uneven_images_equal_a_plain_count(case, shape):
    steps = described(case.plan, *shape)["steps"]
    assert (steps["count"], steps["remainder"]) == divmod(len(case.plan), shape[0])
    dealt = [ranks_of(case.plan, step, *shape) for step in range(steps["count"])]
    costs = [[cost(case, rank) for rank in step] for step in dealt]
    elapsed = sum(max(step) * len(step) for step in costs)
    idle = sum(max(step) - rank for step in costs for rank in step)
    assert steps["waiting"] == (approx(idle / elapsed, abs=1e-9) if elapsed and shape[1] > 1 else None)
    sees = [{any(case.images[s][i] for s, i in rank) for rank in step} for step in dealt]
    uneven = [step for step, seen in enumerate(sees) if len(seen) == 2]
    assert (steps["uneven_images"], steps["first_uneven_images"]) == (len(uneven), uneven[:20])


@settings(max_examples=40)
@given(cases())
def test_drift_is_the_widest_gap_between_a_stretch_and_its_stage(case):
    plan, drift = case.plan, described(case.plan)["drift"]

    def share(source, start, stop):
        samples = [sample for pack in range(start, stop) for sample in plan[pack]]
        return case.tokens(sample for sample in samples if sample[0] == source) / max(case.tokens(samples), 1)

    gaps = {}
    for start, stop in pairwise(plan.totals.stage_offsets):
        parts = min((stop - start) // 3, 100)
        for part in range(parts if parts > 1 and len(case.lengths) > 1 else 0):
            first, last = (start + (stop - start) * edge // parts for edge in (part, part + 1))
            for source in range(len(case.lengths)):
                gaps[f"dataset {source}", first, last] = abs(share(source, first, last) - share(source, start, stop))
    assert (drift is None) == (not gaps)
    if gaps:
        assert drift["gap"] == approx(max(gaps.values())) == gaps[drift["source"], drift["start"], drift["stop"]]
        assert abs(drift["share"] - drift["stage_share"]) == approx(drift["gap"])


@settings(max_examples=40)
@given(cases(), shapes)
def test_the_charts_numbers_equal_a_plain_count(case, shape):
    plan, report = case.plan, described(case.plan, *shape)
    with tiny_chunks():
        series = Series(plan, report)
    edges, expected = series.bins.edges.tolist(), np.zeros_like(series.histograms)
    assert plan.settings.max_length // plan.settings.align * plan.settings.align in edges
    for source, index in plan.piece_order:
        expected[source, next(i for i, top in enumerate(edges[1:]) if case.lengths[source][index] <= top)] += 1
    assert series.histograms.tolist() == expected.tolist()

    assert [pack for stretch in series.stretches for pack in range(*stretch)] == list(range(len(plan)))
    for stretch, tokens, fill in zip(series.stretches, series.tokens, series.fill, strict=True):
        packs = [plan[pack] for pack in range(*stretch)]
        samples = [sample for pack in packs for sample in pack]
        assert tokens.tolist() == [case.tokens(x for x in samples if x[0] == s) for s in range(len(case.lengths))]
        assert fill == approx(case.tokens(samples) / sum(max(case.tokens(p), plan.settings.max_length) for p in packs))
    for stretch, load in zip(series.step_stretches, series.load, strict=True):
        costs = [[cost(case, rank) for rank in ranks_of(plan, step, *shape)] for step in range(*stretch)]
        if mean := sum(map(statistics.mean, costs)):
            assert load.tolist() == approx([sum(map(min, costs)) / mean, sum(map(max, costs)) / mean])
    assert not re.search(r"\b(nan|inf)\b", as_page(plan, report))


@pytest.mark.parametrize("policy", ["drop", "extend"])
def test_the_comparison_equals_plans_built_afresh_and_padding_counted_plainly(policy):
    lengths = np.random.default_rng(0).integers(3, 30, (2, 40))
    rows = compare(build_plan(lengths, [1, 1], 24, policy), [2, 40], global_batch_size=4)
    assert {row["strategy"] for row in rows} == {"padding", "next_fit", "lookahead", "steady", "best_fit", "optimal"}
    assert sorted({row["max_length"] for row in rows}) == [2, 24, 40]
    for row in rows:
        kept = [n for n in lengths.ravel().tolist() if n <= row["max_length"] or policy == "extend"]
        if row["strategy"] == "padding":
            packs, fill = len(kept), sum(kept) / max(sum(max(n, row["max_length"]) for n in kept), 1)
        else:
            fresh = build_plan(lengths, [1, 1], row["max_length"], policy, strategy=row["strategy"])
            packs, fill = len(fresh), fresh.fill
        assert [row[name] for name in ("packs", "steps", "fill", "dropped")] == [
            packs,
            packs // 4,
            fill,
            80 - len(kept),
        ]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    lengths = np.random.default_rng(0).integers(1, 600, (2, 1_500_000), dtype=np.int32)
    build_plan(lengths, [1, 1], 512, "drop").save(folder := tmp_path_factory.mktemp("large"))
    return PackPlan.load(folder), lengths


def test_a_saving_is_estimated_for_a_continued_plan_with_named_shuffles(monkeypatch):
    lengths, options = [[6] * 400 + [4] * 400, [10] * 8], {"names": ["a", "b"], "shuffle_by": "name", "multiple_of": 4}
    plan = build_plan(lengths, [1, 1], 10, mixing="exact", **options)
    plan = build_plan(lengths, [1, 1], 10, mixing="exact", continue_from=(plan, 8), **options)
    monkeypatch.setattr("packing.report.compare.EXACT_UP_TO", 0)
    assert packs_under(plan, "best_fit") == (approx(410, rel=0.1), False)


def test_a_large_plans_saving_is_estimated_within_a_percent(large):
    plan, lengths = large
    estimate, exact = packs_under(plan, "best_fit")
    assert not exact
    assert estimate == approx(len(build_plan(lengths, [1, 1], 512, "drop", strategy="best_fit")), rel=0.01)


def test_memory_and_the_page_stay_small_for_a_large_plan(large, monkeypatch):
    plan, _ = large
    monkeypatch.setattr("packing.plan.walk.SAMPLES_AT_ONCE", 8192)
    packs_under(plan, "lookahead")  # Loads the compiler, which is no part of the measure.
    tracemalloc.start()
    page = as_page(plan, describe(plan))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < plan.lengths.nbytes  # Less than one column of the plan.
    assert len(page) < 200_000


def test_a_balanced_plan_is_reported_for_the_ranks_that_it_was_balanced_for():
    plan = in_order([9, 9, 1, 1, 9, 1, 9, 1], max_samples=1)
    shape = {"global_batch_size": 4, "data_parallel_size": 2}
    steps = describe(plan.balanced(**shape))["steps"]
    assert steps.items() >= (shape | {"assumed": False, "waiting": 0}).items()
    assert describe(plan, **shape)["steps"]["waiting"] > 0.2


def test_the_documented_fields_are_exactly_those_of_the_report():
    shift = dict.fromkeys(("stat", "type", "category", "before", "after", "effect_size", "p_value", "internal"), 0)
    example = {"file": "a", "line": 1, "reason": "", "text": ""}
    step = {"name": "", "kind": "", "rows_in": 1, "rows_out": 1, "estimated": False, "comparisons": {}}
    ops = {"steps": [step | {"examples": [example], "shifts": [shift]}]}
    plan = in_order([6] * 20, [6] * 20, epochs=[1, 9]).with_metadata(ops=[ops, ops])
    report = described(plan) | {"comparison": compare(plan, [10], 4)}

    def fields(value):
        if isinstance(value, dict):
            return set(value).union(*map(fields, value.values()))
        return set().union(*map(fields, value)) if isinstance(value, list) else set()

    page = (Path(__file__).parents[2] / "docs/reference/report-json.md").read_text()
    first_cells = re.findall(r"(?m)^\| (.*?) \|", page.partition("## Kinds of warning")[0])
    assert fields(report) == {name for cell in first_cells for name in re.findall(r"`(\w+)`", cell)}
