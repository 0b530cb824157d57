"""ActiveMQ's wildcards. A name is split at dots; `*` is one segment, and `>` is the rest, if any."""

import fnmatch
import itertools
import re
from collections.abc import Iterator
from typing import Generic, TypeVar

from broker.model.destination import Destination, Kind, queue_named, topic_named

ANY_SEGMENT, THE_REST = "*", ">"

_HAVE_WILDCARDS = (Kind.QUEUE, Kind.TOPIC, Kind.ADVISORY, Kind.STREAM)

T = TypeVar("T")


def segments(name: str) -> list[str]:
    """Whatever follows `>` adds nothing, and is left out."""
    parts = name.split(".")
    return parts[: parts.index(THE_REST) + 1] if THE_REST in parts else parts


class Pattern:
    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        self._segments = segments(destination.name)
        literal = list(itertools.takewhile(lambda part: part not in (ANY_SEGMENT, THE_REST), self._segments))
        self.prefix = ".".join(literal)  # every name that matches begins with it
        self.is_literal = literal == self._segments or destination.kind not in _HAVE_WILDCARDS

    def matches(self, destination: Destination) -> bool:
        wanted, found = self._segments, destination.name.split(".")
        if wanted[-1] == THE_REST:
            wanted, found = wanted[:-1], found[: len(wanted) - 1]
        return (
            destination.kind is self.destination.kind
            and len(wanted) == len(found)
            and all(map(self._segment_matches, found, wanted))
        )

    @staticmethod
    def _segment_matches(found: str, wanted: str) -> bool:
        return wanted in (found, ANY_SEGMENT)


class GlobPattern(Pattern):
    """For the config file, where a segment may also be a glob such as `users/*`."""

    @staticmethod
    def parse(text: str) -> "GlobPattern":
        """Raises ValueError. A bare name is a queue's."""
        match = re.fullmatch(r"(?:/(queue|topic|stream)/|(queue|topic)://|(?!/|\w+://))([^,]+)", text)
        if not match:
            raise ValueError(f'{text!r} is not one pattern such as "/queue/orders.>" or "/topic/prices.*"')
        kind, name = match[1] or match[2], match[3]
        if kind == Kind.STREAM:
            return GlobPattern(Destination(Kind.STREAM, name))
        return GlobPattern(topic_named(name) if kind == Kind.TOPIC else queue_named(name))

    def covers(self, other: Destination) -> bool:
        """Whether it matches everything that `other`, which may have wildcards, does."""
        wanted, found = self._segments, segments(other.name)
        fixed = len(wanted) - (wanted[-1] == THE_REST)
        return self.matches(other) and all(
            each != THE_REST and (each != ANY_SEGMENT or own == ANY_SEGMENT)
            for each, own in zip(found, wanted[:fixed], strict=False)
        )

    @staticmethod
    def _segment_matches(found: str, wanted: str) -> bool:
        return found == wanted or fnmatch.fnmatchcase(found, wanted)


class _Node(Generic[T]):
    __slots__ = ("children", "values")

    def __init__(self) -> None:
        self.children: dict[str, _Node[T]] = {}
        self.values: dict[T, None] = {}


class PatternIndex(Generic[T]):
    """Values filed under patterns. A look-up visits only the branches that could match."""

    def __init__(self) -> None:
        self._root: _Node[T] = _Node()

    def __bool__(self) -> bool:
        return bool(self._root.children)

    def has_kind(self, kind: Kind) -> bool:
        return kind in self._root.children

    def add(self, pattern: Destination, value: T) -> None:
        node = self._root
        for segment in (pattern.kind, *segments(pattern.name)):
            node = node.children.get(segment) or node.children.setdefault(segment, _Node())
        node.values[value] = None

    def discard(self, pattern: Destination, value: T) -> None:
        path, node = [], self._root
        for segment in (pattern.kind, *segments(pattern.name)):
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
        """Each value once, however many of its patterns match."""
        return list({value: None for node in self._matching(destination) for value in node.values})

    def _matching(self, destination: Destination) -> Iterator[_Node[T]]:
        top = self._root.children.get(destination.kind)
        nodes = [top] if top else []
        for segment in destination.name.split("."):
            if not nodes:
                return
            yield from _children(nodes, {THE_REST})
            nodes = _children(nodes, {segment, ANY_SEGMENT} - {THE_REST})
        yield from nodes
        yield from _children(nodes, {THE_REST})


def _children(nodes: list[_Node[T]], names: set[str]) -> list[_Node[T]]:
    return [node.children[name] for node in nodes for name in names if name in node.children]
