import os
import pickle
import time

import numpy as np
import pytest
import torch.distributed as dist

import packing.plan.build
from packing import MixedPackedDataloader
from packing.loader.ranks import together
from tests.launch import on_ranks


class Counted:
    """Samples that note who read them."""

    fingerprint = "the same"

    def __init__(self, size=31):
        self.size, self.read = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.read.append(index)
        return [1] * (index % 7 + 1)


def packs(source, **options):
    return MixedPackedDataloader([source], [2], 16, **options)


@pytest.fixture(scope="module")
def alone():
    """Also loads the compiled loops, so that the ranks need not."""
    return packs(Counted()).plan


def test_each_sample_is_measured_by_one_rank_and_the_plan_is_built_by_one(alone, tmp_path, monkeypatch):
    monkeypatch.setenv("PACKPLAN_CACHE", str(tmp_path))

    def work(rank):
        builds, make_plan = [], packing.plan.build.make_plan
        packing.plan.build.make_plan = lambda *args, **more: builds.append(1) or make_plan(*args, **more)
        source = Counted()
        plan = packs(source, distributed=True).plan
        return source.read, len(builds), plan.folder, plan.fingerprint

    read, builds, folders, fingerprints = zip(*on_ranks(3, work), strict=True)
    assert [len(part) for part in read] == [10, 10, 11]
    assert [index for part in read for index in part] == list(range(31))
    assert sum(builds) == 1
    assert len(set(folders)) == 1 and folders[0].is_relative_to(tmp_path)
    assert set(fingerprints) == {alone.fingerprint}


def test_ranks_with_no_shared_folder_agree_even_if_only_one_has_a_warm_cache(alone, tmp_path):
    packs(Counted(), cache_dir=tmp_path / "1")

    def work(rank):
        first, second = Counted(), Counted()
        plans = [packs(source, cache_dir=tmp_path / str(rank), distributed=True).plan for source in (first, second)]
        return [plan.fingerprint for plan in plans], second.read

    assert on_ranks(3, work) == [([alone.fingerprint] * 2, [])] * 3


def test_more_ranks_than_samples_and_measuring_workers(alone):
    expected = packs(Counted(2)).plan.fingerprint
    assert (
        on_ranks(3, lambda rank: packs(Counted(2), num_workers=1, distributed=True).plan.fingerprint) == [expected] * 3
    )


def test_a_build_may_outlast_the_time_out_of_collectives(alone):
    def work(rank):
        def length(sample):
            time.sleep(7 * (rank == 1) / 16)
            return len(sample)

        plan = packs(Counted(), length_fn=length, distributed=True).plan
        dist.barrier()
        return plan.fingerprint

    assert on_ranks(2, work, timeout=5) == [alone.fingerprint] * 2


@pytest.mark.parametrize("culprit", [0, 2])
def test_a_failing_rank_makes_the_others_fail_with_its_reason(alone, culprit):
    def work(rank):
        packs(Counted(), length_fn=lambda sample: len(sample) // (rank != culprit), distributed=True)

    for rank, failure in enumerate(on_ranks(3, work, failing=True)):
        assert "could not be measured: ZeroDivisionError" in failure.message
        assert failure.message.startswith("ValueError" if rank == culprit else f"RuntimeError: rank {culprit} failed")


def test_a_rank_that_fails_before_an_inner_block_is_not_waited_for(alone):
    def work(rank):
        with together():
            if rank == 1:
                raise OSError("no such mount")
            packs(Counted(), distributed=True)

    assert all("no such mount" in failure.message for failure in on_ranks(2, work, failing=True))


@pytest.mark.parametrize(("victim", "reason"), [(1, "rank 1 has given no sign of life"), (0, "store has gone")])
def test_a_killed_rank_is_noticed(victim, reason):
    def work(rank):
        with together() as ranks:
            ranks.gather(None)
            if rank == victim:
                time.sleep(0.5)
                os._exit(9)

    results = on_ranks(2, work, timeout=5, failing=True)
    assert results[victim] is None
    assert reason in results[1 - victim] or (victim == 0 and "DistNetworkError" in results[1])


@pytest.mark.parametrize(
    ("odd_one", "told"),
    [
        (lambda: packs(Counted(), seed=7, distributed=True), "seed is 7, not 1234"),
        (lambda: packs(Counted(30), distributed=True), "source_sizes is [30], not [31]"),
        (lambda: packs(Counted(), lengths=[[1] * 31], distributed=True), "lengths_known is [True]"),
    ],
)
def test_ranks_with_other_settings_are_refused_before_measuring(alone, odd_one, told):
    failures = on_ranks(2, lambda rank: odd_one() if rank else packs(Counted(), distributed=True), failing=True)
    assert all(told in failure.message and "On rank 1" in failure.message for failure in failures)


def test_ranks_with_other_lengths_data_or_balancing_are_refused(alone):
    def refusal(make):
        with pytest.raises((ValueError, RuntimeError), match="another plan than rank 0") as caught:
            make()
        return str(caught.value)

    def work(rank):
        other = Counted()
        other.fingerprint = f"copy {rank}"
        balanced = alone.balanced(global_batch_size=4, data_parallel_size=2) if rank else alone
        return [
            refusal(lambda: packs(Counted(), lengths=[np.full(31, 7 + rank)], distributed=True)),
            refusal(lambda: packs(other, distributed=True)),
            refusal(lambda: MixedPackedDataloader.from_plan([Counted()], balanced, distributed=True)),
        ]

    alone.balanced(global_batch_size=4, data_parallel_size=2)
    for lengths, data, balancing in on_ranks(2, work):
        assert "lengths or costs differ" in lengths
        assert "source 0 differs in its samples" in data
        assert "global_batch_size is 4, not None" in balancing


def test_ranks_share_a_recipe(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"text": "{"x" * n}"}}\n' for n in range(1, 30)))
    recipe = {"tokenizer": "bytes", "max_length": 40, "num_workers": 0, "sources": [str(tmp_path / "a.jsonl")]}
    expected = MixedPackedDataloader.from_recipe(recipe).plan.fingerprint

    def work(rank):
        dataset = MixedPackedDataloader.from_recipe(recipe | {"cache_dir": tmp_path / "cold"}, distributed=True)
        return pickle.loads(pickle.dumps(dataset)).plan.fingerprint

    assert on_ranks(2, work) == [expected] * 2


def test_a_bare_constructor_never_waits_for_another_rank(alone):
    assert on_ranks(2, lambda rank: packs(Counted()).plan.fingerprint if rank else "idle")[1] == alone.fingerprint


def test_without_a_process_group_one_process_works_alone_and_several_are_refused(alone, monkeypatch):
    assert packs(Counted(), distributed=True).plan == alone
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="init_process_group"):
        packs(Counted(), distributed=True)
