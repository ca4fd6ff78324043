"""A source's files and options, and the key that they give its store."""

import dataclasses
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packing.core.digests import digest_of
from packing.core.stamps import file_digests, stamp_of
from packing.prepare.options import SourceOptions, chosen_templates, load_pipeline, reading_options
from packing.prepare.readers import READER_VERSION, find_files, is_megatron
from packing.prepare.store.image_paths import ImagePaths
from packing.prepare.store.manifest import VERSION
from packing.prepare.store.token_store import TokenStore, in_place_digest, in_place_stamps, watched_images
from packing.prepare.tokenize.keys import tokenizer_key
from packing.prepare.tokenize.pretrained import tokenizer_facts
from packing.prepare.tokenize.vision import fixed_token_count, image_token_ids

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

# Raise this whenever the same rows would give other tokens or another mask.
_ENCODING_VERSION = 1
_COMPRESSION = (".gz", ".gzip", ".zst", ".zstd")


class KeyedSource:
    def __init__(self, paths: Paths, options: SourceOptions, cache: Path) -> None:
        self.options, self.cache = options, cache
        self.files = find_files(paths)
        self.in_place = is_megatron(self.files)
        self.pipeline = load_pipeline(options)
        if self.in_place and self.pipeline:
            raise ValueError(f"{self.files[0]} holds tokens, which operators cannot read; give it no `ops`.")
        root = options.image_root and str(Path(options.image_root).expanduser().absolute())
        self.place = ImagePaths([str(file) for file in self.files], root)
        self.stamps = [stamp_of(file) for file in self.files]
        facts = tokenizer_facts(options, cache)
        self.facts = dataclasses.replace(facts, templates=chosen_templates(options, facts.templates))
        # The images join the key later, as only reading the rows tells which they are.
        self.key = {
            "data": self._data_digest(),
            "tokenizer": tokenizer_key(options, self.facts),
            "options": self._options_digest(),
            "ops": digest_of(self.pipeline.key if self.pipeline else None),
        }

    def images_digest(self, store: TokenStore) -> str:
        """Of the image files that the rows of `store` name, as they are now."""
        digests = file_digests(watched_images(store, self.place), self.images_memo())
        return hashlib.sha256(digests.tobytes()).hexdigest()

    def images_memo(self) -> Path:
        return self.cache / "digests" / digest_of([self.key["options"], dataclasses.asdict(self.place)])

    def serving(self) -> dict[str, Any]:
        settings = {name: getattr(self.options, name) for name in ("tokenizer", "layout", "image_size")}
        stamps = {"stamps": in_place_stamps(self.place.files)} if self.in_place else {}
        return dataclasses.asdict(self.place) | settings | stamps

    def tokenizer_entry(self) -> dict[str, Any]:
        options, facts = self.options, self.facts
        entry = {name: getattr(facts, name) for name in ("backend", "vocab_size", "vocab_digest", "pad_token_id")}
        fixed = fixed_token_count(options.image_tokens, facts)
        return entry | {
            "image_token_ids": image_token_ids(options.image_tokens, facts),
            "processor": None if fixed else {"arguments": options.processor_args},
        }

    def _data_digest(self) -> str:
        if self.in_place:
            return in_place_digest(self.place.files, self.cache)
        digests = file_digests(self.place.files, self.cache / "digests" / digest_of(self.place.files))
        # A file's ending has a say in how it is read; the rest of its name has none.
        endings = [
            (file.with_suffix("") if file.suffix in _COMPRESSION else file).suffix.lower() for file in self.files
        ]
        return digest_of([digests.tobytes().hex(), endings])

    def _options_digest(self) -> str:
        options = self.options
        reading = dataclasses.asdict(reading_options(options)) | {"image_root": bool(options.image_root)}
        given = {name: value for name, value in reading.items() if value is not None}
        versions = VERSION, READER_VERSION, _ENCODING_VERSION
        count = fixed_token_count(options.image_tokens, self.facts)
        return digest_of([versions, given, options.loss, options.on_error, count])
