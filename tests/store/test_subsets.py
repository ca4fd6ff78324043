import shutil
from pathlib import Path

import pytest

from packing.prepare import TokenStore
from packing.store.subsets import subset
from tests.prepare.support import about, chat, picture, prepare, served

FIXTURES = Path(__file__).parents[1] / "fixtures"


def assert_same_samples(store, rows, folder):
    small, whole = subset(store, rows, folder), served(store)
    assert served(small) == [whole[row] for row in rows]
    assert [small.origin(n) for n in range(len(rows))] == [store.origin(row) for row in rows]
    assert small.token_hashes().tolist() == store.token_hashes()[rows].tolist()
    assert small.image_hashes().tolist() == store.image_hashes()[rows].tolist()
    for name in "lengths", "supervised", "row_hash", "group_hash", "is_document", "media", "image_tokens":
        assert small.column(name).tolist() == store.column(name)[rows].tolist()
    assert (small.check(), small.key["data"], small.fingerprint != store.fingerprint) == ([], store.key["data"], True)


@pytest.mark.parametrize("rows", [[0], [1, 3], [0, 2, 3]])
def test_images_pairs_and_kept_columns_come_along(tmp_path, rows):
    names = [picture(tmp_path / f"{n}.png", seed=n).name for n in range(3)]
    pictured = [chat("a", "b"), about(*names[:2]), about(names[0]), about(names[2])]
    pairs = [{"prompt": "a", "chosen": "b" * n, "rejected": "c", "margin": n} for n in range(1, 5)]
    scored = [{"input_ids": [5] * n, "scores": list(range(n))} for n in range(2, 6)]
    sources = (
        (pictured, {"image_size": 4}),
        (pairs, {"task": "preference", "keep": ["margin"]}),
        (scored, {"keep": ["scores"]}),
    )
    for number, (given, options) in enumerate(sources):
        assert_same_samples(prepare(tmp_path, given, **options), rows, tmp_path / f"subset {number}")


def test_any_store_of_an_earlier_release_gives_one(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "release_1", tmp_path / "copy"))
    for number, folder in enumerate([FIXTURES / "store_v2", *Path("plan/stores").iterdir()]):
        store = TokenStore(folder)
        assert_same_samples(store, [len(store) - 1], tmp_path / str(number))
