"""Runs what the manual shows."""

import re
import shlex
import shutil
import sys
import types
from pathlib import Path

import pytest

from packing.cli import main
from packing.recipe import Recipe
from packing.recipe.document import read_yaml

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, language)], ids=lambda p: p.name)


@pytest.fixture(autouse=True)
def beside_the_examples(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pages_with("python")
def test_the_python_on_a_page_runs_from_top_to_bottom(page, monkeypatch):
    module = types.ModuleType("documented")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for number, code in enumerate(blocks(page, "python")):
        exec(compile(code, f"{page.name}, block {number}", "exec"), vars(module))


@pages_with("yaml")
def test_the_recipes_on_a_page_are_valid(page):
    for text in blocks(page, "yaml"):
        Path("shown.yaml").write_text(text)
        document = read_yaml(Path("shown.yaml"))
        Recipe.load({"max_length": 8, "sources": ["data.jsonl"]} | document)


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_the_commands_that_a_newcomer_types_succeed(page):
    lines = [line for block in blocks(ROOT / page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("packplan ")]
    assert [main(command) for command in commands] == [0] * len(commands) != []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
