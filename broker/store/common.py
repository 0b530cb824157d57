"""What a node's commit loops have in common."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import structlog

from broker.config import Policies, Settings
from broker.model.destination import Destination
from broker.store.batch import Step
from broker.store.envelope import new_incarnation
from broker.store.health import Health
from broker.store.keys import Keys
from broker.store.lane import Spawn
from broker.store.wire.server import Server
from broker.store.wire.shard import Shard

log = structlog.get_logger()

_SLOW = 0.4  # seconds without an answer


class Dispatcher(Protocol):
    """The side that has the consumers."""

    def claims(self, slot: int, fed: set[Destination]) -> list[Step]:
        """Steps to end a batch with, given the queues that it feeds. They are never run again."""

    def hear(self, slot: int, event: str, details: list[Any]) -> None:
        """News from the commit script."""

    def flush(self) -> None:
        """Unpack what claims have brought, and write what there is for each connection."""

    def reconnected(self, slot: int, *, lease_changed: bool) -> None: ...


class Common:
    dispatcher: Dispatcher
    # Has the letters from one slot to another carried. Gives a way to wait for that, briefly unless awaited.
    send_for_letters: Callable[[int, int, bool], Callable[[], Awaitable[None]]]

    def __init__(
        self, server: Server, keys: Keys, settings: Settings, policies: Policies, spawn: Spawn
    ) -> None:
        self.server = server
        self.keys = keys
        self.settings = settings
        self.policies = policies
        self.spawn = spawn
        self.health = Health()
        self.clock_stepped_back = asyncio.Event()  # Redis's
        self.node = new_incarnation()
        self.bindings_version = -1  # of the node's copy of the table; negative asks for all of it
        self.advise = False  # whether anyone wants news of each message that is given up on
        self.listed = 0  # about how many queues there are, for the slots that cannot count them
        self.outages: dict[int, str] = {}  # why Redis cannot be used just now, by slot
        self._outage_began = 0.0
        self._lease_changed = False
        self._full: set[Shard] = set()
        self._constants = {
            "idle_ms": round(settings.idle_queue_time * 1000),
            "channels": keys.channels,
            "max_queues": settings.max_queues,
        }

    def header(self, slot: int) -> dict[str, object]:
        """What Lua knows of every batch for this slot."""
        if slot == self.keys.home:
            return {**self._constants, "advise": self.advise, "bindings_version": self.bindings_version}
        return {**self._constants, "advise": self.advise, "home": self.keys.home, "listed": self.listed}

    async def live_leases(self) -> set[str]:
        """At home, where each running node has one."""
        return await self.server.names(self.keys.home, "HKEYS", self.keys.shared.nodes)

    def is_slow(self, slot: int) -> bool:
        return slot in self.outages or self.server.shard_of(slot).silence > _SLOW

    def note_outage(self, slot: int, cause: str) -> None:
        if not self.outages:
            self._outage_began, self._lease_changed = asyncio.get_running_loop().time(), False
            log.error("lost Redis", address=self.server.address, cause=cause)
        self.outages[slot] = cause

    def note_recovery(self, slot: int, *, lease_changed: bool) -> None:
        del self.outages[slot]
        self._lease_changed |= lease_changed
        if not self.outages:
            took = asyncio.get_running_loop().time() - self._outage_began
            log.info("Redis is back", after_seconds=round(took, 2), new_lease=self._lease_changed)

    def note_fullness(self, slot: int, *, full: bool) -> None:
        if not (full or self._full):
            return
        shard = self.server.shard_of(slot)
        if full and shard not in self._full:
            self._full.add(shard)
            log.warning("Redis is full", effect="SENDs are refused until consumers make room")
        elif not full and shard in self._full:
            self._full.remove(shard)
            log.info("Redis has room again")
