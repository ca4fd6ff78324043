"""Trains a small model with DPO on a recipe's pairs, and prints how often it then prefers the chosen answer.

Needs transformers and accelerate; downloads nothing.

    python examples/dpo.py [RECIPE] [--steps N]
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

from packing import MixedPackedDataloader, PreferenceTrainer


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", nargs="?", default=Path(__file__).with_name("preferences.yaml"))
    parser.add_argument("--steps", type=int, default=-1, help="by default one for each pack")
    options = parser.parse_args()
    pairs = MixedPackedDataloader.from_recipe(options.recipe)

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(pairs.processing_class), **sizes))

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, learning_rate=1e-3, max_steps=options.steps, save_strategy="no")
        trainer = PreferenceTrainer(model, arguments, train_dataset=pairs)
        before = trainer.evaluate(pairs)
        trainer.train()
        after = trainer.evaluate(pairs)
    print(f"loss {before['eval_loss']:.3f} -> {after['eval_loss']:.3f}")
    print(f"the chosen answer is preferred in {after['eval_accuracy']:.0%} of the training pairs")


if __name__ == "__main__":
    main()
