"""The command on continued plans, pieces of documents and preference pairs."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from packing import MixedPackedDataloader, PackPlan
from tests.prepare.support import write_rows

CONTINUING = "--continue-from first --step 5 --global-batch-size 4"


def notes(numbers):
    return [{"text": f"note {n} " + "x" * (n % 23)} for n in numbers]


def served(folder):
    dataset = MixedPackedDataloader.from_recipe(folder)
    return [[dataset.datasets[0].decode(sample["input_ids"]).split()[1] for sample in pack] for pack in dataset]


def recipe_with(source, **keys):
    Path("mix.yaml").write_text(json.dumps({"tokenizer": "bytes", "max_length": 96, **keys, "sources": [source]}))


@pytest.fixture
def first(packplan):
    write_rows(Path("notes.jsonl"), notes(range(200)))
    recipe_with("notes.jsonl")
    assert packplan("build mix.yaml -o first").status == 0
    return served("first")


def test_a_run_goes_on_from_a_step_with_other_rows(packplan, first):
    write_rows(Path("notes.jsonl"), notes(range(219, -1, -1)))
    assert packplan(f"build mix.yaml -o second {CONTINUING} --multiple-of 4").status == 0
    second = served("second")
    assert second[:20] == first[:20] and len(second) % 4 == 0
    assert Counter(row for pack in second for row in pack) == Counter(map(str, range(220)))

    assert "step 5 differs" in packplan("diff first second --global-batch-size 4").out
    assert "step 5 differs" in packplan("diff second first --global-batch-size 4").out
    verified = packplan("verify second")
    assert verified.status == 0 and "after the 20 packs already served" in verified.out
    assert "the plan that this one continues" in packplan("show second --step 4 --global-batch-size 4").out
    continues = json.loads(packplan("inspect second --json").out)["continues"]
    assert continues == [{"fingerprint": PackPlan.load("first").fingerprint, "packs": 20}]


def test_a_summary_counts_the_steps_that_the_user_has_in_mind(packplan, first):
    assert "at 4 packs a step" in packplan(f"build mix.yaml -o second {CONTINUING}").out
    steps = json.loads(packplan("inspect mix.yaml --multiple-of 12 --json").out)["steps"]
    assert steps.items() >= {"assumed": True, "global_batch_size": 12, "data_parallel_size": 4, "remainder": 0}.items()


def test_a_step_that_show_printed_can_be_excluded_and_later_ones_skipped(packplan, first):
    Path("bad.txt").write_text(packplan("show first --step 9 --global-batch-size 4").out)
    assert packplan(f"build mix.yaml -o second {CONTINUING} --skip-steps 2 --exclude bad.txt").status == 0
    kept = first[:20] + first[28:36] + first[40:]
    assert sorted(row for pack in served("second") for row in pack) == sorted(row for pack in kept for row in pack)


def test_a_plan_of_lengths_is_continued(packplan):
    np.save("a.npy", np.arange(300) % 40 + 1)
    assert packplan("build a.npy --max-length 64 -o first").status == 0
    np.save("a.npy", np.arange(330) % 40 + 1)
    assert packplan(f"build a.npy --max-length 64 -o second {CONTINUING}").status == 0
    old, new = PackPlan.load("first"), PackPlan.load("second")
    assert list(new)[:20] == list(old)[:20] and sorted(new.indices) == list(range(330))
    assert packplan("verify second").status == 0


def test_continuing_needs_the_plan_the_step_and_its_size(packplan, first):
    result = packplan("build mix.yaml -o second --continue-from first --step 5")
    assert result.status == 2 and "--global-batch-size" in result.err


def test_the_advice_for_a_lost_document_works_and_show_places_its_pieces(packplan):
    write_rows(Path("notes.jsonl"), [{"text": "y" * 249}, *notes(range(300))])
    recipe_with("notes.jsonl", oversize_policy="drop")
    assert "`oversize: split`" in packplan("inspect mix.yaml").err
    recipe_with({"path": "notes.jsonl", "oversize": "split"})
    assert packplan("build mix.yaml -o plan").status == 0
    assert json.loads(packplan("inspect plan --json").out)["dropped"] == 0
    assert "notes.jsonl:1  (tokens 96 to 191 of a document of 250)" in packplan("show plan --sample notes:1").out
    assert packplan("verify plan").status == 0


def test_a_pair_is_shown_as_its_two_answers(packplan):
    write_rows(Path("pairs.jsonl"), [{"prompt": "2+2?", "chosen": "four", "rejected": "five!"}] * 3)
    recipe_with({"path": "pairs.jsonl", "task": "preference"}, align=8)
    assert packplan("build mix.yaml -o plan").status == 0
    chosen, rejected = packplan("show plan --sample pairs:0").out.split("    rejected, ")
    assert "    chosen, " in chosen and "⟦four" in chosen and "⟦five!" in rejected
    assert packplan("verify plan").status == 0


def test_what_was_noted_of_files_and_held_out_rows_reaches_the_json_and_the_page(packplan):
    write_rows(Path("notes.jsonl"), [row | {"licence": "open"} for row in notes(range(30))])
    write_rows(Path("held.jsonl"), notes([3, 4, 99]))
    Path("empty.jsonl").touch()
    recipe_with({"path": ["notes.jsonl", "empty.jsonl"], "validation": "held.jsonl"})
    result = packplan("inspect mix.yaml --json --html page.html")
    report, page = json.loads(result.out), Path("page.html").read_text()
    assert report["sources"][0]["unread_columns"] == ["licence"]
    assert report["trained_held_out"] == {"validation": 0}
    assert report["sources"][0]["left_out"] == {"held_out_elsewhere": 2}
    text = packplan("inspect mix.yaml").out
    for told in "licence", "have no rows":
        assert told in result.out and told in page and told in text
    assert "2 shared with held-out data" in text
