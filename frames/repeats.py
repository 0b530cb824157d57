"""Recognises frames that repeat the one before.

A busy client sends frame after frame with the same headers, bar one value and the body's length.
Splitting a stretch of bytes at such heads costs far less than parsing each.
"""

import itertools
import operator
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from frames.frame import Limits

_LENGTH_LABEL = "\ncontent-length:"
_LENGTH = r"(?P<length>[0-9]{1,9}+)\r?"
# Values that need no trimming or unescaping. A frame with any other is parsed in full.
_PLAIN_VALUE = r"(?P<value>[!-\[\]-~]{1,200}+)\r?"
_FIXED_PARTS = ("first", "second", "third")  # the lines before, between and after the length and the value


class Repeats(NamedTuple):
    values: list[str]  # of the header that varies; none, if the frames do not have it
    bodies: list[bytes]


class Model:
    """The head of a frame, against which those that follow are matched.

    A pattern takes as long to compile as fifty frames to parse, so it knows only how long the lines that
    stay the same are. They are compared afterwards.
    """

    def __init__(self, head: str, varying: str) -> None:
        command, rest = _cut_at_line_end(head)
        labels = sorted(filter(rest.__contains__, (f"\n{varying}:", _LENGTH_LABEL)), key=rest.find)
        fixed = []
        for label in labels:  # the first of each is the one that counts
            before, _, rest = rest.partition(label)
            fixed.append(before.encode())
            rest = _cut_at_line_end(rest)[1]
        fixed.append(rest.encode())
        self._fixed = dict(zip(_FIXED_PARTS, fixed, strict=False))
        self._separator = _separator_for(command, tuple(labels), tuple(map(len, fixed)))

    def take(self, data: bytes, limits: Limits, repeats: Repeats) -> tuple[int, bool]:
        """Add to `repeats` from `data`, which begins with the NUL that ends a frame.

        Returns how many bytes after that NUL it took, and whether more repeats may follow `data`.
        """
        pieces, groups = self._separator.split(data), self._separator.groupindex
        if pieces[0] or len(pieces) == 1:
            return 0, False
        step = len(groups) + 1
        found = {name: pieces[number::step] for name, number in groups.items()}
        bodies = pieces[step::step]
        sizes = list(map(len, bodies))

        last, last_size = _end_of_run(bodies, sizes, found.get("length"))
        is_whole = 0 <= last_size < sizes[last] and bodies[last][last_size] == 0
        count = last + 1 if is_whole else last
        bodies[last], sizes[last] = bodies[last][:last_size], last_size
        for name, lines in self._fixed.items():
            if lines and found[name][:count].count(lines) < count:
                count = _first(map(lines.__ne__, found[name]), count)

        heads = found["head"][:count]
        head_size, body_size = sum(map(len, heads)), sum(sizes[:count])
        if (
            not count
            or (head_size > limits.header_size and max(map(len, heads)) > limits.header_size)
            or (body_size > limits.body_size and max(sizes[:count]) > limits.body_size)
        ):
            return 0, False
        repeats.bodies.extend(bodies[:count])
        if "value" in found:
            repeats.values.extend(b" ".join(found["value"][:count]).decode().split(" "))
        return head_size + body_size, count >= len(bodies) - 1


def _end_of_run(pieces: list[bytes], sizes: list[int], lengths: list[bytes] | None) -> tuple[int, int]:
    """The index of the first piece that is not just a body, as the last never is, and the size of its body.

    The size is negative if it is not known yet.
    """
    last = len(pieces) - 1
    if lengths:
        stated = _numbers(lengths)
        last = _first(map(operator.ne, stated, sizes), last)
        return last, stated[last]
    if any(sizes[:-1]):  # ACKs have no bodies to search
        last = _first(map(operator.contains, pieces, itertools.repeat(0)), last)
    return last, pieces[last].find(0)


def _cut_at_line_end(text: str) -> tuple[str, str]:
    line, line_end, rest = text.partition("\n")
    return line, line_end + rest


def _numbers(digits: list[bytes]) -> list[int]:
    are_alike = digits.count(digits[0]) == len(digits)
    return [int(digits[0])] * len(digits) if are_alike else list(map(int, digits))


def _first(conditions: Iterable[bool], otherwise: int) -> int:
    """The index of the first that is true."""
    return next(itertools.compress(itertools.count(), conditions), otherwise)


@lru_cache(maxsize=256)
def _separator_for(command: str, labels: tuple[str, ...], sizes: tuple[int, ...]) -> re.Pattern[bytes]:
    """Matches from the NUL that ends one frame to the body of the next."""
    named = zip(_FIXED_PARTS, sizes, strict=False)
    fixed = [f"(?P<{name}>.{{{size}}})" if size else "" for name, size in named]
    free = [re.escape(label) + (_LENGTH if label == _LENGTH_LABEL else _PLAIN_VALUE) for label in labels]
    lines = "".join(map(operator.add, fixed, [*free, ""]))
    return re.compile(f"(?P<head>\0[\r\n]{{0,8}}+{command}{lines}\n\r?\n)".encode(), re.DOTALL)
