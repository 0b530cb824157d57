"""Carries a session over a socket that one of the node's own processes has handed to it."""

import asyncio
from typing import Any

from broker.access import ANYONE
from broker.stomp.sessions import Sessions


class PrivateProtocol(asyncio.Protocol):
    """Joins such a socket to a session that needs no login. It is a `Wire` to the session."""

    def __init__(self, sessions: Sessions, peer: str) -> None:
        self.peer = peer
        self._sessions = sessions

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        transport.set_write_buffer_limits(0)  # So `resume_writing` is called when the kernel has everything.
        self._session = self._sessions.open(self)
        self._session.vouched_for = ANYONE

    def data_received(self, data: bytes) -> None:
        self._session.receive(data)

    def resume_writing(self) -> None:
        self._session.drained()

    def connection_lost(self, exc: Exception | None) -> None:
        # The process only passes messages on, so none of them is to blame for its end.
        self._session.lost("the connection was lost", has_crashed=False)
        self._sessions.socket_closed(self)

    # The `Wire`, which the session calls

    def common_name(self) -> str:
        return ""

    def send(self, frames: list[bytes]) -> bool:
        if self._transport.is_closing():
            return False
        self._transport.write(b"".join(frames))
        return not self._transport.get_write_buffer_size()

    def try_to_send(self, frames: list[bytes]) -> bool:
        return False

    def set_reading(self, reading: bool) -> None:
        if not self._transport.is_closing():
            (self._transport.resume_reading if reading else self._transport.pause_reading)()

    def finish(self) -> None:
        self._transport.close()

    def abort(self) -> None:
        self._transport.abort()
