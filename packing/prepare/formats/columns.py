"""Which column holds which field."""

import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from packing.core.checks import shown

# Each field, and the names that it goes by, likeliest first.
NAMES = {
    "text": ("text", "content", "document"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "input"),
    "completion": ("completion", "output", "response", "answer", "solution", "target"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt", "system_message", "system_instruction", "instructions", "preamble"),
    "history": ("history",),
    "messages": ("messages", "conversations", "conversation"),
    "tools": ("tools", "functions", "tool_config"),
    "images": ("images", "image", "image_path", "image_paths", "image_file", "image_name", "file_name", "file_names"),
    "caption": ("caption", "caption_0", "captions", "text"),
    "input_ids": ("input_ids", "token_ids", "tokens"),
    "labels": ("labels",),
    "loss_mask": ("loss_mask", "completion_mask", "assistant_masks"),
    "attention_mask": ("attention_mask",),
    "template_args": ("chat_template_kwargs",),
    "chosen": ("chosen", "chosen_messages", "chosen_response", "preferred_output"),
    "rejected": ("rejected", "rejected_messages", "rejected_response", "non_preferred_output"),
}
# In a preference pair, ms-swift's chosen answer is the ordinary one, and LLaMA-Factory's prompt is a chat.
_PREFERENCE_NAMES = NAMES | {
    "chosen": (*NAMES["chosen"], *NAMES["completion"], *NAMES["messages"]),
    "prompt": (*NAMES["prompt"], "prompt_messages", *NAMES["messages"]),
}
_USUAL_PAIRS = (("prompt", "completion"), ("instruction", "output"), ("question", "answer"), ("problem", "solution"))


class Shape(NamedTuple):
    needs: tuple[str, ...]
    takes: tuple[str, ...] = ()


TOKENS = Shape(("input_ids",), ("labels", "loss_mask", "attention_mask"))
CHAT = Shape(("messages",), ("system", "tools", "images", "template_args"))
PAIR = Shape(("prompt", "completion"), ("input", "system", "history", "tools", "images", "template_args"))
CAPTION = Shape(("images", "caption"), ("prompt", "system", "template_args"))
TEXT = Shape(("text",))
SHAPES = (TOKENS, CHAT, PAIR, CAPTION, TEXT)
PREFERENCE = Shape(("chosen", "rejected"), ("prompt", *PAIR.takes))


class Match(NamedTuple):
    shape: Shape
    columns: dict[str, str]  # From field to column.


@lru_cache(4096)
def plain(name: str) -> str:
    """A column's name without case, spaces and punctuation: `File Name` and `fileName` are `file_name`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name)).casefold()


KNOWN_NAMES = frozenset(map(plain, itertools.chain(*NAMES.values())))


def shapes_for(chosen: Mapping[str, object], task: str | None = None) -> list[Shape]:
    """The shapes that use every field that the user named, and need none that they turned off."""
    named = {field for field, column in chosen.items() if column is not None}
    return [
        shape
        for shape in ([PREFERENCE] if task else SHAPES)
        if named <= {*shape.needs, *shape.takes} and all(chosen.get(field, "") is not None for field in shape.needs)
    ]


def find_column(wanted: str, names: Sequence[str]) -> str | None:
    """The column of that very name, or else the one that differs only in spelling."""
    return wanted if wanted in names else _only([name for name in names if plain(name) == plain(wanted)])


def _only(alike: list[str]) -> str | None:
    if len(alike) > 1:
        raise ValueError(f"the columns {shown(alike)} have the same name; rename one, or choose one with `columns`")
    return alike[0] if alike else None


def match_columns(names: Sequence[str], chosen: Mapping[str, str | None], task: str | None = None) -> list[Match]:
    """Every shape that these columns can fill, best first. `chosen` is the user's `columns`."""
    named = {field: column and find_column(column, names) for field, column in chosen.items()}
    free: dict[str, list[str]] = {}
    for name in names:
        if name not in named.values():
            free.setdefault(plain(name), []).append(name)

    def candidates(field: str) -> list[list[str]]:
        if field in named:
            return [[column]] if (column := named[field]) else []
        return [free[name] for name in map(plain, (_PREFERENCE_NAMES if task else NAMES)[field]) if name in free]

    def fillings(shape: Shape) -> Iterator[Match]:
        choices = list(itertools.product(*map(candidates, shape.needs)))
        choices.sort(key=lambda choice: tuple(plain(alike[0]) for alike in choice) not in _USUAL_PAIRS)
        for choice in choices:
            columns = {field: _only(alike) for field, alike in zip(shape.needs, choice, strict=True)}
            taken = list(choice)
            for field in shape.takes:
                left = [alike for alike in candidates(field) if field in named or alike not in taken]
                columns[field] = _only(left[0]) if left else None
                taken += left[:1]
            yield Match(shape, {field: column for field, column in columns.items() if column is not None})

    matches = [match for shape in shapes_for(chosen, task) for match in fillings(shape)]
    # Beside text, a column called `tokens` is a count or a list of words.
    return sorted(matches, key=lambda match: plain(match.columns.get("input_ids", "")) == "tokens")


def is_ignored(name: str, ignore: Collection[str]) -> bool:
    """Whether the option `ignore` names a column, a key or a marker. `<image>` is not the column `image`."""
    return Context(ignore).ignores(name)


class Context:
    def __init__(self, ignore: Collection[str] = (), *, reads_images: bool = True, is_suspect: bool = True) -> None:
        self._ignored = {plain(name) for name in ignore if not name.startswith("<")}
        self._markers = set(ignore)
        self.reads_images = reads_images
        self._is_suspect = is_suspect
        # Of the row in hand.
        self.refusals: dict[str, str] = {}
        self.notes: list[str] = []
        self.tools: list[dict[str, Any]] = []

    def ignores(self, name: str) -> bool:
        """A marker such as `<image>` is told from the column `image`."""
        return name in self._markers if name.startswith("<") else plain(name) in self._ignored

    def note_unread(self, name: str, what: str) -> None:
        if not self.ignores(name):
            self.notes.append(what)

    def refuse(self, subject: str, reason: str, *, is_certain: bool = True) -> None:
        """A sign that innocent text may also show counts only in a file where it is common."""
        if is_certain or self._is_suspect:
            self.refusals[subject] = reason
        else:
            self.notes.append(f"read as ordinary text, as few rows are like it, though {reason.partition(', so')[0]}")
