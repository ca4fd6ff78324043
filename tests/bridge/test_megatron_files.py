"""Files from Megatron's own builder read as its own reader reads them."""

import numpy as np
import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from tests.prepare.readers.helpers import served_tokens


def builder(prefix, **options):
    return IndexedDatasetBuilder(f"{prefix}.bin", **options)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16, np.int32, np.int64])
def test_every_sequence_equals_megatrons(tmp_path, dtype):
    prefix, random = tmp_path / "corpus_text_document", np.random.default_rng(0)
    writer = builder(prefix, dtype=dtype)
    for sentences in ([5], [3, 1, 4], [0], [2000]):
        writer.add_document(random.integers(0, min(np.iinfo(dtype).max, 200_000), sum(sentences)), sentences)
    writer.finalize(f"{prefix}.idx")

    theirs, ours = IndexedDataset(str(prefix)), served_tokens(prefix, whole_documents=False)
    assert list(map(len, ours)) == theirs.sequence_lengths.tolist() == [5, 3, 1, 4, 0, 2000]
    assert ours == [theirs[i].tolist() for i in range(len(theirs))]


def test_merged_files_equal_their_parts(tmp_path):
    merged = builder(tmp_path / "merged")
    for name, tokens in (("part0", [1, 2, 3]), ("part1", [70_000])):
        writer = builder(tmp_path / name)
        writer.add_item(torch.tensor(tokens))
        writer.end_document()
        writer.finalize(f"{tmp_path / name}.idx")
        merged.add_index(str(tmp_path / name))
    merged.finalize(str(tmp_path / "merged.idx"))
    for path in ("merged", "part*"):
        assert served_tokens(tmp_path / path) == [[1, 2, 3], [70_000]]


def test_sequences_that_are_not_text_are_refused(tmp_path):
    writer = builder(tmp_path / "a", multimodal=True)
    writer.add_item(torch.tensor([1, 2]), mode=0)
    writer.add_item(torch.tensor([3]), mode=1)
    writer.end_document()
    writer.finalize(str(tmp_path / "a.idx"))
    with pytest.raises(ValueError, match="multimodal"):
        served_tokens(tmp_path, whole_documents=False)
