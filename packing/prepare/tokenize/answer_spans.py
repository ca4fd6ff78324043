"""Where the assistant's turns lie in a rendered chat.

A turn is what the model would generate: from the end of the generation prompt up to and with the token at which
generation stops. A template's prompts ("headers") and end-of-turn tokens ("enders") are learnt from short trial chats.
"""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from packing.prepare.tokenize.message_spans import (
    ID_ADVICE,
    MARK,
    THOUGHT_END,
    Answer,
    Layout,
    Stretch,
    find_stretches,
    reasoning_of,
    shows,
    texts_of,
    tool_names,
)
from packing.prepare.tokenize.templates import OTHER_TEMPLATE, Message, Template, Tools
from packing.pretrained.tokenizers import any_of, shared_length

REASONING = "the reasoning"
_HALF_A_TAG = re.compile(r"<[^<>\s]*\Z")
_TRIAL = [f"{MARK}{n}" for n in range(4)]
_TRIAL_TOOL = {"name": "trial", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}


class Rendering(NamedTuple):
    text: str
    answers: list[Answer]
    lost: dict[int, str]  # What some of the assistant's turns lack here. They may have it as the last of a chat.


class TurnFinder:
    def __init__(
        self, template: Template, special_tokens: Sequence[str], eos_token: str | None, stop_tokens: Sequence[str] = ()
    ) -> None:
        self.template = template
        self._special = any_of(special_tokens)
        self._eos, self.stops = eos_token, tuple(stop_tokens)
        self._stop = any_of(stop_tokens)
        self._stop_follows = re.compile(rf"(?:\s|{self._special.pattern})*?(?:{self._stop.pattern})")
        self._trial_tools = self._tools_needed()
        self.takes_parts = self._shows([{"type": "text", "text": _TRIAL[0]}])
        self._needs_parts = self.takes_parts and not self._shows(_TRIAL[0])
        self._needs_argument_text, self._shows_arguments, self._by_id = False, True, False
        self._unprompted_after_result = self._stops_only_at_end = False
        # What the template writes of its own for plain turns, and for a call without and with its result.
        self.around_turns = self.around_call = self.around_result = ""
        self._forms = Forms(template, self._needs_parts, self._answers)
        self._headers: list[str] = []
        self._prefills: set[str] = set()  # The generation prompt from each tag on that is its own, as <think> is.
        self.enders: list[str] = []
        self._call_enders: list[str] = []
        self._next = {False: "", True: ""}  # What comes between an answer, or a call, and the next turn's text.
        # A template may refuse a trial chat, say for want of a system turn. `find` then asks it turn by turn.
        with contextlib.suppress(ValueError):
            self._learn_turns()
        for tools in (self._trial_tools, [{"type": "function", "function": _TRIAL_TOOL}]):
            with contextlib.suppress(ValueError):
                self._learn_prefills(tools)
        self._prefill_starts = tuple(prefill.rstrip() for prefill in self._prefills)
        for roles in (("user", "assistant", "user"), ("system", "user", "assistant"), ("developer", "user"), ("user",)):
            with contextlib.suppress(ValueError):
                chat = [{"role": role, "content": _TRIAL[0]} for role in roles]
                self.around_turns += self._trial(chat, prompt=roles[-1] == "user")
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

    def find(self, messages: list[Message], tools: Tools = None) -> Rendering:
        """Refuses a chat of which the template leaves out more than a part of an answer."""
        text = self.template.render(messages, tools)
        lost: dict[int, str] = {}
        if tools or (answers := self._forms.answers(messages, text)) is None:
            layout = self._layout(messages, tools, text)
            self._check_calls(messages)
            answers = self._answers(messages, text, layout.stretches, tools)
            lost = _losses(messages, tools, text, layout, answers)
        for n, answer in enumerate(answers):
            if text.startswith(self._prefill_starts, answer.start, answer.end):
                answers[n] = self._after_prefill(text, answer)
        if self._stops_only_at_end:
            unstopped = (each.turn for each in answers if not text.endswith(self.stops, 0, each.end))
            lost = {turn: "the stop token" for turn in unstopped if turn < len(messages) - 1} | lost
        return Rendering(text, answers, lost)

    def stop_after(self, message: Message) -> str:
        """The stop token that the template writes when another turn follows this one, or else the first."""
        written = self._stop.search(self._next["tool_calls" in message])
        return written.group() if written else self.stops[0]

    def with_part(self, kind: str) -> str:
        """The rendering of a question that has a content part of this type."""
        return self._trial([{"role": "user", "content": [{"type": kind}, {"type": "text", "text": _TRIAL[0]}]}])

    def missing_stop(self) -> str:
        """The stop token that has to follow the rendering of a plain chat, where the template writes none."""
        chat = [self.adapted({"role": role, "content": _TRIAL[n]}) for n, role in enumerate(("user", "assistant"))]
        with contextlib.suppress(ValueError):
            text, [answer], _ = self.find(chat, self._trial_tools)
            if self.stops and not text.endswith(self.stops, 0, answer.end) and not text[answer.end :].strip():
                return self.stop_after(chat[-1])
        return ""

    def _answers(
        self, messages: list[Message], text: str, stretches: list[Stretch], tools: Tools = None
    ) -> list[Answer]:
        answers: list[Answer] = []
        floor = 0
        for n, own in enumerate(stretches):
            if messages[own.turn]["role"] != "assistant":
                floor = own.end
                continue
            previous = stretches[n - 1] if n and stretches[n - 1].turn == own.turn - 1 else None
            start = self._start(messages, tools, text, own, floor, previous)
            ceiling = stretches[n + 1].start if n + 1 < len(stretches) else len(text)
            floor = self._end(messages, tools, text, own, ceiling)
            answers.append(Answer(own.turn, start, floor, own.start))
        return answers

    def _after_prefill(self, text: str, answer: Answer) -> Answer:
        """An answer's own text, or its empty reasoning, may spell what the prompt fills in for the model."""
        said = text[answer.start : answer.end]
        filled = max(shared_length(prefill, said) for prefill in self._prefills if said.startswith(prefill.rstrip()))
        return answer._replace(start=answer.start + filled)

    def _layout(self, messages: list[Message], tools: Tools, text: str, *, prompt: bool = False) -> Layout:
        return find_stretches(self.template, messages, tools, text, prompt=prompt, by_id=self._by_id)

    def _check_calls(self, messages: list[Message]) -> None:
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        if not self._shows_arguments and any(call["function"].get("arguments") for call in calls):
            raise ValueError(f"the chat template leaves out the arguments of a tool call; {OTHER_TEMPLATE}")
        if self._by_id and any(call["function"]["name"] not in str(call["id"]) for call in calls):
            raise ValueError(f"a tool call does not say which tool it calls; {ID_ADVICE}")

    def _goes_on(self, messages: list[Message], turn: int) -> bool:
        """Whether this answer follows a tool's result unprompted, and so writes its own header."""
        return self._unprompted_after_result and messages[turn - 1]["role"] == "tool"

    def _start(
        self, messages: list[Message], tools: Tools, text: str, own: Stretch, floor: int, previous: Stretch | None
    ) -> int:
        search = text.find if previous else text.rfind  # Text that was not placed may hold what looks like a header.
        for header in () if self._goes_on(messages, own.turn) else self._headers:
            if (at := search(header, floor, own.start)) >= 0:
                return at + len(header)
        if not own.turn:
            return own.start
        # No known header: the turn starts where the prompt for it would end, as far as the two agree.
        if previous:
            tail = self._tail(messages[: own.turn], tools, prompt=True)
            return max(floor, previous.end + len(self._shared(tail, text[previous.end : own.start])))
        prompt = shared_length(self.template.render(messages[: own.turn], tools, prompt=True), text)
        return prompt if floor <= prompt <= own.start else own.start

    def _end(self, messages: list[Message], tools: Tools, text: str, own: Stretch, ceiling: int) -> int:
        enders = self._call_enders if "tool_calls" in messages[own.turn] else self.enders
        if found := [(at, len(ender)) for ender in enders if (at := text.find(ender, own.end, ceiling)) >= 0]:
            end = sum(min(found))
        else:  # No known ender: the turn closes as it would at the end of a chat, as far as the two agree.
            closing = text[own.end : ceiling]
            closing = self._shared(closing, self._tail(messages[: own.turn + 1], tools))
            end = own.end + len(closing.rstrip() or closing)
            if (stop := self._stop.search(text, own.end, end)) and stop.end() < end:
                return stop.end()
        if not text.endswith(self.stops, own.end, end) and (stop := self._stop_follows.match(text, end, ceiling)):
            return stop.end()
        return end

    def _tail(self, messages: list[Message], tools: Tools, *, prompt: bool = False) -> str:
        """What follows the last message's text in a chat that ends there."""
        text = self.template.render(messages, tools, prompt=prompt)
        stretches = self._layout(messages, tools, text, prompt=prompt).stretches
        return text[max((each.end for each in stretches if each.turn == len(messages) - 1), default=len(text)) :]

    def _shared(self, one: str, other: str) -> str:
        """The start that two texts have alike. `<|im_start|>` and `<|endoftext|>` have none."""
        end = shared_length(one, other)
        tokens = (token for text in (one, other) for token in self._special.finditer(text))
        end = min((token.start() for token in tokens if token.start() < end < token.end()), default=end)
        return _HALF_A_TAG.sub("", one[:end])

    def _tools_needed(self) -> Tools:
        """The tools for trial chats: none, unless the template insists on some."""
        for tools in (None, [{"type": "function", "function": _TRIAL_TOOL}]):
            for content in (_TRIAL[0], [{"type": "text", "text": _TRIAL[0]}]):
                with contextlib.suppress(ValueError):
                    self.template.render([{"role": "user", "content": content}], tools)
                    return tools
        return None

    def _shows(self, content: Any) -> bool:
        try:
            text = self.template.render([{"role": "user", "content": content}], self._trial_tools)
        except ValueError:
            return False
        return _TRIAL[0] in text and f"'text': '{MARK}" not in text and f'"text": "{MARK}' not in text

    def _trial(self, chat: list[Message], *, prompt: bool = False) -> str:
        return self.template.render([self.adapted(message) for message in chat], self._trial_tools, prompt=prompt)

    def _after(self, chat: list[Message], n: int, *, prompt: bool = False) -> str:
        """What a trial chat's rendering has between its text number `n` and the next."""
        return self._trial(chat, prompt=prompt).partition(_TRIAL[n])[2].partition(MARK)[0]

    def _learn_turns(self) -> None:
        chat = [{"role": ("user", "assistant")[n % 2], "content": _TRIAL[n]} for n in range(4)]
        plain, prompted = self._after(chat[:3], 2), self._after(chat[:3], 2, prompt=True)
        headers = set()
        for gap in (self._after(chat, 0), self._after(chat, 2)):
            closed, agreed = shared_length(gap, plain), shared_length(gap, prompted)
            if agreed > closed:
                wholes = [self._shared(gap, prompted), prompted]
            elif prompted != plain:  # The question closes in another way when it is the last turn.
                wholes = [gap if gap[closed:].strip() else gap[:closed]]
            else:  # The prompt is always there, or never. Either way the model generates all that follows.
                wholes = [self._shared(gap, plain)]
            headers |= {*wholes, *(whole[closed:] for whole in wholes)}
        # White space alone would also be found inside a tool's call or result.
        self._headers = sorted(filter(str.strip, headers), key=lambda header: (-len(header), header))

        between, final = self._after(chat, 1), self._after(chat, 3)
        self._next[False] = between
        # As under gpt-oss, which swaps the stop token for another once a turn is history.
        self._stops_only_at_end = final.lstrip().startswith(self.stops) and not self._stop.search(between)
        enders = [self._ender(self._shared(between, final))]
        if not self._special.search(enders[0]) and not (enders[0].strip() and enders[0] == final.rstrip()):
            # The last turn ends in another way than the others, or the next role's token is what ends a turn.
            own = [match.group() for tail in (final, between) if (match := self._special.match(tail.lstrip()))]
            enders = own or [self._ender(final), *enders]
        self.enders = [ender for ender in enders if ender]
        # Arguments follow a tool's name, and may hold an ender that is plain text.
        self._call_enders = [ender for ender in self.enders if self._special.search(ender)]

    def _learn_prefills(self, tools: Tools) -> None:
        question = self.adapted({"role": "user", "content": _TRIAL[0]})
        prompt = self.template.render([question], tools, prompt=True).partition(_TRIAL[0])[2]
        tags = (tag for tag in re.finditer(r"<[^<>]*>", prompt) if tag[0] not in self._next[False])
        self._prefills |= {prompt[tag.start() :] for tag in tags}

    def _learn_calls(self, as_text: bool) -> None:
        function = {"name": "trial_name", "arguments": {"x": _TRIAL[1]}}
        call = {"type": "function", "id": "trial0001", "function": function}
        chat: list[Message] = [
            {"role": "user", "content": _TRIAL[0]},
            {"role": "assistant", "content": "", "tool_calls": [_with_argument_text(call) if as_text else call]},
            {"role": "tool", "name": "trial_name", "tool_call_id": "trial0001", "content": _TRIAL[2]},
        ]
        text = self._trial(chat[:2])
        self._by_id = "trial0001" in text and "trial_name" not in text
        if _TRIAL[1] not in text or str(function["arguments"]) in text:  # Python's spelling is not JSON.
            self._shows_arguments = False
            raise ValueError("the template does not read arguments in this form")
        final = self._after(chat[:2], 1).rstrip()
        between = self._next[True] = self._after(chat, 1)
        self.around_call, self.around_result = text, self._trial(chat)
        if between.startswith(final) and not any(ender in final for ender in self._call_enders):
            closing = [token for token in self._special.findall(final)[-1:] if final.endswith(token)]
            next_role = self._special.match(between[len(final) :].lstrip())
            self._call_enders += closing or ([next_role.group()] if final and next_role else [])
        with contextlib.suppress(ValueError):
            prompt = self._after(chat, 2, prompt=True)
            gap = self._after([*chat, {"role": "assistant", "content": _TRIAL[3]}], 2)
            self._unprompted_after_result = prompt == self._after(chat, 2) and any(
                header in gap and header not in prompt for header in self._headers
            )

    def _ender(self, tail: str) -> str:
        specials = self._special.findall(tail)
        if specials:
            return self._eos if self._eos in specials and self._eos else specials[0]
        return tail.rstrip() or tail


def _losses(messages: list[Message], tools: Tools, text: str, layout: Layout, answers: list[Answer]) -> dict[int, str]:
    tools_at = layout.tools_at
    if tools_at is None:
        prompt = "".join(texts_of(messages[0])) if messages[0]["role"] in ("system", "developer") else ""
        if not all(name in prompt for name in tool_names(tools)):  # Some datasets list them there too.
            raise ValueError(f"the chat template leaves out the list of tools; {OTHER_TEMPLATE}")
        tools_at = 0
    verbatim = {each.turn for each in layout.stretches if each.start < each.end}
    generated: dict[int, str] = {}
    for answer in answers:
        generated[answer.turn] = generated.get(answer.turn, "") + text[answer.start : answer.end]
    lost = {}
    for turn, message in enumerate(messages):
        said, shown = texts_of(message), generated.get(turn, text)
        if turn in layout.lost_reasoning or (turn in generated and not shows(shown, reasoning_of(message))):
            lost[turn] = REASONING
            said = said if "reasoning_content" in message else [each.partition(THOUGHT_END)[2] for each in said]
        elif turn in verbatim and len(said) == 1 and turn not in layout.unseen:
            continue
        if turn in layout.unseen or not all(shows(shown, each) for each in said):
            if message["role"] != "assistant":
                what = f"the text of a {message['role']} turn"
                raise ValueError(f"the chat template leaves out or alters {what}; {OTHER_TEMPLATE}")
            lost[turn] = "some of the text"
    for one, other in pairwise(answers):
        # Gemma 4's puts a call's text after the result, as the final answer. That is wrong where another follows.
        later = (messages[turn]["role"] for turn in range(one.turn + 1, len(messages)))
        if one.turn == other.turn and next((role for role in later if role != "tool"), None) == "assistant":
            lost[one.turn] = "some of the text"
    # Mistral's templates name the tools before the last question, and so after any earlier call.
    early = (each.turn for each in answers if each.start < tools_at and "tool_calls" in messages[each.turn])
    return lost | dict.fromkeys(early, "the list of tools")


def _with_argument_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": text}}


# A turn's role. Where its text has white space at either end, which templates may trim, also what is before and after.
_Blank = str | tuple[str, str, str]


class _Form(NamedTuple):
    pieces: list[str]  # Every second one is a blank.
    answers: list[Answer]  # Each start counts from the start of the answer's text, and each end from its end.


class Forms:
    """A short cut for chats of plain text, which a template only fills into a form.

    The answers are found once for each order of roles, in a chat whose texts are blanks. Any chat rendered as that
    form with its own texts in the blanks has its answers in the same places.
    """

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
