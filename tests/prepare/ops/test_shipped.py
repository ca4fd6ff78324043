import unicodedata
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packing.prepare.ops import FusedFilter, intermediates
from packing.prepare.ops.batches import STATS
from tests.prepare.ops.helpers import chat, op, picture, through


def stats_of(operator, *rows):
    return [row[STATS] for row in operator.run(list(rows))]


@pytest.mark.parametrize(
    ("name", "bound", "text", "stats"),
    [
        ("text_length_filter", "min_len", "héllo", {"text_len": 5}),
        ("words_num_filter", "min_num", "It's - a  well-known\nfact.", {"num_words": 4}),
        ("words_num_filter", "min_num", "你好，world", {"num_words": 3}),
        ("words_num_filter", "min_num", "नमस्ते दुनिया", {"num_words": 2}),
        ("average_line_length_filter", "min_len", "ab\r\nabcd", {"avg_line_length": 3}),
        ("maximum_line_length_filter", "min_len", "ab\nabcd\n", {"max_line_length": 4}),
        ("maximum_line_length_filter", "min_len", "", {"max_line_length": 0}),
        ("special_characters_filter", "min_ratio", "aé字1 !🙂b", {"special_char_ratio": 0.5}),
    ],
)
def test_text_statistics(name, bound, text, stats):
    assert stats_of(op(name, **{bound: 0}), {"text": text}) == [stats]


@given(st.lists(st.lists(st.sampled_from(["a", "b", "ab", "é"]), max_size=12), max_size=6), st.integers(1, 5))
def test_word_repetition_equals_a_plain_count(rows, length):
    expected = []
    for words in rows:
        runs = Counter(tuple(words[i : i + length]) for i in range(len(words) - length + 1))
        expected.append({"word_rep_ratio": sum(n for n in runs.values() if n > 1) / max(runs.total(), 1)})
    texts = [{"text": ", ".join(words).title()} for words in rows]
    assert stats_of(op("word_repetition_filter", rep_len=length, min_ratio=0), *texts) == expected


@given(st.lists(st.text("aAb1 .\t\r\n\x0b\x1f\x85\u2028\xa0\0éÉ\u0301字か。🙂\U00020000", max_size=14), max_size=5))
def test_compiled_statistics_equal_those_of_the_lines_and_words_that_users_get(texts):
    def plain(text, lines, words):
        runs = Counter(words)
        return {
            "special_char_ratio": sum(unicodedata.category(c)[0] not in "LM" for c in text) / max(len(text), 1),
            "avg_line_length": sum(map(len, lines)) / max(len(lines), 1),
            "max_line_length": max(map(len, lines), default=0),
            "num_words": len(words),
            "word_rep_ratio": sum(n for n in runs.values() if n > 1) / max(len(words), 1),
        }

    filters = [op(f"{name}_line_length_filter", min_len=0) for name in ("average", "maximum")]
    filters += [op("special_characters_filter", min_ratio=0), op("words_num_filter", min_num=0)]
    filters += [op("word_repetition_filter", rep_len=1, min_ratio=0)]
    batch = {"text": texts}
    expected = list(map(plain, texts, intermediates.shared("lines", batch), intermediates.shared("words", batch)))
    assert FusedFilter("all", filters).run(batch)[STATS] == expected


def test_bounds_include_their_ends():
    rows = [{"text": "x" * n} for n in range(1, 6)]
    assert through([op("text_length_filter", min_len=2, max_len=4)], rows) == rows[1:4]


def test_every_shape_of_row_has_the_same_text():
    parts = chat([{"type": "image"}, {"type": "text", "text": "ab"}], "cde")
    rows = [{"text": "ab\ncde"}, {"prompt": "ab", "completion": "cde"}, chat("ab", "cde"), parts]
    assert stats_of(op("text_length_filter", min_len=0), *rows) == [{"text_len": 6}] * 4
    answers = stats_of(op("text_length_filter", min_len=0, roles="assistant"), *rows)
    assert [stats["assistant_text_len"] for stats in answers] == [6, 3, 3, 3]


def test_rows_with_nothing_to_measure_pass():
    ops = [op("word_repetition_filter", min_ratio=1), op("image_shape_filter", min_width=9), op("fix_unicode_mapper")]
    assert through(ops, [{"input_ids": [1, 2]}]) == [{"input_ids": [1, 2]}]


def test_image_filters_see_upright_sizes(tmp_path):
    (tmp_path / "wide.jpg").write_bytes(picture(40, 10))
    wide, tall, turned = str(tmp_path / "wide.jpg"), picture(10, 40), picture(40, 10, orientation=6)
    rows = [{"images": each} for each in ([wide], [tall], [turned], [wide, tall])]
    assert through([op("image_shape_filter", min_width=20, max_height=10)], rows) == [rows[0], rows[3]]
    assert through([op("image_aspect_ratio_filter", max_ratio=1, any_or_all="all")], rows) == rows[1:3]


@pytest.mark.parametrize(
    ("operator", "before", "after"),
    [
        (op("whitespace_normalization_mapper"), " a\xa0 b \r\n\r\n\r\n    c\t\n", "a b\n\n    c"),
        (op("fix_unicode_mapper"), "\ufeffe\u0301\x00\tﬁ👩\u200d💻", "é\tﬁ👩\u200d💻"),
        (op("fix_unicode_mapper", normalization="NFKC"), "ﬁ", "fi"),
        (op("replace_content_mapper", pattern=r"(\w+)@\S+", repl=r"\1"), "to ann@x.org", "to ann"),
    ],
)
def test_mappers_rewrite_every_shape_of_row(operator, before, after):
    def rows(text):
        parts = [{"type": "image"}, {"type": "text", "text": text}]
        return [{"text": text, "meta": {"note": before}}, {"prompt": text, "completion": text}, chat(parts, text, "")]

    given_rows = rows(before)
    assert through([operator], given_rows) == rows(after)
    assert given_rows == rows(before)
