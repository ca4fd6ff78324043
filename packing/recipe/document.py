"""A recipe as plain data: read from YAML, or copied from a mapping."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from packing.core.checks import nearest, shown
from packing.core.paths import absolute

MAX_BYTES = 16 << 20
MAX_DEPTH = 32
MAX_VALUES = 2_000_000


@dataclass(frozen=True, eq=False)
class InMemory:
    """A source's rows, given from Python. A recipe carries them along uncopied, and a plan records only `MARK`."""

    MARK = "<in memory>"
    rows: Any


class _Loader(yaml.SafeLoader):
    """Reads `1e9` and `0512` as decimal numbers, and dates and `1:30` as text. Refuses a repeated key."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value!r} is given twice"
                    raise yaml.constructor.ConstructorError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_number(self, node: Any) -> Any:
        """YAML 1.1 counts in eights after a leading zero, and in sixties after a colon."""
        text = self.construct_scalar(node)
        if ":" in text:
            return text
        if node.tag.endswith("float"):
            return self.construct_yaml_float(node)
        return int(text.replace("_", "")) if re.fullmatch(r"[-+]?0[\d_]+", text) else self.construct_yaml_int(node)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^\d+(\.\d*)?[eE][-+]?\d+$"), list("0123456789"))
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def read_yaml(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"there is no recipe at {path}; give the path of a YAML file.")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(
            f"the file is larger than {MAX_BYTES >> 20} MiB, so it is no recipe; name data under `sources`."
        )
    try:
        return yaml.load(path.read_bytes(), _Loader)  # From bytes, PyYAML handles byte-order marks and UTF-16.
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ValueError(
            f"{where}not valid YAML: {error.problem}. Indent with spaces, and quote text that has ':', '#' or '*'."
        ) from None
    except yaml.YAMLError as error:
        raise ValueError(f"cannot be read as text ({str(error).splitlines()[0]}); save it as UTF-8.") from None
    except (KeyError, AttributeError):  # What PyYAML raises for a value that does not fit its tag.
        raise ValueError("not valid YAML: a value does not fit its `!!` tag; remove the tag.") from None
    except RecursionError:
        raise ValueError(f"is nested more than {MAX_DEPTH} levels deep; flatten it.") from None


def plain(document: Any, keep: Callable[[str, Any], Any] = lambda key, value: value) -> Any:
    """A deep copy made of what JSON can hold, since a plan records its recipe.

    `keep` sees each entry of a mapping first, and may put something plain, or an `InMemory`, in its place.
    """
    values = 0

    def copied(value: Any, depth: int) -> Any:
        nonlocal values
        values += 1
        if depth > MAX_DEPTH or values > MAX_VALUES:
            raise ValueError(f"is past the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values; simplify it.")
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if value is None or isinstance(value, str | int | float | InMemory):
            return value
        if isinstance(value, Mapping):
            return {str(key): copied(keep(key, each), depth + 1) for key, each in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, bytes):
            return [copied(each, depth + 1) for each in value]
        raise ValueError(f"holds {shown(value)}; a recipe takes only text, numbers, lists and mappings.")

    return copied(document, 0)


def check_keys(entry: Any, known: Iterable[str], elsewhere: Mapping[str, str] | None = None) -> dict[str, Any]:
    """The mapping without its empty keys. `elsewhere` says where a key that is real but misplaced belongs."""
    if not isinstance(entry, dict):
        raise ValueError(f"expected `key: value` lines and found {shown(entry)}.")
    known = set(known)
    for key in entry:
        if key not in known:
            if elsewhere and key in elsewhere:
                raise ValueError(f"the key {key!r} belongs {elsewhere[key]}.")
            hint = nearest(key, sorted(known)) or f" The keys here are {', '.join(sorted(known)[:100])}."
            raise ValueError(f"unknown key {key!r}.{hint}")
    return {key: value for key, value in entry.items() if value is not None}


@contextmanager
def located(where: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def check_path(path: Any, root: Path, key: str) -> str:
    """A URL as it is, and any other path in full."""
    if not isinstance(path, str) or not path:
        raise ValueError(f"{key} is {shown(path)}; give a path, in quotes if need be.")
    return absolute(path, root)


def check_paths(value: Any, root: Path, key: str) -> list[str]:
    return [check_path(each, root, key) for each in (value if isinstance(value, list) and value else [value])]


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} is {shown(value)}; give true or false.")
    return value


_NUMBER = re.compile(
    r"\s*(\d{1,3}(?:,\d{3})+|\d[\d_]{0,30}\.?\d{0,30}|\.\d{1,30})(e[-+]?\d{1,2})?\s*([%kmbt]?)\s*", re.I
)
_PLAIN = {"": Decimal(1)}
_PERCENT = _PLAIN | {"%": Decimal("0.01")}
_THOUSANDS = _PLAIN | {ending: Decimal(1000**power) for power, ending in enumerate("kmbt", 1)}
# A length takes no ending, as "8k" means 8,192 to some and 8,000 to others.
_ENDINGS = (
    dict.fromkeys(("max_length", "window", "align", "max_samples", "multiple_of", "limits", "image_tokens"), _PLAIN)
    | dict.fromkeys(("version", "seed", "split_seed", "num_workers", "image_size", "packs", "skip", "ngram"), _PLAIN)
    | dict.fromkeys(("validation", "test", "epochs", "max_epochs", "weight", "weights", "temperature"), _PERCENT)
    | dict.fromkeys(("total_tokens", "total_samples", "rows"), _THOUSANDS)
)
_BY_NAME = ("limits", "epochs", "weights")


def with_numbers(entry: dict[str, Any]) -> dict[str, Any]:
    """Reads the text under keys that take numbers. What is no number stays as it is, for the key's own check."""

    def read(key: str, value: Any) -> Any:
        if key in _BY_NAME and isinstance(value, dict):
            return {name: _number(each, _ENDINGS[key]) for name, each in value.items()}
        return _number(value, _ENDINGS[key]) if key in _ENDINGS else value

    return {key: read(key, value) for key, value in entry.items()}


def _number(value: Any, endings: dict[str, Decimal]) -> Any:
    match = _NUMBER.fullmatch(value) if isinstance(value, str) else None
    if match is None or match[3].lower() not in endings:
        return value
    if "," in value and (endings is _PERCENT or match[3]):  # Where fractions are usual, "1,500" may mean 1.5.
        return value
    number = Decimal(re.sub("[,_]", "", match[1]) + (match[2] or "")) * endings[match[3].lower()]
    return int(number) if number == int(number) else float(number)
