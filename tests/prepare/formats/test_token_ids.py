import pytest


@pytest.mark.parametrize(
    ("record", "ids", "mask"),
    [
        ({"input_ids": [1, 2, 3]}, [1, 2, 3], None),
        ({"tokens": "[1, 2, 3]"}, [1, 2, 3], None),
        ({"input_ids": [[1, 2.0, 3]]}, [1, 2, 3], None),
        ({"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}, [1, 2, 3], [0, 1, 1]),
        ({"input_ids": [1, 2, 3], "labels": [-100] * 3}, [1, 2, 3], [0, 0, 0]),
        ({"input_ids": [1, 2, 3], "loss_mask": [False, False, True]}, [1, 2, 3], [0, 0, 1]),
        ({"input_ids": [1, 2, 3], "labels": [1, 2, 3], "completion_mask": [0, 1, 1]}, [1, 2, 3], [0, 1, 1]),
        # Shifted labels: the mask moves to the tokens that they name, and a last one is a further token.
        ({"input_ids": [1, 2, 3, 4, 5], "labels": [-100, -100, 4, 5, -100]}, [1, 2, 3, 4, 5], [0, 0, 0, 1, 1]),
        ({"input_ids": [1, 2, 3, 4], "labels": [-100, -100, 4, 5]}, [1, 2, 3, 4, 5], [0, 0, 0, 1, 1]),
        ({"tokens": [1, 2, 3], "labels": [2, 3, 4], "loss_mask": [0.0, 1.0, 1.0]}, [1, 2, 3, 4], [0, 0, 1, 1]),
        # Padding goes, and real tokens with the same id stay.
        ({"input_ids": [0, 5, 0, 0], "labels": [0, 5, 0, 0], "attention_mask": [0, 1, 1, 0]}, [5, 0], [1, 1]),
        ({"input_ids": [1, 2, 0], "labels": [2, -100, 0], "attention_mask": [1, 1, 0]}, [1, 2], [0, 1]),
    ],
)
def test_loss_falls_on_the_tokens_that_the_row_meant(recognise, record, ids, mask):
    row = recognise(record)
    assert (row["input_ids"], row.get("loss_mask")) == (ids, mask)


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ({"labels": [1, 9, 3]}, r"labels\[1\] is 9 where input_ids\[1\] is 2"),
        ({"labels": [-100, -100, 9]}, r"labels\[2\] is 9"),
        ({"labels": [-1, 2, 3]}, r"labels\[0\] is -1"),
        ({"labels": [2, 3]}, "2 entries for 3"),
        ({"labels": 1}, "must be a list"),
        ({"loss_mask": [0, 0.5, 1]}, "holds 0.5"),
        ({"attention_mask": [1, 0, 1]}, "between real tokens"),
        ({"attention_mask": [1, 1, 2]}, "already packed"),
        ({"seq_start_id": [0, 2]}, "already packed"),
        ({"position_ids": [0, 0, 1]}, "already packed"),
        ({"pixel_values": [0.5]}, "cannot be read"),
        ({"input_ids": []}, "no tokens"),
        ({"input_ids": [1, -2]}, "holds -2"),
        ({"input_ids": [1, 2**70]}, "whole numbers"),
        ({"input_ids": [1, "2"]}, "holds '2'"),
        ({"input_ids": [1, None]}, "holds None"),
    ],
)
def test_tokens_that_would_train_wrongly_are_refused(recognise, more, reason):
    with pytest.raises(ValueError, match=reason):
        recognise({"input_ids": [1, 2, 3], **more})


def test_a_count_called_tokens_does_not_hide_the_text(recognise):
    assert recognise({"text": "T", "tokens": 1}) == {"text": "T", "meta": {"tokens": 1}}
