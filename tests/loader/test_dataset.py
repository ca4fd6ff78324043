import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from packing import MixedPackedDataloader, PackCollator, PackingResult, build_plan, pack_samples
from packing.samples import NextTokenSample
from samplers import LoopedSequentialSampler


def sources():
    return [[[source * 100 + i] * (i % 7 + 1) for i in range(20)] for source in range(2)]


class InBulk(list):
    def __getitems__(self, indices):
        self.calls = [*getattr(self, "calls", []), indices]
        return [list.__getitem__(self, index) for index in indices]


def test_a_pack_is_its_planned_samples_through_the_transform():
    data = sources()
    dataset = MixedPackedDataloader(data, [1, 2], 16, transform=tuple)
    assert isinstance(dataset, torch.utils.data.Dataset)
    assert list(dataset) == [tuple(data[source][index] for source, index in pack) for pack in dataset.plan]


def test_indices_wrap_but_iterating_ends():
    dataset = MixedPackedDataloader(sources(), [1, 1], 16)
    packs = list(dataset)
    assert [dataset[i] for i in (len(packs), -1, np.int64(len(packs) * 3 + 2))] == [packs[0], packs[-1], packs[2]]


def test_bridges_attributes_and_helpers_are_there():
    data = [[[0] * length for length in (4, 3, 9, 2)]]
    dataset = MixedPackedDataloader(data, [1], 8, "drop", None, "sequential")
    assert (dataset.datasets, dataset.ds_epochs, dataset.transform) == (data, [1], None)
    assert dataset.dataset_sampling == dataset._normalize_dataset_sampling("sequential", 1) == ["sequential"]
    assert dataset.packing_result == PackingResult(2, 1, [(0, 2), (3, 1)])
    assert dataset._schedule_all(16) == (dataset.piece_order, PackingResult(2, 0, [(0, 3), (3, 1)]))
    assert dataset._schedule_all(1) == (dataset.piece_order, PackingResult(0, 4, []))
    assert isinstance(dataset._build_in_domain_sampler("sequential", 3, 0), LoopedSequentialSampler)
    assert dataset._build_in_domain_sampler("random", 3, 2).base_seed == 1236


def test_overriding_a_helper_that_we_do_not_call_is_refused():
    with pytest.raises(ValueError, match="overrides _schedule_all, and would not get the packs"):
        type("Mine", (MixedPackedDataloader,), {"_schedule_all": lambda self: None})


@pytest.mark.parametrize(("context", "stored"), [("fork", False), ("spawn", True)])
def test_persistent_workers_serve_the_same_packs(context, stored, tmp_path):
    dataset = MixedPackedDataloader(sources(), [1, 2], 16, length_fn=lambda sample: len(sample))
    if stored:
        dataset.plan.save(tmp_path)
        dataset = MixedPackedDataloader.from_plan(sources(), tmp_path, length_fn=lambda sample: len(sample))
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context}
    loader = DataLoader(dataset, batch_size=None, collate_fn=list, **options)
    assert list(loader) == list(loader) == list(pickle.loads(pickle.dumps(dataset))) == list(dataset)


def test_a_source_with_getitems_is_asked_once_for_each_pack():
    data = [InBulk(each) for each in sources()]
    dataset = MixedPackedDataloader(data, [1, 1], 999, lengths=[[len(sample) for sample in each] for each in data])
    assert dataset[0] == MixedPackedDataloader(sources(), [1, 1], 999)[0]
    assert [len(each.calls) for each in data] == [1, 1]


def test_an_inherited_getitems_does_not_bypass_an_overridden_getitem():
    class Doubled(InBulk):
        def __getitem__(self, index):
            return super().__getitem__(index) * 2

    for source in Doubled([[1]]), torch.utils.data.Subset(Doubled([[1]]), [0]):
        assert MixedPackedDataloader([source], [1], 8)[0] == [[1, 1]]


@pytest.mark.parametrize("options", [{}, {"lengths": [[4, 3]]}, {"length_fn": len}, {"align": 4}])
def test_a_pack_that_has_outgrown_its_room_raises(options):
    data = [[1] * 4, [2] * 3]
    dataset = MixedPackedDataloader([data], [1], 8, **options)
    data[1].append(2)
    assert len(dataset[0]) == 2
    data[1].append(2)
    with pytest.raises(ValueError, match=r"outgrown.*sample 1 of datasets\[0\] has length 5 and was planned at 3"):
        dataset[0]


def test_an_extended_pack_has_the_room_of_its_sample():
    data = [[1] * 12]
    dataset = MixedPackedDataloader.from_plan([data], build_plan([[12]], [1], 8))
    assert dataset[0] == data
    data[0].append(1)
    with pytest.raises(ValueError, match="13 positions of 12"):
        dataset[0]


@pytest.mark.parametrize("sample", ["text to be tokenized", np.zeros(99), {"text": "a"}, 7, ("a", "b"), [{}, {}]])
def test_samples_that_are_not_yet_tokens_are_not_held_to_given_lengths(sample):
    assert MixedPackedDataloader([[sample]], [1], 1, lengths=[[1]])[0] == [sample]


def test_padding_past_the_limit_by_pack_samples_is_not_silent():
    sample = NextTokenSample(tokens=torch.arange(70), loss_mask=torch.ones(70), image_paths=[])
    with pytest.warns(UserWarning, match="padded a pack to 128 positions, past max_length=100"):
        MixedPackedDataloader([[sample]], [1], 100, transform=pack_samples)[0]


def test_from_plan_refuses_other_datasets():
    class Marked(list):
        fingerprint = "one"

    plan = MixedPackedDataloader([Marked([[1], [2]])], [1], 8).plan
    changed = Marked([[3], [4]])
    changed.fingerprint = "two"
    for data, message in ([[[1]]] * 2, "for 1 datasets"), ([[[1]]], "has 1 samples"), ([changed], "fingerprint 'two'"):
        with pytest.raises(ValueError, match=message):
            MixedPackedDataloader.from_plan(data, plan)


def test_set_processor_sets_collate_fn():
    dataset = MixedPackedDataloader([[{"input_ids": [1, 2, 3]}]], [1], 8)
    assert dataset.collate_fn is None
    for processor in PackCollator, "PackCollator":
        dataset.set_processor(processor, framework="megatron", width=8)
        assert next(iter(DataLoader(dataset, collate_fn=dataset.collate_fn)))["tokens"].shape == (1, 8)
    dataset.set_processor(len)
    assert pickle.loads(pickle.dumps(dataset)).collate_fn is len
    with pytest.raises(ValueError, match="would be ignored"):
        dataset.set_processor(PackCollator(), width=8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], [], 8), "datasets is empty"),
        (([[[1]], []], [1, 1], 8), r"datasets\[1\] is empty"),
        ((["data.jsonl"], [1], 8), r"datasets\[0\] is a str.*from_recipe"),
        (([iter([[1]])], [1], 8), "can be indexed"),
        ((torch.utils.data.TensorDataset(torch.ones(1, 1)), [1], 8), r"such as \[dataset\]"),
        (([[[1]]], [1], 8, "drop", "random"), "transform is 'random'"),
    ],
)
def test_bad_datasets_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        MixedPackedDataloader(*arguments)
