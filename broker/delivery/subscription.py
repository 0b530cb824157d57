"""One subscription's credit, and the deliveries that it has not settled."""

import asyncio
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable
from operator import attrgetter

from broker.delivery.options import AckMode, SubscriptionOptions
from broker.delivery.outlet import Outlet, Sink
from broker.store.envelope import Envelope
from broker.store.pending import Entry

# In `auto` mode the socket sets the pace, and this much may be on its way to it.
_AUTO_WINDOW, _AUTO_WINDOW_SIZE = 2000, 2**20
_numbers = itertools.count(1)


class Delivery(Entry):
    """One message on its way to, or held by, one subscription. The body is not kept."""

    __slots__ = ("deadline", "message_id", "nacks", "number", "size", "subscription", "token")

    def __init__(
        self, subscription: "Subscription", number: int, token: str, envelope: Envelope, stored: bool
    ) -> None:
        self.stored = stored
        self.subscription = subscription
        self.number = number  # rises through a connection's deliveries
        self.token = token
        self.message_id = envelope.id
        self.nacks = envelope.nacks
        self.size = len(envelope.item)
        self.deadline = math.inf  # for its ACK, by the event loop's clock


class Subscription:
    def __init__(self, options: SubscriptionOptions, sink: Sink, outlet: Outlet, prefetch_size: int) -> None:
        self.options = options
        self.number = next(_numbers)
        self.sink = sink
        # A durable subscription's selector has been applied by the time messages are in its queue.
        self.selector = None if options.durable else options.selector
        self.on_stop: list[Callable[[], None]] = []
        self.timeouts = 0  # since it last answered; they count as load, so that others are served first
        self.next_check = math.inf  # for deliveries that are past their deadline
        self.ack_timer: asyncio.TimerHandle | None = None
        self.reserved = 0  # credit that claims in flight may use
        self._arriving = 0  # claimed, and not yet unpacked
        self.auto = options.ack is AckMode.AUTO
        self.cumulative = options.ack is AckMode.CUMULATIVE
        self.active = True  # it wants more messages
        self.keeps_held = True  # what it holds may still be acknowledged
        self.unacked: OrderedDict[str, Delivery] = OrderedDict()  # by token; in `auto` mode, unwritten
        self.in_transactions = 0  # deliveries whose ACK or NACK awaits a COMMIT; they use no credit
        self.last_refused = 0  # the number of the newest delivery that a cumulative NACK has covered
        self.unwanted: list[Delivery] = []  # to go back to their queue, now that it has stopped
        self.starved: dict[object, Callable[[], None]] = {}  # each is called once, when credit returns
        self._outlet = outlet
        self._window = _AUTO_WINDOW if self.auto else options.prefetch
        self.credit_size = min(_AUTO_WINDOW_SIZE, prefetch_size) if self.auto else prefetch_size

    @property
    def credit(self) -> int:
        """How many more messages it can take. They may pass `credit_size` bytes by one message."""
        room = self._window - len(self.unacked) - self.reserved - self._arriving
        return room if room > 0 and self.credit_size > 0 and self.active and not self._outlet.congested else 0

    @property
    def load(self) -> int:
        return len(self.unacked) + self._arriving + self.timeouts

    @property
    def is_spent(self) -> bool:
        return not (self.active or self.unacked or self.in_transactions)

    def stop(self) -> None:
        self.active = False
        actions, self.on_stop = self.on_stop, []
        for action in actions:
            action()

    def stop_clock(self) -> None:
        if self.ack_timer:
            self.ack_timer.cancel()

    def expect(self, count: int, size: int) -> None:
        self._arriving += count
        self.credit_size -= size

    def hold(self, deliveries: list[Delivery]) -> None:
        unacked = self.unacked
        for delivery in deliveries:
            unacked[delivery.token] = delivery
            self.credit_size -= delivery.size

    def let_go(self, delivery: Delivery) -> None:
        del self.unacked[delivery.token]
        self.credit_size += delivery.size
        if self.starved:
            self.wake()

    def let_go_of(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            del self.unacked[delivery.token]
            self.credit_size += delivery.size
        self.wake()

    def let_go_of_all(self) -> list[Delivery]:
        deliveries = list(self.unacked.values())
        self.unacked.clear()
        self.credit_size += sum(map(attrgetter("size"), deliveries))
        self.wake()
        return deliveries

    def held_up_to(self, last: Delivery) -> list[Delivery]:
        earlier = []
        for delivery in self.unacked.values():
            if delivery.number > last.number:
                break
            earlier.append(delivery)
        return earlier

    def restore_order(self) -> None:
        self.unacked = OrderedDict(sorted(self.unacked.items(), key=lambda item: item[1].number))

    def wake(self) -> None:
        if self.starved and self.credit:
            starved, self.starved = self.starved, {}
            for resume in starved.values():
                resume()

    async def wait_for_credit(self) -> None:
        """Or until it stops."""
        while self.active and not self.credit:
            resumed = asyncio.Event()
            self.starved[resumed] = resumed.set
            self.on_stop.append(resumed.set)
            await resumed.wait()
            if self.active:
                self.on_stop.remove(resumed.set)
