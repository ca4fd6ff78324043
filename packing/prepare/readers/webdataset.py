"""Samples that are files of one name, such as `7.jpg` with `7.txt`: in a tar, as WebDataset has them, or unpacked."""

import io
import re
import tarfile
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import xxhash

from packing.core import archives, paths
from packing.media.kinds import kind_of_file
from packing.prepare.formats.columns import NAMES, plain
from packing.prepare.formats.values import parse_json
from packing.prepare.readers import json_files
from packing.prepare.readers.file_names import FORMAT_OF_ENDING, format_of_name
from packing.prepare.readers.source import MAX_ROW_BYTES, TOO_LARGE, Records, Shard, Sizes
from packing.prepare.readers.streams import CHUNK_BYTES, blocks, small_text, stored_bytes
from packing.prepare.rows import RowError

_KEY_AND_PART = re.compile(r"(?s)((?:.*/)?[^./]+)\.([^/]+)")
_IMAGE_COLUMNS = {plain(name) for name in NAMES["images"]}
_TEXT_ENDINGS = ("txt", "text", "cls", "caption")
_IMAGE_DISCOUNT = 16  # Images stay in the tar, so a shard may span more of them than of text.


def is_tar(file: str) -> bool:
    return format_of_name(file) in ("tar", None)  # Without an ending, it may be one.


def _is_image(part: str) -> bool:
    return kind_of_file(f".{part}") is not None


def _is_read(part: str) -> bool:
    return part.rpartition(".")[2] in (*_TEXT_ENDINGS, "json")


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
        about: dict[str, Any] = {"seekable": seekable, "digest": digest.hexdigest(), "given_encoding": encoding}
        return Shard(file, "tar", start, stop, line, stop - start, **about)

    try:
        with tarfile.open(fileobj=stream, mode="r:") as tar:
            for key, part, member in _samples(file, tar):
                if FORMAT_OF_ENDING.get(f".{part}") and not _is_read(part):
                    raise ValueError(f"{file} is a tar archive of data files, such as {member.name}; unpack it.")
                if key not in keys:
                    if weight >= sizes.at(start // _IMAGE_DISCOUNT):
                        yield cut(member.offset)
                        start, line, weight, digest = member.offset, len(keys) + 1, 0, xxhash.xxh3_128()
                    keys[key] = None
                elif key != next(reversed(keys)):
                    raise ValueError(
                        f"{file}: the files of the sample {key} do not follow each other; "
                        "write the tar with `tar --sort=name`, or unpack it."
                    )
                digest.update(ascii((member.name, member.offset_data, member.size)).encode())
                if _is_read(part) or not seekable:
                    digest.update(_content(tar, member))
                weight += tarfile.BLOCKSIZE + member.size // (1 if _is_read(part) or not seekable else _IMAGE_DISCOUNT)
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
    samples: dict[str, list[tuple[str, Any]]] = {}
    for key, part, member in _samples(shard.file, tar):
        if member.offset >= stop:
            break
        if _is_read(part) or (_is_image(part) and not shard.seekable):
            value: Any = _content(tar, member)
        else:
            place = archives.tar_member(shard.file, member.name, member.offset_data, member.size)
            value = _from_root(place, shard)
        samples.setdefault(key, []).append((part, value))
    if tar.offset < stop:
        raise tarfile.ReadError
    for line, (key, parts) in enumerate(samples.items(), shard.line):
        try:
            if len(dict(parts)) < len(parts):
                raise ValueError("it has two files of one name")
            yield line, _record(dict(parts), shard)
        except ValueError as error:
            yield RowError(shard.file, line, f"in the sample {key}, {error}")


def _from_root(image: str, shard: Shard) -> str:
    """Relative, so that the data can move, unless `image_root` makes relative paths start elsewhere."""
    folder = paths.parent(shard.file)
    return image[len(folder) :].lstrip("/") if shard.row_format.image_root in ("", folder) else image


def is_half_of_a_pair(file: str, head: bytes) -> bool:
    """Whether a file with an image of its name is about that image. A JSON file may instead be rows like any other."""
    if format_of_name(file) != "json":
        return True
    value = json_files.one_object(head) if len(head) < CHUNK_BYTES else None
    return value is not None and _IMAGE_COLUMNS.isdisjoint(map(plain, value))


def plan_pair(file: str, beside: tuple[str, ...], encoding: str | None) -> Shard:
    contents = [archives.read(each, MAX_ROW_BYTES) for each in (file, *beside[1:])]
    digest = xxhash.xxh3_128_hexdigest(ascii([contents, [paths.name(each) for each in beside]]).encode())
    size = len(contents[0])
    return Shard(file, "pair", 0, size, 1, size, digest=digest, beside=beside, given_encoding=encoding)


def read_pair(shard: Shard) -> Records:
    image, *facts = shard.beside
    files = {"json" if format_of_name(each) == "json" else "txt": each for each in (shard.file, *facts)}
    parts: dict[str, Any] = {part: paths.read_bytes(each) for part, each in files.items()}
    try:
        yield 1, _record(parts | {"jpg": _from_root(image, shard)}, shard)
    except ValueError as error:
        yield RowError(shard.file, 1, str(error))


def _record(parts: Mapping[str, Any], shard: Shard) -> dict[str, Any]:
    """The keys of the .json, `images`, the .txt as `caption` or `text`, and each other file under its ending."""
    images = {part: value for part, value in parts.items() if _is_image(part)}
    others = {part: _value(part, value, shard) for part, value in parts.items() if part not in images}
    facts = others.pop("json", {})
    record = dict(facts) if isinstance(facts, dict) else {"messages" if _is_chat(facts) else "json": facts}
    if "txt" in others:
        if not images and shard.row_format.has_media and len(parts) == 1:
            raise ValueError("the text has no image, unlike the first samples")
        record["caption" if images else "text"] = others.pop("txt")
    if len(images) > 1 and "txt" in parts:  # Perhaps a picture and its mask, so `columns` has to choose.
        return record | others | images
    if images:
        named = [record.pop(column) for column in list(record) if plain(column) in _IMAGE_COLUMNS]
        record["images"] = _in_order(images, next((each for each in named if isinstance(each, list)), []))
    return record | others


def _value(part: str, content: Any, shard: Shard) -> Any:
    if not _is_read(part):
        return content
    if len(content) > MAX_ROW_BYTES:
        raise ValueError(TOO_LARGE)
    text = small_text(content, shard.file, shard.given_encoding)
    return parse_json(text) if part.endswith("json") else text


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _in_order(images: dict[str, Any], names: list[Any]) -> list[Any]:
    """In the order in which the sample's JSON names them, if it does, and otherwise in the tar's."""
    parts = [next((part for part in images if f".{name}".lower().endswith(f".{part}")), None) for name in names]
    if any(parts) and len(images) > 1 and set(parts) != set(images):
        raise ValueError(f"the JSON names the images {names}, but the files end in {list(images)}")
    return [images[part] for part in parts if part] if any(parts) else list(images.values())
