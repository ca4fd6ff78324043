"""A source's unusable rows are all told at once, and cost no work twice."""

import random

import pytest

from packing.prepare import SourceOptions, prepare_source
from packing.prepare.build import building
from packing.prepare.build.refusals import refusal
from packing.prepare.build.shard_pass import ShardPass
from packing.prepare.rows import RowError
from tests.prepare.support import about, chat, contents, rows_of_a_shard, write_rows

SHARDS = 9


@pytest.fixture
def made(monkeypatch):
    """The numbers of the shards that are tokenized. Nine are a long build, of which three are sampled."""
    run, numbers = ShardPass.run, []
    monkeypatch.setattr(ShardPass, "run", lambda self, shard, n, paths: numbers.append(n) or run(self, shard, n, paths))
    monkeypatch.setattr(building, "_LONG_BUILD_TASKS", SHARDS - 1)
    monkeypatch.setattr(building, "_SAMPLED_TASKS", 3)
    return numbers


@pytest.fixture
def build(tmp_path):
    def build(further, shards=SHARDS, cache="cache", **options):
        for number in range(shards):
            write_rows(tmp_path / f"data/{number}.jsonl", rows_of_a_shard(number) + further.get(number, []))
        how = {"cache_dir": tmp_path / cache, "num_workers": 1, "name": "chats"}
        return prepare_source(tmp_path / "data", SourceOptions(**options), **how)

    return build


def told(build, *given, **options):
    with pytest.raises(ValueError, match="line") as caught:
        build(*given, **options)
    return str(caught.value).splitlines()


@pytest.mark.parametrize("ops", [[], ["document_deduplicator"]])
def test_rare_faults_are_all_counted_and_skipping_them_tokenizes_nothing(tmp_path, build, made, ops):
    further = {1: [about("a.png"), "{oops"], 4: [about("other/b c.png")], 7: [about("c.png")]}
    head, images, broken, remedy = told(build, further, ops=ops)
    assert head == "In the source 'chats', 4 of its 103 rows cannot be used:"
    assert images.startswith(f"  3 rows, first at {tmp_path}/data/1.jsonl, line 9: ")
    assert broken.startswith(f"  1 row, at {tmp_path}/data/1.jsonl, line 10: ")
    assert "on_error: skip" in remedy
    assert list(tmp_path.glob("cache/stores/*")) == []
    store = build(further, ops=ops, on_error="skip")
    assert told(build, further, ops=ops) == [head, images, broken, remedy]
    assert (store.skipped, sorted(made)) == (4, list(range(SHARDS)))
    assert contents(store) == contents(build(further, cache="cold", ops=ops, on_error="skip"))


def test_one_broken_row_is_one_line_and_mending_it_redoes_its_shard(tmp_path, build, made):
    (message,) = told(build, {2: ["{oops"]})
    assert message.startswith(f"{tmp_path}/data/2.jsonl, line 10: ")
    made.clear()
    assert (len(build({2: [chat("a", "b")]})), made) == (100, [2])


@pytest.mark.parametrize("ops", [[], ["document_deduplicator"]])
@pytest.mark.parametrize(("where", "done", "rows"), [(8, [0, 4, 8], 63), (2, [0, 4, 8, 1, 2], 80)])
def test_a_common_fault_ends_a_long_build_early(build, made, where, done, rows, ops):
    head = told(build, {where: ["{oops"] * 30}, ops=ops)[0]
    assert (head, made) == (f"In the source 'chats', 30 of the {rows} rows read so far cannot be used:", done)


def test_a_short_build_counts_all_rows_however_many_fail(build, made):
    assert "31 of its 55 rows" in told(build, {0: ["{oops"] * 30, 2: ["{oops"]}, 3)[0]


def test_a_sound_source_is_the_same_whichever_shards_come_first(build, made):
    assert contents(build({})) == contents(build({}, on_error="skip", cache="other"))
    assert made == [0, 4, 8, 1, 2, 3, 5, 6, 7, *range(SHARDS)]


@pytest.mark.parametrize("mended", [[], [""], [{"text": "y" * 4000}]], ids=["deleted", "blanked", "rewritten"])
def test_mending_a_row_of_a_large_file_redoes_only_its_shard(tmp_path, made, mended):
    draw = random.Random(0).randrange
    rows = [{"text": "x" * draw(100, 900)} for _ in range(4000)]
    file = write_rows(tmp_path / "a.jsonl", [*rows[:300], "{" + "oops" * 200, *rows[300:]])
    with pytest.raises(ValueError, match="line 301"):
        prepare_source(file, cache_dir=tmp_path / "cache", num_workers=1)
    made.clear()
    write_rows(file, [*rows[:300], *mended, *rows[300:]])
    store = prepare_source(file, cache_dir=tmp_path / "cache", num_workers=1)
    assert made == [0]
    assert store.origin(-1) == (str(file), 4000 + len(mended))
    assert contents(store) == contents(prepare_source(file, cache_dir=tmp_path / "cold", num_workers=1))


def test_shards_that_are_alike_each_name_their_own_lines(tmp_path):
    file = write_rows(tmp_path / "a.jsonl", ["{oops", {"text": "x" * 300_000}] * 4)
    store = prepare_source(file, SourceOptions(on_error="skip"))
    assert ([row.line for row in store.skipped_rows()], store.column("lines").tolist()) == ([1, 3, 5, 7], [2, 4, 6, 8])


def kinds(*reasons):
    errors = [RowError("a.jsonl", line, reason) for line, reason in enumerate(reasons, 1)]
    return str(refusal("a", errors, len(errors), is_whole=True)).splitlines()[1:]


@pytest.mark.parametrize(
    "alike",
    [
        ("its 'a' isn't a number", "its \"it's\" isn't a number"),
        ("it has 1 marker for 1,200 images", "it has 3 markers for 1 image"),
        ("its weight is 0.2; give 0 or 1", "its weight is -7; give 0 or 1"),
        ("the image /a/b.png is missing", "the image s3://c/d e/f.jpg is missing"),
    ],
)
def test_values_do_not_make_another_kind(alike):
    assert kinds(*alike) == [f"  2 rows, first at a.jsonl, line 1: {alike[0]}."]


def test_other_words_or_another_remedy_make_another_kind():
    assert len(kinds("the row's answer isn't text", "the row's prompt isn't text")) == 2
    assert len(kinds('add `ignore: ["<video>"]`', 'add `ignore: ["<audio>"]`')) == 2


def test_the_commonest_kinds_are_listed_and_the_rest_counted():
    lines = kinds(*"abcdefghijklm", "m")
    assert (len(lines), lines[0], lines[-1]) == (
        11,
        "  2 rows, first at a.jsonl, line 13: m.",
        "  3 rows with other faults.",
    )
