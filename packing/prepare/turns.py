"""Where the assistant's turns lie in a rendered chat.

The chat is rendered twice: as it is, and with a marker after each message's text and each called
tool's name. When the second rendering less its markers equals the first, the markers say where each
message ends, whatever the template did on the way. A turn then runs from the end of the header
before it to the end of the end-of-turn token after it; both are learnt from a short trial chat.
No prefix of the chat has to render alike, and the cost is linear in the number of turns.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from packing.prepare.template import Message, Template
from packing.prepare.tokenizer import Span, shared_length

_MARK = "~7391^"  # Unchanged by JSON escaping, trimming and changes of case.
_TRIAL = [f"{_MARK}{n}" for n in range(4)]
_OTHER_TEMPLATE = "give a chat_template that renders it, such as the built-in 'chatml'"


class Turns(NamedTuple):
    text: str
    spans: dict[int, Span]  # Characters of `text`, by the assistant message's position in the chat.
    notes: list[str]


class TurnFinder:
    def __init__(self, template: Template, special_tokens: Sequence[str]) -> None:
        self.template = template
        self._special = re.compile("|".join(map(re.escape, sorted(special_tokens, key=len, reverse=True))) or "(?!)")
        self.takes_parts = self._shows([{"type": "text", "text": _TRIAL[0]}])
        self.takes_text = self._shows(_TRIAL[0])
        self._headers: list[str] = []
        self._enders: list[str] = []
        try:
            self._learn()
        except ValueError:
            # A template may refuse the trial chat, say for want of a system turn. `find` then asks it turn by turn.
            self._headers, self._enders = [], []

    def content(self, text: str) -> Any:
        """Text in the form that the template reads."""
        return [{"type": "text", "text": text}] if self.takes_parts and not self.takes_text else text

    def find(self, messages: list[Message], tools: Any = None) -> Turns:
        text = self.template.render(messages, tools)
        anchors, notes = self._anchors(messages, tools, text)
        spans: dict[int, Span] = {}
        floor = 0
        for turn, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            if not (message.get("tool_calls") or _text_of(message)):
                notes.append("an assistant turn is empty")
            if turn not in anchors:
                continue
            first = _opening(message, anchors[turn][0], text)
            if first < floor:
                raise ValueError(f"the chat template puts turn {turn + 1} before an earlier one; {_OTHER_TEMPLATE}")
            before = anchors[turn - 1][-1] if turn - 1 in anchors else -1
            known = floor <= before <= first or messages[turn - 1]["role"] == "assistant"
            floor = max(floor, before) if before <= first else floor
            start = self._after_header(text, floor, first, known)
            if start is None:
                start = self._shared(messages[:turn], tools, text, prompt=True)
                start = start if floor <= start <= first else first
            last = anchors[turn][-1]
            following = anchors.get(turn + 1, [-1])[0]
            ceiling = _opening(messages[turn + 1], following, text) if following >= last else len(text)
            floor = self._after_ender(text, last, ceiling, "tool_calls" in message) or self._closing(
                messages[: turn + 1], tools, text, last, ceiling
            )
            if floor == last:
                notes.append("the chat template ends an answer with no end-of-turn token, so nothing teaches to stop")
            spans[turn] = start, floor
        return Turns(text, spans, notes)

    def _anchors(self, messages: list[Message], tools: Any, text: str) -> tuple[dict[int, list[int]], list[str]]:
        """Where each message's text and tool names end, in rising order."""
        mark = _MARK
        while mark in text:
            mark = f"~7{mark[1:]}"
        for level in range(3):  # Fewer markers each time, for templates that look at what the messages say.
            marked, expected = _marked(messages, mark, level)
            try:
                pieces = self.template.render(marked, tools).split(mark)
            except ValueError:
                continue
            if "".join(pieces[::2]) == text:
                break
        else:
            raise ValueError(f"the chat template rewrites an answer so that it cannot be found; {_OTHER_TEMPLATE}")
        anchors: dict[int, list[int]] = {}
        position = 0
        for i in range(1, len(pieces), 2):
            position += len(pieces[i - 1])
            if (turn := expected.pop(pieces[i], None)) is not None:
                anchors.setdefault(turn, []).append(position)
        return anchors, [note for label, turn in expected.items() for note in _left_out(messages[turn], label, turn)]

    def _after_header(self, text: str, floor: int, first: int, floor_is_previous_turn: bool) -> int | None:
        search = text.find if floor_is_previous_turn else text.rfind
        for header in self._headers:
            if (at := search(header, floor, first)) >= 0:
                return at + len(header)
        return None

    def _after_ender(self, text: str, last: int, ceiling: int, calls_tools: bool) -> int | None:
        found = []
        for ender in self._enders:
            # Arguments follow the last marker of a tool call, and may hold an ender that is plain text.
            if (not calls_tools or self._special.search(ender)) and (at := text.find(ender, last, ceiling)) >= 0:
                found.append((at, at + len(ender)))
        return min(found)[1] if found else None

    def _closing(self, messages: list[Message], tools: Any, text: str, last: int, ceiling: int) -> int:
        """The end of a turn that has no known ender: as far as the chat up to it renders alike."""
        closing = text[last : min(self._shared(messages, tools, text), ceiling)]
        return last + len(closing.rstrip() or closing)

    def _shared(self, messages: list[Message], tools: Any, text: str, *, prompt: bool = False) -> int:
        return shared_length(self.template.render(messages, tools, prompt=prompt), text) if messages else 0

    def _shows(self, content: Any) -> bool:
        try:
            text = self.template.render([{"role": "user", "content": content}])
        except ValueError:
            return False
        return _TRIAL[0] in text and f"'text': '{_MARK}" not in text and f'"text": "{_MARK}' not in text

    def _learn(self) -> None:
        chat = [{"role": ("user", "assistant")[n % 2], "content": self.content(_TRIAL[n])} for n in range(4)]

        def after(text: str, n: int) -> str:
            return text.partition(_TRIAL[n])[2].partition(_MARK)[0]

        whole = self.template.render(chat)
        plain = after(self.template.render(chat[:3]), 2)
        prompted = after(self.template.render(chat[:3], prompt=True), 2)
        headers = set()
        for gap in (after(whole, 0), after(whole, 2)):
            closed, header = gap[: shared_length(gap, plain)], gap[: shared_length(gap, prompted)]
            if len(header) <= len(closed):  # No generation prompt: all before the answer is the template's.
                header = gap
            headers |= {header, header[len(closed) :]}
        self._headers = sorted(filter(None, headers), key=lambda header: (-len(header), header))

        between, final = after(whole, 1), after(whole, 3)
        enders = [self._ender(final[: shared_length(between, final)])]
        if not self._special.search(enders[0]) and not (enders[0].strip() and enders[0] == final.rstrip()):
            # The last turn ends in another way than the others, or the next role's token is what ends a turn.
            own = [self._ender(tail) for tail in (final, between) if self._special.match(tail.lstrip())]
            enders = own or [self._ender(final), *enders]
        self._enders = [ender for ender in enders if ender]

    def _ender(self, tail: str) -> str:
        special = self._special.search(tail)
        return special.group() if special else tail.rstrip() or tail


def _text_of(message: Message) -> str:
    """The text that a message ends with, without the white space that a template may trim."""
    content = message["content"]
    return (content if isinstance(content, str) else content[-1].get("text", "") if content else "").strip()


def _opening(message: Message, anchor: int, text: str) -> int:
    """Where a message's text starts, if the template kept it as it was."""
    said = _text_of(message)
    return anchor - len(said) if text.endswith(said, 0, anchor) else anchor


def _marked(messages: list[Message], mark: str, level: int) -> tuple[list[Message], dict[str, int]]:
    """Level 0 marks every message, 1 those with text, 2 the assistant's with text. Also gives each label's turn."""
    marked, expected = [], {}
    for turn, message in enumerate(messages):
        content, calls = message["content"], message.get("tool_calls")
        if level < 2 or message["role"] == "assistant":
            message = message.copy()
            if (level == 0 and not calls) or _text_of(message):
                expected[label := str(turn)] = turn
                message["content"] = _with_marker(content, f"{mark}{label}{mark}")
            if calls:
                message["tool_calls"] = []
                for n, call in enumerate(calls):
                    expected[label := f"{turn}.{n}"] = turn
                    function = {**call["function"], "name": f"{call['function']['name']}{mark}{label}{mark}"}
                    message["tool_calls"].append({**call, "function": function})
        marked.append(message)
    return marked, expected


def _with_marker(content: Any, marker: str) -> Any:
    if isinstance(content, str):
        kept = content.rstrip()
        return kept + marker + content[len(kept) :]
    if content and "text" in content[-1]:
        return [*content[:-1], {**content[-1], "text": _with_marker(content[-1]["text"], marker)}]
    return [*content, {"type": "text", "text": marker}]


def _left_out(message: Message, label: str, turn: int) -> list[str]:
    if "." in label:
        raise ValueError(f"the chat template leaves out the tool call of turn {turn + 1}; {_OTHER_TEMPLATE}")
    if not _text_of(message):
        return []
    if message["role"] == "assistant" and not message.get("tool_calls"):
        raise ValueError(f"the chat template leaves out the answer of turn {turn + 1}; {_OTHER_TEMPLATE}")
    return [f"the chat template leaves out the text of a {message['role']!r} turn"]
