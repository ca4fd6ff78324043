import pytest

from packing.algorithms import Problem, pack_problem
from tests.algorithms.reference import int32


@pytest.mark.parametrize(
    ("problem", "bound"),
    [
        (Problem(int32([4] * 10), 11), 5),  # By room alone, 4.
        (Problem(int32([1] * 10), 100, max_samples=3), 4),
        (Problem(int32([0, 0]), 5), 1),
        (Problem(int32([1] * 3), 100, costs=int32([[5, 5, 5]]), budgets=int32([9])), 3),
        (Problem(int32([9, 9, 1, 1]), 5, extend=True), 3),
        (Problem(int32([9, 9]), 5), 0),
    ],
)
def test_the_lower_bound_counts_every_limit(problem, bound):
    assert pack_problem(problem, "next_fit").lower_bound == bound
