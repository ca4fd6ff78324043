"""Samples that fit no pack: documents are split, and to lose many of the others has to be asked for."""

import json
import random
import re
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from packing import MixedPackedDataloader
from packing.cli import main
from packing.recipe import Recipe, plan_split, store_of
from tests.prepare.readers.helpers import png, write


def documents(dataset):
    """For each row of the store, its served pieces in the document's order."""
    view, pieces = dataset.datasets[0], defaultdict(list)
    for pack, pairs in zip(dataset, dataset.plan, strict=True):
        for sample, (_, index) in zip(pack, pairs, strict=True):
            pieces[int(view.rows[index])].append(((view.piece(index) or [0])[0], sample))
    return {row: [sample for _, sample in sorted(found, key=lambda pair: pair[0])] for row, found in pieces.items()}


@pytest.mark.parametrize(("max_length", "align"), [(16, 1), (17, 1), (30, 8), (2, 1)])
def test_every_token_is_served_once_and_nothing_is_tokenized_again(project, max_length, align):
    chance = random.Random(0)
    project.write(a=["".join(chance.choices("abcdef", k=size)) for size in [15, 16, 31, 32, *range(1, 100, 7)]])
    store = project.serve("a", max_length=200).datasets[0]
    dataset = project.serve("a", max_length=max_length, align=align)
    full, found = max_length - max_length % align, documents(dataset)
    assert (store_of(dataset.datasets[0]).folder, len(found), len(dataset.plan.dropped)) == (
        store.folder,
        len(store),
        0,
    )
    for row, pieces in found.items():
        assert np.concatenate([piece["input_ids"] for piece in pieces]).tolist() == store[row]["input_ids"].tolist()
        assert {len(piece["input_ids"]) for piece in pieces[:-2]} <= {full}
        assert len(pieces[-1]["input_ids"]) > 1 or full == 1  # Or nothing would predict the end token.
    targets = [int(sample["loss_mask"][1:].sum()) for pack in dataset for sample in pack]
    assert dataset.plan.costs["supervised_tokens"].tolist() == targets


def test_under_pack_samples_every_target_is_served_once(project):
    project.write(a=["".join(chr(40 + i) for i in range(size)) for size in (5, 16, 17, 32, 70)])
    dataset = project.serve("a", oversize="split", max_length=16, layout="pack_samples")
    for row, pieces in documents(dataset).items():
        targets = [token for piece in pieces for token in piece["tokens"][1:].tolist()]
        assert targets == store_of(dataset.datasets[0])[row]["tokens"][1:].tolist()
    assert dataset.plan.costs["supervised_tokens"].tolist() == dataset.plan.lengths.tolist()


def test_chats_are_not_split(project):
    chat = {"messages": [{"role": "user", "content": "x" * 99}, {"role": "assistant", "content": "y"}]}
    (project.root / "chat.jsonl").write_text(json.dumps(chat))
    project.write(a=["z" * 99])
    plan = project.serve("chat", "a", oversize="split", oversize_policy="drop").plan
    assert (list(plan.dropped), sorted(plan.lengths.tolist())) == ([(0, 0)], [36, 64])


def test_a_split_keeps_documents_whole_and_a_built_folder_serves_pieces(project):
    project.write(a=[chr(48 + i) * 150 for i in range(40)])
    keys = {"oversize": "split", "validation": 0.25}
    train = project.build("plan", "a", **keys)
    held = project.open("plan", "validation")
    trained, evaluated = ("".join(project.texts(each)) for each in (train, held))
    assert (set(trained) & set(evaluated), len(trained + evaluated)) == (set(), 40 * 150)
    assert project.packs(train) == project.packs(project.serve("a", **keys))
    assert main(["verify", str(project.root / "plan")]) == 0


def test_shares_count_the_pieces(project):
    project.write(a=[f"{i:0255}" for i in range(20)], b=[f"{i:031}" for i in range(200)])
    sources = {"path": "a.jsonl", "weight": 1, "oversize": "split"}, {"path": "b.jsonl", "weight": 1}
    plan = project.serve(*sources, unit="tokens", total_tokens=6400).plan
    assert np.bincount(plan.sources, plan.lengths).tolist() == [3200, 3200]


def test_megatron_files_are_split_in_place(project):
    for name in "corpus.idx", "corpus.bin":
        shutil.copy(Path(__file__).parents[1] / "fixtures/release_1/data" / name, project.root)
    dataset = MixedPackedDataloader.from_recipe(project.recipe({"path": "corpus.idx"}, oversize="split", max_length=3))
    store, found = store_of(dataset.datasets[0]), documents(dataset)
    joined = [np.concatenate([piece["input_ids"] for piece in found[row]]).tolist() for row in range(len(store))]
    assert joined == [store[row]["input_ids"].tolist() for row in range(len(store))]
    assert len(dataset.datasets[0]) > len(store)


@pytest.mark.parametrize(
    ("keys", "lengths"),
    [
        ({}, [6, 36, 64]),
        ({"oversize": "keep"}, [6]),
        ({"oversize_policy": "drop"}, [6]),
        ({"oversize_policy": "extend"}, [6, 100]),
    ],
)
def test_documents_are_split_unless_the_recipe_says_otherwise(project, keys, lengths):
    project.write(a=["z" * 99, "short"])
    assert sorted(project.serve("a", **keys).plan.lengths.tolist()) == lengths


def test_without_a_long_document_splitting_changes_nothing(project):
    project.write(a=project.rows("a", 50))
    split, kept = (project.serve("a", validation=0.1, oversize=each) for each in (None, "keep"))
    assert (split.plan, split.datasets[0].fingerprint) == (kept.plan, kept.datasets[0].fingerprint)


def write_chats(project, name, short, long):
    answers = [f"{i}" for i in range(short)] + ["y" * size for size in long]
    project.write_rows(name, ({"prompt": "x", "completion": answer} for answer in answers))


def test_losing_many_chats_is_refused_for_all_sources_at_once_with_remedies_that_work(project):
    for name, short, long in ("a", 10, [100]), ("b", 10, [150, 90]), ("few", 900, [200]), ("off", 1, [300]):
        write_chats(project, name, short, long)
    project.write(books=["z" * 999])
    sources = "a", "b", "few", {"path": "off.jsonl", "epochs": 0}, "books"
    with pytest.raises(ValueError, match=r"'a' \(1 of 11 samples\); [^;]*'b' \(2 of 12 samples\)\. To") as refusal:
        project.serve(*sources, align=8)
    with pytest.raises(ValueError, match="would be dropped"):
        project.build("plan", *sources)
    message = str(refusal.value)
    assert (
        plan_split(Recipe.load(project.recipe(*sources, align=8)), for_training=False)[1].provenance.refusal == message
    )

    needed = int(re.search(r"`max_length: (\d+)`", message)[1])
    assert list(project.serve(*sources, align=8, max_length=needed).plan.dropped) == [(2, 900)]
    with pytest.raises(ValueError, match="would be dropped"):
        project.serve(*sources, align=8, max_length=needed - 8)
    assert "`oversize: split`" in message
    dropped = project.serve(*sources, oversize_policy="drop", oversize="split").plan.dropped
    assert sorted(source for source, _ in dropped) == [0, 1, 1, 2]


def test_a_limit_that_loses_many_samples_is_refused_too(project):
    write(project.root / "a.png", png("red"))
    project.write_rows("a", ({"images": ["a.png"] * n, "prompt": "<image>" * n, "completion": "Red"} for n in (1, 3)))
    keys = {"image_tokens": 2, "image_size": 4, "max_length": 256}
    with pytest.raises(ValueError, match=r"To keep them, set `limits: {images: 3}`\."):
        project.serve("a", limits={"images": 2}, **keys)
    assert not len(project.serve("a", limits={"images": 3}, **keys).plan.dropped)
