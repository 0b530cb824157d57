"""A shard is one Redis primary, with this node's connections to it."""

import asyncio
import ssl
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import structlog
from redis.asyncio import Connection, ConnectionPool, SSLConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError

from broker.model.tls import TOO_STRICT
from broker.store.client.link import REDIS_TROUBLE, Address, Argument, Link

log = structlog.get_logger()

Options = dict[str, Any]  # These are the options of redis-py's connections, and a `login`.


class Credentials(NamedTuple):
    """Holds a Redis user's name and password. Either may be absent."""

    username: str | None = None
    password: str | None = None


class Login:
    """Holds the credentials for new connections. Shards share one, so that a reload reaches them all."""

    def __init__(self, credentials: Credentials) -> None:
        self.credentials = credentials


@cache
def _pinned_context(file: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_cert_chain(file)
    context.load_verify_locations(file)
    return context


class _PinnedConnection(Connection):
    """Shows the certificate in the file `ssl_pinned`, and accepts only that one, under any host name.

    The library's own class would also accept whatever the system's authorities have signed.
    """

    def __init__(self, *, ssl_pinned: str, **options: Any) -> None:
        super().__init__(**options)
        self._file = ssl_pinned

    def _connection_arguments(self) -> Options:
        return {**super()._connection_arguments(), "ssl": _pinned_context(self._file)}


def make_pool(options: Options, timeout: float) -> ConnectionPool:
    """Returns a redis-py pool, which serves only to make connections and never holds any.

    A bad option raises ValueError, TypeError or RedisError here, and not at the first connection.
    """
    defaults: Options = {
        "retry": Retry(NoBackoff(), 0),
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "driver_info": None,
    }
    if "ssl_pinned" in options:
        options = {**options, "connection_class": _PinnedConnection}
    is_tls = options.get("connection_class") is SSLConnection
    if is_tls and TOO_STRICT not in options.get("ssl_include_verify_flags", ()):
        defaults["ssl_exclude_verify_flags"] = [TOO_STRICT]
    pool = ConnectionPool(**{**defaults, **options, "protocol": 2})
    pool.make_connection()
    return pool


class Line:
    """Keeps one link for its users to share, and opens another when that has closed and is next needed."""

    def __init__(self, connect: Callable[[], Awaitable[Link]]) -> None:
        self._connect = connect
        self._link: Link | None = None
        self._attempt: asyncio.Future[Link] | None = None

    async def link(self) -> Link:
        """Returns an open link. Callers that come while one is being opened share that attempt."""
        if self._link and not self._link.closed.is_set():
            return self._link
        if not self._attempt:
            self._attempt = asyncio.ensure_future(self._connect())
            self._attempt.add_done_callback(self._note_outcome)
        return await asyncio.shield(self._attempt)

    def _note_outcome(self, attempt: asyncio.Future[Link]) -> None:
        self._attempt = None
        if not (attempt.cancelled() or attempt.exception()):
            self._link = attempt.result()


class Shard:
    """Opens links to one primary, and keeps a shared one for batches and another for everything else."""

    def __init__(
        self, options: Options, timeout: float, locate: Callable[[], Awaitable[Address]] | None = None
    ) -> None:
        """Takes `locate` for a primary whose address changes. It is asked before each new connection."""
        # If the address can change, this is where the primary was last located.
        self.address: Address = options.get("host", ""), options.get("port", 0)
        self.links: weakref.WeakSet[Link] = weakref.WeakSet()
        self.writes = Line(self._connect_if_awake)
        self.reads = Line(self.connect)  # Reads have their own link, so they do not wait behind WAIT.
        options = dict(options)
        self._login: Login = options.pop("login", None) or Login(Credentials())
        self._accepted = self._login.credentials  # These are the last that this primary accepted.
        self._refused: Credentials | None = None  # These are the last whose refusal was logged.
        self._pool = make_pool(options, timeout)
        self._timeout = timeout
        self._locate = locate

    async def connect(self) -> Link:
        """Opens a new link with the newest credentials, or if those are refused with the last that worked.

        So a node may be given a new password before Redis is.
        """
        newest, earlier = self._login.credentials, self._accepted
        try:
            return await self._connect_as(newest)
        except AuthenticationError:
            if newest == earlier:
                raise
        link = await self._connect_as(earlier)
        if self._refused != newest:
            self._refused = newest
            log.warning("Redis refuses the new login", effect="the old one is used until the new one works")
        return link

    async def _connect_as(self, credentials: Credentials) -> Link:
        connection = self._pool.make_connection()
        connection.username, connection.password = credentials
        if self._locate:
            connection.host, connection.port = self.address = await self._locate()
        await connection.connect()
        self._accepted = credentials
        self.links.add(link := Link(connection, self._timeout))
        return link

    async def _connect_if_awake(self) -> Link:
        """Opens a link and waits for a PING, so that scripts do not pile up in a stalled Redis."""
        link = await self.connect()
        try:
            await link.call("PING")
        except BaseException:
            link.close()
            raise
        return link

    @property
    def silence(self) -> float:
        """Returns the longest time, in seconds, for which any link has been owed a reply and got none."""
        return max((link.silence for link in self.links), default=0)

    async def read(self, *command: Argument) -> Any:
        return await (await self.reads.link()).call(*command)

    async def read_all(self, commands: Sequence[Sequence[Argument]]) -> list[Any]:
        """Sends the commands together, and returns each one's reply or error."""
        try:
            link = await self.reads.link()
            return await asyncio.gather(
                *(link.call(*command) for command in commands), return_exceptions=True
            )
        except REDIS_TROUBLE as trouble:
            return [trouble for _ in commands]

    async def scan(self, pattern: str, *options: Argument, at_once: int = 1000) -> AsyncIterator[list[bytes]]:
        """Yields the names of the keys that match, a list for each SCAN. A name may come twice."""
        cursor = None
        while cursor != b"0":
            cursor, names = await self.read("SCAN", cursor or 0, "MATCH", pattern, "COUNT", at_once, *options)
            yield names

    async def info(self, *sections: str) -> dict[str, Any]:
        return await (await self.reads.link()).info(*sections)

    def close(self) -> None:
        for link in list(self.links):
            link.close()
