"""From the values of matched columns to a row's fields."""

import json
from collections.abc import Callable
from contextlib import suppress

from packing.core.checks import shown
from packing.media.kinds import FIELDS, KINDS, Kind
from packing.prepare.formats.attachments import attach
from packing.prepare.formats.chats import holds_turns, is_transcript, plain_start, system_text, turns
from packing.prepare.formats.columns import CHAT, PAIR, TEXT, Context, Match, plain
from packing.prepare.formats.loss_flags import last_answer
from packing.prepare.formats.prompts import (
    after_repeat,
    answered,
    as_prompt,
    gap_after,
    is_repeated,
    is_whole_chat,
    text_of,
)
from packing.prepare.formats.refusals import MARKER, OPENS_A_CHAT, check_markers
from packing.prepare.formats.tools import tool_list
from packing.prepare.formats.values import as_list, as_object, as_text, exchange, is_empty
from packing.prepare.rows import Record, Turn

_BESIDE_A_CHAT = ("system", "history", "tools", *FIELDS)
_HALVES = ("prompt", "completion")
_NO_PROMPT = "a prompt is empty, so its answer is an answer to nothing"
_SET_FOR_EACH_ROW = ("messages", "tools", "add_generation_prompt")


# In the functions below, `columns` and `values` are keyed by field, and media are already listed.


def messages_fields(columns: dict[str, str], values: Record, context: Context) -> Record:
    given = values["messages"]
    if is_empty(given) or not (messages := turns(columns["messages"], given, context)):
        raise ValueError(f"{columns['messages']} has no turns")
    return chat_fields(messages, columns, values, context)


def caption_fields(columns: dict[str, str], values: Record, context: Context) -> Record:
    return chat_fields(_captioned(columns, values, context.format.prompt), columns, values, context)


def pair_fields(columns: dict[str, str], values: Record, context: Context, *, learns_history: bool = True) -> Record:
    is_one_side = "chosen" not in columns and plain(columns["completion"]).startswith("chosen")
    if is_one_side and is_transcript(values.get("prompt")):
        values = values | {name: turns(name, values[name], context) for name in _HALVES if is_transcript(values[name])}
    if _is_chat(values):
        messages = _prompted_chat(columns, values, context)
    else:
        prompt, completion = _pair(columns, values)
        if is_one_side and (rests := after_repeat(prompt, [completion])):
            values, completion = values | {"gap": gap_after(prompt, rests[0])}, rests[0].lstrip()
        if all(is_empty(values[field]) or values[field] == "[]" for field in _BESIDE_A_CHAT if field in values):
            if not prompt or prompt.isspace():
                context.notes.append(_NO_PROMPT)
            check_markers([("user", prompt), ("assistant", completion)], context)
            return {"prompt": prompt, "completion": completion} | ({"gap": values["gap"]} if values.get("gap") else {})
        messages = exchange(prompt, completion)
    return chat_fields(messages, columns, values, context, learns_history=learns_history)


def chat_fields(
    messages: list[Turn],
    columns: dict[str, str],
    values: Record,
    context: Context,
    *,
    learns_history: bool = True,
) -> Record:
    """Adds to a chat what the row's other columns give it."""
    if not is_empty(values.get("history")):
        history = turns(columns["history"], values["history"], context)
        messages = (history if learns_history else as_prompt(history)) + messages
    if not is_empty(values.get("system")):
        messages = _with_system(messages, system_text(columns["system"], values["system"], context))
    fields: Record = {"messages": messages}
    # OpenAI's Responses have lists of items under these names.
    named = columns.get("completion", columns.get("messages"))
    is_responses = named in ("input", "output") and type(values.get("completion", values.get("messages"))) is list
    tools = tool_list(values.get("tools"), is_responses=is_responses)
    tools += [tool for tool in context.tools if tool not in tools]
    if tools:
        fields["tools"] = tools
    # A pair's media belong to its prompt, which follows any history.
    is_pair = "completion" in values or "history" in values
    fields |= attach(messages, values, context.format.image_root, asking=-1 if is_pair else 0)
    _check_text(messages, context, [name for name, kind in KINDS.items() if kind.field in fields])
    return fields


def template_arguments(name: str, value: object) -> Record:
    arguments = {} if is_empty(value) else as_object(name, value)
    for key in _SET_FOR_EACH_ROW:
        if key in arguments:
            raise ValueError(f"{name} has {key!r}, which follows from the row; to go without, set `ignore: [{name}]`")
    return arguments


def _check_text(messages: list[Turn], context: Context, filled: list[str]) -> None:
    texts = []
    for message in messages:
        role, content = message["role"], message["content"]
        if not content and role == "user":
            context.notes.append(_NO_PROMPT)
        texts.append((role, text_of(message)))
    check_markers(texts, context, filled)


def _is_chat(values: Record) -> bool:
    # After a plain prompt, an answer that is the text of a chat's JSON is what was asked for, unless it repeats it.
    prompt, completion = values.get("prompt"), values["completion"]
    if holds_turns("prompt", prompt):
        return True
    return holds_turns("completion", completion) and (
        not isinstance(completion, str) or as_list("completion", completion)[0].get("content") == prompt
    )


def _pair(columns: dict[str, str], values: Record) -> tuple[str, str]:
    prompt = as_text(columns["prompt"], values["prompt"]) if "prompt" in values else ""
    if "input" in values and not is_empty(more := values["input"]):
        if isinstance(more, dict):  # The options of a question, by their letters.
            more = [f"{key}: {as_text(columns['input'], each)}" for key, each in more.items()]
        lines = more if isinstance(more, list) else [more]
        more = "\n".join([as_text(columns["input"], line) for line in lines])
        prompt = f"{prompt}\n\n{more}" if prompt else more
    return prompt, _answer(columns["completion"], values["completion"], _field_of(columns, columns["completion"]))


def _field_of(columns: dict[str, str], column: str) -> str:
    """For advice. A preference pair's answers come here as completions, and go by other fields."""
    return next(field for field, each in columns.items() if each == column)


def _answer(name: str, value: object, field: str) -> str:
    if type(value) is str:
        return value
    if isinstance(value, list) and value:
        raise ValueError(f"{name} is the list {shown(value)}; choose one, as in `columns: {{{field}: {name}.0}}`")
    if isinstance(value, dict | bool):
        with suppress(TypeError):
            return json.dumps(value, ensure_ascii=False)
    return as_text(name, value)


def side_turns(columns: dict[str, str], values: Record, field: str, context: Context) -> list[Turn]:
    """A prompt or an answer as turns, whichever way the row gives it."""
    name, value = columns[field], values[field]
    if holds_turns(name, value) and (messages := turns(name, value, context)):
        return messages
    if field == "prompt":
        return [{"role": "user", "content": as_text(name, value)}]
    return [{"role": "assistant", "content": _answer(name, value, field)}]


def _prompted_chat(columns: dict[str, str], values: Record, context: Context) -> list[Turn]:
    """TRL's prompt and completion as lists of turns. Only the completion is learnt."""
    if not is_empty(values.get("input")):
        raise ValueError(f"{columns['input']} cannot be added to a list of turns; set `columns: {{input: null}}`")
    prompt = side_turns(columns, values, "prompt", context)
    completion = side_turns(columns, values, "completion", context)
    if not is_whole_chat(completion):
        return answered(prompt, [completion])[0]
    # Preference data often gives the whole chat as its answer, perhaps after a system turn.
    start = next((i for i in (0, 1) if completion[i : i + len(prompt)] == prompt), None)
    if start is not None and len(completion) > start + len(prompt):
        return as_prompt(completion[: start + len(prompt)]) + completion[start + len(prompt) :]
    if is_repeated(prompt, completion):
        return as_prompt(completion[: last_answer(completion)]) + completion[last_answer(completion) :]
    if prompt[-1]["role"] == "user":
        raise ValueError(
            f"{columns['completion']} is a whole chat, and {columns['prompt']} says something else; to learn that chat "
            f"alone, set `columns: {{messages: {columns['completion']}}}`"
        )
    return as_prompt(prompt) + completion


def _captioned(columns: dict[str, str], values: Record, prompt: str | None) -> list[Turn]:
    kind = next(kind for kind in KINDS.values() if kind.field in values)
    if not values[kind.field]:
        raise ValueError(f"{columns[kind.field]} names no {kind.name} for the caption")
    caption = values["caption"]
    if isinstance(caption, list) and len(caption) == 1:
        caption = caption[0]
    if isinstance(caption, list) and caption:
        raise ValueError(
            f"{columns['caption']} holds {len(caption)} captions; "
            f"choose one, as in `columns: {{caption: {columns['caption']}.0}}`"
        )
    if is_empty(caption):
        raise ValueError(f"{columns['caption']} is empty, so the {kind.name} has no caption")
    caption = as_text(columns["caption"], caption).strip()  # As Megatron-Bridge does.
    if kind.marker in caption:
        raise ValueError(f"{columns['caption']} has the placeholder {kind.marker}; write the row as `messages`")
    if not is_empty(values.get("prompt")):
        prompt = as_text(columns["prompt"], values["prompt"])
    return exchange(_usual_prompt(kind, plain(columns["caption"])) if prompt is None else prompt, caption)


def _usual_prompt(kind: Kind, column: str) -> str:
    """The column's name tells the words that are heard or seen from a description of the item."""
    if column.startswith("transcript"):
        return f"Transcribe this {kind.name}."
    return f"Describe this {kind.name} in one sentence." if column.startswith("caption") else kind.default_prompt


def _with_system(messages: list[Turn], system: str) -> list[Turn]:
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if messages[0]["content"] != system:
        raise ValueError(
            "the system column and the first turn are different system prompts; "
            "to use the turn, set `columns: {system: null}`"
        )
    return messages


ShortCut = Callable[[Record], Record | None]


def short_cut(match: Match) -> ShortCut | None:
    """A quick way to read the usual record of a shape. It gives None for one that needs a closer look."""
    shape, columns = match
    first, last = columns[shape.needs[0]], columns[shape.needs[-1]]

    def document(record: Record) -> Record | None:
        text = record[first]
        if type(text) is not str or ("<" in text and MARKER.search(text)) or OPENS_A_CHAT.match(text):
            return None
        return {"text": text}

    def pair(record: Record) -> Record | None:
        prompt, completion = record[first], record[last]
        if type(prompt) is not str or type(completion) is not str:
            return None
        if ("<" in prompt and MARKER.search(prompt)) or ("<" in completion and MARKER.search(completion)):
            return None
        if not prompt or prompt.isspace() or prompt[0] == "[" or completion[:1] == "[":  # A table's list of turns.
            return None
        return {"prompt": prompt, "completion": completion}

    def chat(record: Record) -> Record | None:
        items = record[first]
        if type(items) is not list or not items or len(messages := plain_start(items)) < len(items):
            return None
        for message in messages:
            if not (text := message["content"]) or ("<" in text and MARKER.search(text)):
                return None
        return {"messages": messages}

    is_usual = len(columns) == len(shape.needs) and not plain(last).startswith("chosen")
    return {TEXT: document, PAIR: pair, CHAT: chat}.get(shape) if is_usual else None
