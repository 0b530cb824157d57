"""The selector grammar, read by precedence climbing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from broker.delivery.selector import expressions
from broker.delivery.selector.expressions import COMPARISONS, Expression, Type
from broker.delivery.selector.names import Headers, header_for
from broker.delivery.selector.tokens import Mistake, Token, tokenize
from broker.model.errors import ClientError, quoted

Selector = Callable[[Headers], bool]

_MOST_BYTES = 4096
_MOST_DEPTH = 64  # of brackets, NOTs and signs
_NEARBY = 24  # characters of the selector that an error repeats

_LOOSEST, _OR, _AND, _PREDICATE, _SUM, _PRODUCT = range(6)
_PRECEDENCE = {
    "OR": _OR,
    "AND": _AND,
    **dict.fromkeys([*COMPARISONS, "BETWEEN", "IN", "IS", "LIKE", "NOT"], _PREDICATE),
    **dict.fromkeys("+-", _SUM),
    **dict.fromkeys("*/%", _PRODUCT),
}


def parse_selector(text: str) -> Selector:
    """A test of a message's headers that never raises. A bad selector raises ClientError here."""
    if len(text) > _MOST_BYTES or len(text.encode(errors="replace")) > _MOST_BYTES:
        raise ClientError(f"the selector is over the limit of {_MOST_BYTES} bytes")
    if not text.strip():
        raise ClientError("the selector is empty")
    try:
        condition = _Parser(text).whole().as_type(Type.BOOLEAN)
    except Mistake as mistake:
        raise ClientError(f"bad selector at {_place(text, mistake.position)}: {mistake}") from None
    return lambda headers: condition(headers) is True


def headers_in(text: str) -> frozenset[str]:
    """The headers that a good selector reads."""
    return frozenset(header_for(str(token.value)) for token in tokenize(text) if token.kind == "name")


def _place(text: str, position: int) -> str:
    if position == len(text):
        return f"column {position + 1}, after {quoted(text[-_NEARBY:])}"
    return f"column {position + 1}, near {quoted(text[position : position + _NEARBY])}"


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = tokenize(text)
        self._next = next(self._tokens)
        self._depth = 0

    def whole(self) -> Expression:
        expression = self._expression(_LOOSEST)
        self._expect("end", "an operator or the end of the selector")
        return expression

    def _expression(self, floor: int) -> Expression:
        """Read on for as long as the operators bind more tightly than the floor."""
        left = self._operand(floor)
        while (precedence := self._precedence()) > floor:
            if precedence == _PREDICATE:
                left = self._predicate(left)
                if self._precedence() >= _PREDICATE:
                    raise Mistake("expected AND or OR after a comparison", self._next.position)
                continue
            rest = []
            while self._precedence() == precedence:
                rest.append((self._take().kind, self._expression(precedence)))
            if precedence in (_OR, _AND):
                left = expressions.junction(rest[0][0], [left, *(operand for _, operand in rest)])
            else:
                left = expressions.arithmetic(left, rest)
        return left

    def _operand(self, floor: int) -> Expression:
        kind, position, value = self._take()
        match kind:
            case "literal":
                return expressions.literal(value, position)
            case "name":
                return expressions.header(str(value), position)
            case "(":
                with self._deeper(position):
                    inner = self._expression(_LOOSEST)
                self._expect(")", f"')' to close the '(' at column {position + 1}")
                return inner._replace(position=position)
            case "+" | "-":
                with self._deeper(position):
                    return expressions.signed(kind, self._operand(_PRODUCT), position)
            case "NOT" if floor <= _AND:
                with self._deeper(position):
                    return expressions.negation(self._expression(_AND), position)
            case "NULL":
                raise Mistake("NULL can only follow IS or IS NOT", position)
        raise Mistake("expected a header name, a literal or '('", position)

    def _predicate(self, subject: Expression) -> Expression:
        if self._next.kind in COMPARISONS:
            return expressions.comparison(self._take().kind, subject, self._expression(_PREDICATE))
        if self._accept("IS"):
            negated = self._accept("NOT")
            self._expect("NULL", "NULL")
            predicate = expressions.is_null(subject)
        else:
            negated = self._accept("NOT")
            if self._accept("BETWEEN"):
                low = self._expression(_PREDICATE)
                self._expect("AND", "AND between the two bounds")
                predicate = expressions.between(subject, low, self._expression(_PREDICATE))
            elif self._accept("IN"):
                predicate = expressions.one_of(subject, self._choices())
            else:
                self._expect("LIKE", "BETWEEN, IN or LIKE after NOT")
                predicate = expressions.like(subject, self._string("LIKE"), self._escape())
        return expressions.negation(predicate, subject.position) if negated else predicate

    def _choices(self) -> list[Expression]:
        self._expect("(", "'(' after IN")
        choices = [self._operand(_PRODUCT)]
        while self._accept(","):
            choices.append(self._operand(_PRODUCT))
        self._expect(")", "',' or ')' in the IN list")
        return choices

    def _escape(self) -> str | None:
        if not self._accept("ESCAPE"):
            return None
        position = self._next.position
        if len(escape := self._string("ESCAPE")) != 1:
            raise Mistake("ESCAPE takes exactly one character", position)
        return escape

    def _string(self, keyword: str) -> str:
        kind, position, value = self._take()
        if kind != "literal" or not isinstance(value, str):
            raise Mistake(f"expected a string in single quotes after {keyword}", position)
        return value

    @contextmanager
    def _deeper(self, position: int) -> Iterator[None]:
        if self._depth == _MOST_DEPTH:
            raise Mistake(f"nesting is over the limit of {_MOST_DEPTH} levels", position)
        self._depth += 1
        yield
        self._depth -= 1

    def _precedence(self) -> int:
        return _PRECEDENCE.get(self._next.kind, _LOOSEST)

    def _take(self) -> Token:
        token = self._next
        self._next = next(self._tokens, token)  # the end repeats
        return token

    def _accept(self, kind: str) -> bool:
        if found := self._next.kind == kind:
            self._take()
        return found

    def _expect(self, kind: str, description: str) -> None:
        if not self._accept(kind):
            raise Mistake(f"expected {description}", self._next.position)
