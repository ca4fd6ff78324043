import pickle
import warnings
from functools import partial

import numpy as np
import pytest
import torch

from packing import custom_collate_fn

E, X = 50256, -100
BOOK = ([0, 1, 2, 3, 4], [5, 6], [7, 8, 9])


def collated(*args, **kwargs):
    return [tensor.tolist() for tensor in custom_collate_fn(*args, **kwargs)]


@pytest.mark.parametrize("container", [list, tuple, np.array, torch.tensor, partial(np.array, dtype=np.uint8)])
def test_the_books_vectors_whatever_holds_the_tokens(container):
    batch = [container(row) for row in BOOK]
    assert collated(batch) == [
        [[0, 1, 2, 3, 4], [5, 6, E, E, E], [7, 8, 9, E, E]],
        [[1, 2, 3, 4, E], [6, E, X, X, X], [8, 9, E, X, X]],
    ]
    assert {tensor.dtype for tensor in custom_collate_fn(batch)} == {torch.int64}
    assert [list(row) for row in batch] == list(BOOK)


def test_cutting_warns_and_only_cutting_does():
    with pytest.warns(UserWarning, match="allowed_max_length=3"):
        assert collated(BOOK, allowed_max_length=3) == [
            [[0, 1, 2], [5, 6, E], [7, 8, 9]],
            [[1, 2, 3], [6, E, X], [8, 9, E]],
        ]
    with warnings.catch_warnings(action="error"):
        assert collated(BOOK, allowed_max_length=5) == collated(BOOK)


def test_padding_is_masked_by_position_not_by_value():
    assert collated([[1, E, 2, 3]])[1] == [[E, 2, 3, E]]


def test_padding_and_end_of_text_may_differ():
    assert collated([[5], [6, 7]], 0, -1, eos_token_id=2) == [[[5, 0], [6, 7]], [[2, -1], [7, 2]]]


@pytest.mark.filterwarnings("ignore:a DataLoader worker")
@pytest.mark.parametrize(("workers", "device"), [(0, "meta"), (1, "cpu")])
def test_a_bound_function_pickles_and_a_worker_keeps_off_the_device(workers, device):
    collate = pickle.loads(pickle.dumps(partial(custom_collate_fn, device="meta", allowed_max_length=1024)))
    (batch,) = torch.utils.data.DataLoader(BOOK, batch_size=3, collate_fn=collate, num_workers=workers)
    assert [tensor.device.type for tensor in batch] == [device] * 2


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        ([], {}, "batch is empty"),
        ([[1], []], {}, "sample 1 is empty"),
        ([[1], [1.5]], {}, "sample 1 is"),
        ([{"input_ids": [1]}], {}, "sample 0 is"),
        ([[1]], {"allowed_max_length": 0}, "allowed_max_length is 0"),
    ],
)
def test_bad_input_is_named(batch, options, message):
    with pytest.raises(ValueError, match=message):
        custom_collate_fn(batch, **options)
