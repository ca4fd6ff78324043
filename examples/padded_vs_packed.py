"""Trains one small model on the CPU twice, padded and packed, and prints the real tokens a second of each.

Both runs see the same samples once, in about as many steps. Needs transformers; downloads nothing.

    python examples/padded_vs_packed.py [--samples 512]
"""

import argparse
import math
import random
import time
from functools import partial

import torch
from torch.nn import functional
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from packing import MixedPackedDataloader, PackCollator, custom_collate_fn, use_packed_attention

END = 256  # The tokens are bytes, and this one ends a text.
MAX_LENGTH = 512


def counting_texts(count):
    """Mostly short, with a few long ones, as instruction data is."""
    draw = random.Random(0)
    texts = []
    for _ in range(count):
        first, numbers = draw.randrange(100), 1 + int(draw.lognormvariate(2.2, 0.9))
        text = f"Count from {first}: " + " ".join(map(str, range(first, first + min(numbers, 100))))
        texts.append(list(text.encode()))
    return texts


def new_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=END + 1, use_cache=False, **sizes))
    use_packed_attention(model)  # Padded batches go on as before.
    return model


def padded_step(model, batch):
    inputs, targets = batch
    loss = functional.cross_entropy(model(inputs).logits.flatten(0, 1), targets.flatten())
    return loss, inputs.numel()


def packed_step(model, batch):
    return model(**batch).loss, batch["input_ids"].numel()


def train(name, loader, step, real_tokens):
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    losses, positions, started = [], 0, time.perf_counter()
    for batch in loader:
        loss, size = step(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        positions += size
    rate = real_tokens / (time.perf_counter() - started)
    print(
        f"{name}: {rate:7,.0f} real tokens a second, {len(losses)} steps, {positions:,} positions, "
        f"loss {losses[0]:.2f} -> {losses[-1]:.2f}"
    )
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=512)
    texts = counting_texts(parser.parse_args().samples)
    real_tokens = sum(map(len, texts))

    # custom_collate_fn adds the end-of-text target itself; a packed sample brings its own.
    samples = [{"input_ids": [*text, END]} for text in texts]
    dataset = MixedPackedDataloader([samples], [1], MAX_LENGTH, strategy="best_fit")
    dataset.set_processor(PackCollator.for_model(new_model(), dataset))  # Its check warms torch up for both runs.
    packed = DataLoader(dataset, collate_fn=dataset.collate_fn)
    rows = math.ceil(len(texts) / len(dataset))
    padded = DataLoader(texts, batch_size=rows, collate_fn=partial(custom_collate_fn, pad_token_id=END))

    print(f"{len(texts)} samples, {real_tokens:,} real tokens")
    slow = train("padded", padded, padded_step, real_tokens)
    fast = train("packed", packed, packed_step, real_tokens)
    print(f"packed is {fast / slow:.1f} times as fast")


if __name__ == "__main__":
    main()
