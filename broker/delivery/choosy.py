"""Claims for selectors and groups: look at a window in one batch, and take what was chosen in the next."""

from functools import partial

from broker.delivery.chooser import Bookmarks, Choice, Chooser
from broker.delivery.requests import Requests
from broker.delivery.rivals import Rivals
from broker.delivery.rota import Rota, Tap, Tier
from broker.store.batch import Step
from broker.store.claims import Peek, Peeked, Standing, Take, Taken, Taker


class ChoosyClaims:
    def __init__(self, rota: Rota, rivals: Rivals, requests: Requests) -> None:
        self._rota = rota
        self._rivals = rivals
        self._requests = requests
        self._chooser = Chooser(rota.fussy)
        self._choice: Choice | None = None  # made, and not yet taken
        self._look_is_void = False

    @property
    def has_work(self) -> bool:
        return bool(self._choice or (self._chooser.behind and self._rota.tiers()))

    def forget(self, tap: Tap) -> None:
        self._chooser.forget(tap)

    def stand_down(self) -> None:
        """Plain claims take over. Groups keep their owners, in case those meet one."""
        self._choice = None
        self._chooser.behind.clear()

    def abandon_batch(self) -> None:
        self._chooser.rewinds, self._choice = -1, None

    def steps(self, *, queue_changed: bool) -> list[Step]:
        chooser, requests, steps, tiers = self._chooser, self._requests, [], self._hungry_tiers()
        choice, self._choice, self._look_is_void = self._choice, None, False
        if choice and all(tap in self._rota.taps and tap.credit >= n for tap, n in choice.counts.items()):
            for tap, count in choice.counts.items():
                requests.reserve(tap.subscription, count)
            take = Take([Taker(tap.pending) for tap in choice.takers], choice.picks, chooser.rewinds)
            steps.append(requests.ask(take, partial(self._on_taken, choice)))
        elif choice:
            chooser.undo(choice)
        if queue_changed:
            chooser.behind.update((tap, None) for tier in tiers for tap in tier)
        if (bookmarks := chooser.next_bookmarks(tiers)) is not None:
            peek = Peek(bookmarks, chooser.rewinds, chooser.width)
            steps.append(requests.ask(peek, partial(self._on_peeked, bookmarks)))
        return steps

    def _hungry_tiers(self) -> list[Tier]:
        for tier in self._rota.tiers():
            for tap in list(tier):
                self._rota.park_if_full(tap)
        return self._rota.tiers()

    def _on_taken(self, choice: Choice, standing: Standing, taken: Taken) -> None:
        portions, order = taken
        self._chooser.close_groups(choice, portions)
        taps = list(choice.takers)
        if order and len({tap.pending for tap in taps}) < len(taps):
            # Taps that share a pending list must fill the node's picture of it in the order that Redis did.
            rest = [iter(items) for items in portions if isinstance(items, list)]
            self._rota.hand_out([taps[n - 1] for n in order], [[next(rest[n - 1])] for n in order])
        else:
            self._rota.hand_out(taps, portions)
        if sum(len(items) for items in portions if isinstance(items, list)) < len(choice.picks):
            self._chooser.undo(choice)
            self._look_is_void = True  # the look that follows in this batch began too far on

    def _on_peeked(self, asked: Bookmarks, standing: Standing, peeked: Peeked) -> None:
        if self._look_is_void:
            return
        choice = self._chooser.choose(asked, peeked, self._hungry_tiers())
        self._choice = choice if choice.picks else None
        if choice.withheld:
            self._rivals.leave_their_share(standing)
