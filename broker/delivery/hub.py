"""What a node's clients share, and where the store reports to."""

import asyncio
import itertools
from typing import Any

from broker.access import Accounts
from broker.config import Policies, Settings
from broker.delivery.advisories import Advisories
from broker.delivery.client import Client
from broker.delivery.crashes import confined
from broker.delivery.feeds import Feeds
from broker.delivery.outlet import Outlet
from broker.delivery.publisher import Publisher
from broker.delivery.readers import Readers
from broker.delivery.relays import Relays
from broker.delivery.routes import Routes
from broker.delivery.scheduler import Scheduler
from broker.delivery.statistics import Statistics
from broker.delivery.topics import Topics
from broker.delivery.wildcards import Wildcards
from broker.model.destination import Destination, Kind
from broker.model.fate import Cause
from broker.store.batch import Step
from broker.store.envelope import new_incarnation
from broker.store.keys import queue_of
from broker.store.store import Store


class Hub:
    def __init__(self, settings: Settings, policies: Policies, store: Store) -> None:
        self.settings = settings
        self.policies = policies
        self.store = store
        self.accounts = Accounts(settings.users)
        self.feeds = Feeds(store)
        self.topics = Topics(policies)
        self._relays = Relays(store, self.topics)
        self.wildcards = Wildcards(store)
        self.readers = Readers(store)
        self.routes = Routes(policies)
        self._scheduler = Scheduler(self, settings.timezone)
        self.publisher = Publisher(
            store, self.routes, self.topics, self._relays, policies, settings.dedupe_window
        )
        self.publisher.postpone = self._scheduler.postpone
        self.publisher.handlers[Kind.STATISTICS] = Statistics(store, self.publisher, settings).request
        self.advisories = Advisories(store, self.routes, self.publisher, settings)
        self._clients: set[Client] = set()
        self._connection_ids = map(f"{new_incarnation()}.{{}}".format, itertools.count(1))
        self._leases_changed = False
        self._to_flush: dict[Outlet, None] = {}

    def start(self) -> None:
        self._scheduler.start()
        self.store.spawn(self._scheduler.follow_the_clock())
        self.store.spawn(self.feeds.poll())
        self.store.spawn(self.readers.poll())
        self.store.spawn(self.wildcards.tidy_forever(self.settings.idle_queue_time))
        self.store.spawn(self.advisories.publish_forever())

    async def stop(self) -> None:
        client = self._scheduler.stop()
        while client and not client.lane.is_idle:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    def reload(self, settings: Settings) -> None:
        """Take new users and policies. Connections that they no longer allow are closed."""
        self.policies.replace(settings.queues)
        self.accounts.replace(settings.users)
        for client in self.connections():
            client.review(self.accounts.current(client.permissions))

    def connections(self) -> list[Client]:
        return [client for client in self._clients if client.is_introduced]

    # For connections

    def admit(self, outlet: Outlet) -> Client:
        client = Client(next(self._connection_ids), outlet, self)
        self._clients.add(client)
        return client

    def is_open(self, client: Client) -> bool:
        return client in self._clients

    def forget(self, client: Client) -> None:
        self._clients.discard(client)

    def flush_soon(self, outlet: Outlet) -> None:
        """One socket write for each connection, whatever a batch or a relay had for it."""
        if not self._to_flush:
            asyncio.get_running_loop().call_soon(self.flush)
        self._to_flush[outlet] = None

    def flush(self) -> None:
        """One pass only: a write can free credit for more, and other connections must get a turn."""
        self.feeds.unload()
        outlets, self._to_flush = self._to_flush, {}
        for outlet in outlets:
            confined(outlet.fail, outlet.flush)

    # For the store

    def claims(self, slot: int, fed: set[Destination]) -> list[Step]:
        for stream in fed if self.readers else ():
            self.readers.stir(stream)
        return self.feeds.claims(slot, fed)

    def touched(self, queue: Destination) -> None:
        self.feeds.notice(queue)
        self.wildcards.touched(queue)
        self.readers.stir(queue)

    def stir_all(self) -> None:
        self.feeds.stir_all()
        self.wildcards.note_gap()
        self._relays.note_gap()
        self.readers.stir_all()

    def relayed(self, payload: bytes) -> None:
        self._relays.hear(payload)

    def hear(self, slot: int, event: str, details: list[Any]) -> None:
        common = self.store.common
        if event == "due":
            self.store.tender.ring_within(slot, details[0] / 1000)
        elif event == "bindings":
            common.bindings_version, afresh, changes = details
            self.routes.apply(changes, afresh=afresh)
            common.advise = self.routes.has_advisory_listeners
        elif not (queue := queue_of(details[0])):
            return
        elif event == "filled":
            self.feeds.stir(queue)
            self.wildcards.touched(queue)
        elif event in ("created", "deleted"):
            common.listed += 1 if event == "created" else -1
            self.advisories.queue_changed(queue, exists=event == "created")
        elif event in list(Cause):
            _, message_id, buried = details
            expired = event == Cause.EXPIRED
            self.advisories.gave_up(
                queue, message_id.decode(errors="replace"), expired=expired, buried=buried
            )

    def reconnected(self, slot: int, *, lease_changed: bool) -> None:
        self.feeds.reconnected(slot, lease_changed=lease_changed)
        self.store.reconnected(slot, lease_changed=lease_changed)
        if lease_changed and not self._leases_changed:
            self._leases_changed = True  # many slots' may at once, and one look at the clients does for all
            asyncio.get_running_loop().call_soon(self._change_leases)
        if slot == self.store.keys.home:
            if lease_changed:
                self.store.spawn(self.advisories.post_wants())
            self.stir_all()

    def _change_leases(self) -> None:
        self._leases_changed = False
        for client in list(self._clients):
            client.change_leases()
