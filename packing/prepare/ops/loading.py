"""Operators from a recipe's `ops:` list."""

import inspect
from collections.abc import Callable, Iterator, Mapping

from packing.core.checks import check_choice, nearest, shown
from packing.prepare.formats.user_code import Folder, import_module, module_and_name, source_digest
from packing.prepare.ops.decontaminate import Decontaminator
from packing.prepare.ops.dedup import DocumentDeduplicator
from packing.prepare.ops.intermediates import KINDS
from packing.prepare.ops.operators import Filter, Mapper, Operator
from packing.prepare.ops.shipped import MAPPERS, measuring_filters

_CLASSES: list[type[Operator]] = [*map(type, measuring_filters()), *MAPPERS, DocumentDeduplicator, Decontaminator]
SHIPPED = {cls.name: cls for cls in _CLASSES}
_GROUP = "general_fused_op"


def load_ops(process_list: object, *, folder: Folder = None) -> list[Operator]:
    """Builds operators from names and `{name: arguments}` entries. Modules are looked for in `folder` first."""
    return [op for op, _ in load_described(process_list, folder)]


def load_described(entries: object, folder: Folder) -> Iterator[tuple[Operator, dict[str, object]]]:
    """Each operator, with all that decides what it does."""
    if not isinstance(entries, list | tuple | None):
        raise ValueError(f"ops is {shown(entries)}; give a list, such as [{{text_length_filter: {{min_len: 10}}}}].")
    for entry in entries or ():
        name, arguments = _parse(entry)
        if name == _GROUP:  # Its members give the same rows one by one, and each keeps its own figures.
            _check_arguments(name, lambda batch_size=1, fused_op_list=None: None, arguments)
            yield from load_described(arguments.get("fused_op_list"), folder)
            continue
        cls = SHIPPED.get(name) or _users_class(name, folder)
        _check_arguments(name, cls, arguments)
        try:
            op = cls(**arguments)
        except ValueError as error:
            raise ValueError(f"operator {name}: {error}") from error
        except Exception as error:
            raise ValueError(f"operator {name} could not be set up: {type(error).__name__}: {error}") from error
        _check_declarations(op)
        if isinstance(op, Decontaminator):
            op.folder = folder
        yield op, {"name": name, "arguments": arguments, "code": _code(cls)}


def _parse(entry: object) -> tuple[str, dict[str, object]]:
    if isinstance(entry, str):
        return entry, {}
    if isinstance(entry, Mapping) and len(entry) == 1:
        ((name, arguments),) = entry.items()
        if isinstance(name, str) and isinstance(arguments, Mapping | None):
            return name, dict(arguments or {})
    raise ValueError(
        f"the ops entry {shown(entry)} is not one operator; give a name, or a name with its arguments indented "
        "under it, such as {text_length_filter: {min_len: 10}}."
    )


def _check_arguments(name: str, build: Callable[..., object], arguments: dict[str, object]) -> None:
    signature = inspect.signature(build)
    known = signature.parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        for argument in arguments:
            if argument not in known:
                raise ValueError(
                    f"operator {name} has no argument {shown(argument)}; it takes {', '.join(known) or 'none'}."
                    + nearest(argument, known)
                )
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise ValueError(f"operator {name}: {error}.") from None


def _check_declarations(op: Operator) -> None:
    for attribute in ("reads", "writes", "shares", "roles"):
        if isinstance(value := getattr(op, attribute), str):
            raise ValueError(f"{op.name}.{attribute} is the text {value!r}; give a list, such as [{value!r}].")
    for kind in op.shares:
        check_choice(f"an entry of {op.name}.shares", kind, ("text", *KINDS))


def _users_class(path: str, folder: Folder) -> type[Operator]:
    module_name, class_name = module_and_name(path)
    if not module_name:
        raise ValueError(
            f"there is no operator {shown(path)}.{nearest(path, SHIPPED)} Use one of {', '.join(SHIPPED)}, "
            "or your own class as module.Class."
        )
    module = import_module(module_name, folder, wanted_for=f"operator {path}")
    classes = {n: c for n, c in vars(module).items() if isinstance(c, type) and issubclass(c, Filter | Mapper)}
    if class_name not in classes:
        raise ValueError(
            f"{module_name} has no subclass of packing.prepare.Filter or Mapper named {class_name!r}."
            + nearest(class_name, classes)
        )
    return classes[class_name]


def _code(cls: type) -> list[str]:
    """Digests of the files that define a user's class and its bases. A version number stands for our own."""
    theirs = [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in ("packing", "builtins", "abc")]
    return [vars(base).get("_source_digest") or source_digest(base) for base in theirs]
