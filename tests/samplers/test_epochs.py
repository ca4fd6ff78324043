import numpy as np
import pytest

from packing import build_plan, epochs_for

LENGTHS = [[10] * 100, [40] * 100 + [999] * 25]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 1]),
        ({"weights": [1, 1], "total_samples": 500}, [2.5, 2]),
        ({"weights": [1, 1], "total_samples": 500, "max_length": 50}, [2.5, 2.5]),
        ({"weights": [3, 1], "total_tokens": 3500, "max_length": 50}, [1.5, 0.5]),
        ({"weights": [1, 1], "unit": "tokens", "total_tokens": 8000, "max_length": 50}, [4, 1]),
        ({"weights": [1, 1], "unit": "tokens", "total_samples": 250, "max_length": 50}, [2, 0.5]),
        ({"temperature": 2, "unit": "tokens", "total_tokens": 3000, "max_length": 50}, [1, 0.5]),
        ({"weights": [1, 1], "unit": "tokens", "max_length": 50, "max_epochs": 2}, [2, 0.5]),
        ({"weights": [1, 0], "max_length": 10}, [1, 0]),
        ({"weights": [1, 1], "unit": "supervised_tokens", "supervised": [[5] * 100, [1] * 125]}, [0.625, 2.5]),
    ],
)
def test_wishes_become_epochs(options, expected):
    assert epochs_for(LENGTHS, **options) == pytest.approx(expected)


def test_token_shares_count_what_is_served():
    rng = np.random.default_rng(0)
    lengths = [rng.lognormal(mean, 1, size).astype(int) for mean, size in [(4, 70_000), (6, 25_000), (7, 5_000)]]
    epochs = epochs_for(lengths, [0.2, 0.3, 0.5], unit="tokens", total_tokens=15e6, max_length=2048)
    plan = build_plan(lengths, epochs, 2048, "drop", mixing="exact")
    tokens = np.bincount(plan.sources, plan.lengths)
    assert len(plan.dropped) > 1000
    assert tokens / tokens.sum() == pytest.approx([0.2, 0.3, 0.5], abs=0.005)
    assert tokens.sum() == pytest.approx(15e6, rel=0.01)


def test_an_impossible_wish_names_the_source_and_what_is_achievable():
    with pytest.raises(ValueError, match=r"dataset 0 would need 5 epochs.*at most 400 samples.*at most 20\.00%"):
        epochs_for(LENGTHS, [1, 1], total_samples=1000, max_epochs=2)
    assert epochs_for(LENGTHS, [1, 1], total_samples=400, max_epochs=2) == pytest.approx([2, 1.6])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, -1]}, r"weights\[1\] is -1"),
        ({"weights": [1]}, "weights has 1 entries"),
        ({"weights": [0, 0]}, "all 0"),
        ({"weights": [1, 1], "temperature": 2}, "both given"),
        ({"total_samples": 1, "total_tokens": 1}, "both given"),
        ({"total_tokens": float("inf")}, "total_tokens is inf"),
        ({"temperature": 0}, "temperature is 0"),
        ({"unit": "token"}, "Did you mean 'tokens'"),
        ({"unit": "supervised_tokens"}, "needs supervised="),
        ({"supervised": [[1], [1]]}, r"supervised\[0\] has 1 entries"),
        ({"weights": [1, 1], "max_length": 20}, "dataset 1 has no samples that fit"),
        ({"temperature": 5, "max_length": 20}, "dataset 1 has no samples that fit"),
        ({"max_length": 5}, "dataset 0 has no samples that fit"),
    ],
)
def test_bad_wishes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        epochs_for(LENGTHS, **options)
