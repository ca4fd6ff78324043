"""Which answers of a chat are learnt, and in which of its samples."""

import functools
from collections import Counter

from packing.media.kinds import Item, by_part
from packing.media.placeholders import Placeholders
from packing.prepare.formats.columns import is_ignored
from packing.prepare.options import SourceOptions
from packing.prepare.rows import Content, Record
from packing.prepare.tokenize.answer_spans import REASONING, Rendering, TurnFinder
from packing.prepare.tokenize.chat_inputs import TURN_KEYS, Chat, ChatInputs
from packing.prepare.tokenize.drafts import Draft
from packing.prepare.tokenize.message_spans import Answer
from packing.prepare.tokenize.templates import OTHER_TEMPLATE, Message, unread_keys
from packing.pretrained.facts import TokenizerFacts
from packing.pretrained.tokenizers import Reference, Span

NO_LOSS = "none"  # In place of the `loss` option, for a row of weight 0.
EMPTY = "an answer is empty, and has no loss"
_SPLIT = "the chat template shows all of an answer only while it is the latest, so the chat gives a sample for each"


class Chats:
    def __init__(
        self, options: SourceOptions, facts: TokenizerFacts, tokenizer: Reference, placeholders: Placeholders
    ) -> None:
        self._options, self._tokenizer, self._placeholders = options, tokenizer, placeholders
        self._inputs = ChatInputs(options, facts, tokenizer, placeholders)
        self._ignores_reasoning = is_ignored("reasoning_content", options.ignore or ())
        # A processor's `apply_chat_template` adds the start token where its template has none. A tokenizer's does not.
        self._needs_start = "settings" in facts.processor
        self._is_token = functools.cache(lambda text: len(tokenizer.encode([text], [()]).ids) == 1)

    def drafts(self, content: Content, arguments: Record | None, loss: str, learns_empty: bool) -> list[Draft]:
        """One, unless the template would then leave out part of an answer. `arguments` are the row's own for it."""
        chat = self._inputs.chat(content, arguments, loss)
        turns = chat.turns
        whole = self._rendering(chat, len(turns))
        chat.notes.extend(self._inputs.notes_on(chat, arguments))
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

    def _rendering(self, chat: Chat, end: int) -> Rendering:
        found = chat.finder.find(chat.messages[:end], chat.tools)
        if found.lost and self._ignores_reasoning:
            return found._replace(lost={turn: what for turn, what in found.lost.items() if what != REASONING})
        return found

    def _turn_by_turn(self, chat: Chat, whole: Rendering, taught: list[int]) -> list[Draft]:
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

    def _draft(self, chat: Chat, end: int, found: Rendering, turns: set[int], since: int | None = None) -> Draft:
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
                spans += (
                    [(answer.start, answer.end)] if type(content) is str else _learnt_spans(text, answer, content, loss)
                )
        elif since is not None:
            start = max((answer.end for answer in found.answers if answer.turn <= since), default=0)
            spans = [(start, len(text) if end == len(chat.turns) else taught[-1].end)]
        draft = Draft(text, spans, notes, self._needs_start, tokenizer=chat.tokenizer)
        if chat.items and (items := _items_before(chat, end)):
            draft.media = placed = self._placeholders.place(text, items)
            draft.text, draft.spans = placed.expanded(text), spans and placed.moved(spans)
        if loss == "after_prompt":
            self._after_prompt(chat, end, draft)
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

    def _after_prompt(self, chat: Chat, end: int, draft: Draft) -> None:
        """Megatron-Bridge's rule, which goes by the token counts of ever longer parts of the chat."""
        template, messages, tools = chat.finder.template, chat.messages, chat.tools
        turns = range(max(_last_question(messages, end), 0), end)
        texts = [
            template.render(messages[: n + 1], tools, prompt=messages[n]["role"] != "assistant") for n in turns[:-1]
        ]
        texts = [*(map(draft.media.expanded, texts) if draft.media else texts), draft.text]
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
    others = message.keys() - TURN_KEYS - unread_keys(message) - {"name"}
    return "tool_calls" not in message and not any(message[key] for key in others)


def _items_before(chat: Chat, end: int) -> list[Item]:
    """Those that the turns up to `end` hold."""
    parts = [part for turn in chat.turns[:end] if not isinstance(turn["content"], str) for part in turn["content"]]
    counts = Counter(part["type"] for part in parts)
    return [item for kind, own in by_part(chat.items).items() for files in own[: counts[kind.name]] for item in files]


def _learnt_spans(text: str, answer: Answer, parts: list[Message], loss: str) -> list[Span]:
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
