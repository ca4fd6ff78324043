"""What each shape of row is to be tokenized as."""

from pathlib import Path
from typing import Any

from packing.prepare.options import SourceOptions
from packing.prepare.rows import Row
from packing.prepare.tokenize.backends import Reference
from packing.prepare.tokenize.chats import Chats
from packing.prepare.tokenize.drafts import Draft
from packing.prepare.tokenize.placeholders import Placeholders
from packing.prepare.tokenize.tokenizer import BYTES, TokenizerFacts, shared_length

Fields = dict[str, Any]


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

    def drafts(self, fields: Fields) -> list[Draft]:
        """One for each of a row's sequences."""
        loss, arguments = self._options.loss, fields.get("template_args")
        if "sequences" not in fields:
            return [self._draft(fields, arguments, loss)]
        shapes = _without_loss_on_shared_turns(fields["sequences"])
        return [self._draft(shape, arguments, "assistant" if loss == "all" else loss) for shape in shapes]

    def _draft(self, shape: Fields, arguments: Fields | None, loss: str) -> Draft:
        if "messages" in shape:
            draft = self._chats.draft(shape["messages"], shape.get("tools"), shape.get("images", ()), arguments, loss)
        elif "input_ids" in shape:
            return self._tokenized(shape["input_ids"], None if loss == "all" else shape.get("loss_mask"))
        elif "text" in shape:
            text = shape["text"]
            draft = Draft(text, None if text and not text.isspace() else [], (), True, True)
        elif self._has_template and not shape.get("plain"):
            turns = [
                {"role": "user", "content": shape["prompt"]},
                {"role": "assistant", "content": shape["completion"]}
                | ({"weight": 0} if shape.get("unlearnt") else {}),
            ]
            draft = self._chats.draft(turns, None, (), arguments, loss)
        else:
            text, completion = shape["prompt"] + shape["completion"], shape["completion"]
            is_learnt = completion and not shape.get("unlearnt")
            spans = None if loss == "all" else [(len(text) - len(completion), len(text))] if is_learnt else []
            draft = Draft(text, spans, [] if completion else ["a completion is empty"], True, True)
        if not draft.images:
            self._placeholders.check_none_in(draft.text)
        if not draft.text.isascii():
            _check_unicode(draft.text)
        return draft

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
    if options.append_stop_token and not (stops and len(tokenizer.encode(stops[:1], [()]).ids) == 1):
        problem = f"{stops[0]!r} is not one token of" if stops else "no stop token is known for"
        raise ValueError(
            f"append_stop_token is set, but {problem} {options.tokenizer!r}; start stop_tokens with one that is."
        )
    return stops
