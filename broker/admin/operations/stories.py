"""Tells what has happened to a message, from the ring of events, and where it is now."""

import asyncio
import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Literal

from broker.admin.operations.browsing import ALL, Filter
from broker.admin.operations.dead_letters import named_origin
from broker.admin.operations.listings import Listings
from broker.admin.operations.names import address_of
from broker.admin.operations.story_views import (
    EVERY_DESTINATION,
    ClientView,
    EventView,
    Gap,
    Standing,
    Story,
    Trace,
    Whereabouts,
    event_in_words,
    place_in_words,
)
from broker.delivery.broker import Broker
from broker.model.destination import Destination, Kind
from broker.model.errors import ClientError, Forbidden, NotFound
from broker.model.events import ARRIVALS, ENDINGS, EVERYWHERE, What, Who
from broker.model.job import JOBS
from broker.store import LONGEST_NAME, Entry, Snapshot, State, entry_mark

_MOST_STORIES = 20
_MOST_EVENTS, _MOST_GAPS = 500, 200  # in one story, and in one answer
_MOST_SOUGHT_SINGLY = 20  # For more destinations than this, it is quicker to read every gap in the ring.
_PLACES_AT_ONCE = 100  # A story lets other work run after so many of its destinations.
_CHECK_TIME = 0.3  # So many seconds are spent in all on looking for the messages in their queues.
_STREAM_SPAN = -100, 10_000  # A stream entry's id is within so many ms of the time of its event.
_HANDLE = re.compile(r"(.+)\.[0-9a-f]{10}")  # See `handle_of`.

_Life = tuple[int, float]  # A destination may have had a message from one time to the other, in ms.

_STANDINGS: dict[State, Standing] = {State.READY: "ready", State.DELAYED: "delayed", State.PENDING: "pending"}


def answer_for(broker: Broker) -> None:
    """Lets any node have this one write its events before a search."""
    broker.store.peers.answerers["write events"] = broker.store.tracer.flush


@dataclass(slots=True)
class _Reader:
    """Reads a snapshot as one user may see it."""

    listings: Listings
    snapshot: Snapshot
    _readable: dict[Destination, bool] = field(default_factory=dict)

    async def may_read(self, destination: Destination) -> bool:
        if destination not in self._readable:
            self._readable[destination] = await may_follow(self.listings, destination)
        return self._readable[destination]

    async def may_see(self, entry: Entry, message_id: str) -> bool:
        """Whether the user may read the entry's destination, or has the message in its share of it.

        A durable subscription may once have had other topics, so the message's own topic counts too.
        """
        if await self.may_read(entry.destination):
            return all(map(self._may_read_topic, entry.details.get("topics", ())))
        origins = [named_origin(it) for each, it in entry.details.get("origins", ()) if each == message_id]
        is_own = any(origin and self.listings.may_manage(origin) for origin in origins)
        return is_own and await self.listings.has_only_a_share(entry.destination)

    def _may_read_topic(self, shown: str) -> bool:
        permissions = self.listings.permissions
        with contextlib.suppress(ValueError):
            return permissions.admin or permissions.may_read(Destination.at(shown.removeprefix("/")))
        return False

    async def ids_named(self, name: str) -> list[str]:
        """Returns the ids of the latest messages that have the name, and one more if there are more."""
        ids: dict[str, None] = {}
        async for entry in self.snapshot.mentioning([name]):
            named = [each for each, names in entry.messages.items() if name == each or name in names.values()]
            ids.update({each: None for each in reversed(named) if await self.may_see(entry, each)})
            if len(ids) > _MOST_STORIES:
                break
        return [*ids][: _MOST_STORIES + 1]

    async def entries_about(self, ids: list[str]) -> dict[str, list[Entry]]:
        """Returns each message's entries in the order in which they happened."""
        found: dict[str, list[Entry]] = {each: [] for each in ids}
        async for entry in self.snapshot.mentioning(*([each] for each in ids)):
            for each in entry.messages.keys() & found.keys():
                if await self.may_see(entry, each):
                    found[each].append(entry._replace(messages={each: entry.messages[each]}))
        return {each: _in_order(entries[::-1]) for each, entries in found.items()}

    async def gaps(self, lives: dict[Destination, _Life]) -> list[Gap]:
        """Returns the gaps that fall within these times at each destination, or with none the latest.

        Those of every destination come last, where a shortened list still has them.
        """
        spans = lives.values() or [(0, math.inf)]
        everywhere = {EVERYWHERE: (min(first for first, _ in spans), max(last for _, last in spans))}
        return [*await self._gaps_at(lives), *await self._gaps_at(everywhere)]

    async def _gaps_at(self, lives: dict[Destination, _Life]) -> list[Gap]:
        kinds = (What.UNRECORDED, What.PURGED) if lives else (What.UNRECORDED,)
        if 0 < len(lives) <= _MOST_SOUGHT_SINGLY:
            marks = [[what, each.path] for what in kinds for each in lives]
        else:
            marks = [[what] for what in kinds]
        gaps: list[Gap] = []
        async for entry in self.snapshot.mentioning(*marks):
            is_wanted = entry.destination in lives if lives else entry.destination != EVERYWHERE
            since, until = entry.time // 1000, int(entry.details.get("until", entry.time // 1000))
            first, last = lives.get(entry.destination, (0, until))
            if not (is_wanted and entry.what in kinds and first <= until and since <= last):
                continue
            cause: Literal["sampled", "purged"] = "purged" if entry.what is What.PURGED else "sampled"
            if entry.destination == EVERYWHERE:
                gaps.append(Gap(EVERY_DESTINATION, since, until, cause))
            elif await self.may_read(entry.destination):
                gaps.append(Gap(address_of(entry.destination), since, until, cause))
            if len(gaps) >= _MOST_GAPS:
                break
        return sorted(set(gaps), key=lambda gap: gap.since)

    def client(self, who: Who | None) -> ClientView | None:
        if not who:
            return None
        connection, user, client_id, peer = who
        permissions = self.listings.permissions
        return (
            ClientView(user, connection, client_id, peer)
            if permissions.monitor or user == permissions.name
            else ClientView(user)
        )

    async def view(self, entry: Entry) -> EventView:
        details = entry.details
        target = Destination.at(details["to"]) if "to" in details else None
        event = EventView(
            entry.time / 1000,
            entry.what,
            address_of(entry.destination),
            self.client(details.get("who")),
            details.get("due"),
            details.get("reason", ""),
            address_of(target) if target and await self.may_read(target) else "",
            details.get("subscribers", 0),
            "job" in details,
        )
        return replace(event, text=event_in_words(event))


async def may_follow(listings: Listings, destination: Destination) -> bool:
    """Whether the user may see a destination's messages, though it may have been deleted."""
    permissions = listings.permissions
    if permissions.admin or destination.kind is Kind.SYSTEM:
        return permissions.admin
    with contextlib.suppress(Forbidden, NotFound):
        if destination.kind in (Kind.DURABLE, Kind.GROUP):
            return bool(await listings.existing(address_of(destination)))
        listings.broker.bindings.check_topics(permissions, destination)
        return permissions.may_read(destination)
    return False


def _is_publication(entry: Entry) -> bool:
    return entry.what is What.SENT and entry.destination.kind.is_topic


def _in_order(entries: list[Entry]) -> list[Entry]:
    """Sorts a message's entries, and leaves out those that tell nothing.

    A topic's node notes that a message was sent only after Redis has copied it, so that entry is given the
    story's first time. A write to the ring whose answer was lost is made again. And a claim counts as a
    delivery until the node says otherwise. Redis also reports that a ready message has come due, if it has
    set it aside with its group's retries while a page was fetched.
    """
    story: dict[int, Entry] = {}  # These are by their positions in the sorted entries.
    positions = defaultdict[Destination, list[int]](list)
    seen = set()
    began = min((each.time for each in entries), default=0)
    published = [each._replace(time=began) for each in entries if _is_publication(each)]
    others = sorted((each for each in entries if not _is_publication(each)), key=lambda each: each.time)
    for position, entry in enumerate(published + others):
        here = positions[entry.destination]
        if entry.what is What.WITHHELD:
            claims = (at for at in reversed(here) if story[at].what is What.DELIVERED)
            if (latest := next(claims, None)) is not None:
                here.remove(latest)
                del story[latest]
        elif entry.what is What.DUE and here and story[here[-1]].what in (What.DUE, What.REQUEUED):
            continue
        elif (mark := repr(entry)) not in seen:
            seen.add(mark)
            here.append(position)
            story[position] = entry
    return [*story.values()]


def _standing_after(entry: Entry) -> Standing:
    if entry.what in ENDINGS:
        return "gone"
    if "job" in entry.details:
        return "scheduled" if "due" in entry.details else "gone"
    if entry.destination.kind.is_topic:
        return "gone"
    if entry.destination.kind is Kind.STREAM:
        return "kept"
    if entry.what is What.DELIVERED:
        return "pending"
    return "delayed" if "due" in entry.details else "ready"


async def _look_up(reader: _Reader, message_id: str, entry: Entry, expected: Standing) -> Standing | None:
    """Returns where a message really is in its queue, since the events after the last may be missing.

    It returns None for a queue that is paged, since a search would bring every page back.
    """
    broker = reader.listings.broker
    wanted = ALL if await reader.may_read(entry.destination) else Filter(share=reader.listings.may_manage)
    catalogue, queue = broker.store.catalogue, JOBS if "job" in entry.details else entry.destination
    if queue.kind is Kind.STREAM:
        return await _look_up_in_stream(broker, message_id, entry)
    (figures,) = await catalogue.figures([queue])
    if figures.total("paged"):
        return None
    likely = [each for each in State if each == expected]
    for state in *likely, *State, *State:  # It may move on meanwhile, so each is searched twice.
        async for page in catalogue.find(queue, state, contains=message_id):
            copies = (found.envelope for found in page if found.envelope.id == message_id.encode())
            if any(map(wanted.is_visible, copies)):
                return "scheduled" if queue == JOBS else _STANDINGS[state]
    return "unknown"


async def _look_up_in_stream(broker: Broker, message_id: str, entry: Entry) -> Standing:
    """Reads the entries from about the time of the event, since a trim makes no event."""
    first, last = (entry_mark(f"{entry.time // 1000 + ms}-0") for ms in _STREAM_SPAN)
    async for page in broker.store.catalogue.find(entry.destination, State.READY, first):
        if any(found.envelope.id == message_id.encode() for found in page):
            return "kept"
        if page and page[-1].mark > last:
            break
    return "unknown"


def _count(entries: list[Entry], kinds: Container[What]) -> int:
    return sum(each.what in kinds for each in entries)


async def _place_at(
    reader: _Reader, message_id: str, here: list[Entry], deadline: float, *, was_copied: bool
) -> Whereabouts:
    """Returns where a message is at one destination of its story, from its entries there.

    Copies share an id, and several can be dead-lettered or moved to one queue. That one of them has left
    such a queue does not show that all have.
    """
    entry, address = here[-1], address_of(here[-1].destination)
    expected = _standing_after(entry)
    has_ended = entry.what in ENDINGS and any(each.what is What.ARRIVED for each in here)
    if has_ended and _count(here, ARRIVALS) > _count(here, ENDINGS):
        expected = "ready"
    may_have_copies = has_ended and was_copied
    found: Standing | None = "gone" if expected == "gone" and not may_have_copies else None
    if not found and asyncio.get_running_loop().time() < deadline:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                found = await _look_up(reader, message_id, entry, expected)
    if has_ended and (found == "unknown" or (not found and expected == "gone")):
        found = "gone"
    if found and found != expected:
        place = Whereabouts(address, found, entry.what)
    else:
        holder = reader.client(entry.details.get("who")) if expected == "pending" else None
        due = entry.details.get("due")
        place = Whereabouts(address, expected, entry.what, holder, due, is_presumed=not found)
    return replace(place, text=place_in_words(place))


async def _story(reader: _Reader, message_id: str, entries: list[Entry], deadline: float) -> Story:
    names = {header: text for entry in entries for header, text in entry.messages[message_id].items()}
    shown, middle = [*entries], _MOST_EVENTS // 2
    del shown[middle:-middle]
    events = [await reader.view(entry) for entry in shown]
    if left_out := len(entries) - len(shown):
        subject = "1 event is" if left_out == 1 else f"{left_out:,} events are"
        events[middle] = replace(events[middle], note=f"{subject} left out here.")
    if events and events[0].event is not What.SENT:
        events[0] = replace(events[0], note="What happened before this is not in the trace.")
    visits = defaultdict[Destination, list[Entry]](list)
    for entry in entries:
        visits[entry.destination].append(entry)
    places, was_copied = list[Whereabouts](), _count(entries, {What.SENT, What.COPIED}) > 1
    for here in visits.values():
        places.append(await _place_at(reader, message_id, here, deadline, was_copied=was_copied))
        if not len(places) % _PLACES_AT_ONCE:
            await asyncio.sleep(0)
    return Story(message_id, names, events, sorted(places, key=lambda place: place.state != "gone"))


def _lives(stories: dict[str, list[Entry]]) -> dict[Destination, _Life]:
    """Returns from when to when each destination may have had any of the messages, in ms."""
    lives: dict[Destination, _Life] = {}
    for entries in stories.values():
        for destination, last in {each.destination: each for each in entries}.items():
            first, end = (
                entries[0].time // 1000,
                last.time // 1000 if _standing_after(last) == "gone" else math.inf,
            )
            earlier = lives.get(destination, (first, end))
            lives[destination] = min(earlier[0], first), max(earlier[1], end)
    return lives


async def trace(listings: Listings, name: str) -> Trace:
    """Returns the stories of the messages with this id, handle, correlation id, key, dedupe-id or job."""
    if not (name := name.strip()[:LONGEST_NAME]):
        raise ClientError("give a message id, a correlation id or a key")
    store = listings.broker.store
    await store.peers.ask_all("write events")
    await listings.bindings()
    reader = _Reader(listings, snapshot := await store.trace_ring.snapshot())
    ids = await reader.ids_named(name)
    if not ids and (handle := _HANDLE.fullmatch(name)):
        ids = [each for each in await reader.ids_named(handle[1]) if each == handle[1]]
    found = await reader.entries_about(ids[:_MOST_STORIES])
    deadline = asyncio.get_running_loop().time() + _CHECK_TIME
    newest_first = sorted(found.items(), key=lambda each: each[1][0].time if each[1] else 0, reverse=True)
    stories = [await _story(reader, message_id, entries, deadline) for message_id, entries in newest_first]
    since = snapshot.since
    gaps = await reader.gaps(_lives(found))
    return Trace(stories, len(ids) > _MOST_STORIES, since and since // 1000, snapshot.is_whole, gaps)
