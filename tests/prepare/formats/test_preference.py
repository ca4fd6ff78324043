import json

import pytest

from packing.prepare import SourceOptions
from tests.prepare.readers.helpers import fields, write
from tests.prepare.support import picture, prepare


def said(role, content):
    return {"role": role, "content": content}


def sharegpt(turn):
    return {"from": {"user": "human", "assistant": "gpt"}[turn["role"]], "value": turn["content"]}


PROMPT = [said("user", "2+2?"), said("assistant", "4"), said("user", "3+3?")]
GOOD, BAD = said("assistant", "6"), said("assistant", "7")
SAID = "\n\nHuman: 2+2?\n\nAssistant: 4\n\nHuman: 3+3?\n\nAssistant:"
PAIRS = {
    "trl": {"prompt": PROMPT, "chosen": [GOOD], "rejected": [BAD]},
    "trl, shared prompt": {"chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD]},
    "trl, prompt twice": {"prompt": "3+3?", "chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD]},
    "trl, in a table": {"prompt": json.dumps(PROMPT), "chosen": json.dumps([GOOD]), "rejected": repr([BAD])},
    "sharegpt": {"conversations": list(map(sharegpt, PROMPT)), "chosen": sharegpt(GOOD), "rejected": sharegpt(BAD)},
    "alpaca": {"instruction": "3+3?", "input": "", "history": [["2+2?", "4"]], "chosen": "6", "rejected": 7},
    "llama-factory": {"chosen_messages": [*PROMPT, GOOD], "rejected_messages": [*PROMPT, BAD]},
    "openai": {"input": {"messages": PROMPT, "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "hh-rlhf": {"chosen": SAID + " 6", "rejected": SAID + " 7"},
    "hh-rlhf, split": {"prompt": SAID, "chosen": " 6", "rejected": " 7"},
    "ms-swift": {"messages": [*PROMPT, GOOD], "rejected_response": "7"},
}


@pytest.mark.parametrize("name", PAIRS)
def test_every_spelling_gives_the_same_pair(recognise, name):
    prompt = [PROMPT[0], PROMPT[1] | {"weight": 0}, PROMPT[2]]
    expected = {"sequences": [{"messages": [*prompt, GOOD]}, {"messages": [*prompt, BAD]}]}
    assert recognise(PAIRS[name], task="preference") == expected


def targets(store, sequence):
    return store.decode([token for token, on in zip(sequence["input_ids"], sequence["loss_mask"], strict=True) if on])


@pytest.mark.parametrize(
    ("record", "answers"),
    [
        (PAIRS["hh-rlhf"], ["6<|im_end|>", "7<|im_end|>"]),
        ({"prompt": "3+3?", "chosen": "6", "rejected": "7"}, ["6<|im_end|>", "7<|im_end|>"]),
        ({"chosen": "The sky is blue.", "rejected": "The sky is green."}, [" blue.", " green."]),
    ],
)
def test_only_the_answers_are_targets_and_a_margin_is_served(tmp_path, record, answers):
    store = prepare(tmp_path, [record | {"margin": 0.25}], task="preference", keep=["margin"])
    sample = store[0]
    assert [
        targets(store, each)[: len(answer)] for each, answer in zip(sample["sequences"], answers, strict=True)
    ] == answers
    assert sample["margin"] == 0.25
    assert store.lengths.tolist() == [sum(len(each["input_ids"]) for each in sample["sequences"])]


def test_both_sides_have_the_prompts_image_system_and_tools(recognise, tmp_path):
    picture(tmp_path / "a.png")
    record = PAIRS["trl"] | {"images": ["a.png"], "system": "S", "tools": [{"name": "f"}]}
    for side in recognise(record, task="preference")["sequences"]:
        assert (side["images"], side["tools"]) == ([str(tmp_path / "a.png")], [{"name": "f"}])
        assert side["messages"][0] == said("system", "S")
        assert side["messages"][1]["content"] == [{"type": "image"}, {"type": "text", "text": "\n2+2?"}]
    store = prepare(tmp_path, [record], task="preference")
    assert store.column("images").tolist() == [2]


def test_a_table_of_pairs_with_other_names(tmp_path):
    file = write(tmp_path / "a.csv", "q,good,bad\n3+3?,6,7\n")
    (row,) = fields(file, task="preference", columns={"prompt": "q", "chosen": "good", "rejected": "bad"})
    assert row == {"sequences": [{"prompt": "3+3?", "completion": answer} for answer in "67"]}


@pytest.mark.parametrize(
    ("record", "note"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "A"}, "are the same"),
        ({"prompt": "", "chosen": "It is 6.", "rejected": "It is 7."}, "prompt is empty"),
        ({"chosen": [said("user", "Q"), GOOD], "rejected": [said("user", "P"), BAD]}, "differ before their answers"),
    ],
)
def test_a_doubtful_pair_is_noted(recognise, record, note):
    assert note in recognise(record, task="preference")["notes"][0]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"prompt": "Q", "completion": "A"}, "no preference pair"),
        ({"prompt": "Q", "chosen": "A", "rejected": None}, "rejected is missing"),
        ({"chosen": "Yes", "rejected": "No"}, "no prompt"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "no prompt"),
        ({"chosen": PROMPT[:1], "rejected": [PROMPT[0], BAD]}, "no assistant turn"),
    ],
)
def test_half_a_pair_is_refused(recognise, record, reason):
    with pytest.raises(ValueError, match=reason):
        recognise(record, task="preference")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"task": "dpo"}, "preference"),
        ({"columns": {"chosen": "a"}}, "set `task: preference`"),
        ({"task": "preference", "columns": {"text": "a"}}, "the fields are chosen"),
        ({"keep": ["labels"]}, "of its own"),
        ({"keep": 3}, "give a list"),
    ],
)
def test_options_that_cannot_work_are_refused(options, reason):
    with pytest.raises(ValueError, match=reason):
        SourceOptions(**options)


def test_ktos_label_is_kept_without_a_warning(tmp_path):
    rows = [{"prompt": PROMPT, "completion": [answer], "label": answer is GOOD} for answer in (GOOD, BAD)]
    store = prepare(tmp_path, rows, keep=["label"])
    assert [(targets(store, store[n]), store[n]["label"]) for n in range(2)] == [("6<|im_end|>", 1), ("7<|im_end|>", 0)]


def test_kept_values_read_alike_from_a_table_and_from_inside_a_column(recognise, tmp_path):
    (row,) = fields(write(tmp_path / "a.csv", 'text,Label,w\nT,FALSE,"[1, 0.5]"\n'), keep=["label", "w"])
    assert row["keep"] == {"label": 0, "w": [1, 0.5]}
    assert recognise({"text": "T", "scores": {"help": 3}}, keep="scores.help")["keep"] == {"scores.help": 3}


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"a": [1, 2, 3, 4]}, [1, 2, 3, 4]),
        ({"a": [1, 2, 3, 4], "attention_mask": [0, 1, 1, 0]}, [2, 3]),
        ({"a": [1, 2], "loss_mask": [0, 0, 1, 1]}, [0, 0, 1, 2]),
        ({"a": [1, 2, 3, 4], "labels": [6, 7, 8, 9]}, [0, 1, 2, 3, 4]),
        ({"a": [1, 2, 3, 4], "labels": [6, 7, 8, -100]}, [0, 1, 2, 3]),
    ],
)
def test_a_kept_number_stays_with_its_token(tmp_path, more, expected):
    assert list(prepare(tmp_path, [{"input_ids": [5, 6, 7, 8], **more}], keep=["a"])[0]["a"]) == expected


@pytest.mark.parametrize(
    ("value", "reason"),
    [(None, "missing or null"), ("good", "takes a number"), ([1, None], "None"), ([1], "1 entries")],
)
def test_what_cannot_be_kept_breaks_its_row(recognise, value, reason):
    with pytest.raises(ValueError, match=reason):
        recognise({"input_ids": [5, 6], "a": value}, keep=["a"])


def test_a_prompt_beside_whole_chats_is_neither_lost_nor_doubled(recognise):
    swift = {"messages": [*PROMPT, GOOD], "rejected_response": "7"}
    assert recognise(swift | {"question": "3+3?"}, task="preference") == recognise(swift, task="preference")
    whole = PAIRS["trl, shared prompt"]
    with pytest.raises(ValueError, match="lack some of what prompt says"):
        recognise(whole | {"prompt": [said("system", "Be brief."), *PROMPT]}, task="preference")
    other = whole | {"prompt": "Sums"}
    with pytest.raises(ValueError, match="the answers are whole chats"):
        recognise(other, task="preference")
    followed = recognise(other, task="preference", columns={"prompt": None})
    assert followed["sequences"] == recognise(whole, task="preference")["sequences"]


def test_a_text_that_is_the_start_of_the_other_has_loss_on_its_end(tmp_path):
    store = prepare(tmp_path, [{"chosen": "It is", "rejected": "It is not"}], task="preference")
    assert [side["loss_mask"][-1] for side in store[0]["sequences"]] == [1, 1]
