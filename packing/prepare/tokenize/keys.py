"""What the tokenizer and its options add to a store's key."""

import dataclasses

from packing.core.digests import digest_of
from packing.prepare.options import SourceOptions
from packing.prepare.tokenize.tokenizer import TokenizerFacts


def tokenizer_key(options: SourceOptions, facts: TokenizerFacts) -> str:
    """Part of a store's fingerprint. Checkpoints hold it, so options at their defaults never change it."""
    return digest_of([dataclasses.asdict(facts), options.template_args, options.processor_args])


def encoding_key(options: SourceOptions, facts: TokenizerFacts) -> str:
    """Changes whenever the same rows might give other tokens or another mask, so that no older cache entry is used."""
    return digest_of([tokenizer_key(options, facts), 2])
