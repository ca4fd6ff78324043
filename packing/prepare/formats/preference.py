"""A chosen and a rejected answer to one prompt."""

import os
from typing import Any

from packing.media.kinds import FIELDS
from packing.prepare.formats.chats import holds_turns, is_transcript, turns
from packing.prepare.formats.columns import Context
from packing.prepare.formats.shapes import as_prompt, chat_fields, pair_fields, side_turns
from packing.prepare.formats.values import as_string, as_text, is_empty
from packing.prepare.rows import Record, Turn

_SIDES = ("chosen", "rejected")


def preference_fields(columns: dict[str, str], values: Record, context: Context) -> Record:
    prompt: Any = values.get("prompt")
    are_turns = [holds_turns(side, values[side]) for side in _SIDES]
    if is_transcript(prompt) and prompt.rstrip().endswith("Assistant:") and not any(are_turns):
        values = values | {side: prompt + as_text(columns[side], values[side]) for side in _SIDES}
        values["prompt"] = prompt = None
    has_prompt = not (is_empty(prompt) and is_empty(values.get("input")))
    if not has_prompt and all(is_transcript(values[side]) for side in _SIDES):
        chats = _sharing_a_start([turns(columns[side], values[side], context) for side in _SIDES], context)
    elif any(are_turns) or holds_turns("prompt", prompt):
        chats = _chats(columns, values, context)
    elif has_prompt or prompt is not None or any(map(values.get, FIELDS)):
        pairs = [({**columns, "completion": columns[side]}, {**values, "completion": values[side]}) for side in _SIDES]
        sequences = [pair_fields(*pair, context, learns_history=False) for pair in pairs]
        return _group(sequences, context)
    else:
        return _group(_cut_texts(*(as_string(columns[side], values[side]) for side in _SIDES)), context)
    sequences = [chat_fields(chat, columns, values, context, learns_history=False) for chat in chats]
    return _group(sequences, context)


def _group(sequences: list[Record], context: Context) -> Record:
    if sequences[0] == sequences[1]:
        context.notes.append("the chosen and the rejected answer are the same, so the pair teaches nothing")
    return {"sequences": sequences}


def _chats(columns: dict[str, str], values: Record, context: Context) -> list[list[Turn]]:
    chosen, rejected = sides = [side_turns(columns, values, side, context) for side in _SIDES]
    is_whole = [side[0]["role"] in ("system", "developer", "user") for side in sides]
    prompt = [] if is_empty(values.get("prompt")) else side_turns(columns, values, "prompt", context)
    if not is_empty(values.get("input")):
        raise ValueError(f"{columns['input']} cannot be added to a list of turns; set `columns: {{input: null}}`")
    if is_whole[0] and prompt and _said(prompt[-1]) in map(_said, chosen):  # The prompt is also given by itself.
        if not all(_said(turn) in map(_said, chosen) for turn in prompt):
            raise ValueError(
                f"{columns['chosen']} repeats some turns of {columns['prompt']} and lacks others; to go without "
                "those, set `columns: {prompt: null}`"
            )
        prompt = []
    if is_whole == [True, False] and not prompt:  # ms-swift: the rejected answer takes the place of the last one.
        last_user = max(n for n, turn in enumerate(chosen) if not n or turn["role"] == "user")
        start = len(chosen) - 1 if isinstance(values["rejected"], str) else last_user + 1
        prompt, sides = chosen[:start], [chosen[start:], rejected]
    elif all(is_whole) and not prompt:
        return _sharing_a_start(sides, context)
    elif prompt and (role := prompt[-1]["role"]) in (chosen[0]["role"], rejected[0]["role"]):
        found = f"{columns['prompt']} ends with a turn of the {role}, and an answer begins with another"
        if role == "user":
            raise ValueError(f"{found}; if the answers are whole chats, set `columns: {{prompt: null}}`")
        context.notes.append(found)
    if not prompt and not any(map(values.get, FIELDS)):
        raise ValueError("the answers have no prompt; name its column, as in `columns: {prompt: NAME}`")
    return [_answered(prompt or [{"role": "user", "content": ""}], side) for side in sides]


def _said(turn: Turn) -> tuple[str, Any]:
    return turn["role"], turn["content"].strip() if isinstance(turn["content"], str) else turn["content"]


def _sharing_a_start(chats: list[list[Turn]], context: Context) -> list[list[Turn]]:
    """The turns that both chats begin with are the prompt."""
    shared, most = 0, min(map(len, chats)) - 1
    while shared < most and chats[0][shared] == chats[1][shared]:
        shared += 1
    if any(chat[shared]["role"] != "assistant" for chat in chats):
        context.notes.append("the chosen and the rejected chat differ before their answers")
    return [_answered(chat[:shared], chat[shared:]) for chat in chats]


def _answered(prompt: list[Turn], answer: list[Turn]) -> list[Turn]:
    if not any(turn["role"] == "assistant" for turn in answer):
        raise ValueError("one side of the pair has no assistant turn after the prompt")
    return as_prompt(prompt) + answer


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
