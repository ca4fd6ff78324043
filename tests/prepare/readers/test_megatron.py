"""Damaged pairs. tests/bridge checks sound ones against Megatron's own builder and reader."""

import pickle
import struct

import numpy as np
import psutil
import pytest

from packing.prepare.readers import MegatronDataset
from tests.prepare.readers.helpers import write


def pair(folder, tokens=(1, 2, 3, 4, 65535), lengths=(2, 3), pointers=(0, 4), code=8, cut=0):
    write(folder / "a.bin", np.array(tokens, "<u2").tobytes())
    index = struct.pack("<9sQBQQ2i2q3q", b"MMIDIDX", 1, code, 2, 3, *lengths, *pointers, 0, 1, 2)
    return write(folder / "a.idx", index[: len(index) - cut])


def test_pairs_join_into_one_dataset_that_survives_pickling(tmp_path):
    files = [pair(tmp_path / "x"), pair(tmp_path / "y", tokens=range(5))]
    dataset = pickle.loads(pickle.dumps(MegatronDataset(files)))
    assert [sample["input_ids"].tolist() for sample in dataset] == [[1, 2], [3, 4, 65535], [0, 1], [2, 3, 4]]
    assert dataset.lengths.tolist() == [2, 3, 2, 3]
    assert dataset[-1]["input_ids"].dtype == np.int64


def test_the_fingerprint_follows_the_tokens_not_the_folder(tmp_path):
    files = [pair(tmp_path / "x"), pair(tmp_path / "y"), pair(tmp_path / "z", tokens=range(5))]
    first, moved, changed = (MegatronDataset([file]).fingerprint for file in files)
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
        MegatronDataset([pair(tmp_path, **damage)])


def test_many_pairs_do_not_use_up_the_file_descriptors(tmp_path):
    process = psutil.Process()
    before = process.num_fds()
    dataset = MegatronDataset([pair(tmp_path)] * 600)
    assert sum(len(sample["input_ids"]) for sample in dataset) == dataset.lengths.sum() == 3000
    assert process.num_fds() - before < 300
