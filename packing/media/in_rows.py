# MOVED

from typing import Any

from packing.media import references
from packing.media.kinds import IMAGE, PlacedPart
from packing.prepare.formats.values import as_list, is_empty

PLACEHOLDER, DEFAULT_PROMPT, IMAGE_NAME = IMAGE.marker, IMAGE.default_prompt, IMAGE.file_name
_NO_IMAGES = "to read the text alone, set `columns: {images: null}`"


def listed(value: Any) -> list[Any]:
    """The entries of an image column, which holds one image or a list."""
    if is_empty(value):
        return []
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        return as_list("images", value)
    return value if isinstance(value, list) else [value]


def located(image: Any, root: str) -> str | bytes:
    return references.located(IMAGE, image, root)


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
        placed = [PlacedPart(part) if part["type"] == "image" else part for part in parts]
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
