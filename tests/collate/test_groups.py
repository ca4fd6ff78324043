from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from packing import InputProcessor, PackCollator
from packing.samples import Pack, sample_length

X = -100
CHOSEN = {"input_ids": [1, 2, 3], "loss_mask": [0, 1, 1]}
REJECTED = {"input_ids": [1, 4], "loss_mask": [0, 1]}
PAIR = {"sequences": [CHOSEN, REJECTED], "margin": 0.5}
LONE = {"input_ids": [7, 8], "margin": 2}
FRAMEWORKS = ["transformers", "megatron"]


def plain(batch):
    return {key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()}


def test_a_group_takes_its_sequences_each_aligned():
    assert [sample_length(PAIR), sample_length(PAIR, 4), sample_length(LONE, 4)] == [5, 8, 2]
    assert sample_length({"input_ids": [1], "sequences": ["ACGT", "TTGA"]}) == 1


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("options", [{}, {"align": 4}, {"width": 12}, {"width": 12, "max_samples": 3}])
def test_a_group_is_collated_as_its_sequences_would_be(framework, options):
    collator = PackCollator(framework, **options)
    batch = plain(collator([[PAIR, LONE], [PAIR]]))
    assert batch.pop("sample_index") == ([[0, 0, 1], [0, 0, -1]] if framework == "megatron" else [0, 0, 1, 2, 2])
    assert batch == plain(collator([[CHOSEN, REJECTED, LONE], [CHOSEN, REJECTED]]))


def test_numbers_for_each_sample_come_only_on_request():
    packs = [[PAIR, LONE], [PAIR]]
    assert "margin" not in PackCollator()(packs)
    margins = PackCollator(keep=["margin"])(packs)["margin"]
    assert (margins.tolist(), margins.dtype) == ([0.5, 2, 0.5], torch.float32)
    assert PackCollator("megatron", keep=["margin"])(packs)["margin"].tolist() == [[0.5, 2], [0.5, 0]]
    kto = [{**LONE, "label": True}, {**LONE, "label": np.False_}]
    assert PackCollator(keep=["label"])([kto])["label"].tolist() == [True, False]


def test_what_a_group_holds_is_shared_out_to_its_sequences():
    group = {**PAIR, "advantages": np.arange(5.0), "reward": [1.0, -1.0], "pixel_values": torch.ones(1, 3, 2, 2)}
    batch = PackCollator(keep=["reward", "advantages"])([[group, {**LONE, "reward": 3}]])
    assert batch["advantages"].tolist() == [[0, 1, 2, 3, 4, 0, 0]]
    assert batch["reward"].tolist() == [1, -1, 3]
    assert batch["pixel_values"].shape == (2, 3, 2, 2)


def test_a_group_counts_as_one_sample_in_the_loss():
    weights = PackCollator(loss_weighting="sample")([[PAIR, LONE]])["loss_weights"]
    assert weights[0].tolist() == pytest.approx([0, 1 / 3, 1 / 3, 0, 1 / 3, 0, 1])


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_source_ids_mark_each_token_and_no_padding(framework):
    collator = PackCollator(framework, align=2, width=10, source_ids=True)
    expected = [[2, 2, 2, -1, 2, 2, 0, 0, -1, -1]]
    assert collator([Pack([PAIR, LONE], [2, 0])])["source_ids"].tolist() == expected
    assert collator(Pack([PAIR, LONE], [2, 0]))["source_ids"].tolist() == expected
    assert collator([[{**PAIR, "source_id": 2}, {**LONE, "source_id": 0}]])["source_ids"].tolist() == expected
    with pytest.warns(UserWarning, match="does not say where its samples came from"):
        assert collator([[PAIR, LONE]])["source_ids"].tolist() == [[-1] * 10]


@pytest.mark.parametrize("key", ["advantages", "old_logprobs", "ref_per_token_logps", "response_mask"])
def test_keys_that_describe_targets_shift_exactly_when_the_labels_do(key):
    pack = [{"input_ids": [1, 2, 3], "loss_mask": [1] * 3, key: [10.0, 20.0, 30.0], "token_type_ids": [1, 2, 3]}] * 2
    for batch in (PackCollator("megatron")([pack]), InputProcessor()([pack])):
        assert batch["labels"].tolist() == [[2, 3, X] * 2]
        assert batch[key].tolist() == [[20, 30, 0] * 2]
        assert batch["token_type_ids"].tolist() == [[1, 2, 3] * 2]
    assert PackCollator()([pack])[key].tolist() == [[10, 20, 30] * 2]
    shifted = {"input_ids": [1, 2, 3], "labels": [2, 3, X], key: [20.0, 30.0, 0.0]}
    assert InputProcessor()([shifted])[key].tolist() == [[20, 30, 0]]


def test_target_keys_settle_what_a_name_does_not():
    pack = [{"input_ids": [1, 2], "gain": [1.0, 2.0], "advantages": [3.0, 4.0]}]
    for kind in (partial(PackCollator, "megatron"), InputProcessor):
        with pytest.raises(ValueError, match=r"=\['advantages', 'gain'\] if it does, or target_keys=\['advantages'\]"):
            kind()([pack])
        batch = kind(target_keys=["advantages"])([pack])
        assert (batch["gain"].tolist(), batch["advantages"].tolist()) == ([[1, 2]], [[4, 0]])
    for collator in (PackCollator("megatron", target_keys=["gain"]), InputProcessor(target_keys=["gain"])):
        batch = collator([pack])
        assert (batch["gain"].tolist(), batch["advantages"].tolist()) == ([[2, 0]], [[3, 4]])


def test_input_processor_keeps_a_group_in_one_micro_batch():
    first, second = InputProcessor(labels_shifted=False)([PAIR, LONE, PAIR], micro_batch_size=2)
    assert first["input_ids"].tolist() == [[1, 2, 3], [1, 4, 0], [7, 8, 0]]
    assert (first["sample_index"].tolist(), first["margin"]) == ([0, 0, 1], [0.5, 2])
    assert second["labels"].tolist() == [[2, 3, X], [4, X, X]]


def test_input_processor_aligns_each_sequence_of_a_group():
    mesh = SimpleNamespace(cp_world_size=2, cp_rank=0, tp_world_size=1, sequence_parallel=False)
    (batch,) = InputProcessor(mesh, framework="megatron")([[PAIR, LONE]])
    assert batch["packed_seq_params"].cu_seqlens_q.tolist() == [0, 4, 8, 12]
    assert batch["sample_index"].tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("options", "sample", "message"),
    [
        ({}, {"sequences": []}, "'sequences' of sample 1 of pack 0 is empty"),
        ({}, {"sequences": [[1, 2]]}, "sequence 0 of sample 1 of pack 0 is .* a sample is a mapping"),
        ({}, {"sequences": [PAIR]}, "is a group itself"),
        ({}, {"sequences": [CHOSEN, {**LONE, "labels": [7]}]}, "'labels' of sequence 1 of sample 1 of pack 0"),
        ({}, {**PAIR, "advantages": [1.0] * 3}, "has 3 entries, and the group has 2 sequences with 5 tokens"),
        ({}, {"sequences": [{**LONE, "advantages": [1, 2]}, {**LONE, "advantages": 1}]}, "'advantages' of sequence 1"),
        ({}, {**PAIR, "loss_weights": 0.5}, "'loss_weights' of sequence 0 of sample 1 of pack 0 is 0.5"),
        ({"keep": ["margin"]}, CHOSEN, "'margin' of sample 1 of pack 0 is None"),
        ({"keep": "margin"}, PAIR, "give a list"),
        ({"width": 8, "max_samples": 2}, PAIR, "has 3 sequences, more than max_samples=2"),
    ],
)
def test_a_bad_group_is_named(options, sample, message):
    with pytest.raises(ValueError, match=message):
        PackCollator(**options)([[LONE, sample]])
