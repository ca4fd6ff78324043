"""The row: what readers give, operators change and the tokenizer takes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from packing.core.errors import RowError as RowError
from packing.media.kinds import Item, items_of

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Record = dict[str, Any]  # What a file holds for one example, before its meaning is known.
# In OpenAI's form: `role`, `content`, and where the file has them `tool_calls`, `reasoning_content` and other keys.
# Content is a string, or a list of {"type": "text", "text": ...} parts and of media, such as {"type": "image"}.
# A turn or a text part with `weight: 0` has no loss.
Turn = dict[str, Any]


class Content(TypedDict, total=False):
    """What one sequence of tokens is made of. It has exactly one of four shapes, whatever its file called the keys."""

    text: str

    prompt: str
    completion: str
    gap: str  # What goes between the two where there is no chat template.
    plain: bool  # The two are one text, and go through no chat template.

    messages: list[Turn]
    tools: list[Record]
    images: list[str | bytes]  # An absolute path, a URL or the encoded bytes, for each image part in order.
    videos: list[str | bytes | tuple[str | bytes, ...]]  # One may also be its frames.
    audios: list[str | bytes]

    input_ids: list[int]
    loss_mask: list[int]

    unlearnt: bool  # Beside any shape: none of it has loss.


class Fields(Content, total=False):
    """One content, or those of a preference pair."""

    sequences: list[Content]  # The chosen, then the rejected.
    template_args: Record
    keep: dict[str, float | list[float]]
    meta: Record  # The columns that play no part in the shape, for operators to read.


class Row(NamedTuple):
    file: str
    line: int  # From 1. In a format without lines, such as Parquet, the row's number.
    fields: Fields  # Empty for a record of which `convert` made nothing. The operators count and remove it.
    notes: Sequence[str] = ()  # Remarks that the store counts, for `inspect`.
    refusals: Mapping[str, str] = {}  # Why it would teach the wrong thing, by subject. See formats/refusals.py.
    origin: bytes = b""  # The hash that it shares with the other rows that `convert` made of its record.
    group: bytes = b""  # A hash that it shares with the rows that must stay on its side of a held-out split.
    is_further: bool = False  # `convert` made it of a record after another.

    @property
    def contents(self) -> Sequence[Content]:
        """One, or the two sides of a pair."""
        return self.fields.get("sequences") or (self.fields,)

    @property
    def items(self) -> list[Item]:
        """Its media."""
        return [item for content in self.contents for item in items_of(content)]


class TokenRun(NamedTuple):
    """Consecutive samples of a file that holds tokens already. The tokens stay in the file."""

    file: str
    line: int  # The first sample's number, from 1.
    lengths: "NDArray[np.int32]"
