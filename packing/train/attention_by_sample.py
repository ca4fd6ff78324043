"""The attention that `use_packed_attention` registers: the model's own, called once for each sample of a row.

Masks come from the model's own rule too, so windows, chunks, soft caps and sinks need no code here.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch.nn import functional

from packing.core.imports import require
from packing.train.masks import LazyMask, MaskRule, Seams, seams_of, sizes_of

Heads = tuple[tuple[int, int], ...]  # The number and the size, for queries, keys and values.

DEVICES = ("cuda",)
_TRIAL_SEAMS, _TRIAL_WINDOW, _TRIAL_TOLERANCE = [0, 9, 14], 4, 0.05


def attend_varlen(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, seams: Seams, window: int | None, scale: float | None
) -> torch.Tensor | None:
    """Causal attention within each sample, from `[1, heads, T, size]` to `[1, T, heads, size]`, or else None."""
    kind = query.device.type
    if kind not in DEVICES:
        return None
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype
    heads = tuple((each.shape[1], each.shape[3]) for each in (query, key, value))
    if not _works(query.device, dtype, heads):
        return None
    return _run(query.to(dtype), key.to(dtype), value.to(dtype), seams, window, scale)


def _run(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, seams: Seams, window: int | None, scale: float | None
) -> torch.Tensor:
    from torch.nn.attention.varlen import varlen_attn

    offsets = torch.tensor(seams, dtype=torch.int32).to(query.device, non_blocking=True)
    longest = max(sizes_of(seams))
    output = varlen_attn(
        query[0].transpose(0, 1),
        key[0].transpose(0, 1),
        value[0].transpose(0, 1),
        offsets,
        offsets,
        longest,
        longest,
        scale=scale,
        window_size=(-1 if window is None or longest <= window else window - 1, 0),
        enable_gqa=query.shape[1] != key.shape[1],
    )
    assert isinstance(output, torch.Tensor)
    return output[None]


@cache
def _works(device: torch.device, dtype: torch.dtype, heads: Heads) -> bool:
    """Found by trying, since it depends on torch's version, the card, the dtype and the size of a head."""
    # Hooks of our own keep the trial's tensors from gradient checkpointing, which counts those that a layer saves.
    apart = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach)
    try:
        with torch.inference_mode(False), torch.enable_grad(), apart:
            for window in None, _TRIAL_WINDOW:
                _compare_with_sdpa(device, dtype, heads, window)
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        logging.getLogger("packplan").info("Attention runs for each sample, as torch's varlen_attn fails: %s", error)
        return False
    return True


def _compare_with_sdpa(device: torch.device, dtype: torch.dtype, heads: Heads, window: int | None) -> None:
    """Gradients too, as the backward pass is a kernel of its own."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.arange(_TRIAL_SEAMS[-1], device=device)
    query, key, value = inputs = [
        torch.randn(1, count, len(tokens), size, generator=generator).to(device, dtype).requires_grad_()
        for count, size in heads
    ]
    behind, second = tokens[:, None] - tokens, tokens >= _TRIAL_SEAMS[1]
    mask = (second[:, None] == second) & (behind >= 0) & (behind < (window or len(tokens)))
    scale = 0.5 * query.shape[-1] ** -0.5
    found = _run(query, key, value, _TRIAL_SEAMS, window, scale).transpose(1, 2)
    expected = functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    outer = torch.randn(expected.shape, generator=generator).to(expected)
    ours, sdpas = ([each, *torch.autograd.grad(each, inputs, outer)] for each in (found, expected))
    torch.testing.assert_close(ours, sdpas, atol=_TRIAL_TOLERANCE, rtol=_TRIAL_TOLERANCE)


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
        return attend(module, query, key, value, rule.whole if rule else mask, **kwargs)
    for calls in _watchers:
        calls.append(kwargs)
    kwargs = {name: given for name, given in kwargs.items() if name not in _ABOUT_THE_ROW}
    is_plain = is_sdpa and not kwargs.get("dropout") and all(kwargs.get(name) is None for name in _NOT_IN_VARLEN)
    if rule and is_plain and all(rule.causal):
        output = attend_varlen(query, key, value, seams, rule.window, kwargs.get("scaling"))
        if output is not None:
            return output, None
    parts = zip(*(each.split(sizes_of(seams), dim=2) for each in (query, key, value)), strict=True)
    masks = _masks_of_samples(mask, seams, is_sdpa)
    if rule and is_sdpa:
        kwargs["is_causal"] = True  # It counts only for the samples that get no mask.
    outputs = [attend(module, *part, own_mask, **kwargs)[0] for part, own_mask in zip(parts, masks, strict=True)]
    return torch.cat(outputs, dim=1), None


def _masks_of_samples(mask: torch.Tensor | None, seams: Seams, is_sdpa: bool) -> Iterator[torch.Tensor | None]:
    for number, (start, stop) in enumerate(pairwise(seams)):
        if not isinstance(mask, LazyMask):
            yield None if mask is None else mask[..., start:stop, start:stop]
        elif is_sdpa and mask.rule.causal[number] and stop - start <= (mask.rule.window or stop):
            yield None
        else:
            yield mask.rule.block(start, stop)
