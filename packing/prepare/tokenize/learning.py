"""The facts of a Hugging Face tokenizer and its processor, learnt once from their files and then remembered."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import re
from collections.abc import Callable
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from packing.core.digests import digest_of, shared_digest
from packing.core.files import atomic_file
from packing.core.stamps import file_digests
from packing.prepare.options import SourceOptions
from packing.pretrained.facts import TokenizerFacts, bytes_facts
from packing.pretrained.loading import (
    PROCESSOR_FILE,
    clip_tokens,
    describe_processor,
    load_processor,
    load_tokenizer,
    model_file,
    repeated_ids,
    serialized,
    zipped_processor,
)
from packing.pretrained.tokenizers import BYTES, FIXED_IMAGE_TOKENS, TOKENIZER_FILE, vocabulary_digest

logger = logging.getLogger("packplan")

_FACTS_VERSION = 3
_NOT_TOKENIZER_FILES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".gguf", ".onnx", ".h5", ".msgpack"}
_TOKENIZER_FILES = re.compile(r"tokeniz|tiktoken|vocab|merges|_tokens|\.model$")
_LARGEST_TOKENIZER_FILE = 256 << 20
_TORCHVISION = "This model's processor needs torchvision: install the release of it that matches your torch. "


def tokenizer_facts(options: SourceOptions, cache: Path) -> TokenizerFacts:
    """Imports transformers only for files that it has not read before."""
    if options.tokenizer == BYTES:
        return bytes_facts()
    before = _memo(options, cache)
    if before is not None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            facts = TokenizerFacts(**json.loads(before.read_bytes()))
            if all(file.exists() for file in tokenizer_files(facts, cache).values()):
                return facts
    facts = _read_facts(options, cache)
    after = _memo(options, cache)  # Loading may have downloaded files.
    if after and "error" not in facts.processor and (after == before or not Path(options.tokenizer).is_dir()):
        with contextlib.suppress(OSError):
            _write(after, json.dumps(dataclasses.asdict(facts)).encode())
    return facts


def backend_file(facts: TokenizerFacts, cache: Path) -> Path:
    return cache / "tokenizers" / f"{facts.backend_digest}.json"


def tokenizer_files(facts: TokenizerFacts, cache: Path) -> dict[str, Path]:
    """The files that travel with a store, by their names there."""
    files = {TOKENIZER_FILE: backend_file(facts, cache)} if facts.backend == "tokenizers" else {}
    return files | ({PROCESSOR_FILE: cache / "tokenizers" / facts.processor_file} if facts.processor_file else {})


def check_tokenizer_files(facts: TokenizerFacts, cache: Path) -> None:
    """Each is named after its digest. Stores link to them, so an edit in a built folder can reach the cache."""
    for file in tokenizer_files(facts, cache).values():
        if shared_digest(file).hex() != file.stem:
            file.unlink(missing_ok=True)
            raise ValueError(f"The cache's copy of the tokenizer, {file}, was altered and is now removed; start again.")


def _read_facts(options: SourceOptions, cache: Path) -> TokenizerFacts:
    tokenizer = load_tokenizer(options.tokenizer, options.trust_remote_code)
    templates, described = tokenizer.chat_template, {}
    if not isinstance(options.image_tokens, int) and _has_processor(options.tokenizer):
        try:
            processor = load_processor(options.tokenizer, options.trust_remote_code, options.processor_args)
            if hasattr(processor, "tokenizer") and (hasattr(processor, "image_processor") or clip_tokens(processor)):
                tokenizer, templates = processor.tokenizer, processor.chat_template or templates
                described = _processor_facts(processor, options, cache)
        except ValueError as error:  # Rows without images can do without it.
            described = {
                "processor": {"error": str(error)},
                "processor_advice": _TORCHVISION * _lacks_torchvision(error),
            }
    vocabulary = tokenizer.get_vocab()
    if not set(vocabulary) - set(tokenizer.all_special_tokens):
        raise ValueError(f"The tokenizer {options.tokenizer!r} has no vocabulary; its folder lacks a tokenizer.json.")
    content = serialized(tokenizer)
    start, end = _document_frame(tokenizer)
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    has_image_tokens = all(token in vocabulary for token in FIXED_IMAGE_TOKENS)
    facts = TokenizerFacts(
        backend="tokenizers" if content else "transformers",
        backend_digest=hashlib.sha256(content).hexdigest() if content else _own_digest(tokenizer, options, cache),
        vocab_size=max(len(tokenizer), max(vocabulary.values()) + 1),
        vocab_digest=vocabulary_digest(vocabulary),
        pad_token_id=next(n for n in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if n is not None),
        special_tokens=sorted({*tokenizer.all_special_tokens, *added}),
        named_tokens=dict(tokenizer.special_tokens_map),
        document_start=start,
        document_end=end,
        templates={"default": templates} if isinstance(templates, str) else dict(templates or {}),
        fixed_image_ids=[vocabulary[token] for token in FIXED_IMAGE_TOKENS] if has_image_tokens else [],
        stop_tokens=_stop_tokens(tokenizer, options.tokenizer),
        sanitized_tokens=_sanitized_tokens(tokenizer),
        **described,
    )
    if content and not backend_file(facts, cache).exists():
        _write(backend_file(facts, cache), content)
    return facts


def _stop_tokens(tokenizer: Any, name: str) -> list[str]:
    """The tokenizer's end token, and those at which `generate` stops."""
    file = model_file(name, "generation_config.json")
    try:
        listed = json.loads(file.read_bytes()).get("eos_token_id") if file else None
    except (ValueError, AttributeError):
        raise ValueError(f"{file} is not a JSON object; mend it or remove it.") from None
    ids = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    known = [number for number in ids if isinstance(number, int) and 0 <= number < len(tokenizer)]
    return list(dict.fromkeys(filter(None, (tokenizer.decode([number]) for number in known))))


def _sanitized_tokens(tokenizer: Any) -> list[str]:
    if not getattr(tokenizer, "sanitize_control_tokens", False):
        return []
    added, listed = tokenizer.added_tokens_decoder.values(), tokenizer.chat_control_tokens or ()
    return sorted(token.content for token in added if token.special or token.content.strip() or token.content in listed)


def _processor_facts(processor: Any, options: SourceOptions, cache: Path) -> dict[str, Any]:
    described, facts = describe_processor(processor), {}
    if content := zipped_processor(processor, options.trust_remote_code, options.processor_args):
        facts["processor_file"] = f"{hashlib.sha256(content).hexdigest()}.zip"
        _write(cache / "tokenizers" / facts["processor_file"], content)
    else:
        logger.warning("The processor of %r cannot be saved, so its stores will load it by name.", options.tokenizer)
    # Gemma 3's placeholder stays in the text, where it only announces the image.
    filled = [number for number in described["token_ids"] if number in repeated_ids(processor)]
    return facts | {
        "processor": described,
        "image_ids": filled or described["token_ids"],
        "clip_tokens": clip_tokens(processor),
    }


def _document_frame(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts around a text. A document always ends with an end token, where there is one."""
    bare, framed = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
    at = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), 0)
    end = framed[at + len(bare) :]
    return framed[:at], end or ([] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id])


def _lacks_torchvision(error: Exception) -> bool:
    """An older transformers does not recognise a processor whose only class needs torchvision."""
    signs = "torchvision", "unrecognized image processor"
    return any(sign in str(error).lower() for sign in signs) and find_spec("torchvision") is None


def _has_processor(name: str) -> bool:
    return any(model_file(name, file) for file in ("preprocessor_config.json", "processor_config.json"))


def _memo(options: SourceOptions, cache: Path) -> Path | None:
    files = _files_digest(options, cache)
    if files is None:
        return None
    try:
        versions = _versions()
    except metadata.PackageNotFoundError:
        return None
    settings = options.trust_remote_code, isinstance(options.image_tokens, int), options.processor_args
    return cache / "tokenizers" / f"facts-{digest_of([_FACTS_VERSION, files, versions, settings])}.json"


@functools.cache
def _versions() -> list[str]:
    return [metadata.version(package) for package in ("transformers", "tokenizers")]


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
