"""What each kind of media does with a Hugging Face processor: count an item from its header, and load it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from packing.media.kinds import Item, Kind
from packing.pretrained.loading import placeholder_of
from packing.pretrained.tokenizers import Span

Header = TypeVar("Header")  # All of an item that decides its tokens.
Loaded = TypeVar("Loaded")  # An item as the processor takes it.
Read = Callable[[Item], bytes]
Inputs = dict[str, NDArray[Any]]  # A model's, by name.


class Medium(ABC, Generic[Header, Loaded]):
    kind: ClassVar[Kind]
    is_quick: ClassVar[bool] = False  # Whether the processor can be run on each chat's blanks.

    def __init__(self, processor: Any, options: Mapping[str, Any] | None = None) -> None:
        """`options` are the source's for this kind."""
        self._processor, self._options = processor, options or {}
        self.placeholder = placeholder_of(processor, self.kind.name)

    @abstractmethod
    def header(self, files: Sequence[Item], read: Read) -> Header:
        """Refuses an item that is broken, as far as that shows without decoding it."""

    @abstractmethod
    def expansion(self, header: Header, several: bool = False) -> str:
        """The text that takes the place of one placeholder. `several` says that its chat has more of this kind."""

    @abstractmethod
    def blank(self, header: Header) -> Loaded:
        """An item with this header and nothing in it."""

    @abstractmethod
    def load(self, files: Sequence[Item], read: Read) -> Loaded: ...

    @abstractmethod
    def arguments(self, loaded: Sequence[Loaded]) -> dict[str, Any]:
        """Those that hand one chat's items to the processor."""

    def costs(self, header: Header) -> dict[str, float]:
        """Those of the kind's that the header decides."""
        return {}

    def check_beside(self, kinds: Collection[Kind]) -> None:
        """Refuses a chat that has all these kinds, if the processor cannot take them together."""
        return

    def places(self, text: str) -> list[Span]:
        """What the processor replaces in a rendered chat."""
        return [found.span() for found in re.finditer(re.escape(self.placeholder), text)]

    def ids(self, text: str, headers: Sequence[Header], **settings: Any) -> list[int]:
        """What the processor itself makes of a text with such items."""
        arguments = self.arguments([self.blank(header) for header in headers]) | settings
        return run(self._processor, text, arguments, f"the {self.kind.name}")["input_ids"][0].tolist()

    def _text(self, ids: list[int]) -> str:
        as_array = np.array(ids, np.int64)  # Of a list, transformers would look at the type of each entry.
        return self._processor.tokenizer.decode(as_array, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def run(processor: Any, text: str, arguments: Mapping[str, Any], what: str) -> dict[str, Any]:
    """`what` names the items, for when the processor refuses them."""
    try:
        output = processor(text=[text], **arguments, add_special_tokens=False, return_tensors="pt")
    except Exception as error:  # Each model's processor has refusals of its own.
        raise ValueError(f"the processor refuses {what} ({error})") from error
    return {key: value for key, value in output.items() if not key.endswith("metadata")}
