"""Trying a model out: short packs, made up or cut from a dataset, and its logits on them and on their samples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch

from packing.collate.arrays import holds_numbers
from packing.collate.groups import sequences_of
from packing.collate.media import MEDIA_KEYS
from packing.collate.unpacking import sequences_in, unshared
from packing.core.checks import shown
from packing.media.kinds import KINDS, Kind
from packing.samples import Batch, Pack, Sample, is_pack
from packing.store.token_store import TokenStore
from packing.store.views import store_of
from packing.train.models import Model, mixers, score_head, text_config, two_way_key, unwrapped

Packs: TypeAlias = Any  # A MixedPackedDataloader, or any other dataset of packs.
Collate = Callable[..., Batch]
Probes = dict[str, list[Sample]]  # By a description for messages.

_MODEL_INPUTS = {"pixel_values", "pixel_values_videos", "input_features"}
_LENGTHS = (7, 12, 5)
_TEXT_TOKENS, _TOKENS_AFTER_MEDIA, _PACKS_LOOKED_AT = 48, 8, 16
# Relative to the largest logit. Rounding alone stays well below these.
FULL_PRECISION_TOLERANCE = 1e-4
_TOLERANCES = {torch.float64: FULL_PRECISION_TOLERANCE, torch.float32: FULL_PRECISION_TOLERANCE, torch.float16: 1e-2}
_COARSE_TOLERANCE = 1e-1  # bfloat16, and quantized weights


def made_up_text(model: Model, lengths: tuple[int, ...] = _LENGTHS, seed: int = 0) -> list[Sample]:
    settings = model.config.to_dict()
    special = {
        value for key, value in settings.items() if key.endswith(("token_id", "token_index")) and isinstance(value, int)
    }
    vocabulary = getattr(text_config(model), "vocab_size", None) or len(model.get_input_embeddings().weight)
    ordinary = torch.tensor([token for token in range(min(vocabulary, 1000)) if token not in special])
    generator = torch.Generator().manual_seed(seed)
    return [{"input_ids": ordinary[torch.randint(len(ordinary), (n,), generator=generator)]} for n in lengths]


def made_up_probes(model: Model) -> Probes:
    probes = {"text": made_up_text(model)}
    if key := two_way_key(model):  # The mask follows from the token types alone, so no pixels are needed.
        marked, text = made_up_text(model, (9, 12))
        probes["an image and then text"] = [{**marked, key: [0, 1, 1, 1, 1, 0, 0, 0, 0]}, {**text, key: [0] * 12}]
    return probes


def dataset_probes(model: Model, dataset: Packs) -> Probes:
    """Text alone and, for each kind of media that the dataset has, an item before text and after it."""
    found = [sample for sample in sequences_at(dataset, [0]) if not kinds_in(sample)]
    texts = [cut(sample, _TEXT_TOKENS - 5 * number) for number, sample in enumerate(found[:3])]
    probes = {"text": texts + made_up_text(model)[len(texts) :]}
    for kind in KINDS.values():
        if (sample := sample_with(kind, model, dataset)) is not None:
            # A mask that is misplaced by one sample shows only in text that reaches as far as the item does.
            probes[f"{kind.noun} and then text"] = [sample, *made_up_text(model, (length_of(sample),))]
            probes[f"text and then {kind.noun}"] = [probes["text"][0], sample]
    return probes


def sample_with(kind: Kind, model: Model, dataset: Packs) -> Sample | None:
    """A short sample with this kind of media, less the text after its last item. Every rank finds the same."""
    samples = [sample for sample in sequences_at(dataset, _packs_with(kind, dataset)) if kind in kinds_in(sample)]
    if not samples:
        return None
    sample = min(samples, key=length_of)
    tokens = [getattr(model.config, each.token_attribute, None) or -1 for each in kinds_in(sample)]
    places = np.flatnonzero(np.isin(ids_of(sample), tokens))
    can_cut = len(places) and len(sample.keys() & _MODEL_INPUTS) <= len(tokens) and -1 not in tokens
    return cut(sample, int(places[-1]) + 1 + _TOKENS_AFTER_MEDIA) if can_cut else sample


def _packs_with(kind: Kind, dataset: Packs) -> list[int]:
    """Where to look: at the shortest sample that the plan knows to have one, or else here and there."""
    plan, cost = getattr(dataset, "plan", None), kind.costs[0]
    if plan is not None and cost in plan.costs:
        lengths = np.ma.masked_array(plan.tokens, plan.costs[cost] == 0)
        return [int(np.searchsorted(plan.offsets, lengths.argmin(), side="right")) - 1] if lengths.count() else []
    if plan is not None and all(isinstance(store_of(source), TokenStore) for source in dataset.datasets):
        return []  # A plan made from token stores counts their media, if they have any.
    return np.linspace(0, len(dataset) - 1, min(len(dataset), _PACKS_LOOKED_AT), dtype=int).tolist()


def kinds_in(sample: Sample) -> list[Kind]:
    """Of a batch too."""
    values = {kind: sample.get(kind.model_input) for kind in KINDS.values()}
    return [kind for kind, value in values.items() if value is not None and holds_numbers(value) and len(value)]


def ids_of(sample: Sample) -> np.ndarray:
    return np.asarray(sample["input_ids"]).reshape(-1)


def length_of(sample: Sample) -> int:
    return len(ids_of(sample))


def cut(sample: Sample, tokens: int) -> Sample:
    """The start of a sample. One with media of an unknown kind stays whole, as its placeholders must match them."""
    if sample.keys() & MEDIA_KEYS and not kinds_in(sample):
        return sample
    length = length_of(sample)

    def start_of(key: str, value: Any) -> Any:
        if key in MEDIA_KEYS or not holds_numbers(value):
            return value
        value = value if torch.is_tensor(value) else np.asarray(value)
        return value[:tokens] if len(value) == length else value[..., :tokens] if value.shape[-1] == length else value

    return {key: start_of(key, value) for key, value in sample.items()}


def sequences_at(dataset: Packs, packs: Sequence[int]) -> Iterator[Sample]:
    if not len(dataset):
        raise ValueError("the dataset is empty; give one with packs, or none.")
    for number in packs:
        item = dataset[int(number)]
        for sample in item if is_pack(item) else [item]:
            sequences = sequences_of(sample) if isinstance(sample, Mapping) else [{}]
            if any(sequence.get("input_ids") is None for sequence in sequences):
                raise ValueError(
                    f"item {number} of the dataset holds {shown(sample)}; give a dataset of packs whose samples have "
                    "'input_ids', with no transform that makes batches of them."
                )
            yield from sequences


def device_of(model: Model) -> torch.device:
    """Where inputs go. Offloaded weights lie nowhere, and their hooks fetch the inputs from the CPU."""
    device = model.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device


def tolerance_for(model: Model, logits: torch.Tensor) -> float:
    """That of the coarsest numbers in play. A launcher may cast unseen, but then the logits have few digits."""
    kind = logits.device.type
    dtypes = {parameter.dtype for parameter in model.parameters()}
    dtypes |= {dtype for dtype in (torch.bfloat16, torch.float16) if logits.to(dtype).eq(logits).all()}
    if torch.is_autocast_enabled(kind):
        dtypes.add(torch.get_autocast_dtype(kind))
    matmul = torch.backends.cuda.matmul
    if kind == "cuda" and (matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32):
        dtypes.add(torch.float16)  # TF32 keeps as many digits.
    return max(_TOLERANCES.get(dtype, _COARSE_TOLERANCE) for dtype in dtypes)


def packed_batch(model: Model, collator: Collate, samples: Sequence[Sample]) -> Batch:
    batch, device = collator([Pack(samples, [0] * len(samples))]), device_of(model)
    return {
        key: value.to(device) if torch.is_tensor(value) else value
        for key, value in batch.items()
        if key not in ("source_ids", "loss_weights")
    }


def logits_of(model: Model, batch: Batch) -> torch.Tensor:
    """`[T, ...]`, lined up with the batch's labels. Of a reward model, each token's score."""
    inputs = {key: value for key, value in batch.items() if key not in ("labels", "shift_labels")}
    if (head := score_head(unwrapped(model))) is None:
        return unshared(model(**inputs).logits, batch)[0]
    scores: list[torch.Tensor] = []
    with head.register_forward_hook(lambda _module, _inputs, output: scores.append(output)):
        model(**inputs)
    return unshared(scores[-1], batch)[0]


@torch.no_grad()
def logits_alone(model: Model, collator: Collate, samples: Sequence[Sample]) -> list[torch.Tensor]:
    batches = (without_boundaries(packed_batch(model, collator, [sample])) for sample in samples)
    return [logits_of(model, batch)[: length_of(sample)] for batch, sample in zip(batches, samples, strict=True)]


def gap(logits: torch.Tensor, batch: Batch, alone: Sequence[torch.Tensor]) -> float:
    """The largest difference between a row's logits and those of its samples alone, over the largest of those."""
    starts = batch["cu_seq_lens_q"].tolist()
    gaps = [(logits[at : at + len(own)].float() - own).abs().max() for at, own in zip(starts, alone, strict=False)]
    return float(torch.stack(gaps).max().detach() / max(own.abs().max() for own in alone))


@contextmanager
def without_dropout(model: torch.nn.Module) -> Iterator[None]:
    """Evaluation mode, but for recurrent layers: some train through another kernel, which is the one to try."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    for mixer in mixers(unwrapped(model)):
        mixer.training = True
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def without_boundaries(batch: Batch) -> Batch:
    """A batch of one sample as a processor would give it, so that the model goes by its own positions and mask."""
    about_packing = ("position_ids", "seq_idx", "cu_seq_lens_", "max_length_")
    plain = {key: value for key, value in batch.items() if not key.startswith(about_packing)}
    # Without a mask, Qwen's Omni models give an image plain positions.
    return plain | {"attention_mask": sequences_in(batch)[0].to(batch["input_ids"])}
