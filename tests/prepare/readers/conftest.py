import warnings

import pytest


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    """A clean file must read without a word."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield
