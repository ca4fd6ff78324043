import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from packing.prepare import SourceOptions, TokenStore, prepare_source
from packing.prepare.build import workers
from packing.prepare.build.shard_pass import ShardPass
from packing.prepare.build.tasks import CutTask
from tests.prepare.support import contents, rows_of_a_shard, write_rows

SHARDS = 6
# Notes each process that runs it, and holds up the first shards until PARTNERS processes have come.
MEETING = """
import os, pathlib, signal, time
from packing.prepare import Mapper

class Meet(Mapper):
    def process_batched(self, samples):
        return samples

from packing.prepare.build.shard_pass import ShardPass
run = ShardPass.run

def meet_then_run(self, shard, number, paths):
    folder = pathlib.Path(__file__).parent
    (folder / f"{os.getpid()}.pid").touch()
    deadline = time.monotonic() + 60
    while len(list(folder.glob("*.pid"))) < int(os.environ["PARTNERS"]) and time.monotonic() < deadline:
        time.sleep(0.01)
    if os.environ.get("RANK") == "0" == os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"):
        os.kill(os.getpid(), signal.SIGKILL)
    with (folder / "made").open("a") as log:
        print(number, file=log)
    return run(self, shard, number, paths)

ShardPass.run = meet_then_run
"""
UNGUARDED_SCRIPT = """
import sys
from packing.prepare import SourceOptions, prepare_source
from packing.prepare.build import workers
workers._BYTES_A_WORKER = 1
print("started")
options = SourceOptions(ops=["meeting.Meet"], ops_folder=".")
print(prepare_source("data", options, cache_dir="cache", num_workers=int(sys.argv[1])).folder)
"""


@pytest.fixture
def data(tmp_path):
    for shard in range(SHARDS):
        write_rows(tmp_path / "data" / f"{shard}.jsonl", rows_of_a_shard(shard))
    return tmp_path / "data"


@pytest.fixture
def start(tmp_path, data):
    (tmp_path / "meeting.py").write_text(MEETING)
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    started = []

    def start(num_workers, launcher="", **environment):
        command = [sys.executable, *launcher.split(), "script.py", str(num_workers)]
        how = {"cwd": tmp_path, "env": os.environ | environment, "stdout": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, **how))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finished(process, tmp_path):
    greeting, folder = process.communicate(timeout=120)[0].splitlines()
    assert (greeting, process.returncode) == ("started", 0)
    return contents(TokenStore(tmp_path / folder))


def made(tmp_path):
    return sorted(map(int, (tmp_path / "made").read_text().split()))


def test_workers_start_from_an_unguarded_script_and_change_nothing(tmp_path, data, start):
    assert finished(start(3, PARTNERS="3"), tmp_path) == contents(prepare_source(data, num_workers=1))
    assert len(list(tmp_path.glob("*.pid"))) == 3


def test_workers_see_a_source_with_broken_rows_through(tmp_path, data, start, capfd):
    for shard in (0, 2, 5):
        write_rows(data / f"{shard}.jsonl", [*rows_of_a_shard(shard), "{oops"])
    assert start(3, PARTNERS="3").wait(timeout=120) == 1
    assert re.search(
        r"3 of its 60 rows cannot be used:\n  3 rows, first at \S*0\.jsonl, line 8", capfd.readouterr().err
    )
    assert made(tmp_path) == list(range(SHARDS))


def test_ranks_share_the_shards_and_outlive_one_that_is_killed(tmp_path, data, start):
    doomed, *others = (start(1, PARTNERS="3", RANK=str(rank), LOCAL_WORLD_SIZE="3") for rank in range(3))
    expected = contents(prepare_source(data))
    assert [finished(rank, tmp_path) for rank in others] == [expected] * 2
    assert doomed.wait() == -signal.SIGKILL
    assert made(tmp_path) == list(range(SHARDS))
    assert len(list((tmp_path / "cache" / "stores").iterdir())) == 1


def test_a_torchrun_job_that_loses_a_rank_finishes_the_build_when_it_restarts(tmp_path, data, start):
    ranks = "--nproc-per-node 3 --max-restarts 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    job = start(1, f"-m torch.distributed.run {ranks}", PARTNERS="3")
    printed = job.communicate(timeout=240)[0]
    assert (job.returncode, printed.count("started")) == (0, 6)
    (store,) = set(re.findall("cache/stores/[0-9a-f]{32}", printed))
    assert contents(TokenStore(tmp_path / store)) == contents(prepare_source(data))


def test_small_inputs_start_no_worker(tmp_path, data, monkeypatch):
    monkeypatch.setattr(workers, "_SECONDS_A_WORKER", 60)
    monkeypatch.setattr(workers, "_worker", lambda *_: pytest.fail("a worker was started"))
    assert len(prepare_source(data, cache_dir=tmp_path / "cache", num_workers=8)) == 57


def test_an_interrupted_build_resumes_from_its_finished_shards(tmp_path, data, monkeypatch):
    run, calls = ShardPass.run, []

    def interrupted_once(self, shard, number, paths):
        calls.append(number)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return run(self, shard, number, paths)

    expected = contents(prepare_source(data))
    monkeypatch.setattr(ShardPass, "run", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        prepare_source(data, cache_dir=tmp_path / "cache", num_workers=1)
    assert contents(prepare_source(data, cache_dir=tmp_path / "cache", num_workers=1)) == expected
    assert calls == [0, 1, 2, 3, 3, 4, 5]


def test_a_full_disk_leaves_nothing_half_valid(tmp_path, data):
    program = """
import resource
from packing.prepare import prepare_source
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
prepare_source("data", cache_dir="cache", num_workers=1)
"""
    failed = subprocess.run([sys.executable, "-B", "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert "no room for the token store" in failed.stderr
    left = [path.suffix for path in (tmp_path / "cache").rglob("*")]
    assert (left.count(".partial"), list(tmp_path.glob("cache/stores/*"))) == (0, [])
    assert list(tmp_path.glob("cache/shards/*/*.part")) == []
    assert contents(prepare_source(data, cache_dir=tmp_path / "cache")) == contents(prepare_source(data))


@pytest.mark.parametrize("last", [{"input_ids": [3, 4]}, {"input_ids": [3, 70_000]}, {"text": "a"}])
def test_a_late_shard_may_need_wider_types_than_the_first(tmp_path, last):
    for number, row in enumerate([{"input_ids": [1, 2]}, {"input_ids": [2, 3]}, last]):
        write_rows(tmp_path / "data" / f"{number}.jsonl", [{"input_ids": [7] * 50_000}, row])
    samples = prepare_source(tmp_path / "data").__getitems__([1, 5, 3])
    assert [each["input_ids"].tolist() for each in samples] == [[1, 2], last.get("input_ids", [97, 256]), [2, 3]]


def test_the_first_unreadable_shard_is_named_even_if_a_later_one_is_met_first(tmp_path, data, monkeypatch):
    attempt, run, tries = workers._attempt, ShardPass.run, []

    def unreadable(self, shard, number, paths):
        if number in (1, 3):
            raise ValueError(f"shard {number} is unreadable")
        return run(self, shard, number, paths)

    def slow_elsewhere(task, make):
        if isinstance(task, CutTask):
            return attempt(task, make)
        tries.append(task.number)
        return "locked" if task.number == 1 and 3 not in tries else attempt(task, make)

    monkeypatch.setattr(workers, "_attempt", slow_elsewhere)
    monkeypatch.setattr(ShardPass, "run", unreadable)
    with pytest.raises(ValueError, match="shard 1 is unreadable"):
        prepare_source(data, cache_dir=tmp_path / "cache", num_workers=1)
    assert max(tries) == 3


def test_a_file_that_changes_during_the_build_is_refused(tmp_path, data, monkeypatch):
    run = ShardPass.run

    def meddling(self, shard, number, paths):
        with (data / "5.jsonl").open("a") as file:
            file.write("\n")
        return run(self, shard, number, paths)

    monkeypatch.setattr(ShardPass, "run", meddling)
    with pytest.raises(ValueError, match=r"5\.jsonl changed while it was being read"):
        prepare_source(data, cache_dir=tmp_path / "cache", num_workers=1)


def test_a_cached_tokenizer_that_was_altered_tokenizes_nothing(tmp_path):
    options = SourceOptions(tokenizer=str(Path(__file__).parents[2] / "fixtures" / "release_1" / "tokenizer"))
    prepare_source([{"text": "a"}], options, cache_dir=tmp_path)
    (file,) = tmp_path.glob(f"tokenizers/{'?' * 64}.json")
    sound = file.read_bytes()
    file.write_bytes(sound + b" ")
    with pytest.raises(ValueError, match="was altered and is now removed; start again"):
        prepare_source([{"text": "b"}], options, cache_dir=tmp_path)
    assert (
        prepare_source([{"text": "b"}], options, cache_dir=tmp_path).folder / "tokenizer.json"
    ).read_bytes() == sound
