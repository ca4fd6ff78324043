"""One step's samples, packed for the ranks."""

import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from packing import pack_lengths
from packing.plan import pack_for_ranks


@settings(max_examples=200)
@given(
    samples=st.lists(st.tuples(st.integers(0, 30), st.integers(0, 2)), max_size=60),
    ranks=st.integers(1, 5),
    max_length=st.sampled_from([32, 50, 200]),
    align=st.sampled_from([1, 4]),
    max_samples=st.sampled_from([None, 3]),
    with_images=st.booleans(),
)
def test_every_sample_is_dealt_once_within_the_limits(samples, ranks, max_length, align, max_samples, with_images):
    lengths, images = np.array(samples, int).reshape(-1, 2).T
    options = {"align": align, "max_samples": max_samples, "strategy": "lookahead" if with_images else "best_fit"}
    options["limits"] = {"images": (images, 3)} if with_images else None
    each = max(-(-len(pack_lengths(lengths, max_length, **options)) // ranks), 1)
    if each * ranks > len(samples):
        with pytest.raises(ValueError, match=f"{ranks} ranks need {each * ranks} packs"):
            pack_for_ranks(lengths, max_length, ranks, **options)
        return
    dealt, taken = pack_for_ranks(lengths, max_length, ranks, hidden_size=2, **options), -(-lengths // align) * align
    assert [len(own) for own in dealt.packs] == [each] * ranks
    packs = [pack for own in dealt.packs for pack in own]
    assert dealt.restore([sample for pack in packs for sample in pack]) == list(range(len(samples)))
    for pack in packs:
        assert 0 < len(pack) <= (max_samples or len(samples))
        assert taken[pack].sum() <= max_length
        assert images[pack].sum() <= 3 or not with_images
    costs = [sum(taken[i] + taken[i] ** 2 / 12 for pack in own for i in pack) for own in dealt.packs]
    assert dealt.costs == pytest.approx(costs)


@pytest.mark.parametrize("rollouts", [256, 4096])
def test_the_slowest_rank_is_within_two_thousandths_of_the_mean(rollouts):
    lengths = np.random.default_rng(0).lognormal(7, 0.8, rollouts).clip(1, 16_384).astype(int)
    dealt = pack_for_ranks(lengths, 16_384, 8)
    assert dealt.costs.max() < 1.002 * dealt.costs.mean()
    assert sum(map(len, dealt.packs)) == len(pack_lengths(lengths, 16_384, multiple_of=8))


@pytest.mark.parametrize("rollouts", [61, 256, 2048])
def test_the_slowest_rank_is_no_slower_than_under_karmarkar_karp(rollouts):
    for seed in range(10):
        lengths = np.random.default_rng(seed).integers(100, 4000, rollouts).clip(max=2048)
        costs = sorted((lengths + lengths**2 / 24_576).tolist(), reverse=True) + [0] * (-rollouts % 8)
        parts = [costs[start : start + 8] for start in range(0, rollouts, 8)]
        while len(parts) > 1:
            first, second = sorted(range(len(parts)), key=lambda part: parts[part][-1] - parts[part][0])[:2]
            parts[first] = sorted(map(sum, zip(parts[first], reversed(parts[second]), strict=True)), reverse=True)
            del parts[second]
        assert pack_for_ranks(lengths, 30_000, 8).costs.max() <= parts[0][0] + 1e-6


@pytest.mark.parametrize(("max_length", "pinned"), [(16_384, 1578579778), (2950, 851276604), (2048, 2544419700)])
def test_the_same_lengths_are_dealt_alike_in_every_release(max_length, pinned):
    dealt = pack_for_ranks(np.arange(1, 301) ** 3 % 2039, max_length, 8)
    assert zlib.crc32(repr(dealt.packs).encode()) == pinned


def test_restoring_takes_arrays_and_tensors_and_keeps_gradients():
    lengths = np.array([5, 9, 2, 7, 7, 1])
    dealt = pack_for_ranks(lengths, 10, 2)
    assert dealt.restore(lengths[dealt.order]).tolist() == lengths.tolist()
    values = torch.tensor(lengths[dealt.order], dtype=torch.float32, requires_grad=True)
    (dealt.restore(values) * torch.arange(6)).sum().backward()
    assert values.grad.tolist() == dealt.order.tolist()
    with pytest.raises(ValueError, match="values has 2 entries for 6 samples"):
        dealt.restore([[1, 2, 3], [4, 5, 6]])
