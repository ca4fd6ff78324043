"""The batches that each of Bridge's forward steps takes, and one forward step that runs whichever suits."""

import importlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.bridge.training.utils.packed_seq_utils import get_thd_cp_partition_indices
from megatron.bridge.training.utils.pg_utils import get_pg_collection

from packing.bridge.checks import check_positions, check_vocabulary, check_width
from packing.bridge.options import STEPS, ProviderOptions, check_layout
from packing.bridge.run import Run
from packing.bridge.splits import Split, padding_for
from packing.collate import pack_samples
from packing.core.checks import check_whole
from packing.loader.bridge_workers import (
    NO_GROUPS,
    ServedPacks,
    TextCollator,
    VisionCollator,
    only_pack,
    unpacked_samples,
)
from packing.samples import Batch

OWN_STEP = (
    "The model's context parallelism takes contiguous slices, and Bridge's general steps give it zigzag ones; "
    "train with the model's own forward step."
)
_DEEPSEEK_V4_STEP = "megatron.bridge.models.deepseek.deepseek_v4_step"
_QWEN3_VL_STEP = "megatron.bridge.models.qwen_vl.qwen3_vl_step"
_LAYOUTS = ("attention_cp_layout", "linear_cp_layout", "cp_partition_mode")


def check_parallelism(provider: ProviderOptions, run: Run) -> None:
    if run.context_parallel == 1:
        return
    if provider.step == "step37":
        raise ValueError('step="step37" cannot pad its samples for context parallelism; set its size to 1.')
    if provider.align and provider.align % (2 * run.context_parallel):
        raise ValueError(
            f"align is {provider.align}, and context-parallel size {run.context_parallel} cuts each sample into "
            f"{2 * run.context_parallel} equal chunks; give a multiple of that, or leave align out."
        )


def advise(provider: ProviderOptions, run: Run) -> None:
    logger = logging.getLogger("packplan")
    logger.info("The batches are for packing.bridge.forward_step, or %s.forward_step.", STEPS[provider.step].module)
    if run.context_parallel == 1 and (provider.align or 1) > 1:
        logger.warning(
            "align=%s leaves gaps between samples, for which Transformer Engine may have no attention kernel on this "
            "GPU. Only context parallelism needs them; as a key of the recipe, `align` plans alike and leaves none.",
            provider.align,
        )


def serve(provider: ProviderOptions, run: Run, split: Split, most_samples: int | None) -> ServedPacks:
    """Also makes the first batch, so that samples of the wrong kind fail now."""
    width, plan, stores = check_whole("seq_length", provider.seq_length), split.plan, split.stores
    padding = padding_for(provider, run, split.name, plan.settings.align, width)
    check_layout(provider.step, plan.provenance.layout)
    if any(store.has_groups for store in stores):
        raise ValueError(NO_GROUPS)
    check_width(split, width, padding.planned)
    check_vocabulary(split, run)
    if run.max_positions is not None and run.max_positions < width:
        check_positions(split, run.max_positions)
    if provider.step == "gpt" and split.has_images:
        raise ValueError(
            f'the {split.name} data has images, which step="gpt" would not show the model; use step="vlm".'
        )
    if provider.pad_to_max_length and width % (align := padding.row):
        raise ValueError(
            f"packs are padded to seq_length={width}, which is no multiple of the alignment, {align}; "
            f"give both the provider and the model a seq_length of {width - width % align} or {width + -width % align}."
        )

    if provider.step == "step37":
        multiple = width if provider.pad_to_max_length else provider.seqlen_divisible_by
        finish = partial(pack_samples, seqlen_divisible_by=multiple, max_length=width)
        served = ServedPacks(split.packs, len(plan), partial(only_pack, vocab_size=run.vocab_size), finish)
    else:
        names = split.drawn_sources if provider.source_losses and split.name != "train" else {}
        collator = (TextCollator if provider.step == "gpt" else VisionCollator)(
            "megatron",
            align=padding.sample,
            pad_to_multiple_of=padding.row,
            width=width if provider.pad_to_max_length else None,
            pad_token_id=stores[0].pad_token_id if stores else 0,
            max_samples=most_samples,
            loss_weighting=provider.loss_weighting,
            target_keys=provider.target_keys,
            source_ids=len(names) > 1,
            source_names=names,
            vocab_size=run.vocab_size,
            mean_length=round(float(plan.tokens.mean())),
        )
        if provider.enable_global_batch_packing:
            multiple = provider.global_batch_packing_pad_to_multiple_of
            collator = replace(collator, align=multiple, pad_to_multiple_of=1, width=None, max_samples=None)
            collate: Callable[..., Any] = partial(unpacked_samples, collator, provider.fold_alignment_padding)
        else:
            collate = collator
        served = ServedPacks(split.packs, len(plan), collate)
    served.collate_fn([served[0]])
    return served


def resolve_image_tokens(provider: ProviderOptions, run: Run, train: Split) -> None:
    """The Step-3.7 step inserts an image after each token with this id, and with a wrong id silently none."""
    vocabulary = run.vocabulary or {}
    known = _image_start_in(train) or vocabulary.get("<im_start>")
    if known is not None and provider.img_start_token_id not in (-1, known):
        raise ValueError(
            f"img_start_token_id is {provider.img_start_token_id}, but <im_start> is {known}; leave it out."
        )
    if known is not None:
        provider.img_start_token_id = known
    elif provider.img_start_token_id < 0 and not train.stores:
        raise ValueError("the run's tokenizer has no <im_start>; give its id in your samples as img_start_token_id.")
    if provider.patch_start_token_id < 0:
        provider.patch_start_token_id = vocabulary.get("<patch_start>", -1)


def _image_start_in(split: Split) -> int | None:
    """The token before an image's first."""
    for store in split.stores:
        if store.images.any():
            ids, _ = store.tokens(int(store.images.argmax()))
            return int(ids[np.isin(ids, store.image_token_ids).argmax() - 1])
    return None


def step_module(model: Any, provider: ProviderOptions) -> str | None:
    """Bridge's module with the forward step for these batches and this model's config, if we know one."""
    if model.context_parallel_size == 1 or all(getattr(model, name, None) != "contiguous" for name in _LAYOUTS):
        return STEPS[provider.step].module
    if provider.enable_global_batch_packing:  # Megatron slices those batches itself.
        return STEPS[provider.step].module
    return _DEEPSEEK_V4_STEP if getattr(model, "experimental_attention_variant", None) == "dsv4_hybrid" else None


def forward_step(state: Any, data_iterator: Iterator[Any], model: Any, return_schedule_plan: bool = False) -> Any:
    """Give this to `pretrain` or `finetune`. It runs the step of Bridge's that suits the batches and the model."""
    if (module := step_module(state.cfg.model, state.cfg.dataset)) is None:
        raise ValueError(OWN_STEP)
    batches: list[Batch] = []

    def noted() -> Iterator[Any]:
        while True:
            batches.append(next(data_iterator))
            yield batches[-1]

    output, loss_function = importlib.import_module(module).forward_step(state, noted(), model, return_schedule_plan)
    if batches and "source_names" in batches[0]:
        cp_group, contiguous = get_pg_collection(model).cp, module == _DEEPSEEK_V4_STEP
        loss_function = partial(_with_source_losses, loss_function, batches[0], cp_group, contiguous)
    return output, loss_function


def _every_stage_reads(_cfg: object, _groups: object) -> bool:
    """Each needs a pack's boundaries, so each has to pass over the packs of a skipped iteration."""
    return True


forward_step.reads_batch_on_skip = _every_stage_reads  # type: ignore[attr-defined]


def prepare_bridges_steps(provider: ProviderOptions) -> None:
    """For those who train with one of Bridge's own steps, of which a provider is never told."""
    vars(importlib.import_module(STEPS[provider.step].module).forward_step).setdefault(
        "reads_batch_on_skip", _every_stage_reads
    )
    if provider.step == "vlm":
        # This step takes one sample a row, and under pipeline or expert parallelism pads each row to seq_length.
        # Its models take packs as they are, so on our batches its body is ours.
        qwen = vars(importlib.import_module(_QWEN3_VL_STEP))
        if (body := qwen.get("_forward_step_common")) and getattr(body, "func", None) is not _qwen3_vl_body:
            qwen["_forward_step_common"] = partial(_qwen3_vl_body, body, qwen["_masked_next_token_loss_factory"])
            qwen["forward_step"].reads_batch_on_skip = _every_stage_reads


def _qwen3_vl_body(own: Callable[..., Any], usual_loss: object, state: Any, *others: Any) -> Any:
    *arguments, loss = others
    is_ours = isinstance(state.cfg.dataset, ProviderOptions) and loss is usual_loss
    return forward_step(state, *arguments) if is_ours else own(state, *others)


def _with_source_losses(
    loss_function: Callable[..., Any], batch: Batch, cp_group: Any, contiguous: bool, losses: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]:
    """Bridge adds up each reported `[sum, count]` over micro-batches and ranks, and logs the ratio."""
    loss, count, report = loss_function(losses)
    sources, weights = (batch[key][0].to(losses.device) for key in ("source_ids", "loss_mask"))
    if contiguous:
        sources, weights = (each.chunk(cp_group.size())[cp_group.rank()] for each in (sources, weights))
    elif cp_group.size() > 1:
        offsets = batch["cu_seqlens_q_padded"][0]
        ours = get_thd_cp_partition_indices(offsets, total_tokens=len(sources), cp_group=cp_group, device=losses.device)
        sources, weights = sources[ours], weights[ours]
    terms = torch.stack([losses.detach().flatten().float() * weights, weights], dim=1)
    names = batch["source_names"]
    totals = terms.new_zeros(max(names) + 2, 2).index_add_(0, sources + 1, terms)[1:]  # Padding is source -1.
    return loss, count, report | {f"lm loss {name}": totals[number] for number, name in names.items()}
