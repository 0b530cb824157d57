"""All the queues that this node consumes."""

import asyncio
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable

from broker.delivery.feed import Feed
from broker.delivery.rota import Tap
from broker.model.destination import Destination, Kind, stream_and_group
from broker.store.batch import Step
from broker.store.store import Store

# What the claims of one batch may move between them.
_MOST_MESSAGES, _MOST_BYTES, _MOST_QUEUES = 4000, 4 * 2**20, 400
_POLL_PERIOD, _POLLED_AT_ONCE = 1, 200


class _Slot:
    """The feeds of one slot, whose claims share its batches."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.feeds: set[Feed] = set()
        self.scheduled: OrderedDict[Feed, None] = OrderedDict()
        self.in_flight: list[Feed] = []
        self.is_gathering = False  # a batch is being made, so there is no need to ask for one
        self.wake = wake

    def schedule(self, feed: Feed) -> None:
        if feed.rota.taps:
            self.scheduled[feed] = None
            if not self.is_gathering:
                self.wake()


class Feeds:
    def __init__(self, store: Store) -> None:
        self.arrivals: deque[Callable[[], None]] = deque()  # each unloads what a claim brought a tap
        self._slot_of = store.keys.slot_of
        self._commits = store.commits
        self._feeds: OrderedDict[Destination, Feed] = OrderedDict()  # longest unpolled first
        self._by_slot: dict[int, _Slot] = {}
        self._groups: dict[Destination, set[Destination]] = {}  # those with feeds, by stream

    def add(self, queue: Destination, tap: Tap) -> None:
        if queue not in self._feeds:
            if (slot := self._slot_of(queue)) not in self._by_slot:
                self._by_slot[slot] = _Slot(self._commits.loop_at(slot).wake)
            self._feeds[queue] = Feed(queue, self._by_slot[slot].schedule)
            self._by_slot[slot].feeds.add(self._feeds[queue])
            if queue.kind is Kind.GROUP:
                self._groups.setdefault(stream_and_group(queue)[0], set()).add(queue)
        self._feeds[queue].add(tap)

    def remove(self, queue: Destination, tap: Tap) -> None:
        if feed := self._feeds.get(queue):
            feed.remove(tap)
            if not feed.rota.taps:
                self._drop(feed)

    def _drop(self, feed: Feed) -> None:
        queue, slot = feed.queue, self._slot_of(feed.queue)
        del self._feeds[queue]
        self._by_slot[slot].feeds.remove(feed)
        self._by_slot[slot].scheduled.pop(feed, None)
        if not self._by_slot[slot].feeds:
            del self._by_slot[slot]
        if queue.kind is Kind.GROUP:
            stream = stream_and_group(queue)[0]
            self._groups[stream].remove(queue)
            if not self._groups[stream]:
                del self._groups[stream]

    def is_claiming(self, queue: Destination) -> bool:
        return queue in self._feeds and self._feeds[queue].is_claiming

    def stir(self, queue: Destination) -> None:
        if feed := self._feeds.get(queue):
            feed.stir()
        for group in self._groups.get(queue, ()):
            self._feeds[group].stir()

    def notice(self, queue: Destination) -> None:
        if feed := self._feeds.get(queue):
            feed.notice()
        else:
            self.stir(queue)

    def stir_all(self) -> None:
        for feed in self._feeds.values():
            feed.stir()

    def claims(self, slot: int, fed: set[Destination]) -> list[Step]:
        if not (here := self._by_slot.get(slot)):
            return []
        here.is_gathering = True
        for queue in fed:
            self.stir(queue)
        here.is_gathering = False
        count = min(len(here.scheduled), _MOST_QUEUES)
        feeds = here.in_flight = [here.scheduled.popitem(last=False)[0] for _ in range(count)]
        if here.scheduled:
            here.wake()
        return [step for feed in feeds for step in feed.steps(_MOST_MESSAGES // count, _MOST_BYTES // count)]

    def unload(self) -> None:
        while self.arrivals:
            self.arrivals.popleft()()

    def reconnected(self, slot: int, *, lease_changed: bool) -> None:
        """The slot's batch in flight will have no results. Under a new lease, its taps are void too."""
        if not (here := self._by_slot.get(slot)):
            return
        for feed in here.in_flight:
            feed.abandon_batch()
        for feed in list(here.feeds):
            feed.stir()
            for tap in list(feed.rota.taps) if lease_changed else ():
                self.remove(feed.queue, tap)

    async def poll(self) -> None:
        """Notices from Redis can be missed or forbidden, so each queue is also looked at now and then."""
        while True:
            await asyncio.sleep(_POLL_PERIOD)
            for queue in list(itertools.islice(self._feeds, _POLLED_AT_ONCE)):
                self._feeds.move_to_end(queue)
                self.stir(queue)
