"""What each kind of media does with a Hugging Face processor: count an item from its header, and load it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from packing.media.kinds import Item, Kind
from packing.pretrained.tokenizers import Span

Header = TypeVar("Header")  # All of an item that decides its tokens.
Loaded = TypeVar("Loaded")  # An item as the processor takes it.
Inputs = dict[str, NDArray[Any]]  # A model's, by name.


class Medium(ABC, Generic[Header, Loaded]):
    kind: ClassVar[Kind]
    placeholder: str  # What stands for an item in a rendered chat.

    def __init__(self, processor: Any) -> None:
        self._processor = processor

    @abstractmethod
    def header(self, item: Item) -> Header:
        """Refuses an item that is broken, as far as that shows without decoding it."""

    @abstractmethod
    def expansion(self, header: Header, several: bool = False) -> str:
        """The text that takes the place of one placeholder. `several` says that its chat has more of this kind."""

    @abstractmethod
    def blank(self, header: Header) -> Loaded:
        """An item with this header and nothing in it."""

    @abstractmethod
    def load(self, item: Item, data: bytes) -> Loaded: ...

    @abstractmethod
    def arguments(self, loaded: Sequence[Loaded]) -> dict[str, Any]:
        """Those that hand one chat's items to the processor."""

    def places(self, text: str) -> list[Span]:
        """What the processor replaces in a rendered chat."""
        return [found.span() for found in re.finditer(re.escape(self.placeholder), text)]

    def ids(self, text: str, headers: Sequence[Header], **settings: Any) -> list[int]:
        """What the processor itself makes of a text with such items."""
        arguments = self.arguments([self.blank(header) for header in headers]) | settings
        return run(self._processor, text, arguments, f"{self.kind.field} of {headers}")["input_ids"][0].tolist()

    def _text(self, ids: list[int]) -> str:
        return self._processor.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def run(processor: Any, text: str, arguments: Mapping[str, Any], what: str) -> Inputs:
    """`what` names the items, for when the processor refuses them."""
    try:
        output = processor(text=[text], **arguments, add_special_tokens=False, return_tensors="np")
    except Exception as error:  # Each model's processor has refusals of its own.
        raise ValueError(f"the processor refuses {what} ({error})") from error
    return {key: np.asarray(value) for key, value in output.items()}
