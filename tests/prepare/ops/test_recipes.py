"""From a recipe to the token store, the plan's folder and the command's report."""

import json
import subprocess
import sys

import pytest

from packing.cli import main
from packing.prepare import SourceOptions, prepare_source
from tests.prepare.ops.helpers import own, picture

MINE = """
from packing.prepare import Filter
class NoSpam(Filter):
    def process_batched(self, samples):
        return ["spam" not in text for text in self.shared("text", samples)]
"""


def write(path, rows):
    path.write_text("".join(json.dumps({"text": row} if isinstance(row, str) else row) + "\n" for row in rows))
    return path


def recipe(folder, ops, **source):
    settings = {"tokenizer": "bytes", "max_length": 80, "oversize": "keep", "ops": ["whitespace_normalization_mapper"]}
    sources = [{"name": "web", "path": "*.jsonl", "ops": ops, **source}]
    (folder / "mix.yaml").write_text(json.dumps({**settings, "sources": sources}))
    return str(folder / "mix.yaml")


def test_any_number_of_workers_stores_the_first_of_each_row_and_the_same_report(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    files = [write(tmp_path / f"{n}.jsonl", [f"row {n}", "spam", f"row  {n + 1} ", "row 0"]) for n in range(4)]
    ops = ["whitespace_normalization_mapper", "document_deduplicator", "mine.NoSpam"]
    options = SourceOptions(ops=ops, ops_folder=str(tmp_path))
    one, two = (prepare_source(files, options, cache_dir=tmp_path / f"cache{n}", num_workers=n) for n in (1, 2))
    for store in one, two:
        assert [store.decode(store.tokens(i)[0][:-1]) for i in range(len(store))] == [f"row {n}" for n in range(5)]
        assert [store.origin(i) for i in range(len(store))] == [(str(files[0]), 1), *((str(f), 3) for f in files)]
    assert (one.fingerprint, one.ops_report) == (two.fingerprint, two.ops_report)
    assert [step["rows_out"] for step in one.ops_report["steps"]] == [16, 6, 5]
    assert one.ops_report["steps"][1]["examples"][1]["reason"] == "the same as line 3 of 0.jsonl"


def test_a_changed_argument_builds_the_store_anew(tmp_path):
    file = write(tmp_path / "a.jsonl", ["a", "ab", "abc"])
    stores = [prepare_source(file, SourceOptions(ops=[{"text_length_filter": {"min_len": n}}])) for n in (2, 3, 2)]
    assert [len(store) for store in stores] == [2, 1, 2]
    assert stores[0].folder == stores[2].folder != stores[1].folder


def test_a_broken_image_passes_the_filter_and_is_skipped_on_request(tmp_path):
    for name, data in {"broken": b"?", "small": picture(4, 4), "large": picture(40, 40)}.items():
        (tmp_path / f"{name}.jpg").write_bytes(data)
    rows = [{"image": f"{name}.jpg", "caption": "A picture."} for name in ("broken", "small", "large")]
    files = [write(tmp_path / "a.jsonl", rows), write(tmp_path / "b.jsonl", rows[2:])]
    ops = [{"image_shape_filter": {"min_width": 10}}, "document_deduplicator"]
    store = prepare_source(files, SourceOptions(ops=ops, on_error="skip", image_tokens=2), num_workers=1)
    assert (len(store), store.origin(0), store.skipped) == (1, (str(files[0]), 3), 1)


def test_a_build_writes_insights_and_inspect_shows_each_step(tmp_path, capsys):
    write(tmp_path / "a.jsonl", ["x" * n for n in range(1, 101)] * 3)
    plan = tmp_path / "plan"
    assert not main(["build", recipe(tmp_path, [{"text_length_filter": {"min_len": 21}}]), "-o", str(plan)])
    steps = json.loads((plan / "insight_mining" / "insight_mining.json").read_text())["sources"]["web"]
    assert {name: [found["significant"] for found in step.values()] for name, step in steps.items()} == {
        "1_whitespace_normalization_mapper": [False],
        "2_text_length_filter": [True],
        "3_oversize": [True],
    }
    capsys.readouterr()
    assert not main(["inspect", str(plan)])
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("300 in, 240 out", "240 in, 177 out", "text_len is 1", "shifts tokens"))


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        (["document_dedup"], "Did you mean 'document_deduplicator'?"),
        ([{"text_length_filter": {"min_len": 9}}], "step 2, text_length_filter, removed every row of source 'web'"),
        ([{"replace_content_mapper": {"pattern": "x"}}, own("Reciprocal")], "a.jsonl, line 2: operator Reciprocal"),
    ],
)
def test_a_mistake_ends_a_build_with_its_cause(tmp_path, capsys, ops, message):
    write(tmp_path / "a.jsonl", ["abc", "x"])
    assert main(["build", recipe(tmp_path, ops, on_error="skip"), "-o", str(tmp_path / "plan")]) == 2
    assert message in " ".join(capsys.readouterr().err.split())


def test_planning_does_not_import_the_operators():
    code = "import sys, packing; packing.build_plan; print('packing.prepare.ops' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
