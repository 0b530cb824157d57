"""Carries sessions over WebSocket.

`WebSocketProtocol` is the TCP transport with an HTTP handshake at the start, and with framing on the way in
and out. wsproto does the parsing. The classes before it add what a STOMP server needs, and do no I/O.
"""

import asyncio
import re
from collections.abc import Iterable
from typing import Any

from twisted.internet.interfaces import IAddress
from twisted.internet.protocol import ServerFactory, connectionDone
from twisted.python.failure import Failure
from wsproto.connection import Connection, ConnectionState, ConnectionType
from wsproto.events import (
    AcceptConnection,
    BytesMessage,
    CloseConnection,
    Event,
    Message,
    Ping,
    Request,
    TextMessage,
)
from wsproto.extensions import Extension
from wsproto.frame_protocol import CloseReason, Opcode, RsvBits
from wsproto.handshake import H11Handshake
from wsproto.utilities import RemoteProtocolError

from broker.config import Settings
from broker.model.errors import ClientError, quoted
from broker.model.hosts import client_behind, is_loopback
from broker.stomp.heartbeat import Watchdog
from broker.stomp.sessions import Sessions
from broker.stomp.transports.tcp import StompProtocol

_WEB_ORIGIN = re.compile(r"(?P<scheme>https?)://(?P<host>[\w.-]+|\[[0-9a-f:.]+\])(?P<port>:[0-9]+)?")
_DEFAULT_PORTS = {"http": 80, "https": 443}


class Origins:
    """Decides which web pages may open a WebSocket. Without a check, any page that a user visits could."""

    def __init__(self, allowed: Iterable[str]) -> None:
        self._patterns = [_pattern(entry) for entry in allowed]

    def allow(self, origin: str | None) -> bool:
        """Whether a handshake with this Origin header is accepted. Pages on this machine always are."""
        if origin is None:  # The client is not a browser.
            return True
        spellings = [origin.lower()]
        if web := _WEB_ORIGIN.fullmatch(spellings[0]):
            if is_loopback(web["host"].strip("[]")):
                return True
            if not web["port"]:
                spellings.append(f"{web[0]}:{_DEFAULT_PORTS[web['scheme']]}")
        return any(pattern.fullmatch(spelling) for pattern in self._patterns for spelling in spellings)


def _pattern(entry: str) -> re.Pattern[str]:
    """Compiles one entry of `ws_origins`.

    Case and any path are ignored, and an entry with no scheme stands for both http and https.
    """
    scheme, separator, address = entry.strip().lower().rpartition("://")
    host = address.partition("/")[0]
    if separator:
        return re.compile(_glob(f"{scheme}://{host}"))
    return re.compile(_glob(host) if host in ("*", "null") else f"https?://{_glob(host)}")


def _glob(text: str) -> str:
    return ".*".join(map(re.escape, text.split("*")))


_SUBPROTOCOLS = ("v12.stomp", "v11.stomp", "v10.stomp", "stomp")
_LONGEST_REQUEST = 64 * 2**10
_LONGEST_ORIGIN = 300  # A host name has at most 253 characters.


class Refusal(Exception):
    """The WebSocket handshake has failed. `response` is the HTTP answer that says why."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        head = f"HTTP/1.1 {status} {reason}\r\nSec-WebSocket-Version: 13\r\nContent-Length: 0\r\n\r\n"
        self.response = head.encode()


class HttpHandshake:
    """Reads the HTTP request that opens a WebSocket, checks its origin, and makes the response."""

    def __init__(self, origins: Origins) -> None:
        self.forwarded_for = ""  # This is the request's X-Forwarded-For header.
        self._origins = origins
        # The request is gathered here, since wsproto gathers only 16 KiB and cookies can be longer.
        self._input = b""

    def receive(self, data: bytes) -> tuple[bytes, bytes] | None:
        """Takes more of the request. Raises Refusal.

        Returns None until the request is whole, and then the response and the input that followed the
        request.
        """
        self._input += data
        head, end, rest = self._input.partition(b"\r\n\r\n")
        if len(head) > _LONGEST_REQUEST:
            raise Refusal(431, "the request is too long")
        return (self._answer(head + end), rest) if end else None

    def _answer(self, head: bytes) -> bytes:
        handshake = H11Handshake(ConnectionType.SERVER)
        try:
            handshake.receive_data(head)
        except RemoteProtocolError as error:
            raise Refusal(400, str(error)) from None
        except UnicodeError:
            raise Refusal(400, "a header is wrongly encoded") from None
        request = next(handshake.events())
        assert isinstance(request, Request)
        for origin in (value.decode("latin-1") for name, value in request.extra_headers if name == b"origin"):
            if len(origin) > _LONGEST_ORIGIN or not self._origins.allow(origin):
                raise Refusal(403, f"origin {quoted(origin)} is not in ws_origins")
        hops = (value for name, value in request.extra_headers if name == b"x-forwarded-for")
        self.forwarded_for = b",".join(hops).decode("latin-1")
        subprotocol = next((name for name in _SUBPROTOCOLS if name in request.subprotocols), None)
        return handshake.send(AcceptConnection(subprotocol))


class RawPayload(Extension):
    """Takes the payload before wsproto can decode it, since stomp.py sends binary bodies in text messages."""

    name = "raw-payload"  # This extension is never negotiated with the client.
    _latest = b""
    _is_control = False

    def take(self) -> bytes:
        """Returns the bytes that the latest Message event would have held."""
        payload, self._latest = self._latest, b""
        return payload

    def enabled(self) -> bool:
        return True

    def offer(self) -> bool:
        return False

    def frame_inbound_header(
        self, proto: object, opcode: Opcode, rsv: RsvBits, payload_length: int
    ) -> RsvBits:
        self._is_control = opcode.iscontrol()
        return RsvBits(rsv1=False, rsv2=False, rsv3=False)

    def frame_inbound_payload_data(self, proto: object, data: bytes) -> bytes:
        if self._is_control:
            return data
        self._latest = data
        return b""


_WHOLE_GREETING = re.compile(rb"[\r\n]*(?:CONNECT|STOMP)\r?\n(?:[^\r\n]+\r?\n)*\r?\n")
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_CONTENT_LENGTH = re.compile(rb"\ncontent-length: *([0-9]{1,20})")


class LostNuls:
    """Puts back the NUL that React Native strips from the end of each text message.

    Such a client is known by its first frame, which is a whole CONNECT that lacks only the NUL. From then on
    the end of a text message ends a frame, unless its head or its content-length shows that more is to come.
    A client that turns out to send its own NULs is left alone for good.
    """

    def __init__(self, longest_head: int) -> None:
        self.is_possible = True  # Once this is false, there is no need to call `mend`.
        self.is_seen = False
        self._longest_head = longest_head
        self._opening = b""  # These are the first bytes of the unfinished frame.
        self._size = 0  # This counts all its bytes.
        self._is_in_binary = False  # A binary message has begun and not ended.

    def mend(self, payload: bytes, event: Message[Any]) -> bytes:
        """Returns a piece of a message, with a NUL after it if a frame ends there."""
        if not isinstance(event, TextMessage):
            # A binary message keeps its NULs, and has no reason to begin with one.
            if not self.is_seen or (not self._size and payload.startswith(b"\0") and not self._is_in_binary):
                self.is_possible = self.is_seen = False
            self._opening, self._size, self._is_in_binary = b"", 0, not event.message_finished
            return payload
        if b"\0" in payload:
            self.is_possible = self.is_seen = False
            return payload
        piece = payload if self._size else payload.lstrip(b"\r\n")
        self._opening += piece[: self._longest_head - len(self._opening)]
        self._size += len(piece)
        if not (event.message_finished and self._size):
            return payload
        if not self._is_whole():
            self.is_possible = self.is_seen
            return payload
        self.is_seen, self._opening, self._size = True, b"", 0
        return payload + b"\0"

    def _is_whole(self) -> bool:
        if not self.is_seen:
            return bool(_WHOLE_GREETING.fullmatch(self._opening))
        if not (blank := _END_OF_HEAD.search(self._opening)):
            return False
        length = _CONTENT_LENGTH.search(self._opening, 0, blank.start())
        if not (length and self._opening.startswith(b"SEND")):
            return True
        return self._size - blank.end() >= int(length[1])


def message_of(frame: bytes) -> TextMessage | BytesMessage:
    """Wraps a STOMP frame in a text message, or in a binary one if it is not UTF-8."""
    try:
        return TextMessage(frame.decode())
    except UnicodeDecodeError:
        return BytesMessage(frame)


# A quiet client is pinged within two ticks of this many seconds, since proxies often cut a socket that is
# idle for 60.
_IDLE_TICK = 15
# At most this many pings and pongs wait, or a client that pings and never reads would fill the memory.
_MOST_UNSENT_CONTROLS = 64
_PROMISED_BEAT = re.compile(rb"CONNECTED\n(?:.+\n)*?heart-beat:[0-9]+,([0-9]+)\n")


class WebSocketProtocol(StompProtocol):
    """Joins one WebSocket to its `Session`.

    Input is passed on as one stream of bytes, so STOMP frames may span messages or share one. Each frame of
    output is a message of its own.
    """

    def __init__(self, sessions: Sessions, origins: Origins, settings: Settings) -> None:
        super().__init__(sessions)
        # This is None once the handshake is over.
        self._handshake: HttpHandshake | None = HttpHandshake(origins)
        self._settings = settings
        self._payload = RawPayload()
        self._nuls = LostNuls(settings.max_header_size)
        self._framing = Connection(ConnectionType.SERVER, [self._payload])
        self._refusal = ""  # If the handshake failed, this says why.
        self._violation: CloseConnection | None = None  # If the client broke the framing, this says how.
        self._unsent_controls = 0
        # A hidden tab's timers are too slow for heart-beats, but the browser still answers pings.
        self._quiet = Watchdog(lambda: self._send_control(Ping()))
        self._greeted = False
        # Output waits here until the handshake is over, so a session that is refused at once can still say
        # why.
        self._early_output = b""

    @property
    def _is_open(self) -> bool:
        return self._framing.state is ConnectionState.OPEN and not self._refusal

    def connectionMade(self) -> None:
        loop = asyncio.get_running_loop()
        self._deadline = loop.call_later(self._settings.connect_timeout, self.transport.abortConnection)
        super().connectionMade()

    def dataReceived(self, data: bytes) -> None:
        if self._handshake:
            self._shake_hands(self._handshake, data)
        elif self._is_open and not self._violation:
            self._unframe(data)

    def _shake_hands(self, handshake: HttpHandshake, data: bytes) -> None:
        try:
            if not (accepted := handshake.receive(data)):
                return
            response, rest = accepted[0] + self._early_output, accepted[1]
        except Refusal as refusal:
            response, rest, self._refusal = refusal.response, b"", str(refusal)
        self._handshake = None
        self._deadline.cancel()
        self.transport.write(response)
        # The session has ended during the handshake.
        if self._framing.state is ConnectionState.LOCAL_CLOSING:
            super()._end_output()
        elif self._refusal:
            self._session.lost(f"WebSocket refused: {self._refusal}")
        else:
            host, _, port = self.peer.rpartition(":")
            client = client_behind(host, handshake.forwarded_for, self._settings.trusted_proxies)
            self.peer = f"{client}:{port}"
            self._sessions.note_address(self._session, self)
            self._unframe(rest)

    def _unframe(self, data: bytes) -> None:
        """Takes WebSocket frames, answers their pings, and passes their payload to the session."""
        self._framing.receive_data(data)
        payload = []
        for event in self._framing.events():
            if isinstance(event, Message):
                piece = self._payload.take()
                payload.append(self._nuls.mend(piece, event) if self._nuls.is_possible else piece)
            elif isinstance(event, Ping):
                self._send_control(event.response())
            # The client's own close would have changed the state, so this is wsproto's report of bad framing.
            elif isinstance(event, CloseConnection) and self._is_open:
                self._violation = event
        self._quiet.active = True
        # Even an empty payload, as after a ping or a pong, tells the session that the client is alive.
        self._session.receive(b"".join(payload))
        if self._violation:
            self._session.fail(ClientError(f"bad WebSocket frame: {self._violation.reason}"))
        # A browser discards whatever is sent after its close, so the session need not wait to write more.
        elif self._framing.state is ConnectionState.REMOTE_CLOSING:
            self._session.lost("the client closed the WebSocket")

    def resumeProducing(self) -> None:
        self._unsent_controls = 0
        super().resumeProducing()

    def readConnectionLost(self) -> None:
        if self._handshake:
            self.transport.abortConnection()
        else:
            super().readConnectionLost()

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._deadline.cancel()
        self._quiet.stop()
        self._greeted = True  # This keeps a late CONNECTED from starting the pings.
        super().connectionLost(reason)

    def send(self, frames: list[bytes]) -> bool:
        """Writes each frame as a message.

        If the first is CONNECTED, its heart-beat sets the pace of pings.
        """
        if not self._greeted:
            self._greeted = True
            if promise := _PROMISED_BEAT.match(frames[0]):
                self._quiet.start(min(int(promise[1]) / 4000 or _IDLE_TICK, _IDLE_TICK), ticks=1)
        if self._is_open:  # A client that loses the NULs of its own text would lose those of ours.
            self._write(*map(BytesMessage if self._nuls.is_seen else message_of, frames))
        return False

    def try_to_send(self, frames: list[bytes]) -> bool:
        return False  # Its output always waits in Twisted's buffer.

    def _send_control(self, event: Event) -> None:
        self._unsent_controls += 1
        if self._is_open and self._unsent_controls <= _MOST_UNSENT_CONTROLS:
            self._write(event)

    def _end_output(self) -> None:
        if not self._refusal:
            self._write(
                CloseConnection(self._violation.code if self._violation else CloseReason.NORMAL_CLOSURE)
            )
        if not self._handshake:
            super()._end_output()

    def _write(self, *events: Event) -> None:
        output = b"".join(map(self._framing.send, events))
        if self._handshake:
            self._early_output += output
        else:
            self.transport.write(output)


class WebSocketFactory(ServerFactory):
    """Makes a `WebSocketProtocol` for each connection that a listener accepts."""

    noisy = False

    def __init__(self, sessions: Sessions, settings: Settings) -> None:
        self._sessions = sessions
        self._origins = Origins(settings.ws_origins)
        self._settings = settings

    def buildProtocol(self, addr: IAddress | None) -> WebSocketProtocol:
        return WebSocketProtocol(self._sessions, self._origins, self._settings)
