"""One queue as this node consumes it: who is next, and when to ask Redis."""

import asyncio
import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Protocol

from broker.delivery.subscription import Subscription
from broker.model.destination import Destination
from broker.store.batch import Step
from broker.store.pending import PendingList
from broker.store.steps import Claim, Claimed, Taker, Want

# A claim names only as many consumers as it is likely to have messages for.
_FEWEST_TAKERS, _MOST_TAKERS = 8, 256
_RIVALS_PATIENCE = 0.1  # seconds that messages are left for other nodes


class Tap(Protocol):
    """One subscription's place at one queue."""

    subscription: Subscription

    @property
    def pending(self) -> PendingList: ...

    def receive(self, items: list[bytes]) -> None: ...

    def fail(self, reason: str) -> None: ...


class Feed:
    def __init__(self, queue: Destination, schedule: Callable[["Feed"], None]) -> None:
        self.queue = queue
        self.taps: set[Tap] = set()
        self._schedule = schedule  # asks for `claim` to be called for the next batch
        self._hungry: OrderedDict[Tap, None] = OrderedDict()  # longest unserved first
        self._may_have_messages = True
        self._breadth = _FEWEST_TAKERS
        self._contested = False
        self._posted = Want()
        self._insist_at: int | None = None
        self._insistence: asyncio.TimerHandle | None = None

    def add(self, tap: Tap) -> None:
        self.taps.add(tap)
        self._hungry[tap] = None
        self.stir()

    def remove(self, tap: Tap) -> None:
        self.taps.discard(tap)
        self._hungry.pop(tap, None)
        self._schedule_if_useful()

    def stir(self) -> None:
        self._may_have_messages = True
        self._schedule_if_useful()

    def _offer(self, tap: Tap) -> None:
        if tap in self.taps:
            self._hungry[tap] = None
            self._schedule_if_useful()

    def _want(self) -> Want:
        return Want(weight=len(self._hungry))

    def _has_news_for_rivals(self) -> bool:
        return self._contested and bool(self._hungry) != bool(self._posted.weight)

    def _schedule_if_useful(self) -> None:
        if (self._hungry and self._may_have_messages) or self._has_news_for_rivals():
            self._schedule(self)

    def _park(self, tap: Tap) -> None:
        del self._hungry[tap]
        tap.subscription.starved.append(partial(self._offer, tap))

    def _next_taps(self) -> list[Tap]:
        """The least loaded of those whose turn is near."""
        while True:
            near = list(itertools.islice(self._hungry, 2 * self._breadth))
            full = [tap for tap in near if not tap.subscription.credit]
            for tap in full:
                self._park(tap)
            if not full:
                return heapq.nsmallest(self._breadth, near, key=lambda tap: len(tap.subscription.unacked))

    def claim(self, most: int, size: int) -> Step | None:
        taps = self._next_taps()
        if not taps and not self._has_news_for_rivals():
            return None
        self._may_have_messages &= not taps
        self._posted = self._want()
        insist_at, self._insist_at = self._insist_at, None
        return Claim(
            self.queue,
            [Taker(tap.pending, tap.subscription.credit, tap.subscription.credit_size) for tap in taps],
            self._posted,
            most=most,
            size=size,
            insist_at=insist_at,
            on_claimed=partial(self._hand_out, taps),
            on_refused=partial(self._refuse, taps),
        )

    def _hand_out(self, taps: list[Tap], claimed: Claimed) -> None:
        served = 0
        for tap, items in zip(taps, claimed.items, strict=True):
            if isinstance(items, int):
                tap.fail("Redis no longer knows this subscription; what it held may be delivered again")
            elif items:
                served += 1
                tap.receive(items)
                if tap in self._hungry:
                    self._hungry.move_to_end(tap)
                    if not tap.subscription.credit:
                        self._park(tap)
        self._breadth = min(max(_FEWEST_TAKERS, (4 if claimed.left else 2) * served), _MOST_TAKERS)
        self._contested = bool(claimed.contested)
        self._may_have_messages |= bool(claimed.left or (claimed.withheld and not self._hungry))
        if claimed.withheld and not self._insistence:
            loop = asyncio.get_running_loop()
            self._insistence = loop.call_later(_RIVALS_PATIENCE, self._insist, claimed.dispatched)
        self._schedule_if_useful()

    def _insist(self, dispatched: int) -> None:
        self._insistence, self._insist_at = None, dispatched
        self.stir()

    def _refuse(self, taps: list[Tap], reason: str) -> None:
        for tap in taps:
            tap.fail(reason)
        self.stir()
