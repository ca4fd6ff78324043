"""The 64-bit hash of a row's content. Held-out splits and continued plans rest on it, so its values never change."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from packing.core.archives import without_place
from packing.media.kinds import items_of
from packing.prepare.formats.values import Unread
from packing.prepare.rows import Row

_STRUCTURE = ("tool_calls", "reasoning_content")
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
_LAST_SENTENCE = re.compile(r"(?<=[.?!:。？！\n])[^.?!:。？！\n]*+\Z")
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


def row_hashes(rows: Iterable[Row]) -> NDArray[np.uint64]:
    """Of what each row says: not of its other columns, its loss flags, or how and where its file stores it."""
    return np.frombuffer(b"".join([row.origin or _hash(spelled(row.fields)) for row in rows]), "<u8")


def group_hashes(rows: Iterable[Row], own: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Rows that have the same one stay on one side of a split. `own` are their `row_hashes`."""
    groups = own.copy()
    for position, row in enumerate(rows):
        if row.group:
            groups[position] = int.from_bytes(row.group, "little")
    return groups


def key_hash(values: Sequence[object]) -> bytes:
    """Of a row's `split_by` columns. A number is the same in JSON and in a table, which holds it as text."""
    keys = [int(value) if isinstance(value, str) and _WHOLE.fullmatch(value) else value for value in values]
    return value_hash({"split_by": keys[0] if len(keys) == 1 else keys})


def prompt_hash(content: Mapping[str, Any]) -> bytes:
    """Of all that comes before the first answer with loss, whatever the row's shape. Empty if nothing does."""
    if "input_ids" in content:
        start = content["loss_mask"].index(1) if 1 in content.get("loss_mask", ()) else 0
        return _hash(spelled({"input_ids": content["input_ids"][:start]})) if start else b""
    if "messages" in content:
        turns = content["messages"]
        answers = [number for number, turn in enumerate(turns) if turn["role"] == "assistant"]
        learnt = [number for number in answers if turns[number].get("weight", 1)]
        asked = turns[: (learnt or answers or [len(turns)])[0]]
    elif content.get("plain"):  # It was cut where the answers part, which is later if they begin alike.
        asked = [{"role": "user", "content": _LAST_SENTENCE.sub("", content["prompt"]) or content["prompt"]}]
    else:
        asked = [{"role": "user", "content": content.get("prompt", "")}]
    asked = [turn | {"content": turn["content"].strip()} if type(turn["content"]) is str else turn for turn in asked]
    return _hash(spelled({**content, "messages": asked})) if any(turn["content"] for turn in asked) else b""


def value_hash(value: object) -> bytes:
    return _hash(_canonical(value))


def _hash(text: str) -> bytes:
    return blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()


def spelled(fields: Mapping[str, Any]) -> str:
    """The content as one text. A pair is spelled like the chat that it stands for."""
    if "text" in fields:
        return "text\0" + fields["text"]
    if "messages" in fields:
        pieces: list[str] = []
        for turn in fields["messages"]:
            content = turn["content"]
            if type(content) is not str:
                content = "".join(part.get("text", f"\0{part['type']}\0") for part in content)
            pieces += (turn["role"], content)
            if len(turn) > 2:
                pieces += [_canonical(turn[key]) for key in _STRUCTURE if turn.get(key)]
        if "tools" in fields:
            pieces.append(_canonical(fields["tools"]))
        if items := items_of(fields):
            pieces.append(_canonical([_as_given(item.file) for item in items]))
        return "\0".join(pieces)
    if "prompt" in fields:
        return f"user\0{fields['prompt']}\0assistant\0{fields['completion']}"
    if "input_ids" in fields:
        return "input_ids\0" + blake2b(np.array(fields["input_ids"], "<i8").tobytes()).hexdigest()
    return "\0sequence\0".join(map(spelled, fields.get("sequences", ())))


def _as_given(file: str | bytes) -> str | bytes:
    return file if isinstance(file, bytes) else without_place(getattr(file, "given", file))


def _as_any_file_has_it(value: object) -> object:
    """A table adds null keys to objects, and turns whole numbers into floats."""
    if isinstance(value, dict):
        return {key: _as_any_file_has_it(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_as_any_file_has_it(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _as_text(value: object) -> str:
    value = value.file if isinstance(value, Unread) else value
    return blake2b(value).hexdigest() if isinstance(value, bytes) else str(value)


_encode = json.JSONEncoder(sort_keys=True, ensure_ascii=False, separators=(",", ":"), default=_as_text).encode


def _canonical(value: object) -> str:
    """What `_encode` gives defines the hash. orjson gives the same far sooner, but for nulls and some floats."""
    try:
        quick = orjson.dumps(value, option=orjson.OPT_SORT_KEYS | orjson.OPT_PASSTHROUGH_DATETIME)
        if b"null" not in quick and b".0" not in quick and b"0e" not in quick.translate(_ZEROS):
            return quick.decode()
    except TypeError:
        pass
    return _encode(_as_any_file_has_it(value))
