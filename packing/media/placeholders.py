"""The place of each image in a chat's text, and the tokens that it grows into."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from packing.media.image_files import image_shape, read_image
from packing.media.processor import Processor, fixed_expansion, fixed_token_count, image_token_ids
from packing.prepare.options import SourceOptions
from packing.prepare.tokenize.drafts import Draft
from packing.prepare.tokenize.loading import load_saved_processor
from packing.prepare.tokenize.tokenizer import FIXED_IMAGE_TOKENS, Tokenizer, TokenizerFacts


class Placeholders:
    def __init__(self, options: SourceOptions, facts: TokenizerFacts, tokenizer: Tokenizer, folder: Path) -> None:
        """`folder` holds the saved processor."""
        self._options, self._facts, self._tokenizer, self._folder = options, facts, tokenizer, folder
        self._fixed_count = fixed_token_count(options.image_tokens, facts)
        self.is_fixed = bool(self._fixed_count)
        self._token = FIXED_IMAGE_TOKENS[1] if self.is_fixed else facts.processor.get("placeholder", "")
        # What stands for an image under a template that takes no parts.
        self.inline = fixed_expansion(self._fixed_count) if self.is_fixed else self._token
        self._has_token = bool(image_token_ids(options.image_tokens, facts))
        self._confirmed: set[bool] = set()

    def missing(self) -> str | None:
        """What keeps any row from having an image."""
        name, described = self._options.tokenizer, self._facts.processor
        if self.is_fixed and not self._facts.fixed_image_ids:
            return (
                f"has an image, but the tokenizer {name!r} lacks the image tokens {', '.join(FIXED_IMAGE_TOKENS)}; "
                "add them to it, or name a model that has a processor and leave image_tokens out"
            )
        if not self.is_fixed:
            if not described.get("token_ids"):
                cause = self._facts.processor_advice + described.get("error", "")
                cause = cause or f"{name!r} has no image processor with an image token."
                return f"has an image, which needs a processor or a number for image_tokens. {cause}"
            self._processor  # noqa: B018 (a failure to load it is no fault of the row)
        return None

    def check_none_in(self, text: str) -> None:
        """A model would fill such a token with the features of another sample's image."""
        if self._has_token and self._token in text:
            raise ValueError(f"it has no image, but its text holds the image token {self._token}; take that out")

    def place(self, draft: Draft, images: Sequence[Any]) -> list[str]:
        """Checks that each image has its place in the text, and expands a processor's placeholders."""
        shapes = [image_shape(image, read_image(image)) for image in images]
        text, draft.images = draft.text, len(images)
        if (found := text.count(self._token)) != len(shapes) * (self._fixed_count or 1):
            raise ValueError(
                f"it has {len(shapes)} image(s), but its text holds {self._token} {found} time(s); "
                "take that token out of the text, or give a chat_template that keeps images"
            )
        if self.is_fixed:
            return []
        several = len(shapes) > 1
        expansions = [self._processor.expansion(shape, several) for shape in shapes]
        growth = [0, *accumulate(len(each) - len(self._token) for each in expansions)]

        def moved(position: int) -> int:
            return position + growth[text.count(self._token, 0, position)]

        draft.spans = draft.spans and [(moved(start), moved(end)) for start, end in draft.spans]
        draft.text = self.expanded(text, expansions)
        if several not in self._confirmed:  # The first row with one image, and the first with several.
            if self._processor.ids(text, shapes) != self._tokenizer.encode([draft.text], [()]).ids.tolist():
                raise ValueError(
                    f"the processor of {self._options.tokenizer!r} does more to this chat than expand each image by "
                    "its shape, so its length cannot be planned; tokenize such rows yourself, and pass that dataset"
                )
            self._confirmed.add(several)
        return expansions

    def expanded(self, text: str, expansions: list[str]) -> str:
        if not expansions:
            return text
        first, *rest = text.split(self._token)
        return first + "".join(expansion + piece for expansion, piece in zip(expansions, rest, strict=False))

    @cached_property
    def _processor(self) -> Processor:
        options, saved = self._options, self._folder / self._facts.processor_file
        return Processor(
            load_saved_processor(saved, options.tokenizer, options.trust_remote_code, options.processor_args)
        )
