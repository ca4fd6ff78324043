import pytest

from packing.prepare.readers import ReadOptions


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"columns": ["a"]}, "map each field"),
        ({"columns": {"promt": "q"}}, "Did you mean 'prompt'"),
        ({"columns": {"question": "prompt"}}, "The field comes first"),
        ({"columns": {"text": -1}}, "position from 0"),
        ({"columns": {"text": True}}, "position from 0"),
        ({"columns": {"text": "a", "messages": "b"}}, "no one format"),
        ({"format": "parqet"}, "Did you mean 'parquet'"),
        ({"encoding": "hex"}, "encoding is 'hex'"),
        ({"delimiter": ";;"}, "one ASCII character"),
        ({"header": 0}, "line number, from 1"),
        ({"image_root": 3}, "image_root is 3"),
        ({"prompt": ["a"]}, "prompt is"),
    ],
)
def test_a_wrong_option_is_named_with_its_fix(options, reason):
    with pytest.raises(ValueError, match=reason):
        ReadOptions(**options)


def test_spellings_of_one_setting_are_equal():
    first = ReadOptions(columns={"image": "a", "caption": "b"}, encoding="UTF8", delimiter="tab")
    assert repr(first) == repr(ReadOptions(columns={"caption": "b", "images": "a"}, encoding="utf-8", delimiter="\t"))
