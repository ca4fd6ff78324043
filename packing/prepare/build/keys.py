"""A source with its options, and the two keys that they give.

The identity says which inputs a store was made from. Checkpoints hold it, so it keeps the first release's bytes.
The cache key adds all else that could change a store, the versions of our own code included.
"""

import dataclasses
from pathlib import Path
from typing import Any

from packing.core.digests import digest_of
from packing.prepare.build import results
from packing.prepare.formats.options import FORMATS_VERSION, convert_key
from packing.prepare.options import SourceOptions, chosen_templates, load_pipeline, reading_options
from packing.prepare.readers import open_source
from packing.prepare.store.image_paths import ImagePaths
from packing.prepare.store.manifest import FORMAT
from packing.prepare.tokenize.keys import encoding_key, tokenizer_key
from packing.prepare.tokenize.pretrained import tokenizer_facts
from packing.prepare.tokenize.vision import fixed_token_count, image_token_ids

_FIRST_VERSIONS = 1, 1, 1
# Released options that other parts of the identity cover, or that change no stored sample.
_COVERED = {"tokenizer", "chat_template", "template_args", "processor_args", "ops", "loss", "on_error", "image_tokens"}
_COVERED |= {"trust_remote_code", "ops_folder", "layout", "image_size"}
_SERVING = ("tokenizer", "layout", "image_size", "check_images")


class KeyedSource:
    def __init__(self, given: Any, options: SourceOptions, cache: Path, name: str | None = None) -> None:
        self.options, self.cache = options, cache
        self.rows = open_source(given, reading_options(options), cache)
        self.name = name or self.rows.name
        self.pipeline = load_pipeline(options)
        if self.rows.holds_tokens and (self.pipeline or options.keep):
            raise ValueError(
                f"{self.rows.files[0]} holds tokens, and no rows to work on; give it no `ops`, `convert` or `keep`."
            )
        self.image_paths = ImagePaths(self.rows.files, self.rows.image_root)
        facts = tokenizer_facts(options, cache)
        self.facts = dataclasses.replace(facts, templates=chosen_templates(options, facts.templates))
        self._image_tokens = fixed_token_count(options.image_tokens, self.facts)
        ops = self.pipeline.key if self.pipeline else None
        # The images join the identity later, as only reading the rows tells which they are.
        self.identity = {
            "data": self.rows.identity(),
            "tokenizer": tokenizer_key(options, self.facts),
            "options": self._options_digest("samples"),
            "ops": digest_of(ops and ops | {"version": 1}),
        }
        versions = FORMAT.version, results.VERSION, FORMATS_VERSION, encoding_key(options, self.facts)
        # What is done to each row. Sources that agree in it share their shards' results.
        self.treatment = digest_of([versions, self._options_digest("samples", "warnings"), ops])
        self.cache_key = digest_of([self.rows.key(), self.identity, self.treatment])

    def serving(self) -> dict[str, Any]:
        rows, settings = self.rows, {name: getattr(self.options, name) for name in _SERVING}
        where = {"name": self.name, "files": rows.files, "image_root": rows.image_root, "about": rows.about()}
        return where | settings | {"warnings": rows.warnings} | rows.serving()

    def tokenizer_entry(self) -> dict[str, Any]:
        options, facts = self.options, self.facts
        entry = {name: getattr(facts, name) for name in ("backend", "vocab_size", "vocab_digest", "pad_token_id")}
        return entry | {
            "image_token_ids": image_token_ids(options.image_tokens, facts),
            "processor": None if self._image_tokens else {"arguments": options.processor_args},
        }

    def _options_digest(self, *changing: str) -> str:
        """An option counts where it is not at its default, unless its field's `changes` says that it need not."""
        options = self.options
        given = {
            each.name: getattr(options, each.name)
            for each in dataclasses.fields(options)
            if each.name not in _COVERED and each.metadata.get("changes", "samples") in changing
            if getattr(options, each.name) != each.default
        }
        given |= {"image_root": bool(options.image_root)} | convert_key(options)
        return digest_of([_FIRST_VERSIONS, given, options.loss, options.on_error, self._image_tokens])
