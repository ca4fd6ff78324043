"""Sources that are no local files, and samples of several sequences."""

import json
import shutil
from pathlib import Path

import pytest

from packing import MixedPackedDataloader, PackCollator
from packing.cli import main
from packing.recipe import Recipe

from_recipe = MixedPackedDataloader.from_recipe
RELEASE = Path(__file__).parents[1] / "fixtures" / "release_1"


def test_rows_from_python_give_the_packs_of_a_file_and_stay_out_of_the_plan(project):
    import datasets

    texts = project.rows("a", 60)
    project.write(a=texts)
    rows = [{"text": text} for text in texts]
    for given in rows, datasets.Dataset.from_list(rows):
        source = {"name": "a", "dataset": given, "test": {"dataset": [{"text": "held"}]}}
        built = project.build("plan", source, validation=0.2)
        assert project.packs(built) == project.packs(project.serve("a", validation=0.2))
        assert project.texts(project.open("plan", "test")) == ["held"]
        assert texts[5] not in json.dumps(built.plan.provenance.recipe)
        assert main(["verify", str(project.root / "plan")]) == 0
    with pytest.raises(ValueError, match="were given from Python"):
        from_recipe(built.plan.provenance.recipe)
    with pytest.raises(ValueError, match="also trains on it"):
        project.serve({"name": "a", "dataset": rows, "test": {"dataset": rows}})


def test_a_tokenizer_object_gives_the_tokens_of_its_folder(project):
    from transformers import AutoTokenizer

    project.write(a=project.rows("a", 20))
    by_name, by_object = (
        [[sample["input_ids"].tolist() for sample in pack] for pack in project.build("plan", "a", tokenizer=tokenizer)]
        for tokenizer in (RELEASE / "tokenizer", AutoTokenizer.from_pretrained(RELEASE / "tokenizer"))
    )
    assert by_name == by_object


def test_a_hub_source_takes_its_held_out_split_and_is_recorded(project):
    (project.root / "set").mkdir()
    project.write(**{"set/train": project.rows("a", 20), "set/test": ["held"]})
    built = project.build("plan", {"hub": "set", "split": "train", "validation": {"split": "test"}})
    assert (built.source_names, len(project.texts(built))) == (["set"], 20)
    assert project.texts(project.open("plan", "validation")) == ["held"]
    assert built.plan.provenance.sources[0].origin["split"] == "train"


def test_a_path_that_looks_like_a_hub_name_says_so(project):
    with pytest.raises(FileNotFoundError, match="write `hub: HuggingFaceH4/no_robots`"):
        project.serve({"path": "HuggingFaceH4/no_robots"})


def test_a_url_is_a_path(project):
    import fsspec

    project.write(a=project.rows("a", 30))
    url = f"memory://{project.root.name}/a.jsonl"
    with fsspec.open(url, "wb") as file:
        file.write((project.root / "a.jsonl").read_bytes())
    remote = project.serve({"path": url}, validation=0.2, exclude=f"{url}:1")
    assert project.packs(remote) == project.packs(project.serve("a", validation=0.2, exclude="a.jsonl:1"))


@pytest.mark.parametrize("keys", [{}, {"validation": 0.2}])
def test_each_sequence_of_a_pair_is_aligned_in_the_plan(project, keys):
    pairs = [{"prompt": "q" * (i % 7 + 1), "chosen": "a" * (i + 1), "rejected": "b" * (i % 5 + 1)} for i in range(40)]
    (project.root / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    of_recipe = project.serve("pairs", task="preference", align=8, max_length=256, **keys)
    samples = [sample for pack in of_recipe for sample in pack]
    for dataset in (
        of_recipe,
        *(MixedPackedDataloader([own], [1], 256, align=8) for own in (samples, *of_recipe.datasets)),
    ):
        widths = [PackCollator(align=8)([pack])["input_ids"].shape[1] for pack in dataset]
        assert max(widths) <= 256
        assert sum(widths) == dataset.plan.lengths.sum()


def test_a_built_plan_takes_moved_images(project):
    shutil.copytree(RELEASE / "data/shapes", project.root / "shapes")
    project.build("plan", {"path": "shapes/metadata.csv"}, image_tokens=4, image_size=8, max_length=256)
    (project.root / "shapes").rename(project.root / "moved")
    moved = from_recipe(project.root / "plan", image_root=project.root / "moved")
    assert [sample["pixel_values"].shape[-1] for sample in moved[0]] == [8, 8]


def test_unread_columns_reach_the_plan(project):
    (project.root / "a.jsonl").write_text('{"text": "one", "id": 1, "url": "x"}\n')
    (facts,) = project.serve("a").plan.provenance.sources
    assert sorted(facts.unread_columns) == ["id", "url"]


def test_served_packs_know_their_sources(project):
    project.write(a=project.rows("a", 20), b=project.rows("b", 20))
    dataset = project.serve("a", "b")
    for pack, texts in zip(dataset, project.packs(dataset), strict=True):
        assert [dataset.source_names[source] for source in pack.sources] == [text[0] for text in texts]
    assert Recipe.load(dataset.plan.provenance.recipe).names == dataset.source_names
