"""Matches destinations against wildcards, and names against globs.

A wildcard's name is split at dots into segments. `*` stands for one segment, and `>` for the rest, if there
are any. In a topic's name, `#` stands for any number of segments, wherever it is. The code calls `>` and `#`
a *run*, and writes a run as None in a list of segments.

A glob, as in a shell, knows nothing of segments.
"""

import fnmatch
import itertools
import re
from collections.abc import Sequence
from typing import Generic, TypeVar

from broker.model import exchange
from broker.model.destination import EXCHANGES, Destination, Kind, queue_named, topic_named

ANY_SEGMENT, THE_REST, ANY_RUN = "*", ">", "#"

_HAVE_WILDCARDS = (Kind.QUEUE, Kind.TOPIC, Kind.ADVISORY, Kind.STREAM, *EXCHANGES - {Kind.EXCHANGE})
_SPELLING = (
    r"(?:/(queue|topic|stream|exchange(?=/(?:>|amq\.direct|amq\.fanout|[\w.:*?\[\]-]+(?:/.|$))))/"
    r"|(queue|topic)://|(?!/|\w+://))([^,]+)"
)

T = TypeVar("T")


def segments(name: str) -> list[str]:
    """Splits a name at its dots. Whatever follows `>` adds nothing, and is left out."""
    parts = name.split(".")
    return parts[: parts.index(THE_REST) + 1] if THE_REST in parts else parts


def _segments_of(pattern: Destination) -> list[str | None]:
    """Splits a wildcard into segments, with None for each run."""
    if pattern.kind in EXCHANGES:
        return exchange.segments_of_binding(pattern)
    runs = (THE_REST, ANY_RUN) if pattern.kind is Kind.TOPIC else (THE_REST,)
    return [None if part in runs else part for part in segments(pattern.name)]


def _family(destination: Destination) -> Kind:
    """Returns the kind of the destinations that a wildcard stands for."""
    return Kind.EXCHANGE if destination.kind in EXCHANGES else destination.kind


def _words_of(destination: Destination) -> list[str]:
    """Splits a name that is to be matched."""
    return exchange.words_of(destination) if destination.kind in EXCHANGES else destination.name.split(".")


class Pattern:
    """A destination whose name may hold wildcards, ready to be matched against others."""

    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        self._segments = _segments_of(destination)
        literal = list(itertools.takewhile(lambda part: part not in (ANY_SEGMENT, None), self._segments))
        self.prefix = ".".join(map(str, literal))  # Every name that matches begins with this.
        self.is_literal = literal == self._segments or destination.kind not in _HAVE_WILDCARDS

    def matches(self, destination: Destination) -> bool:
        return _family(destination) is _family(self.destination) and self._fits(_words_of(destination))

    def _fits(self, found: Sequence[str | None]) -> bool:
        """Whether the pattern stands for these segments.

        They may be those of another wildcard. A run among them is matched only by a run in this pattern.
        """
        ends = {0}  # The pattern so far can stand for `found[:end]`, for each of these.
        for wanted in self._segments:
            if wanted is None:
                ends = {*range(min(ends), len(found) + 1)}
                continue
            ends = {
                end + 1
                for end in ends
                if end < len(found)
                and (segment := found[end]) is not None
                and self._segment_matches(segment, wanted)
            }
            if not ends:
                return False
        return len(found) in ends

    @staticmethod
    def _segment_matches(found: str, wanted: str) -> bool:
        return wanted in (found, ANY_SEGMENT)


class GlobPattern(Pattern):
    """A pattern in the config file, where a segment may also be a glob such as `users/*`."""

    @staticmethod
    def parse(text: str) -> "GlobPattern":
        """Reads a pattern such as `/topic/prices.*`. A bare name is a queue's. Raises ValueError."""
        match = re.fullmatch(_SPELLING, text)
        if not match:
            raise ValueError(f'{text!r} is not one pattern such as "/queue/orders.>" or "/topic/prices.*"')
        kind, name = match[1] or match[2], match[3]
        if kind == Kind.EXCHANGE:
            return GlobPattern(exchange.grant_for(name))
        if kind == Kind.STREAM:
            return GlobPattern(Destination(Kind.STREAM, name))
        return GlobPattern(topic_named(name) if kind == Kind.TOPIC else queue_named(name))

    def covers(self, other: Destination) -> bool:
        """Whether it matches everything that `other`, which may have wildcards, does."""
        return _family(other) is _family(self.destination) and self._fits(_segments_of(other))

    @staticmethod
    def _segment_matches(found: str, wanted: str) -> bool:
        """Matches one segment as a glob.

        A `*` that is found stands for every segment, so a glob such as `?` must not match it as text.
        """
        return found == wanted or (found != ANY_SEGMENT and fnmatch.fnmatchcase(found, wanted))


class _Node(Generic[T]):
    """A place in a `PatternIndex`'s tree. It holds the values whose patterns end there."""

    __slots__ = ("children", "is_run", "values")

    def __init__(self, *, is_run: bool = False) -> None:
        self.children: dict[str | None, _Node[T]] = {}
        self.is_run = is_run
        self.values: dict[T, None] = {}


def _path(pattern: Destination) -> list[str | None]:
    """Returns the keys that lead from the root of a `PatternIndex` to this pattern's node."""
    if pattern.kind in _HAVE_WILDCARDS or pattern.kind is Kind.EXCHANGE:
        return [_family(pattern), *_segments_of(pattern)]
    return [pattern.kind, f".{pattern.name}"]  # The dot keeps it from being a wildcard.


class PatternIndex(Generic[T]):
    """Files values under patterns, and finds those whose patterns match a destination.

    The patterns form a tree of segments, so a look-up visits only the branches that could match.
    """

    def __init__(self) -> None:
        self._root: _Node[T] = _Node()

    def __bool__(self) -> bool:
        return bool(self._root.children)

    def has_kind(self, kind: Kind) -> bool:
        return kind in self._root.children

    def add(self, pattern: Destination, value: T) -> None:
        node = self._root
        for segment in _path(pattern):
            if segment not in node.children:
                node.children[segment] = _Node(is_run=segment is None)
            node = node.children[segment]
        node.values[value] = None

    def discard(self, pattern: Destination, value: T) -> None:
        """Removes a value from under a pattern, and with it any branch that is left empty."""
        path, node = [], self._root
        for segment in _path(pattern):
            if segment not in node.children:
                return
            path.append((node, segment))
            node = node.children[segment]
        node.values.pop(value, None)
        for parent, segment in reversed(path):
            if node.values or node.children:
                break
            del parent.children[segment]
            node = parent

    def match(self, destination: Destination) -> list[T]:
        """Returns the values whose patterns match, each once however many of its patterns do."""
        kind, name = destination
        nodes = _with_runs([self._root.children.get(kind)])
        is_split = kind in _HAVE_WILDCARDS or kind is Kind.EXCHANGE
        for segment in _words_of(destination) if is_split else [f".{name}"]:
            if not nodes:
                break
            following: list[_Node[T] | None] = [node for node in nodes if node.is_run]
            for node in nodes:
                following += node.children.get(segment), node.children.get(ANY_SEGMENT)
            nodes = _with_runs(following)
        return list({value: None for node in nodes for value in node.values})


def _with_runs(nodes: list[_Node[T] | None]) -> dict[_Node[T], None]:
    """Returns these nodes, each once, with the runs that follow them, since a run may match no segments."""
    reached: dict[_Node[T], None] = {}
    for node in nodes:
        while node and node not in reached:
            reached[node] = None
            node = node.children.get(None)
    return reached


_DOTTED_RANGE = re.compile(r"(?<=[^\[])\.\.(?=[^\[\]]+\])")
_CLASS = re.compile(r"\[[^\[\]]+\]")


class Glob:
    """A shell-style glob over whole names: `*`, `?`, and `[a-z]`, which may also be spelt `[a..z]`."""

    def __init__(self, text: str) -> None:
        text = _CLASS.sub(lambda match: _DOTTED_RANGE.sub("-", match[0]), text)
        self.prefix = re.split(r"[*?\[]", text, maxsplit=1)[0]  # Every match begins with this.
        self.is_literal = self.prefix == text
        self._expression = re.compile(fnmatch.translate(text))

    def matches(self, name: str) -> bool:
        return self._expression.match(name) is not None
