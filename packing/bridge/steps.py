"""The batches that each of Bridge's forward steps takes."""

import logging
import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from packing.bridge.checks import check_vocabulary, check_width, has_images, stores_in
from packing.bridge.context import Run
from packing.bridge.splits import Split
from packing.collate import pack_samples
from packing.collate.parallel import alignment
from packing.core.checks import check_whole
from packing.loader.served import ServedPacks, TextCollator, VisionCollator, only_pack

if TYPE_CHECKING:
    from packing.bridge.provider import MixedPackedDataProvider

LAYOUTS = {"gpt": "input_ids", "vlm": "input_ids", "step37": "pack_samples"}


def check_layout(step: str, layout: str | None) -> None:
    if layout not in (None, LAYOUTS[step]):
        raise ValueError(
            f"the data has `layout: {layout}`, and step={step!r} needs `layout: {LAYOUTS[step]}`; change one of them."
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


def advise_on_parallelism(run: Run) -> None:
    if run.context_parallel > 1:
        logging.getLogger("packplan").warning(
            "Under context parallelism a rank may get no token with loss. A provider cannot see the model, so make "
            "sure of model.calculate_per_token_loss=True and ddp.average_in_collective=False."
        )


def align_for(provider: "MixedPackedDataProvider", run: Run, split: str, planned: int) -> int:
    """`planned` is what the recipe, the stored plan or the factory asks for."""
    if provider.step == "step37":
        return 1
    if given := (split != "train" and provider.eval_align) or provider.align:
        return given
    # Whether sequence parallelism is on cannot be seen from here, and padding for it does no harm.
    return math.lcm(planned, alignment(run.context_parallel, run.tensor_parallel, sequence_parallel=True))


def serve(provider: "MixedPackedDataProvider", run: Run, split: Split, most_samples: int | None) -> ServedPacks:
    """Also makes the first batch, so that samples of the wrong kind fail now."""
    width, plan, stores = check_whole("seq_length", provider.seq_length), split.plan, stores_in(split)
    align = align_for(provider, run, split.name, plan.settings.align)
    check_layout(provider.step, plan.metadata.get("layout"))
    check_width(split, width, align)
    if run.vocab_size is not None:
        check_vocabulary(split, run.vocab_size, run.vocabulary)
    if provider.step == "gpt" and has_images(plan):
        raise ValueError(
            f'the {split.name} data has images, which step="gpt" would not show the model; use step="vlm".'
        )
    if provider.pad_to_max_length and width % align:
        raise ValueError(
            f"packs are padded to seq_length={width}, which is no multiple of the alignment, {align}; "
            f"give both the provider and the model a seq_length of {width - width % align} or {width + -width % align}."
        )

    if provider.step == "step37":
        multiple = width if provider.pad_to_max_length else provider.seqlen_divisible_by
        finish = partial(pack_samples, seqlen_divisible_by=multiple, max_length=width)
        served = ServedPacks(split.packs(), len(plan), only_pack, finish)
    else:
        collator = (TextCollator if provider.step == "gpt" else VisionCollator)(
            "megatron",
            align=align,
            width=width if provider.pad_to_max_length else None,
            pad_token_id=stores[0].pad_token_id if stores else 0,
            max_samples=most_samples,
            loss_weighting=provider.loss_weighting,
        )
        served = ServedPacks(split.packs(), len(plan), collator)
    highest = int(served.collate_fn([served[0]])["tokens"].max())
    if run.vocab_size is not None and highest >= run.vocab_size:
        raise ValueError(
            f"the first {split.name} pack has token id {highest:,}, and the run's vocabulary has only "
            f"{run.vocab_size:,} tokens; use the same tokenizer for the data and for the model."
        )
    return served


def resolve_image_tokens(provider: "MixedPackedDataProvider", run: Run, train: Split) -> None:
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


def _image_start_in(split: Split) -> int | None:
    """The token before an image's first."""
    for store in stores_in(split):
        if store.images.any():
            ids, _ = store.tokens(int(store.images.argmax()))
            return int(ids[np.isin(ids, store.image_token_ids).argmax() - 1])
    return None
