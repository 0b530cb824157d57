"""Keeps the latest events of all nodes in Redis, within a bounded size, and searches them.

The ring is a list of *chunks* at home, each of which one node has written at once. A chunk has a line of JSON
for each event: its time, kind, destination and details, and then its messages. A message is its id, or if the
event could be the first that is known of it, a list of its id and the other *names* that it can be found by.
Where dead letters arrive or leave, the details have their `origins`, which decide whose share they are in.
At a durable subscription they have the messages' `topics`, since its name may pass to another user.
There is no index, since a search of the whole ring takes a fraction of a second.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any, NamedTuple

import orjson

from broker.model import envelope
from broker.model.destination import Destination, Kind
from broker.model.events import ARRIVALS, ENDINGS, Event, What
from broker.model.job import JOB_ID_HEADER
from broker.model.message import REPLACE_HEADER, Flag
from broker.store.cluster.slots import Slots
from broker.store.ops.calls import Call, Key
from broker.store.records import TraceSlice
from frames import FrameError

NAMES = "correlation-id", REPLACE_HEADER, "dedupe-id", JOB_ID_HEADER
LONGEST_NAME = 200  # A longer one is cut to so many characters.

_CHUNK_SIZE = 2**17
_WITH_NAMES = (ARRIVALS | ENDINGS) - {What.ACKNOWLEDGED}
_WITH_ORIGINS = _WITH_NAMES - {What.SENT, What.COPIED}
_ORIGIN_HEADERS = frozenset({"original-destination", "original-queue"})
_read_names = envelope.header_reader(frozenset(NAMES))
_read_destination = envelope.header_reader(frozenset({"destination"}))
_read_origin = envelope.header_reader(_ORIGIN_HEADERS)


class Entry(NamedTuple):
    """An event as the ring has it."""

    time: int  # µs since 1970
    what: What
    destination: Destination
    details: dict[str, Any]
    messages: dict[str, dict[str, str]]  # Each id has its message's names, by header, if they were recorded.


def _with_names(head: bytes) -> str | list[str]:
    message_id = head[envelope.ID].decode(errors="replace")
    try:
        headers = _read_names(envelope.head_of(head))
    except FrameError:  # Another program has written the envelope.
        return message_id
    names = [headers.get(name, "")[:LONGEST_NAME] for name in NAMES] if headers else ()
    return [message_id, *names] if any(names) else message_id


def _origins(heads: list[bytes]) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields the id of each dead letter among some messages, with the headers that name its origin."""
    for head in heads:
        if head[envelope.FLAGS_AT] & Flag.DEAD:
            with contextlib.suppress(FrameError):
                yield head[envelope.ID].decode(errors="replace"), _read_origin(envelope.head_of(head))


def _topics(heads: list[bytes]) -> list[str]:
    """Returns where some messages were sent, as clients spell it."""
    topics = set[str]()
    for head in heads:
        with contextlib.suppress(FrameError, KeyError):
            topics.add(_read_destination(envelope.head_of(head))["destination"])
    return sorted(topics)


def line_for(event: Event) -> bytes:
    details = event.details
    if event.what in _WITH_ORIGINS and (origins := [*_origins(event.heads)]):
        details = details | {"origins": origins}
    if event.destination.kind is Kind.DURABLE:
        details = details | {"topics": _topics(event.heads)}
    if event.what in _WITH_NAMES:
        messages = [*map(_with_names, event.heads)]
    else:
        messages = [head[envelope.ID].decode(errors="replace") for head in event.heads]
    fields = event.time, event.what, event.destination.path, details, messages
    return orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE)


def _entry_in(line: bytes) -> Entry | None:
    """Reads a line, unless another program has written something else there."""
    try:
        time, what, path, details, messages = orjson.loads(line)
        lists = ([each] if isinstance(each, str) else each for each in messages)
        named = {each[0]: {header: name for header, name in zip(NAMES, each[1:]) if name} for each in lists}
        return Entry(int(time), What(what), Destination.at(path), dict(details), named)
    except (ValueError, TypeError, LookupError, AttributeError):
        return None


class Snapshot:
    """A copy of the ring, in slices, with the newest first."""

    def __init__(self, slices: list[bytes], *, is_whole: bool) -> None:
        self.is_whole = is_whole  # Nothing has yet been pushed out of the ring.
        self._slices = slices

    @property
    def since(self) -> int | None:
        """The time of the oldest event, in µs since 1970, if there is any."""
        oldest = _entry_in(self._slices[-1].partition(b"\n")[0]) if self._slices else None
        return oldest.time if oldest else None

    async def mentioning(self, *texts: Iterable[str]) -> AsyncIterator[Entry]:
        """Yields the entries that have any of these runs of strings in their JSON, about the newest first."""
        needles = [orjson.dumps([*each])[1:-1] for each in texts]
        for part in self._slices:
            lines = {start: line for needle in needles for start, line in _lines_with(needle, part)}
            for start in sorted(lines, reverse=True):
                if entry := _entry_in(lines[start]):
                    yield entry
            await asyncio.sleep(0)


def _lines_with(needle: bytes, part: bytes) -> Iterator[tuple[int, bytes]]:
    end = 0
    while (found := part.find(needle, end)) >= 0:
        start, end = part.rfind(b"\n", 0, found) + 1, part.find(b"\n", found) + 1 or len(part)
        yield start, part[start:end]


class TraceRing:
    """Adds to the ring, and copies it."""

    def __init__(self, slots: Slots) -> None:
        keys = slots.state.keys
        self._slots = slots
        self._keys = {
            "chunks": Key(keys.in_slot(keys.home, "trace")),
            "sizes": Key(keys.in_slot(keys.home, "trace_size")),
        }

    async def add(self, lines: list[bytes]) -> None:
        """Writes lines, a chunk to each batch, so that other work goes on between them."""
        start = size = 0
        for end, line in enumerate(lines, 1):
            if (size := size + len(line)) >= _CHUNK_SIZE or end == len(lines):
                await self._add_chunk(b"".join(lines[start:end]))
                start, size = end, 0

    async def _add_chunk(self, chunk: bytes) -> None:
        most = self._slots.state.settings.trace_size
        await self._slots.call(
            "add_trace",
            chunk=lambda batch: batch.span([chunk], stored=False)["first"],
            most=most,
            **self._keys,
        )

    async def snapshot(self) -> Snapshot:
        slices, before = list[bytes](), None
        while True:
            found = await self._slots.run(
                Call("read_trace", TraceSlice._make, None, before=before or False, **self._keys)
            )
            slices += [found.lines] if found.lines else []
            if (before := found.start) <= found.dropped:
                return Snapshot(slices, is_whole=not found.dropped)
