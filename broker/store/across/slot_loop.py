"""A commit loop that gives up its lease when it is idle, so that nothing is left behind in its slot."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from broker.store.batch import Step
from broker.store.commit import CommitLoop
from broker.store.common import Common
from broker.store.steps import Call


class SlotLoop(CommitLoop):
    """The home slot's never leaves."""

    def __init__(self, slot: int, common: Common) -> None:
        super().__init__(slot, common)
        self._idle_timer: asyncio.TimerHandle | None = None
        self._was_used = False  # since the timer was set
        self._is_leaving = False
        self._guests = 0  # who need the lease to last

    def wake(self) -> None:
        self._was_used = True
        super().wake()

    @contextlib.asynccontextmanager
    async def staying(self) -> AsyncIterator[str]:
        """Gives a lease that is registered, and is not given up before the block ends."""
        self._guests += 1
        try:
            if self._is_leaving or not self._is_connected or self.slot in self._common.outages:
                await self.perform(Step())  # which, not being repeatable, fails if an outage lasts
            yield self.lease.id
        finally:
            self._guests -= 1

    async def connect(self) -> None:
        await super().connect()
        self._leave_when_idle()

    def _leave_when_idle(self) -> None:
        if not self._idle_timer and self.slot != self._common.keys.home:
            self._was_used, period = False, self._common.settings.idle_queue_time
            self._idle_timer = asyncio.get_running_loop().call_later(period, self._look_if_idle)

    def _look_if_idle(self) -> None:
        self._idle_timer = None
        if self._was_used or self._guests or self._is_running:
            self._leave_when_idle()
        else:
            self._is_leaving = True
            super().wake()

    async def _commit(self) -> None:
        await (self._leave() if self._is_leaving else super()._commit())

    async def _leave(self) -> None:
        step = Call("resign", if_idle=True)
        try:
            (outcome,) = await self._send(self._encode([[step]]), [step])
        finally:
            self._is_leaving = False
            self._has_work = self._was_used or bool(self._waiting)  # what came meanwhile
        if outcome == [1]:
            self._link, self.lease.is_registered = None, False
        else:
            self._leave_when_idle()


LoopAt = Callable[[int], SlotLoop]
