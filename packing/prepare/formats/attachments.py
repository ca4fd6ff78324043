"""A row's images and other media: the columns that list them, and the places in a chat where they go."""

from packing.media.kinds import IMAGE, KINDS, VIDEO, Kind, PlacedPart, kind_of_file
from packing.media.references import located
from packing.prepare.formats.values import Unread, as_list, is_empty
from packing.prepare.rows import Record, Turn


def listed(field: str, value: object) -> list[object]:
    """The entries of a column that holds one item or a list."""
    if is_empty(value):
        return []
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        value = as_list(field, value)
    if not isinstance(value, list):
        return [value]
    return [value] if field == VIDEO.field and value and all(map(_is_frame, value)) else value


def _is_frame(item: object) -> bool:
    """Whether an entry of a column of videos is an image, and so only a part of one."""
    item = _file_of(item)
    if isinstance(item, dict):
        item = item.get("bytes") or item.get("path") or item.get("url")
    if isinstance(item, bytes):
        return item.startswith((b"\x89PNG", b"\xff\xd8\xff")) or item[8:12] == b"WEBP"
    return isinstance(item, str) and (item.startswith("data:image/") or kind_of_file(item) is IMAGE)


def attach(messages: list[Turn], values: Record, root: str, *, asking: int) -> Record:
    """Turns each placeholder into a part, in place. Gives each kind's field, with a file for each of its parts.

    `values` has the columns' items by field. A chat that marks no place gets them at the start of a user turn: the
    first or the last, as `asking` says.
    """
    in_parts = {part["type"] for turn in messages if not isinstance(turn["content"], str) for part in turn["content"]}
    fields = {}
    for kind in reversed(KINDS.values()):  # Each goes before those that are placed already.
        items = values.get(kind.field, [])
        if items or kind.name in in_parts:
            fields[kind.field] = [
                located(kind, _file_of(item), root) for item in _placed(kind, messages, items, asking)
            ]
    return {field: files for field, files in fields.items() if files}


def _file_of(item: object) -> object:
    if isinstance(item, list):
        return list(map(_file_of, item))
    return item.file if isinstance(item, Unread) else item


def _placed(kind: Kind, messages: list[Turn], items: list[object], asking: int) -> list[object]:
    slots: list[object] = []
    for message in messages:
        content = message["content"]
        if not isinstance(content, str) or kind.marker in content:
            message["content"] = _split(kind, content, slots)
    if items and not slots and (users := [message for message in messages if message["role"] == "user"]):
        content = users[asking]["content"]
        parts = _split(kind, f"{kind.marker}\n" * len(items) + (content if isinstance(content, str) else ""), slots)
        placed = [PlacedPart(part) if part["type"] == kind.name else part for part in parts]
        users[asking]["content"] = placed if isinstance(content, str) else placed + content
    if len(items) == len(slots):
        return items
    if len(items) != (empty := slots.count(None)):
        without = f"add the {kind.field} or, to read the text alone, set `columns: {{{kind.field}: null}}`"
        advice = f"put one {kind.marker} where each {kind.name} goes" if items else without
        raise ValueError(f"the row has {empty} {kind.name} placeholder(s) but {len(items)} {kind.name}(s); {advice}")
    rest = iter(items)
    return [next(rest) if slot is None else slot for slot in slots]


def _split(kind: Kind, content: str | list[Record], slots: list[object]) -> list[Record]:
    """The parts of a turn. Adds to `slots` the item that each part of this kind names, or None."""
    parts: list[Record] = []
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        if part["type"] == kind.name:
            slots.append(part[kind.name])
            parts.append({"type": kind.name})
        elif part["type"] != "text":
            parts.append(part)
        else:
            for index, text in enumerate(part["text"].split(kind.marker)):
                if index:
                    slots.append(None)
                    parts.append({"type": kind.name})
                if text:
                    parts.append({**part, "text": text})
    return parts
