"""`exclude`: rows named by file and line, as `packplan show` prints them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from packing.core.checks import shown
from packing.core.paths import absolute, is_file, read_bytes
from packing.store.token_store import TokenStore

_ROW = re.compile(r"(?P<file>.+?):(?P<line>[0-9]{1,18})(?:\s+#.*|\s\s.*)?")
_SHOWN = re.compile(r"\S.*?:[0-9]+  (?!#)" + _ROW.pattern)  # `show` puts the source and the sample's index first.
_MARGINS = ("│", "|")


class Exclusions:
    """The rows that one `exclude` key names."""

    def __init__(self, entries: Sequence[str], root: Path) -> None:
        self._root = root
        self._lines: defaultdict[str, set[int]] = defaultdict(set)
        for entry in entries:
            for file, line in [row] if (row := _row(entry)) else _listed(absolute(entry, root)):
                self._lines[file].add(line)
        self._named: dict[str, list[int]] = {}

    def locate(self, stores: Sequence[TokenStore], where: str) -> None:
        """Finds each file among those of `stores`: by its path, or else by the end of it."""
        if not self._lines:
            return
        files, by_name = {file for store in stores for file in store.files}, defaultdict(list)
        for file in sorted(files):
            by_name[Path(file).name].append(file)
        for given, lines in self._lines.items():
            alike = by_name[Path(given).name]
            found = [file for file in alike if _same_file(file, given, self._root)]
            found = found or [file for file in alike if file.endswith("/" + given)]
            if len(found) != 1 and not (found and _same_file(found[0], given, self._root)):
                problem = f"could be {found[0]} or {found[1]}" if found else f"is not among the files of {where}"
                raise ValueError(
                    f"`exclude` names {given}, which {problem}; give the path that `packplan show` prints."
                )
            for file in found:
                self._named[file] = sorted({*lines, *self._named.get(file, ())})
        unused = {(file, line) for file, lines in self._named.items() for line in lines}
        for store in stores:
            unused -= {store.origin(row) for row in np.flatnonzero(self.marks(store)).tolist()}
            if store.ops_report or store.skipped:  # The row may be there, and left out already.
                filtered = set(store.files)
                unused = {(file, line) for file, line in unused if file not in filtered}
        if unused:
            raise ValueError(
                "`exclude` names {:,} line(s) at which no row starts, first {}:{}, so the rows meant may have moved "
                "and would be trained on. Correct or remove those entries.".format(len(unused), *min(unused))
            )

    def marks(self, store: TokenStore) -> NDArray[np.bool_]:
        wanted = [number << 44 | line for number, file in enumerate(store.files) for line in self._named.get(file, ())]
        if not wanted:
            return np.zeros(len(store), np.bool_)
        return np.isin(store.column("files").astype(np.int64) << 44 | store.column("lines"), wanted)


def _same_file(file: str, given: str, root: Path) -> bool:
    return file == given or Path(file).resolve() == (root / Path(given).expanduser()).resolve()


def _row(text: str) -> tuple[str, int] | None:
    match = _SHOWN.fullmatch(text) or _ROW.fullmatch(text)
    return (match["file"], min(int(match["line"]), 2**44 - 1)) if match else None


def _listed(path: str) -> Iterator[tuple[str, int]]:
    """One row a line. The whole output of `show` will do too; its headings and text are passed over."""
    if not is_file(path):
        raise ValueError(f'`exclude` names {path}, which is neither a file nor a row such as "data.jsonl:17".')
    content = read_bytes(path)
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise ValueError(f"{path}, which `exclude` names, cannot be read as text; save it as UTF-8.") from None
    lines = [(number, line.strip()) for number, line in enumerate(re.split(r"\r\n?|\n", text), 1)]
    lines = [(number, line) for number, line in lines if line and not line.startswith(("#", *_MARGINS))]
    from_show = any(_SHOWN.fullmatch(line) for _, line in lines)
    for number, line in lines:
        if row := _row(line):
            yield row
        elif not from_show:
            raise ValueError(
                f'{path}, line {number}: expected a row to exclude, such as "data.jsonl:17", and found {shown(line)}.'
            )
