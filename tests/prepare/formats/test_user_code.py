"""The code that runs is the code that the cache's key names."""

import os
import py_compile

import pytest

from packing.prepare import SourceOptions, prepare_source
from tests.prepare.support import write_rows

AT_THE_TOP = "{}\ndef word():\n    return {}\n"
INSIDE = "def word():\n    {}\n    return {}\n"
USERS = """
from packing.prepare import Mapper

def convert(row):
    return {"text": word()}

class Rewrite(Mapper):
    def process_batched(self, samples):
        return samples | {"text": [word()]}
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        os.utime(folder / name, (1e9, 1e9))  # An edit within the second, which a .pyc does not notice.


def learnt(folder, **options):
    store = prepare_source(
        write_rows(folder / "a.jsonl", [{"text": "a"}]), SourceOptions(ops_folder=str(folder), **options)
    )
    return store.decode(store[0]["input_ids"][:-1])


@pytest.mark.parametrize("options", [{"convert": "mine.convert"}, {"ops": ["mine.Rewrite"]}], ids=str)
@pytest.mark.parametrize("where", [AT_THE_TOP, INSIDE], ids=["at the top", "inside"])
@pytest.mark.parametrize(
    ("statement", "value", "edited", "others"),
    [
        ("import helper", "helper.WORD", "helper.py", {}),
        ("import pkg.sub", "pkg.WORD", "pkg/__init__.py", {"pkg/sub.py": ""}),
        ("from pkg.sub import WORD", "WORD", "pkg/deep.py", {"pkg/sub.py": "from .deep import WORD"}),
        ("import pkg.a.b as b", "b.WORD", "pkg/a/__init__.py", {"pkg/a/b.py": "from . import WORD"}),
    ],
)
def test_an_edit_to_any_module_that_runs_gives_new_tokens(tmp_path, options, where, statement, value, edited, others):
    write(tmp_path, others | {"mine.py": where.format(statement, value) + USERS, edited: "WORD = 'old'"})
    py_compile.compile(tmp_path / edited)
    assert learnt(tmp_path, **options) == "old"
    write(tmp_path, {edited: "WORD = 'new'"})
    assert learnt(tmp_path, **options) == "new"


def test_two_recipes_keep_their_own_modules_of_one_name(tmp_path):
    options = {}
    for word in "one", "two":
        write(tmp_path / word, {"mine.py": INSIDE.format("import helper", "helper.WORD") + USERS})
        write(tmp_path / word, {"helper.py": f"WORD = {word!r}"})
        options[word] = SourceOptions(convert="mine.convert", ops_folder=str(tmp_path / word))
    for word, each in options.items():
        store = prepare_source([{"text": "a"}], each)
        assert store.decode(store[0]["input_ids"][:-1]) == word
