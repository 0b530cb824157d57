"""TLS between a TCP transport and a protocol.

Twisted's own layer cannot half-close and does not say when its output has reached the kernel. This
one encrypts at once and keeps no output, so producers and pauses act on the TCP transport itself.
"""

import asyncio
import contextlib
import ssl
from collections.abc import Iterable
from typing import Any

import structlog
from twisted.internet.interfaces import IHalfCloseableProtocol, ISSLTransport
from twisted.internet.protocol import Protocol, connectionDone
from twisted.python.failure import Failure
from zope.interface import implementer

from broker.net.tls.certificates import plain_reason

log = structlog.get_logger()

_RECORD = 16 * 2**10  # a memory BIO never shrinks, so it is filled a record at a time
_ALERT_PATIENCE = 1  # seconds


@implementer(IHalfCloseableProtocol, ISSLTransport)
class TlsLayer(Protocol):
    """The socket's protocol, and the transport of `inner`, which is connected before the handshake."""

    transport: Any

    def __init__(self, inner: Any, context: ssl.SSLContext, handshake_timeout: float) -> None:
        self._inner = inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._handshake_timeout = handshake_timeout
        self._shaking_hands = True
        self._early_output = b""
        self._ends_after_handshake = False
        self._input_ended = False
        self._closed = False  # nothing more is encrypted or decrypted

    # The socket's protocol

    def connectionMade(self) -> None:
        self._deadline = self._abort_after(self._handshake_timeout)
        self._inner.makeConnection(self)

    def dataReceived(self, data: bytes) -> None:
        if self._closed or self._input_ended:
            return
        self._incoming.write(data)
        records, failure, said_goodbye = [], None, False
        try:
            if self._shaking_hands:
                self._tls.do_handshake()
                self._begin()
            while not (self._closed or said_goodbye):
                records.append(self._tls.read(_RECORD))
                said_goodbye = not records[-1]
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            failure = error
        self._flush()
        if plain := b"".join(records):
            self._inner.dataReceived(plain)
        if failure:
            self._fail(failure)
        elif said_goodbye:
            self.readConnectionLost()

    def _begin(self) -> None:
        self._shaking_hands = False
        self._deadline.cancel()
        self.write(self._early_output)
        if self._ends_after_handshake:
            self.loseWriteConnection()

    def readConnectionLost(self) -> None:
        if self._input_ended:
            return
        self._input_ended = True
        if self._shaking_hands or not IHalfCloseableProtocol.providedBy(self._inner):
            self.loseConnection()
        else:
            self._inner.readConnectionLost()

    def writeConnectionLost(self) -> None:
        self._inner.writeConnectionLost()

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._closed = True
        self._deadline.cancel()
        inner, self._inner = self._inner, None  # a cycle would keep OpenSSL's buffers until a collection
        inner.connectionLost(reason)

    # The inner protocol's transport

    def __getattr__(self, name: str) -> Any:
        return getattr(self.transport, name)

    def write(self, data: bytes) -> None:
        if self._closed:
            return
        if self._shaking_hands:
            self._early_output += data
            return
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[self._tls.write(rest[:_RECORD]) :]
                self._flush()
        except ssl.SSLError as error:
            self._fail(error)

    def writeSequence(self, pieces: Iterable[bytes]) -> None:
        self.write(b"".join(pieces))

    def loseWriteConnection(self) -> None:
        if self._shaking_hands:
            self._ends_after_handshake = True
        elif not self._closed:
            self._close()
            self.transport.loseWriteConnection()

    def loseConnection(self) -> None:
        self._close()
        self.transport.loseConnection()

    def getPeerCertificate(self) -> bytes | None:
        return self._tls.getpeercert(binary_form=True)

    def _close(self) -> None:
        if not (self._closed or self._shaking_hands):
            with contextlib.suppress(ssl.SSLError):  # it wants the client's close_notify too
                self._tls.unwrap()
        self._flush()
        self._closed = True
        # Later writes are dropped, and a producer must not be told that they have gone out.
        self.transport.unregisterProducer()

    def _flush(self) -> None:
        if self._outgoing.pending:
            self.transport.write(self._outgoing.read())

    def _fail(self, error: ssl.SSLError) -> None:
        address = self.transport.getPeer()
        log.warning("TLS failed", peer=f"{address.host}:{address.port}", reason=plain_reason(error))
        self.loseConnection()
        self._deadline.cancel()
        self._deadline = self._abort_after(_ALERT_PATIENCE)

    def _abort_after(self, seconds: float) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, self.transport.abortConnection)
