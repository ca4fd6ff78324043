"""Layers that know nothing of packs, called once for each sample: convolutions, recurrences and rescaling ropes."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from packing.collate.trees import PrefixTree, tree_in
from packing.train import models
from packing.train.masks import seams_of, sizes_of
from packing.train.models import Model

_ROW = "_packplan_row"  # The model's attribute.
_ABOUT_THE_ROW = ("attention_mask", "seq_idx", "cu_seq_lens_", "max_length_")


def run_by_sample(model: Model, modules: Iterable[torch.nn.Module], *, only_in_trees: bool = False) -> None:
    """On a packed row, each module now gets one sample at a time. Any other input reaches it as before."""
    for module in modules:
        if not hasattr(model, _ROW):
            setattr(model, _ROW, _Row(model))
        if not is_by_sample(module):
            module.forward = _BySample(module.forward, getattr(model, _ROW), only_in_trees)


def ropes_by_sample(model: Model) -> None:
    """Otherwise one long sample would change the frequencies of all others in its pack."""
    run_by_sample(model, models.rescaling_ropes(model))


def is_by_sample(module: torch.nn.Module) -> bool:
    return isinstance(module.forward, _BySample)


def can_repeat(modules: Iterable[torch.nn.Module]) -> bool:
    """Not if their parts gather weights from all ranks at each call, as the ranks have different numbers of samples."""
    parts = [part for module in modules for child in module.children() for part in child.modules()]
    has_zero_3 = any(hasattr(parameter, "ds_id") for part in parts for parameter in part.parameters())
    return not has_zero_3 and not any(isinstance(part, FSDPModule | FullyShardedDataParallel) for part in parts)


class _Row:
    """The sequences that the model is working on, which few models pass down to these layers."""

    def __init__(self, model: Model) -> None:
        self.tree: PrefixTree | None = None
        self._is_known = False
        # Both, as some models keep the offsets from their body, and PEFT skips the hooks of the whole.
        model.register_forward_pre_hook(self._enter, with_kwargs=True, prepend=True)
        model.base_model.register_forward_pre_hook(self._enter_body, with_kwargs=True, prepend=True)
        for module in model, model.base_model:
            module.register_forward_hook(self._leave, always_call=True)

    @torch.compiler.disable
    def _enter(self, _module: torch.nn.Module, _args: object, kwargs: dict[str, Any]) -> None:
        self.tree, self._is_known = _sequences_in(kwargs), True

    @torch.compiler.disable
    def _enter_body(self, _module: torch.nn.Module, _args: object, kwargs: dict[str, Any]) -> None:
        if not self._is_known:
            self.tree = _sequences_in(kwargs)
        self._is_known = False

    @torch.compiler.disable
    def _leave(self, _module: torch.nn.Module, _args: object, output: object) -> None:
        # Gradient checkpointing runs the layers again in the backward pass, perhaps after other rows.
        tree, self.tree, self._is_known = self.tree, None, False
        for tensor in tree_leaves(output):
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                tensor.register_hook(lambda _: setattr(self, "tree", tree))


def _sequences_in(inputs: dict[str, Any]) -> PrefixTree | None:
    """The batch's tree, or a flat one: from the offsets or, as TRL gives none, from positions that start again."""
    if tree := tree_in(inputs):
        return tree
    offsets, positions = inputs.get("cu_seq_lens_q"), inputs.get("position_ids")
    if offsets is not None:
        return PrefixTree.flat(sizes_of(seams_of(offsets, 0)))
    if positions is None or inputs.get("attention_mask") is not None or positions.shape[:-1] not in {(1,), (4, 1)}:
        return None
    count = positions.flatten(0, -2)[0]
    return PrefixTree.flat(sizes_of(seams_of((count == 0).nonzero()[:, 0], len(count))))


class _BySample:
    """A module's `forward`. It cuts every argument that has an entry for each token, and joins the results."""

    def __init__(self, whole: Callable[..., Any], row: _Row, only_in_trees: bool) -> None:
        self._whole, self._row, self._only_in_trees = whole, row, only_in_trees

    @torch.compiler.disable  # The number of samples changes with every pack.
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tree = self._row.tree
        if tree is None or len(tree.lengths) == 1 or (self._only_in_trees and tree.places is None):
            return self._whole(*args, **kwargs)
        # A mask of pairs stays, so that a module which does use it fails rather than lose its window.
        unused = [key for key in kwargs if key.startswith(_ABOUT_THE_ROW) and getattr(kwargs[key], "ndim", 0) < 4]
        leaves, structure = tree_flatten((args, kwargs | dict.fromkeys(unused)))
        cut = [_cut(leaf, tree) for leaf in leaves]
        calls = (tree_unflatten(own, structure) for own in zip(*cut, strict=True))
        results = [self._whole(*own_args, **own_kwargs) for own_args, own_kwargs in calls]
        return tree_map(lambda *parts: _joined(parts, tree), *results)


def _cut(value: object, tree: PrefixTree) -> Iterable[object]:
    for dim in 1, 2:  # The second is for positions with several axes.
        if isinstance(value, torch.Tensor) and value.shape[dim - 1 : dim + 1] == (1, sum(tree.own)):
            return tree.sequences(value, dim)
    return [value] * len(tree.lengths)


def _joined(parts: tuple[Any, ...], tree: PrefixTree) -> object:
    """What has no entry for each token, such as a final state, is the last sample's."""
    for dim in range(getattr(parts[0], "ndim", 0)):
        if [part.shape[dim] for part in parts] == tree.lengths:
            return tree.row(parts, dim)
    return parts[-1]
