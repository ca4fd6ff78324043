import logging

import numpy as np
import pytest

from packing.prepare.ops import (
    Adapter,
    FusedFilter,
    FusedSequentialBatchOp,
    GeneralFusedOP,
    Mapper,
    fuse_consecutive_mappers,
    fuse_filter_group,
    fuse_mapper_group,
    fuse_operators,
    word_scan,
)
from packing.prepare.ops.batches import CONTEXT, STATS
from tests.prepare.ops.helpers import Counting, Double, EvenWords, Reciprocal, Returning, op, through

WORDS, REPEATS = op("words_num_filter", min_num=2), op("word_repetition_filter", max_ratio=0.5)
AVERAGE, LONGEST = op("average_line_length_filter", min_len=1), op("maximum_line_length_filter", min_len=1)
LENGTH, CLEAN = op("text_length_filter", min_len=1), op("fix_unicode_mapper")
BOTH = "OpFusion:(words_num_filter,word_repetition_filter)"


def names(ops):
    return [each.name for each in ops]


def test_without_a_probe_filters_are_grouped_by_what_they_share():
    fused = fuse_operators([WORDS, LENGTH, AVERAGE, REPEATS, CLEAN, LONGEST])
    assert names(fused) == [LENGTH.name, AVERAGE.name, BOTH, CLEAN.name, LONGEST.name]


def test_with_speeds_alone_the_fastest_run_first():
    probes = [{"speed": speed} for speed in (100, 20, 80, 100, 1, 1000)]
    fused = fuse_operators([WORDS, LENGTH, AVERAGE, REPEATS, CLEAN, LONGEST], probes)
    assert names(fused) == [AVERAGE.name, BOTH, LENGTH.name, CLEAN.name, LONGEST.name]


def test_a_slow_filter_that_rejects_much_runs_before_quick_ones_that_reject_little():
    probes = [{"speed": speed, "rejection rate": rate} for speed, rate in ((1000, 0), (100, 0.01), (10, 0.9))]
    assert fuse_operators([LENGTH, AVERAGE, WORDS], probes) == [WORDS, AVERAGE, LENGTH]


def test_a_group_pays_once_for_what_it_shares():
    sharing = {"speed": 100, "shared time per row": 0.009}
    group = [(LENGTH, {"speed": 80}), (WORDS, sharing), (REPEATS, sharing)]
    assert names(fuse_filter_group(group)) == [BOTH, LENGTH.name]


@pytest.mark.parametrize("pair", [[LENGTH, Reciprocal()], [WORDS, EvenWords()], [op("document_deduplicator"), LENGTH]])
def test_no_filter_runs_ahead_of_an_operator_that_it_depends_on(pair):
    assert fuse_operators(pair, [{"speed": 1}, {"speed": 1000}]) == pair


def test_a_filter_with_two_intermediates_shares_both():
    bridge = Counting()
    bridge.shares = ("lines", "words")
    assert [each.fused_filters for each in fuse_operators([WORDS, bridge, AVERAGE])] == [[WORDS, bridge, AVERAGE]]


def test_too_few_probes_are_refused():
    with pytest.raises(ValueError, match="1 entries for 2 operators"):
        fuse_operators([WORDS, LENGTH], [None])


def test_a_fused_filter_stops_at_the_first_rejection():
    first, second = Counting(reject="a"), Counting(reject="b")
    fused = FusedFilter("both", [first, second])
    samples = fused.compute_stats_batched({"text": ["a", "b", "c", "a"]})
    np.testing.assert_array_equal(fused.process_batched(samples), np.array([0, 0, 1, 0], dtype=bool), strict=True)
    assert (first.seen, second.seen) == (4, 2)
    assert set(samples) == {"text", STATS}


def test_two_filters_of_one_class_do_not_share_a_value():
    fused = FusedFilter("both", [op("word_repetition_filter", rep_len=n, max_ratio=0.5) for n in (3, 1)])
    assert through([fused], [{"text": "a b b a"}, {"text": "a b c"}]) == [{"text": "a b c"}]


def test_a_fused_filter_takes_its_members_limits_and_gives_the_rank_to_cuda_members():
    class OnGpu(Counting):
        accelerator, num_proc, batch_size = "cuda", 4, 8

        def compute_stats_batched(self, samples, rank=None):
            self.rank = rank
            return samples

    fused = FusedFilter("both", [LENGTH, member := OnGpu()])
    fused.compute_stats_batched({"text": ["a"]}, rank=3)
    assert (fused.accelerator, fused.num_proc, fused.batch_size, member.rank) == ("cuda", 1, 8, 3)


def test_an_error_leaves_no_scratch_behind():
    samples = {"text": [""]}
    with pytest.raises(ZeroDivisionError):
        FusedFilter("one", [Reciprocal()]).compute_stats_batched(samples)
    assert CONTEXT not in samples


def test_words_are_counted_once_until_a_write_makes_them_stale(monkeypatch):
    split, note = [], Returning({"meta": [{}]})
    note.writes = ("meta",)
    count = word_scan.count
    monkeypatch.setattr(word_scan, "count", lambda texts: split.extend(texts) or count(texts))
    fused = GeneralFusedOP(fused_op_list=[WORDS, note, REPEATS, Double(), {"words_num_filter": {"min_num": 4}}])
    samples = {"text": ["a b"]}
    assert fused.process_batched(samples) == {"text": ["a b a b"], "meta": [{}], STATS: [{"num_words": 4}]}
    assert split == ["a b", "a b a b"]
    assert samples == {"text": ["a b"]}


def test_a_general_fused_op_takes_only_filters_and_mappers():
    fused = GeneralFusedOP(2, [{"fix_unicode_mapper": {}}, {"document_deduplicator": {}}])
    assert fused.name == "GeneralFusedOP:(fix_unicode_mapper,document_deduplicator)"
    with pytest.raises(NotImplementedError, match="document_deduplicator"):
        fused.run([{"text": "a"}])
    rows = [{"text": "a"}]
    assert GeneralFusedOP().run(rows) is rows


class Tagger(Mapper):
    num_gpus, estimated_vram_fraction, _fused_sequential_batch_op_safe = 0.5, 0.4, True

    def __init__(self, name, **settings):
        self.name, self.reads, self.writes = name, ["text"], [name]
        vars(self).update(settings)

    def process_batched(self, samples):
        return {self.name: [self.name + text for text in samples["text"]]}


def test_gpu_mappers_fuse_into_one_with_a_whole_gpu():
    (fused,) = fuse_mapper_group([Tagger("a", num_cpus=3, num_proc=2), Tagger("b", batch_size=4, num_proc=5)])
    assert (fused.name, fused.num_gpus, fused.num_cpus, fused.num_proc, fused.batch_size) == ("fused:a,b", 1, 3, 2, 4)
    assert through([fused], [{"text": "x"}]) == [{"text": "x", "a": "ax", "b": "bx"}]
    assert isinstance(fuse_mapper_group([Tagger("a")])[0], FusedSequentialBatchOp)
    assert fuse_mapper_group([]) == []


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"num_gpus": 0}, "not a GPU mapper"),
        ({"_fused_sequential_batch_op_safe": False}, "not a GPU mapper"),
        ({"writes": None}, "columns that it writes"),
        ({"reads": None}, "columns that it reads"),
        ({"_input_columns": ["a"]}, "earlier mapper writes"),
        ({"_output_columns": ["a"]}, "earlier mapper writes"),
        ({"runtime_env": {"pip": ["x"]}}, "runtime_env"),
        ({"estimated_vram_fraction": None}, "estimated_vram_fraction"),
        ({"estimated_vram_fraction": 0.6}, "the limit is 0.9"),
    ],
)
def test_mappers_that_break_a_safety_rule_stay_apart(settings, reason, caplog):
    group = [Tagger("a"), Tagger("b", **settings)]
    with caplog.at_level(logging.INFO, "packplan"):
        assert fuse_mapper_group(group) == fuse_consecutive_mappers(group) == group
    assert reason in caplog.text


def test_mappers_fuse_greedily_and_in_order():
    ops = [Tagger("a"), Tagger("b"), Tagger("c"), LENGTH, Tagger("d")]
    assert names(fuse_operators(ops)) == ["fused:a,b", "c", LENGTH.name, "d"]
    assert fuse_operators(ops, mapper_fusion=False) == fuse_operators(ops, mapper_fusion_vram_limit=0.5) == ops


def test_rounding_does_not_decide_whether_mappers_fit():
    group = [Tagger("a", estimated_vram_fraction=0.1), Tagger("b", estimated_vram_fraction=0.2)]
    assert names(fuse_mapper_group(group, 0.3)) == ["fused:a,b"]


@pytest.mark.parametrize(("limit", "fraction"), [(0, 0.4), (1.1, 0.4), (0.9, 0), (0.9, 2)])
@pytest.mark.parametrize("fuse", [fuse_mapper_group, fuse_consecutive_mappers])
def test_a_share_of_gpu_memory_is_above_0_and_at_most_1(fuse, limit, fraction):
    with pytest.raises(ValueError, match="share of the GPU's memory"):
        fuse([Tagger("a", estimated_vram_fraction=fraction)], limit)


def test_probed_text_filters_share_one_pass_over_the_characters(monkeypatch):
    ops = [
        op("maximum_line_length_filter", min_len=1),
        op("special_characters_filter", max_ratio=0.5),
        op("words_num_filter", min_num=1),
    ]
    dataset, counted, count = {"text": ["a b", "", "!!"]}, [], word_scan.count
    (fused,) = fuse_operators(ops, Adapter.execute_and_probe(dataset, ops))
    monkeypatch.setattr(word_scan, "count", lambda texts: counted.extend(texts) or count(texts))
    assert fused.run(dataset)["text"] == ["a b"]
    assert counted == dataset["text"]
