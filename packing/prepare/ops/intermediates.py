"""A row's text, whatever its shape, and what operators work out from it or from its images, and share."""

import contextlib
import itertools
import os
import unicodedata
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import partial
from typing import Any, TypeVar

from packing.core.checks import check_choice
from packing.media.images import decode_image, image_shape, read_image
from packing.prepare.ops.batches import CONTEXT, TEXT_COLUMNS, Batch, column_of, row_count
from packing.prepare.rows import Record

Roles = tuple[str, ...] | None
Given = TypeVar("Given")
Result = TypeVar("Result")
ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_OF_COLUMN = {"prompt": "user", "completion": "assistant"}
# Han characters and kana, which are written without spaces.
_UNSPACED = (range(0x3040, 0x3100), range(0x3400, 0xA000), range(0xF900, 0xFB00), range(0x20000, 0x32400))


def within_words(character: str) -> str | None:
    """Punctuation and symbols go, and a character of an unspaced script gets spaces."""
    if unicodedata.category(character)[0] in "PS":
        return None
    return f" {character} " if any(ord(character) in block for block in _UNSPACED) else character


def between_words(character: str) -> str | None:
    """As `within_words`, but punctuation and symbols are spaces, and what cannot be seen goes."""
    return None if unicodedata.category(character) == "Cf" else within_words(character) or " "


class _WordTable(dict[int, str | None]):
    """For `str.translate`. It asks about each character once."""

    def __missing__(self, code: int) -> str | None:
        return self.setdefault(code, within_words(chr(code)))


_WORDS = _WordTable()


def _is_chosen(column: str, roles: Roles) -> bool:
    return roles is None or column not in _ROLE_OF_COLUMN or _ROLE_OF_COLUMN[column] in roles


def _chat_text(messages: list[Record], roles: Roles) -> str:
    pieces: list[str] = []
    for message in messages:
        content = message.get("content")
        if content and (roles is None or message["role"] in roles):
            pieces += [content] if isinstance(content, str) else filter(None, map(_joined, _stretches(content)))
    return "\n".join(pieces)


def _stretches(parts: list[Record]) -> list[list[Record]]:
    """Text that is in several parts because only some of it has loss is still one text."""
    if not any("weight" in part for part in parts):
        return [[part] for part in parts]
    return [list(stretch) for _, stretch in itertools.groupby(parts, lambda part: "text" in part)]


def _joined(parts: list[Record]) -> str:
    return "".join([part.get("text") or "" for part in parts])


def _texts(batch: Batch, roles: Roles) -> list[str | None]:
    columns = [_column_texts(name, batch[name], roles) for name in TEXT_COLUMNS if name in batch]
    texts: list[str | None] = columns[0] if columns else [None] * row_count(batch)
    for column in columns[1:]:
        texts = [a if b is None else f"{a}\n{b}" if a and b else a or b for a, b in zip(texts, column, strict=True)]
    return texts


def _column_texts(name: str, column: list[Any], roles: Roles) -> list[str | None]:
    if name == "messages":
        return [None if turns is None else _chat_text(turns, roles) for turns in column]
    return list(column) if _is_chosen(name, roles) else [None if text is None else "" for text in column]


def rewrite_texts(batch: Batch, change: Callable[[str], str], roles: Roles) -> Batch:
    """A new batch in which each document, turn and text between images has been through `change`."""

    def changed_parts(parts: list[Record]) -> list[Record]:
        if not _joined(parts):
            return parts
        texts = _changed_as_one([part["text"] for part in parts], change)
        return [{**part, "text": text} for part, text in zip(parts, texts, strict=True)]

    def changed_turn(turn: Record) -> Record:
        content = turn.get("content")
        if not content or (roles is not None and turn["role"] not in roles):
            return turn
        if isinstance(content, str):
            return {**turn, "content": change(content)}
        return {**turn, "content": [part for parts in _stretches(content) for part in changed_parts(parts)]}

    result = dict(batch)
    for name in TEXT_COLUMNS:
        if name == "messages" and name in batch:
            result[name] = [turns and [changed_turn(turn) for turn in turns] for turns in batch[name]]
        elif name in batch and _is_chosen(name, roles):
            result[name] = [text if text is None else change(text) for text in batch[name]]
    for row, is_one_text in enumerate(batch.get("plain", ())):
        if is_one_text:  # A preference pair's side that was cut where it starts to differ.
            halves = _changed_as_one([batch[name][row] for name in _ROLE_OF_COLUMN], change)
            for name, half in zip(_ROLE_OF_COLUMN, halves, strict=True):
                if _is_chosen(name, roles):
                    result[name][row] = half
    return result


def _changed_as_one(pieces: list[str], change: Callable[[str], str]) -> list[str]:
    """Pieces that add up to the changed whole. Each ends where the whole parts from the changed text up to there."""
    whole = "".join(pieces)
    changed = change(whole)
    if changed == whole:
        return pieces
    cuts = [0]
    for end in itertools.accumulate(map(len, pieces[:-1])):
        cut = _alike(change(whole[:end]), changed)
        spaces = whole[len(whole[:end].rstrip()) : end]  # A mapper may strip these from a text that ends with them.
        if not changed[:cut][-1:].isspace():
            cut += _alike(spaces, changed[cut:])
        cuts.append(max(cut, cuts[-1]))
    return [changed[start:stop] for start, stop in itertools.pairwise([*cuts, len(changed)])]


def _alike(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _readable(read: Callable[[str | bytes], Result], sources: list[str | bytes]) -> list[Result]:
    """Leaves a broken image out: the tokenizing step reports it, and can skip its row on request."""
    results = []
    for source in sources:
        with contextlib.suppress(ValueError):
            results.append(read(source))
    return results


def words_of(text: str) -> list[str]:
    return text.lower().translate(_WORDS).split()


_FROM_TEXT: dict[str, Callable[[str], list[str]]] = {"lines": str.splitlines, "words": words_of}
_FROM_IMAGES: dict[str, Callable[[list[str | bytes]], object]] = {
    "image_sizes": lambda sources: _readable(lambda source: image_shape(source, read_image(source)), sources),
    "images": lambda sources: _readable(decode_image, sources),
}
KINDS = (*_FROM_TEXT, *_FROM_IMAGES)


def shared(kind: str, batch: Batch, roles: Roles = None) -> list[Any]:
    """One intermediate a row, or None for a row with no text or no images. Each is worked out once a context."""
    check_choice("the intermediate", kind, ("text", *KINDS))
    if kind == "text":
        return once((kind, roles), batch, lambda: _texts(batch, roles))
    if kind in _FROM_TEXT:
        texts = shared("text", batch, roles)
        return once((kind, roles), batch, lambda: for_present(partial(map, _FROM_TEXT[kind]), texts))
    return once(kind, batch, lambda: for_present(partial(map, _FROM_IMAGES[kind]), column_of(batch, "images")))


def for_present(work: Callable[[list[Given]], Iterable[Result]], values: list[Given | None]) -> list[Result | None]:
    """Gives `work` the values that are not None, and puts its results in their places."""
    present = [value for value in values if value is not None]
    results = iter(work(present))
    return list(results) if len(present) == len(values) else [None if v is None else next(results) for v in values]


def once(key: Hashable, batch: Batch, work: Callable[[], list[Result]]) -> list[Result]:
    """The value that `work` gives for each row, kept in the row's context if it has one."""
    contexts = batch.get(CONTEXT, [])
    if contexts and key in contexts[0]:
        with contextlib.suppress(KeyError):
            return [context[key] for context in contexts]
    values = work()
    for context, value in zip(contexts, values, strict=False):
        context[key] = value
    return values


def still_fresh(context: dict[Hashable, object], written: Collection[str] | None) -> dict[Hashable, object]:
    """What is left of a row's intermediates once these columns (None: any) have been written."""
    if written is None:
        return {}
    text_is_stale, images_are_stale = any(name in written for name in TEXT_COLUMNS), "images" in written
    return {k: v for k, v in context.items() if not (images_are_stale if k in _FROM_IMAGES else text_is_stale)}
