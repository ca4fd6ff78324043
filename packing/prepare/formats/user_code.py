"""Loads the modules that lie beside a recipe, for `convert` and for operators, and digests their source."""

import ast
import contextlib
import hashlib
import importlib
import os
import sys
import uuid
from pathlib import Path
from types import ModuleType
from typing import Any

Folder = str | os.PathLike[str] | None

_imported: dict[str, tuple[Path, bytes]] = {}  # Each neighbour as it was when this process last met it.


def module_and_name(path: str) -> tuple[str, str]:
    """Takes `module.name` and `module.py:name`."""
    module, _, name = path.replace(":", ".").rpartition(".")
    return module.removesuffix(".py"), name


def import_module(name: str, folder: Folder, *, wanted_for: str) -> ModuleType:
    """The module in `folder` or, failing that, the installed one."""
    try:
        return _import(name, folder)
    except Exception as error:
        raise ValueError(
            f"{wanted_for} could not be imported: {type(error).__name__}: {error}. "
            "Its module must run without error, and lie beside the recipe or be installed."
        ) from error


def _import(name: str, folder: Folder) -> ModuleType:
    file = Path(folder or ".", *name.split(".")).with_suffix(".py").absolute()
    if not file.is_file():
        return importlib.import_module(name)
    # Named after its content, so that an edited file is run anew and two recipes' files of one name stay apart.
    source = file.read_bytes()
    beside = neighbours(file, Path(folder or ".").absolute())
    digest = hashlib.sha256(b"".join([os.fsencode(file), source, *(text for _, text in beside.values())]))
    unique = f"_packplan_ops_{digest.hexdigest()[:16]}"
    if unique not in sys.modules:
        if any(_imported.get(each, found) != found for each, found in beside.items()):
            for each in beside:
                sys.modules.pop(each, None)
        _imported.update(beside)
        module = sys.modules[unique] = ModuleType(unique)
        module.__file__ = str(file)
        sys.path.insert(0, str(folder or "."))
        try:
            exec(compile(source, file, "exec"), vars(module))
        except BaseException:
            del sys.modules[unique]
            raise
        finally:
            sys.path.remove(str(folder or "."))
    return sys.modules[unique]


def neighbours(file: Path, folder: Path) -> dict[str, tuple[Path, bytes]]:
    """The modules in `folder` that a file imports, directly or through each other, with their files and source."""
    found: dict[str, tuple[Path, bytes]] = {}
    waiting = [file]
    for each in waiting:
        names = []
        with contextlib.suppress(OSError, SyntaxError, ValueError):  # Importing it says what is wrong.
            for node in ast.walk(ast.parse(each.read_bytes())):
                if isinstance(node, ast.Import):
                    names += [alias.name for alias in node.names]
                elif isinstance(node, ast.ImportFrom):
                    package = each.relative_to(folder).parts[: -node.level] if node.level else ()
                    module = ".".join(filter(None, [*package, node.module]))
                    names += [module, *(f"{module}.{alias.name}" for alias in node.names)]
        for name in names:
            stem = name.replace(".", "/")
            for path in (folder / f"./{stem}.py", folder / f"./{stem}/__init__.py"):
                if name not in found and name.partition(".")[0] != "packing" and path.is_file():
                    found[name] = path, path.read_bytes()
                    waiting.append(path)
    return found


def source_digest(defined: Any) -> str:
    """Of the file of a module, class or function. Without a file, as in a notebook, a digest that never recurs."""
    try:
        module = defined if isinstance(defined, ModuleType) else sys.modules[defined.__module__]
        return hashlib.sha256(Path(module.__file__ or "").read_bytes()).hexdigest()
    except (KeyError, AttributeError, OSError):
        return uuid.uuid4().hex
