"""The row: what readers give, operators change and the tokenizer takes.

Whatever its file called them, a recognised row's fields take exactly one of these shapes:

    text                    a document
    prompt, completion      two strings
    messages [, tools]      OpenAI-style turns: `role`, `content` (a string, or a list of
                            {"type": "text", "text": ...} and {"type": "image"} parts),
                            and where the file has them `tool_calls`, `weight` and others
    input_ids [, loss_mask] already tokenized
    sequences               a preference pair: two of the shapes above, chosen then rejected

A `messages` row may add `images`, a list of absolute paths, URLs or encoded bytes, one for each
image part in order. Columns that play no part in the shape are kept under `meta`, for operators to read.

Any row may add `template_args`, `keep` (names to numbers), `notes` (remarks that the store counts for `inspect`) and
`refusals` (see formats/refusals.py). A turn or a text part with `weight: 0` has no loss, nor has any shape beside
`unlearnt`.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Row(NamedTuple):
    file: str
    line: int  # From 1. In a format without lines, such as Parquet, the row's number.
    fields: dict[str, Any]


class TokenRun(NamedTuple):
    """Consecutive samples of a file that holds tokens already. The tokens stay in the file."""

    file: str
    line: int  # The first sample's number, from 1.
    lengths: "NDArray[np.int32]"


class AbsolutePath(str):
    """An image's path that its row gave in full. Unlike the others, it stays the same when the data moves."""

    __slots__ = ()


class RowError(ValueError):
    """One row is broken; the rest of its file can still be read."""

    def __init__(self, file: str, line: int, reason: str) -> None:
        super().__init__(file, line, reason)
        self.file, self.line, self.reason = file, line, reason

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {self.reason}"
