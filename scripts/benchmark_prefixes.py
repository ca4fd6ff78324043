"""CPU seconds for a whole training step of SmolLM2-135M, with shared prefixes and on the same packs without.

    python scripts/benchmark_prefixes.py PAIRS [--max-length 2560] [--packs 3]

PAIRS is a file of preference pairs. The step takes the packs whose saving is nearest to that of the whole file.
A second step takes eight made-up rollouts for one prompt.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM

from packing import MixedPackedDataloader, PackCollator, token_logprobs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, ANSWER, ROLLOUTS = 260, 60, 8


def seconds_for(work, *arguments):
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def compare(name, model, collators, packs):
    def forward_and_backward(collator, pack):
        token_logprobs(model, collator([pack])).mean().neg().backward()

    seconds, positions = torch.zeros(2), torch.zeros(2)
    for pack in packs:  # In alternation, so that a busy machine slows both alike.
        for way, collator in enumerate(collators):
            seconds[way] += seconds_for(forward_and_backward, collator, pack)
            positions[way] += collator([pack])["input_ids"].numel()
    seconds += seconds_for(torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True).step)
    fewer, faster = positions[0] / positions[1], seconds[0] / seconds[1]
    print(f"| {name} | {seconds[0]:.1f} | {seconds[1]:.1f} | {fewer:.2f}x | {faster:.2f}x | {faster / fewer:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs")
    parser.add_argument("--max-length", type=int, default=2560)
    parser.add_argument("--packs", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    recipe = {"tokenizer": MODEL, "max_length": options.max_length, "oversize_policy": "drop"}
    dataset = MixedPackedDataloader.from_recipe(recipe | {"sources": [{"path": options.pairs, "task": "preference"}]})
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    collators = PackCollator(), PackCollator.for_model(model, dataset, share_prefixes=True)

    packs, whole = list(dataset), MixedPackedDataloader([dataset.datasets[0]], [1], 1 << 20, share_prefixes=True).plan
    sizes = torch.tensor([[collator([pack])["input_ids"].numel() for collator in collators] for pack in packs])
    saving = whole.tokens.sum() / whole.lengths.sum()
    typical = (sizes[:, 0] / sizes[:, 1] - saving).abs().argsort()[: options.packs]
    print(f"The file's pairs take {saving:.2f} times as many positions without sharing.\n")
    print("| Step | Flat, s | Shared, s | Fewer positions | Faster | Their ratio |\n|---|---|---|---|---|---|")
    compare("Pairs", model, collators, [packs[number] for number in typical])

    ids = torch.randint(100, 40_000, (ROLLOUTS, PROMPT + ANSWER), generator=torch.Generator().manual_seed(0))
    ids[:, :PROMPT] = ids[0, :PROMPT]
    rollouts = [{"input_ids": each, "loss_mask": torch.arange(len(each)) >= PROMPT} for each in ids]
    compare("Rollouts", model, collators, [rollouts])


if __name__ == "__main__":
    main()
