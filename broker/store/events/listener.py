"""Everything that Redis tells a node unasked, on one connection to each shard for all queues and topics."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import structlog
from redis.exceptions import ResponseError

from broker.model.destination import Destination
from broker.store.client.link import REDIS_TROUBLE, Link, is_forbidden
from broker.store.client.shard import Shard
from broker.store.commit.lease import Lease
from broker.store.commit.state import NodeState
from broker.store.keys import queue_of

log = structlog.get_logger()

_INVALIDATIONS = "__redis__:invalidate"
_RETRY, _SHARD_CHECK, _OVERLAP = 0.1, 0.5, 0.2  # seconds
_DEAF = "this node cannot hear other nodes, so it misses their topic messages"


class Listener:
    def __init__(self, state: NodeState, lease: Lease) -> None:
        self.ready = asyncio.Event()  # the node's channels are heard
        self.is_tracking = False  # if not, pushes by others have to be polled for
        # What to call: when a queue's list changes, when notices may have been missed, and by channel.
        self.on_touched: Callable[[Destination], None]
        self.on_gap: Callable[[], None]
        self.on_topics: Callable[[bytes], None]
        self.on_peers: Callable[[bytes], None]
        self._server = state.server
        self._keys = state.keys
        self._spawn = state.spawn
        self._health = state.health
        self._lease = lease
        self._link: Link | None = None  # that has the channels
        self._forbidden: set[str] = set()

    async def run(self) -> None:
        """A cluster passes what is published to all its shards, so the channels need only one."""
        if self._server.is_cluster:
            self._spawn(self._track_each_shard())
        while True:
            try:
                await self._hear_channels()
            except REDIS_TROUBLE as trouble:
                if "deaf" not in self._health.warnings:
                    log.info("stopped hearing Redis", cause=str(trouble))
                self._health.warn("deaf", _DEAF)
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

    async def _hear_channels(self) -> None:
        channels, lease, home = self._keys.channels, self._lease.id, self._keys.home
        handlers: dict[str, Callable[[Any], None]] = {
            channels["wake"]: self._on_wake,
            channels["topics"] + lease: self.on_topics,
            channels["peers"] + lease: self.on_peers,
        }
        shard = self._server.shard_of(home)
        link = self._link = await shard.connect()
        link.on_message = lambda name, payload: handlers.get(name.decode(), self._on_invalidation)(payload)
        if not self._server.is_cluster:
            await self._track(link)
        await self._subscribe(link, handlers)
        while lease == self._lease.id:
            self.ready.set()
            await self._stay(link, lambda: self._server.shard_of(home) is shard)  # noqa: B023
            shard = self._server.shard_of(home)
            link = self._link = await self._move(link, shard, handlers)

    async def _subscribe(self, link: Link, channels: Iterable[str]) -> None:
        try:
            for channel in channels:
                await link.call("SUBSCRIBE", channel)
        except ResponseError as error:
            if not is_forbidden(error):
                raise
            self._note_forbidden("SUBSCRIBE", "topics do not reach other nodes", error)
            self._health.warn("deaf", _DEAF)
        else:
            self._health.clear("deaf")

    async def _move(self, old: Link, shard: Shard, channels: Iterable[str]) -> Link:
        """Follow the home slot. Both links listen for a moment, so nothing is missed or heard twice."""
        handle, heard, early = old.on_message, set[tuple[bytes, bytes]](), list[tuple[bytes, bytes]]()
        assert handle is not None

        def hear_old(channel: bytes, payload: bytes) -> None:
            heard.add((channel, payload))
            handle(channel, payload)

        new = await shard.connect()
        old.on_message, new.on_message = hear_old, lambda *message: early.append(message)
        try:
            await self._subscribe(new, channels)
            await asyncio.sleep(_OVERLAP)
        except BaseException:
            new.close()
            raise
        old.close()
        new.on_message = handle
        for message in early:
            if message not in heard:
                handle(*message)
        return new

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
            # Polling does as well, so a plain ERR counts as a refusal however a service words it.
            if not (is_forbidden(error) or error.status_code == "ERR"):
                raise
            self.is_tracking = False  # an earlier connection may have been allowed
            self._note_forbidden("CLIENT TRACKING", "pushes by others are found by polling", error)

    async def _stay(self, link: Link, is_wanted: Callable[[], bool]) -> None:
        """Raises once the link is lost. Redis is pinged, since a dead connection is only silent."""
        self.on_gap()
        checks_per_ping = max(1, round(self._server.timeout / 4 / _SHARD_CHECK))
        for count in itertools.count(1):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(link.closed.wait(), _SHARD_CHECK)
                raise ConnectionError(link.cause)
            if not is_wanted():
                return
            if count % checks_per_ping == 0:
                link.call("PING").cancel()  # the link closes itself if no answer comes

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
