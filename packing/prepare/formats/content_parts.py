"""The parts of a turn's content, from every vendor's spelling to a few kinds."""

import json
import re
from collections.abc import Callable
from typing import Any

from packing.core.checks import shown
from packing.media.kinds import IMAGE, KINDS, kind_of_file
from packing.prepare.formats.columns import Context
from packing.prepare.formats.loss_flags import take_weight
from packing.prepare.formats.tools import tool_calls, tool_list, vendor_call
from packing.prepare.formats.values import as_list, as_object, as_string, is_empty
from packing.prepare.rows import Turn

# {"type": "text" or "reasoning", "text"}, {"type": "image", "image"} and so for other media,
# {"type": "calls", "calls"}, {"type": "result", "turn"} or {"type": "tools"}, each perhaps with a `weight`.
Part = dict[str, Any]

_TEXT_KEYS = ("text", "value", "content", "thinking", "refusal")
_TYPES_OF_MEDIA = {spelling: name for name in KINDS for spelling in (name, f"{name}_url", f"input_{name}")}
_FILE_KEYS = ("url", "path", "source", "base64", "data")
_STRETCH = re.compile(r"(?i)(?:(?:video|audio)_?)?(?:start|end)(?:_?(?:time|offset))?|offset")
# What vendors add for their own servers, and a model never sees.
_BOOKKEEPING = frozenset(
    ("type", "id", "status", "index", "signature", "thoughtSignature", "cache_control", "encrypted_content", "format")
)


def _take(part: Part, keys: tuple[str, ...]) -> Any:
    return next((part.pop(key) for key in keys if key in part), None)


def _text(part: Part, context: Context) -> Part:
    kind = "reasoning" if part.pop("thought", False) else "text"  # Gemini.
    return {"type": kind, "text": as_string("a text part's text", _take(part, _TEXT_KEYS))}


def _reasoning(part: Part, context: Context) -> Part:
    found = _take(part, ("reasoningText", *_TEXT_KEYS))
    summary = part.pop("summary", None)  # OpenAI's Responses may give no more than that.
    found = found or summary or ""
    if not found and (part.get("encrypted_content") or _take(part, ("data", "redactedContent"))):
        context.note_unread("reasoning", "a turn's reasoning is encrypted, and is left out")
    blocks = found if isinstance(found, list) else [found]
    texts = [block.get("text") if isinstance(block, dict) else block for block in blocks]
    return {"type": "reasoning", "text": "\n\n".join(as_string("the reasoning", text) for text in texts)}


def _medium(part: Part, context: Context) -> Part:
    kind = _TYPES_OF_MEDIA.get(part.get("type") or next((key for key in part if key in _TYPES_OF_MEDIA), ""), "image")
    own_keys = [key for key, name in _TYPES_OF_MEDIA.items() if name == kind]
    _check_whole(kind, part, context)
    return {"type": kind, kind: _take(part, (*own_keys, *_FILE_KEYS, "value", "content"))}


def _file(part: Part, context: Context) -> Part:
    """Gemini's, which may be of any kind."""
    form, uri = _take(part, ("mimeType", "mime_type")), _take(part, ("fileUri", "file_uri"))
    kind = str(form).partition("/")[0] if form else (kind_of_file(str(uri)) or IMAGE).name
    if kind not in KINDS:
        raise ValueError(f"a content part holds {shown(form)}; of media, only images, video and audio are read")
    _check_whole(
        kind,
        part | as_object("a video's settings", part.get("videoMetadata") or part.get("video_metadata") or {}),
        context,
    )
    return {"type": kind, kind: uri or {"data": part.pop("data", None)}}


def _check_whole(kind: str, part: Part, context: Context) -> None:
    for key in filter(_STRETCH.fullmatch, part):
        if part[key] and kind not in context.left_out and not context.ignores(key):
            raise ValueError(
                f"its {key!r} chooses a stretch of the {kind}, and all of it would be learnt; cut the file, or to go "
                f"without, set `ignore: [{key}]`"
            )


def _call(part: Part, context: Context) -> Part:
    if "value" in part:  # LLaMA-Factory.
        return {"type": "calls", "calls": tool_calls(part.pop("value"))}
    call = vendor_call(part)
    for key in ("name", "arguments", "parameters", "input", "args", "call_id", "toolUseId"):
        part.pop(key, None)
    return {"type": "calls", "calls": [call]}


def _result(part: Part, context: Context) -> Part:
    turn = {"role": "tool", "content": _take(part, ("content", "output", "response", "value"))}
    if turn["content"] is None:
        turn["content"] = ""
    elif isinstance(turn["content"], list) and all(map(_is_bedrock_block, turn["content"])):
        turn["content"] = [_bedrock_block(block) for block in turn["content"]] or ""
    if identifier := _take(part, ("tool_use_id", "toolUseId", "call_id", "tool_call_id", "id")):
        turn["tool_call_id"] = identifier
    if "name" in part:
        turn["name"] = part.pop("name")
    if part.pop("is_error", False) or part.get("status") == "error":
        turn["is_error"] = True
    return {"type": "result", "turn": turn}


def _is_bedrock_block(block: object) -> bool:
    return isinstance(block, dict) and len(block) == 1 and next(iter(block)) in ("text", "json", *KINDS)


def _bedrock_block(block: Part) -> Part:
    if "json" in block:
        return {"type": "text", "text": json.dumps(block["json"], ensure_ascii=False, default=str)}
    return {"type": next(iter(block)), **block}


def _tools(part: Part, context: Context) -> Part:
    context.tools += [tool for tool in tool_list(part.pop("value", None)) if tool not in context.tools]
    return {"type": "tools"}


_Reader = Callable[[Part, Context], Part]
_BY_TYPE: dict[str, _Reader] = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), _text),
    **dict.fromkeys(_TYPES_OF_MEDIA, _medium),
    **dict.fromkeys(("reasoning", "thinking", "redacted_thinking"), _reasoning),
    **dict.fromkeys(("tool_use", "tool_call", "function_call"), _call),
    **dict.fromkeys(("tool_result", "function_call_output"), _result),
    "tools": _tools,
}
# Bedrock and Gemini give no type: a part's one key says what it holds.
_BY_KEY: dict[str, _Reader] = {
    **dict.fromkeys(("toolUse", "functionCall", "function_call"), _call),
    **dict.fromkeys(("toolResult", "functionResponse", "function_response"), _result),
    **dict.fromkeys(("inlineData", "inline_data", "fileData", "file_data"), _file),
    "reasoningContent": _reasoning,
}


def is_item(value: object) -> bool:
    """Whether this is one of OpenAI's Responses items that stand between turns, without a role."""
    return (
        isinstance(value, dict)
        and value.get("role") is None
        and value.get("type") in ("function_call", "function_call_output", "reasoning")
    )


def are_parts(content: object) -> bool:
    """Whether what a tool returned is content, rather than JSON that happens to be a list."""

    def is_part(item: object) -> bool:
        if not isinstance(item, dict):
            return False
        reader = _BY_TYPE.get(str(item.get("type"))) or _BY_KEY.get(next(iter(item), ""))
        return reader in (_text, _medium, _result)

    return isinstance(content, list) and bool(content) and all(map(is_part, content))


def read_parts(content: object, context: Context) -> list[Part]:
    parts = [_part(item, context) for item in as_list("content", content)]
    return [part for part in parts if part["type"] not in context.left_out]


def _part(item: object, context: Context) -> Part:
    given = {"text": item} if isinstance(item, str) else as_object("a content part", item)
    weight = take_weight(given, context)
    reader: _Reader | None
    if "type" in given:
        reader = _BY_TYPE.get(str(given["type"]))
    elif key := next((key for key in given if key in _BY_KEY), None):
        reader = _BY_KEY[key]
        given = {**as_object(key, given.pop(key)), **given}
    elif not given.keys().isdisjoint((*_TYPES_OF_MEDIA, *_FILE_KEYS[:-1])):
        if not is_empty(given.get("text")):
            raise ValueError("a content part has both text and media; give each its own part")
        reader = _medium
    elif "cachePoint" in given:
        return {"type": "text", "text": ""}
    else:
        reader = None if given and given.keys().isdisjoint(_TEXT_KEYS) else _text
    if reader is None:
        raise ValueError(
            f"a content part has the type {shown(given.get('type', next(iter(given), None)))}; "
            "only text, images, video, audio, reasoning, tool calls and their results are read"
        )
    part = reader(given, context)
    for name, value in given.items():
        if name not in _BOOKKEEPING and not is_empty(value):
            context.note_unread(name, f"nothing reads the key {shown(name)} of a content part")
    return part if weight is None else {**part, "weight": weight}


# One turn from its pieces: its parts, or the entries in which a file gives its reasoning, text and calls apart.
# A model writes all of these before it stops. As separate turns, each would teach it to stop early.


_REASONING = "reasoning_content"
_JOINED = ("role", "content", "weight", "tool_calls", _REASONING)


def turn_of_parts(message: Turn, parts: list[Part], context: Context) -> Turn:
    """The message with these parts in the place of its content. Text alone, all of it alike in loss, is a string."""
    turn = dict(message)
    is_learnt = turn["role"] == "assistant"
    # A part's own flag stands above its turn's.
    weights = [part.get("weight", turn.get("weight", 1)) if is_learnt else 1 for part in parts]
    content: list[dict[str, Any]] = []
    # The weights of reasoning and calls, which have no loss of their own.
    whole = [turn.get("weight", 1) for key in ("tool_calls", _REASONING) if is_learnt and turn.get(key)]
    for part, weight in zip(parts, weights, strict=True):
        if part["type"] in KINDS:
            content.append({key: part[key] for key in ("type", part["type"])})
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


def joined(messages: list[Turn], context: Context) -> list[Turn]:
    result: list[Turn] = []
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


def _continues(first: Turn, second: Turn) -> bool:
    if any(first[key] != second[key] for key in first.keys() & second.keys() if key not in _JOINED):
        return False  # Two speakers, or two channels.
    if "tool_calls" in first:
        return "tool_calls" in second and not second["content"]
    return "tool_calls" in second or (_REASONING in first and not first["content"])


def _as_parts(message: Turn) -> list[Part]:
    content = message["content"]
    parts = [{"type": "reasoning", "text": str(message[_REASONING])}] if message.get(_REASONING) else []
    if content:
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    if "tool_calls" in message:
        parts.append({"type": "calls", "calls": message["tool_calls"]})
    return [{"weight": message.get("weight", 1), **part} for part in parts]
