import re

import pytest

from tests.prepare.readers.helpers import fields, jsonl, read, write

ANSWERS = [("Seven.", "Eight."), ("Five.", "Nine.")]
RIGHT = [["Seven.", "Eight."], ["Nine.", "Five."]]


def saved(tmp_path, names, verdicts):
    pairs = zip(ANSWERS, verdicts, strict=True)
    records = [{"prompt": "Which?", **dict(zip(names, both, strict=True)), **verdict} for both, verdict in pairs]
    return write(tmp_path / "a.jsonl", jsonl(records))


def ordered(file, **options):
    return [[side["completion"] for side in row["sequences"]] for row in fields(file, task="preference", **options)]


@pytest.mark.parametrize(
    ("names", "column", "values"),
    [
        (("response_0", "response_1"), "better_response_id", (0, 1)),
        (("response_0", "response_1"), "choice", ("0", "1")),
        (("answer_0", "answer_1"), "chosen", (0, 1)),
        (("response_a", "response_b"), "winner", ("model_a", "model_b")),
        (("Answer A", "Answer B"), "label", ("A", "B")),
        (("output_1", "output_2"), "preferred", (1, 2)),
        (("response1", "response2"), "preference", ("response1", "response2")),
    ],
)
def test_a_column_that_names_the_winner_orders_the_pair(tmp_path, names, column, values):
    file = saved(tmp_path, names, [{column: value} for value in values])
    lines = [("prompt", *names, column), *(("Which?", *both, v) for both, v in zip(ANSWERS, values, strict=True))]
    table = write(tmp_path / "a.csv", "".join(",".join(map(str, line)) + "\n" for line in lines))
    assert ordered(file) == ordered(table) == RIGHT
    with pytest.raises(ValueError, match="set `task: preference`"):
        read(file)
    with pytest.raises(ValueError, match="out of `columns`"):
        ordered(file, columns=dict(zip(("chosen", "rejected"), names, strict=True)))


def test_a_tie_is_no_pair(tmp_path):
    file = saved(tmp_path, ("response_a", "response_b"), [{"winner": "model_b"}, {"winner": "tie (bothbad)"}])
    pair, tie = read(file, task="preference")
    assert (pair.contents[0]["completion"], "neither answer" in tie.reason) == ("Eight.", True)


@pytest.mark.parametrize("columns", [False, True])
@pytest.mark.parametrize(
    ("names", "verdicts"),
    [
        (("human_ref_A", "human_ref_B"), [{"labels": 1}, {"labels": 0}]),
        (("response_0", "response_1"), [{"label": 1}, {"label": 0}]),
        (("left", "right"), [{"winner": 1}, {"winner": 2}]),
        (("output_1", "output_2"), [{"winner": 1}, {"winner": 0}]),
        (("response_a", "response_b"), [{"score_a": 3, "score_b": 1}, {"score_a": 2, "score_b": 5}]),
    ],
)
def test_an_unclear_verdict_gets_advice_that_works(tmp_path, monkeypatch, names, verdicts, columns):
    file = saved(tmp_path, names, verdicts)
    with pytest.raises(ValueError, match=next(iter(verdicts[0]))) as caught:
        ordered(file, columns=dict(zip(("chosen", "rejected"), names, strict=True)) if columns else None)
    write(tmp_path / "my_rows.py", re.search("`(def pair.*?)`", str(caught.value))[1].replace("VALUE", "1"))
    monkeypatch.chdir(tmp_path)
    assert ordered(file, convert="my_rows.pair") == RIGHT
