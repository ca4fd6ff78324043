import json
import os
import pickle
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from packing import PackPlan, build_plan
from packing.plan import storage
from packing.plan.storage import BLOCK

FIXTURE = Path(__file__).parents[1] / "fixtures/plan_v1"


def small_plan(seed=1234):
    limits = {"../images": ([[0, 1, 2, 0], [1, 1, 0]], 2)}
    plan = build_plan([[3, 9, 2, 5], [4, 1, 7]], [[1, 1], [1, 0]], 8, "drop", seed=seed, mixing="exact", limits=limits)
    return plan.with_metadata(names=["maths", "чат"])


def everything(plan):
    columns = [
        array.tolist() for array in (plan.sources, plan.indices, plan.lengths, plan.offsets, *plan.costs.values())
    ]
    return list(plan), list(plan.piece_order), columns, plan.settings, plan.totals, plan.metadata, plan.fingerprint


def plan_files(folder):
    return [path for path in sorted(folder.iterdir()) if not path.name.startswith(".")]


def test_a_saved_plan_loads_whole(tmp_path):
    small_plan().save(tmp_path / "new/folder")
    loaded = PackPlan.load(tmp_path / "new/folder")
    assert everything(loaded) == everything(small_plan())
    assert loaded.content_fingerprint() == loaded.fingerprint


def test_format_1_opens_whole():
    assert everything(PackPlan.load(FIXTURE)) == everything(small_plan())


def test_saving_replaces_the_old_plan_and_nothing_else(tmp_path):
    (tmp_path / "lengths.npy").write_text("mine")
    small_plan(1).save(tmp_path)
    old, files = PackPlan.load(tmp_path), len(plan_files(tmp_path))
    small_plan(2).save(tmp_path)
    PackPlan.load(tmp_path).save(tmp_path)
    assert PackPlan.load(tmp_path) == small_plan(2)
    assert (len(plan_files(tmp_path)), (tmp_path / "lengths.npy").read_text()) == (files, "mine")
    assert list(old) == list(small_plan(1))


def test_what_is_not_a_plan_is_neither_overwritten_nor_loaded(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(FileExistsError, match="not a plan's"):
        small_plan().save(tmp_path)
    with pytest.raises(NotADirectoryError, match="is a file"):
        small_plan().save(tmp_path / "manifest.json")
    for folder in tmp_path, tmp_path / "absent":
        with pytest.raises(FileNotFoundError, match="there is no plan in"):
            PackPlan.load(folder)


def test_a_kill_at_any_step_of_saving_leaves_the_old_plan(tmp_path):
    old, new = small_plan(1), small_plan(2)
    old.save(tmp_path)
    for steps in range(len(plan_files(tmp_path))):
        if (child := os.fork()) == 0:
            countdown = iter(range(steps))
            os.fsync = lambda _, left=countdown: next(left, None) is None and os.kill(os.getpid(), signal.SIGKILL)
            new.save(tmp_path)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        assert everything(PackPlan.load(tmp_path)) == everything(old)
    new.save(tmp_path)
    assert PackPlan.load(tmp_path) == new
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-1],
        lambda data: data + b"0",
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data[:20] + b"(" + data[21:],
    ],
    ids=["emptied", "halved", "last byte cut", "grown", "last bit flipped", "header altered"],
)
@pytest.mark.parametrize("name", [path.name for path in plan_files(FIXTURE)])
def test_damage_to_any_file_is_refused(tmp_path, name, damage):
    path = shutil.copytree(FIXTURE, tmp_path / "plan") / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match="is damaged"):
        PackPlan.load(path.parent)


def test_a_missing_array_an_edited_manifest_and_a_newer_format_are_refused(tmp_path):
    small_plan().save(tmp_path)
    next(tmp_path.glob("offsets.*")).unlink()
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    edited = manifest | {"settings": manifest["settings"] | {"max_length": 9}}
    for content, message in (manifest, "is missing"), (edited, "altered"), (manifest | {"version": 4}, "upgrade"):
        (tmp_path / "manifest.json").write_text(json.dumps(content))
        with pytest.raises(ValueError, match=message):
            PackPlan.load(tmp_path)


def test_deep_damage_is_found_on_loading_or_else_before_it_is_served(tmp_path):
    build_plan([np.ones(5 * BLOCK)], [1], 1).save(tmp_path)
    path = next(tmp_path.glob("indices.*"))
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    os.utime(tmp_path / "manifest.json", (1, 1))
    with pytest.raises(ValueError, match="indices fail their checksum"):
        PackPlan.load(tmp_path)
    os.utime(path, (0, 0))
    plan = PackPlan.load(tmp_path)
    assert len(plan[3 * BLOCK]) == 1
    for read in lambda: plan[-1], lambda: plan.indices, plan.read_through:
        with pytest.raises(ValueError, match="indices fail their checksum"):
            read()


def test_a_stored_plan_pickles_as_its_path(tmp_path):
    plan = build_plan([np.ones(50_000)], [1], 8)
    plan.save(tmp_path)
    pickled = pickle.dumps(PackPlan.load(tmp_path))
    assert len(pickled) < 1000
    assert pickle.loads(pickled)[-1] == pickle.loads(pickle.dumps(plan))[-1] == plan[-1]
    small_plan().save(tmp_path)
    with pytest.raises(ValueError, match="was replaced while it was in use"):
        pickle.loads(pickled)


def test_loading_while_another_process_saves_gives_the_new_plan(tmp_path, monkeypatch):
    def overtaken(folder, entry):
        monkeypatch.undo()
        small_plan(2).save(tmp_path)
        return storage._map_array(folder, entry)

    small_plan(1).save(tmp_path)
    monkeypatch.setattr(storage, "_map_array", overtaken)
    assert PackPlan.load(tmp_path) == small_plan(2)
