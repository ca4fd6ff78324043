"""PackTrainer under DeepSpeed on two gloo ranks. Run as a module with a folder, it saves there what each run gives."""

import json
import os
import pickle
import sys
from functools import partial
from pathlib import Path

import torch
from accelerate import DistributedType, PartialState
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from packing import MixedPackedDataloader, PackTrainer
from tests.collate.tiny_models import llama, random_samples
from tests.launch import on_ranks
from tests.train.trainer_runs import STEP, arguments, nine_packs, preferring

AUTO = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto")


def config(stage, **more):
    zero = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True, "reduce_bucket_size": 100_000}
    zero |= {"stage3_param_persistence_threshold": 0, "overlap_comm": False}
    return AUTO | {"zero_optimization": zero, "zero_allow_untested_optimizer": True, "bf16": {"enabled": "auto"}} | more


def trained(folder, **options):
    args = arguments(folder, use_cpu=False, **options)
    model = AutoModelForCausalLM.from_pretrained(folder.parent / "start")  # Stage 3 shards it as it is loaded.
    trainer = PackTrainer(model, args, None, nine_packs(), nine_packs(), global_batch_size=STEP)
    trainer.train()
    trainer.save_model(folder / "model")
    torch.distributed.barrier()
    return {
        "weights": load_file(folder / "model/model.safetensors"),
        "passes": trainer.model_wrapped.gradient_accumulation_steps(),
        "loss": trainer.evaluate()["eval_loss"],
    }


def stage_2(folder):
    return trained(folder, deepspeed=config(2))


def stage_3(folder):
    return trained(folder, deepspeed=config(3))


def launched(folder):
    """With the variables that `accelerate launch --use_deepspeed --deepspeed_config_file` sets."""
    folder.mkdir(exist_ok=True)
    file = folder / f"{os.environ['RANK']}.json"
    file.write_text(json.dumps(config(1)))
    os.environ.update(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_CONFIG_FILE=str(file))
    return trained(folder)


def preferences(folder):
    model = partial(AutoModelForCausalLM.from_pretrained, folder.parent / "start")
    preferring(folder, "dpo", model, use_cpu=False, deepspeed=config(3)).save_model(folder / "model")
    torch.distributed.barrier()
    return load_file(folder / "model/model.safetensors")


def in_bfloat16(folder):
    class Watching(PackTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            weights.update(inputs["loss_weights"].unique().tolist())
            return super().compute_loss(model, inputs, *args, **kwargs)

    samples, weights = [each | {"loss_weights": [1.001] * 12} for each in random_samples([12] * 2)], set()
    args = arguments(folder, use_cpu=False, deepspeed=config(2), logging_steps=1)
    args.bf16 = args.hf_deepspeed_config.config["bf16"]["enabled"] = True  # The constructor asks for a GPU.
    trainer = Watching(llama().bfloat16(), args, None, MixedPackedDataloader([samples], [6], 16))
    trainer.train()
    return weights, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main(folder, *only):
    def work(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", LOCAL_SIZE="2")
        return run(Path(folder, run.__name__))

    os.environ.update(DS_ACCELERATOR="cpu", MASTER_ADDR="127.0.0.1")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo will do, and needs no compiler.

    # accelerate looks for other ranks only on GPUs, though nothing in DeepSpeed needs one.
    PartialState._prepare_backend = lambda *args, **kwargs: ("gloo", DistributedType.MULTI_CPU)
    llama().save_pretrained(Path(folder, "start"))
    for run in stage_2, stage_3, launched, preferences, in_bfloat16:
        if run.__name__ in only or not only:
            Path(folder, f"{run.__name__}.pickle").write_bytes(pickle.dumps(on_ranks(2, work, failing=True)))


if __name__ == "__main__":
    main(*sys.argv[1:])
