"""`convert`: the user's function from one raw record to any number of rows."""

import ast
import contextlib
import hashlib
import importlib
import os
import sys
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from packing.core.checks import nearest, shown
from packing.prepare.formats.chats import is_turn
from packing.prepare.formats.values import as_plain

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


_RETURN = "return a dictionary such as {'prompt': ..., 'completion': ...} or {'messages': ...}, a list of them, or None"
_met: dict[tuple[ModuleType, int, str], tuple[str, Any]] = {}


class ConvertError(ValueError):
    """The function raised. Unlike a broken row, this is never skipped."""


class Converter(str):
    """The function's name, which also knows where it was found. Another process loads it anew."""

    folder: str
    code: str  # A digest of the file that defines it, and of those beside the recipe that it imports.
    _function: Callable[[Any], Any]

    def __new__(cls, name: str, folder: Folder = None, code: str | None = None) -> "Converter":
        self = super().__new__(cls, name)
        self.folder = str(Path(folder or ".").absolute())
        module_name, function_name = module_and_name(name)
        if not module_name:
            raise ValueError(f"convert is {shown(name)}; give a function as module.function, such as my_rows.convert.")
        module = import_module(module_name, folder, wanted_for=f"convert: {name}")
        functions = {key: value for key, value in vars(module).items() if callable(value)}
        if function_name not in functions:
            raise ValueError(
                f"convert: {module_name} has no function {function_name!r}.{nearest(function_name, functions)}"
            )
        self._function = functions[function_name]
        self.code = _code_of(module, self._function, self.folder)
        if code not in (None, self.code):
            raise ValueError(f"the file of {name} changed during the build; run the build again.")
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Converter, (str(self), self.folder, self.code)

    def __deepcopy__(self, memo: Any) -> "Converter":
        return self

    def rows(self, record: Any, file: str, line: int) -> list[Any]:
        """What the function makes of a record, which it may change as it likes."""
        try:
            made = self._function(record)
            if isinstance(made, Mapping | str):
                made = [made]
            elif made is not None and (not isinstance(made, Iterable) or _is_one_row(made)):
                raise TypeError(f"it returned {shown(made)}; {_RETURN}")
            # Each is copied as it comes, since a generator may go on to change it.
            return [as_plain(row) for row in made or () if row is not None]
        except Exception as error:
            raise ConvertError(
                f"{file}, line {line}: convert function {self} failed: {type(error).__name__}: {error}"
            ) from error


def _is_one_row(made: Any) -> bool:
    """A question with its answer, or the turns of a chat. Each piece would be learnt as a document."""
    first = made[0] if isinstance(made, list | tuple) and made else None
    return is_turn(first) or (isinstance(made, tuple) and isinstance(first, str))


def _code_of(module: ModuleType, function: Any, folder: str) -> str:
    """Of the files as they were when the function was first met: editing them does not change what is loaded."""
    file, key = getattr(module, "__file__", None), (module, id(function), folder)
    if key not in _met or file is None:
        defined = [module, function] if hasattr(function, "__code__") else [module]
        beside = [source for _, source in neighbours(Path(file), Path(folder)).values()] if file else []
        digests = [*map(source_digest, defined), *(hashlib.sha256(source).hexdigest() for source in beside)]
        _met[key] = "".join(dict.fromkeys(digests)), function  # Held, so that no other gets its id.
    return _met[key][0]


def check_convert(given: object, folder: Folder) -> Converter:
    if isinstance(given, Converter):
        return given
    if isinstance(given, str):
        return Converter(given, folder)
    module, name = getattr(given, "__module__", ""), getattr(given, "__name__", "")
    if not callable(given) or getattr(sys.modules.get(module), name, None) is not given:
        raise ValueError(
            f"convert is {shown(given)}; give a function that is defined at the top of a module, or its name as "
            "module.function. Workers load it by name."
        )
    return Converter(f"{module}.{name}", folder)
