"""PreferenceTrainer: a PackTrainer for pairs of a chosen and a rejected answer, or rows labelled good or bad."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packing.collate import unpack
from packing.collate.groups import sequences_of
from packing.core.checks import check_choice, check_positive
from packing.core.digests import digest
from packing.loader.ranks import from_all_ranks
from packing.samples import Batch
from packing.train import models
from packing.train.attention import use_packed_attention
from packing.train.collator import check_data
from packing.train.head import not_learning, score
from packing.train.isolation import check_model
from packing.train.loss import balancing_loss, model_inputs, targets_of
from packing.train.models import Model
from packing.train.preference_losses import (
    LOSSES,
    WITHOUT_REFERENCE,
    ComparingCollator,
    LossFunction,
    Scores,
    kto,
    margins,
    reward,
    sums_by_sequence,
)
from packing.train.trainer import PackTrainer, transformers

REFERENCE_FILE = "reference.npz"


class PreferenceTrainer(PackTrainer):
    """Each sample counts the same, however it is packed. Dropout is switched off. Other arguments are PackTrainer's.

    It logs `accuracy` and `margin` beside the loss, for each source too.

    Args:
        loss: "dpo", "ipo", "simpo" or "orpo" for pairs, "kto" for labelled rows, "reward" for a model with a score
            head, or a function from `Scores` to one loss for each sample.
        beta: The loss's own: for DPO, how close the model is held to the reference.
        reference: A model to compare with, in place of this one as training starts or without its adapter. Its
            log-probabilities are computed before the first step and kept in each checkpoint, and then it is let go.
    """

    _FIGURES = ("loss", "accuracy", "margin")

    def __init__(
        self,
        *args: Any,
        loss: str | LossFunction = "dpo",
        beta: float = 0.1,
        reference: Model | None = None,
        **options: Any,
    ) -> None:
        self._loss = loss if callable(loss) else LOSSES[check_choice("loss", loss, tuple(LOSSES))]
        self._beta = check_positive("beta", beta)
        super().__init__(*args, **options)
        self._is_reward_model = models.score_head(models.unwrapped(self.model)) is not None
        self._needs_reference = self._loss not in WITHOUT_REFERENCE and not self._is_reward_model
        self._check_loss_suits(reference)
        self.data_collator = self._comparing_collator(named=not callable(loss))
        self._known: dict[int, float] = {}  # The reference's log-probabilities, by each sequence's key.
        self._reference = reference if reference is None else self._checked_reference(reference)
        self._has_adapter = reference is None and hasattr(self.model, "disable_adapter")
        self._is_model_the_reference = reference is None  # Until it has learnt something.
        self._reference_digest = _digest_of(reference or self.model) if reference or not self._is_sharded else ""
        self._divergence = torch.zeros(())
        self.add_callback(_AtTheStart(self._before_the_first_step))

    def compute_loss(
        self, model: torch.nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        compared, device = inputs["compared"], self.args.device
        divergence = self._divergence if model.training else self._divergence_in(model, [inputs])
        reference = self._reference_for(model, inputs)
        policy, outputs = self._scores_of(model, inputs)
        kept = {name: values.to(device) for name, values in compared.kept.items()}
        scores = Scores(policy, reference, compared.tokens.to(device), kept, self._beta, divergence.to(device))
        losses = self._loss(scores) if len(policy) else policy[:, 0]
        if getattr(losses, "shape", None) != (len(policy),):
            raise ValueError(f"the loss function must return one loss for each of the batch's {len(policy)} samples.")
        leads = margins(self._loss, scores) * (1 if self._is_reward_model else self._beta)
        self._means.add(compared.sources, losses, (leads > 0).to(losses), leads)
        samples = max(len(losses), 1) if num_items_in_batch is None else num_items_in_batch.clamp(min=1) / self._ranks
        loss = (losses.sum() + len(losses) * balancing_loss(model, outputs, device)) / samples
        return (loss, {"scores": policy}) if return_outputs else loss

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, count = super().get_batch_samples(*args, **kwargs)
        self._divergence = self._divergence_in(self.model_wrapped, batches)
        return batches, count

    def _weight_of(self, batch: Batch) -> Tensor:
        return torch.tensor(float(len(batch["compared"].places)))

    def _scores_of(self, model: Model, batch: Batch) -> tuple[Tensor, object]:
        """`[samples, sequences]`, and the model's outputs."""
        inputs = {key: value for key, value in model_inputs(batch).items() if key != "compared"}
        if self._is_reward_model:
            by_sequence, outputs = _rewards(model, inputs, batch)
        else:
            logprobs, _, outputs = score(model, inputs, targets_of(batch))
            by_sequence = sums_by_sequence(logprobs, batch)
        return by_sequence.to(self.args.device)[batch["compared"].places], outputs

    def _divergence_in(self, model: Model, batches: list[Batch]) -> Tensor:
        """KTO's estimate, over a whole step: how much likelier than the reference the model finds others' answers."""
        if not (batches and self._needs_reference and batches[0]["compared"].mismatched):
            return torch.zeros(())
        ratios = []
        for batch in batches:
            other = self._prepare_inputs(batch["compared"].mismatched)
            with not_learning(model), self.compute_loss_context_manager():
                ratios += (self._scores_of(model, other)[0] - self._reference_for(model, other)).flatten().tolist()
        every = [ratio for own in from_all_ranks(ratios) for ratio in own]
        return torch.tensor(every or [0.0]).mean().clamp(min=0)

    def _reference_for(self, model: Model, batch: Batch) -> Tensor:
        compared = batch["compared"]
        if not self._needs_reference:
            return torch.zeros(compared.places.shape, device=self.args.device)
        is_missing = not all(key in self._known for key in compared.keys)
        if self._reference is not None or self._is_model_the_reference:
            if any(from_all_ranks(is_missing)):  # A sharded model runs on all ranks or on none.
                for found in from_all_ranks(self._ask_the_reference(model, batch)):
                    self._known |= {key: value for key, value in found.items() if key not in self._known}
        elif is_missing:
            raise ValueError(
                "the reference's log-probabilities were kept for other samples than these, and the model is no longer "
                "the reference. Give a new PreferenceTrainer reference=(the model that the run started from)."
            )
        values = [self._known[key] for key in compared.keys]
        return torch.tensor(values, device=self.args.device).view(compared.places.shape)

    def _ask_the_reference(self, model: Model, batch: Batch) -> dict[int, float]:
        model = model if self._reference is None else self._reference.to(self.args.device)
        as_it_was = self.model.disable_adapter() if self._has_adapter else nullcontext()
        with as_it_was, not_learning(model), self.accelerator.autocast(), self.compute_loss_context_manager():
            return dict(zip(batch["compared"].keys, self._scores_of(model, batch)[0].flatten().tolist(), strict=True))

    def _before_the_first_step(self) -> None:
        for module in self.model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
            elif isinstance(getattr(module, "attention_dropout", None), float):
                module.attention_dropout = 0.0
        if self._needs_reference and not self._has_adapter:
            self._learn_the_reference(self.state.global_step)

    def _learn_the_reference(self, first_step: int) -> None:
        """Only an unsharded model can be asked again on a resume, so a sharded one goes past `max_steps`."""
        passes, steps = self.args.gradient_accumulation_steps, self.args.max_steps
        stop = steps * passes if steps > 0 and not self._is_sharded else None
        loaders: list[Iterable[Batch]] = [islice(self.get_train_dataloader(), first_step * passes, stop)]
        loaders += map(self.get_test_dataloader, self._evaluated)
        for batch in (batch for loader in loaders for batch in loader):
            for each in filter(None, (batch, batch["compared"].mismatched)):
                self._reference_for(self.model_wrapped, self._prepare_inputs(each))
        if self._reference is not None:
            self._reference.to("cpu")
        self._reference, self._is_model_the_reference = None, False

    def _save_with_model(self, folder: Path) -> None:
        super()._save_with_model(folder)
        if self._is_checkpoint and self._known and not self._has_adapter:
            keys, values = np.fromiter(self._known, np.uint64), np.fromiter(self._known.values(), np.float32)
            np.savez(folder / REFERENCE_FILE, keys=keys, values=values, model=self._reference_digest)

    def _resume(self, checkpoint: Path) -> None:
        """The model has not yet got the checkpoint's weights. If it has the reference's, it can speak for new data."""
        super()._resume(checkpoint)
        if not self._needs_reference or self._has_adapter:
            return
        was_digest = None
        if (checkpoint / REFERENCE_FILE).is_file():
            with np.load(checkpoint / REFERENCE_FILE) as saved:
                self._known = dict(zip(saved["keys"].tolist(), saved["values"].tolist(), strict=True))
                was_digest = str(saved["model"])
        if self._is_model_the_reference and not self._is_sharded and was_digest == self._reference_digest:
            self._learn_the_reference(0)
        self._is_model_the_reference = False
        if self._reference is None:
            self._reference_digest = was_digest or ""

    def _check_loss_suits(self, reference: Model | None) -> None:
        inner = models.unwrapped(self.model)
        if self._is_reward_model and (inner.config.num_labels != 1 or self._loss in set(LOSSES.values()) - {reward}):
            raise ValueError(f'{type(inner).__name__} gives scores; load it with num_labels=1, and set loss="reward".')
        if self._loss is reward and not self._is_reward_model:
            raise ValueError(
                f'loss="reward" needs a score head, and {type(inner).__name__} has none; load it with '
                "AutoModelForSequenceClassification and num_labels=1."
            )
        if reference is not None and not self._needs_reference:
            raise ValueError(f"the loss {self._loss.__name__!r} has no reference; leave reference out.")

    def _comparing_collator(self, *, named: bool) -> ComparingCollator:
        if not hasattr(self._probed, "plan"):
            raise ValueError("PreferenceTrainer needs a train_dataset or eval_dataset that is a MixedPackedDataloader.")
        first = self._probed[0]
        width = (1 if self._loss is kto else 2) if named else len(sequences_of(first[0]))
        sources = self._probed.datasets if width == 1 else ()
        collator = ComparingCollator(
            self._pack_collator, self._loss, width, sources, self._probed.plan.settings.max_length
        )
        collator([first])  # Data of the wrong kind is refused now.
        return collator

    def _checked_reference(self, reference: Model) -> Model:
        check_data(reference, self._datasets)
        with self.accelerator.autocast():
            if self._packed_attention:
                use_packed_attention(reference.to(self.args.device))
            if self._check_isolation:
                check_model(reference.to(self.args.device), self._pack_collator, self._probed, own_loss=False)
        return reference


class _AtTheStart(transformers.TrainerCallback):  # type: ignore[name-defined]
    """By then the model is wrapped, which a sharded one must be to run."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self._function()


def _rewards(model: Model, inputs: Batch, batch: Batch) -> tuple[Tensor, object]:
    """Each sequence's score at its last token that is no padding, where the model takes it from a sequence alone."""
    inner, scores = models.unwrapped(model), []
    with inner.score.register_forward_hook(lambda _module, _inputs, output: scores.append(output)):
        outputs = model(**inputs)
    padding, found = models.text_config(inner).pad_token_id, []
    for ids, values in zip(unpack(batch["input_ids"], batch), unpack(scores[-1], batch), strict=True):
        found.append(values[-1 if padding is None else int((ids != padding).cumsum(0).argmax()), 0])
    # DDP and FSDP learn of the backward pass from the model's output, so it has to run through that too.
    return torch.stack(found).float() + outputs.logits[..., :0].sum(), outputs


def _digest_of(model: Model) -> str:
    """Of the start of each weight, which any training changes."""
    starts = (weight.detach().flatten()[:64] for weight in model.parameters() if not weight.is_meta)
    return digest(None, *(start.float().cpu().numpy() for start in starts))
