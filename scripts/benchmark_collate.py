"""PackCollator against transformers' DataCollatorWithFlattening, and pack_samples against Megatron-Bridge's.

    .venv-bridge/bin/python scripts/benchmark_collate.py [--data FOLDER]

Without Megatron-Bridge (`make .venv-bridge/ready` installs it) the second comparison is left out.
Each side gets the same packs on one thread, and their outputs are compared before they are timed.
"""

import argparse
import importlib.util
import time
from pathlib import Path

import numpy as np
import torch
from transformers import DataCollatorWithFlattening

from packing import PackCollator, pack_samples

WIDTHS = (4096, 32768)
TOKENS = 400_000
ROUNDS = 9
CONTAINERS = {"lists": np.ndarray.tolist, "numpy": np.array, "tensors": torch.tensor}


def length_sets(data):
    """Name -> lengths to draw from."""
    if data is None:
        random = np.random.default_rng(0)
        return {
            f"mean {mean}": random.lognormal(np.log(mean) - 0.125, 0.5, 10_000).astype(int).clip(2, 4096)
            for mean in (170, 1500)
        }
    sets = {}
    for name in ("squad_384", "openchat_2048"):
        lengths, counts = np.loadtxt(data / "lengths" / f"{name}.csv", delimiter=",", skiprows=1, dtype=int).T
        sets[name] = np.repeat(lengths, counts)
    return sets


def token_packs(lengths, width):
    random = np.random.default_rng(0)
    packs, room = [[]], width
    while len(packs) <= TOKENS // width:
        length = random.choice(lengths)
        if length > room:
            packs.append([])
            room = width
        packs[-1].append(random.integers(0, 50_000, length))
        room -= length
    return packs[:-1]


def answer_mask(ids):
    return np.arange(len(ids)) >= len(ids) // 3


def report(title, peer, ours, packs, tokens):
    """The two take turns, so that a busy machine slows both; each is given its best round."""
    best = [np.inf, np.inf]
    for _ in range(ROUNDS):
        for side, function in enumerate((peer, ours)):
            started = time.process_time()
            for pack in packs:
                function(pack)
            best[side] = min(best[side], time.process_time() - started)
    rates = [tokens / seconds / 1e6 for seconds in best]
    print(f"{title:<34}{rates[0]:>8.1f}{rates[1]:>8.1f}{rates[1] / rates[0]:>8.1f}x", flush=True)


def against_transformers(title, rows):
    peer, ours = DataCollatorWithFlattening(return_flash_attn_kwargs=True), PackCollator()

    def ours_on_one(pack):
        return ours([pack])

    for name, hold in CONTAINERS.items():
        packs = [
            [{"input_ids": hold(ids), "labels": hold(np.where(answer_mask(ids), ids, -100))} for ids in row]
            for row in rows
        ]
        expected, batch = peer(packs[0]), ours(packs[:1])
        torch.testing.assert_close({key: batch[key] for key in expected}, expected)
        report(f"{title} {name}", peer, ours_on_one, packs, token_count(rows))


def against_bridge(title, rows):
    from megatron.bridge.models.stepfun.data.flickr8k import pack_transform, template

    def sample(ids):
        mask = torch.tensor(answer_mask(ids), dtype=torch.float32)
        return template.MultimodalSFTSample(tokens=torch.tensor(ids), loss_mask=mask, image_paths=[])

    def peer(pack):
        return pack_transform.pack_samples(list(pack))  # It appends to the list that it is given.

    packs = [[sample(ids) for ids in row] for row in rows]
    torch.testing.assert_close(pack_samples(packs[0]), peer(packs[0]))
    report(f"{title} tensors", peer, pack_samples, packs, token_count(rows))


def token_count(rows):
    return sum(len(ids) for row in rows for ids in row)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a folder with lengths/squad_384.csv and lengths/openchat_2048.csv")
    sets = length_sets(parser.parse_args().data)
    torch.set_num_threads(1)
    comparisons = {"PackCollator against DataCollatorWithFlattening": against_transformers}
    if importlib.util.find_spec("megatron"):
        comparisons["pack_samples against Megatron-Bridge's"] = against_bridge
    else:
        print("No Megatron-Bridge here: for pack_samples, run `make .venv-bridge/ready` and use its Python.")
    for heading, compare in comparisons.items():
        print(f"\n{heading}\n{'million tokens a CPU second':<34}{'peer':>8}{'ours':>8}{'ratio':>9}")
        for name, lengths in sets.items():
            for width in WIDTHS:
                compare(f"{name:<14}{width:>7,}", token_packs(lengths, width))


if __name__ == "__main__":
    main()
