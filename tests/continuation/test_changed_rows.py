"""`continue_from` when rows are copied, removed or read otherwise: what counts as served, held out and spent."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from packing import PackBatchSampler
from packing.cli import main
from packing.recipe import Recipe, build_folder, plan_split
from tests.continuation.test_earlier_run import RELEASE, continued


def test_a_copy_that_was_served_and_removed_costs_no_other_row_its_turn(project):
    rows = project.rows("a", 100)
    project.write(a=rows * 2)
    project.build("first", "a")
    project.write(a=rows)
    second = continued(project, "first", 25, "a")
    third = continued(project, "second", 26, "a", folder="third")
    assert set(project.texts(second)) == set(rows)
    assert Counter(project.texts(third)) == Counter(project.texts(second))


def test_a_copy_of_a_training_row_is_not_held_out(project):
    rows = project.rows("a", 200)
    project.write(a=rows, b=rows + project.rows("b", 50))
    project.build("first", "a", validation=0.1)
    trained = project.texts(continued(project, "first", 20, "a", "b", validation=0.4))
    held = set(project.texts(project.open("second", "validation")))
    assert not held & set(trained)
    assert held | set(trained) == {*rows, *project.rows("b", 50)}


def test_skipping_leaves_the_held_out_rows_alone(project):
    project.write(a=project.rows("a", 200))
    project.build("first", "a", validation=0.2)
    continued(project, "first", 5, "a", skip=20, validation=0.2)
    assert project.packs(project.open("second", "validation")) == project.packs(project.open("first", "validation"))


def test_rows_of_the_same_files_count_as_seen_however_they_are_read(project):
    rows = project.rows("a", 100)
    project.write(a=rows)
    (project.root / "shout.py").write_text("def loud(row):\n    return [{'text': row['text'].upper()}]\n")
    project.build("first", "a")
    plan = continued(project, "first", 10, "a", convert="shout.py:loud")
    assert sorted(text.lower() for text in project.texts(plan)) == sorted(rows)


def test_many_served_rows_without_a_match_are_noted_and_nearly_all_are_refused(project):
    rows = project.rows("a", 100)
    project.write(a=rows)
    served = len(project.texts(project.build("first", "a"), 0, 10))
    project.write(a=rows[:30])
    continued(project, "first", 10, "a")
    project.write(a=[row.upper() for row in rows])
    with pytest.raises(ValueError, match=f"{served} of the {served} samples .* no longer found, and 100 are new"):
        continued(project, "first", 10, "a")
    assert len(project.texts(continued(project, "first", 10, {"path": "a.jsonl", "name": "new"}), 10)) == 100
    project.write(a=rows[:50] + [row.upper() for row in rows[50:]])
    (note,) = continued(project, "first", 10, "a").plan.provenance.sources[0].file_warnings
    assert "no longer found, and 50 are new" in note


def test_a_folder_without_row_hashes_cannot_follow_two_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "copy"))
    added = {"messages": [{"role": "user", "content": "New?"}, {"role": "assistant", "content": "Yes."}]}
    chats = Path("data/chats.jsonl")
    chats.write_text("\n".join([*chats.read_text().splitlines(), json.dumps(added)]))
    with pytest.raises(ValueError, match="change either the files or the tokenizing"):
        plan_split(Recipe.load("mix.yaml", loss="all", continue_from={"plan": "plan", "packs": 4}))
    build_folder(Recipe.load("mix.yaml", continue_from={"plan": "plan", "packs": 4}), "between")
    plan = plan_split(Recipe.load("mix.yaml", loss="all", continue_from={"plan": "between", "packs": 4}))[1]
    assert plan.settings.continued_at == 4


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


@pytest.mark.parametrize("epochs", [0, 2])
def test_a_file_that_is_held_out_late_loses_its_served_rows_and_training_the_others(project, epochs):
    rows = project.rows("a", 100)
    project.write(a=rows, b=project.rows("b", 100), dev=rows[:50])
    late = {*project.texts(project.build("first", "a", "b"), 0, 20)} & {*rows[:50]}
    sources = {"path": "a.jsonl", "epochs": epochs}, {"path": "b.jsonl", "test": "dev.jsonl"}
    for old, new in ("first", "second"), ("second", "third"):
        plan, held = continued(project, old, 20, *sources, folder=new), project.open(new, "test")
        assert set(project.texts(plan, 20)).isdisjoint(rows[:50])
        assert set(project.texts(held)) == {*rows[:50]} - late
        assert held.plan.provenance.sources[0].left_out == {"served": len(late)}
        assert plan.plan.provenance.trained_held_out == {"test": 0}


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


def test_a_held_out_row_that_leaves_and_comes_back_is_not_trained_on(project):
    rows, dev = project.rows("a", 100), project.rows("dev", 5)
    project.write(a=rows, dev=dev)
    first = project.build("0", {"path": "a.jsonl", "validation": 0.2, "test": "dev.jsonl"})
    project.write(a=project.texts(first))
    continued(project, "0", 3, "a", folder="1")
    continued(project, "1", 4, "a", folder="2")
    project.write(a=rows + dev)
    last = continued(project, "2", 5, "a", folder="3")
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
    project.build("first", a, b, total_samples=1600, oversize="keep")
    with pytest.raises(ValueError, match=r"'a' is to have 25.0% of the whole run, .* give it 3[678]\.\d%"):
        continued(project, "first", 200, a, b | {"weight": 3}, total_samples=1600, oversize="keep")


TIDY = {"ops": ["whitespace_normalization_mapper"]}


def test_a_begun_document_whose_tokens_change_is_finished_in_its_old_pieces(project):
    document, keys = " " * 8 + "A" * 8 + "B" * 8 + "C" * 8, {"max_length": 8, "sampling": "sequential", "window": 0}
    project.write(a=[document])
    assert project.texts(project.build("first", "a", **keys), 0, 2) == [" " * 8, "A" * 8]
    assert "".join(project.texts(continued(project, "first", 2, "a", **keys, **TIDY))) == document
    assert main(["verify", str(project.root / "second")]) == 0
    twice = continued(project, "second", 3, {"path": "a.jsonl", "epochs": 2}, folder="third", **keys, **TIDY)
    assert Counter("".join(project.texts(twice))) == Counter(document + document.strip())
    project.write(b=["b"])
    off = continued(project, "second", 3, {"path": "a.jsonl", "epochs": 0}, "b", folder="off", **keys, **TIDY)
    assert project.texts(off, 3) == ["b"]


def test_skipping_a_row_skips_its_copies(project):
    project.write(a=["1", "2", "3", "2"], b=["2", "4"])
    keys = {"max_samples": 1, "sampling": "sequential", "window": 0}
    project.build("first", "a", **keys)
    assert project.texts(continued(project, "first", 1, "a", skip=1, **keys)) == ["1", "3"]
    assert sorted(project.texts(continued(project, "second", 1, "a", "b", folder="third", **keys))) == ["1", "3", "4"]


@pytest.mark.parametrize("epochs", [2, 3])
def test_an_epoch_means_every_row_however_often_others_have_come(project, epochs):
    keys = {"max_samples": 1, "sampling": "sequential", "window": 0}
    project.write(a=["1", "2"])
    project.build("first", {"path": "a.jsonl", "epochs": epochs}, **keys)
    project.write(a=["1", "2", "3", "4", "5"])
    assert project.texts(continued(project, "first", 2 * epochs, "a", **keys), 2 * epochs) == ["3", "4", "5"]


@pytest.mark.parametrize("changes", [{}, {"ops": [{"replace_content_mapper": {"pattern": "a", "repl": "A"}}]}])
@pytest.mark.parametrize("is_new", [False, True])
def test_a_served_row_that_moves_to_another_source_is_not_served_again(project, changes, is_new):
    a, b = project.rows("a", 100), project.rows("b", 100)
    project.write(a=a, b=b)
    project.build("first", *["a", "b"][: 2 - is_new])
    project.write(a=a[:50], b=a[50:] + b)
    for old, packs, new in ("first", 10, "second"), ("second", 20, "third"):
        dataset = continued(project, old, packs, "a", {"path": "b.jsonl", **changes}, folder=new)
        assert sorted(text.lower() for text in project.texts(dataset)) == sorted(a + b)


def test_a_file_that_is_held_out_late_loses_rows_that_were_served_in_another_form(project):
    rows = project.rows("a", 100)
    project.write(a=[f"  {row}" for row in rows], dev=rows[:20])
    served = project.texts(project.build("first", "a", **TIDY), 0, 10)
    continued(project, "first", 10, {"path": "a.jsonl", "validation": "dev.jsonl"}, **TIDY)
    assert set(project.texts(project.open("second", "validation"))) == set(rows[:20]) - set(served) != set(rows[:20])


def test_a_folder_keeps_only_the_earlier_rows_that_it_serves(project):
    rows, sizes = [f"{i} " * 200 for i in range(300)], []
    project.write(a=rows)
    dataset = first = project.build("0", "a", max_length=1024)
    for turn in range(1, 6):
        rows.remove(project.texts(dataset, turn - 1, turn)[0])
        project.write(a=rows)
        state = PackBatchSampler(dataset, global_batch_size=1).state_dict(steps_done=turn)
        dataset = continued(project, str(turn - 1), turn, "a", folder=str(turn), max_length=1024)
        PackBatchSampler(dataset, global_batch_size=1).load_state_dict(state)
        sizes.append(sum(file.stat().st_size for file in (project.root / str(turn)).rglob("*")))
    assert Counter(project.texts(dataset)) == Counter(project.texts(first))
    assert sizes[-1] < 1.3 * sizes[0] and main(["verify", str(project.root / "5")]) == 0
