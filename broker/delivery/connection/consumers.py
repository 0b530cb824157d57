"""A connection's consumers, and the pending lists behind them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from broker.delivery.consumer.subscription import LEAST_CLAIM_LIMIT, Consumer, Move, State, Subscription
from broker.delivery.queues.dispatchers import Dispatchers
from broker.model.destination import Destination
from broker.model.errors import ClientError
from broker.model.events import Who
from broker.model.fate import REQUEUE
from broker.store import Attach, Bar, Lane, PendingList, Release, Store, calls

_REQUEUED_AT_ONCE = 256
_GROUPED_AT_ONCE = 32_768  # Redis puts a group in order only within one step.


@dataclass(slots=True, eq=False)
class _Sharers:
    """A connection's consumers of one queue."""

    pending: PendingList
    consumers: set[Consumer] = field(default_factory=set)
    opened: int = 0  # There have been so many in all.


@dataclass(slots=True)
class Consumers:
    """Opens and closes a connection's consumers, and has Redis register and release their pending lists."""

    lane: Lane
    store: Store
    dispatchers: Dispatchers
    receive: Callable[[Subscription, PendingList, int, list[bytes], int], None]
    fail: Callable[[ClientError], None]
    divert: Callable[[Consumer, int], bool]  # See `Attach`.
    who: Who
    _by_queue: dict[Destination, _Sharers] = field(default_factory=dict)
    _of: defaultdict[Subscription, dict[Destination, Consumer]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    # Stalled subscriptions are to go back to these queues. Each says whether it is from a wildcard.
    _left: dict[Subscription, dict[Destination, bool]] = field(default_factory=dict)

    def open(self, subscription: Subscription, queue: Destination, *, from_wildcard: bool = False) -> None:
        if not subscription.active or queue in self._of[subscription]:
            return
        if subscription.state is State.STALLED:
            self._left.setdefault(subscription, {})[queue] = from_wildcard
            return
        if queue not in self._by_queue:
            self._by_queue[queue] = _Sharers(self.store.new_pending_list(queue, self.who))
        sharers = self._by_queue[queue]
        limit = LEAST_CLAIM_LIMIT if from_wildcard or len(subscription.options.destinations) > 1 else 0
        suffix = f"/{sharers.opened}" if sharers.opened else ""
        sharers.opened += 1
        consumer = Consumer(
            subscription, sharers.pending, suffix, self.receive, self.fail, limit, from_wildcard
        )
        sharers.consumers.add(consumer)
        self._of[subscription][queue] = consumer
        self._attach(consumer, sharers)

    def _attach(self, consumer: Consumer, sharers: _Sharers) -> None:
        """Tells Redis how many consumers share a pending list, now that this one has joined or left."""

        def join() -> int:
            if not sharers.pending.is_attached:  # If the step was put off, the dispatcher must start afresh.
                self.dispatchers.remove(consumer)
            if consumer.subscription.active and consumer in sharers.consumers:
                self.dispatchers.add(consumer)
            return len(sharers.consumers)

        has_left = consumer.owns_groups and consumer not in sharers.consumers
        by_name = consumer in sharers.consumers and not consumer.from_wildcard
        declaration = consumer.subscription.options.declaration
        locks = by_name and bool(declaration and declaration.terms.exclusive)
        left, divert = consumer.name if has_left else "", partial(self._divert, consumer)
        self.lane.add(Attach(sharers.pending, join, left, by_name=by_name, locks=locks, divert=divert))

    def _divert(self, consumer: Consumer, frame: int) -> bool:
        """Drops a consumer that Redis has refused, if its subscription can go elsewhere."""
        subscription, queue = consumer.subscription, consumer.pending.queue
        if not self.divert(consumer, frame):
            return False
        self.dispatchers.remove(consumer)
        self._of.get(subscription, {}).pop(queue, None)
        if sharers := self._by_queue.get(queue):
            sharers.consumers.discard(consumer)
            if not sharers.consumers:
                del self._by_queue[queue]
        return True

    @property
    def queues(self) -> set[Destination]:
        """The queues that the connection consumes, and those that a stalled subscription will go back to."""
        return set(self._by_queue).union(*self._left.values())

    def has_any(self, subscription: Subscription) -> bool:
        return bool(self._of.get(subscription))

    def outdated(self) -> list[PendingList]:
        """Returns the pending lists whose lease has ended."""
        lists = (sharers.pending for sharers in self._by_queue.values())
        return [pending for pending in lists if pending.lease != self.store.lease(pending.queue)]

    def reattach(self, outdated: list[PendingList]) -> None:
        """Starts new pending lists under the new lease. The old ones are requeued with the old lease."""
        for pending in outdated:
            sharers = self._by_queue[pending.queue]
            sharers.pending = self.store.new_pending_list(pending.queue, self.who)
            for consumer in sharers.consumers:
                consumer.pending = sharers.pending
                self._attach(consumer, sharers)

    def close_idle(self, subscription: Subscription) -> list[Destination]:
        """Closes a wildcard's consumers that have had nothing since the last call, and returns their queues.

        It must be called through `Lane.later`, so that the batch in flight is over.

        One stays if it would lose its groups, or its place among messages that it has turned down.
        """
        self.dispatchers.unload()
        idle = []
        for queue, consumer in list(self._of.get(subscription, {}).items()):
            dispatcher = self.dispatchers.of.get(queue)
            is_busy = (
                consumer.was_used
                or consumer.pending
                or (dispatcher and (dispatcher.takers or dispatcher.depth))
            )
            if consumer.from_wildcard and not (is_busy or consumer.owns_groups):
                idle.append(self._of[subscription].pop(queue))
                self.dispatchers.remove(consumer)
            consumer.was_used = False
        self._leave(idle)
        return [consumer.pending.queue for consumer in idle]

    def wind_up(self, subscription: Subscription) -> None:
        """Requeues what a stopped or stalled subscription does not want.

        Its consumers are closed once it holds nothing, so that others can have their groups.
        """
        for queue in self._of.get(subscription, ()):
            if self.dispatchers.is_claiming(queue):  # What that brings is unwanted too.
                self.lane.add(calls.barrier(queue))
        # Whether it is spent is judged now, so that its ACKs are all ahead of this in the lane.
        holds_nothing = subscription.is_spent or subscription.state is State.STALLED
        self.lane.later(partial(self._wind_up, subscription, holds_nothing))

    def revive(self, subscription: Subscription) -> None:
        """Gives a stalled subscription its consumers back, once all that it held has been requeued."""

        def reopen() -> None:
            subscription.move(Move.REVIVE)
            for queue, from_wildcard in self._left.pop(subscription, {}).items():
                self.open(subscription, queue, from_wildcard=from_wildcard)

        self.lane.later(reopen)

    def _wind_up(self, subscription: Subscription, spent: bool) -> None:
        self.dispatchers.unload()
        leaving = list(self._of.pop(subscription, {}).values()) if spent else []
        left = self._left.pop(subscription, {}) | {each.pending.queue: each.from_wildcard for each in leaving}
        if left and subscription.active:
            self._left[subscription] = left
        abandoned = {
            each.pending for each in leaving if len(self._by_queue[each.pending.queue].consumers) == 1
        }
        unwanted, subscription.unwanted = subscription.unwanted, {}
        for pending, numbers in unwanted.items():
            if pending not in abandoned:
                self._requeue(pending, sorted(numbers))
        self._leave(leaving)

    def _requeue(self, pending: PendingList, numbers: list[int]) -> None:
        """Requeues some messages of a pending list.

        If that may take several batches, nothing is claimed meanwhile, or newer would overtake older.
        """
        bar = self.store.new_pending_list(pending.queue) if len(numbers) > _REQUEUED_AT_ONCE else None
        if bar is not None:
            self.lane.add(Bar(bar))
        at_once = _GROUPED_AT_ONCE if pending.grouped else _REQUEUED_AT_ONCE
        for end in range(len(numbers), 0, -at_once):  # Each step's go in front of the last one's.
            self.lane.settle(pending, numbers[max(0, end - at_once) : end], REQUEUE, False)
        if bar is not None:
            self.lane.add(Release(pending.queue, bar.holder, 0, on_done=lambda: None))

    def _leave(self, consumers: list[Consumer]) -> None:
        for consumer in consumers:
            sharers = self._by_queue[consumer.pending.queue]
            if len(sharers.consumers) > 1:
                sharers.consumers.remove(consumer)
                self.dispatchers.remove(consumer)
                self._attach(consumer, sharers)  # This corrects the count of consumers.
            else:
                self._release(self._by_queue.pop(consumer.pending.queue))

    def close(self) -> None:
        """Requeues everything, after the work that is already in the lane."""
        everything, self._by_queue = self._by_queue, {}
        self._of.clear()
        self._left.clear()
        for sharers in everything.values():
            self._release(sharers)

    def _release(self, sharers: _Sharers) -> None:
        pending = sharers.pending

        def leave_dispatcher() -> None:
            for consumer in sharers.consumers:
                self.dispatchers.remove(consumer)

        # A worker that has stalled, or a wildcard's that is idle, is still subscribed.
        has_left = any(not (each.subscription.active or each.from_wildcard) for each in sharers.consumers)
        self.lane.add(
            Release(pending.queue, pending.holder, len(pending), leave_dispatcher, has_left=has_left)
        )
