"""Samples that are files of one name, such as `7.jpg` with `7.txt`: in a tar, as WebDataset has them, or unpacked."""

import functools
import io
import re
import tarfile
from collections.abc import Iterator, Mapping
from typing import BinaryIO, cast

import xxhash

from packing.core import archives, paths
from packing.media.kinds import AUDIO, KINDS, Kind, kind_of_file
from packing.prepare.formats.columns import NAMES, plain
from packing.prepare.formats.values import Unread, parse_json
from packing.prepare.readers import json_files
from packing.prepare.readers.file_names import FORMAT_OF_ENDING, format_of_name, without_compression
from packing.prepare.readers.source import MAX_ROW_BYTES, TOO_LARGE, Records, Shard, Sizes
from packing.prepare.readers.streams import CHUNK_BYTES, blocks, decompressing, small_text, stored_bytes
from packing.prepare.rows import Record, RowError

_KEY_AND_PART = re.compile(r"(?s)((?:.*/)?[^./]+)\.([^/]+)")
_COLUMNS = {kind: {plain(name) for name in NAMES[kind.field]} for kind in KINDS.values()}
_TEXT_ENDINGS = ("txt", "text", "cls", "caption", "json")
_NOT_IN_TEXT = re.compile(r"[\x00-\x08\x0e-\x1a]")
_MEDIA_DISCOUNT = 16  # Media stay in the tar, so a shard may span more of them than of text.


def is_tar(file: str) -> bool:
    return format_of_name(file) in ("tar", None)  # Without an ending, it may be one.


@functools.lru_cache(1024)
def _kind(part: str) -> Kind | None:
    return kind_of_file(f".{part}")


def _must_be_text(part: str) -> bool:
    return part.rpartition(".")[2] in _TEXT_ENDINGS


def _samples(file: str, tar: tarfile.TarFile) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    """Each file's key, which is its path up to the first dot, the rest of its name, and its header."""
    while member := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]
        if member.isdir() or not (named := _KEY_AND_PART.fullmatch(member.name)):
            continue
        if not member.isfile() or member.issparse():
            raise ValueError(f"{file}: {member.name} is a link or a special file; write the tar with its content.")
        yield named[1], named[2].lower(), member


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    return tar.extractfile(member).read(MAX_ROW_BYTES + 1)  # type: ignore[union-attr]


def plan_tar(file: str, stream: BinaryIO, sizes: Sizes, encoding: str | None, *, seekable: bool) -> Iterator[Shard]:
    start, line, weight, digest = 0, 1, 0, xxhash.xxh3_128()
    keys: dict[str, None] = {}

    def cut(stop: int) -> Shard:
        place = start, stop, line, stop - start
        return Shard(file, "tar", *place, seekable=seekable, digest=digest.hexdigest(), given_encoding=encoding)

    try:
        with tarfile.open(fileobj=stream, mode="r:") as tar:
            for key, part, member in _samples(file, tar):
                if FORMAT_OF_ENDING.get(f".{part}") and not _must_be_text(part):
                    raise ValueError(f"{file} is a tar archive of data files, such as {member.name}; unpack it.")
                if key not in keys:
                    if weight >= sizes.at(start // _MEDIA_DISCOUNT):
                        yield cut(member.offset)
                        start, line, weight, digest = member.offset, len(keys) + 1, 0, xxhash.xxh3_128()
                    keys[key] = None
                elif key != next(reversed(keys)):
                    raise ValueError(
                        f"{file}: the files of the sample {key} do not follow each other; "
                        "write the tar with `tar --sort=name`, or unpack it."
                    )
                digest.update(ascii((member.name, member.offset_data, member.size)).encode())
                if is_read := not (seekable and _kind(part)):
                    digest.update(_content(tar, member))
                weight += tarfile.BLOCKSIZE + member.size // (1 if is_read else _MEDIA_DISCOUNT)
            # tarfile takes a damaged or missing header for the end.
            stream.seek(tar.offset)
            rest = [any(block) for block in blocks(stream)]
            if not rest or any(rest):
                raise tarfile.ReadError(f"there is no proper end at byte {tar.offset:,}")
    except tarfile.TarError as error:
        raise ValueError(f"{file} is cut short, damaged or not a tar archive ({error}); copy it again.") from None
    if keys:
        yield cut(tar.offset)


def read_tar(shard: Shard) -> Records:
    origin = 0 if shard.seekable else shard.start
    with paths.open_file(shard.file, shard.stop) if shard.seekable else io.BytesIO(stored_bytes(shard)) as stream:
        stream.seek(shard.start - origin)
        try:
            yield from _tar_records(shard, tarfile.TarFile(fileobj=stream), shard.stop - origin)
        except tarfile.TarError:
            raise paths.shortened(shard.file) from None


def _tar_records(shard: Shard, tar: tarfile.TarFile, stop: int) -> Records:
    samples: dict[str, list[tuple[str, Unread]]] = {}
    for key, part, member in _samples(shard.file, tar):
        if member.offset >= stop:
            break
        if shard.seekable and _kind(part):
            place = archives.tar_member(shard.file, member.name, member.offset_data, member.size)
            found = Unread(member.name, _from_root(place, shard))
        else:
            found = Unread(member.name, _content(tar, member))
        samples.setdefault(key, []).append((part, found))
    if tar.offset < stop:
        raise tarfile.ReadError
    for line, (key, parts) in enumerate(samples.items(), shard.line):
        try:
            if len(dict(parts)) < len(parts):
                raise ValueError("it has two files of one name")
            yield line, _record(dict(parts), shard)
        except ValueError as error:
            yield RowError(shard.file, line, f"in the sample {key}, {error}")


def _from_root(file: str, shard: Shard) -> str:
    """Relative, so that the data can move, unless `image_root` makes relative paths start elsewhere."""
    folder = paths.parent(shard.file)
    return file[len(folder) :].lstrip("/") if shard.row_format.image_root in ("", folder) else file


def is_half_of_a_pair(file: str, head: bytes) -> bool:
    """Whether a file with an image of its name is about that image. A JSON file may instead be rows like any other."""
    if format_of_name(file) != "json":
        return True
    value = json_files.one_object(head) if len(head) < CHUNK_BYTES else None
    return value is not None and all(names.isdisjoint(map(plain, value)) for names in _COLUMNS.values())


def plan_pair(file: str, beside: tuple[str, ...], encoding: str | None) -> Shard:
    contents = [archives.read(each, MAX_ROW_BYTES) for each in (file, *beside[1:])]
    digest = xxhash.xxh3_128_hexdigest(ascii([contents, [paths.name(each) for each in beside]]).encode())
    size = len(contents[0])
    return Shard(file, "pair", 0, size, 1, size, digest=digest, beside=beside, given_encoding=encoding)


def read_pair(shard: Shard) -> Records:
    item, *facts = shard.beside
    files = {"json" if format_of_name(each) == "json" else "txt": each for each in (shard.file, *facts)}
    parts = {part: Unread(paths.name(each), paths.read_bytes(each)) for part, each in files.items()}
    parts[item.rpartition(".")[2].lower()] = Unread(paths.name(item), _from_root(item, shard))
    try:
        yield 1, _record(parts, shard)
    except ValueError as error:
        yield RowError(shard.file, 1, str(error))


def _record(parts: Mapping[str, Unread], shard: Shard) -> Record:
    """The keys of the .json, the media by kind, the .txt as `caption` or `text`, and each other file by its ending."""
    media = {part: member for part, member in parts.items() if _kind(part)}
    others = {without_compression(part): _value(part, parts[part], shard) for part in parts if part not in media}
    facts = others.pop("json", {})
    record: Record = dict(facts) if isinstance(facts, dict) else {"messages" if _is_chat(facts) else "json": facts}
    if has_text := "txt" in others:
        if not media and shard.row_format.has_media and len(parts) == 1:
            raise ValueError("the text has no image or other media, unlike the first samples")
        record[_text_column(_kind(next(iter(media), "")))] = others.pop("txt")
    if len(media) > 1 and has_text:  # Perhaps a picture and its mask, so `columns` has to choose.
        return record | others | media
    for kind, columns in _COLUMNS.items():
        if members := {part: member for part, member in media.items() if _kind(part) is kind}:
            named = [record.pop(column) for column in list(record) if plain(column) in columns]
            record[kind.field] = _in_order(members, next((each for each in named if isinstance(each, list)), []))
    return record | others


def _text_column(beside: Kind | None) -> str:
    return "text" if beside in (None, AUDIO) else "caption"  # Beside audio, it is more often a transcript.


def _value(part: str, member: Unread, shard: Shard) -> object:
    """A member's text, whatever its ending, or the member itself if it is not text."""
    name = without_compression(part)
    try:
        with decompressing(member.name, io.BufferedReader(io.BytesIO(cast(bytes, member.file)))) as (stream, _):
            content = stream.read(MAX_ROW_BYTES + 1)
        if len(content) > MAX_ROW_BYTES:
            raise ValueError(TOO_LARGE)
        text = small_text(content, member.name, shard.given_encoding)
    except ValueError:
        if _must_be_text(name):
            raise
        return member
    if name.endswith("json"):
        return parse_json(text)
    return text if _must_be_text(name) or not _NOT_IN_TEXT.search(text) else member


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _in_order(members: dict[str, Unread], names: list[object]) -> list[Unread]:
    """In the order in which the sample's JSON names them, if it does, and otherwise in the tar's."""
    parts = [next((part for part in members if f".{name}".lower().endswith(f".{part}")), None) for name in names]
    if any(parts) and len(members) > 1 and set(parts) != set(members):
        raise ValueError(f"the JSON names the files {names}, but its members end in {list(members)}")
    return [members[part] for part in parts if part] if any(parts) else list(members.values())
