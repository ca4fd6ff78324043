"""Numbers as people type them in a recipe: `"2048"`, `10%`, `5B` and `1,000,000`."""

import re
from decimal import Decimal
from typing import Any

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
