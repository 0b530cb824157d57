"""Recognises frames that repeat the one before.

A busy client sends frame after frame with the same headers, bar one value and the body's length.
Splitting a stretch of bytes at such heads costs far less than parsing each.
"""

import itertools
import operator
import re
from functools import lru_cache
from typing import NamedTuple

from frames.frame import Limits

LONGEST_HEAD = 1024  # characters; compiling a longer one would cost more than it saves

# Values that need no trimming or unescaping. A frame with any other is parsed in full.
_PLAIN_VALUE = r"(?P<value>[!-\[\]-~]{1,200})\r?"
_LENGTH = r"(?P<length>[0-9]{1,9})\r?"
# It has to be the same too. That is checked afterwards, so that all queues share one pattern.
_DESTINATION = r"(?P<destination>[^\n]*)"


class Repeats(NamedTuple):
    values: list[str]  # of the header that varies; none, if the frames do not have it
    bodies: list[bytes]


class Model:
    """The head of a frame, against which those that follow are matched."""

    def __init__(self, head: str, varying: str) -> None:
        found = {}
        for name in (varying, "content-length", "destination"):  # the first of each is the one that counts
            before, label, rest = head.partition(f"\n{name}:")
            found[name], newline, after = rest.partition("\n")
            head = f"{before}{label}{newline}{after}"
        self._destination = found["destination"].encode()
        self._separator = _separator_for(head, varying)

    def take(self, data: bytes, limits: Limits, repeats: Repeats) -> tuple[int, bool]:
        """Add to `repeats` from `data`, which begins with the NUL that ends a frame.

        Returns how many bytes after that NUL it took, and whether more repeats may follow `data`.
        """
        groups = self._separator.groupindex
        first, *pieces = self._separator.split(data)
        if first or not pieces:
            return 0, False
        step = len(groups) + 1
        found = {name: pieces[number - 1 :: step] for name, number in groups.items()}
        heads, bodies = found["head"], pieces[step - 1 :: step]
        if max(map(len, heads)) > limits.header_size:
            return 0, False

        # The first piece that is not just a body, as the last never is, ends the run.
        sizes = list(map(len, bodies))
        if "length" in found:
            ends = list(map(int, found["length"]))
            is_odd = map(operator.ne, ends, sizes)
        else:
            ends = list(map(bytes.find, bodies, itertools.repeat(b"\0")))
            is_odd = map((-1).__ne__, ends)
        last = next(itertools.compress(itertools.count(), is_odd), len(bodies) - 1)
        count = last + (0 <= ends[last] < sizes[last] and bodies[last][ends[last]] == 0)
        bodies[last] = bodies[last][: ends[last]]
        if "destination" in found and found["destination"][:count].count(self._destination) < count:
            count = len(list(itertools.takewhile(self._destination.__eq__, found["destination"])))
        sizes = list(map(len, bodies[:count]))
        if not count or max(sizes) > limits.body_size:
            return 0, False

        repeats.bodies.extend(bodies[:count])
        if "value" in found:
            repeats.values.extend(b" ".join(found["value"][:count]).decode().split())
        return sum(map(len, heads[:count])) + sum(sizes), count >= len(bodies) - 1


@lru_cache(maxsize=256)
def _separator_for(head: str, varying: str) -> re.Pattern[bytes]:
    """Matches from the NUL that ends one frame to the body of the next."""
    blanks = {f"{varying}:": _PLAIN_VALUE, "content-length:": _LENGTH, "destination:": _DESTINATION}
    lines = [re.escape(line) + blanks.pop(line, "") for line in head.split("\n")]
    return re.compile(("(?P<head>\0[\r\n]{0,8}" + "\n".join(lines) + "\n\r?\n)").encode())
