"""A connection's messages, from their arrival for a subscription to their ACK or NACK."""

import asyncio
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from operator import attrgetter

from broker.config import Policies
from broker.delivery.holdings import Holdings
from broker.delivery.subscription import Delivery, Subscription
from broker.delivery.transactions import Transaction, Transactions
from broker.model.destination import Destination
from broker.model.errors import ClientError, quoted
from broker.model.fate import CONSUME, EXPIRED_REASON, Cause, Fate, GiveUp
from broker.model.message import Flag
from broker.store import envelope
from broker.store.envelope import Envelope
from broker.store.lane import Lane
from broker.store.pending import PendingList

_TIMEOUT_STEP = 0.05  # seconds; each check looks at all that a subscription holds
_MALFORMED = "malformed: the item began like an envelope and was not one"


class Deliveries:
    def __init__(
        self,
        holdings: Holdings,
        transactions: Transactions,
        lane: Lane,
        policies: Policies,
        wind_up: Callable[[Subscription], None],
    ) -> None:
        self.unwritten: set[Subscription] = set()  # `auto` ones, with messages on their way to the socket
        self._holdings = holdings
        self._transactions = transactions
        self._lane = lane
        self._policies = policies
        self._wind_up = wind_up  # for a stopped subscription that has let go of something

    # Arriving

    def claimed(self, subscription: Subscription, pending: PendingList, items: list[bytes]) -> None:
        envelopes = envelope.unpack_all(items)
        deliveries = self._holdings.issue(subscription, envelopes, stored=True)
        pending.extend(deliveries)
        if not subscription.active:
            subscription.unwanted += deliveries
            return
        if not envelope.are_ordinary(envelopes):
            envelopes, deliveries = self._sift(pending.queue, envelopes, deliveries)
        if envelopes:
            self._hand_over(subscription, pending.queue, envelopes, deliveries)
            if subscription.auto:
                self.unwritten.add(subscription)
            else:
                self._start_clock(subscription, pending.queue, deliveries)
        if len(envelopes) < len(items):
            subscription.wake()

    def _sift(
        self, queue: Destination, envelopes: list[Envelope], deliveries: list[Delivery]
    ) -> tuple[list[Envelope], list[Delivery]]:
        """Settle those that are not to be delivered, and return the rest."""
        fit, kept = [], []
        for message, delivery in zip(envelopes, deliveries, strict=True):
            if fate := self._objection(queue, message):
                self._lane.settle(delivery, fate, promised=False)
            else:
                fit.append(message)
                kept.append(delivery)
        return fit, kept

    def published(self, subscription: Subscription, topic: Destination, envelopes: list[Envelope]) -> None:
        """Messages that Redis does not hold, whose ACKs only return credit."""
        deliveries = [] if subscription.auto else self._holdings.issue(subscription, envelopes, stored=False)
        self._hand_over(subscription, topic, envelopes, deliveries)

    def _hand_over(
        self, subscription: Subscription, source: Destination, envelopes: list[Envelope], held: list[Delivery]
    ) -> None:
        subscription.hold(held)
        tokens = [] if subscription.auto else self._holdings.add(held)
        subscription.sink.deliver(source, envelopes, tokens)

    def _objection(self, queue: Destination, message: Envelope) -> Fate | None:
        """What to do with a claimed message instead of delivering it."""
        policy = self._policies.of(queue)
        if not message.is_sound():
            return GiveUp(Cause.DEAD, policy.retry.dead_letters or queue, _MALFORMED, as_body=True)
        if message.has_expired():
            return GiveUp(Cause.EXPIRED, policy.expired_go_to, EXPIRED_REASON)
        if not (dead_letters := policy.retry.dead_letters):
            return None
        if message.flags & Flag.DAMAGED:
            return GiveUp(Cause.DEAD, dead_letters, _MALFORMED)
        if 0 < policy.max_deliveries <= message.deliveries:
            reason = f"delivered {message.deliveries} times with no ACK, which is the limit (max_deliveries)"
            return GiveUp(Cause.DEAD, dead_letters, reason)
        return None

    def written(self) -> None:
        """Everything delivered so far has gone to the socket."""
        if self.unwritten:
            subscriptions, self.unwritten = self.unwritten, set()
            for subscription in subscriptions:
                self._consume_all(subscription)

    def write_off(self, subscription: Subscription) -> None:
        """Its queue is about to be discarded, which must not depend on the socket's pace."""
        if subscription in self.unwritten:
            self.unwritten.remove(subscription)
            self._consume_all(subscription)

    def _consume_all(self, subscription: Subscription) -> None:
        for _, run in itertools.groupby(subscription.let_go_of_all(), attrgetter("pending")):
            self._lane.consume_all(list(run), promised=False)
        if not subscription.active:
            self._wind_up(subscription)

    # Timing out

    def _start_clock(
        self, subscription: Subscription, queue: Destination, deliveries: list[Delivery]
    ) -> None:
        timeout = subscription.options.ack_timeout_ms
        if timeout := self._policies.of(queue).ack_timeout_ms if timeout is None else timeout:
            deadline = asyncio.get_running_loop().time() + timeout / 1000
            for delivery in deliveries:
                delivery.deadline = deadline
            self._check_by(subscription, deadline)

    def _check_by(self, subscription: Subscription, deadline: float) -> None:
        if deadline < subscription.next_check:
            subscription.stop_clock()
            subscription.next_check = deadline
            subscription.ack_timer = asyncio.get_running_loop().call_at(
                deadline, self._time_out, subscription
            )

    def _time_out(self, subscription: Subscription) -> None:
        """Treat as NACKed what has been held too long."""
        now, subscription.next_check = asyncio.get_running_loop().time(), math.inf
        overdue = [delivery for delivery in subscription.unacked.values() if delivery.deadline <= now]
        for delivery in overdue:
            fate = self._fate_after_nack(delivery, requeue=True)
            if isinstance(fate, GiveUp):
                fate = replace(fate, reason=f"held past the ack timeout, and so {fate.reason}")
            subscription.let_go(delivery)
            self.settle(delivery, fate, promised=False)
        subscription.timeouts += len(overdue)
        following = min((delivery.deadline for delivery in subscription.unacked.values()), default=math.inf)
        self._check_by(subscription, max(following, now + _TIMEOUT_STEP))
        if overdue and subscription.is_spent:
            self._wind_up(subscription)

    # Answering

    def answer(self, named: Delivery | None, transaction_name: str | None, requeue: bool | None) -> None:
        """An ACK if `requeue` is None, and otherwise a NACK."""
        transaction = None if transaction_name is None else self._transactions[transaction_name]
        if named is None:
            return  # real clients ACK twice, or too late, and should not lose the connection for it
        subscription = named.subscription
        subscription.timeouts = 0
        if self._transactions.deciding:
            self._reopen(named, transaction, is_nack=requeue is not None)
        for delivery in subscription.held_up_to(named) if subscription.cumulative else (named,):
            fate = CONSUME if requeue is None else self._fate_after_nack(delivery, requeue)
            subscription.let_go(delivery)
            if transaction:
                self._transactions.add_verdict(transaction, delivery, fate)
            else:
                self.settle(delivery, fate)
        if not subscription.active and subscription.is_spent:
            self._wind_up(subscription)

    def consume_if_simple(self, tokens: list[str]) -> bool:
        """ACK them together if each names a different message of one subscription and queue."""
        first = self._holdings.find(tokens[0], None)
        if not (first and first.stored and first.subscription.active) or first.subscription.cumulative:
            return False
        subscription = first.subscription
        found = map(subscription.unacked.get, dict.fromkeys(tokens))
        deliveries = [each for each in found if each and each.stored and each.pending is first.pending]
        if len(deliveries) < len(tokens):
            return False
        self._holdings.remove_all(deliveries)
        self._lane.consume_all(deliveries, promised=True)
        subscription.timeouts = 0
        subscription.let_go_of(deliveries)
        return True

    def settle(self, delivery: Delivery, fate: Fate, *, promised: bool = True) -> None:
        self._holdings.remove(delivery)
        if delivery.stored:
            self._lane.settle(delivery, fate, promised=promised)
        if fate is not CONSUME and (subscription := delivery.subscription).cumulative:
            subscription.last_refused = max(subscription.last_refused, delivery.number)

    def _reopen(self, delivery: Delivery, transaction: Transaction | None, *, is_nack: bool) -> None:
        """Make way for a second answer to a delivery that an open transaction has answered."""
        if earlier := self._transactions.deciding.get(delivery):
            if transaction not in (None, earlier):
                raise ClientError(f"the message is already answered in transaction {quoted(earlier.name)}")
            if is_nack and not transaction:
                earlier.stray = delivery.token
            self._transactions.withdraw_verdict(delivery)
            delivery.subscription.hold([delivery])
            if delivery.subscription.cumulative:
                delivery.subscription.restore_order()

    def _fate_after_nack(self, delivery: Delivery, requeue: bool) -> Fate:
        if not delivery.stored:
            return CONSUME
        rule = delivery.subscription.options.adjust(self._policies.of(delivery.pending.queue).retry)
        return rule.after_nack(delivery.nacks, requeue=requeue)

    def take_back(self, deliveries: Iterable[Delivery]) -> None:
        """What an aborted transaction answered stays with its consumer, to be answered again.

        But what a cumulative NACK has passed meanwhile is NACKed, or the next ACK would consume it.
        """
        subscriptions = set()
        for delivery in sorted(deliveries, key=attrgetter("number")):
            subscriptions.add(subscription := delivery.subscription)
            if delivery.number < subscription.last_refused and subscription.keeps_held:
                self.settle(delivery, self._fate_after_nack(delivery, requeue=True))
            else:
                subscription.hold([delivery])
                self._check_by(subscription, delivery.deadline)
        for subscription in subscriptions:
            subscription.restore_order()
            if not subscription.keeps_held:
                self.disown(subscription)
            if subscription.is_spent or not subscription.keeps_held:
                self._wind_up(subscription)

    def disown(self, subscription: Subscription) -> None:
        """What it holds can no longer be answered, and is to be requeued."""
        subscription.keeps_held = False
        for delivery in subscription.let_go_of_all():
            self._holdings.remove(delivery)
            if delivery.stored:
                subscription.unwanted.append(delivery)
