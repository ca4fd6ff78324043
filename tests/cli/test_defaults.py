"""With no option set, the command does the right thing or refuses, and `inspect` tells the rest."""

import html
import json
import re
from pathlib import Path

import pytest

from tests.prepare.support import chat, write_rows


def report_of(packplan, line):
    return json.loads(packplan(f"inspect {line} --json").out)


def test_long_documents_are_split_unless_a_policy_is_given(packplan):
    write_rows(Path("a.jsonl"), [{"text": "x" * 249}, {"text": "short"}])
    report = report_of(packplan, "a.jsonl --max-length 100")
    assert (report["dropped"], report["refusal"]) == (0, None)
    assert report["tokens"] >= 256
    report = report_of(packplan, "a.jsonl --max-length 100 --oversize-policy drop")
    assert (report["dropped"], report["tokens"], report["refusal"]) == (1, 6, None)
    assert "`oversize: split`" in report["warnings"][0]["message"]


@pytest.fixture
def long_chat(packplan):
    write_rows(Path("a.jsonl"), [chat(f"{n}?", "Yes.") for n in range(9)] + [chat("Why?", "x" * 300)])


def test_inspect_says_that_training_would_be_refused(packplan, long_chat):
    status, out, err = packplan("inspect a.jsonl --max-length 100 --html page.html")
    assert (status, "1 sample dropped" in out) == (0, True)
    assert err.startswith("warning: Training and `build` would be refused: ")
    assert "would be refused" in Path("page.html").read_text()
    assert report_of(packplan, "a.jsonl --max-length 100")["refusal"] in err
    assert packplan("show a.jsonl --max-length 100 --pack 0").status == 0


def test_build_refuses_to_drop_much_and_its_remedies_work(packplan, long_chat):
    status, _, err = packplan("build a.jsonl --max-length 100 -o plan")
    assert (status, Path("plan/manifest.json").exists()) == (2, False)
    longest = report_of(packplan, "a.jsonl --max-length 1000")["lengths"]["max"]
    assert re.search(rf"\b{longest}\b", err)
    assert packplan(f"build a.jsonl --max-length {longest} -o plan").status == 0
    assert packplan("build a.jsonl --max-length 100 --oversize-policy drop -o plan").status == 0


def test_build_refuses_to_drop_much_of_a_file_of_lengths(packplan):
    Path("a.txt").write_text("6\n4\n11\n")
    assert report_of(packplan, "a.txt --max-length 10")["refusal"]
    assert (packplan("build a.txt --max-length 10 -o plan").status, Path("plan").exists()) == (2, False)
    assert packplan("build a.txt --max-length 10 --oversize-policy drop -o plan").status == 0


@pytest.mark.filterwarnings("error")
def test_notes_are_no_warnings_and_inspect_shows_those_of_every_source(packplan):
    for number in range(7):
        write_rows(Path(f"{number}.jsonl"), [chat("a", "b"), chat("c", ""), "{oops"])
    sources = [{"name": f"s{number}", "path": f"{number}.jsonl"} for number in range(7)]
    Path("mix.yaml").write_text(
        json.dumps({"tokenizer": "bytes", "max_length": 99, "on_error": "skip", "sources": sources})
    )
    assert packplan("build mix.yaml -o plan").status == 0
    for given in "mix.yaml", "plan":
        _, out, err = packplan(f"inspect {given} --html page.html")
        assert "warning" not in err
        for source in report_of(packplan, given)["sources"]:
            name, (note,) = source["name"], source["row_notes"]
            assert (source["skipped_rows"], source["without_loss"], note["rows"], note["line"]) == (1, 1, 1, 2)
            for shown in out, html.unescape(Path("page.html").read_text()):
                assert f"'{name}' had 1 row skipped" in shown
                assert f"'{name}' serves 1 sample (50.0%) with no token under loss" in shown
                assert f"{note['file']}:2): {note['message']}" in shown


def test_all_refusals_are_printed_as_lines(packplan):
    write_rows(Path("a.jsonl"), [chat("a", "b"), "{oops", "{oops"])
    status, _, err = packplan("inspect a.jsonl --max-length 99")
    assert (status, "2 of its 3 rows cannot be used:\n  2 rows, first at " in err) == (2, True)


LAST_REASONING_ONLY = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_a_row_of_several_samples_keeps_its_line_through_skipping_and_deduplicating(packplan):
    thinking = chat("One?", "Yes.", "Two?", "No.")
    for turn, thought in zip(thinking["messages"][1::2], ("First.", "Second."), strict=True):
        turn["reasoning_content"] = thought
    write_rows(Path("a.jsonl"), [thinking, chat("Bad?", "\ud800"), thinking, chat("Three?", "Maybe.")])
    source = {"name": "a", "path": "a.jsonl", "ops": ["document_deduplicator"]}
    keys = {"max_length": 400, "chat_template": LAST_REASONING_ONLY, "on_error": "skip", "sources": [source]}
    Path("mix.yaml").write_text(json.dumps(keys))
    out = packplan("show mix.yaml --pack 0").out
    assert sorted(re.findall(r"a:(\d)  \S*a\.jsonl:(\d)", out)) == [("0", "1"), ("1", "1"), ("2", "4")]
    assert (out.count("First."), out.count("Second.")) == (1, 1)
    (source,) = report_of(packplan, "mix.yaml")["sources"]
    assert (source["samples"], source["skipped_rows"]) == (3, 1)
    assert all(note["rows"] == 1 for note in source["row_notes"])
