"""Where each message lies in a rendered chat.

The chat is rendered twice: as it is, and with a marker after each message's text, reasoning and called
tool's name. When the second rendering less its markers equals the first, the markers say where each
message ends, whatever the template did on the way. No prefix of the chat has to render alike, and
the cost is linear in the number of turns.
"""

import json
import re
from typing import Any, NamedTuple

from packing.prepare.tokenize.templates import OTHER_TEMPLATE, REASONING_KEYS, Message, Template, Tools

MARK = "~7391^"  # Unchanged by JSON escaping, trimming and changes of case.
ID_ADVICE = "the chat template writes a call's id in place of its name, so give ids such as 'functions.NAME:0'"
THOUGHT_END = "</think>"
_TOOL = "tool"  # The label of the markers in the list of tools.
# A template may take out tags and switches that it acts on, such as `</think>` and `/no_think`.
_WORD = re.compile(r"<[^<>\s]*>|(?<!\S)/\w+|(\w+)")


class Stretch(NamedTuple):
    """Characters that are certainly one message's. A template may put a message in several places."""

    turn: int
    start: int
    end: int


class Layout(NamedTuple):
    stretches: list[Stretch]  # In order.
    unseen: set[int]  # The turns whose text the template left out.
    lost_reasoning: set[int]
    tools_at: int | None  # Where it has named all the tools, if it has.


class Answer(NamedTuple):
    turn: int  # The assistant message's position in the chat.
    start: int
    end: int
    said: int  # Where the message's own text starts.


def find_stretches(
    template: Template, messages: list[Message], tools: Tools, text: str, *, prompt: bool = False, by_id: bool = False
) -> Layout:
    """`by_id` is for templates that write a call's id in the place of its name."""
    mark = MARK
    while mark in text:
        mark = f"~7{mark[1:]}"
    for level in range(4):  # Fewer markers each time, for templates that look at what the messages say.
        marked, expected = _marked(messages, mark, level, by_id)
        marked_tools = [_marked_tool(tool, mark) for tool in tools] if tools and level < 3 else tools
        try:
            pieces = template.render(marked, marked_tools, prompt=prompt).split(mark)
        except ValueError:
            continue
        if "".join(pieces[::2]) == text:
            break
    else:
        raise ValueError(f"the chat template rewrites an answer so that it cannot be found; {OTHER_TEMPLATE}")
    stretches: list[Stretch] = []
    end, named = 0, []
    for i in range(1, len(pieces), 2):
        end += len(pieces[i - 1])
        if pieces[i] == _TOOL:
            named.append(end)
        turn = expected.pop(pieces[i], None)
        if turn is None:  # Reasoning, or a second mention, such as of a tool's name above its result.
            continue
        if stretches and stretches[-1].turn == turn:
            stretches[-1] = stretches[-1]._replace(end=end)
        else:
            said = text_of(messages[turn])
            stretches.append(Stretch(turn, end - len(said) if text.endswith(said, 0, end) else end, end))
    for label, turn in expected.items():
        _refuse_if_needed(messages[turn], label, turn, by_id)
    labels = set(pieces[1::2])
    thoughts = ((turn, reasoning_of(message)) for turn, message in enumerate(messages))
    lost = {turn for turn, said in thoughts if said and (said not in text if level else f"r{turn}" not in labels)}
    names = tool_names(tools)
    if level == 3:
        named = sorted(text.index(name) for name in names if name in text)
    tools_at = None if len(named) < len(names) else named[len(names) - 1] if names else 0
    return Layout(stretches, {turn for turn in expected.values() if text_of(messages[turn])}, lost, tools_at)


def shows(text: str, said: str) -> bool:
    """Whether all the words that were said are in the text, in order. A template may respace or quote them."""
    return said.strip() in text or _has_words(text, said) or _has_words(text, json.dumps(said))


def _has_words(text: str, said: str) -> bool:
    at = 0
    for word in filter(None, _WORD.findall(said)):
        if (at := text.find(word, at)) < 0:
            return False
        at += len(word)
    return True


def tool_names(tools: Tools) -> list[str]:
    return [name for tool in tools or () if (name := _name_of(tool))]


def _name_of(tool: Any) -> str | None:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    return name if isinstance(function, dict) and isinstance(name := function.get("name"), str) else None


def texts_of(message: Message) -> list[str]:
    content = message["content"]
    return [content] if isinstance(content, str) else [part.get("text", "") for part in content]


def text_of(message: Message) -> str:
    """The text that a message ends with, without the white space that a template may trim."""
    content = message["content"]
    return (content if isinstance(content, str) else content[-1].get("text", "") if content else "").strip()


def reasoning_of(message: Message) -> str:
    content = message["content"]
    if "reasoning_content" in message:
        return str(message["reasoning_content"] or "").strip()
    if message["role"] == "assistant" and isinstance(content, str) and THOUGHT_END in content:
        return content.partition(THOUGHT_END)[0].rpartition("<think>")[2].strip()
    return ""


def _marked(messages: list[Message], mark: str, level: int, by_id: bool) -> tuple[list[Message], dict[str, int]]:
    """Level 0 marks everything, 1 no reasoning, 2 only messages with text, and 3 only the assistant's of those.

    Also gives each label's turn.
    """
    marked, expected = [], {}
    for turn, message in enumerate(messages):
        calls = message.get("tool_calls")
        if level < 3 or message["role"] == "assistant":
            message = message.copy()
            if level == 0 and reasoning_of(message):
                _mark_reasoning(message, f"{mark}r{turn}{mark}")
            if (level < 2 and not calls) or text_of(message):
                expected[label := str(turn)] = turn
                message["content"] = _with_marker(message["content"], f"{mark}{label}{mark}")
            if calls:
                message["tool_calls"] = []
                for n, call in enumerate(calls):
                    expected[label := f"{turn}.{n}"] = turn
                    message["tool_calls"].append(_marked_call(call, f"{mark}{label}{mark}", by_id))
        marked.append(message)
    return marked, expected


def _mark_reasoning(message: Message, marker: str) -> None:
    if "reasoning_content" in message:
        message |= {key: _with_marker(str(message[key]), marker) for key in REASONING_KEYS if key in message}
    else:
        thought, end, answer = message["content"].partition(THOUGHT_END)
        message["content"] = _with_marker(thought, marker) + end + answer


def _marked_call(call: Message, marker: str, by_id: bool) -> Message:
    if by_id:
        return {**call, "id": _Name(str(call["id"]), marker)} if call.get("id") else call
    return {**call, "function": {**call["function"], "name": _Name(call["function"]["name"], marker)}}


def _marked_tool(tool: Any, mark: str) -> Any:
    if not (name := _name_of(tool)):
        return tool
    marked = {"name": _Name(name, f"{mark}{_TOOL}{mark}")}
    return tool | ({"function": tool["function"] | marked} if "function" in tool else marked)


class _Name(str):
    """Is written with a marker, and compares as without. Llama's template looks a name up among its built-in tools."""

    _plain: str

    def __new__(cls, plain: str, marker: str) -> "_Name":
        name = super().__new__(cls, plain + marker)
        name._plain = plain
        return name

    def __eq__(self, other: object) -> bool:
        return self._plain == other

    def __ne__(self, other: object) -> bool:
        return self._plain != other

    def __hash__(self) -> int:
        return hash(self._plain)


def _with_marker(content: Any, marker: str) -> Any:
    if isinstance(content, str):
        kept = content.rstrip()
        return kept + marker + content[len(kept) :]
    if content and "text" in content[-1]:
        return [*content[:-1], {**content[-1], "text": _with_marker(content[-1]["text"], marker)}]
    return [*content, {"type": "text", "text": marker}]


def _refuse_if_needed(message: Message, label: str, turn: int, by_id: bool) -> None:
    """For a marker that the template has left out: a turn cannot be found without its call or its answer."""
    if "." in label:
        if by_id:
            raise ValueError(f"a tool call of turn {turn + 1} has no `id`; {ID_ADVICE}")
        raise ValueError(f"the chat template leaves out the tool call of turn {turn + 1}; {OTHER_TEMPLATE}")
    if message["role"] == "assistant" and text_of(message) and not message.get("tool_calls"):
        raise ValueError(f"the chat template leaves out the answer of turn {turn + 1}; {OTHER_TEMPLATE}")
