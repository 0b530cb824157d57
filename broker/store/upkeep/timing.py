"""Waiting, for background jobs."""

import asyncio


class Alarm:
    """Rings at the earliest time asked for, and after `period` seconds if none is."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._rung = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._due = 0.0

    def ring(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._rung.set()

    def ring_within(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        due = loop.time() + seconds
        if seconds <= 0:
            self.ring()
        elif not self._timer or due < self._due:
            if self._timer:
                self._timer.cancel()
            self._due, self._timer = due, loop.call_later(seconds, self.ring)

    async def wait(self) -> None:
        self.ring_within(self._period)
        await self._rung.wait()
        self._rung.clear()
