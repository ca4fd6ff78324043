"""A released seed keeps its plan, and the fingerprint that a resumed run compares.

Never update a value here: give a better algorithm a new name. "optimal" is absent, as it depends on HiGHS's release.
"""

import numpy as np
import pytest

from packing import build_plan, epochs_for


def spread(count, low, high):
    """Scattered lengths that owe nothing to a library's random generator."""
    return np.array([low + pow(place + 2, 65537, 2**31 - 1) % (high - low + 1) for place in range(count)])


USUAL = [spread(9000, 5, 300), spread(2500, 150, 540), spread(40, 1, 90)]
BASE = {"lengths": USUAL, "epochs": [1, 0.7, 1], "max_length": 512, "oversize_policy": "drop", "mixing": "exact"}
CASES = {
    "one pass": {},
    "Bridge's mixing": {"mixing": "bridge", "oversize_policy": "extend", "seed": 7},
    "several passes": {"epochs": [1.5, 3, 40]},
    "stages": {"epochs": [[0.5, 0, 2], [1, 1.25, 0]], "dataset_sampling": ["random", "sequential", "random"]},
    "weights": {"epochs": epochs_for(USUAL, [5, 4, 0.1], unit="tokens", total_tokens=10**6, max_length=512)},
    "align and max_samples": {"align": 16, "max_samples": 3, "window": 100},
    "narrow": {"lengths": [spread(6000, 190, 230)], "epochs": [2], "max_length": 2048},
    "long": {"lengths": [spread(3000, 1, 300) ** 2], "epochs": [2], "max_length": 131_072},
    "limits": {"limits": {"images": ([lengths % 3 for lengths in USUAL], 3)}},
    "multiples": {"epochs": [[0.5, 0, 2], [1, 1.25, 0]], "multiple_of": 64},
    "names": {"names": ["chat", "maths", "größe"], "shuffle_by": "name", "epochs": [1.5, 0, 2]},
}
RELEASED = [
    ("one pass", "next_fit", 4871, "e8a7cac0f0df"),
    ("one pass", "lookahead", 3740, "2d33d579ae19"),
    ("one pass", "best_fit", 3738, "c064d3adf450"),
    ("Bridge's mixing", "next_fit", 5008, "8450745995dd"),
    ("Bridge's mixing", "lookahead", 3856, "0c090f644268"),
    ("Bridge's mixing", "best_fit", 3856, "2ab51fc79d21"),
    ("several passes", "next_fit", 11655, "303dcb95a734"),
    ("several passes", "lookahead", 8689, "6ad8acf2e363"),
    ("several passes", "best_fit", 8686, "2f9e5f2f7d55"),
    ("stages", "next_fit", 7716, "afa452801245"),
    ("stages", "lookahead", 5918, "b6a446781917"),
    ("stages", "best_fit", 5914, "958f85dd5d3c"),
    ("weights", "next_fit", 2600, "3fa1a2529ab7"),
    ("weights", "lookahead", 1965, "53eebb12ce3b"),
    ("weights", "best_fit", 1963, "92fd2ca64b6d"),
    ("align and max_samples", "next_fit", 5139, "619744bf0f74"),
    ("align and max_samples", "lookahead", 3899, "e7fbb6ed88b7"),
    ("align and max_samples", "best_fit", 4490, "5ee60750b2e4"),
    ("narrow", "next_fit", 1320, "1e347a1c62f2"),
    ("narrow", "lookahead", 1239, "ff208c0d2207"),
    ("narrow", "best_fit", 1278, "28d5ba106c23"),
    ("long", "next_fit", 1738, "237162875796"),
    ("long", "lookahead", 1378, "7974766bb644"),
    ("long", "best_fit", 1379, "a6f57df94af7"),
    ("limits", "next_fit", 5661, "ab242ffe44b1"),
    ("limits", "lookahead", 4002, "6a2ea8116111"),
    ("one pass", "steady", 3740, "2001ce3ae803"),
    ("Bridge's mixing", "steady", 3856, "786fa2408e17"),
    ("several passes", "steady", 8688, "24e5eaff8a61"),
    ("stages", "steady", 5916, "8fc462a89f8b"),
    ("weights", "steady", 1965, "f1930b75dbfd"),
    ("align and max_samples", "steady", 3932, "7ce69a9307b9"),
    ("limits", "steady", 3982, "0a66d2dd365d"),
    ("multiples", "next_fit", 7808, "21a481340f4d"),
    ("multiples", "steady", 6016, "d554f0016c7d"),
    ("multiples", "best_fit", 6016, "40576a02fc7d"),
    ("names", "steady", 4035, "c1709280280c"),
]


@pytest.mark.parametrize(("case", "strategy", "packs", "fingerprint"), RELEASED)
def test_a_released_seed_keeps_its_plan(case, strategy, packs, fingerprint):
    plan = build_plan(**BASE | CASES[case], strategy=strategy)
    assert (len(plan), plan.fingerprint[:12]) == (packs, fingerprint)


def test_a_released_plan_keeps_its_balanced_steps():
    plan = build_plan(**BASE | CASES["long"], strategy="lookahead").balanced(global_batch_size=32, data_parallel_size=4)
    assert plan.fingerprint[:12] == "df040f38a09d"


def test_a_released_plan_keeps_its_balanced_passes():
    plan = build_plan(**BASE | CASES["limits"], strategy="lookahead")
    shapes = [{"global_batch_size": 32, "data_parallel_size": 4, "micro_batch_size": micro} for micro in (1, 2)]
    assert [plan.balanced(**shape, by_forward_pass=True).fingerprint[:12] for shape in shapes] == [
        "ba60c9169924",
        "b596de1d0d91",
    ]


def continued():
    old = build_plan(**BASE | CASES["stages"], strategy="steady")
    changes = {"lengths": [np.append(USUAL[0], USUAL[1]), *USUAL[1:]], "multiple_of": 8, "continue_from": (old, 1001)}
    return build_plan(**BASE | CASES["stages"] | changes, strategy="steady")


def test_a_released_plan_continues_the_same_way():
    assert continued().fingerprint[:12] == "410709e1b34a"
