"""`continue_from` when rows are copied, removed or read otherwise: what counts as served, held out and spent."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from packing.recipe import Recipe, plan_split
from tests.recipe.test_continuing import RELEASE, continued

pytestmark = pytest.mark.filterwarnings("error:source .* are no longer found")


def test_a_copy_that_was_served_and_removed_costs_no_other_row_its_turn(project):
    rows = project.rows("a", 100)
    project.write(a=rows * 2)
    project.build("first", "a")
    project.write(a=rows)
    second = continued(project, "first", 25, "a")
    third = continued(project, "second", 26, "a", folder="third")
    assert set(project.texts(second)) == set(rows)
    assert Counter(project.texts(third)) == Counter(project.texts(second))


@pytest.mark.parametrize("version", [1, 2])
def test_a_copy_of_a_training_row_is_not_held_out(project, version):
    rows = project.rows("a", 200)
    project.write(a=rows, b=rows + project.rows("b", 50))
    project.build("first", "a", validation=0.1, version=version)
    trained = project.texts(continued(project, "first", 20, "a", "b", validation=0.4, version=version))
    held = set(project.texts(project.open("second", "validation")))
    assert not held & set(trained)
    assert held | set(trained) == {*rows, *project.rows("b", 50)}


def test_skipping_leaves_a_split_by_position_alone(project):
    project.write(a=project.rows("a", 200))
    project.build("first", "a", validation=0.2, version=1)
    continued(project, "first", 5, "a", skip=20, validation=0.2, version=1)
    assert project.packs(project.open("second", "validation")) == project.packs(project.open("first", "validation"))


def test_rows_of_the_same_files_count_as_seen_however_they_are_read(project):
    rows = project.rows("a", 100)
    project.write(a=rows)
    (project.root / "shout.py").write_text("def loud(row):\n    return [{'text': row['text'].upper()}]\n")
    project.build("first", "a")
    plan = continued(project, "first", 10, "a", convert="shout.py:loud")
    assert sorted(text.lower() for text in project.texts(plan)) == sorted(rows)


def test_many_served_rows_without_a_match_are_pointed_out(project):
    rows = project.rows("a", 100)
    project.write(a=rows)
    served = len(project.texts(project.build("first", "a"), 0, 10))
    project.write(a=rows[:30])
    continued(project, "first", 10, "a")
    project.write(a=[row.upper() for row in rows])
    with pytest.warns(UserWarning, match=f"{served} of the {served} samples .* no longer found, and 100 are new"):
        continued(project, "first", 10, "a")


def test_a_released_folder_says_that_it_cannot_follow_two_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "copy"))
    added = {"messages": [{"role": "user", "content": "New?"}, {"role": "assistant", "content": "Yes."}]}
    chats = Path("data/chats.jsonl")
    chats.write_text("\n".join([*chats.read_text().splitlines(), json.dumps(added)]))
    with pytest.warns(UserWarning, match="cannot follow rows through a change of both"):
        plan_split(Recipe.load("mix.yaml", loss="all", continue_from={"plan": "plan", "packs": 4}))


def test_rows_that_are_gone_count_towards_their_own_source(project):
    files = {name: [f"{name}{i:08}" for i in range(300)] for name in "ab"}
    project.write(**files)
    sources, keys = [{"path": f"{name}.jsonl", "weight": 1} for name in "ab"], {"total_tokens": 4000}
    served = project.texts(project.build("first", *sources, **keys), 0, 20)
    project.write(a=[row for row in files["a"] if row not in served])
    plan = continued(project, "first", 20, *sources, **keys)
    assert Counter(text[0] for text in project.texts(plan)) == {"a": 200, "b": 200}
    with pytest.raises(ValueError, match=r"give source 'a' 1\.5 times its share"):
        continued(project, "first", 20, sources[0], sources[1] | {"weight": 9}, **keys)


def test_a_finished_stage_does_not_stand_in_the_way_of_an_exclusion(project):
    rows = project.rows("a", 1000)
    project.write(a=rows, b=project.rows("b", 1000), c=project.rows("c", 100))
    stages = [{"weights": {"a": 1, "b": 1}, "unit": "tokens", "total_tokens": 16000}, {"epochs": {"c": 1}}]
    first = project.build("first", "a", "b", "c", stages=stages)
    short = [f"a.jsonl:{line}" for line, row in enumerate(rows, 1) if len(row) < 6]
    plan = continued(project, "first", len(first) - 10, "a", "b", "c", stages=stages, exclude=short[:20])
    assert Counter(project.texts(plan)) == Counter(project.texts(first))


def test_what_a_switched_off_source_has_served_counts_as_trained_on(project):
    rows = project.rows("a", 100)
    project.write(a=rows, b=project.rows("b", 100), dev=rows[:50])
    project.build("first", "a", "b")
    plan = continued(project, "first", 20, {"path": "a.jsonl", "epochs": 0}, {"path": "b.jsonl", "test": "dev.jsonl"})
    assert plan.plan.provenance.trained_held_out == {"test": len({*project.texts(plan)} & {*rows[:50]})} != {"test": 0}


@pytest.mark.parametrize(("copies", "epochs", "third"), [(2, 1, 25), (1, 3, 45)])
def test_a_row_served_in_several_forms_counts_each_time_and_no_more(project, copies, epochs, third):
    rows = project.rows("a", 100)
    project.write(a=rows * copies)
    source, loud = {"path": "a.jsonl", "epochs": epochs}, [{"replace_content_mapper": {"pattern": "a", "repl": "A"}}]
    project.build("first", source)
    continued(project, "first", 12, source, ops=loud)
    project.write(a=rows)
    plan = continued(project, "second", third, source, folder="third")
    texts = [text.lower() for text in project.texts(plan)]
    seen = Counter(texts[: sum(map(len, project.packs(plan)[:third]))])
    assert Counter(texts) == {row: max(epochs, seen[row]) for row in rows}


@pytest.mark.parametrize("version", [1, 2])
def test_a_held_out_row_that_leaves_and_comes_back_is_not_trained_on(project, version):
    rows, dev = project.rows("a", 100), project.rows("dev", 5)
    project.write(a=rows, dev=dev)
    first = project.build("0", {"path": "a.jsonl", "validation": 0.2, "test": "dev.jsonl"}, version=version)
    project.write(a=project.texts(first))
    continued(project, "0", 3, "a", folder="1", version=version)
    continued(project, "1", 4, "a", folder="2", version=version)
    project.write(a=rows + dev)
    last = continued(project, "2", 5, "a", folder="3", version=version)
    assert sorted(project.texts(last)) == sorted(project.texts(first))
    assert last.plan.provenance.absent_held_out is None


def test_a_begun_document_keeps_its_cuts_while_its_source_is_away(project):
    documents = ["".join(f"<{i}.{j}>" for j in range(15)) for i in range(20)]
    project.write(a=documents, b=project.rows("b", 100))
    project.build("first", "a", oversize="split")
    continued(project, "first", 12, "b")
    plan = continued(project, "second", 12, "a", folder="third", oversize="split")
    assert Counter("".join(project.texts(plan))) == Counter("".join(documents))


@pytest.mark.parametrize("budget", [40_000, 100_000])
def test_shares_of_tokens_hold_when_the_rows_to_come_are_unlike_those_served(project, budget):
    short, long = ([f"a{i:0{width}}" for i in range(1000)] for width in (4, 58))
    project.write(a=short, b=[f"b{i:018}" for i in range(3000)])
    sources, keys = [{"path": f"{name}.jsonl", "weight": 1} for name in "ab"], {"unit": "tokens"}
    first = project.build("first", *sources, total_tokens=24_000, **keys)
    unchanged = continued(project, "first", 300, *sources, total_tokens=24_000, folder="same", **keys)
    assert Counter(project.texts(unchanged)) == Counter(project.texts(first))
    project.write(a=short + long)
    plan = continued(project, "first", 300, *sources, total_tokens=budget, **keys).plan
    assert [plan.lengths[plan.sources == source].sum() for source in (0, 1)] == pytest.approx(
        [budget / 2] * 2, rel=0.03
    )


def test_a_share_that_is_passed_is_refused_also_where_many_rows_are_dropped(project):
    project.write(a=[f"a{i:08}" * (1 + i % 2 * 9) for i in range(2000)], b=[f"b{i:08}" for i in range(2000)])
    a, b = ({"path": f"{name}.jsonl", "weight": 1} for name in "ab")
    project.build("first", a, b, total_samples=1600)
    with pytest.raises(ValueError, match=r"'a' is to have 25.0% of the whole run, .* give it 3[678]\.\d%"):
        continued(project, "first", 200, a, b | {"weight": 3}, total_samples=1600)
