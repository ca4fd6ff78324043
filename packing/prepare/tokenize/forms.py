"""A short cut for chats of plain text, which a template only fills into a form.

The answers are found once for each order of roles, in a chat whose texts are blanks. Any chat that is rendered as that
form with its own texts in the blanks has its answers in the same places.
"""

import functools
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from packing.prepare.tokenize.markers import MARK, THOUGHT_END, Answer, Stretch
from packing.prepare.tokenize.template import Message, Template

# A turn's role. Where its text has white space at either end, which templates may trim, also what is before and after.
_Blank = str | tuple[str, str, str]


class _Form(NamedTuple):
    pieces: list[str]  # Every second one is a blank.
    answers: list[Answer]  # Each start counts from the start of the answer's text, and each end from its end.


class Forms:
    def __init__(
        self, template: Template, as_parts: bool, find: Callable[[list[Message], str, list[Stretch]], list[Answer]]
    ) -> None:
        self._template, self._as_parts, self._find = template, as_parts, find
        self._form = functools.lru_cache(maxsize=1024)(self._blank_form)

    def answers(self, messages: list[Message], text: str) -> list[Answer] | None:
        """None unless `text` is the form of these messages, filled in with their texts."""
        blanks: list[_Blank] = []
        texts = []
        for message in messages:
            content = message["content"]
            if self._as_parts and len(content) == 1:
                content = content[0].get("text")
            if type(content) is not str or "tool_calls" in message or "reasoning_content" in message:
                return None
            if not (said := content.strip()) or ("<" in said and THOUGHT_END in said):
                return None
            blanks.append(message["role"] if said == content else (message["role"], *content.partition(said)[::2]))
            texts.append(said)
        if (form := self._form(*blanks)) is None:
            return None
        pieces = form.pieces.copy()
        pieces[1::2] = texts
        if "".join(pieces) != text:
            return None
        ends = list(accumulate(map(len, pieces)))
        return [
            Answer(turn, ends[2 * turn] + start, ends[2 * turn + 1] + end, ends[2 * turn])
            for turn, start, end, _ in form.answers
        ]

    def _blank_form(self, *blanks: _Blank) -> _Form | None:
        chat, texts = [], [f"{MARK}{turn}{MARK}" for turn in range(len(blanks))]
        for blank, said in zip(blanks, texts, strict=True):
            role, before, after = (blank, "", "") if isinstance(blank, str) else blank
            content = before + said + after
            chat.append({"role": role, "content": [{"type": "text", "text": content}] if self._as_parts else content})
        try:
            text = self._template.render(chat)
            pieces = text.split(MARK)
            if [f"{MARK}{label}{MARK}" for label in pieces[1::2]] != texts or len(pieces) % 2 == 0:
                return None
            pieces[1::2] = texts
            ends = list(accumulate(map(len, pieces)))
            own = [Stretch(turn, ends[2 * turn], ends[2 * turn + 1]) for turn in range(len(chat))]
            found = self._find(chat, text, own)
        except ValueError:
            return None
        return _Form(pieces, [a._replace(start=a.start - a.said, end=a.end - own[a.turn].end) for a in found])
