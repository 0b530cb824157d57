"""All the queues that this node consumes."""

import itertools
from collections import OrderedDict, defaultdict, deque

from broker.delivery.consumer.connection import report_crash
from broker.delivery.consumer.subscription import Consumer
from broker.delivery.queues.dispatcher import Arrival, QueueDispatcher
from broker.model.destination import Destination, Kind, stream_and_group
from broker.store import Store

_POLLED_AT_ONCE = 200


class Dispatchers:
    """Keeps a dispatcher for each queue that has a consumer on this node."""

    def __init__(self, store: Store) -> None:
        self.of: OrderedDict[Destination, QueueDispatcher] = OrderedDict()  # The next to be polled is first.
        self._store = store
        self.arrivals: deque[Arrival] = deque()
        self._groups = defaultdict[Destination, set[Destination]](set)  # These are consumed here.

    def add(self, consumer: Consumer) -> None:
        if (queue := consumer.pending.queue) not in self.of:
            loop = self._store.loop_for(queue)
            self.of[queue] = loop.claimants[queue] = QueueDispatcher(
                queue, loop, self.arrivals, self._store.tracer
            )
            if queue.kind is Kind.GROUP:
                self._groups[stream_and_group(queue)[0]].add(queue)
        self.of[queue].add(consumer)

    def remove(self, consumer: Consumer) -> None:
        if not (dispatcher := self.of.get(queue := consumer.pending.queue)):
            return
        dispatcher.remove(consumer)
        if not dispatcher.consumers:
            del self.of[queue], dispatcher.loop.claimants[queue]
            if queue.kind is Kind.GROUP:
                self._groups[stream := stream_and_group(queue)[0]].remove(queue)
                if not self._groups[stream]:
                    del self._groups[stream]

    def remove_outdated(self) -> None:
        """Removes the consumers whose pending lists belong to a lease that has ended."""
        for dispatcher in list(self.of.values()):
            for consumer in [
                each for each in dispatcher.consumers if each.pending.lease != dispatcher.loop.lease.id
            ]:
                self.remove(consumer)

    def is_claiming(self, queue: Destination) -> bool:
        return queue in self.of and bool(self.of[queue].takers)

    def wake(self, queue: Destination) -> None:
        """Wakes a queue's dispatcher, or for a stream those of its groups."""
        for each in self._groups.get(queue) or (queue,):
            if dispatcher := self.of.get(each):
                dispatcher.wake()

    def notice(self, queue: Destination) -> None:
        if dispatcher := self.of.get(queue):
            dispatcher.notice()
        else:
            self.wake(queue)

    def wake_all(self) -> None:
        for dispatcher in self.of.values():
            dispatcher.wake()

    def unload(self) -> None:
        """Hands what has been claimed to its consumers."""
        while self.arrivals:
            consumer, pending, first, items, size = self.arrivals.popleft()
            try:
                consumer.receive(consumer.subscription, pending, first, items, size)
            except Exception:
                report_crash(consumer.fail)

    async def poll(self) -> None:
        """Wakes the next few queues. Notices from Redis can be missed or forbidden, so each gets a turn."""
        for queue in list(itertools.islice(self.of, _POLLED_AT_ONCE)):
            self.of.move_to_end(queue)
            self.of[queue].wake()
