"""Real tokens a CPU second, forward and backward, through one layer of SmolLM2's size: padded against packed.

    python scripts/benchmark_attention.py [--data FOLDER] [--widths 2048 8192 32768]

FOLDER/lengths/squad_384.csv is a histogram with the columns `length,count`. Without it the lengths are generated.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from packing import PackCollator, use_packed_attention

SIZES = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
VOCAB, BATCH = 512, 8
WIDEST_UNDER_SDPA = 8192  # Beyond it the mask alone takes gigabytes.
TOKENS_TIMED = 8192  # Narrower packs are repeated with other samples, as one draw decides much of the padding.


def draw_packs(folder, width):
    random = np.random.default_rng(0)
    if folder:
        known, counts = np.loadtxt(folder / "lengths/squad_384.csv", delimiter=",", skiprows=1, dtype=int).T
    else:
        known = np.arange(36, 385)
        counts = np.exp(-0.5 * (np.log(known / 160) / 0.35) ** 2) / known
    draws = (random.choice(known, width, p=counts / counts.sum()) for _ in range(max(TOKENS_TIMED // width, 1)))
    return [
        [{"input_ids": torch.from_numpy(random.integers(1, VOCAB, n))} for n in lengths[lengths.cumsum() <= width]]
        for lengths in draws
    ]


def padded(samples):
    ids = torch.nn.utils.rnn.pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels, "use_cache": False}


def measure(way, packs):
    """Tokens a second, and the most megabytes that a step added."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB, num_hidden_layers=1, **SIZES))
    if way == "by sample" and not use_packed_attention(model):
        raise SystemExit("use_packed_attention declined")
    samples = [sample for pack in packs for sample in pack]
    if way == "padded":
        batches = [padded(samples[start : start + BATCH]) for start in range(0, len(samples), BATCH)]
    else:
        batches = [PackCollator()([pack]) for pack in packs]
    model(**padded(samples[:1])).loss.backward()
    before, start = psutil.Process().memory_info().rss, time.process_time()
    for batch in batches:
        model(**batch).loss.backward()
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return sum(len(sample["input_ids"]) for sample in samples) / seconds, (peak - before) / 1e6


def in_new_process(way, packs):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measure, way, packs).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--widths", type=int, nargs="+", default=[2048, 8192, 32768])
    options = parser.parse_args()
    print("| Pack | Padded | Packed, sdpa | Packed attention | Over padded | Its memory |\n|---|---|---|---|---|---|")
    for width in options.widths:
        packs = draw_packs(options.data, width)
        (base, _), (ours, memory) = in_new_process("padded", packs), in_new_process("by sample", packs)
        plain = f"{in_new_process('sdpa', packs)[0]:,.0f}" if width <= WIDEST_UNDER_SDPA else "not run"
        print(
            f"| {width:,} | {base:,.0f} | {plain} | {ours:,.0f} | {ours / base:.2f}x | {memory:,.0f} MB |", flush=True
        )


if __name__ == "__main__":
    main()
