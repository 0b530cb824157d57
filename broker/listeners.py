"""The ports that a node listens on."""

from collections.abc import Callable
from functools import partial
from typing import Any

from twisted.internet.error import CannotListenError
from twisted.internet.interfaces import IAddress
from twisted.internet.protocol import Factory, ServerFactory

from broker.config import Settings
from broker.descriptors import Descriptors
from broker.model.errors import StartupError
from broker.stomp.sessions import Sessions
from broker.stomp.tcp import StompFactory
from broker.tls.certificates import Certificates
from broker.tls.layer import TlsLayer

_BACKLOG = 4096


class Listeners:
    def __init__(self, reactor: Any, settings: Settings) -> None:
        """Loads the certificates. Raises StartupError."""
        self.addresses: dict[str, str] = {}  # of the open ports, by scheme
        self._reactor = reactor
        self._settings = settings
        self._certificates = Certificates(settings) if settings.tls_cert else None
        self._descriptors = Descriptors()
        self._ports: list[Any] = []

    def open(self, sessions: Sessions, site: Callable[[], Factory[Any]]) -> None:
        settings, certificates = self._settings, self._certificates
        stomp, websocket = partial(StompFactory, sessions), partial(_websocket, sessions, settings)
        # STOMP is last, so that whoever waits for its port finds the others open.
        self._listen("http", "HTTP", settings.http_port, site)
        self._listen("https", "HTTPS", settings.https_port, site, certificates)
        self._listen("ws", "WebSocket", settings.ws_port, websocket)
        self._listen("wss", "WebSocket over TLS", settings.wss_port, websocket, certificates)
        self._listen("tls", "STOMP over TLS", settings.tls_port, stomp, certificates)
        self._listen("stomp", "STOMP", settings.port, stomp)

    def reload_certificates(self, settings: Settings) -> None:
        """Raises StartupError, changing nothing, if the files are bad."""
        if self._certificates:
            self._certificates.reload(settings)

    def close(self) -> None:
        for port in self._ports:
            port.stopListening()

    def _listen(
        self,
        scheme: str,
        purpose: str,
        port: int,
        factory: Callable[[], Factory[Any]],
        certificates: Certificates | None = None,
    ) -> None:
        if not port:
            return
        host = self._settings.host
        entrance = _Entrance(factory(), self._descriptors, certificates, self._settings.connect_timeout)
        try:
            self._ports.append(self._reactor.listenTCP(port, entrance, backlog=_BACKLOG, interface=host))
        except CannotListenError as error:
            cause = error.socketError.strerror
            raise StartupError(f"cannot listen for {purpose} on {host}:{port}: {cause}") from None
        self.addresses[scheme] = f"{host}:{port}"


def _websocket(sessions: Sessions, settings: Settings) -> Factory[Any]:
    # autobahn is slow to import and large, so only a node that uses it pays for it.
    from broker.stomp.websocket import WebSocketFactory

    return WebSocketFactory(sessions, settings)


class _Entrance(ServerFactory):
    """Turns clients away while descriptors are short, and puts the others behind TLS if asked to."""

    noisy = False

    def __init__(
        self,
        inner: Factory[Any],
        descriptors: Descriptors,
        certificates: Certificates | None,
        handshake_timeout: float,
    ) -> None:
        self._inner = inner
        self._descriptors = descriptors
        self._certificates = certificates
        self._handshake_timeout = handshake_timeout

    def startFactory(self) -> None:
        self._inner.doStart()

    def stopFactory(self) -> None:
        self._inner.doStop()

    def buildProtocol(self, addr: IAddress | None) -> Any:
        if not self._descriptors.admit_client():
            return None
        protocol = self._inner.buildProtocol(addr)
        if self._certificates:
            return TlsLayer(protocol, self._certificates.context, self._handshake_timeout)
        return protocol
