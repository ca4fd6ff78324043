"""A correction changes the cache's key always, and a fingerprint only where it changes the samples."""

import bz2
import shutil
from pathlib import Path

import pytest

from packing.prepare import SourceOptions, current_key, prepare_source
from packing.prepare.build import keys
from tests.prepare.support import chat, prepare, served, write_rows

RELEASED = Path(__file__).parents[1] / "fixtures" / "store_v1"


def flagged():
    row = chat("a", "b", "c", "d")
    row["messages"][1]["trainable"] = False
    return row


def test_a_new_version_of_our_code_builds_again_and_keeps_the_fingerprint(tmp_path, monkeypatch):
    file = write_rows(tmp_path / "a.jsonl", [chat("a", "b")])
    before = prepare_source(file)
    monkeypatch.setattr(keys, "FORMATS_VERSION", -1)
    after = prepare_source(file)
    assert after.folder != before.folder
    assert (after.fingerprint, after.content_digest) == (before.fingerprint, before.content_digest)


def test_a_store_that_the_release_left_in_the_cache_is_not_served(tmp_path):
    rows, cache = [chat("Hi", "Hello"), "{broken", chat("2 + 2?", "4")], tmp_path / "cache"
    shutil.copytree(RELEASED, cache / "stores" / "94b93dd1faba8d81f5d319eac464604d")
    with pytest.warns(UserWarning, match="skipped"):
        store = prepare_source(write_rows(tmp_path / "a.jsonl", rows), SourceOptions(on_error="skip"), cache_dir=cache)
    assert store.version == 2


def test_a_corrected_mask_gives_another_fingerprint_and_no_warning(tmp_path, recwarn):
    store = prepare(tmp_path, [chat("a", "b"), flagged()])
    assert [(each["rows"], each["line"]) for each in store.corrections] == [(1, 2)]
    assert (store.key["corrected"], store.warnings, len(recwarn)) == (store.content_digest, [], 0)
    assert current_key(store.files, SourceOptions(), store=store) == store.key


def test_a_corrected_row_that_is_left_out_changes_no_fingerprint(tmp_path):
    ops = [{"text_length_filter": {"min_len": 0, "max_len": 4}}]
    assert "corrected" not in prepare(tmp_path, [chat("a", "b"), flagged()], ops=ops).key


def test_the_content_digest_follows_the_mask(tmp_path):
    digests = [
        prepare(tmp_path, [chat("a", "b")], loss=loss).content_digest for loss in ("all", "assistant", "last_turn")
    ]
    assert digests[0] != digests[1] == digests[2]


def test_the_same_bytes_under_two_endings_get_a_store_each(tmp_path):
    for name in "d.txt.bz2", "d.csv.bz2":
        (tmp_path / name).write_bytes(bz2.compress(b"text\nOne.\nTwo.\n"))
    text, table = (prepare_source(tmp_path / name) for name in ("d.txt.bz2", "d.csv.bz2"))
    assert served(text)[1:] == served(table)


@pytest.mark.parametrize("option", [{"ignore": ["id"]}, {"fast_tokenizer": False}, {"check_images": "none"}])
def test_options_that_change_no_sample_change_no_fingerprint(tmp_path, option):
    file = write_rows(tmp_path / "a.jsonl", [chat("a", "b") | {"id": 1}])
    assert prepare_source(file, SourceOptions(**option)).fingerprint == prepare_source(file).fingerprint
