"""Decides who gets what when selectors or groups have a say: it looks in one batch, and takes in the next.

Each consumer has a cursor that marks what it has yet to see, so a backlog that it has turned down is not read
again. When something behind the cursors may be wanted after all, only that stretch is added to them.
"""

import math
import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import lru_cache
from time import monotonic
from typing import NamedTuple

from broker.delivery.queues.consumer import Consumer
from broker.delivery.selector import headers_in
from broker.model import envelope
from broker.model.message import GROUP_HEADER, Flag
from broker.store import Look, Pick, Seen, Take, Window

_NARROWEST, _WIDEST = 16, 1024  # messages in a window
_TIME_SLICE = 0.01  # seconds, since a selector can be slow and other clients are waiting
_MOST_STRETCHES, _MOST_PASSED = 64, 65_536
_FLAGS_AT = envelope.OFFSETS["flags"]
_find_groups = re.compile(rb"\n%b:(.*)" % GROUP_HEADER.encode()).findall

Tier = OrderedDict[Consumer, None]  # consumers of one priority, in turn order


class _Stretch(NamedTuple):
    """A part of a ready list. Neither bound can move inwards, whatever is added or removed."""

    priority: int
    start: int  # a bookmark
    end: int  # a position, less the list's `put_back`


class _Cursor:
    """What one consumer has yet to see: some stretches, and each list from a bookmark on."""

    def __init__(self) -> None:
        self._tails: dict[int, int] = {}  # by priority; a list that is absent is all unseen
        self._stretches: list[_Stretch] = []

    def bookmarks(self) -> dict[int, int]:
        """Where the unseen begins."""
        bookmarks = dict(self._tails)
        for priority, start, _ in self._stretches:
            bookmarks[priority] = min(bookmarks[priority], start)
        return bookmarks

    def revisit(self, stretch: _Stretch) -> None:
        if stretch.priority in self._tails:
            self._stretches.append(stretch)
        if len(self._stretches) > _MOST_STRETCHES:
            self._tails, self._stretches = self.bookmarks(), []

    def advance(self, window: Window, position: int) -> None:
        """It has seen the window up to this position."""
        priority, bookmark, end = window.priority, window.shift + position, position - window.put_back
        is_at_end = window.at_end and position == window.start + len(window.heads)
        self._tails[priority] = bookmark if is_at_end else max(self._tails.get(priority, bookmark), bookmark)
        self._stretches = [
            each._replace(start=max(each.start, bookmark)) if each.priority == priority else each
            for each in self._stretches
            if each.priority != priority or (each.end > end and not is_at_end)
        ]


@dataclass(slots=True)
class _Choice:
    """The picks from one look, and what is needed to make them."""

    looking: list[Tier]
    share: float  # how many more this node may take before it is another node's turn
    put_back: int
    picks: list[Pick] = field(default_factory=list)
    takers: dict[Consumer, int] = field(default_factory=dict)  # with its index in the picks
    counts: Counter[Consumer] = field(default_factory=Counter)
    sizes: Counter[Consumer] = field(default_factory=Counter)
    owners: dict[bytes, Consumer] = field(default_factory=dict)  # of the groups among the picks
    withheld: bool = False


class Matcher:
    def __init__(self, consumers: Collection[Consumer]) -> None:
        # Their selectors turned down the last message that they saw, so other nodes leave nothing for them.
        self.missed_last: set[Consumer] = set()
        self.is_past_groups = False  # The last look began at the front, and found messages but no group.
        self._consumers = consumers
        self._cursors: defaultdict[Consumer, _Cursor] = defaultdict(_Cursor)
        self._behind: OrderedDict[Consumer, None] = OrderedDict()  # They may not have seen everything.
        self._choice: _Choice | None = None  # It is made, and not yet asked for.
        self._taking: _Choice | None = None
        self._last: Seen | None = None
        self._width, self._ended_at = _NARROWEST, (0, 0)  # The second is a priority and a bookmark.
        # Where messages were passed over because of their group's owner. None means that track was lost.
        self._passed: dict[bytes, tuple[str, _Stretch]] | None = {}

    @property
    def has_work(self) -> bool:
        return bool(self._choice or self._behind)

    def forget(self, consumer: Consumer) -> None:
        self.missed_last.discard(consumer)
        self._behind.pop(consumer, None)
        self._cursors.pop(consumer, None)
        if consumer.owns_groups:
            self._reconsider(lambda owner: owner == consumer.name)

    def stand_down(self) -> None:
        """Plain claims take over. The cursors stay good, in case those meet a group."""
        self._give_back(self._choice)
        self._choice, self.is_past_groups = None, False
        self._behind.clear()
        self.missed_last.clear()

    def start_afresh(self) -> None:
        self._cursors.clear()
        self._choice, self._passed = None, {}
        self._behind.update(dict.fromkeys(self._consumers))

    # What to ask

    def next_take(self) -> tuple[dict[Consumer, int], Take] | None:
        """Also gives each taker's number of picks."""
        choice, self._choice = self._choice, None
        if choice and all(each in self._consumers and each.credit >= n for each, n in choice.counts.items()):
            self._taking = choice
            return choice.counts, Take(choice.picks, [each.name for each in choice.takers], choice.put_back)
        self._give_back(choice)
        return None

    def next_look(self, tiers: list[list[Consumer]], *, queue_changed: bool) -> Look | None:
        """Consumers lead in turn, so that one deep search does not starve the rest."""
        able = dict.fromkeys(consumer for tier in tiers for consumer in tier)
        self._behind = OrderedDict.fromkeys(each for each in self._behind if each in able)
        if queue_changed:
            self._behind.update(able)
        if not self._behind:
            return None
        self._behind.move_to_end(leader := next(iter(self._behind)))
        bookmarks = self._cursors[leader].bookmarks()
        if self._ended_at in bookmarks.items():
            self._width = min(4 * self._width, _WIDEST)
        return Look(bookmarks, self._width, self._last.freed if self._last and self._passed != {} else None)

    # What has to be seen again

    def note_taken(self, count: int) -> None:
        if self._taking and count < len(self._taking.picks):
            self._give_back(self._taking)

    def _give_back(self, choice: _Choice | None) -> None:
        """Everyone has passed the picks, and perhaps later messages of their groups."""
        for window, position, _ in (
            {pick.window.priority: pick for pick in choice.picks[::-1]}.values() if choice else ()
        ):
            end = window.start + len(window.heads) - window.put_back
            self._revisit(_Stretch(window.priority, window.shift + position, end))

    def _revisit(self, stretch: _Stretch) -> None:
        for consumer, cursor in self._cursors.items():
            cursor.revisit(stretch)
            self._behind[consumer] = None

    def _reconsider(self, has_gone: Callable[[str], bool]) -> None:
        """Revisit the groups of the owners that have gone."""
        if self._passed is None:
            self.start_afresh()
        for group, (owner, stretch) in list((self._passed or {}).items()):
            if has_gone(owner):
                self._revisit(stretch)
                del (self._passed or {})[group]

    def _note_changes(self, look: Look, seen: Seen) -> None:
        last, self._last = self._last, seen
        if not last:
            return
        before, explained = (
            {window.priority: window.put_back for window in last.windows},
            seen.freed - last.freed,
        )
        for priority, shift, put_back, start, *_ in seen.windows:
            if added := put_back - before.get(priority, 0):
                self._revisit(_Stretch(priority, shift, added - put_back))
                explained += added
            if start == 0 and look.bookmarks.get(priority, shift) > shift:
                self.start_afresh()  # Another program has been popping.
        if seen.rewinds - last.rewinds != explained or (seen.freed != last.freed and self._passed is None):
            self.start_afresh()
        elif seen.events is None:
            self._reconsider(lambda owner: True)
        for group, bookmark, holder in seen.events or ():
            if holder:
                self._reconsider(lambda owner: owner.partition("/")[0] == holder)  # noqa: B023
            elif self._passed and (passed := self._passed.pop(group, None)):
                self._revisit(
                    passed[1]
                    if bookmark is None
                    else passed[1]._replace(start=max(passed[1].start, bookmark))
                )

    def _note_passed(self, group: bytes, owner: str, window: Window, position: int) -> None:
        if self._passed is not None:
            new = _Stretch(window.priority, window.shift + position, position + 1 - window.put_back)
            _, old = self._passed.get(group, (owner, new))
            self._passed[group] = (
                owner,
                _Stretch(new.priority, min(old.start, new.start), max(old.end, new.end)),
            )
            if old.priority != new.priority or len(self._passed) > _MOST_PASSED:
                self._passed = None

    # Choosing

    def choose(self, look: Look, seen: Seen | None, tiers: list[list[Consumer]], share: float) -> bool:
        """Returns whether it left messages for other nodes."""
        if not seen:  # There is nothing for this node, and it is woken when there is.
            self._behind.clear()
            return False
        self._note_changes(look, seen)
        looking = [Tier.fromkeys(tier) for tier in tiers]
        choice = _Choice(looking, share, seen.rewinds - seen.freed)
        deadline, self._ended_at = monotonic() + _TIME_SLICE, (-1, 0)
        for window in seen.windows:
            for tier in looking:  # One that has not got this far would take messages out of order.
                for consumer in [each for each in tier if not self._has_reached(each, window)]:
                    del tier[consumer]
            end = self._choose_in(window, choice, deadline)
            if not (window.at_end and end == window.start + len(window.heads)):
                self._ended_at = (window.priority, window.shift + end) if any(looking) else (-1, 0)
                break
        else:
            for tier in looking:
                for consumer in tier:
                    self._behind.pop(consumer, None)
        if self._ended_at not in self._leading_bookmarks(looking):
            self._width = min(max(_NARROWEST, 2 * len(choice.picks)), _WIDEST)
        heads = [head for window in seen.windows for head in window.heads]
        is_at_front = bool(heads) and not any(window.start for window in seen.windows)
        self.is_past_groups = is_at_front and not any(head[_FLAGS_AT] & Flag.GROUPED for head in heads)
        self._choice = choice if choice.picks else None
        return choice.withheld

    def _leading_bookmarks(self, looking: list[Tier]) -> Collection[tuple[int, int]]:
        leader = next((consumer for tier in looking for consumer in tier), None)
        return self._cursors[leader].bookmarks().items() if leader else ()

    def _has_reached(self, consumer: Consumer, window: Window) -> bool:
        bookmark = self._cursors[consumer].bookmarks().get(window.priority, -math.inf)
        return window.start == 0 or bookmark >= window.shift + window.start

    def _choose_in(self, window: Window, choice: _Choice, deadline: float) -> int:
        """Returns the position that it got to."""
        looking, position = choice.looking, window.start
        selectors = {each.subscription.options.selector_text for tier in looking for each in tier}
        read_headers = _reader_for(frozenset(selectors - {""}))
        seats = {consumer.name: consumer for consumer in self._consumers} if window.owners else {}
        for head in window.heads:
            if not any(looking) or (position > window.start and monotonic() > deadline):
                break
            headers, group, candidates = read_headers(head), b"", looking
            if head[_FLAGS_AT] & Flag.GROUPED and (
                groups := _find_groups(b"\n" + head[envelope.FIXED_SIZE :])
            ):
                group, name = groups[0], window.owners.get(position, "")
                owner = choice.owners.get(group) or seats.get(name)
                # A name that is this node's and no consumer's has left a pending list that others still use.
                if owner or (name and not name.startswith(f"{next(iter(self._consumers)).pending.lease}.")):
                    candidates = (
                        [Tier.fromkeys([owner])] if owner and any(owner in tier for tier in looking) else []
                    )
                    name = owner.name if owner else name
            while (taker := self._first_to_want(candidates, headers)) and not self._give(
                taker, window, position, choice, takes_turns=candidates is looking
            ):
                pass
            if group and taker:
                choice.owners[group], taker.owns_groups = taker, True
            elif candidates is not looking:
                self._note_passed(group, name, window, position)
            position += 1
        for tier in looking:
            for consumer in tier:
                self._cursors[consumer].advance(window, position)
        return position

    def _first_to_want(self, tiers: list[Tier], headers: dict[str, str]) -> Consumer | None:
        for tier in tiers:
            for consumer in tier:
                if not (selector := consumer.subscription.selector) or selector(headers):
                    return consumer
                self.missed_last.add(consumer)
        return None

    def _give(
        self, consumer: Consumer, window: Window, position: int, choice: _Choice, *, takes_turns: bool
    ) -> bool:
        """Returns False if it is another node's turn, and the consumer has stopped looking instead."""
        tier = next(tier for tier in choice.looking if consumer in tier)
        choice.share -= takes_turns and consumer not in self.missed_last
        is_withheld = takes_turns and consumer not in self.missed_last and choice.share < 0
        self.missed_last.discard(consumer)
        if is_withheld:
            choice.withheld = True
            self._behind.pop(consumer, None)
        else:
            head = envelope.unpack(window.heads[position - window.start])
            choice.picks.append(
                Pick(window, position, choice.takers.setdefault(consumer, len(choice.takers)))
            )
            choice.counts[consumer] += 1
            choice.sizes[consumer] += head.header_size + head.body_size
        if (
            is_withheld
            or choice.counts[consumer] >= consumer.credit
            or choice.sizes[consumer] >= consumer.subscription.room
        ):
            del tier[consumer]
            self._cursors[consumer].advance(window, position + (not is_withheld))
        else:
            tier.move_to_end(consumer)
        return not is_withheld


@lru_cache(maxsize=256)
def _reader_for(selectors: frozenset[str]) -> Callable[[bytes], dict[str, str]]:
    names = frozenset(name for text in selectors for name in headers_in(text))
    return envelope.header_reader(names) if names else lambda head: {}
