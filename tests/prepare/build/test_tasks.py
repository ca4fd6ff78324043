"""A store is a list of parts, which nothing joins or rewrites."""

# ruff: noqa: F811

import io
import pickle
import random
import shutil
import tarfile
from pathlib import Path

import pytest
from xxhash import xxh3_64_digest

from packing.prepare import SourceOptions, prepare_source
from packing.prepare.build import building, tasks
from packing.store import folder
from tests.prepare.readers.servers import s3, s3_server  # noqa: F401
from tests.prepare.support import about, picture, served, write_rows


def documents(count, seed=0):
    draw = random.Random(seed)
    return [{"text": f"{draw.random()} " * draw.randrange(20, 200)} for _ in range(count)]


def parts_of(store):
    return [(store.folder / part.name).stat().st_ino for part in store.manifest.parts]


def test_appending_adds_parts_and_rewrites_none(tmp_path):
    write_rows(tmp_path / "data/a.jsonl", rows := documents(1500))
    before = prepare_source(tmp_path / "data", num_workers=1)
    write_rows(tmp_path / "data/b.jsonl", more := documents(200, seed=1))
    after = prepare_source(tmp_path / "data", num_workers=1)
    assert 3 < len(parts_of(before)) < len(parts_of(after)) < 14
    assert parts_of(after)[: len(parts_of(before))] == parts_of(before)
    assert [after.decode(each["input_ids"][:-1]) for each in after] == [row["text"] for row in rows + more]


def test_thousands_of_tiny_files_give_a_few_parts(tmp_path):
    for number in range(2000):
        write_rows(tmp_path / f"data/{number}.jsonl", [{"text": str(number)}])
    assert len(prepare_source(tmp_path / "data", num_workers=1).manifest.parts) < 25


@pytest.mark.parametrize("ops", [[], ["document_deduplicator"]])
def test_the_samples_do_not_depend_on_how_shards_are_gathered(tmp_path, monkeypatch, ops):
    names = [picture(tmp_path / f"{n}.png", seed=n).name for n in range(3)]
    draw, rows = random.Random(0), [about(*names[: n % 3], answer=f"{n} " * 9000) for n in range(60)]
    file = write_rows(tmp_path / "a.jsonl", [draw.choice([*rows, "{oops"]) for _ in range(150)])
    stores = []
    for size in 1, 1 << 30:
        monkeypatch.setattr(tasks, "_SMALL_PART", size)
        options = SourceOptions(ops=ops, on_error="skip", image_size=4)
        stores.append(prepare_source(file, options, cache_dir=tmp_path / str(size), num_workers=1))
    many, few = stores
    assert len(many.manifest.parts) > len(few.manifest.parts)
    assert (len(many) <= 60) == bool(ops)
    assert (served(many), many.content_digest, many.warnings) == (served(few), few.content_digest, few.warnings)
    assert [many.origin(n) for n in range(len(many))] == [few.origin(n) for n in range(len(few))]
    lines = file.read_text().splitlines()
    for sample in range(len(few)):
        answer = few.decode(few.tokens(sample)[0][-40:-2])
        assert answer in lines[few.origin(sample)[1] - 1]


def test_a_process_keeps_only_so_many_parts_mapped(tmp_path, monkeypatch):
    store = prepare_source(write_rows(tmp_path / "a.jsonl", rows := documents(800)), num_workers=1)
    monkeypatch.setattr(folder, "_MOST_MAPPED", 1)
    assert [store.decode(each["input_ids"][:-1]) for each in store.__getitems__([799, 0, 400])] == [
        rows[n]["text"] for n in (799, 0, 400)
    ]
    assert len(store.stored._parts) == 1


def tar_of_pictures(folder):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for number in range(40):
            tar.add(picture(folder / "a.png", size=(60, 60), seed=number), f"{number}.png")
            (folder / "a.txt").write_text(f"Picture {number}.")
            tar.add(folder / "a.txt", f"{number}.txt")
    return content.getvalue()


@pytest.mark.parametrize("ops", [[], ["whitespace_normalization_mapper"]])
@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("name", ["a.jsonl", "a.tar"])
def test_a_remote_source_is_transferred_once_and_no_copy_stays(tmp_path, s3, monkeypatch, name, is_large, ops):
    if is_large:
        monkeypatch.setattr(tasks, "_SMALL_DOWNLOAD", 0)
    is_tar = name.endswith(".tar")
    content = tar_of_pictures(tmp_path) if is_tar else write_rows(tmp_path / name, documents(400)).read_bytes()
    url = s3.put(name, content)
    store = prepare_source(url, SourceOptions(ops=ops), cache_dir=tmp_path / "cache", num_workers=1)
    assert (len(store), s3.server.downloaded()) == (40 if is_tar else 400, len(content))
    assert list(tmp_path.glob("cache/shards/*/fetched/*")) == list(tmp_path.rglob("*.partial")) == []


def test_a_new_remote_file_is_the_only_one_fetched(tmp_path, s3):
    for number in range(3):
        s3.server.requests.clear()
        s3.put(f"{number}.jsonl", content := write_rows(tmp_path / "a", documents(100, number)).read_bytes())
        store = prepare_source(f"{s3.url}/*.jsonl", cache_dir=tmp_path / "cache", num_workers=1)
        assert (len(store), s3.server.downloaded()) == (100 * number + 100, len(content))


def test_a_common_fault_in_many_remote_files_ends_the_build_early(tmp_path, s3, monkeypatch):
    monkeypatch.setattr(building, "_LONG_BUILD_TASKS", 4)
    monkeypatch.setattr(building, "_SAMPLED_TASKS", 2)
    for number in range(6):
        s3.put(f"{number}.jsonl", f'{{"text": "{number}"}}\n' + "{oops\n" * 20)
    with pytest.raises(ValueError, match="40 of the 42 rows read so far"):
        prepare_source(f"{s3.url}/*.jsonl", cache_dir=tmp_path / "cache", num_workers=1)


def test_a_damaged_cut_is_made_again_and_a_foreign_one_is_not_run(tmp_path):
    file = write_rows(tmp_path / "a.jsonl", documents(3))

    def built_with(content):
        shutil.rmtree(tmp_path / "cache/stores")
        next(tmp_path.glob("cache/shards/*/*.cut")).write_bytes(content)
        return prepare_source(file, cache_dir=tmp_path / "cache")

    prepare_source(file, cache_dir=tmp_path / "cache")
    assert len(built_with(b"damaged")) == 3
    foreign = pickle.dumps(Path("a"))
    with pytest.raises(ValueError, match="names pathlib"):
        built_with(xxh3_64_digest(foreign) + foreign)
