"""Connects over STOMP to a broker that messages are moved from or to. Every failure is a MoveError."""

import contextlib
import math
import selectors
import socket
import ssl
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from broker.bridge.errors import BrokerError, ConnectionLost, MoveError
from broker.model.stomp_url import StompUrl
from broker.model.tls import client_context
from frames import Frame, FrameError, Limits, Parser, encode

_LIMITS = Limits(body_size=2**30, header_size=2**24, header_count=2**16)  # Hoofbeat applies its own.
_CONNECT_TIMEOUT, _TIMEOUT, _FAREWELL_TIMEOUT = 10, 120, 2  # seconds of silence
# A heart-beat goes after this many idle seconds. We promise only a sixth of that rate, since nothing beats
# while the target stores a batch. The broker is asked for the whole rate, and allowed the same slack.
_BEAT, _SLACK = 10, 6
_CHUNK = 2**18
# Every subscription has this header. In auto mode, a source would forget whatever it had sent us.
_ACK_MODE = {"ack": "client-individual"}


@dataclass(frozen=True, slots=True)
class Address:
    """Says how to reach a broker, and what errors call it."""

    url: StompUrl
    role: str = "the source"
    tls: ssl.SSLContext | None = None
    dial: Callable[[], socket.socket] | None = None  # If this is given, it is used in place of the network.

    def __str__(self) -> str:
        return self.role if self.dial else f"{self.role} at {self.url}"

    @staticmethod
    def of(url: StompUrl, role: str, ca_file: str | None, cert_file: str | None) -> "Address":
        """Loads the certificates, if the URL asks for TLS."""
        if not url.is_secure:
            return Address(url, role)
        try:
            context = client_context(ca_file)
            if cert_file:
                context.load_cert_chain(cert_file)
        except OSError as error:
            raise MoveError(f"cannot load the certificates, which must be PEM: {error}") from None
        return Address(url, role, context)

    def connect(self) -> socket.socket:
        try:
            if self.dial:
                return self.dial()
            plain = socket.create_connection((self.url.host, self.url.port), _CONNECT_TIMEOUT)
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return self.tls.wrap_socket(plain, server_hostname=self.url.host) if self.tls else plain
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "verify_message", None) or getattr(error, "strerror", None) or error
            raise MoveError(f"cannot reach {self}: {reason}") from None


class Link:
    """A STOMP connection to a broker, which belongs to one thread.

    It reads while it writes, so that neither side can stall the other.
    """

    def __init__(self, address: Address, client_id: str = "") -> None:
        self.server = ""  # This is the `server` header of CONNECTED.
        self.address = address
        self._client_id = client_id
        self._parser = Parser(_LIMITS)
        self._unsent = bytearray()
        # Frames wait here by subscription. Those that have none, such as receipts, are under "".
        self._inboxes: defaultdict[str, deque[Frame]] = defaultdict(deque)
        self._last_write = self._last_read = time.monotonic()
        self._longest_silence = math.inf  # seconds
        self._error: BrokerError | None = None  # It is raised once the receipts before it have been taken.

    def __enter__(self) -> Self:
        url, self._socket = self.address.url, self.address.connect()
        self._socket.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        names = {"login": url.login, "passcode": url.passcode, "client-id": self._client_id}
        terms = {
            "accept-version": "1.2",
            "host": url.vhost,
            "heart-beat": f"{1000 * _SLACK * _BEAT},{1000 * _BEAT}",
        }
        self.post("CONNECT", terms | {name: value for name, value in names.items() if value})
        try:
            answer = self.expect("", _CONNECT_TIMEOUT).headers
        except BaseException:
            self._close()
            raise
        self.server = answer.get("server", "")
        if (beat := answer.get("heart-beat", "").partition(",")[0].strip()).isdecimal() and int(beat):
            self._longest_silence = _SLACK * max(_BEAT, int(beat) / 1000)
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(MoveError):
            self.post("DISCONNECT", {"receipt": "bye"})
            deadline = time.monotonic() + _FAREWELL_TIMEOUT
            while not self._inboxes[""] and time.monotonic() < deadline:
                self._inboxes.clear()  # What is still coming stays at the source.
                self._exchange(deadline - time.monotonic())
        self._close()

    def _close(self) -> None:
        self._selector.close()
        self._socket.close()

    def post(self, command: str, headers: Mapping[str, str], body: bytes = b"") -> None:
        """Queues a frame, which leaves when something is next waited for."""
        try:
            self._unsent += encode(Frame(command, dict(headers), body))
        except FrameError as error:
            raise MoveError(f"cannot write a {command} for {self.address}: {error}") from None

    def call(self, command: str, headers: Mapping[str, str], body: bytes = b"") -> None:
        """Sends a frame, and waits for its RECEIPT."""
        self.post(command, {**headers, "receipt": "done"}, body)
        self.expect("")

    def subscribe(self, headers: Mapping[str, str]) -> None:
        self.call("SUBSCRIBE", {**headers, **_ACK_MODE})

    def take(self, subscription: str, patience: float) -> Frame | None:
        """Returns a subscription's next message, or None after `patience` seconds of silence."""
        deadline = time.monotonic() + patience
        while not self._inboxes[subscription]:
            if self._exchange(min(deadline - time.monotonic(), _BEAT)):
                deadline = time.monotonic() + patience
            elif time.monotonic() >= deadline:
                return None
        return self._inboxes[subscription].popleft()

    def expect(self, subscription: str, patience: float = _TIMEOUT) -> Frame:
        """Does as `take` does, but silence is a failure."""
        if frame := self.take(subscription, patience):
            return frame
        raise MoveError(f"no STOMP answer from {self.address} in {patience} s")

    def browse(self, destination: str, terms: Mapping[str, str] | None = None) -> Iterator[Frame]:
        """Yields a queue's messages. None is acknowledged, so even a source that cannot browse keeps them."""
        headers = {"id": "browse", "destination": destination, "browser": "true", **(terms or {})}
        self.post("SUBSCRIBE", headers | _ACK_MODE | {"activemq.prefetchSize": str(2**31 - 1)})
        while (frame := self.expect("browse")).headers.get("browser") != "end":
            yield frame
        self.call("UNSUBSCRIBE", {"id": "browse"})

    def keep_alive(self) -> None:
        """Sends a heart-beat if one is due, for a thread that is busy with something else."""
        self._exchange(0)

    def _exchange(self, timeout: float) -> bool:
        """Writes and reads what it can, and waits if nothing has come. Returns whether frames came."""
        if self._error:
            raise self._error
        if not self._unsent and time.monotonic() > self._last_write + _BEAT:
            self._unsent += b"\n"
        would_block = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
        for is_last_try in (False, True):
            # After a failed write there may be an ERROR to read, which explains more.
            with contextlib.suppress(OSError):
                while self._unsent:
                    del self._unsent[: self._socket.send(self._unsent[:_CHUNK])]
                    self._last_write = time.monotonic()
            try:
                data = self._socket.recv(_CHUNK)
            except would_block:
                if not is_last_try:
                    writing = selectors.EVENT_WRITE if self._unsent else 0
                    self._selector.modify(self._socket, selectors.EVENT_READ | writing)
                    self._selector.select(max(0, timeout))
                continue
            except OSError:
                data = b""
            if not data:
                raise ConnectionLost(f"lost the connection to {self.address}")
            self._last_read = time.monotonic()
            self._distribute(data)
            return bool(data.strip(b"\r\n"))
        if time.monotonic() > self._last_read + self._longest_silence:
            raise ConnectionLost(f"{self.address} has missed its heart-beats")
        return False

    def _distribute(self, data: bytes) -> None:
        """Parses bytes from the broker, and puts each frame in its inbox, up to any ERROR."""
        try:
            for frame in self._parser.feed(data):
                if frame.command == "ERROR":
                    self._error = BrokerError(f"{self.address.role} says: {self._explain(frame)}")
                    self._inboxes = defaultdict(
                        deque, {"": self._inboxes[""]}
                    )  # It has taken its messages back.
                    return
                self._inboxes[frame.headers.get("subscription", "")].append(frame)
        except FrameError as error:
            raise MoveError(
                f"cannot read what {self.address} sent as STOMP: {self._without_password(str(error))}"
            ) from None

    def _explain(self, error: Frame) -> str:
        """Returns the cause of an ERROR frame in one line.

        RabbitMQ gives the cause in the body, where ActiveMQ repeats the `message` header above a stack trace.
        """
        summary = error.headers.get("message", "")
        detail = error.body.decode(errors="replace").strip().partition("\n")[0]
        return self._without_password(summary if summary in detail or not detail else f"{summary}: {detail}")

    def _without_password(self, text: str) -> str:
        passcode = self.address.url.passcode
        return text.replace(passcode, "***") if passcode else text
