"""The operations that change something. All need an admin.

Those that can be long are generators of how many messages have been dealt with so far. They work in
atomic slices, so one that is abandoned part of the way has lost nothing.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import structlog

from broker.admin.operations.browsing import rows
from broker.admin.operations.handles import handle_of, is_handle, is_named
from broker.admin.operations.listings import Listings
from broker.admin.operations.names import literal_queue, new_queue
from broker.admin.operations.records import ExportedMessage
from broker.delivery.publishing.broadcast import objection
from broker.delivery.scheduler import JOB_ID_HEADER, JOBS
from broker.delivery.selector import Selector, parse_selector
from broker.model import envelope
from broker.model.destination import Destination, Kind
from broker.model.envelope import Envelope
from broker.model.errors import ClientError, Conflict, NotFound, quoted
from broker.model.message import Flag, flags_for
from broker.model.text import unmarked
from broker.store import Decide, Move, Publish, State, calls
from frames import FrameError, encode_headers

log = structlog.get_logger()

Progress = AsyncGenerator[int, None]

_WAITING = (State.READY, State.DELAYED)
_DROP = Move(None)
_OF_THE_DEAD = ("original-destination", "original-queue", "originalExpiration", "dlqDeliveryFailureCause")
_MOST_HANDLES = 20  # to name in a refusal
_IMPORTED_AT_ONCE, _IMPORTED_BYTES_AT_ONCE = 250, 2**20


class _Imported(NamedTuple):
    item: bytes
    expires: int
    due: int | None


def _ambiguity(origins: dict[str, str]) -> Conflict:
    """`origins` has each handle, and where its message died if it is a dead letter."""
    listed = [f"{handle} (from {quoted(origin)})" if origin else handle for handle, origin in origins.items()]
    handles = ", ".join(listed[:_MOST_HANDLES]) + (" and more" if len(listed) > _MOST_HANDLES else "")
    return Conflict(f"several messages have that id; give the handle of one instead: {handles}")


async def _running_total(slices: AsyncIterator[int]) -> Progress:
    total = 0
    async for count in slices:
        yield (total := total + count)
    yield total


class Changes:
    def __init__(self, listings: Listings) -> None:
        listings.permissions.check_admin()
        self._listings = listings
        self._broker = listings.broker
        self._store = listings.broker.store

    # Queues

    async def create(self, name: str) -> None:
        """A created queue stays, however long it is empty and unused."""
        queue = new_queue(name, self._broker.settings)
        await self._store.run(calls.mark(queue, "kept", True))

    async def set_paused(self, name: str, paused: bool) -> None:
        """A paused queue takes messages and hands none out."""
        queue = (await self._listings.existing(name)).queue
        await self._store.run(calls.mark(queue, "paused", paused))

    async def purge(self, name: str) -> Progress:
        """Drop what is ready or delayed."""
        queue = (await self._listings.existing(name)).queue
        async for total in _running_total(self._store.editor.purge(queue)):
            yield total

    async def delete(self, name: str) -> None:
        await self._delete((await self._listings.existing(name)).queue)

    async def delete_durable(self, durable_id: str) -> None:
        await self._store.run(calls.clock())  # any batch brings the bindings up to date
        if not self._broker.bindings.topics_of(queue := Destination(Kind.DURABLE, durable_id)):
            raise NotFound(f"there is no durable subscription {quoted(durable_id)}")
        await self._delete(queue)

    async def _delete(self, queue: Destination) -> None:
        if not await self._store.run(calls.delete(queue)):
            raise Conflict(f"{quoted(queue.name)} has consumers; close their connections first, or purge it")

    async def discard_page(self, page: str) -> int:
        """Give up the messages of a page that cannot be read, so that its queue goes on."""
        queue, count = await self._store.discard_page(page)
        log.warning("a page was given up", page=page, queue=str(queue), messages=count)
        return count

    # Messages. An empty `message_id` and `selector` choose all. A `message_id`, which may be a handle,
    # chooses one at most.

    async def count(self, name: str, state: State, selector: str = "", *, to_retry: bool = False) -> int:
        """How many messages a change would take just now."""
        if not (selector or to_retry):
            figures = await self._listings.existing(name)
            depths = {State.READY: figures.ready, State.DELAYED: figures.delayed}
            return depths.get(state, figures.pending)
        total = 0
        async for row in await self._listings.messages(name, [state], selector=selector):
            total += row.is_match and (not to_retry or self._origin(row.found.envelope) is not None)
        return total

    def remove(
        self, name: str, *, message_id: str = "", selector: str = "", state: State | None = None
    ) -> Progress:
        """Drop ready messages, and cancel delayed ones."""
        if not (message_id or selector or state):
            return self.purge(name)  # which need not read them
        return self._relocate(name, [state] if state else _WAITING, message_id, selector, lambda _: _DROP)

    def move(self, name: str, to: str, *, message_id: str = "", selector: str = "") -> Progress:
        """Move ready messages to the back of another queue."""
        if literal_queue(name) == literal_queue(to):
            raise ClientError("a queue's messages cannot be moved to itself")
        move = Move(new_queue(to, self._broker.settings))
        return self._relocate(name, [State.READY], message_id, selector, lambda stored: move)

    def retry(self, name: str, *, message_id: str = "", selector: str = "") -> Progress:
        """Send dead letters back to their origins. One that a client sent here has none, whatever it says."""
        return self._relocate(name, [State.READY], message_id, selector, self._revival)

    def _origin(self, stored: Envelope) -> Destination | None:
        """Where a dead letter can be sent back to."""
        if not stored.flags & Flag.DEAD:
            return None
        headers = stored.headers()
        path, shown = headers.get("original-queue"), headers.get("original-destination", "")
        origin = Destination.at(path) if path else Destination(Kind.QUEUE, shown.removeprefix("/queue/"))
        has_gone = origin.kind is Kind.DURABLE and not self._broker.bindings.topics_of(origin)
        return None if has_gone or origin.kind.is_temporary else origin

    def _revival(self, stored: Envelope) -> Move | None:
        if not (origin := self._origin(stored)):
            return None
        message = stored.message()
        headers = {name: value for name, value in message.headers.items() if name not in _OF_THE_DEAD}
        if origin.kind is Kind.DURABLE:
            headers["destination"] = message.headers.get("original-destination", "")
        return Move(
            origin, envelope.pack(replace(message, headers=headers, flags=flags_for(headers)), stored.id)
        )

    async def _relocate(
        self, name: str, states: Sequence[State], message_id: str, selector_text: str, decide: Decide
    ) -> Progress:
        selector = parse_selector(selector_text) if selector_text else None
        queue = (await self._listings.existing(name)).queue

        def if_chosen(stored: Envelope) -> Move | None:
            return decide(stored) if not selector or selector(stored.all_headers()) else None

        if not message_id:
            async for total in _running_total(self._store.editor.relocate(queue, states, if_chosen)):
                yield total
        elif is_handle(message_id):
            yield await self._relocate_one(queue, states, message_id, if_chosen)
        else:
            handle = await self._only_handle(queue, states, message_id, selector)
            yield await self._relocate_one(queue, states, handle, decide) if handle else 0

    async def _only_handle(
        self, queue: Destination, states: Sequence[State], message_id: str, selector: Selector | None
    ) -> str | None:
        """Raises Conflict if unlike messages have the id. Only reading the whole queue can tell."""
        origins: dict[str, str] = {}
        async for row in rows(self._store.catalogue, queue, states):
            stored = row.found.envelope
            if is_named(stored, message_id) and (not selector or selector(stored.all_headers())):
                origins[handle_of(stored)] = stored.headers().get("original-destination", "")
                if len(origins) > _MOST_HANDLES:
                    break
        if len(origins) > 1:
            raise _ambiguity(origins)
        return next(iter(origins), None)

    async def _relocate_one(
        self, queue: Destination, states: Sequence[State], handle: str, decide: Decide
    ) -> int:
        """The first that has the handle, since identical messages share one."""
        pick: Move | None = None

        def if_first(stored: Envelope) -> Move | None:
            nonlocal pick
            if pick or not is_named(stored, handle):
                return None
            return (pick := decide(stored))

        async for count in self._store.editor.relocate(queue, states, if_first):
            if count:
                return count
            pick = None  # a consumer took it meanwhile
        return 0

    async def cancel_job(self, job_id: str) -> None:
        def decide(stored: Envelope) -> Move | None:
            return _DROP if stored.headers().get(JOB_ID_HEADER) == job_id else None

        if not sum([count async for count in self._store.editor.relocate(JOBS, _WAITING, decide)]):
            raise NotFound(f"no scheduled job {quoted(job_id)} is waiting")

    async def import_lines(self, name: str, lines: Iterable[bytes], first_number: int = 1) -> Progress:
        """Store an export, up to any line that is wrong. Messages keep their ids."""
        queue, total, size = new_queue(name, self._broker.settings), 0, 0
        waiting: list[_Imported] = []
        for number, line in enumerate(lines, first_number):
            try:
                text = unmarked(line)  # any line can be a file's first, since files get joined
                waiting += [self._imported(queue, text)] if text.strip() else []
            except (ClientError, FrameError) as error:
                if waiting:
                    yield total + await self._store_all(queue, waiting)
                raise ClientError(f"line {number}: {error}") from None
            size += len(line)
            if len(waiting) >= _IMPORTED_AT_ONCE or size >= _IMPORTED_BYTES_AT_ONCE:
                yield (total := total + await self._store_all(queue, waiting))
                waiting, size = [], 0
            elif number % _IMPORTED_AT_ONCE == 0:
                await asyncio.sleep(0)  # blank lines take time too
        yield total + await self._store_all(queue, waiting)

    def _imported(self, queue: Destination, line: bytes) -> _Imported:
        settings, exported = self._broker.settings, ExportedMessage.parse(line)
        message = exported.message()
        if len(message.body) > settings.max_body_size:
            raise ClientError("its body is over max_body_size")
        if len(encode_headers(message.headers)) > 2 * settings.max_header_size:  # the broker adds its own
            raise ClientError("its headers are over max_header_size")
        if misfit := objection(self._broker.policies.of(queue), message):
            raise ClientError(misfit)
        item = envelope.pack(message, exported.kept_id or next(self._broker.publisher.ids))
        return _Imported(item, message.expires, exported.due)

    async def _store_all(self, queue: Destination, messages: list[_Imported]) -> int:
        """All or nothing."""
        if messages:
            async with self._store.internal_lane() as lane:
                with lane.atomic():
                    for item, expires, due in messages:
                        lane.publish(Publish(queue, at=due or None), [item], expires)
        return len(messages)

    # Connections

    async def close_connection(self, connection_id: str) -> None:
        if not await self._listings.census.close_connection(connection_id):
            raise NotFound(f"there is no connection {quoted(connection_id)}")
