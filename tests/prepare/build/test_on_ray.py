"""Builds on a real Ray cluster of two nodes, from and to a real S3 server."""

# ruff: noqa: F811

import json
from pathlib import Path

import pytest

from packing.cli import main
from packing.prepare import SourceOptions, prepare_source
from packing.prepare.build import on_ray
from packing.prepare.build.shard_pass import ShardPass
from scripts.loopback_ray import loopback_cluster
from tests.prepare.readers.servers import s3, s3_server  # noqa: F401
from tests.prepare.support import chat, contents, rows_of_a_shard, write_rows

SHARDS = 6
TOKENIZER = Path(__file__).parents[2] / "fixtures" / "release_1" / "tokenizer"
# On a node, it notes which one that is. The first to come to the third file dies.
WITNESS = """
import os, pathlib, signal, sys

def convert(row):
    context = "ray" in sys.modules and sys.modules["ray"].is_initialized() and sys.modules["ray"].get_runtime_context()
    if context and context.worker.mode == 1:
        here = pathlib.Path(__file__).parent
        (here / f"{context.get_node_id()}.node").touch()
        if row["messages"][0]["content"] == "2?" and not (here / "killed").exists():
            (here / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
    return [row]
"""


@pytest.fixture(scope="module")
def address(s3_server):
    with loopback_cluster() as address:
        yield address


@pytest.fixture
def data(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(on_ray, "_TASKS_A_CALL", 1)
    for shard in range(SHARDS):
        write_rows(tmp_path / "data" / f"{shard}.jsonl", rows_of_a_shard(shard))
    return s3.put_folder(tmp_path / "data") + "/*.jsonl"


def test_a_cluster_gives_the_same_bytes_from_one_bucket_to_another(tmp_path, s3, data, address, monkeypatch):
    def built(place, *flags):
        monkeypatch.setenv("PACKPLAN_CACHE", str(tmp_path / place))
        recipe = {"tokenizer": str(TOKENIZER), "max_length": 40_000, "sources": [{"name": "chats", "path": data}]}
        (tmp_path / "mix.yaml").write_text(json.dumps(recipe))
        assert main(["build", str(tmp_path / "mix.yaml"), "-o", f"{s3.url}/{place}", *flags]) == 0
        files = s3.system.cat(s3.system.find(f"{s3.url}/{place}"))
        return {name.partition(place)[2]: content for name, content in files.items()}

    local = built("local")
    monkeypatch.setattr(ShardPass, "run", lambda *_: pytest.fail("a shard was done here"))
    monkeypatch.setenv("RAY_ADDRESS", address)
    assert built("cluster", "--ray") == local
    assert main(["verify", f"{s3.url}/cluster"]) == 0
    assert json.loads(local["/manifest.json"])["metadata"]["rows"][0]["read"] == 57


def test_both_nodes_work_and_a_killed_worker_loses_nothing(tmp_path, data, address):
    (tmp_path / "witness.py").write_text(WITNESS)
    options = SourceOptions(convert="witness.convert", ops_folder=str(tmp_path))
    store = prepare_source(data, options, cache_dir=tmp_path / "cluster", ray=address)
    assert ((tmp_path / "killed").exists(), len(list(tmp_path.glob("*.node")))) == (True, 2)
    assert contents(store) == contents(prepare_source(data, options, cache_dir=tmp_path / "local", num_workers=1))


def test_a_stopped_build_goes_on_from_its_finished_shards(tmp_path, data, address, monkeypatch):
    keep, kept = on_ray.keep, []

    def stopping_once(files):
        keep(files)
        kept.append(files[-1][0])
        if len(kept) == 2:
            raise KeyboardInterrupt

    expected = contents(prepare_source(data, cache_dir=tmp_path / "local", num_workers=1))
    monkeypatch.setattr(on_ray, "keep", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        prepare_source(data, cache_dir=tmp_path / "cluster", ray=address)
    assert contents(prepare_source(data, cache_dir=tmp_path / "cluster", ray=address)) == expected
    assert len(kept) == len(set(kept)) == SHARDS


def test_broken_rows_are_all_counted_and_skipping_them_repeats_no_work(tmp_path, s3, data, address, monkeypatch):
    for shard in (1, 3):
        s3.put(f"{shard}.jsonl", json.dumps(chat("a", "b" * 150_000)) + "\n{oops\n")
    with pytest.raises(ValueError, match=r"2 rows, first at \S*1\.jsonl, line 2"):
        prepare_source(data, cache_dir=tmp_path / "cluster", ray=address)
    monkeypatch.setattr(ShardPass, "run", lambda *_: pytest.fail("a shard was done again"))
    assert prepare_source(data, SourceOptions(on_error="skip"), cache_dir=tmp_path / "cluster").skipped == 2
