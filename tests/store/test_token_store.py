import gc
import json
import os
import pickle
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from packing.core import stamps
from packing.prepare import SourceOptions, TokenStore, current_key, prepare_source
from packing.prepare.build.shard_pass import ShardPass
from packing.pretrained.facts import CHATML
from tests.prepare.support import GPT2, about, chat, picture, prepare, served, supervised_texts, write_rows

FIXTURE = Path(__file__).parents[1] / "fixtures" / "store_v1"
FIXTURE_ROWS = [chat("Hi", "Hello"), "{broken", chat("2 + 2?", "4")]


def token_bytes(store):
    return sum(part.columns["tokens"].bytes for part in store.manifest.parts)


@pytest.fixture
def forbid_tokenizing(monkeypatch):
    return lambda: monkeypatch.setattr(ShardPass, "run", lambda *_: pytest.fail("a shard was tokenized"))


def test_a_store_of_version_1_opens_and_the_same_rows_still_give_it(tmp_path):
    stored = TokenStore(FIXTURE)
    assert (stored.check(), stored.lengths.tolist(), stored.origin(1)) == ([], [28, 28], ("rows.jsonl", 3))
    assert supervised_texts(stored) == ["Hello<|im_end|>"]
    assert [error.line for error in stored.skipped_rows()] == [2]
    fresh = prepare(tmp_path, FIXTURE_ROWS, on_error="skip")
    assert served(fresh) == served(stored)
    assert current_key(fresh.files, SourceOptions(on_error="skip"), store=stored) == stored.key
    assert fresh.token_hashes().tolist() == stored.token_hashes().tolist()
    for name in set(fresh.column_names) - {"row_hash", "group_hash"}:
        assert fresh.column(name).tolist() == stored.column(name).tolist()


def test_samples_are_the_same_one_by_one_and_in_bulk(tmp_path):
    generator = np.random.default_rng(0)
    sizes = generator.integers(2, 20, 50)
    rows = [
        {"input_ids": list(range(n, 2 * n)), "loss_mask": [*generator.integers(0, 2, n - 1).tolist(), 1]} for n in sizes
    ]
    store = prepare(tmp_path, rows)
    order = generator.permutation(50).tolist()
    for indices in (order, np.array(order), [-1, 0], []):
        for samples in (store.__getitems__(indices), [store[index] for index in indices]):
            assert [{key: array.tolist() for key, array in each.items()} for each in samples] == [
                rows[i] for i in indices
            ]
    assert len(list(store)) == 50
    with pytest.raises(IndexError):
        store.__getitems__([0, 50])


@pytest.mark.parametrize(("highest", "size"), [(255, 1), (256, 2), (65_535, 2), (65_536, 4)])
def test_ids_are_stored_in_the_narrowest_type(tmp_path, highest, size):
    store = prepare(tmp_path, [{"input_ids": [1, highest]}])
    assert token_bytes(store) == 2 * size
    assert store[0]["input_ids"].tolist() == store.__getitems__([0])[0]["input_ids"].tolist() == [1, highest]


def test_a_store_holds_no_file_descriptor(tmp_path):
    folder = prepare(tmp_path, [{"text": "ab" * 50_000}, {"text": "c"}]).folder
    gc.collect()
    before = psutil.Process().num_fds()
    store = TokenStore(folder)
    assert psutil.Process().num_fds() == before
    assert store.decode(store.__getitems__([0, 1])[1]["input_ids"]) == "c<|endoftext|>"


def test_broken_rows_stop_the_build_or_are_counted_and_listed_at_every_start(tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"text": "a"}, "{oops", {"text": "b"}])
    write_rows(tmp_path / "b.jsonl", [{"text": "c"}, {"text": None}])
    with pytest.raises(ValueError, match=r"(?s)a\.jsonl, line 2: .*on_error: skip"):
        prepare_source(tmp_path)
    for _ in range(2):
        store = prepare_source(tmp_path, SourceOptions(on_error="skip"))
    a, b = store.files
    assert [(error.file, error.line) for error in store.skipped_rows()] == [(a, 2), (b, 2)]
    assert [store.origin(index) for index in range(3)] == [(a, 1), (a, 3), (b, 1)]
    assert store.rows_read == len(store) + store.skipped == 5


def test_a_source_with_no_usable_row_says_why(tmp_path):
    with pytest.raises(ValueError, match=r"Every row .* was skipped.*gone\.png is missing"):
        prepare(tmp_path, [about("gone.png")], on_error="skip")


def test_a_readers_note_is_kept_for_a_warm_start_and_follows_the_file(tmp_path):
    (tmp_path / "a.tsv").write_text("Sums\nquestion\tanswer\nTwo and two?\tIt makes four.\n")
    for _ in range(2):
        assert "the title" in prepare_source(tmp_path / "a.tsv").file_warnings[0]
    store = prepare_source((tmp_path / "a.tsv").rename(tmp_path / "b.tsv"))
    assert "b.tsv" in store.file_warnings[0]
    assert store.copy_to(tmp_path / "copy").file_warnings == store.file_warnings


def test_moved_data_and_serving_options_tokenize_nothing(tmp_path, forbid_tokenizing):
    file = write_rows(tmp_path / "a.jsonl", [chat("moved", "data")])
    first = prepare_source(file)
    forbid_tokenizing()
    moved = file.rename(tmp_path / "b.jsonl")
    second = pickle.loads(pickle.dumps(prepare_source(moved, SourceOptions(layout="pack_samples"), num_workers=3)))
    assert (second.fingerprint, second.origin(0)) == (first.fingerprint, (str(moved), 1))
    assert second.lengths == first.lengths - 1 == len(second[0])
    assert len(pickle.dumps(second)) < 1000


@pytest.mark.parametrize(
    ("options", "part"),
    [
        ({"tokenizer": GPT2, "chat_template": "chatml"}, "tokenizer"),
        ({"chat_template": CHATML + " "}, "tokenizer"),
        ({"template_args": {"a": 1}}, "tokenizer"),
        ({"loss": "all"}, "options"),
        ({"image_tokens": 5}, "options"),
        ({"ops": ["fix_unicode_mapper"]}, "ops"),
    ],
)
def test_what_could_change_the_tokens_changes_its_part_of_the_key(tmp_path, options, part):
    file = write_rows(tmp_path / "a.jsonl", [chat("a", "b")])
    store = prepare_source(file)
    assert current_key(file, SourceOptions(), store=store) == store.key
    key = current_key(file, SourceOptions(**options), store=store)
    assert [name for name in key if key[name] != store.key[name]] == [part]


def test_a_file_is_hashed_again_only_after_a_write_even_one_that_keeps_its_size_and_time(tmp_path, monkeypatch):
    monkeypatch.setattr(stamps, "_SETTLING_NS", -(10**9))
    file = write_rows(tmp_path / "a.jsonl", [{"text": "a"}])
    prepare_source(file)
    with monkeypatch.context() as patch:
        patch.setattr(stamps, "_digest", lambda *_: pytest.fail("the file was read"))
        prepare_source(file)
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(write_rows(file, [{"text": "b"}]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert supervised_texts(prepare_source(file)) == ["b<|endoftext|>"]


def test_a_tokenizer_that_changes_in_its_folder_gives_another_store(tmp_path):
    from transformers import AutoTokenizer

    tokenizer, folder = AutoTokenizer.from_pretrained(GPT2), tmp_path / "tokenizer"
    tokenizer.save_pretrained(folder)
    before = prepare(tmp_path, [{"text": "qzqz"}], tokenizer=folder)
    tokenizer.add_tokens(["qzqz"])
    tokenizer.save_pretrained(folder)
    after = prepare(tmp_path, [{"text": "qzqz"}], tokenizer=folder)
    assert (before.lengths[0], after.lengths[0]) == (5, 2)


def test_only_a_tokenizers_own_files_count_for_the_key(tmp_path):
    from transformers import ByT5Tokenizer

    folder = tmp_path / "byt5"
    ByT5Tokenizer().save_pretrained(folder)
    store = prepare(tmp_path, [{"text": "a"}], tokenizer=folder)
    (folder / "generation_config.json").write_text("{}")  # As loading the model adds it to the hub's cache.
    assert current_key(store.files, SourceOptions(tokenizer=folder), store=store) == store.key


def test_a_warm_start_and_decoding_import_neither_transformers_nor_torch(tmp_path):
    file = prepare(tmp_path, [{"text": "warm"}], tokenizer=GPT2).files[0]
    program = f"""
import sys
from packing.prepare import SourceOptions, prepare_source
store = prepare_source({file!r}, SourceOptions(tokenizer={GPT2!r}))
print(store.decode(store[0]["input_ids"]), *(name in sys.modules for name in ("torch", "transformers")))
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert output == "warm<|endoftext|> False False\n"


def test_a_copy_opens_alone_wherever_it_is_moved(tmp_path):
    file = write_rows(tmp_path / "a.jsonl", [chat("a", "b")])
    prepare_source(file, cache_dir=tmp_path / "cache")
    store = prepare_source(file, SourceOptions(layout="pack_samples"), cache_dir=tmp_path / "cache")
    store.copy_to(tmp_path / "copy").copy_to(tmp_path / "copy")
    shutil.rmtree(tmp_path / "cache")
    copy = TokenStore((tmp_path / "copy").rename(tmp_path / "moved"))
    assert (copy.layout, copy.fingerprint, copy.check()) == ("pack_samples", store.fingerprint, [])
    with pytest.raises(ValueError, match="holds another token store"):
        prepare(tmp_path, [chat("c", "d")]).copy_to(copy.folder)


def test_damage_is_found(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "store")
    (folder / "arrays.bin").write_bytes((folder / "arrays.bin").read_bytes()[::-1])
    assert TokenStore(folder).check() == [f"{folder / 'arrays.bin'} does not match its checksum"]
    with pytest.raises(ValueError, match=r"damaged: arrays.bin does not match"):
        TokenStore(folder)[0]
    (folder / "arrays.bin").write_bytes(b"")
    with pytest.raises(ValueError, match=r"damaged: arrays.bin has 0 bytes"):
        TokenStore(folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    for change, message in [({"skipped": 0}, "altered"), ({"version": 4}, "version 4"), ({"format": 1}, "not a")]:
        (folder / "manifest.json").write_text(json.dumps(manifest | change))
        with pytest.raises(ValueError, match=message):
            TokenStore(folder)


def test_a_cached_store_that_lost_a_file_is_built_again(tmp_path):
    store = prepare(tmp_path, [{"text": "lost"}])
    next(store.folder.glob("part-*")).unlink()
    assert supervised_texts(prepare_source(store.files)) == ["lost<|endoftext|>"]


def test_operators_run_in_the_same_pass_and_duplicates_go_across_shards(tmp_path):
    for name in "abc":
        picture(tmp_path / f"{name}.png", seed=ord(name))
    first, second, third = (about(f"{name}.png", answer=name * 9) for name in "abc")
    files = [
        write_rows(tmp_path / "1.jsonl", [first, about("a.png", answer="x" * 99)]),
        write_rows(tmp_path / "2.jsonl", [about("gone.png"), second, first, third]),
    ]
    ops = [{"text_length_filter": {"max_len": 60}}, "document_deduplicator"]
    store = prepare_source(files, SourceOptions(ops=ops, on_error="skip", layout="pack_samples"))
    assert [store.origin(index)[1] for index in range(len(store))] == [1, 2, 4]
    assert [supervised_texts(store, index) for index in range(3)] == [[name * 9 + "<|im_end|>"] for name in "abc"]
    assert [Path(sample["image_paths"][0][0]).stem for sample in store] == list("abc")
    assert [step["rows_out"] for step in store.ops_report["steps"]] == [5, 4]
    moved = [file.rename(file.with_stem(f"moved{file.stem}")) for file in files]
    report = prepare_source(moved, SourceOptions(ops=ops, on_error="skip")).ops_report
    assert report["steps"][0]["examples"][0]["file"] == str(moved[0])


def test_megatron_pairs_are_served_in_place_and_a_change_is_noticed(tmp_path):
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, 2, 3)
    (tmp_path / "a.idx").write_bytes(header + struct.pack("<2i5q", 3, 2, 0, 6, 0, 1, 2))
    np.array([1, 2, 3, 4, 5], "<u2").tofile(tmp_path / "a.bin")
    store = prepare_source(tmp_path / "a.bin")
    assert [sample["input_ids"].tolist() for sample in store.__getitems__([1, 0])] == [[4, 5], [1, 2, 3]]
    assert (store.lengths.tolist(), store.supervised.tolist(), token_bytes(store)) == ([3, 2], [2, 1], 0)
    assert store.origin(1) == (str(tmp_path / "a.idx"), 2)
    np.array([1, 2, 3, 4, 6], "<u2").tofile(tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "a.bin")
    with pytest.raises(ValueError, match="has changed"):
        TokenStore(store.folder)[0]
    assert prepare_source(tmp_path / "a.bin").fingerprint != store.fingerprint
