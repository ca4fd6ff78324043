"""The kinds of media, and the items of them that a row holds."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True, eq=False, kw_only=True)
class Kind:
    name: str  # The type of its content parts.
    field: str  # A row's list of them, and the store's column that counts them.
    noun: str  # With its article.
    file_name: re.Pattern[str]  # Its first group is the name of the file itself.
    default_prompt: str  # For an item that comes with a caption alone.
    model_input: str  # The key of a sample that has one.
    costs: tuple[str, str]  # The store's columns that `limits` can bound: how many there are, and how large.

    @property
    def marker(self) -> str:
        """What datasets write in a turn's text where an item goes."""
        return f"<{self.name}>"

    @property
    def token_attribute(self) -> str:
        """Of a model's config: the id in whose place the model puts an item's features."""
        return f"{self.name}_token_id"

    def __reduce__(self) -> str:
        return self.name.upper()


IMAGE = Kind(
    name="image",
    field="images",
    noun="an image",
    # Flickr8k numbers an image's captions as name.jpg#0, and has one name that ends in .jpg.1.
    file_name=re.compile(r"(?i)(.*\.(?:jpe?g|jfif|png|gif|bmp|webp|tiff?|avif|heic|p[bgp]m)(?:\.\d+)?)(?:#\d+)?\s*"),
    default_prompt="Describe this image in one sentence.",
    model_input="pixel_values",
    costs=("images", "image_tokens"),
)
VIDEO = Kind(
    name="video",
    field="videos",
    noun="a video",
    file_name=re.compile(r"(?i)(.*\.(?:mp4|m4v|mov|mkv|webm|avi|mpe?g|flv|wmv|ogv|3gp))\s*"),
    default_prompt="Describe this video in one sentence.",
    model_input="pixel_values_videos",
    costs=("videos", "video_frames"),
)
AUDIO = Kind(
    name="audio",
    field="audios",
    noun="an audio clip",
    file_name=re.compile(r"(?i)(.*\.(?:wav|flac|mp3|m4a|aac|og[ag]|opus|aiff?|wma))\s*"),
    default_prompt="Transcribe this audio.",
    model_input="input_features",
    costs=("audios", "audio_seconds"),
)
KINDS = {kind.name: kind for kind in (IMAGE, VIDEO, AUDIO)}
FIELDS = frozenset(kind.field for kind in KINDS.values())
COSTS = tuple(cost for kind in KINDS.values() for cost in kind.costs)


class Item(NamedTuple):
    """One file. Most are all that a content part stands for."""

    kind: Kind
    file: str | bytes  # The path or URL of a file or of an archive's member, or the encoded bytes.
    frame: int | None = None  # Its place in a video that is a list of images.

    def __str__(self) -> str:
        is_path = isinstance(self.file, str)
        return f"the {self.kind.name} {self.file!s}" if is_path else f"{self.kind.noun} held in the row"


class PlacedPart(dict[str, Any]):
    """A content part that we put before a prompt, with a line feed after it that the row did not have."""


def items_of(content: Mapping[str, Any]) -> list[Item]:
    """Those of one sequence of a row: kind by kind, and each kind's in the order of its parts."""
    if FIELDS.isdisjoint(content):
        return []
    items = []
    for kind in KINDS.values():
        for entry in content.get(kind.field, ()):
            is_frames = isinstance(entry, tuple | list)
            items += [Item(kind, file, n) for n, file in enumerate(entry)] if is_frames else [Item(kind, entry)]
    return items


def by_part(items: Iterable[Item]) -> dict[Kind, list[list[Item]]]:
    """For each kind, the files of each of its content parts."""
    parts: dict[Kind, list[list[Item]]] = {}
    for item in items:
        if item.frame:
            parts[item.kind][-1].append(item)
        else:
            parts.setdefault(item.kind, []).append([item])
    return parts


def kind_of_file(name: str) -> Kind | None:
    return next((kind for kind in KINDS.values() if kind.file_name.fullmatch(name)), None)
