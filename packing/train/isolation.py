"""Checks that a model keeps the samples of a pack apart. Some architectures ignore the boundaries."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from packing.collate.collator import Collator
from packing.samples import Batch, Sample
from packing.train import models, probes
from packing.train.loss import targets_and_weights, weighted_loss
from packing.train.models import Model
from packing.train.probes import Collate, Packs, Probes, dataset_probes, length_of, made_up_probes

# Relative to the largest gradient. A masked-out path gives exactly 0, in any precision.
_NO_GRADIENT = 1e-7
ONE_SAMPLE_A_PACK = "plan with max_samples=1, which gives each sample a forward pass of its own"


class NotIsolated(ValueError):
    """The model is sound on one sample, and not on a pack."""


def check_isolation(
    model: torch.nn.Module,
    collator: Collate | None = None,
    *,
    dataset: Packs | None = None,
    samples: Sequence[Sample] | None = None,
    tolerance: float | None = None,
) -> float:
    """Raises ValueError unless a transformers model computes on a pack what it does on the samples one by one.

    Three things are compared: the logits, whether any gradient flows between samples, and the model's own loss.
    The model's mode, weights and gradients are left as they were.

    Args:
        model: A causal language model, on the device and with the attention implementation that it will train with.
        collator: The `PackCollator` or `InputProcessor` that it will train with. By default `PackCollator()`.
        dataset: The packs that it will train on. Short samples are taken from it: text alone, and images before and
            after text. By default tokens are made up.
        samples: Two or more samples of one pack, in place of `dataset`.
        tolerance: The largest difference allowed, relative to the largest logit. By default it suits the dtype.

    Returns:
        The largest difference found in the logits, relative to the largest logit.
    """
    if samples is not None and dataset is not None:
        raise ValueError("both dataset and samples are given, and one would be ignored; leave one out.")
    if samples is not None and len(samples) < 2:
        raise ValueError(f"samples has {len(samples)} entries; give at least two, or nothing could leak.")
    return check_model(model, collator or Collator(), dataset, samples=samples, tolerance=tolerance)


def check_model(
    model: torch.nn.Module,
    collator: Collate,
    dataset: Packs,
    *,
    samples: Sequence[Sample] | None = None,
    tolerance: float | None = None,
    gradients: bool = True,
    own_loss: bool = True,
) -> float:
    """`check_isolation`, less the gradients for a sharded model, and less the model's loss where that goes unused."""
    if getattr(collator, "framework", "transformers") != "transformers":
        raise ValueError("check_isolation runs transformers models; give a collator with framework='transformers'.")
    inner = models.unwrapped(model)
    models.check_is_language_model(inner)
    packs: Probes = {"the samples given": list(samples)} if samples else {}
    packs = packs or (made_up_probes(inner) if dataset is None else dataset_probes(inner, dataset))
    for kind in (kind for row in packs.values() for sample in row for kind in probes.kinds_in(sample)):
        if not models.takes(inner, kind.model_input):
            raise ValueError(
                f"the samples have {kind.field}, which {type(inner).__name__} would ignore; load a model that takes "
                f"{kind.model_input}, such as a vision-language model with AutoModelForImageTextToText."
            )
    if isinstance(collator, Collator):
        collator = collator.for_probes(own_samples=bool(samples))
    runner = models.runnable(model)
    if getattr(collator, "single_samples", False) and not samples:  # Nothing is packed, so only the loss can be wrong.
        if own_loss:
            batch = probes.packed_batch(runner, collator, packs["text"][:1])
            with probes.evaluating(model), torch.no_grad():
                _check_loss(type(inner).__name__, runner(**batch), batch)
        return 0.0
    _check_row_length(inner, dataset)
    _check_adapters(runner)
    trial = _Trial(runner, inner, collator, probes.tolerance_for(runner) if tolerance is None else tolerance)
    with probes.evaluating(model):
        return max(trial.run(what, row, gradients=gradients, own_loss=own_loss) for what, row in packs.items())


@dataclasses.dataclass
class _Trial:
    model: Model
    inner: Model
    collator: Collate
    tolerance: float

    def run(self, what: str, samples: list[Sample], *, gradients: bool, own_loss: bool) -> float:
        alone = probes.logits_alone(self.model, self.collator, samples)
        batch = probes.packed_batch(self.model, self.collator, samples)
        with torch.set_grad_enabled(gradients), _captured_output(self.model.get_input_embeddings()) as embedded:
            try:
                packed = self.model(**batch)
            except torch.cuda.OutOfMemoryError:
                raise
            except Exception as error:  # It ran on each sample alone, so the pack is the cause.
                raise self._refusal(what, f"it fails with {type(error).__name__}: {str(error).rstrip('.')}") from error
        difference = probes.gap(packed.logits, batch, alone)
        if not difference <= self.tolerance:
            found = f"by {difference:.2g} of the largest (tolerance {self.tolerance:g})"
            raise self._refusal(what, f"their logits differ from those of the samples alone {found}")
        if gradients and (leak := _leak(samples, batch, packed.logits, embedded)):
            raise self._refusal(what, leak)
        if own_loss:
            _check_loss(type(self.inner).__name__, packed, batch)
        return difference

    def _refusal(self, what: str, finding: str) -> NotIsolated:
        return NotIsolated(
            f"{type(self.inner).__name__} does not keep packed samples apart: on a pack of {what}, {finding}. "
            f"{self._remedy(what)} {ONE_SAMPLE_A_PACK}, or train on padded batches."
        )

    def _remedy(self, what: str) -> str:
        if models.has_recurrent_state(self.inner):
            return (
                "Its convolution or recurrent layers carry their state from one sample into the next. Most can reset "
                "it, given seq_idx=True and their GPU kernels (causal-conv1d, with mamba-ssm or "
                "flash-linear-attention). Otherwise"
            )
        if models.rope_owner(self.inner) and getattr(self.collator, "rope_index", None) is None:
            return "It needs rope_index, which PackCollator.for_model(model, dataset) sets. Otherwise"
        if not models.can_switch_attention(self.inner):
            return "Its attention or its positions ignore where samples start. Instead"
        cause = "It misplaces the mask of an image. " if models.two_way_key(self.inner) and what != "text" else ""
        if models.text_config(self.inner)._attn_implementation in ("sdpa", "eager"):
            return f"{cause}Call use_packed_attention(model) first; if that declines,"
        return f"{cause}Instead"


def _check_row_length(model: Model, dataset: Packs) -> None:
    longest, plan = models.longest_exact_row(model), getattr(dataset, "plan", None)
    if longest is not None and plan is not None and plan.settings.max_length > longest:
        raise NotIsolated(
            f"{type(model).__name__} scales attention by a token's place in the row once that passes {longest:,}, so "
            f"later samples of a pack would differ. Plan with max_length={longest} or less, or {ONE_SAMPLE_A_PACK}."
        )


def _check_adapters(model: Model) -> None:
    """A new adapter adds nothing to the logits, so no comparison would show this."""
    if any(getattr(each, "alora_invocation_tokens", None) for each in getattr(model, "peft_config", {}).values()):
        raise NotIsolated(
            "activated LoRA adapts only what follows the last invocation in a row, so it would miss the other samples "
            f"of a pack. Use plain LoRA, or {ONE_SAMPLE_A_PACK}."
        )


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


@torch.enable_grad()
def _leak(samples: list[Sample], batch: Batch, logits: torch.Tensor, embedded: list[torch.Tensor]) -> str:
    """What the last sample depends on and should not. Unlike the logits, this shows in any precision."""
    rows = [each for each in embedded if each.shape[:2] == logits.shape[:2]]
    if not rows:
        raise ValueError("the model did not call its input embeddings on the row, so isolation cannot be checked.")
    start = int(batch["cu_seq_lens_q"][len(samples) - 1])
    stop = start + length_of(samples[-1])
    # Text after an image is cut in the middle of where the image's mask would be if it were misplaced.
    types = next((batch[key][0].cpu() for key in batch.keys() & {"token_type_ids", "mm_token_type_ids"}), None)
    marked: Any = [] if types is None or types[start:stop].any() else np.flatnonzero(types[: length_of(samples[0])])
    cut = min(start + int(np.median(marked)) + 1, stop) if len(marked) else stop
    (gradient,) = torch.autograd.grad(logits[0, start:cut].float().logsumexp(dim=-1).sum(), rows[0])
    flows = gradient[0].flatten(1).abs().amax(dim=1) > _NO_GRADIENT * gradient.abs().max()
    if flows[:start].any():
        return "gradients flow from one to another"
    return "the text sees its own future" if flows[cut:stop].any() else ""


def _check_loss(name: str, outputs: Any, batch: Batch) -> None:
    # A mixture of experts may add a balancing term to its loss.
    if getattr(outputs, "aux_loss", None) is not None or not targets_and_weights(batch)[1].any():
        return
    own, expected = float(outputs.loss.detach()), float(weighted_loss(outputs.logits.detach(), batch))
    # Both come from the same logits, so the model's precision does not loosen this.
    tolerance = max(probes.FULL_PRECISION_TOLERANCE, 2 * torch.finfo(outputs.loss.dtype).eps)
    if not abs(own - expected) <= tolerance * max(expected, 1):
        raise ValueError(
            f"{name} gives a loss of {own:.4g} where the batch's targets give {expected:.4g}; it may shift the labels "
            "a second time, or not at all. Train with PackTrainer, or compute the loss with "
            "weighted_loss(outputs.logits, batch)."
        )
