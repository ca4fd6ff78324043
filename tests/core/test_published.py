"""What `packplan build` writes: on a disk, or in an object store."""

# ruff: noqa: F811

import contextlib
import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from packing import MixedPackedDataloader
from packing.cli import main
from packing.core import published
from packing.prepare import prepare_source
from packing.prepare.build import preparing
from packing.recipe import Recipe, build_folder, folder, open_split
from tests.prepare.readers.servers import s3, s3_server  # noqa: F401
from tests.prepare.support import about, picture, served, write_rows
from tests.store.test_damage import flip

RELEASED = Path(__file__).parents[1] / "fixtures" / "release_1"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PACKPLAN_CACHE", str(tmp_path / "cache"))


def recipe(place, word):
    file = write_rows(place / f"{word}.jsonl", [{"text": f"{word} {n}"} for n in range(20)])
    return Recipe.load({"tokenizer": "bytes", "max_length": 64, "validation": 0.2, "sources": [{"path": str(file)}]})


def words(place):
    """The first word of every sample that the two splits serve."""
    datasets = [open_split(place, split)[0][0] for split in ("train", "validation")]
    assert all(each.store.folder.parents[1] == published.local_folder(place) for each in datasets)
    return [each.decode(sample["input_ids"]).split()[0] for each in datasets for sample in each]


def test_two_builds_into_one_folder_leave_one_of_them_whole(tmp_path, monkeypatch):
    copy_store, both_copied = folder.copy_store, threading.Barrier(2)

    def copy_and_wait(*given, **how):
        copy_store(*given, **how)
        with contextlib.suppress(threading.BrokenBarrierError):  # As it is when the other has to wait for the lock.
            both_copied.wait(0.5)

    recipes = [recipe(tmp_path, word) for word in ("one", "other")]
    monkeypatch.setattr(folder, "copy_store", copy_and_wait)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(build_folder, recipes, [tmp_path / "plan"] * 2))
    assert words(tmp_path / "plan") in (["one"] * 20, ["other"] * 20)


def test_building_again_mends_a_damaged_store(tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "_ALWAYS_CHECKED_BYTES", 0)
    build_folder(recipe(tmp_path, "word"), tmp_path / "plan")
    flip(next(tmp_path.glob("plan/stores/*/part-*.bin")), 0)
    assert main(["verify", str(tmp_path / "plan")]) == 1
    build_folder(recipe(tmp_path, "word"), tmp_path / "plan")
    assert (main(["verify", str(tmp_path / "plan")]), words(tmp_path / "plan")) == (0, ["word"] * 20)


def test_a_full_output_disk_is_named(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    prepare_source(recipe(tmp_path, "word").sources[0].paths)
    monkeypatch.setattr(Path, "hardlink_to", full)
    monkeypatch.setattr(shutil, "copyfile", full)
    with pytest.raises(OSError, match=f"no room for the plan in {tmp_path / 'plan'}.*another folder"):
        build_folder(recipe(tmp_path, "word"), tmp_path / "plan")


def test_a_built_plan_takes_the_folder_that_its_images_have_moved_to(tmp_path):
    picture(tmp_path / "data/cat.png")
    source = {"name": "cats", "path": str(write_rows(tmp_path / "data/a.jsonl", [about("cat.png")]))}
    build_folder(
        Recipe.load({"tokenizer": "bytes", "max_length": 256, "image_size": 4, "sources": [source]}), tmp_path / "plan"
    )
    before = served(open_split(tmp_path / "plan")[0][0])
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    for root in moved, {"cats": moved}:
        assert served(open_split(tmp_path / "plan", image_root=root)[0][0]) == before
    with pytest.raises(ValueError, match="cats"):
        open_split(tmp_path / "plan", image_root={"cat": moved})


def test_a_released_megatron_store_decodes_with_its_tokenizer_or_as_numbers(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))
    ids, _ = (store := open_split("plan")[0][-1]).tokens(0)
    numbers = "".join(f"{number} " for number in ids)
    assert store.decode(ids) == open_split("plan")[0][1].decode(ids) != numbers
    shutil.rmtree("tokenizer")
    assert open_split("plan")[0][-1].decode(ids) == numbers


def test_a_plan_at_a_url_is_fetched_once_for_all_who_serve_it(tmp_path, s3, monkeypatch):
    plan = build_folder(recipe(tmp_path, "word"), f"{s3.url}/plan")
    monkeypatch.setenv("PACKPLAN_CACHE", str(tmp_path / "another machine"))
    fetch, fetches = published._fetch, []
    monkeypatch.setattr(published, "_fetch", lambda *given: fetches.append(fetch(*given)))
    with ThreadPoolExecutor(3) as pool:
        ranks = list(pool.map(MixedPackedDataloader.from_recipe, [f"{s3.url}/plan"] * 3))
    assert ([rank.plan for rank in ranks], len(fetches)) == ([plan] * 3, 1)
    assert np.array_equal(ranks[0][0][0]["input_ids"], ranks[2][0][0]["input_ids"])
    assert words(f"{s3.url}/plan") == ["word"] * 20


def tokenizers_in(place):
    files = list(place.rglob("tokenizer.json"))
    return len(files), len({file.stat().st_ino for file in files})


def test_the_stores_of_a_plan_share_one_tokenizer_wherever_they_go(tmp_path, s3, monkeypatch):
    sources = [{"path": str(write_rows(tmp_path / f"{n}.jsonl", [{"text": f"row {n}"}]))} for n in range(3)]
    mix = Recipe.load({"tokenizer": str(RELEASED / "tokenizer"), "max_length": 64, "sources": sources})
    build_folder(mix, f"{s3.url}/plan")
    assert tokenizers_in(tmp_path / "cache") == (6, 1)

    link = Path.hardlink_to

    def not_to_the_cache(target, source):
        if source.is_relative_to(tmp_path / "cache"):
            raise OSError(errno.EXDEV, "another disk")
        link(target, source)

    monkeypatch.setattr(Path, "hardlink_to", not_to_the_cache)
    build_folder(mix, tmp_path / "plan")
    assert tokenizers_in(tmp_path / "plan") == (3, 1)

    monkeypatch.setenv("PACKPLAN_CACHE", str(tmp_path / "another machine"))
    stores, _ = open_split(f"{s3.url}/plan")
    assert tokenizers_in(tmp_path / "another machine") == (3, 1)
    assert [(store.check(), store.decode(store.tokens(0)[0])[:5]) for store in stores] == [
        ([], f"row {n}") for n in range(3)
    ]
    assert len(s3.system.glob(f"{s3.url}/plan/stores/*/tokenizer.json")) == 3


def test_an_upload_that_is_cut_short_leaves_the_plan_before_it(tmp_path, s3, monkeypatch):
    write, url = published.upload, f"{s3.url}/plan"

    def failing_last(target, content):
        if target == f"{url}/manifest.json":
            raise ConnectionError
        write(target, content)

    build_folder(recipe(tmp_path, "first"), url)
    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(published, "upload", failing_last)
        build_folder(recipe(tmp_path, "second"), url)
    monkeypatch.setenv("PACKPLAN_CACHE", str(tmp_path / "another machine"))
    assert words(url) == ["first"] * 20
    build_folder(recipe(tmp_path, "second"), url)
    assert words(url) == ["second"] * 20


def test_a_folder_that_another_tool_uploaded_is_served(tmp_path, s3):
    build_folder(recipe(tmp_path, "word"), tmp_path / "plan")
    with pytest.raises(FileNotFoundError, match="there is no plan at"):
        open_split(f"{s3.url}/plan")
    s3.system.put(str(tmp_path / "plan"), f"{s3.url}/plan", recursive=True)
    assert words(f"{s3.url}/plan") == ["word"] * 20
