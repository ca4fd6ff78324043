"""The stages of `plan_recipe`, each called alone."""

import shutil

from packing.recipe import Recipe, plan_recipe
from packing.recipe.pipeline import open_earlier_run
from packing.recipe.planning import Samples, plan_training
from packing.recipe.preparing import prepare_sources
from packing.select import select


def test_only_the_first_stage_reads_the_users_files(project):
    (project.root / "data").mkdir()
    project.write(**{"data/a": project.rows("a", 200), "data/dev": project.rows("dev", 10)})
    (project.root / "data/bad.txt").write_text("a.jsonl:3\n")
    source, keys = {"path": "data/a.jsonl", "test": "data/dev.jsonl"}, {"validation": 0.1, "exclude": "data/bad.txt"}
    project.build("first", source, **keys)
    recipe = Recipe.load(project.recipe(source, continue_from={"plan": "first", "packs": 5}, seed=1, **keys))
    whole = plan_recipe(recipe)

    sources = prepare_sources(recipe).sources
    shutil.rmtree(project.root / "data")
    earlier = open_earlier_run(recipe)
    selection = select(sources, recipe.split_seed, earlier.histories(sources))
    samples = Samples(selection.datasets("train"), recipe.options)
    assert plan_training(recipe, samples, earlier.continued(selection), cache=False) == whole["train"].plan
    assert list(whole) == ["train", *selection.held_out] == ["train", "validation", "test"]
