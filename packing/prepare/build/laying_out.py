"""Laying a plan's tokens out in its order, in two rounds that are shared out.

First each part gives its samples in the order of their draws. Then each file of packs takes its stretch from each of
those. So every read is a long one, and the machine that plans handles positions and no tokens.
"""

import contextlib
import io
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from packing.core import paths, published
from packing.core.cache import cache_folder
from packing.core.errors import DamagedError
from packing.core.files import scratch_folder
from packing.core.machine import usable_cores
from packing.core.progress import progress_bar
from packing.core.remote import REQUESTS_AT_ONCE, RemoteFile, note_elsewhere, upload
from packing.plan import PackPlan
from packing.prepare.build.on_ray import Item, Outcome, map_on_ray
from packing.store.columns import ColumnFile, ColumnWriter, running_sum
from packing.store.folder import starts_of
from packing.store.manifest import ColumnFileEntry
from packing.store.packs import RECORDS, Layout, pack_key, salt_of
from packing.store.token_store import TokenStore
from packing.store.views import Dataset, as_view, store_of, stretches

_TOKENS_A_FILE, _MOST_FILES = 1 << 24, 2048
# Where a draw's tokens lie: in which of all the stores' parts (or in none that is laid out), and where there.
_DRAW = np.dtype([("part", "<i4"), ("start", "<u4"), ("count", "<u4")])


class _Part(NamedTuple):
    entry: ColumnFileEntry
    place: Path | RemoteFile


class _Sorting(NamedTuple):
    part: _Part
    draws: np.ndarray
    firsts: np.ndarray  # The first of them that goes into each file, and their number.
    id_type: str
    target: str


class _Filling(NamedTuple):
    draws: np.ndarray
    sources: np.ndarray
    indices: np.ndarray
    firsts: np.ndarray  # The first draw of each pack, and their number.
    stretches: dict[int, tuple[int, int, int]]  # By part: where its draws lie once sorted, and their checksum.
    id_type: str
    salt: int
    scratch: str
    url: str


def lay_out(datasets: Sequence[Dataset], plan: PackPlan, folder: Path, url: str, *, ray: bool | str = False) -> None:
    """Writes the files of packs to `url`, and what finds them into the plan's `folder`, which will be published there.

    A small plan needs none, as it is fetched whole.
    """
    stores = {store.folder: store for store in map(store_of, datasets) if _can_be_laid_out(store, ray)}
    if sum(part.bytes for store in stores.values() for part in store.manifest.parts) <= published.SMALL_BYTES:
        return
    parts, first_parts = list[_Part](), {}
    for home, store in stores.items():
        first_parts[home] = len(parts)
        parts += [_Part(entry, store.stored.places[entry.name]) for entry in store.manifest.parts]
    samples, offsets = plan.samples(0, len(plan)), plan.pack_offsets(0, len(plan))
    located = [_located(dataset, first_parts.get(store_of(dataset).folder)) for dataset in datasets]
    draws = np.concatenate(located)[running_sum(list(map(len, located)))[samples.sources] + samples.indices]
    id_type = np.result_type(*{part.entry.columns["tokens"].type for part in parts}).newbyteorder("<").str
    files = min(-(-int(draws["count"].sum(dtype=np.int64)) // _TOKENS_A_FILE) or 1, _MOST_FILES, len(plan))
    first_packs = np.arange(files + 1) * len(plan) // files

    with _scratch(url if ray else None) as scratch:
        order = np.argsort(draws["part"], kind="stable")
        ends = np.searchsorted(draws["part"], np.arange(len(parts) + 1), sorter=order)
        sortings = (
            _Sorting(
                part, draws[own], own.searchsorted(offsets[first_packs]), id_type, paths.join(scratch, str(number))
            )
            for number, (part, own) in enumerate(zip(parts, np.split(order, ends)[1:-1], strict=True))
        )
        sorted_parts = np.stack(_shared_out("Sorting the parts", _sort, sortings, len(parts), ray), axis=1)

        def filling(number: int) -> _Filling:
            firsts = offsets[first_packs[number] : first_packs[number + 1] + 1]
            own = slice(firsts[0], firsts[-1])
            found = {
                part: (a, b, checksum) for part, (a, b, checksum) in enumerate(sorted_parts[number].tolist()) if a < b
            }
            named = draws[own], samples.sources[own], samples.indices[own], firsts - firsts[0]
            return _Filling(*named, found, id_type, salt, scratch, url)

        salt = salt_of(datasets)
        written = _shared_out("Laying out the packs", _fill, map(filling, range(files)), files, ray)

    content = io.BytesIO()
    with ColumnWriter(content) as writer:
        column = writer.start(RECORDS, np.uint64)
        for number, (_, records) in enumerate(written):
            column.append(np.insert(records, 1, number, axis=1).ravel())
        index = writer.finish("packs-{}.bin")
    upload(paths.join(url, index.name), content.getvalue())
    sizes = {name: int(records[-1, 1]) for name, records in written} | {index.name: index.bytes}
    note_elsewhere(folder, {name: (paths.join(url, name), size) for name, size in sizes.items()})
    Layout(id_type, [name for name, _ in written], index).write(folder)


def _can_be_laid_out(store: TokenStore, ray: bool | str) -> bool:
    """Ray's nodes reach only the parts in the object store."""
    parts = store.manifest.parts
    return store.is_plain and all(part.digest and (not ray or part.name in store.stored.elsewhere) for part in parts)


def _located(dataset: Dataset, first_part: int | None) -> np.ndarray:
    located = np.zeros(len(dataset), _DRAW)
    located["part"] = -1
    if first_part is not None:
        view = as_view(dataset)
        stored, (starts, stops) = view.store.stored, stretches(view)
        firsts = np.array(stored.firsts["token"])
        at = stored.read(starts_of("token") if stored.size(starts_of("token")) else "token_offsets")[view.rows]
        numbers = firsts.searchsorted(at, "right") - 1
        located["part"], located["count"] = first_part + numbers, stops - starts
        located["start"] = at - firsts[numbers] + starts
    return located


@contextlib.contextmanager
def _scratch(url: str | None) -> Iterator[str]:
    if url is None:
        with scratch_folder(cache_folder() / published.COPIES) as folder:
            yield str(folder)
        return
    system, inner = paths.filesystem(scratch := paths.join(url, f"scratch-{uuid.uuid4().hex}"))
    try:
        yield scratch
    finally:
        with contextlib.suppress(OSError):  # The right to write does not always come with the right to delete.
            system.rm(inner, recursive=True)


def _shared_out(
    what: str, work: Callable[[Item], Outcome], items: Iterable[Item], count: int, ray: bool | str
) -> list[Outcome]:
    outcomes = []
    with progress_bar(what, count) as advance, ThreadPoolExecutor(usable_cores()) as pool:
        for outcome in map_on_ray(work, items, address=ray) if ray else pool.map(work, items):
            outcomes.append(outcome)
            advance(1)
    return outcomes


def _sizes(draws: np.ndarray, id_type: str) -> np.ndarray:
    counts = draws["count"].astype(np.int64)
    return counts * np.dtype(id_type).itemsize + (draws["start"] % 8 + counts + 7) // 8


def _sort(task: _Sorting) -> np.ndarray:
    """Gives for each file of packs where its draws start and stop, and their checksum."""
    entry, place = task.part
    with tempfile.TemporaryDirectory(prefix="packplan-") as scratch:
        if isinstance(place, RemoteFile):
            place.download(Path(scratch, entry.name))
            place = Path(scratch, entry.name)
        part = ColumnFile(entry, place, DamagedError)
        ids, bits = part["tokens"].read().astype(task.id_type, copy=False).data, part["loss_bits"].read().data
        pieces: list[memoryview] = []
        for start, count in zip(task.draws["start"].tolist(), task.draws["count"].tolist(), strict=True):
            pieces += ids[start : start + count], bits[start >> 3 : (start + count + 7) >> 3]
        content = b"".join(pieces)
    upload(task.target, content)
    edges, view = running_sum(_sizes(task.draws, task.id_type))[task.firsts].tolist(), memoryview(content)
    return np.array([(start, stop, xxh3_64_intdigest(view[start:stop])) for start, stop in pairwise(edges)], np.uint64)


def _stretch(task: _Filling, part: int) -> io.BytesIO:
    (start, stop, checksum), file = task.stretches[part], paths.join(task.scratch, str(part))
    if xxh3_64_intdigest(data := paths.read_range(file, start, stop)) != checksum:
        raise DamagedError(f"{file} was damaged while the plan was being laid out; build again.")
    return io.BytesIO(data)


def _fill(task: _Filling) -> tuple[str, np.ndarray]:
    """Gives the file's name, and for each pack its key, where it ends, its size and its checksum."""
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        readers = dict(zip(task.stretches, pool.map(partial(_stretch, task), task.stretches), strict=True))
    words = 8 * task.draws["count"].astype("<i8") + task.draws["start"] % 8
    sized = list(zip(task.draws["part"].tolist(), _sizes(task.draws, task.id_type).tolist(), strict=True))
    file, records = io.BytesIO(), []
    for first, stop in pairwise(task.firsts.tolist()):
        record = b"".join(
            [words[first:stop].data, *(readers[part].read(size) for part, size in sized[first:stop] if size)]
        )
        file.write(record)
        key = pack_key(task.sources[first:stop], task.indices[first:stop], task.salt)
        records.append((key, file.tell(), len(record), xxh3_64_intdigest(record)))
    name = f"packs-{xxh3_128_hexdigest(content := file.getvalue())}.bin"
    upload(paths.join(task.url, name), content)
    return name, np.array(records, np.uint64)
