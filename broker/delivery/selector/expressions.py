"""The meaning of each construct, as a closure over the closures of its operands.

Types are checked and conversions chosen here, once. A closure returns None for NULL and UNKNOWN and never
raises. A run of operators of one precedence is one closure with a loop, so its length costs no stack.
"""

import operator
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from broker.delivery.selector.like import like_matcher
from broker.delivery.selector.names import Headers, header_reader
from broker.delivery.selector.tokens import Mistake
from broker.delivery.selector.values import ARITHMETIC, Number, bounded, to_boolean, to_number

Evaluator = Callable[[Headers], Any]  # gives a value of its expression's Type, or None

COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Type(StrEnum):
    HEADER = "a header"  # text that is converted to whichever type is wanted
    STRING = "a string"
    NUMBER = "a number"
    BOOLEAN = "a condition"


class Expression(NamedTuple):
    type: Type
    evaluate: Evaluator
    position: int
    constant: Any = None  # the value of a literal

    def as_type(self, wanted: Type) -> Evaluator:
        evaluate = self.evaluate
        if self.type is wanted:
            return evaluate
        if self.type is not Type.HEADER:
            raise Mistake(f"expected {wanted}, not {self.type}", self.position)
        if wanted is Type.STRING:
            return evaluate
        convert = to_number if wanted is Type.NUMBER else to_boolean
        return lambda headers: convert(evaluate(headers))


def literal(value: str | Number | bool, position: int) -> Expression:
    value_type = {str: Type.STRING, bool: Type.BOOLEAN}.get(type(value), Type.NUMBER)
    return Expression(value_type, lambda _: value, position, value)


def header(name: str, position: int) -> Expression:
    return Expression(Type.HEADER, header_reader(name), position)


def signed(sign: str, operand: Expression, position: int) -> Expression:
    number, factor = operand.as_type(Type.NUMBER), -1 if sign == "-" else 1
    if operand.constant is not None:
        return literal(factor * operand.constant, position)
    return Expression(Type.NUMBER, _unless_null(number, lambda value: factor * value), position)


def arithmetic(first: Expression, rest: Sequence[tuple[str, Expression]]) -> Expression:
    start = first.as_type(Type.NUMBER)
    steps = [(ARITHMETIC[symbol], operand.as_type(Type.NUMBER)) for symbol, operand in rest]

    def evaluate(headers: Headers) -> Number | None:
        result: Number | None = start(headers)
        for apply, operand in steps:
            if result is None or (value := operand(headers)) is None:
                return None
            result = bounded(apply(result, value))
        return result

    return Expression(Type.NUMBER, evaluate, first.position)


def comparison(symbol: str, left: Expression, right: Expression) -> Expression:
    if symbol not in ("=", "<>"):
        common = Type.NUMBER
    elif left.type is Type.HEADER:
        common = right.type  # two headers stay text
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

    return Expression(Type.BOOLEAN, with_expression if constant is None else with_constant, left.position)


def between(subject: Expression, low: Expression, high: Expression) -> Expression:
    return junction("AND", [comparison(">=", subject, low), comparison("<=", subject, high)])


def one_of(subject: Expression, choices: Sequence[Expression]) -> Expression:
    common = choices[0].type
    for choice in choices:
        if choice.constant is None or choice.type is Type.BOOLEAN:
            raise Mistake("IN takes a list of string or number literals", choice.position)
        if choice.type is not common:
            raise Mistake("an IN list cannot mix strings and numbers", choice.position)
    values = frozenset(choice.constant for choice in choices)
    evaluate = _unless_null(subject.as_type(common), values.__contains__)
    return Expression(Type.BOOLEAN, evaluate, subject.position)


def like(subject: Expression, pattern: str, escape: str | None) -> Expression:
    evaluate = _unless_null(subject.as_type(Type.STRING), like_matcher(pattern, escape))
    return Expression(Type.BOOLEAN, evaluate, subject.position)


def is_null(subject: Expression) -> Expression:
    evaluate = subject.evaluate
    return Expression(Type.BOOLEAN, lambda headers: evaluate(headers) is None, subject.position)


def negation(operand: Expression, position: int) -> Expression:
    return Expression(Type.BOOLEAN, _unless_null(operand.as_type(Type.BOOLEAN), operator.not_), position)


def junction(keyword: str, operands: Sequence[Expression]) -> Expression:
    """One TRUE decides an OR and one FALSE an AND. Failing that, one UNKNOWN makes either UNKNOWN."""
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

    return Expression(Type.BOOLEAN, evaluate, operands[0].position)


def _unless_null(operand: Evaluator, apply: Callable[[Any], object]) -> Evaluator:
    return lambda headers: None if (value := operand(headers)) is None else apply(value)
