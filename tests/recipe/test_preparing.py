"""Folders and globs that hold more than training data."""

import re

import pytest
import yaml

from packing.prepare.readers.finding import FoundFiles
from packing.recipe import Recipe, plan_split
from tests.prepare.readers.helpers import write


def make(project, names):
    """Each file has one row, which is its number."""
    for number, name in enumerate(names.split()):
        write(project.root / "data" / name, f"row {number}" if name.endswith(".txt") else f'{{"text": "row {number}"}}')


@pytest.mark.parametrize(
    ("path", "train", "validation", "test"),
    [
        ("data", "train-00000-of-00002-ab12.jsonl train-00001-of-00002-c3d4.jsonl", "", "test-00000-of-00001-e5.jsonl"),
        ("data/*.jsonl", "train.jsonl", "dev.jsonl", ""),
        ("data/**", "train/a.txt train/b.txt", "val/a.txt", "test/c.txt"),
        ("data", "en/c4-train.0.json en/c4-train.1.json fr/c4-train.0.json", "en/c4-validation.0.json", ""),
        ("data", "wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"),
        ("data", "00.jsonl 01.jsonl", "val.jsonl", "test.jsonl"),
        ("data", "train_sft-0.jsonl extra.jsonl", "", "test_sft-0.jsonl test_sft-1.jsonl"),
        ("data", "my-eval-train.jsonl", "", "my-eval-test.jsonl"),
        ("data", "train-maths.jsonl", "", "test-physics.jsonl"),
    ],
)
def test_held_out_files_are_refused_with_keys_that_hold_them_out(project, path, train, validation, test):
    make(project, names := f"{train} {validation} {test}")
    with pytest.raises(ValueError, match=r"source 'data': .* holds held-out files") as refusal:
        project.serve({"path": path})
    assert not (project.root / "cache").exists()
    keys = yaml.safe_load("{" + re.search("`(.*)`", str(refusal.value))[1] + "}")
    for split, files in ("train", train), ("validation", validation), ("test", test):
        if files:
            expected = [f"row {names.split().index(name)}" for name in files.split()]
            assert sorted(project.texts(project.serve(keys, split=split))) == expected
    together = project.serve({"path": [each for paths in keys.values() for each in paths]})
    assert len(project.texts(together)) == len(names.split())


@pytest.mark.parametrize(
    "names",
    [
        "test-driven-development.txt training-a-dog.txt",
        "Train.txt Test.txt Cat.txt Dog.txt Fish.txt",
        "test-driven-development.jsonl cooking.jsonl dev.jsonl",
        "contest.jsonl trains.jsonl interval.jsonl",
        "test-0.jsonl test-1.jsonl validation-0.jsonl",
        "train/test-driven-development.txt train/cooking.txt",
    ],
)
def test_ordinary_files_are_all_read(project, names):
    make(project, names)
    assert len(project.texts(project.serve({"path": "data"}))) == len(names.split())


@pytest.mark.filterwarnings("ignore:.*several splits")
def test_a_report_says_that_training_would_be_refused_and_benchmarks_may_have_splits(project):
    make(project, "train.jsonl test.jsonl")
    plan = plan_split(Recipe.load(project.recipe({"path": "data"})), for_training=False)[1]
    assert "holds held-out files" in plan.provenance.refusal
    project.write(a=["see row 1", "clean"])
    assert project.texts(project.serve("a", decontaminate={"against": "data", "ngram": 2})) == ["clean"]


def test_the_same_rows_in_two_formats_are_refused(project):
    make(project, "a.jsonl a.json")
    with pytest.raises(ValueError, match="in several formats"):
        project.serve({"path": "data"})
    assert project.texts(project.serve({"path": "data/*.jsonl"})) == ["row 0"]
    assert len(project.texts(project.serve({"path": ["data/*.jsonl", "data/*.json"]}))) == 2


def test_a_corpus_of_text_is_not_passed_over_for_a_small_file_beside_it(project):
    make(project, "about.json a.txt b.txt")
    assert not FoundFiles(project.root / "data").refusals
    make(project, "about.json a.txt b.txt c.txt d.txt e.txt")
    with pytest.raises(ValueError, match=r"more in 5 text files .* `\*\*/\*\.txt`"):
        project.serve({"path": "data"})
    assert len(project.texts(project.serve({"path": "data/**/*.txt"}))) == 5
