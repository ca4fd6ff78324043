"""The turns of a chat, from every vendor's and trainer's spelling to one."""

import json
import re
from typing import Any

from packing.core.checks import nearest, shown
from packing.media.kinds import FIELDS, KINDS
from packing.prepare.formats.columns import Context
from packing.prepare.formats.content_parts import are_parts, is_item, joined, read_parts, turn_of_parts
from packing.prepare.formats.loss_flags import FLAGS, RANGES, is_bad, ranges_as_parts, take_weight
from packing.prepare.formats.tools import tool_calls, written_calls
from packing.prepare.formats.values import as_list, as_object, as_string, exchange, is_empty, unpacked
from packing.prepare.rows import Turn

_CALL = "function_call"
_SPEAKERS = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(
        ("assistant", "ai", "agent", "gpt", "chatgpt", "model", "bot", "chatbot", "bard", "bing"), "assistant"
    ),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "function_response"), "tool"),
}
_ROLES = _SPEAKERS | dict.fromkeys((_CALL, "tool_call"), _CALL)
_KEYS = {
    **dict.fromkeys(("role", "from", "speaker"), "role"),
    **dict.fromkeys(("content", "value", "text"), "content"),
    **dict.fromkeys(("tool_calls", _CALL), "tool_calls"),
    **{key: key for key in (*FLAGS, *RANGES)},
}
# LangChain's and some logs' names for the role, in a turn that has no other.
_OTHER_ROLES = ("type", "sender")
_NAMES_A_CHAT = re.compile(r"(?i)(?:conv|chat|session|thread|dialog|tree|episode).*id")
# Gemini's and Cohere's names for the content, in a turn that has no other.
_OTHER_CONTENT = ("parts", "message", "tool_results")
# One object for a question and its answer, as in XTuner, Capybara, Firefly and The Cauldron.
_EXCHANGES = (("user", "assistant"), ("human", "assistant"), ("input", "output"), ("question", "answer"))
_TURN_AS_TEXT = re.compile(r"""\s*+(?:\[\s*+)?\{\s*+["'](?:role|from|content|value)["']""")
_TIGHT_TRANSCRIPT = re.compile(r"(?:\A\s*|\n\n?)(Human|Assistant): ?")  # Without blank lines.
_TRANSCRIPT = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_MEDIA_KEYS = FIELDS.union(KINDS)
_VERDICTS = ("label", "kto_tag", "is_correct", "correct")
_RARE_KEYS = _MEDIA_KEYS.union(FLAGS, RANGES, _VERDICTS)


def is_turn(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {_KEYS.get(name := str(key).strip().lower(), name) for key in value}
    has_role = "role" in keys or any(is_speaker(value.get(key)) for key in _OTHER_ROLES)
    return has_role and not keys.isdisjoint(("content", "tool_calls", *_OTHER_CONTENT))


def is_speaker(value: object) -> bool:
    return isinstance(value, str) and value.lower() in _SPEAKERS


def opens_a_chat(value: object) -> bool:
    """Whether a list that begins so is one chat. A letter with `from` and `text` is a row."""
    return is_item(value) or (isinstance(value, dict) and is_turn(value) and any(map(is_speaker, value.values())))


def check_one_chat(items: list[Any]) -> None:
    for key in filter(_NAMES_A_CHAT.fullmatch, items[0]):
        if any(isinstance(item, dict) and item.get(key) != items[0][key] for item in items):
            raise ValueError(f"the list holds the turns of several chats, as their {key!r} shows; give each as a row")


def holds_turns(name: str, value: object) -> bool:
    """Whether a prompt or a completion is one turn or a list of them, which a table holds as text."""
    if isinstance(value, str):
        try:  # A single turn as text may be the very JSON that is asked for.
            value = unpacked(name, value) if value.startswith("[") and _TURN_AS_TEXT.match(value) else None
        except ValueError:
            return False
    if not isinstance(value, list):
        return is_turn(value)
    return bool(value) and (is_turn(value[0]) or is_item(value[0]))


def holds_chat(value: object) -> bool:
    """Whether a column can only be a chat, whatever its name."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and (
        holds_turns("", value) or "parts" in first or any(first.keys() >= set(keys) for keys in _EXCHANGES[:2])
    )


def is_transcript(value: object) -> bool:
    """Anthropic's older form: one text, in which `Human:` and `Assistant:` each follow a blank line."""
    return isinstance(value, str) and (start := _TRANSCRIPT.match(value)) is not None and start[1] == "Human"


def turns(name: str, value: object, context: Context) -> list[Turn]:
    """New messages. An image part still holds the image that it names, under `image`, or None."""
    items = _items(name, value)
    messages = plain_start(items)
    if len(messages) == len(items):
        return messages
    for index, item in enumerate(items[len(messages) :], len(messages)):
        if plain := plain_start([item]):
            messages += plain
            continue
        try:
            for each in _exchange(item, context) or [item]:
                messages += _turn(each, context)
        except ValueError as error:
            raise ValueError(f"{name}[{index}]: {error}") from None
    return joined(messages, context)


def plain_start(items: list[Any]) -> list[Turn]:
    """The turns up to the first that is more than a role and a text. In the usual chat, that is all of them."""
    messages = []
    try:
        role, content = ("role", "content") if "role" in items[0] else ("from", "value")
        for item in items:
            if len(item) != 2 or content not in item or type(text := item[content]) is not str:
                break
            messages.append({"role": _SPEAKERS[item[role]], "content": text})
    except (LookupError, TypeError):
        pass
    return messages


def _items(name: str, value: Any) -> list[Any]:
    if type(value) is list and value and type(value[0]) is dict:
        return value
    if is_transcript(value):
        pieces = (_TRANSCRIPT if "\n\nAssistant:" in value else _TIGHT_TRANSCRIPT).split(value)
        return [{"role": role, "content": text} for role, text in zip(pieces[1::2], pieces[2::2], strict=True)]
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
        return [items[i : i + 2] for i in range(0, len(items), 2)]  # UltraChat.
    return items


def _exchange(item: object, context: Context) -> list[Turn]:
    """The turns of an entry that holds a question and its answer, as Alpaca's history does."""
    if isinstance(item, list) and len(item) == 2:
        return exchange(*item)
    if not isinstance(item, dict) or "role" in item or "from" in item or is_item(item):
        return []
    keys = next((keys for keys in _EXCHANGES if item.keys() >= set(keys)), None)
    if keys is None:
        return []
    rest = {key: value for key, value in item.items() if key not in (*keys, "source") and not is_empty(value)}
    system = [{"role": "system", "content": rest.pop("system")}] if "system" in rest else []
    question, answer = exchange(*(item[key] for key in keys))
    answer |= {key: rest.pop(key) for key in FLAGS if key in rest}
    if lost := next((key for key in rest if not context.ignores(key)), None):
        raise ValueError(
            f"the turn has {lost!r} beside {keys[0]!r} and {keys[1]!r}, which would be lost; "
            f"to go without it, set `ignore: [{lost}]`"
        )
    return [*system, question, answer]


def _turn(item: Any, context: Context) -> list[Turn]:
    """One entry may give several turns, as Anthropic's user also brings the results of tools."""
    message = {"role": "assistant", "content": [item]} if is_item(item) else _with_known_keys(item)
    role = _role(message)
    message["role"] = "assistant" if role == _CALL else role
    if role == _CALL:
        message["content"], message["tool_calls"] = written_calls(message.get("content"))
    if len(message) > 2 or "content" not in message:
        _settle_extras(message, context)
    content = message.get("content")
    if isinstance(content, str):
        return [message]
    if content is None and "tool_calls" in message:
        return [message | {"content": ""}]
    if role == "tool" and content is not None and not are_parts(content):
        return [message | {"content": _as_json(content)}]
    if not isinstance(content, list):
        as_string("content", content)
    parts = read_parts(content, context)
    results = [turn for part in parts if part["type"] == "result" for turn in _turn(part["turn"], context)]
    rest = [part for part in parts if part["type"] not in ("result", "tools")]
    if len(rest) < len(parts) and "tool_calls" not in message and not any(part.get("text", True) for part in rest):
        return results
    return [*results, turn_of_parts(message, rest, context)]


def _with_known_keys(item: Any) -> Turn:
    message: Turn = {}
    for key, value in (item if isinstance(item, dict) else as_object("the turn", item)).items():
        # ShareGPT's pages left a second rendering of some answers under `text`.
        if value is not None and not (key == "text" and isinstance(item, dict) and item.get("value")):
            known = _KEYS.get(key) or _KEYS.get(str(key).strip().lower(), key)
            if message.setdefault(known, value) != value:
                raise ValueError(f"the turn gives its {known} twice, the second time as {key!r}; keep one")
    if "role" not in message and (other := next((key for key in _OTHER_ROLES if is_speaker(message.get(key))), None)):
        message["role"] = message.pop(other)
    if "content" not in message and (other := next((key for key in _OTHER_CONTENT if key in message), None)):
        message["content"] = message.pop(other)
        if other == "parts":
            message.setdefault("role", "user")
    if message.get("type") == "message":  # A Responses item.
        message = {key: value for key, value in message.items() if key not in ("type", "id", "status")}
    return message


def _role(message: Turn) -> str:
    given = message.get("role")
    if isinstance(given, str) and (role := _ROLES.get(given.strip().lower().replace("-", "_"))):
        return role
    found = f"the turn has no role (its keys are {shown(list(message))})" if given is None else None
    raise ValueError(
        f"{found or f'the role is {shown(given)}'}; use system, user, assistant or tool.{nearest(given, _ROLES)}"
    )


def _settle_extras(message: Turn, context: Context) -> None:
    if calls := tool_calls(message.pop("tool_calls", None)):
        message["tool_calls"] = calls
    if _RARE_KEYS.isdisjoint(message):
        return
    if (weight := take_weight(message, context)) is not None:
        message["weight"] = weight
        if weight and message["role"] != "assistant":
            context.notes.append(f"a {message['role']} turn asks for loss, which it gets only under `loss: all`")
    for key in _VERDICTS:
        if is_bad(message.get(key)) and message["role"] == "assistant" and weight != 0 and not context.ignores(key):
            context.refuse(
                key,
                f"a turn's {key!r} marks it as a bad answer, which would be learnt as a good one; give it `weight: 0` "
                f"with a `convert` function, or to learn it anyway, set `ignore: [{key}]`",
            )
    for key in RANGES:
        if not is_empty(ranges := message.pop(key, None)) and not context.ignores(key):
            message["content"] = ranges_as_parts(key, ranges, message.get("content"))
    for key in sorted(_MEDIA_KEYS.intersection(message)):
        is_turned_off = context.ignores(key) or key.removesuffix("s") in context.left_out
        if is_turned_off:
            del message[key]
        elif not is_empty(message[key]):
            raise ValueError(
                f"the turn has {key!r}, which would be lost, as media are read only from content parts and columns; "
                f"to go without it, set `ignore: [{key}]`"
            )


def _as_json(content: object) -> str:
    try:
        return json.dumps(content, ensure_ascii=False)  # A tool may return any JSON.
    except TypeError:
        return as_string("content", content)


def system_text(name: str, value: object, context: Context) -> str:
    """A system prompt may be Anthropic's or Bedrock's text blocks, or Gemini's turn."""
    if isinstance(value, dict):
        value = value.get("parts", value)
    if isinstance(value, list):
        value = turn_of_parts({"role": "system"}, read_parts(value, context), context)["content"]
    if not isinstance(value, str):
        raise ValueError(f"{name} is {shown(value)}; a system prompt must be a string, or else set `ignore: [{name}]`")
    return value
