"""Spreads the work of closing connections over turns of the event loop, since thousands can go at once."""

import asyncio
from collections import deque
from collections.abc import Callable

_PER_TURN = 100


class Departures:
    def __init__(self) -> None:
        self._waiting: deque[Callable[[], None]] = deque()
        self._this_turn = 0

    def add(self, close: Callable[[], None]) -> None:
        """Calls it at once, unless this turn has had its share. Calls keep their order."""
        if self._this_turn >= _PER_TURN:
            self._waiting.append(close)
            return
        if not self._this_turn:
            asyncio.get_running_loop().call_soon(self._next_turn)
        self._this_turn += 1
        close()

    def _next_turn(self) -> None:
        loop = asyncio.get_running_loop()
        self._this_turn = _PER_TURN if self._waiting else 0
        if self._waiting:
            for _ in range(min(len(self._waiting), _PER_TURN)):
                loop.call_soon(self._waiting.popleft())  # apart, so that a crash in one spares the rest
            loop.call_soon(self._next_turn)
