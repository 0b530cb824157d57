"""What a STOMP server adds to wsproto: its terms for a handshake, and payloads as bytes. It does no I/O."""

from wsproto.connection import ConnectionType
from wsproto.events import AcceptConnection, BytesMessage, Request, TextMessage
from wsproto.extensions import Extension
from wsproto.frame_protocol import Opcode, RsvBits
from wsproto.handshake import H11Handshake
from wsproto.utilities import RemoteProtocolError

from broker.model.errors import quoted
from broker.stomp.transports.origins import Origins

_SUBPROTOCOLS = ("v12.stomp", "v11.stomp", "v10.stomp")
_LONGEST_REQUEST = 64 * 2**10
_LONGEST_ORIGIN = 300  # a host name has at most 253 characters


class Refusal(Exception):
    """The handshake has failed."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        head = f"HTTP/1.1 {status} {reason}\r\nSec-WebSocket-Version: 13\r\nContent-Length: 0\r\n\r\n"
        self.response = head.encode()


class Handshake:
    def __init__(self, origins: Origins) -> None:
        self.forwarded_for = ""  # the header X-Forwarded-For
        self._origins = origins
        self._input = b""  # gathered here, since wsproto gathers only 16 KiB and cookies can be longer

    def receive(self, data: bytes) -> tuple[bytes, bytes] | None:
        """Once the request is whole, returns the response and the input that follows. Raises Refusal."""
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

    name = "raw-payload"  # never negotiated
    _latest = b""
    _is_control = False

    def take(self) -> bytes:
        """What the latest Message event would have held."""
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


def message_of(frame: bytes) -> TextMessage | BytesMessage:
    try:
        return TextMessage(frame.decode())
    except UnicodeDecodeError:
        return BytesMessage(frame)
