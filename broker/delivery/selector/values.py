"""Header text as numbers and booleans, and arithmetic that cannot fail. None stands for UNKNOWN."""

import math
import operator
import re
from collections.abc import Callable

Number = int | float

LARGEST_INTEGER = 2**63  # in magnitude, so that the least Java long can be written
LONGEST_NUMBER = 100  # characters

# int() and float() alone would also take "nan", "1_0", spaces and the digits of other scripts.
_DECIMAL = re.compile(r"[+-]?(?:(?P<integer>[0-9]+)|(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)")
_SAFE_DIGITS = len(str(LARGEST_INTEGER)) - 1
_BOOLEANS = {"true": True, "false": False}


def to_number(text: str | None) -> Number | None:
    if text is None or len(text) > LONGEST_NUMBER:
        return None
    if len(text) <= _SAFE_DIGITS and text.isascii() and text.isdigit():
        return int(text)
    if match := _DECIMAL.fullmatch(text):
        return bounded(int(text) if match["integer"] else float(text))
    return None


def to_boolean(text: str | None) -> bool | None:
    if text is None or len(text) > len("false"):
        return None
    return _BOOLEANS.get(text.lower())


def bounded(number: Number | None) -> Number | None:
    """Past 64 bits an integer becomes a float, so a chain of products cannot grow ever slower."""
    if number is None or -LARGEST_INTEGER <= number <= LARGEST_INTEGER:
        return number
    return float(number) if math.isfinite(number) else None


def _divide(dividend: Number, divisor: Number) -> Number | None:
    return dividend / divisor if divisor else None


def _remainder(dividend: Number, divisor: Number) -> Number | None:
    """It has the sign of the dividend, as in Java and SQL and unlike Python."""
    if not divisor:
        return None
    remainder = abs(dividend) % abs(divisor)
    return -remainder if dividend < 0 else remainder


ARITHMETIC: dict[str, Callable[[Number, Number], Number | None]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": _remainder,
}
