"""The turns of a chat, from OpenAI's, ShareGPT's and LLaMA-Factory's spellings to one."""

import json
import re
from typing import Any

from packing.core.checks import nearest, shown
from packing.prepare.formats.values import as_list, as_object, as_string, is_empty, parse_json, unpacked

Message = dict[str, Any]

_CALL = "function_call"
_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bard", "bing"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "function_response"), "tool"),
    **dict.fromkeys((_CALL, "tool_call"), _CALL),
}
_KEYS = {
    **dict.fromkeys(("role", "from", "speaker"), "role"),
    **dict.fromkeys(("content", "value", "text"), "content"),
    **dict.fromkeys(("weight", "loss", "loss_mask", "train", "training"), "weight"),
    **dict.fromkeys(("tool_calls", _CALL), "tool_calls"),
}
# One object for a question and its answer, as in Capybara, Firefly and The Cauldron.
_EXCHANGES = (("user", "assistant"), ("human", "assistant"), ("input", "output"), ("question", "answer"))
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_TURN_AS_TEXT = re.compile(r"""\s*+(?:\[\s*+)?\{\s*+["'](?:role|from|content|value)["']""")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "source", "base64")
_MEDIA_KEYS = frozenset(("image", "images", "audio", "audios", "video", "videos"))


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and {"role", "content"} <= {_KEYS.get(key.strip().lower()) for key in value}


def holds_turns(name: str, value: Any) -> bool:
    """Whether a prompt or a completion is one turn or a list of them, which a table holds as text."""
    if isinstance(value, str):
        try:  # A single turn as text may be the very JSON that is asked for.
            value = unpacked(name, value) if value.startswith("[") and _TURN_AS_TEXT.match(value) else None
        except ValueError:
            return False
    return is_turn(value[0] if isinstance(value, list) and value else value)


def turns(name: str, value: Any) -> list[Message]:
    """New messages. An image part still holds the image that it names, under `image`, or None."""
    items = unpacked(name, value)
    if is_turn(items) and all(isinstance(each, list) for each in items.values()):
        # Hugging Face's Sequence feature stores a list of objects as an object of lists.
        if len({len(each) for each in items.values()}) > 1:
            raise ValueError(f"the lists in {name} differ in length")
        items = [dict(zip(items, each, strict=True)) for each in zip(*items.values(), strict=True)]
    items = [items] if is_turn(items) else as_list(name, items)
    if items and all(isinstance(item, str) and not _TURN_AS_TEXT.match(item) for item in items):
        if len(items) % 2:
            raise ValueError(f"{name} holds {len(items)} texts without roles; give a user's and an answer by turns")
        items = [items[i : i + 2] for i in range(0, len(items), 2)]  # UltraChat.
    messages: list[Message] = []
    for index, item in enumerate(items):
        try:
            messages += map(_turn, _exchange(item) or [item])
        except ValueError as error:
            raise ValueError(f"{name}[{index}]: {error}") from None
    return messages


def _exchange(item: Any) -> list[Message]:
    """The two turns of an entry that holds a question and its answer, as Alpaca's history does."""
    if isinstance(item, dict) and "role" not in item and "from" not in item:
        keys = next((keys for keys in _EXCHANGES if item.keys() >= set(keys)), ())
        if keys and (lost := [key for key in item if key not in (*keys, "source") and not is_empty(item[key])]):
            raise ValueError(f"the turn has {lost[0]!r} beside {keys[0]!r} and {keys[1]!r}, which would be lost")
        item = [item[key] for key in keys]
    if isinstance(item, list) and len(item) == 2:
        return [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
    return []


def _turn(item: Any) -> Message:
    message: Message = {}
    for key, value in (item if isinstance(item, dict) else as_object("the turn", item)).items():
        # ShareGPT's pages left a second rendering of some answers under `text`.
        if value is not None and not (key == "text" and isinstance(item, dict) and item.get("value")):
            known = _KEYS.get(key) or _KEYS.get(key.strip().lower(), key)
            if known == "masked" and value in (0, 1):  # torchtune's opposite of a weight.
                known, value = "weight", not value
            if message.setdefault(known, value) != value:
                raise ValueError(f"the turn gives its {known} twice, the second time as {key!r}; keep one")
    given = message.get("role")
    role = _ROLES.get(given.strip().lower().replace("-", "_")) if isinstance(given, str) else None
    if role is None:
        found = f"the turn has no role (its keys are {shown(list(message))})" if given is None else None
        raise ValueError(
            f"{found or f'the role is {shown(given)}'}; use system, user, assistant or tool.{nearest(given, _ROLES)}"
        )
    if role == _CALL:
        role, message["tool_calls"] = "assistant", message.pop("content", None)
    message["role"] = role
    if len(message) > 2 or "content" not in message:
        _settle_extras(message)
    if not isinstance(message.get("content"), str):
        message["content"] = _content(message)
    return message


def _settle_extras(message: Message) -> None:
    if not is_empty(calls := message.pop("tool_calls", None)) and (calls := _objects("tool_calls", calls)):
        message["tool_calls"] = [_tool_call(call) for call in calls]
    if "weight" in message:
        if message["weight"] not in (0, 1):
            raise ValueError(f"weight is {shown(message['weight'])}; use 1 to learn from the turn or 0 not to")
        message["weight"] = int(message["weight"])
    for key in sorted(_MEDIA_KEYS.intersection(message)):
        if not is_empty(message[key]):
            raise ValueError(f"the turn has {key!r}, which would be lost; only image parts and text are read")


def _content(message: Message) -> str | list[dict[str, Any]]:
    content = message.get("content")
    if content is None and "tool_calls" in message:
        return ""
    typed = isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") in _TEXT_PARTS + _IMAGE_PARTS for part in content
    )
    if message["role"] == "tool" and content is not None and not (typed and content):
        try:
            return json.dumps(content, ensure_ascii=False)  # A tool may return any JSON.
        except TypeError:
            return as_string("content", content)
    if not isinstance(content, list):
        return as_string("content", content)
    parts = [_part(part) for part in content]
    return "".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _part(item: Any) -> dict[str, Any]:
    part = {"text": item} if isinstance(item, str) else as_object("a content part", item)
    image = next((part[key] for key in _IMAGE_KEYS if key in part), None)
    kind = part.get("type", "text" if image is None else "image")
    if kind in _TEXT_PARTS:
        return {"type": "text", "text": as_string("a text part's text", part.get("text"))}
    if kind in _IMAGE_PARTS:
        if "type" not in part and not is_empty(part.get("text")):
            raise ValueError("a content part has both text and an image; give each its own part")
        return {"type": "image", "image": image}
    raise ValueError(f"a content part has the type {shown(kind)}; only text and image parts are read")


def _objects(name: str, value: Any) -> list[dict[str, Any]]:
    items = unpacked(name, value)
    if items is None:
        return []
    return [
        as_object(f"one of {name}", item) for item in ([items] if isinstance(items, dict) else as_list(name, items))
    ]


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    if "function" not in call:
        outer: dict[str, Any] = {key: call.pop(key) for key in ("id", "type") if key in call}
        call = {**outer, "function": call}
    function = as_object("a tool call's function", call["function"])
    as_string("a tool call's name", function.get("name"))
    if "arguments" not in function:
        function["arguments"] = function.pop("parameters", {})
    # OpenAI keeps the arguments in a string. Chat templates expect an object, and would quote the string again.
    if isinstance(function["arguments"], str):
        try:
            parsed = parse_json(function["arguments"])
        except json.JSONDecodeError:
            parsed = None
        if isinstance(parsed, dict):
            function["arguments"] = parsed
    return {**call, "type": call.get("type", "function"), "function": function}


def tool_list(value: Any) -> list[dict[str, Any]]:
    return [] if is_empty(value) else _objects("tools", value)
