"""What one connection can do. Every method is synchronous, and records its work in the lane."""

from collections.abc import Iterable
from typing import Protocol

from broker.config import Settings
from broker.delivery.feeds import Feeds
from broker.delivery.holdings import Holdings
from broker.delivery.options import AckMode, SubscriptionOptions
from broker.delivery.outlet import Outlet, Sink
from broker.delivery.subscription import Delivery, Subscription
from broker.delivery.taps import QueueTap, Taps
from broker.delivery.transactions import Transaction, Transactions
from broker.model.destination import Destination
from broker.model.errors import ClientError, quoted
from broker.model.fate import CONSUME, DeadLetter, Fate
from broker.model.message import Message
from broker.model.retry import RetryRule
from broker.store import envelope
from broker.store.envelope import Envelope, Flag
from broker.store.store import Store


class Surroundings(Protocol):
    """What a node's clients share."""

    settings: Settings
    store: Store
    feeds: Feeds

    def retry_rule(self, queue: Destination) -> RetryRule: ...

    def flush_soon(self, outlet: Outlet) -> None: ...

    def forget(self, client: "Client") -> None: ...


class Client:
    def __init__(self, connection_id: str, outlet: Outlet, hub: Surroundings) -> None:
        self.id = connection_id
        self.lane = hub.store.commits.lane(self)
        self._outlet = outlet
        self._hub = hub
        self._subscriptions: set[Subscription] = set()  # until they are spent
        self._awaiting_drain: set[Subscription] = set()
        self._holdings = Holdings(connection_id)
        self._transactions = Transactions(hub.settings)
        self._taps = Taps(self.lane, hub.store.commits.lease, hub.feeds, self._receive, outlet.fail)

    # Sending

    def send(self, destination: Destination, message: Message, transaction: str | None = None) -> None:
        if transaction is None:
            self.lane.publish(destination, envelope.pack(message, next(self._hub.store.message_ids)))
        else:
            self._transactions.add_send(transaction, destination, message)

    # Subscribing

    def subscribe(self, options: SubscriptionOptions, sink: Sink) -> Subscription:
        settings = self._hub.settings
        if len(self._subscriptions) >= settings.max_subscriptions:
            limit = settings.max_subscriptions
            raise ClientError(f"a connection may have {limit} subscriptions (max_subscriptions)")
        subscription = Subscription(options, sink, self._outlet, settings.prefetch_size)
        self._subscriptions.add(subscription)
        self._taps.open(subscription, options.destination)
        return subscription

    def unsubscribe(self, subscription: Subscription, *, drain: bool = False) -> None:
        """With `drain`, it keeps what it holds until that is acknowledged or it is unsubscribed again."""
        subscription.active = False
        if not (drain or subscription.auto):
            subscription.keeps_held = False
            self._disown(subscription.let_go_of_all())
        self._wind_up(subscription)

    def _disown(self, deliveries: Iterable[Delivery]) -> None:
        for delivery in deliveries:
            self._holdings.remove(delivery)
            delivery.subscription.unwanted.append(delivery)

    def _wind_up(self, subscription: Subscription) -> None:
        self._taps.wind_up(subscription)
        if subscription.is_spent and subscription in self._subscriptions:
            self._subscriptions.remove(subscription)
            subscription.sink.close()

    # Receiving

    def _receive(self, tap: QueueTap, items: list[bytes]) -> None:
        subscription, pending = tap.subscription, tap.pending
        envelopes = list(map(envelope.unpack, items))
        deliveries = self._holdings.issue(subscription, envelopes)
        for delivery in deliveries:
            pending.add(delivery)
        if not subscription.active:
            subscription.unwanted += deliveries
            return
        fit, tokens = [], []
        for message, delivery in zip(envelopes, deliveries, strict=True):
            if message.flags and (fate := self._objection(pending.queue, message)):
                self.lane.settle(delivery, fate, promised=False)
                continue
            fit.append(message)
            subscription.hold(delivery)
            if not subscription.auto:
                self._holdings.add(delivery)
                tokens.append(delivery.token)
        if fit:
            subscription.sink.deliver(pending.queue, fit, tokens)
            self._hub.flush_soon(self._outlet)
            if subscription.auto:
                self._awaiting_drain.add(subscription)

    def _objection(self, queue: Destination, message: Envelope) -> Fate | None:
        """What to do with a claimed message instead of delivering it."""
        dead_letters = self._hub.retry_rule(queue).dead_letters
        if dead_letters and message.flags & Flag.DAMAGED:
            return DeadLetter(dead_letters, "malformed: the item began like an envelope and was not one")
        return None

    @property
    def has_unwritten_messages(self) -> bool:
        return bool(self._awaiting_drain)

    def drained(self, *, was_congested: bool) -> None:
        """Everything delivered so far has been written to the socket."""
        written, self._awaiting_drain = self._awaiting_drain, set()
        for subscription in written:
            for delivery in subscription.let_go_of_all():
                self.lane.settle(delivery, CONSUME, promised=False)
            if not subscription.active:
                self._wind_up(subscription)
        if was_congested:
            for subscription in self._subscriptions:
                subscription.wake()

    # Acknowledging

    def find(self, name: str, among: list[Subscription] | None) -> Delivery | None:
        return self._holdings.find(name, among)

    def ack(self, delivery: Delivery | None, transaction: str | None) -> None:
        self._answer(delivery, transaction, None)

    def nack(self, delivery: Delivery | None, transaction: str | None, *, requeue: bool) -> None:
        self._answer(delivery, transaction, requeue)

    def _answer(self, named: Delivery | None, transaction_name: str | None, requeue: bool | None) -> None:
        transaction = None if transaction_name is None else self._transactions[transaction_name]
        if named is None:
            return  # real clients ACK twice, or too late, and should not lose the connection for it
        subscription = named.subscription
        if self._transactions.deciding:
            self._reopen(named, transaction)
        cumulative = subscription.options.ack is AckMode.CUMULATIVE
        for delivery in subscription.held_up_to(named) if cumulative else (named,):
            fate = CONSUME if requeue is None else self._fate_after_nack(delivery, requeue)
            subscription.let_go(delivery)
            if transaction:
                self._transactions.add_verdict(transaction, delivery, fate)
            else:
                self._holdings.remove(delivery)
                self.lane.settle(delivery, fate, promised=True)
        if not subscription.active and subscription.is_spent:
            self._wind_up(subscription)

    def _reopen(self, delivery: Delivery, transaction: Transaction | None) -> None:
        """Make way for a second answer to a delivery that an open transaction has answered."""
        if earlier := self._transactions.deciding.get(delivery):
            if transaction not in (None, earlier):
                raise ClientError(f"the message is already answered in transaction {quoted(earlier.name)}")
            self._transactions.withdraw_verdict(delivery)
            delivery.subscription.hold(delivery)
            if delivery.subscription.options.ack is AckMode.CUMULATIVE:
                delivery.subscription.restore_order()

    def _fate_after_nack(self, delivery: Delivery, requeue: bool) -> Fate:
        rule = delivery.subscription.options.adjust(self._hub.retry_rule(delivery.pending.queue))
        return rule.after_nack(delivery.nacks, requeue=requeue)

    # Transactions

    def begin(self, name: str) -> None:
        self._transactions.begin(name)

    def commit(self, name: str) -> None:
        transaction = self._transactions.end(name)
        with self.lane.atomic():
            for delivery, fate in transaction.verdicts.items():
                self._holdings.remove(delivery)
                self.lane.settle(delivery, fate, promised=True)
            for destination, message in transaction.sends:
                self.send(destination, message)
        for subscription in {delivery.subscription for delivery in transaction.verdicts}:
            if subscription.is_spent:
                self._wind_up(subscription)

    def abort(self, name: str) -> None:
        """What it answered stays with its consumer, to be answered again."""
        if name not in self._transactions:
            return
        deliveries = self._transactions.end(name).verdicts
        for delivery in deliveries:
            delivery.subscription.hold(delivery)
        for subscription in {delivery.subscription for delivery in deliveries}:
            subscription.restore_order()
            if not subscription.keeps_held:
                self.unsubscribe(subscription)

    # Ending

    def stop(self) -> None:
        """Deliver nothing more."""
        for subscription in self._subscriptions:
            subscription.active = False

    def close(self) -> None:
        self.stop()
        self._awaiting_drain.clear()
        self._taps.close()
        self._hub.forget(self)

    def change_lease(self) -> None:
        """The node's pending lists are being requeued, so a client that holds messages must be told."""
        held = (entry for pending in self._taps.pending_lists() for entry in pending)
        if any(isinstance(entry, Delivery) and not entry.subscription.auto for entry in held):
            self._outlet.fail("the broker lost its place in Redis; unacknowledged messages were requeued")
        else:
            self._taps.reattach()

    # The lane's owner

    def lane_advanced(self) -> None:
        self._hub.flush_soon(self._outlet)

    def lane_failed(self, ticket: int, reason: str) -> None:
        self._outlet.fail(reason, ticket)
