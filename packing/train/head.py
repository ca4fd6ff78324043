"""Runs a language model for its targets' log-probabilities alone, so that a pack's logits never exist.

The model's own `forward` is called, with whatever DDP, FSDP or PEFT has put around it. Only the head's is replaced,
by one that picks the positions with a target and works through them a few at a time.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from packing.samples import Batch
from packing.train import models, probes
from packing.train.models import Model

_ROWS_AT_ONCE = 256
_TINY, _HUGE = 2.0**-20, 2.0**30  # Logits that show a model's scale and its cap.
_TOLERANCE = 0.03  # Of the largest logit. It allows for bfloat16; the scale and the cap are checked exactly.


class Targets(NamedTuple):
    """One entry for each target of a batch."""

    positions: Tensor  # Of the token that predicts it, in the flattened rows that the model gets.
    ids: Tensor
    weights: Tensor


class Scored(NamedTuple):
    logprobs: Tensor  # Of each target, in float32 or better.
    total: Tensor  # Their weighted sum.
    outputs: Any  # The model's.


def score(model: Model, inputs: Batch, targets: Targets, *, total_only: bool = False) -> Scored:
    """`outputs` has no real logits. With `total_only` no gradient flows through `logprobs`, which saves time."""
    head = models.unwrapped(model).get_output_embeddings()
    if head is not None and head not in _LEAN_HEADS:
        _LEAN_HEADS[head] = _try_lean_head(models.runnable(model), head)
    if head is None or (lean := _LEAN_HEADS[head]) is None:
        return score_by_logits(model, inputs, targets)
    return lean.run(model, head, inputs, targets, total_only)


def score_by_logits(model: Model, inputs: Batch, targets: Targets) -> Scored:
    outputs = model(**inputs)
    logprobs = logprobs_in(outputs.logits, targets)
    return Scored(logprobs, _weighted_sum(logprobs, targets.weights), outputs)


def logprobs_in(logits: Tensor, targets: Targets) -> Tensor:
    return _picked(logits.flatten(0, -2)[targets.positions.to(logits.device)], targets.ids)


@contextmanager
def not_learning(model: Model) -> Iterator[None]:
    """For a forward pass in the middle of a training step."""
    try:
        with probes.without_dropout(model), torch.no_grad():
            yield
    finally:
        torch.clear_autocast_cache()  # In older torch it would hand on copies of the weights that have no gradient.


@dataclass(frozen=True)
class _Squash:
    """What a model does to its head's output: it may scale it, and then cap it softly."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return torch.tanh(logits * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits * self.scale

    def slope(self, squashed: Tensor) -> Tensor | float:
        return self.scale if self.cap is None else (1 - (squashed / self.cap).square()) * self.scale


class _LeanHead:
    """Stands in for a head's `forward`. It is the same object at every step, so torch.compile need not start anew."""

    def __init__(self, squash: _Squash) -> None:
        self.squash = squash
        self._job: Any = None
        self._results: list[tuple[Tensor, Tensor]] = []

    def run(self, model: Model, head: torch.nn.Module, inputs: Batch, targets: Targets, total_only: bool) -> Scored:
        is_linear = getattr(head.forward, "__func__", None) is torch.nn.Linear.forward
        self._job = head if is_linear else None, head.forward, targets, total_only
        try:
            with _forward_replaced(head, self):
                outputs = model(**inputs)
            ((logprobs, total),) = self._results
        finally:
            self._job, self._results = None, []
        # DDP and FSDP learn of the backward pass from the model's output, so it has to run through that too.
        nothing = outputs.logits[..., :0].sum().to(total)
        return Scored(logprobs.detach() if total_only else logprobs + nothing, total + nothing, outputs)

    @torch.compiler.disable
    def __call__(self, hidden: Tensor) -> Tensor:
        linear, forward, targets, total_only = self._job
        positions, ids, weights = (each.to(hidden.device) for each in targets)
        rows = hidden.flatten(0, -2)[positions]
        if linear is not None and type(linear.weight) in (torch.nn.Parameter, Tensor):
            known = weights if total_only and torch.is_grad_enabled() else None
            logprobs, total = _Linear.apply(rows, linear.weight, linear.bias, ids, weights, self.squash, known)
        else:  # An adapter, quantized weights or a subclass: its own code runs, and again in the backward pass.
            parts = zip(rows.split(_ROWS_AT_ONCE), ids.split(_ROWS_AT_ONCE), strict=True)
            logprobs = torch.cat([checkpoint(self._through, forward, *part, use_reentrant=False) for part in parts])
            total = _weighted_sum(logprobs, weights)
        self._results.append((logprobs, total))
        return total.view(1, 1, 1) * 0

    def _through(self, forward: Callable[[Tensor], Tensor], rows: Tensor, ids: Tensor) -> Tensor:
        return _picked(self.squash(_precise(forward(rows))), ids)


_LEAN_HEADS: WeakKeyDictionary[torch.nn.Module, _LeanHead | None] = WeakKeyDictionary()


class _Linear(torch.autograd.Function):
    """A plain head. Where the targets' weights are all that matters, the gradients are taken in the forward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        ids: Tensor,
        weights: Tensor,
        squash: _Squash,
        known: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        kind = rows.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else rows.dtype
        ctx.options = squash, dtype, ctx.needs_input_grad[:3]
        ctx.save_for_backward(rows, weight, bias, ids, weights)
        logprobs, gradients = _in_chunks(rows, weight, bias, ids, known, *ctx.options)
        ctx.gradients = None if known is None else gradients
        return logprobs, _weighted_sum(logprobs, weights)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_logprobs: Tensor, of_total: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.gradients is None:
            rows, weight, bias, ids, weights = ctx.saved_tensors
            gradients = _in_chunks(rows, weight, bias, ids, of_logprobs + of_total * weights, *ctx.options)[1]
        else:  # Scaled in place, as one is as large as the head. A second backward pass computes them again.
            gradients, ctx.gradients = [each if each is None else each.mul_(of_total) for each in ctx.gradients], None
        return *gradients, None, None, None, None


def _in_chunks(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ids: Tensor,
    factors: Tensor | None,
    squash: _Squash,
    dtype: torch.dtype,
    wanted: tuple[bool, ...],
) -> tuple[Tensor, list[Tensor | None]]:
    """The log-probabilities and, given `factors`, the `wanted` gradients of their sum under those.

    Products are taken in `dtype`, and sums in float32 or better.
    """
    precise = torch.promote_types(dtype, torch.float32)
    to_rows, to_weight, to_bias = gradients = [
        torch.zeros_like(each, dtype=precise) if each is not None and needed and factors is not None else None
        for each, needed in zip((rows, weight, bias), wanted, strict=True)
    ]
    rows, weight, logprobs = rows.to(dtype), weight.to(dtype), rows.new_empty(len(rows), dtype=precise)
    room = rows.new_empty(min(len(rows), _ROWS_AT_ONCE), len(weight))  # Asking for new memory each time is slow.
    precise_room = room.to(precise)
    with torch.autocast(rows.device.type, enabled=False):
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            count, wanted_ids = len(rows[part]), ids[part, None]
            logits = precise_room[:count].copy_(torch.mm(rows[part], weight.T, out=room[:count]))
            logits = squash(logits if bias is None else logits.add_(bias))
            slope = 1.0 if factors is None else squash.slope(logits)
            picked = logits.sub_(logits.amax(dim=1, keepdim=True)).gather(1, wanted_ids)
            sums = logits.exp_().sum(dim=1, keepdim=True)
            logprobs[part] = (picked - sums.log())[:, 0]
            if factors is None:
                continue
            to_logits = logits.scatter_add_(1, wanted_ids, -sums).mul_(-factors[part, None] / sums * slope)
            if to_bias is not None:
                to_bias += to_logits.sum(dim=0)
            to_logits = room[:count].copy_(to_logits)
            if to_rows is not None:
                to_rows[part] = to_logits @ weight
            if to_weight is not None and dtype == precise:
                to_weight.addmm_(to_logits.T, rows[part])
            elif to_weight is not None:
                to_weight += to_logits.T @ rows[part]
    return logprobs, gradients


def _try_lean_head(model: Model, head: torch.nn.Module) -> _LeanHead | None:
    """Compares with the model's own logits on a few made-up tokens. Every rank does this at its first batch."""
    inner = models.unwrapped(model)
    ids = probes.made_up_text(inner, (8,))[0]["input_ids"].to(probes.device_of(model))
    inputs = {"input_ids": ids[None], "use_cache": False}
    targets = Targets(torch.arange(len(ids) - 1), ids[1:], torch.ones(len(ids) - 1))
    try:
        with not_learning(model):
            lean, own = _LeanHead(_squash_of(model, head, inputs)), score_by_logits(model, inputs, targets)
            gap = (lean.run(model, head, inputs, targets, False).logprobs.cpu() - own.logprobs.cpu()).abs().max()
        if gap <= _TOLERANCE * max(float(own.outputs.logits.abs().max()), 1):
            return lean
        reason = f"its loss would differ by {gap:.2g}"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Whatever a model makes of another head, it can go on with its own.
        reason = str(error).rstrip(".")
    warnings.warn(
        f"{type(inner).__name__} computes the logits of whole packs, which takes more time and memory: {reason}.",
        stacklevel=4,
    )
    return None


def _squash_of(model: Model, head: torch.nn.Module, inputs: Batch) -> _Squash:
    """Has the head give known logits, and sees what the model makes of them. Each config has other names for that."""
    given, forward = [], head.forward

    def known_logits(hidden: Tensor) -> Tensor:
        real = forward(hidden)
        given.append(torch.linspace(-40, 40, real.numel(), device=real.device).view(real.shape))
        given[-1].view(-1)[:2] = torch.tensor([_TINY, _HUGE])
        torch.set_grad_enabled(True)  # So that any weights after the head show.
        return given[-1].clone()

    with torch.no_grad(), _forward_replaced(head, known_logits):
        logits = model(**inputs).logits
    if len(given) != 1 or not given[0].shape == logits.shape == (*inputs["input_ids"].shape, logits.shape[-1]):
        raise ValueError("its logits do not come from one call of its head")
    of_tiny, of_huge = logits.flatten()[:2].tolist()
    squash = _Squash(of_tiny / _TINY, None if of_huge / _HUGE > of_tiny / _TINY / 2 else of_huge)
    if logits.requires_grad or not torch.allclose(squash(given[0]).to(logits), logits, rtol=1e-4, atol=1e-5):
        raise ValueError("it does more to its head's output than scale and cap it")
    return squash


@contextmanager
def _forward_replaced(module: Any, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Its hooks still run, and with them FSDP's and DeepSpeed's gathering of its weights."""
    own, module.forward = vars(module).get("forward"), forward
    try:
        yield
    finally:
        del module.forward
        if own is not None:
            module.forward = own


def _picked(logits: Tensor, ids: Tensor) -> Tensor:
    return _precise(logits).log_softmax(dim=1).gather(1, ids.to(logits.device)[:, None])[:, 0]


def _precise(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _weighted_sum(logprobs: Tensor, weights: Tensor) -> Tensor:
    return (logprobs * weights.to(logprobs.device)).sum()
