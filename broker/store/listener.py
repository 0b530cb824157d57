"""Everything that Redis tells a node unasked, on one connection to each shard for all queues and topics."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import structlog
from redis.exceptions import ResponseError

from broker.model.destination import Destination
from broker.store.common import Common
from broker.store.keys import queue_of
from broker.store.lease import Lease
from broker.store.link import REDIS_TROUBLE, Link
from broker.store.shard import Shard

log = structlog.get_logger()

_INVALIDATIONS = "__redis__:invalidate"
_RETRY, _SHARD_CHECK = 0.1, 0.5  # seconds


class Listener:
    def __init__(self, common: Common, lease: Lease) -> None:
        self.ready = asyncio.Event()  # the node's channels are heard
        self.is_tracking = False  # if not, pushes by others have to be polled for
        # What to call: when a queue's list changes, when notices may have been missed, and by channel.
        self.on_touched: Callable[[Destination], None]
        self.on_gap: Callable[[], None]
        self.on_topics: Callable[[bytes], None]
        self.on_peers: Callable[[bytes], None]
        self._server = common.server
        self._keys = common.keys
        self._spawn = common.spawn
        self._lease = lease
        self._link: Link | None = None  # that has the channels
        self._forbidden: set[str] = set()

    async def run(self) -> None:
        """A cluster passes what is published to all its shards, so the channels need only one."""
        if self._server.is_cluster:
            self._spawn(self._track_each_shard())
        while True:
            try:
                self._link = await self._server.shard_of(self._keys.home).connect()
                await self._hear_channels(self._link)
            except REDIS_TROUBLE:  # the commit loop reports outages
                if self.ready.is_set():
                    log.warning("stopped hearing Redis", effect="other nodes' topic messages may be missed")
                self.ready.clear()
                self.on_gap()
            finally:
                self.restart()
            await asyncio.sleep(_RETRY)

    def restart(self) -> None:
        """The node's channels are named after its lease, so a new lease needs a new subscription."""
        self.ready.clear()
        if self._link:
            self._link.close()

    async def _hear_channels(self, link: Link) -> None:
        channels, lease = self._keys.channels, self._lease.id
        handlers: dict[str, Callable[[Any], None]] = {
            channels["wake"]: self._on_wake,
            channels["topics"] + lease: self.on_topics,
            channels["peers"] + lease: self.on_peers,
        }
        link.on_message = lambda name, payload: handlers.get(name.decode(), self._on_invalidation)(payload)
        if not self._server.is_cluster:
            await self._track(link)
        try:
            for channel in handlers:
                await link.call("SUBSCRIBE", channel)
        except ResponseError as error:
            self._note_forbidden("SUBSCRIBE", "topics do not reach other nodes", error)
        if lease == self._lease.id:
            self.ready.set()
            await self._stay(link, lambda: True)

    async def _track_each_shard(self) -> None:
        tracked: set[Shard] = set()

        async def track(shard: Shard) -> None:
            with contextlib.suppress(*REDIS_TROUBLE), contextlib.closing(await shard.connect()) as link:
                link.on_message = lambda _, keys: self._on_invalidation(keys)
                await self._track(link)
                await self._stay(link, lambda: shard in self._server.shards)
            tracked.remove(shard)

        while True:
            for shard in set(self._server.shards) - tracked:
                tracked.add(shard)
                self._spawn(track(shard))
            await asyncio.sleep(_SHARD_CHECK)

    async def _track(self, link: Link) -> None:
        try:
            own_id = await link.call("CLIENT", "ID")
            prefixes = [word for prefix in self._keys.public_prefixes for word in ("PREFIX", prefix)]
            await link.call("CLIENT", "TRACKING", "ON", "REDIRECT", own_id, "BCAST", *prefixes)
            await link.call("SUBSCRIBE", _INVALIDATIONS)
            self.is_tracking = True
        except ResponseError as error:
            self.is_tracking = False  # an earlier connection may have been allowed
            self._note_forbidden("CLIENT TRACKING", "pushes by others are found by polling", error)

    async def _stay(self, link: Link, is_wanted: Callable[[], bool]) -> None:
        """Raises once the link is lost. Redis is pinged, since a dead connection is only silent."""
        self.on_gap()
        while is_wanted():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(link.closed.wait(), self._server.timeout / 4)
            await link.call("PING")

    def _note_forbidden(self, feature: str, effect: str, error: ResponseError) -> None:
        if feature not in self._forbidden:
            log.warning(f"Redis forbids {feature}", effect=effect, cause=str(error))
        self._forbidden.add(feature)

    def _on_invalidation(self, keys: list[bytes] | None) -> None:
        if keys is None:  # the database was flushed
            self.on_gap()
        for key in keys or ():
            if parsed := self._keys.parse(key):
                self.on_touched(parsed[1])

    def _on_wake(self, tag: bytes) -> None:
        if queue := queue_of(tag):
            self.on_touched(queue)
