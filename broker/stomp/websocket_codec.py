"""autobahn as a codec: it shakes hands and frames, and leaves the socket to its owner.

Left to itself it gathers whole messages in memory, writes each message separately, and closes the
socket without waiting for the session's last frames.
"""

from typing import Any

from autobahn.twisted.websocket import WebSocketServerFactory, WebSocketServerProtocol
from autobahn.websocket.types import ConnectionDeny, ConnectionRequest

from broker.model.errors import quoted
from broker.stomp.origins import Origins

_SUBPROTOCOLS = ("v12.stomp", "v11.stomp", "v10.stomp")
_LONGEST_REQUEST = 64 * 2**10
_LONGEST_ORIGIN = 300  # a host name has at most 253 characters
_MOST_UNSENT_CONTROLS = 64  # or a client that pings and never reads would fill the memory


class CodecOptions(WebSocketServerFactory):
    def __init__(self, origins: Origins) -> None:
        super().__init__(server=None)  # type: ignore[no-untyped-call]
        self.origins = origins
        self.setProtocolOptions(  # type: ignore[no-untyped-call]
            versions=[13],
            webStatus=False,
            openHandshakeTimeout=0,
            closeHandshakeTimeout=0,
            utf8validateIncoming=False,  # stomp.py sends binary bodies in text messages
            allowNullOrigin=True,  # `origins` decides
        )


class Codec(WebSocketServerProtocol):
    def __init__(self, options: CodecOptions) -> None:
        super().__init__()
        self.factory = self._options = options
        self.refusal: str | None = None  # why the handshake failed
        self.violation: str | None = None  # how the client broke the framing
        self.client_closed = False
        self.unsent_controls = 0  # pings and pongs since the owner last reset it
        self._close_code = self.CLOSE_STATUS_CODE_NORMAL
        self._input: list[bytes] = []
        self._output: list[bytes] = []

    @property
    def is_shaking_hands(self) -> bool:
        return self.state == self.STATE_CONNECTING

    @property
    def _takes_input(self) -> bool:
        return self.state in (self.STATE_CONNECTING, self.STATE_OPEN) and not (
            self.violation or self.client_closed
        )

    def decode(self, data: bytes) -> bytes:
        """The payload in these bytes, whatever messages it belongs to."""
        if self._takes_input:
            self._dataReceived(data)
        if self.is_shaking_hands and len(self.data) > _LONGEST_REQUEST:
            self.failHandshake("the request is too long", 431)
        payload = b"".join(self._input)
        self._input.clear()
        return payload

    def add_frames(self, frames: list[bytes]) -> None:
        if self.state == self.STATE_OPEN:
            for frame in frames:
                self.sendMessage(frame, isBinary=not _is_utf8(frame))  # type: ignore[no-untyped-call]

    def add_ping(self) -> None:
        if self._may_add_control():
            self.sendPing()

    def add_close(self) -> None:
        self.sendCloseFrame(self._close_code)

    def take_output(self) -> bytes:
        output = b"".join(self._output)
        self._output.clear()
        return output

    def _may_add_control(self) -> bool:
        self.unsent_controls += 1
        return self.unsent_controls <= _MOST_UNSENT_CONTROLS

    # Called by autobahn

    def onConnect(self, request: ConnectionRequest) -> str | None:
        origin = request.headers.get("origin")
        if len(origin or "") > _LONGEST_ORIGIN or not self._options.origins.allow(origin):
            raise ConnectionDeny(ConnectionDeny.FORBIDDEN, f"origin {quoted(origin)} is not in ws_origins")
        return next((name for name in _SUBPROTOCOLS if name in request.protocols), None)

    def onMessageFrameData(self, payload: bytes) -> None:
        if self._takes_input:
            self._input.append(payload)

    def onMessageFrameEnd(self) -> None:
        """Its payload has been passed on already."""

    def onMessageEnd(self) -> None:
        """Messages mean nothing: STOMP frames may span them or share one."""

    def onPing(self, payload: bytes) -> None:
        if self._may_add_control():
            self.sendPong(payload)  # type: ignore[no-untyped-call]

    def onCloseFrame(self, code: int, reasonRaw: bytes) -> bool:
        self.client_closed = True
        return True

    def sendData(self, data: bytes, sync: bool = False, chopsize: int | None = None) -> None:
        self._output.append(data)

    def failHandshake(self, reason: str, code: int = 400, responseHeaders: Any = None) -> None:
        self.refusal = reason[:200]
        headers = [*(responseHeaders or ()), ("Content-Length", "0")]
        self.sendHttpErrorResponse(code, self.refusal, headers)  # type: ignore[no-untyped-call]
        self.state = self.STATE_CLOSED

    def _fail_connection(self, code: int = 1002, reason: str = "protocol error") -> None:
        self._close_code, self.violation = code, reason


def _is_utf8(frame: bytes) -> bool:
    try:
        return frame.isascii() or bool(frame.decode())
    except UnicodeDecodeError:
        return False
