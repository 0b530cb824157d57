"""Waiting, for background jobs."""

import asyncio


class Alarm:
    """Rings when it is asked to, and otherwise `period` seconds into a wait."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._rung = asyncio.Event()

    def ring(self) -> None:
        self._rung.set()

    async def wait(self) -> None:
        timer = asyncio.get_running_loop().call_later(self._period, self.ring)
        await self._rung.wait()
        timer.cancel()
        self._rung.clear()
