"""The collators against the real Megatron-Bridge and megatron-core."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from megatron.bridge.data.batch_utils import split_batch_into_microbatches
from megatron.bridge.models.stepfun.data.flickr8k import pack_transform
from megatron.bridge.models.stepfun.data.flickr8k.template import MultimodalSFTSample
from megatron.bridge.training import gpt_step, vlm_step
from megatron.bridge.training.losses import masked_next_token_loss
from megatron.bridge.training.utils.packed_seq_utils import get_packed_seq_params
from megatron.bridge.training.utils.visual_inputs import GenericVisualInputs
from megatron.core.context_parallel.layout import _build_thd_zigzag_metadata
from megatron.core.packed_seq_params import PackedSeqParams

from packing import InputProcessor, PackCollator, pack_samples
from packing.collate.placement import alignment
from packing.samples import NextTokenSample

ONE_STAGE = {"is_first_pp_stage": True, "is_last_pp_stage": True}


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, **kwargs: tensor)


def numbered(lengths):
    """Samples whose tokens count 1, 2, 3, ... through the pack."""
    return [{"input_ids": ids} for ids in torch.arange(1, sum(lengths) + 1).split(lengths)]


@st.composite
def bridge_samples(draw):
    pairs = draw(st.lists(st.tuples(st.integers(0, 200_000), st.sampled_from([0, 1, 0.25])), max_size=12))
    sample = MultimodalSFTSample(
        tokens=torch.tensor([token for token, _ in pairs], dtype=draw(st.sampled_from([torch.int64, torch.int32]))),
        loss_mask=torch.tensor([mask for _, mask in pairs]).to(draw(st.sampled_from([torch.float32, torch.bool]))),
    )
    if draw(st.booleans()):
        sample["image_paths"] = draw(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 1)), max_size=2))
    return sample


@given(st.lists(bridge_samples(), min_size=1, max_size=5), st.sampled_from([1, 2, 7, 64]), st.booleans())
def test_pack_samples_equals_bridges(pack, multiple, our_class):
    theirs = pack_transform.pack_samples(list(pack), seqlen_divisible_by=multiple)
    given_pack = [NextTokenSample(sample) if our_class else sample for sample in pack]
    ours = pack_samples(given_pack, seqlen_divisible_by=multiple)
    assert len(given_pack) == len(pack)
    assert list(ours) == list(theirs)
    assert ours.pop("image_paths") == theirs.pop("image_paths")
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.parametrize("collator", [PackCollator("megatron"), InputProcessor(framework="megatron")])
@pytest.mark.parametrize("tokens", [3, 9])  # With 3, len() is also the number of keys.
def test_bridges_own_samples_are_refused_where_they_would_overflow(collator, tokens):
    with pytest.raises(ValueError, match="planned for pack_samples"):
        collator([[MultimodalSFTSample(tokens=torch.arange(tokens), loss_mask=torch.ones(tokens))]])


@given(st.lists(st.integers(1, 20), min_size=1, max_size=5), st.sampled_from([2, 3, 4]), st.sampled_from([1, 2, 4]))
def test_context_parallel_shares_match_megatron_cores_indices(lengths, cp, tp):
    pack = numbered(lengths)
    row = PackCollator("megatron", align=alignment(cp, tp, sequence_parallel=True))([pack])
    oracle = _build_thd_zigzag_metadata(row["cu_seqlens_q"][0], row["cu_seqlens_q_padded"][0], cp, tp)
    # Megatron finds nothing more to pad.
    assert torch.equal(oracle.cu_seqlens_padded, row["cu_seqlens_q_padded"][0])
    assert oracle.pad_between_seqs == row["pad_between_seqs"]
    for rank, indices in enumerate(oracle.rank_order_indices.chunk(cp)):
        mesh = SimpleNamespace(cp_world_size=cp, cp_rank=rank, tp_world_size=tp, sequence_parallel=True)
        (share,) = InputProcessor(mesh, framework="megatron")([pack])
        assert torch.equal(share["input_ids"], row["tokens"][:, indices])
        assert torch.equal(share["labels"], row["labels"][:, indices])


def test_input_processor_returns_megatrons_own_type():
    (batch,) = pickle.loads(pickle.dumps(InputProcessor(framework="megatron")([numbered([5, 3])])))
    assert type(batch["packed_seq_params"]) is PackedSeqParams
    assert batch["packed_seq_params"].cu_seqlens_q.tolist() == [0, 5, 8]


def test_the_batch_loader_splits_many_packs_into_what_gpt_step_reads(no_gpu):
    batch = PackCollator("megatron", align=4)([numbered([7, 5]), numbered([3])])
    seen = []
    for micro_batch in split_batch_into_microbatches(batch, 2):
        read = gpt_step.get_batch_from_iterator(iter([micro_batch]), **ONE_STAGE)
        params = get_packed_seq_params(gpt_step._packed_metadata_for_forward(read))
        assert {read[key].shape for key in ("tokens", "labels", "loss_mask", "position_ids", "padding_mask")} == {
            (1, 16)
        }
        seen.append((params.cu_seqlens_q.tolist(), params.cu_seqlens_q_padded.tolist(), params.max_seqlen_q))
    assert seen == [([0, 7, 12], [0, 8, 16], 8), ([0, 3, 3], [0, 4, 16], 12)]


def test_vlm_step_reads_the_visual_inputs_as_it_does_its_own(no_gpu):
    media = {"pixel_values": torch.rand(1, 2, 3, 4, 4), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    batch = PackCollator("megatron")([[{"input_ids": [1, 2]}, {"input_ids": [3, 4, 5], **media}]])

    def visual_inputs(**stage):
        read = vlm_step.get_batch_from_iterator(iter([batch]), **stage)
        assert get_packed_seq_params(read).max_seqlen_q == 3
        return read["visual_inputs"].normalized_for_model()

    torch.testing.assert_close(visual_inputs(**ONE_STAGE), GenericVisualInputs(**media).normalized_for_model())
    assert list(visual_inputs(is_first_pp_stage=False, is_last_pp_stage=True)) == ["image_grid_thw"]


@given(st.lists(st.integers(2, 50), min_size=1, max_size=5), st.integers(1, 4))
def test_sample_weights_survive_bridges_loss_which_counts_in_integers(lengths, shares):
    assume(sum(lengths) >= shares)
    pack = numbered(lengths)
    batch = PackCollator("megatron", loss_weighting="sample")([pack])
    parts = zip(batch["loss_mask"].chunk(shares, dim=1), batch["tokens"].float().chunk(shares, dim=1), strict=True)
    results = [masked_next_token_loss(mask, losses, check_for_nan_in_loss=False) for mask, losses in parts]
    mean = sum(loss for loss, _, _ in results) / sum(count for _, count, _ in results)
    expected = torch.stack([sample["input_ids"][:-1].float().mean() for sample in pack]).mean()
    assert mean.item() == pytest.approx(expected.item(), rel=0.005)
