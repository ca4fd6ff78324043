"""Prints pip constraints that hold each dependency in setup.cfg at the oldest release that it allows."""

import re
from pathlib import Path

declared = (Path(__file__).parents[1] / "setup.cfg").read_text()
bounds = re.findall(r"^ +([\w.-]+)(?:\[\w+\])?>=([\d.]+)", declared, re.MULTILINE)
print(*(f"{name}=={version}" for name, version in bounds), sep="\n")
