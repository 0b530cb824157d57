"""A slow, plain reading of docs/selectors.rst that shares no code with the broker.

A tree is a literal or a tuple of an operator and its operands. UNKNOWN is None.
"""

import math
import operator
from fractions import Fraction

COMPARISONS = {
    "=": operator.eq,
    "<>": operator.ne,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
TRUTH_ORDER = [False, None, True]


def evaluate(tree, headers):
    if not isinstance(tree, tuple):
        return tree
    name, *operands = tree
    values = [evaluate(operand, headers) for operand in operands]
    match name:
        case "header":
            return headers.get(values[0])
        case "AND":
            return min(map(boolean, values), key=TRUTH_ORDER.index)
        case "OR":
            return max(map(boolean, values), key=TRUTH_ORDER.index)
        case "NOT":
            return {True: False, False: True, None: None}[boolean(values[0])]
        case "IS NOT NULL":
            return values[0] is not None
        case "IS NULL":
            return values[0] is None
        case "NOT BETWEEN" | "NOT IN" | "NOT LIKE":
            return evaluate(("NOT", (name.removeprefix("NOT "), *operands)), headers)
        case "BETWEEN":
            subject, low, high = operands
            return evaluate(("AND", ("<=", low, subject), ("<=", subject, high)), headers)
        case "IN":
            return evaluate(("OR", *[("=", operands[0], choice) for choice in operands[1]]), headers)
        case "LIKE":
            return None if values[0] is None else like(*values)
        case "negative":
            return calculate("-", 0, number(values[0]))
        case "+" | "-" | "*" | "/" | "%":
            return calculate(name, *map(number, values))
    return compare(name, values)


def compare(symbol, values):
    types = set(map(type, values))
    if bool in types:
        values = [boolean(value) for value in values]
    elif types != {str} or symbol not in ("=", "<>", "!="):
        values = [number(value) for value in values]
    return None if None in values else COMPARISONS[symbol](*values)


def boolean(value):
    return {"true": True, "false": False}.get(value.lower()) if isinstance(value, str) else value


def number(value):
    if not isinstance(value, str):
        return value
    if len(value) <= 100 and set(value) <= set("0123456789+-.eE"):
        for convert in int, float:
            try:
                return in_range(convert(value))
            except ValueError:
                continue
    return None


def in_range(value):
    if math.isinf(value):
        return None
    return float(value) if abs(value) > 2**63 else value


def calculate(symbol, left, right):
    if left is None or right is None or (symbol in "/%" and right == 0):
        return None
    if symbol != "%":
        apply = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}[symbol]
        return in_range(apply(left, right))
    if isinstance(left, float) or isinstance(right, float):
        return math.fmod(left, right)
    return left - right * math.trunc(Fraction(left, right))


def like(text, pattern, escape):
    if not pattern:
        return not text
    if pattern[0] == escape and pattern[1:2] in ("%", "_", escape):
        return text[:1] == pattern[1] and like(text[1:], pattern[2:], escape)
    if pattern[0] == "%":
        return any(like(text[skipped:], pattern[1:], escape) for skipped in range(len(text) + 1))
    return bool(text) and pattern[0] in ("_", text[0]) and like(text[1:], pattern[1:], escape)


def write(tree, floor=0):
    """The tree as a selector, with only the brackets that precedence calls for."""
    match tree:
        case str():
            return "'" + tree.replace("'", "''") + "'"
        case list():
            return "(" + ", ".join(map(write, tree)) + ")"
        case ("header", name):
            return name
        case ("negative", operand):
            return "-" + write(operand, 7)
        case ("NOT", operand):
            level, text = 3, "NOT " + write(operand, 3)
        case ("OR" | "AND" | "+" | "-" | "*" | "/" | "%" as name, left, right):
            level = {"OR": 1, "AND": 2, "+": 5, "-": 5}.get(name, 6)
            text = f"{write(left, level)} {name} {write(right, level + 1)}"
        case (name, subject, *rest):
            separator = " AND " if "BETWEEN" in name else " ESCAPE "
            tail = separator.join(write(part, 5) for part in rest if part is not None)
            level, text = 4, f"{write(subject, 5)} {name} {tail}"
        case _:
            return repr(tree)
    return f"({text})" if level < floor else text
