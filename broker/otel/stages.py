"""Works out from a node's events when each message waited, and when it was handled."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from broker.model import envelope
from broker.model.destination import Destination
from broker.model.events import ENDINGS, EVERYWHERE, Event, What, Who

_RETURNS = frozenset({What.NACKED, What.TIMED_OUT, What.REQUEUED})
# No other kind of event bears on a stage.
NEEDED = ENDINGS | _RETURNS | {What.DELIVERED, What.WITHHELD, What.UNRECORDED}

_Key = tuple[Destination, bytes]  # a destination, and the id of a message in it


class Delivery(NamedTuple):
    time: int  # µs since 1970
    who: Who | None
    number: int  # This counts the message's deliveries from 1.


class Stage(NamedTuple):
    """One wait of a message at a destination, and the handling that followed if it was delivered."""

    destination: Destination
    message: envelope.Envelope  # It lacks its body.
    returned: int | None  # This is when a consumer gave it back, if this node saw that.
    delivery: Delivery | None
    ended: int  # µs since 1970
    outcome: What


class Stages:
    """Pairs each delivery with its answer, and remembers at most `most` messages in each of its tables.

    A stage is told only once it has ended, since until then a `withheld` event may take its delivery back.
    """

    def __init__(self, most: int = 200_000) -> None:
        self.forgotten = 0  # This counts the deliveries whose answers it could not wait for.
        self._most = most
        self._held: dict[Destination, OrderedDict[bytes, Delivery]] = {}  # No inner table is empty.
        self._held_count = 0
        # This has the time at which each message was given back, and the number of that delivery.
        self._returned = OrderedDict[_Key, tuple[int, int]]()

    def ended_by(self, event: Event) -> Iterator[Stage]:
        """Takes the next event, and yields the stages that it ends."""
        if event.what is What.UNRECORDED:
            for destination in [*self._held] if event.destination == EVERYWHERE else [event.destination]:
                self._forget(destination)
        for message in map(envelope.unpack, event.heads):
            key = event.destination, message.id
            if event.what is What.WITHHELD:
                self._take(*key)
            elif event.what is not What.DELIVERED:
                yield from self._end(key, message, event)
            elif event.destination.kind.is_topic:  # Nobody answers for a plain topic's message.
                delivery = Delivery(event.time, event.details.get("who"), 1)
                yield Stage(event.destination, message, None, delivery, event.time, event.what)
            else:
                self._hold(*key, Delivery(event.time, event.details.get("who"), message.deliveries + 1))

    def _hold(self, destination: Destination, message_id: bytes, delivery: Delivery) -> None:
        if self._take(destination, message_id):  # In a raw queue, equal bodies have one id.
            self.forgotten += 1
        held = self._held.setdefault(destination, OrderedDict())
        held[message_id] = delivery
        self._held_count += 1
        if self._held_count > self._most:
            self._take(destination, next(iter(held)))
            self.forgotten += 1

    def _take(self, destination: Destination, message_id: bytes) -> Delivery | None:
        if not (held := self._held.get(destination)) or not (delivery := held.pop(message_id, None)):
            return None
        self._held_count -= 1
        if not held:
            del self._held[destination]
        return delivery

    def _end(self, key: _Key, message: envelope.Envelope, event: Event) -> Iterator[Stage]:
        delivery = self._take(*key)
        if not delivery and (event.what in _RETURNS or event.what is What.ACKNOWLEDGED):
            return  # Its delivery was not recorded, or was made by a node that has died.
        returned, number = self._returned.pop(key, (None, 0))
        if not delivery and returned == event.time:
            return  # The answer that gave it back has also ended it, so it has not waited again.
        if number < (delivery.number - 1 if delivery else message.deliveries):
            returned = None  # Another node has delivered it since.
        if delivery and event.what in _RETURNS:
            self._returned[key] = event.time, delivery.number
            if len(self._returned) > self._most:
                self._returned.popitem(last=False)
        yield Stage(event.destination, message, returned, delivery, event.time, event.what)

    def _forget(self, destination: Destination) -> None:
        """Forgets a destination's deliveries, since after a gap an answer might belong to a later one."""
        count = len(self._held.pop(destination, ()))
        self._held_count -= count
        self.forgotten += count
