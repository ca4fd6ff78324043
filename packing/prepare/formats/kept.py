"""`keep`: columns of numbers that travel with a sample."""

from typing import Any

from packing.core.checks import shown
from packing.prepare.formats.values import as_list, as_number


def kept_value(name: str, value: Any) -> float | list[float]:
    if isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("[")):
        items = as_list(name, value)
        numbers = list(map(as_number, items))
        if None in numbers:
            raise ValueError(f"{name} holds {shown(items[numbers.index(None)])}; `keep` takes a flat list of numbers")
        return numbers  # type: ignore[return-value]
    number = as_number(value)
    if number is None:
        found = "missing or null" if value is None else shown(value)
        raise ValueError(f"{name} is {found}; `keep` takes a number, true or false, or one number for each token")
    if type(value) is int and number != value:
        raise ValueError(f"{name} is {value}, which would be rounded; `keep` takes whole numbers up to 2**53")
    return number
