"""One STOMP connection, as a transport of stomp.py.

stomp.py's thread reads and parses the frames. That thread also keeps the heart-beats, and runs no code of the
application's, so a slow handler cannot hold them up. A connection is never reopened: whatever was delivered
or subscribed on it ends with it.
"""

import contextlib
import math
import os
import select
import socket
import ssl
import threading
import time
from queue import Empty, SimpleQueue
from typing import Protocol

from stomp.transport import BaseTransport  # type: ignore[import-untyped]

from hoofbeat.errors import Error, Lost, Refused
from hoofbeat.message import Headers, encode

_GRACE = 2.5  # A broker that is silent for this many heart-beat intervals is taken for dead.
_READ_SIZE = 2**16  # This is more than a TLS record, so no bytes wait where `poll` cannot see them.
_LONGEST_POLL = 1.0  # seconds
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_DISCONNECT = encode("DISCONNECT", {"receipt": "bye"})


class Frame(Protocol):
    """A frame as stomp.py parses it."""

    cmd: str
    headers: dict[str, str]
    body: bytes


def _is_heartbeat(data: bytes) -> bool:
    return bool(data) and not data.lstrip(b"\r\n")


class Connection(BaseTransport):  # type: ignore[misc]
    """Any thread may write, and one at a time may read. Deadlines are times of `time.monotonic`."""

    def __init__(self, link: socket.socket, heartbeat: float) -> None:
        super().__init__(auto_decode=False, is_eol_fc=_is_heartbeat)
        link.setblocking(False)
        self.greeting: dict[str, str] = {}  # These are the headers of CONNECTED.
        self._link = link
        self._pid = os.getpid()
        self._inbox: SimpleQueue[Frame | Error | None] = SimpleQueue()
        self._error: Error | None = None  # This is why the connection ended.
        self._ended = threading.Event()
        self._writing = threading.Lock()  # It keeps one thread's frames from splitting another's.
        self._using_link = threading.RLock()  # TLS cannot be read and written at the same moment.
        self._unread = b""
        self._offer_ms = math.ceil(heartbeat * 1000)
        self._beat_interval = self._longest_silence = math.inf
        self._last_read = self._last_beat = time.monotonic()
        self.start()

    @property
    def is_open(self) -> bool:
        """After a fork this is false in the child, since the socket is the parent's."""
        return self._error is None and self._pid == os.getpid()

    def log_in(self, headers: Headers, deadline: float) -> None:
        offer = {**headers, "accept-version": "1.2", "heart-beat": f"{self._offer_ms},{self._offer_ms}"}
        self.write(encode("CONNECT", offer), deadline)
        if not self.read(deadline):
            raise Lost("CONNECT was not answered")

    def read(self, deadline: float | None = None) -> Frame | None:
        """Returns the next frame, or None at the deadline or after `wake`.

        Once the frames that came before the end of the connection are read, it raises Lost or Refused.
        """
        try:
            item = self._inbox.get(timeout=None if deadline is None else max(0, deadline - time.monotonic()))
        except Empty:
            return None
        if isinstance(item, Error):
            raise item
        return item

    def wake(self) -> None:
        self._inbox.put(None)

    def write(self, data: bytes, deadline: float = math.inf) -> None:
        """Writes whole frames. A failure is left for `read` to raise, since an ERROR may explain it."""
        rest = memoryview(data)
        with self._writing:
            try:
                while rest:
                    try:
                        with self._using_link:
                            rest = rest[self._link.send(rest) :]
                    except _WOULD_BLOCK:
                        if time.monotonic() >= deadline:
                            raise TimeoutError("the broker has stopped reading") from None
                        self._poll(select.POLLOUT, deadline - time.monotonic())
            except OSError as error:
                self.abort(str(error))

    def close(self, deadline: float, last: bytes = b"") -> None:
        """Writes any last frames with a DISCONNECT, and waits for the broker to have dealt with them all."""
        if self.is_open:
            self.write(last + _DISCONNECT, deadline)
            self._ended.wait(deadline - time.monotonic())
            self.abort()

    def abort(self, reason: str = "the connection was closed") -> None:
        """Ends the connection at once."""
        if self._pid == os.getpid():
            self._error = self._error or Lost(reason)
            with self._using_link, contextlib.suppress(OSError):
                # An SSLSocket's own method would drop its TLS, and with it an ERROR that is still unread.
                socket.socket.shutdown(self._link, socket.SHUT_RDWR)

    def _poll(self, event: int, seconds: float) -> bool:
        poller = select.poll()
        with contextlib.suppress(ValueError):  # The socket has been closed.
            poller.register(self._link, event)
            return bool(poller.poll(max(0, min(seconds, _LONGEST_POLL)) * 1000))
        return True

    # The rest runs on stomp.py's thread.

    def receive(self) -> bytes:
        """Returns the next bytes, or none if the connection has ended.

        stomp.py drops a frame that it gets in one piece with two heart-beats before it, as after a pause of
        this process. So line ends at the start of a read are passed on by themselves.
        """
        try:
            data = self._unread or self._await_bytes()
        except OSError as error:
            self.abort(str(error))
            return b""
        rest = data.lstrip(b"\r\n")
        if len(rest) == len(data):
            self._unread = b""
            return data
        self._unread = rest
        return data[: len(data) - len(rest)]

    def _await_bytes(self) -> bytes:
        while True:
            if time.monotonic() >= self._last_beat + self._beat_interval:
                self._beat()
            if self._poll(select.POLLIN, self._last_beat + self._beat_interval - time.monotonic()):
                self._last_read = time.monotonic()
                with self._using_link, contextlib.suppress(*_WOULD_BLOCK):
                    return self._link.recv(_READ_SIZE)
            elif time.monotonic() > self._last_read + self._longest_silence:
                raise TimeoutError("the broker has missed its heart-beats")

    def _beat(self) -> None:
        """Writes a heart-beat, unless other bytes are on their way, which count as one."""
        self._last_beat = time.monotonic()
        if self._writing.acquire(blocking=False):
            try:
                if self._poll(select.POLLOUT, 0):
                    with self._using_link, contextlib.suppress(ConnectionError):  # The next read says why.
                        self._link.send(b"\n")
            finally:
                self._writing.release()

    def process_frame(self, frame: Frame, _data: bytes) -> None:
        if frame.cmd == "ERROR":
            self._error, self.running = self._error_in(frame.headers), False
        elif frame.cmd == "RECEIPT" and frame.headers.get("receipt-id") == "bye":
            self.running = False
        elif frame.cmd != "heartbeat" and self.running:  # ActiveMQ goes on after an ERROR.
            if frame.cmd == "CONNECTED":
                self._agree(frame.headers)
            self._inbox.put(frame)

    def _agree(self, greeting: dict[str, str]) -> None:
        self.greeting = greeting
        sends, wants = map(int, greeting.get("heart-beat", "0,0").split(","))
        if wants:  # Beating twice as often as agreed suits ActiveMQ, which allows no slack.
            self._beat_interval = max(self._offer_ms, wants) / 2000
        if sends:
            self._longest_silence = max(self._offer_ms, sends) / 1000 * _GRACE

    def _error_in(self, headers: dict[str, str]) -> Error:
        """Other brokers give no `retry`, so their ERROR is final if it answers a CONNECT or names a frame."""
        reason = headers.get("message", "the broker sent an ERROR")
        usual = "false" if "receipt-id" in headers or not self.greeting else "true"
        return Lost(reason) if headers.get("retry", usual) == "true" else Refused(reason, headers.get("code"))

    def cleanup(self) -> None:
        self.abort()
        with self._using_link:
            self._link.close()
        self._inbox.put(self._error)
        self._ended.set()
