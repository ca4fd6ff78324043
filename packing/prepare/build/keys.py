"""A source with its options, and the two keys that they give.

The identity says which inputs a store was made from.
The cache key adds all else that could change a store, the versions of our own code included.
"""

import copy
import dataclasses
import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from packing import migrate
from packing.core.digests import digest_of
from packing.core.folders import Json
from packing.core.machine import usable_cores
from packing.core.paths import is_url
from packing.media.files import MediaPaths
from packing.media.placeholders import fixed_token_count, image_token_ids, processor_settings
from packing.prepare.build import results
from packing.prepare.formats.options import FORMATS_VERSION, convert_key
from packing.prepare.options import SourceOptions, chosen_templates, load_pipeline, reading_options
from packing.prepare.readers import RowSource, open_source
from packing.prepare.readers.source import Section
from packing.prepare.tokenize import ENCODING_VERSION
from packing.prepare.tokenize.learning import tokenizer_facts
from packing.pretrained.facts import TokenizerFacts
from packing.store.manifest import FORMAT, Key, Serving, TokenizerEntry

# These follow from the others, or depend on the libraries that are installed.
_INCIDENTAL = {"sanitized_tokens", "image_ids", "clip_tokens", "processor_file", "processor_advice"}


def tokenizer_inputs(options: SourceOptions, facts: TokenizerFacts) -> Json:
    """Part of a store's fingerprint."""
    own = {name: value for name, value in vars(facts).items() if name not in _INCIDENTAL}
    return own | {"template_args": options.template_args, "processor_args": options.processor_args}


def encoding_key(options: SourceOptions, facts: TokenizerFacts) -> str:
    """Part of a cache's key. Who turns the engine off does not want what it has made."""
    settings = options.template_args, options.processor_args, options.fast_tokenizer
    return digest_of([ENCODING_VERSION, dataclasses.asdict(facts), settings])


# Options that other parts of the identity cover, or that change no stored sample.
_COVERED = {"tokenizer", "chat_template", "template_args", "processor_args", "ops", "ops_folder"}
_COVERED |= {"trust_remote_code", "layout", "image_size", "fast_tokenizer", "check_images"}
_CHANGING_WARNINGS = {"ignore"}


class Chosen(NamedTuple):
    """The rows to tokenize: those whose ticket under this seed is below `share`."""

    seed: int
    share: float


# Gives the digests of each of these sections of a source.
Fingerprinter = Callable[[RowSource, list[Section]], Iterable[dict[str, str]]]


def digests_by_threads(rows: RowSource, sections: list[Section]) -> Iterable[dict[str, str]]:
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(rows.digests, sections))


class KeyedSource:
    chosen: Chosen | None = None

    def __init__(
        self,
        given: object,
        options: SourceOptions,
        cache: Path,
        name: str | None = None,
        fingerprinter: Fingerprinter = digests_by_threads,
    ) -> None:
        self.options, self.cache = options, cache
        self.rows = open_source(given, reading_options(options), cache)
        self.name = name or self.rows.name
        self.pipeline = load_pipeline(options)
        if self.rows.holds_tokens and (self.pipeline or options.keep):
            raise ValueError(
                f"{self.rows.files[0]} holds tokens, and no rows to work on; give it no `ops`, `convert` or `keep`."
            )
        self.image_paths = MediaPaths(self.rows.files, self.rows.image_root)
        facts = tokenizer_facts(options, cache)
        self.facts = dataclasses.replace(facts, templates=chosen_templates(options, facts.templates))
        self._image_tokens = fixed_token_count(options.image_tokens, self.facts)
        ops = self.pipeline.key if self.pipeline else None
        self._inputs = {
            "tokenizer": tokenizer_inputs(options, self.facts),
            "options": self._given_options(but=_COVERED | _CHANGING_WARNINGS),
            "ops": ops and ops["ops"],
        }
        if local := [section for section in self.rows.sections() if not all(map(is_url, section.files))]:
            for digests in fingerprinter(self.rows, local):  # A remote file goes by its store's own checksum.
                self.rows.adopt(digests)
        # The images join the identity later, as only reading the rows tells which they are.
        self.identity = {"data": self.rows.identity()} | {part: digest_of(of) for part, of in self._inputs.items()}
        versions = FORMAT.version, results.VERSION, FORMATS_VERSION, encoding_key(options, self.facts)
        # What is done to each row. Sources that agree in it share their shards' results, which list the refused rows.
        self.treatment = digest_of([versions, self._given_options(but=_COVERED) | {"on_error": None}, ops])
        self.cache_key = digest_of([self.rows.key(), self.identity, self.treatment])

    def of_some_rows(self, chosen: Chosen) -> "KeyedSource":
        """Its store has the same fingerprint, as it has the same rows."""
        other = copy.copy(self)
        other.chosen = chosen
        other.treatment, other.cache_key = digest_of([self.treatment, chosen]), digest_of([self.cache_key, chosen])
        return other

    def made_from(self) -> Json:
        """What the identity is made of. A store records it, so that it outlasts the way in which it is digested."""
        return {"files": self.rows.file_digests()} | json.loads(json.dumps(self._inputs, default=str))

    def key_beside(self, recorded: Key) -> Key:
        """A store's key, with those of its parts replaced that differ now. The images are not looked at."""
        then = migrate.key(recorded, self.identity, self.made_from(), self.rows.files)
        return recorded | {part: now for part, now in self.identity.items() if then[part] != now}

    def serving(self) -> Serving:
        rows, options = self.rows, self.options
        return Serving(
            name=self.name,
            files=rows.files,
            about=rows.about(),
            warnings=list(rows.warnings),
            tokenizer=options.tokenizer,
            layout=options.layout,
            image_root=rows.image_root,
            image_size=options.image_size,
            check_images=options.check_images,
            **rows.serving(),
        )

    def tokenizer_entry(self) -> TokenizerEntry:
        options, facts = self.options, self.facts
        return TokenizerEntry(
            backend=facts.backend,
            vocab_size=facts.vocab_size,
            vocab_digest=facts.vocab_digest,
            pad_token_id=facts.pad_token_id,
            image_token_ids=list(image_token_ids(options.image_tokens, facts)),
            processor=processor_settings(options, facts),
        )

    def _given_options(self, but: set[str]) -> Json:
        """An option counts where it is not at its default."""
        given = {name: value for name, value in self.options.not_at_default().items() if name not in but}
        resolved = {"image_root": bool(self.options.image_root), "image_tokens": self._image_tokens}
        return given | resolved | convert_key(self.options)
