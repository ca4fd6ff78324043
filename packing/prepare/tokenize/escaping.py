"""A turn's text that spells one of the template's turn tokens stays text.

Before a chat is rendered, each such spelling is swapped for a stand-in that neither the template nor the tokenizer
takes for a token. The rendering is then tokenized in pieces, with each spelling as plain text.
"""

import re
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

from packing.prepare.tokenize.templates import Message
from packing.pretrained.tokenizers import Reference, Span, Tokens, any_of, joined

_OPENER = "~7392^"  # Unchanged by JSON escaping, trimming and changes of case, as are the digits that follow it.
_STAND_IN = re.compile(rf"({re.escape(_OPENER)}[0-9a-fA-F]+\^)")
# Templates write these around turns too, but datasets hold them in a turn's text and mean the token.
_MARKER = re.compile(r"think|thought|<\|channel>|<channel\|>|function|tool_call|tool_response", re.IGNORECASE)


class TurnTokens:
    def __init__(self, of_turns: Collection[str], of_results: Collection[str], stops: Collection[str]) -> None:
        """The tokens that a template writes around turns and around a tool's result, and those that end generation."""
        always = [*(token for token in (*of_turns, *of_results) if not _MARKER.search(token)), *stops]
        in_results = [*always, *(token for token in of_results if token not in of_turns)]
        self._search, self._search_result = any_of(always).search, any_of(in_results).search
        self._spelling, self._spelling_in_result = any_of([*always, _OPENER]), any_of([*in_results, _OPENER])

    def are_spelled(self, turns: list[Message], beside: object) -> bool:
        for turn in turns:
            search = self._search_result if turn["role"] == "tool" else self._search
            if search(str(turn["content"] if len(turn) == 2 else turn)):
                return True
        return bool(beside and self._search(str(beside)))

    def escaped(self, value: Any) -> Any:
        return _escaped(value, self._spelling)

    def escaped_turns(self, turns: list[Message]) -> list[Message]:
        return [
            _escaped(turn, self._spelling_in_result if turn["role"] == "tool" else self._spelling) for turn in turns
        ]


def _escaped(value: Any, spelling: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return spelling.sub(lambda found: f"{_OPENER}{found[0].encode().hex()}^", value)
    if type(value) is dict:
        return {_escaped(key, spelling): _escaped(each, spelling) for key, each in value.items()}
    return [_escaped(each, spelling) for each in value] if isinstance(value, list | tuple) else value


class UnescapingTokenizer:
    """Cuts a text where transformers' `sanitize_control_tokens` does, and so gives the ids that it gives."""

    def __init__(self, tokenizer: Reference) -> None:
        self._tokenizer = tokenizer
        self._as_text = cache(self._spelled_out)

    def encode(self, texts: Sequence[str], spans: Sequence[Sequence[Span]]) -> Tokens:
        return joined(list(map(self._encode, texts, spans)))

    def _encode(self, text: str, spans: Sequence[Span]) -> tuple[list[int], list[Span]]:
        ids: list[int] = []
        found: dict[int, Span] = {}
        end = 0
        for n, piece in enumerate(_STAND_IN.split(text)):
            start, end = end, end + len(piece)
            inside = {
                number: (max(first, start) - start, min(last, end) - start)
                for number, (first, last) in enumerate(spans)
                if max(first, start) < min(last, end)
            }
            if n % 2:
                own = self._as_text(bytes.fromhex(piece[len(_OPENER) : -1]).decode())
                places = [(0, len(own))] * len(inside)
            else:
                own, places = self._piece(piece, list(inside.values()), "\n" if n else "")
            for number, (first, last) in zip(inside, places, strict=True):
                found[number] = found[number][0] if number in found else len(ids) + first, len(ids) + last
            ids += own
        return ids, [found.get(number, (0, 0)) for number in range(len(spans))]

    def _piece(self, piece: str, spans: list[Span], lead: str) -> tuple[list[int], list[Span]]:
        """After a `lead`, SentencePiece does not take the piece for the start of a text and put a space before it."""
        moved = [(first + len(lead), last + len(lead)) for first, last in spans]
        ids, (size, _), places = self._tokenizer.encode([lead, lead + piece], [(), moved])
        if ids[:size].tolist() != ids[size : 2 * size].tolist():
            return self._piece(piece, spans, "")
        return ids[2 * size :].tolist(), [(first, last) for first, last in (places - 2 * size).tolist()]

    def _spelled_out(self, token: str) -> list[int]:
        ids = _after_line_feed(self._tokenizer.plain_ids, token)
        if len(ids) == 1:  # The vocabulary proper has it too, as Unigram's has `</s>`.
            return [number for letter in token for number in _after_line_feed(self._tokenizer.plain_ids, letter)]
        return ids


def _after_line_feed(encode: Callable[[str], list[int]], text: str) -> list[int]:
    lead, ids = encode("\n"), encode("\n" + text)
    return ids[len(lead) :] if ids[: len(lead)] == lead else encode(text)
