import pytest

from packing.prepare.readers import read_rows
from packing.prepare.readers.megatron import is_megatron
from tests.prepare.readers.helpers import find_files, write


def make(folder, names):
    return [write(folder / name, '{"text": "a"}\n') for name in names.split()]


def test_a_folder_gives_its_data_by_name_and_passes_over_paperwork(tmp_path):
    data = make(tmp_path, "a/z.JSON b.jsonl.gz c.parquet")
    make(tmp_path, "README.md LICENSE .git/x.json ._b.jsonl _SUCCESS dataset_info.json images/a.jpg")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert find_files(tmp_path) == data
    assert find_files(tmp_path / "**") == data


def test_lists_keep_their_order_and_globs_are_sorted(tmp_path, monkeypatch):
    folder = tmp_path / "data [v2]"
    a, b, deep, odd = make(folder, "a.jsonl b.jsonl x/c.jsonl d[1].dat")
    monkeypatch.chdir(folder)
    assert find_files(["d[1].dat", "**/*.jsonl"]) == [odd, a, b, deep]
    with pytest.warns(UserWarning, match="named more than once"):
        assert find_files([b, "*.jsonl"]) == [b, a]


@pytest.mark.parametrize(
    ("names", "kept", "warning"),
    [
        ("a.jsonl b.xlsx notes.txt", 1, r"2 file\(s\) are not read: .*b\.xlsx, .*notes\.txt"),
        ("test-0.jsonl train-0.jsonl", 2, "several splits"),
    ],
)
def test_a_surprise_in_a_folder_is_named(tmp_path, names, kept, warning):
    files = make(tmp_path, names)
    with pytest.warns(UserWarning, match=warning):
        assert find_files(tmp_path) == files[:kept]


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("x/dat.jsonl", "Did you mean 'data.jsonl'"),
        ("*.csv", "No file or folder matches"),
        ("docs", r"has no JSON.*a\.md"),
        ("owner/set", "write `hub: owner/set`"),
        ("", "give a file"),
        ([], "give a file"),
    ],
)
def test_a_path_without_data_is_an_error(tmp_path, monkeypatch, path, reason):
    make(tmp_path, "x/data.jsonl docs/a.md")
    monkeypatch.chdir(tmp_path)
    with pytest.raises((ValueError, FileNotFoundError), match=reason):
        find_files(path)


def test_an_empty_file_among_others_is_named(tmp_path):
    make(tmp_path, "a.jsonl")
    write(tmp_path / "b.parquet", "")
    with pytest.warns(UserWarning, match=r"no rows: .*b\.parquet"):
        assert len(list(read_rows(tmp_path))) == 1


def test_a_megatron_pair_is_found_by_any_of_its_names(tmp_path):
    _, index = make(tmp_path, "v1.5_text.bin v1.5_text.idx")
    for name in ("v1.5_text", "v1.5_text.bin", "v1.5_text.idx", "*.bin", "*", "."):
        assert find_files(tmp_path / name) == [index]
    assert is_megatron([index])
    with pytest.raises(ValueError, match="a source of their own"):
        is_megatron([index, tmp_path / "a.jsonl"])


def test_a_saved_hugging_face_dataset_gives_its_own_rows_only(tmp_path):
    import datasets

    records = [{"text": str(number)} for number in range(6)]
    train = datasets.Dataset.from_list(records)
    datasets.DatasetDict(train=train, test=train.select([0])).save_to_disk(tmp_path, num_shards={"train": 3, "test": 1})
    datasets.load_from_disk(tmp_path / "train").map(lambda row: {"text": "leaves a cache file"})
    assert [row.fields for row in read_rows(tmp_path / "train")] == records
    with pytest.warns(UserWarning, match="only the train split is read, not test"):
        assert [row.fields for row in read_rows(tmp_path)] == records
