"""What a node's commit loops have in common."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol

import structlog

from broker.background import Spawn
from broker.config import Policies, Register, Settings
from broker.model.destination import Destination
from broker.model.envelope import Envelope, new_incarnation
from broker.store.bundles import Bundle
from broker.store.client.server import Server
from broker.store.client.shard import Shard
from broker.store.health import Health
from broker.store.keys import Keys
from broker.store.meters import Meters
from broker.store.ops.routes import Route
from broker.store.records import News
from broker.store.tracing import Tracing

log = structlog.get_logger()

_SLOW = 0.4  # seconds without an answer
_GONE_BACK = (
    "Redis has gone back to older data, as after a failover or a crash, so receipted messages may be lost"
)
_GONE_BACK_SHOWN = 3600  # seconds


class Observer(Protocol):
    """The side that has the consumers, as the store reports to it."""

    def flush(self) -> None:
        """A batch is over. Hand out what it claimed, and write what there is for each connection."""

    def touched(self, queue: Destination) -> None:
        """Someone, perhaps this node, has changed the queue's or stream's public key."""

    def feeding(self, queue: Destination) -> None:
        """The batch being made adds to the queue or stream, unless Redis refuses that."""

    def filled(self, queue: Destination) -> None:
        """This node has given the queue's or stream's consumers something new to take."""

    def queue_changed(self, queue: Destination, *, exists: bool) -> None: ...

    def gave_up(self, queue: Destination, message_id: str, *, expired: bool, dead_lettered: bool) -> None: ...

    def bindings_changed(self, routes: dict[Destination | str, list[Route]], *, afresh: bool) -> bool:
        """Some routes have changed. They are by queue, or by a name for a node that wants advisories.

        It returns whether any node does.
        """

    def register_changed(self, register: Register) -> None:
        """The stored users or policies have changed, and must be in force when this returns."""

    def relayed(self, payload: bytes) -> None:
        """Topic messages have come from another node."""

    def missed_news(self) -> None:
        """Any queue may have changed, and relays may have been lost."""

    def lease_changed(self) -> None:
        """In some slot the node has a new lease, and the old one's pending lists are being requeued."""


class BodyStore(Protocol):
    """Where large bodies go, as the commit loops and the outboxes use it. See paging/bodies.py."""

    def branch_for_bundles(self) -> int | None: ...

    def write(self, bundle: Bundle, then: Callable[[], object]) -> None: ...

    def keep(self, bundle: Bundle) -> None: ...

    async def read(self, messages: list[Envelope]) -> list[Envelope]: ...

    async def read_if_stored(self, message: Envelope) -> Envelope | None: ...

    async def find_unfinished(self, slot: int, lease: str, earlier: int) -> list[str]: ...


class Hold(NamedTuple):
    """What a lane of the batch in flight has to wait for, before it goes on or answers its client."""

    lane: int
    until: Callable[[], Awaitable[object]]


class NodeState:
    """What all of a node's commit loops share: its settings, its health, and its pictures of Redis."""

    observer: Observer
    bodies: BodyStore
    hear: Callable[[int, News], Hold | None]  # It takes a slot, and news from the commit script there.
    hears_all: Callable[[], bool]  # It says whether the node is told of what others do to queues.
    reconnected: Callable[[int, bool], None]  # It takes the slot, and whether the lease there is new.

    def __init__(
        self, server: Server, keys: Keys, settings: Settings, policies: Policies, spawn: Spawn
    ) -> None:
        self.server = server
        self.keys = keys
        self.settings = settings
        self.policies = policies
        self.spawn = spawn
        self.health = Health()
        self.meters = Meters()
        self.tracing = Tracing(policies)
        self.clock_stepped_back = asyncio.Event()  # This is set when Redis's clock does.
        self.node = new_incarnation()
        self.bindings_version = -1  # This is of the node's copy of the table. -1 asks for all of it.
        self.advise = False  # Somebody wants news of each message that is given up on.
        self.listed = 0  # There are about so many queues, which only the home slot can count.
        self.outages: dict[int, str] = {}  # This says why each slot cannot be used just now.
        self._outage_began = 0.0
        self._lease_changed = False
        self._gone_back_timer: asyncio.TimerHandle | None = None
        # These queues' producers have to wait for the page store. Each has the function that waits.
        self.throttled: dict[Destination | None, Callable[[], Awaitable[object]]] = {}
        self.full_shards: set[Shard] = set()
        self.script_settings: dict[str, object] = {
            "idle_ms": round(settings.idle_queue_time * 1000),
            "channels": keys.channels,
            "max_queues": settings.max_queues,
            "prefetch_size": settings.prefetch_size,
        }
        if server.is_cluster:
            self.script_settings["is_cluster"] = True

    async def live_leases(self) -> set[str]:
        """Returns the leases at home, where each running node has one."""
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

    def note_gone_back(self) -> None:
        """Reports that Redis has lost writes. The warning stays for long enough that an operator sees it."""
        log.error("Redis has lost writes that it had confirmed", address=self.server.address)
        self.health.warn("gone_back", _GONE_BACK)
        if self._gone_back_timer:
            self._gone_back_timer.cancel()
        later = asyncio.get_running_loop().call_later
        self._gone_back_timer = later(_GONE_BACK_SHOWN, self.health.clear, "gone_back")

    def note_fullness(self, slot: int, *, full: bool) -> None:
        shard = self.server.shard_of(slot)
        if full and shard not in self.full_shards:
            self.full_shards.add(shard)
            log.warning("Redis is full", effect="SENDs are refused until consumers make room")
        elif not full and shard in self.full_shards:
            self.full_shards.remove(shard)
            log.info("Redis has room again")
