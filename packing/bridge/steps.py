"""The batches that each of Bridge's forward steps takes."""

import logging
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from packing.bridge.checks import check_positions, check_vocabulary, check_width, drawn_sources, has_images, stores_in
from packing.bridge.padding import padding_for
from packing.bridge.run import Run
from packing.collate import pack_samples
from packing.core.checks import check_whole
from packing.loader.worker_dataset import NO_GROUPS, ServedPacks, TextCollator, VisionCollator, only_pack

if TYPE_CHECKING:
    from packing.bridge.provider import MixedPackedDataProvider
    from packing.bridge.splits import Split


class Step(NamedTuple):
    module: str  # Bridge's, with the `forward_step`.
    layout: str


STEPS = {
    "gpt": Step("megatron.bridge.training.gpt_step", "input_ids"),
    "vlm": Step("megatron.bridge.training.vlm_step", "input_ids"),
    "step37": Step("megatron.bridge.models.stepfun.step37_flickr8k_step", "pack_samples"),
}


def check_layout(step: str, layout: str | None) -> None:
    if layout not in (None, STEPS[step].layout):
        raise ValueError(
            f"the data has `layout: {layout}`, and step={step!r} needs `layout: {STEPS[step].layout}`; "
            "change one of them."
        )


def check_parallelism(provider: "MixedPackedDataProvider", run: Run) -> None:
    if run.context_parallel == 1:
        return
    if provider.step == "step37":
        raise ValueError('step="step37" cannot pad its samples for context parallelism; set its size to 1.')
    if provider.align and provider.align % (2 * run.context_parallel):
        raise ValueError(
            f"align is {provider.align}, and context-parallel size {run.context_parallel} cuts each sample into "
            f"{2 * run.context_parallel} equal chunks; give a multiple of that, or leave align out."
        )


def advise(provider: "MixedPackedDataProvider", run: Run) -> None:
    logger = logging.getLogger("packplan")
    logger.info("The batches are for packing.bridge.forward_step, or %s.forward_step.", STEPS[provider.step].module)
    if run.context_parallel == 1 and (provider.align or 1) > 1:
        logger.warning(
            "align=%s leaves gaps between samples, for which Transformer Engine may have no attention kernel on this "
            "GPU. Only context parallelism needs them; as a key of the recipe, `align` plans alike and leaves none.",
            provider.align,
        )


def serve(provider: "MixedPackedDataProvider", run: Run, split: "Split", most_samples: int | None) -> ServedPacks:
    """Also makes the first batch, so that samples of the wrong kind fail now."""
    width, plan, stores = check_whole("seq_length", provider.seq_length), split.plan, stores_in(split)
    padding = padding_for(provider, run, split.name, plan.settings.align, width)
    check_layout(provider.step, plan.provenance.layout)
    if any(store.has_groups for store in stores):
        raise ValueError(NO_GROUPS)
    check_width(split, width, padding.planned)
    check_vocabulary(split, run)
    if run.max_positions is not None and run.max_positions < width:
        check_positions(split, run.max_positions)
    if provider.step == "gpt" and has_images(plan):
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
        names = drawn_sources(plan) if provider.source_losses and split.name != "train" else {}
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
        )
        served = ServedPacks(split.packs, len(plan), collator)
    served.collate_fn([served[0]])
    return served


def resolve_image_tokens(provider: "MixedPackedDataProvider", run: Run, train: "Split") -> None:
    """The Step-3.7 step inserts an image after each token with this id, and with a wrong id silently none."""
    vocabulary = run.vocabulary or {}
    known = _image_start_in(train) or vocabulary.get("<im_start>")
    if known is not None and provider.img_start_token_id not in (-1, known):
        raise ValueError(
            f"img_start_token_id is {provider.img_start_token_id}, but <im_start> is {known}; leave it out."
        )
    if known is not None:
        provider.img_start_token_id = known
    elif provider.img_start_token_id < 0 and not stores_in(train):
        raise ValueError("the run's tokenizer has no <im_start>; give its id in your samples as img_start_token_id.")
    if provider.patch_start_token_id < 0:
        provider.patch_start_token_id = vocabulary.get("<patch_start>", -1)


def _image_start_in(split: "Split") -> int | None:
    """The token before an image's first."""
    for store in stores_in(split):
        if store.images.any():
            ids, _ = store.tokens(int(store.images.argmax()))
            return int(ids[np.isin(ids, store.image_token_ids).argmax() - 1])
    return None
