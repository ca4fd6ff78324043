"""A chosen and a rejected answer to one prompt."""

import os
import re

from packing.media.kinds import FIELDS
from packing.prepare.formats.attachments import listed
from packing.prepare.formats.chats import holds_turns, is_transcript, turns
from packing.prepare.formats.columns import Context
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
from packing.prepare.formats.refusals import OPENS_A_CHAT
from packing.prepare.formats.shapes import chat_fields, pair_fields, side_turns
from packing.prepare.formats.values import as_string, is_empty
from packing.prepare.rows import Record, Turn

_SIDES = ("chosen", "rejected")
_LABEL = re.compile(r"\W*(?:Q|Question|Prompt|Problem|Instruction|Input|Task) ?:")


def preference_fields(columns: dict[str, str], values: Record, context: Context) -> Record:
    prompt, gaps = values.get("prompt"), ["", ""]
    if isinstance(prompt, str) and all(_is_text(side, values[side]) for side in _SIDES):
        values, gaps = _with_prompt_once(prompt, values)
        prompt = values["prompt"]
    sides = [values, _for_the_rejected(values)]
    has_prompt = not (is_empty(prompt) and is_empty(values.get("input")))
    if not has_prompt and all(is_transcript(values[side]) for side in _SIDES):
        chats = _sharing_a_start([turns(columns[side], values[side], context) for side in _SIDES], context)
    elif is_transcript(prompt) or holds_turns("prompt", prompt) or any(_is_chat(side, values[side]) for side in _SIDES):
        chats = _chats(columns, values, context)
    elif has_prompt or prompt is not None or any(map(values.get, FIELDS)):
        sequences = [
            pair_fields(
                columns | {"completion": columns[side]},
                own | {"completion": own[side], "gap": gap},
                context,
                learns_history=False,
            )
            for side, own, gap in zip(_SIDES, sides, gaps, strict=True)
        ]
        return _group(sequences, context)
    else:
        return _group(_cut_texts(*(as_string(columns[side], values[side]) for side in _SIDES)), context)
    pairs = zip(chats, sides, strict=True)
    return _group([chat_fields(chat, columns, own, context, learns_history=False) for chat, own in pairs], context)


def _is_text(name: str, value: object) -> bool:
    return isinstance(value, str) and not holds_turns(name, value)


def _is_chat(name: str, value: object) -> bool:
    return holds_turns(name, value) or is_transcript(value)


def _for_the_rejected(values: Record) -> Record:
    """In ms-swift's pairs, that side may have been shown other images."""
    own = {field: listed(field, values.get(f"rejected_{field}")) for field in FIELDS}
    return values | {field: items for field, items in own.items() if items}


def _with_prompt_once(prompt: str, values: Record) -> tuple[Record, list[str]]:
    """Where both answers repeat the prompt, they lose it, or the row does. Also gives the space that followed it."""
    answers = [values[side] for side in _SIDES]
    if is_transcript(prompt) and prompt.rstrip().endswith("Assistant:") and not any(map(is_transcript, answers)):
        return values | {"prompt": None} | {side: prompt + values[side] for side in _SIDES}, ["", ""]
    if all(map(is_transcript, answers)):
        return values, ["", ""]
    if rests := after_repeat(prompt, answers):
        if isinstance(values.get("input"), str):
            rests = after_repeat(values["input"], rests) or rests
        gaps = [gap_after(prompt, rest) for rest in rests]
        return values | {side: rest.lstrip() for side, rest in zip(_SIDES, rests, strict=True)}, gaps
    start = os.path.commonprefix(answers)  # noqa: RUF071
    is_rendered = prompt.strip() and prompt.strip() in start and (OPENS_A_CHAT.match(start) or _LABEL.match(start))
    if is_rendered and not any(map(values.get, ("input", "system", "history", "tools", *FIELDS))):
        values = values | {"prompt": None}  # Each answer is the whole text.
    return values, ["", ""]


def _group(sequences: list[Record], context: Context) -> Record:
    if sequences[0] == sequences[1]:
        context.notes.append("the chosen and the rejected answer are the same, so the pair teaches nothing")
    return {"sequences": sequences}


def _chats(columns: dict[str, str], values: Record, context: Context) -> list[list[Turn]]:
    chosen, rejected = sides = [_turns_of(columns, values, side, context) for side in _SIDES]
    prompt = [] if is_empty(values.get("prompt")) else _turns_of(columns, values, "prompt", context)
    if not is_empty(values.get("input")):
        raise ValueError(f"{columns['input']} cannot be added to a list of turns; set `columns: {{input: null}}`")
    if prompt and is_whole_chat(chosen) and is_repeated(prompt, chosen):
        prompt = []
    if prompt and any(map(is_whole_chat, sides)):
        asked = {text_of(turn) for turn in prompt if turn["role"] == "user"}
        if prompt[-1]["role"] == "user" or any(text_of(turn) in asked for turn in chosen):
            raise ValueError(
                f"the answers are whole chats, which lack some of what {columns['prompt']} says; to go without that, "
                "set `columns: {prompt: null}`"
            )
    if not prompt and is_whole_chat(chosen):
        if is_whole_chat(rejected):
            return _sharing_a_start(sides, context)
        # ms-swift: the rejected answer takes the place of the last one.
        start = len(chosen) - 1 if isinstance(values["rejected"], str) else max(last_answer(chosen), 1)
        prompt, sides = chosen[:start], [chosen[start:], rejected]
    if not prompt and not any(map(values.get, FIELDS)):
        raise ValueError("the answers have no prompt; name its column, as in `columns: {prompt: NAME}`")
    prompt = prompt or [{"role": "user", "content": ""}]
    if all(side and isinstance(side[0]["content"], str) for side in sides):
        rests = after_repeat(text_of(prompt[-1]), [side[0]["content"] for side in sides])
        if rests and prompt[-1]["role"] == "user":
            sides = [[side[0] | {"content": rest.lstrip()}, *side[1:]] for side, rest in zip(sides, rests, strict=True)]
    return answered(prompt, list(map(_checked, sides)))


def _turns_of(columns: dict[str, str], values: Record, field: str, context: Context) -> list[Turn]:
    if is_transcript(values[field]):
        return turns(columns[field], values[field], context)
    return side_turns(columns, values, field, context)


def _sharing_a_start(chats: list[list[Turn]], context: Context) -> list[list[Turn]]:
    """The turns that both chats begin with are the prompt."""
    shared, most = 0, min(map(len, chats)) - 1
    while shared < most and chats[0][shared] == chats[1][shared]:
        shared += 1
    if any(chat[shared]["role"] != "assistant" for chat in chats):
        context.notes.append("the chosen and the rejected chat differ before their answers")
    return [as_prompt(chat[:shared]) + _checked(chat[shared:]) for chat in chats]


def _checked(answer: list[Turn]) -> list[Turn]:
    if not any(turn["role"] == "assistant" for turn in answer):
        raise ValueError("one side of the pair has no assistant turn after the prompt")
    return answer


def _cut_texts(chosen: str, rejected: str) -> list[Record]:
    """Two plain texts that begin alike. A space before the first difference goes with the answers, as in TRL."""
    # Where one text is the start of the other, it still needs an answer, or its end token would have no loss.
    prompt = os.path.commonprefix([chosen[:-1], rejected[:-1]]).removesuffix(" ")  # noqa: RUF071
    if not prompt:
        raise ValueError(
            "the row has no prompt, and its answers do not begin alike; name the prompt's column, as in "
            "`columns: {prompt: NAME}`"
        )
    return [{"prompt": prompt, "completion": text[len(prompt) :], "plain": True} for text in (chosen, rejected)]
