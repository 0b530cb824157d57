"""Sessions over WebSocket: the TCP wire, with framing on the way in and out."""

import asyncio
import re

from twisted.internet.interfaces import IAddress
from twisted.internet.protocol import ServerFactory, connectionDone
from twisted.python.failure import Failure
from wsproto.connection import Connection, ConnectionState, ConnectionType
from wsproto.events import CloseConnection, Event, Message, Ping
from wsproto.frame_protocol import CloseReason

from broker.config import Settings
from broker.model.hosts import client_behind
from broker.stomp.heartbeat import Watchdog
from broker.stomp.sessions import Sessions
from broker.stomp.transports.origins import Origins
from broker.stomp.transports.tcp import StompProtocol
from broker.stomp.transports.websocket_codec import Handshake, RawPayload, Refusal, message_of

_IDLE_TICK = 15  # seconds; a ping follows within two, and proxies often cut a socket idle for 60
_MOST_UNSENT_CONTROLS = 64  # pings and pongs; a client that pings and never reads would fill the memory
_PROMISED_BEAT = re.compile(rb"CONNECTED\n(?:.+\n)*?heart-beat:[0-9]+,([0-9]+)\n")


class WebSocketProtocol(StompProtocol):
    """Input is one stream of bytes, passed on as it arrives. STOMP frames may span messages or share one."""

    def __init__(self, sessions: Sessions, origins: Origins, settings: Settings) -> None:
        super().__init__(sessions)
        self._handshake: Handshake | None = Handshake(origins)  # until it is over
        self._settings = settings
        self._payload = RawPayload()
        self._framing = Connection(ConnectionType.SERVER, [self._payload])
        self._refusal = ""  # why the handshake failed
        self._violation: CloseConnection | None = None  # how the client broke the framing
        self._unsent_controls = 0
        # A hidden tab's timers are too slow for heart-beats, but the browser still answers pings.
        self._quiet = Watchdog(lambda: self._send_control(Ping()))
        self._greeted = False
        self._early_output = b""  # a session that is refused at once says why when the handshake is over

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

    def _shake_hands(self, handshake: Handshake, data: bytes) -> None:
        try:
            if not (accepted := handshake.receive(data)):
                return
            response, rest = accepted[0] + self._early_output, accepted[1]
        except Refusal as refusal:
            response, rest, self._refusal = refusal.response, b"", str(refusal)
        self._handshake = None
        self._deadline.cancel()
        self.transport.write(response)
        if self._framing.state is ConnectionState.LOCAL_CLOSING:  # the session has ended meanwhile
            super()._end_output()
        elif self._refusal:
            self._session.lost(f"WebSocket refused: {self._refusal}")
        else:
            host, _, port = self.peer.rpartition(":")
            self.peer = (
                f"{client_behind(host, handshake.forwarded_for, self._settings.trusted_proxies)}:{port}"
            )
            self._sessions.note_address(self._session, self)
            self._unframe(rest)

    def _unframe(self, data: bytes) -> None:
        self._framing.receive_data(data)
        payload = []
        for event in self._framing.events():
            if isinstance(event, Message):
                payload.append(self._payload.take())
            elif isinstance(event, Ping):
                self._send_control(event.response())
            elif isinstance(event, CloseConnection) and self._is_open:  # so it is not the client's own
                self._violation = event
        self._quiet.active = True
        self._session.receive(b"".join(payload))  # even none, as from a ping or a pong, is a sign of life
        if self._violation:
            self._session.fail(f"bad WebSocket frame: {self._violation.reason}")
        elif self._framing.state is ConnectionState.REMOTE_CLOSING:  # a browser discards what comes now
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
        self._greeted = True  # so that a late CONNECTED starts no pings
        super().connectionLost(reason)

    def send(self, frames: list[bytes]) -> bool:
        if not self._greeted:
            self._greeted = True
            if promise := _PROMISED_BEAT.match(frames[0]):
                self._quiet.start(min(int(promise[1]) / 4000 or _IDLE_TICK, _IDLE_TICK), ticks=1)
        if self._is_open:
            self._write(*map(message_of, frames))
        return False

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
    noisy = False

    def __init__(self, sessions: Sessions, settings: Settings) -> None:
        self._sessions = sessions
        self._origins = Origins(settings.ws_origins)
        self._settings = settings

    def buildProtocol(self, addr: IAddress | None) -> WebSocketProtocol:
        return WebSocketProtocol(self._sessions, self._origins, self._settings)
