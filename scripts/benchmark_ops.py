"""Five text filters on one core: unfused, fused, and fused by py-data-juicer.

    python -m venv PEER && scripts/install_torch.sh PEER
    PEER/bin/pip install py-data-juicer==1.6.1 aiohttp av ray
    python scripts/benchmark_ops.py [--data FOLDER] [--peer-python PEER/bin/python]

Times are CPU seconds, from rows in memory to the rows that are left. Each fused time includes its probe.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# In the order of Data-Juicer's list of operators, which its recipes follow.
FILTERS = [
    {"maximum_line_length_filter": {"min_len": 10, "max_len": 500}},
    {"special_characters_filter": {"min_ratio": 0.0, "max_ratio": 0.5}},
    {"text_length_filter": {"min_len": 200, "max_len": 5000}},
    {"words_num_filter": {"min_num": 40, "max_num": 1000}},
    {"word_repetition_filter": {"rep_len": 10, "min_ratio": 0.0, "max_ratio": 0.1}},
]


def public_texts(folder):
    from packing.prepare.ops.batches import from_rows
    from packing.prepare.ops.intermediates import shared
    from packing.prepare.readers import read_rows

    names = ("gsm8k_test.jsonl", "gsm8k_chat.jsonl", "sharegpt.json", "tool_calls.jsonl", "patents.jsonl")
    return shared("text", from_rows([row.fields for name in names for row in read_rows(folder / "files" / name)]))


def generated_texts():
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlu", k=draw.randint(1, 8))) for _ in range(5000)]
    lines = [" ".join(draw.choices(words, k=draw.randint(3, 40))) + "." for _ in range(5000)]
    return ["\n".join(draw.choices(lines, k=draw.randint(1, 8))) for _ in range(5000)]


def cpu_seconds():
    return time.process_time() + os.times().children_user + os.times().children_system


def timed(work, repeats=1):
    seconds = []
    for _ in range(repeats):
        started = cpu_seconds()
        left = work()
        seconds.append(cpu_seconds() - started)
    return min(seconds), left


def ours(texts, fused):
    from packing.prepare.ops import Adapter, fuse_operators, load_ops

    dataset, ops = {"text": texts}, load_ops(FILTERS)
    if fused:
        ops = fuse_operators(ops, Adapter({}).probe_small_batch(dataset, ops)[0])
    for op in ops:
        dataset = op.run(dataset)
    return len(dataset["text"])


def as_in_a_build(texts):
    from packing.prepare.ops import Pipeline
    from packing.prepare.rows import Row

    rows = [Row("rows", line, {"text": text}) for line, text in enumerate(texts, 1)]
    pipeline = Pipeline(FILTERS).tuned(rows)
    summaries = (pipeline.run(rows[i : i + 8000], i // 8000)[1] for i in range(0, len(rows), 8000))
    return pipeline.merge(summaries, source="rows")[1]["rows_out"]


def data_juicer(texts):
    """Runs in the peer's own environment."""
    import datasets
    from data_juicer.core.data import NestedDataset
    from data_juicer.ops import load_ops
    from data_juicer.ops.op_fusion import fuse_operators

    datasets.disable_caching()
    datasets.disable_progress_bars()
    rows = NestedDataset(datasets.Dataset.from_dict({"text": texts}))

    def in_this_process(op):
        op.runtime_np = lambda: None  # Spares it a pool of one.
        return op

    def probe(op):
        return timed(lambda: in_this_process(op).run(rows.select(range(1000))))[0]

    def work():
        # Its Adapter sleeps between snapshots, so the speeds that its fusion reads are taken here.
        probes = [{"speed": 1000 / probe(op)} for op in load_ops(FILTERS)]
        fused = [in_this_process(op) for op in fuse_operators(load_ops(FILTERS), probes)]
        return len(rows.process(fused, open_monitor=False))

    probe(load_ops(FILTERS)[0])  # Imports.
    return timed(work)


def chained_datasets_filter(texts):
    import datasets

    from packing.prepare.ops import load_ops

    datasets.disable_progress_bars()
    rows = datasets.Dataset.from_dict({"text": texts})

    def work():
        left = rows
        for op in load_ops(FILTERS):
            left = left.filter(lambda b, op=op: op.process_batched(op.compute_stats_batched(dict(b))), batched=True)
        return len(left)

    return timed(work)


def peer(texts, python):
    if python is None:
        print("Without --peer-python, chained datasets.filter stands in for py-data-juicer. See --help.")
        return "chained datasets.filter", *chained_datasets_filter(texts)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "texts.json")
        file.write_text(json.dumps(texts))
        # Data-Juicer installs what it misses as it runs, unless its installers find nothing.
        offline = {**os.environ, "PIP_NO_INDEX": "1", "UV_OFFLINE": "1", "CACHE_HOME": folder, "HF_HOME": folder}
        done = subprocess.run([python, __file__, "--as-peer", file], env=offline, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"py-data-juicer failed:\n{done.stderr[-3000:]}")
        return "py-data-juicer, fused", *json.loads(file.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a folder of public data; without it, rows are generated")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--peer-python", type=Path, help="the Python of an environment with py-data-juicer")
    parser.add_argument("--as-peer", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_peer:
        args.as_peer.write_text(json.dumps(data_juicer(json.loads(args.as_peer.read_text()))))
        return

    distinct = public_texts(args.data) if args.data else generated_texts()
    texts = random.Random(0).choices(distinct, k=args.rows)
    origin = "public" if args.data else "generated"
    print(f"{len(texts):,} rows drawn from {len(distinct):,} {origin} ones, {sum(map(len, texts)) / 1e6:.0f} MB")
    as_in_a_build(texts[:100])  # Imports.
    results = [
        ("packplan, fused", *timed(lambda: ours(texts, fused=True), repeats=3)),
        ("packplan, unfused", *timed(lambda: ours(texts, fused=False), repeats=3)),
        ("packplan, as in a build", *timed(lambda: as_in_a_build(texts), repeats=3)),
        peer(texts, args.peer_python),
    ]
    print(f"{'':26}{'seconds':>8}{'rows/s':>10}{'rows left':>11}{'time / fused':>14}")
    for name, seconds, left in results:
        print(f"{name:26}{seconds:8.2f}{len(texts) / seconds:10,.0f}{left:11,}{seconds / results[0][1]:14.2f}")


if __name__ == "__main__":
    main()
