"""Numbers as words."""

from typing import Any


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float, digits: int = 1) -> str:
    """Never 0% for something, nor 100% for less than everything."""
    least = 10 ** -(digits + 2)
    if 0 < share < least / 2:
        return f"<{least:.{digits}%}"
    if 1 - least / 2 <= share < 1:
        return f">{1 - least:.{digits}%}"
    return f"{share:.{digits}%}"


def brief(number: float) -> str:
    """Three digits and a suffix, for an axis or a narrow column."""
    for size, suffix in (1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


def decimal(number: float) -> str:
    """At most two decimals, but never 0 for something."""
    return f"{number:.2g}" if abs(number) < 0.1 else f"{number:,.2f}".rstrip("0").rstrip(".")


def clipped(text: str, most: int) -> str:
    """Cut in the middle, since names that are alike often differ at the end."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"


def quoted(name: Any) -> str:
    return f"'{clipped(str(name), 60)}'"
