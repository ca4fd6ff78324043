import os
from collections import OrderedDict, UserDict
from functools import partial
from types import MappingProxyType

import datasets
import numpy as np
import pytest
import torch
from transformers import BatchEncoding

from packing import MixedPackedDataloader
from packing.samples import NextTokenSample, sample_length


class Counted:
    """Samples of given sizes; counts how many are read."""

    def __init__(self, sizes, **attributes):
        self.sizes, self.reads = sizes, 0
        vars(self).update(attributes)

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        self.reads += 1
        return {"input_ids": [7] * self.sizes[index]}


def measured(dataset, **options):
    return MixedPackedDataloader([dataset], [1], 1000, dataset_sampling="sequential", **options).plan.lengths.tolist()


@pytest.mark.parametrize("kind", [dict, OrderedDict, UserDict, MappingProxyType, BatchEncoding])
@pytest.mark.parametrize("key", ["input_ids", "tokens"])
@pytest.mark.parametrize(
    "tokens", [[1] * 3, np.ones(3), torch.ones(1, 3), [[1] * 3], [np.ones(3)], list(torch.ones(3))]
)
def test_a_plain_mapping_is_measured_by_its_tokens(kind, key, tokens):
    assert sample_length(kind({key: tokens, "labels": tokens})) == 3


@pytest.mark.parametrize("tokens", range(1, 7))
def test_a_mapping_with_its_own_len_is_measured_by_it_even_where_that_equals_its_keys(tokens):
    class Shorter(dict):
        def __len__(self):
            return len(self["input_ids"]) - 1

    assert sample_length(NextTokenSample(tokens=[1] * tokens, loss_mask=[], image_paths=[])) == tokens - 1
    assert sample_length(Shorter(input_ids=[1] * tokens, labels=[])) == tokens - 1


def test_known_lengths_spare_reading_and_the_callers_word_comes_first():
    own = Counted([1, 2], lengths=np.array([3, 4]))
    assert (measured(own), measured(own, lengths=[[5, 6]]), own.reads) == ([3, 4], [5, 6], 0)
    assert measured(own, length_fn=lambda sample: 10 * len(sample["input_ids"])) == [10, 20]
    mixed = MixedPackedDataloader([Counted([1]), Counted([2])], [1, 1], 9, lengths=[[5], None])
    assert mixed.plan.lengths.tolist() == [5, 2]


def hugging_face():
    return datasets.Dataset.from_dict({"input_ids": [[1] * n for n in (3, 1, 4, 2, 5)], "tokens": [[0]] * 5})


@pytest.mark.parametrize(
    "view",
    [
        lambda data: data,
        lambda data: data.shuffle(seed=0).select([4, 0, 2]),
        lambda data: data.select(range(1, 4)).with_format("torch"),
        lambda data: datasets.concatenate_datasets([data, data.select([2])]),
        lambda data: data.with_format(columns=["tokens"]),
    ],
)
def test_a_hugging_face_dataset_is_measured_without_decoding_a_row(view, monkeypatch):
    data = view(hugging_face())
    expected = [sample_length(data[i]) for i in range(len(data))]
    monkeypatch.delattr(datasets.Dataset, "_getitem")
    assert measured(data) == expected


def test_a_hugging_face_transform_is_measured_and_served_row_by_row():
    def pad_to_longest_plus_one(batch):
        return {"input_ids": [[1] * (max(map(len, batch["input_ids"])) + 1)] * len(batch["input_ids"])}

    data = hugging_face().with_transform(pad_to_longest_plus_one)
    pack = MixedPackedDataloader([data], [1], 99, dataset_sampling="sequential")[0]
    assert measured(data) == [len(sample["input_ids"]) for sample in pack] == [4, 2, 5, 3, 6]


def test_workers_measure_in_other_processes_and_leave_torchs_generator_alone():
    sizes, state, parent = list(range(300)), torch.get_rng_state(), os.getpid()
    found = measured(Counted(sizes), num_workers=2, length_fn=lambda s: len(s["input_ids"]) * (os.getpid() != parent))
    assert found == sizes
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_sample_that_raises_is_named_with_its_own_error(num_workers):
    with pytest.raises(ValueError, match=r"sample 250 of datasets\[1\] could not be measured: TypeError") as caught:
        MixedPackedDataloader([[[1]], Counted([1] * 250 + [None, 1])], [1, 1], 8, num_workers=num_workers)
    assert isinstance(caught.value.__cause__, TypeError)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ([{"text": "a"}], {}, "sample 0 of datasets.0.*neither 'input_ids' nor 'tokens'"),
        ([{"input_ids": "1 2"}], {}, "is text"),
        ([{"input_ids": torch.ones(2, 3)}], {}, "has 2 rows"),
        (datasets.Dataset.from_dict({"input_ids": [[1], None]}), {}, "sample 1 of"),
        ([1, -2], {"length_fn": int}, r"the length of sample 1 of datasets\[0\] is -2"),
        ([1, 2.5], {"length_fn": float}, "is 2.5"),
        ([[1]], {"lengths": [[1, 2]]}, r"lengths\[0\] has 2 entries but its dataset has 1"),
        (Counted([1], lengths=[-1]), {}, r"datasets\[0\].lengths\[0\] is -1"),
    ],
)
def test_bad_lengths_are_named(dataset, options, message):
    with pytest.raises(ValueError, match=message):
        measured(dataset, **options)


def test_settings_are_checked_before_anything_is_measured():
    source = Counted([1])
    with pytest.raises(ValueError, match="strategy"):
        measured(source, strategy="tight")
    assert source.reads == 0


def test_the_cache_reuses_lengths_and_plans_until_the_fingerprint_changes(tmp_path):
    first = MixedPackedDataloader([Counted([1, 2], fingerprint="a")], [1], 8, cache_dir=tmp_path)
    written = (first.plan.folder / "manifest.json").stat().st_ino
    again = Counted([1, 2], fingerprint="a")
    assert MixedPackedDataloader([again], [1], 8, cache_dir=tmp_path).plan.folder == first.plan.folder
    assert len(MixedPackedDataloader([again], [1], 2, cache_dir=tmp_path)) == 2
    assert (again.reads, (first.plan.folder / "manifest.json").stat().st_ino) == (0, written)
    assert measured(Counted([3, 4], fingerprint="b"), cache_dir=tmp_path) == [3, 4]
    assert measured(Counted([5, 6]), fingerprints=["c"], cache_dir=tmp_path) == [5, 6]
    assert measured(Counted([0, 0]), fingerprints=["c"], cache_dir=tmp_path) == [5, 6]


def test_without_a_fingerprint_nothing_stale_is_reused(tmp_path):
    for sizes in [1, 2], [2, 1]:
        with pytest.warns(UserWarning, match="has no fingerprint"):
            assert measured(Counted(sizes), cache_dir=tmp_path) == sizes


def test_the_cache_sees_every_change_to_length_fn(tmp_path):
    def padded(extra):
        return lambda sample: len(sample["input_ids"]) + extra

    source, state = Counted([1], fingerprint="a"), {"extra": 7}
    functions = None, padded(1), padded(2), lambda sample: 9, padded(1)
    assert [measured(source, length_fn=each, cache_dir=tmp_path) for each in functions] == [[1], [2], [3], [9], [2]]
    assert source.reads == 4
    for state["extra"] in 7, 8:
        with pytest.warns(UserWarning, match="length_fn depends on objects that may change"):
            assert measured(source, length_fn=lambda sample: state["extra"], cache_dir=tmp_path) == [state["extra"]]


@pytest.mark.parametrize("damage", [lambda data: data[:9], lambda data: data[:-4] + b"\x09\0\0\0"])
def test_a_damaged_cache_is_rebuilt(tmp_path, damage):
    measured(Counted([1, 2], fingerprint="a"), cache_dir=tmp_path)
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        path.write_bytes(damage(path.read_bytes()))
    assert measured(Counted([1, 2], fingerprint="a"), cache_dir=tmp_path) == [1, 2]


def test_a_cache_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="cannot write to the cache"):
        assert measured(Counted([1, 2], fingerprint="a"), cache_dir=tmp_path / "file") == [1, 2]


@pytest.mark.parametrize("form", ["pandas", "arrow"])
def test_a_row_of_a_table_is_measured_by_its_tokens(form):
    frame = hugging_face().to_pandas()
    assert measured(hugging_face().with_format(form)) == measured([frame.iloc[i] for i in range(5)]) == [3, 1, 4, 2, 5]


def test_a_column_of_fixed_shape_is_measured():
    features = datasets.Features({"input_ids": datasets.Array2D((1, 4), "int64")})
    assert measured(datasets.Dataset.from_dict({"input_ids": [[[1, 2, 3, 4]]]}, features)) == [4]


def test_a_dict_with_its_own_len_needs_no_known_key():
    kind = type("Sample", (dict,), {"__len__": lambda self: len(self["ids"])})
    assert measured([kind(ids=[1] * n, mask=[]) for n in (1, 2, 3)]) == [1, 2, 3]


@pytest.mark.parametrize("source", [[torch.ones(1, 9)] * 2, torch.utils.data.TensorDataset(*torch.ones(2, 3, 9))])
def test_a_len_that_counts_arrays_is_not_silent(source):
    with pytest.warns(UserWarning, match="counts its arrays or rows"):
        measured(source)


def test_a_wrapper_inherits_neither_lengths_nor_a_fingerprint(tmp_path):
    class Cut:
        def __getattr__(self, name):
            return getattr(Counted([9], lengths=[9], fingerprint="a"), name)

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return [1, 2]

    with pytest.warns(UserWarning, match="has no fingerprint"):
        assert measured(Cut(), cache_dir=tmp_path) == [2]


@pytest.mark.parametrize("fingerprint", [None, b"mine"])
def test_the_cache_tells_partial_functions_and_sets_apart(tmp_path, fingerprint):
    functions = partial(lambda _, k: k, k=1), partial(lambda _, k: -k + 3, k=1), lambda _: 3 + (1 in {1, 2})
    options = {"cache_dir": tmp_path, "fingerprints": [fingerprint]}
    assert [measured(Counted([1], fingerprint="a"), length_fn=each, **options) for each in functions] == [[1], [2], [4]]


@pytest.mark.parametrize("mixing", ["bridge", "exact"])
def test_a_cached_plan_still_names_a_source_without_draws(tmp_path, mixing):
    for _ in range(2):
        with pytest.warns(UserWarning, match="dataset 1 gets no draws"):
            MixedPackedDataloader([[0], [0]], [1, 0.01], 8, lengths=[[1], [1]], mixing=mixing, cache_dir=tmp_path)
