"""Connections to Redis."""

import asyncio
import contextlib
import weakref
from typing import Any

import hiredis
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError, RedisError

from broker.model.errors import StartupError
from broker.store.script import Script
from broker.store.sentinel import SentinelPool

Argument = str | bytes | int

# What a call raises when Redis is away or will not serve.
REDIS_TROUBLE = (RedisError, OSError)

_READ_SIZE = 2**20
_POOL_SIZE = 8
_FAILOVER_CHECK = 0.25  # seconds


class Server:
    """Where Redis is, and how to talk to it."""

    def __init__(self, url: str, timeout: float) -> None:
        self.timeout = timeout
        options: dict[str, Any] = {
            "protocol": 2,
            "retry": Retry(NoBackoff(), 0),  # a retry would run a script twice
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "socket_read_size": _READ_SIZE,
            "driver_info": None,
            "max_connections": _POOL_SIZE,
            "timeout": 3 * timeout,  # for a turn in the pool
        }
        scheme, _, rest = url.partition("://")
        try:
            make_pool = (
                SentinelPool.for_url if scheme.endswith("+sentinel") else BlockingConnectionPool.from_url
            )
            self._pool: BlockingConnectionPool = make_pool(url, **options)
            self._pool.make_connection()
        except (ValueError, TypeError, RedisError):
            # The library's text can quote the URL, password included.
            raise StartupError("the Redis URL has a bad host, port, service name or option") from None
        self.address = rest.partition("?")[0].rpartition("@")[2]
        self._links: weakref.WeakSet[Link] = weakref.WeakSet()
        self.client = Redis(connection_pool=self._pool)  # for reads whose order does not matter

    async def connect(self) -> "Link":
        connection = self._pool.make_connection()
        await connection.connect()
        connection.socket_timeout = None  # Link keeps one deadline for a whole call, which is cheaper
        self._links.add(link := Link(connection, self.timeout))
        return link

    async def follow_failovers(self) -> None:
        """A deposed primary may go on taking writes for a while, so connections to it are cut."""
        while isinstance(self._pool, SentinelPool):
            await asyncio.sleep(_FAILOVER_CHECK)
            with contextlib.suppress(*REDIS_TROUBLE):
                primary = await self._pool.get_master_address()  # type: ignore[no-untyped-call]
                for link in [link for link in self._links if link.address != primary]:
                    await link.close()

    async def close(self) -> None:
        await self._pool.disconnect()
        if isinstance(self._pool, SentinelPool):
            await self._pool.sentinel_manager.close()


class Link:
    """One connection, with one call in flight."""

    def __init__(self, connection: AbstractConnection, timeout: float) -> None:
        self._connection = connection
        self._timeout = timeout
        self.address = getattr(connection, "host", None), getattr(connection, "port", None)

    async def call(self, *command: Argument) -> Any:
        try:
            async with asyncio.timeout(self._timeout):
                await self.send(*command)
                return await self.receive()
        except TimeoutError:
            raise TimeoutError(f"no answer in {self._timeout:g} s") from None

    async def run(self, script: Script, keys: list[str], arguments: list[Argument]) -> Any:
        try:
            return await self.call("EVALSHA", script.sha, len(keys), *keys, *arguments)
        except NoScriptError:
            return await self.call("EVAL", script.source, len(keys), *keys, *arguments)

    async def send(self, *command: Argument) -> None:
        if not self._connection.is_connected:
            raise ConnectionError("the connection is closed")  # the library would reconnect unnoticed
        packed = hiredis.pack_command(command)  # type: ignore[arg-type]
        await self._connection.send_packed_command(packed, check_health=False)

    async def receive(self, patience: float | None = None) -> Any:
        """The next reply, or None if `patience` seconds pass first."""
        return await self._connection.read_response(timeout=patience)

    async def close(self) -> None:
        await self._connection.disconnect(nowait=True)
