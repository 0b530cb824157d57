"""Recognises frames that repeat the one before.

A busy client sends frame after frame with the same headers, bar one value and the body's length.
Matching those against the first costs far less than parsing each.
"""

import re
from functools import lru_cache
from typing import NamedTuple

LONGEST_HEAD = 1024  # characters; compiling a longer one would cost more than it saves

# Values that need no trimming or unescaping. A frame with any other is parsed in full.
_PLAIN_VALUE = rb"(?P<value>[!-\[\]-~]{1,200})"
_LENGTH = rb"(?P<length>[0-9]{1,9})"


class Repeats(NamedTuple):
    values: list[str]  # of the header that varies; none, if the frames do not have it
    bodies: list[bytes]


def pattern_for(head: str, varying: str) -> re.Pattern[bytes]:
    """Matches the line ends before a frame and its head, if that is like this one."""
    lines, blanks = [], {varying: _PLAIN_VALUE, "content-length": _LENGTH}
    for line in head.split("\n"):
        name = line.partition(":")[0]
        if blank := blanks.pop(name, None):  # the first of a repeated header is the one that counts
            lines.append(b"%b:%b\r?" % (re.escape(name.encode()), blank))
        else:
            lines.append(re.escape(line.encode()))
    return _compile(b"[\r\n]{0,8}%b\n\r?\n" % b"\n".join(lines))


_compile = lru_cache(maxsize=256)(re.compile)
