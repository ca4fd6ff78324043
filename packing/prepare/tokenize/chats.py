"""A chat becomes a draft for each of its samples: a rendering, and the characters of it that are targets."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from packing.core.checks import nearest
from packing.media.in_rows import PlacedImage
from packing.media.placeholders import Placeholders
from packing.prepare.formats.columns import Context
from packing.prepare.options import GIVEN_BY_ROWS, SourceOptions
from packing.prepare.tokenize.answer_spans import REASONING, Rendering, TurnFinder
from packing.prepare.tokenize.drafts import Draft
from packing.prepare.tokenize.escaping import TurnTokens, UnescapingTokenizer
from packing.prepare.tokenize.loading import load_tokenizer
from packing.prepare.tokenize.message_spans import Answer
from packing.prepare.tokenize.templates import (
    OTHER_TEMPLATE,
    REASONING_KEYS,
    TODAY,
    Message,
    Template,
    WatchedMessage,
    unread_keys,
    with_reasoning_aliases,
)
from packing.prepare.tokenize.tokenizer import PythonTokenizer, Reference, Span, Tokenizer, TokenizerFacts, any_of

# A result's `tool_call_id` and `name` only repeat what the order of the turns says.
_TURN_KEYS = frozenset({"role", "content", "weight", "tool_calls", "tool_call_id", *REASONING_KEYS})
NO_LOSS = "none"  # In place of the `loss` option, for a row of weight 0.
EMPTY = "an answer is empty, and has no loss"
_SPLIT = "the chat template shows all of an answer only while it is the latest, so the chat gives a sample for each"
_SPELLED = "a turn's text spells one of the template's turn tokens, which stays text"


class _Chat(NamedTuple):
    finder: TurnFinder
    turns: list[Message]
    messages: list[Message]  # The turns as the template reads them.
    tools: Any
    images: Sequence[Any]
    loss: str
    tokenizer: Tokenizer | None
    notes: list[str]


class Chats:
    def __init__(
        self,
        options: SourceOptions,
        facts: TokenizerFacts,
        tokenizer: Reference,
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
        self._is_token = functools.cache(lambda text: len(tokenizer.encode([text], [()]).ids) == 1)
        self._unescaping = UnescapingTokenizer(tokenizer)
        self._turn_tokens = functools.cache(self._find_turn_tokens)
        self._finder = functools.lru_cache(maxsize=64)(self._new_finder)
        self._source_arguments = json.dumps(options.template_args)
        for name in facts.templates:  # A template that is not Jinja is no fault of a row.
            self._check_arguments(self._finder(name, self._source_arguments).template)

    def drafts(
        self,
        turns: list[Message],
        tools: Any,
        images: Sequence[Any],
        own: Mapping[str, Any] | None,
        loss: str,
        learns_empty: bool = False,
    ) -> list[Draft]:
        """One, unless the template would then leave out part of an answer. `own` are the row's template arguments."""
        chat = self._chat(turns, tools, images, own, loss)
        whole = self._rendering(chat, len(turns))
        chat.notes.extend(self._notes_on(chat.finder.template, chat.messages, own))
        taught = [answer.turn for answer in whole.answers if loss == "all" or turns[answer.turn].get("weight", 1)]
        if loss == NO_LOSS:
            taught = []
        elif taught and loss in ("last_turn", "after_prompt"):
            taught = [max(taught)] if loss == "last_turn" or max(taught) > _last_question(turns, len(turns)) else []
        if loss != "all" and not learns_empty and any(_is_empty(chat.messages[turn]) for turn in taught):
            chat.notes.append(EMPTY)
            taught = [turn for turn in taught if not _is_empty(chat.messages[turn])]
        if not whole.lost or whole.lost.keys().isdisjoint(taught):
            return [self._draft(chat, len(turns), whole, set(taught))]
        return self._turn_by_turn(chat, whole, sorted(set(taught)))

    def _chat(
        self, turns: list[Message], tools: Any, images: Sequence[Any], own: Mapping[str, Any] | None, loss: str
    ) -> _Chat:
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
        return _Chat(finder, turns, messages, tools, images, loss, tokenizer, [_SPELLED] if tokenizer else [])

    def _rendering(self, chat: _Chat, end: int) -> Rendering:
        found = chat.finder.find(chat.messages[:end], chat.tools)
        if found.lost and self._ignores("reasoning_content"):
            return found._replace(lost={turn: what for turn, what in found.lost.items() if what != REASONING})
        return found

    def _turn_by_turn(self, chat: _Chat, whole: Rendering, taught: list[int]) -> list[Draft]:
        """Each answer is learnt in the chat that ends with it, or with a later answer to the same question."""
        drafts = []
        if chat.loss == "all" and taught[-1] + 1 < len(chat.turns):
            drafts.append(self._draft(chat, len(chat.turns), whole, set(), since=taught[-1]))
        while taught:
            last = taught[-1]
            found = whole if last + 1 == len(chat.turns) else self._rendering(chat, last + 1)
            if what := found.lost.get(last):
                without = ", or to go without it add `ignore: [reasoning_content]`" if what == REASONING else ""
                raise ValueError(f"the chat template leaves out {what} of turn {last + 1}; {OTHER_TEMPLATE}{without}")
            question = _last_question(chat.turns, last)
            own = {taught.pop()}
            while taught and taught[-1] > question and max(found.lost, default=-1) <= question:
                own.add(taught.pop())
            drafts.append(self._draft(chat, last + 1, found, own, since=taught[-1] if taught else -1))
        if len(drafts) > 1:
            drafts[0].notes = [*drafts[0].notes, _SPLIT]
        return drafts[::-1]

    def _draft(self, chat: _Chat, end: int, found: Rendering, turns: set[int], since: int | None = None) -> Draft:
        """Teaches these `turns` of the chat up to `end`. `since` is the last turn that another sample teaches."""
        finder, text, notes, loss = chat.finder, found.text, chat.notes, chat.loss
        taught = [answer for answer in found.answers if answer.turn in turns]
        if taught and not text.endswith(finder.stops, 0, taught[-1].end):
            if self._options.append_stop_token:
                stop = self._stop_after(finder, chat.messages[taught[-1].turn])
                text, stopped = _with_stop(text, taught[-1].end, stop)
                taught[-1] = taught[-1]._replace(end=stopped)
                notes = [
                    *notes,
                    f"the chat template does not end the last answer with a stop token, so {stop} is added",
                ]
            else:
                notes = [*notes, "the last answer ends with no stop token, and append_stop_token is false"]
        spans: list[Span] | None = None
        if loss != "all":
            spans = []
            for answer in taught:
                content = chat.turns[answer.turn]["content"]
                spans += [(answer.start, answer.end)] if type(content) is str else _by_part(text, answer, content, loss)
        elif since is not None:
            start = max((answer.end for answer in found.answers if answer.turn <= since), default=0)
            spans = [(start, len(text) if end == len(chat.turns) else taught[-1].end)]
        draft = Draft(text, spans, notes, self._needs_start, tokenizer=chat.tokenizer)
        images = chat.images and chat.images[: len(chat.images) - _count_images(chat.turns[end:])]
        expansions = self._placeholders.place(draft, images) if images else []
        if loss == "after_prompt":
            self._after_prompt(chat, end, expansions, draft)
        return draft

    def _stop_after(self, finder: TurnFinder, message: Message) -> str:
        stop = finder.stop_after(message) if finder.stops else ""
        if not self._is_token(stop):
            problem = f"{stop!r} is not one token of" if stop else "no stop token is known for"
            raise ValueError(
                f"its last answer needs a stop token, but {problem} {self._options.tokenizer!r}; "
                "start `stop_tokens` with one of its tokens"
            )
        return stop

    def _notes_on(self, template: Template, messages: list[Message], own: Mapping[str, Any] | None) -> list[str]:
        notes = []
        for message in messages:
            if len(message) > 2:
                unread = unread_keys(message) - _TURN_KEYS - ({"name"} if message["role"] == "tool" else set())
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
                message = {**message, "content": "".join(part.get("text", self._placeholders.inline) for part in parts)}
            else:
                message = {**message, "content": _without_added_line_feeds(parts)}
        message = finder.adapted(message)
        return message if message.keys() <= _TURN_KEYS else WatchedMessage(message)

    def _after_prompt(self, chat: _Chat, end: int, expansions: list[str], draft: Draft) -> None:
        """Megatron-Bridge's rule, which goes by the token counts of ever longer parts of the chat."""
        template, messages, tools = chat.finder.template, chat.messages, chat.tools
        turns = range(max(_last_question(messages, end), 0), end)
        texts = [
            template.render(messages[: n + 1], tools, prompt=messages[n]["role"] != "assistant") for n in turns[:-1]
        ]
        texts = [*(self._placeholders.expanded(each, expansions) for each in texts), draft.text]
        if not all(map(draft.text.startswith, texts)):
            raise ValueError(
                "the chat template renders a chat's start differently once more follows, so 'after_prompt' "
                "would put loss on the wrong tokens; set `loss: last_turn`"
            )
        tokens = (draft.tokenizer or self._tokenizer).encode(texts, [()] * len(texts))
        counts = tokens.counts.tolist()
        mask = [0] * max(counts)
        for turn, first, last in zip(turns[1:], counts, counts[1:], strict=False):
            if (
                messages[turn]["role"] == "assistant"
                and messages[turn].get("weight", 1)
                and not _is_empty(messages[turn])
            ):
                mask[first:last] = [1] * (last - first)
        draft.ids, draft.mask = tokens.ids[len(tokens.ids) - counts[-1] :].tolist(), mask[: counts[-1]]


def _with_stop(text: str, end: int, stop: str) -> tuple[str, int]:
    """The text with a stop token after the answer that ends at `end`, and that answer's new end."""
    end = end if text[end:].strip() else len(text)
    return text[:end] + stop + text[end:], end + len(stop)


def _last_question(turns: list[Message], end: int) -> int:
    return next((turn for turn in reversed(range(end)) if turns[turn]["role"] == "user"), -1)


def _is_empty(message: Message) -> bool:
    """Reasoning that leads to no answer is none. OLMo's template reads calls under a key of its own."""
    content = message["content"]
    if content.strip() if isinstance(content, str) else any(part.get("text", "image").strip() for part in content):
        return False
    others = message.keys() - _TURN_KEYS - unread_keys(message) - {"name"}
    return "tool_calls" not in message and not any(message[key] for key in others)


def _count_images(turns: list[Message]) -> int:
    return sum("text" not in part for turn in turns if not isinstance(turn["content"], str) for part in turn["content"])


def _is_content(argument: Any) -> bool:
    """Such as instructions or tools, and not a switch such as `enable_thinking`."""
    return (
        " " in argument.strip() if isinstance(argument, str) else isinstance(argument, list | dict) and bool(argument)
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
