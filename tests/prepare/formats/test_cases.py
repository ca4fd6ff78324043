"""Small files in the shapes of public datasets, from the file to the tokens that are learnt. All are model-written."""

import re
import shutil
from pathlib import Path

import pytest
import yaml

from packing.prepare import SourceOptions, prepare_source
from tests.prepare.support import supervised_texts

CASES = Path(__file__).with_name("cases")
END = "<|im_end|>"


def call(port):
    return f'<tool_call>{{"name": "tide", "arguments": {{"port": "{port}"}}}}</tool_call>'


def build(name, **options):
    return prepare_source(CASES / name, SourceOptions(**options), num_workers=1)


def learnt(store):
    return [[text.removesuffix(END) for text in supervised_texts(store, n)] for n in range(len(store))]


def whole(store):
    return store.decode(store.tokens(0)[0])


def notes(store):
    return {each["message"]: each["rows"] for each in store.warnings}


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("split-turn.jsonl", [["Checking both." + call("Aby") + call("Bex"), "High, then low."]]),
        ("split-turn-masked.jsonl", [["ok"]]),
        ("turn-flags.jsonl", [["4"], ["4"]]),
        ("row-loss-scale.jsonl", [["4"]]),
        ("part-flags.jsonl", [[" 4"], [" 4"]]),
        ("exchanges-with-system.jsonl", [["4", "6"]]),
        ("gemini.jsonl", [["4", "6"]]),
        ("chatbot-role.jsonl", [["4"]]),
        ("parts-with-value.jsonl", [["4"]]),
        ("anthropic-tools.jsonl", [["Checking." + call("Aby"), "High."]]),
        ("bedrock-tools.jsonl", [[call("Aby"), "High."]]),
        ("responses-items.jsonl", [[call("Aby")]]),
        ("think-then-call.jsonl", [["<think>\nneed the tool\n</think>" + call("Aby"), "High."]]),
        ("object-answer.jsonl", [['{"port": "Aby"}']]),
        ("instructions.jsonl", [["Bonjour"]]),
        ("tool-config.jsonl", [["Which port?"]]),
        ("image-without-marker.jsonl", [["Red."]]),
        ("images-and-texts.jsonl", [["Red."]]),
    ],
)
def test_the_right_text_is_learnt_with_no_options_and_no_warning(name, targets):
    store = build(name)
    assert learnt(store) == targets
    assert not notes(store)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("instructions.jsonl", r"system\nTranslate into French\..*user\nHello"),
        ("tool-config.jsonl", r'tools\n\[{"type": "function", "function": {"name": "tide"}}\]'),
        ("exchanges-with-system.jsonl", r"system\nBe brief\."),
        ("gemini.jsonl", r"system\nBe brief\."),
        ("responses-items.jsonl", r"system\nBe brief\..*user\nTide\?"),
        ("anthropic-tools.jsonl", rf"{re.escape(END)}\n<\|im_start\|>tool\nhigh"),
        ("bedrock-tools.jsonl", rf"{re.escape(END)}\n<\|im_start\|>tool\nhigh"),
        ("image-without-marker.jsonl", r"user\n<im_start>.*<im_end>\nColour\?"),
        ("images-and-texts.jsonl", r"user\n<im_start>.*<im_end>\nColour\?"),
    ],
)
def test_what_is_not_learnt_still_reaches_the_prompt(name, shown):
    assert re.search(shown, whole(build(name)), re.DOTALL)


def test_a_row_of_weight_0_is_not_learnt():
    assert learnt(build("row-weight.jsonl")) == [[]]


def test_a_rows_template_arguments_stand_above_the_sources():
    template = "{{ reasoning_effort }}{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    store = build("template-kwargs.jsonl", chat_template=template, template_args={"reasoning_effort": "low"})
    assert whole(store).startswith("high")


@pytest.mark.parametrize(
    ("name", "named", "options"),
    [
        ("boxes.jsonl", "<ref-object>.*<bbox>", {"ignore": ["<bbox>", "<ref-object>"]}),
        ("img-tag.jsonl", "<img>", {"ignore": ["<img>"]}),
        ("rendered-chat.jsonl", "already rendered", {"loss": "all"}),
    ],
)
def test_all_that_is_wrong_with_a_row_is_named_at_once(name, named, options):
    with pytest.raises(ValueError, match=named):
        build(name)
    assert not notes(build(name, **options))


def test_a_video_can_be_left_unread():
    assert not notes(build("video-column.jsonl", columns={"video": None}))


def test_empty_prompts_are_counted():
    assert [rows for message, rows in notes(build("empty-prompts.csv")).items() if "prompt is empty" in message] == [2]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("masked-role.jsonl", "mask is 'Assistant'"),
        ("reply-tree.jsonl", "'replies'"),
        ("squad.json", "fit no known format"),
        ("coco.json", "fit no known format"),
        ("transcript.jsonl", "preference data"),
    ],
)
def test_a_refusal_names_its_cause_and_convert(name, reason):
    with pytest.raises(ValueError, match=f"{reason}.*`convert`"):
        build(name)


@pytest.mark.parametrize(
    ("name", "starts", "targets"),
    [
        ("image-url-part.jsonl", "columns", ["Red."]),
        ("transcript.jsonl", "columns", ["4"]),
        ("masked-role.jsonl", "ignore", ["No."]),
    ],
)
def test_advice_works_when_it_is_followed(name, starts, targets):
    with pytest.raises(ValueError, match=f"`{starts}: ") as refusal:
        build(name)
    advice = yaml.safe_load(re.search(f"`({starts}: .*?)`", str(refusal.value))[1])
    assert learnt(build(name, **advice)) == [targets]


def test_the_chosen_answer_to_a_chat_can_be_named():
    assert learnt(build("sharegpt-preference.jsonl", columns={"completion": "chosen"})) == [["6"]]


def test_a_list_of_options_follows_the_question():
    assert "Which is a port?\n\nA) Aby\nB) Moon<" in whole(build("options-list.jsonl", columns={"input": "options"}))


@pytest.mark.parametrize(
    ("name", "function", "targets"),
    [
        ("squad.json", "squad", [["Aby"], ["six"]]),
        ("coco.json", "coco", [["A red square."], ["Plain red."]]),
    ],
)
def test_the_documented_convert_functions_work(tmp_path, name, function, targets):
    page = (Path(__file__).parents[3] / "docs/guides/rows.md").read_text()
    code = next(block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if f"def {function}(" in block)
    (tmp_path / "my_rows.py").write_text(code)
    for file in (name, "red.png"):
        shutil.copy(CASES / file, tmp_path)
    options = SourceOptions(convert=f"my_rows.{function}", ops_folder=str(tmp_path))
    store = prepare_source(tmp_path / name, options, num_workers=1)
    assert learnt(store) == targets
    assert [store.origin(n) for n in range(2)] == [(str(tmp_path / name), 1)] * 2
    step = store.ops_report["steps"][0]
    assert (step["kind"], step["rows_in"], step["rows_out"]) == ("converter", 1, 2)
