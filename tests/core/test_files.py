import subprocess
import sys

import pytest

from packing.core.files import atomic_file, atomic_folder, remove_partials
from packing.prepare import prepare_source

KILLED = """
import os, pathlib, sys
from packing.core import files
with getattr(files, sys.argv[1])(pathlib.Path(sys.argv[2])):
    os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize(("writer", "place"), [("atomic_file", "shards/other/a"), ("atomic_folder", "stores/a")])
def test_any_build_removes_what_a_killed_writer_left(tmp_path, writer, place):
    (tmp_path / place).parent.mkdir(parents=True)
    subprocess.run([sys.executable, "-c", KILLED, writer, tmp_path / place], check=False)
    assert list(tmp_path.rglob("*.partial"))
    prepare_source([{"text": "a"}], cache_dir=tmp_path)
    assert list(tmp_path.rglob("*.partial*")) == []


def test_what_a_living_writer_has_begun_stays(tmp_path):
    with atomic_file(tmp_path / "file") as file, atomic_folder(tmp_path / "folder") as folder:
        remove_partials(tmp_path)
        file.write(b"a")
        (folder / "inner").touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "folder", "inner"]
