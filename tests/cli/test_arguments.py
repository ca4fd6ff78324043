import json
import runpy
from pathlib import Path

import jsonschema
import pytest
import yaml

from packing.recipe.keys import RecipeKeys

ROOT = Path(__file__).parents[2]


def test_the_reference_pages_are_current():
    for path, text in runpy.run_path(str(ROOT / "scripts/write_reference.py"))["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "Run scripts/write_reference.py."


@pytest.fixture
def schema(packplan):
    status, out, _ = packplan("schema")
    assert status == 0
    jsonschema.Draft202012Validator.check_schema(json.loads(out))
    return jsonschema.Draft202012Validator(json.loads(out))


@pytest.mark.parametrize(
    "text",
    [
        (ROOT / "examples/mix.yaml").read_text(),
        "{max_length: '2,048', validation: 2%, total_tokens: 500M, sources: [a.jsonl, {path: [b, c], ignore: id}]}",
        "{max_length: 8, sources: [{hub: a/b, validation: {split: dev}, header: 3}], stages: [{weights: {b: 1%}}]}",
    ],
)
def test_the_schema_takes_what_recipes_take(schema, text):
    RecipeKeys(**yaml.safe_load(text))
    schema.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "change",
    [{"max_lenght": 8}, {"seed": "many"}, {"strategy": "tight"}, {"sources": [{"path": "a", "seed": 1}]}, {"loss": 1}],
)
def test_the_schema_finds_mistakes(schema, change):
    assert not schema.is_valid({"max_length": 8, "sources": ["a"]} | change)
