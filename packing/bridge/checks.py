"""What can be known at set-up about whether a split's packs suit the model."""

from collections.abc import Mapping

import numpy as np

from packing.bridge.run import Run
from packing.bridge.splits import Split
from packing.collate.placement import round_up
from packing.loader.bridge_workers import SAME_VOCABULARY
from packing.plan import chunks
from packing.pretrained.tokenizers import vocabulary_digest
from packing.store.token_store import TokenStore


def check_width(split: Split, seq_length: int, align: int) -> None:
    plan, settings = split.plan, split.plan.settings
    fits = settings.max_length <= seq_length and settings.align % align == 0 and not plan.totals.extended
    # The packs of an earlier plan were made to its settings, and Bridge gets a tree's sequences one after the other.
    if fits and not (settings.continued_at or settings.share_prefixes):
        return
    for chunk in chunks(plan):
        widths = chunk.by_pack(round_up(chunk.draws.tokens.astype(np.int64), align))
        if (width := int(widths.max())) <= seq_length:
            continue
        pack = chunk.start + int(widths.argmax())
        padded = f" once each sample is padded to a multiple of {align}" if align > 1 else ""
        if settings.share_prefixes:
            fix = "Megatron's attention cannot share prefixes; plan without share_prefixes"
        elif plan.totals.extended and len(plan[pack]) == 1:
            source, index = plan[pack][0]
            name = plan.provenance.sources[source].name or source
            fix = f'It is sample {index} of source {name!r}; plan with oversize_policy "drop"'
        else:
            fix = (
                f"It was planned for max_length {settings.max_length} and align {settings.align}; "
                f"build the plan again with max_length {seq_length} and align {align}"
            )
        raise ValueError(
            f"pack {pack} of the {split.name} plan takes {width:,} positions{padded}, "
            f"more than seq_length={seq_length}. {fix}, or raise seq_length."
        )


def check_positions(split: Split, most: int) -> None:
    """Positions restart at each sample, so only a sample has to fit, and a pack may be wider."""
    longest = max(int(chunk.draws.tokens.max()) for chunk in chunks(split.plan))
    if longest > most:
        raise ValueError(
            f"the {split.name} data has a sample of {longest:,} tokens, and the model was made for {most:,} positions. "
            f"Give seq_length={most}, or max_positions={longest} to extend its context on purpose."
        )


def check_vocabulary(split: Split, run: Run) -> None:
    """The run's tokenizer may have added tokens after the data's. Without its vocabulary only sizes are compared."""
    for store in {(store.vocab_digest, store.vocab_size): store for store in split.stores}.values():
        if run.vocab_size is not None and store.vocab_size > run.vocab_size:
            problem = f"it has {store.vocab_size:,} tokens, and the run only {run.vocab_size:,}"
        elif run.vocabulary is not None and store.vocab_digest is not None and not _starts_like(run.vocabulary, store):
            problem = f"{run.vocabulary_of} gives its ids to other tokens"
        else:
            continue
        raise ValueError(
            f"the {split.name} data in {store.files[0]} has another vocabulary than the run (its tokenizer is "
            f"{store.tokenizer_name!r}): {problem}. {SAME_VOCABULARY}"
        )


def _starts_like(vocabulary: Mapping[str, int], store: TokenStore) -> bool:
    head = {token: number for token, number in vocabulary.items() if number < store.vocab_size}
    return store.vocab_digest in (vocabulary_digest(vocabulary), vocabulary_digest(head))
