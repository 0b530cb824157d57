"""A node's sessions, whatever carries them."""

import asyncio

from broker.delivery.broker import Broker
from broker.stomp.budget import Budget
from broker.stomp.departures import Departures
from broker.stomp.session import Session
from broker.stomp.write_buffer import Wire


class Sessions:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._budget = Budget(broker.settings)
        self._departures = Departures()
        # A session can outlive its socket, finishing its frames, and a socket its session, lingering.
        self._sessions: set[Session] = set()
        self._wires: set[Wire] = set()

    def open(self, wire: Wire) -> Session:
        session = Session(wire, self._broker, self._budget, self._departures, self._sessions.discard)
        self._sessions.add(session)
        self._wires.add(wire)
        if len(self._sessions) > (limit := self._broker.settings.max_connections):
            session.fail(f"the broker has its limit of {limit} connections (max_connections)")
        return session

    def socket_closed(self, wire: Wire) -> None:
        self._wires.discard(wire)

    async def close(self) -> None:
        """Finish the frames that were read, requeue, and say goodbye."""
        for session in list(self._sessions):
            session.fail("the broker is shutting down")
        while self._sessions:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    async def wait_for_sockets(self) -> None:
        while self._wires:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
