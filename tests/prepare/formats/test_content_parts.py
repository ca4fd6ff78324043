"""One chat with reasoning, a call and its result, as each vendor and trainer writes it."""

import json

import pytest

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
FUNCTION = {"name": "tide", "parameters": SCHEMA}
ARGUMENTS = {"port": "Aby"}
CALL = {"name": "tide", "arguments": ARGUMENTS}
USER, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}


def turn(role, *parts, key="content"):
    return {"role": role, key: list(parts)}


def valued(kind, value):
    return {"type": kind, "value": value}


def text(words, **more):
    return {"type": "text", "text": words, **more}


DIALECTS = {
    "responses": {
        "instructions": "S",
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Q"}]},
            {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "R"}]},
            {"type": "message", "id": "m", "status": "completed"}
            | turn("assistant", {"type": "output_text", "text": "T", "annotations": []}),
            {"type": "function_call", "id": "f", "call_id": "c", "name": "tide", "arguments": json.dumps(ARGUMENTS)},
            {"type": "function_call_output", "call_id": "c", "output": "high"},
            ANSWER,
        ],
        "tools": [{"type": "function", **FUNCTION}],
    },
    "anthropic": {
        "system": [text("S", cache_control={"type": "ephemeral"})],
        "messages": [
            USER,
            turn(
                "assistant",
                {"type": "thinking", "thinking": "R", "signature": "x"},
                text("T"),
                {"type": "tool_use", "id": "c", "name": "tide", "input": ARGUMENTS},
            ),
            turn("user", {"type": "tool_result", "tool_use_id": "c", "content": [text("high")], "is_error": False}),
            ANSWER,
        ],
        "tools": [{"name": "tide", "input_schema": SCHEMA}],
    },
    "bedrock": {
        "system": [{"text": "S"}],
        "messages": [
            turn("user", {"text": "Q"}),
            turn(
                "assistant",
                {"reasoningContent": {"reasoningText": {"text": "R"}}},
                {"text": "T"},
                {"toolUse": {"toolUseId": "c", "name": "tide", "input": ARGUMENTS}},
            ),
            turn("user", {"toolResult": {"toolUseId": "c", "content": [{"text": "high"}]}}),
            turn("assistant", {"text": "A"}),
        ],
        "toolConfig": {"tools": [{"toolSpec": {"name": "tide", "inputSchema": {"json": SCHEMA}}}]},
    },
    "gemini": {
        "system_instruction": {"parts": [{"text": "S"}]},
        "contents": [
            {"parts": [{"text": "Q"}]},
            turn(
                "model",
                {"text": "R", "thought": True},
                {"text": "T"},
                {"functionCall": {"name": "tide", "args": ARGUMENTS}},
                key="parts",
            ),
            turn("user", {"functionResponse": {"name": "tide", "response": "high"}}, key="parts"),
            turn("model", {"text": "A"}, key="parts"),
        ],
        "tools": [{"functionDeclarations": [FUNCTION]}],
    },
    "cohere": {
        "preamble": "S",
        "chat_history": [
            {"role": "USER", "message": "Q"},
            {
                "role": "CHATBOT",
                "message": "T",
                "reasoning_content": "R",
                "tool_calls": [{"name": "tide", "parameters": ARGUMENTS}],
            },
            {"role": "TOOL", "tool_results": "high"},
            {"role": "CHATBOT", "message": "A"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
    },
    "llama-factory": {
        "messages": [
            turn(
                "system", valued("text", "S"), valued("tools", json.dumps([{"type": "function", "function": FUNCTION}]))
            ),
            turn("user", valued("text", "Q")),
            turn("assistant", valued("reasoning", "R"), valued("text", "T"), valued("tool_call", json.dumps(CALL))),
            turn("tool", valued("text", "high")),
            turn("assistant", valued("text", "A")),
        ]
    },
    "ms-swift": {
        "messages": [
            {"role": "system", "content": "S"},
            USER,
            {"role": "assistant", "content": "T", "reasoning_content": "R"},
            {"role": "tool_call", "content": json.dumps(CALL)},
            {"role": "tool_response", "content": "high"},
            ANSWER,
        ],
        "tools": json.dumps([{"type": "function", "function": FUNCTION}]),
    },
}


@pytest.mark.parametrize("name", DIALECTS)
def test_every_dialect_gives_the_same_chat(recognise, name):
    row = recognise(DIALECTS[name])
    called, result = row["messages"][2:4]
    assert called["tool_calls"][0].pop("id", None) == result.pop("tool_call_id", None)
    result.pop("name", None)
    calls = [{"type": "function", "function": CALL}]
    assert row == {
        "messages": [
            {"role": "system", "content": "S"},
            USER,
            {"role": "assistant", "content": "T", "reasoning_content": "R", "tool_calls": calls},
            {"role": "tool", "content": "high"},
            ANSWER,
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
    }


@pytest.mark.parametrize(
    "part",
    [
        {"inlineData": {"mimeType": "image/png", "data": "UE5H"}},
        {"image": {"format": "png", "source": {"bytes": "UE5H"}}},
        {"type": "input_image", "image_url": "data:image/png;base64,UE5H"},
        valued("image_url", "data:image/png;base64,UE5H"),
    ],
)
def test_every_dialect_gives_its_image(recognise, part):
    record = {"messages": [turn("user", part, text("Q")), ANSWER]}
    assert recognise(record) == {"messages": [turn("user", {"type": "image"}, text("Q")), ANSWER], "images": [b"PNG"]}
    assert recognise(record, columns={"images": None}) == {"messages": [USER, ANSWER]}


def test_other_media_in_a_part_is_refused(recognise):
    with pytest.raises(ValueError, match="'application/pdf'"):
        recognise(
            {"contents": [turn("user", {"fileData": {"mimeType": "application/pdf", "fileUri": "a"}}, key="parts")]}
        )


def test_a_users_words_beside_a_result_follow_it(recognise):
    row = recognise({"messages": [turn("user", {"type": "tool_result", "content": "high"}, text("Q"))]})
    assert row["messages"] == [{"role": "tool", "content": "high"}, USER]


def test_sharegpts_answer_and_call_are_one_turn(recognise):
    row = recognise({"conversations": [{"from": "gpt", "value": "A"}, {"from": "function_call", "value": CALL}]})
    assert row["messages"] == [ANSWER | {"tool_calls": [{"type": "function", "function": CALL}]}]


@pytest.mark.parametrize(
    "turns",
    [
        [ANSWER, ANSWER],
        [ANSWER | {"name": "Ann"}, ANSWER | {"name": "Bo", "tool_calls": [{"type": "function", "function": CALL}]}],
    ],
)
def test_turns_that_are_each_whole_stay_apart(recognise, turns):
    assert recognise({"messages": [USER, *turns]}) == {"messages": [USER, *turns]}


def test_masked_text_before_a_call_leaves_the_call_its_loss(recognise):
    (joined,) = recognise({"messages": [ANSWER | {"loss": False}, {"role": "tool_call", "content": CALL}]})["messages"]
    assert (joined["content"], joined.get("weight", 1)) == ([text("A", weight=0)], 1)


def test_a_masked_call_takes_its_text_along_and_says_so(recognise):
    row = recognise({"messages": [ANSWER, {"role": "tool_call", "content": CALL, "loss": False}]})
    assert (row["messages"][0]["content"], row["messages"][0]["weight"]) == ("A", 0)
    assert any("without loss too" in note for note in row["notes"])


def test_ignoring_a_flag_lets_fractions_pass_and_still_honours_zero(recognise):
    record = {"messages": [USER, ANSWER | {"weight": 0.5}, USER, ANSWER | {"weight": 0}]}
    assert recognise(record, ignore="weight")["messages"] == [USER, ANSWER, USER, ANSWER | {"weight": 0}]


def test_a_turn_that_only_lists_tools_goes_and_an_empty_answer_stays(recognise):
    turns = [turn("system", valued("tools", [FUNCTION])), USER, turn("assistant", valued("text", ""))]
    assert recognise({"messages": turns}) == {"messages": [USER, ANSWER | {"content": ""}], "tools": [FUNCTION]}


@pytest.mark.parametrize(("of_turn", "of_part"), [(1, 0), (0, 1)])
def test_a_turns_own_calls_go_by_its_flag_and_not_by_its_texts(recognise, of_turn, of_part):
    text = {"type": "text", "text": "A", "weight": of_part}
    answer = turn("assistant", text) | {"tool_calls": [CALL], "weight": of_turn}
    assert recognise({"messages": [USER, answer]})["messages"][1].get("weight", 1) == of_turn


def test_tools_in_a_part_join_those_of_the_column(recognise):
    listed = turn("system", valued("tools", json.dumps([{"name": "moon"}, FUNCTION])))
    row = {"messages": [listed, USER, ANSWER], "tools": [FUNCTION]}
    assert recognise(row)["tools"] == [FUNCTION, {"name": "moon"}]
