import json
import os

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from tests.prepare.readers.helpers import fields, outline, plan_shards, read, read_shard, write

RECORDS = [{"text": f"row {number}"} for number in range(1000)]


def write_stream(table, file):
    with pa.ipc.new_stream(str(file), table.schema) as writer:
        writer.write_table(table, max_chunksize=300)


def parquet(tmp_path, table):
    pq.write_table(pa.Table.from_pylist(table) if isinstance(table, list) else table, tmp_path / "a.parquet")
    return tmp_path / "a.parquet"


@pytest.mark.parametrize(
    "save",
    [
        pq.write_table,
        lambda table, file: pq.write_table(table, file, row_group_size=7),
        lambda table, file: pq.write_table(table, file, row_group_size=400),
        pyarrow.feather.write_feather,
        write_stream,
    ],
)
def test_a_file_spreads_over_shards_whatever_its_row_groups(tmp_path, save):
    file = tmp_path / "data"
    save(pa.Table.from_pylist(RECORDS), file)
    assert len(list(plan_shards(file, shard_bytes=1000))) > 5
    assert outline(read(file, 1000)) == list(enumerate(RECORDS, 1))


def test_a_struct_does_not_lend_its_keys_to_rows_that_lack_them(tmp_path):
    def record(name):
        call = {"type": "function", "function": {"name": name, "arguments": {name: 1}}}
        turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        return {"messages": turns, "tools": [{"function": {"name": name, "parameters": {name: {"type": "number"}}}}]}

    records = [record("x"), record("y")]
    assert fields(parquet(tmp_path, records)) == records


@pytest.mark.skipif(not hasattr(pa, "json_"), reason="this pyarrow has no JSON type")
def test_json_columns_are_parsed(tmp_path):
    column = pa.array([json.dumps('say "hi"')], pa.json_())
    assert fields(parquet(tmp_path, pa.table({"text": column}))) == [{"text": 'say "hi"'}]


def test_an_image_struct_gives_its_bytes_or_else_its_path(tmp_path):
    images = [{"bytes": b"PNG", "path": "gone.png"}, {"bytes": None, "path": "b.png"}]
    rows = fields(parquet(tmp_path, [{"image": image, "text": "C"} for image in images]))
    assert [row["images"] for row in rows] == [[b"PNG"], [str(tmp_path / "b.png")]]


def test_a_broken_row_is_named_by_its_number(tmp_path):
    column = pa.array([b"a", None, b"\xff", b"d"]).view(pa.string())
    rows = read(parquet(tmp_path, pa.table({"text": column})))
    assert outline(rows) == [(1, {"text": "a"}), (2, None), (3, None), (4, {"text": "d"})]


def test_a_cut_file_is_named(tmp_path):
    file = parquet(tmp_path, RECORDS)
    with pytest.raises(ValueError, match=r"a\.parquet is cut short"):
        read(write(file, file.read_bytes()[:-20]))


def test_an_arrow_file_that_is_cut_while_it_is_read_gives_an_error(tmp_path):
    file = tmp_path / "rows.arrow"
    table = pa.Table.from_pylist([{"text": f"{number:0>100}"} for number in range(4000)])
    pyarrow.feather.write_feather(table, file, compression="uncompressed", chunksize=1000)
    first, *_, last = plan_shards(file, shard_bytes=100_000)
    rows = read_shard(first)
    os.truncate(file, 100)
    assert [row.line for row in rows] == list(range(1, first.stop + 1))
    with pytest.raises(ValueError, match=r"rows\.arrow is cut short"):
        list(read_shard(last))
