import pytest

from packing.prepare.ops import Filter, FusedFilter, intermediates, load_ops
from tests.prepare.ops.helpers import chat, op, picture, through


def test_a_broken_image_is_left_for_the_tokenizing_step_to_report():
    rows = [{"images": [b"not an image"]}]
    assert through([op("image_shape_filter", min_width=20)], rows) == rows


def test_an_image_is_decoded_once_for_all_filters_and_few_at_a_time(monkeypatch):
    class Dark(Filter):
        shares = ("images",)

        def process_batched(self, samples):
            return [images[0].getpixel((0, 0)) == (0, 0, 0) for images in self.shared("images", samples)]

    decoded, decode = [], intermediates.decode_image
    monkeypatch.setattr(intermediates, "decode_image", lambda image: decoded.append(image) or decode(image))
    fused = FusedFilter("both", [Dark(), Dark()])
    assert len(fused.run([{"images": [picture(4, 4)]}])) == len(decoded) == 1
    assert fused.batch_size == 32


def test_a_mapper_touches_only_the_chosen_roles():
    mapper = op("replace_content_mapper", pattern="a", repl="b", roles=["assistant"])
    rows = through([mapper], [chat("a", "a"), {"prompt": "a", "completion": "a"}])
    assert rows == [chat("a", "b"), {"prompt": "a", "completion": "b"}]


@pytest.mark.parametrize(
    ("entry", "before", "after"),
    [
        ("whitespace_normalization_mapper", ["One ", "two", " three"], ["One ", "two", " three"]),
        ("whitespace_normalization_mapper", [" A  b  ", " c\n", "  d "], ["A b ", "c\n", "  d"]),
        ("whitespace_normalization_mapper", ["a  b", " ", "c"], ["a b", " ", "c"]),
        ({"replace_content_mapper": {"pattern": "^So,? "}}, ["So, one. ", "So two"], ["one. ", "So two"]),
        ({"replace_content_mapper": {"pattern": "a@b", "repl": "X"}}, ["To a@", "b now"], ["To ", "X now"]),
    ],
)
def test_a_partly_masked_turn_is_one_text(entry, before, after):
    def turn(texts):
        parts = [{"type": "text", "text": text} | ({} if n % 2 else {"weight": 0}) for n, text in enumerate(texts)]
        return {"messages": [{"role": "assistant", "content": parts}]}

    size = len("".join(after))
    ops = [*load_ops([entry]), op("text_length_filter", min_len=size, max_len=size)]
    assert through(ops, [turn(before)]) == [turn(after)]
