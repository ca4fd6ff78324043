"""Short cuts for plain documents, pairs and chats. Each gives None for any row that needs a second look."""

from collections.abc import Callable

from packing.prepare.formats.columns import CHAT, PAIR, TEXT, Match
from packing.prepare.formats.fields import Record
from packing.prepare.formats.markers import MARKER, OPENS_A_CHAT
from packing.prepare.formats.messages import plain_start

ShortCut = Callable[[Record], Record | None]


def short_cut(match: Match) -> ShortCut | None:
    shape, columns = match
    first, last = columns[shape.needs[0]], columns[shape.needs[-1]]

    def document(record: Record) -> Record | None:
        text = record[first]
        if type(text) is not str or ("<" in text and MARKER.search(text)) or OPENS_A_CHAT.match(text):
            return None
        return {"text": text}

    def pair(record: Record) -> Record | None:
        prompt, completion = record[first], record[last]
        if type(prompt) is not str or type(completion) is not str:
            return None
        if ("<" in prompt and MARKER.search(prompt)) or ("<" in completion and MARKER.search(completion)):
            return None
        if not prompt or prompt.isspace() or prompt[0] == "[" or completion[:1] == "[":  # A table's list of turns.
            return None
        return {"prompt": prompt, "completion": completion}

    def chat(record: Record) -> Record | None:
        items = record[first]
        if type(items) is not list or not items or len(messages := plain_start(items)) < len(items):
            return None
        for message in messages:
            if not (text := message["content"]) or ("<" in text and MARKER.search(text)):
                return None
        return {"messages": messages}

    return {TEXT: document, PAIR: pair, CHAT: chat}.get(shape) if len(columns) == len(shape.needs) else None
