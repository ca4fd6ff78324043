import json

import pytest
import yaml

from packing import MixedPackedDataloader
from packing.recipe import Recipe, build_folder


@pytest.fixture
def write_recipe(tmp_path):
    """Writes a recipe beside a.jsonl (100 rows of 10 tokens) and b.jsonl (50 rows of 30, then one of 200)."""
    texts = {"a": [f"a{i:08}" for i in range(100)], "b": [f"b{i:028}" for i in range(50)] + ["b" * 199]}
    for name, rows in texts.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in rows))

    def write(a=(), b=(), **keys):
        sources = [{"path": "a.jsonl", **dict(a)}, {"path": "b.jsonl", **dict(b)}]
        recipe = {"tokenizer": "bytes", "max_length": 64, "cache_dir": "cache", "sources": sources}
        recipe |= {"oversize_policy": "drop"} | keys
        (tmp_path / "mix.yaml").write_text(yaml.safe_dump(recipe))
        return tmp_path / "mix.yaml"

    return write


class Project:
    """A folder of text files, and recipes over them."""

    def __init__(self, root):
        self.root = root

    def write(self, **files):
        for name, texts in files.items():
            (self.root / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))

    def write_rows(self, name, rows):
        (self.root / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def recipe(self, *sources, **keys):
        listed = [{"path": f"{each}.jsonl"} if isinstance(each, str) else each for each in sources]
        fixed = {"root": self.root, "tokenizer": "bytes", "cache_dir": "cache", "num_workers": 0}
        return fixed | {"max_length": 64, "sources": listed} | keys

    def serve(self, *sources, split="train", **keys):
        return MixedPackedDataloader.from_recipe(self.recipe(*sources, **keys), split)

    def build(self, folder, *sources, **keys):
        build_folder(Recipe.load(self.recipe(*sources, **keys)), self.root / folder)
        return self.open(folder)

    def open(self, folder, split="train"):
        return MixedPackedDataloader.from_recipe(self.root / folder, split)

    @staticmethod
    def rows(name, count, start=0):
        return [f"{name}{i}" + "." * (i * 7 % 23) for i in range(start, start + count)]

    @staticmethod
    def packs(dataset):
        """Each pack's texts, without end tokens."""
        return [[bytes(ids[ids < 256].tolist()).decode() for ids in (s["input_ids"] for s in pack)] for pack in dataset]

    def texts(self, dataset, start=0, stop=None):
        return [text for pack in self.packs(dataset)[start:stop] for text in pack]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
