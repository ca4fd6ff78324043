"""Whether an image takes a fixed number of tokens or what a processor says, and the tokens and pixels of the first."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from packing.prepare.tokenize.tokenizer import FIXED_IMAGE_TOKENS, TokenizerFacts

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
