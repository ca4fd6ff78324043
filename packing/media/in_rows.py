"""References to images, and the places in a chat where they go."""

import base64
import binascii
import os
import re
from typing import Any
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from packing.core import paths
from packing.core.checks import shown
from packing.prepare.formats.values import as_list, is_empty
from packing.prepare.rows import AbsolutePath

PLACEHOLDER = "<image>"
DEFAULT_PROMPT = "Describe this image in one sentence."
# Flickr8k numbers an image's captions as name.jpg#0, and has one name that ends in .jpg.1.
IMAGE_NAME = re.compile(r"(?i)(.*\.(?:jpe?g|jfif|png|gif|bmp|webp|tiff?|avif|heic|p[bgp]m)(?:\.\d+)?)(?:#\d+)?\s*")
_BARE_BASE64 = re.compile(r"(?:/9j/|iVBORw0KGgo|R0lGOD|UklGR)[A-Za-z0-9+/\s]{40,}+={0,2}\s*")
_URL = re.compile(r"\w\w+://")
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf")
_NO_IMAGES = "to read the text alone, set `columns: {images: null}`"


class RootedPath(str):
    """An image's path, which remembers the part that its row gave."""

    given: str

    def __new__(cls, path: str, given: str = "") -> "RootedPath":
        self = super().__new__(cls, path)
        self.given = given
        return self


class PlacedImage(dict[str, Any]):
    """An image part that we put before a prompt, with a line feed after it that the row did not have."""


def listed(value: Any) -> list[Any]:
    """The entries of an image column, which holds one image or a list."""
    if is_empty(value):
        return []
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        return as_list("images", value)
    return value if isinstance(value, list) else [value]


def reference(image: Any) -> str | bytes:
    """An image's encoded bytes, or its path as the row gives it."""
    while isinstance(image, dict) and isinstance(inner := image.get("source", image.get("s3Location")), dict):
        image = inner  # Bedrock.
    if isinstance(image, dict):  # Hugging Face's {bytes, path}, OpenAI's {url} or Anthropic's {data}.
        for key in ("bytes", "data"):
            if data := image.get(key):
                return data if isinstance(data, bytes) else _from_base64(data)
        image = image.get("path") or image.get("url") or image.get("uri") or image
    if isinstance(image, bytes) and image:
        return image
    if not isinstance(image, str) or is_empty(image) or "\0" in image:
        raise ValueError(f"an image is {shown(image)}; give a path or the encoded bytes")
    if image.startswith("data:"):
        kind, _, data = image.partition(",")
        return _from_base64(data) if kind.endswith(";base64") else unquote_to_bytes(data)
    if _BARE_BASE64.fullmatch(image):
        return _from_base64(image)
    if image.startswith("file://"):
        return unquote(urlsplit(image).path)
    if _URL.match(image):
        return image
    name = IMAGE_NAME.fullmatch(image)
    return (name[1] if name else image).strip().replace("\\", "/")


def _from_base64(data: Any) -> bytes:
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except (binascii.Error, ValueError, AttributeError):
        raise ValueError(f"the image data {shown(data)} is not base64") from None


def located(image: Any, root: str) -> str | bytes:
    found = reference(image)
    if isinstance(found, bytes):
        return found
    if "://" in found:
        return AbsolutePath(_allowed_url(found, root))
    path = os.path.join(root, found)  # noqa: PTH118  (pathlib is slow)
    return AbsolutePath(path) if path == found else RootedPath(path, found)


def _allowed_url(url: str, root: str) -> str:
    """A dataset must not make us fetch from wherever it likes, and links on the web do not last for a run."""
    place = urlsplit(url)[:2]
    if "::" in url or not _URL.match(url) or (place[0] not in _OBJECT_STORES and place != urlsplit(root)[:2]):
        link = paths.redacted(url).partition("?")[0]
        raise ValueError(
            f"the image {shown(link)} is a URL outside the source's own site and the object stores; "
            f"save it and give its path, name its site as `image_root`, or, {_NO_IMAGES}"
        )
    return paths.absolute(url)


def place_images(messages: list[dict[str, Any]], images: list[Any], *, asking: int) -> list[Any]:
    """Turns each placeholder into an image part, in place, and returns one image for each part.

    A chat that marks no place gets its images at the start of a user turn: the first or the last, as `asking` says.
    """
    slots: list[Any] = []
    for message in messages:
        content = message["content"]
        if not isinstance(content, str) or PLACEHOLDER in content:
            message["content"] = _split(content, slots)
    if images and not slots and (users := [message for message in messages if message["role"] == "user"]):
        content = users[asking]["content"]
        parts = _split(f"{PLACEHOLDER}\n" * len(images) + (content if isinstance(content, str) else ""), slots)
        placed = [PlacedImage(part) if part["type"] == "image" else part for part in parts]
        users[asking]["content"] = placed if isinstance(content, str) else placed + content
    if len(images) == len(slots):
        return images
    empty = slots.count(None)
    if len(images) != empty:
        advice = f"put one {PLACEHOLDER} where each image goes" if images else f"add the images or, {_NO_IMAGES}"
        raise ValueError(f"the row has {empty} image placeholder(s) but {len(images)} image(s); {advice}")
    rest = iter(images)
    return [next(rest) if slot is None else slot for slot in slots]


def _split(content: str | list[dict[str, Any]], slots: list[Any]) -> list[dict[str, Any]]:
    """The parts of a turn. Adds to `slots` the image that each part names, or None."""
    parts: list[dict[str, Any]] = []
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        if part["type"] == "image":
            slots.append(part["image"])
            parts.append({"type": "image"})
            continue
        for index, text in enumerate(part["text"].split(PLACEHOLDER)):
            if index:
                slots.append(None)
                parts.append({"type": "image"})
            if text:
                parts.append({**part, "text": text})
    return parts
