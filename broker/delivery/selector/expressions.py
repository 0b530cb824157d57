"""Gives each construct of a selector its meaning, as a closure over the closures of its operands.

Types are checked and conversions chosen here, once. A closure returns None for NULL and UNKNOWN and never
raises. A run of operators of one precedence is one closure with a loop, so its length costs no stack.
"""

import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

Headers = Mapping[str, str]
Number = int | float
Evaluator = Callable[[Headers], Any]  # It gives a value of its expression's Type, or None.

COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Mistake(Exception):
    """Says what is wrong with a selector, and at which offset in its text."""

    def __init__(self, cause: str, position: int) -> None:
        super().__init__(cause)
        self.position = position


class Type(StrEnum):
    """Lists the types of expressions. Each value is how an error message names the type."""

    HEADER = "a header"  # A header is text that is converted to whichever type is wanted.
    STRING = "a string"
    NUMBER = "a number"
    BOOLEAN = "a condition"


class Equality(NamedTuple):
    """Says that a name's value, taken as the type, is one of some literals."""

    name: str
    type: Type
    values: frozenset[object]


def value_reader(name: str, wanted: Type) -> Evaluator:
    """Returns a function that gives what an `Equality` with this name and type compares."""
    return header(name, 0).as_type(wanted)


class Expression(NamedTuple):
    """Holds a parsed expression, with its offset in the selector's text for error messages."""

    type: Type
    evaluate: Evaluator
    position: int
    constant: Any = None  # This is the value, if the expression is a literal.
    name: str = ""  # This is the name, if the expression is a header.
    equalities: tuple[Equality, ...] = ()  # A condition can be true only if all these are.

    def as_type(self, wanted: Type) -> Evaluator:
        """Returns an evaluator that gives the wanted type.

        Raises Mistake if the expression cannot have it.
        """
        evaluate = self.evaluate
        if self.type is wanted:
            return evaluate
        if self.type is not Type.HEADER:
            raise Mistake(f"expected {wanted}, not {self.type}", self.position)
        if wanted is Type.STRING:
            return evaluate
        convert = _to_number if wanted is Type.NUMBER else _to_boolean
        return lambda headers: convert(evaluate(headers))


# Constructs


def literal(value: str | Number | bool, position: int) -> Expression:
    value_type = {str: Type.STRING, bool: Type.BOOLEAN}.get(type(value), Type.NUMBER)
    return Expression(value_type, lambda _: value, position, value)


def header(name: str, position: int) -> Expression:
    return Expression(Type.HEADER, _header_reader(name), position, name=name)


def signed(sign: str, operand: Expression, position: int) -> Expression:
    """Applies a leading + or - to a number."""
    number, factor = operand.as_type(Type.NUMBER), -1 if sign == "-" else 1
    if operand.constant is not None:
        return literal(factor * operand.constant, position)
    return Expression(Type.NUMBER, _unless_null(number, lambda value: factor * value), position)


def arithmetic(first: Expression, rest: Sequence[tuple[str, Expression]]) -> Expression:
    """Applies a run of operators of one precedence, from left to right."""
    start = first.as_type(Type.NUMBER)
    steps = [(_ARITHMETIC[symbol], operand.as_type(Type.NUMBER)) for symbol, operand in rest]

    def evaluate(headers: Headers) -> Number | None:
        result: Number | None = start(headers)
        for apply, operand in steps:
            if result is None or (value := operand(headers)) is None:
                return None
            result = _bounded(apply(result, value))
        return result

    return Expression(Type.NUMBER, evaluate, first.position)


def comparison(symbol: str, left: Expression, right: Expression) -> Expression:
    """Compares two operands. Ordering is of numbers, while in = and <> a header takes the other's type."""
    if symbol not in ("=", "<>"):
        common = Type.NUMBER
    elif left.type is Type.HEADER:
        common = right.type  # Two headers stay text.
    else:
        common = left.type
    compare, first, second = COMPARISONS[symbol], left.as_type(common), right.as_type(common)
    constant = right.constant

    def with_constant(headers: Headers) -> bool | None:
        value = first(headers)
        return None if value is None else compare(value, constant)

    def with_expression(headers: Headers) -> bool | None:
        value, other = first(headers), second(headers)
        return None if value is None or other is None else compare(value, other)

    evaluate = with_expression if constant is None else with_constant
    equalities = (_equalities(left, [right]) or _equalities(right, [left])) if symbol == "=" else ()
    return Expression(Type.BOOLEAN, evaluate, left.position, equalities=equalities)


def _equalities(subject: Expression, choices: Sequence[Expression]) -> tuple[Equality, ...]:
    if not subject.name or choices[0].constant is None:
        return ()
    return (Equality(subject.name, choices[0].type, frozenset(choice.constant for choice in choices)),)


def between(subject: Expression, low: Expression, high: Expression) -> Expression:
    return junction("AND", [comparison(">=", subject, low), comparison("<=", subject, high)])


def one_of(subject: Expression, choices: Sequence[Expression]) -> Expression:
    """Makes the test for IN."""
    common = choices[0].type
    for choice in choices:
        if choice.constant is None or choice.type is Type.BOOLEAN:
            raise Mistake("IN takes a list of string or number literals", choice.position)
        if choice.type is not common:
            raise Mistake("an IN list cannot mix strings and numbers", choice.position)
    values = frozenset(choice.constant for choice in choices)
    evaluate = _unless_null(subject.as_type(common), values.__contains__)
    return Expression(Type.BOOLEAN, evaluate, subject.position, equalities=_equalities(subject, choices))


def like(subject: Expression, pattern: str, escape: str | None) -> Expression:
    evaluate = _unless_null(subject.as_type(Type.STRING), _like_matcher(pattern, escape))
    return Expression(Type.BOOLEAN, evaluate, subject.position)


def is_null(subject: Expression) -> Expression:
    evaluate = subject.evaluate
    return Expression(Type.BOOLEAN, lambda headers: evaluate(headers) is None, subject.position)


def negation(operand: Expression, position: int) -> Expression:
    return Expression(Type.BOOLEAN, _unless_null(operand.as_type(Type.BOOLEAN), operator.not_), position)


def junction(keyword: str, operands: Sequence[Expression]) -> Expression:
    """Joins conditions with AND or OR.

    One TRUE decides an OR and one FALSE an AND. Failing that, one UNKNOWN makes either UNKNOWN.
    """
    conditions = [operand.as_type(Type.BOOLEAN) for operand in operands]
    decisive = keyword == "OR"

    def evaluate(headers: Headers) -> bool | None:
        result: bool | None = not decisive
        for condition in conditions:
            value: bool | None = condition(headers)
            if value is decisive:
                return decisive
            if value is None:
                result = None
        return result

    return Expression(Type.BOOLEAN, evaluate, operands[0].position, equalities=_implied(keyword, operands))


def _implied(keyword: str, operands: Sequence[Expression]) -> tuple[Equality, ...]:
    """Returns equalities that hold whenever the conditions, joined with AND or OR, are true."""
    if keyword == "AND":
        return tuple(each for operand in operands for each in operand.equalities)
    firsts = [operand.equalities[0] for operand in operands if operand.equalities]
    if len(firsts) < len(operands) or len({(each.name, each.type) for each in firsts}) > 1:
        return ()
    return (firsts[0]._replace(values=frozenset().union(*(each.values for each in firsts))),)


def _unless_null(operand: Evaluator, apply: Callable[[Any], object]) -> Evaluator:
    return lambda headers: None if (value := operand(headers)) is None else apply(value)


# Names

# Each JMS name stands for a STOMP header, and has a value for when that header is absent.
_JMS_NAMES = {
    "_AMQ_GROUP_ID": ("JMSXGroupID", None),
    "AMQAddress": ("destination", None),
    "AMQExpiration": ("expires", None),
    "AMQGroupID": ("JMSXGroupID", None),
    "AMQPriority": ("priority", None),
    "AMQTimestamp": ("timestamp", None),
    "JMSCorrelationID": ("correlation-id", None),
    "JMSDestination": ("destination", None),
    "JMSExpiration": ("expires", None),
    "JMSMessageID": ("message-id", None),
    "JMSPriority": ("priority", None),
    "JMSRedelivered": ("redelivered", "false"),
    "JMSReplyTo": ("reply-to", None),
    "JMSTimestamp": ("timestamp", None),
    "JMSType": ("type", None),
    "JMSXDeliveryCount": ("delivery-count", "1"),
}
# Each of these two names has its own word for a persistent message.
_MODES = {"JMSDeliveryMode": "PERSISTENT", "AMQDurable": "DURABLE"}


def header_for(name: str) -> str:
    """Returns the header that a name in a selector stands for."""
    return "persistent" if name in _MODES else _JMS_NAMES.get(name, (name,))[0]


def _header_reader(name: str) -> Callable[[Headers], str | None]:
    """Returns a function that gives the value of a name in a selector, from a message's headers."""
    if mode := _MODES.get(name):
        return lambda headers: mode if _to_boolean(headers.get("persistent")) else f"NON_{mode}"
    if name == "AMQAddress":  # This is the destination without its prefix.
        return _unless_null(lambda headers: headers.get("destination"), lambda text: text.split("/", 2)[-1])
    header, default = _JMS_NAMES.get(name, (name, None))
    return lambda headers: headers.get(header, default)


# Numbers and booleans, whose conversions and arithmetic give None in place of an error

LARGEST_INTEGER = 2**63  # This is a magnitude, so that the least Java long can be written.
LONGEST_NUMBER = 100  # characters

# int() and float() alone would also take "nan", "1_0", spaces and the digits of other scripts.
_DECIMAL = re.compile(r"[+-]?(?:(?P<integer>[0-9]+)|(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)")
_SAFE_DIGITS = len(str(LARGEST_INTEGER)) - 1
_BOOLEANS = {"true": True, "false": False}


def _to_number(text: str | None) -> Number | None:
    """Reads a header as a number, or returns None if it is not one."""
    if text is None or len(text) > LONGEST_NUMBER:
        return None
    if len(text) <= _SAFE_DIGITS and text.isascii() and text.isdigit():
        return int(text)
    if match := _DECIMAL.fullmatch(text):
        return _bounded(int(text) if match["integer"] else float(text))
    return None


def _to_boolean(text: str | None) -> bool | None:
    if text is None or len(text) > len("false"):
        return None
    return _BOOLEANS.get(text.lower())


def _bounded(number: Number | None) -> Number | None:
    """Turns an integer past 64 bits into a float, and infinity into None.

    So a chain of products cannot grow ever slower.
    """
    if number is None or -LARGEST_INTEGER <= number <= LARGEST_INTEGER:
        return number
    return float(number) if math.isfinite(number) else None


def _divide(dividend: Number, divisor: Number) -> Number | None:
    return dividend / divisor if divisor else None


def _remainder(dividend: Number, divisor: Number) -> Number | None:
    """Returns the remainder with the sign of the dividend, as in Java and SQL and unlike Python."""
    if not divisor:
        return None
    remainder = abs(dividend) % abs(divisor)
    return -remainder if dividend < 0 else remainder


_ARITHMETIC: dict[str, Callable[[Number, Number], Number | None]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": _remainder,
}


# LIKE patterns


def _like_matcher(pattern: str, escape: str | None) -> Callable[[str], bool]:
    """Returns a test of whether a text matches a LIKE pattern.

    The pattern is cut at each % into chunks of fixed length. The earliest place where a chunk fits leaves the
    most room for those after it, so no choice is ever taken back, however many wildcards there are.
    """
    chunks = _split_pattern(pattern, escape)
    expressions = [re.compile("".join(chunk), re.DOTALL) for chunk in chunks]
    if len(chunks) == 1:
        match_whole = expressions[0].fullmatch
        return lambda text: match_whole(text) is not None

    match_head, match_tail = expressions[0].match, expressions[-1].match
    head_length, tail_length = len(chunks[0]), len(chunks[-1])
    searches = [expression.search for expression in expressions[1:-1] if expression.pattern]

    def matches(text: str) -> bool:
        start, end = head_length, len(text) - tail_length
        if start > end or not match_head(text) or not match_tail(text, end):
            return False
        for search in searches:
            found = search(text, start, end)
            if found is None:
                return False
            start = found.end()
        return True

    return matches


def _split_pattern(pattern: str, escape: str | None) -> list[list[str]]:
    """Cuts a pattern at each %. Each chunk is a list of regular expressions that match one character each."""
    chunks: list[list[str]] = [[]]
    position = 0
    while position < len(pattern):
        character, following = pattern[position], pattern[position + 1 : position + 2]
        # Before any other character the escape is not special, as in ActiveMQ.
        if character == escape and following in ("%", "_", escape):
            chunks[-1].append(re.escape(following))
            position += 1
        elif character == "%":
            chunks.append([])
        else:
            chunks[-1].append("." if character == "_" else re.escape(character))
        position += 1
    return chunks
