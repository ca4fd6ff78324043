"""The defaults, and the keys that choose among a source's rows."""

import pickle
from collections import Counter

import pytest

from packing import MixedPackedDataloader
from packing.cli import main
from packing.recipe import Recipe, plan_split
from packing.report import summary
from tests.prepare.readers.helpers import png, write

LONG_ONLY = [{"text_length_filter": {"min_len": 12}}]


@pytest.mark.parametrize("keys", [{}, {"version": 2}, {"split_by": "content"}])
def test_there_is_one_set_of_defaults(project, keys):
    project.write(a=project.rows("a", 200), b=project.rows("b", 90))
    plans = [project.serve("a", "b", validation=0.1, split=split, **keys).plan for split in ("train", "validation")]
    assert [plan.fingerprint[:16] for plan in plans] == ["db08a86cda0dd417", "8debd4a987f2085f"]
    of_files = Recipe.for_files([project.root / "a.jsonl", project.root / "b.jsonl"], max_length=64, validation=0.1)
    assert plan_split(of_files)[1] == plans[0]


def test_held_out_rows_stay_when_rows_are_added_moved_or_filtered(project):
    rows = project.rows("a", 2000)
    project.write(a=rows)
    held = {
        split: set(project.texts(project.serve("a", split=split, validation=0.05, test=0.1)))
        for split in ("validation", "test")
    }
    assert (70 < len(held["validation"]) < 130, 160 < len(held["test"]) < 240) == (True, True)
    project.write(a=["one more", *reversed(rows)])
    for split, before in held.items():
        now = project.texts(project.serve("a", split=split, validation=0.05, test=0.1, ops=LONG_ONLY))
        assert sorted(now) == sorted(text for text in before if len(text) >= 12)
    trained = project.texts(project.serve("a", validation=0.05, test=0.1))
    assert set(trained) - {"one more"} == set(rows) - held["validation"] - held["test"]
    other_seed = project.texts(project.serve("a", split="validation", validation=0.05, split_seed=1))
    assert len(held["validation"] & set(other_seed)) < 20


@pytest.mark.parametrize("fraction", [0.2, 0.05, 0])
def test_copies_in_another_source_are_never_trained_on(project, fraction):
    project.write(a=project.rows("a", 300), b=project.rows("a", 300, start=100))
    recipe = project.recipe("a", {"path": "b.jsonl", "validation": fraction}, validation=0.2)
    train, held = (set(project.texts(MixedPackedDataloader.from_recipe(recipe, s))) for s in ("train", "validation"))
    assert (train & held, len(train | held)) == (set(), 400)
    facts = plan_split(Recipe.load(recipe), insights=True)[1].provenance
    assert (facts.trained_held_out, bool(facts.sources[1].left_out)) == ({"validation": 0}, fraction < 0.2)


@pytest.mark.parametrize("kind", ["file", "memory", "hub"])
def test_copies_of_a_held_out_file_are_left_out_of_every_source_and_counted(project, kind):
    pairs = [(f"q{i}", f"a{i}") for i in range(60)]
    project.write_rows("a", ({"question": q, "answer": a, "id": q} for q, a in pairs[:40]))
    turns = ([{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs[20:])
    project.write_rows("b", ({"messages": each} for each in turns))
    held = [{"prompt": q, "completion": a} for q, a in pairs[10:25]]
    (project.root / "set").mkdir()
    project.write_rows("set/test", held)
    test = {"file": "set/test.jsonl", "memory": {"dataset": held}, "hub": {"hub": "set", "split": "test"}}[kind]
    built = project.build("plan", {"path": "a.jsonl", "test": test}, "b")
    evaluated = set(project.texts(project.open("plan", "test")))
    assert (len(evaluated), evaluated & set(project.texts(built)), len(project.texts(built))) == (15, set(), 60)
    facts = built.plan.provenance
    assert [each.left_out for each in facts.sources] == [{"held_out_elsewhere": 15}, {"held_out_elsewhere": 5}]
    assert facts.trained_held_out == {"test": 0}


def test_a_copy_that_has_only_the_same_tokens_is_left_out_too(project):
    project.write(a=["held   out", "kept"], dev=["held out"])
    ops = [{"replace_content_mapper": {"pattern": " +", "repl": " "}}]
    assert project.texts(project.serve({"path": "a.jsonl", "validation": "dev.jsonl"}, ops=ops)) == ["kept"]


def test_a_held_out_file_without_copies_changes_nothing(project):
    project.write(a=project.rows("a", 30), dev=["held out"])
    with_file, without = project.serve({"path": "a.jsonl", "validation": "dev.jsonl"}), project.serve("a")
    assert (with_file.plan, with_file.datasets[0].fingerprint) == (without.plan, without.datasets[0].fingerprint)


def test_another_image_of_the_same_name_makes_no_copy(project):
    for folder, colours in ("train", ["red", "blue"]), ("test", ["red", "green"]):
        for number, colour in enumerate(colours):
            write(project.root / folder / f"{number}.png", png(colour))
        project.write_rows(f"{folder}/rows", ({"image": f"{number}.png", "caption": "A square"} for number in (0, 1)))
    source = {"path": "train/rows.jsonl", "test": "test/rows.jsonl"}
    (trained,) = project.serve(source, image_tokens=2, image_size=4, max_length=256).datasets
    assert [trained.origin(index)[1] for index in range(len(trained))] == [2]


@pytest.mark.parametrize(("keys", "rows"), [({}, 2), ({"ops_on_held_out": True}, 1)])
def test_a_held_out_file_is_filtered_only_on_request(project, keys, rows):
    project.write(a=project.rows("a", 30), dev=["short", "long enough to be kept"])
    source = {"path": "a.jsonl", "validation": "dev.jsonl"}
    assert len(project.texts(project.serve(source, split="validation", ops=LONG_ONLY, **keys))) == rows


def test_a_source_too_small_for_its_fraction_is_named(project):
    project.write(a=project.rows("a", 300), tiny=["only"])
    told = " ".join(summary(project.build("plan", "tiny", "a", validation=0.02).plan).split())
    assert "no row of source 'tiny' falls into the validation split" in told
    assert project.open("plan", "validation").source_names == ["a"]
    assert main(["verify", str(project.root / "plan")]) == 0
    with pytest.raises(ValueError, match="raise its fraction"):
        project.serve("tiny", split="validation", validation=0.02)


@pytest.mark.parametrize("a", [None, {"path": "a.jsonl", "epochs": 0}, {"path": "a.jsonl", "weight": 0}])
def test_leaving_a_source_out_changes_no_other(project, a):
    project.write(a=project.rows("a", 100), b=project.rows("b", 100))
    b = {"path": "b.jsonl", "epochs": 0.4}
    with_a = project.texts(project.serve("a", b, strategy="next_fit"))
    without = project.texts(project.serve(*[a] * bool(a), b, strategy="next_fit"))
    assert without == [text for text in with_a if text.startswith("b")]


@pytest.mark.parametrize("keys", [{"temperature": 3}, {"total_samples": 50}])
def test_a_source_that_is_off_has_no_part_in_shares(project, keys):
    project.write(a=project.rows("a", 500), b=project.rows("b", 100), c=project.rows("c", 20))
    off = {"path": "a.jsonl", "weight": 0}
    assert project.packs(project.serve(off, "b", "c", **keys)) == project.packs(project.serve("b", "c", **keys))


def test_multiple_of_binds_only_the_training_split(project):
    rows = project.rows("a", 400)
    project.write(a=rows)
    train = project.build("plan", "a", validation=0.02, multiple_of=16)
    held = project.open("plan", "validation")
    assert len(train) % 16 == 0 and held.plan == project.serve("a", split="validation", validation=0.02).plan
    assert sorted(project.texts(train) + project.texts(held)) == sorted(rows)


def test_rows_caps_a_source_at_a_seeded_choice(project):
    project.write(a=project.rows("a", 500))

    def chosen(count, **keys):
        source, keys = {"path": "a.jsonl", "rows": count}, keys | {"validation": 0.2}
        return Counter(
            text
            for split in ("train", "validation")
            for text in project.texts(project.serve(source, split=split, **keys))
        )

    assert list(chosen(100).values()) == [1] * 100
    assert chosen(50) < chosen(100) == chosen("0.1k", seed=5) != chosen(100, split_seed=5)
    assert len(chosen(9000)) == 500


def test_exclude_leaves_out_rows_without_tokenizing_or_moving_the_split(project):
    rows = project.rows("a", 100)
    project.write(a=rows, b=project.rows("b", 10))
    (project.root / "bad.txt").write_text(f"# Spam\r\na.jsonl:3  # why\r\n\r\n{project.root}/a.jsonl:4", "utf-16")
    source = {"path": "a.jsonl", "exclude": ["bad.txt", *(f"a.jsonl:{line}" for line in range(50, 81))]}
    for split in "train", "validation":
        before = project.serve("a", split=split, validation=0.2)
        after = project.serve(source, split=split, validation=0.2)
        assert set(project.texts(after)) == set(project.texts(before)) - {*rows[2:4], *rows[49:80]}
        assert after.datasets[0].store.folder == before.datasets[0].store.folder
        assert project.packs(pickle.loads(pickle.dumps(after))) == project.packs(after)


@pytest.mark.parametrize("flags", [[], ["--no-text"]])
def test_exclude_takes_what_show_prints(project, capsys, flags):
    project.write(a=[f"b.jsonl:{i}" for i in range(1, 40)], b=project.rows("b", 40))
    before = project.build("plan", "a", "b")
    assert main(["show", str(project.root / "plan"), "--step", "1", "--global-batch-size", "2", *flags]) == 0
    (project.root / "bad.txt").write_text(capsys.readouterr().out)
    after = project.serve("a", "b", exclude="bad.txt")
    assert set(project.texts(after)) == set(project.texts(before)) - set(project.texts(before, 2, 4))


def test_an_exclusion_that_misses_says_so(project):
    project.write(a=project.rows("a", 10), b=project.rows("b", 10))
    (project.root / "bad.txt").write_text("a.jsonl:1\n17\n")
    for entry, message in [
        ("b.jsonl:1", "not among the files of source 'a'"),
        ("bad.txt", "bad.txt, line 2: expected a row"),
        ("missing.txt", "neither a file nor a row"),
    ]:
        with pytest.raises(ValueError, match=message):
            project.serve({"path": "a.jsonl", "exclude": entry}, "b")
    with pytest.raises(ValueError, match=r"no row starts, first .*a.jsonl:11"):
        project.serve("a", exclude=["a.jsonl:10", "a.jsonl:11"])
    filtered = project.serve("a", ops=LONG_ONLY)
    assert project.packs(project.serve("a", ops=LONG_ONLY, exclude="a.jsonl:1")) == project.packs(filtered)


def test_a_damaged_view_is_not_served(project):
    project.write(a=project.rows("a", 50))
    project.build("plan", "a", exclude="a.jsonl:1")
    (view,) = project.root.glob("plan/stores/*/view-*.npz")
    view.write_bytes(view.read_bytes()[:-9])
    with pytest.raises(ValueError, match="is missing or damaged"):
        project.open("plan")


def test_decontaminate_cleans_training_data_and_not_held_out_files(project):
    leak = "what is the capital of the moon"
    project.write(a=[f"so {leak} then", "harmless"], bench=[leak], dev=[leak])
    keys = {"decontaminate": {"against": ["bench.jsonl"], "ngram": 5}}
    source = {"path": "a.jsonl", "validation": "dev.jsonl"}
    assert project.texts(project.serve(source, **keys)) == ["harmless"]
    assert project.texts(project.serve(source, split="validation", ops_on_held_out=True, **keys)) == [leak]
    assert len(project.texts(project.serve(source | {"decontaminate": False}, **keys))) == 2


def test_decontaminate_leaves_a_held_out_fraction_as_it_is(project):
    rows = [f"row {i} " + ("is a test item" if i % 3 else "is fine") for i in range(300)]
    project.write(a=rows, bench=["is a test item"])
    source, keys = {"path": "a.jsonl", "rows": 250}, {"validation": 0.2}
    cleaned = keys | {"decontaminate": {"against": "bench.jsonl", "ngram": 4}}
    before, held = (project.texts(project.serve(source, split=split, **keys)) for split in ("train", "validation"))
    first = project.build("first", source, **cleaned)
    second = project.build("second", source, **cleaned, continue_from={"plan": "first", "packs": 3})
    for folder, plan in ("first", first), ("second", second):
        assert sorted(project.texts(project.open(folder, "validation"))) == sorted(held)
        assert sorted(project.texts(plan)) == sorted(text for text in before if "fine" in text)
        assert plan.plan.provenance.sources[0].left_out["contaminated"] == sum("item" in text for text in before)
    told = " ".join(summary(first.plan).split())
    assert f"{sum('item' in text for text in before)} with text from a benchmark" in told
    assert "300 in, 300 out, 200 of them barred from training" in told
