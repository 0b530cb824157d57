"""Cuts a selector's text into tokens, and parses those into the closures of expressions.py."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from broker.delivery.selector import expressions
from broker.delivery.selector.expressions import (
    COMPARISONS,
    LARGEST_INTEGER,
    LONGEST_NUMBER,
    Equality,
    Expression,
    Headers,
    Mistake,
    Number,
    Type,
    header_for,
)
from broker.model.errors import ClientError, quoted

Selector = Callable[[Headers], bool]

_MOST_BYTES = 4096
_MOST_DEPTH = 64  # Brackets, NOTs and signs may nest so deep.
_NEARBY = 24  # An error repeats so many characters of the selector.

_LOOSEST, _OR, _AND, _PREDICATE, _SUM, _PRODUCT = range(6)
_PRECEDENCE = {
    "OR": _OR,
    "AND": _AND,
    **dict.fromkeys([*COMPARISONS, "BETWEEN", "IN", "IS", "LIKE", "NOT"], _PREDICATE),
    **dict.fromkeys("+-", _SUM),
    **dict.fromkeys("*/%", _PRODUCT),
}


def parse_selector(text: str) -> Selector:
    """Returns a test of a message's headers, which never raises. A bad selector raises ClientError here."""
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
    """Returns the headers that a valid selector reads."""
    return frozenset(header_for(str(token.value)) for token in _tokenize(text) if token.kind == "name")


def equalities_in(text: str) -> tuple[Equality, ...]:
    """Returns some equalities that hold for every message which a valid selector takes."""
    return _Parser(text).whole().equalities


def _place(text: str, position: int) -> str:
    """Describes an offset in the selector, for an error message."""
    if position == len(text):
        return f"column {position + 1}, after {quoted(text[-_NEARBY:])}"
    return f"column {position + 1}, near {quoted(text[position : position + _NEARBY])}"


# Tokens

_KEYWORDS = frozenset({"AND", "BETWEEN", "ESCAPE", "IN", "IS", "LIKE", "NOT", "NULL", "OR"})
_BOOLEANS = {"TRUE": True, "FALSE": False}

# A number takes in the letters that touch it, so that 12abc is one bad number and not two tokens.
_TOKENS = r"""
      (?P<space>    \s+ | --[^\r\n]*[\r\n] | /\*.*?\*/ )
    | (?P<number>   0[xX][\w$.]* | \.?[0-9] (?: [eE][+-] | [\w$.] )* )
    | (?P<word>     (?!\d) [\w$] %s* )
    | (?P<string>   ' (?: [^'] | '' )* ' (?!') )
    | (?P<quoted>   " (?: [^"] | "" )* " (?!") )
    | (?P<unclosed> ['"] | /\* )
    | (?P<symbol>   <> | != | <= | >= | [-+*/%%=<>(),] )
    | (?P<stray>    . )
"""
_TOKEN = re.compile(_TOKENS % r"[\w$]", re.VERBOSE | re.DOTALL)
_HYPHENATED_TOKEN = re.compile(_TOKENS % r"[\w$-]", re.VERBOSE | re.DOTALL)
# Artemis's selectors may begin with these. Headers are always converted here, so only the second matters.
_PREFIXES = re.compile(r"(?:\s*(?:no_)?(?:convert_string_expressions|hyphenated_props):)*")
_WANTS_HYPHENS = re.compile(r"\bhyphenated_props:")
_INTEGERS = {
    16: re.compile(r"0[xX]([0-9a-fA-F]+)[lL]?"),
    8: re.compile(r"(0[0-7]*)[lL]?"),
    10: re.compile(r"([1-9][0-9]*)[lL]?"),
}
_FLOAT = re.compile(r"(?![0-9]+\Z)((?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)[fFdD]?")
_UNCLOSED = {"'": "string", '"': "quoted name", "/*": "comment"}


class _Token(NamedTuple):
    """Holds one word, literal or symbol of a selector."""

    kind: str  # This is "name", "literal", "end", a keyword in capitals or a symbol.
    position: int
    value: str | Number | bool = ""  # Only a name or a literal has a value.


def _tokenize(text: str) -> Iterator[_Token]:
    """Yields the selector's tokens, and then one of the kind "end". Raises Mistake at a bad one."""
    start = prefixes.end() if (prefixes := _PREFIXES.match(text)) else 0
    token = _HYPHENATED_TOKEN if _WANTS_HYPHENS.search(text, 0, start) else _TOKEN
    for match in token.finditer(text, start):
        source, position = match[0], match.start()
        match match.lastgroup:
            case "number":
                yield _Token("literal", position, _number(source, position))
            case "word":
                yield _word(source, position)
            case "string":
                yield _Token("literal", position, source[1:-1].replace("''", "'"))
            case "quoted" if source == '""':
                raise Mistake("a quoted name cannot be empty", position)
            case "quoted":
                yield _Token("name", position, source[1:-1].replace('""', '"'))
            case "symbol":
                yield _Token("<>" if source == "!=" else source, position)
            case "unclosed":
                raise Mistake(f"the {_UNCLOSED[source]} is never closed", position)
            case "stray":
                raise Mistake(f"unexpected character {source!r}", position)
    yield _Token("end", len(text))


def _word(source: str, position: int) -> _Token:
    # Some other letters, such as the dotless i, have ASCII capitals.
    capitals = source.upper() if source.isascii() else source
    if capitals in _KEYWORDS:
        return _Token(capitals, position)
    if capitals in _BOOLEANS:
        return _Token("literal", position, _BOOLEANS[capitals])
    if source == "AMQSize":
        raise Mistake("AMQSize is not known here; have the producer put the size in a header", position)
    return _Token("name", position, source)


def _number(source: str, position: int) -> Number:
    """Reads a number as Java writes it, in decimal, octal or hexadecimal, with or without a suffix."""
    if len(source) > LONGEST_NUMBER:
        raise Mistake(f"the number is over the limit of {LONGEST_NUMBER} characters", position)
    for base, pattern in _INTEGERS.items():
        if match := pattern.fullmatch(source):
            if (integer := int(match[1], base)) > LARGEST_INTEGER:
                raise Mistake("the integer does not fit in 64 bits", position)
            return integer
    if match := _FLOAT.fullmatch(source):
        if math.isinf(number := float(match[1])):
            raise Mistake("the number does not fit in a double", position)
        return number
    if source.isascii() and source.isdigit():
        raise Mistake("a number with a leading 0 is octal, and has no 8 or 9", position)
    raise Mistake("malformed number", position)


# Grammar


class _Parser:
    """Reads the grammar by precedence climbing, with one token of lookahead."""

    def __init__(self, text: str) -> None:
        self._tokens = _tokenize(text)
        self._next = next(self._tokens)
        self._depth = 0

    def whole(self) -> Expression:
        expression = self._expression(_LOOSEST)
        self._expect("end", "an operator or the end of the selector")
        return expression

    def _expression(self, floor: int) -> Expression:
        """Reads on for as long as the operators bind more tightly than the floor."""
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
        """Reads the rest of a comparison, or of an IS, BETWEEN, IN or LIKE, after its subject."""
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

    def _take(self) -> _Token:
        token = self._next
        self._next = next(self._tokens, token)  # The last token, "end", repeats for ever.
        return token

    def _accept(self, kind: str) -> bool:
        if found := self._next.kind == kind:
            self._take()
        return found

    def _expect(self, kind: str, description: str) -> None:
        if not self._accept(kind):
            raise Mistake(f"expected {description}", self._next.position)
