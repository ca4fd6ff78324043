"""Image files: their shape without decoding them, and their pixels."""

import io
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from packing.core import archives, paths
from packing.core.paths import is_url

MAX_PIXELS = 100_000_000
MAX_IMAGE_BYTES = 1 << 30
# Named, since pillow would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_ORIENTATION = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)


def image_name(image: str | bytes) -> str:
    return f"the image {image}" if isinstance(image, str) else "an image held in the row"


def read_image(image: str | bytes) -> bytes:
    """An image is its bytes, or the path or URL of a file or of an archive's member."""
    if isinstance(image, bytes):
        return image
    with _explained(image):
        return archives.read(image, MAX_IMAGE_BYTES)


def image_shape(image: str | bytes, data: bytes) -> tuple[int, int]:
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
    name = image_name(image)
    try:
        yield
    except (ConnectionError, ModuleNotFoundError):  # No fault of the image's, so its row must not be skipped.
        raise
    except FileNotFoundError:
        raise ValueError(f"{name} is missing; restore it, or set image_root to the folder of the images") from None
    except Image.DecompressionBombError:
        raise ValueError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels; scale it down") from None
    except UnidentifiedImageError:
        raise ValueError(f"{name} is broken, or in none of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # Decoders raise many kinds on damaged files.
        raise ValueError(f"{name} cannot be read ({error})") from error


def checked_root(given: str) -> str:
    """`image_root` in full: a folder, a zip archive, a folder in one, or the URL of any of these."""
    root = paths.absolute(given)
    # A web server need not show its folders.
    if not (paths.is_web(root) or archives.member(root + "/") or paths.is_dir(root)):
        raise ValueError(f"image_root is {given!r}, which is not a folder or a zip archive.")
    return root


def find_root(file: str, folder: str, is_given: bool, names: Sequence[str]) -> str:
    """`folder` or, as in Flickr8k and LLaVA, the one folder in it that has the first rows' images."""
    relative = [name for name in names if not os.path.isabs(name) and not paths.is_url(name)]  # noqa: PTH117
    in_zip = archives.member(folder + "/") if relative else None

    def has_them(root: str) -> bool:
        return any(_exists(paths.join(root, name)) for name in relative)

    if not relative or (is_given and not in_zip) or (paths.is_web(folder) and not in_zip) or has_them(folder):
        return folder
    if in_zip:
        inside = sorted({name.partition("/")[0] for name in archives.zip_of(in_zip.archive).namelist() if "/" in name})
    else:
        inside = [name for name, is_folder in paths.children(folder) if is_folder]
    inner = [root for root in (paths.join(folder, name) for name in inside) if has_them(root)]
    if len(inner) > 1:
        raise ValueError(f"{file}: its images are in both {inner[0]} and {inner[1]}; choose one with `image_root`.")
    return inner[0] if inner else folder


def _exists(path: str) -> bool:
    try:
        archives.size_of(path)
    except FileNotFoundError:
        return False
    return True


_RELATIVE, _ABSOLUTE, _EMBEDDED = b"r", b"a", b"e"


@dataclass(frozen=True)
class ImagePaths:
    """A reference is the image itself, or a path: in full, or from `image_root` or else its row's file's folder."""

    files: list[str]
    image_root: str | None

    def reference(self, file: int, image: str | bytes, *, absolute: bool) -> bytes:
        """`absolute` is for a path that the row itself gives in full, which stays when the data moves."""
        if isinstance(image, bytes):
            return _EMBEDDED + image
        folder = self._folder(file)
        if not absolute and image.startswith(f"{folder}/"):
            return _RELATIVE + os.fsencode(image[len(folder) + 1 :])
        if absolute or is_url(image) or not folder.startswith("/"):
            return _ABSOLUTE + os.fsencode(image)
        return _RELATIVE + os.fsencode(os.path.relpath(image, folder))

    def image(self, file: int, reference: bytes) -> str | bytes:
        return reference[1:] if reference[:1] == _EMBEDDED else self.path(file, reference)

    def path(self, file: int, reference: bytes) -> str:
        path = os.fsdecode(reference[1:])
        return path if reference[:1] == _ABSOLUTE else f"{self._folder(file)}/{path}"

    def _folder(self, file: int) -> str:
        return (self.image_root or self.files[file].rpartition("/")[0]).rstrip("/")
