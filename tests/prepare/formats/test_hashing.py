import pytest

from packing.prepare.formats.hashing import group_hashes, row_hashes
from tests.prepare.readers.helpers import jsonl, read, write


def groups(file, **options):
    rows = read(file, **options)
    return group_hashes(rows, row_hashes(rows)).tolist()


@pytest.fixture
def groups_of(tmp_path):
    return lambda *records, **options: groups(write(tmp_path / "a.jsonl", jsonl(records)), **options)


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def test_pairs_rollouts_and_judged_answers_go_by_their_prompt(groups_of):
    found = [
        *groups_of({"prompt": "Why?", "chosen": "A", "rejected": "B"}, task="preference"),
        *groups_of({"chosen": chat("Why?", "C"), "rejected": chat("Why?", "D")}, task="preference"),
        *groups_of({"chosen": "Why? It is 6", "rejected": "Why? It is 7"}, task="preference"),
        *groups_of({"messages": chat("Why?", "E", "More?", "F"), "score": 0.5}, keep="score"),
        *groups_of({"prompt": "Why?\n", "completion": "G", "label": False}, keep="label"),
        *groups_of(*({"prompt": "Why?", "completion": text, "reward": 1} for text in "HI")),
    ]
    assert len(set(found)) == 1
    assert groups_of({"prompt": "How?", "chosen": "A", "rejected": "B"}, task="preference") != found[:1]
    rollouts = [{"input_ids": ids, "loss_mask": [0, 0, 1], "reward": 1} for ids in ([1, 2, 3], [1, 2, 4], [1, 5, 3])]
    first, second, other = groups_of(*rollouts, keep="reward")
    assert first == second != other


def test_other_rows_go_by_themselves(groups_of, tmp_path):
    records = [{"prompt": "Why?", "completion": text} for text in "AB"] + [{"text": "T", "label": 1}]
    assert groups_of(*records) == row_hashes(read(tmp_path / "a.jsonl")).tolist()
    assert len(set(groups_of(*(each | {"reward": 1} for each in records[:2]), split_by=False))) == 2


def as_it_is(record):
    return {"text": record["text"]}


def test_a_source_names_the_column_that_keeps_rows_together(groups_of, tmp_path):
    users = (7, 7, 8)
    found = groups_of(*({"text": f"T{n}", "user": user} for n, user in enumerate(users)), split_by="user")
    assert found[0] == found[1] != found[2]
    assert groups(tmp_path / "a.jsonl", split_by="user", convert=as_it_is) == found
    assert groups(write(tmp_path / "a.csv", "text,User\na,7\nb,7\nc,8\n"), split_by="user") == found
    assert groups_of(*({"text": "T", "about": {"id": user}} for user in users), split_by="about.id") == found
    assert groups_of(*({"text": "T", "split_by": user} for user in users)) == found
    _, broken = read(write(tmp_path / "b.jsonl", jsonl([{"text": "a", "user": 1}, {"text": "b"}])), split_by="user")
    assert "no value in 'user'" in broken.reason
