"""What the tokenizer and its options add to a store's keys."""

import dataclasses

from packing.core.digests import digest_of
from packing.prepare.options import SourceOptions
from packing.prepare.tokenize.tokenizer import ENCODING_VERSION, TokenizerFacts

_FINGERPRINTED_FACTS = 12


def tokenizer_key(options: SourceOptions, facts: TokenizerFacts) -> str:
    """Part of a store's fingerprint. Checkpoints hold it, so it covers only the facts that the first release knew."""
    known = {each.name: getattr(facts, each.name) for each in dataclasses.fields(facts)[:_FINGERPRINTED_FACTS]}
    return digest_of([known, options.template_args, options.processor_args])


def encoding_key(options: SourceOptions, facts: TokenizerFacts) -> str:
    """Part of a cache's key. Who turns the engine off does not want what it has made."""
    settings = options.template_args, options.processor_args, options.fast_tokenizer
    return digest_of([ENCODING_VERSION, dataclasses.asdict(facts), settings])
