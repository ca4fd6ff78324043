"""A chat becomes a draft: its rendering, its targets, and a note on everything that the template passed over."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from packing.prepare.formats.context import Context
from packing.prepare.formats.images import PlacedImage
from packing.prepare.options import SourceOptions
from packing.prepare.tokenize.backends import PythonTokenizer
from packing.prepare.tokenize.drafts import Draft
from packing.prepare.tokenize.loading import load_tokenizer
from packing.prepare.tokenize.markers import Answer
from packing.prepare.tokenize.placeholders import Placeholders
from packing.prepare.tokenize.template import (
    REASONING_KEYS,
    TODAY,
    Message,
    Template,
    WatchedMessage,
    unread_keys,
    with_reasoning_aliases,
)
from packing.prepare.tokenize.tokenizer import Span, Tokenizer, TokenizerFacts, any_of
from packing.prepare.tokenize.turns import SPELLS_OUT, TurnFinder

# A result's `tool_call_id` and `name` only repeat what the order of the turns says.
_TURN_KEYS = frozenset({"role", "content", "weight", "tool_calls", "tool_call_id", *REASONING_KEYS})
_APPEND = "set append_stop_token: true"


class Chats:
    def __init__(
        self,
        options: SourceOptions,
        facts: TokenizerFacts,
        tokenizer: Tokenizer,
        placeholders: Placeholders,
        stop_tokens: Sequence[str],
    ) -> None:
        self._options, self._facts, self._tokenizer = options, facts, tokenizer
        self._placeholders, self._stops = placeholders, tuple(stop_tokens)
        self._ignores = Context(options.ignore or ()).ignores
        # A processor's `apply_chat_template` adds the start token where its template has none. A tokenizer's does not.
        self._needs_start = "settings" in facts.processor
        # transformers also removes the two private characters with which it marks a token.
        self._sanitized = facts.sanitized_tokens and any_of([*facts.sanitized_tokens, "\U000f0000", "\U000f0001"])
        self._finder = functools.lru_cache(maxsize=64)(self._new_finder)
        self._source_arguments = json.dumps(options.template_args)
        for name in facts.templates:  # A template that is not Jinja is no fault of a row.
            self._finder(name, self._source_arguments)

    def draft(
        self, turns: list[Message], tools: Any, images: Sequence[Any], own: Mapping[str, Any] | None, loss: str
    ) -> Draft:
        """`own` are the row's template arguments."""
        name = "tool_use" if tools and "tool_use" in self._facts.templates else "default"
        arguments = {**self._options.template_args, **own} if own else self._options.template_args
        tokenizer = None
        if self._sanitized and any(map(self._sanitized.search, _strings([turns, tools, arguments]))):
            [turns], tools, _, arguments = self._transformers._mark_chat_inputs(
                self._facts.templates[name], [turns], tools, None, arguments, True, False
            )
            tokenizer = PythonTokenizer(self._transformers, sanitize_control_tokens=True)
        finder = self._finder(
            name, self._source_arguments if arguments is self._options.template_args else _as_json(arguments)
        )
        template = finder.template
        messages = [
            finder.adapted(turn) if len(turn) == 2 and type(turn["content"]) is str else self._message(turn, finder)
            for turn in turns
        ]
        text, answers, notes = finder.find(messages, tools)
        if tokenizer:
            notes = [note for note in notes if not note.startswith(SPELLS_OUT)]
        notes += _notes_on(template, messages, tools, self._ignores)
        taught = [answer for answer in answers if turns[answer.turn].get("weight", 1)]
        if taught and loss in ("last_turn", "after_prompt"):
            last = max(taught).turn
            taught = [answer for answer in taught if answer.turn == last]
        if answers and self._options.append_stop_token and not text.endswith(finder.stops, 0, answers[-1].end):
            text, end = _with_stop(text, answers[-1].end, finder.stop_after(messages[answers[-1].turn]))
            taught = [answer._replace(end=end) if answer is answers[-1] else answer for answer in taught]
        spans: list[Span] = []
        for answer in taught:
            content = turns[answer.turn]["content"]
            spans += [(answer.start, answer.end)] if type(content) is str else _by_part(text, answer, content, loss)
            if not answer.is_whole:
                which = "the last answer" if answer.turn == max(taught).turn else "an earlier answer that has loss"
                notes.append(f"the chat template leaves out part of {which}, such as its reasoning")
            if not (self._options.append_stop_token or text.endswith(finder.stops, 0, answer.end)):
                notes.append(_note_on_stop(finder, text, answer))
        draft = Draft(text, None if loss == "all" else spans, notes, self._needs_start, tokenizer=tokenizer)
        expansions = self._placeholders.place(draft, images) if images else []
        if loss == "after_prompt":
            self._after_prompt(template, messages, tools, expansions, draft)
        return draft

    def _new_finder(self, name: str, arguments_as_json: str) -> TurnFinder:
        facts, arguments = self._facts, json.loads(arguments_as_json)
        eos = arguments.get("eos_token", facts.named_tokens.get("eos_token"))
        stops = [*self._stops, eos] if "eos_token" in arguments and not self._options.stop_tokens else self._stops
        return TurnFinder(
            Template(facts.templates[name], facts.named_tokens, arguments), facts.special_tokens, eos, stops
        )

    @functools.cached_property
    def _transformers(self) -> Any:
        return load_tokenizer(self._options.tokenizer, self._options.trust_remote_code)

    def _message(self, turn: Message, finder: TurnFinder) -> Message:
        message = with_reasoning_aliases(turn)
        if not isinstance(parts := turn["content"], str):
            if self._placeholders.is_fixed or not finder.takes_parts or all("text" in part for part in parts):
                message = {**message, "content": "".join(part.get("text", self._placeholders.inline) for part in parts)}
            else:
                message = {**message, "content": _without_added_line_feeds(parts)}
        message = finder.adapted(message)
        return message if message.keys() <= _TURN_KEYS else WatchedMessage(message)

    def _after_prompt(
        self, template: Template, messages: list[Message], tools: Any, expansions: list[str], draft: Draft
    ) -> None:
        """Megatron-Bridge's rule, which goes by the token counts of ever longer parts of the chat."""
        users = [turn for turn, message in enumerate(messages) if message["role"] == "user"]
        turns = range(users[-1] if users else 0, len(messages))
        texts = [
            template.render(messages[: n + 1], tools, prompt=messages[n]["role"] != "assistant") for n in turns[:-1]
        ]
        texts = [*(self._placeholders.expanded(each, expansions) for each in texts), draft.text]
        if not all(map(draft.text.startswith, texts)):
            draft.notes = [
                *draft.notes,
                "the chat template renders a chat's start differently once more follows, so 'after_prompt' "
                "may put loss on the wrong tokens; set loss to 'last_turn' or 'assistant'",
            ]
        tokens = (draft.tokenizer or self._tokenizer).encode(texts, [()] * len(texts))
        counts = tokens.counts.tolist()
        mask = [0] * max(counts)
        for turn, start, end in zip(turns[1:], counts, counts[1:], strict=False):
            if messages[turn]["role"] == "assistant" and messages[turn].get("weight", 1):
                mask[start:end] = [1] * (end - start)
        draft.ids, draft.mask = tokens.ids[len(tokens.ids) - counts[-1] :].tolist(), mask[: counts[-1]]


def _with_stop(text: str, end: int, stop: str) -> tuple[str, int]:
    """The text with a stop token after the answer that ends at `end`, and that answer's new end."""
    end = end if text[end:].strip() else len(text)
    return text[:end] + stop + text[end:], end + len(stop)


def _note_on_stop(finder: TurnFinder, text: str, answer: Answer) -> str:
    if ender := finder.special_ending(text, answer):
        stops = ", ".join(finder.stops) or "no token"
        return (
            f"an answer ends with {ender}, but generation stops at {stops}; if it is to stop at {ender}, "
            f"list that under stop_tokens, and otherwise {_APPEND}"
        )
    return (
        "the chat template puts no end-of-turn token after an answer, so nothing there teaches the model to stop; "
        f"to add one after the last answer, {_APPEND}"
    )


def _by_part(text: str, answer: Answer, parts: list[Message], loss: str) -> list[Span]:
    """An answer's span, less its parts of weight 0."""
    weights = [part.get("weight", 1) for part in parts]
    if all(weights) or loss == "all":
        return [(answer.start, answer.end)]
    if loss == "after_prompt":
        raise ValueError("a content part has no loss, which 'after_prompt' cannot honour; set loss to 'last_turn'")
    whole = "".join(part.get("text", "") for part in parts)
    said = whole.strip()
    if not text.startswith(said, answer.said):
        raise ValueError("the chat template rewrites an answer, so its part without loss cannot be found")
    spans, start, at = [], answer.start, answer.said - (len(whole) - len(whole.lstrip()))
    for part, weight in zip(parts, weights, strict=True):
        first, at = at, at + len(part.get("text", ""))
        if not weight:
            spans.append((start, max(first, answer.said)))
            start = min(at, answer.said + len(said))
    # White space alone would draw the next part's first token in.
    return [(first, end) for first, end in [*spans, (start, answer.end)] if text[first:end].strip()]


def _without_added_line_feeds(parts: list[Message]) -> list[Message]:
    """An image that its row gave no place comes with a line feed, for templates that know nothing of images."""
    kept = []
    for before, part in zip([{}, *parts], parts, strict=False):
        if isinstance(before, PlacedImage) and "text" in part:
            part = {**part, "text": part["text"].removeprefix("\n")}
        if part.get("text") != "":
            kept.append({"type": "image"} if isinstance(part, PlacedImage) else part)
    return kept


def _notes_on(template: Template, messages: list[Message], tools: Any, ignores: Callable[[str], bool]) -> list[str]:
    notes = []
    if tools and not template.reads_tools:
        notes.append("the chat template leaves out the list of tools; give a chat_template that reads `tools`")
    for message in messages:
        if len(message) == 2:
            continue
        if not template.reads_reasoning and "reasoning_content" in message:
            notes.append(
                "the chat template leaves out the reasoning; give a chat_template that reads `reasoning_content`"
            )
        unread = unread_keys(message) - _TURN_KEYS - ({"name"} if message["role"] == "tool" else set())
        notes += [
            f"a turn has the key {key[:60]!r}, which neither packplan nor the chat template reads; "
            "move it into the text with `convert`, or add it to `ignore`"
            for key in sorted(unread)
            if message[key] not in (None, "", [], {}) and not ignores(key)
        ]
    if template.unread:
        notes.append(f"the chat template does not read {template.unread}, which template_args or the row gives")
    if template.reads_date:
        notes.append(f"the chat template can read today's date, which is held at {TODAY:%Y-%m-%d}")
    return notes


def _as_json(arguments: Mapping[str, Any]) -> str:
    try:
        return json.dumps(arguments)
    except TypeError as error:
        raise ValueError(f"its template arguments must be text, numbers, lists and objects ({error})") from None


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)
