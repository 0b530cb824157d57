"""Shows messages as they pass through a topic, stream or queue, and takes none of them.

A watcher polls. Each poll has every node watch the destination for a few seconds more, and collects the
arrivals that each has seen since the last. Nodes keep only the latest few, so a slow watcher misses some and
holds nobody up.
"""

import asyncio
import codecs
import contextlib
import itertools
from collections import deque
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from broker.admin.operations.listings import Listings
from broker.admin.operations.names import address_of, destinations
from broker.admin.operations.stories import may_follow
from broker.admin.operations.views import BAD_CURSOR, show_body
from broker.delivery.broker import Broker
from broker.delivery.selector import parse_selector
from broker.model import envelope
from broker.model.destination import Destination, Kind, stream_and_group
from broker.model.errors import ClientError, quoted
from broker.model.events import ARRIVALS, Event, What
from broker.model.message import now_ms
from broker.model.pattern import Pattern
from broker.store import WATCH_TIME

_KEPT = 5000  # A node keeps so many of the latest arrivals, and so many bytes of them.
_KEPT_BYTES = 16 * 2**20
_MOST_SHOWN = 500  # by one node, for one poll
_POLL_PAUSE, _KEEP_TIME = 0.1, 10  # seconds


@dataclass(frozen=True, slots=True)
class Passing:
    """A message that has come to a destination."""

    time: float  # ms since 1970
    event: What
    destination: str
    id: str
    headers: dict[str, str]
    size: int
    body: str  # This is only the first 4 KiB, and is empty if the body is in the page store.
    encoding: str
    is_cut: bool


@dataclass(frozen=True, slots=True)
class Tail:
    items: list[Passing]
    next: str  # The next request gives this as `after`.
    is_sampled: bool  # Some messages may be missing, since they came too fast or the watcher was away.


class _Arrival(NamedTuple):
    number: int
    event: Event
    head: bytes


def _passing(arrival: _Arrival) -> Passing:
    stored, event = envelope.unpack(arrival.head), arrival.event
    body = b"" if stored.is_stub else stored.body()
    is_cut = len(body) < stored.body_size
    with contextlib.suppress(UnicodeDecodeError):  # This leaves out a character that the cut has split.
        body = codecs.utf_8_decode(body, "strict", not is_cut)[0].encode()
    text, encoding = show_body(body)
    headers, address = stored.all_headers(), address_of(event.destination)
    return Passing(
        event.time / 1000,
        event.what,
        address,
        headers["message-id"],
        headers,
        stored.body_size,
        text,
        encoding,
        is_cut,
    )


class Lookout:
    """Keeps this node's latest arrivals at watched destinations, for the watchers at any node."""

    def __init__(self, broker: Broker) -> None:
        self._store = broker.store
        self._arrivals: deque[_Arrival] = deque()
        self._size = self._count = 0  # It holds so many bytes, and has seen so many arrivals in all.
        self._forgetting: asyncio.TimerHandle | None = None
        broker.store.peers.answerers["tail"] = self._answer

    def _hear(self, event: Event) -> None:
        if (
            event.what not in ARRIVALS
            or "job" in event.details
            or not self._store.tracer.is_watched(event.destination)
        ):
            return
        bare = event._replace(heads=[])
        for head in event.heads:
            self._count, self._size = self._count + 1, self._size + len(head)
            self._arrivals.append(_Arrival(self._count, bare, head))
        while len(self._arrivals) > _KEPT or self._size > _KEPT_BYTES:
            self._size -= len(self._arrivals.popleft().head)

    def _forget(self) -> None:
        self._store.tracer.listeners.remove(self._hear)
        self._arrivals.clear()
        self._size, self._forgetting = 0, None

    async def _answer(self, path: str, selector: str, after: dict[str, int]) -> dict[str, Any]:
        """Renews a watch. A watcher that is new to this node is shown what comes from now on."""
        pattern, node = Pattern(Destination.at(path)), self._store.node
        self._store.tracer.modes.watch(pattern)
        if self._forgetting:
            self._forgetting.cancel()
        else:
            self._store.tracer.listeners.append(self._hear)
        self._forgetting = asyncio.get_running_loop().call_later(_KEEP_TIME, self._forget)

        unseen = max(0, self._count - after.get(node, self._count))
        fresh = [*itertools.islice(reversed(self._arrivals), unseen)][::-1]
        count, matches = (
            self._count,
            {each: pattern.matches(each) for each in {each.event.destination for each in fresh}},
        )
        chosen, test = list[_Arrival](), parse_selector(selector) if selector else None
        for number, arrival in enumerate(each for each in fresh if matches[each.event.destination]):
            if not test or test(envelope.unpack(arrival.head).all_headers()):
                chosen.append(arrival)
            if test and number % 100 == 99:  # A selector can be slow.
                await asyncio.sleep(0)
        has_missed = unseen > len(fresh) or len(chosen) > _MOST_SHOWN
        return {
            "node": node,
            "count": count,
            "is_sampled": has_missed or self._store.tracer.modes.paused_among(pattern),
            "items": [
                (each.event.destination.path, asdict(_passing(each))) for each in chosen[-_MOST_SHOWN:]
            ],
        }


async def _watched(listings: Listings, name: str) -> Destination:
    """Returns the destination at which the messages for this name arrive, if the user may read it."""
    broker = listings.broker
    if name.startswith(("/durable/", "/group/")):
        queue = (await listings.existing(name)).queue
        # Nothing arrives at a group, which reads its stream in place.
        return stream_and_group(queue)[0] if queue.kind is Kind.GROUP else queue
    match destinations(name, broker.settings):
        case [only] if broker.store.tracer.modes.can_trace(only):
            listings.permissions.check_read(only)
            if only.kind is not Kind.QUEUE or not Pattern(only).is_literal:
                return only
            await broker.store.catalogue.figures([only])  # This brings the queue's definition up to date.
            if not broker.policies.of(only).is_alias:
                return only
            listings.permissions.check_read(stream := Destination(Kind.STREAM, only.name))
            return stream
    raise ClientError(f"{quoted(name)} cannot be watched; name one queue, topic or stream, or a wildcard")


def _read_cursor(text: str) -> tuple[int, dict[str, int]]:
    """Returns when a cursor was made, in ms since 1970, and how many arrivals each node had seen by then."""
    time, *places = text.split("-")
    try:
        return int(time), {node: int(count) for node, count in (each.split(".") for each in places)}
    except ValueError:
        raise ClientError(BAD_CURSOR) from None


async def tail(listings: Listings, name: str, selector: str, after: str, wait: float) -> Tail:
    """Returns what has come to a destination since the answer that gave `after`, waiting a while for any.

    With no `after`, it begins the watch and returns at once.
    """
    watched = await _watched(listings, name)
    last_asked, cursor = _read_cursor(after) if after else (now_ms(), {})
    is_sampled = now_ms() - last_asked > 1000 * WATCH_TIME
    if selector:
        parse_selector(selector)
    peers, clock = listings.broker.store.peers, asyncio.get_running_loop().time
    deadline = clock() + (wait if after else 0)
    while True:
        answers = await peers.ask_all("tail", path=watched.path, selector=selector, after=cursor)
        # A node that was too slow to answer keeps its place, for as long as it may be alive.
        cursor = dict(
            [*(cursor | {each["node"]: each["count"] for each in answers}).items()][-2 * len(answers) - 8 :]
        )
        found = [(Destination.at(path), item) for each in answers for path, item in each["items"]]
        readable = {each: await may_follow(listings, each) for each in {each for each, _ in found}}
        items = sorted(
            (Passing(**item) for each, item in found if readable[each]), key=lambda each: each.time
        )
        is_sampled |= any(each["is_sampled"] for each in answers)
        if items or clock() >= deadline:
            places = (f"{node}.{count}" for node, count in cursor.items())
            return Tail(items, "-".join([str(now_ms()), *places]), is_sampled)
        await asyncio.sleep(_POLL_PAUSE)
