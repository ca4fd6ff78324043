import pytest

from tests.prepare.readers.conftest import no_unexpected_warning  # noqa: F401
from tests.prepare.readers.helpers import fields, jsonl, write


@pytest.fixture
def recognise(tmp_path):
    """The fields of the last of some records, read from a JSONL file."""
    return lambda *records, **options: fields(write(tmp_path / "rows.jsonl", jsonl(records)), **options)[-1]
