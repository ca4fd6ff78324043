"""use_packplan: the settings outside `cfg.dataset` that packs depend on."""

import math
from typing import Any

from packing.bridge.config import apply, fields_from, graphs_cover_router, needed_settings, tell
from packing.bridge.provider import MixedPackedDataProvider
from packing.bridge.run import Run
from packing.bridge.splits import open_splits
from packing.bridge.steps import OWN_STEP, step_module
from packing.collate.placement import alignment
from packing.core.checks import check_whole
from packing.plan import HIDDEN_SIZE, PackPlan
from packing.recipe import Recipe

_LOADER_FIELDS = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "multiprocessing_context")
_KEPT_FIELDS = (*_LOADER_FIELDS, "fold_alignment_padding")
_WARM_UP_SHARE = 0.1  # For a run that has become shorter than its warm-up.


def use_packplan(cfg: Any, *, fit_train_iters: bool = False, **fields: Any) -> MixedPackedDataProvider:
    """Makes a Megatron-Bridge config train on packs, and logs each change. Call it once the config is otherwise final.

    Args:
        cfg: A `ConfigContainer` with its model set. It is changed in place.
        fit_train_iters: Makes the run as long as the plan, and fits the learning-rate schedule to it.
        fields: `recipe`, `plan` or `factory`, and any other field of `MixedPackedDataProvider`. What is given here
            holds over what would be chosen. A `seq_length` becomes the model's too.

    Returns:
        The provider, which is now `cfg.dataset`.
    """
    _check_config(cfg, fit_train_iters)
    provider = MixedPackedDataProvider(**_chosen_fields(cfg, fields) | fields)
    provider.finalize()
    if "align" not in fields and provider.step != "step37":
        _align(provider, cfg)
    settings = _model_settings(cfg, provider)
    bridges = step_module(cfg.model, provider)
    note = f"Train with packing.bridge.forward_step, or with {bridges}.forward_step." if bridges else OWN_STEP
    if fit_train_iters:
        settings |= _run_length(cfg, _steps_of_plan(provider, cfg))

    # Nothing has changed so far, so a config that was refused is as it was.
    changes = [f"dataset: {type(cfg.dataset).__name__} -> {type(provider).__name__}"]
    defaults = MixedPackedDataProvider()
    shown = [*_chosen_fields(cfg, fields), "align", "eval_align"]
    changes += [f"dataset.{n}: {getattr(provider, n)!r}" for n in shown if getattr(provider, n) != getattr(defaults, n)]
    cfg.dataset = provider
    tell("use_packplan", changes + apply(cfg, settings), note)
    return provider


def _check_config(cfg: Any, fit_train_iters: bool) -> None:
    if getattr(cfg, "model", None) is None:
        raise ValueError("cfg.model is not set; give use_packplan a whole ConfigContainer, after setting its model.")
    if getattr(cfg, "dpo", None) is not None:
        raise ValueError("cfg.dpo is set, and Bridge's DPO step takes padded pairs, not packs; keep its own dataset.")
    if getattr(cfg.train, "num_epochs", None) is not None and not fit_train_iters:
        raise ValueError(
            "train.num_epochs works only with Bridge's own datasets; put the epochs in the recipe, "
            "and pass fit_train_iters=True."
        )
    if fit_train_iters and _batch_size_varies(cfg):
        raise ValueError(
            "fit_train_iters needs one global batch size, and this run's changes; set train_iters yourself."
        )


def _batch_size_varies(cfg: Any) -> bool:
    return any(getattr(cfg.train, name, None) for name in ("rampup_batch_size", "step_batch_size_schedule"))


def _chosen_fields(cfg: Any, given: dict[str, Any]) -> dict[str, Any]:
    model, old = cfg.model, cfg.dataset
    step = given.get("step") or _step_of(cfg)
    graphs = getattr(model, "cuda_graph_impl", None) not in (None, "none")
    graphs = graphs and not (step == "gpt" and graphs_cover_router(model))
    repacks = getattr(old, "enable_global_batch_packing", False) or getattr(model, "dynamic_context_parallel", False)
    repacks = given.get("enable_global_batch_packing", repacks)
    balance = given.get("dataloader_type", "single") == "single" and not _batch_size_varies(cfg)
    return {
        "step": step,
        "seq_length": model.seq_length,
        **fields_from(cfg),
        "global_batch_size": cfg.train.global_batch_size if balance else None,
        "hidden_size": model.hidden_size or HIDDEN_SIZE,
        # These make the ranks wait for each other in every forward pass.
        "by_forward_pass": cfg.ddp.use_megatron_fsdp or model.expert_model_parallel_size > 1,
        "source_losses": step != "step37" and not repacks,
        "enable_global_batch_packing": repacks,
        "pad_to_max_length": graphs,
        "pad_cu_seqlens": graphs and step == "gpt",
    } | {name: getattr(old, name) for name in _KEPT_FIELDS if hasattr(old, name)}


def _step_of(cfg: Any) -> str:
    """Bridge's configs do not name their step, but their model or their dataset gives it away."""
    if isinstance(cfg.dataset, MixedPackedDataProvider):
        return cfg.dataset.step
    if type(cfg.model).__name__.startswith("Step37"):
        return "step37"
    has_processor = hasattr(cfg.dataset, "task_encoder") or (
        hasattr(cfg.dataset, "hf_processor_path") and cfg.tokenizer.tokenizer_type == "NullTokenizer"
    )
    return "vlm" if has_processor or getattr(cfg.model, "vision_config", None) is not None else "gpt"


def _align(provider: MixedPackedDataProvider, cfg: Any) -> None:
    model = cfg.model
    planned = 1
    if provider.recipe:
        planned = Recipe.load(provider.recipe, max_length=provider.seq_length).options.align
    elif provider.plan:
        planned = PackPlan.load(provider.plan).settings.align

    def align_at(cp: int) -> int:
        multiple = alignment(cp, model.tensor_model_parallel_size, model.sequence_parallel)
        if check_whole("seq_length", provider.seq_length) % multiple:
            raise ValueError(
                f"seq_length is {provider.seq_length}, and the parallel sizes split only multiples of {multiple}; "
                "give such a multiple."
            )
        return math.lcm(planned, multiple) if cp > 1 else 1

    provider.align = align_at(model.context_parallel_size)
    eval_cp = getattr(cfg.dist, "eval_context_parallel_size", None)
    if provider.eval_align is None and eval_cp not in (None, model.context_parallel_size):
        provider.eval_align = align_at(eval_cp)
    if provider.align == 1 and provider.recipe and planned > 1:
        provider.align = None  # Plans as the recipe says, and still leaves no gaps.


def _model_settings(cfg: Any, provider: MixedPackedDataProvider) -> dict[str, Any]:
    settings = {"model.seq_length": provider.seq_length, "train.micro_batch_size": 1}
    if cfg.validation.eval_micro_batch_size is not None:
        settings["validation.eval_micro_batch_size"] = 1
    return settings | needed_settings(cfg, provider)


def _steps_of_plan(provider: MixedPackedDataProvider, cfg: Any) -> int:
    run = Run(context_parallel=cfg.model.context_parallel_size, tensor_parallel=cfg.model.tensor_model_parallel_size)
    packs, size = len(open_splits(provider, run, ["train"])["train"].plan), cfg.train.global_batch_size
    if packs < size:
        raise ValueError(
            f"the plan has {packs:,} packs, and one step takes {size:,}: train.global_batch_size now counts packs, "
            "not samples. Lower it, or raise the epochs."
        )
    if packs % size and provider.dataloader_type != "single":
        raise ValueError(
            f"the {provider.dataloader_type!r} loader would leave out the {packs % size:,} packs that fill no step; "
            f'plan with `multiple_of: {size}`, or use dataloader_type="single".'
        )
    return math.ceil(packs / size)


def _run_length(cfg: Any, steps: int) -> dict[str, Any]:
    """The decay keeps its share of the run. The warm-up keeps its length, if that still fits."""
    train, scheduler = cfg.train, cfg.scheduler
    unit, length = ("samples", steps * train.global_batch_size) if train.train_samples else ("iters", steps)
    before = getattr(train, f"train_{unit}") or length
    settings: dict[str, Any] = {f"train.train_{unit}": length}
    if getattr(train, "num_epochs", None) is not None:
        settings["train.num_epochs"] = None
    if getattr(scheduler, "max_steps", None) is not None:
        settings["scheduler.max_steps"] = steps
    decay_before = getattr(scheduler, f"lr_decay_{unit}") or before
    decay = min(max(decay_before * length // before, 1), length)
    if getattr(scheduler, f"lr_decay_{unit}") is not None:
        settings[f"scheduler.lr_decay_{unit}"] = decay
    if (last_part := getattr(scheduler, f"lr_wsd_decay_{unit}")) is not None:
        settings[f"scheduler.lr_wsd_decay_{unit}"] = max(last_part * decay // decay_before, 1)
    if getattr(scheduler, f"lr_warmup_{unit}") >= decay:
        settings[f"scheduler.lr_warmup_{unit}"] = int(decay * _WARM_UP_SHARE)
    return settings
