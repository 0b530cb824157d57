"""A link is one connection to Redis, with any number of calls in flight.

redis-py opens it, so URLs, TLS and logins are the library's. Its socket is then read here, since a call
through the library costs more than Redis takes to answer it.
"""

import asyncio
import contextlib
import re
import socket
from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import hiredis
from redis.asyncio.connection import DefaultParser
from redis.exceptions import (
    AuthenticationError,
    NoPermissionError,
    NoScriptError,
    ReadOnlyError,
    RedisError,
    ResponseError,
)

from broker.model.errors import Unavailable
from broker.store.script import Script

Address = tuple[str, int]
Argument = str | bytes | int
OnReply = Callable[[Any], None]  # It takes the reply, or an exception.

# A call raises one of these when Redis is away or will not serve.
REDIS_TROUBLE = (RedisError, OSError)

# Redis, and the services and proxies in front of it, say in these words that a command is not on offer.
_NOT_OFFERED = re.compile(
    r"unknown (sub)?command|unsupported|disabled|not (allowed|supported|available|permitted)", re.IGNORECASE
)


@contextlib.contextmanager
def masking_trouble() -> Iterator[None]:
    """Turns Redis's errors into Unavailable, for callers outside the store, which do not know them."""
    try:
        yield
    except REDIS_TROUBLE as trouble:
        raise Unavailable(f"Redis is unavailable: {trouble}") from None


def is_forbidden(error: ResponseError) -> bool:
    """Returns whether the error says that this server, or this user, may never run the command.

    Any other error, such as BUSY or MASTERDOWN, may pass.
    """
    return isinstance(error, NoPermissionError) or bool(_NOT_OFFERED.search(str(error)))


def _info_value(text: str) -> Any:
    """Reads one value of INFO as a whole number, as a dict if it is `name=value,...`, or else as text."""
    if "=" in text:
        fields = (field.partition("=") for field in text.split(","))
        return {name: int(value) if value.isdecimal() else value for name, _, value in fields}
    return int(text) if text.isdecimal() else text


def read_info(reply: bytes) -> dict[str, Any]:
    """Returns the fields of an answer to INFO."""
    fields = (line.partition(":") for line in reply.decode(errors="replace").splitlines())
    return {name: _info_value(value) for name, colon, value in fields if colon}


def _resolve(future: asyncio.Future[Any], reply: Any) -> None:
    if future.cancelled():
        return
    if isinstance(reply, Exception):
        future.set_exception(reply)
    else:
        future.set_result(reply)


_length_line = lru_cache(maxsize=2048)(b"$%d".__mod__)


class Link(asyncio.Protocol):
    """Sends commands on one connection, and gives each caller its reply, in order.

    A call is never retried, since that could run a script twice. The link closes itself if Redis falls
    silent, and then every call in flight fails.
    """

    def __init__(self, connection: Any, timeout: float) -> None:
        self.address: Address = getattr(connection, "host", ""), getattr(connection, "port", 0)
        # This is called with the channel and the payload of each pub/sub message.
        self.on_message: Callable[[bytes, Any], None] | None = None
        self.closed = asyncio.Event()
        self._writer: Any = connection._writer  # It would close the socket if it were collected.
        connection._writer = None
        self._transport = self._writer.transport
        self._transport.set_protocol(self)
        # With these buffers a batch leaves whole and at once, so Redis works on it while the node reads its
        # clients.
        self._transport.set_write_buffer_limits(0)
        own = self._transport.get_extra_info("socket")  # A TLS transport that has ended has none.
        if own and own.family == socket.AF_UNIX:  # TCP's buffer grows by itself.
            with contextlib.suppress(OSError):  # Some systems refuse a size that is over their limit.
                own.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**22)
        self._reader = hiredis.Reader(replyError=DefaultParser.parse_error)
        self._reader.setmaxbuf(2**23)  # This lets a busy link keep its buffer.
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._calls: deque[OnReply] = deque()
        self._last_heard = 0.0
        self._watchdog: asyncio.TimerHandle | None = None
        self.cause = ""  # This says why the link is closed, and is empty while it is open.
        # An end that came before this took over is not announced twice.
        if not own or connection._reader.at_eof():
            self.connection_lost(None)

    @property
    def silence(self) -> float:
        """Returns for how many seconds Redis has owed a reply and given none."""
        return self._loop.time() - self._last_heard if self._calls else 0

    def call(self, *command: Argument) -> asyncio.Future[Any]:
        """Sends a command at once, and returns a future for its reply."""
        reply = self._loop.create_future()
        words = [word if isinstance(word, bytes) else str(word).encode() for word in command]
        self.start(words, partial(_resolve, reply))
        return reply

    def start(self, words: list[bytes], on_reply: OnReply) -> None:
        """Sends a command, and later calls `on_reply`.

        The commit loop uses it to save the cost of a future.
        """
        if self.cause or self._transport.is_closing():
            self._loop.call_soon(on_reply, ConnectionError(self.cause or "Redis closed the connection"))
            return
        if not self._calls:
            self._last_heard = self._loop.time()
        self._watchdog = self._watchdog or self._loop.call_later(self._timeout, self._check_silence)
        # hiredis's packer copies all that it has so far for each argument, which large bodies make slow.
        lines = [b"*%d" % len(words), *[b""] * (2 * len(words) + 1)]
        lines[1:-1:2], lines[2::2] = map(_length_line, map(len, words)), words
        self._transport.write(b"\r\n".join(lines))
        self._calls.append(on_reply)

    async def info(self, *sections: str) -> dict[str, Any]:
        """Returns sections of INFO as a dict. Managed services allow INFO where they forbid CONFIG."""
        return read_info(await self.call("INFO", *sections))

    async def run(self, script: Script, keys: list[bytes], arguments: list[bytes]) -> Any:
        """Runs a script by its digest, and sends its source only if Redis does not have it."""
        try:
            return await self.call("EVALSHA", script.sha, len(keys), *keys, *arguments)
        except NoScriptError:
            return await self.call("EVAL", script.source, len(keys), *keys, *arguments)

    def hand_over(self, protocol: asyncio.Protocol) -> asyncio.Transport:
        """Gives the socket to another protocol, for a command whose answer is no ordinary reply.

        Of this link's methods, only `close` is of use afterwards.
        """
        transport: asyncio.Transport = self._transport
        # At this link's limit of 0, a TLS transport is always paused, and would tell the other to resume.
        transport.set_write_buffer_limits()
        transport.set_protocol(protocol)
        protocol.connection_made(transport)
        return transport

    def close(self, cause: str = "the connection is closed") -> None:
        """Drops the connection, and fails every call in flight with a ConnectionError."""
        if self.cause:
            return
        self.cause = cause
        self.closed.set()
        self._transport.abort()
        if self._watchdog:
            self._watchdog.cancel()
        while self._calls:
            self._calls.popleft()(ConnectionError(cause))

    def _check_silence(self) -> None:
        self._watchdog = None
        if (silence := self.silence) >= self._timeout:
            self.close(f"no answer in {self._timeout:g} s")
        elif self._calls:
            self._watchdog = self._loop.call_later(self._timeout - silence, self._check_silence)

    # What asyncio calls

    def data_received(self, data: bytes) -> None:
        self._last_heard = self._loop.time()
        self._reader.feed(data)
        while (reply := self._reader.gets()) is not False:
            if self.on_message and isinstance(reply, list) and reply[0] == b"message":
                self.on_message(reply[1], reply[2])
            elif not self._calls:
                self.close(f"Redis said, unasked: {reply}")
            else:
                self._calls.popleft()(reply)
                if isinstance(reply, ReadOnlyError):  # A new connection may find the new primary.
                    self.close("the primary has become a replica")
                elif isinstance(reply, AuthenticationError):  # A new connection may have the password.
                    self.close(str(reply))

    def connection_lost(self, error: Exception | None) -> None:
        self.close(f"the connection to Redis was lost{f': {error}' if error else ''}")
