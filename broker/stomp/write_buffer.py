"""Holds what waits to be written to one connection: replies to its frames, and messages."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Protocol

from broker.delivery.consumer.connection import Outflow
from broker.stomp.heartbeat import Watchdog
from frames import Frame, Version, encode, escape_value

# A connection is congested while more than this many bytes of its output have not reached the kernel.
_CONGESTED_AT = 2**20
_RECEIPT = b"RECEIPT\nreceipt-id:%b\n\n\0"

# A reply answers one frame, or a run of repeated frames. Its four items are the number of the last frame;
# each frame's receipt id, or None; the frames to write once Redis has done their work; and the size of those.
_Reply = tuple[int, Sequence[bytes | None], list[bytes], int]


class Wire(Protocol):
    """A transport, as a session sees it."""

    peer: str

    def common_name(self) -> str:
        """Returns the name in the client's certificate, or "" if it has shown none."""

    def send(self, frames: list[bytes]) -> bool:
        """Writes frames, and returns whether the kernel has them already.

        If it does not, the transport calls `Session.drained` once it has.
        """

    def try_to_send(self, frames: list[bytes]) -> bool:
        """Writes frames only if the kernel has room for them all. Returns whether it has taken them."""

    def set_reading(self, reading: bool) -> None: ...

    def finish(self) -> None:
        """Closes the connection after what has been sent."""

    def abort(self) -> None:
        """Closes the connection at once."""


class WriteBuffer:
    """Gathers a connection's output, so that each `flush` is one write to the socket.

    A reply is added when its frame is read, and is held back until Redis has done that frame's work. The
    buffer also sends the broker's heart-beats, since it knows when nothing else has been written.
    """

    def __init__(self, wire: Wire, outflow: Outflow, flush_soon: Callable[[], None]) -> None:
        self.version = Version.V1_0
        self.heartbeat = Watchdog(self._beat)
        self.replies: list[_Reply] = []
        self.messages: dict[object, list[bytes]] = {}  # Each subscription has its own list of frames.
        # These count bytes that the kernel does not have yet.
        self.message_bytes = self.reply_bytes = 0
        # This is how much of `reply_bytes` has been given to the transport.
        self._sent_reply_bytes = 0
        # These are further headers for receipts, by frame number.
        self._notes: dict[int, dict[str, str]] = {}
        self._wire = wire
        self._outflow = outflow
        self._flush_soon = flush_soon

    def add_receipt(self, frame: int, receipt: str) -> None:
        self._add_reply(frame, receipt, _RECEIPT % escape_value(receipt, self.version).encode())

    def add_receipts(self, frame: int, receipts: Sequence[bytes | None]) -> None:
        """Adds the receipts for a run of frames, of which `frame` is the first.

        Their ids must need no escaping. A frame that asks for no receipt has None.
        """
        frames, size = [], 0
        for receipt in receipts:
            if receipt:
                frames.append(written := _RECEIPT % receipt)
                size += len(written)
        if frames:
            self.replies.append((frame + len(receipts) - 1, receipts, frames, size))
            self.reply_bytes += size

    def greet(self, frame: int, connected: bytes) -> None:
        """Adds CONNECTED as the reply to the frame with this number."""
        self._add_reply(frame, None, connected)

    def _add_reply(self, frame: int, receipt: str | None, written: bytes) -> None:
        self.replies.append((frame, [None if receipt is None else receipt.encode()], [written], len(written)))
        self.reply_bytes += len(written)

    def annotate(self, frame: int, headers: dict[str, str]) -> None:
        """Adds headers to the RECEIPT of the frame with this number, if it is to get one."""
        if self.replies:
            note = self._notes.setdefault(frame, {})
            note.update(headers)
            if "duplicate" in note:  # No message has the id that a repeat was given.
                note.pop("message-id", None)

    def withhold_replies(self, frame: int) -> str | None:
        """Drops the replies from this frame on. Returns the frame's own receipt id, if it has one."""
        own = None
        while self.replies and self.replies[-1][0] >= frame:
            last, receipts, _, size = self.replies.pop()
            self.reply_bytes -= size
            if (first := last + 1 - len(receipts)) <= frame:
                own = receipts[frame - first]
                self.add_receipts(first, receipts[: frame - first])
        return None if own is None else own.decode()

    def add_messages(self, subscription: object, frames: list[bytes]) -> None:
        self.messages.setdefault(subscription, []).extend(frames)
        self.message_bytes += sum(map(len, frames))
        self._outflow.congested = self.message_bytes + self._sent_reply_bytes > _CONGESTED_AT
        self._flush_soon()

    def flush(self, first_unfinished: float) -> bool:
        """Writes the replies that are due, and then messages, taking turns among the subscriptions.

        A reply is due if its frames come before `first_unfinished`. Returns whether something was written and
        the kernel took it all.
        """
        frames: list[bytes] = []
        if self.replies:
            count = 0
            for number, receipts, due, size in self.replies:
                if number >= first_unfinished:
                    break
                count += 1
                self._sent_reply_bytes += size
                frames += self._annotated(number, receipts, due) if self._notes else due
            del self.replies[:count]
        if self._notes:
            self._forget_notes()
        if len(self.messages) == 1:
            frames += self.messages.popitem()[1]
        elif self.messages:
            frames += _in_turns([*self.messages.values()])
            self.messages = {}
        if not frames:
            return False
        self.heartbeat.active = True
        if is_drained := self._wire.send(frames):
            self.reply_bytes -= self._sent_reply_bytes
            self.message_bytes = self._sent_reply_bytes = 0
        return is_drained

    def _forget_notes(self) -> None:
        """Keeps only the notes from the first frame on whose reply has yet to be written."""
        first = self.replies[0][0] + 1 - len(self.replies[0][1]) if self.replies else math.inf
        self._notes = {number: note for number, note in self._notes.items() if number >= first}

    def _annotated(self, last: int, receipts: Sequence[bytes | None], frames: list[bytes]) -> list[bytes]:
        """Returns a reply's frames, with the headers that have been added to any of its receipts."""
        numbers = [
            number for number, each in enumerate(receipts, last + 1 - len(receipts)) if each is not None
        ]
        frames = [*frames]
        for index, (number, receipt) in enumerate(
            zip(numbers, (each for each in receipts if each is not None))
        ):
            if note := self._notes.get(number):
                frames[index] = encode(
                    Frame("RECEIPT", {"receipt-id": receipt.decode(), **note}), self.version
                )
        return frames

    def try_to_write(self, frames: list[bytes]) -> bool:
        """Gives messages to the kernel now, unless other output waits. Returns whether it has taken them."""
        if self.message_bytes or self.reply_bytes or not self._wire.try_to_send(frames):
            return False
        self.heartbeat.active = True
        return True

    def write(self, frame: bytes) -> None:
        """Writes a heart-beat or an ERROR at once, ahead of whatever waits here."""
        self.heartbeat.active = True
        if not self._wire.send([frame]):
            self.message_bytes += len(frame)

    def drained(self) -> None:
        """Notes that the kernel has taken all that was given to the transport."""
        self.reply_bytes -= self._sent_reply_bytes
        self.message_bytes = self._sent_reply_bytes = 0

    def _beat(self) -> None:
        """Writes a heart-beat, unless other output is on its way or CONNECTED has yet to go."""
        is_ungreeted = any(frames[0].startswith(b"CONNECTED") for _, _, frames, _ in self.replies[:1])
        if not (self.message_bytes or self._sent_reply_bytes or is_ungreeted):
            self.write(b"\n")


def _in_turns(runs: list[list[bytes]]) -> list[bytes]:
    """Interleaves the lists: the first frame of each, then the second of each, and so on."""
    frames: list[bytes] = []
    for turn in itertools.count():
        if not (runs := [run for run in runs if len(run) > turn]):
            break
        frames += [run[turn] for run in runs]
    return frames
