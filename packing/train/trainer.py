"""PackTrainer: a transformers Trainer that follows a plan."""

import copy
import dataclasses
import json
from pathlib import Path
from typing import Any

import torch

from packing.collate import Collator
from packing.core.imports import require
from packing.loader.batch_sampler import check_balancing
from packing.loader.ranks import together
from packing.loader.resume import ResumeState, check_between_balanced_steps, check_same_plan
from packing.loader.stand_ins import FilledPacks
from packing.plan import StepShape
from packing.samples import IGNORE_INDEX
from packing.train import models
from packing.train.arguments import check_rows_stay_whole, following_the_plan, passes_in_step
from packing.train.attention import use_packed_attention
from packing.train.collator import PackCollator, check_data, has_single_samples, unchecked_collator
from packing.train.isolation import check_model
from packing.train.loss import LOSS_KEYS, SourceLosses, targets_and_weights, token_losses, weighted_mean

transformers = require("transformers", "PackTrainer")
Trainer: Any = transformers.Trainer

STATE_FILE = "packplan.json"
_TOLD_TO_DEEPSPEED = ("per_device_train_batch_size", "gradient_accumulation_steps")


class PackTrainer(Trainer):
    """Trains on each pack of a plan once, in order, on a model that it has checked. Other arguments are Trainer's.

    It applies loss weights, logs the loss of each source, and resumes only on data that starts with the same packs.

    Args:
        data_collator: By default the dataset's `collate_fn`, or else `PackCollator.for_model`. A plain `PackCollator`
            gives its options to that. Any other collator is used as it is.
        train_dataset: A `MixedPackedDataloader`.
        eval_dataset: One too, or a list of packs, or a dict of those.
        global_batch_size: Packs in an optimizer step, over all ranks. It sets `gradient_accumulation_steps`.
        packed_attention: Whether to call `use_packed_attention`.
        check_isolation: Whether to check, before the first step, that the model keeps samples apart.
        allow_changed_data: Resumes at the same position although the packs before it have changed.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *others: Any,
        global_batch_size: int | None = None,
        packed_attention: bool = True,
        check_isolation: bool = True,
        allow_changed_data: bool = False,
        **options: Any,
    ) -> None:
        if train_dataset is not None and not hasattr(train_dataset, "plan"):
            raise ValueError(
                f"train_dataset is a {type(train_dataset).__name__}, which has no plan; give a MixedPackedDataloader, "
                "such as MixedPackedDataloader([samples], epochs=[1], max_length=4096)."
            )
        if options.pop("compute_loss_func", None) is not None:
            raise ValueError("PackTrainer has a loss function of its own; subclass it and override compute_loss.")
        given = args or transformers.TrainingArguments("tmp_trainer")
        args = following_the_plan(given)
        parts = model, args, data_collator, train_dataset, eval_dataset, *others
        super().__init__(*parts, compute_loss_func=self._loss, **options)
        self._ranks = args.world_size // self.get_tp_size()
        if global_batch_size is not None:
            self._accumulate(passes_in_step(global_batch_size, self._ranks, args.per_device_train_batch_size))
        if given.deepspeed and any(getattr(args, name) != getattr(given, name) for name in _TOLD_TO_DEEPSPEED):
            told = " and ".join(f"{name}={getattr(args, name)}" for name in _TOLD_TO_DEEPSPEED)
            raise ValueError(f"DeepSpeed has read other batch sizes already; give TrainingArguments {told}.")
        self._packed_attention, self._check_isolation = packed_attention, check_isolation
        self._allow_changed_data, self._shift = allow_changed_data, 0
        self._training_losses = self._losses = SourceLosses(getattr(train_dataset, "source_names", []))
        evaluated = eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]
        self._datasets = [dataset for dataset in (train_dataset, *evaluated) if dataset is not None]
        self._probed = self._datasets[0] if self._datasets else None
        self.data_collator = self._collator(data_collator or getattr(self._probed, "collate_fn", None))
        check_data(self.model, self._datasets)
        self._checked_model: Any = None
        # A sharded model can run only once Trainer has wrapped it, so that is checked just before its first batch.
        self._is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled or models.is_sharded(self.model)
        if not self._is_sharded and self.place_model_on_device:
            self._check_model()

    def create_accelerator_and_postprocess(self) -> None:
        check_rows_stay_whole(self.args.parallelism_config)
        super().create_accelerator_and_postprocess()
        check_rows_stay_whole(getattr(self.accelerator, "parallelism_config", None))  # The launcher may set one.

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self.train_dataset is None:
            raise ValueError("there is nothing to train on; give PackTrainer a train_dataset.")
        plan, size = self.train_dataset.plan, self._step_size()
        check_balancing(plan, StepShape.checked(size, self._ranks, self.args.per_device_train_batch_size))
        with together(self.args.world_size > 1) as ranks:
            check_same_plan(ranks, plan)
            if resume_from_checkpoint is True:
                resume_from_checkpoint = transformers.trainer_utils.get_last_checkpoint(self.args.output_dir) or True
            is_path = not isinstance(resume_from_checkpoint, bool | None)
            self._shift = self._shift_after(Path(resume_from_checkpoint)) if is_path else 0
        if self.args.max_steps > (steps := -(-(len(plan) + self._shift) // size)):
            raise ValueError(
                f"max_steps is {self.args.max_steps:,}, and the plan lasts {steps:,} steps of {size} packs; "
                "raise the plan's epochs, or lower max_steps."
            )
        self._training_losses = self._losses = SourceLosses(self.train_dataset.source_names)
        self._forget_evaluation()
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def compute_loss(self, model: torch.nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        # Trainer keeps `labels` from the model and hands it to the loss function, so the weights ride along in it.
        for_loss = {key: value for key, value in inputs.items() if key in LOSS_KEYS}
        for_model = {key: value for key, value in inputs.items() if key not in LOSS_KEYS}
        return super().compute_loss(model, for_model | {"labels": for_loss}, *args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        # With persistent workers, Trainer keeps its first loader for any dataset that has no name.
        kept = getattr(self, "_eval_dataloaders", {})
        if "eval" in kept and kept["eval"].dataset.packs is not (eval_dataset or self.eval_dataset):
            del kept["eval"]
        return super().get_eval_dataloader(eval_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        packs, key = dataloader.dataset.packs, f"{metric_key_prefix}_loss"
        self._losses = losses = SourceLosses(getattr(packs, "source_names", []))
        try:
            output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        finally:
            self._losses = self._training_losses
        # Trainer's own is a mean of the packs' means, which changes with max_length and the number of ranks.
        output.metrics.update(losses.take(key))
        return output._replace(num_samples=len(packs))

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and "learning_rate" in logs:  # Trainer's own entry, which every rank logs.
            logs.update(self._training_losses.take("loss") | logs)
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, *args, **kwargs)
        if self.args.should_save and self.train_dataset is not None:
            plan = self.train_dataset.plan
            consumed = max(min(self.state.global_step * self._step_size() - self._shift, len(plan)), 0)
            folder = Path(output_dir or self.args.output_dir)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_FILE).write_text(json.dumps(ResumeState.of(plan, consumed).as_json()))

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        self._check_model()
        is_own_loss = type(self).compute_loss is PackTrainer.compute_loss
        if is_own_loss and "sample_index" in inputs and (inputs["sample_index"].diff() == 0).any():
            raise ValueError(
                "a sample has several sequences, as a preference pair does, and this loss would teach the model all "
                "of them, the rejected too. Subclass the trainer and override compute_loss, with sequence_logprobs."
            )
        return super()._prepare_inputs(inputs)

    def _get_num_items_in_batch(self, batch_samples: list[dict[str, Any]], device: torch.device) -> Any:
        tokens = super()._get_num_items_in_batch(batch_samples, device)
        if tokens is None:
            return None
        pairs = map(targets_and_weights, batch_samples)
        sums = torch.stack([torch.stack([w.sum(), (targets != IGNORE_INDEX).float().sum()]) for targets, w in pairs])
        totals = self.accelerator.reduce(sums.sum(dim=0).to(device), "sum")
        # Scaling Trainer's count by the mean weight keeps its corrections for ranks that share a batch.
        return tokens * totals[0] / totals[1].clamp(min=1)

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, *args: Any, **kwargs: Any) -> Any:
        if not any(dataset is checked for checked in self._datasets):
            check_data(self.model, [dataset])
        filled = FilledPacks(dataset, self._ranks * batch_size, self._shift if kwargs.get("is_training") else 0)
        return super()._get_dataloader(filled, description, batch_size, *args, **kwargs)

    def _forget_evaluation(self) -> None:
        """`evaluate` marks the model as prepared. Training would then go without DDP, and each rank its own way."""
        is_plain = self.model_wrapped is self.model and not (self.is_fsdp_enabled or self.is_deepspeed_enabled)
        if is_plain and self.args.world_size > 1 and getattr(self.model, "_is_accelerate_prepared", False):
            self.model._is_accelerate_prepared = False
            self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)

    def _step_size(self) -> int:
        return self._ranks * self.args.per_device_train_batch_size * self.args.gradient_accumulation_steps

    def _accumulate(self, passes: int) -> None:
        if self.args.gradient_accumulation_steps not in (1, passes):
            raise ValueError(
                f"global_batch_size asks for {passes} forward passes a step, and gradient_accumulation_steps is "
                f"{self.args.gradient_accumulation_steps}; give only one of the two."
            )
        self.args.gradient_accumulation_steps = passes

    def _collator(self, given: Any) -> Any:
        if given is None or type(given) in (Collator, PackCollator):
            fields = dataclasses.fields(Collator) if given else ()
            chosen = {
                each.name: getattr(given, each.name) for each in fields if getattr(given, each.name) != each.default
            }
            one_pack = self.args.per_device_train_batch_size == self.args.per_device_eval_batch_size == 1
            alone = one_pack and all(map(has_single_samples, self._datasets)) and bool(self._datasets)
            return unchecked_collator(self.model, self._probed, **chosen | {"source_ids": True}, single_samples=alone)
        if isinstance(given, Collator):
            given = copy.copy(given)
            given.source_ids = True
        return given

    def _check_model(self) -> None:
        if self._checked_model is self.model:  # With `model_init`, each run has a new one.
            return
        with self.accelerator.autocast():
            if self._packed_attention and not getattr(self.data_collator, "single_samples", False):
                use_packed_attention(self.model)
            if self._check_isolation:
                check_model(
                    self.model, self.data_collator, self._probed, gradients=not self._is_sharded, own_loss=False
                )
        self._checked_model = self.model

    def _loss(self, outputs: Any, batch: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        targets, weights = targets_and_weights(batch)
        losses = token_losses(outputs.logits, targets)
        self._losses.add(losses, targets, batch)
        loss = weighted_mean(losses, weights, num_items_in_batch)
        if (balancing := getattr(outputs, "aux_loss", None)) is not None and num_items_in_batch:
            # A mixture of experts' term, for which each batch counts by its share of the step.
            share = (weights.sum().to(loss.device) / num_items_in_batch).to(loss.device)
            loss = loss + models.balancing_weight(models.unwrapped(self.model)) * share * balancing.to(loss.device)
        return loss

    def _shift_after(self, checkpoint: Path) -> int:
        """Refuses a checkpoint that was trained on other packs. Gives the shift for `FilledPacks`."""
        plan, size = self.train_dataset.plan, self._step_size()
        if not (checkpoint / "trainer_state.json").is_file():
            raise ValueError(f"{checkpoint} has no trainer_state.json; give a checkpoint folder that a Trainer saved.")
        skipped = json.loads((checkpoint / "trainer_state.json").read_text())["global_step"] * size
        if not (checkpoint / STATE_FILE).is_file():
            if self._allow_changed_data:
                return 0
            raise ValueError(
                f"{checkpoint} has no {STATE_FILE}, so nothing says which data it was trained on. If that is this "
                "plan, at this batch size, set allow_changed_data=True."
            )
        state = ResumeState.from_json(json.loads((checkpoint / STATE_FILE).read_text()))
        state.check(plan, self.train_dataset.datasets, self._allow_changed_data)
        check_between_balanced_steps(plan, state.consumed_packs, size)
        return skipped - state.consumed_packs
