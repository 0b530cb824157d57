"""Lets a job that sends in slices go on where an earlier run of it stopped."""

import contextlib
from collections.abc import AsyncIterator
from functools import partial

from broker.model.destination import Destination
from broker.model.errors import Conflict
from broker.store import Lane, Step, Store, calls


class Checkpoint:
    """Redis stores it together with each slice, and keeps it for good. A job with no name has none."""

    def __init__(self, store: Store, target: Destination, job: str) -> None:
        self.text = ""
        self._store = store
        self._target = target
        self._job = job

    async def load(self) -> str:
        if self._job:
            self.text = await self._store.run(calls.checkpoint(self._target, self._job))
        return self.text

    @contextlib.asynccontextmanager
    async def slice(self, text: str) -> AsyncIterator[Lane]:
        """What the block records is stored, and the checkpoint becomes `text`; or neither."""
        overtaken: list[bool] = []
        advance = partial(
            calls.Advance, self._target, self._job, self.text, text, lambda: overtaken.append(True)
        )
        async with self._store.internal_lane() as lane:
            with lane.atomic(advance) if self._job else lane.atomic():
                yield lane
                if self._job and lane.is_idle:  # an empty block would be left out
                    lane.add(Step())
        if overtaken:
            raise Conflict("another run of this job is under way")
        self.text = text
