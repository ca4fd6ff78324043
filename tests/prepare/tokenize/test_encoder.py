from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packing.media.kinds import COSTS
from packing.prepare import SourceOptions
from packing.prepare.rows import Row
from packing.prepare.tokenize.answer_spans import TurnFinder
from packing.prepare.tokenize.encoder import Encoder
from packing.prepare.tokenize.templates import Template
from packing.pretrained.facts import CHATML, bytes_facts
from packing.pretrained.tokenizers import ByteTokenizer
from tests.prepare.support import chat

END = "<|im_end|>"


def encode(*rows, **options):
    encoder = Encoder(SourceOptions(on_error="skip", **options), bytes_facts(), Path("unused"))
    return encoder.encode([Row("rows", line, fields, fields.pop("notes", ())) for line, fields in enumerate(rows, 1)])


def targets(encoded):
    return ByteTokenizer().decode(encoded.per_token["tokens"][encoded.per_token["loss"]].tolist())


def listed(columns):
    return {name: values.tolist() for name, values in columns.items()}


def test_each_shape_of_row_gives_its_columns():
    encoded = encode({"text": "ab"}, {"input_ids": [70_000, 1]}, {"prompt": "a", "completion": "b", "plain": True})
    assert listed(encoded.per_token) == {
        "tokens": [97, 98, 256, 70_000, 1, 97, 98, 256],
        "loss": [True] * 5 + [False, True, True],
    }
    assert listed(encoded.per_sample) == {
        "lengths": [3, 2, 3],
        "supervised": [2, 1, 2],
        "media": [0, 0, 0],
        **{cost: [0, 0, 0] for cost in COSTS},
        "sequences": [1, 1, 1],
        "is_document": [True, True, False],
    }
    assert listed(encode().per_token) == {"tokens": [], "loss": []}


@pytest.mark.parametrize("loss", ["assistant", "last_turn", "all"])
def test_only_the_answers_of_a_pair_are_targets(loss):
    encoded = encode({"sequences": [chat("q", "shared", "r", "good"), chat("q", "shared", "r", "bad")]}, loss=loss)
    assert targets(encoded) == f"good{END}bad{END}"
    first, second = encoded.per_sequence["sequence_lengths"].tolist()
    assert (first - second, encoded.per_sample["lengths"].tolist()) == (1, [first + second])


def test_kept_values_that_do_not_fit_break_their_row_alone():
    def row(text, **keep):
        return {"text": text, "keep": {"reward": 1, "scores": [0.5] * (len(text) + 1)} | keep, "notes": [text]}

    encoded = encode(row("a"), row("b", scores=[1]), row("c", reward=[1, 1]), row("de", reward=2, scores=[1, 2, 3]))
    assert [(error.line, error.reason) for error in encoded.errors] == [
        (2, "its 'scores' has 1 numbers for 2 tokens; give one for each token"),
        (3, "its 'reward' is not one number, as that of the rows before it is"),
    ]
    assert encoded.per_token["keep.scores"].tolist() == [0.5, 0.5, 1, 2, 3]
    assert encoded.per_sample["keep.reward"].tolist() == [1, 2]
    assert (encoded.positions.tolist(), encoded.notes) == ([0, 3], {"a": [0], "de": [1]})
    assert targets(encoded) == "a<|endoftext|>de<|endoftext|>"


def test_half_of_a_character_is_a_broken_row():
    encoded = encode({"text": "a\ud83d"}, {"text": "b"})
    assert (encoded.positions.tolist(), encoded.errors[0].line) == ([1], 1)


@pytest.mark.parametrize("shown", ["", " | trim", ".lstrip()", ".split('</think>')[-1]", " | replace('a', 'b')"])
@given(st.lists(st.lists(st.sampled_from(["a", " ", "\n", "user", "</think>", END])).map("".join), min_size=1))
def test_a_filled_form_places_the_turns_as_markers_do(shown, texts):
    template = Template(CHATML.replace("message['content']", f"message['content']{shown}"), {})
    messages = chat(*texts)["messages"]
    quick, slow = (TurnFinder(template, ["<|im_start|>", END], END, [END]) for _ in range(2))
    padded = chat("q\n", " r ")["messages"]
    assert quick._forms.answers(padded, template.render(padded))
    slow._forms.answers = lambda *_: None
    if quick._forms.answers(messages, template.render(messages)) is not None:
        assert quick.find(messages) == slow.find(messages)
