import json

import pytest
import yaml


@pytest.fixture
def write_recipe(tmp_path):
    """Writes a recipe beside a.jsonl (100 rows of 10 tokens) and b.jsonl (50 rows of 30, then one of 200)."""
    texts = {"a": [f"a{i:08}" for i in range(100)], "b": [f"b{i:028}" for i in range(50)] + ["b" * 199]}
    for name, rows in texts.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in rows))

    def write(a=(), b=(), **keys):
        sources = [{"path": "a.jsonl", **dict(a)}, {"path": "b.jsonl", **dict(b)}]
        recipe = {"tokenizer": "bytes", "max_length": 64, "cache_dir": "cache", "sources": sources} | keys
        (tmp_path / "mix.yaml").write_text(yaml.safe_dump(recipe))
        return tmp_path / "mix.yaml"

    return write
