"""Where the assistant's turns lie in a rendered chat.

A turn runs from the end of the header before its text to the end of the end-of-turn token after it.
A template's headers and end-of-turn tokens are learnt from short trial chats.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from packing.prepare.tokenize.markers import MARK, Stretch, find_stretches, text_of
from packing.prepare.tokenize.template import Message, Template
from packing.prepare.tokenize.tokenizer import Span, shared_length

_TRIAL = [f"{MARK}{n}" for n in range(4)]
_REWORDING = 32  # Characters that an answer may lose, such as a tag that the generation prompt already holds.
_NO_ENDER = "the chat template puts no end-of-turn token after an answer, so nothing there teaches the model to stop"


class Turns(NamedTuple):
    text: str
    spans: list[tuple[int, Span]]  # An assistant message's position in the chat, and its characters in `text`.
    notes: list[str]


class TurnFinder:
    def __init__(self, template: Template, special_tokens: Sequence[str], eos_token: str | None) -> None:
        self.template = template
        self._special = _any_of(special_tokens)
        self._structure = _any_of([eos_token] if eos_token else [])
        self._eos = eos_token
        self.takes_parts = self._shows([{"type": "text", "text": _TRIAL[0]}])
        self._needs_parts = self.takes_parts and not self._shows(_TRIAL[0])
        self._needs_argument_text, self._shows_arguments = False, True
        self._headers: list[str] = []
        self._enders: list[str] = []
        self._call_enders: list[str] = []
        # A template may refuse a trial chat, say for want of a system turn. `find` then asks it turn by turn.
        with contextlib.suppress(ValueError):
            self._learn_turns()
        for as_text in (False, True):
            with contextlib.suppress(ValueError):
                self._learn_calls(as_text)
                self._needs_argument_text, self._shows_arguments = as_text, True
                break

    def adapted(self, message: Message) -> Message:
        """A message in the form that the template reads."""
        if self._needs_parts and isinstance(message["content"], str):
            message = {**message, "content": [{"type": "text", "text": message["content"]}]}
        if self._needs_argument_text and "tool_calls" in message:
            message = {**message, "tool_calls": [_with_argument_text(call) for call in message["tool_calls"]]}
        return message

    def find(self, messages: list[Message], tools: Any = None) -> Turns:
        text = self.template.render(messages, tools)
        stretches, notes = find_stretches(self.template, messages, tools, text)
        notes += self._notes_on(messages)
        spans = []
        floor = 0
        for n, own in enumerate(stretches):
            message = messages[own.turn]
            if message["role"] != "assistant":
                floor = own.end
                continue
            if not (message.get("tool_calls") or text_of(message)):
                notes.append("an assistant turn is empty")
            previous = stretches[n - 1] if n and stretches[n - 1].turn == own.turn - 1 else None
            start = self._start(messages, tools, text, own, floor, previous)
            ceiling = stretches[n + 1].start if n + 1 < len(stretches) else len(text)
            floor = self._end(messages, tools, text, own, ceiling)
            if not text[own.end : floor].strip():
                notes.append(_NO_ENDER)
            spans.append((own.turn, (start, floor)))
        return Turns(text, spans, notes)

    def _notes_on(self, messages: list[Message]) -> Iterator[str]:
        for message in messages:
            if spelled := self._structure.search(str(message["content"])):
                yield f"a turn's text spells out {spelled.group()}, which the model will take for the template's own"
            if not self._shows_arguments and "tool_calls" in message:
                yield "the chat template leaves out the arguments of a tool call"

    def _start(
        self, messages: list[Message], tools: Any, text: str, own: Stretch, floor: int, previous: Stretch | None
    ) -> int:
        search = text.find if previous else text.rfind  # Text that was not placed may hold what looks like a header.
        for header in self._headers:
            if (at := search(header, floor, own.start)) >= 0:
                return at + len(header)
        if not own.turn:
            return own.start
        # No known header: the turn starts where the prompt for it would end, as far as the two agree.
        if previous:
            tail = self._tail(messages[: own.turn], tools, prompt=True)
            return max(floor, previous.end + shared_length(tail, text[previous.end : own.start]))
        prompt = shared_length(self.template.render(messages[: own.turn], tools, prompt=True), text)
        return prompt if floor <= prompt <= own.start else own.start

    def _end(self, messages: list[Message], tools: Any, text: str, own: Stretch, ceiling: int) -> int:
        enders = self._call_enders if messages[own.turn].get("tool_calls") else self._enders
        if found := [(at, len(ender)) for ender in enders if (at := text.find(ender, own.end, ceiling)) >= 0]:
            return sum(min(found))
        # No known ender: the turn closes as it would at the end of a chat, as far as the two agree.
        closing = text[own.end : ceiling]
        closing = closing[: shared_length(closing, self._tail(messages[: own.turn + 1], tools))]
        return own.end + len(closing.rstrip() or closing)

    def _tail(self, messages: list[Message], tools: Any, *, prompt: bool = False) -> str:
        """What follows the last message's text in a chat that ends there."""
        text = self.template.render(messages, tools, prompt=prompt)
        stretches, _ = find_stretches(self.template, messages, tools, text, prompt=prompt)
        return text[max((each.end for each in stretches if each.turn == len(messages) - 1), default=len(text)) :]

    def _shows(self, content: Any) -> bool:
        try:
            text = self.template.render([{"role": "user", "content": content}])
        except ValueError:
            return False
        return _TRIAL[0] in text and f"'text': '{MARK}" not in text and f'"text": "{MARK}' not in text

    def _after(self, chat: list[Message], n: int, *, prompt: bool = False) -> str:
        """What a trial chat's rendering has between its text number `n` and the next."""
        text = self.template.render([self.adapted(message) for message in chat], prompt=prompt)
        return text.partition(_TRIAL[n])[2].partition(MARK)[0]

    def _learn_turns(self) -> None:
        chat = [{"role": ("user", "assistant")[n % 2], "content": _TRIAL[n]} for n in range(4)]
        plain, prompted = self._after(chat[:3], 2), self._after(chat[:3], 2, prompt=True)
        headers = set()
        for gap in (self._after(chat, 0), self._after(chat, 2)):
            closed, agreed = shared_length(gap, plain), shared_length(gap, prompted)
            if agreed > closed:
                wholes = [gap[:agreed].removesuffix("<"), prompted]
            else:  # No generation prompt. What precedes the answer is a header, unless it is only Mistral's space.
                wholes = [gap if gap[closed:].strip() else gap[:closed]]
            headers |= {*wholes, *(whole[closed:] for whole in wholes)}
        # White space alone would also be found inside a tool's call or result.
        self._headers = sorted(filter(str.strip, headers), key=lambda header: (-len(header), header))
        used = self._special.findall(self.template.render([self.adapted(message) for message in chat]))
        self._structure = _any_of([*used, self._eos] if self._eos else used)

        between, final = self._after(chat, 1), self._after(chat, 3)
        enders = [self._ender(final[: shared_length(between, final)])]
        if not self._special.search(enders[0]) and not (enders[0].strip() and enders[0] == final.rstrip()):
            # The last turn ends in another way than the others, or the next role's token is what ends a turn.
            own = [match.group() for tail in (final, between) if (match := self._special.match(tail.lstrip()))]
            enders = own or [self._ender(final), *enders]
        self._enders = [ender for ender in enders if ender]
        # Arguments follow a tool's name, and may hold an ender that is plain text.
        self._call_enders = [ender for ender in self._enders if self._special.search(ender)]

    def _learn_calls(self, as_text: bool) -> None:
        function = {"name": "trial", "arguments": {"x": _TRIAL[1]}}
        call = {"type": "function", "id": "trial0001", "function": function}
        chat: list[Message] = [
            {"role": "user", "content": _TRIAL[0]},
            {"role": "assistant", "content": "", "tool_calls": [_with_argument_text(call) if as_text else call]},
            {"role": "tool", "name": "trial", "tool_call_id": "trial0001", "content": _TRIAL[2]},
        ]
        text = self.template.render([self.adapted(message) for message in chat[:2]])
        if _TRIAL[1] not in text or str(function["arguments"]) in text:  # Python's spelling is not JSON.
            self._shows_arguments = False
            raise ValueError("the template does not read arguments in this form")
        final = self._after(chat[:2], 1).rstrip()
        between = self._after(chat, 1)
        if between.startswith(final) and not any(ender in final for ender in self._call_enders):
            closing = [token for token in self._special.findall(final)[-1:] if final.endswith(token)]
            next_role = self._special.match(between[len(final) :].lstrip())
            self._call_enders += closing or ([next_role.group()] if final and next_role else [])

    def _ender(self, tail: str) -> str:
        specials = self._special.findall(tail)
        if specials:
            return self._eos if self._eos in specials and self._eos else specials[0]
        return tail.rstrip() or tail


def notes_on_lost_text(messages: list[Message], spans: list[tuple[int, Span]]) -> Iterator[str]:
    """Templates drop the reasoning of earlier turns by design, and a few drop that of the last turn too."""
    shown: dict[int, int] = {}
    for turn, (start, end) in spans:
        shown[turn] = shown.get(turn, 0) + end - start
    for turn, length in shown.items():
        message = messages[turn]
        if length < len(text_of(message)) + len(str(message.get("reasoning_content", "")).strip()) - _REWORDING:
            which = "the last answer" if turn == max(shown) else "an earlier answer that has loss"
            yield f"the chat template leaves out part of {which}, such as its reasoning"


def _any_of(tokens: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(set(tokens), key=len, reverse=True))) or "(?!)")


def _with_argument_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": text}}
