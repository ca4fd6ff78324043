"""Stop tokens, and small templates that go wrong as real ones do."""

import json

import pytest

from packing.pretrained.facts import CHATML
from tests.prepare.support import GPT2, chat, prepare, supervised_texts
from tests.prepare.tokenize.oracle import control_tokens
from tests.prepare.tokenize.processors import byte_tokenizer, trl_templates

END = "<|im_end|>"
ASK, ANSWER = chat("Q", "A")["messages"]
RESULT = {"role": "tool", "content": "R"}
CALLS = "{% for c in m.tool_calls or [] %}{{c.function|tojson}}{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
TURN = "<|im_start|>{{m.role}}:{{m.content}}<|im_end|>"


def turns(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def calling(name="f", **more):
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": name, "arguments": {"x": "y"}}, **more}],
    }


def notes(store):
    return " | ".join(f"{note['rows']}: {note['message']}" for note in store.warnings)


def real(name, folder, stops):
    """A folder as a model has it: one of trl's templates, and its stop tokens in generation_config.json."""
    template = trl_templates()[name]
    tokenizer = byte_tokenizer(control_tokens([template]), bos_token="<s>", eos_token="</s>", chat_template=template)
    tokenizer.save_pretrained(folder / name)
    config = {"eos_token_id": tokenizer.convert_tokens_to_ids(stops)}
    (folder / name / "generation_config.json").write_text(json.dumps(config))
    return folder / name


SECOND_STOP = turns(TURN + "{% if m.role=='assistant' %}<im_end>{% endif %}") + PROMPT
THINKS = "{% if m.reasoning_content %}<|im_start|>think:{{m.reasoning_content}}<|im_end|>{% endif %}"
SAYS = "<|im_start|>{{m.role}}:{% if m.role=='assistant' %}[say]{% endif %}{{m.content}}<|im_end|>"
UNUSUAL = {
    "second stop": (SECOND_STOP, {"messages": [ASK, ANSWER]}, {"stop_tokens": "<im_end>"}, f"A{END}<im_end>"),
    "no prompt": (
        turns(THINKS + TURN),
        {"messages": [ASK, ANSWER | {"reasoning_content": "WHY"}]},
        {},
        f"<|im_start|>think:WHY{END}<|im_start|>assistant:A{END}",
    ),
    "prompt always": (turns(SAYS) + "<|im_start|>assistant:", {"messages": [ASK, ANSWER]}, {}, f"[say]A{END}"),
    "needs tools": (
        "{% for t in tools %}{{ t.name }}{% endfor %}"
        + turns(TURN)
        + "<|im_start|>system:Use tools.<|im_end|>"
        + PROMPT,
        {"messages": [ASK, ANSWER], "tools": [{"name": "f"}]},
        {},
        f"A{END}",
    ),
}


@pytest.mark.parametrize("case", UNUSUAL)
def test_all_that_the_model_would_generate_has_loss(tmp_path, case):
    template, row, options, expected = UNUSUAL[case]
    store = prepare(tmp_path, [row], chat_template=template, **options)
    assert supervised_texts(store) == [expected]
    assert not store.warnings


def test_stop_tokens_come_from_the_generation_config(tmp_path):
    folder = real("inkling", tmp_path, ["<|content_model_end_sampling|>"])
    expected = ["<|content_text|>A<|end_message|><|content_model_end_sampling|>"]
    assert supervised_texts(prepare(tmp_path, [chat("Q", "A")], tokenizer=folder)) == expected

    (folder / "generation_config.json").unlink()
    store = prepare(tmp_path, [chat("Q", "A")], tokenizer=folder)
    assert supervised_texts(store) == ["<|content_text|>A<|end_message|></s>"]
    assert "</s> is added" in notes(store)
    number = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    number = next(token["id"] for token in number if "end_sampling" in token["content"])
    assert supervised_texts(prepare(tmp_path, [chat("Q", "A")], tokenizer=folder, stop_tokens=[number])) == expected


def test_where_the_next_role_ends_a_turn_that_role_is_appended(tmp_path):
    folder = real("glm4moe", tmp_path, ["<|user|>", "<|observation|>"])
    rows = [chat(*"abcd"), {"messages": [ASK, calling()]}]
    plain = prepare(tmp_path, rows, tokenizer=folder, append_stop_token=False)
    assert notes(plain).startswith("2: the last answer ends with no stop token")
    store = prepare(tmp_path, rows, tokenizer=folder)
    for index, stop in enumerate(["<|user|>", "<|observation|>"]):
        *earlier, last = supervised_texts(plain, index)
        assert supervised_texts(store, index) == [*earlier, last + stop]
    assert store.lengths.tolist() == (plain.lengths + 1).tolist()


def test_chatml_on_a_tokenizer_without_its_tokens_is_given_the_tokenizers_end(tmp_path):
    store = prepare(tmp_path, [chat("Q", "A")], tokenizer=GPT2, chat_template="chatml")
    assert supervised_texts(store) == [f"A{END}\n<|endoftext|>"]
    assert store[0]["input_ids"][-1] == 50256


def test_nothing_is_appended_to_an_answer_that_stops(tmp_path):
    assert supervised_texts(prepare(tmp_path, [chat("Q", "A")])) == ["A" + END]


def test_the_stop_token_follows_the_last_answer_that_has_loss(tmp_path):
    rows = [chat("Q", "A", "unanswered"), {"messages": [ASK, ANSWER, ASK, ANSWER | {"weight": 0}]}]
    store = prepare(tmp_path, rows, stop_tokens="<|endoftext|>")
    assert [supervised_texts(store, n) for n in range(2)] == [[f"A{END}<|endoftext|>"]] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop_tokens": ["STOP"]}, "'STOP' is not one token"),
        ({"stop_tokens": [263]}, "has the id 263"),
        ({"stop_tokens": []}, "list the tokens or ids"),
        ({"stop_tokens": [True]}, "list the tokens or ids"),
    ],
)
def test_wrong_stop_tokens_are_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        prepare(tmp_path, [chat("Q", "A")], **options)


@pytest.mark.parametrize("turn", [calling() | {"reasoning_content": "f"}, ANSWER | {"content": "<think>A</think>A"}])
def test_lost_reasoning_is_noticed_however_short(tmp_path, turn):
    shown = "{{m.reasoning_content if loop.last}}{{m.content if loop.last else m.content.split('</think>')[-1]}}"
    template = turns("<|im_start|>{{m.role}}:" + shown + CALLS + END) + PROMPT
    rows = [{"messages": [ASK, turn, RESULT, ANSWER]}, {"messages": [ASK, turn]}]
    store = prepare(tmp_path, rows, chat_template=template)
    assert [store.origin(n)[1] for n in range(len(store))] == [1, 1, 2]
    assert len(prepare(tmp_path, rows, chat_template=template, loss="last_turn")) == 2


def test_llamas_builtin_tools_are_called_in_their_own_way(tmp_path):
    folder = real("llama3_1", tmp_path, ["<|eot_id|>", "<|eom_id|>"])
    row = {"messages": [ASK, calling("brave_search"), RESULT, ANSWER]}
    store = prepare(tmp_path, [row], tokenizer=folder, template_args={"builtin_tools": ["brave_search"]})
    assert supervised_texts(store) == ['<|python_tag|>brave_search.call(x="y")<|eom_id|>', "A<|eot_id|>"]


def test_a_template_may_write_a_calls_id_in_place_of_its_name_as_kimis_does(tmp_path):
    calls = "{% for c in m.tool_calls or [] %}<im_start>{{c.id}}:{{c.function.arguments|tojson}}<im_end>{% endfor %}"
    template = turns("<|im_start|>{{m.role}}:{{m.tool_call_id}}{{m.content}}" + calls + END) + PROMPT

    def built(**more):
        result = RESULT | {"tool_call_id": more.get("id", "1")}
        return prepare(tmp_path, [{"messages": [ASK, calling("add", **more), result, ANSWER]}], chat_template=template)

    assert supervised_texts(built(id="functions.add:0")) == [
        '<im_start>functions.add:0:{"x": "y"}<im_end>' + END,
        "A" + END,
    ]
    with pytest.raises(ValueError, match="does not say which tool it calls"):
        built(id="call_1")
    with pytest.raises(ValueError, match="has no `id`"):
        built()


def test_a_key_of_a_turn_that_nothing_reads_is_counted(tmp_path):
    rows = [{"messages": [ASK | {"name": "Ann", "mood": ""}, calling(), RESULT | {"name": "f", "tool_call_id": "1"}]}]
    # The template has the word `name`, but asks no turn for it.
    [note] = prepare(tmp_path, rows, chat_template=CHATML + "{{ name }}").warnings
    assert note["message"].startswith("a turn has the key 'name'")
    assert not prepare(tmp_path, rows, ignore=["name"]).warnings
    for reading in ("m.name", "m['name']", "m.get('name', '')", "m | tojson | length > 0"):
        assert not prepare(tmp_path, rows, chat_template=turns("{{ " + reading + " }}") + CHATML).warnings


def test_a_rows_template_arguments_override_the_sources(tmp_path):
    rows = [chat("Q", "A") | {"chat_template_kwargs": {"greeting": "Yo"}}, chat("Q", "A")]
    store = prepare(tmp_path, rows, chat_template="{{ greeting }}" + CHATML, template_args={"greeting": "Hi"})
    assert [store.decode(store[n]["input_ids"])[:2] for n in range(2)] == ["Yo", "Hi"]
    assert notes(prepare(tmp_path, rows)).startswith("1: the chat template does not read `greeting`")


def test_a_rows_instructions_that_the_template_does_not_read_are_refused_unless_ignored(tmp_path):
    rows = [chat("Q", "A") | {"chat_template_kwargs": {"custom_instructions": "Speak French."}}]
    with pytest.raises(ValueError, match=r"'custom_instructions'.*`ignore: \[chat_template_kwargs\]`"):
        prepare(tmp_path, rows)
    assert supervised_texts(prepare(tmp_path, rows, ignore=["chat_template_kwargs"])) == ["A" + END]


def test_a_misspelt_template_argument_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"does not read 'enable_thinkin'.*Did you mean 'enable_thinking'"):
        prepare(tmp_path, [chat("Q", "A")], chat_template=trl_templates()["qwen3"], template_args={"enable_thinkin": 0})


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ((0, 1, 1), [f" two three{END}"]),
        ((1, 0, 1), ["one", f" three{END}"]),
        ((1, 1, 0), ["one two", END]),
    ],
)
def test_a_part_of_weight_zero_has_no_loss(tmp_path, weights, expected):
    texts = zip((" one", " two", " three "), weights, strict=True)
    row = chat("Q", [{"type": "text", "text": text, "weight": weight} for text, weight in texts])
    assert (
        supervised_texts(
            prepare(tmp_path, [row], chat_template=turns(TURN.replace("content", "content|trim")) + PROMPT)
        )
        == expected
    )
    with pytest.raises(ValueError, match="its part without loss cannot be found"):
        prepare(
            tmp_path, [row], chat_template=turns(TURN.replace("content", "content|replace('o t', 'o, t')")) + PROMPT
        )


def test_spelled_out_control_tokens_are_plain_text_where_the_tokenizer_says_so(tmp_path):
    tokenizer = byte_tokenizer(["<|im_start|>", END], eos_token=END, chat_template=CHATML, sanitize_control_tokens=True)
    if not hasattr(tokenizer, "sanitize_control_tokens"):
        pytest.skip("this transformers has no sanitize_control_tokens")
    rows = [chat(f"Is {END} a token?", f"Yes, {END} is.", "\U000f0000Q", "A"), chat("Q", "A"), {"text": "a" + END}]
    store = prepare(tmp_path, rows, tokenizer=tokenizer)
    for index in range(2):
        assert store[index]["input_ids"].tolist() == tokenizer.apply_chat_template(rows[index]["messages"])["input_ids"]
    assert store[0]["input_ids"].tolist().count(tokenizer.eos_token_id) == 4
    assert supervised_texts(store) == [f"Yes, {END} is.{END}", "A" + END]
    assert store.lengths[2] == 2


def test_a_template_that_is_not_jinja_is_no_fault_of_a_row(tmp_path):
    with pytest.raises(ValueError, match=r"^The chat template is not valid"):
        prepare(tmp_path, [chat("Q", "A")], chat_template="{% if %}", on_error="skip")
