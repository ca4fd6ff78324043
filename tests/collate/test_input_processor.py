import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from packing import InputProcessor, MixedPackedDataloader, PackCollator
from packing.samples import NextTokenSample

N = -100


def feature(ids):
    ids, n = list(ids), len(ids)
    return {
        "input_ids": ids,
        "labels": [*ids[1:], N],
        "position_ids": list(range(n)),
        "attention_mask": [1] * n,
        "length": n,
    }


def mesh(cp=0, rank=None, tp=0, sp=False):
    return SimpleNamespace(cp_world_size=cp, cp_rank=rank, tp_world_size=tp, sequence_parallel=sp)


def rows(batch):
    return [batch[key].tolist() for key in ("input_ids", "position_ids", "labels")]


X, Y = feature(range(11, 16)), feature(range(21, 24))
JOINED = [[[11, 12, 13, 14, 15, 21, 22, 23]], [[0, 1, 2, 3, 4, 0, 1, 2]], [[12, 13, 14, 15, N, 22, 23, N]]]


@pytest.mark.parametrize(
    ("side", "second", "mask"),
    [
        ("right", [[21, 22, 23, 0, 0], [0, 1, 2, -1, -1], [22, 23, N, N, N]], [1, 1, 1, 0, 0]),
        ("left", [[0, 0, 21, 22, 23], [-1, -1, 0, 1, 2], [N, N, 22, 23, N]], [0, 0, 1, 1, 1]),
    ],
)
def test_padded_vectors(side, second, mask):
    batch = InputProcessor(padding_side=side)([X, Y])
    assert [key[0] for key in rows(batch)] == [X["input_ids"], X["position_ids"], X["labels"]]
    assert [key[1] for key in rows(batch)] == second
    assert batch["attention_mask"].tolist() == [[1] * 5, mask]
    assert batch.keys() == {"input_ids", "position_ids", "labels", "shift_labels", "attention_mask"}


def test_padding_free_vectors():
    batch = InputProcessor(padding_free=True)([X, Y])
    assert rows(batch) == JOINED
    assert "attention_mask" not in batch
    assert (batch["cu_seq_lens_q"].tolist(), batch["max_length_q"]) == ([0, 5, 8], 5)


@pytest.mark.parametrize(
    ("device_mesh", "expected", "offsets", "longest"),
    [
        (None, JOINED, [0, 5, 8], 5),
        (mesh(2, 0), [[[11, 12, 0, 0, 21, 0]], [[0, 1, -1, -1, 0, -1]], [[12, 13, N, N, 22, N]]], [0, 8, 12], 8),
        (mesh(2, 1), [[[13, 14, 15, 0, 22, 23]], [[2, 3, 4, -1, 1, 2]], [[14, 15, N, N, 23, N]]], [0, 8, 12], 8),
        (
            mesh(tp=4, sp=True),
            [
                [[11, 12, 13, 14, 15, 0, 0, 0, 21, 22, 23, 0]],
                [[0, 1, 2, 3, 4, -1, -1, -1, 0, 1, 2, -1]],
                [[12, 13, 14, 15, N, N, N, N, 22, 23, N, N]],
            ],
            [0, 8, 12],
            8,
        ),
    ],
)
def test_megatron_padding_free_vectors(device_mesh, expected, offsets, longest):
    (batch,) = InputProcessor(device_mesh, True, "megatron")([X, Y])
    params = batch["packed_seq_params"]
    assert rows(batch) == expected
    assert params.cu_seqlens_q.tolist() == params.cu_seqlens_kv.tolist() == offsets
    assert (params.qkv_format, params.cu_seqlens_q.dtype, params.cu_seqlens_q_padded) == ("thd", torch.int32, None)
    assert params.max_seqlen_q.tolist() == params.max_seqlen_kv.tolist() == longest
    assert batch["cu_seqlens_unpadded"].tolist() == [0, 5, 8]


def test_megatron_padded_vectors():
    (batch,) = InputProcessor(mesh(2, 0), framework="megatron")([X, Y])
    assert rows(batch) == [[[11, 12, 0, 0], [21, 22, 0, 0]], [[0, 1, -1, -1]] * 2, [[12, 13, N, N], [22, 23, N, N]]]
    blocked = [[[[key > query or key >= n for key in range(8)] for query in range(8)]] for n in (5, 3)]
    assert batch["attention_mask"].dtype == torch.bool
    assert batch["attention_mask"].tolist() == blocked


def test_megatrons_mask_hides_left_padding_and_no_real_token():
    (batch,) = InputProcessor(framework="megatron", padding_side="left")([X, Y])
    assert batch["attention_mask"][1, 0, -1].tolist() == [True, True, False, False, False]


@pytest.mark.parametrize("framework", ["transformers", "megatron"])
@pytest.mark.parametrize(("variable", "shapes"), [(False, [(2, 5), (2, 5), (1, 5)]), (True, [(2, 5), (2, 3), (1, 3)])])
def test_every_micro_batch_is_returned(framework, variable, shapes):
    batches = InputProcessor(framework=framework)([X, Y, Y, Y, Y], micro_batch_size=2, variable_seq_lengths=variable)
    assert [batch["input_ids"].shape for batch in batches] == shapes


def test_images_stay_in_their_samples_micro_batch():
    samples = [X] + [Y | {"pixel_values": torch.full((1, 3, 2, 2), float(i))} for i in (1, 2, 3)]
    batches = InputProcessor(framework="megatron")(samples, micro_batch_size=2)
    assert [batch["pixel_values"][:, 0, 0, 0].tolist() for batch in batches] == [[1], [2, 3]]
    assert batches[1]["pixel_values"].shape == (2, 3, 2, 2)


def test_no_key_is_discarded_though_only_some_samples_have_it():
    batch = InputProcessor()([X, Y | {"loss_scale": [0.5, 2.0, 0.0], "mm_token_type_ids": [1, 1, 0], "task": "sum"}])
    assert batch["loss_scale"].tolist() == [[1] * 5, [0.5, 2, 0, 0, 0]]
    assert batch["mm_token_type_ids"].tolist() == [[0] * 5, [1, 1, 0, 0, 0]]
    assert batch["task"] == [None, "sum"]


def test_a_lone_packed_sample_is_seen_as_packed_and_shifted_inside_each_sequence():
    ids = [5, 6, 7, 8]
    sample = {"input_ids": ids, "labels": ids, "loss_scale": [1.0, 2.0, 3.0, 4.0], "position_ids": [0, 1, 2, 0]}
    batch = InputProcessor(labels_shifted=False)(sample | {"attention_mask": [1] * 4})
    assert "attention_mask" not in batch
    assert batch["cu_seq_lens_q"].tolist() == [0, 3, 4]
    assert (batch["labels"].tolist(), batch["loss_scale"].tolist()) == ([[6, 7, N, N]], [[2, 3, 0, 0]])


def test_a_sample_that_arrives_left_padded_is_not_mistaken_for_a_pack():
    sample = {"input_ids": [0, 0, 5, 6], "position_ids": [0, 0, 0, 1], "attention_mask": [0, 0, 1, 1]}
    assert InputProcessor()(sample)["attention_mask"].tolist() == [[0, 0, 1, 1]]


def test_axes_of_size_one_survive():
    assert rows(InputProcessor(padding_free=True)([feature([9]), Y]))[:2] == [[[9, 21, 22, 23]], [[0, 0, 1, 2]]]
    embeds = [torch.ones(n, 16, requires_grad=True) for n in (1, 5)]
    batch = InputProcessor()([{"inputs_embeds": each} for each in embeds])
    assert batch["inputs_embeds"].shape == (2, 5, 16)
    batch["inputs_embeds"].sum().backward()
    assert embeds[0].grad.tolist() == [[1] * 16]


def test_context_and_sequence_parallelism_together_leave_a_share_for_each_tensor_rank():
    (batch,) = InputProcessor(mesh(2, 0, tp=4, sp=True), True, "megatron")([Y])
    assert batch["input_ids"].shape == (1, 4)


def test_a_packed_sample_is_padded_in_each_sequence_only_for_context_parallelism():
    packed = {key: X[key] + Y[key] for key in ("input_ids", "labels", "position_ids")}
    for device_mesh, offsets in ((mesh(2, 0), [0, 8, 12]), (mesh(tp=3, sp=True), [0, 5, 9])):
        (batch,) = InputProcessor(device_mesh, framework="megatron")([packed])
        assert batch["packed_seq_params"].cu_seqlens_q.tolist() == offsets


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.sampled_from([2, 3]), st.booleans())
def test_the_shares_of_all_ranks_give_the_row_back(lengths, cp, padding_free):
    samples = []
    for i, n in enumerate(lengths):
        ids = torch.arange(1, n + 1) + 10 * i
        vectors = {"inputs_embeds": ids[:, None].expand(n, 2).float(), "routed_experts": ids[:, None, None]}
        samples.append(feature(ids.tolist()) | vectors)
    shares = [InputProcessor(mesh(cp, rank), padding_free, "megatron")(samples)[0] for rank in range(cp)]
    processor = InputProcessor(mesh(cp, 0), padding_free, "megatron")
    (whole,) = processor.collate_fn(processor.pad_cp(samples))
    width = whole["input_ids"].shape[1]
    segments = whole["packed_seq_params"].cu_seqlens_q.diff().tolist() if padding_free else [width]
    for key in ("input_ids", "labels", "position_ids", "inputs_embeds", "routed_experts"):
        by_rank = [share[key].split([n // cp for n in segments], dim=1) for share in shares]
        chunks = []
        for pieces in zip(*by_rank, strict=True):
            early, late = zip(*(piece.chunk(2, dim=1) for piece in pieces), strict=True)
            chunks += [*early, *reversed(late)]
        assert torch.equal(torch.cat(chunks, dim=1), whole[key])
    assert torch.equal(whole["routed_experts"][..., 0, 0], whole["input_ids"])


def test_routed_experts_are_extended_with_zeros():
    batch = InputProcessor()([Y | {"routed_experts": np.ones((2, 4, 2), dtype=np.int16)}])
    assert batch["routed_experts"].sum(dim=(2, 3)).tolist() == [[8, 8, 0]]


def test_the_steps_can_be_called_one_by_one_and_extended():
    processor = InputProcessor(mesh(2, 1), True, "megatron", labels_shifted=False)
    samples = [each | {"labels": each["input_ids"]} for each in (X, Y)]
    prepared = processor.prepare_inputs(samples)
    assert prepared[1]["input_ids"].tolist() == [[21, 22, 23]]
    padded = processor.pad_cp(prepared)
    assert padded[1]["attention_mask"].tolist() == [[1, 1, 1, 0]]
    assert processor.split_cp(processor.collate_fn(padded))[0]["labels"].tolist() == [[14, 15, N, N, 23, N]]
    processor.process_pipeline.insert(1, lambda inputs, tag: [each | {"tag": tag} for each in inputs])
    assert processor(samples, tag="t")[0]["tag"] == ["t", "t"]


def test_a_torch_device_mesh_is_read_and_the_processor_still_pickles():
    dist.init_process_group("fake", store=FakeStore(), rank=6, world_size=8)
    try:
        device_mesh = init_device_mesh("cpu", (2, 4), mesh_dim_names=("cp", "tp"))
        processor = InputProcessor(device_mesh, True, "megatron", sequence_parallel=True)
        results = [processor([X, Y]), pickle.loads(pickle.dumps(processor))([X, Y])]
    finally:
        dist.destroy_process_group()
    expected = rows(InputProcessor(mesh(2, 1, tp=4, sp=True), True, "megatron")([X, Y])[0])
    assert [rows(result[0]) for result in results] == [expected, expected]


def test_packs_of_stored_samples_are_padding_free_and_shifted():
    stored = [
        {"input_ids": np.array(each["input_ids"], np.uint16), "loss_mask": np.ones(each["length"], bool)}
        for each in (X, Y)
    ]
    dataset = MixedPackedDataloader([stored], [1], 8, dataset_sampling="sequential")
    dataset.set_processor(InputProcessor, framework="megatron")
    ((batch,),) = torch.utils.data.DataLoader(dataset, collate_fn=dataset.collate_fn)
    assert rows(batch) == JOINED
    assert batch["loss_mask"].tolist() == [[1, 1, 1, 1, 0, 1, 1, 0]]


def test_the_callers_samples_are_left_alone():
    samples = [X, {key: torch.tensor(value) for key, value in Y.items()} | {"loss_scale": torch.ones(3)}]
    before = copy.deepcopy(samples)
    InputProcessor(mesh(2, 0), True, "megatron")(samples)
    torch.testing.assert_close(samples, before)


def test_the_finished_batch_moves_to_the_device():
    (batch,) = InputProcessor(mesh(2, 0), True, "megatron", device="meta")([X, Y])
    assert batch["input_ids"].is_meta
    assert batch["packed_seq_params"].cu_seqlens_kv.is_meta


def test_rotated_labels_warn_of_their_last_target():
    with pytest.warns(UserWarning, match="rotated rather than shifted"):
        InputProcessor()([X, Y | {"labels": [22, 23, 21]}])


def test_a_mistyped_option_warns():
    with pytest.warns(UserWarning, match="Did you mean 'labels_shifted'"):
        InputProcessor(label_shifted=False)


@pytest.mark.parametrize(
    ("options", "inputs", "message"),
    [
        ({}, [X, Y | {"labels": [N, 22, 23]}], "'labels' of sample 1 equal its 'input_ids'.*labels_shifted=False"),
        ({}, [[X, Y | {"labels": [N, N, 23]}]], "'labels' of sample 1 of pack 0 equal"),
        ({"labels_shifted": False}, [X], "'labels' of sample 0 are already shifted"),
        ({}, [X, {"input_ids": [1]}], "sample 1 has no 'labels'"),
        ({}, [X, Y | {"loss_scale": [1.0]}], "'loss_scale' of sample 1 has 1 entries"),
        ({}, [X, {"input_ids": []}], "'input_ids' of sample 1 is empty"),
        ({}, [], "batch is empty"),
        ({}, [[NextTokenSample(tokens=[1, 2], loss_mask=[1, 1])]], "planned for pack_samples"),
        ({"padding_free": True}, [X, Y | {"attention_mask": [0, 1, 1]}], "'attention_mask' of sample 1 has zeros"),
        ({"padding_free": True}, [X, Y | {"position_ids": [5, 6, 7]}], "'position_ids' of sample 1 do not count"),
        ({"framework": "jax"}, [X], "framework is 'jax'"),
        ({"padding_side": "top"}, [X], "padding_side is 'top'"),
        ({"device_mesh": object()}, [X], "device_mesh is"),
        ({"device_mesh": mesh(2, 2)}, [X], "cp_rank is 2"),
    ],
)
def test_bad_input_is_named(options, inputs, message):
    with pytest.raises(ValueError, match=message):
        InputProcessor(**options)(inputs)


def test_a_micro_batch_larger_than_the_batch_or_an_unpadded_split_is_refused():
    processor = InputProcessor(mesh(2, 0), True, "megatron")
    with pytest.raises(ValueError, match="only 2 inputs"):
        processor([X, Y], micro_batch_size=3)
    with pytest.raises(ValueError, match="call pad_cp first"):
        processor.split_cp(processor.collate_fn([X, Y]))


@pytest.mark.parametrize("more", [{}, {"loss_mask": [1] * 5}])
def test_the_padding_that_a_sample_brings_is_never_a_target_and_predicts_none(more):
    right = {"input_ids": [5, 0, 7, 0, 0], "attention_mask": [1, 1, 1, 0, 0], **more}
    left = {"input_ids": [0, 0, 5, 0, 7], "attention_mask": [0, 0, 1, 1, 1], **more}
    labels = InputProcessor(labels_shifted=False)([right, left])["labels"]
    assert labels.tolist() == [[0, 7, -100, -100, -100], [-100, -100, 0, 7, -100]]


@pytest.mark.parametrize("collator", [PackCollator(), InputProcessor()])
def test_targets_under_another_name_never_go_unnoticed(collator):
    for key, right in ("loss_masks", "loss_mask"), ("completion_mask", "loss_mask"), ("label_ids", "labels"):
        with pytest.raises(ValueError, match=f"every token would have loss. Copy '{key}' to '{right}'"):
            collator([[{"input_ids": [1, 2, 3], key: [0, 0, 1]}]])
    with pytest.raises(ValueError, match="sample 1 of pack 0 has 'shift_labels'"):
        collator([[{"input_ids": [4]}, {"input_ids": [1, 2], "shift_labels": [2, -100]}]])
