"""One pass of a Trainer over a small plan. Run as a module, it is one of several ranks and saves its result."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import TrainingArguments

from packing import MixedPackedDataloader
from packing.collate import PackCollator, WeightedLossTrainer, trainer_arguments
from tests.collate.tiny_models import llama, random_samples

LEARNING_RATE = 0.1
STEP = 4


def nine_packs():
    samples = random_samples([16, 3, 4, 9, 14, 2, 6, 5, 5, 15, 8, 8, 3, 3, 10, 16, 12])
    return MixedPackedDataloader([samples], [1], 16, dataset_sampling="sequential")


def train(folder, trainer_class=WeightedLossTrainer, loss_weighting="sample"):
    """Plain gradient descent, so that the weights show any fault in the order or the scale."""
    model, dataset = llama(), nine_packs()
    arguments = TrainingArguments(
        str(folder),
        **trainer_arguments(dataset, global_batch_size=STEP),
        optim="sgd",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_strategy="no",
        use_cpu=True,
    )
    trainer = trainer_class(model, arguments, PackCollator(loss_weighting=loss_weighting), dataset)
    trainer.train()
    return trainer


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.save(train(folder).model.state_dict(), folder / f"{rank}.pt")
    dist.destroy_process_group()
