"""Where a prompt ends and its answer begins, in rows whose answers repeat the prompt or go on with its last turn."""

import re
from collections.abc import Sequence

from packing.prepare.formats.chats import is_speaker
from packing.prepare.formats.refusals import OPENS_A_CHAT
from packing.prepare.rows import Turn

_WORD = re.compile(r"\w+")
_MID_SENTENCE = re.compile(r"[\w,:：，][ \t]*\Z")


def as_prompt(messages: list[Turn]) -> list[Turn]:
    """New turns, none of which is learnt."""
    return [{**turn, "weight": 0} if turn["role"] == "assistant" else dict(turn) for turn in messages]


def text_of(turn: Turn) -> str:
    content = turn["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def is_whole_chat(answer: list[Turn]) -> bool:
    return answer[0]["role"] in ("system", "developer", "user")


def after_repeat(prompt: str, answers: Sequence[str]) -> list[str] | None:
    """What follows the prompt in each answer. None unless all begin with it, and not by chance as "2" begins "24"."""
    prompt = prompt.strip()
    if not prompt or not all(answer.lstrip().startswith(prompt) for answer in answers):
        return None
    rests = [answer.lstrip()[len(prompt) :] for answer in answers]
    may_be_chance = len(prompt.split()) < 3 or any(rest[:1].strip() for rest in rests)  # A greeting, or half a word.
    if may_be_chance and prompt.isascii() and prompt[-1].isalnum():
        return None
    return rests if any(map(str.strip, rests)) else None


def gap_after(prompt: str, rest: str) -> str:
    """The space that stood between a repeated prompt and its answer, unless the prompt has its own."""
    return "" if prompt[-1].isspace() else rest[: len(rest) - len(rest.lstrip())]


def is_repeated(prompt: list[Turn], chat: list[Turn]) -> bool:
    """Whether a whole chat says all that the prompt does. That may be some of its turns, or their texts in one."""
    said = {(turn["role"], text_of(turn).strip()) for turn in chat}
    asked = prompt[:-1] if len(prompt) > 1 and prompt[-1]["role"] == "assistant" else prompt
    if all((turn["role"], text_of(turn).strip()) in said for turn in asked):
        return True
    if len(prompt) > 1:
        return False
    rest = flat = text_of(prompt[0]).strip()
    if any(flat in text for role, text in said if role != "assistant"):
        return True
    for turn in chat:
        rest = rest.replace(text_of(turn).strip(), " ", 1) if text_of(turn).strip() else rest
    is_only_labels = all(is_speaker(word) or word.lower() in ("q", "a") for word in _WORD.findall(rest))
    return rest != flat and (is_only_labels or bool(OPENS_A_CHAT.match(flat)))


def _without_answer(prompt: list[Turn], answers: Sequence[list[Turn]]) -> list[Turn]:
    """Less a last turn of the assistant's that is empty, that is one of the answers, or with which they all begin."""
    if not prompt or prompt[-1]["role"] != "assistant" or prompt[-1].get("tool_calls"):
        return prompt
    begun, texts = text_of(prompt[-1]).strip(), [text_of(answer[0]).strip() for answer in answers]
    return prompt[:-1] if begun in texts or all(text.startswith(begun) for text in texts) else prompt


def answered(prompt: list[Turn], answers: Sequence[list[Turn]]) -> list[list[Turn]]:
    """A chat for each answer, with no loss on the prompt. A turn that the prompt has begun is finished by them."""
    prompt = _without_answer(prompt, answers)
    firsts = [answer[0] for answer in answers]
    if not prompt or not all(map(_is_said_by_assistant, [prompt[-1], *firsts])):
        return [as_prompt(prompt) + answer for answer in answers]
    begun = prompt[-1]["content"]
    if not (_MID_SENTENCE.search(begun) or any(first["content"][:1].isspace() for first in firsts)):
        return [as_prompt(prompt) + answer for answer in answers]
    chats = []
    for first, *rest in answers:
        parts = [{"type": "text", "text": begun, "weight": 0}, {"type": "text", "text": first["content"]}]
        chats.append([*as_prompt(prompt[:-1]), first | {"content": parts}, *rest])
    return chats


def _is_said_by_assistant(turn: Turn) -> bool:
    return turn["role"] == "assistant" and isinstance(turn["content"], str) and "tool_calls" not in turn
