import warnings

import pytest

from tests.prepare.readers.servers import s3, s3_server, web  # noqa: F401


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    """A clean file must read without a word."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield
