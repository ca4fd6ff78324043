"""What only a real process shows: imports, pipes, signals and terminals."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from packing import build_plan

COMMAND = [sys.executable, "-m", "packing"]
LONG_OUTPUT = ["--step", "0", "--global-batch-size", "50000"]


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    build_plan([np.full(100_000, 5)], [1], 10).with_metadata(names=["数学"]).save(folder)
    return str(folder)


def imported(*arguments):
    result = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], *arguments], capture_output=True)
    assert result.returncode == 0
    return {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}


@pytest.mark.parametrize("command", ["", "inspect", "build", "show", "diff", "verify"])
def test_help_has_examples(packplan, command):
    status, out, _ = packplan(f"{command} --help")
    assert status == 0
    assert f"examples:\n  packplan {command}" in out


def test_help_imports_nothing_heavy():
    modules = imported("--help")
    assert "argparse" in modules
    assert not modules & {"torch", "numpy", "numba", "rich"}


def test_a_stored_recipe_is_inspected_shown_and_verified_without_torch(built):
    for arguments in ["inspect", "--html", "page.html"], ["show", "--pack", "0"], ["verify"]:
        modules = imported(*arguments, "plan")
        assert "numpy" in modules
        assert not modules & {"torch", "transformers"}


def test_the_script_prints_what_the_command_does(packplan, plan):
    script = Path(__file__).parents[2] / "scripts/inspect_plan.py"
    result = subprocess.run([sys.executable, script, plan], capture_output=True, encoding="utf-8", check=True)
    assert result.stdout == packplan(f"inspect {plan}").out


@pytest.mark.parametrize(("stop", "status"), [(lambda p: p.stdout.close(), 141), (lambda p: p.send_signal(2), 130)])
def test_a_closed_pipe_and_ctrl_c_end_quietly(plan, stop, status):
    with subprocess.Popen(
        [*COMMAND, "show", plan, *LONG_OUTPUT],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits it ignored.
    ) as process:
        assert process.stdout.readline().startswith(b"Step 0")
        stop(process)
        if not process.stdout.closed:
            process.stdout.read()
        errors = process.stderr.read()
    assert (process.returncode, errors.count(b"\n")) == (status, 1)  # The one line says that there is no text.


def test_a_narrow_encoding_loses_no_output(plan):
    result = subprocess.run(
        [*COMMAND, "inspect", plan], capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert (result.returncode, b"\\u6570\\u5b66" in result.stdout) == (0, True)


def test_a_narrow_encoding_gets_marks_that_it_can_show(built):
    environment = os.environ | {"PYTHONIOENCODING": "latin-1"}
    result = subprocess.run([*COMMAND, "show", "plan", "--sample", "sums:0"], capture_output=True, env=environment)
    assert b"    | 0+0?[loss]0<" in result.stdout


def test_closed_streams_give_no_traceback(plan):
    result = subprocess.run([*COMMAND, "inspect", plan], stderr=subprocess.PIPE, preexec_fn=lambda: os.close(1))
    assert (result.returncode, result.stderr) == (0, b"")
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run([*COMMAND, "inspect", "missing"], stderr=writer).returncode == 141
    os.close(writer)


def on_a_terminal(*arguments, **environment):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80", "NO_COLOR": ""} | environment
    subprocess.run([*COMMAND, *arguments], stdout=theirs, stderr=subprocess.DEVNULL, env=environment, check=True)
    os.close(theirs)
    with os.fdopen(ours, "rb") as screen:
        return screen.read1().decode()


def test_a_terminal_gets_colour_unless_it_is_turned_off_and_lines_that_fit(built):
    assert "\x1b[32m⟦0" in on_a_terminal("show", "plan", "--sample", "sums:0")
    screen = on_a_terminal("inspect", "plan", NO_COLOR="1")
    assert "\x1b" not in screen
    assert 60 < max(map(len, screen.splitlines())) <= 80
