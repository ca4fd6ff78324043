"""From what a row says of an item, in any vendor's spelling, to a path, a URL or the bytes themselves."""

import base64
import binascii
import os
import re
import struct
from typing import Any
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import numpy as np

from packing.core import paths
from packing.core.checks import shown
from packing.media.files import AbsolutePath
from packing.media.kinds import AUDIO, IMAGE, VIDEO, Kind

_BARE_BASE64 = re.compile(r"(?:/9j/|iVBORw0KGgo|R0lGOD|UklGR|SUQz|ZkxhQw|T2dnUw)[A-Za-z0-9+/\s]{40,}+={0,2}\s*")
_URL = re.compile(r"\w\w+://")
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf")


class RootedPath(str):
    """An item's path, which remembers the part that its row gave."""

    given: str

    def __new__(cls, path: str, given: str = "") -> "RootedPath":
        self = super().__new__(cls, path)
        self.given = given
        return self


def located(kind: Kind, value: Any, root: str) -> str | bytes | tuple[str | bytes, ...]:
    """`root` is where a relative path starts. A video may be a list of images."""
    if kind is VIDEO and isinstance(value, list | tuple) and value:
        return tuple(_located(IMAGE, frame, root) for frame in value)
    if kind is AUDIO and isinstance(value, dict) and value.get("array") is not None:
        return _as_wav(value["array"], value.get("sampling_rate"))
    return _located(kind, value, root)


def _located(kind: Kind, value: Any, root: str) -> str | bytes:
    found = _bytes_or_path(kind, value)
    if isinstance(found, bytes):
        return found
    if "://" in found:
        return AbsolutePath(_allowed_url(kind, found, root))
    path = os.path.join(root, found)  # noqa: PTH118  (pathlib is slow)
    return AbsolutePath(path) if path == found else RootedPath(path, found)


def _bytes_or_path(kind: Kind, value: Any) -> str | bytes:
    while isinstance(value, dict) and isinstance(inner := value.get("source", value.get("s3Location")), dict):
        value = inner  # Bedrock.
    if isinstance(value, dict):  # Hugging Face's {bytes, path}, OpenAI's {url} or Anthropic's {data}.
        for key in ("bytes", "data"):
            if data := value.get(key):
                return data if isinstance(data, bytes) else _from_base64(kind, data)
        value = value.get("path") or value.get("url") or value.get("uri") or value
    if isinstance(value, bytes) and value:
        return value
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError(f"{kind.noun} is {shown(value)}; give a path or the encoded bytes")
    if value.startswith("data:"):
        form, _, data = value.partition(",")
        return _from_base64(kind, data) if form.endswith(";base64") else unquote_to_bytes(data)
    if _BARE_BASE64.fullmatch(value):
        return _from_base64(kind, value)
    if value.startswith("file://"):
        return unquote(urlsplit(value).path)
    if _URL.match(value):
        return value
    name = kind.file_name.fullmatch(value)
    return (name[1] if name else value).strip().replace("\\", "/")


def _as_wav(array: Any, rate: Any) -> bytes:
    """Hugging Face's decoded audio, as a file of 32-bit floats. Of two axes, the shorter one counts channels."""
    try:
        samples = np.atleast_2d(np.asarray(array, "<f4"))
        data = samples.mean(axis=int(samples.shape[1] < samples.shape[0]), dtype="<f4").tobytes()
        form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, int(rate), 4 * int(rate), 4, 32)
    except (TypeError, ValueError, struct.error):
        raise ValueError("audio that is given as an `array` needs numbers there, and a `sampling_rate`") from None
    return (
        struct.pack("<4sI4s", b"RIFF", 36 + len(data), b"WAVE") + form + struct.pack("<4sI", b"data", len(data)) + data
    )


def _from_base64(kind: Kind, data: Any) -> bytes:
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except (binascii.Error, ValueError, AttributeError):
        raise ValueError(f"the {kind.name} data {shown(data)} is not base64") from None


def _allowed_url(kind: Kind, url: str, root: str) -> str:
    """A dataset must not make us fetch from wherever it likes, and links on the web do not last for a run."""
    place = urlsplit(url)[:2]
    if "::" in url or not _URL.match(url) or (place[0] not in _OBJECT_STORES and place != urlsplit(root)[:2]):
        link = paths.redacted(url).partition("?")[0]
        raise ValueError(
            f"the {kind.name} {shown(link)} is a URL outside the source's own site and the object stores; "
            "save it and give its path, name its site as `image_root`, or, "
            f"to read the text alone, set `columns: {{{kind.field}: null}}`"
        )
    return paths.absolute(url)
