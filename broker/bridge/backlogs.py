"""Moves one queue's or durable subscription's messages."""

import contextlib
import threading
import time
from collections.abc import Iterator
from enum import Enum, auto
from typing import Protocol

from broker.bridge.bodies import AS_JSON, convert, is_in_doubt, reason_to_leave, with_body_of
from broker.bridge.errors import ConnectionLost, MoveError
from broker.bridge.keys import Keys, keys_for
from broker.bridge.lines import Line, Rules, line_of
from broker.bridge.link import Link
from broker.bridge.source import BATCH, Backlog, Peer, Product
from broker.bridge.targets import Target
from frames import Frame

_BATCH_SIZE = 2**22  # bytes of bodies
# A silence of _PAUSE seconds ends a batch, and a drain that waits looks at `stop` every _STOP_CHECK seconds.
_PAUSE, _STOP_CHECK = 0.01, 0.2
_LONGEST_GATHERING = 0.05  # After so many seconds a batch takes only what has come already.
_MORE_CHANCES = 3  # A source gets this many more idle times to deliver what a browse shows that it has.


class Overseer(Protocol):
    """Hears how one drain is doing, and decides what it does when the target fails."""

    def note_moved(self, lines: list[Line]) -> None: ...

    def note_left(self, message_id: str, reason: str) -> None:
        """Notes that a message stays at the source."""

    def note_stuck(self, reason: str) -> None:
        """Notes that the drain is ending, though the source has more."""

    def note_silence(self) -> None:
        """Notes that the source has been silent for the idle time, and is about to be browsed."""

    def note_caught_up(self, as_of: float) -> None:
        """Notes that the target has all that the source had handed out at this monotonic time."""

    def wait_for_target(self, failure: MoveError) -> None:
        """Returns when the target is to be tried again, or else raises a MoveError, which ends the drain."""


class _Conversion(Enum):
    """Says how a drain gets the bodies that the source may have left out. See bodies.py."""

    BY_BROWSING = auto()  # They are fetched on the side, which works only for a queue.
    NOT_YET = auto()  # None has been in doubt, so the subscription does not ask for conversions.
    AS_DELIVERED = auto()  # What the subscription is given is all that can be had.
    FAILED = auto()  # The source drops a subscription that asks for conversions.


class Drain:
    """Moves one backlog in batches, each of which is acknowledged at the source once the target has it.

    It ends when `stop` is set, or with an `idle` time once the source has been silent for so many seconds.
    """

    def __init__(
        self,
        source: Peer,
        backlog: Backlog,
        rules: Rules,
        target: Target,
        overseer: Overseer,
        idle: float | None,
        stop: threading.Event,
    ) -> None:
        self._source = source
        self._backlog = backlog
        self._rules = rules
        self._target = target
        self._overseer = overseer
        self._idle = idle
        self._stop = stop
        self._left: set[str] = set()  # We hold the messages with these ids, and never acknowledge them.

    def run(self) -> None:
        with contextlib.closing(self._target):
            self._run()

    def _run(self) -> None:
        if self._source.product is not Product.ACTIVEMQ:
            self._consume(_Conversion.AS_DELIVERED)
        elif not self._backlog.durable:
            self._consume(_Conversion.BY_BROWSING)
        elif not self._consume(_Conversion.NOT_YET):
            # A subscription cannot be browsed, so it has to ask for conversions itself. That overwrites every
            # message's `transformation` header, which is why it waits until a message needs it.
            try:
                self._consume(_Conversion.AS_DELIVERED, {"transformation": AS_JSON})
            except ConnectionLost:
                self._consume(_Conversion.FAILED)

    def _consume(self, conversion: _Conversion, terms: dict[str, str] | None = None) -> bool:
        """Subscribes to the backlog and moves its messages, and returns True when the work is over.

        It returns False early if it meets a message that needs a subscription which asks for conversions.
        """
        source, backlog = self._source, self._backlog
        with source.lock(backlog.own_name, backlog.durable.client_id if backlog.durable else "") as link:
            keys = keys_for(link, backlog, source.product)
            link.subscribe({"id": "backlog", **source.subscription(backlog), **(terms or {})})
            while first := self._wait(link, keys):
                batch, is_all = _gather(link, first)
                gathered = time.monotonic()
                if conversion is _Conversion.NOT_YET and self._in_doubt(batch):
                    return False
                if whole := self._with_bodies(link, batch, conversion):
                    self._move(link, whole, keys)
                if is_all:
                    self._overseer.note_caught_up(gathered)
            keys.finish()
        return True

    def _in_doubt(self, batch: list[Frame]) -> dict[str, Frame]:
        """Returns the messages whose bodies the source may have left out, by id."""
        return {each.headers["message-id"]: each for each in batch if is_in_doubt(each, self._source.product)}

    def _with_bodies(self, link: Link, batch: list[Frame], conversion: _Conversion) -> list[Frame]:
        """Returns the messages whose bodies have come. The source takes back the others when we leave."""
        if not (doubtful := self._in_doubt(batch)):
            return batch
        if conversion is _Conversion.BY_BROWSING:
            conversions = convert(link, list(doubtful), self._browse_as_json)
        else:
            conversions = doubtful if conversion is _Conversion.AS_DELIVERED else {}
        whole, product = [], self._source.product
        for frame in batch:
            message_id = frame.headers["message-id"]
            converted = conversions.get(message_id)
            if not is_in_doubt(frame, product):
                whole.append(frame)
            elif reason := reason_to_leave(converted, message_id, product, take_empty=self._rules.take_empty):
                self._left.add(message_id)
                self._overseer.note_left(product.lasting_id(frame), reason)
            else:
                whole.append(with_body_of(conversions[message_id], frame))
        return whole

    def _browse_as_json(self, link: Link, ids: str) -> Iterator[tuple[str, Frame]]:
        terms = {"selector": f"JMSMessageID IN ({ids})", "transformation": AS_JSON}
        for frame in link.browse(self._backlog.destination, terms):
            yield frame.headers["message-id"], frame

    def _wait(self, link: Link, keys: Keys) -> Frame | None:
        """Waits for the next message and returns it, or None if the work is over."""
        since, chances = time.monotonic(), _MORE_CHANCES
        while not self._stop.is_set():
            if frame := link.take("backlog", _STOP_CHECK):
                return frame
            keys.keep_alive()
            try:
                self._target.keep_alive()
            except MoveError as failure:
                self._overseer.wait_for_target(failure)
                continue
            self._overseer.note_caught_up(time.monotonic())
            if self._idle is not None and time.monotonic() > since + self._idle:
                if not self._is_seen_to_have_more():
                    break
                if not chances:
                    reason = "another consumer holds messages, or the queue is paused"
                    if self._left:
                        reason += ", or too many messages that stay are ahead"
                    self._overseer.note_stuck(reason)
                    break
                since, chances = time.monotonic(), chances - 1
        return None

    def _is_seen_to_have_more(self) -> bool:
        """Returns whether a browse shows messages other than those that we have chosen to leave."""
        if self._backlog.durable or not self._source.product.can_browse:
            return False
        self._overseer.note_silence()
        with Link(self._source.address) as link:
            shown = link.browse(self._backlog.destination)
            return any(frame.headers["message-id"] not in self._left for frame in shown)

    def _move(self, link: Link, batch: list[Frame], keys: Keys) -> None:
        """Stores a batch at the target, and acknowledges at the source as many as the target confirms.

        It holds the rest while it waits for the target, since some sources dead-letter what often returns.
        """
        lines = [
            line_of(frame, self._source.product, self._rules) | {"key": key}
            for frame, key in zip(batch, keys.give(batch), strict=True)
        ]
        while batch:
            confirmed, failure = 0, None
            try:
                for count in self._target.store(self._backlog.target, lines):
                    confirmed = count
            except MoveError as error:
                failure = error
            if confirmed:
                keys.acknowledge(batch[:confirmed])
                self._overseer.note_moved(lines[:confirmed])
                batch, lines = batch[confirmed:], lines[confirmed:]
            if failure:
                keys.keep_alive()
                self._overseer.wait_for_target(failure)
                link.keep_alive()


def _gather(link: Link, first: Frame) -> tuple[list[Frame], bool]:
    """Returns the batch that begins with this message, and whether it has all that has come."""
    batch, size, deadline = [first], len(first.body), time.monotonic() + _LONGEST_GATHERING
    while len(batch) < BATCH and size < _BATCH_SIZE:
        if not (frame := link.take("backlog", _PAUSE if time.monotonic() < deadline else 0)):
            return batch, True
        batch.append(frame)
        size += len(frame.body)
    return batch, False
