"""One forward step for all of the provider's batches: Bridge's own, with each source's loss in evaluation."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.bridge.training.utils.packed_seq_utils import get_thd_cp_partition_indices
from megatron.bridge.training.utils.pg_utils import get_pg_collection

from packing.bridge.steps import STEPS


def forward_step(state: Any, data_iterator: Iterator[Any], model: Any, return_schedule_plan: bool = False) -> Any:
    """Give this to `pretrain` or `finetune`. It runs the step of Bridge's that `cfg.dataset.step` names."""
    batches: list[dict[str, Any]] = []

    def noted() -> Iterator[Any]:
        while True:
            batches.append(next(data_iterator))
            yield batches[-1]

    step = importlib.import_module(STEPS[state.cfg.dataset.step].module).forward_step
    output, loss_function = step(state, noted(), model, return_schedule_plan)
    if batches and "source_names" in batches[0]:
        loss_function = partial(_with_source_losses, loss_function, batches[0], get_pg_collection(model).cp)
    return output, loss_function


def _with_source_losses(
    loss_function: Callable[..., Any], batch: dict[str, Any], cp_group: Any, losses: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]:
    """Bridge adds up each reported `[sum, count]` over micro-batches and ranks, and logs the ratio."""
    loss, count, report = loss_function(losses)
    sources, weights = (batch[key][0].to(losses.device) for key in ("source_ids", "loss_mask"))
    if cp_group.size() > 1:
        offsets = batch["cu_seqlens_q_padded"][0]
        ours = get_thd_cp_partition_indices(offsets, total_tokens=len(sources), cp_group=cp_group, device=losses.device)
        sources, weights = sources[ours], weights[ours]
    terms = torch.stack([losses.detach().flatten().float() * weights, weights], dim=1)
    names = batch["source_names"]
    totals = terms.new_zeros(max(names) + 2, 2).index_add_(0, sources + 1, terms)[1:]  # Padding is source -1.
    return loss, count, report | {f"lm loss {name}": totals[number] for number, name in names.items()}
