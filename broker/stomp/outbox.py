"""What waits to be written to one connection."""

import itertools
from collections import deque
from collections.abc import Callable
from typing import Protocol

from broker.stomp.heartbeat import Watchdog
from frames import Frame, Version, encode, escape_value

_CONGESTED_AT = 2**20
_RECEIPT_SIZE = 24  # beyond its id

_Receipts = tuple[int, list[str], int]  # a ticket, the ids from it on, and their size


class Wire(Protocol):
    """A transport, as a session sees it."""

    peer: str

    def send(self, frames: list[bytes]) -> bool:
        """Returns whether the kernel has them already. If not, the session is told when it has drained."""

    def set_reading(self, reading: bool) -> None: ...

    def finish(self) -> None:
        """Close, after what has been sent."""


class Outbox:
    def __init__(self, wire: Wire, flush_soon: Callable[[], None]) -> None:
        self.version = Version.V1_0
        self.congested = False
        self.receipt_bytes = 0  # of receipts that are not yet in the socket
        self.heartbeat = Watchdog(self._beat)
        self._wire = wire
        self._flush_soon = flush_soon
        self._greeting: tuple[int, bytes] | None = None  # CONNECTED, and its ticket
        self._receipts: deque[_Receipts] = deque()
        self._notes: dict[int, dict[str, str]] = {}  # further headers for receipts, by ticket
        self._messages: dict[object, list[bytes]] = {}  # by subscription
        self._unsent = 0
        self._unsent_receipt_bytes = 0

    @property
    def size(self) -> int:
        return self._unsent + self.receipt_bytes - self._unsent_receipt_bytes

    @property
    def awaits_receipts(self) -> bool:
        return bool(self._receipts)

    @property
    def awaits_steps(self) -> bool:
        """What it may write depends on how far the lane has got."""
        return bool(self._receipts or self._greeting or self._notes)

    def add_receipts(self, first_ticket: int, receipts: list[str]) -> None:
        if receipts:
            self._receipts.append((first_ticket, receipts, size := _size_of(receipts)))
            self.receipt_bytes += size

    def annotate(self, ticket: int, headers: dict[str, str]) -> None:
        self._notes.setdefault(ticket, {}).update(headers)

    def add_messages(self, subscription: object, frames: list[bytes]) -> None:
        self._messages.setdefault(subscription, []).extend(frames)
        self._note_unsent(sum(map(len, frames)))
        self._flush_soon()

    def greet(self, ticket: int, connected: bytes) -> None:
        self._greeting = ticket, connected

    def withhold_receipts(self, ticket: int) -> str | None:
        """Drop the receipts from this ticket on. Returns that of the ticket's own frame, if any."""
        own = None
        if self._greeting and self._greeting[0] >= ticket:
            self._greeting = None
        while self._receipts and (last := self._receipts[-1])[0] + len(last[1]) > ticket:
            first, receipts, _ = self._receipts.pop()
            if first <= ticket:
                own = receipts[ticket - first]
                if first < ticket:
                    self._receipts.append((first, kept := receipts[: ticket - first], _size_of(kept)))
        return own

    def flush(self, first_unfinished: float) -> bool:
        """Write the receipts that are due, then messages, taking turns among the subscriptions.

        Returns whether it wrote something, and the kernel took it all.
        """
        frames = []
        if self._greeting and self._greeting[0] < first_unfinished:
            frames.append(self._greeting[1])
            self._note_unsent(len(self._greeting[1]))
            self._greeting = None
        while self._receipts and self._receipts[0][0] < first_unfinished:
            first, receipts, size = self._receipts.popleft()
            if first + len(receipts) > first_unfinished:
                due = int(first_unfinished) - first
                self._receipts.appendleft((first + due, receipts[due:], rest := _size_of(receipts[due:])))
                receipts, size = receipts[:due], size - rest
            self._unsent_receipt_bytes += size
            self._note_unsent(size)
            frames += self._receipt_frames(first, receipts)
        if self._notes:
            self._notes = {ticket: note for ticket, note in self._notes.items() if ticket >= first_unfinished}
        if self._messages:
            runs, self._messages = [*self._messages.values()], {}
            frames += runs[0] if len(runs) == 1 else _in_turns(runs)
        if not frames:
            return False
        self.heartbeat.active = True
        return self._wire.send(frames)

    def _receipt_frames(self, first_ticket: int, receipts: list[str]) -> list[bytes]:
        if not self._notes and escape_value(text := "".join(receipts), self.version) == text:
            return [f"RECEIPT\nreceipt-id:{receipt}\n\n\0".encode() for receipt in receipts]
        return [
            encode(Frame("RECEIPT", {"receipt-id": receipt, **self._notes.get(ticket, {})}), self.version)
            for ticket, receipt in enumerate(receipts, first_ticket)
        ]

    def write(self, frame: bytes) -> None:
        self.heartbeat.active = True
        if not self._wire.send([frame]):
            self._note_unsent(len(frame))

    def _note_unsent(self, size: int) -> None:
        self._unsent += size
        self.congested = self._unsent > _CONGESTED_AT

    @property
    def has_unflushed_messages(self) -> bool:
        return bool(self._messages)

    def drained(self) -> None:
        self.receipt_bytes -= self._unsent_receipt_bytes
        self._unsent = self._unsent_receipt_bytes = 0
        self.congested = False

    def _beat(self) -> None:
        if not (self._unsent or self._greeting):
            self.write(b"\n")


def _size_of(receipts: list[str]) -> int:
    return len("".join(receipts)) + _RECEIPT_SIZE * len(receipts)


def _in_turns(runs: list[list[bytes]]) -> list[bytes]:
    frames: list[bytes] = []
    for turn in itertools.count():
        if not (runs := [run for run in runs if len(run) > turn]):
            break
        frames += [run[turn] for run in runs]
    return frames
