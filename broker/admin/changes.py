"""The operations that change something. All need an admin.

Those that can be long are generators of how many messages have been dealt with so far. They work in
atomic slices, so one that is abandoned part of the way has lost nothing.
"""

import base64
import binascii
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from broker.admin.listings import Listings, queue_named
from broker.delivery.broadcast import objection
from broker.delivery.scheduler import JOB_ID_HEADER, JOBS
from broker.delivery.selector import parse_selector
from broker.model.destination import Destination, Kind
from broker.model.errors import ClientError, Conflict, NotFound, quoted
from broker.model.message import GROUP_HEADER, HIGHEST_PRIORITY, LATEST_TIME, Flag, Message
from broker.store import envelope
from broker.store.catalogue import State
from broker.store.editor import Decide, Move
from broker.store.envelope import Envelope
from broker.store.steps import Publish
from frames import FrameError

Progress = AsyncGenerator[int, None]

_WAITING = (State.READY, State.DELAYED)
_DROP = Move(None)
_OF_THE_DEAD = ("original-destination", "original-queue", "originalExpiration", "dlqDeliveryFailureCause")
_NOT_STORED_AS_LINES = ("message-id", "expires", "priority", "redelivered", "delivery-count")
_NOT_THE_SENDERS = ("destination", "subscription", "ack", "receipt")


class _Record(BaseModel):
    """A line of an export, which is a MessageView. Only `body` is needed."""

    id: str = ""
    headers: dict[str, str] = Field(default_factory=dict)
    body: str
    encoding: str = Field("text", pattern="^(text|base64)$")
    due: int | None = Field(None, ge=0, le=LATEST_TIME)
    truncated: bool = False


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


def _group_flag(headers: dict[str, str]) -> int:
    return Flag.GROUPED if headers.get(GROUP_HEADER) else 0


class Changes:
    def __init__(self, listings: Listings) -> None:
        listings.permissions.check_admin()
        self._listings = listings
        self._hub = listings.hub
        self._store = listings.hub.store

    # Queues

    async def create(self, name: str) -> None:
        """A created queue stays, however long it is empty and unused."""
        if len(queue_named(name).name) > self._hub.settings.max_name_length or "," in name:
            raise ClientError("a queue's name has no comma, and is within max_name_length")
        await self._store.commits.call("mark", queue=queue_named(name), field="kept", on=True)

    async def set_paused(self, name: str, paused: bool) -> None:
        """A paused queue takes messages and hands none out."""
        queue = (await self._listings.existing(name)).queue
        await self._store.commits.call("mark", queue=queue, field="paused", on=paused)

    async def purge(self, name: str) -> Progress:
        """Drop what is ready or delayed."""
        async for total in _running_total(
            self._store.editor.purge((await self._listings.existing(name)).queue)
        ):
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
        chosen = _chooser(message_id, selector)
        return self._relocate(name, _WAITING, lambda stored: _DROP if chosen(stored) else None)

    def move(self, name: str, to: str, *, message_id: str = "", selector: str = "") -> Progress:
        """Move ready messages to the back of another queue."""
        if queue_named(name) == queue_named(to):
            raise ClientError("a queue's messages cannot be moved to itself")
        chosen, move = _chooser(message_id, selector), Move(queue_named(to))
        return self._relocate(name, [State.READY], lambda stored: move if chosen(stored) else None)

    def retry(self, name: str, *, message_id: str = "", selector: str = "") -> Progress:
        """Send dead letters back to their origins. One that a client sent here has none, whatever it says."""
        chosen = _chooser(message_id, selector)
        return self._relocate(
            name, [State.READY], lambda stored: self._revival(stored) if chosen(stored) else None
        )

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
            origin, envelope.pack(replace(message, headers=headers, flags=_group_flag(headers)), stored.id)
        )

    async def _relocate(self, name: str, states: Sequence[State], decide: Decide) -> Progress:
        queue = (await self._listings.existing(name)).queue
        async for total in _running_total(self._store.editor.relocate(queue, states, decide)):
            yield total

    async def cancel_job(self, job_id: str) -> None:
        def decide(stored: Envelope) -> Move | None:
            return _DROP if stored.headers().get(JOB_ID_HEADER) == job_id else None

        if not sum([count async for count in self._store.editor.relocate(JOBS, _WAITING, decide)]):
            raise NotFound(f"no scheduled job {quoted(job_id)} is waiting")

    async def import_messages(self, name: str, records: Sequence[Any]) -> None:
        """Store one slice of an export, all or nothing. Messages keep their ids."""
        queue = queue_named(name)
        items = [self._imported(queue, number, record) for number, record in enumerate(records, 1)]
        async with self._store.commits.errand() as lane:
            with lane.atomic():
                for item, expires, when in items:
                    lane.publish(when, partial(Publish, queue), item, expires)

    def _imported(self, queue: Destination, number: int, value: Any) -> tuple[bytes, int, dict[str, int]]:
        try:
            record = _Record.model_validate(value)
            given = record.headers
            body = (
                base64.b64decode(record.body, validate=True)
                if record.encoding == "base64"
                else record.body.encode()
            )
            headers = {
                name: text
                for name, text in given.items()
                if name not in _NOT_STORED_AS_LINES + _NOT_THE_SENDERS
            }
            if "content-length" in headers or b"\0" in body:
                headers["content-length"] = str(len(body))
            priority = min(max(0, int(given.get("priority", 4))), HIGHEST_PRIORITY)
            expires = min(max(0, int(given.get("expires", 0))), LATEST_TIME)
            message = Message(headers, body, priority, expires, _group_flag(headers))
            too_large = len(body) > self._hub.settings.max_body_size and "its body is over max_body_size"
            if misfit := too_large or objection(self._hub.policies.of(queue), message):
                raise ValueError(misfit)
            if record.truncated:
                raise ValueError("its body was cut short; use an export, not a browse")
            keeps_id = re.fullmatch(r"[0-9a-f-]{26}", record.id)
            item = envelope.pack(message, record.id.encode() if keeps_id else next(self._store.message_ids))
        except ValidationError as invalid:
            error = invalid.errors()[0]
            raise ClientError(
                f"message {number}: {'.'.join(map(str, error['loc']))} {error['msg'].lower()}"
            ) from None
        except (ValueError, binascii.Error, FrameError) as error:
            raise ClientError(f"message {number}: {error}") from None
        return item, expires, {"at": record.due} if record.due else {}

    # Connections

    async def close_connection(self, connection_id: str) -> None:
        if not await self._listings.census.close_connection(connection_id):
            raise NotFound(f"there is no connection {quoted(connection_id)}")
