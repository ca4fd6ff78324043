"""What every start says about a store, so that a cached one hides nothing."""

import warnings

from packing.core.progress import printable
from packing.prepare.store.manifest import SKIPPED, read_manifest
from packing.prepare.store.token_store import TokenStore


def review(store: TokenStore, name: str) -> None:
    """Refuses what cannot be served, and warns of the rest."""
    if store.layout == "pack_samples" and store.images.any():
        manifest = read_manifest(store.folder)
        if manifest["embeds_images"]:
            raise ValueError(
                f"The rows of {name!r} hold their images, but the layout 'pack_samples' needs image files."
            )
        if manifest["tokenizer"]["processor"]:
            raise ValueError("The layout 'pack_samples' needs a fixed number of image_tokens, such as 169.")
    messages = list(store.file_warnings)
    if store.skipped:
        first, listing = next(store.skipped_rows()), store.folder / SKIPPED
        messages.append(f"{name}: skipped {_rows(store.skipped)}, listed in {listing}. The first: {first}")
    if store.without_loss:
        file, line = store.origin(int(store.supervised.argmin()))
        messages.append(
            f"{name}: nothing to learn from in {_rows(store.without_loss)}. The first: {file}, line {line}."
        )
    for note in store.warnings:
        where = f"The first: {note['file']}, line {note['line']}."
        messages.append(f"{name}: in {_rows(note['rows'])}, {note['message']}. {where}")
    for message in messages:
        warnings.warn(printable(message), stacklevel=3)


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
