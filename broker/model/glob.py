"""Shell-style globs over whole names: `*`, `?`, and `[a-z]`, which may also be spelt `[a..z]`."""

import fnmatch
import re

_DOTTED_RANGE = re.compile(r"(?<=[^\[])\.\.(?=[^\[\]]+\])")
_CLASS = re.compile(r"\[[^\[\]]+\]")


class Glob:
    def __init__(self, text: str) -> None:
        text = _CLASS.sub(lambda match: _DOTTED_RANGE.sub("-", match[0]), text)
        self.prefix = re.split(r"[*?\[]", text, maxsplit=1)[0]  # every match begins with it
        self.is_literal = self.prefix == text
        self._expression = re.compile(fnmatch.translate(text))

    def matches(self, name: str) -> bool:
        return self._expression.match(name) is not None
