"""Columns that nothing reads. A row that means something else without one is refused; other likely ones are noted."""

import re
from collections.abc import Iterator
from functools import lru_cache

from packing.core.archives import without_place
from packing.core.checks import shown
from packing.media.kinds import AUDIO, FIELDS, IMAGE, KINDS, VIDEO, items_of, kind_of_file
from packing.prepare.formats.chats import holds_chat, is_speaker, is_turn
from packing.prepare.formats.columns import CAPTIONS, CHAT, NAMES, PAIR, TEXT, TOKENS, Context, Match, plain
from packing.prepare.formats.hashing import spelled
from packing.prepare.formats.loss_flags import WEIGHTS
from packing.prepare.formats.refusals import MARKER
from packing.prepare.formats.values import Unread, as_number
from packing.prepare.rows import Record

Suspicion = tuple[str, str]  # What a column seems to hold, and what to do about it.
_CONVERT = "use it in a `convert` function"
_LOSS = "weights or a mask for the loss", "carry it along for a loss of your own with `keep: [NAME]`"
_INSTRUCTIONS = "instructions", "read it with `columns: {system: NAME}`"
_TOOLS = "tools", "read it with `columns: {tools: NAME}`"
_OF_KIND = {kind: (kind.noun, f"read it with `columns: {{{kind.field}: NAME}}`") for kind in KINDS.values()}
_MEDIA = {suspicion: kind for kind, suspicion in _OF_KIND.items()}
_STRETCH = "where a stretch of its file begins or ends", "cut the files, as only whole ones are read"
_TARGETS = "the targets or where they start", "name it in `columns` as `labels`, or make a `loss_mask` with `convert`"
_TURNS = "turns of a chat", "read it with `columns: {history: NAME}`"
_REASONING = "reasoning", _CONVERT
_QUESTION = "a part of the question", "read it with `columns: {input: NAME}`"
_OPTION = "one of the answers to choose from", _CONVERT
_ANSWER = "the answer", "read it with `columns: {completion: NAME}`"
_CHOSEN = "the better answer of a pair", "set `task: preference`"
_SPEAKER = "the speaker, so that each turn would be a document", "join the turns of each chat into one row first"

_BY_NAME = {
    "(?:answer)?(?:choices|options)|passages?|documents|contexts?": _QUESTION,
    "c|(?:op|option|choice)[c3]": _OPTION,
    "|".join(NAMES["completion"]): _ANSWER,
    "|".join(map(plain, NAMES["chosen"])): _CHOSEN,
    "role": _SPEAKER,
}
_BY_WORD = {
    word: suspicion
    for words, suspicion in {
        "loss mask masks masked weight weights advantage advantages logprobs logps trainable": _LOSS,
        "system sys instruction instructions preamble guidelines": _INSTRUCTIONS,
        "tool tools functions": _TOOLS,
        "image images img imgs picture pictures photo photos screenshot screenshots": _OF_KIND[IMAGE],
        "audio audios speech wav": _OF_KIND[AUDIO],
        "video videos frames": _OF_KIND[VIDEO],
        "reasoning thinking cot rationale": _REASONING,
    }.items()
    for word in words.split()
}
# Beside token ids, as in `label_ids`, `output_ids`, `prompt_length` and `answer_start_idx`.
_OF_TARGETS = re.compile(r"(?i)label|target|output|response|completion|answer|prompt")
_A_PLACE = re.compile(r"(?i)len|start|offset")
_SYSTEM_PROMPT = re.compile(r"sys(?:tem)?(?:prompt|msg|message|text|content|instruction)?s?|taskinstructions?")
_OF_MEDIA = re.compile(r"image|img|picture|photo|screenshot|audio|video")
_EARLIER = re.compile(r"history|earlier|prev|prior|context")
_OTHER_MASKS = re.compile(r"attention|special|pad|image")
_TOOL_NAME = re.compile(r"""["']name["']: ?["']([^"']+)""")
# A column whose name ends so describes the thing, and is not the thing.
_ABOUT = re.compile(r"ids?|idx|index|key|hash|count|size|width|height|type|source|category|name|format")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_CUTS = re.compile(r"(?:video|audio|clip|segment)?(?:offset|start|begin|end)(?:time|sec|secs|seconds|frame)?")


@lru_cache(4096)
def _suspicion_of_name(column: str) -> Suspicion | None:
    if _CUTS.fullmatch(plain(column)):
        return _STRETCH
    if whole := next((each for names, each in _BY_NAME.items() if re.fullmatch(names, plain(column))), None):
        return whole
    words = [word.lower() for word in _WORD.findall(column.replace("CoT", "Cot"))]
    if not words or _ABOUT.fullmatch(words[-1]):
        return None
    if words[:2] in (["train", "on"], ["train"], ["training"]) or plain(column) in WEIGHTS:
        return _LOSS
    found = [_BY_WORD[word] for word in words if word in _BY_WORD]
    return _LOSS if _LOSS in found else next(iter(found), None)


def check_column(
    column: str, value: object, fields: Record, context: Context, match: Match, *, is_chosen: bool
) -> None:
    """`is_chosen`: the user named the columns, and so knows that other text is left."""
    suspicion, kind, shape = _suspicion_of_name(column), type(value), match.shape
    if suspicion is _STRETCH:
        suspicion = _STRETCH if value not in (0, "0", "") and _names_a_recording(fields) else None
    elif shape is TOKENS and suspicion is not _LOSS and _OF_TARGETS.search(column) and _is_numbers(value):
        suspicion = _TARGETS
    elif suspicion is None:
        # Beside a document, a file's name only says where the text came from.
        if kind is list or kind in (dict, bytes, Unread) or (kind is str and shape is not TEXT):
            suspicion = _suspicion_of_value(value)
    elif (kind in (int, float, bool) and suspicion is not _LOSS) or value in ("", "[]", [], {}):
        return
    if suspicion is None or (suspicion in _MEDIA and _MEDIA[suspicion].name in context.left_out):
        return
    is_text = suspicion in _BY_NAME.values()
    is_missed = not (is_text and is_chosen) and _is_missed(suspicion, plain(column), value, fields, match)
    if is_text and not is_missed:
        return
    what, remedy = suspicion
    if "`columns: " in remedy and (
        shape in (TEXT, TOKENS)
        or (shape in CAPTIONS and (suspicion is _TOOLS or suspicion in _MEDIA))
        or (shape is not PAIR and suspicion is _TURNS)
        or (suspicion is _QUESTION and ("input" in match.columns or plain(column) == "context"))
    ):
        remedy = _CONVERT
    found = f"the column {shown(column)} is not read, and seems to hold {what}; {remedy.replace('NAME', column)}"
    if is_missed:
        context.refuse(column, f"{found}. To learn the rows without it, set `ignore: [{column}]`")
    else:
        context.notes.append(found)


def _is_missed(suspicion: Suspicion, name: str, value: object, fields: Record, match: Match) -> bool:
    """Whether the row teaches something else without the column."""
    shape, first = match.shape, fields.get("sequences", [fields])[0]
    if suspicion is _STRETCH:
        return True
    if suspicion is _LOSS:
        if isinstance(value, list):
            is_idle = "loss_mask" in first or _OTHER_MASKS.search(name) or not any(each == 0 for each in value)
            return as_number(value[0]) is not None and (name in WEIGHTS or not is_idle)
        is_weight = name in WEIGHTS and (as_number(value) is not None or name == "lossscale")
        return is_weight or (name == "masked" and as_number(value) == 1)
    if suspicion is _TARGETS:
        return "loss_mask" not in first and (isinstance(value, list) or bool(_A_PLACE.search(name)))
    if shape is TEXT and not (suspicion in _MEDIA and MARKER.search(first["text"])):
        is_a_turn = suspicion is _SPEAKER and is_speaker(value) and value != "developer"  # That is also a job.
        return is_a_turn or (suspicion is _CHOSEN and _is_new(value, first))
    if name in ("audio", "audios", "video", "videos"):
        return True
    if suspicion in _MEDIA:
        has_media = not FIELDS.isdisjoint(first)  # Then this is likely to say where that came from.
        if isinstance(value, str) and value.startswith(("http", "data:")):  # It may be an avatar, or a source.
            return bool(_OF_MEDIA.match(name)) and not has_media
        # A sentence may end in a file's name.
        is_prose = isinstance(value, str) and value.count(" ") > 3
        return _suspicion_of_value(value) in _MEDIA and not is_prose and not has_media
    turns = first.get("messages", ())
    if suspicion in (_ANSWER, _CHOSEN):
        return shape is CHAT and turns[-1]["role"] != "assistant"
    if suspicion is _TOOLS:
        tool = _TOOL_NAME.search(str(value)) if "parameters" in str(value) else None
        asked = "".join(str(turn["content"]) for turn in turns if turn["role"] in ("system", "developer", "user"))
        return bool(tool and "tools" not in first and tool[1] not in first.get("prompt", asked))
    if suspicion is _INSTRUCTIONS:
        is_prompt = _SYSTEM_PROMPT.fullmatch(name) or (shape is PAIR and name == "instruction")
        has_one = any(turn["role"] in ("system", "developer") for turn in turns)
        return bool(is_prompt) and shape is not TOKENS and not has_one and _is_new(value, first)
    is_asked = suspicion in (_QUESTION, _OPTION) or (suspicion is _TURNS and _EARLIER.search(name))
    return shape is PAIR and bool(is_asked) and _is_new(value, first)


def _is_new(value: object, fields: Record) -> bool:
    """Whether a column says something that the row does not say already."""
    said = spelled(fields)
    return any(text.strip() not in said for text in _texts(value))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            if not (is_turn(value) and is_speaker(each)):
                yield from _texts(str(each) if isinstance(value, list) and type(each) in (int, float) else each)


def _names_a_recording(fields: Record) -> bool:
    """One that is held in the row or in a tar has been cut already."""
    items = (item for content in fields.get("sequences", [fields]) for item in items_of(content))
    paths = [
        item.file for item in items if item.kind is not IMAGE and item.frame is None and isinstance(item.file, str)
    ]
    return any(without_place(path) == path for path in paths)


def _by_ending(name: str) -> Suspicion | None:
    kind = kind_of_file(name[-6:]) if "." in name[-5:] else None
    return _OF_KIND[kind] if kind else None


def _is_numbers(value: object) -> bool:
    return type(value[0] if isinstance(value, list) and value else value) is int


def _suspicion_of_value(value: object) -> Suspicion | None:
    first = value[0] if isinstance(value, list) and value else value
    first = first.name if isinstance(first, Unread) else first
    if isinstance(first, str):
        return _by_ending(first)
    if isinstance(first, bytes):
        return _OF_KIND[IMAGE] if len(first) > 64 else None  # A shorter one is a key or a digest.
    if not isinstance(first, dict):
        return None
    if "bytes" in first or "sampling_rate" in first or first.keys() == {"path"}:
        return _OF_KIND[AUDIO] if "sampling_rate" in first else _by_ending(str(first.get("path"))) or _OF_KIND[IMAGE]
    if first.get("type") == "function" or {"name", "parameters"} <= first.keys():
        return _TOOLS
    return _TURNS if holds_chat(value) else None
