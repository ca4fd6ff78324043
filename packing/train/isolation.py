"""Checks that a model keeps the samples of a pack apart. Some architectures ignore the boundaries."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from packing.collate.pack_collator import PackCollator
from packing.train.loss import targets_and_weights, weighted_loss

_LENGTHS = (7, 12, 5)
# Relative to the largest logit. Rounding alone stays well below these.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 1e-1}
_FULL_PRECISION_TOLERANCE = 1e-4
# Relative to the largest gradient. A masked-out path gives exactly 0, in any precision.
_NO_GRADIENT = 1e-7
_ADVICE = (
    "Try PackCollator(rope_index=model.model.get_rope_index) for a model that has that method, seq_idx=True for one "
    "with a recurrent state, block_mask=True, or another attn_implementation. If none passes, train this model on "
    "padded batches."
)


def check_isolation(
    model: torch.nn.Module,
    collator: Callable[..., Any] | None = None,
    *,
    samples: Sequence[Mapping[str, Any]] | None = None,
    tolerance: float | None = None,
) -> float:
    """Raises ValueError unless a transformers model computes on a pack what it does on the samples one by one.

    Three things are compared: the logits, whether any gradient flows between samples, and the model's own loss.
    The model's mode, weights and gradients are left as they were.

    Args:
        model: A causal language model, on the device and with the attention implementation that it will train with.
        collator: The `PackCollator` or `InputProcessor` that it will train with. By default `PackCollator()`.
        samples: Two or more samples of one pack, to check with images or real text. By default random tokens.
        tolerance: The largest difference allowed, relative to the largest logit. By default it suits the dtype.

    Returns:
        The largest difference found in the logits, relative to the largest logit.
    """
    collator = collator or PackCollator()
    if getattr(collator, "framework", "transformers") != "transformers":
        raise ValueError("check_isolation runs transformers models; give a collator with framework='transformers'.")
    embeddings: Any = model.get_input_embeddings()  # type: ignore[operator]
    samples = _random_samples(model, len(embeddings.weight)) if samples is None else list(samples)
    if len(samples) < 2:
        raise ValueError(f"samples has {len(samples)} entries; give at least two, or nothing could leak.")
    if tolerance is None:
        tolerance = _TOLERANCES.get(embeddings.weight.dtype, _FULL_PRECISION_TOLERANCE)

    def on_device(batch: Mapping[str, Any]) -> dict[str, Any]:
        device = embeddings.weight.device
        return {key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()}

    batch = on_device(collator([samples]))
    starts = batch["cu_seq_lens_q"].tolist()[: len(samples)]
    with _evaluating(model):
        with torch.enable_grad(), _captured_output(embeddings) as embedded:
            packed = model(**batch)
            leak = _gradient_before(starts[-1], packed.logits, embedded)
        with torch.no_grad():
            alone = [model(**on_device(_alone(collator, sample))).logits[0].float() for sample in samples]
    logits = packed.logits.detach()
    lengths = [torch.as_tensor(sample["input_ids"]).numel() for sample in samples]
    gaps = [(logits[0, at : at + n] - own[:n]).abs().max() for at, n, own in zip(starts, lengths, alone, strict=True)]
    difference = float(torch.stack(gaps).max() / max(own.abs().max() for own in alone))
    name = type(model).__name__
    if not difference <= tolerance:
        raise ValueError(
            f"{name} does not keep packed samples apart: their logits differ from those of the samples alone by "
            f"{difference:.2g} of the largest (tolerance {tolerance:g}). {_ADVICE}"
        )
    if leak:
        raise ValueError(f"{name} does not keep packed samples apart: gradients flow from one to another. {_ADVICE}")
    _check_loss(name, packed, batch)
    return difference


def _random_samples(model: Any, vocabulary: int) -> list[Mapping[str, Any]]:
    config = getattr(model, "config", None)
    settings = config.to_dict() if config is not None else {}
    special = {
        value for key, value in settings.items() if key.endswith(("token_id", "token_index")) and isinstance(value, int)
    }
    ordinary = torch.tensor([token for token in range(min(vocabulary, 1000)) if token not in special])
    generator = torch.Generator().manual_seed(0)
    return [{"input_ids": ordinary[torch.randint(len(ordinary), (n,), generator=generator)]} for n in _LENGTHS]


def _alone(collator: Callable[..., Any], sample: Mapping[str, Any]) -> dict[str, Any]:
    """One sample with nothing said of boundaries, so that the model goes by its own positions and mask."""
    boundaries = {"attention_mask", "position_ids", "seq_idx", "labels", "shift_labels"}
    return {
        key: value
        for key, value in collator([[sample]]).items()
        if key not in boundaries and not key.startswith(("cu_seq_lens_", "max_length_"))
    }


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def _captured_output(module: torch.nn.Module) -> Iterator[list[torch.Tensor]]:
    captured: list[torch.Tensor] = []

    def capture(_module: torch.nn.Module, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        captured.append(output.detach().requires_grad_())
        return captured[-1].clone()  # Some models change the embeddings in place.

    handle = module.register_forward_hook(capture)
    try:
        yield captured
    finally:
        handle.remove()


def _gradient_before(start: int, logits: torch.Tensor, embedded: list[torch.Tensor]) -> bool:
    """Whether logits from `start` on depend on earlier tokens."""
    rows = [each for each in embedded if each.shape[:2] == logits.shape[:2]]
    if not rows:
        raise ValueError("the model did not call its input embeddings on the row, so isolation cannot be checked.")
    (gradient,) = torch.autograd.grad(logits[0, start:].float().logsumexp(dim=-1).sum(), rows[0])
    return bool(gradient[0, :start].abs().max() > _NO_GRADIENT * gradient.abs().max())


def _check_loss(name: str, outputs: Any, batch: Mapping[str, Any]) -> None:
    unweighted = {key: value for key, value in batch.items() if key != "loss_weights"}
    # A mixture of experts may add a balancing term to its loss.
    if getattr(outputs, "aux_loss", None) is not None or not targets_and_weights(unweighted)[1].any():
        return
    own, expected = float(outputs.loss.detach()), float(weighted_loss(outputs.logits.detach(), unweighted))
    # Both come from the same logits, so the model's precision does not loosen this.
    tolerance = max(_FULL_PRECISION_TOLERANCE, 2 * torch.finfo(outputs.loss.dtype).eps)
    if not abs(own - expected) <= tolerance * max(expected, 1):
        raise ValueError(
            f"{name} gives a loss of {own:.4g} where the batch's targets give {expected:.4g}; it may shift the labels "
            "a second time, or not at all. Compute the loss with weighted_loss(outputs.logits, batch)."
        )
