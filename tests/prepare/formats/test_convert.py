import enum
import importlib
import json
import pickle
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from packing.prepare import SourceOptions, prepare_source
from packing.prepare.formats import hashing
from packing.prepare.formats.hashing import row_hashes
from packing.prepare.readers import ReadOptions, read_rows
from tests.prepare.readers.helpers import jsonl, write
from tests.prepare.support import chat, write_rows

WORDS = "def words(row):\n    return [{'text': word} for word in row['line'].split()]\n"


def by_word(record):
    row = {}
    for word in record["line"].split():
        row |= {"text": word, "split_by": record.get("group")}
        yield row


def built(folder, code, lines, **options):
    write(folder / "mine.py", code)
    file = write_rows(folder / "a.jsonl", [{"line": line} for line in lines])
    options = SourceOptions(convert="mine.words", ops_folder=str(folder), **options)
    return prepare_source(file, options, num_workers=1)


def texts(store):
    return [store.decode(store.tokens(n)[0][:-1]) for n in range(len(store))]


def test_rows_keep_their_records_line_and_are_counted_before_the_operators(tmp_path):
    store = built(tmp_path, WORDS, ["a b c", "", "d a"], ops=["document_deduplicator"])
    assert texts(store) == ["a", "b", "c", "d"]
    assert [store.origin(n)[1] for n in range(4)] == [1, 1, 1, 3]
    converted, deduplicated = store.ops_report["steps"]
    assert (converted["rows_in"], converted["rows_out"], converted["without_rows"]) == (3, 5, 1)
    assert [each["line"] for each in converted["examples"]] == [2]
    assert (deduplicated["rows_in"], deduplicated["rows_out"]) == (5, 4)
    hashes = store.column("row_hash").tolist()
    assert hashes[0] == hashes[1] == hashes[2] != hashes[3]


def test_editing_the_function_builds_the_store_anew(tmp_path):
    before = built(tmp_path, WORDS, ["a b"])
    after = built(tmp_path, WORDS.replace("word}", "word * 2}"), ["a b"])
    assert (texts(before), texts(after)) == (["a", "b"], ["aa", "bb"])
    assert before.fingerprint != after.fingerprint


def test_another_process_loads_the_same_function_or_says_that_it_changed(tmp_path):
    write(tmp_path / "mine.py", WORDS)
    sent = pickle.dumps(SourceOptions(convert="mine.words", ops_folder=str(tmp_path)))
    assert pickle.loads(sent).convert.rows({"line": "a"}, "a.jsonl", 1) == [{"text": "a"}]
    write(tmp_path / "mine.py", WORDS + "# edited\n")
    with pytest.raises(ValueError, match="changed during the build"):
        pickle.loads(sent)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            "{'text': 'T'} if row['line'] == 'a' else 1 / 0",
            r"a\.jsonl, line 2: convert function mine\.words failed: Zero",
        ),
        ("7", "it returned 7"),
        ("'Question', 'Answer'", "it returned .*return a dictionary"),
        ("[{'role': 'user', 'content': 'Q'}]", "it returned .*'messages'"),
        ("None", "returned no row for any record"),
    ],
)
def test_a_function_that_fails_stops_the_build_even_where_rows_are_skipped(tmp_path, body, reason):
    with pytest.raises(ValueError, match=reason):
        built(tmp_path, f"def words(row):\n    return {body}\n", ["a", "b"], on_error="skip")


def test_a_broken_row_among_those_made_is_broken_alone(tmp_path):
    store = built(tmp_path, "def words(row):\n    return [{'text': 5}, {'text': 'T'}]\n", ["a"], on_error="skip")
    assert texts(store) == ["T"]
    assert "in row 1 that mine.words made of it" in next(store.skipped_rows()).reason


@pytest.mark.parametrize(
    ("given", "reason"),
    [("words", "module.function"), ("nowhere.f", "imported"), ("json.lods", "'loads'"), (lambda row: row, "top of")],
)
def test_a_function_that_cannot_be_loaded_is_refused(given, reason):
    with pytest.raises(ValueError, match=reason):
        ReadOptions(convert=given)


def test_a_table_with_unknown_names_reaches_the_function(tmp_path):
    rows = list(read_rows(write(tmp_path / "a.csv", "line,group\na b,1\nc,1\n,2\nd,2\n"), ReadOptions(convert=by_word)))
    assert [(row.line, row.fields["text"]) for row in rows] == [(2, "a"), (2, "b"), (3, "c"), (5, "d")]
    assert len(set(row_hashes(rows[:3]))) == 1 != len(set(row_hashes(rows)))


def hashes(file):
    return row_hashes(read_rows(file)).tolist()


def test_a_rows_hash_never_changes(tmp_path):
    calling = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": 1}}]}
    records = [{"text": "é"}, chat("Q", "A"), {"input_ids": [1, 2]}, {"image": "a.png", "caption": "C"}, [calling]]
    pinned = [0x080BF50EDD5BE494, 0x141BFCB3F20ABED2, 0x124B1ECA3760CB77, 0x837A501C47109ECA, 0x7785B2A61B816020]
    assert hashes(write(tmp_path / "a.jsonl", jsonl(records))) == pinned


def test_a_rows_hash_is_of_its_content_wherever_and_however_it_is_stored(tmp_path):
    records = [{"question": "Q", "answer": "7", "image": image} for image in (None, "x/a.png", "y/a.png")]
    found = hashes(write(tmp_path / "a.jsonl", jsonl(records)))
    assert len(set(found)) == 3
    assert hashes(write(tmp_path / "moved/a.csv", "id,prompt,completion,image\n1,Q,7,\n2,Q,7,x/a.png\n")) == found[:2]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    assert hashes(tmp_path / "a.parquet") == found
    assert hashes(write(tmp_path / "b.json", json.dumps([chat("Q", "7")]))) == found[:1]


def test_editing_a_module_that_the_function_imports_builds_the_store_anew(tmp_path):
    code = "from wording.marks import MARK\n\ndef words(row):\n    return MARK + row['line']\n"
    write(tmp_path / "wording" / "marks.py", "from .inner import MARK\n")
    for mark in ("!", "??"):
        write(tmp_path / "wording" / "inner.py", f"MARK = {mark!r}\n")
        assert texts(built(tmp_path, code, ["a"])) == [f"{mark}a"]


def test_code_that_was_edited_but_not_reloaded_is_not_cached_as_the_new(tmp_path, monkeypatch):
    def made():
        return texts(prepare_source(rows, SourceOptions(convert=module.words), num_workers=1))

    rows = write_rows(tmp_path / "rows.jsonl", [{"line": "a b"}])
    write(tmp_path / "site" / "installed_rows.py", WORDS)
    monkeypatch.syspath_prepend(tmp_path / "site")
    module = importlib.import_module("installed_rows")
    assert made() == ["a", "b"]
    write(tmp_path / "site" / "installed_rows.py", WORDS.replace(": word", ": word.upper()"))
    assert made() == ["a", "b"]
    importlib.reload(module)
    assert made() == ["A", "B"]


def test_the_quick_spelling_of_a_hash_is_the_defined_one():
    values = [1e-7, 1e-5, 1e16, 2.0, 0.25, 2**70, None, b"x", '\x7f\x1f\u2028é"\\/', datetime(2020, 1, 2), True]
    for value in ({"é": [value], "z": 1, "😀": 2, "\uffff": 3} for value in values):
        assert hashing._canonical(value) == hashing._encode(hashing._as_any_file_has_it(value))


def test_rows_from_python_may_hold_enums_and_missing_values(tmp_path):
    answer = enum.Enum("Answer", {"YES": "Yes"}, type=str).YES
    row = {"prompt": "Q", "completion": answer, "system": float("nan")}
    assert texts(prepare_source([row], num_workers=1)) == texts(prepare_source([{"prompt": "Q", "completion": "Yes"}]))
