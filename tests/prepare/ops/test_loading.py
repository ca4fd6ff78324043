import pickle
import re
import subprocess
import sys

import pytest

from packing.prepare.ops import Pipeline
from tests.prepare.ops.helpers import build, own

MODULE = """
from packing.prepare.ops import Filter
LIMIT = {}
class Short(Filter):
    def process_batched(self, samples):
        return [len(text) <= LIMIT for text in samples["text"]]
"""


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["text_lenght_filter"], "Did you mean 'text_length_filter'?"),
        ([{"text_length_filter": {"minlen": 1}}], "no argument 'minlen'; it takes min_len, max_len, roles. Did you"),
        ([{"document_deduplicator": {"lowercase": True}}], "it takes none"),
        ([{"general_fused_op": {"fused_ops": []}}], "Did you mean 'fused_op_list'?"),
        (["text_length_filter"], "operator text_length_filter: it has no bounds"),
        ([{"words_num_filter": {"min_num": 5, "max_num": 1}}], "min_num (5) is above max_num (1)"),
        ([{"words_num_filter": {"min_num": "five"}}], "min_num is 'five'"),
        ([{"special_characters_filter": {"max_ratio": 25}}], "give a number from 0 to 1"),
        ([{"fix_unicode_mapper": {"roles": ["assistent"]}}], "Did you mean 'assistant'?"),
        (["replace_content_mapper"], "missing a required"),
        ([{"replace_content_mapper": {"pattern": "("}}], "no valid regular expression"),
        ([{"replace_content_mapper": {"pattern": "a", "repl": r"\1"}}], "no valid regular expression"),
        ([{"text_length_filter": None, "min_len": 1}], "arguments indented"),
        ({"text_length_filter": {"min_len": 1}}, "give a list"),
        (["no_such_module.Short"], "lie beside the recipe"),
        ([own("Dubble")], "Did you mean 'Double'?"),
        (["pathlib.Path"], "no subclass of packing.prepare.Filter or Mapper"),
        ([{own("Returning"): {"columns": {1}}}], "give numbers, text, lists"),
    ],
)
def test_a_mistake_names_its_fix(entries, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Pipeline(entries)


def test_no_operators_make_a_pipeline_that_is_false():
    assert not Pipeline([]) and not Pipeline(None) and Pipeline(["fix_unicode_mapper"])


def test_the_key_changes_with_any_operator_argument_or_order():
    short, long, clean = (
        {"words_num_filter": {"min_num": 1}},
        {"words_num_filter": {"min_num": 2}},
        "fix_unicode_mapper",
    )
    keys = [str(Pipeline(entries).key) for entries in ([short], [long], [short, clean], [clean, short])]
    assert len(set(keys)) == 4
    assert str(Pipeline([{"general_fused_op": {"fused_op_list": [short, clean]}}]).key) == keys[2]


@pytest.mark.parametrize("path", ["mine.Short", "mine:Short", "mine.py:Short"])
def test_an_edit_to_a_users_file_changes_both_the_key_and_the_rows(tmp_path, path):
    keys, counts = [], []
    for limit in (1, 2, 1):
        (tmp_path / "mine.py").write_text(MODULE.format(limit))
        pipeline = pickle.loads(pickle.dumps(Pipeline([path], folder=tmp_path)))
        keys.append(pipeline.key)
        counts.append(len(build(pipeline, ["a", "ab", "abc"])[0]))
    assert counts == [1, 2, 1]
    assert keys[0] == keys[2] != keys[1]


def test_a_worker_refuses_code_that_changed_since_the_key_was_made(tmp_path):
    (tmp_path / "mine.py").write_text(MODULE.format(1))
    sent = pickle.dumps(Pipeline(["mine.Short"], folder=tmp_path))
    (tmp_path / "mine.py").write_text(MODULE.format(2))
    with pytest.raises(ValueError, match="changed during the build"):
        pickle.loads(sent)


def test_operators_import_neither_torch_nor_scipy():
    code = "import sys, packing.prepare.ops; print({'torch', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
