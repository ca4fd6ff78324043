import pickle
from itertools import islice

import pytest

from samplers import LoopedSequentialSampler, LoopedShuffleSampler, WeightedRandomSampler

SAMPLERS = {
    "sequential": lambda size=5: LoopedSequentialSampler(size),
    "shuffle": lambda size=5: LoopedShuffleSampler(size),
    "weighted": lambda size=5: WeightedRandomSampler(size, weights=[0.3 + i for i in range(size)]),
}


def take(sampler, count):
    return list(islice(sampler, count))


def test_orders_are_bridges():
    assert take(LoopedSequentialSampler(3), 7) == [0, 1, 2, 0, 1, 2, 0]
    assert take(LoopedShuffleSampler(5), 10) == [0, 4, 2, 1, 3, 3, 0, 2, 4, 1]
    assert take(LoopedShuffleSampler(5, same_order_for_each_epoch=True), 10) == [0, 4, 2, 1, 3] * 2
    assert take(WeightedRandomSampler(3, weights=[1, 2, 3]), 12) == [0, 1, 2, 2, 1, 2, 0, 1, 2, 2, 1, 2]
    assert take(WeightedRandomSampler(2), 4) == [0, 1, 0, 1]


@pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)
def test_get_peeks_and_update_advances(make):
    sampler = make()
    for drawn, expected in enumerate(take(make(), 12)):
        assert (sampler.get(), sampler.get(), sampler.data_idx) == (expected, expected, drawn)
        sampler.update()


@pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)
@pytest.mark.parametrize("stop", [0, 3, 5, 13])
def test_a_state_dict_or_a_pickle_resumes_the_order(make, stop):
    first, second = make(), make()
    take(first, stop)
    take(second, 7)
    second.load_state_dict(first.state_dict())
    assert take(second, 20) == take(pickle.loads(pickle.dumps(first)), 20) == take(make(), stop + 20)[stop:]


def test_state_dicts_have_bridges_keys():
    assert [set(make().state_dict()) for make in SAMPLERS.values()] == [
        {"data_idx"},
        {"size", "data_idx"},
        {"size", "data_idx", "counts", "rng_state"},
    ]


@pytest.mark.parametrize("name", ["shuffle", "weighted"])
def test_the_state_of_another_size_is_refused(name):
    with pytest.raises(ValueError, match="size"):
        SAMPLERS[name](4).load_state_dict(SAMPLERS[name](5).state_dict())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((0,), "size is 0"), ((2, 0, [1]), "weights has 1"), ((2, 0, [1, float("nan")]), r"weights\[1\] is nan")],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        WeightedRandomSampler(*arguments)
