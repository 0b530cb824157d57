"""Implements `hoofbeat send`, `cancel` and `receive`, and the stomp.py connection that they use."""

import io
import itertools
import logging
import math
import os
import queue
import re
import signal
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, Self

import click

from broker.cli.options import check_text, connection_options, header_option
from broker.model.errors import ClientError
from broker.model.text import unmarked
from frames import Frame

_CONNECT_TIMEOUT = 10  # seconds
_SIGNAL_CHECK = 0.1  # seconds
_READ_SIZE = 2**20  # stomp.py copies an unfinished frame at each read, so small reads would be slow.

_SUBSCRIPTION = "receive"
_PREFETCH_HEADERS = frozenset({"prefetch-count", "activemq.prefetchSize"})
_PREFETCH = 100
_STOP_GRACE = 1  # seconds that Ctrl-C allows for the message being written
_FINISH_TIMEOUT = 30
# This matches control characters other than tab and newline, and those that reorder the text around them.
_HARMFUL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Connection:
    """A STOMP 1.2 connection, read from the calling thread. Every failure is a ClickException."""

    def __init__(self, host: str, port: int, login: str | None, passcode: str | None) -> None:
        self._host, self._port = host.strip("[]"), port
        self._address = f"[{self._host}]:{port}" if ":" in host else f"{host}:{port}"
        self._credentials = {"login": login, "passcode": passcode}
        self._inbox = _Inbox()

    def __enter__(self) -> Self:
        # The socket is opened here, because stomp.py keeps the reason for a failure to its log.
        try:
            self._socket = socket.create_connection((self._host, self._port), _CONNECT_TIMEOUT)
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise click.ClickException(f"cannot reach a broker at {self._address}: {reason}") from None
        self._socket.settimeout(None)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _keep_alive(self._socket)
        self._protocol = _start_stomp(self._socket, self._inbox)
        self.write("CONNECT", {"accept-version": "1.2", "host": self._host, **self._credentials})
        self._expect("CONNECTED", _CONNECT_TIMEOUT)
        return self

    def __exit__(self, *_: object) -> None:
        # This ends stomp.py's thread, which closes the socket.
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def write(self, command: str, headers: Mapping[str, object], body: bytes = b"") -> None:
        from stomp.exception import NotConnectedException  # type: ignore[import-untyped]

        if self._inbox.failure:
            self._fail()
        try:
            self._protocol.send_frame(command, dict(headers), body)
        # stomp.py raises AttributeError if the socket has just gone.
        except (OSError, NotConnectedException, AttributeError):
            # The broker's ERROR, if it sent one, explains more than a broken pipe does.
            self._expect("ERROR", _CONNECT_TIMEOUT)

    def read(self, timeout: float | None = None) -> Frame | None:
        """Waits for the broker's next frame and returns it, or None after `wake`."""
        deadline = time.monotonic() + (timeout or math.inf)
        while True:
            # A signal that lands on stomp.py's thread is handled only when this one stops waiting.
            with suppress(queue.Empty):
                frame = self._inbox.frames.get(timeout=_SIGNAL_CHECK)
                break
            if time.monotonic() > deadline:
                raise click.ClickException(f"no STOMP answer from {self._address} in {timeout} s")
        if self._inbox.failure and frame is self._inbox.failure:
            self._fail()
        return frame

    def wake(self) -> None:
        """Makes `read` return. A signal handler may call this."""
        self._inbox.frames.put(None)

    def finish(self, timeout: float | None = None) -> None:
        """Disconnects, and waits for the RECEIPT, which vouches for every earlier frame as well."""
        self.write("DISCONNECT", {"receipt": "finished"})
        self._expect("RECEIPT", timeout)

    def call(self, command: str, headers: Mapping[str, object]) -> Frame:
        """Writes a frame, and returns its RECEIPT."""
        self.write(command, {**headers, "receipt": "done"})
        return self._expect("RECEIPT", None)

    def _expect(self, command: str, timeout: float | None) -> Frame:
        """Reads and discards frames until one has this command, and returns that."""
        while not (frame := self.read(timeout)) or frame.command != command:
            pass
        return frame

    def _fail(self) -> NoReturn:
        """Raises the broker's ERROR as one printable line, or else says that the connection was lost."""
        failure = self._inbox.failure
        if not failure or failure.command != "ERROR":
            raise click.ClickException(f"lost the connection to {self._address}")
        text = failure.headers.get("message") or failure.body.decode(errors="replace")
        line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
        raise click.ClickException(f"the broker says: {line}")


class _Inbox:
    """A stomp.py listener, which passes frames from stomp.py's thread to the command's."""

    def __init__(self) -> None:
        self.frames: queue.SimpleQueue[Frame | None] = queue.SimpleQueue()
        # The failure is an ERROR or the connection's end. It is queued too, so that earlier frames are read
        # first.
        self.failure: Frame | None = None

    def on_message(self, frame: Any) -> None:
        self.frames.put(Frame(frame.cmd, frame.headers, frame.body))

    on_connected = on_receipt = on_message

    def on_error(self, frame: Any) -> None:
        self._end(Frame(frame.cmd, frame.headers, frame.body))

    def on_disconnected(self) -> None:
        self._end(Frame("DISCONNECT"))

    def _end(self, failure: Frame) -> None:
        if not self.failure:
            self.failure = failure
            self.frames.put(failure)


def _keep_alive(link: socket.socket) -> None:
    """Turns on TCP keep-alive, which notices a vanished host in a minute.

    STOMP's heart-beats are not used, since they would also give up on a long, slow frame.
    """
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}.items():
        if hasattr(socket, name):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _start_stomp(link: socket.socket, listener: _Inbox) -> Any:
    """Starts stomp.py's reading thread on an open socket, and returns the object that writes frames."""
    # stomp.py is imported late, so that `serve` does not pay for it, and without its slow look-ups of this
    # machine's name.
    os.environ["STOMP_SKIP_HOSTNAME_SCAN"] = "1"
    import stomp  # type: ignore[import-untyped]

    logging.getLogger("stomp.py").disabled = True
    transport = stomp.transport.Transport(auto_decode=False, recv_bytes=_READ_SIZE)
    transport.socket = link
    transport.set_listener("inbox", listener)
    protocol = stomp.protocol.Protocol12(transport)
    transport.start()
    return protocol


@click.command()
@click.argument("destination", metavar="DEST", callback=check_text)
@click.argument("body", required=False)
@click.option("--lines", is_flag=True, help="Send each line as a message of its own.")
@header_option("SEND")
@connection_options
def send(destination: str, body: str | None, lines: bool, headers: dict[str, str], **broker: Any) -> None:
    """Send BODY, or standard input, to DEST.

    The exit status is 0 only once the broker has confirmed every message.
    """
    with Connection(**broker) as connection:
        for message in _bodies(body, lines):
            framing = {"destination": destination, "content-length": len(message)}
            connection.write("SEND", {**headers, **framing}, message)
        connection.finish()


def _bodies(body: str | None, lines: bool) -> Iterator[bytes]:
    """Yields what to send, from the argument or else standard input: the whole of it, or each line."""
    if body is None and sys.stdin is None:
        raise click.UsageError("give a BODY, since standard input is closed")
    source = sys.stdin.buffer if body is None else io.BytesIO(os.fsencode(body))
    try:
        if lines:
            first = unmarked(source.readline())
            for line in itertools.chain([first] if first else [], source):
                yield line[:-2] if line.endswith(b"\r\n") else line.removesuffix(b"\n")
        else:
            yield source.read()
    except ClientError as error:
        raise click.ClickException(str(error)) from None
    except OSError as error:
        raise click.ClickException(f"cannot read standard input: {error.strerror}") from None


@click.command()
@click.argument("destination", metavar="DEST", callback=check_text)
@click.argument("key", callback=check_text)
@connection_options
def cancel(destination: str, key: str, **broker: Any) -> None:
    """Cancel what waits for DEST with the replace-id KEY.

    That may be a ready, delayed or repeating message. The exit status is 1 if there is none.
    """
    with Connection(**broker) as connection:
        receipt = connection.call("SEND", {"destination": destination, "cancel-id": key}).headers
        connection.finish()
    held = "a consumer holds a message with that key, which will not be delivered again"
    if receipt.get("cancelled", "0") == "0":
        raise click.ClickException(held if "held" in receipt else "nothing is waiting with that key")
    click.echo(f"cancelled; {held}" if "held" in receipt else "cancelled")


@click.command()
@click.argument("destination", metavar="DEST", callback=check_text)
@click.option("-n", "--count", type=click.IntRange(min=1), metavar="N", help="Exit after N messages.")
@header_option("SUBSCRIBE", reserved=("id", "ack"))
@connection_options
def receive(destination: str, count: int | None, headers: dict[str, str], **broker: Any) -> None:
    """Print the bodies of DEST's messages, one to a line.

    It runs until Ctrl-C, or -n. A message is acknowledged only after it has been written.
    """
    if sys.stdout is None:
        raise click.UsageError("standard output is closed")
    if _PREFETCH_HEADERS.isdisjoint(headers):
        # With -n messages come one at a time, because one that is fetched and handed back is marked as
        # redelivered.
        headers = {**headers, "prefetch-count": "1" if count else str(_PREFETCH)}
    elif count:
        raise click.UsageError("-n sets the prefetch itself")
    subscription = {"destination": destination, "id": _SUBSCRIPTION, "ack": "client-individual"}

    with suppress(KeyboardInterrupt), Connection(**broker) as connection:
        failure = None
        try:
            with _until_stopped(connection) as messages:
                connection.write("SUBSCRIBE", {**headers, **subscription})
                _take(messages, count, connection)
        except (KeyboardInterrupt, BrokenPipeError):
            pass
        except OSError as error:
            failure = click.ClickException(f"cannot write to standard output: {error.strerror}")
        # Closing with messages unread would reset the socket, and could lose the last ACKs.
        connection.finish(_FINISH_TIMEOUT)
        if failure:
            raise failure


def _take(messages: Iterator[Frame], count: int | None, connection: Connection) -> None:
    """Prints each message and then ACKs it, until there have been `count` or a browse ends."""
    is_terminal = sys.stdout.isatty()
    for number, message in enumerate(messages, start=1):
        if message.headers.get("browser") == "end":
            return
        _write_out((_harmless(message.body) if is_terminal else message.body) + b"\n")
        if number == count:
            # This goes before the ACK, which would make room for one more message.
            connection.write("UNSUBSCRIBE", {"id": _SUBSCRIPTION, "drain": "true"})
        connection.write("ACK", {"id": message.headers.get("ack")})
        if number == count:
            return


@contextmanager
def _until_stopped(connection: Connection) -> Iterator[Iterator[Frame]]:
    """Gives an iterator of messages that ends at Ctrl-C or SIGTERM.

    The signal takes effect between messages, so that what was printed is acknowledged.
    """
    stopping = False

    def stop(*_: object) -> None:
        nonlocal stopping
        stopping = True
        connection.wake()
        signal.alarm(_STOP_GRACE)  # The alarm interrupts a write to a pipe that nobody reads.

    def messages() -> Iterator[Frame]:
        while (frame := connection.read()) and not stopping:
            if frame.command == "MESSAGE":
                yield frame

    previous = {signal.SIGALRM: signal.signal(signal.SIGALRM, signal.default_int_handler)}
    previous |= {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield messages()
    finally:
        signal.alarm(0)
        for number, handler in previous.items():
            signal.signal(number, handler)


def _write_out(data: bytes) -> None:
    """Writes to standard output with no buffer.

    So nothing is acknowledged before it is written, or left to be flushed into a closed pipe at exit.
    """
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(sys.stdout.fileno(), rest) :]


def _harmless(body: bytes) -> bytes:
    """Escapes whatever in a body could drive a terminal, or cannot be shown on it."""
    text = body.decode(errors="backslashreplace")
    text = _HARMFUL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    return text.encode(sys.stdout.encoding, errors="backslashreplace")
