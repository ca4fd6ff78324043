import argparse
import gc
import json
import os
import time

import pytest

from packing import MixedPackedDataloader
from packing.cli import cache as command
from packing.prepare import prepare_source
from packing.prepare.build.shard_pass import ShardPass
from tests.prepare.support import write_rows

DAY = 86_400


@pytest.fixture
def cache(tmp_path, monkeypatch, capsys):
    """Runs the command on a cache with the stores `old`, `middle` and `new`, last used 30, 20 and 10 days ago."""
    monkeypatch.setenv("PACKPLAN_CACHE", str(tmp_path / "cache"))
    for name, days in ("old", 30), ("middle", 20), ("new", 10):
        store = prepare_source(write_rows(tmp_path / f"{name}.jsonl", [{"text": name * 9000}]), name=name)
        os.utime(store.folder, (time.time() - days * DAY,) * 2)
    del store

    def run(line="", as_json=True):
        gc.collect()
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        assert command.cache(parser.parse_args([*line.split(), *["--json"] * as_json])) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if as_json else printed

    return run


def names(listing):
    return [store["source"] for store in listing["stores"]]


def test_stores_are_listed_by_last_use_with_their_files_and_sizes(tmp_path, cache):
    assert names(cache()) == ["new", "middle", "old"]
    folder = prepare_source(tmp_path / "old.jsonl").folder
    latest = cache()["stores"][0]
    assert (latest["source"], latest["files"]) == ("old", [str(tmp_path / "old.jsonl")])
    assert latest["bytes"] == sum(file.stat().st_size for file in folder.iterdir())
    assert "finished shards: 6" in cache(as_json=False)


def test_pruning_goes_by_age_or_by_size(cache):
    assert names(cache("--older-than 2w --dry-run")) == ["middle", "old"]
    assert names(cache("--older-than 25d")) == ["old"]
    assert names(cache(f"--max-size {cache()['bytes'] - 1}B")) == ["middle"]
    assert cache("--max-size 0")["others"]["shard"]["count"] == 6
    assert cache()["bytes"] == 0


def test_what_a_loader_uses_stays_until_it_is_gone(tmp_path, cache):
    dataset = MixedPackedDataloader.from_recipe(
        {"tokenizer": "bytes", "max_length": 30_000, "sources": [{"path": str(tmp_path / "old.jsonl")}]}
    )
    assert cache("--max-size 0")["in_use"] == 2
    assert (names(cache()), cache()["others"]["plan"]["count"]) == (["old"], 1)
    del dataset
    assert names(cache("--max-size 0")) == ["old"]


def test_the_shards_of_a_running_build_stay(tmp_path, cache, monkeypatch):
    run, seen = ShardPass.run, []
    monkeypatch.setattr(ShardPass, "run", lambda *given: seen.append(cache("--max-size 0")) or run(*given))
    assert len(prepare_source(write_rows(tmp_path / "more.jsonl", [{"text": "more"}]))) == 1
    assert (len(seen[0]["stores"]), seen[0]["in_use"]) == (3, 7)


@pytest.mark.parametrize("line", ["--older-than 30", "--older-than 3m", "--max-size 10", "--max-size lots"])
def test_an_amount_without_a_clear_unit_is_refused(cache, line):
    with pytest.raises(SystemExit):
        cache(line)
    assert len(names(cache())) == 3
