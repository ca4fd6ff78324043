import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packing.prepare.readers.source import MAX_ROW_BYTES
from tests.prepare.readers.helpers import fields, jsonl, outline, read, write

A, B = {"text": 'é "]}\\'}, {"text": "b\u2028c"}
ONE, TWO = json.dumps(A), json.dumps(B, ensure_ascii=False)


@pytest.mark.parametrize("shard_bytes", [1, 1000])
@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (f"{ONE}\n{TWO}", [1, 2]),
        (f"\ufeff\r\n{ONE}\r\n \r\n{TWO}\r\n\r\n", [2, 4]),
        (f"{ONE}\r{TWO}\r", [1, 2]),
        (f"\ufeff{ONE}\n\ufeff{TWO}\n", [1, 2]),
        (f"{ONE},\n{TWO},\n", [1, 2]),
        (f"{ONE}{TWO}\n", [1, 1]),
        (f"[{ONE}, {TWO}]", [1, 2]),
        (f"\n[\r\n{ONE},\r\n\r\n{TWO},\r\n]\r\n", [3, 5]),
        (f"[{ONE}]\n[{TWO}]\n", [1, 2]),
        (json.dumps([A, B], indent=2), [2, 5]),
        (json.dumps(A, indent=2) + "\n" + json.dumps(B, indent=2), [1, 4]),
        (json.dumps({"version": 1, "data": [A, B], "count": 2}, indent=1), [4, 7]),
        (json.dumps([A["text"], B["text"]]), [1, 2]),
    ],
)
def test_every_layout_of_json_gives_the_same_rows_and_true_lines(tmp_path, content, lines, shard_bytes):
    assert outline(read(write(tmp_path / "a.json", content), shard_bytes)) == list(zip(lines, [A, B], strict=True))


@settings(max_examples=40)
@given(texts=st.lists(st.text(), min_size=1, max_size=8), size=st.integers(1, 80), array=st.booleans())
def test_any_text_comes_back_whole_at_any_shard_size(tmp_path, texts, size, array):
    records = [{"text": text} for text in texts]
    content = json.dumps(records, indent=1, ensure_ascii=False) if array else jsonl(records)
    assert fields(write(tmp_path / "a.json", content), shard_bytes=size) == records


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b"# a note", "not valid JSON"),
        (b"null", "must be a JSON object"),
        (b'{"text": null}', "missing or null"),
        (b'{"text": NaN}', "missing or null"),
        (b'{"other": 1}', "no known format"),
        (b'{"text": "a", "text": "b"}', "there twice"),
        (b'{"text": "\\ud83d"}', "half of a character"),
        (b'{"text": "caf\xe9"}', "not valid UTF-8.*encoding: cp1252"),
        (b'{"text": "a", "x": %b}' % (b"[" * 64 + b"]" * 64), "64 levels"),
        pytest.param(b"[" * 100_000, "64 levels", id="very deep"),
    ],
)
def test_a_broken_line_breaks_only_itself(tmp_path, line, reason):
    rows = read(write(tmp_path / "a.jsonl", b"%b\n%b\n%b\n" % (ONE.encode(), line, TWO.encode())))
    assert outline(rows) == [(1, A), (2, None), (3, B)]
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 2: .*{reason}"):
        raise rows[1]


def test_a_broken_first_line_does_not_change_the_layout(tmp_path):
    assert outline(read(write(tmp_path / "a.jsonl", f'{{"text": "cut\n{ONE}\n'))) == [(1, None), (2, A)]


def test_bad_syntax_in_an_array_breaks_one_row_while_its_brackets_close(tmp_path):
    file = write(tmp_path / "a.json", f'[\n{ONE},\n{{"text" "a"}},\n{TWO}\n]')
    assert outline(read(file)) == [(2, A), (3, None), (4, B)]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (f"[\n{ONE},\n{TWO}", "line 3: .*cut short"),
        (f'[\n{ONE},\n{{"text": "a', "line 3: .*does not close"),
        (f'{{"train": [{ONE}],\n "test": [{TWO}]}}', "more data follows"),
        ("[]", "has no rows"),
        ("\n \n", "has no rows"),
        ("not json\n" * 200, "line 1: .*not valid JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_whose_rows_cannot_be_found_is_refused_whole(tmp_path, content, reason):
    with pytest.raises(ValueError, match=reason):
        read(write(tmp_path / "a.json", content))


def test_rows_up_to_the_size_limit_are_read_and_larger_ones_are_refused(tmp_path):
    large = {"text": "x" * (3 << 20)}
    file = write(tmp_path / "a.jsonl", f'{json.dumps(large)}\n"{"x" * (MAX_ROW_BYTES + (9 << 20))}"\r\n{TWO}\n')
    rows = read(file)
    assert outline(rows) == [(1, large), (2, None), (3, B)]
    assert "larger than 64 MiB" in rows[1].reason
    assert fields(write(tmp_path / "b.json", json.dumps([A, large, B]))) == [A, large, B]


def test_a_row_with_a_list_of_examples_is_not_taken_for_a_wrapper(tmp_path):
    file = write(tmp_path / "a.json", json.dumps({"text": "T", "examples": [A]}, indent=1))
    assert [row["text"] for row in fields(file)] == ["T"]


def test_numbers_are_read_exactly(tmp_path):
    file = write(tmp_path / "a.jsonl", f'{{"text": "a", "id": {10**30}, "score": 1.0, "gap": NaN}}')
    assert repr(fields(file)[0]["meta"]) == repr({"id": 10**30, "score": 1.0})


TURNS = [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "saved",
    [
        TURNS,
        {"data": TURNS},
        [{"type": kind, "content": text} for kind, text in zip(("system", "human", "ai"), "SQA", strict=True)],
        [{"from": kind, "value": text} for kind, text in zip(("system", "human", "gpt"), "SQA", strict=True)],
    ],
)
def test_a_list_of_turns_is_one_chat(tmp_path, saved, indent):
    assert fields(write(tmp_path / "a.json", json.dumps(saved, indent=indent)), shard_bytes=9) == [{"messages": TURNS}]


def test_a_list_that_only_resembles_one_chat_is_not_read_as_one(tmp_path):
    letters = [{"from": name, "text": "T"} for name in ("Ann", "Bob")]
    assert len(fields(write(tmp_path / "a.json", json.dumps(letters, indent=1)))) == 2
    turns = [turn | {"conversation_id": number} for number in range(2) for turn in TURNS]
    with pytest.raises(ValueError, match="several chats"):
        fields(write(tmp_path / "b.json", json.dumps(turns, indent=1)))
