"""What every RowSource promises: keys, shards that survive a change, and the same rows from memory as from a file."""

import bz2
import gzip
import logging
import pickle

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from packing.core import stamps
from packing.prepare.readers import read_rows
from packing.prepare.readers.file_names import default_name
from tests.prepare.readers.helpers import all_rows, answer, colours, jsonl, opened, outline, write

RECORDS = [{"prompt": f"Question {number}?", "completion": f"é {number}"} for number in range(2000)]


def keys(given, shard_bytes=2000):
    return [shard.key for shard in opened(given).shards(shard_bytes)]


def as_parquet(folder, records):
    pq.write_table(pa.Table.from_pylist(records), folder / "a.parquet", row_group_size=100)
    return folder / "a.parquet"


def as_csv(records):
    return "prompt,completion\n" + "".join(",".join(record.values()) + "\n" for record in records)


SAVERS = {
    "jsonl": lambda folder, records: write(folder / "a.jsonl", jsonl(records)),
    "gzip": lambda folder, records: write(folder / "a.jsonl.gz", gzip.compress(jsonl(records).encode())),
    "csv": lambda folder, records: write(folder / "a.csv", as_csv(records)),
    "parquet": as_parquet,
    "list": lambda _, records: records,
    "dataset": lambda _, records: datasets.Dataset.from_list(records),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_every_kind_gives_the_same_rows_and_keeps_the_shards_that_did_not_change(tmp_path, save):
    assert outline(all_rows(opened(save(tmp_path, RECORDS)), 2000))[-1][1] == RECORDS[-1]
    assert [row.fields for row in all_rows(opened(save(tmp_path, RECORDS)), 2000)] == RECORDS
    before, identity = keys(save(tmp_path, RECORDS)), opened(save(tmp_path, RECORDS)).identity()
    assert len(set(before)) == len(before) > 10
    assert keys(save(tmp_path, RECORDS + RECORDS[:20]))[: len(before) - 1] == before[:-1]
    edited = [*RECORDS[:900], RECORDS[900] | {"completion": "é 9X0"}, *RECORDS[901:]]
    assert opened(save(tmp_path, edited)).identity() != identity
    assert 1 <= len(set(keys(save(tmp_path, edited))) - set(before)) <= 2


def test_a_shards_key_covers_how_it_is_read_but_not_where_it_lies(tmp_path):
    body = as_csv(RECORDS).partition("\n")[2]
    first = keys(write(tmp_path / "x/a.csv", "prompt,completion\n" + body))
    assert keys(write(tmp_path / "y/a.csv", "prompt,completion\n" + body)) == first
    assert set(keys(write(tmp_path / "z/a.csv", "completion,prompt\n" + body))).isdisjoint(first)


def test_tiny_files_share_shards_and_a_new_one_changes_few(tmp_path):
    for number, record in enumerate(RECORDS):
        write(tmp_path / f"{number:04}.jsonl", jsonl([record]))
    before = keys(tmp_path)
    assert 3 < len(before) < 20
    assert [row.fields for row in all_rows(opened(tmp_path), 2000)] == RECORDS
    write(tmp_path / "0100b.jsonl", jsonl(RECORDS[:1]))
    assert 1 <= len(set(keys(tmp_path)) - set(before)) <= 2


@pytest.mark.parametrize(
    "odd",
    [
        '{"prompt": "Q", "completion": "A"}\r\n\r\n{"prompt": "R", "completion": "B"}',
        '{\n "prompt": "Q",\n "completion": "A"\n}',
        '{"prompt": "Q", "completion": null}',
        '{"prompt": "Q", "completion": "A", "prompt": "R"}',
        '{"data": [{"text": "a"}]}',
        '{"image": "a.png", "caption": "A"}',
        '\ufeff{"text": "a"}',
        '[{"text": "a"}]',
    ],
)
def test_small_files_give_the_rows_that_they_would_alone(tmp_path, odd):
    for number, record in enumerate(RECORDS[:40]):
        write(tmp_path / f"{number:02}.json", odd if number == 20 else jsonl([record]))
    assert list(map(repr, all_rows(opened(tmp_path)))) == list(map(repr, read_rows(tmp_path)))


def test_any_process_can_key_cut_and_read_a_section_without_the_others(tmp_path, monkeypatch):
    for number, record in enumerate(RECORDS[:40]):
        write(tmp_path / "rows" / f"{number:02}.jsonl", jsonl([record] * (9000 if number == 20 else 1)))
    hashed, real = [], stamps._digest
    monkeypatch.setattr(stamps, "_digest", lambda file: hashed.append(file) or real(file))
    source, shards = opened(tmp_path / "rows"), []
    assert [file for section in source.sections() for file in section.files] == source.files
    for section in source.sections():
        assert not hashed
        worker = pickle.loads(pickle.dumps(source))
        shards += (own := worker.cut(section))
        assert list(worker.read(own[-1]))
        source.adopt(worker.digests(section))
        assert tuple(hashed) == section.files
        hashed.clear()
    assert (source.shards(), bool(source.key()), hashed) == (shards, True, [])
    assert source.identity() == opened(tmp_path / "rows").identity()


def test_an_empty_one_among_many_small_files_is_named(tmp_path):
    for number in range(40):
        write(tmp_path / f"{number:02}.txt", "" if number == 20 else "Words")
    with pytest.warns(UserWarning, match=r"no rows: .*20\.txt"):
        assert len(all_rows(opened(tmp_path))) == 39


def test_rows_that_name_images_get_smaller_shards(tmp_path):
    texts, captions = ([{key: f"{n}.png", "text": "Words"} for n in range(2000)] for key in ("other", "image"))
    file = write(tmp_path / "b.jsonl", jsonl(captions))
    assert len(keys(file, 16_000)) > 4 * len(keys(write(tmp_path / "a.jsonl", jsonl(texts)), 16_000))
    assert [row.line for row in all_rows(opened(file), 16_000)] == list(range(1, 2001))


def test_the_ending_under_any_compression_is_in_the_key(tmp_path):
    text, table = (opened(write(tmp_path / name, bz2.compress(b"text\na\n"))) for name in ("d.txt.bz2", "d.csv.bz2"))
    assert text.key() != table.key()
    assert text.identity() != table.identity()


def test_a_sources_default_name_is_its_files_or_its_folders():
    names = ["data/maths.jsonl.gz", "chats/*.json", "a.csv.bz2", "s3://bucket/web/part-{00..12}.tar"]
    assert [default_name(name) for name in names] == ["maths", "chats", "a", "web"]


def test_a_file_that_changes_after_it_was_keyed_is_named(tmp_path):
    source = opened(file := write(tmp_path / "a.jsonl", jsonl(RECORDS)))
    write(file, jsonl(RECORDS[:9]))
    with pytest.raises(ValueError, match="changed while it was being read"):
        list(source.shards())


def test_only_a_new_file_is_hashed_and_a_long_wait_is_announced(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(stamps, "_SETTLING_NS", -(10**9))
    monkeypatch.setattr(stamps, "_WORTH_A_BAR", 0)
    caplog.set_level(logging.INFO, "packplan")
    for name in ("b.jsonl", "a.jsonl"):
        write(tmp_path / name, jsonl(RECORDS))
        assert opened(tmp_path).identity() == opened(tmp_path).identity()
    assert [message.partition(" once")[0] for message in caplog.messages] == ["Reading b.jsonl", "Reading a.jsonl"]


def test_warnings_from_finding_the_files_are_handed_over(tmp_path):
    write(tmp_path / "a.jsonl", jsonl(RECORDS[:1]))
    write(tmp_path / "b.xlsx", "")
    assert "b.xlsx" in opened(tmp_path).warnings[0]


def test_a_list_may_hold_arrays_and_pictures_and_is_left_as_it_was():
    rows = [{"input_ids": np.array([1, 2])}, {"image": Image.new("RGB", (2, 2), "red"), "caption": "Red"}, None]
    tokens, caption, broken = all_rows(opened(rows))
    assert (list(tokens.fields["input_ids"]), colours(caption), broken.line) == ([1, 2], [(255, 0, 0)], 3)
    assert isinstance(rows[1]["image"], Image.Image)


def test_a_dataset_is_read_as_it_shows_itself_whatever_holds_it():
    whole = datasets.Dataset.from_list(RECORDS[:300])
    picked = whole.select(range(299, 0, -2)).with_format("numpy")
    assert [row.fields for row in all_rows(opened(picked))] == RECORDS[299:0:-2]
    assert opened(picked).identity() == opened(datasets.Dataset.from_list(RECORDS[299:0:-2])).identity()
    joined = datasets.concatenate_datasets([whole.select(range(77)), whole.select(range(77, 300))])
    assert opened(joined).identity() == opened(whole).identity()
    pictures = datasets.Dataset.from_dict({"image": [Image.new("RGB", (2, 2), "red")], "text": ["Red"]})
    (row,) = all_rows(opened(pictures))
    assert (answer(row), colours(row)) == ("Red", [(255, 0, 0)])


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda rows: datasets.DatasetDict(train=rows), r"dataset\['train'\]"),
        (lambda rows: rows.to_iterable_dataset(), "without `streaming`"),
        (lambda rows: rows.with_transform(lambda batch: batch), "has a transform"),
        (lambda rows: rows.select([]), "has no rows"),
    ],
)
def test_what_cannot_be_planned_is_refused(make, reason):
    with pytest.raises(ValueError, match=reason):
        all_rows(opened(make(datasets.Dataset.from_list(RECORDS[:3]))))


def test_a_class_label_is_learnt_by_its_name_and_otherwise_stays_a_number(tmp_path):
    label = datasets.ClassLabel(names=["no", "yes"])
    features = datasets.Features(question=datasets.Value("string"), answer=label, label=label)
    rows = datasets.Dataset.from_dict({"question": ["A?", "B?"], "answer": [1, -1], "label": [0, 0]}, features)
    rows.to_parquet(tmp_path / "a.parquet")
    for given in (rows, tmp_path / "a.parquet"):
        row, unlabelled = all_rows(opened(given))
        assert (row.fields["completion"], row.fields["meta"]) == ("yes", {"label": 0})
        assert "missing or null" in unlabelled.reason


def test_whole_tool_arguments_stay_whole_in_a_column_of_floats(tmp_path):
    def record(number):
        call = {"type": "function", "function": {"name": "f", "arguments": {"n": number}}}
        return {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "tool_calls": [call]}]}

    rows = all_rows(opened(as_parquet(tmp_path, [record(3), record(0.5)])))
    calls = [row.fields["messages"][1]["tool_calls"][0] for row in rows]
    assert [repr(call["function"]["arguments"]["n"]) for call in calls] == ["3", "0.5"]
