"""What a node's clients share, and where the store reports to."""

import itertools
from typing import Any

from broker.config import Settings
from broker.delivery.client import Client
from broker.delivery.feeds import Feeds
from broker.delivery.outlet import Outlet
from broker.model.destination import Destination, Kind
from broker.model.retry import RetryRule
from broker.store.batch import Step
from broker.store.envelope import new_incarnation
from broker.store.keys import queue_of
from broker.store.store import Store

DEAD_LETTERS = Destination(Kind.QUEUE, "ActiveMQ.DLQ")


class Hub:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings = settings
        self.store = store
        self.feeds = Feeds(store.commits.wake)
        self._clients: set[Client] = set()
        self._connection_ids = map(f"{new_incarnation()}.{{}}".format, itertools.count(1))
        self._to_flush: dict[Outlet, None] = {}

    # For connections

    def admit(self, outlet: Outlet) -> Client:
        client = Client(next(self._connection_ids), outlet, self)
        self._clients.add(client)
        return client

    def forget(self, client: Client) -> None:
        self._clients.discard(client)

    def retry_rule(self, queue: Destination) -> RetryRule:
        return RetryRule(1000, 60_000, 2, 6, None if queue == DEAD_LETTERS else DEAD_LETTERS)

    def flush_soon(self, outlet: Outlet) -> None:
        self._to_flush[outlet] = None

    # For the store

    def claims(self, fed: set[Destination]) -> list[Step]:
        return self.feeds.claims(fed)

    def stir(self, queue: Destination) -> None:
        self.feeds.stir(queue)

    def stir_all(self) -> None:
        self.feeds.stir_all()

    def hear(self, event: str, details: list[Any]) -> None:
        if event == "due":
            self.store.due_alarm.ring_within(details[0] / 1000)
        elif event == "filled" and (queue := queue_of(details[0])):
            self.feeds.stir(queue)

    def batch_finished(self) -> None:
        """One socket write for each connection, whatever the batch had for it."""
        while self._to_flush:
            outlets, self._to_flush = self._to_flush, {}
            for outlet in outlets:
                outlet.flush()

    def reconnected(self, *, lease_changed: bool) -> None:
        if lease_changed:
            self.feeds.clear()
            for client in list(self._clients):
                client.change_lease()
        self.feeds.stir_all()
        self.store.reconnected()
