"""A row's chat as its template is to read it: which template, with which arguments, and the turns in which form."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from packing.core.checks import nearest
from packing.media.kinds import KINDS, Item, PlacedPart, items_of
from packing.media.placeholders import Placeholders
from packing.prepare.formats.columns import is_ignored
from packing.prepare.options import GIVEN_BY_ROWS, SourceOptions
from packing.prepare.rows import Content, Record, Turn
from packing.prepare.tokenize.answer_spans import TurnFinder
from packing.prepare.tokenize.escaping import TurnTokens, UnescapingTokenizer
from packing.prepare.tokenize.templates import (
    REASONING_KEYS,
    TODAY,
    Message,
    Template,
    Tools,
    WatchedMessage,
    unread_keys,
    with_reasoning_aliases,
)
from packing.pretrained.facts import TokenizerFacts
from packing.pretrained.loading import load_tokenizer
from packing.pretrained.tokenizers import PythonTokenizer, Reference, Tokenizer, any_of

# A result's `tool_call_id` and `name` only repeat what the order of the turns says.
TURN_KEYS = frozenset({"role", "content", "weight", "tool_calls", "tool_call_id", *REASONING_KEYS})
_SPELLED = "a turn's text spells one of the template's turn tokens, which stays text"


class Chat(NamedTuple):
    finder: TurnFinder
    turns: list[Turn]
    messages: list[Message]  # The turns as the template reads them.
    tools: Tools
    items: Sequence[Item]
    loss: str
    tokenizer: Tokenizer | None  # Where the usual one will not do.
    notes: list[str]


class ChatInputs:
    def __init__(
        self, options: SourceOptions, facts: TokenizerFacts, tokenizer: Reference, placeholders: Placeholders
    ) -> None:
        self._options, self._facts, self._tokenizer, self._placeholders = options, facts, tokenizer, placeholders
        self._stops = _stop_tokens(options, facts, tokenizer)
        self._ignores = functools.cache(lambda key: is_ignored(key, options.ignore or ()))
        # transformers also removes the two private characters with which it marks a token.
        self._sanitized = facts.sanitized_tokens and any_of([*facts.sanitized_tokens, "\U000f0000", "\U000f0001"])
        self._unescaping = UnescapingTokenizer(tokenizer)
        self._turn_tokens = functools.cache(self._find_turn_tokens)
        self._finder = functools.lru_cache(maxsize=64)(self._new_finder)
        self._takes = functools.cache(lambda finder, kind: facts.clip_tokens[kind] in finder.with_part(kind))
        self._source_arguments = json.dumps(options.template_args)
        for name in facts.templates:  # A template that is not Jinja is no fault of a row.
            self._check_arguments(self._finder(name, self._source_arguments).template)

    def chat(self, content: Content, own: Record | None, loss: str) -> Chat:
        """`own` are the row's template arguments."""
        turns, tools = content["messages"], content.get("tools")
        name = "tool_use" if tools and "tool_use" in self._facts.templates else "default"
        arguments = {**self._options.template_args, **own} if own else self._options.template_args
        tokenizer: Tokenizer | None = None
        if self._sanitized and any(map(self._sanitized.search, _strings([turns, tools, arguments]))):
            [turns], tools, _, arguments = self._transformers._mark_chat_inputs(
                self._facts.templates[name], [turns], tools, None, arguments, True, False
            )
            tokenizer = PythonTokenizer(self._transformers, sanitize_control_tokens=True)
        else:
            tokens = self._turn_tokens(name)
            texts = own and {key: value for key, value in own.items() if not key.endswith("_token")}
            if tokens.are_spelled(turns, [tools, texts] if texts else tools):
                turns, tools, tokenizer = tokens.escaped_turns(turns), tokens.escaped(tools), self._unescaping
                arguments = {**arguments, **tokens.escaped(texts or {})}
        finder = self._finder(
            name, self._source_arguments if arguments is self._options.template_args else _as_json(arguments)
        )
        messages = [
            finder.adapted(turn) if len(turn) == 2 and type(turn["content"]) is str else self._message(turn, finder)
            for turn in turns
        ]
        return Chat(finder, turns, messages, tools, items_of(content), loss, tokenizer, [_SPELLED] if tokenizer else [])

    def notes_on(self, chat: Chat, own: Record | None) -> list[str]:
        """On what the template has not read, once it has rendered the chat."""
        notes, template = [], chat.finder.template
        for message in chat.messages:
            if len(message) > 2:
                unread = unread_keys(message) - TURN_KEYS - ({"name"} if message["role"] == "tool" else set())
                notes += [
                    f"a turn has the key {key[:60]!r}, which neither packplan nor the chat template reads; "
                    "move it into the text with `convert`, or add it to `ignore`"
                    for key in sorted(unread)
                    if message[key] not in (None, "", [], {}) and not self._ignores(key)
                ]
        for name in template.unread:
            if own and _is_content(own.get(name)):
                raise ValueError(
                    f"the chat template leaves out its template argument {name!r}; give a template that reads it, "
                    "or to go without add `ignore: [chat_template_kwargs]`"
                )
            notes.append(f"the chat template does not read `{name}`, which template_args or the row gives")
        if template.reads_date:
            notes.append(f"the chat template can read today's date, which is held at {TODAY:%Y-%m-%d}")
        return notes

    def _check_arguments(self, template: Template) -> None:
        """One that the template does not read may be meant for another source's, unless it is a slip."""
        unset = template.reads - {*GIVEN_BY_ROWS, *self._facts.named_tokens, *self._options.template_args}
        for name in template.unread:
            if meant := nearest(name, sorted(unset)):
                raise ValueError(f"The chat template does not read {name!r}; take it out of template_args.{meant}")

    def _find_turn_tokens(self, name: str) -> TurnTokens:
        finder, special = self._finder(name, self._source_arguments), set(self._facts.special_tokens)
        # DeepSeek's role tokens are not special ones, and Gemma's line feed is an added token too.
        tokens = [
            each for each in self._tokenizer.added_tokens() if each in special or each[:1] + each[-1:] in ("<>", "[]")
        ]
        ends = {*finder.stops, *(self._facts.named_tokens.get(name) for name in ("bos_token", "eos_token"))}
        return TurnTokens(
            [each for each in tokens if each in finder.around_turns],
            [each for each in tokens if each in finder.around_result and each not in finder.around_call],
            [each for each in tokens if each in ends],
        )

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
                message = {**message, "content": "".join(map(self._inline, parts))}
            else:
                message = {
                    **message,
                    "content": [self._shown(part, finder) for part in _without_added_line_feeds(parts)],
                }
        message = finder.adapted(message)
        return message if message.keys() <= TURN_KEYS else WatchedMessage(message)

    def _shown(self, part: Record, finder: TurnFinder) -> Record:
        """SmolVLM's template has no place for a video, and its processor swaps it for one that writes this text."""
        is_dropped = part["type"] in self._facts.clip_tokens and not self._takes(finder, part["type"])
        return {"type": "text", "text": self._inline(part)} if is_dropped else part

    def _inline(self, part: Record) -> str:
        return part["text"] if "text" in part else self._placeholders.inline(KINDS[part["type"]])


def _stop_tokens(options: SourceOptions, facts: TokenizerFacts, tokenizer: Reference) -> list[str]:
    stops = []
    for given in options.stop_tokens or facts.stop_tokens:
        if isinstance(given, int) and given >= facts.vocab_size:
            raise ValueError(f"stop_tokens has the id {given:,}, but the tokenizer has {facts.vocab_size:,} tokens.")
        stops.append(tokenizer.decode([given]) if isinstance(given, int) else given)
    return stops


def _is_content(argument: object) -> bool:
    """Such as instructions or tools, and not a switch such as `enable_thinking`."""
    return (
        " " in argument.strip() if isinstance(argument, str) else isinstance(argument, list | dict) and bool(argument)
    )


def _without_added_line_feeds(parts: list[Message]) -> list[Message]:
    """An item that its row gave no place comes with a line feed, for templates that know nothing of media."""
    kept = []
    for before, part in zip([{}, *parts], parts, strict=False):
        if isinstance(before, PlacedPart) and "text" in part:
            part = {**part, "text": part["text"].removeprefix("\n")}
        if part.get("text") != "":
            kept.append({"type": part["type"]} if isinstance(part, PlacedPart) else part)
    return kept


def _as_json(arguments: Mapping[str, object]) -> str:
    try:
        return json.dumps(arguments)
    except TypeError as error:
        raise ValueError(f"its template arguments must be text, numbers, lists and objects ({error})") from None


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)
