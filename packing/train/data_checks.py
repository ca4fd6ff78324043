"""Checks on a run's data that need no forward pass: its token ids, its lengths, its collator and what is held out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from packing.core.digests import digest
from packing.pretrained.loading import load_tokenizer, model_file
from packing.pretrained.tokenizers import BYTES, TOKENIZER_FILE, vocabulary_digest
from packing.store.token_store import TokenStore
from packing.store.views import StoreView, store_of
from packing.train import models
from packing.train.probes import Packs, ids_of, length_of, sequences_at

# A model without a tokenizer of its own and with no more embeddings than this may have been trained on `bytes`.
_MOST_BYTE_EMBEDDINGS = 1024
_LIMIT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")
# Their factor may be given on top of the config's limit. That of other kinds of rope is always counted in it.
_STRETCHING = ("linear", "dynamic", "yarn")


def check_vocabulary(model: Any, datasets: Iterable[object]) -> None:
    """Only token stores know their tokenizer and their ids. The collator checks the ids of other samples."""
    sources = [source for dataset in datasets for source in getattr(dataset, "datasets", ())]
    stores = [store_of(source) for source in sources if isinstance(source, TokenStore | StoreView)]
    if models.is_pretrained(model):
        for store in {store.vocab_digest: store for store in stores if store.vocab_digest}.values():
            _check_tokenizer(model, store)
    for store in stores:
        whose = f"{store.files[0]}, from the tokenizer {store.tokenizer_name!r}," if store.vocab_digest else None
        check_id(store.max_token_id, models.embedding_count(model), models.name_of(model), whose or store.files[0])


def check_id(largest: int, embeddings: int, model_name: str, whose: str) -> None:
    if largest >= embeddings:
        raise ValueError(
            f"{whose} has the token id {largest:,}, and {model_name} has only {embeddings:,} embeddings. Use the "
            f"model's own tokenizer or, for added tokens, call model.resize_token_embeddings({largest + 1}) or more."
        )


def _check_tokenizer(model: Any, store: TokenStore) -> None:
    name, used = model.name_or_path, store.tokenizer_name
    if name == used and not Path(name).exists():  # One repository on the hub, so nothing need be fetched.
        return
    refusal = f"the data was tokenized with {used!r}, and {models.name_of(model)} was trained with another tokenizer"
    if (own := _tokenizer_in(name)) is None:
        if used == BYTES and models.embedding_count(model) > _MOST_BYTE_EMBEDDINGS:
            raise ValueError(
                f"{refusal}, to judge by its {models.embedding_count(model):,} embeddings. Give the recipe the model's "
                "`tokenizer` or, if it was trained on bytes, call model.resize_token_embeddings(512)."
            )
    elif difference := _difference(own, store):
        raise ValueError(
            f"{refusal}{difference}, so it would learn noise. Set `tokenizer: {name}` in the recipe, and build any "
            "folder again. To change a model's tokenizer on purpose, save the two in one folder and load that."
        )


def _difference(own: Any, store: TokenStore) -> str:
    """Either side may have added tokens that the other lacks, as a chat model has over its base."""
    vocabulary, added = own.get_vocab(), own.get_added_vocab()
    if store.vocab_digest == vocabulary_digest(vocabulary):
        return ""
    if (used := _vocabulary_of(store)) is None:
        return f" ({len(vocabulary):,} tokens, against the data's {store.vocab_size:,})"
    for token in sorted(vocabulary, key=vocabulary.get):
        if used.get(token) != vocabulary[token] and (token in used or token not in added):
            return f" ({token!r} is {vocabulary[token]:,} to the model, and {used.get(token, 'unknown')} in the data)"
    return ""


def _vocabulary_of(store: TokenStore) -> dict[str, int] | None:
    """From the store's own copy where it has one, or else a local folder. Nothing is fetched for this."""
    from tokenizers import Tokenizer

    if (file := store.folder / TOKENIZER_FILE).is_file() and file.stat().st_size:
        return Tokenizer.from_file(str(file)).get_vocab()
    tokenizer = _tokenizer_in(store.tokenizer_name) if Path(store.tokenizer_name).is_dir() else None
    return None if tokenizer is None else tokenizer.get_vocab()


def _tokenizer_in(name: str) -> Any:
    """None where there is none, as in many checkpoints, or where loading it would run a stranger's code."""
    if not any(model_file(name, file) for file in (TOKENIZER_FILE, "tokenizer_config.json", "tekken.json")):
        return None  # transformers would make an empty one up.
    try:
        return load_tokenizer(name, trust_remote_code=False)
    except ValueError:
        return None


@dataclass(frozen=True)
class Positions:
    """How many a model has. A pack may be longer, as each sequence counts from 0. Rotary ones can be extended."""

    limit: int
    model_name: str
    is_rotary: bool

    @classmethod
    def of(cls, model: Any) -> Self | None:
        """None for a model without a limit, such as Bloom or Mamba."""
        config = models.text_config(model)
        limit = next(filter(None, (getattr(config, name, None) for name in _LIMIT_NAMES)), 0)
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") in _STRETCHING:
            unscaled = rope.get("original_max_position_embeddings") or limit
            limit = max(limit, int(unscaled * (rope.get("factor") or 1)))
        return cls(limit, models.name_of(model), bool(rope)) if limit > 0 else None

    def check(self, length: int, whose: str) -> None:
        if length > self.limit:
            extend = f" To extend the model, load it with max_position_embeddings={length}." * self.is_rotary
            raise ValueError(
                f"{whose} has a sequence of {length:,} tokens, and {self.model_name} has only {self.limit:,} "
                f"positions. Plan with max_length={self.limit}, and with oversize_policy='drop' unless these are a "
                f"recipe's documents, which it splits.{extend}"
            )

    def check_dataset(self, dataset: Any) -> None:
        for pack in self._suspects(dataset):
            self.check(max(map(length_of, sequences_at(dataset, [pack]))), f"pack {pack:,}")

    def _suspects(self, dataset: Any) -> Iterator[int]:
        """The packs to look into, the worst first. A plan knows a group's length only as the sum of its sequences."""
        if (plan := getattr(dataset, "plan", None)) is None:
            yield from range(len(dataset) if isinstance(dataset, list) else 0)
        elif plan.settings.max_length > self.limit or plan.totals.extended:
            unsure = [number for number, source in enumerate(dataset.datasets) if not self._is_known_to_fit(source)]
            long = np.flatnonzero((plan.tokens > self.limit) & np.isin(plan.sources, unsure))
            packs = np.searchsorted(plan.offsets, long[np.argsort(-plan.tokens[long], kind="stable")], side="right")
            yield from dict.fromkeys((packs - 1).tolist())

    def _is_known_to_fit(self, source: object) -> bool:
        if not isinstance(source, TokenStore | StoreView):
            return False
        return store_of(source).column("sequence_lengths").max(initial=0) <= self.limit


def check_collator(collator: Any, dataset: Packs | None) -> None:
    """For one that the user gave a trainer."""
    name = getattr(collator, "__name__", type(collator).__name__)
    fix = "Leave data_collator out, or give a PackCollator for transformers."
    if not callable(collator):
        raise ValueError(f"data_collator, the third argument, is a {name}; give datasets as train_dataset=. {fix}")
    if dataset is None or not len(dataset):
        return
    pack = dataset[0]
    try:
        batch = collator([pack])
    except Exception as error:
        if type(collator).__module__.startswith("packing."):
            raise
        raise ValueError(
            f"data_collator {name} cannot collate packs, each of which is a list of samples "
            f"({type(error).__name__}: {error}). {fix}"
        ) from error
    if not (isinstance(batch, Mapping) and {"input_ids", "labels"} <= batch.keys()):
        raise ValueError(f"data_collator {name} gives no batch with 'input_ids' and 'labels'. {fix}")


def check_held_out(train: Packs | None, evaluated: Sequence[Packs]) -> None:
    """`from_recipe` gives the training split unless it is told otherwise."""
    trained = {source.fingerprint for source in train.plan.provenance.sources} if train is not None else set()
    for facts in (dataset.plan.provenance for dataset in evaluated if hasattr(dataset, "plan")):
        if facts.split == "train" and (same := [each.name for each in facts.sources if each.fingerprint in trained]):
            raise ValueError(
                f"eval_dataset is the training split, with the rows of {same[0]!r} that are trained on; open it with "
                'from_recipe(recipe, split="validation"). To measure the training data, call trainer.evaluate(dataset).'
            )


def evaluation_digest(evaluated: Sequence[Packs]) -> str:
    """Changes with the samples, and as far as can be told not with how they are packed."""

    def described(dataset: Packs) -> object:
        if (plan := getattr(dataset, "plan", None)) is None:
            return digest(None, *map(ids_of, sequences_at(dataset, list(range(len(dataset))))))
        contents = [source.content or source.fingerprint for source in plan.provenance.sources]
        return contents, plan.settings.source_sizes, plan.totals.tokens

    return digest([described(dataset) for dataset in evaluated if len(dataset)])
