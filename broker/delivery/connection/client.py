"""What one connection can do. Every method is synchronous, and records its work in the lane."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from broker.access import Accounts, Permissions, Usages
from broker.config import Policies, Settings
from broker.delivery.connection import guard
from broker.delivery.connection.consumers import Consumers
from broker.delivery.connection.holdings import Holdings
from broker.delivery.connection.names import Names
from broker.delivery.connection.readers import BROWSED
from broker.delivery.connection.sources import Origins, Sources
from broker.delivery.connection.transactions import Transactions
from broker.delivery.connection.unacked import Unacked
from broker.delivery.consumer.connection import Connection, Outflow, Sink
from broker.delivery.consumer.options import Durable, SubscriptionOptions
from broker.delivery.consumer.subscription import Consumer, Subscription
from broker.delivery.publishing.broadcast import has_glob
from broker.delivery.publishing.publisher import Sender, Target
from broker.delivery.queues.dispatchers import Dispatchers
from broker.delivery.topics.relays import MOST_UNREAD
from broker.delivery.topics.subscribers import Lag
from broker.model.declaration import Declaration
from broker.model.destination import Destination
from broker.model.errors import ClientError, Code, Forbidden, quoted
from broker.model.fate import Nack
from broker.model.message import Message, Series, now_ms


class Services(Origins, Protocol):
    """What a node's clients share."""

    settings: Settings
    policies: Policies
    accounts: Accounts
    usages: Usages
    dispatchers: Dispatchers
    clients: set["Client"]  # These are open.
    unflushed: dict[Connection, None]  # They are flushed when the batch in flight is over.

    def flush_soon(self, connection: Connection) -> None: ...


class Client:
    """One connection as the broker sees it, whatever its transport: its user, subscriptions and work."""

    def __init__(self, connection_id: str, connection: Connection, services: Services) -> None:
        store = services.store
        self.id = connection_id
        self.client_id = self.user = self.peer = ""
        self.opened = now_ms()
        self._has_wound_down = False  # Its subscriptions to queues have been stopped, as the node is.
        self.is_introduced = False  # The broker's own clients never are.
        self.lane_advanced: Callable[[], object] = partial(services.unflushed.__setitem__, connection, None)
        self.lane = store.lane(self)
        self.sender = Sender(self.lane, connection_id, annotate=connection.annotate)
        self.names = Names(connection_id, self.lane, store)
        self.holdings = Holdings(services.usages, self.lane)
        self.outflow = Outflow()
        self.lag = Lag(connection.fail, partial(services.flush_soon, connection))
        self.subscriptions: set[Subscription] = set()  # Each is here until it is spent.
        self.subscriptions_size = 0
        self._connection = connection
        self._services = services
        self._durables: set[Durable] = set()  # These are in use here, and cannot be shared.
        self.transactions = Transactions(services.settings)
        self.unacked = Unacked(
            connection_id,
            self.transactions,
            self.lane,
            services.policies,
            self._wind_up,
            self._revive,
            connection,
            store,
        )
        self._consumers = Consumers(
            self.lane,
            store,
            services.dispatchers,
            self.unacked.claimed,
            connection.fail,
            self._divert,
            self.sender.who,
        )
        self._sources = Sources(services, self.sender, connection, self._consumers, self.unacked, self.lag)

    @property
    def permissions(self) -> Permissions:
        return self.sender.permissions

    @property
    def memory(self) -> int:
        return self._connection.memory()

    def introduce(self, permissions: Permissions, login: str, client_id: str, peer: str) -> None:
        self.peer = peer
        self.is_introduced = True
        self.sender.permissions = permissions
        self.user = permissions.name or login
        self.client_id = self.sender.client_id = client_id
        self.sender.who += self.id, self.user, client_id, peer
        self.holdings.open(permissions)
        if client_id and permissions.name:
            self.names.own_client_id(client_id, permissions, self._services.accounts)
        if client_id:
            self.names.take_client_id(client_id)
        if not self.lane.is_idle:
            self.lane.later(self._announce)
        else:
            self._announce()

    def _announce(self) -> None:
        if self in self._services.clients:
            self._services.advisories.connection_opened(self)

    def review(self, permissions: Permissions | None) -> None:
        """Takes its user's new permissions, and ends the connection if those forbid what it is doing."""
        if not permissions:
            cause = (
                "the token has been revoked, or the broker's settings for tokens have changed"
                if self.permissions.token
                else "the broker's users have changed"
            )
            self.expel(f"{cause}, so the connection must log in again", Code.LOGIN_ENDED)
            return
        earlier, self.sender.permissions = self.permissions, permissions
        self.holdings.review(permissions, self.subscriptions)
        publisher = self._services.publisher
        try:
            self.names.review(permissions)
            for subscription in self.subscriptions:
                guard.check_reading(permissions, subscription.options, publisher)
                guard.check_still_shared(earlier, permissions, subscription.options, publisher.bindings)
            for destinations, message in self.transactions.sends():
                guard.check_writing(permissions, destinations, message, publisher)
        except Forbidden as error:
            self.expel(str(error), error.code)
        else:
            self.check_bindings()

    def check_bindings(self) -> None:
        """Ends the connection if a queue that it consumes takes copies of what its user may not read."""
        try:
            for queue in self._consumers.queues:
                self._services.publisher.bindings.check_topics(self.permissions, queue)
        except Forbidden as error:
            self.expel(str(error), error.code)

    def announce_bindings(self, then: Callable[[], object]) -> None:
        """Has every node learn the bindings that the work so far makes, before any later RECEIPT goes out.

        It is for a binding that changes what a name means, which each node works out as it reads a frame.
        """
        self.lane.wait_for(partial(self._services.store.peers.ask_all, "bindings"))
        self.lane.later(then)

    # Sending

    def target(self, destinations: Sequence[Destination]) -> Target | None:
        """Returns where a series for these destinations goes, if one can.

        It holds until the publisher's `epoch` ends.
        """
        if len(destinations) > 1 or not self.permissions.may_write(destinations[0]):
            return None
        return self._services.publisher.target(self.sender, destinations[0])

    def send(
        self, destinations: Sequence[Destination], message: Message, transaction: str | None = None
    ) -> None:
        if message.declaration:
            _check_declared_size(message.declaration, [message.body])
        if user := self.permissions.name:
            guard.check_writing(self.permissions, destinations, message, self._services.publisher)
            guard.sign(message.headers, user)
        if transaction is None:
            self._services.publisher.send(self.sender, destinations, message)
        elif message.broadcast and has_glob(destinations):
            raise ClientError("a broadcast is sent in slices, so it cannot be part of a transaction")
        else:
            self.transactions.add_send(transaction, destinations, message)

    def send_series(self, destination: Destination, series: Series, transaction: str | None = None) -> None:
        """Sends to the destination of a `target`. If it raises ClientError, it has recorded nothing."""
        if series.declaration:
            _check_declared_size(series.declaration, series.bodies)
        if transaction is None:
            self._services.publisher.send_series(self.sender, destination, series)
        else:
            self.transactions.add_send(transaction, [destination], series)

    def try_series(self, destination: Destination, series: Series, transaction: str | None) -> bool:
        """Does as `send_series`, or returns False if the messages have to be sent one by one.

        That is how an error finds the frame at fault. And only a queue or stream checks many dedupe-ids at
        once, each of which it answers by its frame. A limit that is not yet in force is checked against the
        backlog at each frame.
        """
        if series.declaration and self._services.publisher.has_new_limit(series.declaration, destination):
            return False
        if series.dedupe_ids and (transaction or destination.kind.is_topic):
            return False
        try:
            self.send_series(destination, series, transaction)
        except ClientError:
            return False
        return True

    # Subscribing

    def subscribe(self, options: SubscriptionOptions, sink: Sink) -> Subscription:
        settings, advisories = self._services.settings, self._services.advisories
        if len(self.subscriptions) >= (limit := settings.max_subscriptions):
            raise ClientError(f"a connection may have {limit} subscriptions (max_subscriptions)")
        guard.check_reading(self.permissions, options, self._services.publisher)
        subscription = Subscription(options, sink, self.outflow, settings.prefetch_size)
        if (durable := options.durable) and not durable.shared:
            if durable in self._durables:
                raise ClientError("the durable subscription is already in use on this connection")
            # Their queue is about to be discarded, which must not depend on the socket's pace.
            earlier = (each for each in self.unacked.unwritten if each.options.durable == durable)
            self.unacked.written([each for each in earlier if not each.options.collects_as(options)])
            self._durables.add(durable)
            subscription.on_stop.append(partial(self._durables.remove, durable))
        self.subscriptions.add(subscription)
        self.subscriptions_size += options.size
        self.holdings.add(subscription)
        self._sources.open(subscription)
        advisories.consumer_changed(self, subscription)
        subscription.on_stop.append(partial(advisories.consumer_changed, self, subscription))
        return subscription

    def unsubscribe(self, subscription: Subscription, *, drain: bool = False) -> None:
        self.unacked.unsubscribe(subscription, drain=drain)

    def remove_durable(self, durable: Durable) -> None:
        for subscription in [each for each in self.subscriptions if each.options.durable == durable]:
            self.unsubscribe(subscription)
            self.unacked.written([subscription])
        self._sources.remove_durable(durable)

    def _wind_up(self, subscription: Subscription) -> None:
        self._consumers.wind_up(subscription)
        if subscription.is_spent and subscription in self.subscriptions:
            self.subscriptions.remove(subscription)
            self.subscriptions_size -= subscription.options.size
            subscription.sink.close()

    def _divert(self, consumer: Consumer, frame: int) -> bool:
        """Connects a subscription to a stream, if Redis has refused it a queue whose name stands for that."""
        if not self._services.policies.of(queue := consumer.pending.queue).is_alias:
            return False
        if not consumer.from_wildcard:
            self.lane.next(frame, partial(self._sources.open_by_alias, consumer.subscription, queue))
        return True

    def _revive(self, subscription: Subscription) -> None:
        self._consumers.revive(subscription)

    def drained(self) -> None:
        """Notes that everything delivered so far has been written to the socket."""
        was_congested, self.outflow.congested = self.outflow.congested, False
        self.unacked.written(self.unacked.unwritten)
        for subscription in list(self.subscriptions) if was_congested else ():
            subscription.free(0, 0)

    # Answering

    def answer(
        self, name: str, among: list[Subscription] | None, transaction: str | None, nack: Nack | None
    ) -> None:
        """Takes an ACK, or a NACK if there is a `nack`."""
        within = None if transaction is None else self.transactions[transaction]
        delivery = self.unacked.find(name, among)
        if within and not delivery:
            # The message may be with another consumer by now, so the transaction would do its work twice.
            # That cannot be if it was only browsed, or came in `auto` mode, where messages have only ids.
            sources = among or self.subscriptions
            was_auto = (
                "." not in name and sources and all(each.auto or each.options.browser for each in sources)
            )
            if not (was_auto or name == BROWSED):
                within.stray = name
        self.unacked.answer(delivery, within, nack)

    # Transactions

    def begin(self, name: str) -> None:
        self.transactions.begin(name)

    def commit(self, name: str) -> None:
        if stray := self.transactions[name].stray:
            raise ClientError(
                f"transaction {quoted(name)} answers {quoted(stray)}, which this connection does not hold, "
                "so none of it was done",
                Code.REQUEUED,
            )
        transaction, publisher = self.transactions[name], self._services.publisher
        answered = {delivery.subscription for delivery in transaction.answers}
        pace = publisher.in_bulk(self.sender) if transaction.size > MOST_UNREAD else contextlib.nullcontext()
        with pace, publisher.as_one(self.sender):
            self.unacked.commit(transaction)
            self.transactions.end(name)
            for destinations, message in transaction.sends:
                if isinstance(message, Series):
                    publisher.send_series(self.sender, destinations[0], message)
                else:
                    publisher.send(self.sender, destinations, message)
        self.unacked.return_credit(transaction.credit_kept)
        for subscription in answered:
            if subscription.is_spent:
                self._wind_up(subscription)

    def abort(self, name: str) -> None:
        if name in self.transactions:
            self.unacked.abort(self.transactions[name])
            self.unacked.return_credit(self.transactions.end(name).credit_kept)

    # Ending

    def wind_down(self) -> bool:
        """Has the connection given no more from any queue. Returns whether it has answered all that it holds.

        One that only sends, or reads plain topics, is left as it is, since consumers may still need it.
        """
        for subscription in [*self.subscriptions]:
            if subscription.active and self._consumers.has_any(subscription):
                self._has_wound_down = True
                self.unsubscribe(subscription, drain=True)
        if any(pending is not None for pending in self.unacked.pending_lists()):
            return False
        if self._has_wound_down:
            self.expel("the broker is shutting down", Code.SHUTTING_DOWN)
        return True

    def expel(self, reason: str, code: Code) -> None:
        self._connection.fail(ClientError(reason, code))

    def stop(self, *, has_crashed: bool = False) -> None:
        """Delivers nothing more. If the client has crashed, a message that it holds may be to blame."""
        self.unacked.stop(has_crashed=has_crashed)
        for subscription in self.subscriptions:
            subscription.stop()

    def close(self) -> None:
        self.stop()
        self.unacked.unwritten.clear()
        self.transactions.clear()
        self._consumers.close()
        self.names.give_back()
        self.holdings.close()
        self._services.advisories.connection_closed(self)
        self._services.clients.discard(self)

    def change_leases(self) -> None:
        """Moves the consumers to the node's new lease.

        The old lease's pending lists are being requeued, so a client with messages there is disconnected.
        """
        outdated = self._consumers.outdated()
        if not self.unacked.pending_lists().isdisjoint(outdated):
            self.expel(
                "the broker lost its place in Redis; unacknowledged messages were requeued", Code.REQUEUED
            )
        else:
            self.names.take_again()
            self._consumers.reattach(outdated)

    def lane_failed(self, frame: int, error: ClientError) -> None:
        self._connection.fail(error, frame)


def _check_declared_size(declaration: Declaration, bodies: list[bytes]) -> None:
    if 0 < declaration.terms.max_bytes < max(map(len, bodies)):
        raise ClientError("the body is larger than x-max-length-bytes")
