"""Rows in, ids and the spans that carry loss out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from packing.prepare.images import image_shape, read_image
from packing.prepare.options import SourceOptions
from packing.prepare.rows import Row, RowError
from packing.prepare.tokenize.pretrained import load_processor, open_tokenizer
from packing.prepare.tokenize.template import TODAY, Message, Template, with_reasoning_aliases
from packing.prepare.tokenize.tokenizer import BYTES, FIXED_IMAGE_TOKENS, Span, TokenizerFacts
from packing.prepare.tokenize.turns import TurnFinder, notes_on_lost_text
from packing.prepare.tokenize.vision import Processor, Shape, fixed_expansion, fixed_token_count, image_token_ids


@dataclass(slots=True)
class Sample:
    text: str = ""  # Left empty by rows that come tokenized.
    ids: list[int] = field(default_factory=list)
    spans: Sequence[Span] | None = None  # Of characters, and once tokenized of tokens. None: loss on everything.
    mask: Sequence[int] | None = None  # Takes the place of the spans.
    is_document: bool = False
    shapes: Sequence[Shape] = ()
    unexpanded: str = ""  # The text as a processor takes it, with one placeholder an image.
    notes: list[str] = field(default_factory=list)


class Encoder:
    def __init__(self, options: SourceOptions, facts: TokenizerFacts, tokenizer_file: Path) -> None:
        self._options, self._facts = options, facts
        self._tokenizer = open_tokenizer(facts.backend, tokenizer_file, options.tokenizer, options.trust_remote_code)
        eos = options.template_args.get("eos_token", facts.named_tokens.get("eos_token"))
        self._finders = {
            name: TurnFinder(Template(source, facts.named_tokens, options.template_args), facts.special_tokens, eos)
            for name, source in facts.templates.items()
        }
        self._fixed_count = fixed_token_count(options.image_tokens, facts)
        self._placeholder = FIXED_IMAGE_TOKENS[1] if self._fixed_count else facts.processor.get("placeholder", "")
        self._has_image_token = bool(image_token_ids(options.image_tokens, facts))
        # A processor's `apply_chat_template` adds the start token where its template has none. A tokenizer's does not.
        self._starts_chats = "settings" in facts.processor
        self._confirmed: set[bool] = set()

    def encode(self, rows: Sequence[Row]) -> list[Sample | RowError]:
        """A fault of one row is given in its place. One that no row could get past is raised."""
        results: list[Sample | RowError] = []
        for row in rows:
            if "messages" in row.fields:
                self._check_setup(row)
            try:
                results.append(self._without_stray_image_token(self._draft(row.fields)))
            except ValueError as error:
                results.append(RowError(row.file, row.line, str(error)))
        drafts = [sample for sample in results if isinstance(sample, Sample) and not sample.ids]
        encoded = self._tokenizer.encode([each.text for each in drafts], [each.spans or () for each in drafts])
        for sample, (ids, spans) in zip(drafts, encoded, strict=True):
            sample.ids, sample.spans = ids, None if sample.spans is None else spans
            if sample.unexpanded:
                self._confirm(sample)
            if sample.is_document:
                self._frame(sample)
            elif self._starts_chats:
                self._start(sample)
        return [
            RowError(row.file, row.line, "it has no tokens") if isinstance(each, Sample) and not each.ids else each
            for row, each in zip(rows, results, strict=True)
        ]

    def _check_setup(self, row: Row) -> None:
        name, problem = self._options.tokenizer, None
        if "default" not in self._finders:
            problem = (
                f"is a chat, but there is no chat template for {name!r}; set chat_template, to 'chatml' or your own"
            )
        elif not row.fields.get("images"):
            return
        elif self._fixed_count and not self._facts.fixed_image_ids:
            problem = (
                f"has an image, but the tokenizer {name!r} lacks the image tokens {', '.join(FIXED_IMAGE_TOKENS)}; "
                "add them to it, or name a model that has a processor and leave image_tokens out"
            )
        elif not self._fixed_count and not self._facts.processor.get("token_ids"):
            cause = self._facts.processor.get("error", f"{name!r} has no image processor with an image token.")
            problem = f"has an image, which needs a processor or a number for image_tokens. {cause}"
        elif not self._fixed_count:
            self._processor  # noqa: B018 (a failure to load it is no fault of the row)
        if problem:
            raise ValueError(f"{row.file}, line {row.line} {problem}")

    def _draft(self, fields: dict[str, Any]) -> Sample:
        if "messages" in fields:
            return self._chat(fields["messages"], fields.get("tools"), fields.get("images", ()))
        if "input_ids" in fields:
            return self._tokenized(fields["input_ids"], fields.get("loss_mask"))
        if "text" in fields:
            return Sample(fields["text"], spans=None if fields["text"].strip() else [], is_document=True)
        prompt, completion = fields["prompt"], fields["completion"]
        if "default" in self._finders:
            return self._chat([{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}])
        text = prompt + completion
        spans = None if self._options.loss == "all" else [(len(prompt), len(text))] if completion else []
        return Sample(text, spans=spans, is_document=True, notes=[] if completion else ["a completion is empty"])

    def _without_stray_image_token(self, sample: Sample) -> Sample:
        """A model would fill such a token with the features of another sample's image."""
        if self._has_image_token and not sample.shapes and self._placeholder in sample.text:
            raise ValueError(f"it has no image, but its text holds the image token {self._placeholder}; take that out")
        return sample

    def _tokenized(self, ids: list[int], mask: list[int] | None) -> Sample:
        # Under the default tokenizer such rows are taken on trust: their own is not known.
        if self._facts.backend != BYTES and max(ids) >= self._facts.vocab_size:
            raise ValueError(
                f"it holds the id {max(ids):,}, but {self._options.tokenizer!r} has {self._facts.vocab_size:,} tokens; "
                "name the tokenizer that made these ids"
            )
        return Sample(ids=ids, mask=None if self._options.loss == "all" else mask)

    def _frame(self, sample: Sample) -> None:
        """Gives a document its start and end tokens, unless its text already holds them."""
        end = self._facts.document_end
        if sample.ids[len(sample.ids) - len(end) :] != end:
            sample.ids += end
        self._start(sample)
        if sample.spans:
            sample.spans = [(sample.spans[0][0], len(sample.ids))]

    def _start(self, sample: Sample) -> None:
        start = self._facts.document_start
        if sample.ids[: len(start)] != start:
            sample.ids = start + sample.ids
            sample.spans = sample.spans and [(first + len(start), end + len(start)) for first, end in sample.spans]
            sample.mask = sample.mask and [0] * len(start) + list(sample.mask)

    def _chat(self, turns: list[Message], tools: Any = None, images: Sequence[str | bytes] = ()) -> Sample:
        finder = self._finders["tool_use" if tools and "tool_use" in self._finders else "default"]
        messages = [self._message(turn, finder) for turn in turns]
        text, by_turn, notes = finder.find(messages, tools)
        notes += _notes_on(finder.template, messages, tools)
        taught = [(turn, span) for turn, span in by_turn if messages[turn].get("weight", 1)]
        if taught and self._options.loss in ("last_turn", "after_prompt"):
            last = max(taught)[0]
            taught = [(turn, span) for turn, span in taught if turn == last]
        notes += notes_on_lost_text(messages, taught)
        sample = Sample(text, spans=[span for _, span in taught], notes=notes)
        expansions: list[str] = []
        if images:
            sample.shapes = [image_shape(image, read_image(image)) for image in images]
            expansions = self._place_images(sample)
        if self._options.loss == "all":
            sample.spans = None
        elif self._options.loss == "after_prompt":
            sample.mask = self._after_prompt(finder.template, messages, tools, expansions, sample)
        return sample

    def _message(self, turn: Message, finder: TurnFinder) -> Message:
        content = turn["content"]
        if len(turn) > 2:
            turn = with_reasoning_aliases(turn)
        if not isinstance(content, str) and (self._fixed_count or not finder.takes_parts):
            image = fixed_expansion(self._fixed_count) if self._fixed_count else self._placeholder
            turn = {**turn, "content": "".join(part.get("text", image) for part in content)}
        return finder.adapted(turn)

    def _place_images(self, sample: Sample) -> list[str]:
        """Checks that each image has its place in the text, and expands a processor's placeholders."""
        found = sample.text.count(self._placeholder)
        if found != len(sample.shapes) * (self._fixed_count or 1):
            raise ValueError(
                f"it has {len(sample.shapes)} image(s), but its text holds {self._placeholder} {found} time(s); "
                "take that token out of the text, or give a chat_template that keeps images"
            )
        if self._fixed_count:
            return []
        expansions = [self._processor.expansion(shape) for shape in sample.shapes]
        growth = [0, *accumulate(len(each) - len(self._placeholder) for each in expansions)]

        def moved(position: int) -> int:
            return position + growth[sample.text.count(self._placeholder, 0, position)]

        sample.unexpanded = sample.text
        sample.spans = [(moved(start), moved(end)) for start, end in sample.spans or ()]
        sample.text = self._expanded(sample.text, expansions)
        return expansions

    def _confirm(self, sample: Sample) -> None:
        """Holds the first row with one image, and the first with several, against the processor's own ids."""
        several = len(sample.shapes) > 1
        if several not in self._confirmed and self._processor.ids(sample.unexpanded, sample.shapes) != sample.ids:
            raise ValueError(
                f"The processor of {self._options.tokenizer!r} does more to a chat than expand each image by its "
                "shape, so its lengths cannot be planned. Tokenize this source yourself, and pass that dataset."
            )
        self._confirmed.add(several)

    def _expanded(self, text: str, expansions: list[str]) -> str:
        if not expansions:
            return text
        first, *rest = text.split(self._placeholder)
        return first + "".join(expansion + piece for expansion, piece in zip(expansions, rest, strict=False))

    def _after_prompt(
        self, template: Template, messages: list[Message], tools: Any, expansions: list[str], sample: Sample
    ) -> list[int]:
        """Megatron-Bridge's rule, which goes by the token counts of ever longer parts of the chat."""
        users = [turn for turn, message in enumerate(messages) if message["role"] == "user"]
        turns = range(users[-1] if users else 0, len(messages))
        texts = [
            template.render(messages[: n + 1], tools, prompt=messages[n]["role"] != "assistant") for n in turns[:-1]
        ]
        texts = [*(self._expanded(each, expansions) for each in texts), sample.text]
        if not all(map(sample.text.startswith, texts)):
            sample.notes.append(
                "the chat template renders a chat's start differently once more follows, so 'after_prompt' "
                "may put loss on the wrong tokens; set loss to 'last_turn' or 'assistant'"
            )
        counts = [len(ids) for ids, _ in self._tokenizer.encode(texts, [()] * len(texts))]
        mask = [0] * max(counts)
        for turn, start, end in zip(turns[1:], counts, counts[1:], strict=False):
            if messages[turn]["role"] == "assistant" and messages[turn].get("weight", 1):
                mask[start:end] = [1] * (end - start)
        return mask[: counts[-1]]

    @cached_property
    def _processor(self) -> Processor:
        options = self._options
        return Processor(load_processor(options.tokenizer, options.trust_remote_code, options.processor_args))


def _notes_on(template: Template, messages: list[Message], tools: Any) -> list[str]:
    notes = []
    if tools and not template.reads_tools:
        notes.append("the chat template leaves out the list of tools; give a chat_template that reads `tools`")
    if not template.reads_reasoning and any("reasoning_content" in message for message in messages):
        notes.append("the chat template leaves out the reasoning; give a chat_template that reads `reasoning_content`")
    if template.unread:
        notes.append(f"the chat template does not read {template.unread}, which template_args gives")
    if template.reads_date:
        notes.append(f"the chat template can read today's date, which is held at {TODAY:%Y-%m-%d}")
    return notes
