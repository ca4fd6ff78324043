import json

import pytest

USER, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": 1, "y": None}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"default": None}}}]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [USER, ANSWER]},
        [USER, ANSWER],
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"Messages": [{"Role": "User ", "Content": "Q"}, {**ANSWER, "name": None, "tool_calls": []}], "tools": []},
        {"messages": json.dumps([USER, ANSWER])},
        {"messages": repr([USER, ANSWER])},
        {"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}},
        {"messages": [USER, {"role": "assistant", "content": [{"type": "text", "text": "A", "image": None}]}]},
        {"prompt": [USER], "completion": [ANSWER]},
        {"prompt": json.dumps([USER]), "completion": repr([ANSWER])},
        {"prompt": [USER], "completion": ANSWER},
        {"prompt": "Q", "completion": [USER, ANSWER]},
        {"prompt": "Q", "completion": json.dumps([USER, ANSWER])},
        {"prompt": [USER], "completion": [USER, ANSWER]},
        {"messages": ["Q", "A"]},
        {"messages": [json.dumps(USER), json.dumps(ANSWER)]},
        {"conversation": [{"input": "Q", "output": "A"}]},
        {"conversation": [{"user": "Q", "assistant": "A", "source": "a book"}]},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "text": "<p>A</p>", "value": "A"}]},
    ],
)
def test_every_spelling_of_a_chat_gives_the_same_turns(recognise, record):
    assert recognise(record) == {"messages": [USER, ANSWER]}


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"x": 1, "y": null}'}}]},
        {"role": "assistant", "content": None, "function_call": CALL["function"]},
        {"from": "function_call", "value": json.dumps(CALL["function"])},
    ],
)
def test_every_spelling_of_a_tool_call_has_its_arguments_as_an_object(recognise, turn):
    row = recognise({"messages": [USER, turn, {"from": "observation", "value": {"é": 2}}], "tools": json.dumps(TOOLS)})
    called = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    assert row == {"messages": [USER, called, {"role": "tool", "content": '{"é": 2}'}], "tools": TOOLS}


@pytest.mark.parametrize("value", ["7", 7])
def test_a_tool_argument_keeps_its_type_whatever_other_rows_have(recognise, value):
    def record(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [USER, {"role": "assistant", "content": "", "tool_calls": [call]}]}

    assert recognise(record({"x": "one", "z": 0}), record({"x": 1}), record({"x": value})) == record({"x": value})


@pytest.mark.parametrize("flag", [{"weight": 0}, {"weight": 0.0}, {"loss": False}, {"train": False}])
def test_a_turn_can_be_left_out_of_the_loss(recognise, flag):
    assert recognise({"messages": [USER, {**ANSWER, **flag}]})["messages"][1] == {**ANSWER, "weight": 0}


def test_answers_inside_a_prompt_are_not_learnt(recognise):
    row = recognise({"prompt": [USER, ANSWER, USER], "completion": "A"})
    assert row["messages"] == [USER, {**ANSWER, "weight": 0}, USER, ANSWER]


def test_a_system_column_opens_the_chat_once(recognise):
    system = {"role": "system", "content": "S"}
    assert recognise({"system": "S", "messages": [USER]})["messages"] == [system, USER]
    assert recognise({"system": "S", "messages": [system, USER]})["messages"] == [system, USER]
    with pytest.raises(ValueError, match="different system prompts"):
        recognise({"system": "other", "messages": [system, USER]})


@pytest.mark.parametrize(
    ("turn", "reason"),
    [
        ({"role": "asistant", "content": "A"}, "Did you mean 'assistant'"),
        ({"content": "A"}, "no role"),
        ({"role": "assistant"}, "content is missing"),
        ({"role": "assistant", "content": {"a": 1}}, "must be a string"),
        ({**ANSWER, "value": "B"}, "content twice"),
        ({**ANSWER, "weight": 0.5}, "weight is 0.5"),
        ({**ANSWER, "tool_calls": [{"function": {"arguments": {}}}]}, "name is missing"),
        ({**USER, "images": ["a.png"]}, "would be lost"),
        ({"role": "user", "content": [{"type": "input_file"}]}, "'input_file'"),
        (5, "must be an object"),
    ],
)
def test_a_broken_turn_is_named_with_its_place(recognise, turn, reason):
    with pytest.raises(ValueError, match=rf"line 1: messages\[1\]: .*{reason}"):
        recognise({"messages": [USER, turn]})


def test_strings_that_numpy_printed_without_commas_are_not_glued_together(recognise):
    with pytest.raises(ValueError, match="not JSON"):
        recognise({"messages": [USER], "images": "['a.png' 'b.png']"})


@pytest.mark.parametrize(("flag", "weight"), [({"masked": True}, 0), ({"masked": False}, 1), ({"loss_mask": 0}, 0)])
def test_a_mask_on_a_turn_is_its_weight(recognise, flag, weight):
    assert recognise({"messages": [USER, ANSWER | flag]})["messages"][1] == ANSWER | {"weight": weight}


def test_an_answer_that_is_the_json_of_a_chat_stays_text(recognise):
    record = {"prompt": "Write a chat as JSON.", "completion": json.dumps([USER, ANSWER])}
    assert recognise(record) == record


def test_a_role_may_have_a_hyphen_and_a_system_prompt_text_blocks(recognise):
    record = {"system": [{"type": "text", "text": "S"}], "messages": [{"from": "function-response", "value": "1"}]}
    assert recognise(record)["messages"] == [{"role": "system", "content": "S"}, {"role": "tool", "content": "1"}]


@pytest.mark.parametrize(
    ("turns", "reason"), [(["Q", "A", "Q"], "3 texts"), ([{"hint": "H", "input": "Q", "output": "A"}], "'hint'")]
)
def test_turns_without_roles_are_refused_where_something_would_be_guessed_or_lost(recognise, turns, reason):
    with pytest.raises(ValueError, match=reason):
        recognise({"messages": turns})
