"""use_packed_attention: makes a pack's attention cost what its samples would alone."""

import warnings
from functools import partial
from typing import Any

import torch

from packing.collate import Collator
from packing.collate.trees import tree_in
from packing.samples import Batch
from packing.train import attention_by_sample as by_sample
from packing.train import models, probes
from packing.train.isolation import NotIsolated, check_model
from packing.train.layers_by_sample import can_repeat, is_by_sample, ropes_by_sample, run_by_sample
from packing.train.loss import mend_own_loss
from packing.train.models import Model

# Tensors that attention may get from a model and still be run on each sample. Any other could describe the whole row.
_HARMLESS = {"position_ids", "cache_position", "s_aux"}
_ABOUT_THE_SEQUENCES = ("cu_seq_lens_", "max_length_", "row_places")


def use_packed_attention(model: torch.nn.Module) -> bool:
    """Switches a transformers model, in place, to attention that runs within each sample of a pack.

    It first compares a pack under the new attention with the samples alone under the model's own. If they differ, it
    warns and leaves the model as it was. Flash and flex attention stay, as they skip other samples already.
    A hybrid's convolutions and recurrences run for each sample too, unless their own kernels keep samples apart.
    A model that has switched also takes batches whose sequences share their prefixes.

    Args:
        model: A causal language model, perhaps wrapped by PEFT, on the device that it will train on.

    Returns:
        Whether the model's attention now skips the other samples.
    """
    inner = models.unwrapped(model)
    models.check_is_language_model(inner)
    by_sample.register()
    ropes_by_sample(inner)
    _keep_mixers_apart(model, inner)
    own = models.text_config(inner)._attn_implementation
    has_attention = not models.mixers(inner) or any("Attention" in type(each).__name__ for each in inner.modules())
    if _is_switched(inner) or "flash" in own or own == "flex_attention" or not has_attention:
        return True
    if own not in by_sample.PACKED:
        reason = "only sdpa and eager attention can be run for each sample"
    elif not models.can_switch_attention(inner):
        reason = "it does not call attention through transformers' AttentionInterface"
    else:
        with probes.without_dropout(model):
            reason = _try_switching(models.runnable(model), inner, own)
    if reason:
        warnings.warn(f"{type(inner).__name__} keeps its {own} attention: {reason}.", stacklevel=2)
    elif all(map(is_by_sample, models.mixers(inner))):
        longest = min(models.rescaling_ropes(inner).values(), default=None)
        hook = partial(_open_tree, longest, models.two_way_key(inner))
        inner.base_model.register_forward_pre_hook(hook, with_kwargs=True)
        inner.base_model.register_forward_hook(_check_tree_arrived, with_kwargs=True)
        mend_own_loss(inner)  # A tree's labels are longer than its logits.
    return not reason


def _keep_mixers_apart(model: torch.nn.Module, inner: Model) -> None:
    """Where their own kernels cannot take the boundaries, convolutions and recurrences run once for each sample."""
    if not (mixers := models.mixers(inner)) or any(map(is_by_sample, mixers)) or not can_repeat(mixers):
        return
    try:
        check_model(model, _collator_for(inner), None, own_loss=False)
    except NotIsolated:
        run_by_sample(inner, mixers)
    else:
        run_by_sample(inner, mixers, only_in_trees=True)


def _collator_for(model: Model) -> Collator:
    return Collator(seq_idx=bool(models.mixers(model)), rope_index=models.rope_index(model))


def _try_switching(model: Model, inner: Model, own: str) -> str:
    """Why the model cannot switch, or nothing if it has."""
    collator, packs = _collator_for(inner), probes.made_up_probes(inner).values()
    alone = [probes.logits_alone(model, collator, samples) for samples in packs]
    batches = [probes.packed_batch(model, collator, samples) for samples in packs]
    config, reason = models.text_config(inner), "the comparison was interrupted"
    # The text layers only, as an image encoder has no packed row. A plain string would switch nested configs too.
    config._attn_implementation = {"": by_sample.PACKED[own]}
    hook = models.two_way_key(inner) and inner.base_model.register_forward_pre_hook(_hide_seams, with_kwargs=True)
    try:
        faults = (_fault(model, batch, logits) for batch, logits in zip(batches, alone, strict=True))
        reason = next(filter(None, faults), "")
    finally:
        if reason:
            config._attn_implementation = {"": own}
            if hook:
                hook.remove()
    return reason


@torch.no_grad()
def _fault(model: Model, batch: Batch, alone: list[torch.Tensor]) -> str:
    try:
        with by_sample.watched() as calls:
            logits = probes.logits_of(model, batch)
    except Exception as error:  # Whatever a model makes of another attention, it can go on with its own.
        return f"on a pack it fails with {type(error).__name__}: {str(error).rstrip('.')}"
    if not calls:
        return "its attention layers are not told where the samples start"
    tensors = {name for call in calls for name, value in call.items() if torch.is_tensor(value)}
    if unknown := tensors - _HARMLESS - batch.keys():
        return f"its attention takes {min(unknown)!r}, which cannot be divided among the samples"
    difference = probes.gap(logits, batch, alone)
    if not difference <= probes.tolerance_for(model, logits):
        return f"a pack's logits would differ from those of its samples alone by {difference:.2g} of the largest"
    return ""


def _is_switched(model: Model) -> bool:
    return models.text_config(model)._attn_implementation in by_sample.PACKED.values()


def _hide_seams(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """In a row with seams, Gemma's sliding layers give every sample the image mask of the first.

    Given a padding mask, transformers builds the rule of one long sample, which is right within each of ours.
    """
    types = kwargs.get("token_type_ids", kwargs.get("mm_token_type_ids"))
    is_pack = kwargs.get("cu_seq_lens_q") is not None and kwargs.get("attention_mask") is None
    if types is None or len(types) > 1 or not (is_pack and _is_switched(module)):
        return None
    return args, kwargs | {"attention_mask": torch.ones_like(types, dtype=torch.bool)}


def _open_tree(
    longest: int | None, two_way_key: str | None, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]] | None:
    """Hands a batch's tree to attention, with the mask rule of one long sample, which holds along each sequence."""
    if (tree := tree_in(kwargs)) is None or not _is_switched(module):
        return None
    if longest is not None and max(tree.lengths) > longest:
        raise ValueError(
            f"the model changes its rotary frequencies in sequences of over {longest:,} tokens, which then have no "
            "prefix in common with others; leave out share_prefixes."
        )
    if (types := kwargs.get(two_way_key or "")) is not None and types.any():
        raise ValueError(
            "the model lets an image's tokens see each other, which a tree cannot; leave out share_prefixes."
        )
    inputs = {
        key: value for key, value in kwargs.items() if not key.startswith(_ABOUT_THE_SEQUENCES) and value is not tree
    }
    tree.was_attended = False
    mask = torch.ones(1, sum(tree.own), dtype=torch.bool, device=kwargs["position_ids"].device)
    return args, inputs | {"attention_mask": mask, "prefix_tree": tree}


def _check_tree_arrived(module: Any, _args: object, kwargs: dict[str, Any], _output: object) -> None:
    if "prefix_tree" in kwargs and not kwargs["prefix_tree"].was_attended:
        raise ValueError(f"{type(module).__name__} keeps the tree from its attention; leave out share_prefixes.")
