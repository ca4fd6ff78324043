"""Only what changed is done again, and the outcome is that of a build from nothing."""

import json
import os
import subprocess
import sys
import tempfile
import time

import pytest

from packing.core import stamps
from packing.prepare import SourceOptions, prepare_source
from packing.prepare.build import image_check
from packing.prepare.build.shard_pass import ShardPass
from tests.prepare.support import about, chat, contents, picture, rows_of_a_shard, write_rows


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Builds `data`, and gives the files of each shard that was tokenized for it."""
    run, done = ShardPass.run, []

    def counted(self, shard, number, paths):
        done.append([file.removeprefix(f"{tmp_path}/data/") for file in shard.files])
        return run(self, shard, number, paths)

    def build(pattern="data/*.jsonl", **options):
        how = tmp_path / pattern, SourceOptions(**options)
        cold = prepare_source(*how, cache_dir=tempfile.mkdtemp(dir=tmp_path), num_workers=1)
        done.clear()
        store = prepare_source(*how, cache_dir=tmp_path / "cache", num_workers=1)
        assert (store.fingerprint, contents(store)) == (cold.fingerprint, contents(cold))
        return done

    monkeypatch.setattr(ShardPass, "run", counted)
    return build


@pytest.mark.parametrize("ops", [[], ["document_deduplicator"]])
def test_a_new_file_or_appended_rows_redo_only_their_shard(tmp_path, build, ops):
    write_rows(tmp_path / "data/b.jsonl", rows := [row for number in range(6) for row in rows_of_a_shard(number)])
    assert len(build(ops=ops)) > 2
    write_rows(tmp_path / "data/b.jsonl", [*rows, chat("one", "more"), rows[0]])
    assert build(ops=ops) == [["b.jsonl"]]
    write_rows(tmp_path / "data/a.jsonl", rows_of_a_shard(3))
    assert build(ops=ops) == [["a.jsonl"]]


def test_a_replaced_image_redoes_only_its_shard(tmp_path, build):
    for number in range(3):
        picture(tmp_path / f"data/{number}.png", seed=number)
        write_rows(tmp_path / f"data/{number}.jsonl", [about(f"{number}.png"), *rows_of_a_shard(number)])
    assert len(build()) == 3
    for seed, redone in (7, [["1.jsonl"]]), (8, [["1.jsonl"]]), (7, []), (1, []):
        picture(tmp_path / "data/1.png", seed=seed)
        assert build() == redone


def test_the_same_rows_in_two_folders_keep_their_own_images(tmp_path, build):
    for folder in "ab":
        picture(tmp_path / f"data/{folder}/1.png", seed=ord(folder))
        write_rows(tmp_path / f"data/{folder}/rows.jsonl", [about("1.png"), *rows_of_a_shard(0)])
    assert build("data/*/rows.jsonl") == [["a/rows.jsonl"], ["b/rows.jsonl"]]
    store = prepare_source(tmp_path / "data/*/rows.jsonl", SourceOptions(image_size=4), cache_dir=tmp_path / "cache")
    assert (store[0]["pixel_values"] != store[8]["pixel_values"]).any()


def test_tiny_files_share_shards_and_keep_their_names(tmp_path, build):
    for number in range(600):
        write_rows(tmp_path / f"data/{number:03}.jsonl", [{"text": str(number)}])
    assert len(build()) < 12
    store = prepare_source(tmp_path / "data", cache_dir=tmp_path / "cache")
    assert [store.origin(n) for n in range(600)] == [(f"{tmp_path}/data/{n:03}.jsonl", 1) for n in range(600)]
    assert store.decode(store[432]["input_ids"]) == "432<|endoftext|>"


@pytest.fixture
def images(tmp_path, monkeypatch):
    """A source of ten images, and a function that prepares it and gives its fingerprint and the images looked at."""
    stamp_of, seen = stamps.stamp_of, []
    monkeypatch.setattr(stamps, "_SETTLING_NS", -(10**9))
    monkeypatch.setattr(stamps, "stamp_of", lambda path: seen.append(str(path)) or stamp_of(path))
    monkeypatch.setattr(image_check, "SAMPLED", 2)
    file = write_rows(tmp_path / "a.jsonl", [about(picture(tmp_path / f"{n}.png", seed=n).name) for n in range(10)])

    def start(check_images="all"):
        seen.clear()
        store = prepare_source(file, SourceOptions(check_images=check_images), cache_dir=tmp_path / "cache")
        return store.fingerprint, sum(path.endswith(".png") for path in seen)

    return start


def test_the_user_chooses_how_many_images_a_start_looks_at(tmp_path, images):
    first, _ = images()
    assert [images(how) for how in ("all", "sample", "none")] == [(first, 10), (first, 2), (first, 0)]
    picture(tmp_path / "5.png", size=(9, 9))
    assert images("none") == (first, 0)
    second, _ = images("sample")
    assert images("none")[0] == images("all")[0] == second != first


def test_one_rank_looks_at_the_images_for_all(tmp_path, images, monkeypatch):
    first, _ = images()
    monkeypatch.setattr(image_check, "_START_MARGIN_SECONDS", 0)  # This process may be only a moment old.
    program = "from packing.prepare import prepare_source; prepare_source('a.jsonl', cache_dir='cache')"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert [images(), images()] == [(first, 0), (first, 10)]


def test_a_rank_does_not_rely_on_a_check_from_just_before_its_start(tmp_path, images):
    first, _ = images()
    picture(tmp_path / "5.png", size=(9, 9))
    (last,) = (tmp_path / "cache/digests").glob("*.last")
    last.write_text(json.dumps(json.loads(last.read_text()) | {"began": time.time()}))
    program = "from packing.prepare import prepare_source as p; print(p('a.jsonl', cache_dir='cache').fingerprint)"
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, env=os.environ | {"WORLD_SIZE": "2"}
    )
    assert printed.decode().strip() == images()[0] != first


def test_an_image_that_many_shards_of_a_file_name_is_watched_once(tmp_path):
    for number in range(3):
        picture(tmp_path / f"{number}.png", seed=number)
    file = write_rows(tmp_path / "a.jsonl", [about(f"{n // 7 % 3}.png", answer="x" * 5000) for n in range(150)])
    watched = contents(prepare_source(file))["watched.jsonl"].splitlines()
    assert list(map(json.loads, watched)) == [[0, f"r{number}.png"] for number in range(3)]
