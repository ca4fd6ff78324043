"""torch's variable-length attention kernel, where it runs and agrees with sdpa."""

import logging
from functools import cache

import torch
from torch.nn import functional

from packing.train.masks import Seams, sizes_of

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
