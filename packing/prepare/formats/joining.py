"""One turn from its pieces: its parts, or the entries in which a file gives its reasoning, text and calls apart.

A model writes all of these before it stops. As separate turns, each would teach it to stop early.
"""

from typing import Any

from packing.prepare.formats.context import Context
from packing.prepare.formats.loss_flags import Message
from packing.prepare.formats.parts import Part

_REASONING = "reasoning_content"
_JOINED = ("role", "content", "weight", "tool_calls", _REASONING)


def turn_of_parts(message: Message, parts: list[Part], context: Context) -> Message:
    """The message with these parts in the place of its content. Text alone, all of it alike in loss, is a string."""
    turn = dict(message)
    is_learnt = turn["role"] == "assistant"
    # A part's own flag stands above its turn's.
    weights = [part.get("weight", turn.get("weight", 1)) if is_learnt else 1 for part in parts]
    content: list[dict[str, Any]] = []
    # The weights of reasoning and calls, which have no loss of their own.
    whole = [turn.get("weight", 1) for key in ("tool_calls", _REASONING) if is_learnt and turn.get(key)]
    for part, weight in zip(parts, weights, strict=True):
        if part["type"] == "image":
            content.append({"type": "image", "image": part["image"]})
        elif part["type"] == "text":
            content.append({"type": "text", "text": part["text"], **({} if weight else {"weight": 0})})
        elif not is_learnt:
            raise ValueError(f"a {turn['role']} turn has {part['type']}, which only an assistant's can have")
        elif part["type"] == "calls":
            turn["tool_calls"] = [*turn.get("tool_calls", ()), *part["calls"]]
            whole.append(weight)
        elif part["text"]:
            turn[_REASONING] = "\n\n".join(filter(None, (turn.get(_REASONING), part["text"])))
            whole.append(weight)
    if is_learnt and parts:
        if not (any(weights + whole) and all(whole)):
            if any(part.get("text") for part in content if "weight" not in part):
                context.notes.append("a call or reasoning without loss leaves the text of its turn without loss too")
            turn["weight"] = 0
            content = [{key: value for key, value in part.items() if key != "weight"} for part in content]
        elif not (all(weights) and turn.get("weight", 1)):
            turn.pop("weight", None)
    is_plain = all(part["type"] == "text" and "weight" not in part for part in content)
    turn["content"] = "".join(part["text"] for part in content) if is_plain else content
    return turn


def joined(messages: list[Message], context: Context) -> list[Message]:
    result: list[Message] = []
    for message in messages:
        if result and result[-1]["role"] == message["role"] == "assistant" and _continues(result[-1], message):
            first = result.pop()
            others = {key: value for key, value in (first | message).items() if key not in _JOINED}
            gap = [{"type": "text", "text": "\n\n"}] if first["content"] and message["content"] else []
            gap = [part | {"weight": first.get("weight", 1)} for part in gap]
            message = turn_of_parts(
                {"role": "assistant", **others}, [*_as_parts(first), *gap, *_as_parts(message)], context
            )
        result.append(message)
    return result


def _continues(first: Message, second: Message) -> bool:
    if any(first[key] != second[key] for key in first.keys() & second.keys() if key not in _JOINED):
        return False  # Two speakers, or two channels.
    if "tool_calls" in first:
        return "tool_calls" in second and not second["content"]
    return "tool_calls" in second or (_REASONING in first and not first["content"])


def _as_parts(message: Message) -> list[Part]:
    content = message["content"]
    parts = [{"type": "reasoning", "text": str(message[_REASONING])}] if message.get(_REASONING) else []
    if content:
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    if "tool_calls" in message:
        parts.append({"type": "calls", "calls": message["tool_calls"]})
    return [{"weight": message.get("weight", 1), **part} for part in parts]
