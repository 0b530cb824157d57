"""Samples the figures of every destination, and keeps them in Redis as the *trend*.

Every node runs this, and the one that is the sampler takes a sample in each interval of the finest
resolution. The others only refresh their copy of the backlogs, and take over when its lease ends. Traffic is
the difference between two readings, which only the sampler remembers, so a new sampler's first sample has
depths and no traffic.

Besides the intervals (intervals.py), the trend's hash has `backlogs` (backlogs.py), and `size`, which is the
most bytes that an interval was allowed when it was written.
"""

import asyncio
import contextlib
import heapq
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic

from broker.admin.operations import backlogs, intervals
from broker.admin.operations.backlogs import Backlog, Change
from broker.admin.operations.intervals import BROKER, FINEST, MOST_ROWS, RESOLUTIONS, Interval, Row
from broker.admin.operations.names import address_of
from broker.background import Job, Outage, Retries
from broker.delivery.broker import Broker
from broker.model.destination import Destination, Kind, group_of
from broker.model.errors import ClientError
from broker.model.message import now_ms
from broker.store import Reading

_LOOK_EVERY = 2.0  # seconds
_AT_ONCE = 125  # So many destinations are read in one slice.
# Once a sample has taken so many seconds, it rests after each slice for so many times as long as that took.
_UNHURRIED_AFTER, _REST_PER_WORK, _LONGEST_REST = 0.1, 9, 2
_LEAST_BACKLOGS_SIZE = 2048  # bytes

# This has streams' lengths and groups' lags, which count as ready. A stream whose shard is silent has None.
Unread = dict[Destination, int | None]


def row_name(destination: Destination, topics: Sequence[Destination] = ()) -> str:
    """Returns the name of a destination's rows.

    That of a durable subscription has its topics, which say who may see the row even after it is deleted.
    """
    return "\n".join([destination.path, *sorted(topic.path for topic in topics)])


def _row(depths: Reading, enqueued: int, acked: int, seconds: float) -> Row:
    age = max(0, now_ms() - depths.oldest) // 1000 if depths.oldest else 0
    # A whole number is shorter to store, and precise enough for all but a slow rate.
    rates = (count / seconds if count else 0 for count in (enqueued, acked))
    peaks = [round(rate, 2) if rate < 100 else round(rate) for rate in rates]
    return Row._make((*depths[:3], age, *peaks, enqueued, acked, round(1000 * seconds)))


@dataclass(slots=True)
class _Sample:
    """One look at every destination, which is built up a slice at a time."""

    time: int  # ms since 1970, by Redis's clock
    began: float = field(default_factory=lambda: monotonic())
    # These two are by path, since many thousands of new Destinations would keep the garbage collector busy.
    readings: dict[str, Reading] = field(default_factory=dict)
    # This has when each destination was read, by the monotonic clock, and its backlog then.
    marks: dict[str, tuple[float, int]] = field(default_factory=dict)
    backlogs: dict[str, Backlog] = field(default_factory=dict)
    total: Row = field(default_factory=Row)  # This is the sum over all queues.
    busiest: list[tuple[float, str, Row]] = field(default_factory=list)  # This is a heap of the rows.
    is_complete: bool = True

    def keep(self, name: str, row: Row) -> None:
        if len(self.busiest) < MOST_ROWS:
            heapq.heappush(self.busiest, (row.weight, name, row))
        else:
            heapq.heappushpop(self.busiest, (row.weight, name, row))
            self.is_complete = False


def _traffic(reading: Reading, last: _Sample, queue: Destination) -> tuple[int, int]:
    """Returns how many messages a queue has been sent, and has had acknowledged, since the last sample."""
    earlier = last.readings.get(queue.path)
    if earlier and earlier.created == reading.created:
        # The counters fall if Redis has gone back to older data.
        return max(0, reading.enqueued - earlier.enqueued), max(0, reading.acked - earlier.acked)
    # The counters of a new queue began at 0. An old one that the last sample missed has an unknown past.
    is_new = reading.created >= last.time - FINEST.step
    return (reading.enqueued, reading.acked) if is_new else (0, 0)


def _merged(stored: bytes, sample: Interval, size: int) -> bytes:
    interval = Interval.unpack(stored)
    is_current = interval and interval.start == sample.start
    return (interval.followed_by(sample) if interval and is_current else sample).packed(size)


class Sampler:
    """Takes the samples whenever this node is the sampler, and tells the sampler of this node's topics."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._log = broker.store.trend_log
        outage = Outage("the trend is not being kept", "the trend is being kept again")
        retries = Retries((ClientError, TimeoutError), _LOOK_EVERY, outage=outage)
        self._looking = Job(broker.store.spawn, self._look, retries, period=_LOOK_EVERY)
        self._version = -1  # The trend had this version when the node last read or wrote it.
        self._last: _Sample | None = None  # This node took it, and no other has written since.
        self._told: dict[str, int] = {}  # The sampler has been told of so many messages to each topic.
        broker.store.peers.answerers["topic_traffic"] = self._tell_topic_traffic

    async def start(self) -> None:
        """Settles who the sampler is, so that the trend's key is there once a node is ready."""
        with contextlib.suppress(ClientError):
            if (turn := await self._log.turn()).is_mine:
                await self._log.write(turn.version, {})
        self._looking.run_soon()

    async def _look(self) -> None:
        if self._broker.store.outage is not None:  # The store has reported that.
            return
        turn = await self._log.turn()
        if turn.version != self._version:
            (self._log.backlogs,) = await self._log.read(["backlogs"])
            self._version, self._last = turn.version, None
        if not turn.is_mine:
            return
        time = await self._log.now()
        if self._last and FINEST.start_of(time) == FINEST.start_of(self._last.time):
            return
        # A new sampler says so first, so that no other node does the same work meanwhile.
        if self._last or await self._write({}):
            await self._store(await self._take(time))

    async def _write(self, values: dict[str, bytes]) -> bool:
        if is_written := await self._log.write(self._version, values):
            self._version += 1
        return is_written

    # Taking a sample

    async def _take(self, time: int) -> _Sample:
        sample, last = _Sample(time), self._last
        remembered = last.backlogs if last else backlogs.unpack(self._log.backlogs)
        resumed = sample.began
        async for queues, unread in self._slices():
            readings = await self._broker.store.readings.take(queues, last.readings if last else {})
            rows = []
            for queue in queues:
                entries = unread.get(queue, 0)
                reading = None if entries is None else readings.get(queue)
                backlog = remembered.get(address_of(queue)) if remembered else None
                row = self._note(sample, queue, reading, entries or 0, backlog)
                if row and queue.kind is Kind.QUEUE:
                    # Dead letters wait for an operator, so their age would hide that of the other queues.
                    is_dead = row.oldest_age and self._broker.policies.of(queue).retry.dead_letters is None
                    rows.append(row._replace(oldest_age=0) if is_dead else row)
            sample.total = intervals.sum_of([sample.total, *rows], 0)
            if monotonic() > sample.began + _UNHURRIED_AFTER:
                await asyncio.sleep(min(_LONGEST_REST, _REST_PER_WORK * (monotonic() - resumed)))
            resumed = monotonic()
        await self._note_topics(sample)
        return sample

    async def _slices(self) -> AsyncIterator[tuple[list[Destination], Unread]]:
        """Yields every queue, durable subscription, stream and group, in slices."""
        catalogue = self._broker.store.catalogue
        async for queues in catalogue.queues():
            yield queues, {}
        durables = [*self._broker.bindings.of_kind(Kind.DURABLE)]
        for start in range(0, len(durables), _AT_ONCE):
            yield durables[start : start + _AT_ONCE], {}
        async for streams in catalogue.queues(kind=Kind.STREAM):
            unread: Unread = {}
            for stream in streams:
                unread |= await self._entries_of(stream)
            together = [*unread]
            for start in range(0, len(together), _AT_ONCE):
                yield together[start : start + _AT_ONCE], unread

    async def _entries_of(self, stream: Destination) -> Unread:
        if not self._broker.store.is_on_slow_shard(stream):
            with contextlib.suppress(ClientError):
                length, lags = await self._broker.store.catalogue.stream(stream)
                groups = {
                    group_of(stream, name): length if lag is None else lag for name, lag in lags.items()
                }
                return {stream: length, **groups}
        return {stream: None}

    def _note(
        self,
        sample: _Sample,
        queue: Destination,
        reading: Reading | None,
        unread: int,
        backlog: Backlog | None,
    ) -> Row | None:
        """Enters one destination in the sample. Returns what it adds to a sum, or None if it is idle."""
        last, now, path = self._last, monotonic(), queue.path
        if not reading:  # Its shard does not answer, so what was known of it is carried forward.
            sample.is_complete = False
            if backlog:
                sample.backlogs[address_of(queue)] = backlog
            if not (last and path in last.readings):
                return None
            sample.readings[path], sample.marks[path] = last.readings[path], last.marks[path]
            return _row(last.readings[path], 0, 0, 0)

        ready = reading.ready + unread
        sample.readings[path], sample.marks[path] = reading, (now, ready + reading.pending)
        enqueued, acked = _traffic(reading, last, queue) if last else (0, 0)
        if not (ready or reading.pending or reading.delayed or enqueued or acked):
            return None
        then, before = last.marks.get(path, (last.began, 0)) if last else (now, 0)
        if last and queue.kind is not Kind.STREAM:
            figures = ready, reading.pending, reading.consumers, enqueued, acked
            backlog = (backlog or Backlog()).after(Change(sample.time, now - then, before, *figures))
        if backlog:
            sample.backlogs[address_of(queue)] = backlog
        row = _row(reading, enqueued, acked, now - then)._replace(ready=ready)
        topics = self._broker.bindings.topics_of(queue) if queue.kind is Kind.DURABLE else ()
        sample.keep(row_name(queue, topics), row)
        return row

    async def _note_topics(self, sample: _Sample) -> None:
        published = Counter[str]()
        for answer in await self._broker.store.peers.ask_all("topic_traffic"):
            published.update(answer)
        if not self._last:
            return
        sample.is_complete &= len(published) <= MOST_ROWS
        for name, count in published.most_common(MOST_ROWS):
            row = _row(Reading(), count, 0, sample.began - self._last.began)
            sample.keep(row_name(Destination(Kind.TOPIC, name)), row)

    async def _tell_topic_traffic(self) -> dict[str, int]:
        """Returns how many messages this node has taken for each topic since it was last asked."""
        told = self._told
        self._told = {name: counts[0] for name, counts in self._broker.topics.traffic.items()}
        return {
            # A node forgets the topic that it has used least lately, whose count then begins again.
            name: count - before if count > before else count
            for name, count in self._told.items()
            if count and count != (before := told.get(name, 0))
        }

    # Storing it

    async def _store(self, sample: _Sample) -> None:
        seconds, total = sample.began - self._last.began if self._last else 0, sample.total
        rows = {name: row for _, name, row in sample.busiest}
        depths = Reading(total.ready, total.pending, total.delayed)
        rows[BROKER] = _row(depths, total.enqueued, total.acked, seconds)._replace(
            oldest_age=total.oldest_age
        )
        interval = Interval(sample.time, rows[BROKER].ms, rows, sample.is_complete)

        size = intervals.size_for(await self._log.memory_limit())
        starts = {each.field(sample.time): each.start_of(sample.time) for each in RESOLUTIONS}
        size_before, *stored = await self._log.read(["size", *starts])

        def pack() -> dict[str, bytes]:
            values = {
                name: _merged(packed, replace(interval, start=start), size)
                for (name, start), packed in zip(starts.items(), stored, strict=True)
            }
            room = max(_LEAST_BACKLOGS_SIZE, intervals.BACKLOGS_WORTH * size)
            return values | {"backlogs": backlogs.pack(sample.backlogs, room), "size": b"%d" % size}

        if size_before.isdigit() and int(size_before) > size:
            await self._shrink(size)
        if await self._write(values := await asyncio.to_thread(pack)):
            self._last, self._log.backlogs = sample, values["backlogs"]

    async def _shrink(self, size: int) -> None:
        """Cuts every stored interval down to `size`, since Redis now has less memory than it had."""

        def cut(stored: dict[str, bytes]) -> dict[str, bytes]:
            large = {name: Interval.unpack(packed) for name, packed in stored.items() if len(packed) > size}
            return {name: interval.packed(size) if interval else b"" for name, interval in large.items()}

        names = [each.field(place * each.step) for each in RESOLUTIONS for place in range(each.length)]
        for start in range(0, len(names), intervals.READ_AT_ONCE):
            some = names[start : start + intervals.READ_AT_ONCE]
            stored = dict(zip(some, await self._log.read(some), strict=True))
            if values := await asyncio.to_thread(cut, stored):
                await self._write(values)
