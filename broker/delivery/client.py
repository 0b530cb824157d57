"""What one connection can do. Every method is synchronous, and records its work in the lane."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Protocol

from broker.access import Permissions
from broker.config import Policies, Settings
from broker.delivery import guard
from broker.delivery.advisories import Advisories
from broker.delivery.broadcast import has_glob
from broker.delivery.browser import BROWSED
from broker.delivery.deliveries import Deliveries
from broker.delivery.feeds import Feeds
from broker.delivery.holdings import Holdings
from broker.delivery.names import Names
from broker.delivery.options import Durable, SubscriptionOptions
from broker.delivery.outlet import Outlet, Sink
from broker.delivery.publisher import Publisher, Sender
from broker.delivery.readers import Readers
from broker.delivery.relays import MOST_UNREAD
from broker.delivery.routes import Routes
from broker.delivery.sources import Sources
from broker.delivery.subscription import Delivery, Subscription
from broker.delivery.taps import Taps
from broker.delivery.topics import Lag, Topics
from broker.delivery.transactions import Transactions
from broker.delivery.wildcards import Wildcards
from broker.model.destination import Destination
from broker.model.errors import ClientError, Forbidden, quoted
from broker.model.message import Message, now_ms
from broker.store.store import Store


class Surroundings(Protocol):
    """What a node's clients share."""

    settings: Settings
    policies: Policies
    store: Store
    feeds: Feeds
    topics: Topics
    wildcards: Wildcards
    readers: Readers
    routes: Routes
    publisher: Publisher
    advisories: Advisories

    def flush_soon(self, outlet: Outlet) -> None: ...

    def is_open(self, client: "Client") -> bool: ...

    def forget(self, client: "Client") -> None: ...


class Client:
    def __init__(self, connection_id: str, outlet: Outlet, hub: Surroundings) -> None:
        commits = hub.store.commits
        self.id = connection_id
        self.client_id = self.user = self.peer = ""
        self.opened = now_ms()
        self.is_introduced = False  # the broker's own clients never are
        self.lane = commits.lane(self)
        self.names = Names(connection_id, self.lane, commits)
        self.lag = Lag(outlet.fail, partial(hub.flush_soon, outlet))
        self.subscriptions: set[Subscription] = set()  # until they are spent
        self._subscriptions_size = 0
        self._outlet = outlet
        self._hub = hub
        self._sender = Sender(self.lane, connection_id, annotate=outlet.annotate)
        self._durables: set[Durable] = set()  # in use, and not shared
        self._holdings = Holdings(connection_id)
        self._transactions = Transactions(hub.settings)
        self._deliveries = Deliveries(
            self._holdings, self._transactions, self.lane, hub.policies, self._wind_up
        )
        self._taps = Taps(self.lane, commits.lease_for, hub.feeds, self._deliveries.claimed, outlet.fail)
        self._sources = Sources(
            hub.store,
            hub.topics,
            hub.wildcards,
            hub.readers,
            hub.advisories,
            self._sender,
            outlet,
            self._taps,
            self._deliveries,
            self.lag,
        )

    @property
    def permissions(self) -> Permissions:
        return self._sender.permissions

    @property
    def last_message_id(self) -> bytes:
        return self._sender.last_message_id

    @property
    def memory(self) -> int:
        """Roughly the bytes that it takes up, apart from what waits for Redis."""
        return self._subscriptions_size + self._transactions.size + self.lag.size + self._holdings.size

    def introduce(self, permissions: Permissions, login: str, client_id: str, peer: str) -> None:
        self.peer = peer
        self.is_introduced = True
        self._sender.permissions = permissions
        self.user = permissions.name or login
        self.client_id = self._sender.client_id = client_id
        if client_id:
            self.names.take_client_id(client_id)
            self.lane.later(self._announce)
        else:
            self._announce()

    def _announce(self) -> None:
        if self._hub.is_open(self):
            self._hub.advisories.connection_opened(self)

    def review(self, permissions: Permissions | None) -> None:
        """The users have been reloaded."""
        if not permissions:
            self._outlet.fail("the broker's users have changed, so the connection must log in again")
            return
        self._sender.permissions = permissions
        try:
            for subscription in self.subscriptions:
                guard.check_reading(permissions, subscription.options, self._hub.routes)
            for destinations, message in self._transactions.sends():
                guard.check_writing(self.permissions, destinations, message)
        except Forbidden as error:
            self._outlet.fail(str(error))

    # Sending

    def send(
        self, destinations: Sequence[Destination], message: Message, transaction: str | None = None
    ) -> None:
        if user := self._sender.permissions.name:
            guard.check_writing(self.permissions, destinations, message)
            guard.sign(message.headers, user)
        if transaction is None:
            self._hub.publisher.send(self._sender, destinations, message)
        elif message.broadcast and has_glob(destinations):
            raise ClientError("a broadcast is sent in slices, so it cannot be part of a transaction")
        else:
            self._transactions.add_send(transaction, destinations, message)

    @property
    def can_repeat_send(self) -> bool:
        """Ask just after a `send` outside any transaction."""
        return self._hub.publisher.can_repeat(self._sender)

    def repeat_send(self, bodies: list[bytes]) -> None:
        self._hub.publisher.repeat(self._sender, bodies)

    # Subscribing

    def subscribe(self, options: SubscriptionOptions, sink: Sink) -> Subscription:
        settings, advisories = self._hub.settings, self._hub.advisories
        if len(self.subscriptions) >= (limit := settings.max_subscriptions):
            raise ClientError(f"a connection may have {limit} subscriptions (max_subscriptions)")
        guard.check_reading(self.permissions, options, self._hub.routes)
        subscription = Subscription(options, sink, self._outlet, settings.prefetch_size)
        if (durable := options.durable) and not durable.shared:
            if durable in self._durables:
                raise ClientError("the durable subscription is already in use on this connection")
            for earlier in list(self._deliveries.unwritten):
                if earlier.options.durable == durable and not earlier.options.collects_as(options):
                    self._deliveries.write_off(earlier)
            self._durables.add(durable)
            subscription.on_stop.append(partial(self._durables.remove, durable))
        self.subscriptions.add(subscription)
        self._subscriptions_size += options.size
        self._sources.open(subscription)
        advisories.consumer_changed(self, subscription)
        subscription.on_stop.append(partial(advisories.consumer_changed, self, subscription))
        return subscription

    def unsubscribe(self, subscription: Subscription, *, drain: bool = False) -> None:
        """With `drain`, it keeps what it holds until that is acknowledged or it is unsubscribed again."""
        subscription.stop()
        if not (drain or subscription.auto):
            self._deliveries.disown(subscription)
        self._wind_up(subscription)

    def remove_durable(self, durable: Durable) -> None:
        for subscription in [each for each in self.subscriptions if each.options.durable == durable]:
            self.unsubscribe(subscription)
            self._deliveries.write_off(subscription)
        self._sources.remove_durable(durable)

    def _wind_up(self, subscription: Subscription) -> None:
        self._taps.wind_up(subscription)
        if subscription.is_spent and subscription in self.subscriptions:
            self.subscriptions.remove(subscription)
            self._subscriptions_size -= subscription.options.size
            subscription.stop_clock()
            subscription.sink.close()

    @property
    def has_unwritten_messages(self) -> bool:
        return bool(self._deliveries.unwritten)

    def drained(self, *, was_congested: bool) -> None:
        """Everything delivered so far has been written to the socket."""
        self._deliveries.written()
        if was_congested:
            for subscription in list(self.subscriptions):
                subscription.wake()

    # Acknowledging

    def find(self, name: str, among: list[Subscription] | None) -> Delivery | None:
        return self._holdings.find(name, among)

    def note_stray_answer(self, name: str, among: list[Subscription] | None, transaction: str) -> None:
        """The message may be with another consumer by now, so the transaction would do its work twice.

        That cannot be if it was only browsed, or if it came in `auto` mode, where messages have only ids.
        """
        sources = among or self.subscriptions
        was_auto = "." not in name and sources and all(each.auto or each.options.browser for each in sources)
        if not (was_auto or name == BROWSED):
            self._transactions[transaction].stray = name

    def forget(self, delivery: Delivery) -> None:
        """For a message that its consumer has settled by value."""
        self._holdings.remove(delivery)
        delivery.subscription.let_go(delivery)
        delivery.pending.remove([delivery])

    def ack(self, delivery: Delivery | None, transaction: str | None) -> None:
        self._deliveries.answer(delivery, transaction, None)

    def ack_all(self, names: list[str], among: list[Subscription] | None) -> None:
        """Outside any transaction."""
        if not self._deliveries.consume_if_simple(names):
            for name in names:
                self.ack(self.find(name, among), None)

    def nack(self, delivery: Delivery | None, transaction: str | None, *, requeue: bool) -> None:
        self._deliveries.answer(delivery, transaction, requeue)

    # Transactions

    def begin(self, name: str) -> None:
        self._transactions.begin(name)

    def commit(self, name: str) -> None:
        if stray := self._transactions[name].stray:
            raise ClientError(
                f"transaction {quoted(name)} answers {quoted(stray)}, which this connection does not hold, "
                "so none of it was done"
            )
        transaction = self._transactions.end(name)
        is_bulky = transaction.size > MOST_UNREAD
        pace = self._hub.publisher.in_bulk(self._sender) if is_bulky else contextlib.nullcontext()
        with pace, self.lane.atomic():
            for delivery, fate in transaction.verdicts.items():
                self._deliveries.settle(delivery, fate)
            for destinations, message in transaction.sends:
                self._hub.publisher.send(self._sender, destinations, message)
        for subscription in {delivery.subscription for delivery in transaction.verdicts}:
            if subscription.is_spent:
                self._wind_up(subscription)

    def abort(self, name: str) -> None:
        if name in self._transactions:
            self._deliveries.take_back(self._transactions.end(name).verdicts)

    # Ending

    def expel(self, reason: str) -> None:
        self._outlet.fail(reason)

    def stop(self) -> None:
        """Deliver nothing more."""
        for subscription in self.subscriptions:
            subscription.stop()

    def close(self) -> None:
        self.stop()
        for subscription in self.subscriptions:
            subscription.stop_clock()
        self._deliveries.unwritten.clear()
        self._transactions.clear()
        self._taps.close()
        self.names.give_back()
        self._hub.advisories.connection_closed(self)
        self._hub.forget(self)

    def change_leases(self) -> None:
        """An old lease's pending lists are being requeued, so a client with messages there must be told."""
        held = (entry for holder in self._taps.outdated() for entry in holder.pending)
        if any(isinstance(entry, Delivery) and not entry.subscription.auto for entry in held):
            self._outlet.fail("the broker lost its place in Redis; unacknowledged messages were requeued")
        else:
            self.names.take_again()
            self._taps.reattach()

    # The lane's owner

    def lane_advanced(self) -> None:
        self._hub.flush_soon(self._outlet)

    def lane_failed(self, ticket: int, error: ClientError) -> None:
        self._outlet.fail(str(error), ticket)
