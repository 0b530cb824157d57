"""The commit loop of one slot: one batch in flight, and all that gathers meanwhile goes in the next.

An idle loop sends at once. A busy one batches by itself, and one fsync covers the whole batch. A batch that
goes well is all callbacks. Only trouble, and waiting for replicas, take a task.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from time import monotonic
from typing import Any

import orjson
import structlog
from redis.exceptions import AskError, ClusterDownError, NoScriptError, OutOfMemoryError, TryAgainError

from broker.background import Backoff
from broker.model.destination import Destination
from broker.model.timings import COMMITS
from broker.store import bundles
from broker.store.client.link import REDIS_TROUBLE, Link
from broker.store.client.shard import Shard
from broker.store.commit.host import Host
from broker.store.commit.lane import Lane
from broker.store.commit.lease import Fenced, FormatError, Lease
from broker.store.commit.shortcut import Shortcut
from broker.store.commit.state import NodeState
from broker.store.ops.batch import MEMORY_IS_FULL, OVERHEAD, Batch
from broker.store.ops.claims import Claim, Claimant
from broker.store.records import ClaimAnswer, Reply, read_event
from broker.store.script import COMMIT, COMMIT_IF_ROOM, Script, read_refusal

log = structlog.get_logger()

# A batch is small enough that a busy node has two batches' work: one for Redis, while it prepares the other.
_BATCH_COST, _LEAST_LANE_COST = 768 * 2**10, 2**16
# Large bodies cost Redis nothing, and each bundle costs a sync. So the batch after one may be larger.
_BATCH_COST_WITH_BUNDLE = 4 * 2**20
_MOST_CLAIMED, _MOST_CLAIMED_BYTES, _MOST_CLAIMS = 4000, 4 * 2**20, 400  # in one batch
_LEAST_BUNCH = 8  # lanes
_COMPANY_WAIT = 0.002  # seconds
_FIRST_RETRY, _LAST_RETRY = 0.02, 0.5  # seconds between attempts to reach Redis
_NOT_RUN = (NoScriptError, AskError, TryAgainError, ClusterDownError)
_TOO_LARGE_FOR_DISK = "the broker's disk has too little room, so the message was not stored"


class CommitLoop(Host):
    """Gathers the work of lanes and the claims of dispatchers into batches, and hands back the results."""

    def __init__(self, slot: int, state: NodeState) -> None:
        self.slot = slot
        self.lease = Lease(state.keys, slot, state.node, state.settings.lease)
        self.spawn = state.spawn
        self.claimants: dict[Destination, Claimant] = {}  # Each plans whenever its queue is sent to.
        self._state = state
        self._replicas = state.server.replicas
        self._event_loop = asyncio.get_running_loop()
        self._later = self._event_loop.call_later
        self._link: Link | None = None  # The lease is known to be good on this link.
        self._known_lease = self.lease.id  # The observer has been told of this one.
        self._has_work = self._is_busy = self._is_in_doubt = False
        self._batches = 0  # It has begun so many.
        self._room = _BATCH_COST  # The next batch may cost so much.
        self._last_awaited = 0  # The last batch took so many lanes whose work was awaited.
        self._filler: Lane | None = None  # This lane has used up the last batch's room.
        self._company_timer: asyncio.TimerHandle | None = None
        # These wait for the next batch, in turn order. A lane has True if somebody awaits its work.
        self._waiting: dict[Lane, bool] = {}
        self._scheduled: dict[Claimant, None] = {}
        self._shortcut = Shortcut(self.claimants, self._ask_for_batch)
        self._interlude: Callable[[], Awaitable[None]] | None = None  # It runs before the next batch.
        self._is_batch_wanted = False  # The next batch is to go even if no lane or claimant needs it.
        # These are in flight.
        self._passed: Mapping[Destination, int] = {}
        self._batch: Batch
        self._began = 0.0
        self._bundle = self._new_bundle()
        self._lanes: list[Lane] = []
        self._claims: dict[Destination, tuple[Claimant, Claim]] = {}

    def _new_bundle(self) -> bundles.Bundle:
        def choose_name() -> str:
            branch = self._state.bodies.branch_for_bundles()
            return (
                ""
                if branch is None
                else bundles.name_for(self.slot, self.lease.id, self.lease.bundle_count, branch)
            )

        return bundles.Bundle(self._state.settings.large_body_size, choose_name)

    def _ask_for_batch(self) -> None:
        self._is_batch_wanted = True
        self.wake()

    def wake(self) -> None:
        self._has_work = True
        if not self._is_busy:
            self._is_busy = True
            self._event_loop.call_soon(self._go_on)

    def schedule(self, claimant: Claimant) -> None:
        """Has a claimant plan a claim for the next batch."""
        self._scheduled[claimant] = None
        if not self._has_work:
            self.wake()

    def lane_has_work(self, lane: Lane, can_wait: bool = False) -> None:
        """Enters a lane for the next batch.

        An ACK `can_wait` a moment for company. It is often followed by a SEND, which would otherwise have to
        wait for the ACK's own batch to end.
        """
        if not can_wait:
            self._waiting[lane] = True
            if not self._has_work:
                self.wake()
        elif lane not in self._waiting:
            self._waiting[lane] = False
            if not (self._has_work or self._company_timer):
                self._company_timer = self._later(_COMPANY_WAIT, self._stop_waiting, self._batches)

    def lane_has_volatile_work(self, lane: Lane) -> None:
        self._shortcut.hopeful[lane] = None

    def _stop_waiting(self, batches_then: int) -> None:
        """Sends the ACKs that have found no company.

        A timer for each ACK would cost more than the ACK. So if a batch has left meanwhile, the timer runs on
        for the newer ones.
        """
        self._company_timer = None
        if self._waiting and batches_then != self._batches:
            self._company_timer = self._later(_COMPANY_WAIT, self._stop_waiting, self._batches)
        elif self._waiting:
            self._has_work, was_busy, self._is_busy = True, self._is_busy, True
            if not was_busy:
                self._go_on()

    # A batch

    def _take_reply(self, answer: Any) -> None:
        """Takes what Redis has answered to a batch, which may be an error."""
        reply = Reply._make(answer) if type(answer) is list else answer
        must_wait = self._replicas.may_be_wanted or self.lease.may_have_lapsed
        if type(reply) is Reply and reply.status == b"ok" and not must_wait:
            self._go_on(reply)
        else:
            self.spawn(self._see_through(partial(self._insist, reply)))

    def _go_on(self, reply: Reply | None = None) -> None:
        """Concludes the batch that has this reply, if any, and sends the next.

        The next leaves before clients are written to, so that Redis works meanwhile.
        """
        try:
            has_concluded = bool(reply)
            if reply:
                self._conclude(reply)
            while self._has_work:
                if self._shortcut.hopeful:
                    self._take_shortcut(has_concluded)
                    has_concluded = True
                    continue
                if self._begin():
                    break
                outcomes: list[Any] = [[]] * len(self._batch.units)
                self._conclude(Reply(b"ok", news=[], serial=self.lease.serial, outcomes=outcomes, answers=[]))
                has_concluded = True
            else:
                self._is_busy = False
            if has_concluded:
                self._state.observer.flush()
        except Exception as error:
            self.spawn(_raise(error))  # A node that cannot trust itself stops.

    def _take_shortcut(self, has_concluded: bool) -> None:
        """Delivers the volatile messages that need no batch."""
        is_in_touch = self._link and not (self._link.cause or self._is_in_doubt) and self._state.hears_all()
        if not (is_in_touch and self._shortcut.is_promising()):
            self._shortcut.hopeful.clear()
            return
        if has_concluded:  # What the last batch has claimed must be written first.
            self._state.observer.flush()
        for lane in self._shortcut.offer():
            if not lane.has_work:
                self._waiting.pop(lane, None)
        self._has_work = bool(self._waiting or self._scheduled or self._is_batch_wanted)

    def _begin(self) -> bool:
        """Makes the next batch and sends it. Returns False if it asks nothing of Redis."""
        link = self._link
        if self._interlude:
            interlude, self._interlude = self._interlude, None
            self.spawn(self._see_through(interlude))
            return True
        if not link or link.cause or self._is_in_doubt:
            self.spawn(self._see_through(self._reconnect))
            return True
        self._batches += 1
        self._began = monotonic()
        self._passed, self._is_batch_wanted = self._shortcut.take_counts(), False
        self._take_lanes()
        batch = self._encode(self._state.health.no_room)
        if self._scheduled or batch.sends or batch.fed:
            self._plan_claims(batch)
        self._has_work = bool(self._waiting or self._scheduled)
        if not (batch.sections or batch.named or any(unit["ops"] for unit in batch.units)):
            return False
        if self._bundle.is_used:
            self._state.bodies.write(self._bundle, self._send)
        else:
            self._send()
        return True

    def _send(self) -> None:
        """Sends the batch, whose bundle has been written if it has one."""
        server, link = self._state.server, self._link
        assert link is not None
        has_new_primary = server.is_cluster and link not in server.shard_of(self.slot).links
        if has_new_primary or link.cause or self._bundle.has_failed:
            self.spawn(self._see_through(partial(self._insist, None)))
            return
        script, keys, arguments = self._call()
        link.start([b"EVALSHA", script.sha, b"%d" % len(keys), *keys, *arguments], self._take_reply)

    def _take_lanes(self) -> None:
        """Has the waiting lanes set work aside, in turn, until the batch is full."""
        waiting, room, throttled = self._waiting, self._room, self._state.throttled
        if self._filler and self._filler in waiting:  # Those that have come during its batch go before it.
            waiting[self._filler] = waiting.pop(self._filler)
        awaited, self._filler = sum(waiting.values()), None
        # Clients that each await a RECEIPT tend to bunch in one batch, and then the node and Redis take turns
        # to be idle. So a sudden bunch is evened out with the last batch's, and the rest go in the next.
        if awaited >= _LEAST_BUNCH and awaited >= 2 * self._last_awaited:
            awaited = (awaited + self._last_awaited) // 2
        self._last_awaited = awaited
        # The more lanes await a batch, the less of it a bulk sender gets.
        share = max(_LEAST_LANE_COST, room // (awaited or 1))
        for lane, is_awaited in [*itertools.islice(waiting.items(), room // OVERHEAD)]:
            if is_awaited and (awaited := awaited - 1) < 0:
                continue
            # A step that fills a batch goes first in the next, so that these lanes do not wait for it.
            if lane.cost > _BATCH_COST and self._lanes and lane.next_cost > _BATCH_COST:
                continue
            if throttled and (wait := throttled.get(lane.next_queue)):
                lane.hold(wait)
            room -= lane.take(share, self.lease.id)
            self._lanes.append(lane)
            del waiting[lane]
            if lane.cost and lane.has_work:
                waiting[lane] = True
            if room <= 0:
                self._filler = lane
                break

    def _encode(self, full: str, *, as_units: bool = False) -> Batch:
        """Builds the batch from the work that is set aside. `full` is why no message may be stored."""
        state, lease, bundle = self._state, self.lease.id, self._bundle
        bundle.is_open, bundle.is_used = not full or full == MEMORY_IS_FULL, False
        batch = self._batch = Batch(
            state.keys, state.policies, state.meters, state.tracing, self.slot, lease, bundle, full
        )
        for number, lane in enumerate(self._lanes):
            if full or as_units:
                lane.make_steps(lease)
            lane.encode(batch, number)
        if batch.needs_units:
            return self._encode(full, as_units=True)
        for pending in batch.acks:
            if pending.lease != lease:
                return self._encode(full, as_units=True)
        if state.settings.archive and any(state.policies.of(queue).archive for queue in batch.sends):
            return self._encode(full, as_units=True)  # A name has turned out to stand for an archived stream.
        batch.make_sections(self._passed)
        if batch.grows:
            total = state.health.bytes_sent + batch.copied + sum(map(len, batch.payloads))
            if total + bundle.size > state.health.bytes_allowed:
                log.warning("SENDs were refused, since the disk of data_dir has too little room for them")
                return self._encode(_TOO_LARGE_FOR_DISK)
            if batch.units or total > state.health.bytes_unchecked:  # A unit may store many copies.
                batch.request["checks_memory"] = True
            if batch.copied:
                batch.request["has_copies"] = True
        for queue, (_, claim) in self._claims.items():
            batch.add_claim(queue, claim)
        return batch

    def _plan_claims(self, batch: Batch) -> None:
        for queue in batch.fed:
            self._state.observer.feeding(queue)
        claimants, self._scheduled = self._scheduled, {}
        if len(claimants) > _MOST_CLAIMS:
            self._scheduled = dict.fromkeys(itertools.islice(claimants, _MOST_CLAIMS, None))
            claimants = dict.fromkeys(itertools.islice(claimants, _MOST_CLAIMS))
        for queue in batch.sends:
            if queue in self.claimants:
                claimants[self.claimants[queue]] = None
        for claimant in claimants:
            queue, count = claimant.queue, len(claimants)
            arriving = len(batch.sends.get(queue, ()))
            if claim := claimant.plan(arriving, _MOST_CLAIMED // count + 1, _MOST_CLAIMED_BYTES // count):
                self._claims[queue] = claimant, claim
                batch.add_claim(queue, claim)

    def _call(self) -> tuple[Script, list[bytes], list[bytes]]:
        """Returns the script, KEYS and ARGV for the batch. See lua/batch.lua."""
        batch, lease, state = self._batch, self.lease, self._state
        settings = {**state.script_settings, "advise": state.advise, "id_prefix": lease.id_prefix}
        settings["slot"] = self.slot
        if self.slot == state.keys.home:
            settings["bindings_version"] = state.bindings_version
        else:
            settings["home"], settings["listed"] = state.keys.home, state.listed
        request = {**batch.request, "serial": lease.serial, "sections": [*batch.sections.values()]}
        if state.settings.peers:
            request["marker"] = state.keys.members
        if self._bundle.written:
            request["bundle"] = self._bundle.terms()
        arguments = [orjson.dumps(request), *batch.payloads, orjson.dumps(settings)]
        return COMMIT_IF_ROOM if batch.grows else COMMIT, batch.keys, arguments

    def _conclude(self, reply: Reply) -> None:
        if reply.serial != self.lease.serial:
            COMMITS.observe(monotonic() - self._began)
        self.lease.serial = reply.serial
        batch, lanes, claims = self._batch, self._lanes, self._claims
        if reply.news:
            self._hear(reply.news)
        if batch.grows:
            self._state.health.bytes_sent += batch.copied + sum(map(len, batch.payloads))
            if self._state.full_shards:
                self._state.note_fullness(self.slot, full=False)
        self._lanes, self._claims, self._passed = [], {}, {}
        for pending, removal in batch.removals:
            pending.apply(removal)
        outcomes = iter(reply.outcomes)
        for lane in lanes:
            lane.conclude(outcomes)
        for queue, result in zip(filter(claims.__contains__, batch.sections), reply.answers, strict=True):
            claimant, claim = claims[queue]
            if type(result) is list:
                answer = ClaimAnswer._make(result)
                claimant.claimed(claim, answer, batch.read_portions(claim, answer))
            else:
                claimant.failed(claim, read_refusal(result.decode(errors="replace")))
        self._room = _BATCH_COST_WITH_BUNDLE if 2 * self._bundle.size > _BATCH_COST else _BATCH_COST
        if self._bundle.name:
            if self._bundle.is_used:
                self._state.health.note_written_beside_redis(self._bundle.size)
                self._state.bodies.keep(self._bundle)
            self.lease.bundle_count += bool(self._bundle.written)
            self._bundle = self._new_bundle()

    def _hear(self, news: list[list[Any]]) -> None:
        for event in news:
            if hold := self._state.hear(self.slot, read_event(event)):
                # A section belongs to no one lane.
                for lane in [self._lanes[hold.lane]] if hold.lane >= 0 else self._lanes:
                    if hold.lane >= 0 or lane.has_sends_in_flight:
                        lane.hold(hold.until)

    # Trouble

    async def _see_through(self, work: Callable[[], Awaitable[Reply | None]]) -> None:
        """Runs what cannot be done in a callback, recovers from any trouble, and goes on with batches."""
        try:
            reply = await work()
        except (*REDIS_TROUBLE, Fenced, FormatError) as trouble:
            reply = None
            await self._recover(trouble)
        self._go_on(reply)

    async def _insist(self, reply: Reply | Exception | None) -> Reply:
        """Sends the batch until Redis runs it, each time in a form that answers the last reply, if any."""

        async def run(shard: Shard) -> Reply:
            link = self._link = await shard.writes.link()
            return Reply._make(await link.run(*self._call()))

        while not (isinstance(reply, Reply) and reply.status == b"ok"):
            if isinstance(reply, OutOfMemoryError) and not self._batch.full:
                self._state.note_fullness(self.slot, full=True)
                self._encode(MEMORY_IS_FULL)
            elif isinstance(reply, Reply) and reply.status != b"fenced":
                self._hear(reply.news)
                self._encode(self._batch.full, as_units=reply.status == b"refused")
            elif not (reply is None or isinstance(reply, _NOT_RUN)):
                raise reply if isinstance(reply, Exception) else Fenced
            await self._write_bundle()
            try:
                reply = await self._state.server.at(self.slot, run)
            except OutOfMemoryError as error:
                reply = error
        if self._batch.grows or reply.serial != self.lease.serial:
            await self._wait_for_replicas()
        # A partition can hold a reply up until its claims have been requeued, and acknowledged elsewhere.
        while self._claims and self.lease.may_have_lapsed:
            assert self._link is not None
            await self.lease.renew(self._link)
        return reply

    async def _write_bundle(self) -> None:
        """Syncs the batch's large bodies before Redis hears of them. If that fails, they go to Redis too."""
        if self._bundle.needs_writing and not self._bundle.has_failed:
            self._state.bodies.write(self._bundle, (is_over := asyncio.Event()).set)
            await is_over.wait()
        if self._bundle.is_used and self._bundle.has_failed:
            self._encode(self._batch.full)

    async def _wait_for_replicas(self) -> None:
        assert self._link is not None
        await self._replicas.confirm(self._link)

    def stand_still(self, interlude: Callable[[], Awaitable[None]]) -> None:
        """Runs `interlude` once no batch is in flight, and sends none until it is over."""
        self._interlude = interlude
        self._ask_for_batch()

    async def move_over(self) -> None:
        """Goes on at a new primary, as part of an interlude. The lease is kept, since nothing was lost."""
        await self.connect()
        self._announce_return()

    def doubt_lease(self) -> None:
        """Has the lease confirmed or replaced before the next batch, since it may have been ended."""
        if self.lease.is_registered:
            self._is_in_doubt = True
            self._ask_for_batch()

    async def connect(self) -> None:
        async def take_lease(shard: Shard) -> Link:
            link = await shard.writes.link()
            has_gone_back = await self.lease.has_gone_back(link)
            await self.lease.take(link)  # It fails on a replica, which is allowed to be behind.
            if has_gone_back:
                self._state.note_gone_back()
            return link

        self._link, self._is_in_doubt = None, False
        self._link = await self._state.server.at(self.slot, take_lease)
        # WAIT returns at once on a connection that has written nothing, so it comes after taking the
        # lease, which writes.
        await self._wait_for_replicas()
        self.lease.note_confirmed()

    async def _reconnect(self) -> None:
        if self._link and self.slot == self._state.keys.home:
            raise ConnectionError(self._link.cause)  # So it is logged, once for all the slots.
        was_registered = self.lease.is_registered
        await self.connect()
        if was_registered or self.lease.id != self._known_lease:
            self._announce_return()

    def _announce_return(self) -> None:
        is_new, self._known_lease = self.lease.id != self._known_lease, self.lease.id
        for queue in list(self.claimants):
            self._state.observer.filled(queue)
        self._state.reconnected(self.slot, is_new)
        self._state.observer.flush()

    async def _recover(self, trouble: Exception) -> None:
        """Fails the batch in flight, and tries to reach Redis until it can.

        That batch is never replayed, since it may have been applied, or may yet be.
        """
        state, clock = self._state, self._event_loop.time
        deadline, backoff = clock() + state.server.timeout, Backoff(_FIRST_RETRY, _LAST_RETRY)
        state.note_outage(self.slot, str(trouble))
        lanes, claims, self._lanes, self._claims = self._lanes, self._claims, [], {}
        if self._bundle.written:
            self.lease.bundle_in_doubt = self._bundle.name
            self.lease.bundle_count += 1
        self._passed, self._bundle = {}, self._new_bundle()
        for lane in lanes:
            lane.give_up(f"the broker lost Redis, so frames with no RECEIPT may not have counted: {trouble}")
        for claimant, claim in claims.values():
            claimant.failed(claim, None)
        state.observer.flush()

        while not await self._try_to_connect():
            if clock() > deadline:
                reason = f"Redis is unavailable, so the frame was not applied: {state.outages[self.slot]}"
                for lane in list(self._waiting):
                    lane.give_up(reason, waiting_too=True)
                state.observer.flush()
            await backoff.pause()

        state.note_recovery(self.slot, lease_changed=self.lease.id != self._known_lease)
        self._announce_return()
        self._has_work = True
        await asyncio.sleep(_FIRST_RETRY)  # A fault that recurs at once must not spin.

    async def _try_to_connect(self) -> bool:
        try:
            await self.connect()
        except (*REDIS_TROUBLE, FormatError) as trouble:
            if isinstance(trouble, FormatError) and str(trouble) != self._state.outages[self.slot]:
                log.error("cannot use Redis", cause=str(trouble))
            self._state.note_outage(self.slot, str(trouble))
            return False
        return True


async def _raise(error: Exception) -> None:
    raise error
