"""The store's parts, started and stopped in order."""

from typing import Protocol

import structlog

from broker.config import Policies, Settings
from broker.model.destination import Destination
from broker.model.errors import StartupError
from broker.store import envelope
from broker.store.catalogue import Catalogue
from broker.store.commits import Commits
from broker.store.common import Common, Dispatcher
from broker.store.editor import Editor
from broker.store.keys import Keys
from broker.store.lane import Spawn
from broker.store.lease import FormatError
from broker.store.listener import Listener
from broker.store.peers import Peers
from broker.store.upkeep.janitor import Janitor
from broker.store.upkeep.patrol import Patrol
from broker.store.upkeep.tender import Tender
from broker.store.upkeep.watch import LeaseWatch
from broker.store.wire.link import REDIS_TROUBLE
from broker.store.wire.replicas import Replicas
from broker.store.wire.review import survey, watch_eviction, when_ready
from broker.store.wire.urls import server_at

log = structlog.get_logger()


class Consumers(Dispatcher, Protocol):
    def touched(self, queue: Destination) -> None:
        """Someone, perhaps this node, has changed the queue or stream."""

    def stir_all(self) -> None: ...

    def relayed(self, payload: bytes) -> None:
        """Topic messages from another node, as the `relay` step sends them."""


class Store:
    def __init__(self, url: str, settings: Settings, policies: Policies, spawn: Spawn) -> None:
        self.server = server_at(url, settings.redis_timeout)
        self.keys = Keys(settings.namespace, cluster=self.server.is_cluster)
        self.common = Common(self.server, self.keys, settings, policies, spawn)
        self.health = self.common.health
        self.server.replicas = Replicas(self.server, settings, self.health)
        self.commits = Commits(self.common)
        self.catalogue = Catalogue(self.commits)
        self.editor = Editor(self.commits, self.catalogue)
        self.peers = Peers(self.commits)
        self.listener = Listener(self.common, self.commits.lease)
        self.tender = Tender(self.commits)
        self.spawn = spawn
        self.message_ids = envelope.message_ids()
        self._janitor = Janitor(self.commits, self.tender)
        self._patrol = Patrol(self.commits, self._janitor)
        self._watch = LeaseWatch(self.commits, self._janitor)

    async def connect(self) -> None:
        try:
            for warning in (await survey(self.server, self.keys)).warnings:
                log.warning("Redis may lose messages", cause=warning)
            self.spawn(self.server.replicas.watch())
            await when_ready(self.commits.home.connect, self.server.timeout)
        except REDIS_TROUBLE as trouble:
            raise StartupError(f"cannot use Redis at {self.server.address}: {trouble}") from None
        except FormatError as error:
            raise StartupError(str(error)) from None

    async def start(self, consumers: Consumers, *, alone: bool) -> None:
        """`alone` says that no other node can be running, so their leases need not be waited out."""

        def on_gap() -> None:
            self._watch.alarm.ring()  # finds a dead connection before a client's frame does
            consumers.stir_all()

        def on_touched(queue: Destination) -> None:
            self._patrol.note_touched(queue)
            consumers.touched(queue)

        self.common.dispatcher = consumers
        spawn, listener = self.spawn, self.listener
        listener.on_touched, listener.on_gap = on_touched, on_gap
        listener.on_topics, listener.on_peers = consumers.relayed, self.peers.hear
        spawn(listener.run())
        if alone:
            for lease in await self._watch.revoke_others():
                await self._janitor.try_to_clear(self.keys.home, lease)
        spawn(self._watch.run())
        spawn(self.server.follow_changes())
        spawn(watch_eviction(self.server, self.health))
        spawn(self._patrol.scan_forever())
        spawn(self._patrol.adopt_native_keys())
        self.tender.ring_within(self.keys.home, 0)
        if router := self.commits.router:
            spawn(router.time_out_forever())
            spawn(self._janitor.sweep())
        await listener.ready.wait()

    def reconnected(self, slot: int, *, lease_changed: bool) -> None:
        self._patrol.visit_soon(slot)  # news of letters and due times may have been lost
        if slot == self.keys.home:
            if lease_changed:
                self.listener.restart()
                self.commits.doubt_other_leases()
            self._watch.alarm.ring()
            self._patrol.alarm.ring()

    async def resign(self) -> None:
        """Give up the lease, once every connection has released what it held.

        In a cluster it is left as lapsed, so that another node sweeps the slots and takes over their work.
        """
        await self.commits.home.call("resign", lapse=self.server.is_cluster)
