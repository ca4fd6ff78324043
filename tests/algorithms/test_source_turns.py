"""`steady` holds the mix at every point of a run, in about as few packs as `lookahead`."""

import zlib
from pathlib import Path

import numpy as np
import pytest

from packing import build_plan
from packing.algorithms import lookahead, source_turns, waiting_samples


def uniform(seed, *sources):
    rng = np.random.default_rng(seed)
    return [rng.integers(low, high + 1, count) for low, high, count in sources]


def plan_of(lengths, max_length, strategy="steady", epochs=1, **options):
    return build_plan(lengths, [epochs] * len(lengths), max_length, mixing="exact", strategy=strategy, **options)


def furthest_from_share(plan, source):
    """In samples, at any point of the run."""
    own = plan.sources == source
    return np.abs(np.cumsum(own) - own.mean() * np.arange(1, len(own) + 1)).max()


def test_short_samples_last_to_the_end_of_a_short_run():
    def tenths(plan):
        ends = np.arange(11) * len(plan) // 10
        return [(plan.samples(ends[tenth], ends[tenth + 1]).sources == 0).mean() for tenth in range(10)]

    for seed in range(300):
        lengths = uniform(seed, (25, 35, 500), (200, 470, 500))
        assert tenths(plan_of(lengths, 512)) == pytest.approx([0.5] * 10, abs=0.03 + 1e-9)
    assert tenths(plan_of(lengths, 512, "lookahead"))[-1] == 0


@pytest.mark.parametrize(
    ("sources", "max_length", "options"),
    [
        ([(25, 35, 20_000), (200, 470, 20_000)], 512, {}),
        ([(5, 512, 30_000), (40, 380, 3000), (300, 600, 7000)], 512, {}),
        ([(5, 200, 30_000), (2000, 20_000, 10_000)], 131_072, {}),
        ([(25, 300, 20_000), (200, 2048, 20_000)], 2048, {"max_samples": 3, "align": 8}),
        ([(25, 300, 4000), (200, 2048, 4000)], 2048, {"epochs": 3}),
        ([(10 + 30 * (source % 7), 300 + 30 * (source % 7), 40) for source in range(1000)], 1024, {}),
    ],
)
def test_every_source_stays_within_a_few_packs_of_its_share(sources, max_length, options):
    lengths = uniform(0, *sources)
    plan = plan_of(lengths, max_length, **options)
    a_pack = max(len(plan.sources) / len(plan), 3)
    assert max(furthest_from_share(plan, source) for source in range(min(len(sources), 20))) <= 4 * a_pack
    assert len(plan) <= 1.01 * len(plan_of(lengths, max_length, "lookahead", **options))
    assert all(len(set(pack)) == len(pack) for pack in plan)


@pytest.mark.parametrize(
    ("samples", "long_sources", "pinned"), [(1000, 1, "3f3e1526684d"), (200_000, 999, "73e529b7d4e1")]
)
def test_a_short_run_or_many_rare_sources_cost_few_packs(samples, long_sources, pinned):
    rng = np.random.default_rng(0)
    short, long = rng.integers(100, 250, samples), rng.integers(100, 4000, samples).clip(max=2048)
    lengths = [short, *np.array_split(long, long_sources)]
    plan = plan_of(lengths, 2048)
    assert len(plan) <= 1.01 * len(plan_of(lengths, 2048, "lookahead"))
    assert max(furthest_from_share(plan, source) for source in (0, 1, long_sources)) <= 8
    assert plan.fingerprint[:12] == pinned


def test_the_mix_holds_where_images_fill_the_packs():
    lengths = uniform(0, (20, 200, 10_000), (100, 400, 10_000))
    limits = {"images": ([lengths[0] * 0, lengths[1] % 3 + 1], 4)}
    plan = plan_of(lengths, 2048, limits=limits)
    assert furthest_from_share(plan, 0) <= 4 * len(plan.sources) / len(plan)
    assert len(plan) <= 1.01 * len(plan_of(lengths, 2048, "lookahead", limits=limits))


def test_one_source_has_no_mix_to_keep():
    lengths = uniform(0, (5, 300, 2000))
    assert list(plan_of(lengths, 512)) == list(plan_of(lengths, 512, "lookahead"))


def test_an_edit_to_its_parts_makes_numba_compile_the_search_anew():
    parts = "".join(Path(part.__file__).read_text() for part in (source_turns, waiting_samples))
    assert zlib.crc32(parts.encode()) == lookahead.PARTS_CHECKSUM
