"""The shipped mappers. Each rewrites a document, or each turn of a chat by itself."""

import re
import unicodedata
from typing import Any

from packing.core.checks import check_choice, shown
from packing.prepare.ops.base import Mapper
from packing.prepare.ops.batch import TEXT_COLUMNS, Batch
from packing.prepare.ops.filters import RoleNames, check_roles

_ODD_SPACE = re.compile(r"[\xa0\u1680\u2000-\u200a\u202f\u205f\u3000]")
_INNER_SPACES = re.compile(r"(?<=\S)[ \t]{2,}")
_BLANK_LINES = re.compile(r"\n{3,}")
# Control characters but for white space, the soft hyphen, the zero-width space and the byte-order mark.
# Zero-width joiners stay: emoji and several scripts need them.
_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x84\x86-\x9f\xad\u200b\ufeff]")


class _TextMapper(Mapper):
    reads = writes = TEXT_COLUMNS

    def __init__(self, *, roles: RoleNames = None) -> None:
        self.roles = check_roles(roles)

    def change(self, text: str) -> str:
        raise NotImplementedError

    def process_batched(self, samples: Batch) -> Batch:
        return self.rewrite(samples, self.change)


class WhitespaceNormalizationMapper(_TextMapper):
    """Leaves plain spaces and line feeds, none doubled or trailing. Indentation and paragraphs stay."""

    name = "whitespace_normalization_mapper"

    def change(self, text: str) -> str:
        lines = "\n".join(line.rstrip() for line in _ODD_SPACE.sub(" ", text).splitlines())
        return _BLANK_LINES.sub("\n\n", _INNER_SPACES.sub(" ", lines)).strip()


class FixUnicodeMapper(_TextMapper):
    """Removes invisible characters and applies a Unicode normal form."""

    name = "fix_unicode_mapper"

    def __init__(self, *, normalization: str = "NFC", roles: RoleNames = None) -> None:
        super().__init__(roles=roles)
        self.normalization: Any = check_choice("normalization", normalization, ("NFC", "NFKC", "NFD", "NFKD"))

    def change(self, text: str) -> str:
        return unicodedata.normalize(self.normalization, _INVISIBLE.sub("", text))


class ReplaceContentMapper(_TextMapper):
    """`re.sub(pattern, repl, text)`."""

    name = "replace_content_mapper"

    def __init__(self, *, pattern: str, repl: str = "", roles: RoleNames = None) -> None:
        super().__init__(roles=roles)
        for name, value in (("pattern", pattern), ("repl", repl)):
            if not isinstance(value, str):
                raise ValueError(f"{name} is {shown(value)}; give text, in quotes.")
        try:
            self.pattern, self.repl = re.compile(pattern), repl
            self.change("")
        except (re.error, IndexError) as error:
            raise ValueError(
                f"pattern {shown(pattern)} with repl {shown(repl)} is no valid regular expression: {error}. "
                "Put a backslash before a character that is meant literally."
            ) from None

    def change(self, text: str) -> str:
        return self.pattern.sub(self.repl, text)
