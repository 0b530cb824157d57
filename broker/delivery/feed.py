"""One queue as this node consumes it: when to claim, and for whom."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from functools import partial
from operator import attrgetter

from broker.delivery.choosy import ChoosyClaims
from broker.delivery.requests import Requests
from broker.delivery.rivals import Rivals
from broker.delivery.rota import Rota, Tap
from broker.model.destination import Destination
from broker.store.batch import Step
from broker.store.claims import Claim, Claimed, Standing, Taker

# A claim names only as many consumers as it is likely to have messages for.
_FEWEST_TAKERS, _MOST_TAKERS = 8, 256
_ECHO_TIME = 0.002  # seconds
# Messages that bypass the ready list cause no notice, and wildcard subscribers find queues by notices.
_LONGEST_UNSEEN = 1  # seconds

_load = attrgetter("subscription.load")


class Feed:
    def __init__(self, queue: Destination, schedule: Callable[["Feed"], None]) -> None:
        self.queue = queue
        self.rota = Rota(self._on_hungry)
        self._schedule = schedule  # asks for `steps` to be called for the next batch
        self._rivals = Rivals(self.rota, self.stir)
        self._requests = Requests(queue, self.rota, self._rivals, self._schedule_if_useful)
        self._choosy: ChoosyClaims | None = None  # most queues never need it
        self._has_groups = False
        self._may_have_messages = True
        self._breadth = _FEWEST_TAKERS
        self._claimed_at = self._unseen_until = -math.inf
        self._echo: asyncio.TimerHandle | None = None

    @property
    def _is_choosy(self) -> bool:
        return self._has_groups or self.rota.selective > 0

    @property
    def is_claiming(self) -> bool:
        return bool(self._requests.reserved)

    def add(self, tap: Tap) -> None:
        self.rota.add(tap)
        self.stir()

    def remove(self, tap: Tap) -> None:
        self.rota.remove(tap)
        if self._choosy:
            self._choosy.forget(tap)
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
        if self._rivals.are_present or not (
            self.is_claiming or time.monotonic() < self._claimed_at + _ECHO_TIME
        ):
            self.stir()
        elif not self._echo:
            self._echo = asyncio.get_running_loop().call_later(_ECHO_TIME, self.stir)

    def abandon_batch(self) -> None:
        """The batch in flight will have no results."""
        self._requests.abandon()
        self._rivals.doubt_post()
        if self._choosy:
            self._choosy.abandon_batch()

    def _on_hungry(self) -> None:
        self._may_have_messages |= self._is_choosy  # what the others turned down is still there
        self._schedule_if_useful()

    def _schedule_if_useful(self) -> None:
        wants_more = self._may_have_messages and self.rota.tiers()
        if wants_more or (self._choosy and self._choosy.has_work) or self._rivals.need_news:
            self._schedule(self)

    def steps(self, most: int, size: int) -> list[Step]:
        if self._is_choosy:
            self._choosy = self._choosy or ChoosyClaims(self.rota, self._rivals, self._requests)
            queue_changed, self._may_have_messages = self._may_have_messages, False
            steps = self._choosy.steps(queue_changed=queue_changed)
        else:
            if self._choosy:
                self._choosy.stand_down()
            taps = self._next_taps() if self._may_have_messages else []
            steps = [self._claim(taps, most, size)] if taps else []
        if not steps and self._rivals.need_news:
            steps = [self._claim([], 0, 0)]
        self._rivals.stop_insisting()
        return steps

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
            self._requests.reserve(tap.subscription, credit)
        self._may_have_messages &= not taps
        direct = time.monotonic() < self._unseen_until
        return self._requests.ask(Claim(takers, most, size, direct), partial(self._on_claimed, taps, direct))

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
                self._rivals.leave_their_share(standing)
