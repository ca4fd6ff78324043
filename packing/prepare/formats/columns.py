"""Which column holds which field, and what is settled for all the rows of a file."""

import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Literal, NamedTuple

from packing.core.checks import shown
from packing.media.kinds import IMAGE, KINDS, Kind
from packing.prepare.rows import Record

if TYPE_CHECKING:
    from packing.prepare.formats.convert import Converter
    from packing.prepare.formats.winners import Winner

_FIELDS_OF_MEDIA = tuple(kind.field for kind in KINDS.values())
_OF_A_FILE = ("", "_path", "_paths", "_file", "_filepath")
FILE_NAMES = ("file_name", "file_names")  # These may name any kind of media, or documents.
TRANSCRIPTS = ("transcript", "transcription", "sentence")


def _names_of(kind: Kind) -> tuple[str, ...]:
    more = ("image_name",) if kind is IMAGE else ()  # A video's name is more often its title.
    return kind.field, *(kind.name + end for end in _OF_A_FILE), *more, *FILE_NAMES


# Each field, and the names that it goes by, likeliest first.
NAMES = {
    "text": ("text", "content", "document", "markdown", "md"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "input"),
    "completion": ("completion", "output", "response", "answer", "solution", "target"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt", "system_message", "system_instruction", "instructions", "preamble"),
    "history": ("history",),
    "messages": ("messages", "conversations", "conversation"),
    "tools": ("tools", "functions", "tool_config"),
    **{kind.field: _names_of(kind) for kind in KINDS.values()},
    "caption": ("caption", "caption_0", "captions", "text", "md", *TRANSCRIPTS),
    "input_ids": ("input_ids", "token_ids", "tokens"),
    "labels": ("labels",),
    "loss_mask": ("loss_mask", "completion_mask", "assistant_masks"),
    "attention_mask": ("attention_mask",),
    "template_args": ("chat_template_kwargs",),
    "chosen": ("chosen", "chosen_messages", "chosen_response", "preferred_output"),
    "rejected": ("rejected", "rejected_messages", "rejected_response", "non_preferred_output"),
    **{f"rejected_{kind.field}": (f"rejected_{kind.field}", f"rejected_{kind.name}") for kind in KINDS.values()},
}
# In a preference pair, ms-swift's chosen answer is the ordinary one, and LLaMA-Factory's prompt is a chat.
_PREFERENCE_NAMES = NAMES | {
    "chosen": (*NAMES["chosen"], *NAMES["completion"], *NAMES["messages"]),
    "prompt": (*NAMES["prompt"], "prompt_messages", *NAMES["messages"]),
    **{kind.field: (f"chosen_{kind.field}", f"chosen_{kind.name}", *NAMES[kind.field]) for kind in KINDS.values()},
}
_USUAL_PAIRS = (("prompt", "completion"), ("instruction", "output"), ("question", "answer"), ("problem", "solution"))


class Shape(NamedTuple):
    needs: tuple[str, ...]
    takes: tuple[str, ...] = ()


TOKENS = Shape(("input_ids",), ("labels", "loss_mask", "attention_mask"))
CHAT = Shape(("messages",), ("system", "tools", *_FIELDS_OF_MEDIA, "template_args"))
PAIR = Shape(("prompt", "completion"), ("input", "system", "history", "tools", *_FIELDS_OF_MEDIA, "template_args"))
CAPTIONS = {Shape((kind.field, "caption"), ("prompt", "system", "template_args")): kind for kind in KINDS.values()}
TEXT = Shape(("text",))
SHAPES = (TOKENS, CHAT, PAIR, *CAPTIONS, TEXT)
REJECTED_MEDIA = tuple(f"rejected_{field}" for field in _FIELDS_OF_MEDIA)
PREFERENCE = Shape(("chosen", "rejected"), ("prompt", *PAIR.takes, *REJECTED_MEDIA))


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
                taken += [alike for alike in left[:1] if plain(alike[0]) not in map(plain, FILE_NAMES)]
            yield Match(shape, {field: column for field, column in columns.items() if column is not None})

    matches = [match for shape in shapes_for(chosen, task) for match in fillings(shape)]
    # Beside text, a column called `tokens` is a count or a list of words.
    return sorted(matches, key=lambda match: plain(match.columns.get("input_ids", "")) == "tokens")


def is_ignored(name: str, ignore: Collection[str]) -> bool:
    """Whether the option `ignore` names a column, a key or a marker. `<image>` is not the column `image`."""
    if name.startswith("<"):
        return name in ignore
    return any(plain(name) == plain(each) and not each.startswith("<") for each in ignore)


@dataclass(frozen=True)
class RowFormat:
    """What the options and a file's first records settle for all of its rows."""

    columns: tuple[tuple[str, str | None], ...] = ()
    image_root: str = ""
    prompt: str | None = None  # That of a caption.
    has_media: bool = False
    pair: tuple[str, ...] = ()  # The prompt and completion columns, where the first records have them.
    classes: tuple[str, ...] = ()  # Columns such as `label` that number classes, so that their 0 is no verdict.
    is_suspect: bool = True  # The file has media, or many first records seem to be placeholders or rendered chats.
    convert: "Converter | None" = None
    ignore: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    task: str | None = None
    split_by: Sequence[str] | Literal[False] | None = None
    winner: "Winner | None" = None


class Context:
    """A file's format, and what has been found in the record in hand."""

    def __init__(self, row_format: RowFormat) -> None:
        self.format = row_format
        # The kinds of media that `columns` turns off, so that the text is read alone.
        self.left_out = {name for name, kind in KINDS.items() if (kind.field, None) in row_format.columns}
        self.refusals: dict[str, str] = {}
        self.notes: list[str] = []
        self.tools: list[Record] = []

    def ignores(self, name: str) -> bool:
        return is_ignored(name, self.format.ignore)

    def note_unread(self, name: str, what: str) -> None:
        if not self.ignores(name):
            self.notes.append(what)

    def refuse(self, subject: str, reason: str, *, is_certain: bool = True) -> None:
        """A sign that innocent text may also show counts only in a file where it is common."""
        if is_certain or self.format.is_suspect:
            self.refusals[subject] = reason
        else:
            self.notes.append(f"read as ordinary text, as few rows are like it, though {reason.partition(', so')[0]}")
