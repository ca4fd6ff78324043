"""How a source becomes samples. Each field but `ops_folder` is a recipe key."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packing.core.cache import cache_folder
from packing.core.checks import check_choice, check_whole, nearest, shown
from packing.prepare.readers import ReadOptions
from packing.prepare.tokenize.tokenizer import BYTES, CHATML

if TYPE_CHECKING:
    from packing.prepare.ops import Pipeline

LOSSES = ("assistant", "last_turn", "all", "after_prompt")
LAYOUTS = ("input_ids", "pack_samples")
GIVEN_BY_ROWS = ("messages", "tools", "add_generation_prompt")
_NAMED_TEMPLATES: dict[str, dict[str, str]] = {"chatml": {"default": CHATML}, "none": {}}


@dataclass(frozen=True, kw_only=True)
class SourceOptions(ReadOptions):
    tokenizer: Any = BYTES  # A tokenizer or processor object becomes the folder of its copy, so this is always text.
    chat_template: str | None = None
    template_args: Mapping[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    fast_tokenizer: bool = field(default=True, metadata={"changes": "nothing"})
    loss: str = "assistant"
    stop_tokens: Sequence[str | int] | None = None
    append_stop_token: bool = True
    image_tokens: int | str | None = None
    processor_args: Mapping[str, Any] = field(default_factory=dict)
    check_images: str = field(default="all", metadata={"changes": "nothing"})
    on_error: str = "stop"
    ops: Sequence[Any] = ()  # As a recipe writes them.
    ops_folder: str | None = None  # Where users' own operators are looked for first. A recipe sets its own folder.
    # These two shape samples as they are served, and are no part of a store's key.
    layout: str = "input_ids"
    image_size: int = 728

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("trust_remote_code", "fast_tokenizer", "append_stop_token"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} is {shown(getattr(self, name))}; give true or false.")
        check_choice("check_images", self.check_images, ("all", "sample", "none"))
        check_choice("loss", self.loss, LOSSES)
        check_choice("on_error", self.on_error, ("stop", "skip"))
        check_choice("layout", self.layout, LAYOUTS)
        checked = {
            "tokenizer": _check_tokenizer(self.tokenizer),
            "chat_template": _check_template(self.chat_template),
            "stop_tokens": _check_stop_tokens(self.stop_tokens),
            "template_args": _check_arguments("template_args", self.template_args),
            "processor_args": _check_arguments("processor_args", self.processor_args),
            "image_tokens": _check_image_tokens(self.image_tokens),
            "image_size": check_whole("image_size", self.image_size, high=8192),
        }
        for name in GIVEN_BY_ROWS:
            if name in (self.template_args or ()):
                raise ValueError(f"template_args has {name!r}, which is set anew for each row; take it out.")
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        load_pipeline(self)

    def changed(self, **changes: object) -> "SourceOptions":
        return SourceOptions(**vars(self) | changes)

    def not_at_default(self) -> dict[str, Any]:
        return {e.name: value for e in dataclasses.fields(self) if (value := getattr(self, e.name)) != e.default}


def reading_options(options: SourceOptions) -> ReadOptions:
    return ReadOptions(**{each.name: getattr(options, each.name) for each in dataclasses.fields(ReadOptions)})


def load_pipeline(options: SourceOptions) -> "Pipeline | None":
    if options.ops in (None, (), []) and not options.convert:
        return None
    from packing.prepare.ops import Pipeline

    return Pipeline(options.ops or (), folder=options.ops_folder, convert=options.convert)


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


def _check_tokenizer(value: Any) -> str:
    if hasattr(value, "save_pretrained") and hasattr(getattr(value, "tokenizer", value), "get_vocab"):
        from packing.prepare.tokenize.loading import saved_copy

        return saved_copy(value, cache_folder())
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError(
            f"tokenizer is {shown(value)}; give a hub name, a folder, a transformers tokenizer or {BYTES!r}."
        )
    folder = Path(value).expanduser()
    return str(folder.absolute()) if value != BYTES and folder.is_dir() else str(value)


def _check_template(value: Any) -> str | None:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if text is None or (isinstance(text, str) and (_is_jinja(text) or text in _NAMED_TEMPLATES)):
        return text
    if isinstance(text, str) and text.endswith(".jinja"):
        return text
    raise ValueError(
        f"chat_template is {shown(text)}; give Jinja text, the path of a .jinja file, 'chatml' or 'none'."
        + nearest(text, _NAMED_TEMPLATES)
    )


def _check_stop_tokens(value: Any) -> list[str | int] | None:
    if value is None:
        return None
    tokens = list(value) if isinstance(value, list | tuple) else [value]
    if tokens and all((type(each) is int and each >= 0) or (isinstance(each, str) and each) for each in tokens):
        return tokens
    raise ValueError(
        f"stop_tokens is {shown(value)}; list the tokens or ids that end generation, as in ['<|im_end|>']."
    )


def _check_arguments(name: str, value: Any) -> dict[str, Any]:
    try:
        if value is None or isinstance(value, Mapping):
            return json.loads(json.dumps(dict(value or {})))
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{name} is {shown(value)}; give a mapping of names to text, numbers, true or false.")


def _check_image_tokens(value: Any) -> int | str | None:
    if value is None or value == "processor":
        return value
    if isinstance(value, str):
        raise ValueError(f"image_tokens is {shown(value)}; give a number of tokens, such as 169, or 'processor'.")
    return check_whole("image_tokens", value, high=1 << 20)
