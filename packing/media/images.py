"""Images: their shape without decoding them, their pixels, and the tokens that a processor makes of a shape."""

import io
import logging
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from packing.media.files import Fault, faults_of, read_file
from packing.media.kinds import IMAGE, Item
from packing.media.medium import Medium, Read
from packing.pretrained.loading import repeated_ids

logger = logging.getLogger("packplan")

Shape = tuple[int, int]

MAX_PIXELS = 100_000_000
# Named, since pillow would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_ORIENTATION = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)
_CLIP_MEAN = np.array([0.48145466, 0.4578275, 0.40821073], np.float32)[:, None, None]
_CLIP_DEVIATION = np.array([0.26862954, 0.26130258, 0.27577711], np.float32)[:, None, None]

_TILING_PROCESSORS = ("Idefics3Processor", "SmolVLMProcessor")
_TRIAL_SHAPES = ((640, 480), (480, 640), (900, 290), (290, 900), (61, 45))
_RECHECKED = 97  # One shape in so many is run though its count has been seen.
# These decide the pixels' values, but not their number.
_QUICK = {"do_rescale": False, "do_normalize": False, "resample": Image.Resampling.NEAREST}


def read_image(image: str | bytes) -> bytes:
    return read_file(Item(IMAGE, image))


def image_shape(image: str | bytes, data: bytes) -> Shape:
    """Width and height after EXIF rotation. A file is decoded only where its structure cannot show that it is whole."""
    with _explained(image), _open(data) as opened:
        width, height = opened.size
        if opened.format == "PNG" and b"eXIf" not in data and b"rientation" not in data and b"Raw profile" not in data:
            opened.verify()  # Checksums. Asking a PNG for EXIF that it lacks would decode it.
            return width, height
        if not _ends_properly(opened.format, data):
            return _upright(opened).size
        return (height, width) if opened.getexif().get(_ORIENTATION) in _QUARTER_TURNS else (width, height)


def decode_image(image: str | bytes, data: bytes | None = None) -> Image.Image:
    """Upright RGB, with white behind transparent parts. `data` is the image's bytes, if they have been read."""
    data = read_image(image) if data is None else data
    with _explained(image), _open(data) as opened:
        picture = _upright(opened)
        if picture.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip to white.
            picture = Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert("RGB")


def _upright(opened: Image.Image) -> Image.Image:
    # Many training libraries switch this on for the whole process, and pillow then fills in what is missing.
    lenient, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        opened.load()
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES |= lenient
    return ImageOps.exif_transpose(opened)


def _open(data: bytes) -> Image.Image:
    Image.init()
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        opened = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
    if opened.width * opened.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if opened.mode == "F" or (opened.mode == "I" and opened.format == "TIFF"):  # They would come out black.
        raise ValueError("its pixels are floats or 32-bit numbers, whose range is unknown; save it with 8 or 16 bits")
    return opened


def _ends_properly(kind: str | None, data: bytes) -> bool:
    if kind == "WEBP":
        return len(data) >= 8 + int.from_bytes(data[4:8], "little")
    return kind in ("JPEG", "MPO") and data.endswith(b"\xff\xd9")


@contextmanager
def _explained(image: str | bytes) -> Iterator[None]:
    with faults_of(Item(IMAGE, image)):
        try:
            yield
        except Image.DecompressionBombError:
            raise Fault(f"has more than the limit of {MAX_PIXELS:,} pixels; scale it down") from None
        except UnidentifiedImageError:
            raise Fault(f"is broken, or in none of the formats {', '.join(_FORMATS)}") from None


def fixed_pixels(pictures: Sequence[Image.Image], size: int) -> NDArray[np.float32]:
    """For a model without a processor: squares of `size`, normalised as CLIP's are, as [images, 3, size, size]."""
    squares = np.stack([np.asarray(picture.resize((size, size), Image.Resampling.BILINEAR)) for picture in pictures])
    pixels = np.ascontiguousarray(squares.transpose(0, 3, 1, 2), dtype=np.float32)
    pixels /= 255
    pixels -= _CLIP_MEAN
    pixels /= _CLIP_DEVIATION
    return pixels


class _Frame(NamedTuple):
    """An image's tokens, where they are one run of a token."""

    before: list[int]
    repeated: int
    after: list[int]


class Images(Medium[Shape, Image.Image]):
    """Asks the processor what a blank image of the same shape becomes, once for each kind of shape."""

    kind = IMAGE

    def __init__(self, processor: Any, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(processor, options)
        self._knows_grid = _knows_grid(processor)
        self._by_shape: dict[tuple[Shape, bool], str] = {}
        self._by_kind: dict[tuple[Hashable, bool], str] = {}
        self._spellings: dict[str, str] = {}
        declared = getattr(getattr(processor.image_processor, "valid_kwargs", None), "__annotations__", ())
        self._quick = {name: value for name, value in _QUICK.items() if name in declared}

    def header(self, files: Sequence[Item], read: Read) -> Shape:
        return image_shape(files[0].file, read(files[0]))

    def expansion(self, shape: Shape, several: bool = False) -> str:
        several = several and self._minds_company
        if (shape, several) not in self._by_shape:
            self._by_shape[shape, several] = self._new_expansion(shape, several)
        return self._by_shape[shape, several]

    def blank(self, shape: Shape) -> Image.Image:
        return Image.new("RGB", shape)

    def load(self, files: Sequence[Item], read: Read) -> Image.Image:
        return decode_image(files[0].file, read(files[0]))

    def arguments(self, loaded: Sequence[Image.Image]) -> dict[str, Any]:
        return {"images": [list(loaded)]}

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
    def _frame(self) -> _Frame | None:
        """None unless the processor's own count is all that a shape changes."""
        try:
            first, *others = (self._frame_of(shape) for shape in _TRIAL_SHAPES)
            if self._frame_of(_TRIAL_SHAPES[0], **self._quick) != first:
                self._quick = {}
        except ValueError:
            return None
        return first if all(other == first for other in others) else None

    def _frame_of(self, shape: Shape, **settings: Any) -> _Frame | None:
        """None unless the image becomes one run of a token, as long as the processor's count says."""
        if not (count := self._count(shape)):
            return None
        ids = self.ids(self.placeholder, [shape], **settings)
        repeated = repeated_ids(self._processor)[0]
        start = ids.index(repeated) if repeated in ids else 0
        is_one_run = ids.count(repeated) == count and ids[start : start + count] == [repeated] * count
        return _Frame(ids[:start], ids[start], ids[start + count :]) if is_one_run else None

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
        text = self._text(self.ids(self.placeholder * copies, [shape] * copies))
        text = text[: len(text) // copies]
        return self._spellings.setdefault(text, text)  # Many shapes share one string.


def _knows_grid(processor: Any) -> bool:
    """Whether a grid of tiles decides the expansion, and the processor can work it out from a shape alone."""
    if type(processor).__name__ not in _TILING_PROCESSORS:
        return False
    images = processor.image_processor
    # Its formula holds only for an image whose longer side is first scaled to a whole number of tiles.
    return not images.do_image_splitting or (
        images.do_resize and min(images.size["longest_edge"], 4096) % images.max_image_size["longest_edge"] == 0
    )
