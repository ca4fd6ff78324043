"""The short packs on which a model is tried: made up, or cut from a dataset's samples."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from packing.collate.arrays import holds_numbers
from packing.collate.groups import sequences_of
from packing.collate.joined import is_pack
from packing.collate.media import MEDIA_KEYS
from packing.core.checks import shown
from packing.train.models import text_config, two_way_key

Sample = Mapping[str, Any]
Probes = dict[str, list[Sample]]  # By a description for messages.

_LENGTHS = (7, 12, 5)
_TEXT_TOKENS, _TOKENS_AFTER_IMAGE, _PACKS_LOOKED_AT = 48, 8, 16


def made_up_text(model: Any, lengths: tuple[int, ...] = _LENGTHS) -> list[Sample]:
    settings = model.config.to_dict()
    special = {
        value for key, value in settings.items() if key.endswith(("token_id", "token_index")) and isinstance(value, int)
    }
    vocabulary = getattr(text_config(model), "vocab_size", None) or len(model.get_input_embeddings().weight)
    ordinary = torch.tensor([token for token in range(min(vocabulary, 1000)) if token not in special])
    generator = torch.Generator().manual_seed(0)
    return [{"input_ids": ordinary[torch.randint(len(ordinary), (n,), generator=generator)]} for n in lengths]


def made_up_probes(model: Any) -> Probes:
    probes = {"text": made_up_text(model)}
    if key := two_way_key(model):  # The mask follows from the token types alone, so no pixels are needed.
        marked, text = made_up_text(model, (9, 12))
        probes["an image and then text"] = [{**marked, key: [0, 1, 1, 1, 1, 0, 0, 0, 0]}, {**text, key: [0] * 12}]
    return probes


def dataset_probes(model: Any, dataset: Any) -> Probes:
    """Text alone and, if the dataset has images, one of them before text and after it."""
    found = [sample for sample in sequences_at(dataset, [0]) if not has_image(sample)]
    texts = [cut(sample, _TEXT_TOKENS - 5 * number) for number, sample in enumerate(found[:3])]
    probes = {"text": texts + made_up_text(model)[len(texts) :]}
    if (image := image_sample(model, dataset)) is not None:
        # A mask that is misplaced by one sample shows only in text that reaches as far as the image does.
        (long_text,) = made_up_text(model, (length_of(image),))
        probes |= {"an image and then text": [image, long_text], "text and then an image": [probes["text"][0], image]}
    return probes


def image_sample(model: Any, dataset: Any) -> Sample | None:
    """A short sample with an image, less its text after that. Every rank finds the same."""
    plan = getattr(dataset, "plan", None)
    if plan is not None and "images" in plan.costs:
        lengths = np.ma.masked_array(plan.lengths, plan.costs["images"] == 0)
        packs = [np.searchsorted(plan.offsets, lengths.argmin(), side="right") - 1] if lengths.count() else []
    elif plan is not None and all(hasattr(source, "images") for source in dataset.datasets):
        packs = []  # A plan made from token stores counts their images, if they have any.
    else:
        packs = np.linspace(0, len(dataset) - 1, min(len(dataset), _PACKS_LOOKED_AT), dtype=int).tolist()
    sample = min(filter(has_image, sequences_at(dataset, packs)), key=length_of, default=None)
    if sample is None:
        return None
    places = np.flatnonzero(ids_of(sample) == getattr(model.config, "image_token_id", None))
    is_all_media = not sample.keys() & {"pixel_values_videos", "input_features"}
    return cut(sample, int(places[-1]) + 1 + _TOKENS_AFTER_IMAGE) if len(places) and is_all_media else sample


def has_image(sample: Sample) -> bool:
    return holds_numbers(sample.get("pixel_values")) and len(sample["pixel_values"]) > 0


def ids_of(sample: Sample) -> np.ndarray:
    return np.asarray(sample["input_ids"]).reshape(-1)


def length_of(sample: Sample) -> int:
    return len(ids_of(sample))


def cut(sample: Sample, tokens: int) -> Sample:
    """The start of a sample. One with video or audio stays whole, as its placeholders must match them."""
    if sample.keys() & MEDIA_KEYS and not has_image(sample):
        return sample
    length = length_of(sample)

    def start_of(key: str, value: Any) -> Any:
        if key in MEDIA_KEYS or not holds_numbers(value):
            return value
        value = value if torch.is_tensor(value) else np.asarray(value)
        return value[:tokens] if len(value) == length else value[..., :tokens] if value.shape[-1] == length else value

    return {key: start_of(key, value) for key, value in sample.items()}


def sequences_at(dataset: Any, packs: list[Any]) -> Iterator[Sample]:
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
