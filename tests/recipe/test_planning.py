import pickle
import shutil
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from packing import MixedPackedDataloader, build_plan, pack_samples
from packing.recipe import Recipe, build_folder, changed_sources

from_recipe = MixedPackedDataloader.from_recipe


def texts(dataset):
    return [dataset.datasets[0].decode(sample["input_ids"][:-1]) for pack in dataset for sample in pack]


def draws(plan):
    return np.bincount(plan.sources).tolist()


def test_a_recipe_serves_its_files_with_its_own_defaults(write_recipe):
    dataset = from_recipe(write_recipe(a={"epochs": 2}))
    assert Counter(texts(dataset)) == {f"a{i:08}": 2 for i in range(100)} | {f"b{i:028}": 1 for i in range(50)}
    assert dataset.plan == build_plan(
        [[10] * 100, [30] * 50 + [200]],
        [2, 1],
        64,
        "drop",
        mixing="exact",
        strategy="steady",
        names=["a", "b"],
        shuffle_by="name",
    )


def test_every_planning_option_reaches_the_plan_and_none_tokenizes_again(write_recipe):
    stores = [store.folder for store in from_recipe(write_recipe()).datasets]
    options = {"seed": 7, "mixing": "bridge", "strategy": "best_fit", "window": 9, "align": 4, "max_samples": 3}
    options["shuffle_by"] = "position"
    dataset = from_recipe(
        write_recipe(b={"sampling": "sequential"}, max_length=99, oversize_policy="extend", **options)
    )
    lengths = [store.lengths for store in dataset.datasets]
    assert dataset.plan == build_plan(lengths, [1, 1], 99, "extend", ["random", "sequential"], **options)
    assert [store.folder for store in dataset.datasets] == stores


def test_weights_and_budgets_count_what_is_served(write_recipe):
    plan = from_recipe(write_recipe(a={"weight": 1}, b={"weight": 3}, unit="tokens", total_tokens=4000)).plan
    assert np.bincount(plan.sources, plan.lengths).tolist() == [1000, 3000]
    assert plan.metadata["asked"] == {"unit": "tokens", "shares": pytest.approx([0.25, 0.75])}


def test_stages_take_epochs_or_weights(write_recipe):
    stages = [{"epochs": {"a": 0.5}}, {"weights": {"a": 1, "b": 1}, "total_samples": 100}]
    plan = from_recipe(write_recipe(stages=stages)).plan
    by_stage = [draws(plan.samples(*span)) for span in pairwise(plan.totals.stage_offsets)]
    assert by_stage == [[50], [50, 50]]
    assert len(set(plan.indices[plan.sources == 0].tolist())) == 100


def test_max_epochs_holds_over_all_stages_and_names_the_source(write_recipe):
    stages = [{"epochs": {"b": 1}}, {"weights": {"a": 1, "b": 1}, "total_samples": 100}]
    with pytest.raises(ValueError, match=r"stage 1: source 'b' would need 1 epochs.*at most 50 samples"):
        from_recipe(write_recipe(stages=stages, max_epochs=1.5))
    with pytest.raises(ValueError, match="source 'a' would get 2 epochs"):
        from_recipe(write_recipe(a={"epochs": 2}, max_epochs=1))


def test_further_passes_leave_the_first_alone(write_recipe):
    dataset = from_recipe(write_recipe())
    once, twice = list(dataset.plan), list(dataset.lasting(2 * len(dataset)).plan)
    assert twice[: len(once)] == once != twice[len(once) :]


def test_splits_by_fraction_share_no_row_and_do_not_move_with_the_seed(write_recipe):
    path = write_recipe(b={"test": 0}, validation=0.1, test=0.05, oversize_policy="extend")
    train, validation, test = (texts(from_recipe(path, split)) for split in ("train", "validation", "test"))
    assert len(train + validation + test) == len({*train, *validation, *test}) == 151
    assert all(text.startswith("a") for text in test)
    for keys, same in ({"seed": 9}, True), ({"split_seed": 9}, False):
        other = from_recipe(write_recipe(validation=0.1, oversize_policy="extend", **keys), "validation")
        assert (set(texts(pickle.loads(pickle.dumps(other)))) == set(validation)) == same


def test_a_split_can_be_a_file_of_its_own(write_recipe, tmp_path):
    (tmp_path / "held.jsonl").write_text('{"text": "held out"}\n')
    path = write_recipe(b={"validation": "held.jsonl"})
    assert texts(from_recipe(path, "validation")) == ["held out"]
    assert draws(from_recipe(path).plan) == [100, 50]
    with pytest.raises(ValueError, match="has no test split"):
        from_recipe(path, "test")


def test_a_split_that_loses_every_row_is_named(write_recipe, tmp_path):
    (tmp_path / "held.jsonl").write_text(f'{{"text": "{"x" * 99}"}}\n')
    with pytest.raises(ValueError, match="in the validation split: every sample is dropped"):
        from_recipe(write_recipe(b={"validation": "held.jsonl"}), "validation")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"a": {"validation": "b.jsonl"}}, "b.jsonl is validation data, and source 'b' also trains on it"),
        ({"a": {"validation": 0.1}, "b": {"path": "*.jsonl", "encoding": "latin-1"}}, "both read .*a.jsonl"),
        ({"a": {"validation": 0.99999}}, "no row left for training"),
    ],
)
def test_held_out_rows_cannot_reach_training(write_recipe, keys, message):
    with pytest.raises(ValueError, match=message):
        from_recipe(write_recipe(**keys))


def test_the_pack_samples_layout_is_planned_and_recorded(write_recipe):
    dataset = from_recipe(write_recipe(layout="pack_samples"))
    assert (dataset.plan.metadata["layout"], set(dataset.plan.lengths.tolist())) == ("pack_samples", {9, 29})
    assert len(pack_samples(dataset[0])["tokens"]) == 64


def test_bytes_are_not_taken_for_a_tokenizer_silently(write_recipe):
    with pytest.warns(UserWarning, match="names no `tokenizer`"):
        from_recipe(write_recipe(tokenizer=None))


def test_a_built_folder_serves_every_split_without_the_data_or_the_cache(write_recipe, tmp_path):
    path = write_recipe(validation=0.1)
    expected = {split: texts(from_recipe(path, split)) for split in ("train", "validation")}
    build_folder(Recipe.load(path), tmp_path / "plan")
    moved = (tmp_path / "plan").rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "a.jsonl").unlink()
    assert {split: texts(from_recipe(moved, split)) for split in expected} == expected
    assert (moved / "insight_mining/insight_mining.json").exists()


def test_building_again_replaces_everything_and_changes_are_named(write_recipe, tmp_path):
    recipe = Recipe.load(write_recipe(validation=0.1))
    plan = build_folder(recipe, tmp_path / "plan")
    shutil.copytree(tmp_path / "plan/validation", tmp_path / "old")
    assert changed_sources(plan) == []
    (tmp_path / "a.jsonl").write_text((tmp_path / "a.jsonl").read_text().replace("a0", "c0"))
    assert changed_sources(plan) == ["source 'a' has changed: its files or reading options"]

    assert changed_sources(build_folder(recipe, tmp_path / "plan")) == []
    assert len(list((tmp_path / "plan/stores").iterdir())) == 2
    shutil.rmtree(tmp_path / "plan/validation")
    (tmp_path / "old").rename(tmp_path / "plan/validation")
    with pytest.raises(ValueError, match="from another build"):
        from_recipe(tmp_path / "plan", "validation")


def test_a_plan_saved_without_stores_finds_its_data_or_says_that_it_changed(write_recipe, tmp_path):
    dataset = from_recipe(write_recipe())
    dataset.plan.save(tmp_path / "plan")
    assert texts(from_recipe(tmp_path / "plan")) == texts(dataset)
    (tmp_path / "b.jsonl").write_text('{"text": "other"}\n')
    with pytest.raises(ValueError, match="source 'b' has changed"):
        from_recipe(tmp_path / "plan")
    build_plan([[1]], [1], 8).save(tmp_path / "plan")
    with pytest.raises(ValueError, match="made from lengths"):
        from_recipe(tmp_path / "plan")


def test_a_stage_does_not_vanish_when_max_epochs_is_used_up(write_recipe):
    with pytest.raises(ValueError, match="stage 1: source 'b' has used up max_epochs=1"):
        from_recipe(write_recipe(stages=[{"weights": {"a": 1, "b": 1}}] * 2, max_epochs=1))


def test_a_link_cannot_carry_held_out_rows_into_training(write_recipe, tmp_path):
    (tmp_path / "latest.jsonl").symlink_to("a.jsonl")
    path = write_recipe(a={"path": ["a.jsonl", "latest.jsonl"]}, validation=0.1)
    assert set(texts(from_recipe(path))).isdisjoint(texts(from_recipe(path, "validation")))


def test_a_plan_is_not_built_into_a_folder_that_it_reads(write_recipe, tmp_path):
    with pytest.raises(ValueError, match="would be read as data"):
        build_folder(Recipe.load(write_recipe(a={"path": "."})), tmp_path / "plan")


def test_a_source_with_nothing_to_learn_is_refused_unless_it_is_off(project):
    project.write(a=["one"])
    project.write_rows("b", [{"input_ids": [1, 2, 3], "labels": [-100] * 3}])
    with pytest.raises(ValueError, match="source 'b' has no token under loss"):
        project.serve("a", "b")
    assert len(project.serve("a", {"path": "b.jsonl", "epochs": 0})) == 1


@pytest.mark.parametrize("prompt", ["Name a prime.", [{"role": "user", "content": "Name a prime."}]])
def test_pairs_need_their_task(project, prompt):
    project.write_rows("a", [{"prompt": prompt, "chosen": "Seven.", "rejected": "Eight."}])
    with pytest.raises(ValueError, match="task: preference"):
        project.serve("a", max_length=256)
