"""Sessions over WebSocket: the TCP wire, with framing on the way in and out."""

import asyncio
import re

from twisted.internet.interfaces import IAddress
from twisted.internet.protocol import ServerFactory, connectionDone
from twisted.python.failure import Failure

from broker.config import Settings
from broker.stomp.heartbeat import Watchdog
from broker.stomp.origins import Origins
from broker.stomp.sessions import Sessions
from broker.stomp.tcp import StompProtocol
from broker.stomp.websocket_codec import Codec, CodecOptions

_IDLE_TICK = 15  # seconds; a ping follows within two, and proxies often cut a socket idle for 60
_PROMISED_BEAT = re.compile(rb"CONNECTED\n(?:.+\n)*?heart-beat:[0-9]+,([0-9]+)\n")


class WebSocketProtocol(StompProtocol):
    def __init__(self, sessions: Sessions, options: CodecOptions, handshake_timeout: float) -> None:
        super().__init__(sessions)
        self._codec = Codec(options)
        self._handshake_timeout = handshake_timeout
        # A hidden tab's timers are too slow for heart-beats, but the browser still answers pings.
        self._quiet = Watchdog(self._ping)
        self._greeted = False
        # A session that is refused at once says why when the handshake is over.
        self._early_frames: list[bytes] = []
        self._ends_after_handshake = False

    def connectionMade(self) -> None:
        loop = asyncio.get_running_loop()
        self._deadline = loop.call_later(self._handshake_timeout, self.transport.abortConnection)
        self._codec.makeConnection(self.transport)  # type: ignore[no-untyped-call]
        super().connectionMade()

    def dataReceived(self, data: bytes) -> None:
        codec = self._codec
        was_shaking_hands = codec.is_shaking_hands
        payload = codec.decode(data)
        self._flush()
        if was_shaking_hands and not codec.is_shaking_hands:
            self._after_handshake()
        self._quiet.active = True
        self._session.receive(payload)  # even none, as from a ping or a pong, is a sign of life
        if codec.violation:
            self._session.fail(f"bad WebSocket frame: {codec.violation}")
        elif codec.refusal:
            self._session.lost(f"WebSocket refused: {codec.refusal}")
        elif codec.client_closed:  # a browser discards what arrives from now on
            self._session.lost("the client closed the WebSocket")

    def _after_handshake(self) -> None:
        self._deadline.cancel()
        if self._early_frames:
            self.send(self._early_frames)
        if self._ends_after_handshake:
            self._end_output()

    def resumeProducing(self) -> None:
        self._codec.unsent_controls = 0
        super().resumeProducing()

    def readConnectionLost(self) -> None:
        if self._codec.is_shaking_hands:
            self.transport.abortConnection()
        else:
            super().readConnectionLost()

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._deadline.cancel()
        self._quiet.stop()
        self._greeted = True  # so that a late CONNECTED starts no pings
        super().connectionLost(reason)

    def send(self, frames: list[bytes]) -> bool:
        if self._codec.is_shaking_hands:
            self._early_frames += frames
            return False
        if not self._greeted:
            self._greeted = True
            self._start_pinging(frames[0])
        self._codec.add_frames(frames)
        self._flush()
        return False

    def _start_pinging(self, greeting: bytes) -> None:
        if promise := _PROMISED_BEAT.match(greeting):
            self._quiet.start(min(int(promise[1]) / 4000 or _IDLE_TICK, _IDLE_TICK), ticks=1)

    def _ping(self) -> None:
        self._codec.add_ping()
        self._flush()

    def _end_output(self) -> None:
        if self._codec.is_shaking_hands:
            self._ends_after_handshake = True
            return
        self._codec.add_close()
        self._flush()
        super()._end_output()

    def _flush(self) -> None:
        if output := self._codec.take_output():
            self.transport.write(output)


class WebSocketFactory(ServerFactory):
    noisy = False

    def __init__(self, sessions: Sessions, settings: Settings) -> None:
        self._sessions = sessions
        self._options = CodecOptions(Origins(settings.ws_origins))
        self._handshake_timeout = settings.connect_timeout

    def buildProtocol(self, addr: IAddress | None) -> WebSocketProtocol:
        return WebSocketProtocol(self._sessions, self._options, self._handshake_timeout)
