import json
import pickle
import random
import re
import unicodedata

import pytest

from packing.prepare.ops import Pipeline, load_ops
from tests.prepare.ops.helpers import build, chat
from tests.prepare.support import prepare, write_rows

QUESTION = "A ferry leaves Aby at six, and reaches Bex by nine."


def against(folder, benchmarks, **arguments):
    for name, items in benchmarks.items():
        write_rows(folder / "bench" / name, items)
    return {"decontaminate": {"against": "bench/**/*.jsonl", "ngram": 5, **arguments}}


@pytest.mark.parametrize("seed", range(6))
def test_counts_equal_a_plain_slow_count_whatever_the_shards(tmp_path, seed):
    rng = random.Random(seed)
    n, action = rng.choice([1, 3, 4]), ("remove", "report")[seed % 2]

    def sentence():
        words = ["ab", "Ab,", "ba", "é", "c", "d's", "7"] + [f"w{i}" for i in range(200 if n == 1 else 0)]
        return rng.choice([" ", "\n", " - "]).join(rng.choices(words, k=rng.randrange(9)))

    def runs(text):
        spellings = [re.sub(r"[^\w\s]", mark, text.lower()).split() for mark in ("", " ")]
        return {tuple(words[i : i + n]) for words in spellings for i in range(len(words) - n + 1)}

    benchmarks = {f"{name}.jsonl": [{"q": sentence(), "a": [sentence()]} for _ in range(5)] for name in "xyz"}
    known = {name: set().union(*(runs(i["q"]) | runs(i["a"][0]) for i in items)) for name, items in benchmarks.items()}
    texts = [sentence() for _ in range(150)] * 2
    distinct = list(dict.fromkeys(texts))
    hit = [text for text in distinct if any(runs(text) & each for each in known.values())]
    assert 0 < len(hit) < len(distinct)
    entries = ["document_deduplicator", against(tmp_path, benchmarks, ngram=n, action=action)]
    rows, report = build(Pipeline(entries, folder=tmp_path), texts, shard_rows=rng.choice([40, 1000]))
    step = report["steps"][1]
    assert [row.fields["text"] for row in rows] == [t for t in distinct if action == "report" or t not in hit]
    assert (step["matched"], step["rows_out"]) == (len(hit), len(rows))
    assert {each["name"]: each["rows"] for each in step["benchmarks"]} == {
        name: sum(bool(runs(text) & each) for text in distinct) for name, each in known.items()
    }
    assert [each["text"] for each in step["examples"]] == hit[:3]


def test_a_build_names_the_words_and_the_item(tmp_path):
    entry = against(tmp_path, {"a/test.jsonl": [{"q": "Too short."}, {"q": QUESTION}], "b/test.jsonl": [{"x": "y"}]})
    thought = {"messages": [{"role": "assistant", "content": "A", "reasoning_content": QUESTION}]}
    rows = [chat("Clean?", "Yes."), chat("So: LEAVES Aby at six and stays?", "No."), thought, {"input_ids": [1, 2]}]
    store = prepare(tmp_path, rows, ops=[entry], ops_folder=str(tmp_path))
    assert "cannot check a row that is already tokenized" in str(store.manifest.warnings)
    assert [store.origin(n)[1] for n in range(len(store))] == [1, 4]
    first, second = store.ops_report["steps"][0]["benchmarks"]
    assert (first["name"], first["items"], first["too_short"], first["rows"], second["rows"]) == (
        "a/test.jsonl",
        2,
        1,
        2,
        0,
    )
    assert first["examples"][0]["reason"] == 'it shares "leaves aby at six and" with a/test.jsonl, line 2'


def test_the_key_follows_the_benchmarks_content_and_not_their_place(tmp_path):
    def key(folder, question):
        return Pipeline([against(folder, {"a.jsonl": [{"q": question}]})], folder=folder).key

    assert key(tmp_path / "x", QUESTION) == key(tmp_path / "y", QUESTION) != key(tmp_path / "z", QUESTION + " Why?")


def test_a_worker_needs_no_benchmark_file(tmp_path):
    pipeline = Pipeline([against(tmp_path, {"a.jsonl": [{"q": QUESTION}]})], folder=tmp_path).tuned([])
    sent = pickle.dumps(pipeline)
    (tmp_path / "bench/a.jsonl").unlink()
    assert [row.line for row in build(pickle.loads(sent), [QUESTION, "Clean."])[0]] == [2]


def test_columns_narrow_a_benchmark_and_either_side_of_a_pair_counts(tmp_path):
    (tmp_path / "a.csv").write_text(f'preface,ask\nAnswer the following question in full,"{QUESTION}"\n')
    entry = {"against": {"path": "a.csv", "header": True}, "ngram": 5, "columns": "ask"}
    (op,) = load_ops([{"decontaminate": entry}], folder=tmp_path)
    clean = {"sequences": [chat("Answer the following question in full", answer) for answer in "AB"]}
    left = op.run([clean, {"sequences": [chat("Q", "A"), chat("Q", QUESTION)]}])
    assert [row["sequences"] for row in left] == [clean["sequences"]]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"against": []}, "give the benchmarks' files"),
        ({"against": "nowhere.jsonl"}, "nowhere.jsonl"),
        ({"against": {"pth": "a"}}, "Did you mean 'path'"),
        ({"ngram": 0}, "ngram"),
        ({"ngram": 50}, "nothing could match"),
        ({"action": "drop"}, "remove"),
        ({"columns": ["question"]}, "no text in"),
    ],
)
def test_a_check_that_could_find_nothing_is_refused(tmp_path, arguments, reason):
    entry = against(tmp_path, {"a.jsonl": [{"q": QUESTION}]}, **arguments)
    with pytest.raises((ValueError, FileNotFoundError), match=reason):
        Pipeline([entry], folder=tmp_path).tuned([])


SUM = "Zoë's café sells x + y cakes for 1,000 coins,\nso what is f(x, y)?"


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [{"role": "assistant", "content": "", "tool_calls": [call]}]}


@pytest.mark.parametrize(
    "row",
    [
        unicodedata.normalize("NFD", SUM),
        SUM.replace("x + y", "x+y").replace("x, y", "x,y"),
        SUM.replace("1,000", "1000").replace("'", ""),
        SUM.replace("cakes", "ｃａ\u200bｋｅｓ"),
        calling({"queries": [{"q": SUM}]}),
        calling(json.dumps({"q": SUM})),
        {"messages": [{"role": "tool", "content": json.dumps({"page": json.dumps([SUM])})}]},
    ],
)
def test_a_question_is_found_however_it_is_spelled(tmp_path, row):
    (tmp_path / "a.jsonl").write_text(json.dumps({"q": SUM}))
    pipeline = Pipeline([{"decontaminate": {"against": "a.jsonl", "ngram": 13}}], folder=tmp_path)
    left, report = build(pipeline, [row, SUM.replace("cakes", "pies")])
    assert [each.line for each in left] == [2]
    assert "café sells x y cakes" in report["steps"][0]["examples"][0]["reason"]
