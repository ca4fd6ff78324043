import json
from pathlib import Path
from typing import NamedTuple

import pytest

from packing.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def packplan(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder. Arguments are split at spaces."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        capsys.readouterr()
        return Result(main(line.split()), *capsys.readouterr())

    return run


@pytest.fixture
def recipe(packplan):
    """Writes mix.yaml: eight sums, one of them too long, and four notes of which a filter removes one."""
    sums = [{"prompt": f"{n}+{n}?", "completion": str(2 * n)} for n in range(7)]
    sums.append({"prompt": "long " * 30, "completion": "no"})
    notes = [{"text": text} for text in ("first note", "x", "a ⟦mark⟧\x1b[2J\nand [bold]more", "last note")]
    for name, rows in ("sums", sums), ("notes", notes):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("mix.yaml").write_text(
        """
        tokenizer: bytes
        chat_template: none
        max_length: 48
        oversize_policy: drop
        strategy: next_fit
        sampling: sequential
        num_workers: 0
        sources:
          - {name: sums, path: sums.jsonl, epochs: 2}
          - {name: notes, path: notes.jsonl, ops: [{text_length_filter: {min_len: 3}}]}
        """
    )


@pytest.fixture
def built(packplan, recipe):
    assert packplan("build mix.yaml -o plan").status == 0
