"""A small store with some samples of another, for a continued run that needs only those."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from packing.core.digests import digest
from packing.core.files import atomic_folder
from packing.store.columns import IN_PARTS, KEPT, NESTINGS, Columns, Types
from packing.store.folder import SKIPPED, WATCHED
from packing.store.manifest import Key
from packing.store.token_store import TokenStore
from packing.store.writing import StoreWriter, write_part

_TOKENS_A_PART = 1 << 24


def subset(store: TokenStore, rows: np.ndarray, folder: Path) -> TokenStore:
    """A new store whose sample i is sample `np.unique(rows)[i]` of this one, with its origin and hashes."""
    rows = np.unique(rows).astype(np.int64)
    with atomic_folder(folder) as partial:
        _write(store, rows, store.key | {"rows": digest([store.fingerprint, store.content_digest], rows)}, partial)
    return TokenStore(folder, trust_remote_code=store.trust_remote_code)


def _write(store: TokenStore, rows: np.ndarray, key: Key, folder: Path) -> None:
    index, lengths = store.stored.entries, store.column("lengths")[rows]
    whole: Columns = {"sample": {"is_document": store.column("is_document"), "token_hash": store.token_hashes()}}
    for name, entry in index.items():
        if entry.per and entry.per not in IN_PARTS and entry.size:
            whole.setdefault(entry.per, {})[name] = store.stored.read(name)
    types: Types = {per: {name: each.dtype for name, each in named.items()} for per, named in whole.items()}
    types["token"] = dict.fromkeys(_kept_by_token(store), np.float32)
    if store.column("media")[rows].any():
        types |= {"image": {"image_digests": np.uint64}, "image_byte": {}}
    else:
        types.pop("image", None)
    highest = -1
    with StoreWriter(folder, types) as writer:
        for batch in np.split(rows, np.flatnonzero(np.diff(np.cumsum(lengths) // _TOKENS_A_PART)) + 1):
            columns = _columns_of(store, whole, batch)
            highest = max(highest, int(columns["token"]["tokens"].max()))
            writer.add(columns)
            writer.add_part(*write_part([columns]))
        for name in SKIPPED, WATCHED:
            writer.write(name, b"")
        for name in store.manifest.files.keys() - {SKIPPED, WATCHED, store.manifest.index.name}:
            writer.link(name, store.side_file(name))
        content = writer.content_digest()
        written, files = writer.finish()
    replace(
        store.manifest,
        key=key,
        made_from=None,
        content_digest=content,
        rows_read=len(rows),
        skipped=0,
        without_loss=int((store.supervised[rows] == 0).sum()),
        file_samples=np.bincount(store.column("files")[rows], minlength=len(store.files)).tolist(),
        max_token_id=highest,
        warnings=[],
        ops_report=None,
        index=written,
        parts=writer.parts,
        files=dict(sorted(files.items())),
    ).write(folder)


def _kept_by_token(store: TokenStore) -> list[str]:
    return [name for name, entry in store.stored.part_entries.items() if name.startswith(KEPT) and entry.per == "token"]


def _columns_of(store: TokenStore, whole: Columns, rows: np.ndarray) -> Columns:
    stored, numbers = store.stored, rows.tolist()
    columns: Columns = {"sample": {name: each[rows] for name, each in whole["sample"].items()}}
    for per in "sequence", "image":
        _, counts, offsets = NESTINGS[per]
        firsts = stored.read(offsets) if offsets in stored.entries else np.zeros(len(store) + 1, np.int64)
        chosen = np.concatenate([np.arange(firsts[row], firsts[row + 1]) for row in numbers])
        columns["sample"].setdefault(counts, firsts[rows + 1] - firsts[rows])
        columns[per] = {name: each[chosen] for name, each in whole.get(per, {}).items()}
    ids, masks = zip(*map(store.tokens, numbers), strict=True)
    columns["token"] = {"tokens": np.concatenate(ids), "loss": np.concatenate(masks)}
    for name in _kept_by_token(store):
        columns["token"][name] = np.concatenate([stored.entries_of(name, "token", row) for row in numbers])
    references = [each for row in numbers for each in store.references(row)]
    columns["image"].setdefault("image_digests", np.zeros(0, np.uint64))
    columns["image"]["image_sizes"] = np.array([len(each) for each in references], np.int64)
    columns["image_byte"] = {"image_data": np.frombuffer(b"".join(references), np.uint8)}
    return columns
