"""Puts a node's paging together: the page store, and all that writes to it, reads it or clears it."""

from collections.abc import Awaitable, Callable

from broker.model.destination import Destination
from broker.store.client.shard import Shard
from broker.store.cluster.slots import Slots
from broker.store.events.peers import Peers
from broker.store.paging.bodies import Bodies
from broker.store.paging.collector import Collector
from broker.store.paging.evictor import Evictor
from broker.store.paging.loader import Loader
from broker.store.paging.pages import Pages
from broker.store.paging.stores import open_page_store
from broker.store.paging.token import Token


class Pager:
    """Owns everything that pages at one node, and passes it the news of Redis's memory and leases."""

    def __init__(self, slots: Slots, peers: Peers) -> None:
        self._slots = slots
        self._state = slots.state
        self._evictors: dict[Shard, Evictor] = {}
        self._pages = Pages(open_page_store(slots.state.settings), slots)
        self.loader = Loader(slots, self._pages, self._evictor_of)
        self.token = Token(slots, self._pages)
        self.collector = Collector(slots, self._pages, self.token)
        self.bodies = slots.state.bodies = Bodies(slots, self._pages, self.token, peers)

    async def start(self) -> None:
        await self._pages.open()
        if self._pages.store:
            self._slots.spawn(self._pages.mend_forever())
            self._slots.spawn(self.token.keep_forever())
            self.collector.surveying.run_soon()

    async def stop(self) -> None:
        await self._pages.stop_writing_bundles()
        await self.token.leave()

    def _evictor_at(self, shard: Shard) -> Evictor:
        if shard not in self._evictors:
            self._evictors[shard] = Evictor(shard, self._slots, self._pages, self.token)
        return self._evictors[shard]

    def _evictor_of(self, queue: Destination) -> Evictor:
        return self._evictor_at(self._state.server.shard_of(self._state.keys.slot_of(queue)))

    def note_memory(self, shard: Shard, used: int, limit: int) -> None:
        """Tells the shard's evictor how full it is, and the commit script whether pages can be written."""
        # Producers are throttled only while pages can be written, since otherwise waiting would not help.
        self._state.script_settings["is_paging"] = self._pages.is_writable
        self._evictor_at(shard).note_memory(used, limit)

    def note_new_lease(self) -> None:
        """Checks the page store again after a new lease, since Redis may have lost its data."""
        if self._pages.store:
            self._slots.spawn(self._pages.check_identity())
            self.collector.search_soon()

    def throttle(self, queue: Destination) -> Callable[[], Awaitable[object]]:
        """Returns a function with which the queue's producers wait until paging has made room in Redis."""
        evictor = self._evictor_of(queue)
        evictor.consider(queue)

        async def wait() -> None:
            await evictor.wait_for_room()
            self._state.throttled.pop(queue, None)

        return self._state.throttled.setdefault(queue, wait)
