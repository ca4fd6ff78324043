"""Our loader and samplers beside Megatron-Bridge's own."""

import sys
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.bridge.data.samplers import MegatronPretrainingSampler
from megatron.bridge.models.stepfun.data.flickr8k import packed_dataloader
from megatron.bridge.models.stepfun.data.flickr8k import packing as their_packing
from megatron.bridge.models.stepfun.data.flickr8k import samplers as their_samplers
from megatron.bridge.models.stepfun.data.flickr8k.template import MultimodalSFTSample as TheirSample
from torch.utils.data import DataLoader

import samplers
from packing import MixedPackedDataloader, pack
from samplers.mixing import compensated_sum

Theirs = packed_dataloader.MixedPackedDataloader
SOURCES = st.lists(
    st.tuples(
        st.lists(st.integers(0, 20), min_size=1, max_size=25),
        st.sampled_from([0.1, 0.29, 0.57, 1, 2]) | st.floats(0.001, 4),
        st.sampled_from(["random", "sequential"]),
    ),
    min_size=1,
    max_size=8,
)


@pytest.fixture(autouse=True, scope="module")
def bridge_as_on_its_own_python():
    with pytest.MonkeyPatch.context() as patch:
        if sys.version_info < (3, 12):
            patch.setattr(packed_dataloader, "sum", compensated_sum, raising=False)
        patch.setattr(packed_dataloader, "tqdm", lambda items, **_: items)
        yield


def assert_same(*arguments):
    try:
        theirs = Theirs(*arguments)
    except ValueError:
        with pytest.raises(ValueError, match="no packs"):
            MixedPackedDataloader(*arguments)
        return
    ours = MixedPackedDataloader(*arguments)
    assert [ours[i] for i in range(-2, len(ours) + 2)] == [theirs[i] for i in range(-2, len(theirs) + 2)]
    for name in "datasets", "ds_epochs", "transform", "dataset_sampling", "piece_order":
        assert getattr(ours, name) == getattr(theirs, name)
    assert vars(ours.packing_result) == vars(theirs.packing_result)
    (our_order, our_result), (their_order, their_result) = ours._schedule_all(11), theirs._schedule_all(11)
    assert (our_order, vars(our_result)) == (their_order, vars(their_result))


@settings(max_examples=400)
@given(SOURCES, st.integers(1, 40), st.sampled_from(["drop", "extend"]), st.sampled_from([None, tuple]))
def test_six_arguments_give_bridges_packs(sources, max_length, policy, transform):
    lengths, epochs, sampling = map(list, zip(*sources, strict=True))
    datasets = [[[(source, i)] * n for i, n in enumerate(each)] for source, each in enumerate(lengths)]
    assert_same(datasets, epochs, max_length, policy, transform, sampling)


@pytest.mark.parametrize("sources", [3, 300])
def test_large_mixes_give_bridges_packs(sources):
    rng = np.random.default_rng(sources)
    sizes = rng.integers(1, 60_000 // sources, sources)
    assert_same(
        [[range(n) for n in rng.integers(0, 600, size)] for size in sizes], list(rng.random(sources) * 2), 512, "drop"
    )


def test_bridges_own_samples_are_measured_as_it_measures_them():
    dataset = [TheirSample(tokens=torch.arange(n), loss_mask=torch.ones(n), image_paths=[]) for n in range(2, 12)]
    assert vars(MixedPackedDataloader([dataset], [2], 12).packing_result) == vars(
        Theirs([dataset], [2], 12).packing_result
    )


@given(st.lists(st.integers(0, 12)), st.integers(1, 12), st.sampled_from(["drop", "extend"]))
def test_pack_equals_bridges(sizes, max_len, policy):
    assert vars(pack(sizes, max_len, policy)) == vars(their_packing.pack(sizes, max_len, policy))


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=6), st.integers(0, 2**32), st.booleans(), st.integers(0, 30))
def test_samplers_and_their_state_dicts_are_interchangeable_with_bridges(weights, seed, same_order, stop):
    size = len(weights)
    for name, arguments in {
        "LoopedSequentialSampler": (size,),
        "LoopedShuffleSampler": (size, seed, same_order),
        "WeightedRandomSampler": (size, seed, weights),
    }.items():
        ours, theirs = getattr(samplers, name)(*arguments), getattr(their_samplers, name)(*arguments)
        assert list(islice(ours, stop)) == list(islice(theirs, stop))
        our_state, their_state = ours.state_dict(), theirs.state_dict()
        assert our_state == their_state
        ours.load_state_dict(their_state)
        theirs.load_state_dict(our_state)
        assert list(islice(ours, 20)) == list(islice(theirs, 20))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_run_begun_on_bridges_loader_resumes_on_ours(rank):
    arguments = [[[(source, i)] * (i % 9 + 1) for i in range(60)] for source in range(2)], [1.5, 0.7], 16

    def served(dataset, consumed):
        sampler = MegatronPretrainingSampler(len(dataset), consumed, 1, data_parallel_rank=rank, data_parallel_size=2)
        return list(DataLoader(dataset, batch_sampler=sampler, collate_fn=list, num_workers=1))

    unbroken = served(Theirs(*arguments), 0)
    assert len(unbroken) > 20
    assert served(MixedPackedDataloader(*arguments), 10) == unbroken[5:]
