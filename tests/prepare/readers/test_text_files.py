import pytest

from tests.prepare.readers.helpers import fields, read, write

TEXT = "One, two\n  three\n \n\nfour\n"


@pytest.mark.parametrize("shard_bytes", [1, 7, 1000])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("unit", "rows"),
    [
        (None, [(1, "One, two"), (2, "  three"), (5, "four")]),
        ("paragraphs", [(1, "One, two\n  three"), (5, "four")]),
        ("document", [(1, TEXT)]),
    ],
)
def test_text_splits_alike_for_any_line_end_and_shard_size(tmp_path, unit, rows, line_end, shard_bytes):
    found = read(write(tmp_path / "a.txt", TEXT.replace("\n", line_end)), shard_bytes, format=unit)
    assert [(row.line, row.fields["text"]) for row in found] == rows


@pytest.mark.parametrize("content", ['{"question": "Q", "answer": "A"}\n', "question\tanswer\nQ\tA\n"])
def test_structured_data_named_txt_is_not_learnt_as_prose(tmp_path, content):
    file = write(tmp_path / "a.txt", content)
    assert fields(file) == [{"prompt": "Q", "completion": "A"}]
    assert fields(file, format="lines") == [{"text": line} for line in content.splitlines()]
