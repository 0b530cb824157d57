"""Implements the operations that read the trend. A user sees that of the destinations which it may watch."""

import asyncio
import functools
import heapq
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from broker.admin.operations import intervals
from broker.admin.operations.intervals import BROKER, COARSEST, RESOLUTIONS, Interval, Resolution, Row
from broker.admin.operations.listings import Listings
from broker.admin.operations.names import address_of, stored_at
from broker.model.destination import Destination, Kind, stream_and_group
from broker.model.errors import ClientError, Forbidden, quoted
from broker.model.units import past_time, zone_named


@dataclass(frozen=True, slots=True)
class Point:
    """The figures of one interval. The depths and the age are the greatest that any sample in it saw."""

    time: int  # The interval began at this time, in ms since 1970.
    ready: int
    pending: int
    delayed: int
    oldest_age: int  # seconds since the next ready message was sent, or 0
    enqueued: int
    acked: int
    # Those two counts are for so long a time. It is 0 for a node's first sample, which knows no rates.
    seconds: float
    enqueue_rate: float | None  # These two are averages, in messages a second.
    ack_rate: float | None
    peak_enqueue_rate: float | None  # These two are the greatest between any two samples.
    peak_ack_rate: float | None

    @staticmethod
    def of(time: int, row: Row) -> "Point":
        seconds = row.ms / 1000

        def known(rate: float) -> float | None:
            return round(rate, 2) if seconds else None

        return Point(
            time=time,
            ready=row.ready,
            pending=row.pending,
            delayed=row.delayed,
            oldest_age=row.oldest_age,
            enqueued=row.enqueued,
            acked=row.acked,
            seconds=seconds,
            enqueue_rate=known(row.enqueued / (seconds or 1)),
            ack_rate=known(row.acked / (seconds or 1)),
            peak_enqueue_rate=known(row.peak_enqueue_rate),
            peak_ack_rate=known(row.peak_ack_rate),
        )


@dataclass(slots=True)
class Trend:
    """How the figures of a destination, or the sums of the queues' figures, have changed over time."""

    address: str  # It is empty for the sums.
    since: int  # Both times are in ms since 1970, by Redis's clock.
    until: int
    step: int  # Each interval is so many seconds long.
    points: list[Point] = field(default_factory=list)  # An interval in which no sample was taken has none.
    # Some samples lacked it, since busier destinations took all the room or its shard did not answer.
    is_partial: bool = False


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of the past, in ms since 1970, and the finest resolution that reaches back to its start."""

    since: int
    until: int
    resolution: Resolution

    def trend(self, address: str) -> Trend:
        return Trend(address, self.since, self.until, self.resolution.step // 1000)


async def span_of(listings: Listings, since: str, until: str, zone: str) -> Span:
    """Reads the times that a user has given. By default the span is the last hour."""
    now = await listings.broker.store.trend_log.now()
    first, last = (
        past_time(text, 1000 * now, zone_named(zone)) // 1000 for text in (since or "1h", until or "0s")
    )
    if first > last:
        raise ClientError("since is later than until")
    resolution = next((each for each in RESOLUTIONS if each.reaches(now - first)), COARSEST)
    return Span(min(last, max(first, now - COARSEST.step * (COARSEST.length - 1))), last, resolution)


async def _intervals(listings: Listings, span: Span, prefix: str | None) -> AsyncIterator[Interval]:
    """Yields the span's stored intervals, oldest first, with the rows whose names begin with `prefix`."""
    resolution, log = span.resolution, listings.broker.store.trend_log
    starts = range(resolution.start_of(span.since), span.until + 1, resolution.step)
    for first in range(0, len(starts), intervals.READ_AT_ONCE):
        some = starts[first : first + intervals.READ_AT_ONCE]
        for start, packed in zip(some, await log.read([*map(resolution.field, some)]), strict=True):
            if (interval := Interval.unpack(packed, prefix)) and interval.start == start:
                yield interval
                await asyncio.sleep(0)


def _watched_by(listings: Listings) -> Callable[[str], Destination | None]:
    """Returns a function that gives the destination of a row's name, if the user may see the row."""

    @functools.cache
    def watched(name: str) -> Destination | None:
        if name == BROKER:
            return None
        sources = [destination := Destination.at(name)]
        if destination.kind is Kind.DURABLE:
            destination, *sources = map(Destination.at, name.split("\n"))
        elif destination.kind is Kind.GROUP:
            sources = [stream_and_group(destination)[0]]
        permissions = listings.permissions
        may_see = permissions.monitor or (sources and all(map(permissions.may_watch, sources)))
        return destination if may_see else None

    return watched


def _add_point(trend: Trend, interval: Interval, rows: list[Row]) -> None:
    """Adds the point of one destination. If it has no row, it was idle or else was left out."""
    if rows:
        trend.points.append(Point.of(interval.start, functools.reduce(Row.followed_by, rows)))
    elif interval.is_complete:
        trend.points.append(Point.of(interval.start, Row(ms=interval.ms)))
    else:
        trend.is_partial = True


async def of_broker(listings: Listings, span: Span) -> Trend:
    """Returns the sums over the queues that the user may watch."""
    trend = span.trend("")
    if listings.permissions.monitor:
        async for interval in _intervals(listings, span, BROKER):
            _add_point(trend, interval, [*interval.rows.values()])
        return trend
    watched = _watched_by(listings)
    async for interval in _intervals(listings, span, f"{Kind.QUEUE}/"):
        rows = [row for name, row in interval.rows.items() if watched(name)]
        trend.points.append(Point.of(interval.start, intervals.sum_of(rows, interval.ms)))
        trend.is_partial |= not interval.is_complete
    return trend


async def of_destination(listings: Listings, address: str, span: Span) -> Trend:
    """Returns the trend of a destination of any kind, which need not exist any more."""
    destination = stored_at(address)
    if address.startswith("/topic/"):
        destination = Destination(Kind.TOPIC, stored_at(f"/queue/{address.removeprefix('/topic/')}").name)
    await _check_watch(listings, destination)
    trend, watched = span.trend(address_of(destination)), _watched_by(listings)
    async for interval in _intervals(listings, span, destination.path):
        _add_point(
            trend, interval, [row for name, row in interval.rows.items() if watched(name) == destination]
        )
    return trend


async def _check_watch(listings: Listings, destination: Destination) -> None:
    permissions = listings.permissions
    if permissions.monitor:
        return
    sources = [stream_and_group(destination)[0] if destination.kind is Kind.GROUP else destination]
    if destination.kind is Kind.DURABLE:
        sources = (await listings.bindings()).topics_of(destination)
    if not sources:
        raise Forbidden(
            f"only a monitor may see the trend of {quoted(str(destination))}, which does not exist"
        )
    for source in sources:
        permissions.check_read(source)


async def of_busiest(listings: Listings, span: Span, limit: int) -> list[Trend]:
    """Returns the trends of the destinations that were the deepest or busiest in the span, in that order."""
    watched, weights = _watched_by(listings), Counter[Destination]()
    async for interval in _intervals(listings, span, None):
        for name, row in interval.rows.items():
            if destination := watched(name):
                weights[destination] = max(weights[destination], round(row.weight))
    busiest = heapq.nlargest(limit, weights, weights.__getitem__)
    trends = {each: span.trend(address_of(each)) for each in busiest}
    async for interval in _intervals(listings, span, None):
        rows: dict[Destination | None, list[Row]] = {}
        for name, row in interval.rows.items():
            rows.setdefault(watched(name), []).append(row)
        for destination, trend in trends.items():
            _add_point(trend, interval, rows.get(destination, []))
    return [*trends.values()]
