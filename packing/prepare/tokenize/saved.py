"""Copies of tokenizers and processors, which stay as they were when the model's folder changes or moves."""

import contextlib
import io
import json
import shutil
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packing.core.digests import digest_of, file_digest
from packing.prepare.tokenize.loading import describe_processor, load_processor, load_tokenizer, model_file, serialized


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
