"""All the queues that this node consumes."""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import Callable

from broker.delivery.feed import Feed
from broker.delivery.rota import Tap
from broker.model.destination import Destination, Kind, stream_and_group
from broker.store.batch import Step

# What the claims of one batch may move between them.
_MOST_MESSAGES, _MOST_BYTES, _MOST_QUEUES = 4000, 4 * 2**20, 400
_POLL_PERIOD, _POLLED_AT_ONCE = 1, 200


class Feeds:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._feeds: OrderedDict[Destination, Feed] = OrderedDict()  # longest unpolled first
        self._scheduled: OrderedDict[Feed, None] = OrderedDict()
        self._groups: dict[Destination, set[Destination]] = {}  # those with feeds, by stream
        self._in_flight: list[Feed] = []

    def add(self, queue: Destination, tap: Tap) -> None:
        if queue not in self._feeds:
            self._feeds[queue] = Feed(queue, self._schedule)
            if queue.kind is Kind.GROUP:
                self._groups.setdefault(stream_and_group(queue)[0], set()).add(queue)
        self._feeds[queue].add(tap)

    def remove(self, queue: Destination, tap: Tap) -> None:
        if feed := self._feeds.get(queue):
            feed.remove(tap)
            if not feed.rota.taps:
                del self._feeds[queue]
                self._scheduled.pop(feed, None)
                if queue.kind is Kind.GROUP:
                    stream = stream_and_group(queue)[0]
                    self._groups[stream].remove(queue)
                    if not self._groups[stream]:
                        del self._groups[stream]

    def clear(self) -> None:
        for queue, feed in list(self._feeds.items()):
            for tap in list(feed.rota.taps):
                self.remove(queue, tap)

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

    def _schedule(self, feed: Feed) -> None:
        if feed.rota.taps:
            self._scheduled[feed] = None
            self._wake()

    def claims(self, fed: set[Destination]) -> list[Step]:
        for queue in fed:
            self.stir(queue)
        count = min(len(self._scheduled), _MOST_QUEUES)
        feeds = [self._scheduled.popitem(last=False)[0] for _ in range(count)]
        if self._scheduled:
            self._wake()
        self._in_flight = feeds
        return [step for feed in feeds for step in feed.steps(_MOST_MESSAGES // count, _MOST_BYTES // count)]

    def abandon_batch(self) -> None:
        for feed in self._in_flight:
            feed.abandon_batch()

    async def poll(self) -> None:
        """Notices from Redis can be missed or forbidden, so each queue is also looked at now and then."""
        while True:
            await asyncio.sleep(_POLL_PERIOD)
            for queue in list(itertools.islice(self._feeds, _POLLED_AT_ONCE)):
                self._feeds.move_to_end(queue)
                self.stir(queue)
