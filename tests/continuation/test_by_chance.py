"""Every option that a continued run can meet, changed by chance again and again, against a plain count of tokens."""

import json
import math
import random
import re
import string
from collections import Counter
from dataclasses import dataclass, field

import pytest

from packing import PackBatchSampler
from packing.store.views import as_view

pytestmark = pytest.mark.filterwarnings("ignore")
STEP = 4
IMPOSSIBLE = "at least .* epochs|Raise its share|raise it above that|no pack may be empty|raise its fraction"


def tokens_of(row):
    """Each names its row and its place in it. One row in seven is longer than any pack."""
    return [row * 1000 + place for place in range(70 + row * 13 % 130 if row % 7 == 0 else 3 + row * 11 % 28)]


def packs_of(dataset):
    return [[token for sample in pack for token in sample["input_ids"].tolist()] for pack in dataset]


def rows_in(packs):
    return {token // 1000 for pack in packs for token in pack}


@dataclass
class Wish:
    """One recipe over the files as they are then."""

    files: dict
    sources: list
    keys: dict
    epochs: dict = field(default_factory=dict)  # Over all stages, where the recipe gives epochs.
    excluded: set = field(default_factory=set)


def wish_by_chance(chance, project, turn):
    files = {}
    for number, name in enumerate("abc", 1):
        rows = [row for row in range(number * 1000, number * 1000 + 100 + 10 * turn) if chance.random() < 0.9]
        files[name] = chance.sample(rows, len(rows))
        lines = (json.dumps({"input_ids": tokens_of(row)}) + "\n" for row in files[name])
        (project.root / f"{name}.jsonl").write_text("".join(lines))
    keys = {"seed": chance.randrange(3), "max_length": 48 + 8 * (turn // 2)}
    keys |= {"multiple_of": chance.choice([1, STEP]), "strategy": chance.choice(["steady", "next_fit", "best_fit"])}
    names = chance.sample("abc", chance.choice([1, 2, 2, 3]))
    wish = Wish({name: files[name] for name in names}, [], keys)
    for name in names:
        lines = chance.sample(range(len(files[name])), chance.choice([0, 0, 6]))
        wish.excluded |= {files[name][line] for line in lines}
        source = {"path": f"{name}.jsonl", "exclude": [f"{name}.jsonl:{line + 1}" for line in lines]}
        source |= {"oversize": chance.choice(["split", "split", "keep"]), "rows": chance.choice([None, None, 70, 90])}
        wish.sources.append(source | {"validation": chance.choice([0, 0.1, 0.2]), "test": chance.choice([0, 0, 0.1])})
    if chance.random() < 0.3:
        keys |= {"unit": "tokens", "total_tokens": chance.choice([12_000, 20_000])}
        for source in wish.sources:
            source["weight"] = chance.choice([2, 3])
    else:
        stages = [{name: chance.choice([1, 1, 1.5]) for name in names} for _ in range(chance.choice([1, 2]))]
        keys["stages"] = [{"epochs": stage} for stage in stages]
        wish.epochs = {name: sum(stage[name] for stage in stages) for name in names}
    return wish


def check_counts(wish, packs, done, off_limits):
    seen, counts = (Counter(token for pack in part for token in pack) for part in (packs[:done], packs))
    to_come = rows_in(packs[done:])
    assert to_come <= {row for rows in wish.files.values() for row in rows} - off_limits
    for (name, rows), source in zip(wish.files.items(), wish.sources, strict=True):
        pool = [row for row in rows if row not in off_limits]
        if source["oversize"] == "keep":  # Then a long row is dropped, unless it has been begun.
            pool = [row for row in pool if row % 7 or row in to_come]
        if cap := source["rows"]:
            assert len(to_come & set(rows)) <= cap
            pool = [row for row in pool if row in to_come]
        tokens = [token for row in pool for token in tokens_of(row)]
        if again := [counts[token] for token in tokens if counts[token] > seen[token]]:
            assert max(again) <= min(counts[token] for token in tokens) + 1
        if (epochs := wish.epochs.get(name)) and max(seen.values(), default=0) <= epochs:
            assert {counts[token] for token in tokens} <= {math.floor(epochs), math.ceil(epochs)}
    if budget := wish.keys.get("total_tokens"):
        by_source = Counter("abc"[token // 10**6 - 1] for token in counts.elements())
        weights = {name: source["weight"] for name, source in zip(wish.files, wish.sources, strict=True)}
        left = budget - sum(count for name, count in by_source.items() if name not in weights)
        for name, weight in weights.items():
            assert by_source[name] == pytest.approx(left * weight / sum(weights.values()), rel=0.08)


@pytest.mark.parametrize("seed", [0, 7, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 30))])
def test_no_token_is_lost_or_repeated(project, seed):
    chance, before, folder, packs, done = random.Random(seed), None, None, [], 0
    held, never, built = {}, set(), 0
    for turn in range(6):
        wish, skip = wish_by_chance(chance, project, turn), chance.choice([0, 0, STEP])
        if before:
            done = STEP * chance.randint(max(done // STEP - 2, 0), min(done // STEP + 8, len(packs) // STEP - 1))
            wish.keys["continue_from"] = {"plan": folder, "packs": done, "skip": skip}
        try:
            after = project.build(str(turn), *wish.sources, **wish.keys)
        except ValueError as error:
            if not re.search(IMPOSSIBLE, str(error)):
                raise
            continue
        built += 1
        if before:
            never |= rows_in(packs[done : done + skip])
            balanced = before.plan.balanced(global_batch_size=STEP, data_parallel_size=2)
            state = PackBatchSampler(balanced, global_batch_size=STEP).state_dict(steps_done=done // STEP)
            PackBatchSampler(after, global_batch_size=STEP).load_state_dict(state)
        served, folder, before, packs = packs[:done], str(turn), after, packs_of(after)
        assert packs[:done] == served
        assert len(packs) % wish.keys["multiple_of"] == 0

        held_before = held
        held = {split: rows_in(packs_of(project.open(folder, split))) for split in after.plan.provenance.splits}
        for rows, source in zip(wish.files.values(), wish.sources, strict=True):
            for split in filter(source.get, ("validation", "test")):
                stay = {row for row in rows if row % 7 and row not in wish.excluded} & held_before.get(split, set())
                assert stay <= held.get(split, set())
        assert not rows_in(packs) & set().union(*held.values())
        for split in held:  # Also the long rows, which a split holds though its plan drops them.
            for view in project.open(folder, split).datasets:
                never |= {int(view[index]["input_ids"][0]) // 1000 for index in range(len(view))}
        never |= wish.excluded
        check_counts(wish, packs, done, never)
    assert built >= 3


def text_of(row):
    """No letter comes twice. Tidying takes its spaces away, and so moves every cut."""
    chance = random.Random(row)
    return " " * (row % 11) + "".join(chance.sample(string.ascii_letters, 40 if row % 3 == 0 else 6))


def letters_in(dataset, start=0, stop=None):
    """Counts each letter of each row, which is known by its hash."""
    views, counts = list(map(as_view, dataset.datasets)), Counter()
    for source, index in (pair for pack in list(dataset.plan)[start:stop] for pair in pack):
        view = views[source]
        row = int(view.store.column("row_hash")[view.rows[index]])
        counts.update((row, token) for token in view.tokens(index)[0].tolist() if 32 < token < 256)
        counts[row, 0] += 0  # A piece may have no letter.
    return counts


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 30))])
def test_rows_that_move_are_copied_or_get_other_tokens_come_once_an_epoch(project, seed):
    chance, dataset, folder, done, never, built = random.Random(seed), None, None, 0, set(), 0
    for turn in range(6):
        rows, files = [row for row in range(40 + 6 * turn) if chance.random() < 0.9], {"a": [], "b": []}
        for row in chance.sample(rows, len(rows)):
            files["ab"[(row + (chance.random() < 0.2)) % 2]] += [text_of(row)] * (1 + (row % 10 == 0))
        project.write(**files)
        epochs, skip = 1 + (turn >= seed % 7), chance.choice([0, 0, 2])
        keys = {"max_length": 16, "seed": turn, "ops": ["whitespace_normalization_mapper"] * chance.randrange(2)}
        if dataset:
            packs = min(done + chance.randrange(25), len(dataset) - skip)
            keys["continue_from"] = {"plan": folder, "packs": packs, "skip": skip}
        sources = [{"path": f"{name}.jsonl", "epochs": epochs} for name in files]
        try:
            after = project.build(str(turn), *sources, **keys)
        except ValueError as error:
            if not re.search(f"{IMPOSSIBLE}|no longer found", str(error)):
                raise
            continue
        if dataset:
            done = packs
            never |= {row for row, _ in letters_in(dataset, done, done + skip)}
            assert project.packs(after)[:done] == project.packs(dataset)[:done]
        dataset, folder, built = after, str(turn), built + 1

        seen, counts = letters_in(dataset, 0, done), letters_in(dataset)
        wanted = letters_in(project.serve(*sources, max_length=64))
        assert {row for row, _ in counts - seen} <= {row for row, _ in wanted} - never
        assert all(row in never or counts[row, letter] == times for (row, letter), times in wanted.items())
    assert built >= 3
