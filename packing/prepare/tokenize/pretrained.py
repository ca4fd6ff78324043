"""Hugging Face tokenizers and processors: loading them, and remembering what was learnt from their files."""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from packing.core.checks import nearest
from packing.core.digests import digest_of
from packing.core.extras import require
from packing.core.files import atomic_file
from packing.core.stamps import file_digests
from packing.prepare.options import SourceOptions
from packing.prepare.tokenize.tokenizer import (
    BYTES,
    FIXED_IMAGE_TOKENS,
    ByteTokenizer,
    FileTokenizer,
    PythonTokenizer,
    Tokenizer,
    TokenizerFacts,
    bytes_facts,
    vocabulary_digest,
)

_FACTS_VERSION = 1
_NOT_TOKENIZER_FILES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".gguf", ".onnx", ".h5", ".msgpack"}
_TOKENIZER_FILES = re.compile(r"tokeniz|tiktoken|vocab|merges|_tokens|\.model$")
_LARGEST_TOKENIZER_FILE = 256 << 20


def tokenizer_facts(options: SourceOptions, cache: Path) -> TokenizerFacts:
    """Imports transformers only for files that it has not read before."""
    if options.tokenizer == BYTES:
        return bytes_facts()
    before = _memo(options, cache)
    if before is not None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            facts = TokenizerFacts(**json.loads(before.read_bytes()))
            if facts.backend != "tokenizers" or backend_file(facts, cache).exists():
                return facts
    facts = _read_facts(options, cache)
    after = _memo(options, cache)  # Loading may have downloaded files.
    if after and "error" not in facts.processor and (after == before or not Path(options.tokenizer).is_dir()):
        with contextlib.suppress(OSError):
            _write(after, json.dumps(dataclasses.asdict(facts)).encode())
    return facts


def backend_file(facts: TokenizerFacts, cache: Path) -> Path:
    return cache / "tokenizers" / f"{facts.backend_digest}.json"


def open_tokenizer(backend: str, file: Path, name: str, trust_remote_code: bool) -> Tokenizer:
    if backend == BYTES:
        return ByteTokenizer()
    return FileTokenizer(file) if backend == "tokenizers" else PythonTokenizer(_load_tokenizer(name, trust_remote_code))


def load_processor(name: str, trust_remote_code: bool, arguments: Mapping[str, Any]) -> Any:
    loader = require("transformers", "An image processor").AutoProcessor
    try:
        processor = loader.from_pretrained(name, trust_remote_code=trust_remote_code, **arguments)
    except Exception as error:  # transformers raises many kinds.
        raise ValueError(f"The processor of {name!r} cannot be loaded: {error}") from error
    images = getattr(processor, "image_processor", None)
    declared = getattr(getattr(images, "valid_kwargs", None), "__annotations__", ())
    known = [each for each in (*vars(processor), *dir(images), *declared) if not each.startswith("_")]
    for key in arguments:
        if key not in known:  # transformers would pass over it in silence.
            raise ValueError(f"processor_args has {key!r}, which the processor of {name!r} lacks.{nearest(key, known)}")
    return processor


def describe_processor(processor: Any) -> dict[str, Any]:
    settings = json.loads(processor.to_json_string()) | {"image_processor": processor.image_processor.to_dict()}
    token = str(getattr(processor, "image_token", ""))
    vocabulary = processor.tokenizer.get_vocab()
    # Gemma 3 writes one token in the chat and repeats another for the image.
    repeated = {vocabulary.get(token), getattr(processor.tokenizer, "image_token_id", None)}
    return {
        "settings": digest_of(settings),
        "placeholder": token,
        "token_ids": sorted(number for number in repeated if number is not None),
    }


def _load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    loader = require("transformers", f"The tokenizer {name!r}").AutoTokenizer
    try:
        return loader.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:
        if "trust_remote_code" in str(error):
            advice = "It runs code of its own; if you trust that code, set trust_remote_code: true."
        else:
            advice = f"Give a hub name, a folder that holds a tokenizer, or {BYTES!r}. transformers says: {error}"
        raise ValueError(f"The tokenizer {name!r} cannot be loaded. {advice}") from error


def _read_facts(options: SourceOptions, cache: Path) -> TokenizerFacts:
    tokenizer = _load_tokenizer(options.tokenizer, options.trust_remote_code)
    templates, described = tokenizer.chat_template, {}
    if not isinstance(options.image_tokens, int) and _has_processor(options.tokenizer):
        try:
            processor = load_processor(options.tokenizer, options.trust_remote_code, options.processor_args)
            if hasattr(processor, "image_processor") and hasattr(processor, "tokenizer"):
                tokenizer, templates = processor.tokenizer, processor.chat_template or templates
                described = describe_processor(processor)
        except ValueError as error:  # Rows without images can do without it.
            described = {"error": str(error)}
    vocabulary = tokenizer.get_vocab()
    if not set(vocabulary) - set(tokenizer.all_special_tokens):
        raise ValueError(f"The tokenizer {options.tokenizer!r} has no vocabulary; its folder lacks a tokenizer.json.")
    serialized = _serialized(tokenizer)
    start, end = _document_frame(tokenizer)
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    has_image_tokens = all(token in vocabulary for token in FIXED_IMAGE_TOKENS)
    facts = TokenizerFacts(
        backend="tokenizers" if serialized else "transformers",
        backend_digest=hashlib.sha256(serialized).hexdigest() if serialized else _own_digest(tokenizer, options, cache),
        vocab_size=max(len(tokenizer), max(vocabulary.values()) + 1),
        vocab_digest=vocabulary_digest(vocabulary),
        pad_token_id=next(n for n in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if n is not None),
        special_tokens=sorted({*tokenizer.all_special_tokens, *added}),
        named_tokens=dict(tokenizer.special_tokens_map),
        document_start=start,
        document_end=end,
        templates={"default": templates} if isinstance(templates, str) else dict(templates or {}),
        fixed_image_ids=[vocabulary[token] for token in FIXED_IMAGE_TOKENS] if has_image_tokens else [],
        processor=described,
    )
    if serialized and not backend_file(facts, cache).exists():
        _write(backend_file(facts, cache), serialized)
    return facts


def _serialized(tokenizer: Any) -> bytes | None:
    """The tokenizer as one file, unless its class has a say in how text is encoded."""
    standard = require("transformers", "A tokenizer").PreTrainedTokenizerFast
    methods = ("__call__", "_encode_plus", "_batch_encode_plus")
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


def _document_frame(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts around a text. A document always ends with an end token, where there is one."""
    bare, framed = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
    at = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), 0)
    end = framed[at + len(bare) :]
    return framed[:at], end or ([] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id])


def _has_processor(name: str) -> bool:
    for file in ("preprocessor_config.json", "processor_config.json"):
        with contextlib.suppress(OSError):
            if require("transformers.utils", "A tokenizer").cached_file(name, file):
                return True
    return False


def _memo(options: SourceOptions, cache: Path) -> Path | None:
    files = _files_digest(options, cache)
    if files is None:
        return None
    try:
        versions = [metadata.version(package) for package in ("transformers", "tokenizers")]
    except metadata.PackageNotFoundError:
        return None
    settings = options.trust_remote_code, isinstance(options.image_tokens, int), options.processor_args
    return cache / "tokenizers" / f"facts-{digest_of([_FACTS_VERSION, files, versions, settings])}.json"


def _own_digest(tokenizer: Any, options: SourceOptions, cache: Path) -> str:
    """Of a tokenizer's own files. Its folder also holds the model's, and gains some when the model is first loaded."""
    own = {*tokenizer.vocab_files_names.values(), f"{type(tokenizer).__module__.rpartition('.')[2]}.py"}
    return _files_digest(options, cache, lambda name: name in own or bool(_TOKENIZER_FILES.search(name))) or ""


def _files_digest(options: SourceOptions, cache: Path, wanted: Callable[[str], bool] = bool) -> str | None:
    folder = _folder_of(options.tokenizer)
    if folder is None:
        return None
    files = [
        path
        for path in sorted([*folder.glob("*"), *folder.glob("additional_chat_templates/*")])
        if wanted(path.name) and path.suffix not in _NOT_TOKENIZER_FILES
        if path.is_file() and path.stat().st_size < _LARGEST_TOKENIZER_FILE
    ]
    paths = [str(path.absolute()) for path in files]
    digests = file_digests(paths, cache / "digests" / digest_of(paths))
    return digest_of([[path.name for path in files], digests.tobytes().hex()])


def _folder_of(name: str) -> Path | None:
    """Where a tokenizer's files lie on this machine, if anywhere."""
    if Path(name).is_dir():
        return Path(name)
    try:
        from huggingface_hub.constants import HF_HUB_CACHE

        repository = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        return repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
    except (ImportError, OSError):
        return None


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as file:
        file.write(content)
