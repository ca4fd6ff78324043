import re
import runpy
import sys

import pytest
import torch


def test_the_example_learns_alike_on_fewer_positions(request, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["dpo.py", "--steps", "3"])
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    runpy.run_path(str(request.config.rootpath / "examples" / "dpo.py"), run_name="__main__")
    found = re.findall(r"([\d,]+) positions, loss 0.693 -> ([\d.]+)", capsys.readouterr().out)
    padded, packed = ((int(positions.replace(",", "")), float(loss)) for positions, loss in found)
    assert packed[0] < padded[0]
    assert packed[1] == pytest.approx(padded[1], abs=0.002) and packed[1] < 0.69
