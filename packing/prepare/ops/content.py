"""A row's text, whatever its shape, and the intermediates that operators share."""

import contextlib
import unicodedata
from collections.abc import Callable, Collection
from typing import Any

from packing.prepare.images import decode_image, image_shape, read_image
from packing.prepare.ops.batch import CONTEXT, TEXT_COLUMNS, Batch, column_of, row_count
from samplers.checks import check_choice

Roles = tuple[str, ...] | None
ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_OF_COLUMN = {"prompt": "user", "completion": "assistant"}
# Han characters and kana, which are written without spaces.
_UNSPACED = (range(0x3040, 0x3100), range(0x3400, 0xA000), range(0xF900, 0xFB00), range(0x20000, 0x32400))


class Translation(dict[int, str | None]):
    """A table for `str.translate` that asks `rule` about each character once."""

    def __init__(self, rule: Callable[[str], str | None]) -> None:
        self.rule = rule

    def __missing__(self, code: int) -> str | None:
        self[code] = self.rule(chr(code))
        return self[code]


def _within_words(character: str) -> str | None:
    if unicodedata.category(character)[0] in "PS":
        return None
    return f" {character} " if any(ord(character) in block for block in _UNSPACED) else character


_WORDS = Translation(_within_words)


def _is_chosen(column: str, roles: Roles) -> bool:
    return roles is None or column not in _ROLE_OF_COLUMN or _ROLE_OF_COLUMN[column] in roles


def _chat_text(messages: list[dict[str, Any]], roles: Roles) -> str:
    pieces = []
    for message in messages:
        content = message.get("content")
        if content and (roles is None or message["role"] in roles):
            pieces += [content] if isinstance(content, str) else [p["text"] for p in content if p.get("text")]
    return "\n".join(pieces)


def _texts(batch: Batch, roles: Roles) -> list[str | None]:
    texts: list[str | None] = [None] * row_count(batch)
    for name in TEXT_COLUMNS:
        for i, value in enumerate(batch.get(name, ())):
            if value is not None:
                text = _chat_text(value, roles) if name == "messages" else value if _is_chosen(name, roles) else ""
                texts[i] = f"{texts[i]}\n{text}" if texts[i] and text else texts[i] or text
    return texts


def rewrite_texts(batch: Batch, change: Callable[[str], str], roles: Roles) -> Batch:
    """A new batch in which each document, turn and text part has been through `change`."""

    def changed_turn(turn: dict[str, Any]) -> dict[str, Any]:
        content = turn.get("content")
        if not content or (roles is not None and turn["role"] not in roles):
            return turn
        if isinstance(content, str):
            return {**turn, "content": change(content)}
        return {**turn, "content": [{**p, "text": change(p["text"])} if p.get("text") else p for p in content]}

    result = dict(batch)
    for name in TEXT_COLUMNS:
        if name == "messages" and name in batch:
            result[name] = [turns and [changed_turn(turn) for turn in turns] for turns in batch[name]]
        elif name in batch and _is_chosen(name, roles):
            result[name] = [text if text is None else change(text) for text in batch[name]]
    return result


def _readable(read: Callable[[Any], Any], sources: list[Any]) -> list[Any]:
    """Leaves a broken image out: the tokenizing step reports it, and can skip its row on request."""
    results = []
    for source in sources:
        with contextlib.suppress(ValueError):
            results.append(read(source))
    return results


_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "lines": str.splitlines,
    "words": lambda text: text.lower().translate(_WORDS).split(),
}
_FROM_IMAGES: dict[str, Callable[[list[Any]], Any]] = {
    "image_sizes": lambda sources: _readable(lambda source: image_shape(source, read_image(source)), sources),
    "images": lambda sources: _readable(decode_image, sources),
}
KINDS = (*_FROM_TEXT, *_FROM_IMAGES)


def shared(kind: str, batch: Batch, roles: Roles = None) -> list[Any]:
    """One intermediate a row, or None for a row with no text or no images. Each is worked out once a context."""
    check_choice("the intermediate", kind, ("text", *KINDS))
    key = (kind, None if kind in _FROM_IMAGES else roles)
    contexts = batch.get(CONTEXT, [])
    if contexts and all(key in context for context in contexts):
        return [context[key] for context in contexts]
    if kind == "text":
        values = _texts(batch, roles)
    else:
        inputs = shared("text", batch, roles) if kind in _FROM_TEXT else column_of(batch, "images")
        work = _FROM_TEXT.get(kind) or _FROM_IMAGES[kind]
        values = [None if each is None else work(each) for each in inputs]
    for context, value in zip(contexts, values, strict=False):
        context[key] = value
    return values


def still_fresh(context: dict[Any, Any], written: Collection[str] | None) -> dict[Any, Any]:
    """What is left of a row's intermediates once these columns (None: any) have been written."""
    if written is None:
        return {}
    text_is_stale, images_are_stale = any(name in written for name in TEXT_COLUMNS), "images" in written
    return {k: v for k, v in context.items() if not (images_are_stale if k[0] in _FROM_IMAGES else text_is_stale)}
