"""A local folder, and a stand-in for the hub on loopback that the real `datasets` talks to."""

import csv
import hashlib
import io
import json
import os
import pickle
import re
import subprocess
import sys

import datasets
import fsspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packing.prepare import prepare_source
from packing.prepare.ops import Pipeline
from packing.prepare.readers import Hub
from tests.prepare.ops.helpers import build
from tests.prepare.readers.helpers import all_rows, answer, colours, jsonl, opened, png, tar, write
from tests.prepare.readers.servers import SECRET, serving

CARD = """---
configs:
- {config_name: short, data_files: [{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]}
- {config_name: other, data_files: [{split: train, path: b.jsonl}]}
---
"""
DATA = {"a.jsonl", "b.jsonl"}
FIRST, SECOND = "1" * 40, "2" * 40
COMMITS = {
    commit: {"README.md": CARD, "a.jsonl": jsonl({"text": text} for text in texts), "b.jsonl": jsonl([{"text": "b"}])}
    for commit, texts in {FIRST: "xy", SECOND: "xyz"}.items()
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    for name, content in COMMITS[FIRST].items():
        write(tmp_path / "set" / name, content)
    return tmp_path / "set"


def texts(hub):
    return "".join(row.fields["text"] for row in all_rows(opened(hub)))


def test_a_local_folder_has_subsets_splits_and_slices(folder):
    hubs = [Hub(folder, *choice) for choice in (["short"], ["short", "test"], ["other"], ["short", "train[1:]"])]
    assert list(map(texts, hubs)) == ["xy", "b", "b", "y"]
    assert texts(Hub(folder, "short", "test+train[:1]")) == "bx"
    keys = {opened(hub).key() for hub in hubs}
    write(folder / "a.jsonl", COMMITS[SECOND]["a.jsonl"])
    assert texts(hubs[0]) == "xyz"
    assert len(keys | {opened(hubs[0]).key()}) == 5


@pytest.mark.parametrize(
    ("choice", "reason"),
    [([], "short.*other"), (["short", "dev"], "dev.*train.*test"), (["short", None, "main"], "no revisions")],
)
def test_a_wrong_choice_is_told_the_right_ones(folder, choice, reason):
    with pytest.raises(ValueError, match=f"(?s){reason}"):
        texts(Hub(folder, *choice))


def test_one_split_keeps_the_labels_of_the_card_and_reads_no_other(folder):
    info = """dataset_info:
  config_name: short
  features: [{name: question, dtype: string}, {name: answer, dtype: {class_label: {names: {"0": nay, "1": aye}}}}]
  splits: [{name: train, num_examples: 1}, {name: test, num_examples: 7}]
"""
    write(folder / "README.md", CARD.replace("configs:", info + "configs:"))
    write(folder / "a.jsonl", jsonl([{"question": "So?", "answer": 1}]))
    write(folder / "b.jsonl", "{broken")
    assert [row.fields["completion"] for row in all_rows(opened(Hub(folder, "short")))] == ["aye"]
    write(folder / "a.jsonl", jsonl([{"question": "So?", "answer": "nay"}]))
    assert [row.fields["completion"] for row in all_rows(opened(Hub(folder, "short")))] == ["nay"]


@pytest.mark.parametrize(
    ("setting", "name", "content"),
    [
        ("sep: ':'", "a.csv", "question:answer\nWho?:007\nWhat?:NA\n"),
        ("names: [question, answer]", "a.csv", "Who?,007\nWhat?,NA\n"),
        (
            "field: qs",
            "a.json",
            '{"qs": [{"question": "Who?", "answer": "007"}, {"question": "What?", "answer": "NA"}]}',
        ),
    ],
)
def test_a_cards_own_settings_are_followed_and_change_no_value(folder, setting, name, content):
    write(folder / "README.md", f"---\nconfigs:\n- {{config_name: default, data_files: {name}, {setting}}}\n---\n")
    write(folder / name, content)
    assert [row.fields["completion"] for row in all_rows(opened(Hub(folder)))] == ["007", "NA"]


def test_a_folder_of_images_keeps_its_captions_as_they_are_written(folder):
    write(folder.parent / "ocr/train/metadata.csv", "file_name,text\n0.png,007\n1.png,1.50\n")
    for number in range(2):
        write(folder.parent / f"ocr/train/{number}.png", png((number, 0, 0)))
    rows = all_rows(opened(Hub(folder.parent / "ocr")))
    assert [(answer(row), colours(row)) for row in rows] == [("007", [(0, 0, 0)]), ("1.50", [(1, 0, 0)])]


def test_rows_are_numbered_and_sliced_through_all_the_files(folder):
    for number in range(3):
        write(folder.parent / f"many/train-{number}.jsonl", jsonl({"text": f"{number}{n}"} for n in range(10)))
    rows = all_rows(opened(Hub(folder.parent / "many", split="train[9:-8]")), 40)
    assert [(row.line, int(row.fields["text"])) for row in rows] == list(enumerate(range(9, 22), 1))


VALUES = st.sampled_from(["007", "1.50", "3", "None", "NA", "nan", "true", "2020-01-05", 'a, "b"', "é\n中", "1e3"])


@settings(max_examples=8, deadline=None)
@given(st.lists(st.tuples(VALUES, VALUES), min_size=1, max_size=4))
def test_the_same_rows_give_the_same_store_by_every_route(folder, tmp_path_factory, pairs):
    rows, home = [{"question": q, "answer": a} for q, a in pairs], tmp_path_factory.mktemp("routes")
    numbers = [row | {"answer": json.loads(row["answer"])} if row["answer"] == "3" else row for row in rows]
    csv.writer(table := io.StringIO()).writerows([("question", "answer"), *pairs])
    files = [write(home / "csv/train.csv", table.getvalue()), write(home / "json/train.jsonl", jsonl(numbers))]
    datasets.Dataset.from_list(rows).to_parquet(home / "parquet/train.parquet")
    members = [(f"{n}.{name}", text.encode()) for n, row in enumerate(rows) for name, text in row.items()]
    (home / "tar").mkdir()
    files += [home / "parquet/train.parquet", tar(home / "tar/train.tar", members)]
    routes = [numbers, datasets.Dataset.from_list(rows), *files, *(Hub(file.parent) for file in files)]

    def stored(route):
        store = prepare_source(route, cache_dir=home / "cache", num_workers=1)
        return [store.decode(store.tokens(n)[0]) for n in range(len(store))], store.column("row_hash").tolist()

    expected = stored(rows)
    assert all(f"assistant\n{a}<|im_end|>" in text for (_, a), text in zip(pairs, expected[0], strict=True))
    assert [stored(route) for route in routes] == [expected] * len(routes)


def stand_in(branches):
    from werkzeug.wrappers import Request, Response

    def as_json(value):
        return Response(json.dumps(value), content_type="application/json")

    def entry(name, content):
        return {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content.encode()).hexdigest()}

    @Request.application
    def app(request):
        if not branches:
            return Response(status=503)
        if branches.get("token") == "invalid":
            return Response(status=401, headers={"X-Error-Message": "Invalid credentials in Authorization header"})
        if branches.get("token") == "gated" and "/resolve/" in request.path:
            return Response(status=403, headers={"X-Error-Code": "GatedRepo"})
        route = re.fullmatch(r"(?:/api)?/datasets/owner/set(?:/([\w-]+)/(\w+)/?(.*))?", request.path)
        if not route:
            return Response(status=404, headers={"X-Error-Code": "RepoNotFound"})
        action, revision, name = route.groups()
        if (commit := branches.get(revision or "main", revision)) not in COMMITS:
            return Response(status=404, headers={"X-Error-Code": "RevisionNotFound"})
        files = COMMITS[commit]
        if action in (None, "revision"):
            return as_json({"id": "owner/set", "sha": commit, "siblings": [{"rfilename": each} for each in files]})
        if action == "paths-info" or (action == "tree" and not name):
            wanted = request.form.getlist("paths") or files
            return as_json([entry(each, files[each]) for each in wanted if each in files])
        if name not in files:
            return Response(status=404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return Response(files[name], headers={"X-Repo-Commit": commit, "ETag": f'"{entry(name, files[name])["oid"]}"'})

    return app


# The hub's client reads its address when imported, so it gets a process of its own, which can reach loopback alone.
CLIENT = """
import json, sys

def guard(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise SystemExit(f"looked for {arguments[0]}")

sys.addaudithook(guard)
from packing.prepare.ops import Pipeline
from packing.prepare.readers import Hub
from tests.prepare.ops.helpers import build
from tests.prepare.readers.helpers import all_rows, opened

for line in sys.stdin:
    name, revision, reads = json.loads(line)
    try:
        source = opened(name if "://" in name else Hub(name, "short", revision=revision))
        texts = "".join(row.fields["text"] for row in all_rows(source)) if reads else None
        result = source.about() | {"key": source.key(), "texts": texts}
    except (ValueError, OSError) as error:
        result = str(error)
    print(json.dumps(result), flush=True)
"""


def test_a_revision_is_resolved_to_its_commit_and_remembered(tmp_path):
    branches = {"main": FIRST}
    with serving(stand_in(branches)) as server:
        settings = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": server.endpoint,
            "HF_HOME": str(tmp_path / "home"),
            "HF_TOKEN": SECRET,
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "NO_PROXY": "127.0.0.1",
            "PACKPLAN_CACHE": str(tmp_path / "cache"),
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", CLIENT], env=settings, **pipes) as client:

            def ask(name="owner/set", revision=None, reads=True):
                print(json.dumps([name, revision, reads]), file=client.stdin, flush=True)
                line = client.stdout.readline()
                assert SECRET not in line
                return json.loads(line)

            first = ask()
            assert (first["commit"], first["texts"]) == (FIRST, "xy")
            assert {path[-7:] for _, path, *_ in server.requests if "/resolve/" in path} & DATA == {"a.jsonl"}
            branches["main"] = SECOND
            second = ask()
            assert (second["commit"], second["texts"]) == (SECOND, "xyz")
            assert ask(revision=FIRST)["texts"] == "xy"
            assert "has no revision 'v9'" in ask(revision="v9")
            assert "Check the name" in ask("owner/unknown")

            assert ask("hf://datasets/owner/set/a.jsonl")["texts"] == "xyz"
            server.requests.clear()
            ask(f"hf://datasets/owner/set@{FIRST}/*.jsonl", reads=False)
            assert len(server.requests) <= 2
            branches["token"] = "gated"
            assert "accept its terms" in ask(f"hf://datasets/owner/set@{FIRST}/b.jsonl")
            branches["token"] = "invalid"
            assert "valid token" in ask(reads=False)

            branches.clear()
            assert ask(reads=False)["key"] == second["key"] != first["key"]
            assert "Start once with a network" in ask("owner/unknown")
            server.requests.clear()
            assert ask(revision=FIRST, reads=False)["key"] == first["key"]
            assert not server.requests


def test_benchmarks_may_be_on_the_hub_or_at_a_url(folder):
    def key_and_rows_left():
        against = [{"hub": "set", "subset": "short", "split": "test"}, url]
        pipeline = Pipeline([{"decontaminate": {"against": against, "ngram": 1}}], folder=folder.parent)
        sent = pickle.loads(pickle.dumps(pipeline.tuned([])))
        return pipeline.key, [row.fields["text"] for row in build(sent, ["a", "b", "c", "x"])[0]]

    url, memory = f"memory://{folder.parent.name}/bench.jsonl", fsspec.filesystem("memory")
    memory.pipe(url, b'{"question": "c"}\n')
    first = key_and_rows_left()
    write(folder / "b.jsonl", jsonl([{"text": "a"}]))
    second = key_and_rows_left()
    memory.pipe(url, b'{"question": "x"}\n')
    third = key_and_rows_left()
    memory.rm(url)
    assert [first[1], second[1], third[1]] == [["a", "x"], ["b", "x"], ["b", "c"]]
    assert first[0] != second[0] != third[0]
