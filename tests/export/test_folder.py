import json
import tracemalloc

import datasets
import pytest
from PIL import Image

from packing import MixedPackedDataloader
from packing.cli import main
from packing.collate import hf_rows
from packing.export import write_export
from tests.export.runs import exported, served


@pytest.fixture
def export(tmp_path, monkeypatch, capsys):
    """Exports these rows to `out`, and gives what the command said."""
    monkeypatch.chdir(tmp_path)

    def run(rows, *flags, to="trl"):
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        status = main(["export", "a.jsonl", "--max-length", "256", "--to", to, "-o", "out", *flags])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("to", ["llama-factory", "axolotl"])
def test_a_saved_export_opens_with_every_split_and_names_its_plan(tmp_path, to):
    settings = exported(tmp_path, to, test=0.2)
    about = json.loads((tmp_path / "my [packs]/packplan.json").read_text())
    assert (about["format"], about["plan"], about["settings"]) == (to, served(tmp_path).plan.fingerprint, settings)
    for split, rows in datasets.load_from_disk(str(tmp_path / "my [packs]")).items():
        assert about["splits"].pop(split)["packs"] == len(rows)
        for row, pack in zip(rows, served(tmp_path, split), strict=True):
            ids = [token for sample in pack for token in sample["input_ids"].tolist()]
            assert row["input_ids"][: len(ids)] == ids
    assert not about["splits"]


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"image": "a.png", "caption": "Red."}, [], "source 'a' has images, which TRL's"),
        ({"prompt": "?", "chosen": "a", "rejected": "b"}, ["--set", "task=preference"], "has samples of several"),
        ({"text": "a", "score": 1}, ["--set", "keep=score"], "has the column 'score'"),
        ({"text": "a"}, ["--set", "layout=pack_samples"], "`layout: pack_samples`"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_name(export, tmp_path, row, flags, message):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "a.png")
    status, out, err = export([row], *flags)
    assert (status, out) == (2, "") and message in err
    assert not list(tmp_path.glob("*out*"))


def test_trees_are_exported_flat_where_that_fits_and_else_refused(export, tmp_path):
    rows = [{"prompt": "q" * 80, "completion": f"{n}"} for n in range(5)]
    assert export(rows[:2], "--set", "share_prefixes=true")[0] == 0
    [row] = datasets.Dataset.from_parquet(str(tmp_path / "out/train/packs.parquet"))
    assert len(row["input_ids"]) == sum(row["seq_lengths"]) > 160
    status, _, err = export(rows, "--set", "share_prefixes=true")
    assert status == 2 and "plan without share_prefixes" in err


def test_an_export_is_replaced_whole_or_not_at_all_and_nothing_else_is(export, tmp_path, monkeypatch):
    def files():
        return {path: path.read_bytes() for path in tmp_path.glob("*out*/**/*") if path.is_file()}

    rows = [{"text": f"row {n}"} for n in range(99)]
    assert export(rows, "--set", "validation=0.5", to="axolotl")[0] == 0
    before = files()
    with monkeypatch.context() as patch:
        patch.setattr(MixedPackedDataloader, "__getitem__", lambda *_: (_ for _ in ()).throw(OSError("disk full")))
        assert export(rows)[0] == 2
    assert files() == before
    assert export(rows)[0] == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["packplan.json", "train"]
    (tmp_path / "out/notes.txt").write_text("Mine.")
    assert "holds notes.txt, which is no part of an export" in export(rows)[2]


def test_bridge_is_told_the_width_of_an_extended_pack(export):
    assert (
        "cfg.model.seq_length = 301\n" in export([{"text": "x" * 300}], "--oversize-policy", "extend", to="bridge")[1]
    )


def test_memory_does_not_grow_with_the_plan(tmp_path, monkeypatch):
    monkeypatch.setattr(hf_rows, "_TOKENS_AT_A_TIME", 1 << 14)
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "x" * 4095}) + "\n")

    def peak(epochs):
        sources = [{"path": str(tmp_path / "a.jsonl"), "epochs": epochs}]
        packs = MixedPackedDataloader.from_recipe({"tokenizer": "bytes", "max_length": 4096, "sources": sources})
        tracemalloc.start()
        write_export({"train": packs}, "trl", tmp_path / "out")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)  # Imports.
    assert peak(400) < 1.5 * peak(20)
