"""The work of a build, in tasks that any process can do: cutting files into shards, and making parts of those.

How a source is divided depends on the source alone, so the store does not depend on who does the tasks.
"""

import contextlib
import dataclasses
import io
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from xxhash import xxh3_64_digest, xxh3_64_intdigest

from packing.core import paths
from packing.core.digests import digest_of
from packing.core.files import atomic_file, scratch_folder
from packing.prepare.build.results import PART_SUFFIX
from packing.prepare.build.shard_pass import ShardPass, recorded_warnings
from packing.prepare.formats.convert import Converter
from packing.prepare.readers import RowSource, SourceShard
from packing.prepare.readers.source import Section

Sized = TypeVar("Sized", Section, SourceShard)
Files = Iterable[tuple[Path, bytes]]  # What a task gives, for the cache. Its result comes last.

FETCHED = "fetched"  # Beside the results: remote files that several tasks read.
_SMALL_PART, _LARGEST_PART = 2 << 20, 256 << 20  # In bytes of the source.
_SMALL_DOWNLOAD = 16 << 20
_CUTTING_IS_QUICKER = 64  # Than tokenizing.


def keep(files: Files) -> None:
    for path, content in files:
        with atomic_file(path, durable=path.suffix == PART_SUFFIX) as file:  # The others can be made again.
            file.write(content)


class PartTask(NamedTuple):
    number: int  # Of its first shard. It orders the tasks, and seeds the operators' sample.
    shards: list[SourceShard]
    result: Path

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    @property
    def files(self) -> list[str]:
        return list({file: None for shard in self.shards for file in shard.files})

    def run(self, shard_pass: ShardPass) -> Files:
        with copies(self.files, self.result, shares_cache=shard_pass.job.shares_cache):
            result, part = shard_pass.make_part(self.shards, self.number)
        return (
            [(self.result.with_suffix(PART_SUFFIX), part), (self.result, result)] if part else [(self.result, result)]
        )


class Cut(NamedTuple):
    shards: list[SourceShard]
    warnings: list[str]


class CutTask(NamedTuple):
    number: int
    sections: list[Section]
    offset: int  # The bytes of the source that come before.
    result: Path
    makes_parts: bool  # Remote files are then transferred once, and not again by whoever makes each part.

    @property
    def size(self) -> int:
        return sum(section.size for section in self.sections) // (1 if self.makes_parts else _CUTTING_IS_QUICKER)

    @property
    def files(self) -> list[str]:
        return [file for section in self.sections for file in section.files]

    def run(self, shard_pass: ShardPass) -> Files:
        shares = shard_pass.job.shares_cache
        with copies(self.files, self.result, shares_cache=shares, is_only_reader=self.makes_parts or not shares):
            cut = self.cut(shard_pass.job.source)
            for part in self.parts(cut) if self.makes_parts else ():
                if not part.result.exists():
                    yield from part.run(shard_pass)  # It finds the copies open.
        content = io.BytesIO()
        _CutPickler(content).dump(cut)
        yield self.result, xxh3_64_digest(content.getvalue()) + content.getvalue()

    def cut(self, source: RowSource) -> Cut:
        with recorded_warnings() as warnings:
            shards = [shard for section in self.sections for shard in source.cut(section)]
        return Cut(shards, warnings)

    def found(self, convert: object) -> Cut | None:
        """A damaged file is removed."""
        with contextlib.suppress(FileNotFoundError):
            data = self.result.read_bytes()
            if xxh3_64_digest(data[8:]) == data[:8]:
                return _CutUnpickler(data[8:], convert).load()
            self.result.unlink()
        return None

    def parts(self, cut: Cut) -> list[PartTask]:
        def target(offset: int) -> int:
            return max(min(offset // 4, _SMALL_PART), _part_size(self.offset + offset))

        tasks, number = [], self.number
        for run in _runs(cut.shards, lambda shard: shard.key, target):
            tasks.append(PartTask(number, run, self.result.with_name(digest_of([shard.key for shard in run])[:32])))
            number += len(run)
        return tasks


Task = PartTask | CutTask


def cut_tasks(source: RowSource, results: Path, workers: int) -> list[CutTask]:
    tasks, offset = list[CutTask](), 0
    # A larger download would leave the other workers idle.
    most = max(_SMALL_DOWNLOAD, sum(section.size for section in source.sections()) // (4 * workers))
    for run in _runs(source.sections(), lambda section: paths.name("".join(section.files[:1])), _part_size):
        name = digest_of([(source.section_key(section), section.files) for section in run])[:32]
        size, is_remote = sum(section.size for section in run), any(map(paths.is_url, run[0].files))
        tasks.append(CutTask(len(tasks), run, offset, results / f"{name}.cut", is_remote and size <= most))
        offset += size
    return tasks


def _part_size(offset: int) -> int:
    """Parts grow along a source, so that a large one has not too many, and a change redoes a small share of any.

    They grow in a few large steps, so that what is inserted before a part seldom changes it.
    """
    return min(4 ** ((offset // 256).bit_length() // 2), _LARGEST_PART)


def _runs(items: list[Sized], name_of: Callable[[Sized], str], size_at: Callable[[int], int]) -> Iterator[list[Sized]]:
    """Of about the size that their offset asks for. The names say where a run ends, so a new item changes one run."""
    run: list[Sized] = []
    size = offset = 0
    for item in items:
        wanted = size_at(offset)
        if (is_large := 2 * item.size >= wanted) and run:
            yield run
            run = []
        run.append(item)
        size, offset = size + item.size, offset + item.size
        chance = xxh3_64_intdigest(name_of(item).encode(errors="surrogatepass")) / 2**64
        if is_large or size >= 2 * wanted or chance < item.size / wanted:
            yield run
            run, size = [], 0
    if run:
        yield run


@contextlib.contextmanager
def copies(files: Sequence[str], result: Path, *, shares_cache: bool, is_only_reader: bool = False) -> Iterator[None]:
    """Remote files are read from copies, which a machine's processes share. The only reader removes its own at once."""
    shared, remote = result.with_name(FETCHED), list(filter(paths.is_url, files))
    with contextlib.ExitStack() as stack:
        if remote and shares_cache and (not is_only_reader or any(shared.glob(f"{paths.copy_name(remote[0])}*"))):
            stack.enter_context(paths.fetched(remote, shared))
        elif remote and is_only_reader:
            home = result.parent if shares_cache else Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.enter_context(paths.fetched(remote, stack.enter_context(scratch_folder(home))))
        yield


class _CutPickler(pickle.Pickler):
    def persistent_id(self, value: object) -> str | None:
        return "convert" if isinstance(value, Converter) else None


class _CutUnpickler(pickle.Unpickler):
    """It makes only our own plain records, so a file in a shared cache can run no code."""

    def __init__(self, data: bytes, convert: object) -> None:
        super().__init__(io.BytesIO(data))
        self._convert = convert

    def persistent_load(self, _: object) -> object:
        return self._convert

    def find_class(self, module: str, name: str) -> type:
        found = super().find_class(module, name) if module.startswith("packing.prepare.") and "." not in name else None
        if isinstance(found, type) and (dataclasses.is_dataclass(found) or issubclass(found, tuple)):
            return found
        raise ValueError(f"The cache holds a file that names {module}.{name}; delete the cache's folder `shards`.")
