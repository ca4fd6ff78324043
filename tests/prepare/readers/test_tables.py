import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.prepare.readers.helpers import fields, outline, read, write

ROWS = [{"prompt": "Is it, or not?", "completion": 'A "b"\nc'}, {"prompt": "What is 2+2?", "completion": "4"}]
BODY = '"Is it, or not?"{0}"A ""b""\nc"\nWhat is 2+2?{0}4\n'
CLEAN = "question,answer\n" + BODY.format(",")
POSITIONS = {"prompt": 0, "completion": 1}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        "\n \n" + CLEAN + ",\n\n",
        pytest.param("\n,\n" * 300 + CLEAN, id="many blank rows"),
        " Question ;ANSWER\n" + BODY.format(";"),
        "question\tanswer\n" + BODY.format("\t"),
        "question, answer\n" + BODY.format(", "),
        "sep=|\nquestion|answer\n" + BODY.format("|"),
        CLEAN.replace("answer\n", "answer,\n").replace("4\n", "4,,\n"),
        CLEAN.replace("What", '\ufeff"question","answer"\nWhat'),
        CLEAN.replace('"Is', '\ufeff"Is'),
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    assert fields(write(tmp_path / "a.csv", content), shard_bytes=8) == ROWS


@settings(max_examples=60)
@given(
    cells=st.lists(st.tuples(*[st.text('a ,;\t"\né', min_size=1)] * 2), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t"),
    size=st.integers(1, 60),
)
def test_whatever_the_csv_module_writes_comes_back(tmp_path, cells, delimiter, size):
    rows = [row for row in cells if "".join(row).strip()] or [("a", "b")]
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([("prompt", "completion"), *rows])
    found = fields(write(tmp_path / "a.csv", out.getvalue()), shard_bytes=size, format="tsv")
    assert [(row["prompt"], row["completion"]) for row in found] == rows


@pytest.mark.parametrize("title", ["Maths problems\n", "Text\n\n", "Maths,\n,2024\n\n", "# a note\n"])
def test_a_title_is_left_out_and_said_to_be(tmp_path, title):
    file, line = write(tmp_path / "a.csv", title + CLEAN), title.count("\n") + 1
    with pytest.warns(UserWarning, match=f"header is on line {line}"):
        assert fields(file) == ROWS
    assert outline(read(file, header=line)) == [(line + 1, ROWS[0]), (line + 3, ROWS[1])]


@pytest.mark.parametrize("content", ["What is 1+1?,2\n" + CLEAN, "A first document.\ntext\nAnother.\n"])
def test_rows_above_a_header_are_not_taken_for_a_title(tmp_path, content):
    with pytest.raises(ValueError, match=r"line 2 looks like the header.*`header: 2`"):
        read(write(tmp_path / "a.csv", content))


def test_a_cell_that_is_a_known_word_does_not_make_its_row_a_header(tmp_path):
    file = write(tmp_path / "a.tsv", "What do you read?\tbooks\n\nWhat is in a book?\ttext\n")
    assert [row["completion"] for row in fields(file, columns=POSITIONS)] == ["books", "text"]


def test_two_columns_without_a_header_need_their_positions(tmp_path):
    file = write(tmp_path / "a.tsv", BODY.format("\t"))
    with pytest.raises(ValueError, match=r"no header.*prompt: 0, completion: 1"):
        read(file)
    assert fields(file, columns=POSITIONS) == ROWS


@pytest.mark.parametrize(
    ("content", "options", "reason"),
    [
        ("1,Some text.\n2,More text.\n", {}, "no header that names its 2 column"),
        ("Why is it?,So.,3\n", {}, "no header that names its 3 column"),
        ("src,tgt\n" + BODY.format(","), {}, "'src', 'tgt'.*fit no known format"),
        ("src,tgt\n" + BODY.format(","), {"columns": POSITIONS}, "may be a header or a row"),
        ("body\nSome text.\n", {"columns": {"text": "bdoy"}}, "Did you mean 'body'"),
        ("Yes, it is.;No, not so.\n" * 2, {"columns": POSITIONS}, "set `delimiter`"),
        ("text,text\na,b\n", {}, "same name"),
        ("question,answer\n", {}, "has no rows"),
        (CLEAN, {"header": 9}, "fewer lines"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(tmp_path, content, options, reason):
    with pytest.raises(ValueError, match=reason):
        read(write(tmp_path / "a.csv", content), **options)


def test_options_settle_an_ambiguous_table(tmp_path):
    file = write(tmp_path / "a.csv", "src:tgt\n" + BODY.format(":"))
    assert fields(file, delimiter=":", header=True, columns=POSITIONS) == ROWS
    assert fields(file, delimiter=":", columns={"prompt": "SRC", "completion": "tgt"}) == ROWS
    assert len(fields(file, delimiter=":", header=False, columns=POSITIONS)) == 3


@pytest.mark.parametrize("shard_bytes", [1, 1000])
@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("only one", "1 cell(s) but the table has 2"),
        ('a,"b\nc,d",e', "3 cell(s)"),
        ('a,"never closed', "closing quote"),
        ('"a" b,c', "closing quote"),
    ],
)
def test_a_broken_row_does_not_take_its_neighbours_with_it(tmp_path, row, reason, shard_bytes):
    rows = read(write(tmp_path / "a.csv", f"question,answer\n{row}\n" + BODY.format(",")), shard_bytes)
    after = 3 + row.count("\n")
    assert outline(rows) == [(2, None), (after, ROWS[0]), (after + 2, ROWS[1])]
    assert reason in rows[0].reason


def test_quotes_that_enclose_nothing_are_characters_in_tsv(tmp_path):
    file = write(tmp_path / "a.tsv", 'question\tanswer\n"Hi," he said\t5" nails\n"open\tb\n')
    assert [(row["prompt"], row["completion"]) for row in fields(file)] == [
        ('"Hi," he said', '5" nails'),
        ('"open', "b"),
    ]


def test_stray_quotes_never_join_two_tsv_rows_quietly(tmp_path):
    file = write(tmp_path / "a.tsv", 'question\tanswer\n"a\tb\nc"\td\n')
    assert "plain_tsv" in read(file)[0].reason
    assert [row["prompt"] for row in fields(file, format="plain_tsv")] == ['"a', 'c"']
    assert [row["prompt"] for row in fields(file, format="tsv")] == ["a\tb\nc"]


def test_a_cell_may_be_larger_than_what_planning_reads_at_once(tmp_path):
    long = "a,b\n" * (1 << 19)
    rows = fields(write(tmp_path / "a.csv", f'text\n"{long}"\nend\n'), shard_bytes=10)
    assert rows == [{"text": long}, {"text": "end"}]


def test_commas_below_a_lone_header_are_text_on_request(tmp_path):
    file = write(tmp_path / "a.csv", "text\na\nb, c\n")
    assert "`delimiter: tab`" in read(file)[1].reason
    assert fields(file, delimiter="tab") == [{"text": "a"}, {"text": "b, c"}]


def test_a_title_above_an_unknown_header_is_not_learnt(tmp_path):
    file = write(tmp_path / "a.csv", "Our problems (2024).,\nsrc,tgt\n" + BODY.format(","))
    with pytest.raises(ValueError, match="may be a title"):
        read(file, columns=POSITIONS)
    assert fields(file, columns=POSITIONS, header=2) == ROWS
