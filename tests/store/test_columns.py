"""Columns beyond ids and masks: pairs, kept values and hashes."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from packing.prepare import SourceOptions, TokenStore, current_key, prepare_source
from packing.store import tokens as hashing
from tests.prepare.support import about, chat, picture, prepare, served, write_rows

FIXTURE = Path(__file__).parents[1] / "fixtures" / "store_v2"
PAIRS = [
    {"prompt": "2 + 2?", "chosen": "4", "rejected": "Five.", "margin": 0.5},
    {"prompt": "Hi", "chosen": "Hello", "rejected": "No", "margin": 2},
]


def targets(store, sequence):
    return store.decode(sequence["input_ids"][sequence["loss_mask"]])


def test_a_store_of_version_2_opens_and_the_same_rows_still_give_it(tmp_path):
    stored, fresh = TokenStore(FIXTURE), prepare(tmp_path, PAIRS, task="preference", keep=["margin"])
    assert (stored.check(), stored.origin(1)) == ([], ("pairs.jsonl", 2))
    assert [targets(stored, each) for each in stored[0]["sequences"]] == ["4<|im_end|>", "Five.<|im_end|>"]
    assert current_key(fresh.files, SourceOptions(task="preference", keep=["margin"]), store=stored) == stored.key
    assert served(stored) == served(fresh)
    assert stored.column("row_hash").tolist() == fresh.column("row_hash").tolist()
    assert (
        stored.token_hashes().tolist() == fresh.token_hashes().tolist() == [11950214538994832308, 18181493078628592158]
    )


@pytest.mark.parametrize("layout", ["input_ids", "pack_samples"])
def test_a_pair_is_one_sample_whose_sequences_are_each_aligned(tmp_path, layout):
    store = pickle.loads(pickle.dumps(prepare(tmp_path, PAIRS, task="preference", keep=["margin"], layout=layout)))
    assert [sample["margin"] for sample in store] == store.column("keep.margin").tolist() == [0.5, 2]
    sizes = np.array([[len(each["loss_mask"]) for each in sample["sequences"]] for sample in store])
    assert store.column("sequence_lengths").tolist() == sizes.ravel().tolist()
    positions = sizes - (layout == "pack_samples")
    assert store.lengths.tolist() == positions.sum(axis=1).tolist()
    assert store.aligned_lengths(8).tolist() == (np.ceil(positions / 8) * 8).sum(axis=1).tolist()
    assert [len(ids) for ids, _ in store.sequence_tokens(1)] == sizes[1].tolist()


def test_each_sequence_of_a_pair_has_the_prompts_images(tmp_path):
    for name in "ab":
        picture(tmp_path / f"{name}.png", seed=ord(name))
    rows = [
        pair | {"prompt": "<image>What?", "images": [f"{name}.png"]} for pair, name in zip(PAIRS, "ab", strict=True)
    ]
    store = prepare(tmp_path, rows, task="preference", image_tokens=2, image_size=4, ignore=["margin"])
    alone = prepare(tmp_path, [about("b.png")], image_tokens=2, image_size=4)[0]["pixel_values"]
    assert store.images.tolist() == [2, 2]
    assert all(np.array_equal(each["pixel_values"], alone) for each in store[1]["sequences"])


def test_values_for_each_token_follow_their_tokens_through_duplicates_and_stretches(tmp_path):
    def row(size):
        return {
            "input_ids": list(range(1, size + 1)),
            "advantages": [size + n / 2 for n in range(size)],
            "reward": size,
        }

    rows = [row(3), row(5), row(3), row(70_000), row(5), row(2)]
    store = prepare(tmp_path, rows, keep=["advantages", "reward"], ops=["document_deduplicator"])
    assert served(store) == [row(size) | {"loss_mask": [True] * size} for size in (3, 5, 70_000, 2)]
    piece = store.sample(1, 1, 3)
    assert (piece["input_ids"].tolist(), piece["advantages"].tolist(), piece["reward"]) == ([2, 3], [5.5, 6], 5)


def test_a_kept_column_that_changes_its_kind_between_shards_is_refused(tmp_path):
    ids = [1] * 60_000
    write_rows(tmp_path / "a.jsonl", [{"input_ids": ids, "score": 1}])
    write_rows(tmp_path / "b.jsonl", [{"input_ids": ids, "score": ids}])
    with pytest.raises(ValueError, match=r"'score' has a number for each sample in .*a\.jsonl.*b\.jsonl"):
        prepare_source(tmp_path, SourceOptions(keep=["score"]))


def test_token_hashes_are_equal_just_for_equal_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "_HASHED_AT_ONCE", 16)
    generator = np.random.default_rng(0)
    rows = [{"input_ids": generator.integers(0, 2, size).tolist()} for size in [2, 3, 4, 40] * 50]
    rows = [row | {"loss_mask": [generator.integers(2).item()] + [1] * (len(row["input_ids"]) - 1)} for row in rows]
    hashes = prepare(tmp_path, rows).token_hashes().tolist()
    assert len(set(hashes)) == len(set(map(str, rows))) == len(set(zip(hashes, map(str, rows), strict=True))) < 200


def test_the_hashes_of_a_large_store_that_lacks_them_are_worked_out_once(monkeypatch):
    monkeypatch.setattr(hashing, "_WORTH_REMEMBERING", 0)
    hashes = TokenStore(FIXTURE).token_hashes().tolist()
    assert hashes != TokenStore(FIXTURE.with_name("store_v1")).token_hashes().tolist()
    monkeypatch.setattr(hashing, "_read_and_hashed", lambda *_: pytest.fail("the tokens were read again"))
    assert TokenStore(FIXTURE).token_hashes().tolist() == hashes


def test_a_rows_hash_is_of_its_content_before_the_operators(tmp_path):
    rows = [{"text": "a"}, {"text": "too long to stay"}, {"text": " b "}]
    ops = [{"text_length_filter": {"min_len": 0, "max_len": 5}}, "whitespace_normalization_mapper"]
    plain, cleaned = prepare(tmp_path, rows), prepare(tmp_path, rows, ops=ops)
    assert cleaned.column("row_hash").tolist() == plain.column("row_hash")[[0, 2]].tolist()
    assert cleaned.column("is_document").all()


def test_unread_columns_are_recorded_and_an_unknown_column_is_refused(tmp_path):
    store = prepare(tmp_path, [chat("a", "b") | {"id": 1}, chat("c", "d") | {"seen": 2}], ignore=["seen"])
    assert store.unread_columns == ["id"]
    with pytest.raises(ValueError, match="row_hash"):
        store.column("row_hashes")
