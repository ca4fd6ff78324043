"""`continue_from`, against a plain count of the texts that are served."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest

from packing import MixedPackedDataloader, PackBatchSampler
from packing.cli import main
from packing.loader.resume import check_resume, identity_of
from packing.recipe import Recipe, build_folder
from tests.release.observed import batch_digests

RELEASE = Path(__file__).parents[1] / "fixtures" / "release_1"
pytestmark = pytest.mark.filterwarnings("ignore:the last .* fill no step")


def continued(project, old, packs, *sources, folder="second", skip=None, **keys):
    """Builds the continuation, and checks that it starts as the old plan does and that a checkpoint resumes on it."""
    before = project.open(old)
    after = project.build(folder, *sources, continue_from={"plan": old, "packs": packs, "skip": skip}, **keys)
    assert project.packs(after)[:packs] == project.packs(before)[:packs]
    check_resume(after.plan, identity_of(before.plan), packs, allow_changed_data=False)
    return after


@pytest.mark.parametrize("change", ["append", "add a source", "lower epochs"])
def test_no_row_is_repeated_and_none_is_missed(project, change):
    a, b, c = project.rows("a", 2000), project.rows("b", 2000), project.rows("c", 500)
    project.write(a=a, b=b, c=c)
    half = len(project.build("first", "a", "b", max_length=512)) // 2
    sources, expected = ["a", "b"], a + b
    if change == "append":
        project.write(a=a + c[:10])
        expected += c[:10]
    elif change == "add a source":
        sources, expected = ["c", "a", "b"], a + b + c
    else:
        sources[0] = {"path": "a.jsonl", "epochs": 0.75}
    served = Counter(project.texts(continued(project, "first", half, *sources, max_length=512)))
    if change == "lower epochs":
        assert (len(served), max(served.values()), served.keys() >= set(b)) == (3500, 1, True)
    else:
        assert served == Counter(expected)


@pytest.mark.parametrize("seed", range(6))
def test_any_changes_again_and_again(project, seed):
    chance = random.Random(seed)
    files = {name: project.rows(name, 60) for name in "abc"}
    names, keys = ["a", "b"], {"validation": 0.15}
    project.write(**files)
    plan, packs, ever_held = project.build("0", *names, **keys), 0, set()
    for turn in range(1, 4):
        held = set(project.texts(project.open(str(turn - 1), "validation")))
        ever_held |= held
        packs = chance.randrange(max(packs // 2, 1), len(plan) // 2)
        seen = Counter(project.texts(plan, 0, packs))
        for name, rows in files.items():
            rows = [row for row in rows if chance.random() < 0.85] + project.rows(name, 9, start=100 * turn)
            files[name] = chance.sample(rows, len(rows))
        project.write(**files)
        names = chance.sample("abc", chance.choice([2, 3]))
        epochs = {
            name: chance.choice([2, 2.5, 3]) if max(seen.values()) > 1 else chance.choice([1, 2.5]) for name in names
        }
        sources = [{"path": f"{name}.jsonl", "epochs": epochs[name]} for name in names]
        plan = continued(project, str(turn - 1), packs, *sources, folder=str(turn), seed=turn, **keys)

        now_held, rest = set(project.texts(project.open(str(turn), "validation"))), project.texts(plan, packs)
        present = {row for name in names for row in files[name]}
        assert held & present <= now_held
        assert not (now_held | ever_held) & {*seen, *rest}
        assert set(rest) <= present
        for name in names:
            pool = set(files[name]) - now_held - ever_held
            counts = [seen[row] + rest.count(row) for row in pool]
            assert sum(counts) == int(epochs[name] * len(pool) + 0.5)
            assert max(counts) - min(counts) <= 1
    assert main(["verify", str(project.root / "3")]) == 0


def test_unseen_rows_come_first_and_the_plan_is_pinned(project):
    rows = project.rows("a", 200)
    project.write(a=rows)
    seen = set(project.texts(project.build("first", "a", strategy="next_fit"), 0, 20))
    project.write(a=(rows := rows[:4:-1]))
    plan = continued(project, "first", 20, {"path": "a.jsonl", "epochs": 2}, strategy="next_fit")
    unseen = set(rows) - seen
    assert set(project.texts(plan, 20)[: len(unseen)]) == unseen
    assert plan.plan.fingerprint[:16] == "66dfec1ecb8abca8"


def test_a_renamed_source_is_refused_with_remedies_that_work(project):
    project.write(a=project.rows("a", 50), b=project.rows("a", 50))
    project.build("first", "a")
    with pytest.raises(ValueError, match=r"source 'b' is new, .* give it `name: a`.* `epochs: 0`"):
        continued(project, "first", 3, "b")
    again = continued(project, "first", 3, "b", {"path": "a.jsonl", "epochs": 0})
    assert sorted(project.texts(again, 3)) == sorted(project.rows("a", 50))
    renamed = continued(project, "first", 3, {"path": "b.jsonl", "name": "a"})
    assert sorted(project.texts(renamed)) == sorted(project.rows("a", 50))


def test_copies_count_one_by_one(project):
    project.write(a=["same"] * 40 + ["other"] * 40)
    project.build("first", "a")
    project.write(a=["other"] * 45 + ["same"] * 30)
    assert Counter(project.texts(continued(project, "first", 3, "a"))) == {"same": 30, "other": 45}


def test_rows_that_are_tokenized_otherwise_count_as_seen(project):
    rows = [f"row   {i}" for i in range(100)]
    project.write(a=rows)
    project.build("first", "a")
    plan = continued(project, "first", 5, "a", ops=[{"replace_content_mapper": {"pattern": " +", "repl": " "}}])
    assert plan.source_names == ["a", "a (earlier)"]
    assert sorted(" ".join(text.split()) for text in project.texts(plan)) == sorted(f"row {i}" for i in range(100))
    assert not any("  " in text for text in project.texts(plan, 5))
    back = continued(project, "second", 9, "a", folder="third")
    assert sorted(" ".join(text.split()) for text in project.texts(back)) == sorted(f"row {i}" for i in range(100))


def test_skipped_and_excluded_rows_never_come_back(project):
    rows = project.rows("a", 200)
    project.write(a=rows)
    twice = {"path": "a.jsonl", "epochs": 2}
    first = project.build("first", twice)
    skipped, served = set(project.texts(first, 10, 14)), project.texts(first, 0, 10)[0]
    exclude = f"a.jsonl:{rows.index(served) + 1}"
    second = continued(project, "first", 10, twice, skip=4, exclude=exclude)
    expected = {row: 1 if row == served else 2 for row in rows if row not in skipped}
    assert Counter(project.texts(second)) == expected
    project.write(a=[*rows, *skipped])
    assert Counter(project.texts(continued(project, "second", 20, twice, folder="third"))) == expected


@pytest.mark.parametrize("source", [{}, {"validation": 0.3}])
def test_excluded_rows_stay_out_wherever_they_move(project, source):
    rows, source = project.rows("a", 60), {"path": "a.jsonl"} | source
    project.write(a=rows)

    def everything(folder):
        splits = ["train", *project.open(folder).plan.provenance.splits]
        return [sorted(project.texts(project.open(folder, split))) for split in splits]

    project.build("0", source, exclude=[f"a.jsonl:{line}" for line in range(1, 16)])
    assert set(rows[:15]).isdisjoint(text for split in everything("0") for text in split)
    for turn, now in enumerate([rows[::-1], rows[15:], rows[30:] + rows[:30]], 1):
        project.write(a=now)
        plan = continued(project, str(turn - 1), turn, source, folder=str(turn))
        assert everything(str(turn)) == everything("0")
    assert plan.plan.provenance.sources[0].left_out["excluded"] > 0
    project.write(b=[*rows[:15], "fresh"])
    plan = continued(project, "3", 4, source, "b", folder="4")
    assert sorted(project.texts(plan)) == sorted([*everything("0")[0], "fresh"])


def test_excluded_rows_stay_out_when_a_cap_is_raised(project):
    rows = project.rows("a", 60)
    project.write(a=rows)
    project.build("first", {"path": "a.jsonl", "rows": 30}, exclude=[f"a.jsonl:{line}" for line in range(1, 16)])
    project.write(a=rows[::-1])
    assert sorted(project.texts(continued(project, "first", 2, "a"))) == sorted(rows[15:])


def test_a_served_row_that_is_excluded_stays_out_and_a_copy_that_was_kept_stays_in(project):
    rows, twice = project.rows("a", 50), {"path": "a.jsonl", "epochs": 2, "test": "dev.jsonl"}
    project.write(a=[*rows, "double", "double"], dev=["bad", "good"])
    bad = next(text for text in project.texts(project.build("first", twice), 0, 3) if text in rows)
    continued(project, "first", 3, twice, exclude=[f"a.jsonl:{rows.index(bad) + 1}", "a.jsonl:52", "dev.jsonl:1"])
    counts = Counter(project.texts(continued(project, "second", 4, twice, folder="third")))
    assert counts == dict.fromkeys([*rows, "double"], 2) | {bad: 1}
    assert project.texts(project.open("third", "test")) == ["good"]


def test_held_out_rows_are_not_trained_on_wherever_they_turn_up(project):
    project.write(a=project.rows("a", 100), dev=project.rows("dev", 5))
    project.build("first", {"path": "a.jsonl", "validation": 0.2, "test": "dev.jsonl"})
    held = project.texts(project.open("first", "validation")) + project.rows("dev", 5)
    project.write(b=[*held, "fresh"])
    for old, new in ("first", "second"), ("second", "third"):
        served = project.texts(continued(project, old, 3, "a", "b", folder=new))
        assert sorted(served) == sorted({*project.rows("a", 100), "fresh"} - set(held))


def test_a_source_that_comes_back_goes_on_where_it_stopped(project):
    project.write(a=project.rows("a", 100), b=project.rows("b", 100))
    keys = {"validation": 0.2}
    first = project.build("first", "a", "b", **keys)
    continued(project, "first", 10, "b", **keys)
    third = continued(project, "second", 15, "a", "b", folder="third", **keys)
    held = set(project.texts(project.open("first", "validation")))
    held_now = set(project.texts(project.open("third", "validation")))
    assert sorted(project.texts(third)) == sorted(set(project.texts(first)) - held_now)
    assert held_now == held


def test_a_new_split_takes_no_row_that_was_served(project):
    project.write(a=project.rows("a", 300))
    project.build("first", "a")
    trained = project.texts(continued(project, "first", 40, "a", validation=0.3))
    held = project.texts(project.open("second", "validation"))
    assert sorted(trained + held) == sorted(project.rows("a", 300))


def test_a_cap_keeps_its_rows_when_the_file_grows(project):
    project.write(a=project.rows("a", 100))
    source = {"path": "a.jsonl", "rows": 50}
    first = project.texts(project.build("first", source))
    project.write(a=project.rows("a", 400))
    assert sorted(project.texts(continued(project, "first", 5, source))) == sorted(first)


def test_a_budget_counts_what_a_removed_source_has_had(project):
    project.write(**{name: [f"{name}{i:08}" for i in range(300)] for name in "abc"})
    a, b, c = ({"path": f"{name}.jsonl", "weight": 1} for name in "abc")
    project.build("first", a, b, total_tokens=4000)
    for folder, others in ("removed", []), ("off", [a | {"weight": 0}]):
        plan = continued(project, "first", 20, b, c, *others, total_tokens=4000, folder=folder)
        assert Counter(text[0] for text in project.texts(plan)) == {"a": 60, "b": 170, "c": 170}
    with pytest.raises(ValueError, match=r"'a' is to have 10.0% of the whole run, .* give it 15.0%"):
        continued(project, "first", 20, a, b | {"weight": 9}, total_tokens=4000)
    with pytest.raises(ValueError, match=r"source 'a' .* at least 0.2 epochs"):
        continued(project, "first", 20, {"path": "a.jsonl", "epochs": 0.1}, "b")


def test_a_begun_document_keeps_its_cuts_at_a_new_length(project):
    documents = ["".join(f"<{i}.{j}>" for j in range(30)) for i in range(20)]
    project.write(a=documents)
    project.build("first", "a", oversize="split")
    plan = continued(project, "first", 12, "a", oversize="split", max_length=100)
    assert Counter("".join(project.texts(plan))) == Counter("".join(documents))
    assert (plan.plan.lengths.max(), plan.source_names) == (100, ["a"])


def test_the_continued_folder_stands_alone(project):
    project.write(a=project.rows("a", 100), b=project.rows("b", 100))
    project.build("first", "a", "b", validation=0.1)
    project.write(a=project.rows("a", 100, start=50))
    expected = project.packs(continued(project, "first", 20, "a", validation=0.1))
    with pytest.raises(ValueError, match="new folder"):
        project.build("first", "a", continue_from={"plan": "first", "packs": 20})
    for folder in "first", "cache":
        shutil.rmtree(project.root / folder)
    assert main(["verify", str(project.root / "second")]) == 0
    assert project.packs(project.open("second")) == expected
    assert project.packs(project.open("second").lasting(200))[: len(expected)] == expected


def test_a_recipe_can_be_continued_while_its_files_are_unchanged(project):
    project.write(a=project.rows("a", 100), b=project.rows("b", 100))
    (project.root / "old.yaml").write_text(json.dumps(project.recipe("a"), default=str))
    plan = project.serve("b", "a", continue_from={"plan": "old.yaml", "packs": 9})
    assert project.packs(plan)[:9] == project.packs(project.serve("a"))[:9]
    looped = project.recipe("a", continue_from={"plan": "old.yaml", "packs": 9})
    (project.root / "old.yaml").write_text(json.dumps(looped, default=str))
    with pytest.raises(ValueError, match="continues itself"):
        MixedPackedDataloader.from_recipe(looped)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"plan": "first", "packs": 999}, "asks for 999 packs, and that plan has"),
        ({"plan": "nowhere", "packs": 1}, "there is nothing at"),
        ({"plan": "first/validation", "packs": 1}, "top folder"),
        ({"plan": "first", "step": 1}, "times the global batch size"),
    ],
)
def test_a_wrong_continue_from_is_explained(project, given, message):
    project.write(a=project.rows("a", 50))
    project.build("first", "a", validation=0.2)
    with pytest.raises(ValueError, match=message):
        project.serve("a", continue_from=given)


def test_a_folder_and_a_checkpoint_of_the_first_release_are_continued(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "copy"))
    released, chats = json.loads(Path("released.json").read_text()), Path("data/chats.jsonl")
    added = {"messages": [{"role": "user", "content": "New?"}, {"role": "assistant", "content": "Yes."}]}
    chats.write_text("\n".join([*reversed(chats.read_text().splitlines()), json.dumps(added)]))
    build_folder(Recipe.load("mix.yaml", continue_from={"plan": "plan", "packs": 4}), "next")

    def served(folder, split="train"):
        packs = MixedPackedDataloader.from_recipe(folder, split)
        return Counter(tuple(sample["input_ids"].tolist()) for pack in packs for sample in pack)

    after = MixedPackedDataloader.from_recipe("next")
    assert batch_digests(after)[:4] == released["splits"]["train"]["batches"][:4]
    assert len(after.source_names) == 6
    assert served("plan", "validation") <= served("next", "validation")
    assert served("plan").keys() <= served("next").keys() - served("next", "validation").keys()
    assert served("next").total() == served("plan").total() + 2
    sampler = PackBatchSampler(after, global_batch_size=2)
    sampler.load_state_dict(released["sampler_state"])
    assert next(iter(sampler)) == [4]
