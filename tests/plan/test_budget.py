"""`total_packs`, and the budget in supervised tokens."""

from collections import Counter

import pytest

from packing import epochs_for
from packing.cli import main
from packing.recipe import open_split
from tests.continuation.test_earlier_run import continued
from tests.recipe.conftest import project  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")
WEIGHTED = {"path": "a.jsonl", "weight": 3}, {"path": "b.jsonl", "weight": 1}


@pytest.fixture
def files(project):  # noqa: F811
    project.write(a=project.rows("a", 600), b=project.rows("b", 600))
    return project


def share_of_a(dataset):
    return (dataset.plan.sources == 0).mean()


@pytest.mark.parametrize("packs", [1, 7, 64, 333, 5000])
@pytest.mark.parametrize("strategy", ["steady", "next_fit", "best_fit"])
def test_the_run_has_exactly_so_many_packs_and_they_are_full(files, packs, strategy):
    dataset = files.serve(*WEIGHTED, total_packs=packs, strategy=strategy)
    assert len(dataset) == packs
    if packs > 7:
        assert share_of_a(dataset) == pytest.approx(0.75, abs=0.01)
        assert dataset.plan.fill > files.serve(*WEIGHTED, strategy=strategy).plan.fill - 0.03


@pytest.mark.parametrize("packs", [10, 11, 12])
def test_packs_that_cannot_be_cut_are_counted_out(project, packs):  # noqa: F811
    project.write(**{name: [f"{name}{i:062}" for i in range(20)] for name in "ab"})
    assert len(project.serve("a", "b", total_packs=packs)) == packs


def test_epochs_and_stages_keep_their_proportions_and_their_whole_steps(files):
    keys = {"stages": [{"epochs": {"a": 3}}, {"epochs": {"b": 1}}], "multiple_of": 8, "total_packs": 160}
    dataset = files.build("plan", "a", "b", **keys)
    assert [end % 8 for end in dataset.plan.totals.stage_offsets] == [0, 0, 0] and len(dataset) == 160
    assert share_of_a(dataset) == pytest.approx(0.75, abs=0.01)
    assert main(["verify", str(files.root / "plan")]) == 0
    assert list(dataset.lasting(400).plan)[:160] == list(dataset.plan)


@pytest.mark.parametrize("sources", [WEIGHTED, ("a", "b")])
def test_a_continued_run_counts_its_served_packs(files, sources):
    first = files.build("first", *sources, total_packs=100)
    second = continued(files, "first", 60, *sources, total_packs=150)
    assert len(second) == 150 and files.packs(second)[:60] == files.packs(first)[:60]
    assert max(Counter(files.texts(second)).values()) == 1
    with pytest.raises(ValueError, match="counts the whole run"):
        continued(files, "first", 60, *sources, total_packs=40)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"total_packs": 100, "multiple_of": 16}, "give 96"),
        ({"total_packs": 1000, "max_epochs": 2}, "source 'a' would get .* more than max_epochs=2"),
        ({"total_packs": 10, "total_tokens": 100}, "keep one of them"),
    ],
)
def test_a_budget_that_cannot_be_met_is_refused(files, keys, message):
    with pytest.raises(ValueError, match=message):
        files.serve(*WEIGHTED, **keys)


def test_a_budget_in_supervised_tokens_counts_only_those(project):  # noqa: F811
    for name, prompt in ("a", "q" * 30), ("b", "q"):
        project.write_rows(name, [{"prompt": prompt, "completion": f"{name}{i:08}"} for i in range(500)])
    keys = {"total_supervised_tokens": 4000, "unit": "supervised_tokens", "chat_template": "none"}
    first = project.build("first", *WEIGHTED, **keys).plan
    second = continued(project, "first", 40, WEIGHTED[0], **keys).plan
    assert [plan.costs["supervised_tokens"].sum() for plan in (first, second)] == pytest.approx([4000] * 2, abs=15)
    assert first.costs["supervised_tokens"][first.sources == 1].sum() == pytest.approx(1000, abs=10)
    assert epochs_for([[10, 10]], supervised=[[2, 3]], total_supervised_tokens=10) == [2]


def test_changes_apply_to_a_recipe_and_not_to_a_built_plan(files):
    assert len(open_split(files.recipe(*WEIGHTED, total_tokens=900), changes={"total_packs": 32}).plan) == 32
    files.build("plan", "a")
    with pytest.raises(ValueError, match="`seed` cannot be changed"):
        open_split(files.root / "plan", changes={"seed": 1})
