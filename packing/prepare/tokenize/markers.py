"""Where each message lies in a rendered chat.

The chat is rendered twice: as it is, and with a marker after each message's text and each called
tool's name. When the second rendering less its markers equals the first, the markers say where each
message ends, whatever the template did on the way. No prefix of the chat has to render alike, and
the cost is linear in the number of turns.
"""

from typing import Any, NamedTuple

from packing.prepare.tokenize.template import Message, Template

MARK = "~7391^"  # Unchanged by JSON escaping, trimming and changes of case.
_OTHER_TEMPLATE = "give a chat_template that renders it, such as the built-in 'chatml'"


class Stretch(NamedTuple):
    """Characters that are certainly one message's. A template may put a message in several places."""

    turn: int
    start: int
    end: int


def find_stretches(
    template: Template, messages: list[Message], tools: Any, text: str, *, prompt: bool = False
) -> tuple[list[Stretch], list[str]]:
    """The stretches of `text` in order, and notes on what the template left out."""
    mark = MARK
    while mark in text:
        mark = f"~7{mark[1:]}"
    for level in range(3):  # Fewer markers each time, for templates that look at what the messages say.
        marked, expected = _marked(messages, mark, level)
        try:
            pieces = template.render(marked, tools, prompt=prompt).split(mark)
        except ValueError:
            continue
        if "".join(pieces[::2]) == text:
            break
    else:
        raise ValueError(f"the chat template rewrites an answer so that it cannot be found; {_OTHER_TEMPLATE}")
    stretches: list[Stretch] = []
    end = 0
    for i in range(1, len(pieces), 2):
        end += len(pieces[i - 1])
        turn = expected.pop(pieces[i], None)
        if turn is None:  # A second mention, such as of a tool's name above its result.
            continue
        if stretches and stretches[-1].turn == turn:
            stretches[-1] = stretches[-1]._replace(end=end)
        else:
            said = text_of(messages[turn])
            stretches.append(Stretch(turn, end - len(said) if text.endswith(said, 0, end) else end, end))
    return stretches, [note for label, turn in expected.items() for note in _left_out(messages[turn], label, turn)]


def text_of(message: Message) -> str:
    """The text that a message ends with, without the white space that a template may trim."""
    content = message["content"]
    return (content if isinstance(content, str) else content[-1].get("text", "") if content else "").strip()


def _marked(messages: list[Message], mark: str, level: int) -> tuple[list[Message], dict[str, int]]:
    """Level 0 marks every message, 1 those with text, 2 the assistant's with text. Also gives each label's turn."""
    marked, expected = [], {}
    for turn, message in enumerate(messages):
        content, calls = message["content"], message.get("tool_calls")
        if level < 2 or message["role"] == "assistant":
            message = message.copy()
            if (level == 0 and not calls) or text_of(message):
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
    if not text_of(message):
        return []
    if message["role"] == "assistant" and not message.get("tool_calls"):
        raise ValueError(f"the chat template leaves out the answer of turn {turn + 1}; {_OTHER_TEMPLATE}")
    return [f"the chat template leaves out the text of a {message['role']!r} turn"]
