"""The project as users get it: installed, outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from packing.core.imports import require

ROOT = Path(__file__).parents[1]


def python(*arguments, cwd, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Installs from a git URL, which builds a wheel, and gives the folder that it went into."""
    folder = tmp_path_factory.mktemp("package")
    repository = folder / "repository"
    for name in "packing", "samplers":
        shutil.copytree(ROOT / name, repository / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "setup.py", "setup.cfg", "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, repository)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test", "-c", "commit.gpgsign=false"]
    for step in ["init"], ["add", "."], ["commit", "-m", "Test"]:
        subprocess.run([*git, *step], check=True, capture_output=True)
    options = "--no-deps", "--no-build-isolation", "--no-compile", "--target", folder / "site"
    result = python("-m", "pip", "install", *options, f"git+{repository.as_uri()}", cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder / "site"


def test_every_file_of_the_packages_is_installed(installed):
    def files(root):
        paths = [path for name in ("packing", "samplers") for path in (root / name).rglob("*")]
        return {path.relative_to(root) for path in paths if path.is_file() and "__pycache__" not in path.parts}

    assert files(installed) == files(ROOT) >= {Path("packing/py.typed"), Path("samplers/py.typed")}


def test_the_command_runs_from_an_install_where_compiled_code_cannot_be_kept(installed, tmp_path):
    # Root ignores permissions, so a file stands wherever a cache folder would go.
    for package in [path.parent for path in installed.rglob("__init__.py")]:
        (package / "__pycache__").touch()
    (tmp_path / "home").touch()
    (tmp_path / "lengths.txt").write_text("4\n4\n3\n")
    nowhere = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "home"))
    path = os.pathsep.join([str(installed), *site.getsitepackages()])  # With -S, the editable install is out of sight.
    arguments = "inspect", "lengths.txt", "--max-length", 8, "--strategy", "next_fit", "--json"
    result = python("-S", installed / "bin/packplan", *arguments, cwd=tmp_path, PYTHONPATH=path, **nowhere)
    assert '"packs": 2' in result.stdout, result.stderr


def test_a_users_own_samplers_module_is_named(tmp_path):
    (tmp_path / "samplers.py").touch()
    assert f"{tmp_path / 'samplers.py'} hides packplan's own" in python("-c", "import packing", cwd=tmp_path).stderr


def test_importing_loads_no_heavy_library(tmp_path):
    script = "import sys; from packing import PackPlan, build_plan, epochs_for; print(*sys.modules)"
    loaded = set(python("-c", script, cwd=tmp_path).stdout.split())
    assert "packing.plan" in loaded
    assert not loaded & {"torch", "numba", "transformers", "pyarrow", "highspy", "scipy", "megatron"}


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "highspy", None)
    with pytest.raises(ModuleNotFoundError, match=r"packplan\[optimal\]"):
        require("highspy", "This")


def test_the_demo_serves_text_and_images(tmp_path):
    result = python(ROOT / "examples/demo.py", cwd=tmp_path, HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stderr
    assert "and 36 images" in result.stdout
