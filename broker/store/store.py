"""The store's parts, started and stopped in order."""

import asyncio
import contextlib
from typing import Protocol

import structlog
from redis.exceptions import BusyLoadingError

from broker.config import Policies, Settings
from broker.model.destination import Destination
from broker.model.errors import ClientError, StartupError
from broker.store import envelope
from broker.store.catalogue import Catalogue
from broker.store.commit import CommitLoop, Dispatcher, Spawn
from broker.store.editor import Editor
from broker.store.janitor import Janitor
from broker.store.keys import Keys, queue_of
from broker.store.lease import FormatError
from broker.store.link import REDIS_TROUBLE, Server
from broker.store.listener import Listener
from broker.store.peers import Peers
from broker.store.review import review
from broker.store.steps import Tend
from broker.store.timing import Alarm
from broker.store.watch import LeaseWatch

log = structlog.get_logger()

_TENDED_AT_ONCE = 16


class Consumers(Dispatcher, Protocol):
    def touched(self, queue: Destination) -> None:
        """Someone, perhaps this node, has changed the queue or stream."""

    def stir_all(self) -> None: ...

    def relayed(self, payload: bytes) -> None:
        """Topic messages from another node, as the `relay` step sends them."""


class Store:
    def __init__(self, url: str, settings: Settings, policies: Policies, spawn: Spawn) -> None:
        self.keys = Keys(settings.namespace)
        self.server = Server(url, settings.redis_timeout)
        self.commits = CommitLoop(self.server, self.keys, settings, policies, spawn)
        self.catalogue = Catalogue(self.server, self.keys, self.commits)
        self.editor = Editor(self.commits, self.catalogue)
        self.peers = Peers(self.server, self.keys, self.commits)
        self.listener = Listener(self.server, self.keys, self.commits.lease)
        self.spawn = spawn
        self.message_ids = envelope.message_ids()
        self.due_alarm = Alarm(1)  # the period finds what other nodes left undone
        self._janitor = Janitor(self.server, self.keys, self.commits, settings.lease)
        self._watch = LeaseWatch(self.keys, self.commits, settings.lease, self._janitor.note_lapsed)

    async def connect(self) -> None:
        try:
            for warning in review(await self.server.client.info()):
                log.warning("Redis may lose messages", cause=warning)
            while True:
                with contextlib.suppress(BusyLoadingError):
                    return await self.commits.connect()
                await asyncio.sleep(0.1)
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
            self._janitor.note_touched(queue)
            consumers.touched(queue)

        spawn, listener = self.spawn, self.listener
        listener.on_touched, listener.on_gap = on_touched, on_gap
        listener.on_topics, listener.on_peers = consumers.relayed, self.peers.hear
        spawn(listener.run())
        spawn(self.commits.run(consumers))
        if alone:
            for lease in await self._watch.revoke_others():
                await self._janitor.clear(lease)
        spawn(self._watch.run())
        spawn(self.server.follow_failovers())
        spawn(self._janitor.clear_lapsed_leases())
        spawn(self._janitor.scan_forever())
        spawn(self._janitor.adopt_native_keys())
        spawn(self._tend_due_queues())
        await listener.ready.wait()

    def reconnected(self, *, lease_changed: bool) -> None:
        if lease_changed:
            self.listener.ready.clear()
            self.spawn(self.listener.restart())
        self._watch.alarm.ring()
        self._janitor.scan_alarm.ring()
        self.due_alarm.ring()

    async def resign(self) -> None:
        """Give up the lease, once every connection has released what it held."""
        await self.commits.call("resign")

    async def _tend_due_queues(self) -> None:
        while True:
            try:
                tags = await self.commits.call("due", count=_TENDED_AT_ONCE)
                await self.commits.perform(*(Tend(queue) for queue in map(queue_of, tags) if queue))
            except ClientError as error:
                log.error("cannot tend queues", cause=str(error))
            await self.due_alarm.wait()
