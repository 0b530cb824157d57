"""Whose turn it is among one queue's consumers on this node."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Protocol

from broker.delivery.subscription import Subscription
from broker.store.claims import Items, Want
from broker.store.pending import PendingList


class Tap(Protocol):
    """One subscription's place at one queue."""

    subscription: Subscription

    @property
    def pending(self) -> PendingList: ...

    @property
    def credit(self) -> int: ...

    def receive(self, items: list[bytes]) -> None: ...

    def fail(self, reason: str) -> None: ...


Tier = OrderedDict[Tap, None]  # hungry taps of one priority, longest unserved first


class Rota:
    """A tap is hungry until it is found to have no credit. It is then parked until it has some again."""

    def __init__(self, on_hungry: Callable[[], None]) -> None:
        self.taps: set[Tap] = set()
        self.selective = 0  # how many have selectors
        # Those whose selector turned down the last message it saw. Other nodes leave nothing for them.
        self.fussy: set[Tap] = set()
        self._on_hungry = on_hungry
        self._tiers: dict[int, Tier] = {}  # highest priority first
        self._hungry: dict[Tap, Tier] = {}
        self._exclusive: dict[Tap, None] = {}  # oldest first

    def add(self, tap: Tap) -> None:
        if tap not in self.taps:
            self.taps.add(tap)
            self.selective += tap.subscription.selector is not None
            if tap.subscription.options.exclusive:
                self._exclusive[tap] = None
            self._offer(tap)

    def remove(self, tap: Tap) -> None:
        if tap in self.taps:
            self.taps.remove(tap)
            self.selective -= tap.subscription.selector is not None
            self._exclusive.pop(tap, None)
            self.fussy.discard(tap)
            tap.subscription.starved.pop(tap, None)
            self._withdraw(tap)

    def tiers(self) -> list[Tier]:
        """The hungry taps that may be served, highest priority first."""
        if self._exclusive:
            owner = next(iter(self._exclusive))
            return [OrderedDict({owner: None})] if owner in self._hungry else []
        return [*self._tiers.values()]

    def want(self) -> Want:
        exclusive = next(iter(self._exclusive)).subscription.number if self._exclusive else 0
        for tier in self.tiers():
            weight = len(tier) - sum(map(tier.__contains__, self.fussy))
            if weight:
                return Want(weight, next(iter(tier)).subscription.options.priority, exclusive)
        return Want(exclusive=exclusive)

    def park_if_full(self, tap: Tap) -> bool:
        if tap.credit or tap not in self._hungry:
            return False
        self._withdraw(tap)
        tap.subscription.starved[tap] = partial(self._offer, tap)
        return True

    def hand_out(self, taps: list[Tap], portions: list[Items]) -> int:
        """Give each tap what Redis moved for it. Returns how many got something."""
        served = 0
        for tap, items in zip(taps, portions, strict=True):
            if isinstance(items, int):
                tap.fail("Redis no longer knows this subscription; what it held may be delivered again")
            elif items:
                served += 1
                tap.receive(items)
                if tap in self._hungry and not self.park_if_full(tap):
                    self._hungry[tap].move_to_end(tap)
        return served

    def _offer(self, tap: Tap) -> None:
        if tap in self.taps:
            priority = tap.subscription.options.priority
            if priority not in self._tiers:
                self._tiers = dict(sorted([*self._tiers.items(), (priority, OrderedDict())], reverse=True))
            tier = self._hungry[tap] = self._tiers[priority]
            tier[tap] = None
            self._on_hungry()

    def _withdraw(self, tap: Tap) -> None:
        if tier := self._hungry.pop(tap, None):
            del tier[tap]
            if not tier:
                del self._tiers[tap.subscription.options.priority]
