"""Users' own modules, as a recipe names them."""

import hashlib
import importlib
import os
import sys
import uuid
from pathlib import Path
from types import ModuleType
from typing import Any

Folder = str | os.PathLike[str] | None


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
    unique = f"_packplan_ops_{hashlib.sha256(os.fsencode(file) + source).hexdigest()[:16]}"
    if unique not in sys.modules:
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


def source_digest(defined: Any) -> str:
    """Of the file of a module, class or function. Without a file, as in a notebook, a digest that never recurs."""
    try:
        module = defined if isinstance(defined, ModuleType) else sys.modules[defined.__module__]
        return hashlib.sha256(Path(module.__file__ or "").read_bytes()).hexdigest()
    except (KeyError, AttributeError, OSError):
        return uuid.uuid4().hex
