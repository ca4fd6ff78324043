"""Preference losses, each a few lines over sequences' log-probabilities, and what they need to know of a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.functional import logsigmoid

from packing.collate import Collator, unpack
from packing.collate.groups import pack_sources, sequences_of
from packing.collate.media import MEDIA_KEYS
from packing.loader.user_datasets import Indexable
from packing.samples import IGNORE_INDEX, Batch, Pack, Sample
from packing.train.loss import at_labels, targets_of
from packing.train.probes import Collate, ids_of

_SIMPO_MARGIN = 0.5


@dataclass(frozen=True)
class Scores:
    """What a loss function is given. It returns one loss for each sample.

    The first three are `[samples, sequences]`: a pair's chosen and rejected answer, or a labelled row's only one.
    """

    policy: Tensor  # The answers' log-probabilities, or a reward model's scores.
    reference: Tensor  # The reference's, or 0 for a loss that has none.
    tokens: Tensor  # How many targets each answer has.
    kept: dict[str, Tensor]  # The samples' numbers, such as `margin` or `label`; NaN for a sample without.
    beta: float
    divergence: Tensor  # For single rows, KTO's estimate of how far the policy is from the reference.

    @property
    def ratios(self) -> Tensor:
        return self.policy - self.reference


def _lead(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]


def dpo(scores: Scores) -> Tensor:
    return -logsigmoid(scores.beta * _lead(scores.ratios))


def ipo(scores: Scores) -> Tensor:
    return (_lead(scores.ratios / scores.tokens) - 1 / (2 * scores.beta)).square()


def simpo(scores: Scores) -> Tensor:
    return -logsigmoid(scores.beta * _lead(scores.policy / scores.tokens) - _SIMPO_MARGIN)


def orpo(scores: Scores) -> Tensor:
    means = (scores.policy / scores.tokens).clamp(max=-1e-7)  # A certain answer's odds would be infinite.
    return -means[:, 0] - scores.beta * logsigmoid(_lead(means - torch.log(-torch.expm1(means))))


def kto(scores: Scores) -> Tensor:
    return torch.sigmoid(-scores.beta * _signed(scores, scores.ratios[:, 0] - scores.divergence))


def reward(scores: Scores) -> Tensor:
    margin = scores.kept["margin"].nan_to_num() if "margin" in scores.kept else 0
    return -logsigmoid(_lead(scores.policy) - margin)


LossFunction = Callable[[Scores], Tensor]
LOSSES: dict[str, LossFunction] = {each.__name__: each for each in (dpo, ipo, simpo, orpo, kto, reward)}
WITHOUT_REFERENCE = (simpo, orpo, reward)


def _signed(scores: Scores, values: Tensor) -> Tensor:
    return torch.where(scores.kept["label"] > 0, values, -values) if "label" in scores.kept else values


def margins(loss: LossFunction, scores: Scores) -> Tensor:
    """By how much each sample is ranked as it should be, in the rewards that the loss implies."""
    rewards = scores.ratios / scores.tokens if loss in (simpo, orpo) else scores.ratios
    return _signed(scores, rewards[:, 0] - scores.divergence) if rewards.shape[1] == 1 else _lead(rewards)


@dataclass(frozen=True)
class Compared:
    """A batch's samples. A stand-in has no target, and is not among them."""

    places: Tensor  # `[samples, sequences]`: the number of each sequence in the batch.
    tokens: Tensor
    keys: list[int]  # For each of those sequences, a digest of all that decides its log-probability.
    sources: Tensor
    kept: dict[str, Tensor]
    mismatched: Batch | None = None  # For single rows: each one's prompt with another's answer.


@dataclass(frozen=True)
class ComparingCollator:
    """Adds to a batch its `Compared`, under "compared"."""

    collator: Collate
    loss: LossFunction
    width: int  # Sequences in a sample.
    answers: Sequence[Indexable]  # The sources from which a row's mismatched answer is drawn.
    max_length: int

    def __call__(self, packs: Sequence[Sequence[Sample]]) -> Batch:
        samples = [sample for pack in packs for sample in pack]
        sources = torch.tensor([source for pack in packs for source in pack_sources(pack)])
        batch = self._described(self.collator(packs), samples, sources)
        if self.width == 1:
            collator = self.collator
            if isinstance(collator, Collator):
                collator = replace(collator, width=None, max_samples=None, keep=())
            others = Pack(map(self._mismatched, samples), sources.tolist())
            mismatched = self._described(collator([others]), others, sources)
            batch["compared"] = replace(batch["compared"], mismatched=mismatched)
        return batch

    def _described(self, batch: Batch, samples: list[Sample], sources: Tensor) -> Batch:
        self._check(batch, samples)
        places = torch.arange(len(samples) * self.width).view(-1, self.width)
        tokens = sums_by_sequence(targets_of(batch).weights, batch)[places]
        real = tokens.sum(dim=1).nonzero()[:, 0].tolist()
        names = {name for sample in samples for name, value in sample.items() if _is_number(value)}
        kept = {name: torch.tensor([_number(samples[n].get(name)) for n in real]) for name in names}
        keys = [_key(sequence) for n in real for sequence in sequences_of(samples[n])]
        return batch | {"compared": Compared(places[real], tokens[real].clamp(min=1), keys, sources[real], kept)}

    def _check(self, batch: Batch, samples: list[Sample]) -> None:
        if odd := {len(sequences_of(sample)) for sample in samples} - {self.width}:
            raise ValueError(
                f"the loss takes samples of {self.width} sequence{'s' * (self.width > 1)}, and one has {min(odd)}. For "
                'pairs, give every source `task: preference`; for labelled rows, use loss="kto" and `keep: [label]`.'
            )
        if self.loss is kto and not all(_is_number(sample.get("label")) for sample in samples):
            raise ValueError("a row has no `label` to say whether its answer is good; give its source `keep: [label]`.")
        if "loss_weights" in batch:
            raise ValueError(
                "the batch has loss weights, and every sample counts the same here. Leave loss_weighting out, and "
                "`ignore` the rows' weights."
            )

    def _mismatched(self, sample: Sample) -> Sample:
        """The other row follows from this one's content, so it is the same however they are packed."""
        key, start = _key(sample), _last_answer(sample).start
        source = self.answers[key % len(self.answers)]
        index = key // len(self.answers) % len(source)
        other = source[index] if _key(source[index]) != key else source[(index + 1) % len(source)]
        answer = ids_of(other)[_last_answer(other)][: max(self.max_length - start, 1)]
        ids = np.concatenate([ids_of(sample)[:start], answer])
        shared = {name: value for name, value in sample.items() if name in MEDIA_KEYS or _is_number(value)}
        return shared | {"input_ids": ids, "loss_mask": np.arange(len(ids)) >= start}


def sums_by_sequence(values: Tensor, batch: Batch) -> Tensor:
    """Of one value for each target."""
    return torch.stack([each.sum() for each in unpack(at_labels(values, batch), batch)])


def _is_number(value: object) -> bool:
    return isinstance(value, Real | np.bool_) or (isinstance(value, Tensor | np.ndarray) and value.ndim == 0)


def _number(value: Any) -> float:
    return float(value) if _is_number(value) else torch.nan


def _is_target(sequence: Sample) -> np.ndarray:
    found = np.ones(len(ids_of(sequence)), bool)
    for name, none in ("labels", IGNORE_INDEX), ("loss_mask", 0):
        if sequence.get(name) is not None:
            found &= np.asarray(sequence[name]).reshape(-1) != none
    return found


def _last_answer(sequence: Sample) -> slice:
    """The last run of targets. A stand-in's is empty, at its end."""
    edges = np.flatnonzero(np.diff(_is_target(sequence), prepend=False, append=False)).tolist()
    return slice(*edges[-2:] or [len(ids_of(sequence))] * 2)


def _key(sequence: Sample) -> int:
    found = xxhash.xxh3_64(ids_of(sequence).astype(np.int64).tobytes() + _is_target(sequence).tobytes())
    for name in sorted(MEDIA_KEYS):
        for part in () if sequence.get(name) is None else sequence[name]:
            found.update(torch.as_tensor(part).float().numpy().tobytes())
    return found.intdigest()
