"""Runs a model on a pack and on its samples one by one, and measures the difference."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from packing.samples import Pack
from packing.train.model_collator import without_boundaries
from packing.train.probes import Sample, length_of

Collator = Callable[..., Any]

# Relative to the largest logit. Rounding alone stays well below these.
FULL_PRECISION_TOLERANCE = 1e-4
_TOLERANCES = {torch.float64: FULL_PRECISION_TOLERANCE, torch.float32: FULL_PRECISION_TOLERANCE, torch.float16: 1e-2}
_COARSE_TOLERANCE = 1e-1  # bfloat16, and quantized weights


def device_of(model: Any) -> torch.device:
    return model.get_input_embeddings().weight.device


def tolerance_for(model: Any) -> float:
    """That of the coarsest numbers in play."""
    kind = device_of(model).type
    dtypes = {parameter.dtype for parameter in model.parameters()}
    if torch.is_autocast_enabled(kind):
        dtypes.add(torch.get_autocast_dtype(kind))
    matmul = torch.backends.cuda.matmul
    if kind == "cuda" and (matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32):
        dtypes.add(torch.float16)  # TF32 keeps as many digits.
    return max(_TOLERANCES.get(dtype, _COARSE_TOLERANCE) for dtype in dtypes)


def packed_batch(model: Any, collator: Collator, samples: Sequence[Sample]) -> dict[str, Any]:
    batch, device = collator([Pack(samples, [0] * len(samples))]), device_of(model)
    return {
        key: value.to(device) if torch.is_tensor(value) else value
        for key, value in batch.items()
        if key not in ("source_ids", "loss_weights")
    }


def lone_batch(model: Any, collator: Collator, sample: Sample) -> dict[str, Any]:
    batch = without_boundaries(packed_batch(model, collator, [sample]))
    return {key: value for key, value in batch.items() if key not in ("labels", "shift_labels")}


@torch.no_grad()
def logits_alone(model: Any, collator: Collator, samples: Sequence[Sample]) -> list[torch.Tensor]:
    return [model(**lone_batch(model, collator, sample)).logits[0, : length_of(sample)] for sample in samples]


def gap(logits: torch.Tensor, batch: Mapping[str, Any], alone: Sequence[torch.Tensor]) -> float:
    """The largest difference between a row's logits and those of its samples alone, over the largest of those."""
    starts = batch["cu_seq_lens_q"].tolist()
    gaps = [(logits[0, at : at + len(own)].float() - own).abs().max() for at, own in zip(starts, alone, strict=False)]
    return float(torch.stack(gaps).max().detach() / max(own.abs().max() for own in alone))


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
