"""Checks that the data's token ids mean to a model what they meant to the tokenizer that made them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from packing.prepare.tokenize.loading import load_tokenizer, model_file
from packing.prepare.tokenize.tokenizer import BYTES, TOKENIZER_FILE, vocabulary_digest
from packing.store.token_store import TokenStore
from packing.store.views import StoreView, store_of
from packing.train import models

# A model without a tokenizer of its own and with no more embeddings than this may have been trained on `bytes`.
_MOST_BYTE_EMBEDDINGS = 1024


def check_vocabulary(model: Any, datasets: Iterable[Any]) -> None:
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
