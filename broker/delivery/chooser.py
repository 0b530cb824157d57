"""Decides who gets what from a window of a queue, when selectors or groups have a say.

Each tap has bookmarks that mark how far it has looked, so a backlog that it has turned down is not
read again for every new message.
"""

import math
import time
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field

from broker.delivery.rota import Tap, Tier
from broker.model.message import GROUP_HEADER, Flag
from broker.store import envelope
from broker.store.claims import Items, Peeked, Pick, Window

_NARROWEST, _WIDEST = 16, 1024  # messages in a window
_TIME_SLICE = 0.01  # seconds; a selector can be slow, and other clients are waiting
_MOST_GROUPS = 65_536

Bookmarks = dict[int, int]  # by rank


@dataclass(slots=True)
class Choice:
    """The picks from one look, and the state needed to make them."""

    share: float  # how many more this node may take before it is another node's turn
    deadline: float
    picks: list[Pick] = field(default_factory=list)
    takers: dict[Tap, int] = field(default_factory=dict)  # with its number in the picks
    counts: defaultdict[Tap, int] = field(default_factory=lambda: defaultdict(int))
    sizes: defaultdict[Tap, int] = field(default_factory=lambda: defaultdict(int))
    earlier: dict[Tap, Bookmarks] = field(default_factory=dict)  # to go back to if the picks are gone
    closers: dict[str, bytes] = field(default_factory=dict)  # by group, the id of a pick that ends it
    withheld: bool = False
    out_of_time: bool = False
    examined: int = 0

    def add(self, tap: Tap, window: Window, position: int, message: envelope.Envelope) -> bool:
        """Returns whether the tap has room for more."""
        self.picks.append(Pick(window, position, message.item, self.takers.setdefault(tap, len(self.takers))))
        self.counts[tap] += 1
        self.sizes[tap] += message.header_size + message.body_size
        return self.counts[tap] < tap.credit and self.sizes[tap] < tap.subscription.credit_size


class Chooser:
    def __init__(self, fussy: set[Tap]) -> None:
        self._fussy = fussy
        self.rewinds = -1
        self.width = _NARROWEST
        self.behind: OrderedDict[Tap, None] = OrderedDict()  # taps that may not have seen everything
        self._bookmarks: defaultdict[Tap, Bookmarks] = defaultdict(dict)
        self._owners: OrderedDict[str, Tap] = OrderedDict()  # by group, least recently used first

    def forget(self, tap: Tap) -> None:
        self.behind.pop(tap, None)
        self._bookmarks.pop(tap, None)
        if groups := [group for group, owner in self._owners.items() if owner is tap]:
            for group in groups:
                del self._owners[group]
            self._bookmarks.clear()

    def next_bookmarks(self, tiers: list[Tier]) -> Bookmarks | None:
        """Where to look next. Taps lead in turn, so that one deep search does not starve the rest."""
        while self.behind:
            leader = next(iter(self.behind))
            if any(leader in tier for tier in tiers):
                self.behind.move_to_end(leader)
                return dict(self._bookmarks[leader])
            del self.behind[leader]
        return None

    def choose(self, asked: Bookmarks, peeked: Peeked, tiers: list[Tier]) -> Choice:
        popped_by_others = any(w.start == 0 and asked.get(w.rank, w.shift) > w.shift for w in peeked.windows)
        if peeked.rewinds != self.rewinds or popped_by_others:
            self.rewinds, asked = peeked.rewinds, {}
            self._bookmarks.clear()
        choice = Choice(math.inf if peeked.share < 0 else peeked.share, time.monotonic() + _TIME_SLICE)
        looking = [
            OrderedDict.fromkeys(tap for tap in tier if self._has_reached(tap, asked)) for tier in tiers
        ]
        for tier in looking:
            choice.earlier.update({tap: dict(self._bookmarks[tap]) for tap in tier})
        for window in peeked.windows:
            if not choice.out_of_time:
                self._choose_in(window, looking, choice)
        if not (peeked.more or choice.out_of_time):
            for tier in looking:
                for tap in tier:
                    self.behind.pop(tap, None)
        wanted = 4 * self.width if peeked.more and any(looking) else 2 * choice.examined
        self.width = min(max(_NARROWEST, wanted), _WIDEST)
        return choice

    def undo(self, choice: Choice) -> None:
        for tap, bookmarks in choice.earlier.items():
            if tap in self._bookmarks:
                self._bookmarks[tap] = bookmarks
            self.behind[tap] = None

    def close_groups(self, choice: Choice, portions: list[Items]) -> None:
        """Only once their last messages are taken: a pick that fails must be made for the same owner."""
        if choice.closers:
            taken = {
                envelope.unpack(item).id for items in portions if isinstance(items, list) for item in items
            }
            for group, closer in choice.closers.items():
                if closer in taken:
                    self._owners.pop(group, None)

    def _has_reached(self, tap: Tap, bookmarks: Bookmarks) -> bool:
        own = self._bookmarks[tap]
        return all(own.get(rank, -math.inf) >= bookmark for rank, bookmark in bookmarks.items())

    def _choose_in(self, window: Window, looking: list[Tier], choice: Choice) -> None:
        position = window.start
        for head in window.heads:
            if choice.out_of_time or not any(looking):
                break
            if head:
                self._offer(envelope.unpack(head), window, position, looking, choice)
            position += 1
            choice.examined += 1
            choice.out_of_time = time.monotonic() > choice.deadline
        for tier in looking:
            for tap in tier:
                self._advance(tap, window, position)

    def _offer(
        self, message: envelope.Envelope, window: Window, position: int, looking: list[Tier], choice: Choice
    ) -> None:
        headers = message.all_headers()
        group = headers.get(GROUP_HEADER) if message.flags & Flag.GROUPED else None
        owner = self._owners.get(group) if group else None
        for tier in looking:
            for tap in [owner] if owner else list(tier):
                selector = tap.subscription.selector
                if tap not in tier:
                    continue
                if selector and not selector(headers):
                    self._fussy.add(tap)
                    continue
                takes_turns = not (owner or tap in self._fussy)
                self._fussy.discard(tap)
                if takes_turns:
                    choice.share -= 1
                    if choice.share < 0:  # it is another node's turn
                        choice.withheld = True
                        del tier[tap]
                        self.behind.pop(tap, None)
                        self._advance(tap, window, position)
                        continue
                if group:
                    self._assign(group, tap)
                    choice.closers.pop(group, None)
                    if message.flags & Flag.CLOSES_GROUP:
                        choice.closers[group] = message.id
                if choice.add(tap, window, position, message):
                    tier.move_to_end(tap)
                else:
                    del tier[tap]
                    self._advance(tap, window, position + 1)
                return

    def _assign(self, group: str, owner: Tap) -> None:
        self._owners[group] = owner
        self._owners.move_to_end(group)
        if len(self._owners) > _MOST_GROUPS:
            self._owners.popitem(last=False)
            self._bookmarks.clear()

    def _advance(self, tap: Tap, window: Window, position: int) -> None:
        own, bookmark = self._bookmarks[tap], window.shift + position
        own[window.rank] = max(own.get(window.rank, bookmark), bookmark)
