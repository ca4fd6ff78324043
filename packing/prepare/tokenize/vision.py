"""The two ways in which an image becomes tokens and pixels: a fixed count, or a model's own processor."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from packing.prepare.tokenize.tokenizer import FIXED_IMAGE_TOKENS, TokenizerFacts

Shape = tuple[int, int]

DEFAULT_IMAGE_TOKENS = 169
_CLIP_MEAN = np.array([0.48145466, 0.4578275, 0.40821073], np.float32)[:, None, None]
_CLIP_DEVIATION = np.array([0.26862954, 0.26130258, 0.27577711], np.float32)[:, None, None]
_TILING_PROCESSORS = ("Idefics3Processor", "SmolVLMProcessor")


def fixed_token_count(image_tokens: int | str | None, facts: TokenizerFacts) -> int:
    """The tokens an image takes in the fixed scheme, or 0 where a processor decides."""
    if isinstance(image_tokens, int):
        return image_tokens
    return 0 if image_tokens == "processor" or facts.processor else DEFAULT_IMAGE_TOKENS


def image_token_ids(image_tokens: int | str | None, facts: TokenizerFacts) -> list[int]:
    """The ids in whose place a model puts an image's features."""
    return (
        facts.fixed_image_ids[1:2] if fixed_token_count(image_tokens, facts) else facts.processor.get("token_ids", [])
    )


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


def _knows_grid(processor: Any) -> bool:
    """Whether a grid of tiles decides the expansion, and the processor can work it out from a shape alone."""
    if type(processor).__name__ not in _TILING_PROCESSORS:
        return False
    images = processor.image_processor
    # Its formula holds only for an image whose longer side is first scaled to a whole number of tiles.
    return not images.do_image_splitting or (
        images.do_resize and min(images.size["longest_edge"], 4096) % images.max_image_size["longest_edge"] == 0
    )


class Processor:
    """Asks a Hugging Face processor what a blank image of the same shape becomes, once for each kind of shape."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._placeholder = str(processor.image_token)
        self._knows_grid = _knows_grid(processor)
        self._expansions: dict[Hashable, str] = {}
        self._spellings: dict[str, str] = {}

    def expansion(self, shape: Shape) -> str:
        """The text that takes the place of one placeholder."""
        kind: Hashable = shape
        if self._knows_grid:
            kind = self._processor.image_processor.get_number_of_image_patches(shape[1], shape[0], {})
        if kind not in self._expansions:
            ids = self.ids(self._placeholder, [shape])
            text = self._processor.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
            self._expansions[kind] = self._spellings.setdefault(text, text)  # Many shapes share one string.
        return self._expansions[kind]

    def ids(self, text: str, shapes: Sequence[Shape]) -> list[int]:
        return self._run(text, [Image.new("RGB", shape) for shape in shapes])["input_ids"][0].tolist()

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
            if key.endswith("token_type_ids"):
                output[key] = np.isin(ids, token_ids) * values[0][np.isin(alone, token_ids)].max(initial=0)
        return output

    def _run(self, text: str, pictures: Sequence[Image.Image]) -> dict[str, Any]:
        try:
            output = self._processor(
                text=[text], images=[list(pictures)], add_special_tokens=False, return_tensors="np"
            )
        except Exception as error:  # Each model's processor has refusals of its own.
            shapes = ", ".join(f"{picture.width}x{picture.height}" for picture in pictures)
            raise ValueError(f"the processor refuses images of {shapes} ({error})") from error
        return {key: np.asarray(value) for key, value in output.items()}
