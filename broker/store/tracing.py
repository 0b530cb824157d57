"""Decides for which destinations events are recorded just now, so that a flood costs next to nothing.

Under `trace = "sampled"` each destination has a ration of events, and so has the node. A destination that
overdraws either is *paused*, for longer each time while the flood lasts. A flood that is spread over very
many destinations pauses them all together. An operator may also *watch* some destinations, whose arrivals
then come with the start of their bodies.
"""

import asyncio
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from broker.background import now
from broker.config import Policies
from broker.model.destination import Destination, Kind
from broker.model.errors import Conflict
from broker.model.events import EVERYWHERE
from broker.model.job import JOBS
from broker.model.pattern import Pattern

WATCH_TIME = 5  # A watch lasts for so many seconds unless it is renewed.

# A ration is counted in events. The first of a batch takes as long to deal with as this many more.
_FIRST_EVENT_COST = 5
_RATE, _BURST = 2000, 3000  # for a destination: a second, and at once
_NODE_RATE, _NODE_BURST = 5000, 6000
_WATCHED_SHARE = 0.2  # An event of a watched destination counts as only this much.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2, 16  # seconds
_MOST_PAUSED_SINGLY = 500  # Past this many paused destinations, the node pauses every sampled one.
_MOST_WATCHES = 100
_MOST_REMEMBERED = 20_000
_TRACED_KINDS = frozenset({Kind.QUEUE, Kind.TOPIC, Kind.STREAM, Kind.EXCHANGE, Kind.DURABLE, Kind.GROUP})


class Mode(IntEnum):
    """Says what is noted of a destination's messages. Lua knows it as `queue.traced`."""

    OFF = 0
    HEADS = 1
    PREVIEWS = 2


class Pause(NamedTuple):
    """A time from now in which nothing is recorded of a destination, which may be EVERYWHERE."""

    destination: Destination
    seconds: float


@dataclass(slots=True)
class _Ration:
    """Gives so many events a second, and `burst` at once."""

    rate: float
    burst: float
    repaid_at: float = 0  # All that has been spent will have been earned again by this time.
    pause: float = 0  # Its last pause was so long, and ended at `resumed_at`.
    resumed_at: float = 0

    def spend(self, cost: float, time: float) -> bool:
        """Returns whether that was within the ration."""
        self.repaid_at = max(self.repaid_at, time) + cost / self.rate
        return (self.repaid_at - time) * self.rate <= self.burst

    def begin_pause(self, time: float, longest: float) -> float:
        """Returns how long to pause. A third of the burst is left for afterwards."""
        is_same_flood = time - self.resumed_at < _SHORTEST_PAUSE
        self.pause = min(2 * self.pause if is_same_flood else _SHORTEST_PAUSE, longest)
        self.resumed_at = time + self.pause
        self.repaid_at = self.resumed_at + 2 / 3 * self.burst / self.rate
        return self.pause


class Tracing(dict[Destination, Mode]):
    """Maps each destination to its mode, which is worked out when it is first asked for."""

    def __init__(self, policies: Policies) -> None:
        self.wants_everything = False  # While a listener sets this, "sampled" counts as "all".
        self._policies = policies
        self._rations: dict[Destination, _Ration] = {}
        self._node_ration = _Ration(_NODE_RATE, _NODE_BURST)
        self._paused: set[Destination] = set()
        self._watches: dict[Destination, tuple[Pattern, asyncio.TimerHandle]] = {}

    def __missing__(self, destination: Destination) -> Mode:
        if len(self) >= _MOST_REMEMBERED:
            self.clear()
        mode = self[destination] = self._mode_for(destination)
        return mode

    def _mode_for(self, destination: Destination) -> Mode:
        if destination in self._paused or not (self.can_trace(destination) or destination == JOBS):
            return Mode.OFF
        # A flood elsewhere does not pause a destination that is watched by its own name.
        if EVERYWHERE in self._paused and not (destination in self._watches or self._is_exempt(destination)):
            return Mode.OFF
        if any(pattern.matches(destination) for pattern, _ in self._watches.values()):
            return Mode.PREVIEWS
        return Mode.HEADS if self.is_kept(destination) else Mode.OFF

    @staticmethod
    def can_trace(destination: Destination) -> bool:
        """Whether it is a user's destination. A temporary one is not traced, since its name is secret."""
        return destination.kind in _TRACED_KINDS

    def is_kept(self, destination: Destination) -> bool:
        """Whether the destination's events go to the ring."""
        return destination == EVERYWHERE or self._policies.of(destination).trace != "off"

    def _is_exempt(self, destination: Destination) -> bool:
        """Whether its policy has every event recorded, however many there are."""
        return destination != EVERYWHERE and self._policies.of(destination).trace == "all"

    def review(self) -> None:
        """Forgets what was concluded from the policies, since they may have changed."""
        self._paused = {each for each in self._paused if not self._is_exempt(each)}
        self.clear()

    def spend(self, destination: Destination, count: int) -> Pause | None:
        """Charges a destination for a batch's events. Returns the pause that this begins, if any."""
        if self.wants_everything or self._is_exempt(destination) or self[destination] is Mode.OFF:
            return None
        time, is_watched = now(), self[destination] is Mode.PREVIEWS
        if destination not in self._rations:
            if len(self._rations) >= _MOST_REMEMBERED:
                self._rations.clear()
            self._rations[destination] = _Ration(_RATE, _BURST)
        ration = self._rations[destination]
        cost = count + _FIRST_EVENT_COST
        is_within_own = ration.spend(cost * (_WATCHED_SHARE if is_watched else 1), time)
        is_within_node = destination in self._watches or self._node_ration.spend(cost, time)
        if is_within_own and is_within_node:
            return None
        if is_within_own and len(self._paused) >= _MOST_PAUSED_SINGLY:
            return self._pause(EVERYWHERE, self._node_ration.begin_pause(time, _LONGEST_PAUSE))
        return self._pause(
            destination, ration.begin_pause(time, _SHORTEST_PAUSE if is_watched else _LONGEST_PAUSE)
        )

    def _pause(self, destination: Destination, seconds: float) -> Pause:
        self._paused.add(destination)
        self._forget_mode(destination)
        asyncio.get_running_loop().call_later(seconds, self._resume, destination)
        return Pause(destination, seconds)

    def _resume(self, destination: Destination) -> None:
        self._paused.discard(destination)
        self._forget_mode(destination)

    def _forget_mode(self, destination: Destination) -> None:
        if destination == EVERYWHERE:
            self.clear()
        else:
            self.pop(destination, None)

    def watch(self, pattern: Pattern) -> None:
        """Has the destinations that match watched for the next few seconds."""
        name = pattern.destination
        if name in self._watches:
            self._watches[name][1].cancel()
        elif len(self._watches) >= _MOST_WATCHES:
            raise Conflict(f"{_MOST_WATCHES} destinations are being watched already")
        else:
            self.clear()
        self._watches[name] = pattern, asyncio.get_running_loop().call_later(WATCH_TIME, self._unwatch, name)

    def _unwatch(self, name: Destination) -> None:
        del self._watches[name]
        self.clear()

    def paused_among(self, pattern: Pattern) -> bool:
        """Whether a watch of this pattern is missing arrivals just now."""
        is_all_paused = EVERYWHERE in self._paused and not pattern.is_literal
        return is_all_paused or any(map(pattern.matches, self._paused))
