"""Rows that share a prompt, an image or a `split_by` value fall on one side."""

import numpy as np
import pytest
from PIL import Image

from packing.select.groups import _components

PAIRS = {"path": "a.jsonl", "task": "preference"}
KEYS = {"max_length": 512, "chat_template": "chatml"}


def pairs(prompts, answers=range(4)):
    return [{"prompt": f"Q{p}?", "chosen": f"good {a}", "rejected": f"bad {a}"} for a in answers for p in prompts]


def lines(dataset, start=0, stop=None):
    """The file's lines that these packs hold, from 0."""
    return {dataset.datasets[s].origin(i)[1] - 1 for pack in list(dataset.plan)[start:stop] for s, i in pack}


def sides(project, *sources, **keys):
    return [lines(project.serve(*sources, split=split, **KEYS, **keys)) for split in ("train", "validation")]


def captions(project, images, each):
    """Every row has a file of its own, so only the content tells which show the same."""
    rows = []
    for number in range(images * each):
        Image.new("RGB", (4, 4), (number % images, 0, 0)).save(project.root / f"{number}.png")
        rows.append({"prompt": "Describe it.", "completion": f"Caption {number}", "image": f"{number}.png"})
    return rows


@pytest.mark.parametrize("kind", ["pairs", "judged", "captions", "column"])
def test_a_group_falls_on_one_side_and_stays_there_as_it_grows(project, kind):
    source = {"path": "a.jsonl"}
    if kind == "pairs":
        rows, source = pairs(range(50)), PAIRS
    elif kind == "judged":
        rows = [{"prompt": f"Q{n % 50}?", "completion": f"A{n}", "label": n % 3 == 0} for n in range(200)]
        source |= {"keep": ["label"]}
    elif kind == "captions":
        rows, source = captions(project, 50, 4), source | {"image_tokens": 2}
    else:
        rows, source = [{"text": f"note {n}", "user": n % 50} for n in range(200)], source | {"split_by": "user"}
    found = []
    for count in 100, 200:
        project.write_rows("a", rows[:count])
        trained, held = sides(project, source, validation=0.2)
        assert trained | held == set(range(count))
        found.append({line % 50 for line in held})
        assert found[-1].isdisjoint(line % 50 for line in trained)
    assert found[0] == found[1] and 3 <= len(found[0]) <= 20


def test_split_by_false_splits_rows_singly(project):
    project.write_rows("a", pairs([0], range(100)))
    with pytest.raises(ValueError, match="`split_by: false`"):
        sides(project, PAIRS, validation=0.2)
    assert 10 < len(sides(project, PAIRS | {"split_by": False}, validation=0.2)[1]) < 30


def test_a_group_that_is_much_of_the_source_is_not_held_out_unseen(project):
    project.write_rows("a", pairs([0], range(100)) + pairs(range(1, 101), [0]))
    outcomes = set()
    for seed in range(12):
        try:
            outcomes.add(len(sides(project, PAIRS, validation=0.2, split_seed=seed)[1]) < 40)
        except ValueError as error:
            outcomes.add("50% of its samples share a prompt" in str(error) and "refused")
    assert outcomes == {True, "refused"}


def test_a_prompt_that_is_held_out_elsewhere_is_not_trained_on(project):
    project.write_rows("a", pairs(range(50)))
    project.write_rows("dev", pairs(range(5), [9]))
    dataset = project.serve(PAIRS | {"validation": "dev.jsonl"}, **KEYS)
    assert {line % 50 for line in lines(dataset)} == set(range(5, 50))
    assert dataset.plan.provenance.sources[0].left_out == {"held_out_elsewhere": 20}
    project.write_rows("dev", pairs(range(30), [9]))
    with pytest.raises(ValueError, match="120 of its 200 training samples share a prompt"):
        project.serve(PAIRS | {"validation": "dev.jsonl"}, **KEYS)


def test_copies_under_two_values_of_split_by_stay_together(project):
    project.write_rows("a", [{"text": f"note {n % 100}", "user": n} for n in range(200)])
    trained, held = sides(project, {"path": "a.jsonl", "split_by": "user"}, validation=0.2)
    assert len(trained | held) == 200 and {n % 100 for n in trained}.isdisjoint(n % 100 for n in held)


@pytest.mark.parametrize("packs", [0, 5, 20])
def test_a_run_whose_groups_were_on_both_sides_goes_on_without_a_leak(project, packs):
    project.write_rows("a", pairs(range(200)))
    first = project.build("first", PAIRS | {"split_by": False}, validation=0.2, **KEYS)
    once_held = lines(project.open("first", "validation"))
    for old, new in ("first", "second"), ("second", "third"):
        dataset = project.build(new, PAIRS, continue_from={"plan": old, "packs": packs}, validation=0.2, **KEYS)
        trained, held = lines(dataset), lines(project.open(new, "validation"))
        assert lines(dataset, 0, packs) == lines(first, 0, packs)
        assert {line % 200 for line in trained}.isdisjoint(line % 200 for line in held)
        assert trained.isdisjoint(once_held) and trained | held | once_held == set(range(800))
        assert len(held) < 200
    assert "neither evaluated nor trained on" in project.open("second").plan.provenance.sources[0].file_warnings[0]


def test_components_follow_a_long_chain():
    order = np.random.default_rng(0).permutation(1000)
    roots = _components(np.delete(order[:-1], 499), np.delete(order[1:], 499), 1000)
    assert set(roots[order[:500]]) == {order[:500].min()} and set(roots[order[500:]]) == {order[500:].min()}
