"""Loading Hugging Face tokenizers and processors, with errors that say what to do."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packing.core.checks import nearest
from packing.core.digests import digest_of
from packing.core.extras import require
from packing.prepare.tokenize.processor import placeholder_of
from packing.prepare.tokenize.tokenizer import BYTES

_NEWER_FOR_TEKKEN = 'needs transformers 5.15 or later (pip install -U "transformers>=5.15")'


def load_processor(name: str, trust_remote_code: bool, arguments: Mapping[str, Any]) -> Any:
    loader = require("transformers", "An image processor").AutoProcessor
    try:
        processor = loader.from_pretrained(name, trust_remote_code=trust_remote_code, **_format(name), **arguments)
    except Exception as error:  # transformers raises many kinds.
        cause = f"beside a tekken.json it {_NEWER_FOR_TEKKEN}" if "mistral_format" in str(error) else error
        raise ValueError(f"The processor of {name!r} cannot be loaded: {cause}") from error
    _complete_tekken(getattr(processor, "tokenizer", processor), name)
    images = getattr(processor, "image_processor", None)
    declared = getattr(getattr(images, "valid_kwargs", None), "__annotations__", ())
    known = [each for each in (*vars(processor), *dir(images), *declared) if not each.startswith("_")]
    for key in arguments:
        if key not in known:  # transformers would pass over it in silence.
            raise ValueError(f"processor_args has {key!r}, which the processor of {name!r} lacks.{nearest(key, known)}")
    return processor


def describe_processor(processor: Any) -> dict[str, Any]:
    settings = json.loads(processor.to_json_string()) | {"image_processor": processor.image_processor.to_dict()}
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
            advice = f"Give a hub name, a folder that holds a tokenizer, or {BYTES!r}. transformers says: {error}"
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
