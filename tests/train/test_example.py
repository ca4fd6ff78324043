import re
import runpy
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "padded_vs_packed.py"


def test_the_example_trains_both_ways_and_packing_computes_fewer_positions(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "--samples", "40"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    line = r"(\w+): +[\d,]+ real tokens a second, \d+ steps, ([\d,]+) positions, loss (\S+) -> (\S+)"
    runs = re.findall(line, capsys.readouterr().out)
    assert [name for name, *_ in runs] == ["padded", "packed"]
    padded, packed = (int(positions.replace(",", "")) for _, positions, *_ in runs)
    assert packed < padded
    assert all(float(last) < float(first) for *_, first, last in runs)
