"""A Hugging Face processor with a `Medium` for each kind: the one place where a sample's items come together."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.media.audio import Audio
from packing.media.images import Images
from packing.media.kinds import Item, Kind, by_part
from packing.media.medium import Inputs, Medium, Read, run
from packing.media.videos import Videos

_MEDIA: dict[Kind, type[Medium[Any, Any]]] = {medium.kind: medium for medium in (Images, Videos, Audio)}


class Processor:
    def __init__(self, processor: Any, settings: Mapping[str, Any]) -> None:
        """`settings` are as `processor_settings` gives them."""
        self._processor, self._settings = processor, settings
        self._media: dict[Kind, Medium[Any, Any]] = {}

    def __getitem__(self, kind: Kind) -> Medium[Any, Any]:
        if kind not in self._media:
            self._media[kind] = _MEDIA[kind](self._processor, self._settings.get(kind.name))
        return self._media[kind]

    def ids(self, text: str, headers: Mapping[Kind, Sequence[object]]) -> list[int]:
        """What the processor itself makes of a text with such items."""
        blanks = {kind: list(map(self[kind].blank, own)) for kind, own in headers.items()}
        return self._run(text, blanks)["input_ids"][0].tolist()

    def inputs(self, items: Sequence[Item], read: Read, ids: NDArray[np.int64], image_ids: Sequence[int]) -> Inputs:
        """What the model takes beside the `ids` of a sample that holds these items."""
        loaded = {kind: [self[kind].load(files, read) for files in parts] for kind, parts in by_part(items).items()}
        text = "".join(self[kind].placeholder * len(own) for kind, own in loaded.items())
        output = {key: np.asarray(value) for key, value in self._run(text, loaded).items()}
        alone = output.pop("input_ids")[0]
        token_ids = [*image_ids, *(getattr(self._processor, kind.token_attribute, -1) for kind in loaded)]
        output.pop("attention_mask", None)
        real, planned = (int(np.isin(each, token_ids).sum()) for each in (alone, ids))
        if real != planned:
            raise ValueError(
                f"its {_names(loaded)} now take {real:,} tokens where {planned:,} were planned; "
                "a file has changed since the store was built, so build it again"
            )
        for key, values in output.items():
            if key.endswith("token_type_ids"):  # Each of the items' own tokens keeps the type that it has there.
                types = values[0] * np.isin(alone, self._added_ids)
                output[key] = np.zeros_like(types, shape=len(ids))
                for number in np.unique(types[types > 0]):
                    output[key][np.isin(ids, alone[types == number])] = number
        return output

    def _run(self, text: str, loaded: Mapping[Kind, Sequence[object]]) -> dict[str, Any]:
        arguments = {name: value for kind, own in loaded.items() for name, value in self[kind].arguments(own).items()}
        return run(self._processor, text, arguments, f"its {_names(loaded)}")

    @cached_property
    def _added_ids(self) -> list[int]:
        return list(self._processor.tokenizer.added_tokens_decoder)


def _names(kinds: Iterable[Kind]) -> str:
    return " and ".join(kind.field for kind in kinds)
