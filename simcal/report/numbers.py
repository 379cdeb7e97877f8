"""Numbers as people read them, for the terminal and the report alike."""

import math
from typing import Any

_MAX_DECIMALS = 6  # less is rounding noise in any currency


def _decimals(value: float, digits: int) -> int:
    return min(max(digits - 1 - math.floor(math.log10(abs(value))), 0), _MAX_DECIMALS) if value else 0


def title_of(name: str) -> str:
    """Spell the name of a figure, such as "cva", as the field does."""
    return "ColVA" if name == "colva" else name.upper()


def amount(value: Any, digits: int = 4) -> str:
    """Format a number to `digits` significant figures, or all its whole ones, with no exponent.

    NaN is a dash.
    """
    if value is None or not math.isfinite(value := float(value)):
        return "-"
    if not round(value, _MAX_DECIMALS):
        return "0"
    return f"{value:,.{_decimals(value, digits)}f}"


def with_error(value: Any, error: Any, sign: str = "±") -> str:
    """Format an amount and its standard error to the same decimals. An error of 0 or NaN is left out."""
    if amount(error) in ("0", "-") or amount(value) == "-":
        return amount(value)
    decimals = _decimals(float(error), 2)
    return f"{float(value):z,.{decimals}f} {sign} {float(error):,.{decimals}f}"


def share(value: Any) -> str:
    """Format a share as a percentage, which reads 0 only if it is exactly that."""
    return "-" if not math.isfinite(value) else f"{amount(100 * value, 2)}%"


def duration(seconds: Any) -> str:
    if not math.isfinite(seconds):
        return "-"
    units = (("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3), ("us", 1e-6))
    unit, size = next((each for each in units if seconds >= each[1]), units[-1])
    return f"{amount(seconds / size, 3)} {unit}"
