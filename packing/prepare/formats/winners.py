"""Pairs whose answers are in no order, such as `response_a` and `response_b`, with a column that says which won."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from packing.core.checks import shown
from packing.prepare.formats.columns import NAMES, Context, plain
from packing.prepare.formats.values import as_number
from packing.prepare.rows import Record

# These match plain names.
_ANSWER = re.compile(r"(.*(?:response|answer|completion|output|conversation|messages|reply|summary|text|ref))([a01])")
_SECOND = {"a": "b", "0": "1", "1": "2"}
_NAMES_THE_WINNER = re.compile(
    r"winner.*|(?:better|best|chosen|preferred).*(?:id|idx|index)|better|best|preferred|chosen|choice"
)
_MAY_JUDGE = re.compile(r"win|better|best|prefer|choice|chosen|label|vote|verdict|judg|score|rating|reward|rank")
_TIE = re.compile(r"tie.*|draw|equal|both.*|neither|none|same")


class Winner(NamedTuple):
    column: str
    answers: tuple[str, str]

    def side(self, value: object) -> int | None:
        """Which answer a value such as `model_b`, `B` or `1` names."""
        number = as_number(value) if not isinstance(value, bool) else None
        said = plain(str(value)) if number is None else f"{number:g}"
        for side, answer in enumerate(map(plain, self.answers)):
            if said in (answer, answer[-1]) or re.fullmatch(f"(?:model|response|answer|assistant){answer[-1]}", said):
                return side
        return None

    def ordered(self, record: Record) -> Record:
        """With `chosen` and `rejected` in the place of the three columns."""
        if (side := self.side(record.get(self.column))) is None:
            raise ValueError(
                f"its {self.column!r} is {shown(record.get(self.column))}, so neither answer is the better one; "
                "to leave out such pairs, set `on_error: skip`"
            )
        rest = {name: value for name, value in record.items() if name not in (self.column, *self.answers)}
        return rest | {"chosen": record.get(self.answers[side]), "rejected": record.get(self.answers[1 - side])}


def _twins(names: Sequence[str]) -> tuple[str, str] | None:
    by_plain = {plain(name): name for name in names}
    for name, column in by_plain.items():
        if (found := _ANSWER.fullmatch(name)) and (second := by_plain.get(found[1] + _SECOND[found[2]])):
            return column, second
    return None


def find_winner(records: Sequence[Record], usable: Sequence[str]) -> Winner | None:
    """Only where the first records leave no doubt. A `label` of 1 may mean the second answer, or that the first won."""
    if not (answers := _twins(usable)):
        return None
    for column in filter(lambda name: _MAY_JUDGE.search(plain(name)), usable):
        winner = Winner(column, answers)
        values = [record.get(column) for record in records]
        values = [value for value in values if not _TIE.fullmatch(plain(str(value)))]
        are_words = all(as_number(value) is None for value in values)
        # Beside `response_1` and `response_2`, a 1 may also count from 0.
        is_index = _NAMES_THE_WINNER.fullmatch(plain(column)) and (answers[0][-1] == "0" or 2 in map(as_number, values))
        if values and None not in map(winner.side, values) and (are_words or is_index):
            return winner
    return None


def has_a_winner(names: Sequence[str]) -> bool:
    return bool(_twins(names) and judges_among(names))


def judges_among(names: Sequence[str]) -> list[str]:
    return [name for name in names if _MAY_JUDGE.search(plain(name))]


def _are_unordered(first: str, second: str) -> bool:
    """Whether two columns are named alike but for a number or a letter at the end, as neither is always the better."""
    (stem, end), (other_stem, other_end) = (
        re.split(r"(?=[ab0-9]?\Z)", plain(name), maxsplit=1) for name in (first, second)
    )
    return stem == other_stem and bool(end and other_end)


def check_order(columns: dict[str, str], unread: Sequence[str], context: Context) -> None:
    """Refuses a pair whose `columns` take the first answer for the better one, beside a column that may differ."""
    answers = columns["chosen"], columns["rejected"]
    judges = judges_among(unread)
    if not _are_unordered(*answers):
        is_known = plain(answers[1]).startswith(("rejected", "nonpreferred"))
        judges = [name for name in judges if not is_known and _NAMES_THE_WINNER.fullmatch(plain(name))]
    if judges:
        remedy = f"If {answers[0]} always wins, set `ignore: [{', '.join(judges)}]`"
        context.refuse(judges[0], f"{advice(judges, answers)}. {remedy}")


def advice(judges: Sequence[str], answers: Sequence[str]) -> str:
    """For pairs whose verdict we cannot read. `answers` are their two columns, or all the columns."""
    others = [name for name in answers if name not in judges and plain(name) not in NAMES["prompt"]]
    first, second = _twins(answers) or (others if len(others) == 2 else ("FIRST", "SECOND"))
    scores = next(((a, b) for a, b in itertools.combinations(judges, 2) if _are_unordered(a, b)), None)
    test = f"float(row[{scores[0]!r}]) > float(row[{scores[1]!r}])" if scores else f"row[{judges[0]!r}] == VALUE"
    return (
        f"{' and '.join(map(repr, scores or judges[:1]))} may say which answer is the better one, and naming the "
        "answers in `columns` would reverse the pairs that the second wins. Give a `convert` function such as "
        f"`def pair(row): a, b = row.pop({first!r}), row.pop({second!r}); wins = {test}; "
        "return row | {'chosen': a if wins else b, 'rejected': b if wins else a}`"
        + ("" if scores else ", where VALUE means that the first answer wins")
        + ", and let it return None for a tie"
    )
