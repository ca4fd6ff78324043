"""How a source becomes samples. Each field but `ops_folder` is a recipe key."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt, WithJsonSchema, field_validator, model_validator

from packing.core.cache import cache_folder
from packing.core.checks import nearest, shown
from packing.core.validation import Flag, Keys, PathText, Word, as_list, fix, one_of, whole
from packing.prepare.formats.convert import check_convert
from packing.prepare.readers import ReadOptions
from packing.pretrained.facts import CHATML
from packing.pretrained.tokenizers import BYTES

if TYPE_CHECKING:
    from packing.prepare.ops import Pipeline

GIVEN_BY_ROWS = ("messages", "tools", "add_generation_prompt")
_NAMED_TEMPLATES: dict[str, dict[str, str]] = {"chatml": {"default": CHATML}, "none": {}}


def _as_json(arguments: Mapping[str, object]) -> object:
    try:
        return json.loads(json.dumps(dict(arguments)))
    except (TypeError, ValueError):
        raise AssertionError from None  # Which pydantic takes for a value of the wrong type.


_Arguments = Annotated[
    Mapping[str, Any], AfterValidator(_as_json), fix("give a mapping of names to text, numbers, true or false")
]
_StopTokens = Annotated[
    Sequence[Word | Annotated[StrictInt, Field(ge=0)]],
    Field(min_length=1),
    BeforeValidator(as_list, json_schema_input_type=str | int | list[str | int]),
    fix("list the tokens or ids that end generation, as in ['<|im_end|>']"),
]
_ImageTokens = Annotated[
    Annotated[int, whole(high=1 << 20)] | Literal["processor"],
    fix("give a number of tokens, such as 169, or 'processor'"),
]
_Template = Annotated[PathText, fix("give Jinja text, the path of a .jinja file, 'chatml' or 'none'")]


class VideoOptions(Keys):
    fps: Annotated[float, Field(gt=0, le=1000, strict=True), fix("give a number above 0, such as 2")] | None = None
    """How many frames are taken of each second."""
    max_frames: Annotated[int, whole(high=1 << 20)] | None = None
    """The most frames of one video, spread over all of it."""


class SourceOptions(ReadOptions):
    never_none = ("tokenizer",)  # A variable that was not set must not come to mean bytes.

    # An object becomes the folder of its copy, so once checked this is always text.
    tokenizer: Annotated[Any, WithJsonSchema({"type": "string"})] = BYTES
    """A Hugging Face name, a folder, or the built-in `bytes`; from Python also a tokenizer or processor."""
    trust_remote_code: Flag = False
    """Whether the tokenizer or processor may run code of its own."""
    fast_tokenizer: Flag = True
    """`false` leaves all tokenizing to transformers, which gives the same ids more slowly."""
    chat_template: _Template | None = None
    """Jinja text, a `.jinja` file, the built-in `chatml` or `none`; by default the tokenizer's."""
    template_args: _Arguments = Field(default={})
    """Further variables for the template, such as `{enable_thinking: false}`."""
    loss: Annotated[str, one_of("assistant", "last_turn", "all", "after_prompt")] = "assistant"
    """Which tokens of a chat are learnt: every answer, the last one, all, or all after the first prompt."""
    stop_tokens: _StopTokens | None = None
    """The tokens or ids at which generation stops; by default the model's."""
    append_stop_token: Flag = True
    """Adds a stop token after a last answer that has none."""
    image_tokens: _ImageTokens | None = None
    """The tokens that an image takes; by default as the model's processor counts them, or 169 without one."""
    processor_args: _Arguments = Field(default={})
    """Settings for the processor, such as `{do_image_splitting: false}`."""
    video: VideoOptions | None = None
    """Which frames of a video the model gets, as in `{fps: 2, max_frames: 64}`; by default as its processor chooses."""
    image_size: Annotated[int, whole(high=8192)] = 728
    """The side in pixels to which images are scaled, where `image_tokens` is a number."""
    check_images: Annotated[str, one_of("all", "sample", "none")] = "all"
    """Which images are decoded while building, so that a broken one is found before training."""
    on_error: Annotated[str, one_of("stop", "skip")] = "stop"
    """`skip` leaves broken rows out, and counts them."""
    layout: Annotated[str, one_of("input_ids", "pack_samples")] = "input_ids"
    """What a sample looks like: `input_ids` suits `PackCollator`, and `pack_samples` the function of that name."""
    ops: Annotated[list[Any], fix("give a list, with a dash before each operator")] = Field(default=[])
    """Operators that filter, rewrite or deduplicate rows; a source's own run after those at the top."""
    ops_folder: PathText | None = None
    """Where the user's operators and `convert` are looked for first; a recipe sets its own folder."""

    @model_validator(mode="before")
    @staticmethod
    def _with_converter(keys: dict[str, Any]) -> dict[str, Any]:
        return keys | {"convert": check_convert(keys["convert"], keys.get("ops_folder"))} if "convert" in keys else keys

    @field_validator("tokenizer")
    @staticmethod
    def _as_text(tokenizer: Any) -> str:
        if hasattr(tokenizer, "save_pretrained") and hasattr(getattr(tokenizer, "tokenizer", tokenizer), "get_vocab"):
            from packing.pretrained.loading import saved_copy

            return saved_copy(tokenizer, cache_folder())
        if not isinstance(tokenizer, str | os.PathLike) or not str(tokenizer).strip():
            raise ValueError(
                f"tokenizer is {shown(tokenizer)}; give a hub name, a folder, a transformers tokenizer or {BYTES!r}."
            )
        folder = Path(tokenizer).expanduser()
        return str(folder.absolute()) if tokenizer != BYTES and folder.is_dir() else str(tokenizer)

    @field_validator("chat_template")
    @staticmethod
    def _known_template(text: str) -> str:
        if _is_jinja(text) or text in _NAMED_TEMPLATES or text.endswith(".jinja"):
            return text
        raise ValueError(
            f"chat_template is {shown(text)}; give Jinja text, the path of a .jinja file, 'chatml' or 'none'."
            + nearest(text, _NAMED_TEMPLATES)
        )

    @model_validator(mode="after")
    def _usable(self) -> Self:
        for name in self.template_args.keys() & GIVEN_BY_ROWS:
            raise ValueError(f"template_args has {name!r}, which is set anew for each row; take it out.")
        load_pipeline(self)
        return self


def reading_options(options: SourceOptions) -> ReadOptions:
    return ReadOptions(**{name: getattr(options, name) for name in ReadOptions.model_fields})


def load_pipeline(options: SourceOptions) -> "Pipeline | None":
    if not options.ops and not options.convert:
        return None
    from packing.prepare.ops import Pipeline

    return Pipeline(options.ops, folder=options.ops_folder, convert=options.convert)


def chosen_templates(options: SourceOptions, own: dict[str, str]) -> dict[str, str]:
    """The chat templates in use, by name. `own` are the tokenizer's."""
    choice = options.chat_template
    if choice is None:
        return {name: own[name] for name in ("default", "tool_use") if name in own}
    if choice in _NAMED_TEMPLATES:
        return _NAMED_TEMPLATES[choice]
    if _is_jinja(choice):
        return {"default": choice}
    try:
        return {"default": Path(choice).expanduser().read_text(encoding="utf-8-sig")}
    except UnicodeDecodeError:
        raise ValueError(f"The chat template {choice} is not UTF-8; save it as UTF-8.") from None


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
