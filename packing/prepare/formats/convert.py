"""`convert`: the user's function from one raw record to any number of rows."""

import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from packing.core.checks import nearest, shown
from packing.prepare.formats.chats import is_turn
from packing.prepare.formats.user_code import Folder, import_module, module_and_name, source_digest
from packing.prepare.formats.values import as_plain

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
        code = source_digest(module, folder)
        if hasattr(function, "__code__") and (of_function := source_digest(function)) not in code:
            code += of_function
        _met[key] = code, function  # Held, so that no other gets its id.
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
