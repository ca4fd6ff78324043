import pytest

from tests.prepare.readers.helpers import fields, jsonl, outline, read, write

PAIR = {"prompt": "Q", "completion": "A"}
TURNS = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]


@pytest.mark.parametrize(
    "names",
    ["prompt completion", "question answer", "instruction output", "input output", "query response", "Question ANSWER"],
)
def test_pairs_are_recognised_under_their_usual_names(recognise, names):
    assert recognise(dict(zip(names.split(), "QA", strict=True))) == PAIR


def test_other_columns_are_kept_as_meta_without_nulls(recognise):
    assert recognise({"id": 7, "text": "T", "url": None}) == {"text": "T", "meta": {"id": 7}}


def test_a_number_is_an_answer_but_not_a_document(recognise):
    assert recognise({"question": "Q", "answer": 18})["completion"] == "18"
    with pytest.raises(ValueError, match="line 1: text is 18; it must be a string"):
        recognise({"text": 18})


@pytest.mark.parametrize(("given", "prompt"), [("I", "Q\n\nI"), ("", "Q"), (None, "Q")])
def test_alpacas_input_joins_the_instruction(recognise, given, prompt):
    assert recognise({"instruction": "Q", "input": given, "output": "A"}) == {"prompt": prompt, "completion": "A"}


def test_input_survives_naming_the_other_columns_and_goes_only_on_request(recognise):
    record = {"q": "Q", "input": "I", "a": "A"}
    assert recognise(record, columns={"prompt": "q", "completion": "a"})["prompt"] == "Q\n\nI"
    assert recognise({**PAIR, "input": "I"}, columns={"input": None}) == {**PAIR, "meta": {"input": "I"}}


def test_system_and_history_become_turns(recognise):
    row = recognise({"instruction": "Q", "output": "A", "system": "S", "history": [["Q", "A"]]})
    assert row == {"messages": [{"role": "system", "content": "S"}, *TURNS, *TURNS]}
    assert recognise({"instruction": "Q", "output": "A", "system": "", "history": []}) == PAIR


def test_a_table_of_several_formats_reads_each_row_in_its_own(tmp_path):
    blank = dict.fromkeys(["text", "prompt", "completion", "messages"])
    records = [{**blank, "text": "T"}, {**blank, **PAIR}, {**blank, "messages": TURNS}]
    assert fields(write(tmp_path / "a.jsonl", jsonl(records))) == [{"text": "T"}, PAIR, {"messages": TURNS}]


@pytest.mark.parametrize("lost", [{"output": None}, {}])
def test_a_pair_that_lost_its_answer_does_not_pass_as_text(tmp_path, lost):
    records = [{"instruction": "Q", "output": "A", "text": "QA"}, {"instruction": "Q", **lost, "text": "Q"}]
    rows = read(write(tmp_path / "a.jsonl", jsonl(records)))
    assert outline(rows)[1] == (2, None)
    assert "output" in rows[1].reason


def test_text_that_a_question_needs_may_be_left_out_by_naming_the_columns(recognise):
    with pytest.raises(ValueError, match="'choices' is not read"):
        recognise(PAIR | {"choices": ["x", "y"]})
    assert recognise(PAIR | {"choices": ["x", "y"]}, columns={"prompt": "prompt"})["prompt"] == "Q"


def test_reasoning_that_is_left_out_is_noted_however_late(recognise):
    assert "'Complex_CoT'" in recognise(*[PAIR] * 150, PAIR | {"Complex_CoT": "R"})["notes"][0]


def test_a_row_about_a_video_that_is_not_read_is_refused(recognise):
    with pytest.raises(ValueError, match=r"'clip' is not read.*videos: clip"):
        recognise({"messages": TURNS, "clip": "a.mp4"})


def test_unknown_columns_stop_the_file_and_are_listed(tmp_path):
    with pytest.raises(ValueError, match=r"\('left', 'right'\) fit no known format.*`columns"):
        read(write(tmp_path / "a.jsonl", jsonl([{"left": "a", "right": "b"}])))


def test_a_mistyped_column_gets_the_nearest_name(recognise):
    with pytest.raises(ValueError, match="Did you mean 'body'"):
        recognise({"body": "T"}, columns={"text": "bdoy"})
    with pytest.raises(ValueError, match="Did you mean 'rules'"):
        recognise({**PAIR, "rules": "S"}, columns={"system": "rulse"})
    with pytest.warns(UserWarning, match="the first rows have only"):
        assert "messages" in recognise(*[PAIR] * 100, {**PAIR, "rules": "S"}, columns={"system": "rules"})


def test_positions_count_in_the_first_row_whatever_the_order_of_later_keys(recognise):
    assert recognise({"a": "x", "b": "y"}, {"b": "A", "a": "Q"}, columns={"prompt": 0, "completion": 1}) == PAIR
    assert recognise(["x", "y"], ["Q", "A"], columns={"prompt": 0, "completion": 1}) == PAIR
    with pytest.raises(ValueError, match="position 2, but there are 2"):
        recognise({"a": "x", "b": "y"}, columns={"text": 2})


def test_dots_reach_into_a_column(recognise):
    row = recognise({"question": "Q", "answers": {"text": ["A", "B"]}}, columns={"completion": "answers.text.0"})
    assert (row["prompt"], row["completion"]) == ("Q", "A")


def test_two_spellings_of_one_name_are_ambiguous(recognise):
    with pytest.raises(ValueError, match="have the same name"):
        recognise({"text": "a", "Text": "b"})
    assert recognise({"text": "a", "Text": "b"}, columns={"text": "Text"})["text"] == "b"


def test_preference_data_is_told_how_to_be_read(recognise):
    record = {"question": "Q", "chosen": "A", "rejected": "B"}
    with pytest.raises(ValueError, match="completion: chosen"):
        recognise(record)
    assert recognise(record, columns={"completion": "chosen"})["completion"] == "A"
