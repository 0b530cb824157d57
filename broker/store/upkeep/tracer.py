"""Gathers this node's events, adds what only the node knows, and writes them to the ring in batches.

Most events come from the commit script as news, so they are recorded only if their work was done. The rest
are for messages that Redis never stores: those of plain topics, and those that take the shortcut.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakValueDictionary

from broker.background import Job
from broker.model import envelope
from broker.model.destination import Destination
from broker.model.errors import ClientError
from broker.model.events import Event, What, Who
from broker.model.job import JOBS
from broker.model.job import Job as ScheduledJob
from broker.store.cluster.slots import Slots
from broker.store.keys import queue_of
from broker.store.ops.pending import PendingList
from broker.store.queries.trace_ring import TraceRing, line_for
from broker.store.records import Traced, TracedRun
from broker.store.tracing import Mode

_WRITE_DELAY = 0.25  # seconds
_MOST_UNWRITTEN = 16 * 2**20  # bytes
_MOST_SENDERS = 50_000  # So many messages may be on their way to Redis with their senders remembered.
_PREVIEW_SIZE = 4096
_FOR_JOBS = frozenset({What.SENT, What.FIRED, What.REPLACED, What.CANCELLED, What.DROPPED})
# A run from Lua has one detail, whose name goes by the kind of event.
_DETAILS = {
    **dict.fromkeys((What.SENT, What.COPIED, What.NACKED, What.TIMED_OUT, What.FIRED), "due"),
    **dict.fromkeys((What.DEAD_LETTERED, What.EXPIRED, What.DROPPED), "reason"),
}


class Tracer:
    """Turns news into events, and gives them to the ring and to any `listeners`."""

    def __init__(self, slots: Slots, ring: TraceRing) -> None:
        self.modes = slots.state.tracing
        self.listeners: list[Callable[[Event], None]] = []
        self._health = slots.state.health
        self._ring = ring
        self._senders: dict[bytes, Who] = {}  # These are by message id, with the newest last.
        self._holders = WeakValueDictionary[str, PendingList]()
        self._unwritten: list[bytes] = []
        self._unwritten_size = 0
        self._writing = Job(slots.spawn, self._write)

    # What the node knows

    def note_sender(self, who: Who, ids: Iterable[bytes]) -> None:
        """Remembers who has sent some messages, until Redis says that they are stored."""
        if len(self._senders) > _MOST_SENDERS:
            self._senders = dict(itertools.islice(self._senders.items(), _MOST_SENDERS // 2, None))
        self._senders.update(zip(ids, itertools.repeat(who)))

    def note_holder(self, pending: PendingList) -> None:
        self._holders[pending.holder] = pending

    def is_watched(self, destination: Destination) -> bool:
        return self.modes[destination] is Mode.PREVIEWS

    # Events

    def note(
        self, destination: Destination, items: list[bytes], *events: tuple[What, dict[str, Any]]
    ) -> None:
        """Records what has happened in this node alone to some messages of a traced destination."""
        preview = _PREVIEW_SIZE if self.is_watched(destination) else 0
        heads, now = [envelope.head_of(item, preview) for item in items], time.time_ns() // 1000
        for what, details in events:
            self._record(Event(now, what, destination, details, heads))
        self._spend(destination, len(heads) * len(events), now)

    def note_passed(self, queue: Destination, items: list[bytes], who: Who | None) -> None:
        """Records the whole lives of messages that have gone straight to a consumer."""
        self.note(queue, items, (What.SENT, {}), (What.DELIVERED, {"who": who}), (What.ACKNOWLEDGED, {}))

    def hear(self, news: Traced) -> None:
        """Records the events of a batch."""
        counts: dict[Destination, int] = {}
        for run in map(TracedRun._make, news.runs):
            if not (queue := queue_of(run.tag)):
                continue
            counts[queue] = counts.get(queue, 0) + len(run.heads)
            what = What(run.what.decode())
            event = Event(news.time, what, queue, self._details_of(what, run.detail), run.heads)
            for each in _for_destinations(event) if queue == JOBS else [event]:
                self._record(each)
        for queue, count in counts.items():
            self._spend(queue, count, news.time)

    def _details_of(self, what: What, detail: bytes | int | None) -> dict[str, object]:
        if not isinstance(detail, bytes):
            return {} if detail is None else {_DETAILS[what]: detail}
        if what is What.DELIVERED:
            pending = self._holders.get(detail.decode())
            return {"who": pending.who} if pending is not None and pending.who else {}
        if what is What.MOVED:
            return {"to": target.path} if (target := queue_of(detail)) else {}
        return {_DETAILS[what]: envelope.unescaped(detail)}

    def _spend(self, destination: Destination, count: int, now: int) -> None:
        if pause := self.modes.spend(destination, count):
            until = now // 1000 + round(1000 * pause.seconds)
            self._record(Event(now, What.UNRECORDED, pause.destination, {"until": until}, []))

    def _record(self, event: Event) -> None:
        if event.what is not What.SENT:
            self._pass_on(event)
            return
        for who, heads in itertools.groupby(event.heads, lambda head: self._senders.get(head[envelope.ID])):
            self._pass_on(
                event._replace(details=event.details | ({"who": who} if who else {}), heads=[*heads])
            )

    def _pass_on(self, event: Event) -> None:
        for listener in self.listeners:
            listener(event)
        if self.modes.is_kept(event.destination) and self._unwritten_size < _MOST_UNWRITTEN:
            if not self._unwritten:
                self._writing.run_within(_WRITE_DELAY)
            self._unwritten.append(line := line_for(event))
            self._unwritten_size += len(line)

    # Writing

    async def flush(self) -> None:
        """Returns once every event so far is in the ring, or has been given up."""
        await self._writing.run_soon().wait()

    async def _write(self) -> None:
        lines, self._unwritten, self._unwritten_size = self._unwritten, [], 0
        if lines and not self._health.no_room:
            with contextlib.suppress(ClientError):  # No message's work waits for its trace, or fails with it.
                await self._ring.add(lines)


def _for_destinations(event: Event) -> list[Event]:
    """Retells an event of the scheduler's queue as events of its jobs' destinations, with their own keys."""
    if event.what not in _FOR_JOBS:
        return []
    events: list[Event] = []
    for stored in map(envelope.unpack, event.heads):
        if stored.is_sound() and not stored.is_stub and (job := ScheduledJob.of(stored)):
            heads = [envelope.pack(job.unwrap(stored), stored.id, stored.enqueued)]
            details = event.details | {"job": True}
            traced = (each for each in job.destinations if not each.kind.is_temporary)
            events += (event._replace(destination=each, details=details, heads=heads) for each in traced)
    return events
