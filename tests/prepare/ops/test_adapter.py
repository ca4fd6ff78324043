import json
import time
from types import SimpleNamespace

import datasets
import numpy as np
import psutil
import pytest

from packing.prepare.ops import Adapter, Mapper
from tests.prepare.ops.helpers import Counting, Double, EvenWords, Reciprocal, op

ROWS = [{"text": "x" * n} for n in range(100)]


@pytest.mark.parametrize("form", [list, datasets.Dataset.from_list])
def test_take_batch_gives_one_small_dataset(form):
    dataset = form(ROWS)
    assert list(Adapter.take_batch(dataset, {"batch_size": 3})) == ROWS[:3]
    assert list(Adapter.take_batch(dataset, SimpleNamespace(batch_size=0))) == ROWS[:1]
    assert Adapter.take_batch(dataset, {}) is dataset
    assert len(Adapter.take_batch(form(ROWS * 101), {"batch_size": 10**6})) == Adapter.MAX_BATCH_SIZE == 10_000


def test_each_operator_is_probed_on_the_rows_that_would_reach_it():
    swappable = [op("text_length_filter", min_len=20), op("maximum_line_length_filter", min_len=50)]
    ops = [*swappable, Reciprocal(), Double(), op("words_num_filter", min_num=2), EvenWords()]
    results = Adapter.execute_and_probe(ROWS, ops)
    assert [result["rejection rate"] for result in results] == pytest.approx([0.2, 0.5, 0, 0, 0, 0])
    assert [result["speed"] * result["time"] for result in results] == pytest.approx([100, 100, 50, 50, 50, 50])
    assert Adapter.execute_and_probe(ROWS, []) == []


def test_a_probe_takes_rows_from_all_over_the_dataset():
    (result,), rows = Adapter({"batch_size": 10}).probe_small_batch(ROWS, [op("text_length_filter", min_len=50)])
    assert (rows, result["rejection rate"]) == (10, 0.5)
    for reading in result["resource_analysis"].values():
        assert 0 <= reading["min"] <= reading["max"] >= reading["avg"] - 1e-6


def test_a_probe_heeds_an_operators_own_batch_size():
    class Small(Counting):
        batch_size = 4

        def process_batched(self, samples):
            self.seen = max(self.seen, len(samples["text"]))
            return [True] * len(samples["text"])

    Adapter({}).adapt_workloads(ROWS, [small := Small()])
    assert small.seen == small.batch_size == 4


@pytest.mark.parametrize(
    ("cpu", "memory", "size"),
    [(0.3, 0.6, 400), (0.5, 0.85, 114), (1.0, 0.5, 88), (0.1, 0.5, 100), (0.1, 0.501, 10_000), (0.1, 60, 1)],
)
def test_the_scarcest_resource_decides_the_batch_size(cpu, memory, size):
    adapter = Adapter({})
    adapter.idle_resources = {"CPU util.": 0.1, "Mem. util.": 0.5}
    result = {"resource_analysis": {"CPU util.": {"max": cpu}, "Mem. util.": {"max": memory}}}
    assert adapter.batch_size_strategy([result], base_bs=100) == [size]


def test_real_memory_use_a_containers_limit_and_the_workers_decide_batch_sizes(monkeypatch):
    class Hungry(Mapper):
        def process_batched(self, samples):
            return {"pixels": np.ones((len(samples["text"]), 2**20), np.uint8)}

    monkeypatch.setattr("packing.prepare.ops.adapter.total_memory", lambda: psutil.Process().memory_info().rss + 2**30)
    (alone,), (shared,) = (Adapter({"np": workers}).adapt_workloads(ROWS, [Hungry()]) for workers in (1, 16))
    assert 100 < alone < 1024  # A row takes 1 MB, and 1,024 are free.
    assert shared < 64


def test_snapshots_are_taken_while_an_operator_runs():
    class Waiting(Mapper):
        def process_batched(self, samples):
            time.sleep(0.1)
            return samples

    (result,) = Adapter.execute_and_probe(ROWS, [Waiting()], sample_interval=0.001)
    assert len(result["resource"]) > 2
    assert result["sampling interval"] == 0.001


def test_insight_mining_compares_each_state_with_the_one_before(tmp_path):
    def mined(adapter):
        adapter.insight_mining()
        found = json.loads((tmp_path / "insight_mining" / "insight_mining.json").read_text())
        return [(state, {stat: each["significant"] for stat, each in found[state].items()}) for state in found]

    config = {"work_dir": tmp_path, "op_list_to_mine": ["text_length_filter"]}
    adapter = Adapter(config)
    for state, rows in (("0_original", ROWS), ("2_same", ROWS), ("10_long", ROWS[50:])):
        adapter.analyze_small_batch(rows, state)
    expected = [("2_same", {"text_len": False}), ("10_long", {"text_len": True})]
    assert mined(Adapter(config)) == expected
    Adapter(config).analyze_small_batch(ROWS[:5], "1_of_another_run")
    assert mined(adapter) == expected


def test_with_no_list_every_shipped_filter_is_mined(tmp_path):
    Adapter({"work_dir": tmp_path}).analyze_small_batch({"text": ["a b"]}, "0_original")
    stats = json.loads((tmp_path / "insight_mining" / "0_original" / "0_original_stats.jsonl").read_text())
    assert (stats["num_words"], stats["text_len"], len(stats)) == ([2], [3], 6)
