import functools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packing import PackCollator
from packing.prepare import SourceOptions
from packing.prepare.tokenize.answer_spans import TurnFinder
from packing.prepare.tokenize.templates import Template
from packing.pretrained.facts import CHATML
from packing.pretrained.tokenizers import ByteTokenizer, vocabulary_digest
from tests.prepare.support import GPT2, SMOLLM, chat, prepare, supervised_texts

END = "<|im_end|>"
CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": 1}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
TOOL_CHAT = {
    "tools": TOOLS,
    "messages": [
        {"role": "user", "content": "q"},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "content": "result"},
        {"role": "assistant", "content": "a"},
    ],
}


def each_turn(body, prompt="<|im_start|>assistant\n"):
    return "{% for m in messages %}" + body + "{% endfor %}{% if add_generation_prompt %}" + prompt + "{% endif %}"


def chatml_with(content):
    return each_turn("<|im_start|>{{ m.role }}\n{{ " + content + " }}<|im_end|>\n")


# As Qwen3's does, it keeps a think block in the last turn only, and adds one there if there is none.
THINKING = chatml_with(
    "m.content if m.role == 'user' else m.content.split('</think>')[-1] if not loop.last "
    "else m.content if m.content.startswith('<think>') else '<think></think>' + m.content"
)
TEMPLATES = {
    "trims": (chatml_with("m.content | trim"), ["one" + END, "two" + END]),
    "quotes": (chatml_with("m.content | tojson"), ['" one "' + END, '"two"' + END]),
    "thinks": (THINKING, [" one " + END, "<think></think>two" + END]),
    "reads only parts": (chatml_with("m.content[0].text"), [" one " + END, "two" + END]),
    "looks at the question": (
        chatml_with("'Q: ' + m.content if m.content.endswith('?') else m.content"),
        [" one " + END, "two" + END],
    ),
    "marks too little": (
        each_turn("<|im_start|>{{ m.role }}\n{% generation %}{{ m.content }}{% endgeneration %}<|im_end|>\n"),
        [" one " + END, "two" + END],
    ),
    "has no generation prompt": (
        each_turn("{{ '[INST]' + m.content + '[/INST]' if m.role == 'user' else m.content + eos_token }}", ""),
        [" one <|endoftext|>", "two<|endoftext|>"],
    ),
    "ignores the generation prompt": (
        each_turn("<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>", ""),
        ["<|im_start|>assistant\n one " + END, "<|im_start|>assistant\ntwo" + END],
    ),
    "has no special tokens": (
        each_turn("{{ m.role }}: {{ m.content }}.\n", "assistant: "),
        [" one .", "two.\n<|endoftext|>"],
    ),
    "ends the whole chat too": (chatml_with("m.content") + "{{ eos_token }}", [" one " + END, "two" + END]),
    "ends the last turn differently": (
        each_turn("<|im_start|>{{ m.role }}\n{{ m.content + (eos_token if loop.last else '<|im_end|>') }}"),
        [" one " + END, "two<|endoftext|>"],
    ),
    "closes a turn with two tokens": (
        each_turn("<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ eos_token }}"),
        [f" one {END}<|endoftext|>", f"two{END}<|endoftext|>"],
    ),
    "insists on three turns": (
        "{% if messages | length == 4 and messages[0].content[0] != 'w' %}{{ raise_exception('no') }}{% endif %}"
        + chatml_with("m.content"),
        [" one " + END, "two" + END],
    ),
}


@functools.cache
def pretrained(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize("kind", TEMPLATES)
def test_loss_is_on_each_answer_and_its_end_whatever_the_template_does(tmp_path, kind):
    template, expected = TEMPLATES[kind]
    assert (
        supervised_texts(prepare(tmp_path, [chat("why?", " one ", "how?", "two")], chat_template=template)) == expected
    )


@pytest.mark.parametrize(("name", "template"), [(SMOLLM, None), (GPT2, CHATML + "{{ eos_token }}")])
def test_ids_equal_the_rendering_of_the_whole_chat(tmp_path, name, template):
    rows = [chat("¿Qué?", "<think>hm</think>日本語 🙂", "And?", "That."), chat("a", "b")]
    store = prepare(tmp_path, rows, tokenizer=name, chat_template=template)
    for index, row in enumerate(rows):
        expected = pretrained(name).apply_chat_template(row["messages"], chat_template=template)["input_ids"]
        assert store[index]["input_ids"].tolist() == expected
    first, second = supervised_texts(store)
    assert first.endswith("日本語 🙂" + END)
    assert second == "That." + END + "\n<|endoftext|>" * bool(template)
    assert store.vocab_digest == vocabulary_digest(pretrained(name).get_vocab())
    assert store.vocab_size == len(pretrained(name))


def test_an_answer_that_merges_with_the_headers_newline_is_still_covered(tmp_path):
    store = prepare(tmp_path, [chat("q", "    indented")], tokenizer=SMOLLM)
    assert supervised_texts(store) == ["\n    indented" + END]


@given(st.lists(st.lists(st.sampled_from(["a", " ", "\n", "é", "~7391^", "<|im_start|>assistant\n", END])), min_size=1))
def test_no_text_in_a_chat_can_move_the_loss(pieces):
    messages = chat(*("".join(text) for text in pieces))["messages"]
    text, spans, _ = TurnFinder(Template(CHATML, {}), ["<|im_start|>", END], None).find(messages)
    ids, _, ranges = ByteTokenizer().encode([text], [[(span.start, span.end) for span in spans]])
    answers = [message["content"] + END for message in messages[1::2]]
    assert [ByteTokenizer().decode(ids[start:end]) for start, end in ranges] == answers


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("assistant", ["b" + END, "d" + END]),
        ("last_turn", ["d" + END]),
        ("after_prompt", ["d" + END + "\n"]),
        ("all", [Template(CHATML, {}).render(chat(*"abcd")["messages"])]),
    ],
)
def test_the_loss_option_chooses_the_turns(tmp_path, loss, expected):
    assert supervised_texts(prepare(tmp_path, [chat(*"abcd")], loss=loss)) == expected


def test_a_turn_of_weight_zero_has_no_loss(tmp_path):
    row = chat(*"abcd")
    row["messages"][1]["weight"] = 0
    assert supervised_texts(prepare(tmp_path, [row])) == ["d" + END]


def test_tool_calls_have_loss_and_their_results_have_none(tmp_path):
    call = f"<tool_call>{json.dumps(CALL['function'])}</tool_call>"
    assert supervised_texts(prepare(tmp_path, [TOOL_CHAT])) == [call + END, "a" + END]


def test_a_call_keeps_its_own_end_token_and_gets_its_arguments_in_the_form_the_template_reads(tmp_path):
    call = "m.tool_calls[0].function"
    ending = f"{call}.name + {call}.arguments + '<|pad|>' if m.tool_calls else m.content + '<|im_end|>'"
    template = each_turn("{{ tools or '' }}<|im_start|>{{ m.role }}\n{{ " + ending + " }}")
    store = prepare(tmp_path, [TOOL_CHAT], chat_template=template)
    assert supervised_texts(store) == ['add{"x": 1}<|pad|>', "a" + END]


def test_without_a_header_a_turn_starts_where_its_prompt_would_end(tmp_path):
    """Mistral's style: a space is all that comes before an answer, and the tools move to the last question."""
    template = each_turn(
        "{% if m.role == 'user' %}{{ tools | tojson if 'user' not in messages[loop.index :] | map(attribute='role') }}"
        "[INST] {{ m.content }}[/INST]"
        "{% elif m.role == 'tool' %}[RESULT] {{ m.content }}, id {{ loop.index }} [/RESULT]"
        "{% elif m.tool_calls %}[CALL] {{ m.tool_calls[0].function | tojson }}{{ eos_token }}"
        "{% else %} {{ m.content }}{{ eos_token }}{% endif %}",
        "",
    )
    store = prepare(tmp_path, [TOOL_CHAT], chat_template=template)
    assert supervised_texts(store) == [f"[CALL] {json.dumps(CALL['function'])}<|endoftext|>", " a<|endoftext|>"]


def test_arguments_that_a_template_prints_as_they_are_come_out_as_json(tmp_path):
    call = "m.tool_calls[0].function"
    template = "{{ tools or '' }}" + chatml_with(f"{call}.name ~ {call}.arguments if m.tool_calls else m.content")
    assert supervised_texts(prepare(tmp_path, [TOOL_CHAT], chat_template=template))[0] == 'add{"x": 1}' + END
    with pytest.raises(ValueError, match="leaves out the arguments"):
        prepare(tmp_path, [TOOL_CHAT], chat_template=template.replace(f"~ {call}.arguments", ""))


def test_a_header_that_swallows_white_space_is_no_target(tmp_path):
    from tokenizers import AddedToken, Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate("qa \n")}, []))
    backend.add_special_tokens([AddedToken(token, rstrip=True) for token in ("<user>", "<assistant>", "<end>")])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(tmp_path / "phi")
    template = each_turn("<{{ m.role }}>\n{{ m.content }}<end>\n", "<assistant>\n")
    store = prepare(tmp_path, [chat("q", " a")], tokenizer=tmp_path / "phi", chat_template=template)
    ids, mask = store.tokens(0)
    assert [backend.id_to_token(number) for number in ids[mask]] == ["a", "<end>"]


def test_after_prompt_is_refused_where_it_would_miss_the_answer(tmp_path):
    template = CHATML + "{{ eos_token }}"
    with pytest.raises(ValueError, match="wrong tokens; set `loss: last_turn`"):
        prepare(tmp_path, [chat("a", "b")], chat_template=template, loss="after_prompt")
    assert supervised_texts(prepare(tmp_path, [chat("a", "b")], chat_template=template, loss="last_turn")) == [
        "b" + END
    ]


@pytest.mark.parametrize(
    ("row", "what"), [(TOOL_CHAT, "tool call of turn 2"), (chat("add", "b") | {"tools": TOOLS}, "list of tools")]
)
def test_a_template_that_leaves_out_calls_or_tools_is_refused_and_the_advised_one_shows_them(tmp_path, row, what):
    with pytest.raises(ValueError, match=f"the chat template leaves out the {what}; set `chat_template: chatml`"):
        prepare(tmp_path, [row], tokenizer=SMOLLM)
    store = prepare(tmp_path, [row], tokenizer=SMOLLM, chat_template="chatml")
    assert json.dumps(TOOLS) in store.decode(store[0]["input_ids"])


def test_reading_the_tools_is_not_showing_them_but_a_system_prompt_may_list_them(tmp_path):
    template, row = "{{ 'You have tools.' if tools }}" + chatml_with("m.content"), chat("a", "b") | {"tools": TOOLS}
    with pytest.raises(ValueError, match="leaves out the list of tools"):
        prepare(tmp_path, [row], chat_template=template)
    row["messages"].insert(0, {"role": "system", "content": json.dumps(TOOLS)})
    assert supervised_texts(prepare(tmp_path, [row], chat_template=template)) == ["b" + END]


def test_a_template_that_leaves_out_an_answer_is_refused(tmp_path):
    with pytest.raises(ValueError, match="leaves out the answer of turn 2"):
        prepare(tmp_path, [chat(*"abcd")], chat_template=chatml_with("m.content if loop.revindex < 3"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("m.content if m.role != 'user'", "the text of a user turn"),
        ("m.content if m.role != 'system'", "the text of a system turn"),
        ("m.content[-20:] if m.role == 'user' else m.content", "the text of a user turn"),
        ("m.content | replace('one', 'two')", "the text of a user turn"),
        ("m.content | replace('Yes', 'No')", "some of the text of turn 3"),
        ("m.content.split('</think>')[-1]", "the reasoning of turn 3"),
    ],
)
def test_a_template_that_drops_or_alters_text_is_refused(tmp_path, content, message):
    row = chat("Is one " + "very " * 9 + "odd?", "<think>hm</think>Yes")
    row["messages"].insert(0, {"role": "system", "content": "Be brief."})
    with pytest.raises(ValueError, match=f"{message}; set `chat_template: chatml`"):
        prepare(tmp_path, [row], chat_template=chatml_with(content))


def test_a_template_may_take_out_a_switch_and_reasoning_may_be_given_up(tmp_path):
    row, template = chat("Why? /no_think Say.", "b"), chatml_with("m.content | replace('/no_think', '')")
    assert supervised_texts(prepare(tmp_path, [row], chat_template=template)) == ["b" + END]
    row["messages"][1]["reasoning_content"] = "hm"
    with pytest.raises(ValueError, match=r"`ignore: \[reasoning_content\]`"):
        prepare(tmp_path, [row], chat_template=template)
    assert supervised_texts(prepare(tmp_path, [row], chat_template=template, ignore=["reasoning_content"])) == [
        "b" + END
    ]


def test_a_template_that_reads_the_date_sees_a_fixed_one(tmp_path):
    store = prepare(tmp_path, [chat("q", "a")], chat_template="{{ strftime_now('%Y') }}" + CHATML)
    assert store.decode(store[0]["input_ids"]).startswith("2025")
    assert "held at 2025-01-01" in store.warnings[0]["message"]


def test_rows_with_nothing_to_learn_from_are_kept_and_counted(tmp_path):
    store = prepare(tmp_path, [chat("a", "b"), chat("unanswered")])
    assert (store.without_loss, store.supervised.tolist()) == (1, [2, 0])


@pytest.mark.parametrize(("loss", "expected"), [("assistant", ["b" + END]), ("last_turn", []), ("after_prompt", [])])
def test_an_empty_answer_has_no_loss_and_is_counted(tmp_path, loss, expected):
    thought = {"role": "assistant", "content": "", "reasoning_content": "Cut off"}
    rows = [
        chat("a", "b", "c", " \n"),
        {"prompt": "a", "completion": ""},
        {"messages": [*chat("a")["messages"], thought]},
    ]
    store = prepare(tmp_path, rows, loss=loss)
    assert [supervised_texts(store, n) for n in range(3)] == [expected, [], []]
    assert [(note["rows"], note["message"]) for note in store.warnings] == [(3, "an answer is empty, and has no loss")]
    plain = prepare(tmp_path, [{"prompt": "a", "completion": " "}], chat_template="none", loss=loss)
    assert (plain.without_loss, len(plain.warnings)) == (1, 1)


def test_an_empty_answer_of_a_pair_keeps_its_stop_token_as_a_target(tmp_path):
    store = prepare(tmp_path, [{"prompt": "a", "chosen": "b", "rejected": ""}], task="preference")
    assert supervised_texts(store) == ["b" + END, END]


def test_a_call_under_a_key_of_the_templates_own_is_no_empty_answer(tmp_path):
    row = chat("a", "")
    row["messages"][1]["function_calls"] = "add(x=1)"
    store = prepare(tmp_path, [row], chat_template=chatml_with("m.content ~ m.function_calls"))
    assert supervised_texts(store) == ["add(x=1)" + END]


def test_there_is_one_start_token_when_both_template_and_tokenizer_add_it(tmp_path):
    from tokenizers.processors import TemplateProcessing
    from transformers import PreTrainedTokenizerFast

    backend = pretrained(SMOLLM).backend_tokenizer
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<repo_name>", eos_token=END)
    bos = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("B $A", special_tokens=[("B", bos)])
    tokenizer.backend_tokenizer.enable_truncation(2)
    tokenizer.chat_template = "{{ bos_token }}" + CHATML
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    for row in (chat("a", "b"), {"text": "a b c"}, {"text": "<repo_name>a b c" + END}):
        ids = prepare(tmp_path, [row], tokenizer=tmp_path / "tokenizer")[0]["input_ids"].tolist()
        assert (ids[0], ids.count(bos)) == (bos, 1)
        assert "text" not in row or tokenizer.decode(ids) == "<repo_name>a b c" + END


def test_without_a_template_a_completion_follows_its_prompt_and_a_chat_is_refused(tmp_path):
    store = prepare(tmp_path, [{"prompt": "The sky is", "completion": " blue"}], tokenizer=GPT2)
    assert store[0]["input_ids"].tolist() == pretrained(GPT2)("The sky is blue<|endoftext|>")["input_ids"]
    assert supervised_texts(store) == [" blue<|endoftext|>"]
    with pytest.raises(ValueError, match=r"no chat template.*set chat_template"):
        prepare(tmp_path, [chat("a", "b")], tokenizer=GPT2, on_error="skip")


def test_a_tokenizer_without_offsets_works_too(tmp_path):
    from transformers import ByT5Tokenizer

    ByT5Tokenizer().save_pretrained(tmp_path / "byt5")
    store = prepare(tmp_path, [chat("a", "é", "c", "d")], tokenizer=tmp_path / "byt5", chat_template="chatml")
    assert supervised_texts(store) == ["é" + END, f"d{END}</s>"]


def test_targets_are_shifted_once_and_a_real_zero_is_a_target(tmp_path):
    rows = [{"input_ids": [1, 2, 3, 4, 5], "labels": [-100, -100, -100, 4, 5]}]
    store = prepare(tmp_path, [*rows, {"input_ids": [5, 0, 6, 0], "labels": [5, 0, 6, 0]}])
    labels = PackCollator("megatron", width=8, pad_token_id=0)([[store[0]], [store[1]]])["labels"]
    assert labels.tolist() == [[-100, -100, 4, 5] + [-100] * 4, [0, 6, 0] + [-100] * 5]
    assert store.supervised.tolist() == [2, 3]
    assert (store.vocab_digest, store.max_token_id) == (None, 6)


def test_ids_beyond_the_named_vocabulary_are_refused(tmp_path):
    with pytest.raises(ValueError, match="line 1: it holds the id 50,257"):
        prepare(tmp_path, [{"input_ids": [1, 50_257]}], tokenizer=GPT2)


def test_remote_code_runs_only_when_asked(tmp_path):
    from transformers import ByT5Tokenizer

    folder, trace = tmp_path / "custom", tmp_path / "ran"
    ByT5Tokenizer().save_pretrained(folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    code = f"from transformers import ByT5Tokenizer\nopen({str(trace)!r}, 'w').close()\nclass Own(ByT5Tokenizer): ...\n"
    (folder / "own.py").write_text(code)
    with pytest.raises(ValueError, match="set trust_remote_code: true"):
        prepare(tmp_path, [{"text": "a"}], tokenizer=folder)
    assert not trace.exists()
    assert len(prepare(tmp_path, [{"text": "a"}], tokenizer=folder, trust_remote_code=True)) == 1
    assert trace.exists()


def test_a_template_comes_from_a_file_and_takes_arguments(tmp_path):
    (tmp_path / "own.jinja").write_text("{{ greeting }}" + CHATML, encoding="utf-8-sig")
    store = prepare(tmp_path, [chat("a", "b")], chat_template=tmp_path / "own.jinja", template_args={"greeting": "Hi"})
    assert store.decode(store[0]["input_ids"]).startswith("Hi<|im_start|>user")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "assistent"}, "Did you mean 'assistant'"),
        ({"chat_template": "chatmll"}, "Did you mean 'chatml'"),
        ({"image_tokens": 0}, "image_tokens is 0"),
        ({"image_tokens": "auto"}, "or 'processor'"),
        ({"trust_remote_code": "no"}, "true or false"),
        ({"tokenizer": 5}, "tokenizer is 5"),
        ({"template_args": ["a"]}, "give a mapping"),
        ({"template_args": {"tools": []}}, "set anew for each row"),
        ({"on_error": "ignore"}, "'stop', 'skip'"),
        ({"ops": ["text_lenght_filter"]}, "text_length_filter"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        SourceOptions(**options)


@pytest.mark.parametrize("prompted", ["", "{% if add_generation_prompt %}", "{% if add_generation_prompt and tools %}"])
def test_empty_reasoning_that_the_prompt_fills_in_before_a_call_has_no_loss(tmp_path, prompted):
    template = (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}:"
        "{% if m.tool_calls %}<|START_THINKING|>{{ m.reasoning_content }}<|END_THINKING|>{{ m.tool_calls | tojson }}"
        "{% elif m.role == 'assistant' %}<|START_RESPONSE|>{% endif %}{{ m.content }}<|im_end|>{% endfor %}"
        + ("{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}" if prompted else "<|im_start|>assistant:")
        + (prompted or "{% if true %}")
        + "<|START_THINKING|><|END_THINKING|>{% endif %}"
    )
    function = {"name": "look", "arguments": {"at": "it"}}
    call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
    tools = [{"type": "function", "function": {"name": "look"}}]
    turns = [call, call | {"reasoning_content": "Hm"}, {"role": "assistant", "content": "No."}]
    rows = [{"messages": [{"role": "user", "content": "Look."}, turn], "tools": tools} for turn in turns]
    store = prepare(tmp_path, rows, chat_template=template)
    starts = [supervised_texts(store, index)[0][:20] for index in range(3)]
    assert starts == ['[{"type": "function"', "<|START_THINKING|>Hm", "<|START_RESPONSE|>No"]
