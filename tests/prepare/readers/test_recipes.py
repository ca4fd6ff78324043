"""Each kind of source from a recipe to served packs."""

import shutil
import zipfile

import datasets
import pytest

from packing import MixedPackedDataloader
from packing.prepare import SourceOptions, prepare_source
from packing.recipe import Recipe, build_folder, changed_sources
from tests.prepare.readers.helpers import jsonl, megatron_pair, png, write
from tests.prepare.readers.servers import SECRET
from tests.prepare.readers.test_webdataset import samples, shard

RECORDS = [{"prompt": f"Question {number}?", "completion": f"é {number}"} for number in range(50)]


def recipe(*sources):
    return Recipe.load({"sources": list(sources)}, tokenizer="bytes", max_length=512, image_tokens=4, image_size=4)


def served(dataset):
    """Each sample's ids, mask and pixels, in the order of the plan."""
    packs = (dataset[index] for index in range(len(dataset)))
    return [{key: value.tolist() for key, value in sample.items()} for pack in packs for sample in pack]


def built(folder, *sources):
    build_folder(recipe(*sources), folder)
    return served(MixedPackedDataloader.from_recipe(folder))


def test_rows_from_memory_give_the_tokens_of_the_file(tmp_path):
    kinds = [write(tmp_path / "a.jsonl", jsonl(RECORDS)), RECORDS, datasets.Dataset.from_list(RECORDS)]
    stores = [prepare_source(given, SourceOptions(tokenizer="bytes")) for given in kinds]
    from_file, *others = ([[each.tolist() for each in store.tokens(i)] for i in range(50)] for store in stores)
    assert others == [from_file] * 2


def make_data(folder):
    write(folder / "rows/a.jsonl", jsonl(RECORDS))
    megatron_pair(folder / "corpus", [[1, 2, 3], [4, 5]])
    shard(folder / "tars/0.tar", samples(3))
    write(folder / "pairs/a.png", png("red"))
    write(folder / "pairs/a.txt", "Red")
    write(folder / "zipped.csv", "image,caption\nblue.png,Blue\n")
    with zipfile.ZipFile(folder / "images.zip", "w") as archive:
        archive.writestr("blue.png", png("blue"))


def sources_in(place):
    names = ("rows/*.jsonl", "corpus", "tars/{0..0}.tar", "pairs")
    zipped = {"path": f"{place}/zipped.csv", "image_root": f"{place}/images.zip"}
    return [*({"path": f"{place}/{name}"} for name in names), zipped]


def test_a_bucket_serves_what_a_disk_does_and_a_warm_start_fetches_no_data(tmp_path, s3, monkeypatch):
    monkeypatch.setenv("PACKPLAN_CACHE", str(tmp_path / "work/cache"))
    make_data(tmp_path / "data")
    url = s3.put_folder(tmp_path / "data")
    local = built(tmp_path / "local", *sources_in(tmp_path / "data"))
    assert sum("pixel_values" in sample for sample in local) == 5
    assert built(tmp_path / "work/plan", *sources_in(url)) == local
    s3.server.requests.clear()
    plan = MixedPackedDataloader.from_recipe(recipe(*sources_in(url))).plan
    assert not changed_sources(plan)
    assert s3.server.downloaded() == 0
    for file in (tmp_path / "work").rglob("*"):
        assert not file.is_file() or SECRET.encode() not in file.read_bytes()


def test_tars_pairs_and_zips_can_move(tmp_path):
    make_data(tmp_path / "first")
    before = built(tmp_path / "plan", *sources_in(tmp_path / "first"))
    shutil.move(tmp_path / "first", tmp_path / "second")
    assert built(tmp_path / "plan", *sources_in(tmp_path / "second")) == before


def test_an_image_that_is_swapped_inside_a_tar_is_not_served(tmp_path):
    file = shard(tmp_path / "a.tar", samples(3))
    build_folder(recipe({"path": str(file)}), tmp_path / "plan")
    shard(file, samples(3, first=3))
    with pytest.raises(ValueError, match=r"a\.tar"):
        served(MixedPackedDataloader.from_recipe(tmp_path / "plan"))
