"""Training on two gloo ranks. Run as a module with a folder, it saves there what each scenario gives on each rank.

One fresh process forks them all: that imports once, and accelerate's and autograd's global state is still clean.
"""

import os
import pickle
import sys
import warnings
from itertools import islice
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from packing import (
    PackBatchSampler,
    PackCollator,
    PackTrainer,
    packed_loss,
    token_logprobs,
    use_packed_attention,
    weighted_loss,
)
from tests.collate.tiny_models import llama
from tests.launch import on_ranks
from tests.train.architectures import causal, llava, text_and_images
from tests.train.trainer_runs import LEARNING_RATE, STEP, arguments, nine_packs, preferring, train, two_sources


def weights(model):
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def plain_trainer(folder):
    with pytest.raises(ValueError, match="multiple_of=2"):
        train(folder, nine_packs())
    return train(folder, nine_packs(multiple_of=2)).model.state_dict()


def plain_loop(folder):
    """With the model's own loss, as in the README."""
    model, dataset, losses = llama(), nine_packs(), []
    use_packed_attention(model)
    collator, sampler = PackCollator.for_model(model, dataset), PackBatchSampler(dataset, global_batch_size=2)
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for batch in DataLoader(dataset, batch_sampler=sampler, collate_fn=collator, num_workers=1):
        losses.append(wrapped(**batch).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), [loss.item() for loss in losses]


def accumulating_loop(folder):
    model, dataset = llama(), nine_packs()
    collator, sampler = PackCollator.for_model(model, dataset), PackBatchSampler(dataset, global_batch_size=STEP)
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), LEARNING_RATE)
    batches = iter(DataLoader(dataset, batch_sampler=sampler, collate_fn=collator))
    while step := list(islice(batches, STEP // 2)):
        targets = sum((batch["labels"] != -100).sum() for batch in step)
        dist.all_reduce(targets)
        for batch in step:
            wrapped(**batch, num_items_in_batch=targets / 2).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def pack_trainer(folder):
    args = arguments(folder, save_strategy="steps", save_steps=1, logging_steps=3)
    collator = PackCollator(loss_weighting="sample")
    trainer = PackTrainer(llama(), args, collator, nine_packs(), two_sources(32), global_batch_size=STEP)
    before = trainer.evaluate(), trainer.evaluate([two_sources(32)[0]])
    trainer.train()
    resumed = PackTrainer(llama(), args, collator, nine_packs(), global_batch_size=STEP)
    resumed.train(str(folder / "checkpoint-1"))
    logged = next(entry for entry in trainer.state.log_history if "loss" in entry)
    return trainer.model.state_dict(), resumed.model.state_dict(), *before, logged


def images_under_trainer(folder):
    args = arguments(folder, ddp_find_unused_parameters=False)
    trainer = PackTrainer(llava(), args, train_dataset=text_and_images(), eval_dataset=text_and_images())
    trainer.train()
    return weights(trainer.model), trainer.evaluate()["eval_loss"]


def use_fsdp(*layers):
    """accelerate offers FSDP on GPUs only, though nothing in it needs one."""
    start = AcceleratorState.__init__

    def with_fsdp(state, *args, **kwargs):
        start(state, *args, **kwargs)
        state.distributed_type, state.fsdp_plugin, state.device_mesh = "FSDP", plugin, None

    PartialState(cpu=True)
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", transformer_cls_names_to_wrap=list(layers)
    )
    AcceleratorState.__init__ = with_fsdp


def images_under_trainer_with_fsdp(folder):
    use_fsdp("CLIPEncoderLayer", "LlamaDecoderLayer", "LlavaMultiModalProjector")
    return images_under_trainer(folder)


def preferences(folder):
    trainers = (preferring(folder, loss) for loss in ("dpo", "kto", "reward"))
    return [(weights(trainer.model), trainer.state.log_history[0]["margin"]) for trainer in trainers]


def preferences_with_fsdp(folder):
    use_fsdp("LlamaDecoderLayer")
    return preferences(folder)


def bfloat16_with_fsdp(folder):
    use_fsdp("LlamaDecoderLayer")
    trainer = PackTrainer(llama().bfloat16(), arguments(folder, learning_rate=1e-3), None, nine_packs())
    trainer.train()
    return weights(trainer.model)


def images_under_fsdp(folder):
    model, dataset = llava(), text_and_images()
    use_packed_attention(model)
    collator = PackCollator.for_model(model, dataset)
    mesh, parts = init_device_mesh("cpu", (2,)), model.model
    for module in (
        *parts.language_model.layers,
        *getattr(parts.vision_tower, "vision_model", parts.vision_tower).encoder.layers,
        parts.multi_modal_projector,
        model,
    ):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for batch in DataLoader(dataset, batch_sampler=PackBatchSampler(dataset, global_batch_size=2), collate_fn=collator):
        targets = (batch["labels"] != -100).sum()
        dist.all_reduce(targets)
        weighted_loss(model(**batch).logits, batch, total_weight=targets / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def without_logits(folder):
    """Under DDP, and under FSDP with the head in the root, sharded alone, and tied. Both functions are tried."""
    mesh, results = init_device_mesh("cpu", (2,)), []
    for wrap in "ddp", "root", "head", "tied":
        for by_token in False, True:
            model, dataset = causal("gemma2", "eager", tie_word_embeddings=wrap == "tied"), nine_packs()
            use_packed_attention(model)
            sampler, collator = PackBatchSampler(dataset, global_batch_size=2), PackCollator.for_model(model, dataset)
            wrapped = DistributedDataParallel(model, find_unused_parameters=True) if wrap == "ddp" else model
            for module in [] if wrap == "ddp" else [*model.model.layers, *[model.lm_head] * (wrap == "head"), model]:
                fully_shard(module, mesh=mesh)
            optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
            for batch in DataLoader(dataset, batch_sampler=sampler, collate_fn=collator):
                targets = (batch["labels"] != -100).sum()
                dist.all_reduce(targets)
                with warnings.catch_warnings():
                    warnings.filterwarnings("error", ".*computes the logits of whole packs")
                    if by_token:
                        loss = -token_logprobs(wrapped, batch).sum() / (targets / 2)
                    else:
                        loss = packed_loss(wrapped, batch, targets / 2)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            results.append(weights(model))
    return results


def with_accelerate(folder, prepared=False):
    accelerator, model, dataset = Accelerator(cpu=True), llama(), nine_packs()
    use_packed_attention(model)
    whole = {"data_parallel_rank": 0, "data_parallel_size": 1} if prepared else {}
    sampler = PackBatchSampler(dataset, global_batch_size=STEP, micro_batch_size=STEP // 2, **whole)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=PackCollator.for_model(model, dataset))
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), LEARNING_RATE))
    for batch in accelerator.prepare(loader) if prepared else loader:
        weight = accelerator.reduce(batch.get("loss_weights", batch["labels"] != -100).sum().float(), "mean")
        accelerator.backward(packed_loss(model, batch, total_weight=weight))
        optimizer.step()
        optimizer.zero_grad()
    return accelerator.unwrap_model(model).state_dict()


def with_accelerate_dealing(folder):
    return with_accelerate(folder, prepared=True)


class Tuner(lightning.LightningModule):
    def __init__(self, model, dataset):
        super().__init__()
        self.model, self.dataset = model.train(), dataset

    def train_dataloader(self):
        use_packed_attention(self.model)
        sampler = PackBatchSampler(self.dataset, global_batch_size=self.trainer.world_size)
        collator = PackCollator.for_model(self.model, self.dataset)
        return StatefulDataLoader(self.dataset, batch_sampler=sampler, collate_fn=collator, num_workers=1)

    def training_step(self, batch):
        weight = self.trainer.strategy.reduce(batch.get("loss_weights", batch["labels"] != -100).sum().float())
        return packed_loss(self.model, batch, total_weight=weight)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LEARNING_RATE)


def with_lightning(folder):
    def fit(checkpoint=None):
        tuner = Tuner(llama(), nine_packs())
        lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=DDPStrategy(cluster_environment=TorchElasticEnvironment()),
            max_epochs=1,
            use_distributed_sampler=False,
            callbacks=[ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(tuner, ckpt_path=checkpoint)
        return tuner.model.state_dict()

    return fit(), fit(folder / "step=2.ckpt"), fit(folder / "step=4.ckpt"), fit(folder / "step=5.ckpt")


SCENARIOS = [
    plain_trainer,
    plain_loop,
    accumulating_loop,
    pack_trainer,
    images_under_trainer,
    images_under_trainer_with_fsdp,
    images_under_fsdp,
    without_logits,
    preferences,
    preferences_with_fsdp,
    bfloat16_with_fsdp,
    with_accelerate,
    with_accelerate_dealing,
    with_lightning,
]


def main(folder, *only):
    def work(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        return scenario(Path(folder, scenario.__name__))

    llama(), llava()  # Imports their code before the forks.
    for scenario in SCENARIOS:
        if scenario.__name__ in only or not only:
            results = on_ranks(2, work, timeout=60, failing=True)
            Path(folder, f"{scenario.__name__}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
