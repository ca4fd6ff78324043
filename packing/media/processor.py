"""A Hugging Face processor: the tokens that an image of some shape becomes, and the pixels."""

import logging
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from packing.prepare.tokenize.tokenizer import FIXED_IMAGE_TOKENS, TokenizerFacts

logger = logging.getLogger("packplan")

Shape = tuple[int, int]

_TILING_PROCESSORS = ("Idefics3Processor", "SmolVLMProcessor")
_TRIAL_SHAPES = ((640, 480), (480, 640), (900, 290), (290, 900), (61, 45))
_RECHECKED = 97  # One shape in so many is run though its count has been seen.
# These decide the pixels' values, but not their number.
_QUICK = {"do_rescale": False, "do_normalize": False, "resample": Image.Resampling.NEAREST}


def placeholder_of(processor: Any) -> str:
    """What stands for an image in a chat. Gemma 3's `image_token` differs between releases of transformers."""
    return str(getattr(processor, "boi_token" if type(processor).__name__ == "Gemma3Processor" else "image_token", ""))


def repeated_ids(processor: Any) -> list[Any]:
    """The tokens that the model fills with an image. Older releases of transformers name only one."""
    return getattr(processor, "image_token_ids", None) or [getattr(processor, "image_token_id", None)]


class Processor:
    """Asks the processor what a blank image of the same shape becomes, once for each kind of shape."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._placeholder = placeholder_of(processor)
        self._knows_grid = _knows_grid(processor)
        self._by_shape: dict[tuple[Shape, bool], str] = {}
        self._by_kind: dict[tuple[Hashable, bool], str] = {}
        self._spellings: dict[str, str] = {}
        declared = getattr(getattr(processor.image_processor, "valid_kwargs", None), "__annotations__", ())
        self._quick = {name: value for name, value in _QUICK.items() if name in declared}

    def expansion(self, shape: Shape, several: bool = False) -> str:
        """The text that takes the place of one placeholder. `several` says that its chat has other images too."""
        several = several and self._minds_company
        if (shape, several) not in self._by_shape:
            self._by_shape[shape, several] = self._new_expansion(shape, several)
        return self._by_shape[shape, several]

    def ids(self, text: str, shapes: Sequence[Shape], **settings: Any) -> list[int]:
        return self._run(text, [Image.new("RGB", shape) for shape in shapes], **settings)["input_ids"][0].tolist()

    def media(
        self, pictures: Sequence[Image.Image], ids: NDArray[np.int64], token_ids: Sequence[int]
    ) -> dict[str, Any]:
        """What the model takes beside the `ids` of a sample that holds these pictures."""
        output = self._run(self._placeholder * len(pictures), pictures)
        alone = output.pop("input_ids")[0]
        output.pop("attention_mask", None)
        real, planned = (int(np.isin(each, token_ids).sum()) for each in (alone, ids))
        if real != planned:
            raise ValueError(
                f"its images now take {real:,} tokens where {planned:,} were planned; "
                "an image has changed since the store was built, so build it again"
            )
        for key, values in output.items():
            if key.endswith("token_type_ids"):  # Each of the images' own tokens keeps the type that it has there.
                types = values[0] * np.isin(alone, self._added_ids)
                output[key] = np.isin(ids, alone[types > 0]) * types.max(initial=0)
        return output

    def _new_expansion(self, shape: Shape, several: bool) -> str:
        kind: Hashable = shape
        if self._knows_grid:
            kind = self._processor.image_processor.get_number_of_image_patches(shape[1], shape[0], {})
        elif self._frame and (count := self._count(shape)):
            kind = count
            if not several and ((kind, several) not in self._by_kind or hash(shape) % _RECHECKED == 0):
                if self._frame_of(shape, **self._quick) != self._frame:
                    logger.warning("The processor miscounts an image of %dx%d, and is now run on every shape.", *shape)
                    self._frame, self._by_shape = None, {}
                    return self._real(shape, several)
                before, repeated, after = self._frame
                self._by_kind[kind, several] = self._text(before) + self._text([repeated]) * count + self._text(after)
        if (kind, several) not in self._by_kind:
            self._by_kind[kind, several] = self._real(shape, several)
        return self._by_kind[kind, several]

    @cached_property
    def _frame(self) -> tuple[list[int], int, list[int]] | None:
        """What goes before, is repeated, and goes after, if the processor's own count is all that a shape changes."""
        try:
            first, *others = (self._frame_of(shape) for shape in _TRIAL_SHAPES)
            if self._frame_of(_TRIAL_SHAPES[0], **self._quick) != first:
                self._quick = {}
        except ValueError:
            return None
        return first if all(other == first for other in others) else None

    def _frame_of(self, shape: Shape, **settings: Any) -> tuple[list[int], int, list[int]] | None:
        """None unless the image becomes one run of a token, as long as the processor's count says."""
        if not (count := self._count(shape)):
            return None
        ids = self.ids(self._placeholder, [shape], **settings)
        repeated = repeated_ids(self._processor)[0]
        start = ids.index(repeated) if repeated in ids else 0
        is_one_run = ids.count(repeated) == count and ids[start : start + count] == [repeated] * count
        return (ids[:start], ids[start], ids[start + count :]) if is_one_run else None

    def _count(self, shape: Shape) -> int | None:
        try:
            return int(self._processor._get_num_multimodal_tokens(image_sizes=[shape[::-1]]).num_image_tokens[0])
        except Exception:  # It is private, some processors lack it, and each has refusals of its own.
            return None

    @cached_property
    def _minds_company(self) -> bool:
        """LLaVA-OneVision cuts an image into tiles only when it is alone."""
        return self._real(_TRIAL_SHAPES[0], several=True) != self._real(_TRIAL_SHAPES[0], several=False)

    def _real(self, shape: Shape, several: bool) -> str:
        copies = 2 if several else 1
        text = self._text(self.ids(self._placeholder * copies, [shape] * copies))
        text = text[: len(text) // copies]
        return self._spellings.setdefault(text, text)  # Many shapes share one string.

    def _text(self, ids: list[int]) -> str:
        return self._processor.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    @cached_property
    def _added_ids(self) -> list[int]:
        return list(self._processor.tokenizer.added_tokens_decoder)

    def _run(self, text: str, pictures: Sequence[Image.Image], **settings: Any) -> dict[str, Any]:
        try:
            output = self._processor(
                text=[text], images=[list(pictures)], add_special_tokens=False, return_tensors="np", **settings
            )
        except Exception as error:  # Each model's processor has refusals of its own.
            shapes = ", ".join(f"{picture.width}x{picture.height}" for picture in pictures)
            raise ValueError(f"the processor refuses images of {shapes} ({error})") from error
        return {key: np.asarray(value) for key, value in output.items()}


def _knows_grid(processor: Any) -> bool:
    """Whether a grid of tiles decides the expansion, and the processor can work it out from a shape alone."""
    if type(processor).__name__ not in _TILING_PROCESSORS:
        return False
    images = processor.image_processor
    # Its formula holds only for an image whose longer side is first scaled to a whole number of tiles.
    return not images.do_image_splitting or (
        images.do_resize and min(images.size["longest_edge"], 4096) % images.max_image_size["longest_edge"] == 0
    )


DEFAULT_IMAGE_TOKENS = 169
_CLIP_MEAN = np.array([0.48145466, 0.4578275, 0.40821073], np.float32)[:, None, None]
_CLIP_DEVIATION = np.array([0.26862954, 0.26130258, 0.27577711], np.float32)[:, None, None]


def fixed_token_count(image_tokens: int | str | None, facts: TokenizerFacts) -> int:
    """The tokens an image takes in the fixed scheme, or 0 where a processor decides."""
    if isinstance(image_tokens, int):
        return image_tokens
    return 0 if image_tokens == "processor" or facts.processor else DEFAULT_IMAGE_TOKENS


def image_token_ids(image_tokens: int | str | None, facts: TokenizerFacts) -> list[int]:
    """The ids in whose place a model puts an image's features."""
    return facts.fixed_image_ids[1:2] if fixed_token_count(image_tokens, facts) else facts.image_ids


def fixed_expansion(count: int) -> str:
    start, patch, end = FIXED_IMAGE_TOKENS
    return start + patch * count + end


def fixed_pixels(pictures: Sequence[Image.Image], size: int) -> NDArray[np.float32]:
    """Squares of `size`, normalised as CLIP's are: [images, 3, size, size]."""
    squares = np.stack([np.asarray(picture.resize((size, size), Image.Resampling.BILINEAR)) for picture in pictures])
    pixels = np.ascontiguousarray(squares.transpose(0, 3, 1, 2), dtype=np.float32)
    pixels /= 255
    pixels -= _CLIP_MEAN
    pixels /= _CLIP_DEVIATION
    return pixels
