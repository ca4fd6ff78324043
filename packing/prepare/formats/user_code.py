"""Loads the modules that lie beside a recipe, for `convert` and for operators, and digests their source.

The cache knows such code by the digest of its files, so exactly those bytes have to run: no .pyc, and no module that
was imported before an edit. So a file and its neighbours become a package of their own, named after their content.
"""

import ast
import builtins
import contextlib
import hashlib
import importlib
import os
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

Folder = str | os.PathLike[str] | None

_NEVER_NEIGHBOURS = {"packing", *sys.stdlib_module_names}


class Source(NamedTuple):
    file: Path
    text: bytes


def module_and_name(path: str) -> tuple[str, str]:
    """Takes `module.name` and `module.py:name`."""
    module, _, name = path.replace(":", ".").rpartition(".")
    return module.removesuffix(".py"), name


def import_module(name: str, folder: Folder, *, wanted_for: str) -> ModuleType:
    """The module in `folder` or, failing that, the installed one."""
    try:
        return _import(name, Path(folder or ".").absolute())
    except Exception as error:
        raise ValueError(
            f"{wanted_for} could not be imported: {type(error).__name__}: {error}. "
            "Its module must run without error, and lie beside the recipe or be installed."
        ) from error


def _import(name: str, folder: Path) -> ModuleType:
    file = folder.joinpath(*name.split(".")).with_suffix(".py")
    if not (file.is_file() or (file := file.with_suffix("") / "__init__.py").is_file()):
        return importlib.import_module(name)
    sources = {name: Source(file, file.read_bytes())} | neighbours(file, folder)
    digest = hashlib.sha256(b"".join([os.fsencode(file), *(each.text for each in sources.values())]))
    package = f"_packplan_user_{digest.hexdigest()[:16]}"
    if package not in sys.modules:
        sys.meta_path.insert(0, _Package(package, sources, folder))
    sys.path.insert(0, str(folder))  # For what it imports by a computed name.
    try:
        return importlib.import_module(f"{package}.{name}")
    finally:
        sys.path.remove(str(folder))


class _Package(MetaPathFinder, Loader):
    """Within it, `import helper` means its own `helper`, also where a function says so much later."""

    def __init__(self, name: str, sources: dict[str, Source], folder: Path) -> None:
        self._name, self.sources, self._folder = name, sources, folder
        self._modules = {"", *(parent for each in sources for parent in _with_parents(each))}

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != self._name or name not in self._modules:
            return None
        spec = ModuleSpec(fullname, self)
        if name not in self.sources or self.sources[name].file.name == "__init__.py":
            spec.submodule_search_locations = [str(self._folder.joinpath(*name.split(".")))]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        if source := self.sources.get(module.__name__.partition(".")[2]):
            vars(module).update(__file__=str(source.file), __builtins__=vars(builtins) | {"__import__": self._import})
            exec(compile(source.text, source.file, "exec"), vars(module))

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or top not in self._modules or top in _NEVER_NEIGHBOURS:
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(f"{self._name}.{name}", fromlist=fromlist)
        return module if fromlist else sys.modules[f"{self._name}.{top}"]


def neighbours(file: Path, folder: Path) -> dict[str, Source]:
    """The modules in `folder` that run when a file is imported, or that it may import later."""
    found: dict[str, Source] = {}
    waiting = [file]
    for each in waiting:
        for name in (parent for full in _imported_by(each, folder) for parent in _with_parents(full)):
            stem = name.replace(".", "/")
            for path in (folder / f"./{stem}/__init__.py", folder / f"./{stem}.py"):
                if name not in found and name.partition(".")[0] not in _NEVER_NEIGHBOURS and path.is_file():
                    found[name] = Source(path, path.read_bytes())
                    waiting.append(path)
    return found


def _imported_by(file: Path, folder: Path) -> Iterator[str]:
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # Importing it says what is wrong.
        place = file.relative_to(folder).parts if file.is_relative_to(folder) else ()
        yield ".".join(place[:-1])
        for node in ast.walk(ast.parse(file.read_bytes())):
            match node:
                case ast.Import():
                    yield from (alias.name for alias in node.names)
                case ast.ImportFrom():
                    module = ".".join(filter(None, [*place[: -node.level], node.module]))
                    yield from (module, *(f"{module}.{alias.name}".lstrip(".") for alias in node.names))
                case ast.Call(args=[ast.Constant(value=str(name))]) if ast.unparse(node.func).endswith("import_module"):
                    yield name


def _with_parents(name: str) -> list[str]:
    steps = name.split(".")
    return [".".join(steps[:count]) for count in range(1, len(steps) + 1) if name]


def source_digest(defined: Any, folder: Folder = None) -> str:
    """Of the file of a module, class or function, and of its neighbours.

    Without a file, as in a notebook, a digest that never recurs.
    """
    try:
        module = defined if isinstance(defined, ModuleType) else sys.modules[defined.__module__]
        if isinstance(package := module.__spec__ and module.__spec__.loader, _Package):
            texts = [each.text for each in package.sources.values()]
        else:
            file = Path(module.__file__ or "")
            beside = neighbours(file, Path(folder)) if folder else {}
            texts = [file.read_bytes(), *(each.text for each in beside.values())]
    except (KeyError, AttributeError, OSError):
        return uuid.uuid4().hex
    return "".join(dict.fromkeys(hashlib.sha256(text).hexdigest() for text in texts))
