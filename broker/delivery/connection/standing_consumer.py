"""What the scheduler and the router of dead letters share: consuming a queue of the broker's own."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from broker.background import Outage
from broker.delivery.connection.client import Client
from broker.delivery.consumer.connection import Connection, InternalConsumer
from broker.delivery.consumer.options import SubscriptionOptions
from broker.model.destination import Destination
from broker.model.envelope import Envelope
from broker.model.errors import ClientError

_RESTART_DELAY = 1  # seconds


class StandingConsumer(InternalConsumer, ABC):
    """Holds one subscription for as long as the node runs, and makes it anew after a failure."""

    def __init__(
        self, admit: Callable[[Connection], Client], options: SubscriptionOptions, outage: Outage
    ) -> None:
        self._admit = admit
        self._options = options
        self._outage = outage
        self._client: Client | None = None
        self._restart: asyncio.TimerHandle | None = None

    @abstractmethod
    def deliver(self, source: Destination, envelopes: Sequence[Envelope], tokens: Sequence[str]) -> None: ...

    def start(self) -> None:
        self._client = self._admit(self)
        self._client.subscribe(self._options, self)

    def stop(self) -> Client | None:
        """Stops consuming, and returns the client that did so, whose lane may still be busy."""
        client, self._client = self._client, None
        if self._restart:
            self._restart.cancel()
        if client:
            client.close()
        return client

    def fail(self, error: ClientError, frame: int | None = None) -> None:
        """Stops consuming, so that the messages it holds are requeued, and starts again after a delay."""
        if self.stop():
            self._outage.note(str(error))
            self._restart = asyncio.get_running_loop().call_later(_RESTART_DELAY, self.start)
