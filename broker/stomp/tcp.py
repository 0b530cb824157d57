"""Sessions over TCP, with or without TLS."""

import asyncio
from typing import Any

from twisted.internet.interfaces import IAddress, IHalfCloseableProtocol, IPullProducer
from twisted.internet.protocol import Protocol, ServerFactory, connectionDone
from twisted.python.failure import Failure
from zope.interface import implementer

from broker.stomp.sessions import Sessions

_LINGER = 2  # seconds that a client gets to read the last frames and close its side


@implementer(IHalfCloseableProtocol, IPullProducer)
class StompProtocol(Protocol):
    transport: Any

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._input_ended = False
        self._output_ended = False
        self._linger: asyncio.TimerHandle | None = None

    def connectionMade(self) -> None:
        address = self.transport.getPeer()
        self.peer = f"{address.host}:{address.port}"
        self.transport.setTcpNoDelay(True)
        self.transport.setTcpKeepAlive(True)
        self._session = self._sessions.open(self)
        # A pull producer is told each time the buffer has all gone to the socket.
        self.transport.registerProducer(self, streaming=False)

    def dataReceived(self, data: bytes) -> None:
        self._session.receive(data)

    def resumeProducing(self) -> None:
        self._session.drained()

    def stopProducing(self) -> None:
        """connectionLost follows."""

    def readConnectionLost(self) -> None:
        self._input_ended = True
        self._session.input_ended()
        self._close_if_both_ended()

    def writeConnectionLost(self) -> None:
        self._output_ended = True
        self._close_if_both_ended()

    def _close_if_both_ended(self) -> None:
        if self._input_ended and self._output_ended:
            self.transport.loseConnection()

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._input_ended = True
        if self._linger:
            self._linger.cancel()
        self._session.lost("the connection was lost")
        self._sessions.socket_closed(self)

    # The session's wire

    def send(self, frames: list[bytes]) -> None:
        self.transport.write(b"".join(frames))

    def set_reading(self, reading: bool) -> None:
        if not self._input_ended:
            (self.transport.resumeProducing if reading else self.transport.pauseProducing)()

    def finish(self) -> None:
        if self.transport.connected:
            self.transport.unregisterProducer()
            self._end_output()
            self._linger = asyncio.get_running_loop().call_later(_LINGER, self.transport.abortConnection)

    def _end_output(self) -> None:
        """Close the writing side only: a full close with unread input would discard the last frames."""
        self.transport.loseWriteConnection()


class StompFactory(ServerFactory):
    noisy = False

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    def buildProtocol(self, addr: IAddress | None) -> StompProtocol:
        return StompProtocol(self._sessions)
