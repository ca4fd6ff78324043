"""What the tokenizer and its options add to a store's keys."""

import dataclasses
from typing import Any

from packing.core.digests import digest_of
from packing.prepare.options import SourceOptions
from packing.prepare.tokenize.tokenizer import ENCODING_VERSION, TokenizerFacts

# These follow from the others, or depend on the libraries that are installed.
_INCIDENTAL = {"sanitized_tokens", "image_ids", "processor_file", "processor_advice"}


def tokenizer_inputs(options: SourceOptions, facts: TokenizerFacts) -> dict[str, Any]:
    """Part of a store's fingerprint."""
    own = {name: value for name, value in vars(facts).items() if name not in _INCIDENTAL}
    return own | {"template_args": options.template_args, "processor_args": options.processor_args}


def encoding_key(options: SourceOptions, facts: TokenizerFacts) -> str:
    """Part of a cache's key. Who turns the engine off does not want what it has made."""
    settings = options.template_args, options.processor_args, options.fast_tokenizer
    return digest_of([ENCODING_VERSION, dataclasses.asdict(facts), settings])
