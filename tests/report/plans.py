"""Small plans of every kind, with the inputs that they were made from."""

import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

from hypothesis import assume
from hypothesis import strategies as st

from packing import PackPlan, build_plan
from packing.plan import walk
from packing.report import counts


@dataclass
class Case:
    plan: PackPlan
    lengths: list
    supervised: list
    images: list

    def tokens(self, pack):
        return sum(self.lengths[source][index] for source, index in pack)


@st.composite
def cases(draw):
    rng = draw(st.randoms(use_true_random=True))
    scale = draw(st.sampled_from([1, 1, 37, 30_000]))  # The last passes the sizes that are counted in a table.
    sizes = draw(st.lists(st.integers(1, 40), min_size=1, max_size=4))
    lengths = [[rng.randint(0, 14 * scale) for _ in range(size)] for size in sizes]
    supervised = [[rng.choice([0, length // 2, length]) for length in each] for each in lengths]
    images = [[rng.choice([0, 0, 0, 1, 3]) for _ in each] for each in lengths]
    epochs = [[rng.choice([0.5, 1, 2.3]) for _ in sizes] for _ in range(draw(st.integers(1, 3)))]
    strategy = draw(st.sampled_from(["next_fit", "lookahead", "steady", "best_fit"]))
    budget = None if strategy == "best_fit" else draw(st.sampled_from([None, 2]))
    try:
        with warnings.catch_warnings(action="ignore"):
            plan = build_plan(
                lengths,
                epochs,
                draw(st.integers(8, 20)) * scale,
                draw(st.sampled_from(["drop", "extend"])),
                mixing=draw(st.sampled_from(["exact", "bridge"])),
                strategy=strategy,
                align=draw(st.sampled_from([1, 1, 4])),
                max_samples=draw(st.sampled_from([None, 3])),
                limits={"supervised_tokens": (supervised, None), "images": (images, budget)},
            )
    except ValueError as error:
        assume("no packs" not in str(error))
        raise
    return Case(plan, lengths, supervised, images)


@contextmanager
def tiny_chunks():
    """So that small plans cross the borders of chunks and stretches."""
    with mock.patch.object(walk, "SAMPLES_AT_ONCE", 7), mock.patch.object(counts, "FEWEST_PACKS", 3):
        yield


def in_order(*lengths, max_length=10, policy="drop", epochs=None, **options):
    """A plan whose packs can be worked out by eye."""
    return build_plan(lengths, epochs or [1] * len(lengths), max_length, policy, "sequential", **options)
