"""`oversize: split`."""

import json
import random
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from packing import MixedPackedDataloader
from packing.cli import main
from packing.recipe import store_of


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
    dataset = project.serve({"path": "a.jsonl", "oversize": "split"}, max_length=max_length, align=align)
    full, found = max_length - max_length % align, documents(dataset)
    assert (store_of(dataset.datasets[0]).folder, len(found), len(dataset.plan.dropped)) == (
        store.folder,
        len(store),
        0,
    )
    for row, pieces in found.items():
        assert np.concatenate([piece["input_ids"] for piece in pieces]).tolist() == store[row]["input_ids"].tolist()
        assert {len(piece["input_ids"]) for piece in pieces[:-1]} <= {full}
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
    plan = project.serve("chat", "a", oversize="split").plan
    assert (list(plan.dropped), sorted(plan.lengths.tolist())) == ([(0, 0)], [36, 64])


@pytest.mark.parametrize("version", [1, 2])
def test_a_split_keeps_documents_whole_and_a_built_folder_serves_pieces(project, version):
    project.write(a=[chr(48 + i) * 150 for i in range(40)])
    keys = {"oversize": "split", "validation": 0.25, "version": version}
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
