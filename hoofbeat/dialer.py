"""Finds a node that answers, and logs in to it."""

import itertools
import logging
import math
import random
import socket
import ssl
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypedDict
from urllib.parse import urlsplit

from hoofbeat.connection import Connection
from hoofbeat.errors import Lost

log = logging.getLogger("hoofbeat")

Hosts = str | Iterable[str]
LOCALHOST = "127.0.0.1:61613"
_PATIENCE = 5  # Each host gets this many seconds to accept a connection and its login.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


class Options(TypedDict, total=False):
    """The keywords that Producer and Worker share."""

    login: str | None
    passcode: str | Callable[[], str] | None
    tls: bool | ssl.SSLContext
    heartbeat: float


def pauses() -> Iterator[float]:
    """Yields the seconds to wait between tries. They vary, so that clients do not all come back at once."""
    pause = _FIRST_PAUSE
    while True:
        yield pause * random.uniform(0.5, 1)
        pause = min(2 * pause, _LONGEST_PAUSE)


def _address(host: str) -> tuple[str, int]:
    """Its error does not quote the host, which may be a URL with a password in it."""
    try:
        parts = urlsplit("//" + host.strip().removeprefix("stomp://"))
        if parts.hostname and "@" not in host and not parts.path.strip("/"):
            return parts.hostname.encode("idna").decode(), parts.port or 61613
    except ValueError:
        pass
    raise ValueError('a host must be like "name" or "name:61613"; give login, passcode and tls as keywords')


class Dialer:
    """Opens connections to its hosts in turn. It logs an outage once, however many threads run into it."""

    def __init__(
        self,
        hosts: Hosts,
        *,
        login: str | None = None,
        passcode: str | Callable[[], str] | None = None,
        tls: bool | ssl.SSLContext = False,
        heartbeat: float = 10,
    ) -> None:
        self._addresses = [_address(each) for each in (hosts.split(",") if isinstance(hosts, str) else hosts)]
        if not self._addresses:
            raise ValueError("give at least one host")
        if not 0 < heartbeat < math.inf:
            raise ValueError("heartbeat must be a number of seconds above 0")
        if not isinstance(tls, bool | ssl.SSLContext):
            raise TypeError("tls must be True, False or an ssl.SSLContext")
        self._login, self._passcode, self._heartbeat = login, passcode, heartbeat
        self._tls = ssl.create_default_context() if tls is True else tls
        self._turns = itertools.count()
        self._outage_began: float | None = None

    def connect(self, deadline: float = math.inf, client_id: str | None = None) -> Connection:
        """Tries each host once. Raises Lost if none will do, and Refused as soon as one refuses the login."""
        first, failures = next(self._turns) % len(self._addresses), []
        for host, port in self._addresses[first:] + self._addresses[:first]:
            if (patience := min(_PATIENCE, deadline - time.monotonic())) <= 0:
                break
            try:
                return self._connect_to(host, port, patience, client_id)
            except (OSError, Lost) as error:
                failures.append(f"{host}:{port}: {error}")
        raise Lost("; ".join(failures) or "no time was left to connect")

    def _connect_to(self, host: str, port: int, patience: float, client_id: str | None) -> Connection:
        passcode = self._passcode() if callable(self._passcode) else self._passcode
        deadline = time.monotonic() + patience
        link = socket.create_connection((host, port), patience)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls:
            link = self._tls.wrap_socket(link, server_hostname=host)
        connection = Connection(link, self._heartbeat)
        try:
            # With no `host`, a broker takes its default virtual host. It might refuse a server's name.
            headers = {"login": self._login, "passcode": passcode, "client-id": client_id}
            connection.log_in(headers, deadline)
        except BaseException:
            connection.abort()
            raise
        return connection

    def note_failure(self, error: Lost) -> None:
        if self._outage_began is None:
            self._outage_began = time.monotonic()
            log.warning("trying the broker again, after: %r", str(error))

    def note_success(self) -> None:
        began, self._outage_began = self._outage_began, None
        if began is not None:
            log.info("the broker is answering again, after %.1f s", time.monotonic() - began)
