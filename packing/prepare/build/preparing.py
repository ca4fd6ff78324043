"""Finding a source's token store in the cache, or building it."""

import contextlib
import logging
import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

from packing.core.cache import cache_folder, note_use, writing_to_cache
from packing.core.checks import check_whole
from packing.core.digests import digest_of
from packing.core.files import locked, remove
from packing.core.folders import MANIFEST, touched_since_saved
from packing.core.machine import usable_cores
from packing.core.paths import parent
from packing.core.remote import sizes_under
from packing.prepare.build.image_check import ImageCheck
from packing.prepare.build.keys import Fingerprinter, KeyedSource, digests_by_threads
from packing.prepare.build.row_limit import RowLimit, with_enough_rows
from packing.prepare.options import SourceOptions
from packing.prepare.tokenize.engine import EngineMismatch
from packing.store.folder import STORES
from packing.store.manifest import Key
from packing.store.token_store import TokenStore, open_store

logger = logging.getLogger("packplan")

_MOST_BUILDS = 3
_ALWAYS_CHECKED_BYTES = 1 << 20


class _How(NamedTuple):
    workers: int
    ray: bool | str
    parts_at: str | None
    check: bool


def prepare_source(
    paths: object,
    options: SourceOptions | None = None,
    *,
    cache_dir: str | os.PathLike[str] | None = None,
    num_workers: int | None = None,
    name: str | None = None,
    ray: bool | str = False,
    check: bool = False,
    parts_at: str | None = None,
    limit: RowLimit | None = None,
) -> TokenStore:
    """The token store of these files, URLs or rows, tokenizing what the cache does not have.

    Any number of processes and ranks may call this at once on a shared `cache_dir`: they share the work, and
    none depends on another. `num_workers` counts this process, and is by default its share of the cores.
    `ray` is True or a cluster's address, to tokenize there. `check` reads a cached store through, and builds it
    again if it is damaged; without it, that is done only for a store that is small or has been written to.
    With `ray`, `parts_at` is the URL of a folder into which the nodes write the tokens, which then stay there.
    With a `limit`, the rows that it would never choose are listed with no tokens.
    """
    workers = _share_of_cores() if num_workers is None else max(check_whole("num_workers", num_workers, 0, 4096), 1)
    cache, options = cache_folder(cache_dir), options or SourceOptions()
    find = partial(_found_or_built, how=_How(workers, ray, parts_at if ray else None, check))
    fingerprinter: Fingerprinter = digests_by_threads
    if ray:
        from packing.prepare.build.on_ray import digests_on_ray

        fingerprinter = partial(digests_on_ray, address=ray)
    with writing_to_cache(cache):
        source, store = KeyedSource(paths, options, cache, name, fingerprinter), None
        if limit and not source.rows.holds_tokens:
            find = partial(with_enough_rows, limit=limit, find=find)
        engine_failed = cache / "digests" / f"{source.cache_key}.engine-failed"
        if not engine_failed.exists():
            try:
                store = find(source)
            except EngineMismatch as error:
                logger.warning("%s Tokenizing it all again with transformers.", error)
                engine_failed.parent.mkdir(exist_ok=True)
                engine_failed.touch()
        if store is None:
            store = find(KeyedSource(paths, options.changed(fast_tokenizer=False), cache, name, fingerprinter))
    _check_layout(store, source.name)
    return store


def _check_layout(store: TokenStore, name: str) -> None:
    if store.layout == "pack_samples" and store.images.any():
        if store.manifest.embeds_images:
            raise ValueError(
                f"The rows of {name!r} hold their images, but the layout 'pack_samples' needs image files."
            )
        if store.manifest.tokenizer.processor:
            raise ValueError("The layout 'pack_samples' needs a fixed number of image_tokens, such as 169.")


def _found_or_built(source: KeyedSource, how: _How) -> TokenStore:
    key, built = digest_of([source.cache_key, how.parts_at]), list[Path]()
    while len(built) <= _MOST_BUILDS:
        folder = source.cache / STORES / key[:32]
        if (store := _sound_store(source, folder, how.check and folder not in built)) is None:
            _build(source, folder, how)
            built.append(folder)
            continue
        how_many = "none" if built[-1:] == [folder] else source.options.check_images  # The build has just looked.
        images = ImageCheck(folder, source.image_paths, source.cache).digest(how_many)
        if images == store.key["images"]:
            note_use(folder)
            return store
        # The same rows with other images. That store may be in use, so this one gets a folder of its own.
        key = digest_of([key, images])
    raise ValueError(f"The images of the source {source.name!r} keep changing; start again once they are at rest.")


def current_key(
    paths: object, options: SourceOptions, *, store: TokenStore, cache_dir: str | os.PathLike[str] | None = None
) -> Key:
    """The key that these files and options give now, to compare with `store.key`.

    Nothing is tokenized. The images that are looked at are those which the rows of `store` name.
    """
    source = KeyedSource(paths, options, cache_folder(cache_dir))
    key = source.key_beside(store.key)
    if len(source.rows.files) == len(store.files):
        key["images"] = ImageCheck(store.folder, source.image_paths, source.cache).digest()
    return key


def _share_of_cores() -> int:
    ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_NTASKS_PER_NODE") or ""
    return max(usable_cores() // max(int(ranks), 1), 1) if ranks.isdecimal() else usable_cores()


def _sound_store(source: KeyedSource, folder: Path, check: bool) -> TokenStore | None:
    try:
        store = open_store(str(folder), source.serving(), source.options.trust_remote_code)
        is_touched = any(touched_since_saved(file) for file in folder.iterdir())
    except (ValueError, FileNotFoundError):
        return None
    stored = store.stored
    if check or is_touched:
        if stored.problems(elsewhere_too=False):
            return None
    elif not stored.elsewhere and store.manifest.bytes < _ALWAYS_CHECKED_BYTES and not stored.columns_are_sound():
        return None
    listings = {place: sizes_under(place) for place in {parent(file.url) for file in stored.elsewhere.values()}}
    if any(listings[parent(file.url)].get(name) != file.size for name, file in stored.elsewhere.items()):
        return None
    if is_touched:  # By a copy, say. It need not be read through at every start.
        with contextlib.suppress(OSError):
            os.utime(folder / MANIFEST)
    return store


def _build(source: KeyedSource, folder: Path, how: _How) -> None:
    from packing.prepare.build.building import Builders, build_store
    from packing.prepare.build.on_ray import cores_of, run_on_ray
    from packing.prepare.build.workers import run_here

    if is_damaged := folder.exists():
        with locked(folder.with_suffix(".lock")):
            if _sound_store(source, folder, how.check):  # Another rank has mended it.
                return
            logger.warning("The token store %s is damaged, and will be built again.", folder)
            remove(folder)
    execute = partial(run_on_ray, address=how.ray) if how.ray else partial(run_here, workers=how.workers)
    workers = cores_of(how.ray) if how.ray else how.workers
    builders = Builders(execute=execute, workers=workers, share_cache=not how.ray, parts_at=how.parts_at)
    build_store(source, folder, builders, check=how.check or is_damaged)
