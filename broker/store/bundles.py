"""A *bundle* is a file in the page store that has the large bodies of one batch.

Redis gets a *stub* in place of each such message, which is its envelope with a reference where the body would
be. docs/design/bundles.rst has the design, and docs/redis-layout.rst the file's format.
"""

import itertools
import re
import struct
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from broker.model import envelope
from broker.model.envelope import Reference, checksum_of

_SIGNATURE = b"Hoofbeat bundle 1\n"
_COUNT, _ROW = struct.Struct(">I"), struct.Struct(">IQ")  # A row has a body's size and its checksum.
_TABLE_AT = len(_SIGNATURE) + _COUNT.size
_MOST_BODIES = 2**20
_NAME = re.compile(r"bodies\.([0-9]{1,5})\.([0-9a-f]{14})-[0-9]+\.[0-9]+\.[0-9]+")
_NUMBERS = re.compile(r"[0-9]{1,7}(?:,[0-9]{1,7})*")

ReadAt = Callable[[int, int], bytes]  # It takes an offset and a size. Past the end of the file it gives less.


def name_for(slot: int, lease: str, earlier: int, branch: int) -> str:
    """Returns the name of a bundle that follows so many `earlier` ones from its node in its slot.

    A lease's record in Redis has that count, so it always tells which bundle the node may have been writing.
    """
    return f"bodies.{slot}.{lease}.{earlier}.{branch}"


def name_after(name: str) -> str:
    """Returns the name of the next bundle under the same lease."""
    start, earlier, branch = name.rsplit(".", 2)
    return f"{start}.{int(earlier) + 1}.{branch}"


def author_of(name: str) -> str | None:
    """Returns the node that wrote a bundle, or None if the name is not that of a bundle."""
    return found[2] if (found := _NAME.fullmatch(name)) else None


def slot_of(name: str) -> int | None:
    """Returns the slot that counts a bundle's stubs, or None if the name is not that of a bundle."""
    return int(found[1]) if (found := _NAME.fullmatch(name)) else None


def branch_of(name: str) -> str:
    """Returns the branch of the broker's history that wrote a bundle. See paging/token.py."""
    return name.rpartition(".")[2]


class Excerpt(NamedTuple):
    """Some of a bundle's bodies, spelt as "<bundle> 1,4". They are what is still needed of it."""

    bundle: str
    numbers: frozenset[int]

    @classmethod
    def of(cls, text: str) -> "Excerpt | None":
        name, _, numbers = text.partition(" ")
        if slot_of(name) is None or not _NUMBERS.fullmatch(numbers):
            return None
        return cls(name, frozenset(map(int, numbers.split(","))))

    def __str__(self) -> str:
        return f"{self.bundle} {','.join(map(str, sorted(self.numbers)))}"


class Bundle:
    """Gathers the large bodies of one batch, however often that is encoded, and makes their stubs."""

    def __init__(self, large_size: int, choose_name: Callable[[], str]) -> None:
        """`choose_name` returns "" if bodies have to stay in Redis just now."""
        self.large_size = large_size  # A body is large if it is over this.
        self.name = ""
        self.numbers: dict[tuple[bytes, int], int] = {}  # These are by a body's message id and checksum.
        self.size = 0
        self.is_open = True  # The batch, as it is now being encoded, may use it.
        self.is_used = False  # It does.
        self.written = 0  # So many bodies have been given to the file.
        self.has_failed = False
        # These are the envelopes that a consumer may soon want. Each is here by its stub.
        self.undelivered: dict[bytes, bytes] = {}
        self._choose_name = choose_name
        self._bodies: list[memoryview] = []
        self._first_sent = 0  # An import keeps a message's id, but not the time at which it was sent.
        self._lists: dict[int, tuple[list[bytes], list[bytes]]] = {}  # Each list is here by its identity.
        self._has_copies = False

    @property
    def identity(self) -> tuple[object, ...]:
        """This is equal for bundles that have the same bodies from the same SENDs."""
        return (*self.numbers, self._first_sent)

    @property
    def needs_writing(self) -> bool:
        return self.is_used and self.written != len(self._bodies)

    def stubs_for(self, items: list[bytes]) -> list[bytes]:
        """Returns the envelopes with a stub in place of each large one. A list always gives the same list."""
        if not self.is_open or self.has_failed:
            return items
        if id(items) in self._lists:
            self._has_copies = True
        else:
            sizes = [*map(envelope.body_size_of, items)]
            if max(sizes) <= self.large_size:
                return items
            self.name = self.name or self._choose_name()
            if not self.name:
                return items
            stubs = [
                self._add(item, size) if size > self.large_size else item
                for item, size in zip(items, sizes, strict=True)
            ]
            self._lists[id(items)] = items, stubs
        self.is_used = True
        return self._lists[id(items)][1]

    def _add(self, item: bytes, size: int) -> bytes:
        """Returns an envelope's stub. Copies of a message share its body, though their headers may differ."""
        body = memoryview(item)[-size:]
        checksum = checksum_of(body)
        if number := self.numbers.get(key := (item[envelope.ID], checksum)):
            self._has_copies = True
        else:
            self._bodies.append(body)
            self._first_sent = self._first_sent or envelope.unpack(item).enqueued
            number = self.numbers[key] = len(self._bodies)
            self.size += size
        stub = envelope.as_stub(item, Reference(self.name, number, checksum))
        self.undelivered[stub] = item
        return stub

    def with_bodies(self, items: list[bytes]) -> list[bytes]:
        """Returns what the batch's own claim has moved, with whole envelopes for the stubs that it made."""
        find = self.undelivered.get if self._has_copies else self.undelivered.pop
        return type(items)(map(find, items, items))

    def terms(self) -> dict[str, object]:
        """Returns what lua/stubs.lua needs in order to begin counting."""
        return {"name": self.name, "sizes": [*map(len, self._bodies)]}

    def contents(self) -> list[bytes | memoryview]:
        rows = [(len(body), checksum) for body, (_, checksum) in zip(self._bodies, self.numbers, strict=True)]
        return [_heading(rows), *self._bodies]


def _heading(rows: Sequence[tuple[int, int]]) -> bytes:
    return b"".join((_SIGNATURE, _COUNT.pack(len(rows)), *itertools.starmap(_ROW.pack, rows)))


class Reader:
    """Reads bodies from a bundle's file. It raises ValueError, which says why, for whatever is damaged."""

    def __init__(self, read_at: ReadAt) -> None:
        start = read_at(0, _TABLE_AT)
        if len(start) < _TABLE_AT or not start.startswith(_SIGNATURE):
            raise ValueError("the file is damaged or cut short")
        (count,) = _COUNT.unpack_from(start, len(_SIGNATURE))
        table = read_at(_TABLE_AT, min(count, _MOST_BODIES) * _ROW.size)
        if len(table) != count * _ROW.size:
            raise ValueError("the file is damaged or cut short")
        self._read_at = read_at
        self._rows: list[tuple[int, int]] = [*_ROW.iter_unpack(table)]
        self._offsets = [
            *itertools.accumulate((size for size, _ in self._rows), initial=_TABLE_AT + len(table))
        ]

    def body(self, number: int, size: int, checksum: int) -> bytes:
        """Returns the body with this number, counting from 1, if it has this size and checksum."""
        if not 0 < number <= len(self._rows) or self._rows[number - 1][0] != size:
            raise ValueError("the file does not have it")
        if len(body := self._read_at(self._offsets[number - 1], size)) < size:
            raise ValueError("the file is cut short")
        if checksum_of(body) != checksum:
            raise ValueError("it does not match its checksum")
        return body

    def check(self, numbers: Container[int]) -> None:
        """Makes sure that these bodies are whole."""
        for number, (size, checksum) in enumerate(self._rows, 1):
            if number in numbers and not self.body(number, size, checksum):
                raise ValueError("the file lacks a body")

    def thinned(self, numbers: Container[int]) -> bytes:
        """Returns the file with only these bodies. They keep their numbers, and any damage."""
        rows = [row if number in numbers else (0, 0) for number, row in enumerate(self._rows, 1)]
        bodies = (self._read_at(offset, size) for offset, (size, _) in zip(self._offsets, rows) if size)
        return b"".join((_heading(rows), *bodies))
