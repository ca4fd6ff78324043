"""What each shape of row is to be tokenized as."""

from pathlib import Path
from typing import Any

from packing.media.placeholders import Placeholders
from packing.prepare.formats.refusals import check_refusals
from packing.prepare.options import SourceOptions
from packing.prepare.rows import Row
from packing.prepare.tokenize.chats import EMPTY, NO_LOSS, Chats
from packing.prepare.tokenize.drafts import Draft
from packing.prepare.tokenize.tokenizer import BYTES, Reference, TokenizerFacts, shared_length

Fields = dict[str, Any]

_UNCUT = (
    "the chat template shows all of an answer only while it is the latest, and {} cannot be cut into turns; "
    "set `loss: last_turn`"
)


class Drafter:
    def __init__(self, options: SourceOptions, facts: TokenizerFacts, tokenizer: Reference, folder: Path) -> None:
        self._options, self._facts = options, facts
        self._has_template = "default" in facts.templates
        self._placeholders = Placeholders(options, facts, tokenizer, folder)
        self._chats = Chats(options, facts, tokenizer, self._placeholders, _stop_tokens(options, facts, tokenizer))

    def check_setup(self, row: Row, shape: Fields) -> None:
        """Raises for a chat that fails as any other would."""
        if not self._has_template:
            problem: str | None = (
                f"is a chat, but there is no chat template for {self._options.tokenizer!r}; "
                "set chat_template, to 'chatml' or your own"
            )
        else:
            problem = self._placeholders.missing() if shape.get("images") else None
        if problem:
            raise ValueError(f"{row.file}, line {row.line} {problem}")

    def drafts(self, fields: Fields) -> list[list[Draft]]:
        """For each of a row's samples, one for each of its sequences."""
        loss, arguments = self._options.loss, fields.get("template_args")
        if "refusals" in fields:
            check_refusals(fields, loss)
        if "sequences" not in fields:
            drafts = self._drafts(fields, arguments, loss, False)
            if len(drafts) == 1:
                return [drafts]
            if any(isinstance(value, list) for value in fields.get("keep", {}).values()):
                raise ValueError(_UNCUT.format("a row that keeps a number for each token"))
            return [[draft] for draft in drafts]
        shapes = _without_loss_on_shared_turns(fields["sequences"])
        sides = [self._drafts(shape, arguments, "assistant" if loss == "all" else loss, True) for shape in shapes]
        if any(len(side) > 1 for side in sides):
            raise ValueError(_UNCUT.format("a pair"))
        return [[side[0] for side in sides]]

    def _drafts(self, shape: Fields, arguments: Fields | None, loss: str, in_pair: bool) -> list[Draft]:
        """In a pair an empty answer is a verdict on saying nothing, and keeps the loss on its stop token."""
        loss = NO_LOSS if shape.get("unlearnt") else loss
        if "messages" in shape:
            turns, images = shape["messages"], shape.get("images", ())
            drafts = self._chats.drafts(turns, shape.get("tools"), images, arguments, loss, in_pair)
        elif "input_ids" in shape:
            ids = shape["input_ids"]
            mask = [0] * len(ids) if loss == NO_LOSS else None if loss == "all" else shape.get("loss_mask")
            return [self._tokenized(ids, mask)]
        elif "text" in shape:
            text = shape["text"]
            drafts = [Draft(text, None if text and not text.isspace() and loss != NO_LOSS else [], (), True, True)]
        elif self._has_template and not shape.get("plain"):
            turns = [
                {"role": "user", "content": shape["prompt"]},
                {"role": "assistant", "content": shape["completion"]},
            ]
            drafts = self._chats.drafts(turns, None, (), arguments, loss, in_pair)
        else:
            text, completion = shape["prompt"] + shape["completion"], shape["completion"]
            is_empty = not (completion if in_pair else completion.strip()) and loss != "all"
            spans = [] if is_empty or loss == NO_LOSS else [(len(text) - len(completion), len(text))]
            drafts = [Draft(text, None if loss == "all" else spans, [EMPTY] if is_empty else (), True, True)]
        for draft in drafts:
            if not draft.images:
                self._placeholders.check_none_in(draft.text)
            if not draft.text.isascii():
                _check_unicode(draft.text)
        return drafts

    def _tokenized(self, ids: list[int], mask: list[int] | None) -> Draft:
        # Under the default tokenizer such rows are taken on trust: their own is not known.
        if self._facts.backend != BYTES and max(ids) >= self._facts.vocab_size:
            raise ValueError(
                f"it holds the id {max(ids):,}, but {self._options.tokenizer!r} has {self._facts.vocab_size:,} tokens; "
                "name the tokenizer that made these ids"
            )
        return Draft(ids=ids, mask=mask)


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"its text holds {text[error.start]!a}, which is half of a character; take that out") from None


def _without_loss_on_shared_turns(shapes: list[Fields]) -> list[Fields]:
    """The turns that all of a sample's chats start with are their prompt."""
    chats = [shape.get("messages", []) for shape in shapes]
    shared = min(min(shared_length(chats[0], chat), len(chat) - 1) for chat in chats)
    if len(chats) < 2 or shared <= 0:
        return shapes
    prompt = [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in chats[0][:shared]]
    return [shape | {"messages": prompt + shape["messages"][shared:]} for shape in shapes]


def _stop_tokens(options: SourceOptions, facts: TokenizerFacts, tokenizer: Reference) -> list[str]:
    stops = []
    for given in options.stop_tokens or facts.stop_tokens:
        if isinstance(given, int) and given >= facts.vocab_size:
            raise ValueError(f"stop_tokens has the id {given:,}, but the tokenizer has {facts.vocab_size:,} tokens.")
        stops.append(tokenizer.decode([given]) if isinstance(given, int) else given)
    return stops
