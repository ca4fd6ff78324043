"""What each release stored opens, verifies, serves the same batches, resumes and can be continued from."""

import json
import pickle
import shutil
from collections import Counter
from pathlib import Path

import pytest

from packing import MixedPackedDataloader, PackBatchSampler, PackPlan, build_plan
from packing.cli import main
from packing.loader.resume import check_resume, identity_of
from packing.prepare import SourceOptions, TokenStore, current_key
from packing.recipe import Recipe, build_folder
from tests.prepare.support import chat, picture
from tests.release.observed import batch_digests, split_facts
from tests.release.record import FIXTURES, RUNS, copy_inputs, loader_of_a_store, loader_of_trees

LATER = "release_2", "release_3"
RECORDED = {name: json.loads((FIXTURES / name / "released.json").read_text()) for name in LATER}
RECORDED["release_1"] = {"plan": json.loads((FIXTURES / "release_1/released.json").read_text())}
LATER_RUNS = [(release, run) for release in LATER for run in RUNS]
EVERY_FOLDER = pytest.mark.parametrize(("release", "run"), [("release_1", "plan"), *LATER_RUNS])
EVERY_LATER_RELEASE = pytest.mark.parametrize("release", LATER)
from_recipe = MixedPackedDataloader.from_recipe


@pytest.fixture(autouse=True)
def in_a_copy_with_an_empty_cache(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / release, tmp_path / "copy"))
    monkeypatch.setenv("PACKPLAN_CACHE", str(tmp_path / "cache"))
    copy_inputs(tmp_path / "copy")


def resumed(dataset, release, run):
    """The first pack that is served after the recorded state."""
    sampler = PackBatchSampler(dataset, global_batch_size=2)
    sampler.load_state_dict(RECORDED[release][run]["sampler_state"])
    return next(iter(sampler))[0]


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def samples_in(packs):
    return Counter(tuple(sample["input_ids"].tolist()) for pack in packs for sample in pack)


def assert_same_packs(given, release, run):
    for split, then in RECORDED[release][run]["splits"].items():
        assert split_facts(given, split) == {name: then[name] for name in ("fingerprint", "batches")}


@EVERY_FOLDER
def test_a_built_folder_serves_resumes_and_verifies_and_stays_as_it_is(release, run):
    before = files_in(run)
    assert_same_packs(run, release, run)
    dataset = pickle.loads(pickle.dumps(from_recipe(run)))
    assert batch_digests(dataset) == RECORDED[release][run]["splits"]["train"]["batches"]
    assert resumed(dataset, release, run) == 4
    for command in f"verify {run}", f"verify {run}/validation", f"inspect {run}", f"show {run} --pack 0":
        assert main(command.split()) == 0
    assert files_in(run) == before


@EVERY_FOLDER
def test_verify_finds_a_changed_source(release, run, capsys):
    with Path("data/chats.jsonl").open("a") as file:
        print(json.dumps(chat("New?", "Yes.")), file=file)
    assert main(["verify", run]) == 1
    assert "'chats' has changed: its files or reading options" in " ".join(capsys.readouterr().out.split())


@EVERY_FOLDER
def test_a_plan_that_is_saved_again_is_the_same(release, run):
    before = PackPlan.load(run)
    before.save(run)
    assert PackPlan.load(run).metadata == before.metadata
    assert_same_packs(run, release, run)


@EVERY_FOLDER
def test_a_run_continues_from_a_built_folder(release, run):
    old, held_out = from_recipe(run), samples_in(from_recipe(run, "validation"))
    source = {"path": "data/chats.jsonl", "epochs": 3, "validation": 0.2}
    keys = {"tokenizer": "tokenizer", "max_length": 128, "continue_from": {"plan": run, "packs": 4}}
    build_folder(Recipe.load(keys | {"sources": [source]}), "next")
    shutil.rmtree(run)
    new = from_recipe("next")
    assert batch_digests(new)[:4] == RECORDED[release][run]["splits"]["train"]["batches"][:4]
    assert samples_in(from_recipe("next", "validation")) == held_out
    assert not held_out.keys() & samples_in(new).keys()
    assert (len(old) > 4, resumed(new, release, run), main(["verify", "next"])) == (True, 4, 0)


@pytest.mark.parametrize(("release", "run"), LATER_RUNS)
def test_a_recipe_keeps_its_packs_and_its_checkpoints(release, run):
    assert_same_packs(f"{run}.yaml", release, run)
    dataset = from_recipe(f"{run}.yaml")
    assert resumed(dataset, release, run) == resumed(dataset.plan, release, run) == 4
    serving = {"dataloader_type": "single", "fixed_pack_idx": None}
    check_resume(dataset.plan, RECORDED[release][run]["bridge_identity"], None, allow_changed_data=False, **serving)


@EVERY_LATER_RELEASE
def test_building_again_gives_no_difference(release):
    assert main(["build", "first.yaml", "-o", "again"]) == 0
    assert main(["diff", "first", "again"]) == main(["diff", "again", "first"]) == 0


@EVERY_LATER_RELEASE
def test_a_checkpoint_resumes_on_a_continuation_of_its_recipe(release):
    shutil.rmtree("first")
    assert resumed(
        from_recipe(Recipe.load("second.yaml", continue_from={"plan": "first.yaml", "packs": 4})), release, "first"
    )


def other_answer():
    chats = Path("data/chats.jsonl")
    chats.write_text(chats.read_text().replace("It is 2.", "It is 3."))


def other_ids():
    tokenizer = json.loads(Path("tokenizer/tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["2"], vocabulary["3"] = vocabulary["3"], vocabulary["2"]
    Path("tokenizer/tokenizer.json").write_text(json.dumps(tokenizer))


@EVERY_LATER_RELEASE
@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        (other_answer, {}, "'chats' .*(differs in its data[;.]|samples, not)"),
        (other_ids, {}, "'chats' differs in its tokenizer[;.]"),
        (lambda: picture(Path("data/shapes/red-square.png")), {}, "'shapes' differs in its images[;.]"),
        (None, {"loss": "all"}, "'chats' differs in its options[;.]"),
        (None, {"seed": 1}, "seed is 1, not 1234"),
        (None, {"split_seed": 1}, "'chats' .*differs in its samples"),
    ],
)
def test_a_checkpoint_is_refused_on_what_has_changed(release, change, keys, message):
    change and change()
    plan = from_recipe(Recipe.load("first.yaml", **keys)).plan
    with pytest.raises(ValueError, match=message):
        check_resume(plan, RECORDED[release]["first"]["sampler_state"]["plan"], None, allow_changed_data=False)


@EVERY_LATER_RELEASE
def test_a_corrected_mask_stops_no_resume(release):
    state = json.loads(json.dumps(RECORDED[release]["first"]["sampler_state"]))
    state["plan"]["sources"][0]["content"] = "of another mask"
    check_resume(from_recipe("first.yaml").plan, state["plan"], None, allow_changed_data=False)


@pytest.mark.parametrize(("release", "run"), [("release_1", "plan"), ("release_2", "first"), ("release_3", "first")])
def test_a_plan_without_its_stores_is_served_from_its_recipe(release, run):
    shutil.rmtree(f"{run}/stores")
    assert_same_packs(run, release, run)
    assert resumed(from_recipe(run), release, run) == 4


@EVERY_LATER_RELEASE
def test_a_plan_and_a_checkpoint_know_a_store_that_is_prepared_again(release):
    same, other = loader_of_a_store(), loader_of_a_store(loss="all")
    assert MixedPackedDataloader.from_plan(same.datasets, "of_a_store").plan == same.plan == other.plan
    assert resumed(same, release, "of_a_store") == 4
    with pytest.raises(ValueError, match="has fingerprint"):
        MixedPackedDataloader.from_plan(other.datasets, "of_a_store")
    with pytest.raises(ValueError, match="differs in its samples"):
        resumed(other, release, "of_a_store")


@pytest.mark.parametrize("release", ["release_1"])
class TestTheFirstRelease:
    def test_a_checkpoint_is_refused_on_a_recipe_whose_defaults_have_changed(self, release):
        with pytest.raises(ValueError, match=r"strategy is 'steady', not 'lookahead'.* run `packplan build` with"):
            resumed(from_recipe("mix.yaml"), release, "plan")

    def test_a_checkpoint_resumes_with_a_stage_appended(self, release):
        lengths = [[5 + n % 7 for n in range(200)]]
        old, longer = (build_plan(lengths, [[1]] * stages, 16) for stages in (1, 2))
        saved = {key: value for key, value in identity_of(old).items() if key != "prefixes"} | {"version": 1}
        check_resume(longer, saved, len(old), allow_changed_data=False)
        with pytest.raises(ValueError, match="seed is 1"):
            check_resume(build_plan(lengths, [[1]] * 2, 16, seed=1), saved, 10, allow_changed_data=False)

    def test_a_store_has_the_key_that_its_files_give_now(self, release):
        store = TokenStore("plan/stores/4ced1aa3a9083c5bf1cb")
        options = {"tokenizer": "tokenizer", "image_tokens": 4}
        assert current_key(store.files, SourceOptions(**options), store=store) == store.key
        changed = current_key(store.files, SourceOptions(**options, loss="all"), store=store)
        assert [part for part in changed if changed[part] != store.key[part]] == ["options"]


@pytest.mark.parametrize("release", LATER[1:])
def test_a_plan_of_trees_is_the_one_that_its_seed_gives_and_resumes(release):
    today, stored = loader_of_trees(), PackPlan.load("of_trees")
    assert stored == today.plan and stored.lengths.sum() < stored.tokens.sum() == 30 * 8
    assert resumed(MixedPackedDataloader.from_plan(today.datasets, stored), release, "of_trees") == 4
