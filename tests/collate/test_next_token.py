import numpy as np
import pytest
import torch

from packing import pack_samples
from packing.samples import NextTokenSample


def sample(tokens):
    return NextTokenSample(tokens=tokens, loss_mask=[1] * len(tokens))


@pytest.mark.parametrize("container", [list, torch.tensor, lambda values: np.array(values, dtype=np.uint8)])
def test_a_pack_is_shifted_padded_and_left_as_it_was(container):
    pack = [
        NextTokenSample(tokens=container([1, 2, 3, 4]), loss_mask=container([0, 0, 1, 1]), image_paths=[("a.png", 0)]),
        NextTokenSample(tokens=container([5, 6, 7]), loss_mask=container([1, 1, 1])),
    ]
    packed = pack_samples(pack, seqlen_divisible_by=4)
    assert len(pack) == 2
    assert packed.pop("image_paths") == [("a.png", 0)]
    assert {key: (value.tolist(), value.dtype) for key, value in packed.items()} == {
        "tokens": ([1, 2, 3, 5, 6, 0, 0, 0], torch.int64),
        "labels": ([2, 3, 4, 6, 7, 0, 0, 0], torch.int64),
        "loss_masks": ([0, 1, 1, 1, 1, 0, 0, 0], torch.float32),
        "cu_seqlens": ([0, 3, 5, 8], torch.int32),
        "max_seq_len": (3, torch.int64),
        "position_id": ([0, 1, 2, 0, 1, 0, 1, 2], torch.int64),
    }


def test_a_row_never_passes_max_length():
    assert len(pack_samples([sample([1] * 100)], max_length=128)["tokens"]) == 128
    with pytest.raises(ValueError, match="would be padded to 128"):
        pack_samples([sample([1, 2])], max_length=100)
    with pytest.raises(ValueError, match="192 positions, more than max_length=128"):
        pack_samples([sample([1] * 130)], max_length=128)


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        ([], "at least one sample"),
        ([[sample([1, 2])]], "transform, not a collate_fn"),
        ([{"input_ids": [1, 2]}], "sample 0 has no 'tokens'.*PackCollator"),
        ([sample([1, 2]), {"tokens": [1] * 9, "loss_mask": [1] * 9}], "sample 1 is not one less"),
        # Two keys and three tokens: len() agrees by chance.
        ([{"tokens": [1] * 3, "loss_mask": [1] * 3}], "sample 0 is not one less"),
        ([NextTokenSample(tokens=[1, 2], loss_mask=[1])], "'loss_mask' of sample 0 has 1 entries"),
        ([NextTokenSample(tokens=[1, 2])], "sample 0 has no 'loss_mask'"),
    ],
)
def test_bad_input_is_named(pack, message):
    with pytest.raises(ValueError, match=message):
        pack_samples(pack)
