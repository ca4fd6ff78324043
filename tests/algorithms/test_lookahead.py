import numpy as np
import pytest

from packing import pack_lengths
from tests.algorithms.reference import generated


def fill(kind, strategy, **options):
    lengths, max_length = generated(kind)
    lengths = lengths.astype(int)
    return 100 * lengths.sum() / max_length / len(pack_lengths(lengths, max_length, strategy, **options))


@pytest.mark.parametrize(("kind", "behind"), [("chat", 0.1), ("long tail", 0.1), ("questions", 1)])
def test_lookahead_is_nearly_as_tight_as_sorting(kind, behind):
    assert fill(kind, "lookahead") > fill(kind, "best_fit") - behind


@pytest.mark.parametrize("kind", ["captions", "bell", "threes"])
def test_lookahead_beats_sorting_on_a_narrow_range(kind):
    assert fill(kind, "lookahead") > fill(kind, "best_fit") + 1.5


@pytest.mark.parametrize("max_samples", [2, 4, 7])
def test_lookahead_stays_tight_under_max_samples(max_samples):
    lengths = generated("chat")[0].astype(int)
    groups = pack_lengths(lengths, 4096, "lookahead", max_samples=max_samples)
    assert len(groups) < 1.02 * groups.lower_bound


@pytest.mark.parametrize("budget", [3, 4, 8])
def test_lookahead_fills_whichever_limit_is_tightest(budget):
    lengths = generated("chat")[0].astype(int)
    images = np.random.default_rng(1).choice([0, 0, 0, 0, 1, 3], len(lengths))
    groups = pack_lengths(lengths, 4096, "lookahead", limits={"images": (images, budget)})
    assert len(groups) < 1.03 * groups.lower_bound
