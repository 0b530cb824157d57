"""Hears of pushes by other nodes and by native producers, on one connection for all queues."""

import asyncio
from collections.abc import Callable

import structlog
from redis.exceptions import ResponseError

from broker.model.destination import Destination
from broker.store.keys import Keys, queue_of
from broker.store.link import REDIS_TROUBLE, Link, Server

log = structlog.get_logger()

_INVALIDATIONS = "__redis__:invalidate"
_RETRY = 0.2  # seconds


class Listener:
    def __init__(
        self,
        server: Server,
        keys: Keys,
        on_touched: Callable[[Destination], None],
        on_gap: Callable[[], None],
    ) -> None:
        self._server = server
        self._keys = keys
        self._on_touched = on_touched
        self._on_gap = on_gap  # notices may have been missed, and Redis may be gone
        self._forbidden: set[str] = set()

    async def run(self) -> None:
        while True:
            try:
                link = await self._server.connect()
                try:
                    await self._listen(link)
                finally:
                    self._on_gap()
                    await link.close()
            except REDIS_TROUBLE:  # the commit loop reports outages
                await asyncio.sleep(_RETRY)

    async def _listen(self, link: Link) -> None:
        try:
            own_id, prefix = await link.call("CLIENT", "ID"), self._keys.ready_prefix
            await link.call("CLIENT", "TRACKING", "ON", "REDIRECT", own_id, "BCAST", "PREFIX", prefix)
            await link.call("SUBSCRIBE", _INVALIDATIONS)
        except ResponseError as error:
            self._note_forbidden("CLIENT TRACKING", error)
        await link.send("SUBSCRIBE", self._keys.wake_channel)
        await self._read(link)

    def _note_forbidden(self, feature: str, error: ResponseError) -> None:
        if feature not in self._forbidden:
            log.warning(
                f"Redis forbids {feature}", effect="other nodes' pushes are polled for", cause=str(error)
            )
        self._forbidden.add(feature)

    async def _read(self, link: Link) -> None:
        pinged = False
        while True:
            reply = await link.receive(patience=self._server.timeout / 2)
            if reply is None:
                if pinged:
                    raise TimeoutError
                pinged = True
                await link.send("PING")
                continue
            pinged = False
            kind, *notice = reply
            if kind == b"message":
                self._hear(*notice)
            elif kind == b"subscribe":
                self._on_gap()

    def _hear(self, channel: bytes, payload: list[bytes] | bytes | None) -> None:
        if payload is None:  # the database was flushed
            self._on_gap()
        elif isinstance(payload, list):
            for key in payload:
                if parsed := self._keys.parse(key):
                    self._on_touched(parsed[1])
        elif queue := queue_of(payload):
            self._on_touched(queue)
