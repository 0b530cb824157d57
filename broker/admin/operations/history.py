"""The operations on the archive. Searching needs read on the destination, and replaying an admin."""

import base64
import codecs
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from broker.admin.operations.changes import Progress
from broker.admin.operations.listings import Listings
from broker.admin.operations.names import destinations
from broker.admin.operations.views import BAD_CURSOR, Page
from broker.archive.records import Position, Query, Record, to_datetime
from broker.delivery.publishing.publisher import Sender
from broker.model.destination import Destination, Kind
from broker.model.errors import ClientError, NotFound, quoted
from broker.model.message import USER_HEADER, Message
from broker.model.times import past_time
from broker.store import calls

if TYPE_CHECKING:
    from broker.archive.service import Archive

REPLAY_HEADER = "original-message-id"
_REPLAYED_AT_ONCE, _COUNTED_AT_ONCE = 500, 1000
_CURSOR = re.compile(r"([0-9]{1,17})\.([0-9a-f-]{26})\.([0-9]{1,17})")


@dataclass(frozen=True, slots=True)
class Search:
    destination: str
    since: str
    until: str = ""  # now
    id: str = ""
    correlation_id: str = ""


@dataclass(frozen=True, slots=True)
class Span:
    """A search's count, and its times fixed, so that a replay can take just what was counted."""

    count: int
    since: str
    until: str


@dataclass(frozen=True, slots=True)
class ArchivedView:
    id: str
    enqueued: int  # ms since 1970
    destination: str
    user: str
    size: int
    headers: dict[str, str]  # as a consumer would have seen them
    body: str
    encoding: str  # of `body`: "text" or "base64"
    truncated: bool

    @staticmethod
    def of(record: Record) -> "ArchivedView":
        truncated = len(record.body) < record.size
        decoder = codecs.getincrementaldecoder("utf-8")()  # the cut may split a character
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
            headers=record.headers | fixed,
            body=body,
            encoding=encoding,
            truncated=truncated,
        )


class History:
    """Its operations raise Unavailable while MySQL is."""

    def __init__(self, listings: Listings, archive: "Archive | None") -> None:
        if not archive:
            raise NotFound("this broker keeps no history, since its config file has no [archive]")
        self._archive = archive
        self._broker = listings.broker
        self._permissions = listings.permissions

    async def search(
        self, search: Search, after: str = "", limit: int = 100, most_bytes: int | None = None
    ) -> Page[ArchivedView]:
        """Oldest first. A page of large messages may be short, and still have a `next`."""
        query, position = await self._query(search), None
        if after:
            if not (cursor := _CURSOR.fullmatch(after)):
                raise ClientError(BAD_CURSOR)
            # The cursor fixes the span, which would otherwise slide if it was given as "2h".
            position = Position(int(cursor[1]), cursor[2])
            query = replace(query, since=position.time, until=int(cursor[3]))
        records, last = await self._archive.search(query, position, limit, most_bytes)
        following = f"{last.time}.{last.id}.{query.until}" if last else None
        return Page([ArchivedView.of(record) for record in records], following)

    async def count(self, search: Search) -> Span:
        """How many messages a replay would send."""
        query = await self._query(search)
        total, position = 0, None
        while True:
            records, position = await self._archive.search(query, position, _COUNTED_AT_ONCE, most_bytes=0)
            total += len(records)
            if not position:
                since, until = (f"{to_datetime(time).isoformat()}Z" for time in (query.since, query.until))
                return Span(total, since, until)

    async def replay(self, search: Search, to: str = "") -> Progress:
        """Send the messages again, in order and in atomic slices.

        The span ends no later than now, so a replay never meets the messages that it has sent.
        """
        self._permissions.check_admin()
        query = await self._query(search)
        target = self._destination(to) if to else query.destination
        total, position = 0, None
        while True:
            records, position = await self._archive.search(query, position, _REPLAYED_AT_ONCE)
            if records:
                await self._send(records, target)
            yield (total := total + len(records))
            if not position:
                return

    async def _send(self, records: list[Record], target: Destination) -> None:
        async with self._broker.store.internal_lane() as lane:
            sender = Sender(lane)
            with lane.atomic():
                for record in records:
                    # The expiry is left out, since it has most likely passed.
                    headers = {**record.headers, REPLAY_HEADER: record.id}
                    message = Message(headers, record.body, record.priority, flags=record.flags)
                    self._broker.publisher.send(sender, [target], message)

    async def _query(self, search: Search) -> Query:
        destination = self._destination(search.destination)
        self._permissions.check_read(destination)
        now = await self._broker.store.run(calls.clock())  # Redis's, which also dates the messages
        since, until = past_time(search.since, now), past_time(search.until, now) if search.until else now
        if since > until:
            raise ClientError("since is later than until")
        return Query(destination, since, until, search.id, search.correlation_id)

    def _destination(self, text: str) -> Destination:
        match destinations(text, self._broker.settings):
            case [Destination(Kind.QUEUE | Kind.TOPIC | Kind.STREAM) as destination]:
                return destination
        raise ClientError(f"{quoted(text)} is not one queue, topic or stream")
