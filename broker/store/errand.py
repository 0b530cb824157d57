"""Running steps for the broker itself, and awaiting them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from broker.model.errors import ClientError
from broker.store.batch import Step
from broker.store.lane import Lane, LaneOwner, Spawn
from broker.store.steps import Call


class Host:
    """What runs lanes."""

    spawn: Spawn

    def lane_has_work(self, lane: Lane) -> None:
        raise NotImplementedError

    def lane_has_chores(self, lane: Lane) -> None:
        self.lane_has_work(lane)

    def lane(self, owner: LaneOwner) -> Lane:
        return Lane(owner, self)

    @contextlib.asynccontextmanager
    async def errand(self) -> AsyncIterator[Lane]:
        """A lane to record in, which is awaited at the end. Raises ClientError if a step fails."""
        errand = _Errand(self)
        yield errand.lane
        errand.lane_advanced()
        await errand.done

    async def perform(self, *steps: Step) -> None:
        async with self.errand() as lane:
            for step in steps:
                lane.add(step)

    async def call(self, op: str, **arguments: Any) -> Any:
        await self.perform(call := Call(op, **arguments))
        return call.result

    def retry_soon(self, step: Step) -> None:
        async def retry() -> None:
            await asyncio.sleep(1)
            with contextlib.suppress(ClientError):  # a second refusal brings it here again
                await self.perform(step)

        self.spawn(retry())


class _Errand:
    """The owner of a lane that no connection has."""

    def __init__(self, host: Host) -> None:
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.lane = host.lane(self)

    def lane_advanced(self) -> None:
        if self.lane.is_idle and not self.done.done():
            self.done.set_result(None)

    def lane_failed(self, ticket: int, error: ClientError) -> None:
        if not self.done.done():
            self.done.set_exception(error)
