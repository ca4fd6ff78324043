import tracemalloc

import numpy as np

from packing.prepare.ops import (
    Pipeline,
    ShardSummary,
)
from packing.prepare.ops.dedup import DIGEST
from tests.prepare.ops.helpers import build, chat, op, through


def test_deduplication_compares_everything_but_meta():
    rows = [chat("ab", "c"), chat("a", "bc"), {"text": "a"}, {"text": "A"}, {"input_ids": [1]}]
    rows += [{**chat("ab", "c"), **more} for more in ({"images": [b"1"]}, {"images": [b"2"]}, {"tools": [{}]})]
    assert through([op("document_deduplicator")], rows + [{**row, "meta": {"n": 1}} for row in rows]) == rows


def pair(chosen, rejected, **more):
    return {"sequences": [chat("Q", chosen), chat("Q", rejected)], **more}


def test_pairs_are_duplicates_only_when_equal_in_order_and_in_kept_values():
    rows = [pair("a", "b"), pair("b", "a"), pair("a", "b"), pair("a", "b", keep={"margin": 1.0})]
    assert [row.line for row in build(["document_deduplicator"], rows, shard_rows=2)[0]] == [1, 2, 4]


def test_deduplicating_holds_under_24_bytes_a_row():
    shards, size = 100, 4000

    def summaries(count):
        for shard in range(count):  # The second half repeats the first.
            digests = np.frombuffer(np.random.default_rng(shard % 50).bytes(16 * size), DIGEST)[None]
            ones = np.ones(size, np.int32)
            yield ShardSummary(ones, np.arange(size) + shard * size + 1, ones - 1, ["a"], digests, [], 0)

    pipeline = Pipeline(["document_deduplicator"])
    pipeline.merge(summaries(1), source="web")
    tracemalloc.start()
    duplicates, report = pipeline.merge(summaries(shards), source="web")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [len(each) for each in duplicates] == [0] * 50 + [size] * 50
    assert report["steps"][0]["examples"][0]["reason"] == "the same as line 1"
    assert peak < 24 * shards * size
