"""Finds and cancels scheduled messages by the ids of their jobs."""

import asyncio
import time
from collections.abc import AsyncIterator

from broker.model import envelope
from broker.model.destination import Destination
from broker.model.envelope import Envelope
from broker.model.errors import Conflict
from broker.model.job import JOB_ID_HEADER, JOBS
from broker.store.cluster.slots import Slots
from broker.store.queries.catalogue import Catalogue, Found, State
from broker.store.queries.editor import Choice, Editor, Move
from broker.store.records import DelayedItem, Sought
from frames import Version, escape_value

_PATIENCE, _PAUSE = 20, 0.02  # seconds
_CANCELLING_MS = 300_000  # A job stays barred for so long if the node that cancels it dies.


def _has_id(stored: Envelope, job_id: str) -> bool:
    return stored.headers().get(JOB_ID_HEADER) == job_id


class Jobs:
    """Searches for a job, since there is no index of ids, which every delayed send would have to pay for."""

    def __init__(self, slots: Slots, catalogue: Catalogue, editor: Editor) -> None:
        self._slots = slots
        self._catalogue = catalogue
        self._editor = editor

    async def delayed(self, queue: Destination, job_id: str) -> list[Found]:
        """Returns the queue's delayed messages that belong to the job."""
        line = f"{JOB_ID_HEADER}:{escape_value(job_id, Version.V1_2)}\n"
        sought, items = Sought([], due=0, sequence=0), list[DelayedItem]()
        while sought.due is not None:
            place = {"due": sought.due, "sequence": sought.sequence}
            sought = Sought._make(await self._slots.call("seek_delayed", queue=queue, text=line, **place))
            items += map(DelayedItem._make, sought.found)
        candidates = (
            Found(envelope.unpack(item), {"due": due, "sequence": sequence}, (due, sequence, 0))
            for due, sequence, item in items
        )
        return [found for found in candidates if _has_id(found.envelope, job_id)]

    async def under_way(self) -> AsyncIterator[Envelope]:
        """Yields the jobs that are due, and are about to be fired."""
        for state in State.READY, State.PENDING:
            async for page in self._catalogue.find(JOBS, state):
                for found in page:
                    yield found.envelope

    async def turns(self, job_id: str) -> list[Envelope]:
        """Returns what the scheduler's queue has of a job. One that fires moves about, so it looks twice."""
        for _ in range(2):
            turns = [found.envelope for found in await self.delayed(JOBS, job_id)]
            if turns := turns or [each async for each in self.under_way() if _has_id(each, job_id)]:
                break
        return turns

    async def cancel(self, job_id: str) -> bool:
        """Removes every turn of a job from the scheduler's queue. Returns whether there was any.

        Meanwhile every node drops the job if it holds it, and does not fire it. See lua/cancelling.lua.
        """
        job = escape_value(job_id, Version.V1_2)
        await self._slots.call("begin_cancelling", queue=JOBS, job=job, lifetime=_CANCELLING_MS)
        try:
            removed = await self._remove_until_gone(job_id)
        finally:
            dropped = await self._slots.call("end_cancelling", queue=JOBS, job=job)
        return bool(removed or dropped)

    async def _remove_until_gone(self, job_id: str) -> int:
        removed, deadline = 0, time.monotonic() + _PATIENCE
        choice = Choice(lambda stored: Move(None) if _has_id(stored, job_id) else None)

        async def is_held() -> bool:
            pages = self._catalogue.find(JOBS, State.PENDING)
            return any([_has_id(found.envelope, job_id) async for page in pages for found in page])

        while True:
            # A job goes from delayed to ready to held. Looking in that order, none slips past.
            was_held = await is_held()
            removed += await self._editor.drop_delayed(JOBS, await self.delayed(JOBS, job_id))
            removed += sum([count async for count in self._editor.relocate(JOBS, [State.READY], choice)])
            if not (was_held or await is_held()):
                return removed
            if time.monotonic() > deadline:
                raise Conflict("the job is held by a node that does not answer; try again")
            await asyncio.sleep(_PAUSE)
