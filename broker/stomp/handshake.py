"""What a CONNECT frame asks for, and the CONNECTED frame that answers it."""

from dataclasses import dataclass

from broker.config import Settings
from broker.model.errors import ClientError, quoted
from broker.stomp import heartbeat
from broker.stomp.headers import optional
from frames import Frame, Version, encode, unescape


class NoSharedVersion(ClientError):
    """Its ERROR frame lists the versions that the broker speaks."""


def _readings(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys((text, unescape(text, Version.V1_2))))


@dataclass(frozen=True, slots=True)
class Handshake:
    version: Version
    sends_ms: int  # between the broker's heart-beats, or 0
    expects_ms: int  # between the client's
    client_id: str
    logins: tuple[str, ...]  # as sent, and unescaped too if that differs: some clients escape CONNECT
    passwords: tuple[str, ...]  # likewise
    request_id: str | None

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
        return Handshake(
            shared[-1],
            *heartbeat.negotiate(headers.get("heart-beat", "")),
            client_id=client_id,
            logins=_readings(login),
            passwords=_readings(headers.get("passcode", "")),
            request_id=optional(headers, "request-id"),
        )

    def answer(self, server_name: str, connection_id: str, receipt: str | None) -> bytes:
        headers = {
            "version": self.version,
            "server": server_name,
            "session": self.client_id or connection_id,
            "heart-beat": f"{self.sends_ms},{self.expects_ms}",
        }
        echoes = {"receipt-id": receipt, "response-id": self.request_id}
        headers |= {name: value for name, value in echoes.items() if value is not None}
        return encode(Frame("CONNECTED", headers))
