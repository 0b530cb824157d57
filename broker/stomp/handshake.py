"""What a CONNECT frame asks for, and the CONNECTED frame that answers it."""

import re
import socket
from dataclasses import dataclass

from broker.config import Settings
from broker.model.errors import ClientError, Code, quoted
from broker.stomp import heartbeat
from broker.stomp.dialects.dialect import dialect_of
from broker.stomp.headers import optional
from frames import Frame, Version, encode, unescape

# This fits a server's name or address, with or without a port, and whether or not its colons are escaped.
_SERVER = re.compile(r"[\w.:%\[\]\\-]+")
_ONE_WORD = re.compile(r"[\w-]+")


class NoSharedVersion(ClientError):
    """The client speaks no version of STOMP that the broker does. The ERROR frame lists the broker's."""


def _readings(text: str) -> tuple[str, ...]:
    """Returns a header's value as it was sent, and also unescaped if that differs.

    STOMP says that CONNECT's headers are not escaped, but some clients escape them.
    """
    return tuple(dict.fromkeys((text, unescape(text, Version.V1_2))))


def _check_virtual_host(host: str, settings: Settings) -> None:
    """Refuses a `host` that asks for another virtual host, whose client would share this one's queues.

    Many clients send the name or address that they dialled. One word may be either that or a virtual host, so
    it is taken for the server's name unless the operator has set `virtual_host`.
    """
    own = settings.virtual_host or "/"
    if host == own:
        return
    if settings.virtual_host and _ONE_WORD.fullmatch(host):
        is_server = host in ("localhost", settings.broker_name, socket.gethostname())
    else:
        is_server = bool(_SERVER.fullmatch(host))
    if not is_server:
        reason = f"there is no virtual host {quoted(host)} here; this broker is {quoted(own)} (virtual_host)"
        raise ClientError(reason, Code.FORBIDDEN)


@dataclass(frozen=True, slots=True)
class Handshake:
    """What a client asked for in its CONNECT, with the version and the heart-beats agreed."""

    version: Version
    sends_ms: int  # This is the time between the broker's heart-beats, or 0 for none.
    expects_ms: int  # This is the time between the client's heart-beats, or 0 for none.
    client_id: str
    logins: tuple[str, ...]  # This and the next have each reading of their header. See `_readings`.
    passwords: tuple[str, ...]
    request_id: str | None
    dedupe_window_ms: int  # A client has to know for how long a resend is safe.

    @staticmethod
    def read(frame: Frame, settings: Settings) -> "Handshake":
        headers = frame.headers
        offer = optional(headers, "accept-version") or Version.V1_0
        shared = [version for version in Version if version in map(str.strip, offer.split(","))]
        if not shared:
            raise NoSharedVersion(f"no STOMP version in {quoted(offer)} is one of 1.0, 1.1 and 1.2")
        client_id, login = optional(headers, "client-id") or "", optional(headers, "login") or ""
        if max(len(client_id), len(login)) > (longest := settings.max_name_length):
            raise ClientError(f"client-id or login is over {longest} characters (max_name_length)")
        if dialect_of(settings).is_rabbitmq and (host := optional(headers, "host")):
            _check_virtual_host(host, settings)
        return Handshake(
            shared[-1],
            *heartbeat.negotiate(headers.get("heart-beat", "")),
            client_id=client_id,
            logins=_readings(login),
            passwords=_readings(headers.get("passcode", "")),
            request_id=optional(headers, "request-id"),
            dedupe_window_ms=round(settings.dedupe_window * 1000),
        )

    def answer(self, server_name: str, connection_id: str, receipt: str | None) -> bytes:
        """Returns the CONNECTED frame, encoded."""
        headers = {
            "version": self.version,
            "server": server_name,
            "session": self.client_id or connection_id,
            "heart-beat": f"{self.sends_ms},{self.expects_ms}",
            "dedupe-window": str(self.dedupe_window_ms),
        }
        echoes = {"receipt-id": receipt, "response-id": self.request_id}
        headers |= {name: value for name, value in echoes.items() if value is not None}
        return encode(Frame("CONNECTED", headers))
