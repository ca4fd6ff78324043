"""`rows` tokenizes little more than the rows that it keeps, and keeps the same ones."""

import pytest

from packing import MixedPackedDataloader
from packing.prepare.build import row_limit
from packing.prepare.tokenize.encoder import Encoder
from packing.recipe import Recipe, build_folder, open_split
from tests.prepare.support import chat, served, write_rows

CHATS = [chat(f"{n}?", f"{n} " * (n % 90) + "!") | {"score": n} for n in range(3000)]
PAIRS = [{"prompt": f"{n}?", "chosen": "Yes. " * (n % 50) + "!", "rejected": "No"} for n in range(3000)]


@pytest.mark.parametrize(
    ("rows", "keys", "most"),
    [
        (CHATS, {"keep": ["score"], "validation": 0.2}, 100),
        (PAIRS, {"task": "preference"}, 100),
        (CHATS[:600] * 5, {"ops": ["document_deduplicator"], "ignore": ["score"]}, 900),
        (CHATS, {"ops": [{"text_length_filter": {"max_len": 60}}], "ignore": ["score"]}, 130),
    ],
    ids=["kept", "pairs", "duplicates", "filtered"],
)
def test_the_same_rows_are_served_as_from_the_whole_store(tmp_path, monkeypatch, rows, keys, most):
    source = {"path": str(write_rows(tmp_path / "a.jsonl", rows)), "rows": 40, **keys}
    recipe = Recipe.load({"tokenizer": "bytes", "max_length": 1024, "num_workers": 1, "sources": [source]})
    encode, tokenized = Encoder.encode, []
    monkeypatch.setattr(Encoder, "encode", lambda self, rows: tokenized.extend(rows) or encode(self, rows))
    (some,), plan = open_split(recipe)
    assert 40 <= len(tokenized) < most
    tokenized.clear()
    assert (open_split(recipe).plan, tokenized) == (plan, [])

    monkeypatch.setattr(row_limit, "_WORTH_IT", 0)
    (whole,), same_plan = open_split(recipe)
    assert whole.store.lengths.all()
    assert (served(some), some.fingerprint, plan) == (served(whole), whole.fingerprint, same_plan)
    assert [some.origin(n) for n in range(len(some))] == [whole.origin(n) for n in range(len(whole))]
    assert some.store.without_loss == 0


def test_shards_in_which_no_row_is_chosen_do_no_harm(tmp_path):
    rows = [chat("?", f"{n} " * 9000) | {"score": n} for n in range(200)]
    source = {"path": str(write_rows(tmp_path / "a.jsonl", rows)), "rows": 1, "keep": ["score"]}
    (view,), _ = open_split({"tokenizer": "bytes", "max_length": 40_000, "num_workers": 1, "sources": [source]})
    assert (len(view), len(view.store), view[0]["score"] + 1) == (1, 200, view.origin(0)[1])


def test_a_run_goes_on_with_more_rows_and_repeats_none(tmp_path):
    source = {"path": str(write_rows(tmp_path / "a.jsonl", CHATS)), "ignore": ["score"]}
    keys = {"tokenizer": "bytes", "max_length": 1024, "num_workers": 1}
    build_folder(Recipe.load(keys | {"sources": [source | {"rows": 40}]}), tmp_path / "first")
    later = {"sources": [source | {"rows": 90}], "continue_from": {"plan": str(tmp_path / "first"), "packs": 3}}
    first, second = (MixedPackedDataloader.from_recipe(each) for each in (tmp_path / "first", keys | later))
    before, after = ([tuple(sample["input_ids"]) for pack in each for sample in pack] for each in (first, second))
    assert (len(after), len(set(after)), set(before) < set(after)) == (90, 90, True)
