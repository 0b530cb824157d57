"""A connection's places at queues, and the pending lists behind them."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

from broker.delivery.crashes import confined
from broker.delivery.feeds import Feeds
from broker.delivery.subscription import Delivery, Subscription
from broker.model.destination import Destination
from broker.model.fate import REQUEUE
from broker.store.holding import Attach, Bar, Release
from broker.store.lane import Lane
from broker.store.lease import Lease
from broker.store.pending import PendingList
from broker.store.steps import Barrier

OnItems = Callable[[Subscription, PendingList, list[bytes]], None]

_LEAST_APPETITE = 16
_MOST_REQUEUED_UNBARRED = 256  # fewer than a lane puts in one step


@dataclass(slots=True, eq=False)
class Holder:
    """The pending list that a connection's subscriptions to one queue share."""

    pending: PendingList
    taps: set["QueueTap"] = field(default_factory=set)


@dataclass(slots=True, eq=False)
class QueueTap:
    subscription: Subscription
    holder: Holder
    arrivals: deque[Callable[[], None]]
    on_items: OnItems
    on_failure: Callable[[str], None]
    roaming: bool  # a wildcard found it, and it is closed when idle
    appetite: int  # the most it claims at once, if it shares its subscription's credit with others
    used: bool = True

    @property
    def pending(self) -> PendingList:
        return self.holder.pending

    @property
    def credit(self) -> int:
        return min(self.subscription.credit, self.appetite) if self.appetite else self.subscription.credit

    def receive(self, items: list[bytes]) -> None:
        """Only count them for now. Unpacking them can wait until Redis has its next batch."""
        self.used = True
        if self.appetite:
            self.appetite = max(_LEAST_APPETITE, 2 * len(items))
        subscription, pending, count, size = self.subscription, self.pending, len(items), sum(map(len, items))

        def unload() -> None:
            subscription.expect(-count, -size)
            pending.arriving -= count
            confined(self.fail, self.on_items, subscription, pending, items)

        subscription.expect(count, size)
        pending.arriving += count
        self.arrivals.append(unload)

    def fail(self, reason: str) -> None:
        self.subscription.stop()
        self.on_failure(reason)


class Taps:
    def __init__(
        self,
        lane: Lane,
        lease_for: Callable[[Destination], Lease],
        feeds: Feeds,
        on_items: OnItems,
        on_failure: Callable[[str], None],
    ) -> None:
        self._lane = lane
        self._lease_for = lease_for
        self._feeds = feeds
        self._on_items = on_items
        self._on_failure = on_failure
        self._holders: dict[Destination, Holder] = {}
        self._of: defaultdict[Subscription, dict[Destination, QueueTap]] = defaultdict(dict)

    def outdated(self) -> list[Holder]:
        """Those whose lease has ended."""
        holders = self._holders.items()
        return [holder for queue, holder in holders if holder.pending.lease != self._lease_for(queue).id]

    def open(self, subscription: Subscription, queue: Destination, *, roaming: bool = False) -> None:
        if not subscription.active or queue in self._of[subscription]:
            return
        if queue not in self._holders:
            self._holders[queue] = Holder(self._new_list(queue))
        appetite = _LEAST_APPETITE if roaming or len(subscription.options.destinations) > 1 else 0
        tap = QueueTap(
            subscription,
            self._holders[queue],
            self._feeds.arrivals,
            self._on_items,
            self._on_failure,
            roaming,
            appetite,
        )
        tap.holder.taps.add(tap)
        self._of[subscription][queue] = tap
        self._attach(tap)

    def _new_list(self, queue: Destination) -> PendingList:
        return PendingList(queue, self._lease_for(queue).id)

    def _attach(self, tap: QueueTap) -> None:
        def join_feed() -> int:
            if tap.subscription.active and tap in tap.holder.taps:
                self._feeds.add(tap.pending.queue, tap)
            return len(tap.holder.taps)

        self._lane.add(Attach(tap.pending, join_feed))

    def close_idle(self, subscription: Subscription) -> list[Destination]:
        """Close the roaming taps that have had nothing since the last call. Only for `Lane.later`."""
        self._feeds.unload()
        taps = self._of.get(subscription, {})
        idle = {
            queue: tap
            for queue, tap in taps.items()
            if tap.roaming and not (tap.used or tap.pending or self._feeds.is_claiming(queue))
        }
        for tap in taps.values():
            tap.used = False
        for queue, tap in idle.items():
            del taps[queue]
            tap.holder.taps.remove(tap)
            self._feeds.remove(queue, tap)
        self._leave(list(idle.values()))
        return list(idle)

    def reattach(self) -> None:
        """Start new pending lists under a new lease. The old ones are requeued with the old lease."""
        for holder in self.outdated():
            holder.pending = self._new_list(holder.pending.queue)
            for tap in holder.taps:
                self._attach(tap)

    def wind_up(self, subscription: Subscription) -> None:
        """Requeue what a stopped subscription does not want, and close its taps if it is spent."""
        for queue in self._of.get(subscription, ()):
            if self._feeds.is_claiming(queue):  # what that brings is unwanted too
                self._lane.add(Barrier(queue))
        # Whether it is spent is judged now, so that its ACKs are all ahead of this in the lane.
        self._lane.later(partial(self._wind_up, subscription, subscription.is_spent))

    def _wind_up(self, subscription: Subscription, spent: bool) -> None:
        self._feeds.unload()
        taps = list(self._of.pop(subscription, {}).values()) if spent else []
        for tap in taps:
            tap.holder.taps.remove(tap)
        abandoned = {tap.pending for tap in taps if not tap.holder.taps}
        unwanted, subscription.unwanted = subscription.unwanted, []
        # Newest first: they may take several steps, and each goes in front of the one before.
        unwanted.sort(key=lambda delivery: (delivery.pending.holder, delivery.number), reverse=True)
        for pending, deliveries in itertools.groupby(unwanted, attrgetter("pending")):
            if pending not in abandoned:
                self._requeue(pending.queue, list(deliveries))
        self._leave(taps)

    def _requeue(self, queue: Destination, deliveries: list[Delivery]) -> None:
        """If that may take several batches, nothing is claimed meanwhile, or newer would overtake older."""
        bar = self._new_list(queue) if len(deliveries) > _MOST_REQUEUED_UNBARRED else None
        if bar is not None:
            self._lane.add(Bar(bar))
        for delivery in deliveries:
            self._lane.settle(delivery, REQUEUE, promised=False)
        if bar is not None:
            self._lane.add(Release(queue, bar.holder, 0, on_done=lambda: None))

    def _leave(self, taps: list[QueueTap]) -> None:
        """For taps that their holders no longer list."""
        for tap in taps:
            if tap.holder.taps:
                self._feeds.remove(tap.pending.queue, tap)
                self._attach(tap)  # for the count of consumers
            else:
                self._release(self._holders.pop(tap.pending.queue), [tap])

    def close(self) -> None:
        """Requeue everything, after the steps that are already in the lane."""
        holders, self._holders = self._holders, {}
        self._of.clear()
        for holder in holders.values():
            self._release(holder, list(holder.taps))

    def _release(self, holder: Holder, taps: list[QueueTap]) -> None:
        pending = holder.pending

        def leave_feed() -> None:
            for tap in taps:
                self._feeds.remove(pending.queue, tap)

        self._lane.add(Release(pending.queue, pending.holder, len(pending), leave_feed))
