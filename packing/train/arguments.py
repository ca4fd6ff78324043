"""The arguments under which a transformers Trainer follows a plan."""

import copy
import os
from collections.abc import Sized
from typing import Any

from packing.collate.plain_trainer import CONTEXT_PARALLEL, DATA_PARALLEL
from packing.core.checks import check_whole
from packing.loader.ranks import rank_and_count


def trainer_arguments(dataset: Sized, *, global_batch_size: int | None = None) -> dict[str, int | str]:
    """Keyword arguments for `TrainingArguments` that serve each pack once, in order, one to a forward pass.

    Args:
        dataset: The packs. The ranks must be able to share them evenly.
        global_batch_size: Packs in an optimizer step, over all ranks. By default one for each rank.
    """
    if os.environ.get("PARALLELISM_CONFIG_CP_SIZE", "1") != "1":  # From `accelerate launch`.
        raise ValueError(CONTEXT_PARALLEL)
    ranks = rank_and_count()[1]
    passes = 1 if global_batch_size is None else passes_in_step(global_batch_size, ranks)
    if len(dataset) % ranks:
        raise ValueError(
            f"{ranks} ranks cannot share {len(dataset):,} packs evenly, so Trainer would drop or repeat some; "
            f"plan with multiple_of={ranks}, or train with PackTrainer."
        )
    return {
        "num_train_epochs": 1,  # The plan holds the epochs.
        "train_sampling_strategy": "sequential",
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
        "gradient_accumulation_steps": passes,
    }


def passes_in_step(global_batch_size: int, ranks: int, micro_batch_size: int = 1) -> int:
    step, at_once = check_whole("global_batch_size", global_batch_size), ranks * micro_batch_size
    if step % at_once:
        each = f" {micro_batch_size} at a time" if micro_batch_size > 1 else ""
        raise ValueError(
            f"global_batch_size is {step}, which {ranks} ranks cannot share{each}; give a multiple of {at_once}."
        )
    return step // at_once


def check_rows_stay_whole(parallelism: object) -> None:
    if getattr(parallelism, "cp_enabled", False):
        raise ValueError(CONTEXT_PARALLEL)
    if getattr(parallelism, "sp_enabled", False):
        raise ValueError(
            "under DeepSpeed's sequence parallelism Trainer computes a loss of its own, which ignores loss weights. "
            "Set sp_size=1, or train with Megatron-Bridge, whose context parallelism takes packs and their weights."
        )


def following_the_plan(given: Any) -> Any:
    """A copy of the arguments. Trainer's default of eight samples a batch is read as not set."""
    from transformers import TrainingArguments

    args, defaults = copy.copy(given), TrainingArguments
    # Only an unset value is the default's own float object. A 3 or 3.0 that the user wrote is another.
    is_unset = args.num_train_epochs is defaults.num_train_epochs
    if not (is_unset or args.num_train_epochs == 1 or args.max_steps > 0):
        raise ValueError(
            f"num_train_epochs is {args.num_train_epochs:g}, and PackTrainer goes through its plan once; set it to 1, "
            "and set the epochs in the plan or in the recipe's sources, which shuffles and packs each anew."
        )
    if args.label_smoothing_factor:
        raise ValueError("PackTrainer does not smooth labels; set label_smoothing_factor=0.")
    if args.n_gpu > 1:
        raise ValueError(DATA_PARALLEL)
    for name in "ignore_data_skip", "auto_find_batch_size":
        if getattr(args, name):
            raise ValueError(f"{name} would change which packs a step holds; set it to False.")
    for name in "split_batches", "dispatch_batches":
        if getattr(args.accelerator_config, name):
            raise ValueError(f"accelerate's {name} would cut a packed row apart; set it to False.")
    for name in "per_device_train_batch_size", "per_device_eval_batch_size":
        if getattr(args, name) == getattr(defaults, name):
            setattr(args, name, 1)
    args.num_train_epochs, args.train_sampling_strategy = 1, "sequential"
    args.dataloader_drop_last, args.dataloader_in_order, args.average_tokens_across_devices = False, True, True
    return args


def tell_deepspeed(config: Any, told: Any, args: Any) -> None:
    """DeepSpeed's config took its batch sizes from the arguments as they were `told`. It now takes those of `args`."""
    micro, passes = told.per_device_train_batch_size, told.gradient_accumulation_steps
    for key, size in [
        ("train_micro_batch_size_per_gpu", micro),
        ("gradient_accumulation_steps", passes),
        ("train_batch_size", told.world_size * micro * passes),
    ]:
        if config.config.get(key, size) == size:
            config.config[key] = "auto"
    config.mismatches.clear()  # Any that remain are found again, and Trainer reports them.
    config.trainer_config_process(args)
