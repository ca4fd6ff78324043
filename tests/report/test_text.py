import pytest
from rich.cells import cell_len

from packing.report.text import Table, rendered, tabled

NUMBERS = [f"{column},000,000" for column in range(1, 7)]
TABLE = Table(["source", *"abcdef"], [["short", *NUMBERS], ["とても長い名前" * 20, *NUMBERS]])


@pytest.mark.parametrize(("width", "blocks"), [(None, 1), (80, 1), (60, 2), (30, 6)])
def test_a_table_fits_any_width_with_every_number_beside_its_label(width, blocks):
    lines = rendered([tabled(TABLE, width)], width, False).splitlines()
    assert max(map(cell_len, lines)) <= (width or 160)
    rows = [line.split()[1:] for line in lines if line.startswith("short")]
    assert len(rows) == blocks
    assert [number for row in rows for number in row] == NUMBERS
