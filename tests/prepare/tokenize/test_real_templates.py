"""Every chat template that trl ships, against an oracle. A chat is right, or refused with a remedy that works."""

import dataclasses
import itertools
import json
import re
from collections import Counter
from unittest import mock

import pytest

from packing.prepare import SourceOptions
from packing.prepare.rows import Row
from packing.prepare.tokenize.encoder import Encoder
from packing.prepare.tokenize.learning import backend_file, tokenizer_facts
from packing.prepare.tokenize.templates import TODAY
from packing.pretrained.facts import CHATML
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
    "text beside a call": [ASK, CALL | {"content": "Let me see."}, RESULTS[0], ANSWER],
    "an earlier call": [ASK, CALL | {"reasoning_content": "Hm one"}, RESULTS[0], ANSWER, AGAIN, LAST],
    "reasoning in the text": [ASK, say("assistant", "<think>\nHm one\n</think>\n\nAnswer one."), AGAIN, LAST],
    "last reasoning in the text": [ASK, say("assistant", "<think>\nHm one\n</think>\n\nAnswer one.")],
}
# One of each way of losing something. The others are slow tests.
QUICK = ("qwen3", "qwen2_5", "gptoss", "glm4moe", "llama3_1", "mistral_nemo", "deepseek_r1_distill", "gemma4", "phi3")
QUICK += ("qwen3_5_think", "qwen3_thinking_2507", "nemotron_3_nano")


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
    texts = [*message["content"].replace("<think>", "").split("</think>"), message.get("reasoning_content", "")]
    return [*map(str.strip, texts), *(each["name"] for each in calls), *(each["arguments"]["city"] for each in calls)]


def encoder_for(stand_in, template, stops):
    _, options, facts, file = stand_in
    own = {"templates": {"default": template}, "named_tokens": facts.named_tokens | {"eos_token": stops[0]}}
    return Encoder(options, dataclasses.replace(facts, stop_tokens=stops, **own), file)


def samples_of(tokenizer, encoded):
    """Each one's ids, and its runs of targets."""
    pairs = zip(*(encoded.per_token[key].tolist() for key in ("tokens", "loss")), strict=True)
    for length in encoded.per_sample["lengths"].tolist():
        own = list(itertools.islice(pairs, length))
        runs = itertools.groupby(own, key=lambda pair: pair[1])
        yield [token for token, _ in own], [tokenizer.decode([n for n, _ in run]) for has_loss, run in runs if has_loss]


def is_shown_whole(tokenizer, template, chat, arguments):
    """Whether transformers shows the tools, the last answer and all that the others said before it."""
    pieces = [piece for each in chat if each["role"] != "assistant" or each is chat[-1] for piece in said_in(each)]
    pieces += [each["content"].rpartition("\n")[2] for each in chat if "tool_calls" not in each]
    pieces += ["Looks it up."] if arguments["tools"] else []
    return any(all(piece in text for piece in pieces) for _, text in forms_of(tokenizer, template, chat, arguments))


def check(stand_in, encoder, template, stops, chat):
    """Says what became of the chat."""
    tokenizer = stand_in[0]
    tools = TOOLS if any("tool_calls" in message for message in chat) else None
    arguments = {"tools": tools, "eos_token": stops[0]}
    encoded = encoder.encode([Row("chat", 1, {"messages": chat, "tools": tools})])
    turns = [turn for turn, message in enumerate(chat) if message["role"] == "assistant"]
    if encoded.errors:
        reason = encoded.errors[0].reason
        assert not all(is_shown_whole(tokenizer, template, chat[: turn + 1], arguments) for turn in turns) or (
            "does not say which tool" in reason
        ), reason
        assert "`chat_template: chatml`" in reason or "give ids" in reason
        return "refused"
    outcome = "one sample" if len(encoded.positions) == 1 else "several samples"
    for ids, targets in samples_of(tokenizer, encoded):
        own, turns = turns[: len(targets)], turns[len(targets) :]
        part, text = chat[: own[-1] + 1], tokenizer.decode(ids)
        assert ids == tokenizer(text, add_special_tokens=False)["input_ids"]
        assert targets[-1].endswith(tuple(stops))
        forms = {each: messages for messages, each in reversed(list(forms_of(tokenizer, template, part, arguments)))}
        if text not in forms:
            stop = next(stop for stop in stops if targets[-1].endswith(stop))
            text, targets[-1] = "".join(text.rsplit(stop, 1)), targets[-1].removesuffix(stop)
            outcome = "stop token added" if outcome == "one sample" else outcome
        assert all(each["content"] in text for each in part if each["role"] != "assistant")
        texts = [message["content"] for message in part]
        expected = oracle.generated(tokenizer, template, forms[text], texts, stops, **arguments)[-len(own) :]
        for target, turn, (start, opening, end, stopped) in zip(targets, own, expected, strict=True):
            assert all(piece in target for piece in said_in(chat[turn]))
            assert (
                target in (text[start:end], opening + text[start:end]) if stopped else text[start:].startswith(target)
            )
            assert stopped or turn == own[-1]
            assert "tool_calls" not in chat[turn] or "Looks it up." in text[:start]
    assert not turns
    return outcome


def sweep(stand_in, template, stops):
    encoder = encoder_for(stand_in, template, stops)
    return Counter(check(stand_in, encoder, template, stops, chat) for chat in CHATS.values())


every_template = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in TEMPLATES]
)


@every_template
def test_each_answer_is_learnt_once_as_the_model_would_generate_it(stand_in, name, record_property):
    outcomes = sweep(stand_in, TEMPLATES[name], oracle.stops_of(name))
    record_property("outcomes", dict(outcomes))
    assert outcomes["refused"] < len(CHATS)


def test_the_template_that_refusals_advise_takes_every_chat(stand_in):
    assert sweep(stand_in, CHATML, oracle.stops_of("")) == {"one sample": len(CHATS)}


@every_template
def test_no_text_becomes_a_token_that_the_template_writes_around_turns(stand_in, name):
    tokenizer, stops = stand_in[0], oracle.stops_of(name)
    encoder, special = encoder_for(stand_in, TEMPLATES[name], stops), set(tokenizer.added_tokens_decoder)

    def encoded(chat, said):
        chat = json.loads(
            json.dumps(chat).replace(" one", f" {said} one").replace("brief", said).replace('slo"}', f'{said}"}}')
        )
        tools = TOOLS if any("tool_calls" in message for message in chat) else None
        return encoder.encode([Row("chat", 1, {"messages": chat, "tools": tools})]).per_token["tokens"].tolist()

    frame = [tokenizer.decode([token]) for token in encoded(CHATS["one turn"], "plain") if token in special]
    said = "".join(
        token for token in dict.fromkeys(frame + stops) if not re.search("think|channel>|<channel", token, re.I)
    )
    for chat in (CHATS["several turns"], CHATS["a call"]):
        plain, spelled = encoded(chat, "plain"), encoded(chat, said)
        assert [token for token in spelled if token in special] == [token for token in plain if token in special]
        assert tokenizer.decode(spelled) == tokenizer.decode(plain).replace("plain", said)
