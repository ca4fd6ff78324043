"""What each shape of row is to be tokenized as."""

import re
from collections.abc import Sequence

from packing.media.kinds import FIELDS, KINDS
from packing.media.placeholders import Placeholders
from packing.prepare.formats.refusals import check_refusals
from packing.prepare.options import SourceOptions
from packing.prepare.rows import Content, Record, Row
from packing.prepare.tokenize.chats import EMPTY, NO_LOSS, Chats
from packing.prepare.tokenize.drafts import Draft
from packing.pretrained.facts import TokenizerFacts
from packing.pretrained.tokenizers import BYTES, Reference, shared_length

# How the usual templates open: a first turn, or a start token with a question somewhere after it.
_ASKER = r"<[^<>\s]*(?:start|turn)[^<>\s]*>(?:user|system)\b|<[|｜](?:user|system)\w*[|｜]>|\[INST]|\[SYSTEM_PROMPT]"
_RENDERED = re.compile(rf"(?is)\s*+(?:(?:<(?:s|bos\w*|[|｜](?:begin|start)[^<>\s]*)>|\[gMASK\]).*?)?(?:{_ASKER})")
_UNCUT = (
    "the chat template shows all of an answer only while it is the latest, and {} cannot be cut into turns; "
    "set `loss: last_turn`"
)


class Drafter:
    def __init__(
        self, options: SourceOptions, facts: TokenizerFacts, tokenizer: Reference, placeholders: Placeholders
    ) -> None:
        self._options, self._facts, self._placeholders = options, facts, placeholders
        self._has_template = "default" in facts.templates
        self._chats = Chats(options, facts, tokenizer, placeholders)

    def check_setup(self, row: Row) -> None:
        """Raises for a chat that fails as any other would."""
        for content in row.contents:
            if not self._has_template and "messages" in content:
                raise ValueError(
                    f"{row.file}, line {row.line} is a chat, but there is no chat template for "
                    f"{self._options.tokenizer!r}; set chat_template, to 'chatml' or your own"
                )
            if not FIELDS.isdisjoint(content):
                for kind in KINDS.values():
                    if content.get(kind.field) and (problem := self._placeholders.missing(kind)):
                        raise ValueError(f"{row.file}, line {row.line} {problem}")

    def drafts(self, row: Row) -> list[list[Draft]]:
        """For each of a row's samples, one for each of its sequences."""
        fields, loss = row.fields, self._options.loss
        arguments = fields.get("template_args")
        if row.refusals:
            check_refusals(row, loss)
        if "sequences" in fields:
            return [self._pair(fields["sequences"], arguments, "assistant" if loss == "all" else loss)]
        drafts = self._drafts(fields, arguments, loss, False)
        if len(drafts) == 1:
            return [drafts]
        if any(isinstance(value, list) for value in fields.get("keep", {}).values()):
            raise ValueError(_UNCUT.format("a row that keeps a number for each token"))
        return [[draft] for draft in drafts]

    def _pair(self, contents: Sequence[Content], arguments: Record | None, loss: str) -> list[Draft]:
        sides = [self._drafts(content, arguments, loss, True) for content in _without_loss_on_shared_turns(contents)]
        if any(len(side) > 1 for side in sides):
            raise ValueError(_UNCUT.format("a pair"))
        return [side[0] for side in sides]

    def _drafts(self, content: Content, arguments: Record | None, loss: str, in_pair: bool) -> list[Draft]:
        """In a pair an empty answer is a verdict on saying nothing, and keeps the loss on its stop token."""
        loss = NO_LOSS if content.get("unlearnt") else loss
        if "messages" in content:
            drafts = self._chats.drafts(content, arguments, loss, in_pair)
        elif "input_ids" in content:
            ids = content["input_ids"]
            mask = [0] * len(ids) if loss == NO_LOSS else None if loss == "all" else content.get("loss_mask")
            return [self._tokenized(ids, mask)]
        elif "text" in content:
            text = content["text"]
            drafts = [Draft(text, None if text and not text.isspace() and loss != NO_LOSS else [], (), True, True)]
        elif self._has_template and not content.get("plain"):
            if _RENDERED.match(content["prompt"]):
                raise ValueError(
                    "its prompt is already rendered by a chat template, and would be wrapped in a second one; "
                    "to take prompts as they are, set `chat_template: none`"
                )
            question = {"role": "user", "content": content["prompt"]}
            answer = {"role": "assistant", "content": content["completion"]}
            drafts = self._chats.drafts({"messages": [question, answer]}, arguments, loss, in_pair)
        else:
            drafts = [_completed(content["prompt"], content.get("gap", "") + content["completion"], loss, in_pair)]
        for draft in drafts:
            if not draft.media:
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


def _completed(prompt: str, completion: str, loss: str, in_pair: bool) -> Draft:
    """The two as one text, without a template."""
    text = prompt + completion
    is_empty = not (completion if in_pair else completion.strip()) and loss != "all"
    spans = [] if is_empty or loss == NO_LOSS else [(len(prompt), len(text))]
    return Draft(text, None if loss == "all" else spans, [EMPTY] if is_empty else (), True, True)


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"its text holds {text[error.start]!a}, which is half of a character; take that out") from None


def _without_loss_on_shared_turns(contents: Sequence[Content]) -> Sequence[Content]:
    """The turns that all of a sample's chats start with are their prompt."""
    chats = [content.get("messages", []) for content in contents]
    shared = min(min(shared_length(chats[0], chat), len(chat) - 1) for chat in chats)
    if len(chats) < 2 or shared <= 0:
        return contents
    prompt = [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in chats[0][:shared]]
    return [content | {"messages": prompt + content["messages"][shared:]} for content in contents]
