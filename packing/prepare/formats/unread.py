"""Signs that something in a row matters and is not read: its other columns, and markers in its text."""

import re
from functools import lru_cache
from typing import Any

from packing.core.checks import shown
from packing.prepare.formats.columns import CAPTION, TEXT, TOKENS, Shape
from packing.prepare.formats.context import Context
from packing.prepare.formats.messages import holds_chat

_LOSS = "weights or a mask for the loss", "a number, or one for each token, can be carried along with `keep`"
_INSTRUCTIONS = "instructions", "read it with `columns: {system: NAME}`"
_TOOLS = "tools", "read it with `columns: {tools: NAME}`"
_IMAGES = "an image", "read it with `columns: {images: NAME}`"
_MEDIA = "audio or video", "only text and images are trained on"
_TARGETS = "the targets or where they start", "name it in `columns` as `labels`, or make a `loss_mask` with `convert`"
_TURNS = "turns of a chat", "read it with `columns` or `convert`"
Suspicion = tuple[str, str]  # What a column seems to hold, and what to do about it.

_BY_WORD = {
    word: suspicion
    for words, suspicion in {
        "loss mask masks masked weight weights advantage advantages logprobs logps trainable": _LOSS,
        "system sys instruction instructions preamble guidelines": _INSTRUCTIONS,
        "tool tools functions": _TOOLS,
        "image images img imgs picture pictures photo photos screenshot screenshots": _IMAGES,
        "audio audios speech wav video videos frames": _MEDIA,
    }.items()
    for word in words.split()
}
# Beside token ids, as in `label_ids`, `output_ids`, `prompt_length` and `answer_start_idx`.
_OF_TARGETS = re.compile(r"(?i)label|target|output|response|completion|answer|prompt")
# A column whose name ends so describes the thing, and is not the thing.
_ABOUT = re.compile(r"ids?|idx|index|key|hash|count|size|width|height|type|source|category|name|format")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_BY_ENDING = {
    **dict.fromkeys((".jpg", "jpeg", ".png", ".gif", ".bmp", "webp", ".tif", "tiff"), _IMAGES),
    **dict.fromkeys((".mp4", ".avi", ".mov", ".mkv", "webm", ".wav", ".mp3", "flac", ".ogg", ".m4a"), _MEDIA),
}

MARKER = re.compile(
    r"<(?:(?:\|?(?:__dj__)?(?:image|video|audio|speech)(?:[ _]?\d+|_pad|_placeholder)?\|?|bbox|ref-object)>"
    r"|(img|box)>[^<>]{1,500}</\1>)"
)
# The opening of a turn under the usual templates.
RENDERED = re.compile(
    r"\s*+(?=[<\[#HB])(?:<s>|<bos>|<\|begin_of_text\|>|<｜begin▁of▁sentence｜>)?\s*+"
    r"(?:<\|(?:im_start|start_header_id|start|system|user|prompter)\|>|<start_of_turn>|<｜User｜>"
    r"|\[INST\]|(?:### )?Human:|### (?:Instruction|User):|Below is an instruction that describes a task)"
)


@lru_cache(4096)
def suspicion_of_name(column: str) -> Suspicion | None:
    words = [word.lower() for word in _WORD.findall(column)]
    if not words or _ABOUT.fullmatch(words[-1]):
        return None
    if words[:2] in (["train", "on"], ["train"], ["training"]):
        return _LOSS
    found = [_BY_WORD[word] for word in words if word in _BY_WORD]
    return _LOSS if _LOSS in found else next(iter(found), None)


def check_column(column: str, value: Any, context: Context, shape: Shape) -> None:
    """Notes an unread column whose name or value suggests that the row means something else with it."""
    suspicion, kind = suspicion_of_name(column), type(value)
    if suspicion is None:
        if shape is TOKENS and _OF_TARGETS.search(column) and _is_numbers(value):
            suspicion = _TARGETS
        elif kind is str:
            # Beside a document, a file's name only says where the text came from.
            suspicion = None if shape is TEXT else _BY_ENDING.get(value[-4:].lower())
        elif kind is list or kind is dict or kind is bytes:
            suspicion = _suspicion_of_value(value)
        if suspicion is None:
            return
    elif (kind in (int, float, bool) and suspicion is not _LOSS) or value in ("", "[]", [], {}):
        return
    if suspicion is not _IMAGES or context.reads_images:
        what, remedy = suspicion
        if "NAME" in remedy and (shape in (TEXT, TOKENS) or (shape is CAPTION and suspicion is _TOOLS)):
            remedy = "a `convert` function can make a chat with it"
        remedy = remedy.replace("NAME", column)
        context.note_unread(column, f"the column {shown(column)} is not read, and seems to hold {what} ({remedy})")


def _is_numbers(value: Any) -> bool:
    return type(value[0] if isinstance(value, list) and value else value) is int


def _suspicion_of_value(value: Any) -> Suspicion | None:
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, str):
        return _BY_ENDING.get(first[-4:].lower())
    if isinstance(first, bytes):
        return _IMAGES if len(first) > 64 else None  # A shorter one is a key or a digest.
    if not isinstance(first, dict):
        return None
    if "bytes" in first or "sampling_rate" in first or first.keys() == {"path"}:
        return _MEDIA if "sampling_rate" in first else _BY_ENDING.get(str(first.get("path"))[-4:].lower(), _IMAGES)
    if first.get("type") == "function" or {"name", "parameters"} <= first.keys():
        return _TOOLS
    return _TURNS if holds_chat(value) else None


def check_markers(text: str, context: Context) -> None:
    for found in MARKER.finditer(text):
        marker = f"<{found[1]}>" if found[1] else re.sub(r"\d+", "1", found[0])
        if found[1] or f"</{marker[1:]}" not in text:  # With a closing tag, `<video>` is HTML.
            context.note_unread(marker, f"the marker {marker} stands for nothing in the row, and is trained on as text")


def check_document(text: str, context: Context) -> None:
    if RENDERED.match(text):
        context.notes.append(
            "a document is a chat that is already rendered, and all of it is learnt, the questions too; give its turns "
            "as `messages`, perhaps with `convert`, or end this warning by naming the column in `columns`"
        )
