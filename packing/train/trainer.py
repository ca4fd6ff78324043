"""PackTrainer: a transformers Trainer that follows a plan."""

import copy
import dataclasses
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from packing.collate import Collator
from packing.collate.media import MEDIA_KEYS
from packing.core.imports import require
from packing.loader.batch_sampler import check_balancing
from packing.loader.processing import Processing
from packing.loader.ranks import together
from packing.loader.resume import ResumeState, check_between_balanced_steps, check_same_plan
from packing.loader.stand_ins import FilledPacks
from packing.plan import StepShape
from packing.samples import IGNORE_INDEX, Batch, is_group
from packing.train import models
from packing.train.arguments import check_rows_stay_whole, following_the_plan, passes_in_step, tell_deepspeed
from packing.train.attention import use_packed_attention
from packing.train.collator import PackCollator, check_data, has_single_samples, unchecked_collator
from packing.train.data_checks import check_collator, check_held_out, evaluation_digest
from packing.train.head import score, score_by_logits
from packing.train.isolation import check_model
from packing.train.loss import SourceMeans, loss_of, model_inputs, targets_and_weights, targets_of, weighted_loss
from packing.train.saving import MasterWeights, add_stop_tokens, has_bfloat16, save_stop_tokens

transformers = require("transformers", "PackTrainer")
Trainer: Any = transformers.Trainer

STATE_FILE = "packplan.json"


class PackTrainer(Trainer):
    """Trains on each pack of a plan once, in order, on a model that it has checked. Other arguments are Trainer's.

    It applies loss weights, logs the loss of each source, and resumes only on data that starts with the same packs.

    Args:
        data_collator: By default the dataset's `collate_fn`, or else `PackCollator.for_model`. A plain `PackCollator`
            gives its options to that. Any other collator is used as it is.
        train_dataset: A `MixedPackedDataloader`.
        eval_dataset: One too, or a list of packs, or a dict of those.
        processing_class: By default the dataset's. One that is given is saved with the template that the data used.
        global_batch_size: Packs in an optimizer step, over all ranks. It sets `gradient_accumulation_steps`.
        packed_attention: Whether to call `use_packed_attention`.
        check_isolation: Whether to check, before the first step, that the model keeps samples apart.
        allow_changed_data: Resumes at the same position although the packs before it have changed.
        float32_weights: Trains the weights of a 16-bit model in float32, and saves them as they were loaded.
    """

    _FIGURES: tuple[str, ...] = ("loss",)

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *others: Any,
        global_batch_size: int | None = None,
        packed_attention: bool = True,
        check_isolation: bool = True,
        allow_changed_data: bool = False,
        float32_weights: bool = True,
        **options: Any,
    ) -> None:
        if train_dataset is not None and not hasattr(train_dataset, "plan"):
            raise ValueError(
                f"train_dataset is a {type(train_dataset).__name__}, which has no plan; give a MixedPackedDataloader, "
                "such as MixedPackedDataloader([samples], epochs=[1], max_length=4096)."
            )
        if options.pop("compute_loss_func", None) is not None:
            raise ValueError("PackTrainer has a loss function of its own; subclass it and override compute_loss.")
        evaluated = eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]
        self._evaluated = [dataset for dataset in evaluated if dataset is not None]
        self._datasets = self._evaluated if train_dataset is None else [train_dataset, *self._evaluated]
        self._probed: Any = self._datasets[0] if self._datasets else None
        check_held_out(train_dataset, self._evaluated)
        self._stop_tokens: list[int] = []
        if train_dataset is not None:
            processing = Processing(train_dataset.datasets, train_dataset.source_names)
            processing_class, self._stop_tokens = processing.to_save(processing_class), processing.stop_token_ids
        given = args or transformers.TrainingArguments("tmp_trainer")
        args = following_the_plan(given)
        is_lowered = args.per_device_train_batch_size != given.per_device_train_batch_size
        self._is_eight_read_as_one = is_lowered and global_batch_size is None
        told = given if given.deepspeed else copy.copy(args)
        parts = model, args, data_collator, train_dataset, eval_dataset, processing_class, *others
        # Having any loss function tells Trainer that the loss is a share of the step's already.
        super().__init__(*parts, compute_loss_func=weighted_loss, **options)
        self._ranks = args.world_size // self.get_tp_size()
        if global_batch_size is not None:
            self._accumulate(passes_in_step(global_batch_size, self._ranks, args.per_device_train_batch_size))
        if self.is_deepspeed_enabled:
            tell_deepspeed(self.accelerator.state.deepspeed_plugin.hf_ds_config, told, args)
        self._packed_attention, self._check_isolation = packed_attention, check_isolation
        self._allow_changed_data, self._float32_weights = allow_changed_data, float32_weights
        self._shift, self._is_best_comparable, self._is_checkpoint = 0, True, False
        self._training_means = self._means = self._means_for(train_dataset)
        self.data_collator = self._pack_collator = self._collator(
            data_collator or getattr(self._probed, "collate_fn", None)
        )
        check_data(self.model, self._datasets)
        self._adopt(self.model)
        self._checked_model: Any = None
        # A sharded model can run only once Trainer has wrapped it, so that is checked just before its first batch.
        self._is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled or models.is_sharded(self.model)
        if not self._is_sharded and self.place_model_on_device:
            self._check_model()

    def create_accelerator_and_postprocess(self) -> None:
        check_rows_stay_whole(self.args.parallelism_config)
        super().create_accelerator_and_postprocess()
        check_rows_stay_whole(getattr(self.accelerator, "parallelism_config", None))  # The launcher may set one.

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        model = super().call_model_init(*args, **kwargs)
        if getattr(self, "is_in_train", False):
            self._adopt(model)
        return model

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
            self._shift = 0
            if is_path:
                self._resume(Path(resume_from_checkpoint))
        if self.args.max_steps > (steps := -(-(len(plan) + self._shift) // size)):
            raise ValueError(
                f"max_steps is {self.args.max_steps:,}, and the plan lasts {steps:,} steps of {size} packs; "
                "raise the plan's epochs, or lower max_steps."
            )
        self._announce(steps)
        self._training_means = self._means = self._means_for(self.train_dataset)
        self._forget_evaluation()
        if self.args.use_liger_kernel:  # It is about to change the model, so that is checked again at the first batch.
            self._checked_model = None
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def compute_loss(
        self, model: torch.nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The logits are computed only for `return_outputs`."""
        targets, for_model = targets_of(inputs), model_inputs(inputs)
        if return_outputs:
            scored = score_by_logits(model, for_model, targets)
        else:
            scored = score(model, for_model, targets, total_only=True)
        is_target = targets_and_weights(inputs)[0] != IGNORE_INDEX
        # A target lies in the sample of the token that predicts it, so the sources need no shift.
        sources = inputs["source_ids"][is_target] if "source_ids" in inputs else torch.full_like(targets.ids, -1)
        self._means.add(sources, -scored.logprobs)
        loss = loss_of(model, scored, targets, num_items_in_batch)
        loss = loss.to(self.args.device) * (1 if num_items_in_batch is None else self._ranks)  # Ranks are averaged.
        return (loss, scored.outputs) if return_outputs else loss

    def prediction_step(self, model: Any, inputs: Batch, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        if not (prediction_loss_only and self._has_own_loss()):
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        inputs = self._prepare_inputs(inputs)
        with torch.no_grad(), self.compute_loss_context_manager():
            return self.compute_loss(model, inputs), None, None

    @contextmanager
    def autocast_smart_context_manager(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        with super().autocast_smart_context_manager(*args, **kwargs), self._master.autocast(self.args.device):
            yield

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        # With persistent workers, Trainer keeps its first loader for any dataset that has no name.
        kept = getattr(self, "_eval_dataloaders", {})
        if "eval" in kept and kept["eval"].dataset.packs is not (eval_dataset or self.eval_dataset):
            del kept["eval"]
        return super().get_eval_dataloader(eval_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        packs = dataloader.dataset.packs
        self._means = means = self._means_for(packs)
        try:
            output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        finally:
            self._means = self._training_means
        # Trainer's own is a mean of the packs' means, which changes with max_length and the number of ranks.
        output.metrics.update(means.take(f"{metric_key_prefix}_"))
        return output._replace(num_samples=len(packs))

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and "learning_rate" in logs:  # Trainer's own entry, which every rank logs.
            logs.update(self._training_means.take() | logs)
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, *args, **kwargs)
        if self.args.should_save and self.train_dataset is not None:
            self._save_with_model(Path(output_dir or self.args.output_dir))

    def _save_with_model(self, folder: Path) -> None:
        plan = self.train_dataset.plan
        consumed = max(min(self.state.global_step * self._step_size() - self._shift, len(plan)), 0)
        state = dataclasses.replace(ResumeState.of(plan, consumed), evaluated=evaluation_digest(self._evaluated))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / STATE_FILE).write_text(json.dumps(state.as_json()))

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._is_checkpoint = True
        try:
            super()._save_checkpoint(*args, **kwargs)
        finally:
            self._is_checkpoint = False

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        is_resumable = self._is_checkpoint and not self.args.save_only_model  # An exact resume needs the float32.
        if self._master.loaded and self.args.should_save and not is_resumable:
            state_dict = self._master.as_loaded(self.model.state_dict() if state_dict is None else state_dict)
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            self._master.save_dtype(self.model, Path(output_dir or self.args.output_dir))
            save_stop_tokens(self.model, Path(output_dir or self.args.output_dir))

    def _load_callback_state(self) -> None:
        super()._load_callback_state()
        if not self._is_best_comparable and self.state.best_metric is not None:
            self._say("the evaluation data has changed, so the best checkpoint is chosen from here on.")
            self.state.best_metric = self.state.best_global_step = self.state.best_model_checkpoint = None

    def _prepare_inputs(self, inputs: Batch) -> Batch:
        self._check_model()
        is_plain_loss = type(self).compute_loss is PackTrainer.compute_loss
        if is_plain_loss and "sample_index" in inputs and (inputs["sample_index"].diff() == 0).any():
            raise ValueError(
                "a sample has several sequences, as a preference pair does, and this loss would teach the model all "
                "of them, the rejected too. Train with PreferenceTrainer, or override compute_loss."
            )
        # Under DeepSpeed, Trainer would round these to 16 bits: loss weights, margins, log-probabilities.
        exact = {key: value.to(self.args.device) for key, value in inputs.items() if _is_for_the_loss(key, value)}
        return {**super()._prepare_inputs(inputs), **exact}

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: torch.device) -> torch.Tensor | None:
        if not (batch_samples and "labels" in batch_samples[0]):
            return None
        weight = torch.stack([self._weight_of(batch) for batch in batch_samples]).sum().to(device)
        return self.accelerator.reduce(weight, "sum") / self.get_tp_size()

    def _weight_of(self, batch: Batch) -> torch.Tensor:
        return targets_and_weights(batch)[1].sum()

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, *args: Any, **kwargs: Any) -> Any:
        if not any(dataset is checked for checked in self._datasets):
            check_data(self.model, [dataset])
        filled = FilledPacks(dataset, self._ranks * batch_size, self._shift if kwargs.get("is_training") else 0)
        return super()._get_dataloader(filled, description, batch_size, *args, **kwargs)

    def _adopt(self, model: Any) -> None:
        add_stop_tokens(model, self._stop_tokens)
        # DeepSpeed keeps a float32 copy itself if it trains in 16 bits, and allows no autocast of ours if not.
        plugin = self.accelerator.state.deepspeed_plugin if self.is_deepspeed_enabled else None
        has_copy = plugin is not None and plugin.hf_ds_config.dtype() != torch.float32
        self._master = MasterWeights()
        if self._float32_weights and self.train_dataset is not None and not has_copy:
            may_autocast = plugin is None and not self.args.fp16 and has_bfloat16(self.args.device)
            self._master = MasterWeights.of(model, may_autocast=may_autocast)

    def _announce(self, steps: int) -> None:
        plan, size = self.train_dataset.plan, self._step_size()
        step = f"{_counted(size, 'pack')} of {plan.settings.max_length:,} positions"
        stop = f" max_steps ends the run after {self.args.max_steps:,}." * (0 < self.args.max_steps < steps)
        size_of_run = f"{_counted(len(plan), 'pack')}, {plan.totals.tokens:,} tokens, {_counted(steps, 'step')}"
        self._say(f"{size_of_run} of {step}.{stop}")
        if self._is_eight_read_as_one and size == self._ranks:
            self._say("a per_device_train_batch_size of 8 is read as 1; for larger steps give global_batch_size.")

    def _say(self, text: str) -> None:
        if self.is_world_process_zero():
            print(f"{type(self).__name__}: {text}", file=sys.stderr)

    def _has_own_loss(self) -> bool:
        return type(self).compute_loss.__module__.startswith("packing.")

    def _means_for(self, dataset: object) -> SourceMeans:
        return SourceMeans(getattr(dataset, "source_names", []), self._FIGURES)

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
        if given is None or (type(given) in (Collator, PackCollator) and given.framework == "transformers"):
            fields = dataclasses.fields(Collator) if given else ()
            chosen = {
                each.name: getattr(given, each.name) for each in fields if getattr(given, each.name) != each.default
            }
            one_pack = self.args.per_device_train_batch_size == self.args.per_device_eval_batch_size == 1
            alone = one_pack and all(map(has_single_samples, self._datasets)) and bool(self._datasets)
            alone = alone and not is_group(self._probed[0][0])
            return unchecked_collator(self.model, self._probed, **chosen | {"source_ids": True}, single_samples=alone)
        if self._check_isolation:
            check_collator(given, self._probed)
        if isinstance(given, Collator):
            given = copy.copy(given)
            given.source_ids = True
        return given

    def _check_model(self) -> None:
        if self._checked_model is self.model:  # With `model_init`, each run has a new one.
            return
        with self.accelerator.autocast(), self._master.autocast(self.args.device):
            if self._packed_attention and not getattr(self._pack_collator, "single_samples", False):
                use_packed_attention(self.model)
            if self._check_isolation:
                check_model(
                    self.model, self._pack_collator, self._probed, gradients=not self._is_sharded, own_loss=False
                )
        self._checked_model = self.model

    def _resume(self, checkpoint: Path) -> None:
        """Refuses a checkpoint that was trained on other packs."""
        plan, size = self.train_dataset.plan, self._step_size()
        if not (checkpoint / "trainer_state.json").is_file():
            raise ValueError(f"{checkpoint} has no trainer_state.json; give a checkpoint folder that a Trainer saved.")
        skipped = json.loads((checkpoint / "trainer_state.json").read_text())["global_step"] * size
        if not (checkpoint / STATE_FILE).is_file():
            if self._allow_changed_data:
                return
            raise ValueError(
                f"{checkpoint} has no {STATE_FILE}, so nothing says which data it was trained on. If that is this "
                "plan, at this batch size, set allow_changed_data=True."
            )
        state = ResumeState.from_json(json.loads((checkpoint / STATE_FILE).read_text()))
        state.check(plan, self.train_dataset.datasets, self._allow_changed_data)
        check_between_balanced_steps(plan, state.consumed_packs, size)
        self._shift = skipped - state.consumed_packs
        if state.evaluated is None:  # It does not say, but evaluation data changes with the training data.
            self._is_best_comparable = state.plan["fingerprint"] == ResumeState.of(plan, 0).plan["fingerprint"]
        else:
            self._is_best_comparable = state.evaluated == evaluation_digest(self._evaluated)


def _is_for_the_loss(key: str, value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim <= 2 and key not in MEDIA_KEYS


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
