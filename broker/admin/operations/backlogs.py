"""Follows each queue's backlog from sample to sample, to find those that grow or that sit with consumers.

A *backlog* is a queue's ready and pending messages together. A *climb* begins when it rises above its level,
which is the climb's *base*, and ends when it is back there. Each time that it passes its highest so far, the
climb takes a *step*. It is *growing* once it has taken two steps in about a minute or more, for as long as
steps keep coming at their own pace. So a backlog that climbs in bursts stays flagged between them, and one
that drains between bursts never is.

Samples can miss the moment at which a queue is empty. So a climb also starts afresh if enough messages have
left between two samples that the backlog may have been at its base.

Durations are sums of the times between samples, so a step of the clock does not disturb them.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import orjson
import zstandard

LEAST = 100  # Fewer messages are never called a backlog, since so many come and go in any busy queue.
_LEAST_STEP, _FEWEST_STEPS = 50, 2
# These are in seconds. The first is a minute less the few seconds by which the times of samples vary.
_MINUTE, _LONGEST_REST = 55, 15 * 60
MOST_STORED = 2000


class Change(NamedTuple):
    """What has happened to a queue between two samples."""

    time: int  # This is when the later was taken, in ms since 1970.
    seconds: float
    before: int  # This is the backlog at the earlier sample.
    ready: int
    pending: int
    consumers: int
    enqueued: int
    acked: int

    @property
    def backlog(self) -> int:
        return self.ready + self.pending

    @property
    def left(self) -> int:
        """How many messages have left the backlog, whether they were acknowledged or not."""
        return max(self.acked, self.before + self.enqueued - self.backlog)


class Climb(NamedTuple):
    """A backlog that is above the level at which it was."""

    since: int  # ms since 1970
    base: int
    high: int  # This was the backlog at the last step.
    steps: int = 0
    lasted: float = 0  # So many seconds passed until the last step,
    rest: float = 0  # so many have passed since,
    longest_rest: float = 0  # and at most so many passed between two steps.

    @property
    def is_growing(self) -> bool:
        has_lasted = self.steps >= _FEWEST_STEPS and self.lasted >= _MINUTE
        return has_lasted and self.rest <= max(_MINUTE, 2 * self.longest_rest)


def _climb_after(climb: Climb | None, change: Change) -> Climb | None:
    base = climb.base if climb else max(change.before, LEAST - 1)
    if change.backlog <= base:
        return None
    if not climb:
        return Climb(change.time, base, change.backlog)
    if change.before - change.left <= base:
        # A fast queue that grows slowly comes here at first too, and its climb keeps its beginning.
        return Climb(climb.since if change.backlog > change.before else change.time, base, change.backlog)
    rest = round(climb.rest + change.seconds, 1)
    # A sample can miss the top of a burst by as many messages as have left since, so a step must be larger.
    if change.backlog >= climb.high + max(_LEAST_STEP, change.left / 2):
        lasted, longest = round(climb.lasted + rest, 1), max(climb.longest_rest, rest)
        return Climb(climb.since, base, change.backlog, climb.steps + 1, lasted, 0, longest)
    return climb._replace(rest=rest) if rest <= _LONGEST_REST else None


class Hoard(NamedTuple):
    """A backlog that is mostly with consumers, which have more than they can work off in a minute."""

    since: int  # ms since 1970
    lasted: float = 0  # seconds


def _is_mostly_prefetched(ready: int, pending: int, consumers: int) -> bool:
    # Each consumer may be at work on one message, so only the others are waiting.
    return pending - consumers >= LEAST and pending > ready


def _hoard_after(hoard: Hoard | None, change: Change) -> Hoard | None:
    is_slow = change.pending * change.seconds > change.left * _MINUTE
    if not (is_slow and _is_mostly_prefetched(change.ready, change.pending, change.consumers)):
        return None
    if not hoard:
        return Hoard(change.time)
    return hoard._replace(lasted=min(_MINUTE, round(hoard.lasted + change.seconds, 1)))


class Backlog(NamedTuple):
    """What is remembered of a queue whose backlog may need attention."""

    climb: Climb | None = None
    hoard: Hoard | None = None

    def after(self, change: Change) -> "Backlog | None":
        """Returns what to remember after another sample, or None if there is nothing."""
        backlog = Backlog(_climb_after(self.climb, change), _hoard_after(self.hoard, change))
        return backlog if any(backlog) else None

    @property
    def troubles(self) -> dict[str, int]:
        """Gives each reason for attention that the samples show, with the time since which it has held."""
        troubles = {}
        if self.climb and self.climb.is_growing:
            troubles["growing"] = self.climb.since
        if self.hoard and self.hoard.lasted >= _MINUTE:
            troubles["prefetched"] = self.hoard.since
        return troubles


def pack(backlogs: Mapping[str, Backlog], size: int) -> bytes:
    """Returns the backlogs, by address, in at most `size` bytes. Those with troubles are the last to go."""
    ranked = sorted(backlogs.items(), key=lambda each: not each[1].troubles)[:MOST_STORED]
    while len(packed := zstandard.compress(orjson.dumps(ranked, default=tuple))) > size and ranked:
        del ranked[int(0.95 * len(ranked) * size / len(packed)) :]
    return packed


@lru_cache(maxsize=1)
def unpack(packed: bytes) -> Mapping[str, Backlog]:
    """Undoes `pack`. A record that is missing or damaged has no backlogs."""
    try:
        return {
            address: Backlog(climb and Climb._make(climb), hoard and Hoard._make(hoard))
            for address, (climb, hoard) in orjson.loads(zstandard.decompress(packed))
        }
    except (zstandard.ZstdError, ValueError, TypeError):
        return {}


def troubles_of(packed: bytes, address: str, ready: int, pending: int, consumers: int) -> dict[str, int]:
    """Returns what the stored backlogs say of a queue, less what has been mended since the last sample."""
    if ready + pending < LEAST:
        return {}
    troubles = unpack(packed).get(address, Backlog()).troubles
    if not _is_mostly_prefetched(ready, pending, consumers):
        troubles.pop("prefetched", None)
    return troubles
