"""A plan at a URL is served without its download."""

# ruff: noqa: F811

import pickle
import random
import threading

import pytest
from torch.utils.data import DataLoader

from packing import MixedPackedDataloader, PackBatchSampler
from packing.cli import main
from packing.core import paths, published, remote
from packing.loader import fetching
from packing.loader.fetching import Pace
from packing.prepare.build import laying_out
from packing.recipe import Recipe, build_folder
from tests.prepare.readers.servers import s3, s3_server  # noqa: F401
from tests.prepare.support import about, chat, picture, write_rows

from_recipe = MixedPackedDataloader.from_recipe


def plain(pack):
    return [{name: array.tolist() for name, array in sample.items()} for sample in pack]


def at_rest():
    for thread in threading.enumerate():
        if thread.name.endswith(("(_work)", "(_complete)")):
            thread.join()


@pytest.fixture
def built(tmp_path, s3, monkeypatch):
    """Builds a mix here and at a URL, and then becomes another machine, whose cache is too small for the plan."""
    monkeypatch.setattr(published, "SMALL_BYTES", 0)
    monkeypatch.setattr(fetching, "_IDLE_SECONDS", 0.01)
    monkeypatch.setattr(laying_out, "_TOKENS_A_FILE", 50_000)
    draw = random.Random(0).randrange
    chats = [chat("?" * draw(1, 99), f"{n % 280} " * (1 + n % 280 // 3)) for n in range(300)] * 2
    sources = {
        "chats": (chats, {"ops": ["document_deduplicator"], "epochs": 2, "validation": 0.1}),
        "long": ([{"text": f"{n} " * draw(10, 5000)} for n in range(12)], {}),
        "wide": ([{"input_ids": [70_000 + n] * draw(2, 99)} for n in range(20)], {}),
    }

    def build(*others):
        listed = [
            {"path": str(write_rows(tmp_path / f"{name}.jsonl", rows)), **keys}
            for name, (rows, keys) in (*sources.items(), *others)
        ]
        recipe = Recipe.load({"tokenizer": "bytes", "max_length": 4096, "image_size": 4, "sources": listed})
        monkeypatch.setenv("PACKPLAN_CACHE", str(tmp_path / "builder"))
        for place in tmp_path / "plan", f"{s3.url}/plan":
            build_folder(recipe, place)
        monkeypatch.setenv("PACKPLAN_CACHE", str(tmp_path / "trainer"))
        monkeypatch.setenv(remote.LIMIT_VARIABLE, "0.0002")
        s3.server.requests.clear()
        return from_recipe(tmp_path / "plan"), f"{s3.url}/plan"

    yield build
    at_rest()


def downloads(s3, name):
    return [size for method, path, query, size in s3.server.requests if method == "GET" and not query and name in path]


def test_every_split_and_order_has_the_packs_of_a_local_build(tmp_path, built):
    picture(tmp_path / "cat.png")
    local, url = built(("cats", ([about("cat.png")] * 3, {})))
    served = pickle.loads(pickle.dumps(from_recipe(url)))
    assert list(map(plain, served)) == list(map(plain, local))
    assert list(map(plain, from_recipe(url, "validation"))) == list(
        map(plain, from_recipe(tmp_path / "plan", "validation"))
    )
    for other in (
        (lambda each: each.lasting(len(local) + 1)),
        lambda each: each.from_plan(each.datasets, each.plan.balanced(global_batch_size=8, data_parallel_size=4)),
    ):
        assert [plain(other(served)[n]) for n in (3, -1)] == [plain(other(local)[n]) for n in (3, -1)]
    assert main(["verify", url]) == 0


def test_a_rank_fetches_its_own_packs_ahead_each_in_one_request(built, s3, monkeypatch):
    local, url = built()
    monkeypatch.delenv(remote.LIMIT_VARIABLE)
    monkeypatch.setattr(fetching, "complete", lambda _: None)
    served, waited_for = from_recipe(url), []
    own = [
        index
        for (index,) in PackBatchSampler(local.plan, global_batch_size=4, data_parallel_rank=1, data_parallel_size=4)
    ]
    read_range = paths.read_range

    def noted(url, *span):
        if threading.current_thread() is threading.main_thread():
            waited_for.append(index)
        return read_range(url, *span)

    monkeypatch.setattr(paths, "read_range", noted)
    for index in own[:-1]:
        assert plain(served[index]) == plain(local[index])
        at_rest()
    assert set(waited_for) == set(own[:3])
    assert downloads(s3, "/part-") == downloads(s3, "/index.bin") == []
    assert len(downloads(s3, "/packs-")) <= len(own) + 2  # Two are for the index of the packs.


def test_the_cache_stays_within_its_limit(tmp_path, built):
    local, url = built()
    assert sum(len(each["input_ids"]) for pack in local for each in pack) * 4 > 2 * remote.cache_limit()
    served = from_recipe(url)
    for index in random.Random(0).sample(range(len(local)), len(local)):
        served[index]
        at_rest()
        assert sum(file.stat().st_size for file in tmp_path.glob("trainer/ranges/*/*")) < 1.2 * remote.cache_limit()


def test_a_plan_that_fits_ends_up_in_the_cache_whole(built, s3, monkeypatch):
    local, url = built()
    monkeypatch.delenv(remote.LIMIT_VARIABLE)
    served = from_recipe(url)
    served[0], served[1]
    at_rest()
    s3.server.requests.clear()
    assert list(map(plain, served)) == list(map(plain, local))
    assert s3.server.requests == []
    assert from_recipe(url).remote is None


def test_faults_are_retried_and_then_named(built, s3, monkeypatch):
    local, url = built()
    monkeypatch.setattr(paths, "_RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(fetching, "_AHEAD", 0)
    served = from_recipe(url)
    s3.server.faults += ["short"]
    assert plain(served[0]) == plain(local[0])
    s3.server.faults += ["short"] * 99
    with pytest.raises(ConnectionError, match=r"plan/packs-\w+\.bin failed"):
        served[1]
    s3.server.faults.clear()
    assert plain(served[1]) == plain(local[1])


@pytest.mark.parametrize("name", ["packs-*", "parts/*", "stores/*/index.bin", "indices.*"])
def test_damage_in_the_store_or_the_cache_is_never_served(tmp_path, built, s3, name):
    local, url = built()
    served = from_recipe(url)
    served[0]
    for file in tmp_path.glob("trainer/ranges/*/*"):
        file.write_bytes(file.read_bytes()[::-1])
    assert plain(served[0]) == plain(local[0])
    for file in s3.system.glob(f"{url}/{name}"):
        s3.system.pipe(file, bytes(byte ^ 1 for byte in s3.system.cat(file)))
    published.remove(tmp_path / "trainer")
    with pytest.raises(ValueError, match="is damaged"):
        from_recipe(url)[0], from_recipe(url).datasets[0][0]


def test_forked_workers_serve_it(built):
    local, url = built()
    served = from_recipe(url)
    served[0], served[1], served[2]
    packs = DataLoader(served, batch_size=None, num_workers=2, collate_fn=plain, multiprocessing_context="fork")
    assert list(packs) == list(map(plain, local))


def test_a_large_folder_that_another_tool_has_copied_either_way_is_served(tmp_path, built, s3):
    local, url = built()
    s3.system.put(str(tmp_path / "plan"), f"{s3.url}/uploaded", recursive=True)
    s3.system.get(url, str(tmp_path / "downloaded"), recursive=True)
    for place in f"{s3.url}/uploaded", tmp_path / "downloaded":
        assert [plain(from_recipe(place)[n]) for n in range(4)] == [plain(local[n]) for n in range(4)]


@pytest.mark.parametrize(("run", "stride"), [(1, 1), (1, 32), (2, 8), (8, 256)])
def test_the_pace_of_any_rank_and_worker_is_foreseen(run, stride):
    order, pace = [5 + step * stride + n for step in range(200) for n in range(run)], Pace()
    for place, index in enumerate(order[:100]):
        coming = pace.after(index)
        assert place <= 2 * run or (coming and coming == order[place + 1 :][: len(coming)])
    assert len(coming) == fetching._AHEAD
