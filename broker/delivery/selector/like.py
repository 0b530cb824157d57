"""LIKE patterns.

A pattern is cut at each % into pieces of fixed length. The earliest place where a piece fits leaves the
most room for those after it, so no choice is ever taken back, however many wildcards there are.
"""

import re
from collections.abc import Callable


def like_matcher(pattern: str, escape: str | None) -> Callable[[str], bool]:
    pieces = _pieces(pattern, escape)
    expressions = [re.compile("".join(piece), re.DOTALL) for piece in pieces]
    if len(pieces) == 1:
        match_whole = expressions[0].fullmatch
        return lambda text: match_whole(text) is not None

    match_head, match_tail = expressions[0].match, expressions[-1].match
    head_length, tail_length = len(pieces[0]), len(pieces[-1])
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


def _pieces(pattern: str, escape: str | None) -> list[list[str]]:
    """Each piece is a list of regular expressions that match one character each."""
    pieces: list[list[str]] = [[]]
    position = 0
    while position < len(pattern):
        character, following = pattern[position], pattern[position + 1 : position + 2]
        # Before any other character the escape is not special, as in ActiveMQ.
        if character == escape and following in ("%", "_", escape):
            pieces[-1].append(re.escape(following))
            position += 1
        elif character == "%":
            pieces.append([])
        else:
            pieces[-1].append("." if character == "_" else re.escape(character))
        position += 1
    return pieces
