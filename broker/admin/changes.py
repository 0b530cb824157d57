"""The operations that change something. All need an admin.

Those that can be long are generators of how many messages have been dealt with so far. They work in
atomic slices, so one that is abandoned part of the way has lost nothing.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from broker.admin.listings import Listings
from broker.admin.names import literal_queue, new_queue
from broker.admin.records import ExportedMessage
from broker.delivery.broadcast import objection
from broker.delivery.scheduler import JOB_ID_HEADER, JOBS
from broker.delivery.selector import parse_selector
from broker.model.destination import Destination, Kind
from broker.model.errors import ClientError, Conflict, NotFound, quoted
from broker.model.message import Flag, group_flags
from broker.store import envelope
from broker.store.catalogue import State
from broker.store.editor import Decide, Move
from broker.store.envelope import Envelope
from broker.store.publishing import Publish
from frames import FrameError, encode_headers

Progress = AsyncGenerator[int, None]

_WAITING = (State.READY, State.DELAYED)
_DROP = Move(None)
_OF_THE_DEAD = ("original-destination", "original-queue", "originalExpiration", "dlqDeliveryFailureCause")
_IMPORTED_AT_ONCE, _IMPORTED_BYTES_AT_ONCE = 250, 2**20


class _Imported(NamedTuple):
    item: bytes
    expires: int
    due: int | None


def _chooser(message_id: str, selector_text: str) -> Callable[[Envelope], bool]:
    selector = parse_selector(selector_text) if selector_text else None
    return lambda stored: (
        (not message_id or stored.id == message_id.encode())
        and (not selector or selector(stored.all_headers()))
    )


async def _running_total(slices: AsyncIterator[int]) -> Progress:
    total = 0
    async for count in slices:
        yield (total := total + count)
    yield total


class Changes:
    def __init__(self, listings: Listings) -> None:
        listings.permissions.check_admin()
        self._listings = listings
        self._hub = listings.hub
        self._store = listings.hub.store

    # Queues

    async def create(self, name: str) -> None:
        """A created queue stays, however long it is empty and unused."""
        queue = new_queue(name, self._hub.settings)
        await self._store.commits.call("mark", queue=queue, field="kept", on=True)

    async def set_paused(self, name: str, paused: bool) -> None:
        """A paused queue takes messages and hands none out."""
        queue = (await self._listings.existing(name)).queue
        await self._store.commits.call("mark", queue=queue, field="paused", on=paused)

    async def purge(self, name: str) -> Progress:
        """Drop what is ready or delayed."""
        queue = (await self._listings.existing(name)).queue
        async for total in _running_total(self._store.editor.purge(queue)):
            yield total

    async def delete(self, name: str) -> None:
        await self._delete((await self._listings.existing(name)).queue)

    async def delete_durable(self, durable_id: str) -> None:
        await self._store.commits.call("clock")  # any batch brings the bindings up to date
        if not self._hub.routes.topics_of(queue := Destination(Kind.DURABLE, durable_id)):
            raise NotFound(f"there is no durable subscription {quoted(durable_id)}")
        await self._delete(queue)

    async def _delete(self, queue: Destination) -> None:
        if not await self._store.commits.call("delete", queue=queue):
            raise Conflict(f"{quoted(queue.name)} has consumers; close their connections first, or purge it")

    # Messages. An empty `message_id` and `selector` choose all.

    def remove(self, name: str, *, message_id: str = "", selector: str = "") -> Progress:
        """Drop ready messages, and cancel delayed ones."""
        if not (message_id or selector):
            return self.purge(name)  # which need not read them
        return self._relocate(name, _WAITING, message_id, selector, lambda stored: _DROP)

    def move(self, name: str, to: str, *, message_id: str = "", selector: str = "") -> Progress:
        """Move ready messages to the back of another queue."""
        if literal_queue(name) == literal_queue(to):
            raise ClientError("a queue's messages cannot be moved to itself")
        move = Move(new_queue(to, self._hub.settings))
        return self._relocate(name, [State.READY], message_id, selector, lambda stored: move)

    def retry(self, name: str, *, message_id: str = "", selector: str = "") -> Progress:
        """Send dead letters back to their origins. One that a client sent here has none, whatever it says."""
        return self._relocate(name, [State.READY], message_id, selector, self._revival)

    def _revival(self, stored: Envelope) -> Move | None:
        if not stored.flags & Flag.DEAD:
            return None
        message = stored.message()
        path, shown = message.headers.get("original-queue"), message.headers.get("original-destination", "")
        origin = Destination.at(path) if path else Destination(Kind.QUEUE, shown.removeprefix("/queue/"))
        if origin.kind.is_temporary or (
            origin.kind is Kind.DURABLE and not self._hub.routes.topics_of(origin)
        ):
            return None
        headers = {name: value for name, value in message.headers.items() if name not in _OF_THE_DEAD}
        if origin.kind is Kind.DURABLE:
            headers["destination"] = shown
        return Move(
            origin, envelope.pack(replace(message, headers=headers, flags=group_flags(headers)), stored.id)
        )

    async def _relocate(
        self, name: str, states: Sequence[State], message_id: str, selector: str, decide: Decide
    ) -> Progress:
        chosen, queue = _chooser(message_id, selector), (await self._listings.existing(name)).queue
        slices = self._store.editor.relocate(
            queue, states, lambda each: decide(each) if chosen(each) else None
        )
        async with contextlib.aclosing(_running_total(slices)) as totals:
            async for total in totals:
                yield total
                if total and message_id:  # the rest of a long queue need not be read
                    return

    async def cancel_job(self, job_id: str) -> None:
        def decide(stored: Envelope) -> Move | None:
            return _DROP if stored.headers().get(JOB_ID_HEADER) == job_id else None

        if not sum([count async for count in self._store.editor.relocate(JOBS, _WAITING, decide)]):
            raise NotFound(f"no scheduled job {quoted(job_id)} is waiting")

    async def import_lines(self, name: str, lines: Iterable[bytes], first_number: int = 1) -> Progress:
        """Store an export, up to any line that is wrong. Messages keep their ids."""
        queue, total, size = new_queue(name, self._hub.settings), 0, 0
        waiting: list[_Imported] = []
        for number, line in enumerate(lines, first_number):
            try:
                waiting += [self._imported(queue, line)] if line.strip() else []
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
        settings, exported = self._hub.settings, ExportedMessage.parse(line)
        message = exported.message()
        if len(message.body) > settings.max_body_size:
            raise ClientError("its body is over max_body_size")
        if len(encode_headers(message.headers)) > 2 * settings.max_header_size:  # the broker adds its own
            raise ClientError("its headers are over max_header_size")
        if misfit := objection(self._hub.policies.of(queue), message):
            raise ClientError(misfit)
        item = envelope.pack(message, exported.kept_id or next(self._store.message_ids))
        return _Imported(item, message.expires, exported.due)

    async def _store_all(self, queue: Destination, messages: list[_Imported]) -> int:
        """All or nothing."""
        if messages:
            async with self._store.commits.errand() as lane:
                with lane.atomic():
                    for item, expires, due in messages:
                        lane.publish({"at": due} if due else {}, partial(Publish, queue), item, expires)
        return len(messages)

    # Connections

    async def close_connection(self, connection_id: str) -> None:
        if not await self._listings.census.close_connection(connection_id):
            raise NotFound(f"there is no connection {quoted(connection_id)}")
