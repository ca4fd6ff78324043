"""Finding a source's token store in the cache, or building it."""

import contextlib
import errno
import logging
import os
import shutil
import warnings
import zipfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from packing.core.cache import cache_folder
from packing.core.checks import check_whole
from packing.core.digests import digest_of
from packing.core.files import PARTIAL_SUFFIX
from packing.core.machine import usable_cores
from packing.core.progress import printable, progress_bar
from packing.core.stamps import remember
from packing.prepare.build.keys import KeyedSource, Paths
from packing.prepare.options import SourceOptions, reading_options
from packing.prepare.readers import plan_shards, read_shard
from packing.prepare.rows import Row
from packing.prepare.store.manifest import Manifest, new_folder, read_manifest, write_manifest
from packing.prepare.store.token_store import TokenStore, open_store
from packing.prepare.tokenize.pretrained import backend_file

logger = logging.getLogger("packplan")

_BUILDS_BEFORE_GIVING_UP = 3


def prepare_source(
    paths: Paths,
    options: SourceOptions | None = None,
    *,
    cache_dir: str | os.PathLike[str] | None = None,
    num_workers: int | None = None,
    name: str | None = None,
) -> TokenStore:
    """The token store of these files, tokenizing them unless the cache has it.

    Any number of processes and ranks may call this at once on a shared `cache_dir`: they share the work, and
    none depends on another. `num_workers` counts this process, and is by default its share of the cores.
    """
    workers = _share_of_cores() if num_workers is None else max(check_whole("num_workers", num_workers, 0, 4096), 1)
    source = KeyedSource(paths, options or SourceOptions(), cache_folder(cache_dir))
    name = name or source.files[0].name
    identity, builds = digest_of(source.key), 0
    while builds < _BUILDS_BEFORE_GIVING_UP:
        folder = source.cache / "stores" / identity[:32]
        if not _is_sound(folder):
            with _naming_a_full_disk(source.cache):
                _build(source, folder, workers, name)
            builds += 1
        store = open_store(str(folder), source.serving(), source.options.trust_remote_code)
        images = source.images_digest(store)
        if images == store.key["images"]:
            _review(store, name)
            return store
        # The same rows with other images. That store may be in use, so this one gets a folder of its own.
        identity = digest_of([identity, images])
    raise ValueError(f"The images of the source {name!r} keep changing; start again once they are at rest.")


def current_key(
    paths: Paths, options: SourceOptions, *, store: TokenStore, cache_dir: str | os.PathLike[str] | None = None
) -> dict[str, str]:
    """The key that these files and options give now, to compare with `store.key`.

    Nothing is tokenized. The images that are looked at are those which the rows of `store` name.
    """
    source = KeyedSource(paths, options, cache_folder(cache_dir))
    same_files = len(source.files) == len(store.files)
    return source.key | {"images": source.images_digest(store) if same_files else store.key["images"]}


def _share_of_cores() -> int:
    ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_NTASKS_PER_NODE") or ""
    return max(usable_cores() // max(int(ranks), 1), 1) if ranks.isdecimal() else usable_cores()


def _is_sound(folder: Path) -> bool:
    try:
        TokenStore(folder)
    except ValueError:
        return False
    return True


def _build(source: KeyedSource, folder: Path, workers: int, name: str) -> None:
    from filelock import FileLock

    from packing.prepare.build.merge import index_megatron

    work = source.cache / "building" / folder.name
    work.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(work.with_suffix(".lock"))
    with lock:
        if folder.exists() and not _is_sound(folder):
            logger.warning("The token store %s is damaged, and will be built again.", folder)
            shutil.rmtree(folder)
        if folder.exists():
            return
        work.mkdir(exist_ok=True)
        if source.in_place:
            with new_folder(folder, beside=work) as partial:
                _write_manifest(source, partial, index_megatron(source.place.files, partial))
    if not source.in_place:
        _tokenize(source, folder, work, workers, name, lock)
    shutil.rmtree(work, ignore_errors=True)


def _tokenize(
    source: KeyedSource,
    folder: Path,
    work: Path,
    workers: int,
    name: str,
    lock: contextlib.AbstractContextManager[object],
) -> None:
    from packing.prepare.build.merge import merge_parts
    from packing.prepare.build.shard_pass import Job, recorded_warnings
    from packing.prepare.build.workers import make_parts

    options, pipeline = source.options, source.pipeline
    with recorded_warnings() as file_warnings:
        shards = list(plan_shards(source.files, reading_options(options), shard_bytes=_shard_bytes(source)))
    if pipeline:
        rows = (row for row in chain.from_iterable(map(read_shard, shards[:8])) if isinstance(row, Row))
        with recorded_warnings():  # The shard's own pass gives them again.
            pipeline = pipeline.tuned(rows, workers=workers)
    job = Job(
        options=options,
        pipeline=pipeline,
        facts=source.facts,
        tokenizer_file=backend_file(source.facts, source.cache),
        place=source.place,
        stamps=source.stamps,
        shards=shards,
        work=work,
        store=folder,
    )
    logger.info("Tokenizing %s into %s", printable(name), folder)
    with progress_bar(f"Tokenizing {name}", len(shards)) as advance:
        make_parts(job, workers, advance)
    with lock:
        if folder.exists():
            return
        for leftover in work.glob(f".*{PARTIAL_SUFFIX}"):  # Of a merge that was killed.
            shutil.rmtree(leftover, ignore_errors=True)
        with new_folder(folder, beside=work) as partial:
            try:
                manifest, images = merge_parts(job, partial, name)
            except (zipfile.BadZipFile, EOFError) as error:
                raise ValueError(
                    f"A finished shard in {work} is damaged; delete that folder and build again."
                ) from error
            manifest["file_warnings"] = list(dict.fromkeys(file_warnings + manifest["file_warnings"]))
            _write_manifest(source, partial, manifest)
            if len(images):
                remember(images, source.images_memo())


def _shard_bytes(source: KeyedSource) -> int:
    """Enough shards to keep many cores busy, and few enough for a shared folder. The worker count has no say."""
    total = sum(stamp[0] for stamp in source.stamps)
    return max(64 << 10, min(total // 64, 1 << 20), min(total // 8192, 16 << 20))


def _write_manifest(source: KeyedSource, folder: Path, content: Manifest) -> None:
    key = source.key | {"images": content.pop("images_digest")}
    about = {"key": key, "in_place": source.in_place, "tokenizer": source.tokenizer_entry()}
    write_manifest(folder, about | {"serving": source.serving()} | content)


@contextlib.contextmanager
def _naming_a_full_disk(cache: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        advice = (
            "Free some space and build again, which keeps the finished shards, or set PACKPLAN_CACHE to another disk"
        )
        raise OSError(error.errno, f"There is no room for the token store in {cache}. {advice}.") from error


def _review(store: TokenStore, name: str) -> None:
    """Refuses what cannot be served. Warns at every start, so that a cached store hides nothing."""
    manifest = read_manifest(store.folder)
    if store.layout == "pack_samples" and store.images.any():
        if manifest["embeds_images"]:
            raise ValueError(
                f"The rows of {name!r} hold their images, but the layout 'pack_samples' needs image files."
            )
        if manifest["tokenizer"]["processor"]:
            raise ValueError("The layout 'pack_samples' needs a fixed number of image_tokens, such as 169.")
    messages = list(manifest["file_warnings"])
    if store.skipped:
        first, listing = next(store.skipped_rows()), store.folder / "skipped.jsonl"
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
