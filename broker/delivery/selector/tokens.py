"""A selector's text as words, literals and symbols."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from broker.delivery.selector.values import LARGEST_INTEGER, LONGEST_NUMBER, Number

_KEYWORDS = frozenset({"AND", "BETWEEN", "ESCAPE", "IN", "IS", "LIKE", "NOT", "NULL", "OR"})
_BOOLEANS = {"TRUE": True, "FALSE": False}

# A number takes in the letters that touch it, so that 12abc is one bad number and not two tokens.
_TOKEN = re.compile(
    r"""
      (?P<space>    \s+ | --[^\r\n]*[\r\n] | /\*.*?\*/ )
    | (?P<number>   0[xX][\w$.]* | \.?[0-9] (?: [eE][+-] | [\w$.] )* )
    | (?P<word>     (?!\d) [\w$]+ )
    | (?P<string>   ' (?: [^'] | '' )* ' (?!') )
    | (?P<quoted>   " (?: [^"] | "" )* " (?!") )
    | (?P<unclosed> ['"] | /\* )
    | (?P<symbol>   <> | != | <= | >= | [-+*/%=<>(),] )
    | (?P<stray>    . )
    """,
    re.VERBOSE | re.DOTALL,
)
_INTEGERS = {
    16: re.compile(r"0[xX]([0-9a-fA-F]+)[lL]?"),
    8: re.compile(r"(0[0-7]*)[lL]?"),
    10: re.compile(r"([1-9][0-9]*)[lL]?"),
}
_FLOAT = re.compile(r"(?![0-9]+\Z)((?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)[fFdD]?")
_UNCLOSED = {"'": "string", '"': "quoted name", "/*": "comment"}


class Mistake(Exception):
    """What is wrong with a selector, and the offset of the place."""

    def __init__(self, cause: str, position: int) -> None:
        super().__init__(cause)
        self.position = position


class Token(NamedTuple):
    kind: str  # "name", "literal", "end", a keyword in capitals or a symbol
    position: int
    value: str | Number | bool = ""  # of a name or a literal


def tokenize(text: str) -> Iterator[Token]:
    for match in _TOKEN.finditer(text):
        source, position = match[0], match.start()
        match match.lastgroup:
            case "number":
                yield Token("literal", position, _number(source, position))
            case "word":
                yield _word(source, position)
            case "string":
                yield Token("literal", position, source[1:-1].replace("''", "'"))
            case "quoted" if source == '""':
                raise Mistake("a quoted name cannot be empty", position)
            case "quoted":
                yield Token("name", position, source[1:-1].replace('""', '"'))
            case "symbol":
                yield Token("<>" if source == "!=" else source, position)
            case "unclosed":
                raise Mistake(f"the {_UNCLOSED[source]} is never closed", position)
            case "stray":
                raise Mistake(f"unexpected character {source!r}", position)
    yield Token("end", len(text))


def _word(source: str, position: int) -> Token:
    # Some other letters, such as the dotless i, have ASCII capitals.
    capitals = source.upper() if source.isascii() else source
    if capitals in _KEYWORDS:
        return Token(capitals, position)
    if capitals in _BOOLEANS:
        return Token("literal", position, _BOOLEANS[capitals])
    return Token("name", position, source)


def _number(source: str, position: int) -> Number:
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
