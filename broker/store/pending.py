"""The node's picture of a pending list.

A pending list has one writer, so the node knows where each message is. Settling in order trims the
list. Settling out of order leaves blanks, which are squeezed out once they outnumber the messages.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from broker.model.destination import Destination

_BLANKS_TOLERATED = 64
_numbers = itertools.count(1)


class Entry:
    """A message in a pending list."""

    __slots__ = ("pending", "slot", "stored")

    pending: "PendingList"
    slot: int
    stored: bool  # False for a message of a plain topic or a stream with no group, which is in no list


class Removal(NamedTuple):
    """How to take entries out of the list in Redis. steps/settle.lua explains the fields."""

    length: int
    positions: list[int]
    trim: int
    holes: list[int]
    compact: bool


class PendingList:
    """What one connection holds from one queue, under one lease."""

    def __init__(self, queue: Destination, lease: str) -> None:
        self.queue = queue
        self.lease = lease
        self.holder = f"{lease}.{next(_numbers)}"
        self.added = 0  # entries, ever
        self.arriving = 0  # messages that Redis has added, and that have no entries yet
        self._entries: dict[int, Entry] = {}  # by slot, oldest first
        self._first = 0  # the slot at position 0
        self._end = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries.values())

    def extend(self, entries: Sequence[Entry]) -> None:
        self.added += len(entries)
        self._number(entries)

    def _number(self, entries: Sequence[Entry]) -> None:
        live = self._entries
        for slot, entry in enumerate(entries, self._end):
            entry.pending, entry.slot, live[slot] = self, slot, entry
        self._end += len(entries)

    def remove(self, entries: list[Entry]) -> Removal:
        live, first, end = self._entries, self._first, self._end
        slots = sorted([entry.slot for entry in entries])
        for slot in slots:
            del live[slot]
        is_in_order = not slots or slots[-1] == first + len(slots) - 1
        positions = [*range(len(slots))] if is_in_order else [slot - first for slot in slots]
        oldest = first + len(slots) if is_in_order else first
        while oldest < end and oldest not in live:
            oldest += 1
        self._first = oldest
        trim = oldest - first
        holes = [] if is_in_order else [position - trim for position in positions if position > trim]
        compact = end - oldest > 2 * len(live) + _BLANKS_TOLERATED
        if compact:
            self._renumber()
        return Removal(end - first, positions, trim, holes, compact)

    def _renumber(self) -> None:
        entries, self._entries = self._entries, {}
        self._first = self._end = 0
        self._number(list(entries.values()))


def lease_of(holder: str) -> str:
    return holder.partition(".")[0]
