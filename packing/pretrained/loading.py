"""Loading Hugging Face tokenizers and processors, with errors that say what to do."""

import contextlib
import io
import json
import shutil
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packing.core.checks import nearest
from packing.core.digests import digest_of, file_digest
from packing.core.imports import require

PROCESSOR_FILE = "processor.zip"
_PARTS = ("image_processor", "video_processor", "feature_extractor", "audio_processor")
_NEWER_FOR_TEKKEN = 'needs transformers 5.15 or later (pip install -U "transformers>=5.15")'


def load_processor(name: str, trust_remote_code: bool, arguments: Mapping[str, Any]) -> Any:
    loader = require("transformers", "A processor").AutoProcessor
    try:
        processor = loader.from_pretrained(name, trust_remote_code=trust_remote_code, **_format(name), **arguments)
    except Exception as error:  # transformers raises many kinds.
        cause = f"beside a tekken.json it {_NEWER_FOR_TEKKEN}" if "mistral_format" in str(error) else error
        raise ValueError(f"The processor of {name!r} cannot be loaded: {cause}") from error
    _complete_tekken(getattr(processor, "tokenizer", processor), name)
    names = [*vars(processor)]
    for part in (getattr(processor, each, None) for each in _PARTS):
        names += [*dir(part), *getattr(getattr(part, "valid_kwargs", None), "__annotations__", ())]
    known = [each for each in names if not each.startswith("_")]
    for key in arguments:
        if key not in known:  # transformers would pass over it in silence.
            raise ValueError(f"processor_args has {key!r}, which the processor of {name!r} lacks.{nearest(key, known)}")
    return processor


def placeholder_of(processor: Any, kind: str = "image") -> str:
    """What stands for an item in a chat. Gemma 3's `image_token` differs between releases of transformers."""
    is_gemmas = kind == "image" and type(processor).__name__ == "Gemma3Processor"
    return str(getattr(processor, "boi_token" if is_gemmas else f"{kind}_token", None) or "")


def clip_tokens(processor: Any) -> dict[str, str]:
    """The placeholders for video and audio, if the processor takes them."""
    parts = {"video": ["video_processor"], "audio": ["feature_extractor", "audio_processor"]}
    kinds = [kind for kind, names in parts.items() if any(hasattr(processor, name) for name in names)]
    return {kind: token for kind in kinds if (token := placeholder_of(processor, kind))}


def choose_frames(processor: Any, video: Mapping[str, Any]) -> Any:
    """Sets the video processor to a source's `video` option, and gives it."""
    sampler = processor.video_processor
    if sampler.fps and sampler.num_frames:  # SmolVLM's, for which the number is a limit.
        sampler.do_sample_frames, sampler.num_frames = True, video.get("max_frames") or sampler.num_frames
    elif video.get("fps"):
        sampler.do_sample_frames, sampler.num_frames = True, None
    sampler.fps = video.get("fps") or sampler.fps
    if video.get("max_frames") and hasattr(sampler, "max_frames"):
        sampler.max_frames = video["max_frames"]
    return sampler


def repeated_ids(processor: Any) -> list[Any]:
    """The tokens that the model fills with an image. Older releases of transformers name only one."""
    return getattr(processor, "image_token_ids", None) or [getattr(processor, "image_token_id", None)]


def describe_processor(processor: Any) -> dict[str, Any]:
    settings = json.loads(processor.to_json_string())
    if hasattr(processor, "image_processor"):
        settings["image_processor"] = processor.image_processor.to_dict()
    token = placeholder_of(processor)
    vocabulary = processor.tokenizer.get_vocab()
    # Gemma 3 writes one token in the chat and repeats another for the image.
    repeated = {vocabulary.get(token), getattr(processor.tokenizer, "image_token_id", None)}
    return {
        "settings": digest_of(settings),
        "placeholder": token,
        "token_ids": sorted(number for number in repeated if number is not None),
    }


def load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    transformers = require("transformers", f"The tokenizer {name!r}")
    loader = transformers.AutoTokenizer
    if _format(name) and tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 15):
        if not model_file(name, "tokenizer.json"):  # These releases can convert it with other ids than Mistral's.
            raise ValueError(f"The tokenizer {name!r} is a tekken.json alone, which {_NEWER_FOR_TEKKEN}.")
        loader = transformers.PreTrainedTokenizerFast
    try:
        tokenizer = loader.from_pretrained(name, trust_remote_code=trust_remote_code, **_format(name))
    except Exception as error:
        if "trust_remote_code" in str(error):
            advice = "It runs code of its own; if you trust that code, set trust_remote_code: true."
        else:
            advice = f"Give a hub name, a folder that holds a tokenizer, or 'bytes'. transformers says: {error}"
        raise ValueError(f"The tokenizer {name!r} cannot be loaded. {advice}") from error
    _complete_tekken(tokenizer, name)
    return tokenizer


def serialized(tokenizer: Any) -> bytes | None:
    """The tokenizer as one file, unless its class has a say in how text is encoded."""
    standard = require("transformers", "A tokenizer").PreTrainedTokenizerFast
    methods = ("__call__", "_encode_plus")
    if (
        not isinstance(tokenizer, standard)
        or tokenizer.split_special_tokens
        or any(getattr(type(tokenizer), name, None) is not getattr(standard, name, None) for name in methods)
    ):
        return None
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()  # A saved tokenizer may carry either, and would cut or pad samples.
    backend.no_padding()
    return backend.to_str().encode()


def model_file(name: str, file: str) -> Path | None:
    """One file of a model's folder or hub repository, if it has it."""
    with contextlib.suppress(OSError, ValueError):
        if found := require("transformers.utils", f"The tokenizer {name!r}").cached_file(name, file):
            return Path(found)
    return None


def _format(name: str) -> dict[str, Any]:
    """With mistral-common installed, transformers would choose a tokenizer that has no template and no offsets."""
    return {"mistral_format": False} if model_file(name, "tekken.json") else {}


def _complete_tekken(tokenizer: Any, name: str) -> None:
    """A tekken.json alone names no start or end token and has no template, which Mistral's own library supplies."""
    if getattr(tokenizer, "eos_token", "") is None and (file := model_file(name, "tekken.json")):
        mistral = require("transformers.integrations.mistral", "A tekken.json")
        converted = mistral.convert_tekken_tokenizer(str(file), tokenizer.chat_template)
        tokenizer.add_special_tokens(converted.special_tokens_map)
        tokenizer.chat_template, tokenizer.add_bos_token = converted.chat_template, True


def zipped_processor(processor: Any, trust_remote_code: bool, arguments: Mapping[str, Any]) -> bytes | None:
    """None for a processor that does not come back from its own files as it was."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            processor.save_pretrained(folder)
            if describe_processor(load_processor(folder, trust_remote_code, arguments)) != describe_processor(
                processor
            ):
                return None
        except Exception:  # A model's own code can fail in any way.
            return None
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for file in _files(Path(folder)):  # A ZipInfo has a fixed date, so the same processor gives the same bytes.
                entry = zipfile.ZipInfo(str(file.relative_to(folder)))
                archive.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=1)
        return content.getvalue()


def load_saved_processor(file: Path, name: str, trust_remote_code: bool, arguments: Mapping[str, Any]) -> Any:
    """By its name where transformers could not save it."""
    if not file.is_file():
        return load_processor(name, trust_remote_code, arguments)
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(file) as archive:
        archive.extractall(folder)
        try:
            return load_processor(folder, trust_remote_code, arguments)
        except ValueError as error:
            raise ValueError(str(error).replace(folder, name)) from error


def saved_copy(given: Any, cache: Path) -> str:
    """The folder, named after its content, of a tokenizer or processor that was given as an object."""
    tokenizer = getattr(given, "tokenizer", given)
    parent = cache / "tokenizers"
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as temporary:
        folder = Path(temporary, "given")
        given.save_pretrained(folder)
        if tokenizer.name_or_path and (stops := model_file(tokenizer.name_or_path, "generation_config.json")):
            shutil.copyfile(stops, folder / stops.name)
        target = parent / f"given-{digest_of([[file.name, file_digest(file).hex()] for file in _files(folder)])[:32]}"
        if not target.exists():
            _keep_backend(tokenizer, folder)
            with contextlib.suppress(OSError):  # Another rank was first.
                folder.rename(target)
    return str(target)


def _keep_backend(tokenizer: Any, folder: Path) -> None:
    """A model's tokenizer class builds its own backend on loading, and would undo what the user has changed."""
    own = serialized(tokenizer)
    if own and own != serialized(load_tokenizer(str(folder), "auto_map" in tokenizer.init_kwargs)):
        file = folder / "tokenizer_config.json"
        file.write_text(json.dumps(json.loads(file.read_bytes()) | {"tokenizer_class": "PreTrainedTokenizerFast"}))


def _files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob("*") if file.is_file())
