"""Searches the archive and replays from it.

Searching needs read on the destination, and replaying an admin.
"""

import base64
import codecs
import json
import re
import sys
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING

from broker.admin.operations.changes import Progress
from broker.admin.operations.checkpoints import Checkpoint
from broker.admin.operations.importing import topic_header
from broker.admin.operations.listings import Listings
from broker.admin.operations.names import destinations
from broker.admin.operations.views import BAD_CURSOR, Page
from broker.archive.records import REPLAY_HEADER, Position, Query, Record, destination_of, to_datetime
from broker.delivery.publishing.publisher import Sender
from broker.model.destination import ARCHIVE_FEED, Destination, Kind
from broker.model.errors import ClientError, NotFound, quoted
from broker.model.message import LATEST_TIME, USER_HEADER, Message, now_ms
from broker.model.pattern import ANY_SEGMENT, THE_REST, Pattern, PatternIndex, segments
from broker.model.schedule import Schedule
from broker.model.units import past_time, zone_named
from broker.store import calls

if TYPE_CHECKING:
    from broker.archive.service import Archive

_ARCHIVED_KINDS = (Kind.QUEUE, Kind.TOPIC, Kind.STREAM)
_REPLAYED_AT_ONCE, _COUNTED_AT_ONCE = 500, 1000
_MOST_WARNINGS = 5
_CURSOR = re.compile(r"([0-9]{1,17})\.([0-9a-f-]{26})\.([0-9]{1,17})")


@dataclass(frozen=True, slots=True)
class Search:
    """Says which archived messages are meant, as the user wrote it."""

    destination: str
    since: str
    until: str = ""  # The default is now.
    id: str = ""
    correlation_id: str = ""
    zone: str = ""  # Times that have no offset are in this zone. The default is UTC.


@dataclass(frozen=True, slots=True)
class Span:
    """A search's count, and its times fixed, so that a replay can take just what was counted."""

    count: int
    since: str
    until: str
    warnings: list[str]  # These tell an admin why the messages may not reach anyone.


@dataclass(frozen=True, slots=True)
class Replay:
    """Says where a replay sends its messages, and which job it belongs to."""

    to: str = ""  # The default is where the messages were first sent.
    job: str = ""  # A replay with an earlier one's job and target finishes that one.
    again: bool = False  # If that one has finished, this starts afresh.


@dataclass(frozen=True, slots=True)
class _Place:
    """Says how far a replay has got. Its span is fixed, since "2h" means another one by the next run."""

    since: int
    until: int
    time: int = 0
    id: str = ""
    is_done: bool = False
    # A replay goes back to its start for the sake of targets that have been emptied. This then has the path
    # of each other target, and the position up to which that has had its messages.
    ahead: dict[str, tuple[int, str]] = field(default_factory=dict)

    @property
    def position(self) -> Position | None:
        return Position(self.time, self.id) if self.id else None

    def rewound(self, kept: list[Destination]) -> "_Place":
        """Returns a place at the span's start, from which all targets but the `kept` are sent to afresh."""
        reached = (self.until, "") if self.is_done else (self.time, self.id)
        ahead = {each.path: max(reached, Position(*self.ahead.get(each.path, reached))) for each in kept}
        return _Place(self.since, self.until, ahead=ahead)

    def is_due(self, record: Record) -> bool:
        """Returns whether the record's destination has yet to be sent it."""
        reached = self.ahead.get(destination_of(record.destination).path)
        return not reached or Position(record.time, record.id) > Position(*reached)


@dataclass(frozen=True, slots=True)
class ArchivedView:
    """An archived message, as a search shows it."""

    id: str
    enqueued: int  # ms since 1970
    destination: str
    user: str
    size: int
    headers: dict[str, str]  # The headers are as a consumer would have seen them.
    body: str
    encoding: str  # The body is either "text" or "base64".
    truncated: bool
    due: int | None  # ms since 1970, if it was delayed

    @staticmethod
    def of(record: Record) -> "ArchivedView":
        truncated = len(record.body) < record.size
        decoder = codecs.getincrementaldecoder("utf-8")()  # The cut may have split a character.
        try:
            body, encoding = decoder.decode(record.body, final=not truncated), "text"
        except UnicodeDecodeError:
            body, encoding = base64.b64encode(record.body).decode(), "base64"
        fixed = {"message-id": record.id, "expires": str(record.expires), "priority": str(record.priority)}
        return ArchivedView(
            id=record.id,
            enqueued=record.time // 1000,
            destination=record.destination,
            user=record.headers.get(USER_HEADER, ""),
            size=record.size,
            headers=record.sent_headers | fixed,
            body=body,
            encoding=encoding,
            truncated=truncated,
            due=record.due,
        )


@dataclass(frozen=True, slots=True)
class Findings(Page[ArchivedView]):
    """A page of archived messages. The last one also says why some may be missing."""

    is_behind: bool = False  # Copies of some messages have yet to reach MySQL.
    # If a bare name has found nothing as a queue's, these are the topic or stream of that name that would.
    elsewhere: list[str] = field(default_factory=list)


class History:
    """The operations of one user on the archive. They raise Unavailable while MySQL cannot be used."""

    def __init__(self, listings: Listings, archive: "Archive | None") -> None:
        if not archive:
            raise NotFound("this broker keeps no history, since its config file has no [archive]")
        self.was_done = False  # The last replay's job had finished before.
        self.lapsed = False  # It started afresh in a target that nobody had purged or deleted.
        self.in_doubt = False  # Some of what its job had sent before may have been thrown away.
        self._archive = archive
        self._listings = listings
        self._broker = listings.broker
        self._permissions = listings.permissions

    async def search(
        self, search: Search, after: str = "", limit: int = 100, most_bytes: int | None = None
    ) -> Findings:
        """Returns a page of archived messages, oldest first.

        A page of large messages may be short, and still have a `next`.
        """
        query, position = await self._query(search), None
        if after:
            if not (cursor := _CURSOR.fullmatch(after)):
                raise ClientError(BAD_CURSOR)
            # The cursor fixes the span, which would otherwise slide if it was given as "2h".
            position = Position(int(cursor[1]), cursor[2])
            query = replace(query, since=position.time, until=int(cursor[3]))
        # The backlog is read first, since a copy may leave it just after the search has missed it.
        (feed,) = await self._broker.store.catalogue.figures([ARCHIVE_FEED])
        records, last = await self._archive.search(
            await self._archive.expand(query), position, limit, most_bytes
        )
        following = f"{last.time}.{last.id}.{query.until}" if last else None
        return Findings(
            [ArchivedView.of(record) for record in records],
            following,
            is_behind=not last and feed.ready + feed.pending + feed.delayed > 0,
            elsewhere=[] if records or after else await self._elsewhere(search.destination, query),
        )

    async def _elsewhere(self, text: str, query: Query) -> list[str]:
        """Returns the topic and the stream with a bare name, if the user would find messages there."""
        if query.kinds or text.strip() != query.destination.name:
            return []
        found = []
        for place in (Destination(kind, query.destination.name) for kind in (Kind.TOPIC, Kind.STREAM)):
            if self._permissions.may_read(place):
                there = await self._archive.expand(replace(query, destination=place))
                records, _ = await self._archive.search(there, None, 1, most_bytes=0)
                found += [str(place)] if records else []
        return found

    async def count(self, search: Search, replay: Replay) -> Span:
        """Counts the messages that a replay would send.

        The span ends with the last of them, so that it leaves out those that have yet to reach MySQL.
        """
        query, target, _, place = await self._resume(search, replay)
        targets = {target} if replay.to else set[Destination]()
        total, end, position, is_done = 0, query.since, place.position, place.is_done
        while not is_done:
            records, position = await self._archive.search(query, position, _COUNTED_AT_ONCE, most_bytes=0)
            total += sum(map(place.is_due, await self._archive.without_copies(query, records)))
            if not replay.to:
                targets.update(destination_of(record.destination) for record in records)
            if records:
                end = records[-1].time + 1
            is_done = not position
        since, until = (f"{to_datetime(time).isoformat()}Z" for time in (query.since, end))
        return Span(total, since, until, await self._warnings(targets) if self._permissions.admin else [])

    async def _warnings(self, targets: set[Destination]) -> list[str]:
        """Says which of a replay's targets are wildcards, or topics to which nothing is subscribed."""
        wildcards = {each for each in targets if not Pattern(each).is_literal}
        warnings = [
            f"{each} is a wildcard, so the messages go to a {each.kind} of just that name,"
            " and not to those that it matches"
            for each in sorted(wildcards)
        ]
        if topics := {each for each in targets - wildcards if each.kind is Kind.TOPIC}:
            heard = PatternIndex[bool]()
            for topic in (await self._listings.topics(limit=sys.maxsize)).items:
                if topic.consumers:
                    heard.add(Destination(Kind.TOPIC, topic.name), True)
            warnings += [
                f"{each} has no subscribers, so what is sent there reaches nobody"
                for each in sorted(topics)
                if not heard.match(each)
            ]
        more = len(warnings) - _MOST_WARNINGS
        return warnings[:_MOST_WARNINGS] + (
            [f"there are {more:,} more such destinations"] if more > 0 else []
        )

    def replay(self, search: Search, replay: Replay) -> Progress:
        terms = {"since": search.since, "until": search.until, "id": search.id, "to": replay.to}
        return self._listings.actor.counting(
            "replay", search.destination, self._replay(search, replay), **terms
        )

    async def _replay(self, search: Search, replay: Replay) -> Progress:
        """Sends the messages again, in order and in atomic slices.

        The span ends no later than now, so a replay never meets the messages that it has sent.
        """
        self._permissions.check_admin()
        query, target, checkpoint, place = await self._resume(search, replay)
        self.was_done, total = place.is_done, 0
        self.lapsed, self.in_doubt = checkpoint.has_lapsed, checkpoint.is_in_doubt
        while not place.is_done:
            records, position = await self._archive.search(query, place.position, _REPLAYED_AT_ONCE)
            records = list(filter(place.is_due, await self._archive.without_copies(query, records)))
            if not (records or position or place.position):
                break  # Nothing was sent, so there is nothing to remember.
            if position:
                place = _Place(query.since, query.until, position.time, position.id, ahead=place.ahead)
            else:
                place = _Place(query.since, query.until, is_done=True, ahead=place.ahead)
            targets = [target if replay.to else destination_of(record.destination) for record in records]
            async with checkpoint.slice(json.dumps(asdict(place)), targets) as lane:
                for each, record in zip(targets, records, strict=True):
                    self._send(Sender(lane), each, record)
            total += len(records)
            yield total
        if total or not checkpoint.has_forgotten:  # Otherwise the emptied targets are still to be served.
            await checkpoint.end_run(is_finished=True)
        yield total

    def _send(self, sender: Sender, target: Destination, record: Record) -> None:
        headers = {**record.sent_headers, REPLAY_HEADER: record.id}
        # The expiry is left out, since it has most likely passed. What waits under its key may be newer.
        message = Message(headers, record.body, record.priority, flags=record.flags, replaces=False)
        if record.due and record.due > now_ms():
            message.schedule = Schedule(at=min(record.due, LATEST_TIME))
        if target.kind is Kind.DURABLE:
            message.headers["destination"] = topic_header(self._broker, target, record.destination)
        self._broker.publisher.send(sender, [target], message)

    async def _resume(self, search: Search, replay: Replay) -> tuple[Query, Destination, Checkpoint, _Place]:
        """Loads a replay's checkpoint, and returns its query, its target, that checkpoint and its place.

        A job that goes on from an earlier run keeps that run's span.
        """
        if replay.job or replay.to:
            self._permissions.check_admin()
        query = await self._query(search)
        target = await self._target(replay.to) if replay.to else query.destination
        checkpoint = Checkpoint(self._broker.store, target, replay.job and f"replay {replay.job}")
        place = _Place(**json.loads(text)) if (text := await checkpoint.load()) else None
        if not place or (place.is_done and replay.again):
            place = _Place(query.since, query.until)
            checkpoint.restart()
        elif checkpoint.has_forgotten:
            place = place.rewound(checkpoint.targets)
        query = await self._archive.expand(replace(query, since=place.since, until=place.until))
        return query, target, checkpoint, place

    async def _target(self, text: str) -> Destination:
        if text.startswith(("/durable/", "/group/")) or self._destination(text).kind is Kind.QUEUE:
            return await self._listings.target(text.removeprefix("queue://"))
        return self._destination(text)

    async def _query(self, search: Search) -> Query:
        """Checks that the user may read what a search names, and turns its times into numbers."""
        destination = self._destination(search.destination)
        kinds = self._kinds(search.destination, destination)
        # The time is by Redis's clock, which also dates the messages.
        now = await self._broker.store.run(calls.clock())
        zone = zone_named(search.zone)
        since = past_time(search.since, now, zone)
        until = past_time(search.until, now, zone) if search.until else now
        if since > until:
            raise ClientError("since is later than until")
        return Query(destination, since, until, search.id, search.correlation_id, kinds=kinds)

    def _kinds(self, text: str, destination: Destination) -> tuple[Kind, ...]:
        """Checks that the user may read a destination, and returns the value for `Query.kinds`.

        A name that begins with a wildcard names no kind, and so covers each kind that the user may read.
        """
        if segments(text.strip())[0] in (ANY_SEGMENT, THE_REST):
            may_read = self._permissions.may_read
            if kinds := tuple(
                each for each in _ARCHIVED_KINDS if may_read(Destination(each, destination.name))
            ):
                return kinds
        self._permissions.check_read(destination)
        return ()

    def _destination(self, text: str) -> Destination:
        match destinations(text, self._broker.settings):
            case [Destination(Kind.QUEUE | Kind.TOPIC | Kind.STREAM) as destination]:
                return destination
        raise ClientError(f"{quoted(text)} is not one queue, topic or stream")
