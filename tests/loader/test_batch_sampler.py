import json
import logging
import re
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from accelerate import PartialState
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from packing import MixedPackedDataloader, NextTokenSample, PackBatchSampler, PackCollator, pack_samples
from tests.launch import on_ranks


class Numbered(list):
    fingerprint = "first"


def dataset_of(count=24, fingerprint="first", **options):
    """Pack i holds sample i alone."""
    source = Numbered([i] * (5 + i % 4) for i in range(count))
    source.fingerprint = fingerprint
    return MixedPackedDataloader(
        [source], [1], 8, transform=first_token, **{"dataset_sampling": "sequential"} | options
    )


def first_token(pack):
    return pack[0][0]


def sampler_of(dataset, rank=0, ranks=2, **options):
    options = {"global_batch_size": 4, "data_parallel_rank": rank, "data_parallel_size": ranks} | options
    return PackBatchSampler(dataset, **options)


def test_each_rank_takes_a_micro_batch_in_turn():
    samplers = [sampler_of(dataset_of(16), rank, global_batch_size=8, micro_batch_size=2) for rank in (0, 1)]
    assert list(samplers[0]) == [[0, 1], [4, 5], [8, 9], [12, 13]]
    assert list(samplers[1]) == [[2, 3], [6, 7], [10, 11], [14, 15]]
    assert len(samplers[0]) == 4


def tokens_of(count, epochs=(1,), **options):
    """Pack i holds sample i alone, whose tokens are all i."""
    samples = [{"input_ids": [i] * 5} for i in range(count)]
    return MixedPackedDataloader([samples], list(epochs), 8, dataset_sampling="sequential", **options)


def learnt(loader):
    """For each batch, the packs that have loss."""
    return [batch["labels"][batch["labels"] != -100].unique().tolist() for batch in loader]


def served(dataset, sampler):
    return learnt(DataLoader(dataset, batch_sampler=sampler, collate_fn=PackCollator()))


@pytest.mark.parametrize("count", [1, 3, 8, 9, 11, 23])
@pytest.mark.parametrize(("ranks", "micro"), [(1, 1), (1, 4), (2, 2), (4, 1)])
def test_every_pack_is_learnt_once_and_the_ranks_take_equal_passes(count, ranks, micro):
    dataset = tokens_of(count)
    samplers = [sampler_of(dataset, rank, ranks, global_batch_size=8, micro_batch_size=micro) for rank in range(ranks)]
    passes = list(zip(*(served(dataset, sampler) for sampler in samplers), strict=True))
    assert [pack for batches in passes for batch in batches for pack in batch] == list(range(count))
    assert len(passes) == len(samplers[0]) == -(-count // (ranks * micro))


@pytest.mark.parametrize(
    "sample",
    [
        {"input_ids": [1, 2, 3], "labels": [1, 2, 3], "loss_weights": [1, 2, 0.5]},
        {"sequences": [{"input_ids": [1, 2]}, {"input_ids": [3, 4]}]},
    ],
)
def test_a_stand_in_has_no_target_and_no_weight(sample):
    dataset = MixedPackedDataloader([[sample]], [1], 8)
    collator = PackCollator(loss_weighting="sample", source_ids=True)
    (batch,) = DataLoader(dataset, batch_sampler=sampler_of(dataset, 1), collate_fn=collator)
    assert [batch[key].unique().tolist() for key in ("labels", "loss_weights", "source_ids")] == [[-100], [0], [-1]]


def test_a_stand_in_goes_through_the_transform():
    sample = NextTokenSample(tokens=torch.arange(5), loss_mask=torch.ones(5), image_paths=[])
    dataset = MixedPackedDataloader([[sample]], [1], 64, transform=pack_samples)
    (real,), (stand_in,) = (next(iter(sampler_of(dataset, rank))) for rank in (0, 1))
    assert (dataset[real]["loss_masks"].sum(), dataset[stand_in]["loss_masks"].sum()) == (4, 0)


def test_samples_that_give_no_stand_in_are_refused_at_the_start_and_the_remedy_works():
    def texts(**options):
        return MixedPackedDataloader([["abcd"] * 10], [1], 8, **options)

    with pytest.raises(ValueError, match=r"no 'input_ids'.*multiple_of"):
        iter(sampler_of(texts()))
    even = texts(multiple_of=4)
    assert sum(len(even[pack]) for rank in (0, 1) for (pack,) in sampler_of(even, rank)) == 10


@pytest.mark.parametrize(("ranks", "size"), [(2, 4), (1, 4), (3, 6)])
def test_a_finished_run_resumes_to_nothing_or_to_what_the_plan_has_gained(ranks, size):
    def resumed(dataset, state):
        samplers = [sampler_of(dataset, rank, ranks, global_batch_size=size) for rank in range(ranks)]
        for sampler in samplers:
            sampler.load_state_dict(json.loads(json.dumps(state)))
        passes = zip(*samplers, strict=True)
        return samplers[0], [pack for batches in passes for (pack,) in batches if pack < len(dataset)]

    first, longer = sampler_of(tokens_of(9)), tokens_of(9, [[1], [1]])
    assert len(list(first)) == 5
    state = first.state_dict()
    assert state == first.state_dict(steps_done=3)
    assert resumed(tokens_of(9), state)[1] == []
    sampler, packs = resumed(longer, state)
    assert packs == list(range(9, 18))
    assert resumed(longer, sampler.state_dict(steps_done=-(-9 // size) + 1))[1] == list(range(9 + size, 18))
    assert resumed(longer, sampler.state_dict())[1] == []
    with pytest.raises(ValueError, match="before balancing"):
        resumed(longer.plan.balanced(global_batch_size=size, data_parallel_size=ranks), state)


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("stop", [4, 5])
def test_a_stateful_loader_resumes_before_and_after_the_stand_in(num_workers, stop):
    def loader():
        options = {"num_workers": num_workers, "collate_fn": PackCollator()}
        return StatefulDataLoader(dataset, batch_sampler=sampler_of(dataset, 1), **options)

    dataset = tokens_of(9)
    first, second = loader(), loader()
    before = learnt(islice(iter(first), stop))
    second.load_state_dict(first.state_dict())
    assert before + learnt(second) == learnt(second) == [[1], [3], [5], [7], []]


def test_the_rank_comes_from_torch_distributed_or_the_launcher(monkeypatch):
    dataset = dataset_of(4)
    assert on_ranks(2, lambda rank: list(PackBatchSampler(dataset, global_batch_size=2))) == [[[0], [2]], [[1], [3]]]
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert list(PackBatchSampler(dataset.plan, global_batch_size=2)) == [[1], [3]]


@pytest.mark.parametrize("ranks_after", [1, 2, 4])
def test_a_balanced_run_resumes_at_any_step_on_any_number_of_ranks(ranks_after):
    plan = dataset_of().plan

    def steps(ranks, state=None):
        balanced = plan.balanced(global_batch_size=8, data_parallel_size=ranks)
        samplers = [sampler_of(balanced, rank, ranks, global_batch_size=8) for rank in range(ranks)]
        for sampler in samplers if state else ():
            sampler.load_state_dict(json.loads(json.dumps(state)))
        packs = [balanced[batch[0]] for turn in zip(*samplers, strict=True) for batch in turn]
        return [sorted(packs[start : start + 8]) for start in range(0, len(packs), 8)], samplers[0]

    unbroken, sampler = steps(2)
    assert len(unbroken) == 3
    for done in range(4):
        assert steps(ranks_after, sampler.state_dict(done))[0] == unbroken[done:]


def test_steps_done_is_right_although_workers_draw_ahead():
    dataset = dataset_of()
    sampler, resumed = sampler_of(dataset), sampler_of(dataset)
    assert list(islice(DataLoader(dataset, batch_sampler=sampler, num_workers=1, collate_fn=sum), 2)) == [0, 2]
    with pytest.raises(ValueError, match="workers draw ahead"):
        sampler.state_dict()
    resumed.load_state_dict(sampler.state_dict(steps_done=1))
    assert next(iter(resumed)) == [4]  # A look at one batch does not lose it.
    assert list(resumed) == [[pack] for pack in range(4, 24, 2)]
    assert len(list(resumed)) == 12


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("stop", [0, 3, 12, 13])
def test_a_stateful_loader_resumes_without_fetching_what_is_done(num_workers, stop):
    def loader_of(dataset):
        return StatefulDataLoader(
            dataset, batch_sampler=sampler_of(dataset, 1), num_workers=num_workers, collate_fn=sum
        )

    loader, unbroken = loader_of(dataset_of()), list(range(1, 24, 2))
    assert list(islice(iter(loader), stop)) == unbroken[:stop]
    dataset, finished = dataset_of(), stop > len(unbroken)
    for done in () if finished else unbroken[:stop]:
        dataset.datasets[0][done] = None
    if num_workers:
        with pytest.raises(ValueError, match="save the loader's state"):
            loader.batch_sampler.state_dict()
    resumed = loader_of(dataset)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == (unbroken if finished else unbroken[stop:])


def test_accelerate_cannot_deal_the_packs_twice_or_skip_the_one_that_it_holds():
    def work(rank):
        def prepared(sampler):
            loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=sum)
            return prepare_data_loader(loader, num_processes=2, process_index=1)

        PartialState(cpu=True)
        dataset = dataset_of()
        with pytest.raises(ValueError, match=r"packs would be lost.*data_parallel_size=1"):
            next(iter(prepared(sampler_of(dataset, 1))))
        whole = sampler_of(dataset, ranks=1)
        assert list(islice(prepared(whole), 2)) == [1, 3]
        with pytest.raises(ValueError, match="steps_done"):
            whole.state_dict()
        whole.load_state_dict(whole.state_dict(steps_done=1))
        return list(prepared(whole))

    assert on_ranks(1, work) == [list(range(5, 24, 2))]  # In a process of its own, as accelerate's state is global.


def test_a_state_from_inside_a_step_resumes_only_on_the_same_ranks():
    sampler, resumed = sampler_of(dataset_of()), sampler_of(dataset_of())
    next(iter(sampler))
    resumed.load_state_dict(sampler.state_dict())
    assert next(iter(resumed)) == [2]
    with pytest.raises(ValueError, match=r"inside a step of 4.*and 2 ranks"):
        sampler_of(dataset_of(), ranks=4).load_state_dict(sampler.state_dict())


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"dataset_sampling": "random"}, "dataset_sampling is .*random"),
        ({"count": 28}, "source 0 has 28 samples, not 24"),
        ({"fingerprint": "second"}, "source 0 differs in its samples"),
        ({"lengths": [[8] * 24]}, "lengths or costs differ"),
    ],
)
def test_changed_data_is_refused_by_name_unless_allowed(changes, told, caplog):
    state, changed = sampler_of(dataset_of()).state_dict(2), dataset_of(**changes)
    with pytest.raises(ValueError, match=f"{told}.*allow_changed_data=True"):
        sampler_of(changed).load_state_dict(state)
    allowed = sampler_of(changed, allow_changed_data=True)
    with caplog.at_level(logging.WARNING):
        allowed.load_state_dict(state)
    assert next(iter(allowed)) == [8]
    assert re.search(told, caplog.text)


def test_a_plan_that_starts_with_the_served_packs_resumes():
    def staged(*epochs):
        return MixedPackedDataloader([[[0] * (5 + i % 4) for i in range(24)]], list(epochs), 8)

    longer = sampler_of(staged([1], [2]))
    longer.load_state_dict(json.loads(json.dumps(sampler_of(staged([1])).state_dict(6))))
    assert next(iter(longer)) == [24]


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize(("workers", "stateful"), [(0, False), (1, False), (0, True), (1, True)])
def test_accelerate_gets_a_stand_in_for_its_last_pass_and_no_position_to_save(workers, stateful):
    def work(rank):
        PartialState(cpu=True)
        dataset = tokens_of(9)
        sampler = sampler_of(dataset, ranks=1)
        loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=PackCollator(), num_workers=workers)
        batches = iter(prepare_data_loader(loader, num_processes=2, process_index=1, use_stateful_dataloader=stateful))
        first = next(batches)
        with pytest.raises(ValueError, match="steps_done"):
            sampler.state_dict()
        return learnt([first, *batches])

    assert on_ranks(1, work) == [[[1], [3], [5], [7], []]]


def test_a_dispatcher_cannot_deal_the_packs_twice():
    def work(rank):
        PartialState(cpu=True)
        loader = DataLoader(dataset_of(), batch_sampler=sampler_of(dataset_of()), collate_fn=torch.tensor)
        prepared = prepare_data_loader(loader, "cpu", put_on_device=True, dispatch_batches=True)
        prepared.state = SimpleNamespace(num_processes=2, process_index=0)
        with pytest.raises(ValueError, match="packs would be lost"):
            next(iter(prepared))

    on_ranks(1, work)


def test_a_state_of_the_first_release_still_loads(request):
    sampler = sampler_of(dataset_of())
    sampler.load_state_dict(json.loads((request.config.rootpath / "tests/fixtures/sampler_state_v1.json").read_text()))
    assert next(iter(sampler)) == [8]


def test_mistakes_are_named():
    dataset = dataset_of()
    state = sampler_of(dataset).state_dict()
    balanced = dataset.plan.balanced(global_batch_size=4, data_parallel_size=2)
    for mistake, told in [
        (lambda: sampler_of([1, 2]), "give a MixedPackedDataloader"),
        (lambda: sampler_of(dataset, ranks=3), "multiple of 3"),
        (lambda: sampler_of(dataset, rank=2), "data_parallel_rank is 2"),
        (lambda: sampler_of(dataset, rank=None), "both or neither"),
        (lambda: sampler_of(balanced, global_batch_size=8), "was balanced for"),
        (lambda: sampler_of(dataset).state_dict(7), "steps_done is 7"),
        (lambda: sampler_of(dataset).load_state_dict({}), "state_dict returned"),
        (lambda: sampler_of(dataset).load_state_dict(state | {"consumed_packs": 28}), "has only 24"),
        (lambda: sampler_of(dataset).load_state_dict(state | {"plan": {"version": 99}}), "cannot read"),
    ]:
        with pytest.raises(ValueError, match=told):
            mistake()
    with pytest.warns(UserWarning, match="was balanced for"):
        sampler_of(balanced, ranks=4)
