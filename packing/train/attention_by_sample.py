"""The attention that `use_packed_attention` registers: the model's own, called once for each sample of a row.

Masks come from the model's own rule too, so windows, chunks, soft caps and sinks need no code here.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch.nn import functional

from packing.collate.trees import PrefixTree
from packing.core.imports import require
from packing.train.masks import LazyMask, MaskRule, Seams, seams_of, sizes_of
from packing.train.varlen import attend_varlen

# A model's own attention, and the name of ours that wraps it.
PACKED = {"sdpa": "packed_sdpa", "eager": "packed_eager"}
_ABOUT_THE_ROW = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "position_ids"}
_NOT_IN_VARLEN = ("softcap", "s_aux")
_watchers: list[list[dict[str, Any]]] = []


def register() -> None:
    transformers = require("transformers", "use_packed_attention")
    for own, name in PACKED.items():
        transformers.AttentionInterface.register(name, partial(_attend, own))
        transformers.AttentionMaskInterface.register(name, partial(_mask, own))


@contextmanager
def watched() -> Iterator[list[dict[str, Any]]]:
    """Collects the keyword arguments of every call that runs sample by sample."""
    _watchers.append([])
    try:
        yield _watchers[-1]
    finally:
        _watchers.pop()


def _mask(own: str, **arguments: Any) -> torch.Tensor | None:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    build = ALL_MASK_ATTENTION_FUNCTIONS[own]
    if arguments["batch_size"] == 1 and arguments["q_length"] == arguments["kv_length"] > 1:
        return _lazy_mask(build, arguments, torch.bool if own == "sdpa" else arguments["dtype"])
    return build(**arguments)


@torch.compiler.disable
def _lazy_mask(build: Callable[..., Any], arguments: dict[str, Any], dtype: torch.dtype) -> torch.Tensor | None:
    padding = arguments.get("attention_mask")
    if arguments.get("q_offset") or arguments.get("kv_offset") or (padding is not None and not padding.all()):
        return build(**arguments)
    return LazyMask.of(MaskRule(build, arguments), dtype)


def _attend(
    own: str,
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **kwargs: Any,
) -> Any:
    attend = _own_attention(own, module)
    if (tree := kwargs.pop("prefix_tree", None)) is not None:
        return _attend_tree(attend, own == "sdpa", module, query, key, value, attention_mask, tree, kwargs)
    if isinstance(attention_mask, LazyMask) or kwargs.get("cu_seq_lens_q") is not None:
        return _attend_row(attend, own == "sdpa", module, query, key, value, attention_mask, kwargs)
    return attend(module, query, key, value, attention_mask, **kwargs)


def _own_attention(own: str, module: Any) -> Callable[..., Any]:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if own != "eager":
        return ALL_ATTENTION_FUNCTIONS[own]
    # Each architecture's file has its own. FSDP and others put a class of theirs in front of the layer's.
    files = (vars(sys.modules[kind.__module__]) for kind in type(module).__mro__)
    return next(names["eager_attention_forward"] for names in files if "eager_attention_forward" in names)


@torch.compiler.disable  # The number of samples changes with every pack.
def _attend_row(
    attend: Callable[..., Any],
    is_sdpa: bool,
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    kwargs: dict[str, Any],
) -> Any:
    rule = mask.rule if isinstance(mask, LazyMask) else None
    length, offsets = query.shape[2], kwargs.get("cu_seq_lens_q")
    seams = rule.seams(offsets) if rule else seams_of(offsets, length)
    is_one_row = len(query) == 1 and seams[-1] == length == key.shape[2]
    if not is_one_row or (offsets is None and len(seams) == 2):
        return attend(module, query, key, value, _on(query, rule.whole if rule else mask), **kwargs)
    for calls in _watchers:
        calls.append(kwargs)
    kwargs = {name: given for name, given in kwargs.items() if name not in _ABOUT_THE_ROW}
    is_plain = is_sdpa and not kwargs.get("dropout") and all(kwargs.get(name) is None for name in _NOT_IN_VARLEN)
    if rule and is_plain and all(rule.causal):
        output = attend_varlen(query, key, value, seams, rule.window, kwargs.get("scaling"))
        if output is not None:
            return output, None
    parts = zip(*(each.split(sizes_of(seams), dim=2) for each in (query, key, value)), strict=True)
    masks = (_on(query, each) for each in _masks_of_samples(mask, seams, is_sdpa))
    if rule and is_sdpa:
        kwargs["is_causal"] = True  # It counts only for the samples that get no mask.
    outputs = [attend(module, *part, own_mask, **kwargs)[0] for part, own_mask in zip(parts, masks, strict=True)]
    return torch.cat(outputs, dim=1), None


@torch.compiler.disable
def _attend_tree(
    attend: Callable[..., Any],
    is_sdpa: bool,
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    tree: PrefixTree,
    kwargs: dict[str, Any],
) -> Any:
    """The queries that a sequence adds to the row, on the keys of the whole sequence."""
    if not isinstance(mask, LazyMask):
        raise ValueError(f"{type(module).__name__} makes a mask of its own, which knows nothing of shared prefixes.")
    rule, outputs, tree.was_attended = mask.rule, [], True
    kwargs = {name: given for name, given in kwargs.items() if name not in _ABOUT_THE_ROW}
    is_causal = is_sdpa and rule.is_causal_as_one()
    parts = zip(
        tree.shared, query.split(tree.own, dim=2), tree.sequences(key, 2), tree.sequences(value, 2), strict=True
    )
    for shared, queries, keys, values in parts:
        own, length = queries.shape[2], keys.shape[2]
        if is_causal and shared <= own and length <= (rule.window or length):
            # The causal kernel skips half of all pairs, which more than pays for idle queries in the prefix's place.
            queries = functional.pad(queries, (0, 0, shared, 0)) if shared else queries
            outputs.append(attend(module, queries, keys, values, None, **kwargs | {"is_causal": True})[0][:, shared:])
        elif own:
            outputs.append(
                attend(module, queries, keys, values, _on(query, rule.block(0, length, shared)), **kwargs)[0]
            )
    return torch.cat(outputs, dim=1), None


def _on(query: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor | None:
    return None if mask is None else mask.to(query.device)


def _masks_of_samples(mask: torch.Tensor | None, seams: Seams, is_sdpa: bool) -> Iterator[torch.Tensor | None]:
    for number, (start, stop) in enumerate(pairwise(seams)):
        if not isinstance(mask, LazyMask):
            yield None if mask is None else mask[..., start:stop, start:stop]
        elif is_sdpa and mask.rule.causal[number] and stop - start <= (mask.rule.window or stop):
            yield None
        else:
            yield mask.rule.block(start, stop)
