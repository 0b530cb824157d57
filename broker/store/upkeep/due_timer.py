"""Has queues tended when their time comes. Each slot keeps its own list of what is due."""

import asyncio

import structlog

from broker.model.errors import ClientError
from broker.store.cluster.slots import Slots
from broker.store.keys import queue_of
from broker.store.ops.calls import tend

log = structlog.get_logger()

_TENDED_AT_ONCE = 16
_SECOND_LOOK = 1  # seconds


class DueTimer:
    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._alarms: dict[int, tuple[float, asyncio.TimerHandle]] = {}
        self._rung: dict[int, bool] = {}  # the slots being tended, and whether each wants it again

    def ring_within(self, slot: int, seconds: float) -> None:
        loop, alarm = asyncio.get_running_loop(), self._alarms.get(slot)
        due = loop.time() + seconds
        if not alarm or due < alarm[0]:
            if alarm:
                alarm[1].cancel()
            self._alarms[slot] = due, loop.call_later(max(0, seconds), self._ring, slot)

    def _ring(self, slot: int) -> None:
        del self._alarms[slot]
        if slot not in self._rung:
            self._slots.spawn(self._tend(slot))
        self._rung[slot] = True

    async def _tend(self, slot: int) -> None:
        loop = self._slots.loop_at(slot)
        while self._rung[slot]:
            self._rung[slot], again = False, True
            try:
                tags = await loop.call("due", count=_TENDED_AT_ONCE)
                await loop.perform(*(tend(queue) for queue in map(queue_of, tags) if queue))
                again = bool(tags)
            except ClientError as error:
                log.error("cannot tend queues", cause=str(error))
            # At home, that finds what other nodes left undone. Elsewhere the janitor does.
            if again or loop is self._slots.home:
                self.ring_within(slot, _SECOND_LOOK)
        del self._rung[slot]
