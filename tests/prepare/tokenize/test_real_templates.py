"""Every chat template that trl ships, against an oracle. A chat comes out right, warned of or refused."""

import dataclasses
import itertools
from unittest import mock

import pytest

from packing.prepare import SourceOptions
from packing.prepare.corrections import correction_in
from packing.prepare.rows import Row
from packing.prepare.tokenize.encoder import Encoder
from packing.prepare.tokenize.pretrained import backend_file, tokenizer_facts
from packing.prepare.tokenize.template import TODAY
from tests.prepare.tokenize import oracle
from tests.prepare.tokenize.processors import byte_tokenizer, trl_templates

TEMPLATES = trl_templates()
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": PARAMETERS}}
    for name in ("get_weather", "get_tides")
]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, city):
    return {"type": "function", "id": f"id{city:0>7}", "function": {"name": name, "arguments": {"city": city}}}


def result(content, name, city):
    return say("tool", content, name=name, tool_call_id=f"id{city:0>7}")


ASK, AGAIN = say("user", "Question one?"), say("user", "Question two?")
ANSWER, LAST = say("assistant", "Answer one."), say("assistant", "Answer two.")
CALL = say("assistant", "", tool_calls=[call("get_weather", "Oslo")])
CALLS = say("assistant", "", tool_calls=[call("get_weather", "Oslo"), call("get_tides", "Bergen")])
RESULTS = [result("Result one", "get_weather", "Oslo"), result("Result two", "get_tides", "Bergen")]
CHATS = {
    "one turn": [ASK, ANSWER],
    "several turns": [say("system", "Be brief."), ASK, ANSWER, AGAIN, LAST],
    "a call": [ASK, CALL, RESULTS[0], ANSWER],
    "a last call": [ASK, CALL],
    "parallel calls": [ASK, CALLS, *RESULTS, ANSWER],
    "reasoning": [ASK, ANSWER | {"reasoning_content": "Hm one"}],
    "earlier reasoning": [ASK, ANSWER | {"reasoning_content": "Hm one"}, AGAIN, LAST | {"reasoning_content": "Hm two"}],
    "reasoning and a call": [ASK, CALL | {"reasoning_content": "Hm one"}, RESULTS[0], ANSWER],
}


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """One tokenizer with the control tokens of all the templates."""
    folder = tmp_path_factory.mktemp("stand_in")
    tokenizer = byte_tokenizer([*oracle.control_tokens(TEMPLATES.values()), "<|endoftext|>"], bos_token="<s>")
    options = SourceOptions(tokenizer=tokenizer)
    facts = tokenizer_facts(options, folder)
    with mock.patch("transformers.utils.chat_template_utils.datetime", now=lambda: TODAY):
        yield tokenizer, options, facts, backend_file(facts, folder)


def forms_of(tokenizer, template, chat, arguments):
    """The chat in each form that transformers renders, with that rendering."""
    # Some templates read this key, and older transformers leaves it to the caller.
    chat = [turn | {"thinking": turn["reasoning_content"]} if "reasoning_content" in turn else turn for turn in chat]
    for messages in (chat, oracle.with_argument_text(chat), oracle.with_parts(chat)):
        try:
            yield messages, oracle.rendering(tokenizer, template, messages, **arguments)
        except Exception:
            continue


def said_in(message):
    calls = [each["function"] for each in message.get("tool_calls", ())]
    return [message["content"], *(each["name"] for each in calls), *(each["arguments"]["city"] for each in calls)]


def check(stand_in, name, chat):
    tokenizer, options, facts, file = stand_in
    template, stops = TEMPLATES[name], oracle.stops_of(name)
    tools = TOOLS if any("tool_calls" in message for message in chat) else None
    arguments = {"tools": tools, "eos_token": stops[0]}
    own = {"templates": {"default": template}, "named_tokens": facts.named_tokens | {"eos_token": stops[0]}}
    encoder = Encoder(options, dataclasses.replace(facts, stop_tokens=stops, **own), file)
    encoded = encoder.encode([Row("chat", 1, {"messages": chat, "tools": tools})])
    forms = list(forms_of(tokenizer, template, chat, arguments))
    answers = [message for message in chat if message["role"] == "assistant"]
    if encoded.errors:  # Only where transformers refuses too, or loses an answer or a call.
        assert not any(
            all(piece in text for each in answers for piece in said_in(each)[:1] + said_in(each)[-1:])
            for _, text in forms
        )
        return
    ids, loss = (encoded.per_token[key].tolist() for key in ("tokens", "loss"))
    notes = " ".join(note for note in encoded.notes if not correction_in(note))
    text = tokenizer.decode(ids)
    assert text in [each for _, each in forms]
    assert ids == tokenizer(text, add_special_tokens=False)["input_ids"]
    messages = next(messages for messages, each in forms if each == text)
    texts = [message["content"] for message in chat]
    if any(piece not in text for message in chat for piece in said_in(message)):
        assert "leaves out" in notes
        return
    runs = itertools.groupby(zip(ids, loss, strict=True), key=lambda pair: pair[1])
    targets = [tokenizer.decode([token for token, _ in run]) for has_loss, run in runs if has_loss]
    expected = oracle.generated(tokenizer, template, messages, texts, stops, **arguments)
    assert len(targets) == len(expected)
    for target, message, (start, opening, end, stopped) in zip(targets, answers, expected, strict=True):
        if stopped:
            assert target in (text[start:end], opening + text[start:end])
        else:
            assert text[start:end].startswith(target)
            assert all(piece in target for piece in said_in(message))
            assert "stop" in notes
        assert message.get("reasoning_content", "") in target or "reasoning" in notes
    assert all(stopped for *_, stopped in expected) == ("stop" not in notes), notes


# Those that trl has patched for training differ little from the models' own.
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] if "_training" in name else []) for name in TEMPLATES]
)
def test_the_targets_are_what_the_model_would_generate(stand_in, name):
    for chat in CHATS.values():
        check(stand_in, name, chat)
