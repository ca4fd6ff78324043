"""Any pipeline gives the same results fused or not, in any permitted order, at any batch size and in any shards."""

from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from packing.prepare.ops import GeneralFusedOP, Pipeline, fuse_operators, insight, load_ops, shard
from packing.prepare.ops.fusion import commuting_runs
from tests.prepare.ops.helpers import build, chat, own, through

texts = st.lists(st.sampled_from(["a", "a ", "b ", "\n", "!", "  ", "字"]), max_size=6).map("".join)
fields = st.one_of(
    st.builds(dict, text=texts), st.builds(dict, prompt=texts, completion=texts), st.builds(chat, texts, texts)
)
datasets = st.lists(fields, min_size=1, max_size=10).map(lambda rows: rows + rows[::2])
FILTERS = [
    {"text_length_filter": {"min_len": 3}},
    {"text_length_filter": {"max_len": 6, "roles": "assistant"}},
    {"words_num_filter": {"min_num": 2}},
    {"words_num_filter": {"max_num": 4}},
    {"word_repetition_filter": {"rep_len": 1, "max_ratio": 0.7}},
    {"word_repetition_filter": {"rep_len": 2, "max_ratio": 0.3}},
    {"average_line_length_filter": {"min_len": 2}},
    {"maximum_line_length_filter": {"max_len": 7}},
    {"special_characters_filter": {"max_ratio": 0.6}},
]
OTHERS = ["whitespace_normalization_mapper", {"replace_content_mapper": {"pattern": "a"}}, own("Double")]
OTHERS += ["document_deduplicator", "document_deduplicator", own("Reciprocal"), own("EvenWords")]
pipelines = st.lists(st.sampled_from(FILTERS * 2 + OTHERS), min_size=2, max_size=6)
probes = st.none() | st.fixed_dictionaries({"speed": st.floats(1, 100), "rejection rate": st.floats(0, 1)})
sizes = st.integers(1, 8)


def outcome(work, *arguments):
    try:
        return work(*arguments)
    except (ValueError, ZeroDivisionError) as error:
        return str(error)


@settings(max_examples=150)
@given(pipelines, datasets, st.data())
def test_fusion_changes_no_row(entries, rows, data):
    ops = load_ops(entries)
    expected = outcome(through, ops, rows)
    for each in ops:
        each.batch_size = data.draw(sizes)
    assert outcome(through, fuse_operators(ops, [data.draw(probes) for _ in ops]), rows) == expected
    if "document_deduplicator" not in entries:
        assert outcome(through, [GeneralFusedOP(data.draw(sizes), entries)], rows) == expected


@settings(max_examples=150)
@given(pipelines, datasets, sizes, st.sampled_from([2, 1000]), st.data())
def test_tuning_changes_no_row_figure_or_error(entries, rows, shard_rows, traced, data):
    plain, tuned = Pipeline(entries), Pipeline(entries)
    tuned.order = [step for run in commuting_runs(tuned.ops) for step in data.draw(st.permutations(run))]
    tuned.batch_sizes = [data.draw(sizes) for _ in entries]
    # The values that would be compared stand in for their comparison, which is slow.
    values = patch.object(insight, "compare", lambda *sides: {"significant": False, "sides": sides})
    with values, patch.object(shard, "TRACED_ROWS", traced):
        assert outcome(build, tuned, rows, shard_rows) == outcome(build, plain, rows, shard_rows)


@settings(max_examples=150)
@given(pipelines.filter(lambda entries: own("Reciprocal") not in entries), datasets, sizes)
def test_shards_give_the_rows_and_counts_of_one_plain_pass(entries, rows, shard_rows):
    left, counts = rows, []
    for each in load_ops(entries):
        left = each.run(left)
        counts.append(len(left))
    with patch.object(insight, "compare_rows", lambda *_: {}):
        built = outcome(build, entries, rows, shard_rows)
    if left:
        assert [row.fields for row in built[0]] == through([], left)
        assert [step["rows_out"] for step in built[1]["steps"]] == counts
    else:
        assert built.startswith(f"step {counts.index(0) + 1}, ")
