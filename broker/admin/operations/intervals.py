"""Defines how the trend is stored: as intervals of time, with a row for each destination that was in use.

There is a ring of intervals at each of three resolutions, and each sample is merged into the current interval
of all three. An interval's place in its ring follows from its time, so a new one overwrites the one that has
become too old, and nothing is ever deleted. After a step of the clock, samples merge into the intervals of
the new time, and an interval that is not of the time for which it is read counts as missing.

A destination that is empty and has no traffic has no row. If the rows do not fit, the least busy are left
out and the interval is no longer *complete*, so that a missing row is then not taken for zeros.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import orjson
import zstandard

BROKER = ""  # This names the row that has the sums over all queues. It is never left out.
MOST_ROWS = 1000
READ_AT_ONCE = 32  # So many intervals are read from Redis with one command.
_LARGEST = 14 * 2**10  # bytes of one interval
_SHARE_OF_MEMORY = 1 / 64
BACKLOGS_WORTH = 8  # The record of backlogs may be as large as so many intervals.
# Redis adds about so many bytes to a field, and its allocator rounds a size up by as much as this factor.
_FIELD_OVERHEAD, _ROUNDING = 100, 1.25


class Resolution(NamedTuple):
    """A ring of intervals that are each `step` ms long."""

    step: int
    length: int

    def start_of(self, time: int) -> int:
        return time - time % self.step

    def field(self, start: int) -> str:
        """Returns the field of the trend's hash that has the interval which begins at this time."""
        return f"{self.step // 1000}:{start // self.step % self.length}"

    def reaches(self, age: int) -> bool:
        """Whether the ring always has the interval of so many ms ago."""
        return age <= self.step * (self.length - 1)


# They reach back for 15 minutes, 3 hours and 48 hours.
RESOLUTIONS = Resolution(10_000, 91), Resolution(60_000, 181), Resolution(600_000, 289)
FINEST, COARSEST = RESOLUTIONS[0], RESOLUTIONS[-1]


def size_for(memory_limit: int) -> int:
    """Returns how many bytes an interval may take in a Redis with this `maxmemory`, which may be 0."""
    if not memory_limit:
        return _LARGEST
    fields = sum(each.length for each in RESOLUTIONS) + BACKLOGS_WORTH
    size = (_SHARE_OF_MEMORY * memory_limit / fields - _FIELD_OVERHEAD) / _ROUNDING
    return max(0, min(_LARGEST, int(size)))


class Row(NamedTuple):
    """One destination's figures in one interval. The first six are the greatest that any sample saw."""

    ready: int = 0
    pending: int = 0
    delayed: int = 0
    oldest_age: int = 0  # seconds
    peak_enqueue_rate: float = 0  # Both rates are messages a second.
    peak_ack_rate: float = 0
    enqueued: int = 0
    acked: int = 0
    ms: int = 0  # The two counts are for so long a time.

    @property
    def weight(self) -> float:
        """Says how busy the destination was, which decides whether its row is kept."""
        traffic = (self.peak_enqueue_rate + self.peak_ack_rate) * FINEST.step / 1000
        return self.ready + self.pending + self.delayed + traffic

    def followed_by(self, later: "Row") -> "Row":
        """Returns the row for the times of both, which keeps the peaks and adds the counts."""
        counts = self.enqueued + later.enqueued, self.acked + later.acked, self.ms + later.ms
        return Row._make((*map(max, self[:6], later[:6]), *counts))


def sum_of(rows: Sequence[Row], ms: int) -> Row:
    """Returns the row for several destinations in one interval, which has the greatest of their ages."""
    total = Row._make(map(sum, zip(Row(), *rows, strict=True)))
    return total._replace(oldest_age=max((row.oldest_age for row in rows), default=0), ms=ms)


@dataclass(frozen=True, slots=True)
class Interval:
    """What the samples of one stretch of time saw. One sample is an interval too."""

    start: int  # ms since 1970
    ms: int = 0  # Traffic was counted for so long. It is 0 if there is only a sampler's first sample.
    rows: dict[str, Row] = field(default_factory=dict)
    is_complete: bool = True

    def _row_to_merge(self, name: str) -> Row:
        return self.rows.get(name) or Row(ms=self.ms if self.is_complete else 0)

    def followed_by(self, later: "Interval") -> "Interval":
        names = self.rows.keys() | later.rows.keys()
        rows = {name: self._row_to_merge(name).followed_by(later._row_to_merge(name)) for name in names}
        return Interval(self.start, self.ms + later.ms, rows, self.is_complete and later.is_complete)

    def packed(self, size: int) -> bytes:
        """Returns the interval in at most `size` bytes, or with only the broker's row if that takes more.

        It is compressed lines of JSON: a heading, and then each row behind its name, the busiest first.
        """
        ranked = sorted(self.rows.items(), key=lambda each: (each[0] != BROKER, -each[1].weight, each[0]))
        lines = [orjson.dumps([name, *row]) for name, row in ranked[: MOST_ROWS + 1]]
        while True:
            heading = orjson.dumps([self.start, self.ms, self.is_complete and len(lines) == len(ranked)])
            packed = zstandard.compress(b"\n".join([heading, *lines]))
            if len(packed) <= size or len(lines) <= 1:
                return packed
            del lines[max(1, int(0.95 * len(lines) * size / len(packed))) :]

    @staticmethod
    def unpack(packed: bytes, prefix: str | None = None) -> "Interval | None":
        """Reads an interval, or returns None if it is missing or damaged.

        With a `prefix`, it reads only the rows whose names begin so, which is much quicker.
        """
        try:
            heading, *lines = zstandard.decompress(packed).split(b"\n")
            if prefix is not None:
                beginning = orjson.dumps([prefix]).removesuffix(b"]" if prefix == BROKER else b'"]')
                lines = [line for line in lines if line.startswith(beginning)]
            start, ms, is_complete = orjson.loads(heading)
            rows = {name: Row._make(figures) for name, *figures in map(orjson.loads, lines)}
        except (zstandard.ZstdError, ValueError, TypeError):
            return None
        return Interval(start, ms, rows, is_complete)
