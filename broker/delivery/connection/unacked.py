"""A connection's messages, from their arrival for a subscription to their ACK or NACK.

docs/design/unacknowledged.rst has the design, and consumer/subscription.py has the stages of a delivery.
"""

import asyncio
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from operator import attrgetter
from time import monotonic

from broker.config import Policies
from broker.config.policy import Policy
from broker.delivery.connection.ack_clock import AckClock
from broker.delivery.connection.fetching import Fetcher
from broker.delivery.connection.quarantine import Quarantine, Withheld, record_crash
from broker.delivery.connection.transactions import Transaction, Transactions
from broker.delivery.consumer.connection import Connection
from broker.delivery.consumer.subscription import NEXT_STAGES, Delivery, Move, Stage, State, Subscription
from broker.model import envelope
from broker.model.destination import Destination
from broker.model.envelope import Envelope
from broker.model.errors import ClientError, quoted
from broker.model.fate import CONSUME, EXPIRED, Cause, DeadLetter, Fate, Nack, Retry
from broker.model.message import Flag
from broker.model.suspicion import Company
from broker.store import REPLACE_ID_BYTES, Lane, PendingList, Store

_ALLOWANCE_KEPT, _GREATEST_ALLOWANCE = 2**20, 64 * 2**20
_MALFORMED = "malformed: the item began like an envelope and was not one"
_item_of = attrgetter("item")


class Unacked:
    """Delivers what has been claimed for a connection, and turns its answers into work for its lane."""

    def __init__(
        self,
        connection_id: str,
        transactions: Transactions,
        lane: Lane,
        policies: Policies,
        wind_up: Callable[[Subscription], None],
        revive: Callable[[Subscription], None],
        connection: Connection,
        store: Store,
    ) -> None:
        self.by_token: dict[str, Delivery] = {}  # These are UNANSWERED or DECIDING, oldest first.
        self.is_input_held_up = (
            False  # The node has stopped reading the connection, so answers may be waiting.
        )
        self.unwritten: set[Subscription] = set()  # These have `auto` messages on their way to the socket.
        # A client may ACK on a new connection what an old one gave it, so tokens never repeat.
        self._prefix = f"{connection_id}-"
        self._tokens = map(self._prefix.__add__, map(str, itertools.count(1)))
        # Most clients name deliveries by token, so this is built when it is first needed.
        self._by_message_id: defaultdict[bytes, list[Delivery]] | None = None
        self._transactions = transactions
        self._lane = lane
        self._policies = policies
        self._wind_up = wind_up  # This is for a stopped or stalled subscription that holds less now.
        self._revive = revive
        self._connection = connection
        self._store = store
        # Most connections never need these.
        self._fetchers: dict[tuple[Subscription, PendingList], Fetcher] = {}  # Each holds some messages.
        self._quarantine: Quarantine | None = None
        self._clock: AckClock | None = None
        self._stalled: list[Subscription] = []
        self._credit_kept: list[Subscription] = []  # This has one for each message.

    def pending_lists(self) -> set[PendingList | None]:
        withheld = self._quarantine.line if self._quarantine else ()
        lists = {each.pending for each in self.by_token.values()} | {each.pending for each in withheld}
        return lists | {pending for _, pending in self._fetchers}

    def stop(self, *, has_crashed: bool) -> None:
        if has_crashed:
            record_crash(self._lane, self._policies, self.by_token, self._quarantine)
        if self._quarantine:
            self._quarantine.line.clear()
            self._quarantine.stop()
        if self._clock:
            self._clock.stop()
        while self._fetchers:
            self._fetchers.popitem()[1].take_out()

    # Arriving

    def claimed(
        self, subscription: Subscription, pending: PendingList, first: int, items: list[bytes], size: int
    ) -> None:
        """Delivers envelopes that have just joined a pending list, where their numbers begin at `first`.

        The dispatcher has already charged them to the subscription's credit.
        """
        numbers: Sequence[int] = range(first, first + len(items))
        if not subscription.is_receiving:
            subscription.unwanted.setdefault(pending, []).extend(numbers)
            subscription.free(len(items), size)
            return
        # The allowance that earlier messages have earned lapses, beyond a little, once it holds none of them.
        allowance = self._lane.allowance
        if allowance > _ALLOWANCE_KEPT and not self.by_token:
            allowance = _ALLOWANCE_KEPT
        if pending.acks_free_memory and allowance < _GREATEST_ALLOWANCE:
            allowance += size - pending.size_beside_redis
        self._lane.allowance, pending.size_beside_redis = allowance, 0
        envelopes, are_ordinary = envelope.unpack_all(items)
        has_stubs = not are_ordinary and any(each.is_stub for each in envelopes)
        if has_stubs or (self._fetchers and (subscription, pending) in self._fetchers):
            self._fetcher_for(subscription, pending).admit(numbers, envelopes)
        else:
            self._deliver(subscription, pending, envelopes, numbers, are_ordinary)

    def _fetcher_for(self, subscription: Subscription, pending: PendingList) -> Fetcher:
        def deliver(envelopes: list[Envelope], numbers: list[int]) -> None:
            if not self._fetchers[subscription, pending].line:
                del self._fetchers[subscription, pending]
            self._deliver(subscription, pending, envelopes, numbers)

        if (subscription, pending) not in self._fetchers:
            is_paced = bool(self._policies.of(pending.queue).max_rate)
            fetcher = Fetcher(subscription, self._store, self._connection, deliver, is_paced=is_paced)
            self._fetchers[subscription, pending] = fetcher
        return self._fetchers[subscription, pending]

    @property
    def awaits_bodies(self) -> bool:
        return bool(self._fetchers)

    def _deliver(
        self,
        subscription: Subscription,
        pending: PendingList,
        envelopes: list[Envelope],
        numbers: Sequence[int],
        are_ordinary: bool = False,
    ) -> None:
        """Delivers whole messages, apart from those that have to be settled or withheld."""
        if not are_ordinary:
            envelopes, numbers = self._sift(subscription, pending, envelopes, numbers)
        if self._quarantine and self._quarantine.is_empty:
            self._quarantine = None
        if subscription.auto and envelopes:
            subscription.unwritten.append((pending, [*numbers], sum(map(len, map(_item_of, envelopes)))))
            self.unwritten.add(subscription)
            subscription.sink.deliver(pending.queue, envelopes if are_ordinary else _cleared(envelopes), ())
        elif self._quarantine or (not are_ordinary and any(each.flags & Flag.SUSPECT for each in envelopes)):
            self._withhold(subscription, pending, envelopes, numbers)
        elif envelopes:
            subscription.sink.deliver(
                pending.queue, envelopes, self._hold(subscription, pending, envelopes, numbers)
            )

    def _withhold(
        self,
        subscription: Subscription,
        pending: PendingList,
        envelopes: list[Envelope],
        numbers: Iterable[int],
    ) -> None:
        policy, arrivals = self._policies.of(pending.queue), []
        limit, paced_at = policy.max_deliveries, monotonic() if policy.max_rate else None
        for stored, number in zip(envelopes, numbers):
            suspicion, message = stored.suspicion(), stored.cleared()
            subscription.free(0, len(stored.item) - len(message.item))
            needs_trial = bool(suspicion and suspicion.calls_for_trial(limit))
            arrivals.append(
                Withheld(subscription, pending, number, message, suspicion, needs_trial, paced_at)
            )
        self._quarantine = self._quarantine or Quarantine(self.by_token, self._deliver_withheld, self._lane)
        self._quarantine.admit(arrivals)

    def _deliver_withheld(self, withheld: Withheld) -> str | None:
        subscription, pending = withheld.subscription, withheld.pending
        envelopes, numbers = self._sift(subscription, pending, [withheld.envelope], [withheld.number])
        if not envelopes:
            return None
        subscription.sink.deliver(
            pending.queue, envelopes, tokens := self._hold(subscription, pending, envelopes, numbers)
        )
        return tokens[0]

    def published(self, subscription: Subscription, topic: Destination, envelopes: list[Envelope]) -> None:
        """Delivers messages that are in no pending list, so their ACKs only return credit."""
        tokens: Sequence[str] = ()
        if not subscription.auto:
            subscription.free(-len(envelopes), -sum(len(each.item) for each in envelopes))
            tokens = self._hold(subscription, None, envelopes, itertools.repeat(0))
        subscription.sink.deliver(topic, envelopes, tokens)

    def _hold(
        self,
        subscription: Subscription,
        pending: PendingList | None,
        envelopes: list[Envelope],
        numbers: Iterable[int],
    ) -> list[str]:
        """Makes an UNANSWERED delivery of each message. Returns their tokens."""
        tokens, by_token, unacked, new = [], self.by_token, subscription.unacked, tuple.__new__
        now = monotonic()
        for message, number, token in zip(envelopes, numbers, self._tokens):
            # These are the fields of a Delivery. Its own constructor would cost as much as all the rest.
            fields = (
                token,
                subscription,
                pending,
                number,
                message.id,
                len(message.item),
                message.nacks,
                now,
            )
            by_token[token] = unacked[token] = new(Delivery, fields)
            tokens.append(token)
        if self._by_message_id is not None:
            for token in tokens:
                self._index(by_token[token])
        if pending is not None and (
            subscription.options.ack_timeout_ms or self._policies.of(pending.queue).ack_timeout_ms
        ):
            for token in tokens:
                self._start_clock(by_token[token])
        return tokens

    def _sift(
        self,
        subscription: Subscription,
        pending: PendingList,
        envelopes: list[Envelope],
        numbers: Sequence[int],
    ) -> tuple[list[Envelope], list[int]]:
        """Settles the messages that are not to be delivered, such as expired ones, and returns the rest."""
        fit, kept = [], []
        for message, number in zip(envelopes, numbers, strict=True):
            if message.flags & Flag.REPLACEABLE and number not in pending.replaceable:
                pending.replaceable.add(number)
                self._lane.allowance += REPLACE_ID_BYTES  # Its ACK frees its entry in the index too.
            if fate := _fate_if_unfit(self._policies.of(pending.queue), message):
                self._lane.settle(pending, [number], fate, False)
                subscription.free(1, len(message.item))
            else:
                fit.append(message)
                kept.append(number)
        return fit, kept

    def written(self, subscriptions: Iterable[Subscription]) -> None:
        """Consumes these subscriptions' `auto` messages, which count as written to the socket."""
        for subscription in self.unwritten.intersection(subscriptions):
            self.unwritten.remove(subscription)
            runs, subscription.unwritten = subscription.unwritten, []
            for pending, numbers, size in runs:
                self._lane.settle(pending, numbers, CONSUME, False)
                subscription.free(len(numbers), size)
            if not subscription.active:
                self._wind_up(subscription)

    # Moving between stages

    def _move(self, delivery: Delivery, stage: Stage) -> None:
        """Takes a delivery out of whatever holds it at its present stage, and enters it at the next.

        The caller records the fate of one that is DECIDING or SETTLED. `ack` does the same as this for many
        at once.
        """
        subscription, token = delivery.subscription, delivery.token
        if subscription.unacked.pop(token, None):
            assert stage in NEXT_STAGES[Stage.UNANSWERED]
            subscription.free(1, delivery.size)
            if self._clock:
                self._clock.drop(delivery)
        else:
            assert stage in NEXT_STAGES[Stage.DECIDING]
            self._transactions.withdraw_answer(delivery)

        if stage is Stage.UNANSWERED:
            subscription.unacked[token] = delivery
            subscription.free(-1, -delivery.size)
        elif stage is not Stage.DECIDING:
            self._forget(delivery)
        if stage is Stage.UNWANTED and delivery.pending is not None:
            self._withdraw_allowance(delivery)
            subscription.unwanted.setdefault(delivery.pending, []).append(delivery.number)

    def _forget(self, delivery: Delivery) -> None:
        """Sees to it that no ACK or NACK can name the delivery any more."""
        del self.by_token[delivery.token]
        if self._quarantine:
            self._quarantine.note_answer(delivery.token)
        if self._by_message_id is not None:
            self._by_message_id[delivery.message_id].remove(delivery)
            if not self._by_message_id[delivery.message_id]:
                del self._by_message_id[delivery.message_id]

    def _settle(self, delivery: Delivery, fate: Fate, *, promised: bool = True) -> None:
        self._move(delivery, Stage.SETTLED)
        if delivery.pending is not None:
            self._lane.settle(delivery.pending, [delivery.number], fate, promised)
        if fate is not CONSUME:
            self._withdraw_allowance(delivery)
            if (subscription := delivery.subscription).cumulative:
                subscription.last_refused = max(subscription.last_refused, delivery.order)

    def _withdraw_allowance(self, delivery: Delivery) -> None:
        """A message that is not consumed frees no memory, so its connection may not fill that room."""
        if delivery.pending is None:
            return
        if delivery.pending.acks_free_memory:
            self._lane.allowance -= delivery.size
        if delivery.number in delivery.pending.replaceable:
            self._lane.allowance -= REPLACE_ID_BYTES

    def _hold_again(self, subscription: Subscription, deliveries: list[Delivery]) -> None:
        """Withdraws the answers that a transaction has given."""
        for delivery in deliveries:
            self._move(delivery, Stage.UNANSWERED)
        if subscription.cumulative:  # An answer then covers all that are before it here.
            subscription.unacked = OrderedDict(
                sorted(subscription.unacked.items(), key=lambda each: each[1].order)
            )

    # Timing out

    def _start_clock(self, delivery: Delivery) -> None:
        timeout = delivery.subscription.options.ack_timeout_ms
        if delivery.pending is not None and timeout is None:
            timeout = self._policies.of(delivery.pending.queue).ack_timeout_ms
        if delivery.pending is not None and timeout:
            self._clock = self._clock or AckClock(
                self.by_token, self._time_out, lambda: self.is_input_held_up
            )
            self._clock.start(delivery, timeout / 1000)

    def _time_out(self, overdue: Delivery, hung: set[Subscription]) -> None:
        """Treats a delivery as NACKed. If its worker has hung, all else that was timed goes back as it is."""
        assert self._clock is not None
        self._clock.lost += sum(len(subscription.unacked) for subscription in hung) or 1
        for subscription in hung:
            subscription.move(Move.STALL)
        fate = self._fate_after_nack(overdue, Nack())
        if isinstance(fate, DeadLetter):
            fate = replace(fate, reason=f"held past the ack timeout, and so {fate.reason}")
        self._settle_now(overdue, fate, promised=False)
        self._stall(hung)
        if overdue.subscription.is_spent:
            self._wind_up(overdue.subscription)

    def release(self, subscriptions: set[Subscription]) -> int:
        """Requeues what these subscriptions hold, as if they had hung. Returns how many messages that is."""
        before = len(self.by_token)
        for subscription in subscriptions:
            subscription.move(Move.STALL)
        self._stall(subscriptions)
        if self._clock:
            self._clock.lost += before - len(self.by_token)
        return before - len(self.by_token)

    def _stall(self, hung: set[Subscription]) -> None:
        for delivery, transaction in [*self._transactions.deciding.items()] if hung else ():
            if delivery.subscription in hung:
                transaction.stray = delivery.token  # So its COMMIT fails.
                self._move(delivery, Stage.UNANSWERED)
        for subscription in hung:
            self._give_back(subscription)
            self._stalled.append(subscription)
            self._wind_up(subscription)

    # Answering

    def find(self, name: str, among: list[Subscription] | None = None) -> Delivery | None:
        """Finds a delivery by token, or else by message id.

        If several have the id, `among` tells them apart.
        """
        if (delivery := self.by_token.get(name)) or name.startswith(self._prefix):
            return delivery
        if self._by_message_id is None:
            self._by_message_id = defaultdict(list)
            for each in self.by_token.values():
                self._index(each)
        answered = None  # An open transaction has answered this, so it is meant only if there is no other.
        for copy in self._by_message_id.get(name.encode(), ()):
            if not among or copy.subscription in among:
                if copy.token in copy.subscription.unacked:
                    return copy
                answered = answered or copy
        return answered

    def _index(self, delivery: Delivery) -> None:
        assert self._by_message_id is not None
        self._by_message_id[delivery.message_id].append(delivery)

    def ack(self, names: Iterable[str], among: list[Subscription] | None = None) -> None:
        """Takes ACKs that are in no transaction.

        This is the quick way from UNANSWERED to SETTLED: where nothing else keeps track of the deliveries,
        neighbours of one consumer are settled together.
        """
        by_token, first, size = self.by_token, None, 0
        numbers: list[int] = []
        is_plain = not (self._transactions.deciding or self._clock or self._quarantine)
        for name in names:
            delivery = by_token.get(name)
            if not (
                first
                and delivery
                and delivery.pending is first.pending
                and delivery.subscription is first.subscription
            ):
                if first:
                    self._consume(first, numbers, size)
                    first, numbers, size = None, [], 0
                if (
                    not (delivery and is_plain)
                    or self._by_message_id is not None
                    or delivery.subscription.cumulative
                ):
                    self.answer(self.find(name, among), None, None)
                    continue
                first, unacked = delivery, delivery.subscription.unacked
            del by_token[name], unacked[name]
            size += delivery.size
            numbers.append(delivery.number)
        if first:
            self._consume(first, numbers, size)

    def _consume(self, like: Delivery, numbers: list[int], size: int) -> None:
        subscription = like.subscription
        if like.pending is not None:
            self._lane.settle(like.pending, numbers, CONSUME, True)
        subscription.free(len(numbers), size)
        if not subscription.active and subscription.is_spent:
            self._wind_up(subscription)

    def answer(self, named: Delivery | None, transaction: Transaction | None, nack: Nack | None) -> None:
        """Takes an ACK, or a NACK if there is a `nack`.

        The connection may no longer hold what it has named.
        """
        for stalled in [each for each in self._stalled if named is None or named.subscription is each]:
            self._stalled.remove(stalled)
            self._revive(stalled)
        if named is None:
            if self._clock:
                self._clock.note_late_answer()
            # Real clients ACK twice, or too late, and should not lose the connection for it.
            self._connection.annotate(self._lane.frame, {"ignored": "true"})
            return
        subscription = named.subscription
        if self._clock:
            self._clock.note_answer(named)
        if earlier := self._transactions.deciding.get(named):  # The new answer replaces that one.
            if transaction not in (None, earlier):
                raise ClientError(f"the message is already answered in transaction {quoted(earlier.name)}")
            if nack and not transaction:
                earlier.stray = named.token
            self._hold_again(subscription, [named])
        earlier_ones = (
            itertools.takewhile(named.__ne__, subscription.unacked.values())
            if subscription.cumulative
            else ()
        )
        for delivery in [*earlier_ones, named]:
            fate = self._fate_after_nack(delivery, nack) if nack else CONSUME
            if transaction:
                if self._keep_credit(delivery, fate):
                    transaction.credit_kept.append(subscription)
                self._move(delivery, Stage.DECIDING)
                self._transactions.add_answer(transaction, delivery, fate)
            else:
                self._settle_now(delivery, fate)
        if not subscription.active and subscription.is_spent:
            self._wind_up(subscription)

    def _settle_now(self, delivery: Delivery, fate: Fate, *, promised: bool = True) -> None:
        if self._keep_credit(delivery, fate):
            self.return_credit([delivery.subscription])
        self._settle(delivery, fate, promised=promised)

    def _keep_credit(self, delivery: Delivery, fate: Fate) -> bool:
        """Keeps back the credit of a grouped message that is to be retried, and returns whether it did.

        Otherwise the next of the group could be claimed before Redis knows that the group has to wait.
        """
        if not (isinstance(fate, Retry) and delivery.pending and delivery.number in delivery.pending.grouped):
            return False
        delivery.subscription.held += 1
        # More of the group may be waiting to be delivered.
        if (self._quarantine and self._quarantine.line) or (
            delivery.subscription,
            delivery.pending,
        ) in self._fetchers:
            self._give_back_withheld(delivery.subscription)
            self._wind_up(delivery.subscription)
        return True

    def return_credit(self, kept: list[Subscription]) -> None:
        """Returns credit that was kept back, behind the work now being recorded.

        So a run of NACKs stays one step.
        """
        if kept and not self._credit_kept:
            asyncio.get_running_loop().call_soon(self._return_credit_later)
        self._credit_kept += kept

    def _return_credit_later(self) -> None:
        kept, self._credit_kept = self._credit_kept, []

        def return_credit() -> None:
            for subscription in kept:
                subscription.free(1, 0)

        self._lane.later(return_credit)

    def disposed_of(self, delivery: Delivery) -> None:
        """Forgets a delivery that its consumer, which is one of the broker's own, has settled by value."""
        assert delivery.pending is not None
        self._move(delivery, Stage.SETTLED)
        delivery.pending.apply(delivery.pending.plan([delivery.number]))

    def _fate_after_nack(self, delivery: Delivery, nack: Nack) -> Fate:
        if delivery.pending is None:
            return CONSUME
        rule = delivery.subscription.options.adjust(self._policies.of(delivery.pending.queue).retry)
        return rule.after_nack(nack, delivery.nacks)

    # Transactions

    def commit(self, transaction: Transaction) -> None:
        for delivery, fate in [*transaction.answers.items()]:
            self._settle(delivery, fate)

    def abort(self, transaction: Transaction) -> None:
        """Leaves what the transaction has answered with its consumer, to be answered again.

        But what a cumulative NACK has passed meanwhile is NACKed, or the next ACK would consume it.
        """
        kept: dict[Subscription, list[Delivery]] = {}
        for delivery in sorted(transaction.answers, key=lambda delivery: delivery.order):
            held = kept.setdefault(subscription := delivery.subscription, [])
            if delivery.order < subscription.last_refused and subscription.state is not State.CLOSING:
                self._settle(delivery, self._fate_after_nack(delivery, Nack()))
            else:
                held.append(delivery)
                self._start_clock(delivery)
        for subscription, held in kept.items():
            self._hold_again(subscription, held)
            if subscription.state is State.CLOSING:
                self._give_back(subscription)
            if subscription.is_spent or subscription.state is State.CLOSING:
                self._wind_up(subscription)

    # Unsubscribing

    def unsubscribe(self, subscription: Subscription, *, drain: bool) -> None:
        """With `drain`, it keeps what it holds until that is answered or it is unsubscribed again."""
        if drain:
            subscription.move(Move.STOP)
            self._give_back_withheld(subscription)
        else:
            subscription.move(Move.DISOWN)
            self._give_back(subscription)
        self._wind_up(subscription)

    def _give_back_withheld(self, subscription: Subscription) -> None:
        for each in self._quarantine.take_out(subscription) if self._quarantine else ():
            subscription.unwanted.setdefault(each.pending, []).append(each.number)
            subscription.free(1, len(each.envelope.item))
        for _, pending in [each for each in self._fetchers if each[0] is subscription]:
            for number, message in self._fetchers.pop((subscription, pending)).take_out():
                subscription.unwanted.setdefault(pending, []).append(number)
                subscription.free(1, message.size)

    def _give_back(self, subscription: Subscription) -> None:
        self._give_back_withheld(subscription)
        for delivery in list(subscription.unacked.values()):
            self._move(delivery, Stage.UNWANTED)


def _cleared(envelopes: list[Envelope]) -> list[Envelope]:
    return [each.cleared() for each in envelopes]


def _fate_if_unfit(policy: Policy, message: Envelope) -> Fate | None:
    """Returns what becomes of a claimed message that is unsound, expired or poison."""
    if not message.is_sound():
        return DeadLetter(Cause.DEAD, _MALFORMED, as_body=True, is_unseen=True)
    if message.has_expired():
        return EXPIRED
    if not policy.retry.dead_letters:
        return None
    if message.flags & Flag.DAMAGED:
        reason = f"its body is lost: {loss}" if (loss := message.loss()) else _MALFORMED
        return DeadLetter(Cause.DEAD, reason, is_unseen=True)
    suspicion = message.suspicion()
    crashes = suspicion.crashes if suspicion and suspicion.company is Company.NOBODY else 0
    if 0 < policy.max_deliveries <= (charges := crashes + message.nacks * policy.nacks_are_deliveries):
        cause = ", and its consumer's connection dropped while it held nothing else" if crashes else ""
        reason = f"delivered {charges} times with no ACK, which is the limit (max_deliveries){cause}"
        return DeadLetter(Cause.DEAD, reason, is_unseen=True)
    return None
