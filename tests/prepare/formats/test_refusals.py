"""Rows that would teach the wrong thing are refused, each remedy works, and ordinary rows read with no options."""

import re

import pytest
import yaml

from tests.prepare.readers.helpers import fields, write
from tests.prepare.support import chat, prepare, supervised_texts

PAIR = {"question": "Q?", "answer": "A."}
CHAT = chat("Q?", "A.")
PAGE = {"text": "A page."}
TOKENS = {"input_ids": [1, 2, 3]}
TOOL = {"name": "tide", "parameters": {}}
OPS = """
from packing.prepare import Filter, Mapper

class Good(Filter):
    def process_batched(self, samples):
        return [meta["label"] for meta in samples["meta"]]

class Judged(Mapper):
    reads = ["label"]

    def process_batched(self, samples):
        return {"prompt": [f"{meta['label']}: {asked}" for meta, asked in zip(samples["meta"], samples["prompt"])]}

def good(record):
    return record if record["label"] else None
"""


def refusal_and_remedies(folder, rows, **options):
    with pytest.raises(ValueError) as refusal:
        prepare(folder, rows, **options)
    return str(refusal.value), [yaml.safe_load(each) for each in re.findall(r"`(\w+: .*?)`", str(refusal.value))]


@pytest.mark.parametrize("row", [PAIR, CHAT, TOKENS | {"loss_mask": [0, 1, 1]}])
@pytest.mark.parametrize(
    ("column", "value"),
    [("label", False), ("label", 0), ("label", -1), ("kto_tag", "False"), ("isCorrect", "no"), ("Label", "bad")],
)
def test_a_bad_answer_is_refused_wherever_it_stands(recognise, row, column, value):
    assert "refusals" not in recognise(row | {column: True})
    with pytest.raises(ValueError, match="learnt as a good answer"):
        recognise(*[row | {column: True}] * 150, row | {column: value})


def test_naming_the_columns_or_marking_a_turn_does_not_hide_a_verdict(recognise):
    with pytest.raises(ValueError, match="'label' is False"):
        recognise(PAIR | {"label": False}, columns={"prompt": "question", "completion": "answer"})
    with pytest.raises(ValueError, match="'is_correct' is False"):
        recognise(PAGE | {"is_correct": False})
    asked, answer = CHAT["messages"]
    with pytest.raises(ValueError, match="marks it as a bad answer"):
        recognise({"messages": [asked, answer | {"label": False}]})


def test_a_class_is_no_verdict(recognise):
    for row in PAGE | {"label": 0}, TOKENS | {"label": 0}, PAIR | {"answer": "No, never.", "label": "no"}:
        assert "refusals" not in recognise(row)
    assert "refusals" not in recognise(*(PAIR | {"label": label} for label in (2, 1, 0)))


@pytest.mark.parametrize(
    ("options", "samples"),
    [
        ({"ops": ["judging.Good"]}, 1),
        ({"ops": ["fix_unicode_mapper", "judging.Good"]}, 1),
        ({"ops": ["judging.Judged"]}, 2),
        ({"convert": "judging.good"}, 1),
        ({"ops": ["fix_unicode_mapper"]}, None),
        ({"ops": [{"text_length_filter": {"min_len": 1}}]}, None),
    ],
)
def test_only_an_operator_that_deals_with_bad_answers_lifts_their_refusal(tmp_path, options, samples):
    write(tmp_path / "judging.py", OPS)
    rows, options = [PAIR | {"label": True}, PAIR | {"label": False}], options | {"ops_folder": str(tmp_path)}
    if samples:
        assert len(prepare(tmp_path, rows, **options)) == samples
    else:
        assert "'label' is False" in refusal_and_remedies(tmp_path, rows, **options)[0]


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        (PAIR | {"label": False}, "keep ignore"),
        (PAIR | {"weight": 0.2}, "keep ignore"),
        (PAGE | {"sample_weight": 2}, "keep ignore"),
        (PAGE | {"masked": True}, "keep ignore"),
        (TOKENS | {"advantages": [1.0, -1.0, 0.0]}, "keep ignore"),
        (TOKENS | {"prompt_length": 2}, "ignore"),
        (PAIR | {"choices": ["Aby", "Bex"]}, "columns ignore"),
        (PAIR | {"options": {"A": "Aby", "B": "Bex"}}, "columns ignore"),
        (PAIR | {"passage": "Aby is a port."}, "columns ignore"),
        (PAIR | {"A": "Aby", "B": "Bex", "C": "Cam"}, "ignore"),
        (PAIR | {"chat_history": chat("Hi", "Hello")["messages"]}, "columns ignore"),
        (CHAT | {"sys_prompt": "Be brief."}, "columns ignore"),
        (CHAT | {"apis": [TOOL]}, "columns ignore"),
        ({"text": "A man rows in <video> at dawn.", "clips": ["a.mp4"]}, "ignore"),
        (chat("Q?") | {"response": "A."}, "columns ignore"),
        (chat("Q?") | {"chosen": "A.", "rejected": "B."}, "task ignore"),
        (PAGE | {"role": "prompter"}, "ignore"),
        (chat("<image>\nWho?", "A."), "ignore"),
        (chat("<|audio|>Who?", "A."), "ignore"),
        ({"text": "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA"}, "loss"),
    ],
)
def test_each_remedy_works(tmp_path, row, keys):
    _, remedies = refusal_and_remedies(tmp_path, [row])
    remedies = [each for each in remedies if "on_error" not in each]
    assert [key for each in remedies for key in each] == keys.split()
    assert [len(prepare(tmp_path, [row], **remedy)) for remedy in remedies] == [1] * len(remedies)


@pytest.mark.parametrize("options", [{}, {"ops": ["fix_unicode_mapper"]}, {"loss": "all"}])
@pytest.mark.parametrize("row", [PAGE, PAIR, CHAT, TOKENS])
def test_a_row_of_weight_0_has_no_loss(tmp_path, row, options):
    store = prepare(tmp_path, [row | {"weight": 0}, row | {"train": "no"}, row | {"weight": 1}], **options)
    assert [store.tokens(n)[1].any() for n in range(3)] == [False, False, True]


def test_a_kept_weight_of_0_still_has_no_loss(tmp_path):
    store = prepare(tmp_path, [PAIR | {"weight": weight} for weight in (0, 0.2)], keep=["weight"])
    assert [bool(supervised_texts(store, n)) for n in range(2)] == [False, True]


@pytest.mark.parametrize(
    "row",
    [
        chat("<video>\nWhich elements do you see?", "A boat."),
        chat("<audio>Transcribe.", "Hello."),
        chat("What happens here? <Video>", "Rain."),
        chat("Describe this.\n<image>", "Rain."),
        chat("<image>\nWrite the HTML for this page.", "<p>Hi</p>"),
        chat("Find the boat.", "It is at <bbox>."),
        chat("Picture 1: <img>a.png</img>\nWho?", "Nobody."),
        chat("Compare <|image_1|> with it.", "Alike."),
        PAIR | {"question": "<sound>\nWhich bird?"},
    ],
)
def test_a_placeholder_is_refused_however_rare(recognise, row):
    with pytest.raises(ValueError, match="nothing in the row fills"):
        recognise(*[CHAT] * 150, row)


@pytest.mark.parametrize(
    "row",
    [
        chat("Describe <video> for me.", "Rain."),
        chat("See <image 2>.", "Yes."),
        {"text": "<video>\nA man rows."},
        {"text": "Human: Q?\n\nAssistant: A."},
        {"text": "### Human: Q?### Assistant: A."},
        {"text": "Below is an instruction that describes a task.\n\n### Instruction:\nQ?\n\n### Response:\nA."},
        {"text": "A chat between a user and an assistant. USER: Q? ASSISTANT: A."},
        {"text": '[{"role": "user", "content": "Q?"}, {"role": "assistant", "content": "A."}]'},
    ],
)
def test_a_sign_that_innocent_text_may_show_is_refused_only_where_it_is_common(recognise, row):
    with pytest.raises(ValueError, match=r"nothing in the row fills|already rendered"):
        recognise(PAGE, row)
    assert "read as ordinary text" in recognise(*[PAGE] * 20, row)["notes"][0]


@pytest.mark.parametrize(
    "text",
    [
        "<s>[INST] Q? [/INST] A.</s>",
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>Q?<|start_header_id|>assistant<|end_header_id|>A.",
        "<bos><start_of_turn>user\nQ?<end_of_turn>\n<start_of_turn>model\nA.",
        "<｜begin▁of▁sentence｜>Be brief.<｜User｜>Q?<｜Assistant｜>A.",
        "<|user|>\nQ?</s>\n<|assistant|>\nA.",
        "<|start|>user<|message|>Q?<|end|><|start|>assistant<|message|>A.",
    ],
)
def test_a_chat_in_a_templates_tokens_is_refused_however_rare(recognise, text):
    with pytest.raises(ValueError, match="already rendered"):
        recognise(*[PAGE] * 150, {"text": text}, columns={"text": "text"})


def test_a_mapper_that_removes_a_placeholder_lifts_its_refusal(tmp_path):
    ops = [{"replace_content_mapper": {"pattern": "<video>\n"}}]
    assert len(prepare(tmp_path, [chat("<video>\nWho?", "A.")], ops=ops)) == 1


@pytest.mark.parametrize(
    "row",
    [
        {"text": "Watch the launch <video> and share it."},
        {"text": "<video> Your browser does not play this."},
        {"text": "Human: a history of the species."},
        {"text": "You are here: Home > News"},
        {"text": "<|endoftext|>A page."},
        {"text": "It crashes.", "resolved": False, "source": "a.wav"},
        {"content": 'TOKEN = "<|image_pad|>"\n', "lang": "Python", "max_stars_repo_path": "a/b.png"},
        {"text": "A page.", "url": "https://example.com/a.jpg", "top_image": "a.jpg", "weight": "5 kg", "loss": 2.3},
        chat("How do I embed a clip?", "Use the <video> tag, or <audio> for sound."),
        chat("Why does my <video> not play?", "The browser blocks it."),
        chat("<video>\nWhat does this HTML do?", "It shows a clip."),
        chat("Fix it:\n```\n<video>\n```", "Close it."),
        chat("Show a player.", "<audio>\n</audio>"),
        chat("How do I start it?", "Run podman run <image> once."),
        chat("<image>\nWhere?", "<box>(1,2),(3,4)</box>") | {"image": "a.png", "depth": "b.png"},
        CHAT | {"prompt": "Q?", "prompt_id": "7f"},
        CHAT | {"instruction": "Q?", "response": "A.", "conversations": CHAT["messages"]},
        CHAT | {"chosen": CHAT["messages"], "rejected": chat("Q?", "B.")["messages"], "score_chosen": 8.0},
        CHAT | {"avatarUrl": "https://example.com/a.png", "custom_instruction": False, "system_prompt": None},
        CHAT | {"problem": "Q?", "solution": "S", "answer": "4", "correctness_math_verify": [True, False]},
        chat("Call tide if need be. Q?", "A.") | {"apis": [TOOL]},
        {
            "conversations": [
                {"from": "human", "value": "Q?", "weight": 0.0},
                {"from": "gpt", "value": "A", "weight": 1},
            ]
        },
        {"instruction": "Q?", "input": "", "output": "A.", "text": "### Instruction:\nQ?\n\n### Response:\nA."},
        {"instruction": "Q?", "context": "C", "response": "A.", "category": "closed_qa"},
        {"id": "t0.1", "system_prompt": "", "question": "Q?", "response": "A."},
        {"question": "Aby or Bex?", "choices": ["Aby", "Bex"], "answer": "Aby", "rationale": "It has a quay."},
        TOKENS | {"special_tokens_mask": [1, 0, 0], "prompt_id": 7},
    ],
)
def test_ordinary_rows_read_with_no_options(recognise, row):
    assert "refusals" not in recognise(row)


def test_a_table_spells_its_verdicts_as_text(tmp_path):
    with pytest.raises(ValueError, match="'label' is 'FALSE'"):
        fields(write(tmp_path / "a.csv", "prompt,completion,label\nQ,A,TRUE\nQ,B,FALSE\n"))
