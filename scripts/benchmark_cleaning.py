"""What `decontaminate` adds to a build, and the memory that de-duplication holds for each row.

    python scripts/benchmark_cleaning.py [--data FOLDER] [--tokenizer NAME] [--rows 10000000]

Times are CPU seconds on one core, the least of three builds into an empty cache, in a process that has built before.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
from benchmark_ops import generated_texts, public_texts

SHARD_ROWS = 2000


def build_seconds(file, tokenizer, ops):
    from packing.prepare import SourceOptions, prepare_source

    with tempfile.TemporaryDirectory() as cache:
        warm = Path(cache, "warm.jsonl")
        warm.write_text('{"prompt": "Loads the tokenizer.", "completion": "Yes."}')
        prepare_source(warm, SourceOptions(tokenizer=tokenizer), cache_dir=cache, num_workers=1)
        started = time.process_time()
        store = prepare_source(file, SourceOptions(tokenizer=tokenizer, ops=ops), cache_dir=cache, num_workers=1)
        return time.process_time() - started, len(store)


def decontamination(texts, tokenizer):
    """A tenth of the texts are the benchmark. The corpus is the words of all of them, drawn anew, and a few copies."""
    draw = random.Random(0)
    items, words = texts[::10], [word for text in texts for word in text.split()]
    corpus = [" ".join(draw.choices(words, k=200)) for _ in range(8000)] + items[:100]
    shapes = {
        "chats": lambda text: {"prompt": text[:200], "completion": text[200:]},
        "documents": lambda text: {"text": text},
    }
    with tempfile.TemporaryDirectory() as folder:
        benchmark, file = Path(folder, "benchmark.jsonl"), Path(folder, "corpus.jsonl")
        benchmark.write_text("".join(json.dumps({"question": item}) + "\n" for item in items))
        for name, shape in shapes.items():
            file.write_text("".join(json.dumps(shape(text), ensure_ascii=False) + "\n" for text in corpus))
            ways = [], [{"decontaminate": {"against": str(benchmark)}}]
            runs = [[build_seconds(file, tokenizer, ops) for ops in ways] for _ in range(3)]
            (plain, rows), (checked, left) = map(min, zip(*runs, strict=True))
            print(
                f"{name}, {file.stat().st_size / 1e6:.0f} MB against {len(items):,} items: {plain:.2f} s, and "
                f"{checked:.2f} s with decontaminate ({checked / plain - 1:+.0%}), which removed {rows - left} rows"
            )


def deduplication(rows):
    """Runs in a process of its own, whose peak is then that of the merge."""
    from packing.prepare.ops import Pipeline, ShardSummary
    from packing.prepare.ops.dedup import DIGEST

    def summaries(shards):
        for shard in range(shards):  # The last tenth repeats the first.
            digests = np.random.default_rng(shard % (shards - shards // 10)).bytes(DIGEST.itemsize * SHARD_ROWS)
            kept, lines = np.ones(SHARD_ROWS, np.int32), np.arange(SHARD_ROWS) + shard * SHARD_ROWS + 1
            yield ShardSummary(kept, lines, kept - 1, ["rows"], np.frombuffer(digests, DIGEST)[None], [], 0)

    pipeline = Pipeline(["document_deduplicator"])
    pipeline.merge(summaries(10), source="rows")
    before, started = psutil.Process().memory_info().rss, time.process_time()
    left = pipeline.merge(summaries(rows // SHARD_ROWS), source="rows")[1]["rows_out"]
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    seconds = time.process_time() - started
    print(f"de-duplicating {rows:,} rows to {left:,}: {grown / rows:.1f} bytes a row, {seconds:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a folder of public data; without it, words are generated")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=10_000_000, help="to de-duplicate")
    parser.add_argument("--merge-only", action="store_true", help="measure de-duplication alone")
    args = parser.parse_args()
    if args.merge_only:
        deduplication(args.rows)
        return
    warnings.simplefilter("ignore", UserWarning)
    subprocess.run([sys.executable, __file__, "--merge-only", "--rows", str(args.rows)], check=True)
    decontamination(public_texts(args.data) if args.data else generated_texts(), args.tokenizer)


if __name__ == "__main__":
    main()
