"""Records a release's fixture: python -m tests.release.record NAME, with that release's `packing` on the path."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from packing import MixedPackedDataloader, PackBatchSampler
from packing.loader.resume import identity_of
from packing.prepare import SourceOptions, prepare_source
from packing.recipe import Recipe, build_folder
from tests.release.observed import split_facts

FIXTURES = Path(__file__).absolute().parents[1] / "fixtures"
RUNS = "first", "second"


def copy_inputs(folder):
    """The data, the tokenizer and the recipes, which all releases share."""
    for part in "release_1/data", "release_1/tokenizer", "release_2/data":
        shutil.copytree(FIXTURES / part, folder / Path(part).name, dirs_exist_ok=True)
    for run in RUNS:
        shutil.copy(FIXTURES / f"release_2/{run}.yaml", folder)


def loader_of_a_store(**options):
    store = prepare_source("data/chats.jsonl", SourceOptions(tokenizer="tokenizer", **options))
    return MixedPackedDataloader([store], [1], 128, lengths=[store.lengths])


def loader_of_trees():
    rollouts = [{"input_ids": [n % 3] * 6 + [n % 2, n], "loss_mask": [0] * 6 + [1, 1]} for n in range(30)]
    return MixedPackedDataloader([rollouts], [1], 16, strategy="steady", share_prefixes=True)


def state_after_two_steps(dataset):
    return PackBatchSampler(dataset, global_batch_size=2).state_dict(steps_done=2)


def record(target):
    recorded = {}
    for run in RUNS:
        recipe = Recipe.load(f"{run}.yaml")
        build_folder(recipe, run)
        dataset = MixedPackedDataloader.from_recipe(run)
        recorded[run] = {
            "splits": {split: split_facts(run, split) for split in recipe.splits},
            "sampler_state": state_after_two_steps(dataset),
            "bridge_identity": identity_of(dataset.plan, dataloader_type="single", fixed_pack_idx=None),
        }
    loader_of_a_store().plan.save("of_a_store")
    recorded["of_a_store"] = {"sampler_state": state_after_two_steps(loader_of_a_store())}
    loader_of_trees().plan.save("of_trees")
    recorded["of_trees"] = {"sampler_state": state_after_two_steps(loader_of_trees())}
    for name in recorded:
        shutil.rmtree(target / name, ignore_errors=True)
        shutil.copytree(name, target / name, ignore=shutil.ignore_patterns(".*"))
    (target / "released.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PACKPLAN_CACHE"] = f"{scratch}/cache"
        copy_inputs(Path(scratch))
        os.chdir(scratch)
        record(FIXTURES / sys.argv[1])
