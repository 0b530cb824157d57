"""Everything that Redis tells a node unasked, on one connection for all queues and topics."""

import asyncio
from collections.abc import Callable
from typing import Any

import structlog
from redis.exceptions import ResponseError

from broker.model.destination import Destination
from broker.store.keys import Keys, queue_of
from broker.store.lease import Lease
from broker.store.link import REDIS_TROUBLE, Link, Server

log = structlog.get_logger()

_INVALIDATIONS = "__redis__:invalidate"
_RETRY = 0.1  # seconds


class Listener:
    def __init__(self, server: Server, keys: Keys, lease: Lease) -> None:
        self.ready = asyncio.Event()
        self.is_tracking = False  # if not, pushes by others have to be polled for
        # What to call: when a queue's list changes, when notices may have been missed, and by channel.
        self.on_touched: Callable[[Destination], None]
        self.on_gap: Callable[[], None]
        self.on_topics: Callable[[bytes], None]
        self.on_peers: Callable[[bytes], None]
        self._server = server
        self._keys = keys
        self._lease = lease
        self._link: Link | None = None
        self._forbidden: set[str] = set()

    async def run(self) -> None:
        while True:
            try:
                self._link = await self._server.connect()
                await self._listen(self._link)
            except REDIS_TROUBLE:  # the commit loop reports outages
                if self.ready.is_set():
                    log.warning("stopped hearing Redis", effect="other nodes' topic messages may be missed")
                self.ready.clear()
                self.on_gap()
            finally:
                await self.restart()
            await asyncio.sleep(_RETRY)

    async def restart(self) -> None:
        """The node's channels are named after its lease, so a new lease needs a new subscription."""
        self.ready.clear()
        if self._link:
            await self._link.close()

    async def _listen(self, link: Link) -> None:
        channels, lease = self._keys.channels, self._lease.id
        handlers: dict[str, Callable[[Any], None]] = {
            _INVALIDATIONS: self._on_invalidation,
            channels["wake"]: self._on_wake,
            channels["topics"] + lease: self.on_topics,
            channels["peers"] + lease: self.on_peers,
        }
        try:
            own_id = await link.call("CLIENT", "ID")
            prefixes = [word for prefix in self._keys.public_prefixes for word in ("PREFIX", prefix)]
            await link.call("CLIENT", "TRACKING", "ON", "REDIRECT", own_id, "BCAST", *prefixes)
            await link.call("SUBSCRIBE", _INVALIDATIONS)
            self.is_tracking = True
        except ResponseError as error:
            self.is_tracking = False  # an earlier connection may have been allowed
            self._note_forbidden("CLIENT TRACKING", "pushes by others are found by polling", error)
        await link.send("SUBSCRIBE", *list(handlers)[1:])

        pinged = False
        while lease == self._lease.id:
            try:
                reply = await link.receive(patience=self._server.timeout / 2)
            except ResponseError as error:
                self._note_forbidden("SUBSCRIBE", "topics do not reach other nodes", error)
                reply = [b"subscribe", b"", 0]
            if reply is None:
                if pinged:
                    raise TimeoutError
                await link.send("PING")
            elif reply[0] == b"message":
                handlers[reply[1].decode()](reply[2])
            elif reply[0] == b"subscribe" and not self.ready.is_set():
                self.ready.set()
                self.on_gap()
            pinged = reply is None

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
