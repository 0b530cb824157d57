"""The commit loop: one batch in flight, and all that gathers meanwhile goes in the next.

An idle loop sends at once, so there is no timer. A busy one batches by itself, and one fsync covers
the whole batch.
"""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from typing import Any, Protocol

import structlog
from redis.exceptions import OutOfMemoryError

from broker.config import Policies, Settings
from broker.model.destination import Destination
from broker.model.errors import ClientError
from broker.store.batch import Batch, Step
from broker.store.keys import Keys
from broker.store.lane import Lane, LaneOwner
from broker.store.lease import Fenced, FormatError, Lease
from broker.store.link import REDIS_TROUBLE, Link, Server
from broker.store.script import COMMIT, COMMIT_IF_ROOM
from broker.store.steps import Call

log = structlog.get_logger()

Spawn = Callable[[Coroutine[Any, Any, None]], None]

_BATCH_WEIGHT = 4 * 2**20
_LEAST_LANE_WEIGHT = 2**16
_FIRST_RETRY, _LAST_RETRY = 0.02, 0.5  # seconds between attempts to reach Redis


class Dispatcher(Protocol):
    """The side that has the consumers."""

    def claims(self, fed: set[Destination]) -> list[Step]:
        """Steps to end a batch with, given the queues that it feeds. They are never run again."""

    def hear(self, event: str, details: list[Any]) -> None:
        """News from the commit script."""

    def flush(self) -> None:
        """Write what the batch had for each connection."""

    def reconnected(self, *, lease_changed: bool) -> None: ...


class CommitLoop:
    def __init__(
        self, server: Server, keys: Keys, settings: Settings, policies: Policies, spawn: Spawn
    ) -> None:
        self.lease = Lease(keys, settings.lease)
        self.outage: str | None = None  # why Redis cannot be used just now
        self.spawn = spawn
        self.bindings_version = -1  # of the node's copy of the table; negative asks for all of it
        self.advise = False  # whether anyone wants news of each message that is given up on
        self._server = server
        self._policies = policies
        self._replicas = settings.wait_replicas
        self._keys = keys
        self._header = {
            "idle_ms": round(settings.idle_queue_time * 1000),
            "channels": keys.channels,
            "max_queues": settings.max_queues,
        }
        self._link: Link
        self._dispatcher: Dispatcher
        self._waiting: dict[Lane, None] = {}  # in turn order
        self._in_flight: dict[Lane, list[Step]] = {}
        self._work = asyncio.Event()
        self._full = False

    def lane(self, owner: LaneOwner) -> Lane:
        return Lane(owner, self)

    def wake(self) -> None:
        """The dispatcher has claims to make."""
        self._work.set()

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

    def lane_has_work(self, lane: Lane) -> None:
        self._waiting[lane] = None
        self._work.set()

    def retry_soon(self, step: Step) -> None:
        async def retry() -> None:
            await asyncio.sleep(1)
            with contextlib.suppress(ClientError):  # a second refusal brings it here again
                await self.perform(step)

        self.spawn(retry())

    async def connect(self) -> None:
        self._link = await self._server.connect()
        try:
            await self.lease.take(self._link)
            await self._wait_for_replicas()  # after a write, since any replica has all of no writes
        except BaseException:
            await self._link.close()
            raise

    async def run(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        try:
            while True:
                await self._work.wait()
                self._work.clear()
                try:
                    await self._commit()
                except (*REDIS_TROUBLE, Fenced) as trouble:
                    await self._recover(trouble)
        finally:
            await self._link.close()

    async def _commit(self) -> None:
        self._gather()
        batch = self._encode(self._in_flight.values())
        claims = self._dispatcher.claims(batch.fed)
        for number, claim in enumerate(claims, len(self._in_flight)):
            batch.add(number, claim)
        outcomes = await self._send(batch, [*self._in_flight.values(), *([claim] for claim in claims)])

        # Receipts come first, so that a SUBSCRIBE's is ahead of its first MESSAGE.
        lanes, self._in_flight = self._in_flight, {}
        for lane, steps in lanes.items():
            lane.conclude(list(itertools.islice(outcomes, len(steps))))
        for claim, outcome in zip(claims, outcomes, strict=True):
            if isinstance(outcome, bytes):
                claim.refused(outcome.decode(errors="replace"))
            else:
                claim.finish(outcome)
        self._dispatcher.flush()

    def _gather(self) -> None:
        room = _BATCH_WEIGHT
        share = max(_LEAST_LANE_WEIGHT, room // (len(self._waiting) or 1))
        for lane in list(itertools.islice(self._waiting, room // 512)):
            if room <= 0:
                break
            steps = self._in_flight[lane] = lane.take(share, self.lease.id)
            room -= sum(step.weight for step in steps)
            del self._waiting[lane]
            if lane.has_work:
                self._waiting[lane] = None
        if self._waiting:
            self._work.set()

    def _encode(self, lanes: Iterable[list[Step]], *, full: bool = False) -> Batch:
        batch = Batch(self._keys, self._policies, self.lease.id, full=full)
        for number, steps in enumerate(lanes):
            for step in steps:
                batch.add(number, step)
        return batch

    async def _send(self, batch: Batch, lanes: list[list[Step]]) -> Iterator[Any]:
        """Returns each step's outcome. A batch that Redis turns away whole is encoded and sent again."""
        if not any(unit["ops"] for unit in batch.units):
            return iter([[] for _ in batch.units])
        while True:
            arguments = batch.arguments(
                serial=self.lease.serial,
                bindings_version=self.bindings_version,
                advise=self.advise,
                **self._header,
            )
            try:
                script = COMMIT_IF_ROOM if batch.grows else COMMIT
                status, *reply = await self._link.run(script, batch.keys, arguments)
            except OutOfMemoryError:  # raised before the script starts
                if batch.full:
                    raise
                self._note_fullness(True)
                batch = self._encode(lanes, full=True)
                continue
            if status == b"fenced":
                raise Fenced
            for event, *details in reply.pop():
                self._dispatcher.hear(event.decode(), details)
            if status == b"ok":
                if batch.grows:
                    self._note_fullness(False)
                serial, outcomes = reply
                if batch.grows or serial != self.lease.serial:
                    await self._wait_for_replicas()
                self.lease.serial = serial
                return iter(list[Any](outcomes))
            batch = self._encode(lanes, full=batch.full)

    async def _wait_for_replicas(self) -> None:
        """On the connection that wrote. A short count undoes nothing, so it is treated like a lost reply."""
        if wanted := self._replicas:
            count = await self._link.call("WAIT", wanted, max(1, round(self._server.timeout * 500)))
            if count < wanted:
                raise ConnectionError(f"only {count} of {wanted} replicas answered (wait_replicas)")

    def _note_fullness(self, full: bool) -> None:
        if full and not self._full:
            log.warning("Redis is full", effect="SENDs are refused until consumers make room")
        elif self._full and not full:
            log.info("Redis has room again")
        self._full = full

    async def _recover(self, trouble: Exception) -> None:
        """The batch in flight is never replayed: it may have been applied, or may yet be."""
        loop = asyncio.get_running_loop()
        began, old_lease = loop.time(), self.lease.id
        self.outage = str(trouble)
        log.error("lost Redis", address=self._server.address, cause=self.outage)
        await self._link.close()
        lanes, self._in_flight = self._in_flight, {}
        for lane in lanes:
            lane.give_up(f"the broker lost Redis, so frames with no RECEIPT may not have counted: {trouble}")
        self._dispatcher.flush()

        delay = _FIRST_RETRY
        while not await self._try_to_connect():
            if loop.time() - began > self._server.timeout:
                for lane in list(self._waiting):
                    lane.give_up(
                        f"Redis is unavailable, so the frame was not applied: {self.outage}", waiting_too=True
                    )
                self._dispatcher.flush()
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LAST_RETRY)

        self.outage = None
        self.bindings_version = -1
        lease_changed = self.lease.id != old_lease
        log.info("Redis is back", after_seconds=round(loop.time() - began, 2), new_lease=lease_changed)
        self._dispatcher.reconnected(lease_changed=lease_changed)
        self._dispatcher.flush()
        self._work.set()
        await asyncio.sleep(_FIRST_RETRY)  # a fault that recurs at once must not spin

    async def _try_to_connect(self) -> bool:
        try:
            await self.connect()
        except (*REDIS_TROUBLE, FormatError) as trouble:
            if isinstance(trouble, FormatError) and str(trouble) != self.outage:
                log.error("cannot use Redis", cause=str(trouble))
            self.outage = str(trouble)
            return False
        return True


class _Errand:
    """The owner of a lane that no connection has."""

    def __init__(self, loop: CommitLoop) -> None:
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.lane = loop.lane(self)

    def lane_advanced(self) -> None:
        if self.lane.is_idle and not self.done.done():
            self.done.set_result(None)

    def lane_failed(self, ticket: int, reason: str) -> None:
        if not self.done.done():
            self.done.set_exception(ClientError(reason))
