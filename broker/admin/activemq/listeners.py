"""Topic subscriptions that last from one REST request to the next, so that nothing is missed between."""

import asyncio
from dataclasses import dataclass
from typing import NamedTuple

from broker.admin.local import LocalConnection
from broker.admin.web import Request, guards
from broker.model.errors import Conflict
from frames import Frame

_IDLE_LIFE = 300  # seconds
_MOST_FOR_A_USER = 1000


class _Key(NamedTuple):
    user: str
    client_id: str
    topic: str
    selector: str


@dataclass(slots=True)
class _Listener:
    connection: LocalConnection
    expiry: asyncio.TimerHandle | None = None  # none while a request is using it


class Listeners:
    def __init__(self) -> None:
        self._open: dict[_Key, _Listener] = {}

    async def receive(
        self, request: Request, client_id: str, topic: str, selector: str, wait: float, *, last: bool
    ) -> Frame | None:
        guards.check_changing(request.headers, request.hub.settings)
        key = _Key(request.permissions.name, client_id, topic, selector)
        listener, is_new = self._borrow(key, request)
        try:
            if is_new:
                await listener.connection.subscribe(topic, {"selector": selector})
            if message := await listener.connection.next_message(wait):
                await listener.connection.settle(message)
            return message
        finally:
            if last or not listener.connection.is_open:
                self._close(key, listener)
            else:
                listener.expiry = asyncio.get_running_loop().call_later(
                    _IDLE_LIFE, self._close, key, listener
                )

    def unsubscribe(self, user: str, client_id: str) -> None:
        for key, listener in list(self._open.items()):
            if (key.user, key.client_id) == (user, client_id):
                self._close(key, listener)

    def _borrow(self, key: _Key, request: Request) -> tuple[_Listener, bool]:
        """The listener, and whether it has yet to subscribe."""
        if (listener := self._open.get(key)) and listener.connection.is_open:
            if not listener.expiry:
                raise Conflict("another request with this clientId is waiting on the topic")
            listener.expiry.cancel()
            listener.expiry = None
            return listener, False
        if sum(each.user == key.user for each in self._open) >= _MOST_FOR_A_USER:
            raise Conflict(f"a user may keep {_MOST_FOR_A_USER} subscriptions open; use oneShot=true")
        self._open[key] = _Listener(request.connect())
        return self._open[key], True

    def _close(self, key: _Key, listener: _Listener) -> None:
        if listener.expiry:
            listener.expiry.cancel()
        listener.connection.close()
        if self._open.get(key) is listener:
            del self._open[key]
