import bz2
import gzip
import lzma
import multiprocessing
import pickle
import random
import subprocess
import sys

import pytest
import zstandard

from packing.prepare.readers import streams
from tests.prepare.readers.helpers import fields, jsonl, outline, plan_shards, read, read_shard, write

RECORDS = [{"text": f"café 中文 😀 {number}"} for number in range(300)]
TEXT = jsonl(RECORDS)
COMPRESSORS = {"gz": gzip.compress, "zst": zstandard.compress, "bz2": bz2.compress, "xz": lzma.compress}


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 301)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_every_part_of_a_compressed_file_is_read_whatever_its_name(tmp_path, suffix, small_chunks):
    data, compress = TEXT.encode(), COMPRESSORS[suffix]
    for name in (f"a.jsonl.{suffix}", "b.jsonl", "part-0"):
        file = write(tmp_path / name, compress(data[:1000]) + compress(data[1000:]))
        assert fields(file, shard_bytes=500) == RECORDS


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_cut_compressed_file_is_an_error_not_a_shorter_file(tmp_path, suffix):
    with pytest.raises(ValueError, match="cut short or damaged"):
        read(write(tmp_path / f"a.jsonl.{suffix}", COMPRESSORS[suffix](TEXT.encode())[:-3]))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_unicode_with_a_mark_needs_no_option(tmp_path, encoding, small_chunks):
    assert fields(write(tmp_path / "a.jsonl", TEXT.encode(encoding)), shard_bytes=500) == RECORDS


@pytest.mark.parametrize("odd", ["\ufffd".encode(), b"\xff"])
def test_a_stray_zero_byte_does_not_make_utf8_into_utf16(tmp_path, odd):
    for lead in (b"ab", b"abc"):
        content = lead + b"\0\n" + b"An ordinary line.\n" * 498 + b"The last " + odd
        rows = read(write(tmp_path / "a.txt", content))
        assert (len(rows), rows[1].fields) == (500, {"text": "An ordinary line."})


@pytest.mark.parametrize("order", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("line", ["“Hello”", "Мир", "文艺复兴时期的雕塑也非常有名"])
def test_unicode_without_a_mark_is_asked_about(tmp_path, order, line):
    file = write(tmp_path / "a.txt", f"{line}\n{line}".encode(order))
    for given in (None, "utf-16"):
        with pytest.raises(ValueError, match=f"no byte-order mark.*{order}"):
            read(file, encoding=given)
    assert fields(file, encoding=order) == [{"text": line}] * 2


def test_zstd_with_a_long_window_is_read(tmp_path):
    settings = zstandard.ZstdCompressionParameters(window_log=31)
    packer = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    assert fields(write(tmp_path / "a.jsonl.zst", packer.compress(TEXT.encode()) + packer.flush())) == RECORDS


@pytest.mark.parametrize(("encoding", "text"), [("cp1252", "café"), ("gb18030", "中文")])
def test_other_encodings_are_asked_for_not_guessed(tmp_path, encoding, text):
    file = write(tmp_path / "a.csv", f"text\n{text}\n".encode(encoding))
    assert "`encoding" in read(file)[0].reason
    assert fields(file, encoding=encoding) == [{"text": text}]


def test_bytes_that_do_not_decode_break_their_own_row(tmp_path):
    file = write(tmp_path / "a.txt", "a\n\ud800b\nc\n".encode("utf-16", "surrogatepass"))
    assert outline(read(file)) == [(1, {"text": "a"}), (2, None), (3, {"text": "c"})]


def texts(shard):
    return [row.fields for row in read_shard(shard)]


@pytest.fixture
def shards(tmp_path, small_chunks):
    return list(plan_shards(write(tmp_path / "a.jsonl.gz", gzip.compress(TEXT.encode())), shard_bytes=500))


def test_shards_read_in_order_decompress_the_file_once(shards, monkeypatch):
    opened, real = [], streams.raw_chunks
    monkeypatch.setattr(streams, "raw_chunks", lambda file: opened.append(file) or real(file))
    assert sum(len(texts(shard)) for shard in shards) == len(RECORDS)
    assert len(shards) > 10
    assert len(opened) == 1


def test_shards_give_the_same_rows_in_any_order_and_any_process(shards):
    expected = [texts(shard) for shard in shards]
    order = random.Random(0).sample(range(len(shards)), len(shards))
    assert [texts(pickle.loads(pickle.dumps(shards[i]))) for i in order] == [expected[i] for i in order]
    texts(shards[0])  # The children inherit an open stream.
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(texts, shards[1:], chunksize=1) == expected[1:]


def test_a_file_that_shrinks_after_planning_is_an_error(tmp_path):
    file = write(tmp_path / "a.jsonl", TEXT)
    (shard,) = plan_shards(file)
    write(file, jsonl(RECORDS[:5]))
    with pytest.raises(ValueError, match="became shorter"):
        texts(shard)


@pytest.mark.parametrize(
    ("content", "reason"),
    [(b"PK\x03\x04", "Excel"), ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"), ("words", "`format`")],
)
def test_what_is_not_data_is_named(tmp_path, content, reason):
    with pytest.raises(ValueError, match=reason):
        read(write(tmp_path / "a.dat", content))


def test_reading_jsonl_loads_no_heavy_library(tmp_path):
    code = (
        "import sys; from packing.prepare.readers import read_rows; list(read_rows(sys.argv[1]));"
        "print({'torch', 'pyarrow', 'zstandard', 'numba'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, write(tmp_path / "a.jsonl", TEXT)]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "set()\n"
