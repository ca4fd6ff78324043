import re

import datasets
import pytest

from tests.prepare.ops.helpers import Returning, op, through


def test_columns_that_a_mapper_does_not_return_stay():
    assert through([Returning({"text": ["b"]})], [{"text": "a", "meta": {"n": 1}}]) == [{"text": "b", "meta": {"n": 1}}]


@pytest.mark.parametrize(("columns", "message"), [(None, "returned None"), ({"text": []}, "0 values in 'text' for 1")])
def test_a_mapper_cannot_lose_rows(columns, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Returning(columns).run([{"text": "a"}])


@pytest.mark.parametrize("form", [dict, datasets.Dataset.from_dict])
def test_run_returns_the_form_that_it_was_given(form):
    dataset = given_dataset = form({"text": ["a", " abc ", "abc"]})
    for each in (
        op("text_length_filter", min_len=2),
        op("whitespace_normalization_mapper"),
        op("document_deduplicator"),
    ):
        dataset = each.run(dataset)
    assert type(dataset) is type(given_dataset)
    assert list(dataset["text"]) == ["abc"]
