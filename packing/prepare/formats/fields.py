"""From the values of matched columns to a row's fields."""

from dataclasses import dataclass
from typing import Any

from packing.prepare.formats import images
from packing.prepare.formats.columns import CAPTION, CHAT, TEXT, TOKENS, Match
from packing.prepare.formats.convert import Converter
from packing.prepare.formats.messages import Message, holds_turns, tool_list, turns
from packing.prepare.formats.tokens import tokenized
from packing.prepare.formats.values import as_list, as_string, as_text, is_empty

Record = dict[str, Any]


@dataclass(frozen=True)
class RowFormat:
    """What the options and a file's first records settle for all of its rows."""

    columns: tuple[tuple[str, str | None], ...] = ()
    image_root: str = ""
    prompt: str = images.DEFAULT_PROMPT
    has_images: bool = False
    pair: tuple[str, ...] = ()  # The prompt and completion columns, where the first records have them.
    reported: tuple[str, ...] = ()  # Unused columns that the user has been warned of.
    convert: Converter | None = None
    ignore: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    task: str | None = None


def row_fields(match: Match, values: Record, row_format: RowFormat) -> Record:
    """`values` is keyed by field, with `images` already a list."""
    shape, columns = match
    if shape is TEXT:
        return {"text": as_string(columns["text"], values["text"])}
    if shape is TOKENS:
        return tokenized(values)
    if shape is CHAT:
        if is_empty(values["messages"]) or not (messages := turns(columns["messages"], values["messages"])):
            raise ValueError(f"{columns['messages']} has no turns")
    elif shape is CAPTION:
        messages = _captioned(columns, values, row_format.prompt)
    elif _is_chat(values):
        messages = _prompted_chat(columns, values)
    else:
        prompt, completion = _pair(columns, values)
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        if not (_is_more_than_a_pair(values) or _wants_images(messages, row_format)):
            return {"prompt": prompt, "completion": completion}

    if not is_empty(values.get("history")):
        messages = turns(columns["history"], values["history"]) + messages
    if not is_empty(values.get("system")):
        messages = _with_system(messages, _system(columns["system"], values["system"]))
    fields: Record = {"messages": messages}
    if tools := tool_list(values.get("tools")):
        fields["tools"] = tools
    if values.get("images") or _wants_images(messages, row_format):
        placed = images.place_images(messages, values.get("images", []), in_front=shape is not CHAT)
        fields["images"] = [images.located(image, row_format.image_root) for image in placed]
    return fields


def _is_more_than_a_pair(values: Record) -> bool:
    extras = (values.get(field) for field in ("system", "history", "tools", "images"))
    return len(values) > 2 and not all(is_empty(value) or value == "[]" for value in extras)


def _wants_images(messages: list[Message], row_format: RowFormat) -> bool:
    for message in messages:
        content = message["content"]
        if not isinstance(content, str):
            return True
        if (
            images.PLACEHOLDER in content
            and ("images", None) not in row_format.columns
            and (row_format.has_images or images.looks_like_placeholder(content))
        ):
            return True
    return False


def _is_chat(values: Record) -> bool:
    # After a plain prompt, an answer that is the text of a chat's JSON is what was asked for, unless it repeats it.
    prompt, completion = values["prompt"], values["completion"]
    if holds_turns("prompt", prompt):
        return True
    return holds_turns("completion", completion) and (
        not isinstance(completion, str) or as_list("completion", completion)[0].get("content") == prompt
    )


def _pair(columns: dict[str, str], values: Record) -> tuple[str, str]:
    prompt = as_text(columns["prompt"], values["prompt"])
    if not is_empty(values.get("input")):
        more = as_text(columns["input"], values["input"])
        prompt = f"{prompt}\n\n{more}" if prompt else more
    return prompt, as_text(columns["completion"], values["completion"])


def _prompted_chat(columns: dict[str, str], values: Record) -> list[Message]:
    """TRL's prompt and completion as lists of turns. Only the completion is learnt."""
    if not is_empty(values.get("input")):
        raise ValueError(f"{columns['input']} cannot be added to a list of turns; set `columns: {{input: null}}`")
    prompt, completion = (
        turns(columns[field], values[field])
        if holds_turns(field, values[field])
        else [{"role": role, "content": as_text(columns[field], values[field])}]
        for field, role in (("prompt", "user"), ("completion", "assistant"))
    )
    # Preference data often gives the whole chat as its answer, perhaps after a system turn.
    start = next((i for i in (0, 1) if completion[i : i + len(prompt)] == prompt), None)
    if start is not None and len(completion) > start + len(prompt):
        prompt, completion = completion[: start + len(prompt)], completion[start + len(prompt) :]
    return [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in prompt] + completion


def _captioned(columns: dict[str, str], values: Record, prompt: str) -> list[Message]:
    if not values["images"]:
        raise ValueError(f"{columns['images']} names no image for the caption")
    caption = values["caption"]
    if isinstance(caption, list) and len(caption) == 1:
        caption = caption[0]
    if isinstance(caption, list) and caption:
        raise ValueError(
            f"{columns['caption']} holds {len(caption)} captions; "
            f"choose one, as in `columns: {{caption: {columns['caption']}.0}}`"
        )
    if is_empty(caption):
        raise ValueError(f"{columns['caption']} is empty, so the image has no caption")
    caption = as_text(columns["caption"], caption).strip()  # As Megatron-Bridge does.
    if images.PLACEHOLDER in caption:
        raise ValueError(f"{columns['caption']} has an {images.PLACEHOLDER} placeholder; write the row as `messages`")
    if not is_empty(values.get("prompt")):
        prompt = as_text(columns["prompt"], values["prompt"])
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": caption}]


def _system(name: str, value: Any) -> str:
    if isinstance(value, list):  # Anthropic's text blocks.
        value = turns(name, [{"role": "system", "content": value}])[0]["content"]
    return as_string(name, value)


def _with_system(messages: list[Message], system: str) -> list[Message]:
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if messages[0]["content"] != system:
        raise ValueError(
            "the system column and the first turn are different system prompts; "
            "to use the turn, set `columns: {system: null}`"
        )
    return messages
