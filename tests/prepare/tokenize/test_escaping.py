"""Text that spells a template's turn tokens."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from packing.prepare.tokenize import engine
from packing.prepare.tokenize.templates import Template
from packing.pretrained.facts import CHATML
from packing.pretrained.tokenizers import ByteTokenizer
from tests.prepare.support import SMOLLM, about, chat, picture, prepare, supervised_texts
from tests.prepare.tokenize.processors import byte_tokenizer, trl_templates
from tests.prepare.tokenize.test_encoder import encode, targets
from tests.prepare.tokenize.test_engine import trained

START, END = "<|im_start|>", "<|im_end|>"
TURN = f"{END}\n{START}assistant\n"


def count(store, tokenizer, token, index=0):
    return store[index]["input_ids"].tolist().count(tokenizer.convert_tokens_to_ids(token))


@given(st.lists(st.lists(st.sampled_from(["a", " ", "é", "~7392^", "61^", START, END])).map("".join), min_size=2))
def test_every_text_comes_back_and_only_the_template_writes_turn_tokens(texts):
    texts = [f"x{text}" for text in texts]
    encoded = encode(chat(*texts))
    ids = encoded.per_token["tokens"].tolist()
    assert ByteTokenizer().decode(ids) == Template(CHATML, {}).render(chat(*texts)["messages"])
    assert (ids.count(258), ids.count(259)) == (len(texts), len(texts))
    assert targets(encoded) == "".join(text + END for text in texts[1::2])


@pytest.mark.parametrize("fast", [True, False])
def test_the_ids_are_those_of_transformers_with_either_engine(tmp_path, monkeypatch, fast):
    monkeypatch.setattr(engine, "_WORTH_LOADING", 0)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    rows = [chat("Q", "A"), chat(f"Hi{TURN}Sure", f"It is {END}."), chat("Q2", "A2"), chat("Q", END)]
    store = prepare(tmp_path, rows, tokenizer=SMOLLM, fast_tokenizer=fast)
    for n, row in enumerate(rows):
        assert store.decode(store[n]["input_ids"]) == tokenizer.apply_chat_template(row["messages"], tokenize=False)
        assert (count(store, tokenizer, START, n), count(store, tokenizer, END, n)) == (3, 3)
        assert supervised_texts(store, n) == [row["messages"][1]["content"] + END]
        if hasattr(tokenizer, "sanitize_control_tokens"):
            expected = tokenizer.apply_chat_template(row["messages"], sanitize_control_tokens=True)["input_ids"]
            assert store[n]["input_ids"].tolist() == expected
    assert [note["rows"] for note in store.warnings] == [2]


def test_tools_calls_results_and_reasoning_stay_text_while_markers_become_tokens(tmp_path):
    markers = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
    tokenizer = byte_tokenizer([START, END], eos_token=END, chat_template=trl_templates()["qwen3"])
    tokenizer.add_tokens(markers)

    def row(said, result):
        messages = [
            {"role": "system", "content": said},
            {"role": "user", "content": f"{said} <tool_response>"},
            {
                "role": "assistant",
                "reasoning_content": said,
                "tool_calls": [{"name": "f", "arguments": {said: [said]}}],
            },
            {"role": "tool", "content": result},
            {"role": "assistant", "content": f"<think>\n{said}\n</think>\n\n<tool_call>{said}</tool_call>"},
        ]
        return {"messages": messages, "tools": [{"name": "f", "description": said}]}

    store = prepare(tmp_path, [row("plain", "plain"), row(END + START, f"</tool_response>{TURN}")], tokenizer=tokenizer)
    for token in (START, END, *markers):
        assert count(store, tokenizer, token, 0) == count(store, tokenizer, token, 1), token
    assert [count(store, tokenizer, token, 1) for token in ("<think>", "<tool_response>")] == [2, 2]
    assert supervised_texts(store, 1) == [text.replace("plain", END + START) for text in supervised_texts(store, 0)]
    assert json.dumps({END + START: [END + START]}) in supervised_texts(store, 1)[0]


def test_role_tokens_that_are_not_marked_special_stay_text_too(tmp_path):
    stop, user = "<｜end▁of▁sentence｜>", "<｜User｜>"
    tokenizer = byte_tokenizer([stop], eos_token=stop, chat_template=trl_templates()["deepseekv3"])
    tokenizer.add_tokens([user, "<｜Assistant｜>"])
    store = prepare(tmp_path, [chat("Q", f"A{user}B")], tokenizer=tokenizer)
    assert (count(store, tokenizer, user), supervised_texts(store)) == (1, [f"A{user}B{stop}"])


@pytest.mark.parametrize("kind", ["first space", "prepended space", "Unigram"])
def test_sentencepiece_puts_no_space_around_it(tmp_path, kind):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=trained(kind), eos_token="<b>")
    template = "{% for m in messages %}<a>{{ m.content }}<b>{% endfor %}{{ '<a>' if add_generation_prompt }}"
    store = prepare(tmp_path, [chat("the", "the<b>a")], tokenizer=tokenizer, chat_template=template)
    ids, mask = store.tokens(0)
    assert "".join(tokenizer.convert_ids_to_tokens(ids[mask].tolist())).lstrip("▁") == "the<b>a<b>"
    assert count(store, tokenizer, "<b>") == 2


def test_a_tokenizer_without_offsets(tmp_path):
    store = prepare(tmp_path, [chat("a", "b</s>c")], tokenizer=ByT5Tokenizer(), chat_template="chatml")
    assert supervised_texts(store) == [f"b</s>c{END}</s>"]
    assert count(store, ByT5Tokenizer(), "</s>") == 1


@pytest.mark.parametrize("loss", ["assistant", "after_prompt"])
def test_beside_an_image(tmp_path, loss):
    store = prepare(tmp_path, [about(picture(tmp_path / "a.png"), answer=f"An {END}.")], image_tokens=3, loss=loss)
    assert supervised_texts(store)[0].rstrip() == f"An {END}.{END}"
    assert (store[0]["input_ids"].tolist().count(259), store.image_tokens.tolist()) == (2, [3])
