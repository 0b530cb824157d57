"""Gives back what dead nodes held, and takes over what they left unfinished."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Coroutine, Iterable, Sequence
from functools import partial
from typing import Any

from broker.background import Job, Retries
from broker.model.destination import Destination
from broker.model.errors import ClientError
from broker.store.client.link import REDIS_TROUBLE
from broker.store.client.shard import Shard
from broker.store.cluster.slots import Slots
from broker.store.cluster.two_phase import Decision
from broker.store.commit.lease import node_of
from broker.store.keys import queue_of
from broker.store.ops.calls import Call, Key
from broker.store.ops.pending import lease_of
from broker.store.ops.settling import Release
from broker.store.upkeep.due_timer import DueTimer

SIGNS_OF_USE = ("nodes", "lapsed", "due", "outboxes")  # A slot with any of these keys needs a visit.

_PAGE = 250
_PATIENCE = 0.5  # seconds for a page of visits, before going on beside those that wait for a shard
_RETRIES = Retries((*REDIS_TROUBLE, ClientError))


class Janitor:
    """Clears the leases that have lapsed. Every step is safe to repeat, so any node may do it."""

    def __init__(self, slots: Slots, due_timer: DueTimer) -> None:
        self._slots = slots
        self._server = slots.state.server
        self._keys = slots.state.keys
        self._due_timer = due_timer
        self._clearing = Job(slots.spawn, self._clear, _RETRIES)

    # Lapsed leases

    def note_lapsed(self, slot: int, lease: str) -> asyncio.Event:
        """Returns an event that is set once the lease is cleared."""
        return self._clearing.run_soon(slot, lease)

    async def try_to_clear(self, slot: int, lease: str) -> None:
        """Makes one attempt at once. If that fails, the watch on the leases comes back to it."""
        with contextlib.suppress(*_RETRIES.troubles):
            await self._clear(slot, lease)

    async def _clear(self, slot: int, lease: str) -> None:
        """Gives back everything in a lapsed lease's record, and forgets it.

        Several nodes may do so at once.
        """
        if lease not in await self._server.names(slot, "SMEMBERS", self._keys.common(slot).lapsed):
            return
        loop, record = self._slots.loop_at(slot), self._keys.lease(slot, lease)
        held = await self._read_record(slot, record)
        queues = [queue for tag in held["queue"] if (queue := queue_of(tag.encode()))]
        is_released = await self._release_in_pages(slot, queues)
        await loop.perform(*(Call("unlock", bool, name=name, owner=lease) for name in held["lock"]))
        if slot == self._keys.home:
            await loop.call("listen", lease=lease, routes={})
            await self.visit(slot)
        has_died = (
            slot == self._keys.home
            and self._server.is_cluster
            and node_of(lease) not in await self._live_nodes()
        )
        chores = [*self._commits_of(slot, lease, held)]
        if has_died:
            chores.append(self.sweep())
        await asyncio.gather(*chores)
        # The pending lists that a two-phase commit had pinned could not be released before it was finished.
        if not (is_released or (chores and await self._release_in_pages(slot, queues))):
            raise ClientError("some pending lists cannot be requeued yet")
        earlier = int(held["bundles"].get("", 0))
        bundles = await self._slots.state.bodies.find_unfinished(slot, lease, earlier)
        await loop.call("forget", lease=lease, lease_key=Key(record), bundles=bundles)

    async def _read_record(self, slot: int, record: str) -> dict[str, dict[str, str]]:
        """Reads a lease's record, whose fields are <kind>:<name>. Returns their values by kind and name."""
        held: dict[str, dict[str, str]] = defaultdict(dict)
        async for field, value in self._server.scan_hash(slot, record, _PAGE):
            kind, _, name = field.partition(":")
            held[kind][name] = value.decode(errors="replace")
        return held

    def _commits_of(
        self, slot: int, lease: str, held: dict[str, dict[str, str]]
    ) -> Iterable[Coroutine[Any, Any, None]]:
        two_phase = self._slots.two_phase
        for commit, decider in held["part"].items():
            deciding_slot, deciding_lease = decider.split()
            yield two_phase.finish_part(Decision(commit, int(deciding_slot), deciding_lease), slot)
        for commit, decision in held["decision"].items():
            yield two_phase.see_through(Decision(commit, slot, lease), [*map(int, decision.split()[1:])])

    async def _release_in_pages(self, slot: int, queues: list[Destination]) -> bool:
        pages = (queues[start : start + _PAGE] for start in range(0, len(queues), _PAGE))
        return all([await self.release_orphans(slot, page) for page in pages])

    async def release_orphans(
        self, slot: int, queues: list[Destination], lists: Sequence[tuple[Destination, str]] = ()
    ) -> bool:
        """Releases the holders of these queues, and these pending lists, whose lease is not live.

        Returns whether all went well. One damaged queue does not hold up the others.
        """
        reads = (self._server.read(slot, "HKEYS", self._keys.queue(queue).holders) for queue in queues)
        replies = await asyncio.gather(*reads, return_exceptions=True)
        # The leases are read last: one that is missing after its holder was seen is gone for good.
        live = await self._server.names(slot, "HKEYS", self._keys.common(slot).nodes)
        holders = {
            queue: names for queue, names in zip(queues, replies, strict=True) if isinstance(names, list)
        }
        held = {(queue, name.decode()) for queue, names in holders.items() for name in names}.union(lists)
        # The newest go first, so that what the oldest consumer held ends up at the front.
        orphans = sorted(held, key=lambda pair: (len(pair[1]), pair[1]), reverse=True)
        try:
            await self._slots.loop_at(slot).perform(
                *(
                    Release(queue, holder, held=100)
                    for queue, holder in orphans
                    if lease_of(holder) not in live
                )
            )
        except ClientError:
            return False
        return len(holders) == len(queues)

    async def _live_nodes(self) -> set[str]:
        return set(map(node_of, await self._slots.state.live_leases()))

    # The slots of a cluster. Nothing lists those in use, so that using one needs no other shard.

    async def sweep(self) -> None:
        """Visits every slot that has anything going on."""
        by_shard: dict[Shard, list[int]] = defaultdict(list)
        for slot in self._keys.slots:
            by_shard[self._server.shard_of(slot)].append(slot)
        await asyncio.gather(*map(self._sweep, by_shard.values()))

    async def _sweep(self, slots: list[int]) -> None:
        async with asyncio.TaskGroup() as visits:
            for start in range(0, len(slots), _PAGE):
                page = slots[start : start + _PAGE]
                looks = [
                    ["EXISTS", *(self._keys.in_slot(slot, role) for role in SIGNS_OF_USE)] for slot in page
                ]
                replies = await self._server.shard_of(page[0]).read_all(looks)
                # A slot that gave an error, perhaps because it has moved, is visited too.
                if found := [slot for slot, reply in zip(page, replies, strict=True) if reply]:
                    tasks = [visits.create_task(self._clean(slot)) for slot in found]
                    await asyncio.wait(tasks, timeout=_PATIENCE * len(found) / _PAGE)

    async def _clean(self, slot: int) -> None:
        for cleared in await _RETRIES.run(partial(self.visit, slot)):
            await cleared.wait()

    async def visit(self, slot: int) -> list[asyncio.Event]:
        """Takes up the slot's outboxes and due times, and begins to clear the leases of dead nodes."""
        state, loop = self._keys.common(slot), self._slots.loop_at(slot)
        # The live leases are read first, since a lease goes from there to `lapsed`.
        leases = await self._server.names(slot, "HKEYS", state.nodes)
        lapsed, targets, has_due = await asyncio.gather(
            self._server.names(slot, "SMEMBERS", state.lapsed),
            self._server.names(slot, "HKEYS", state.outboxes),
            self._server.read(slot, "EXISTS", state.due),
        )
        if has_due:
            self._due_timer.ring_within(slot, 0)
        for target in targets:
            self._slots.forwarder.send_for(slot, int(target))
        if loop is self._slots.home:
            return []  # LeaseWatch sees to the leases at home.
        clearings = [self.note_lapsed(slot, lease) for lease in lapsed]
        others = {lease for lease in leases if node_of(lease) != self._slots.state.node}
        live = await self._live_nodes() if others else set()
        for lease in others:
            if node_of(lease) not in live and await loop.call("revoke", lease=lease, beat=False):
                clearings.append(self.note_lapsed(slot, lease))
        return clearings
