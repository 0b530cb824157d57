"""The commit loop of one slot: one batch in flight, and all that gathers meanwhile goes in the next.

An idle loop sends at once. A busy one batches by itself, and one fsync covers the whole batch. The loops
of one shard share a connection.
"""

import asyncio
import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import structlog
from redis.exceptions import OutOfMemoryError

from broker.store.batch import Batch, Step
from broker.store.common import Common
from broker.store.errand import Host
from broker.store.lane import Lane
from broker.store.lease import Fenced, FormatError, Lease
from broker.store.script import COMMIT, COMMIT_IF_ROOM
from broker.store.wire.link import REDIS_TROUBLE, Link
from broker.store.wire.shard import Shard

log = structlog.get_logger()

# Small enough that a busy node has two batches' work: one for Redis, while it prepares the other.
_BATCH_WEIGHT = 768 * 2**10
_LEAST_LANE_WEIGHT = 2**16
_CHORE_DELAY = 0.002  # seconds
_FIRST_RETRY, _LAST_RETRY = 0.02, 0.5  # seconds between attempts to reach Redis
_TOO_LARGE_FOR_DISK = "the broker's disk has too little room, so the message was not stored"
_MEMORY_IS_FULL = "Redis is full (maxmemory), so the message was not stored; consumers can still drain it"


class CommitLoop(Host):
    def __init__(self, slot: int, common: Common) -> None:
        self.slot = slot
        self.lease = Lease(common.keys, slot, common.node, common.settings.lease)
        self.spawn = common.spawn
        self._common = common
        self._link: Link | None = None  # on which the lease is known to be good
        self._waiting: dict[Lane, bool] = {}  # in turn order, and whether each has more than chores
        self._in_flight: dict[Lane, list[Step]] = {}
        self._known_lease = self.lease.id  # to the dispatcher
        self._has_work = self._is_running = self._is_in_doubt = False
        self._chore_timer: asyncio.TimerHandle | None = None

    def wake(self) -> None:
        """There are steps to run or claims to make."""
        self._has_work = True
        if not self._is_running:
            self._is_running = True
            self.spawn(self._run())

    def lane_has_work(self, lane: Lane) -> None:
        self._waiting[lane] = True
        self.wake()

    def lane_has_chores(self, lane: Lane) -> None:
        """An ACK is often followed by a SEND, which would have to wait for a batch of its own to end."""
        self._waiting.setdefault(lane, False)
        if not (self._has_work or self._chore_timer):
            self._chore_timer = asyncio.get_running_loop().call_later(_CHORE_DELAY, self.wake)

    async def _run(self) -> None:
        while self._has_work:
            try:
                if not self._is_connected:
                    await self._reconnect()
                self._has_work = False
                await self._commit()
                if not (self._has_work and self._is_connected):  # or else once the next batch has left
                    self._common.dispatcher.flush()
            except (*REDIS_TROUBLE, Fenced, FormatError) as trouble:
                await self._recover(trouble)
        self._is_running = False

    # A batch

    async def _commit(self) -> None:
        dispatcher = self._common.dispatcher
        self._gather()
        batch = self._encode(self._in_flight.values())
        claims = dispatcher.claims(self.slot, batch.fed)
        for number, claim in enumerate(claims, len(self._in_flight)):
            batch.add(number, claim)
        outcomes = await self._send(batch, claims)

        lanes, self._in_flight = self._in_flight, {}
        for lane, steps in lanes.items():
            lane.conclude(list(itertools.islice(outcomes, len(steps))))
        for claim, outcome in zip(claims, outcomes, strict=True):
            if isinstance(outcome, bytes):
                claim.refused(outcome.decode(errors="replace"))
            else:
                claim.finish(outcome)

    def _gather(self) -> None:
        if self._chore_timer:
            self._chore_timer.cancel()
            self._chore_timer = None
        room, lease = _BATCH_WEIGHT, self.lease.id
        turns = dict(itertools.islice(self._waiting.items(), room // 512))
        # The more lanes await a batch, the less of it a bulk sender gets. Nobody awaits chores.
        share = max(_LEAST_LANE_WEIGHT, room // (sum(turns.values()) or 1))
        for lane in turns:
            if room <= 0:
                break
            steps = self._in_flight[lane] = lane.take(share, lease)
            room -= sum(step.weight for step in steps)
            del self._waiting[lane]
            if lane.has_work:
                self._waiting[lane] = True
        if self._waiting:
            self._has_work = True

    def _encode(self, lanes: Iterable[list[Step]], *, full: str = "") -> Batch:
        full = full or self._common.health.no_room
        batch = Batch(self._common.keys, self._common.policies, self.slot, self.lease.id, full=full)
        for number, steps in enumerate(lanes):
            for step in steps:
                batch.add(number, step)
        if batch.grows and self._common.health.bytes_sent + batch.size > self._common.health.bytes_allowed:
            return self._encode(lanes, full=_TOO_LARGE_FOR_DISK)
        return batch

    async def _send(self, batch: Batch, claims: list[Step]) -> Iterator[Any]:
        """Returns each step's outcome. A batch that Redis turns away whole is encoded and sent again."""
        common, lease = self._common, self.lease
        while any(unit["ops"] for unit in batch.units):
            full = batch.full
            try:
                status, *reply = await common.server.at(self.slot, partial(self._run_script, batch))
            except OutOfMemoryError:  # raised before the script starts
                if full:
                    raise
                full = _MEMORY_IS_FULL
                common.note_fullness(self.slot, full=True)
            else:
                if status == b"fenced":
                    raise Fenced
                for event, *details in reply.pop():
                    self._hear(event.decode(), details)
                if status == b"ok":
                    if batch.grows:
                        common.note_fullness(self.slot, full=False)
                        common.health.bytes_sent += batch.size
                    serial, outcomes = reply
                    if batch.grows or serial != lease.serial:
                        await self._wait_for_replicas()
                    lease.serial = serial
                    return iter(list[Any](outcomes))
            batch = self._encode([*self._in_flight.values(), *([claim] for claim in claims)], full=full)
        return iter([[] for _ in batch.units])

    async def _run_script(self, batch: Batch, shard: Shard) -> Any:
        link = self._link = await shard.writes.link()
        header = self._common.header(self.slot)
        arguments = batch.arguments(serial=self.lease.serial, id_prefix=self.lease.id_prefix, **header)
        return await link.run(
            COMMIT_IF_ROOM if batch.grows else COMMIT, batch.keys, arguments, self._common.dispatcher.flush
        )

    def _hear(self, event: str, details: list[Any]) -> None:
        if event != "posted":
            self._common.dispatcher.hear(self.slot, event, details)
            return
        number, target, awaited = details
        wait = self._common.send_for_letters(self.slot, target, bool(awaited))
        for lane in itertools.islice(self._in_flight, number, number + 1):  # claims have no lane
            lane.wait_for(wait, promised=False)

    async def _wait_for_replicas(self) -> None:
        assert self._link is not None
        if (replicas := self._common.server.replicas).wanted(self._link):
            await replicas.confirm(self._link)

    # The lease

    @property
    def _is_connected(self) -> bool:
        return self._link is not None and not self._link.closed.is_set() and not self._is_in_doubt

    def doubt_lease(self) -> None:
        if self.lease.is_registered:
            self._is_in_doubt = True
            self.wake()

    async def connect(self) -> None:
        async def take_lease(shard: Shard) -> Link:
            await self.lease.take(link := await shard.writes.link())
            return link

        self._link, self._is_in_doubt = None, False
        self._link = await self._common.server.at(self.slot, take_lease)
        await self._wait_for_replicas()  # after a write, since any replica has all of no writes

    async def _reconnect(self) -> None:
        if self._link and self.slot == self._common.keys.home:
            raise ConnectionError(self._link.cause)  # so that it is logged, once for all the slots
        was_registered = self.lease.is_registered
        await self.connect()
        if was_registered or self.lease.id != self._known_lease:
            self._announce_return()

    def _announce_return(self) -> None:
        common, lease_changed = self._common, self.lease.id != self._known_lease
        self._known_lease = self.lease.id
        if self.slot == common.keys.home:
            common.bindings_version = -1
        common.dispatcher.reconnected(self.slot, lease_changed=lease_changed)
        common.dispatcher.flush()

    async def _recover(self, trouble: Exception) -> None:
        """The batch in flight is never replayed: it may have been applied, or may yet be."""
        common, clock = self._common, asyncio.get_running_loop().time
        deadline, delay = clock() + common.server.timeout, _FIRST_RETRY
        common.note_outage(self.slot, str(trouble))
        lanes, self._in_flight = self._in_flight, {}
        for lane in lanes:
            lane.give_up(f"the broker lost Redis, so frames with no RECEIPT may not have counted: {trouble}")
        common.dispatcher.flush()

        while not await self._try_to_connect():
            if clock() > deadline:
                reason = f"Redis is unavailable, so the frame was not applied: {common.outages[self.slot]}"
                for lane in list(self._waiting):
                    lane.give_up(reason, waiting_too=True)
                common.dispatcher.flush()
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LAST_RETRY)

        common.note_recovery(self.slot, lease_changed=self.lease.id != self._known_lease)
        self._announce_return()
        self._has_work = True
        await asyncio.sleep(_FIRST_RETRY)  # a fault that recurs at once must not spin

    async def _try_to_connect(self) -> bool:
        try:
            await self.connect()
        except (*REDIS_TROUBLE, FormatError) as trouble:
            if isinstance(trouble, FormatError) and str(trouble) != self._common.outages[self.slot]:
                log.error("cannot use Redis", cause=str(trouble))
            self._common.note_outage(self.slot, str(trouble))
            return False
        return True
