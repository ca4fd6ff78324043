import copy
import pickle
import subprocess
import sys
from collections import UserDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from packing import MixedPackedDataloader, PackCollator
from packing.samples import NextTokenSample

X = -100
A = {"input_ids": [1, 2, 3, 4, 5], "labels": [X, X, X, 4, 5]}
B = {"input_ids": [6, 7, 8]}
FRAMEWORKS = ["transformers", "megatron"]


def plain(batch):
    return {key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()}


def ones(length):
    return {"input_ids": [1] * length}


def test_packs_join_into_one_row_with_no_target_across_a_seam():
    batch = PackCollator()([[A], [B]])
    assert plain(batch) == {
        "input_ids": [[1, 2, 3, 4, 5, 6, 7, 8]],
        "labels": [[X, X, X, 4, 5, X, 7, 8]],
        "position_ids": [[0, 1, 2, 3, 4, 0, 1, 2]],
        "cu_seq_lens_q": [0, 5, 8],
        "cu_seq_lens_k": [0, 5, 8],
        "max_length_q": 5,
        "max_length_k": 5,
        "use_cache": False,
    }
    assert [batch[key].dtype for key in ("input_ids", "labels", "position_ids")] == [torch.int64] * 3
    assert batch["cu_seq_lens_q"].dtype == torch.int32


def test_megatron_labels_are_shifted_once_inside_each_sample():
    assert plain(PackCollator("megatron", width=10, pad_token_id=9)([[A, B]])) == {
        "tokens": [[1, 2, 3, 4, 5, 6, 7, 8, 9, 9]],
        "labels": [[X, X, 4, 5, X, 7, 8, X, X, X]],
        "loss_mask": [[0, 0, 1, 1, 0, 1, 1, 0, 0, 0]],
        "position_ids": [[0, 1, 2, 3, 4, 0, 1, 2, 0, 1]],
        "padding_mask": [[False] * 8 + [True] * 2],
        "cu_seqlens_q": [[0, 5, 8, 10]],
        "cu_seqlens_kv": [[0, 5, 8, 10]],
        "max_seqlen_q": [5],
        "max_seqlen_kv": [5],
        "pad_between_seqs": False,
    }


def test_alignment_keeps_real_and_padded_offsets_apart():
    batch = plain(PackCollator("megatron", align=4)([[ones(7), ones(5)]]))
    assert batch["cu_seqlens_q"] == batch["cu_seqlens_kv"] == [[0, 7, 12]]
    assert batch["cu_seqlens_q_padded"] == batch["cu_seqlens_kv_padded"] == [[0, 8, 16]]
    assert np.flatnonzero(batch["padding_mask"]).tolist() == [7, 13, 14, 15]
    assert (batch["max_seqlen_q"], batch["pad_between_seqs"]) == ([8], True)


def test_megatron_keys_do_not_depend_on_the_pack():
    collator = PackCollator("megatron", align=4)
    assert collator([[ones(4)]]).keys() == collator([[ones(3), ones(2)]]).keys()


def test_many_packs_become_rows_with_offsets_lengthened_by_the_last():
    batch = plain(PackCollator("megatron")([[A, B], [ones(8)], [B]]))
    assert batch["cu_seqlens_q"] == [[0, 5, 8], [0, 8, 8], [0, 3, 8]]
    assert batch["max_seqlen_q"] == [5, 8, 5]
    assert batch["tokens"][2] == [6, 7, 8, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_fixed_shapes_are_the_same_for_every_pack(framework):
    collator = PackCollator(framework, align=2, width=12, max_samples=3)
    batches = [collator([pack]) for pack in ([A, B], [ones(12)], [ones(1)] * 3)]
    fixed = [
        {key: value.shape if torch.is_tensor(value) and "max" not in key else value for key, value in batch.items()}
        for batch in batches
    ]
    assert fixed[0] == fixed[1] == fixed[2]


def test_real_tokens_that_equal_the_padding_keep_their_loss():
    pack = [{"input_ids": [5, 0, 6, 0]}]
    assert PackCollator(width=8)([pack])["labels"].tolist() == [[X, 0, 6, 0, X, X, X, X]]
    assert PackCollator("megatron", width=8)([pack])["loss_mask"].tolist() == [[1, 1, 1, 0, 0, 0, 0, 0]]


def test_seq_idx_and_the_block_mask_come_on_request():
    batch = PackCollator(seq_idx=True, block_mask=torch.bfloat16)([[ones(3), ones(2)]])
    assert (batch["seq_idx"].tolist(), batch["seq_idx"].dtype) == ([[0, 0, 0, 1, 1]], torch.int32)
    assert batch["attention_mask"].dtype == torch.bfloat16
    allowed = torch.block_diag(torch.ones(3, 3), torch.ones(2, 2)).tril().bool()
    assert torch.equal(batch["attention_mask"] == 0, allowed[None, None])


def read_only(values, dtype):
    array = np.array(values, dtype=dtype)
    array.flags.writeable = False
    return array


CONTAINERS = [
    list,
    tuple,
    torch.tensor,
    lambda values: [values],
    lambda values: torch.tensor([values], dtype=torch.int32),
    lambda values: read_only(values, np.uint16),
    lambda values: read_only(values, np.uint64),
]
SAMPLES = st.lists(st.tuples(st.integers(0, 60_000), st.integers(0, 1)), min_size=1, max_size=6)


@given(
    packs=st.lists(
        st.lists(st.tuples(SAMPLES, st.sampled_from(CONTAINERS)), min_size=1, max_size=4), min_size=1, max_size=3
    ),
    framework=st.sampled_from(FRAMEWORKS),
    align=st.sampled_from([1, 2, 4]),
    width=st.sampled_from([None, 32]),
)
def test_every_token_and_target_lands_in_its_own_segment(packs, framework, align, width):
    def sample(pairs, container):
        ids, mask = map(list, zip(*pairs, strict=True))
        return {"input_ids": container(ids), "loss_mask": container(mask), "copy": container(ids)}

    batch = PackCollator(framework, align=align, width=width)([[sample(*each) for each in pack] for pack in packs])
    ids = batch["tokens" if framework == "megatron" else "input_ids"].flatten().tolist()
    targets = batch["labels"].flatten().tolist()
    targets = targets if framework == "megatron" else [*targets[1:], X]
    row = batch["tokens"].shape[1] if framework == "megatron" else width
    expected_ids, expected_targets, starts = [], [], []
    for pack in packs:
        for pairs, _ in pack:
            starts.append(len(expected_ids))
            gap = -len(pairs) % align
            expected_ids += [token for token, _ in pairs] + [0] * gap
            expected_targets += [token if keep else X for token, keep in pairs[1:]] + [X] * (gap + 1)
        if row and (tail := -len(expected_ids) % row):
            starts.append(len(expected_ids))
            expected_ids += [0] * tail
            expected_targets += [X] * tail
    assert ids == expected_ids == batch["copy"].flatten().tolist()
    assert targets == expected_targets
    assert np.flatnonzero(batch["position_ids"] == 0).tolist() == starts


def test_extra_keys_travel_though_only_some_samples_have_them():
    first = {**B, "token_type_ids": [1, 1, 2], "loss_weights": [1.0, 2.0, 3.0], "id": "a", "length": 3}
    second = {"input_ids": [1, 2], "token_type_ids": None, "hint": torch.ones(2, 4, dtype=torch.bfloat16)}
    batch = PackCollator(align=2)([[first, second]])
    assert batch["token_type_ids"].tolist() == [[1, 1, 2, 0, 0, 0]]
    assert batch["loss_weights"].tolist() == [[0, 2, 3, 0, 0, 1]]
    assert batch["hint"].sum(dim=2).tolist() == [[0, 0, 0, 0, 4, 4]]
    assert not batch.keys() & {"id", "length"}


@pytest.mark.parametrize("key", ["loss_weights", "loss_mask"])
def test_weights_move_with_their_targets_into_megatrons_loss_mask(key):
    pack = [{**B, key: [1.0, 0.5, 3.0]}, {"input_ids": [1, 2]}]
    assert PackCollator("megatron")([pack])["loss_mask"].tolist() == [[0.5, 3, 0, 1, 0]]
    assert PackCollator()([pack])["loss_weights"].tolist() == [[0, 0.5, 3, 0, 1]]


def test_sample_weighting_gives_each_sample_with_loss_the_same_total():
    pack = [A, {"input_ids": [1, 2], "loss_mask": [0, 0]}, ones(5)]
    weights = PackCollator(loss_weighting="sample")([pack])["loss_weights"]
    assert weights.tolist() == [[0, 0, 0, 0.5, 0.5, 0, 0, 0, 0.25, 0.25, 0.25, 0.25]]
    mask = PackCollator("megatron", loss_weighting="sample")([pack])["loss_mask"]
    assert mask.tolist() == [[0, 0, 512, 512, 0, 0, 0, 256, 256, 256, 256, 0]]


def test_a_mask_under_another_name_is_not_silently_ignored():
    sample = {**B, "assistant_masks": [0, 0, 1]}
    with pytest.raises(ValueError, match=r"sample 1 of pack 0 has.*Copy 'assistant_masks' to 'loss_mask'"):
        PackCollator()([[A, sample]])
    assert PackCollator()([[sample | {"loss_mask": [0, 0, 1]}]])["labels"].tolist() == [[X, X, 8]]
    assert PackCollator()([[sample | {"labels": B["input_ids"]}]])["labels"].tolist() == [[X, 7, 8]]


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
def test_the_batch_neither_changes_nor_shares_its_input(framework, container):
    sample = {**A, "loss_mask": [1, 1, 1, 0, 1], "loss_weights": [1.0] * 5, "pixel_values": [[1.0, 2.0]]}
    packs = [[{key: container(value) for key, value in sample.items()}]]
    before = copy.deepcopy(packs)
    for value in PackCollator(framework, loss_weighting="sample")(packs).values():
        if torch.is_tensor(value):
            value.zero_()
    np.testing.assert_equal(plain(packs[0][0]), plain(before[0][0]))


def test_a_pickled_collator_serves_a_dataset_from_a_worker():
    dataset = MixedPackedDataloader([[A, B]], [1], 8, dataset_sampling="sequential")
    dataset.set_processor(pickle.loads(pickle.dumps(PackCollator(width=10))))
    (batch,) = torch.utils.data.DataLoader(dataset, collate_fn=dataset.collate_fn, num_workers=1)
    assert batch["input_ids"].tolist() == [[1, 2, 3, 4, 5, 6, 7, 8, 0, 0]]


def test_one_pack_needs_no_list_around_it_and_any_mapping_is_a_sample():
    assert plain(PackCollator()([UserDict(A), B])) == plain(PackCollator()([[A, B]]))


def test_collating_imports_neither_megatron_nor_transformers():
    code = (
        "import sys, packing as c; c.PackCollator('megatron')([[{'input_ids': [1]}]]);"
        "print({'megatron', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({**B, "labels": [6, 7]}, "'labels' of {} has 2 entries, but the sample has 3 tokens"),
        ({**B, "loss_mask": [1] * 4}, "'loss_mask' of {} has 4 entries"),
        ({**B, "token_type_ids": [1]}, "'token_type_ids' of {} has 1 entries"),
        ({**B, "loss_weights": 0.5}, "'loss_weights' of {} is 0.5"),
        ({**B, "loss_weights": [1, np.nan, 1]}, "'loss_weights' of {} holds nan"),
        ({**B, "loss_mask": [1, -100, 1]}, "'loss_mask' of {} holds -100"),
        ({**B, "labels": [-1, 7, 8]}, "'labels' of {} holds -1"),
        ({**B, "labels": [7, 8, X]}, "'labels' of {} are already shifted"),
        ({**B, "labels": [X, 8, 2]}, "'labels' of {} are already shifted"),
        ({**B, "attention_mask": [1, 1, 0]}, "'attention_mask' of {} has zeros"),
        ({**B, "position_ids": [0, 1, 0]}, "'position_ids' of {} do not count"),
        ({**B, "pixel_values": "cat.png"}, "'pixel_values' of {} is 'cat.png'"),
        ({"input_ids": []}, "'input_ids' of {} is empty"),
        ({"input_ids": [1.5, 2]}, "'input_ids' of {} is .* one integer"),
        ({"input_ids": [1, None]}, "'input_ids' of {} is"),
        ({"input_ids": "text"}, "'input_ids' of {} is 'text'"),
        ({"input_ids": [[1, 2], [3, 4]]}, "'input_ids' of {} is"),
        ({"text": "hello"}, "{} has no 'input_ids'"),
        (NextTokenSample(tokens=[1, 2], loss_mask=[1, 1]), "{} is one less than its tokens"),
        (NextTokenSample(tokens=[1, 2], input_ids=[1, 2]), "{} is one less than its tokens"),
        (7, "{} is 7; a sample is a mapping"),
    ],
)
def test_a_bad_sample_is_named_with_its_key(framework, sample, message):
    with pytest.raises(ValueError, match=message.format("sample 1 of pack 1")):
        PackCollator(framework)([[A], [B, sample]])


@pytest.mark.parametrize(
    ("options", "packs", "message"),
    [
        ({}, [], "batch is empty"),
        ({}, [[A], []], "pack 1 is empty"),
        ({}, [[A], B], "both packs and single samples"),
        ({}, [[{**B, "cu_seq_lens_q": [1, 2, 3]}]], "'cu_seq_lens_q', which the batch needs"),
        ({"width": 7}, [[B], [A, B]], "pack 1 takes 8 positions.*'input_ids' of sample 1 would be cut"),
        ({"width": 12, "align": 4}, [[ones(7), ones(5)]], "takes 16 positions"),
        ({"width": 8, "max_samples": 1}, [[A, B]], "pack 0 has 2 samples"),
        ({"width": 1234, "align": 8}, [[A]], "not a multiple of align"),
        ({"max_samples": 4}, [[A]], "give width="),
        ({"align": 0}, [[A]], "align is 0"),
        ({"pad_token_id": None}, [[A]], "pad_token_id is None"),
        ({"block_mask": torch.bool}, [[A]], "floating"),
        ({"framework": "Megatron"}, [[A]], "Did you mean 'megatron'"),
        ({"framework": "megatron", "seq_idx": True}, [[A]], "for transformers"),
    ],
)
def test_a_bad_batch_or_setting_is_refused(options, packs, message):
    with pytest.raises(ValueError, match=message):
        PackCollator(**options)(packs)
