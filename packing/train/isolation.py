"""Checks that a model keeps the samples of a pack apart. Some architectures ignore the boundaries."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from packing.collate.collator import Collator
from packing.collate.unpacking import unpack
from packing.samples import IGNORE_INDEX, Batch, Sample
from packing.train import models, probes
from packing.train.layers_by_sample import is_by_sample
from packing.train.loss import targets_and_weights, weighted_loss
from packing.train.models import Model
from packing.train.probes import Collate, Packs, Probes, dataset_probes, length_of, made_up_probes

# Relative to the largest gradient. A masked-out path gives exactly 0, in any precision.
_NO_GRADIENT = 1e-7
_SWAPS, _SWAPPED_TOKENS, _TRUNK_TOKENS = 3, 6, 12
# A mixture of experts rounds a token's values by its place among those of its expert. Relative to the largest logit.
_EXPERTS_ROUNDING = 1e-5
ONE_SAMPLE_A_PACK = "plan with max_samples=1, which gives each sample a forward pass of its own"


class NotIsolated(ValueError):
    """The model is sound on one sample, and not on a pack."""

    def __init__(self, message: str, finding: str = "") -> None:
        super().__init__(message)
        self.finding = finding


def check_isolation(
    model: torch.nn.Module,
    collator: Collate | None = None,
    *,
    dataset: Packs | None = None,
    samples: Sequence[Sample] | None = None,
    tolerance: float | None = None,
) -> float:
    """Raises ValueError unless a transformers model computes on a pack what it does on the samples one by one.

    A sample's logits must be close to those that it has alone, and not move at all when its neighbours change. The
    model's own loss must be that of the targets. Its mode, weights and gradients are left as they were.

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
    """`check_isolation`. Only hybrids need `gradients`, and the model's `own_loss` may go unused."""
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
        collator = collator.for_probes()
    runner, own_loss = models.runnable(model), own_loss and models.score_head(inner) is None
    if getattr(collator, "single_samples", False) and not samples:  # Nothing is packed, so only the loss can be wrong.
        if own_loss:
            with probes.without_dropout(model):
                _check_loss(runner, probes.packed_batch(runner, collator, packs["text"][:1]))
        return 0.0
    _check_lengths(inner, dataset)
    _check_adapters(runner)
    shares = isinstance(collator, Collator) and getattr(collator, "sharing", None) is not None
    trial = _Trial(runner, inner, collator.without_sharing() if isinstance(collator, Collator) else collator)
    with probes.without_dropout(model):
        difference = max(trial.compare(what, row, tolerance) for what, row in packs.items())
        for what, row in packs.items():
            trial.check_future_is_unseen(what, row)
        what, row = next(iter(packs.items()))
        trial.check_neighbours_are_unseen(what, row)
        if gradients and models.mixers(inner) and not models.is_sharded(model):
            trial.check_gradients(what, row)
        if own_loss:
            for row in packs.values():
                _check_loss(runner, probes.packed_batch(runner, trial.collator, row))
        if shares:
            difference = max(difference, _Trial(runner, inner, collator).check_trees(packs, tolerance))
    return difference


@dataclasses.dataclass
class _Trial:
    """Every rank runs the model equally often, whatever it finds, as a sharded model needs."""

    model: Model
    inner: Model
    collator: Collate

    @torch.no_grad()
    def compare(self, what: str, samples: list[Sample], tolerance: float | None) -> float:
        alone = probes.logits_alone(self.model, self.collator, samples)
        batch = probes.packed_batch(self.model, self.collator, samples)
        try:
            logits = probes.logits_of(self.model, batch)
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:  # It ran on each sample alone, so the pack is the cause.
            raise self._refusal(what, f"it fails with {type(error).__name__}: {str(error).rstrip('.')}") from error
        difference = probes.gap(logits, batch, alone)
        tolerance = probes.tolerance_for(self.model, logits) if tolerance is None else tolerance
        if not difference <= tolerance:
            found = f"by {difference:.2g} of the largest (tolerance {tolerance:g})"
            raise self._refusal(what, f"their logits differ from those of the samples alone {found}")
        return difference

    def check_neighbours_are_unseen(self, what: str, samples: list[Sample]) -> None:
        """Two other samples, one before these and one after them, change places."""
        moved = []
        for seed in range(1, _SWAPS + 1):
            one, other = (self._like(samples[0], ids) for ids in self._made_up(_SWAPPED_TOKENS, seed))
            moved.append(self._moves([one, *samples, other], [other, *samples, one], slice(1, len(samples) + 1)))
        if all(moved):
            raise self._refusal(what, "their logits change with the tokens of the sample before them")

    def check_future_is_unseen(self, what: str, samples: list[Sample]) -> None:
        """Text after an image gets two endings, from the middle of where the image's mask would be if misplaced."""
        batch = probes.packed_batch(self.model, self.collator, samples[:1])
        types = [batch[key][0].cpu() for key in batch.keys() & {"token_type_ids", "mm_token_type_ids"}]
        if not types or not len(marked := np.flatnonzero(types[0])) or not models.two_way_key(self.inner):
            return
        cut, moved = int(np.median(marked)) + 1, []
        for seed in range(1, _SWAPS + 1):
            ids = self._made_up(length_of(samples[0]), seed)
            one, other = (self._like(samples[0], torch.cat([ids[0][:cut], each[cut:]])) for each in ids)
            moved.append(self._moves([samples[0], one, other], [samples[0], other, one], slice(1, 2), cut))
        if all(moved):
            raise self._refusal(what, "the text sees its own future")

    def check_gradients(self, what: str, samples: list[Sample]) -> None:
        """A recurrence's backward pass is a kernel of its own, which has to keep the boundaries too."""
        batch = probes.packed_batch(self.model, self.collator, samples)
        start = int(batch["cu_seq_lens_q"][len(samples) - 1])
        with torch.enable_grad(), _captured_output(self.model.get_input_embeddings()) as embedded:
            last = probes.logits_of(self.model, batch)[start:].float().logsumexp(dim=-1).sum()
        (gradient,) = torch.autograd.grad(last, embedded[0])
        if (gradient[0, :start].abs() > _NO_GRADIENT * gradient.abs().max()).any():
            raise self._refusal(what, "gradients flow from one to another")

    def check_trees(self, packs: Probes, tolerance: float | None) -> float:
        """On text that branches twice, and on each sample with media beside a twin that ends otherwise."""
        trunk, first = self._made_up(_TRUNK_TOKENS, 0)
        twig = torch.cat([trunk[:9], first])
        branches = [trunk, twig, torch.cat([twig[:-4], trunk[:3]]), twig[:14]]
        text = next(iter(packs.values()))[0]
        trees = {"text": [self._like(text, ids) for ids in (first, *branches)]}
        for what, (before, sample, *_) in packs.items():
            if probes.kinds_in(sample):
                ids = np.append(probes.ids_of(sample)[:-1], trunk[0])
                trees[what] = [before, sample, {**sample, "input_ids": ids, "labels": None}]
        try:
            difference = max(self.compare(what, row, tolerance) for what, row in trees.items())
            moved = []
            for seed in range(1, _SWAPS + 1):
                one, other = (self._like(text, torch.cat([trunk, ids])) for ids in self._made_up(_SWAPPED_TOKENS, seed))
                middle = self._like(text, torch.cat([trunk, first]))
                moved.append(self._moves([one, middle, other], [other, middle, one], slice(1, 2)))
            if all(moved):
                raise self._refusal("text", "one branch sees another")
        except NotIsolated as error:
            raise ValueError(
                f"{type(self.inner).__name__} cannot train on shared prefixes: {error.finding}. It "
                "needs sdpa or eager attention, switched by use_packed_attention; otherwise leave out share_prefixes."
            ) from error
        return difference

    def _made_up(self, length: int, seed: int) -> list[torch.Tensor]:
        return [sample["input_ids"] for sample in probes.made_up_text(self.inner, (length, length), seed)]

    def _like(self, sample: Sample, ids: torch.Tensor) -> Sample:
        """Text that can be collated beside the sample."""
        text = {"input_ids": ids, "labels": torch.full_like(ids, IGNORE_INDEX)}
        has_axes = np.ndim(sample.get("position_ids", ())) == 3
        return text | ({"position_ids": torch.arange(len(ids)).expand(3, 1, -1)} if has_axes else {})

    @torch.no_grad()
    def _moves(self, pack: list[Sample], swapped: list[Sample], watched: slice, tokens: int | None = None) -> bool:
        """Whether the watched samples' logits differ between the two packs. This shows in any precision.

        Both hold the same tokens, so that experts get as many, and quantized layers the same scales.
        """
        found = []
        for samples in pack, swapped:
            batch = probes.packed_batch(self.model, self.collator, samples)
            parts = unpack(probes.logits_of(self.model, batch)[None], batch)
            found.append(torch.cat(parts[watched])[:tokens].float())
        has_experts = any("expert" in name for name, _ in self.inner.named_parameters())
        return bool((found[0] - found[1]).abs().max() > has_experts * _EXPERTS_ROUNDING * found[0].abs().max())

    def _refusal(self, what: str, finding: str) -> NotIsolated:
        return NotIsolated(
            f"{type(self.inner).__name__} does not keep packed samples apart: on a pack of {what}, {finding}. "
            f"{self._remedy(what)} {ONE_SAMPLE_A_PACK}, or train on padded batches.",
            finding,
        )

    def _remedy(self, what: str) -> str:
        if models.mixers(self.inner):
            return (
                "Its convolution or recurrent layers carry their state from one sample into the next. Call "
                "use_packed_attention(model) first, which runs them for each sample, or install their GPU kernels "
                "(causal-conv1d, with mamba-ssm or flash-linear-attention). Otherwise"
            )
        if models.rope_owner(self.inner) and getattr(self.collator, "rope_index", None) is None:
            return "It needs rope_index, which PackCollator.for_model(model, dataset) sets. Otherwise"
        if not models.can_switch_attention(self.inner):
            return "Its attention or its positions ignore where samples start. Instead"
        cause = "It misplaces the mask of an image. " if models.two_way_key(self.inner) and what != "text" else ""
        if models.text_config(self.inner)._attn_implementation in ("sdpa", "eager"):
            return f"{cause}Call use_packed_attention(model) first; if that declines,"
        return f"{cause}Instead"


def _check_lengths(model: Model, dataset: Packs | None) -> None:
    """What the short probes cannot show."""
    if (plan := getattr(dataset, "plan", None)) is None:
        return
    name, longest = type(model).__name__, models.longest_exact_row(model)
    if longest is not None and plan.settings.max_length > longest:
        raise NotIsolated(
            f"{name} scales attention by a token's place in the row once that passes {longest:,}, so "
            f"later samples of a pack would differ. Plan with max_length={longest} or less, or {ONE_SAMPLE_A_PACK}."
        )
    for rope, length in models.rescaling_ropes(model).items():
        if plan.settings.share_prefixes and plan.tokens.max() > length:
            raise ValueError(
                f"{name} changes its rotary frequencies in sequences of over {length:,} tokens, which then have no "
                f"prefix in common with others. Plan with max_length={length}, or without share_prefixes."
            )
        if not is_by_sample(rope) and plan.tokens.max() > length:
            raise NotIsolated(
                f"{name} chooses its rotary frequencies by the longest sequence of a row, so a sample of over "
                f"{length:,} tokens would change all others in its pack. Call use_packed_attention(model) first."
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


@torch.no_grad()
def _check_loss(model: Model, batch: Batch) -> None:
    name = type(models.unwrapped(model)).__name__
    try:
        outputs = model(**batch)
    except ValueError as error:
        raise ValueError(f"{name} has a loss of its own, and it fails with: {error} Train with PackTrainer.") from error
    # A mixture of experts may add a balancing term to its loss.
    if getattr(outputs, "aux_loss", None) is not None or not targets_and_weights(batch)[1].any():
        return
    own, expected = float(outputs.loss), float(weighted_loss(outputs.logits, batch))
    # Both come from the same logits, so the model's precision does not loosen this.
    tolerance = max(probes.FULL_PRECISION_TOLERANCE, 2 * torch.finfo(outputs.loss.dtype).eps)
    if not abs(own - expected) <= tolerance * max(expected, 1):
        raise ValueError(
            f"{name} gives a loss of {own:.4g} where the batch's targets give {expected:.4g}; it may shift the labels "
            "a second time, or not at all. Train with PackTrainer, or compute the loss with "
            "weighted_loss(outputs.logits, batch)."
        )
