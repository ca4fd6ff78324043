"""What changes the cache's key, a store's fingerprint and its content digest."""

import bz2

import pytest

from packing.prepare import SourceOptions, prepare_source
from packing.prepare.build import keys
from packing.store.views import StoreView, content_of
from tests.prepare.support import chat, prepare, served, write_rows


def test_a_new_version_of_our_code_builds_again_and_keeps_the_fingerprint(tmp_path, monkeypatch):
    file = write_rows(tmp_path / "a.jsonl", [chat("a", "b")])
    before = prepare_source(file)
    monkeypatch.setattr(keys, "FORMATS_VERSION", -1)
    after = prepare_source(file)
    assert after.folder != before.folder
    assert (after.fingerprint, after.content_digest) == (before.fingerprint, before.content_digest)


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


def test_the_content_is_the_same_where_other_options_give_the_same_samples(tmp_path):
    one, same, other = (prepare(tmp_path, [chat("a", "b")], loss=loss) for loss in ("last_turn", "assistant", "all"))
    assert one.fingerprint != same.fingerprint
    assert content_of(one) == content_of(same) != content_of(other)
    assert content_of(StoreView(one, [0])) != content_of(StoreView(one, [0, 0]))
