import numpy as np
import pytest

from packing import pack_lengths
from packing.algorithms import optimal
from tests.algorithms.reference import generated


@pytest.mark.parametrize("kind", ["chat", "long tail", "questions", "captions", "bell", "threes"])
def test_optimal_proves_that_it_is_within_a_pack_of_the_best(kind):
    lengths, max_length = generated(kind)
    groups = pack_lengths(lengths.astype(int), max_length, "optimal")
    assert len(groups) <= groups.lower_bound + 1


@pytest.mark.parametrize("scale", [1, 1000])
def test_optimal_finds_a_hidden_perfect_packing(scale):
    first, second = np.random.default_rng(1).integers(75, 112, (2, 300))
    lengths = np.concatenate([first, second, 300 - first - second]).repeat(scale)
    assert len(pack_lengths(lengths, 300, "best_fit")) > 320 * scale
    assert len(pack_lengths(lengths, 300, "optimal")) <= 300 * scale + 1


def test_optimal_minds_max_samples_and_empty_samples():
    lengths = [50] * 200 + [5] * 500 + [0] * 100
    assert len(pack_lengths(lengths, 100, "best_fit", max_samples=4)) == 225
    assert len(pack_lengths(lengths, 100, "optimal", max_samples=4)) == 200


@pytest.mark.parametrize(("work", "helps"), [(1, False), (10**9, True)])
def test_optimal_is_honest_when_lengths_are_too_many_or_work_runs_out(monkeypatch, work, helps):
    monkeypatch.setattr(optimal, "_ROUGH", (16, work))
    monkeypatch.setattr(optimal, "_FINE", (64, work))
    capacity = 3 * 10**8
    first, second = np.random.default_rng(1).integers(capacity // 4, capacity * 3 // 8, (2, 500))
    lengths = np.concatenate([first, second, capacity - first - second])
    groups = pack_lengths(lengths, capacity, "optimal")
    assert groups.lower_bound == 500 <= len(groups) <= (510 if helps else len(pack_lengths(lengths, capacity)))
    assert np.add.reduceat(lengths[groups.order], groups.offsets[:-1]).max() <= capacity
    assert sorted(groups.order) == list(range(1500))
