"""Damaged pairs. tests/bridge checks sound ones against Megatron's own builder and reader."""

import os
import struct

import numpy as np
import psutil
import pytest

from packing.core import stamps
from packing.store.megatron import PairList, open_pairs
from tests.prepare.readers.helpers import megatron_pair, opened, served_tokens, serving, write


def pair(folder, tokens=(1, 2, 3, 4, 65535), lengths=(2, 3), pointers=(0, 4), code=8, cut=0):
    write(folder / "a.bin", np.array(tokens, "<u2").tobytes())
    index = struct.pack("<9sQBQQ2i2q3q", b"MMIDIDX", 1, code, 2, 3, *lengths, *pointers, 0, 1, 2)
    return write(folder / "a.idx", index[: len(index) - cut])


def pairs_in(files):
    return PairList(list(map(str, files)), whole_documents=False)


def test_pairs_join_into_one_source(tmp_path):
    files = [pair(tmp_path / "x"), pair(tmp_path / "y", tokens=range(5))]
    assert served_tokens(files) == [[1, 2], [3, 4, 65535], [0, 1], [2, 3, 4]]
    assert pairs_in(files).ids(-1).dtype == np.int64


def test_the_identity_follows_the_tokens_not_the_folder(tmp_path):
    files = [pair(tmp_path / "x"), pair(tmp_path / "y"), pair(tmp_path / "z", tokens=range(5))]
    first, moved, changed = (opened(file).identity() for file in files)
    assert first == moved != changed


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        ({"tokens": (1, 2, 3)}, "has 6 bytes but its index describes 10"),
        ({"cut": 5}, "cut short"),
        ({"cut": 60}, "not a Megatron index"),
        ({"code": 7}, "type code 7"),
        ({"lengths": (9, 3)}, "damaged at sequence 1"),
    ],
)
def test_a_damaged_pair_is_refused_when_opened(tmp_path, damage, reason):
    with pytest.raises(ValueError, match=reason):
        served_tokens(pair(tmp_path, **damage))


def test_many_pairs_do_not_use_up_the_file_descriptors(tmp_path):
    process = psutil.Process()
    before = process.num_fds()
    tokens = pairs_in([pair(tmp_path)] * 600)
    assert sum(len(tokens.ids(index)) for index in range(len(tokens))) == 3000
    assert process.num_fds() - before < 300


def test_many_datasets_hold_few_descriptors(tmp_path):
    file, process = pair(tmp_path), psutil.Process()
    before = process.num_fds()
    datasets = [pairs_in([file]) for _ in range(300)]
    assert all(dataset.ids(0).tolist() == [1, 2] for dataset in datasets)
    assert process.num_fds() - before <= 64


@pytest.mark.parametrize("ending", [".bin", ".idx"])
def test_a_file_that_is_cut_while_in_use_is_named(tmp_path, ending):
    dataset = pairs_in([megatron_pair(tmp_path / "a", [[7] * 9000] * 3)])
    assert len(dataset.ids(1)) == 9000
    os.truncate(tmp_path / f"a{ending}", 10)
    with pytest.raises(ValueError, match=f"a{ending} was cut or written to while in use"):
        dataset.ids(1)


def test_sentences_are_read_as_documents_or_alone_only_on_request(tmp_path):
    sentences = [[1, 2], [3], [4, 5], [6], [7]]
    file = megatron_pair(tmp_path / "a", sentences, documents=[0, 2, 2, 3, 5])
    with pytest.raises(ValueError, match=r"5 sequences in 4 document.*whole_documents: true"):
        served_tokens(file)
    assert served_tokens(file, whole_documents=False) == sentences
    assert served_tokens(file, whole_documents=True) == [[1, 2, 3], [], [4, 5], [6, 7]]


@pytest.mark.parametrize("documents", [[0], [0, 1], [1, 2], [0, 2, 1, 2]])
def test_documents_that_would_lose_a_sequence_are_refused(tmp_path, documents):
    with pytest.raises(ValueError, match="do not cover its sequences"):
        served_tokens(megatron_pair(tmp_path / "a", [[1], [2]], documents), whole_documents=True)


def test_a_pair_with_a_new_stamp_is_hashed_once_and_a_changed_one_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(stamps, "_SETTLING_NS", -(10**9))
    source = opened(megatron_pair(tmp_path / "a", [[1, 2], [3]]))
    arguments = serving(source)
    hashed, real = [], stamps._digest
    monkeypatch.setattr(stamps, "_digest", lambda file: hashed.append(file) or real(file))
    os.utime(tmp_path / "a.bin", (1, 1))
    assert [open_pairs(*arguments).ids(0, 1).tolist() for _ in range(3)] == [[2]] * 3
    assert hashed == [str(tmp_path / "a.bin")]
    write(tmp_path / "a.bin", bytes(6))
    with pytest.raises(ValueError, match="has changed since"):
        open_pairs(*arguments)
