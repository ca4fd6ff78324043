"""What the first release stored still opens, verifies, serves the same batches and resumes."""

import json
import pkgutil
import shutil
from pathlib import Path

import pytest

from packing import MixedPackedDataloader, PackBatchSampler
from packing.cli import main
from tests.release.observed import arguments_of, split_facts

FIXTURE = Path(__file__).parents[1] / "fixtures" / "release_1"
RELEASED = json.loads((FIXTURE / "released.json").read_text())
SIGNATURES = json.loads((FIXTURE / "signatures.json").read_text())
BUILT_OR_RECIPE = pytest.mark.parametrize("given", ["plan", "mix.yaml"])


@pytest.fixture(autouse=True)
def in_a_copy_with_an_empty_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))
    monkeypatch.setenv("PACKPLAN_CACHE", str(tmp_path / "cache"))


@BUILT_OR_RECIPE
@pytest.mark.parametrize("split", RELEASED["splits"])
def test_the_plan_sources_and_batches_are_the_same(given, split):
    assert split_facts(given, split) == RELEASED["splits"][split]


@BUILT_OR_RECIPE
@pytest.mark.filterwarnings("ignore:the last 1 of")
def test_a_sampler_resumes(given):
    dataset = MixedPackedDataloader.from_recipe(given)
    sampler = PackBatchSampler(dataset, global_batch_size=2)
    sampler.load_state_dict(RELEASED["sampler_state"])
    assert list(sampler) == [[pack] for pack in range(4, 18)]


@pytest.mark.parametrize("command", ["verify plan", "inspect plan", "show plan --pack 0"])
def test_the_command_takes_the_built_plan(command):
    assert main(command.split()) == 0


def test_building_again_gives_no_difference():
    assert main(["build", "mix.yaml", "-o", "again"]) == 0
    assert main(["diff", "plan", "again"]) == 0


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_public_name_takes_its_released_arguments(name):
    value, released = pkgutil.resolve_name(name), SIGNATURES[name]
    if released is None:
        return
    now = arguments_of(value)
    positional = [argument for argument in released if argument[1].startswith("POSITIONAL")]
    assert now[: len(positional)] == positional
    assert [argument for argument in released if argument not in now] == []
    added = [argument for argument in now if argument not in released]
    assert all(default is not None or kind.startswith("VAR") for _, kind, default in added)
