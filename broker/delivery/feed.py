"""One queue as this node consumes it: when to ask Redis, and for what."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import TypeVar

from broker.delivery.chooser import Bookmarks, Choice, Chooser
from broker.delivery.rota import Rota, Tap, Tier
from broker.delivery.subscription import Subscription
from broker.model.destination import Destination
from broker.store.batch import Step
from broker.store.claims import (
    Claim,
    Claimed,
    Peek,
    Peeked,
    Question,
    Request,
    Standing,
    Take,
    Taken,
    Taker,
    Want,
)

T = TypeVar("T")

# A claim names only as many consumers as it is likely to have messages for.
_FEWEST_TAKERS, _MOST_TAKERS = 8, 256
_ECHO_TIME = 0.002  # seconds
# Messages that bypass the ready list cause no notice, and wildcard subscribers find queues by notices.
_LONGEST_UNSEEN = 1  # seconds
_RIVALS_PATIENCE = 0.1  # seconds that messages are left for other nodes

_load = attrgetter("subscription.load")


class Feed:
    def __init__(self, queue: Destination, schedule: Callable[["Feed"], None]) -> None:
        self.queue = queue
        self.rota = Rota(self._on_hungry)
        self._schedule = schedule  # asks for `steps` to be called for the next batch
        self._may_have_messages = True
        self._breadth = _FEWEST_TAKERS
        self._reserved: dict[Subscription, int] = {}  # credit that the batch in flight may use
        self._claimed_at = self._unseen_until = -math.inf
        self._echo: asyncio.TimerHandle | None = None
        # For selectors and groups.
        self._has_groups = False
        self._chooser = Chooser(self.rota.fussy)
        self._choice: Choice | None = None  # made, and not yet taken
        self._look_is_void = False
        # For sharing with other nodes.
        self._contested = False
        self._posted: Want | None = None
        self._insist_at = -1
        self._insistence: asyncio.TimerHandle | None = None

    @property
    def _is_choosy(self) -> bool:
        return self._has_groups or self.rota.selective > 0

    @property
    def is_claiming(self) -> bool:
        return bool(self._reserved)

    def add(self, tap: Tap) -> None:
        self.rota.add(tap)
        self.stir()

    def remove(self, tap: Tap) -> None:
        self.rota.remove(tap)
        self._chooser.forget(tap)
        self.stir()

    def stir(self) -> None:
        if self._echo:
            self._echo.cancel()
            self._echo = None
        self._may_have_messages = True
        self._schedule_if_useful()

    def notice(self) -> None:
        """Redis says that the list has changed, which it also says after this node's own claims.

        So a notice during or just after a claim waits a moment, for a later claim to make it needless.
        """
        if self._contested or not (self.is_claiming or time.monotonic() < self._claimed_at + _ECHO_TIME):
            self.stir()
        elif not self._echo:
            self._echo = asyncio.get_running_loop().call_later(_ECHO_TIME, self.stir)

    def abandon_batch(self) -> None:
        """The batch in flight will have no results."""
        for subscription in self._release_credit():
            subscription.wake()
        self._chooser.rewinds, self._choice, self._posted = -1, None, None

    def _on_hungry(self) -> None:
        self._may_have_messages |= self._is_choosy
        self._schedule_if_useful()

    def _schedule_if_useful(self) -> None:
        wants_more = (self._may_have_messages or self._chooser.behind) and self.rota.tiers()
        if wants_more or self._choice or self._has_news_for_rivals():
            self._schedule(self)

    def _has_news_for_rivals(self) -> bool:
        if self._posted is None:
            return True
        if not (self._contested or self._posted.exclusive):
            return False
        want, posted = self.rota.want(), self._posted
        return bool(want.weight) != bool(posted.weight) or want[1:3] != posted[1:3]

    def steps(self, most: int, size: int) -> list[Step]:
        if self._is_choosy:
            steps = self._take_and_peek()
        else:
            self._choice = None
            self._chooser.behind.clear()
            taps = self._next_taps() if self._may_have_messages else []
            steps = [self._claim(taps, most, size)] if taps else []
        if not steps and self._has_news_for_rivals():
            steps = [self._claim([], 0, 0)]
        self._insist_at = -1
        return steps

    def _request(self, question: Question[T], on_answer: Callable[[Standing, T], None]) -> Step:
        def conclude(standing: Standing, answer: T) -> None:
            reserved = self._release_credit()
            on_answer(standing, answer)
            for subscription in reserved:
                subscription.wake()
            self._contested = bool(standing.contested)
            self._schedule_if_useful()

        want = self._posted = self.rota.want()
        if self._insist_at >= 0:
            want = want._replace(insist_at=self._insist_at)
        return Request(self.queue, want, question, conclude, self._refuse)

    def _reserve(self, subscription: Subscription, count: int) -> None:
        subscription.reserved += count
        self._reserved[subscription] = self._reserved.get(subscription, 0) + count

    def _release_credit(self) -> Iterable[Subscription]:
        """Returns those to wake, once they have been given what the credit was for."""
        reserved, self._reserved = self._reserved, {}
        for subscription, count in reserved.items():
            subscription.reserved -= count
        return reserved

    def _refuse(self, reason: str) -> None:
        for subscription in self._release_credit():
            subscription.wake()
        for tap in list(self.rota.taps):
            tap.fail(reason)

    def _leave_for_rivals(self, standing: Standing) -> None:
        def insist() -> None:
            self._insistence, self._insist_at = None, standing.dispatched
            self.stir()

        if not self._insistence:
            self._insistence = asyncio.get_running_loop().call_later(_RIVALS_PATIENCE, insist)

    # Plain claims

    def _next_taps(self) -> list[Tap]:
        """The least loaded of those whose turn is near."""
        while tiers := self.rota.tiers():
            near = list(itertools.islice(tiers[0], 2 * self._breadth))
            if not sum(map(self.rota.park_if_full, near)):
                return sorted(near, key=_load)[: self._breadth]
        return []

    def _claim(self, taps: list[Tap], most: int, size: int) -> Step:
        takers = []
        for tap in taps:
            takers.append(Taker(tap.pending, credit := tap.credit, tap.subscription.credit_size))
            self._reserve(tap.subscription, credit)
        self._may_have_messages &= not taps
        direct = time.monotonic() < self._unseen_until
        return self._request(Claim(takers, most, size, direct), partial(self._on_claimed, taps, direct))

    def _on_claimed(self, taps: list[Tap], direct: bool, standing: Standing, claimed: Claimed) -> None:
        served = self.rota.hand_out(taps, claimed.portions)
        self._breadth = min(max(_FEWEST_TAKERS, (4 if claimed.left else 2) * served), _MOST_TAKERS)
        if served:
            self._claimed_at = time.monotonic()
            if not direct:
                self._unseen_until = self._claimed_at + _LONGEST_UNSEEN
        self._has_groups |= claimed.met_group
        if taps:
            self._may_have_messages |= bool(claimed.left)
            if claimed.withheld:
                self._leave_for_rivals(standing)

    # Choosy claims

    def _hungry_tiers(self) -> list[Tier]:
        for tier in self.rota.tiers():
            for tap in list(tier):
                self.rota.park_if_full(tap)
        return self.rota.tiers()

    def _take_and_peek(self) -> list[Step]:
        chooser, steps, tiers = self._chooser, [], self._hungry_tiers()
        choice, self._choice, self._look_is_void = self._choice, None, False
        if choice and all(tap in self.rota.taps and tap.credit >= n for tap, n in choice.counts.items()):
            for tap, count in choice.counts.items():
                self._reserve(tap.subscription, count)
            take = Take([Taker(tap.pending) for tap in choice.takers], choice.picks, chooser.rewinds)
            steps.append(self._request(take, partial(self._on_taken, choice)))
        elif choice:
            chooser.undo(choice)
        if self._may_have_messages:
            self._may_have_messages = False
            chooser.behind.update((tap, None) for tier in tiers for tap in tier)
        if (bookmarks := chooser.next_bookmarks(tiers)) is not None:
            peek = Peek(bookmarks, chooser.rewinds, chooser.width)
            steps.append(self._request(peek, partial(self._on_peeked, bookmarks)))
        return steps

    def _on_taken(self, choice: Choice, standing: Standing, taken: Taken) -> None:
        portions, order = taken
        self._chooser.close_groups(choice, portions)
        taps = list(choice.takers)
        if order and len({tap.pending for tap in taps}) < len(taps):
            # Taps that share a pending list must fill the node's picture of it in the order that Redis did.
            rest = [iter(items) for items in portions if isinstance(items, list)]
            self.rota.hand_out([taps[n - 1] for n in order], [[next(rest[n - 1])] for n in order])
        else:
            self.rota.hand_out(taps, portions)
        if sum(len(items) for items in portions if isinstance(items, list)) < len(choice.picks):
            self._chooser.undo(choice)
            self._look_is_void = True  # the look that follows in this batch began too far on

    def _on_peeked(self, asked: Bookmarks, standing: Standing, peeked: Peeked) -> None:
        if self._look_is_void:
            return
        choice = self._chooser.choose(asked, peeked, self._hungry_tiers())
        self._choice = choice if choice.picks else None
        if choice.withheld:
            self._leave_for_rivals(standing)
