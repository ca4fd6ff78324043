"""Trains a small model with DPO on a recipe's pairs, padded and then packed, and prints the pairs a second of each.

Both runs take the same steps on the same pairs, so their losses agree. Needs transformers.

    python examples/dpo.py [RECIPE] [--steps N]
"""

import argparse
import copy
import time
from pathlib import Path

import torch
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM

from packing import InputProcessor, MixedPackedDataloader, PackCollator, sequence_logprobs, use_packed_attention

BETA = 0.1
# Labels would make the model compute a loss of its own. Padding on the right needs no mask, and is faster without.
NOT_NEEDED = ("labels", "shift_labels", "attention_mask")


def dpo_loss(model, reference, batch):
    """The sequences of a batch come in order: the first pair's chosen and rejected answer, then the second's."""
    inputs = {key: value for key, value in batch.items() if key not in NOT_NEEDED}
    with torch.no_grad():
        before = sequence_logprobs(reference(**inputs).logits, batch)
    chosen, rejected = (sequence_logprobs(model(**inputs).logits, batch) - before).view(-1, 2).unbind(dim=1)
    return -functional.logsigmoid(BETA * (chosen - rejected)).mean()


def train(name, model, packs, collate):
    reference, optimizer = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), lr=2e-4)
    dpo_loss(model, reference, collate(packs[0])).backward()  # Warms torch up, outside the timing.
    losses, positions, started = [], 0, time.process_time()
    for pack in packs:
        batch = collate(pack)
        optimizer.zero_grad()
        loss = dpo_loss(model, reference, batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        positions += batch["input_ids"].numel()
    rate = sum(map(len, packs)) / (time.process_time() - started)
    print(f"{name}: {rate:.2f} pairs a second, {positions:,} positions, loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", nargs="?", default=Path(__file__).with_name("preferences.yaml"))
    parser.add_argument("--steps", type=int, help="by default one for each pack")
    arguments = parser.parse_args()
    dataset = MixedPackedDataloader.from_recipe(arguments.recipe)
    packs = [dataset[step] for step in range(arguments.steps or len(dataset))]
    print(f"{sum(map(len, packs))} pairs in {len(packs)} steps")

    torch.manual_seed(0)
    torch.set_num_threads(1)  # CPU time is then the time that the work takes, however busy the machine is.
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 2}
    vocabulary = max(source.vocab_size for source in dataset.datasets)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, use_cache=False, **sizes))

    slow = train("padded", copy.deepcopy(model), packs, InputProcessor())
    use_packed_attention(model)
    fast = train("packed", model, packs, PackCollator.for_model(model, dataset))
    print(f"packed is {fast / slow:.1f} times as fast")


if __name__ == "__main__":
    main()
