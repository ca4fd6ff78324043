"""Nothing that has changed since the build is served without a word."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from packing.prepare import SourceOptions, TokenStore, prepare_source
from packing.prepare.build import preparing
from packing.store.columns import BLOCK
from tests.prepare.support import about, chat, contents, picture, prepare, served, write_rows


def flip(file, position):
    """Leaves the modification time as it was, as a failing disk would."""
    before = file.stat()
    with file.open("r+b") as stream:
        os.pwrite(stream.fileno(), bytes([os.pread(stream.fileno(), 1, position)[0] ^ 1]), position)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def part_of(folder):
    (part,) = folder.glob("part-*.bin")
    return part


@pytest.mark.parametrize("name", ["index.bin", "part-*.bin"])
def test_any_flipped_byte_is_found_and_never_served(tmp_path, name):
    built = prepare(tmp_path, [chat("a", "b") | {"score": 1}, chat("c", "de") | {"score": 2}], keep=["score"])
    folder, expected = shutil.copytree(built.folder, tmp_path / "store"), served(built)
    (file,) = folder.glob(name)
    for position in range(file.stat().st_size):
        flip(file, position)
        store = TokenStore(folder)
        assert store.check()
        try:
            outcome = served(store)
        except ValueError as error:
            outcome = expected if "is damaged" in str(error) else error
        assert outcome == expected
        flip(file, position)


def test_a_block_is_checked_when_it_is_first_read(tmp_path):
    folder = prepare(tmp_path, [{"text": letter * (BLOCK - 1)} for letter in "abc"]).folder
    flip(part_of(folder), 2 * (2 * BLOCK - 1))
    store = TokenStore(folder)
    assert len(store.__getitems__([0, 2])) == 2
    for read in lambda: store[1], lambda: store.__getitems__([0, 1]):
        with pytest.raises(ValueError, match=f"tokens fails its checksum from entry {BLOCK:,}"):
            read()


@pytest.mark.parametrize("how", ["small", "written to", "asked"])
def test_a_damaged_store_in_the_cache_is_replaced(tmp_path, monkeypatch, how):
    file = write_rows(tmp_path / "a.jsonl", [{"text": "damaged"}])
    store = prepare_source(file, cache_dir=tmp_path / "cache")
    sound = contents(store)
    flip(part_of(store.folder), 0)
    if how != "small":
        monkeypatch.setattr(preparing, "_ALWAYS_CHECKED_BYTES", 0)
    if how == "written to":
        os.utime(store.folder / "manifest.json", (1, 1))
    assert contents(prepare_source(file, cache_dir=tmp_path / "cache", check=how == "asked")) == sound


@pytest.mark.parametrize("position", [0, 20, -1])
@pytest.mark.parametrize("suffix", ["", ".part"])
def test_any_number_of_damaged_parts_and_results_are_done_again_at_once(tmp_path, position, suffix):
    for number in range(13):
        write_rows(tmp_path / f"data/{number}.jsonl", [{"text": f"{number} " * 70_000}])
    store = prepare_source(tmp_path / "data", cache_dir=tmp_path / "cache")
    sound = contents(store)
    shutil.rmtree(store.folder)
    files = list(tmp_path.glob(f"cache/shards/*/{'?' * 32}{suffix}"))
    for file in files:
        flip(file, position % file.stat().st_size)
    assert (len(files), contents(prepare_source(tmp_path / "data", cache_dir=tmp_path / "cache", check=True))) == (
        13,
        sound,
    )


@pytest.mark.parametrize("layout", ["input_ids", "pack_samples"])
def test_an_image_swapped_after_the_build_is_named(tmp_path, layout):
    picture(tmp_path / "cat.png")
    store = prepare(tmp_path, [about("cat.png")], layout=layout, image_size=4)
    picture(tmp_path / "cat.png", seed=1)
    with pytest.raises(ValueError, match=r"line 1: the image .*cat\.png has changed"):
        store[0]


@pytest.mark.parametrize("root", ["moved", "moved/photos"])
def test_a_store_finds_images_that_have_moved(tmp_path, root):
    picture(tmp_path / "photos" / "cat.png")
    store = prepare(tmp_path, [about("photos/cat.png")], image_size=4)
    pixels = store[0]["pixel_values"]
    (tmp_path / "moved").mkdir()
    (tmp_path / "photos").rename(tmp_path / "moved" / "photos")
    with pytest.raises(ValueError, match="set image_root"):
        store[0]
    assert np.array_equal(TokenStore(store.folder, image_root=tmp_path / root)[0]["pixel_values"], pixels)


def test_ten_thousand_stores_open_under_a_limit_of_1024_files(tmp_path):
    folder = prepare(tmp_path, [{"text": "many" * 20_000}]).folder
    program = f"""
import resource
from packing.prepare import TokenStore
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
stores = [TokenStore({str(folder)!r}) for _ in range(10_000)]
print(sum(len(store.tokens(0, 0, 2)[0]) for store in stores))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "20000\n"


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_locks_a_build_is_refused_and_a_finished_store_is_served(tmp_path, monkeypatch, code):
    def unsupported(*_):
        raise OSError(code, os.strerror(code))

    file = prepare(tmp_path, [{"text": "locks"}]).files[0]
    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert len(prepare_source(file)) == 1
    with pytest.raises(OSError, match=r"has no locks.*PACKPLAN_CACHE"):
        prepare_source(file, SourceOptions(loss="all"))


def test_a_read_only_cache_serves_its_stores_and_says_what_to_do_about_others(tmp_path, monkeypatch):
    file, cache, opening = write_rows(tmp_path / "a.jsonl", [{"text": "a"}]), tmp_path / "cache", Path.open

    def read_only(path, mode="r", *others, **named):
        if path.is_relative_to(cache) and mode not in ("r", "rb"):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
        return opening(path, mode, *others, **named)

    prepare_source(file, cache_dir=cache)
    monkeypatch.setattr(Path, "open", read_only)  # Permissions would not stop root.
    assert len(prepare_source(file, cache_dir=cache)) == 1
    with pytest.raises(OSError, match=r"cache cannot take the token store.*PACKPLAN_CACHE"):
        prepare_source(write_rows(file, [{"text": "b"}]), cache_dir=cache)
