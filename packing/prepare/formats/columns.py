"""Which column holds which field."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from packing.core.checks import shown

# Each field, and the names that it goes by, likeliest first.
NAMES = {
    "text": ("text", "content", "document"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "input"),
    "completion": ("completion", "output", "response", "answer", "solution", "target"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "messages": ("messages", "conversations", "conversation"),
    "tools": ("tools", "functions"),
    "images": ("images", "image", "image_path", "image_paths", "image_file", "image_name", "file_name", "file_names"),
    "caption": ("caption", "caption_0", "captions", "text"),
    "input_ids": ("input_ids", "token_ids", "tokens"),
    "labels": ("labels",),
    "loss_mask": ("loss_mask", "completion_mask", "assistant_masks"),
    "attention_mask": ("attention_mask",),
}
_USUAL_PAIRS = (("prompt", "completion"), ("instruction", "output"), ("question", "answer"), ("problem", "solution"))


class Shape(NamedTuple):
    needs: tuple[str, ...]
    takes: tuple[str, ...] = ()


TOKENS = Shape(("input_ids",), ("labels", "loss_mask", "attention_mask"))
CHAT = Shape(("messages",), ("system", "tools", "images"))
PAIR = Shape(("prompt", "completion"), ("input", "system", "history", "tools", "images"))
CAPTION = Shape(("images", "caption"), ("prompt", "system"))
TEXT = Shape(("text",))
SHAPES = (TOKENS, CHAT, PAIR, CAPTION, TEXT)


class Match(NamedTuple):
    shape: Shape
    columns: dict[str, str]  # From field to column.


def plain(name: str) -> str:
    """A column's name without case, spaces and punctuation: `File Name` and `fileName` are `file_name`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name)).casefold()


_PLAIN_NAMES = {field: [plain(name) for name in names] for field, names in NAMES.items()}
KNOWN_NAMES = frozenset(itertools.chain(*_PLAIN_NAMES.values()))


def shapes_for(chosen: Mapping[str, object]) -> list[Shape]:
    """The shapes that use every field that the user named, and need none that they turned off."""
    named = {field for field, column in chosen.items() if column is not None}
    return [
        shape
        for shape in SHAPES
        if named <= {*shape.needs, *shape.takes} and all(chosen.get(field, "") is not None for field in shape.needs)
    ]


def find_column(wanted: str, names: Sequence[str]) -> str | None:
    """The column of that very name, or else the one that differs only in spelling."""
    return wanted if wanted in names else _only([name for name in names if plain(name) == plain(wanted)])


def _only(alike: list[str]) -> str | None:
    if len(alike) > 1:
        raise ValueError(f"the columns {shown(alike)} have the same name; rename one, or choose one with `columns`")
    return alike[0] if alike else None


def match_columns(names: Sequence[str], chosen: Mapping[str, str | None]) -> list[Match]:
    """Every shape that these columns can fill, best first. `chosen` is the user's `columns`."""
    named = {field: column and find_column(column, names) for field, column in chosen.items()}
    free: dict[str, list[str]] = {}
    for name in names:
        if name not in named.values():
            free.setdefault(plain(name), []).append(name)

    def candidates(field: str) -> list[list[str]]:
        if field in named:
            return [[column]] if (column := named[field]) else []
        return [free[name] for name in _PLAIN_NAMES[field] if name in free]

    def fillings(shape: Shape) -> Iterator[Match]:
        choices = list(itertools.product(*map(candidates, shape.needs)))
        choices.sort(key=lambda choice: tuple(plain(alike[0]) for alike in choice) not in _USUAL_PAIRS)
        for choice in choices:
            columns = {field: _only(alike) for field, alike in zip(shape.needs, choice, strict=True)}
            for field in shape.takes:
                left = [alike for alike in candidates(field) if field in named or alike not in choice]
                columns[field] = _only(left[0]) if left else None
            yield Match(shape, {field: column for field, column in columns.items() if column is not None})

    matches = [match for shape in shapes_for(chosen) for match in fillings(shape)]
    # Beside text, a column called `tokens` is a count or a list of words.
    return sorted(matches, key=lambda match: plain(match.columns.get("input_ids", "")) == "tokens")
