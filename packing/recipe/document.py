"""A recipe as plain data: read from YAML, or copied from a mapping."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from packing.core.checks import nearest, shown
from packing.prepare.readers.file_names import format_of_name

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
    if _is_data(path):
        raise ValueError(
            "this is a file of data, not a recipe. Name it in one, as in "
            f"{ {'tokenizer': 'your/model', 'max_length': 2048, 'sources': [str(path)]} }."
        )
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(
            f"the file is larger than {MAX_BYTES >> 20} MiB, so it is no recipe; name data under `sources`."
        )
    return parse_yaml(path.read_bytes())  # From bytes, PyYAML handles byte-order marks and UTF-16.


def _is_data(path: Path) -> bool:
    """By its name. A recipe may be JSON too, or have been saved as .txt: then it is a mapping with `sources`."""
    if path.suffix.lower() not in (".json", ".txt"):
        return bool(format_of_name(path.name)) or path.suffix in (".bin", ".idx")
    with path.open("rb") as file:
        head = file.read(1 << 16).replace(b"\0", b"")
    return head.lstrip().startswith(b"[") or not re.search(rb"""sources["']?\s*:""", head)


def parse_yaml(text: bytes | str) -> Any:
    try:
        return yaml.load(text, _Loader)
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


def change_inside(document: dict[str, Any], key: str, value: object, source_names: Sequence[str]) -> None:
    """Sets a key such as `limits.images` or `stages.0.total_tokens`. A source goes by its name, which may have dots."""
    names = "|".join(map(re.escape, sorted(source_names, key=len, reverse=True)))
    *steps, last = re.findall(rf"(?<=^sources\.)(?:{names})(?=\.|$)|[^.]+", key) or [key]
    holder: Any = document
    for depth, step in enumerate([*steps, last]):
        place: str | int = step
        if isinstance(holder, list):
            known = list(source_names) if steps[:depth] == ["sources"] else list(map(str, range(len(holder))))
            if step not in known:
                raise ValueError(
                    f"{key}: there is no entry {step!r}; use {', '.join(known[:20])}.{nearest(step, known)}"
                )
            place = known.index(step)
        elif not isinstance(holder, dict):
            raise ValueError(f"{key}: `{steps[depth - 1]}` is {shown(holder)}, which has no keys; set it as a whole.")
        if depth == len(steps):
            holder[place] = value
        elif isinstance(holder, dict) and holder.get(place) is None:
            holder[place] = {}
        elif steps[:depth] == ["sources"] and isinstance(holder[place], str):
            holder[place] = {"path": holder[place]}
        holder = holder[place]
