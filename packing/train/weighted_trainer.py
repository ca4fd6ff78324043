"""A transformers Trainer for batches with `loss_weights`."""

from typing import Any

import torch

from packing.collate.devices import DATA_PARALLEL
from packing.collate.guards import CONTEXT_PARALLEL, WEIGHING_TRAINERS
from packing.core.extras import require
from packing.samples import IGNORE_INDEX
from packing.train.loss import LOSS_KEYS, targets_and_weights, weighted_loss

Trainer: Any = require("transformers", "WeightedLossTrainer").Trainer


class WeightedLossTrainer(Trainer):
    """Trains on `weighted_loss`, divided by the weights of the whole step: all micro-batches, on all ranks.

    `compute_loss_func` alone cannot do this, as it sees no weights and is told the number of tokens.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, compute_loss_func=_loss_of_outputs, **kwargs)
        if self.args.label_smoothing_factor:
            raise ValueError(f"{type(self).__name__} does not smooth labels; set label_smoothing_factor=0.")
        if self.args.n_gpu > 1:
            raise ValueError(DATA_PARALLEL)
        WEIGHING_TRAINERS.add(self)

    def create_accelerator_and_postprocess(self) -> None:
        _check_rows_stay_whole(self.args.parallelism_config)
        super().create_accelerator_and_postprocess()
        _check_rows_stay_whole(getattr(self.accelerator, "parallelism_config", None))  # The launcher may set one.

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # `evaluate` marks the model as prepared. Training would then go without DDP, and each rank its own way.
        is_plain = self.model_wrapped is self.model and not (self.is_fsdp_enabled or self.is_deepspeed_enabled)
        if is_plain and self.args.world_size > 1 and getattr(self.model, "_is_accelerate_prepared", False):
            self.model._is_accelerate_prepared = False
            self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        return super().train(*args, **kwargs)

    def compute_loss(self, model: torch.nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        # Trainer keeps `labels` from the model and hands it to the loss function, so the weights ride along in it.
        for_loss = {key: value for key, value in inputs.items() if key in LOSS_KEYS}
        for_model = {key: value for key, value in inputs.items() if key not in LOSS_KEYS}
        return super().compute_loss(model, for_model | {"labels": for_loss}, *args, **kwargs)

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        is_own_loss = type(self).compute_loss is WeightedLossTrainer.compute_loss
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
        totals = sums.sum(dim=0).to(device)
        if self.args.average_tokens_across_devices:
            totals = self.accelerator.reduce(totals, "sum")
        # Scaling Trainer's count by the mean weight keeps its corrections for ranks that share a batch.
        return tokens * totals[0] / totals[1].clamp(min=1)


def _check_rows_stay_whole(parallelism: Any) -> None:
    if getattr(parallelism, "cp_enabled", False):
        raise ValueError(CONTEXT_PARALLEL)
    if getattr(parallelism, "sp_enabled", False):
        raise ValueError(
            "under DeepSpeed's sequence parallelism Trainer computes a loss of its own, which ignores loss weights. "
            "Set sp_size=1, or train with Megatron-Bridge, whose context parallelism takes packs and their weights."
        )


def _loss_of_outputs(outputs: Any, labels: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
    return weighted_loss(outputs.logits, labels, total_weight=num_items_in_batch)
