"""Chooses how to read each record, and says what to do where no way fits."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from packing.core.checks import shown
from packing.media.kinds import FIELDS, KINDS, Kind
from packing.prepare.formats.attachments import listed
from packing.prepare.formats.chats import holds_chat
from packing.prepare.formats.columns import (
    CAPTIONS,
    FILE_NAMES,
    NAMES,
    PAIR,
    PREFERENCE,
    TEXT,
    TOKENS,
    Context,
    Match,
    find_column,
    match_columns,
    plain,
)
from packing.prepare.formats.loss_flags import ROW_FLAGS, VERDICTS, WEIGHTS
from packing.prepare.formats.values import as_list, is_empty
from packing.prepare.formats.winners import advice, has_a_winner, judges_among
from packing.prepare.rows import Record

_PACKED = ("seqstartid", "seqlengths", "cuseqlens", "positionids")
_PIXELS = (*KINDS, *FIELDS, "imagepaths", *(plain(kind.model_input) for kind in KINDS.values()))
_VERDICTS_ON_DOCUMENTS = frozenset(("iscorrect", "correct", "ktotag"))  # Their `label` is a class.
_REPLIES = ("replies", "children")
MAX_REMEMBERED = 1024  # Sets of keys.


def with_convert(reason: str) -> str:
    """Whatever is wrong with a row's shape, there is this way forward."""
    if "`convert`" in reason:
        return reason
    return f"{reason}{'' if reason.endswith(('.', '?')) else '.'} A `convert` function can rewrite or drop such rows"


def unknown_columns(names: Sequence[str], task: str | None = None) -> str:
    found = ", ".join(map(shown, names[:20])) or "none"
    judges = judges_among([name for name in names if has_a_winner(names) or plain(name) != "chosen"])
    if task and judges:
        return f"the columns ({found}) have no chosen and rejected answer. {advice(judges, names)}"
    if task:
        return with_convert(
            f"the columns ({found}) hold no preference pair. Say which is which, such as "
            "`columns: {prompt: NAME, chosen: NAME, rejected: NAME}`"
        )
    if has_a_winner(names):
        return with_convert(f"the columns ({found}) are preference data. To train on the pairs, set `task: preference`")
    if pairs := match_columns(names, {}, "preference"):
        chosen = pairs[0].columns["chosen"]
        field = "completion" if "prompt" in pairs[0].columns else "messages"
        return with_convert(
            f"the columns ({found}) are preference data. To train on the pairs, set `task: preference`. To learn the "
            f"chosen answers alone, set `columns: {{{field}: {chosen}}}`, or `{{text: {chosen}}}` for plain documents"
        )
    return with_convert(
        f"the columns ({found}) fit no known format. A row needs `text`; `prompt` and `completion`; `messages`; "
        "`image`, `video` or `audio` with `caption`; or `input_ids`. Say which is which, such as "
        "`columns: {prompt: NAME, completion: NAME}`"
    )


@dataclass(slots=True)
class Reading:
    """One way to read the records that have a certain set of columns."""

    match: Match
    unused: list[str]  # These become the row's `meta`.
    unread: list[str]  # Those of them that the user has not accounted for.
    flags: list[str]  # Columns that may say what is not to be learnt.
    verdicts: list[str]  # Unread columns that may mark the answer as a bad one, as in KTO's data.
    refused: list[str]  # Unread columns without which the row would mean something else.
    is_chosen: bool  # The user picked the columns, and so knows that the others are left.
    is_scored: bool  # It is a pair, a rollout or a judged answer, so other rows are likely to have its prompt.
    file_names: list[str]  # The fields of media that come from a column which may as well name documents.

    def items(self, kind: Kind, record: Record) -> list[object]:
        """What the record's column for this kind lists."""
        found = listed(kind.field, record[self.match.columns[kind.field]])
        are_names = (isinstance(name, str) and kind.file_name.fullmatch(name) for name in found)
        return found if kind.field not in self.file_names or all(are_names) else []


class Readings:
    """Columns are matched once for each set of keys, not for each row."""

    def __init__(self, context: Context) -> None:
        self._format, self._context = context.format, context
        self._chosen = dict(self._format.columns)
        self.nested = [
            column
            for column in (*self._chosen.values(), *self._format.keep, *(self._format.split_by or ()))
            if column and "." in column
        ]
        self._readings: dict[tuple[str, ...], list[Reading]] = {}

    def is_settled(self, names: tuple[str, ...]) -> bool:
        """Whether all records with these keys are read in one way, whatever their values."""
        return len(self._readings.get(names, ())) == 1

    def choose(self, record: Record) -> Reading:
        names = tuple(record)
        readings = self._readings.get(names)
        if readings is None:
            if len(self._readings) >= MAX_REMEMBERED:
                self._readings.clear()
            readings = self._readings[names] = self._readings_of(names, self._chosen)
        if len(readings) == 1:
            return readings[0]
        if not readings:
            return self._by_values(record)
        # A table that joins several formats has nulls in the columns of the others.
        half_filled = None
        for reading in readings:
            shape, columns = reading.match
            if shape in CAPTIONS and not reading.items(CAPTIONS[shape], record):
                continue
            values = [record[columns[field]] for field in shape.needs]
            if half_filled is not None and shape is not PAIR:
                break  # An Alpaca row that lost its answer must not pass as `text`.
            if not any(map(is_empty, values)) or (shape is PREFERENCE and None not in values):
                return reading
            if half_filled is None and shape is PAIR and not all(map(is_empty, values)):
                half_filled = reading
                if None not in values:
                    break
        if half_filled or readings[0].match.shape not in CAPTIONS:
            return half_filled or readings[0]
        if readings[-1].match.shape not in CAPTIONS:
            return readings[-1]
        return next((each for each in readings if each.items(CAPTIONS[each.match.shape], record)), readings[0])

    def _by_values(self, record: Record) -> Reading:
        """Where no names fit, the one column that holds turns is the chat, or the prompt of a named completion."""
        names = tuple(record)
        for column in filter(None, self._chosen.values()):
            if find_column(column, names) is None:
                raise ValueError(f"the row has no {shown(column)}, which `columns` names")
        field = "prompt" if self._chosen.get("completion") else "messages"
        free = [name for name in names if name not in self._chosen.values() and not self._context.ignores(name)]
        chats = [name for name in free if holds_chat(record[name])]
        is_pair = field == "messages" and not {"chosen", "rejected"}.isdisjoint(map(plain, free))
        if len(chats) == 1 and field not in self._chosen and not is_pair:
            key = (*names, "", chats[0])
            if key not in self._readings:
                self._readings[key] = self._readings_of(names, self._chosen | {field: chats[0]})
            if self._readings[key]:
                return self._readings[key][0]
        raise ValueError(
            unknown_columns([name for name in free if name not in self.nested] or names, self._format.task)
        )

    def _readings_of(self, names: tuple[str, ...], chosen: dict[str, str | None]) -> list[Reading]:
        named = {plain(column) for column in chosen.values() if column}
        usable = tuple(name for name in names if plain(name) in named or not self._context.ignores(name))
        return [self._reading(match, names) for match in _matches(usable, tuple(chosen.items()), self._format.task)]

    def _reading(self, match: Match, names: Sequence[str]) -> Reading:
        shape, chosen = match.shape, self._chosen
        unused = [name for name in names if name not in match.columns.values()]
        turned_off = [name for field, column in chosen.items() if not column for name in NAMES[field]]
        reached_into = [column.partition(".")[0] for column in self.nested]
        accounted = set(map(plain, (*turned_off, *reached_into, *self._format.keep, *(self._format.split_by or ()))))
        unread = [name for name in unused if plain(name) not in accounted and not self._context.ignores(name)]
        is_chosen = any(field in chosen for field in shape.needs)
        suspects: tuple[str, ...] = _PACKED if shape is TOKENS else ()
        if shape is TOKENS and not is_chosen:
            suspects += _PIXELS
        if shape is TEXT and "role" in map(plain, names) and not is_chosen:
            suspects += _REPLIES
        refused = [name for name in unread if plain(name) in suspects]
        verdicts = _VERDICTS_ON_DOCUMENTS if shape is TEXT else frozenset() if shape is PREFERENCE else VERDICTS
        verdicts -= set(map(plain, self._format.classes))
        weights = WEIGHTS.intersection(map(plain, self._format.keep))  # A kept weight of 0 still means no loss.
        return Reading(
            match,
            unused,
            unread,
            flags=[name for name in unused if plain(name) in (ROW_FLAGS if name in unread else ROW_FLAGS & weights)],
            verdicts=[name for name in unread if plain(name) in verdicts],
            refused=refused,
            is_chosen=is_chosen,
            is_scored=shape is PREFERENCE
            or (shape is not TEXT and (bool(self._format.keep) or any(map(_is_score, unused)))),
            file_names=[
                field
                for field, name in match.columns.items()
                if field not in chosen and plain(name) in map(plain, FILE_NAMES)
            ],
        )


def _is_score(column: str) -> bool:
    return plain(column) in VERDICTS or bool(re.search("reward|advantage|logprob", plain(column)))


@lru_cache(MAX_REMEMBERED)
def _matches(names: tuple[str, ...], chosen: tuple[tuple[str, str | None], ...], task: str | None) -> list[Match]:
    """A source may have thousands of small files with the same columns."""
    return match_columns(names, dict(chosen), task)


def check_harmless(column: str, value: object) -> None:
    if is_empty(value):
        return
    name = plain(column)
    if name in _REPLIES:
        raise ValueError(
            f"the row is a tree of turns, and its {column!r} would be lost; "
            "give each path through it as `messages`, with a `convert` function"
        )
    if name not in _PACKED:
        raise ValueError(
            f"the row's {column!r} cannot be read, and the text would refer to nothing; "
            f"to train on the rest anyway, set `ignore: [{column}]`"
        )
    entries = as_list(column, value)
    several = 0 in entries[1:] and entries[0] == 0 and 1 in entries[entries.index(0, 1) :]
    if several if name == "positionids" else len(entries) > (2 if name == "cuseqlens" else 1):
        raise ValueError(f"{column} shows that the row is already packed; give one sample a row")
