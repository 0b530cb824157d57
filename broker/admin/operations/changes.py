"""Implements the operations that change something. Each leaves an entry in the audit log.

Those that can be long are generators of how many messages have been dealt with so far. They work in atomic
slices, so one that is abandoned part of the way has lost nothing.

An *extent* records which messages a queue had when it was counted. A change that is given one spares the
messages that have come since, so an operator loses only what they agreed to.
"""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from dataclasses import asdict, replace
from datetime import tzinfo
from functools import partial

import structlog

from broker.admin.operations.browsing import ALL, Filter, pending_list_of, rows
from broker.admin.operations.correcting import Correction, corrected
from broker.admin.operations.dead_letters import revived, true_origin
from broker.admin.operations.importing import Import, topic_header
from broker.admin.operations.listings import Listings
from broker.admin.operations.names import (
    ENTRY_ID,
    address_of,
    destinations,
    entry_at,
    handle_of,
    is_handle,
    is_named,
    stored_at,
)
from broker.admin.operations.scheduled import find_delayed
from broker.delivery.consumer.options import Durable
from broker.delivery.selector import parse_selector
from broker.model.destination import Destination, Kind, group_of
from broker.model.envelope import Envelope
from broker.model.errors import ClientError, Conflict, NeedsConsent, NotFound, quoted
from broker.model.message import USER_HEADER
from broker.store import Choice, Decide, Extent, Found, Move, Route, State, calls

log = structlog.get_logger()

Progress = AsyncGenerator[int, None]

_WAITING = (State.READY, State.DELAYED)
_DROP = Move(None)
_PLACES = {"first": "0-0", "last": "last", "next": "next"}  # These words name places in a stream.
_MOST_HANDLES = 20  # A refusal names at most this many handles.


def _ambiguity(origins: dict[str, str]) -> Conflict:
    """Returns the error for an id that several messages have.

    `origins` has each one's handle, and where it came from if it is a dead letter.
    """
    listed = [f"{handle} (from {quoted(origin)})" if origin else handle for handle, origin in origins.items()]
    handles = ", ".join(listed[:_MOST_HANDLES]) + (" and more" if len(listed) > _MOST_HANDLES else "")
    return Conflict(f"several messages have that id; give the handle of one instead: {handles}")


async def _running_total(slices: AsyncIterator[int]) -> Progress:
    """Turns the count of each slice into the total so far. It always yields at least once."""
    total = 0
    async for count in slices:
        total += count
        yield total
    yield total


def _in_use(queue: Destination) -> Conflict:
    name = queue.name if queue.kind is Kind.QUEUE else address_of(queue)
    return Conflict(f"{quoted(name)} has consumers; close their connections first, or purge it")


def _terms(message_id: str, wanted: Filter) -> dict[str, object]:
    """Returns the fields that tell the audit log which messages were chosen.

    The text that was searched for is a part of a message, and so is left out.
    """
    return {
        **asdict(wanted),
        "share": None,
        "id": message_id,
        "since": wanted.since or None,
        "any_spacing": None,
        "contains": bool(wanted.contains) or None,
    }


class Changes:
    """The changes that one user can make. Each raises Forbidden beyond what the user manages."""

    def __init__(self, listings: Listings) -> None:
        self._permissions = listings.permissions
        self._listings = listings
        self._actor = listings.actor
        self._broker = listings.broker
        self._store = listings.broker.store

    # Queues

    async def create(self, name: str) -> bool:
        """Creates a queue that stays, however long it is empty and unused. Returns whether it existed."""
        with self._actor.doing("create", name) as noted:
            (before,) = await self._store.catalogue.figures([await self._target(name)])
            await self._store.run(calls.mark(before.queue, "kept", True))
            noted["existed"] = before.exists or None
        return before.exists

    async def set_paused(self, name: str, paused: bool) -> None:
        """Pauses or resumes a queue. A paused queue takes messages and hands none out."""
        with self._actor.doing("pause" if paused else "resume", name):
            await self._store.run(calls.mark(await self._queue(name), "paused", paused))

    async def _managed(self, name: str) -> Destination:
        """Returns the existing queue of any kind or stream of that name, if the user may change it."""
        await self._listings.check_manage(stored_at(name))
        return (await self._listings.existing(name)).queue

    async def _target(self, name: str) -> Destination:
        await self._listings.check_manage(stored_at(name))
        return await self._listings.target(name)

    async def _chosen(self, name: str, wanted: Filter) -> tuple[Destination, Filter]:
        """Returns the queue of that name, and a filter that also keeps to the user's share if it has one."""
        if await self._listings.has_a_share(queue := stored_at(name)):
            return queue, replace(wanted, share=self._listings.may_manage)
        return await self._queue(name), wanted

    async def _queue(self, name: str) -> Destination:
        """Does as `_managed`, and refuses a stream."""
        if (queue := await self._managed(name)).kind is Kind.STREAM:
            raise ClientError(
                "a stream can be trimmed, purged or deleted; for anything else, name one of its groups"
            )
        return queue

    def purge(self, name: str, extent: str = "") -> Progress:
        """Drops what is ready or delayed, or a stream's entries."""

        async def slices() -> AsyncIterator[int]:
            queue = await self._managed(name)
            async for count in self._store.editor.purge(queue, await self._extent(queue, extent)):
                yield count

        return self._actor.counting("purge", name, _running_total(slices()))

    async def _extent(self, queue: Destination, text: str) -> Extent:
        """Returns the extent that a count gave, or else the queue's present one."""
        return Extent.parse(text, queue) if text else await self._store.editor.extent(queue)

    async def delete(self, name: str, extent: str = "") -> None:
        """Deletes a queue that has no consumers, or a stream together with its groups.

        With an extent, it raises NeedsConsent if there are newer messages.
        """
        with self._actor.doing("delete", name) as noted:
            queue, view = await self._managed(name), await self._listings.queue(name)
            groups: list[Destination] = []
            if queue.kind is Kind.STREAM:
                _, lags = await self._store.catalogue.stream(queue)
                groups = [group_of(queue, group) for group in lags]
            for figures in await self._store.catalogue.figures([*groups, queue]):
                if figures.is_in_use:
                    raise _in_use(figures.queue)
            expected = await self._check_extent(queue, extent)
            for group in groups:
                if not await self._store.run(calls.delete(group)):
                    raise _in_use(group)
            # Once its groups have gone, it is too late to spare a stream.
            if not await self._store.editor.delete(queue, {} if groups else expected):
                await self._check_extent(queue, extent)
                raise _in_use(queue)
            noted["count"] = view.ready + view.delayed

    async def _check_extent(self, queue: Destination, extent: str) -> dict[str, int]:
        """Raises NeedsConsent if messages have come since the extent, when one is given.

        It returns the counters that will show if a message comes after this check.
        """
        if not extent:
            return {}
        now = await self._store.editor.extent(queue, is_count=False)
        if Extent.parse(extent, queue).is_outgrown_by(now):
            raise NeedsConsent(f"messages have come to {quoted(address_of(queue))} since it was counted")
        return {"enqueued": now.enqueued, "sequence": now.sequence}

    def trim(self, name: str, keep: int | None, before: str, zone: tzinfo) -> Progress:
        """Drops a stream's entries from before an id or a time, or all but the newest `keep`."""

        async def slices() -> AsyncIterator[int]:
            if (keep is None) == (not before):
                raise ClientError("give either keep or before")
            if stored_at(name).kind is not Kind.STREAM:
                raise ClientError("only a stream can be trimmed; write /stream/NAME")
            stream = await self._managed(name)
            first_kept = entry_at(before, zone) if before else ""
            async for count in self._store.editor.trim(stream, keep=keep or 0, before=first_kept):
                yield count

        return self._actor.counting("trim", name, _running_total(slices()), keep=keep, before=before)

    async def rewind(self, name: str, to: str, zone: tzinfo) -> None:
        """Makes a group read on from "first", "last", "next", an entry id or a time."""
        with self._actor.doing("rewind", name, to=to):
            if stored_at(name).kind is not Kind.GROUP:
                raise ClientError("only a stream's group can be rewound; write /group/STREAM/GROUP")
            group = await self._queue(name)
            place = _PLACES.get(to.strip().lower()) or entry_at(to, zone)
            if ENTRY_ID.fullmatch(to.strip()) and await self._store.catalogue.is_yet_to_come(group, place):
                raise ClientError(f"{quoted(to)} is in the future, so the group would skip new entries")
            await self._store.editor.rewind(group, place)

    async def create_durable(
        self, client_id: str, name: str, topics: str, selector: str, owner: str
    ) -> tuple[str, bool]:
        """Creates a durable subscription as its client's first SUBSCRIBE would.

        It returns the subscription's address, and whether it existed. Unlike a SUBSCRIBE, it never
        empties one that exists with other terms, but raises Conflict.
        """
        settings, queue = self._broker.settings, Durable.of_client(client_id, name).queue
        if max(len(client_id), len(name)) > settings.max_name_length:
            raise ClientError(f"a name is over {settings.max_name_length} characters (max_name_length)")
        routes = [Route(topic, selector) for topic in destinations(topics, settings)]
        if not all(route.pattern.kind in (Kind.TOPIC, Kind.ADVISORY) for route in routes):
            raise ClientError(f"{quoted(topics)} is not a topic, such as /topic/prices")
        if selector:
            parse_selector(selector)
        with self._actor.doing("create", address_of(queue)):
            for route in routes:
                self._permissions.check_manage(route.pattern)
            old = (await self._listings.bindings()).durables().get(queue)
            if old and set(old) != set(routes):
                raise Conflict(f"{quoted(queue.name)} exists with another topic or selector; delete it first")
            await self._store.run(calls.bind(queue, routes, calls.Maker(owner, may_share=True)))
        return address_of(queue), bool(old)

    async def discard_page(self, page: str) -> int:
        """Gives up the messages of a page that cannot be read, so that its queue goes on."""
        with self._actor.doing("discard-page", page) as noted:
            self._permissions.check_admin()
            queue, count = await self._store.discard_page(page)
            noted["count"] = count
        log.warning("a page was given up", page=page, queue=str(queue), messages=count)
        return count

    # The next operations choose messages. A `message_id`, which may be a handle, chooses one at most.

    def remove(
        self,
        name: str,
        message_id: str = "",
        wanted: Filter = ALL,
        state: State | None = None,
        extent: str = "",
    ) -> Progress:
        """Drops the chosen ready messages, and cancels the chosen delayed ones."""
        if wanted == ALL and not (message_id or state) and self._may_be_managed(name):
            return self.purge(name, extent)  # A purge need not read the messages.
        states = [state] if state else _WAITING
        progress = self._remove(name, states, message_id, wanted, extent)
        return self._actor.counting("remove", name, progress, **_terms(message_id, wanted))

    def _may_be_managed(self, name: str) -> bool:
        """Whether the name is anything but a queue that the user does not manage, and has a share of."""
        return stored_at(name).kind is not Kind.QUEUE or self._permissions.may_manage(stored_at(name))

    async def _remove(
        self, name: str, states: Sequence[State], message_id: str, wanted: Filter, extent: str
    ) -> Progress:
        """Does the work of `remove`, and records it for the checkpoints of imports and replays."""
        (queue, _), editor, removed = await self._chosen(name, wanted), self._store.editor, 0
        counted = await self._extent(queue, extent)
        async for total in self._relocate(name, states, message_id, wanted, lambda _: _DROP, str(counted)):
            if total and not removed:
                await editor.note_thinned(queue, counted)
            removed = total
            yield removed
        if removed:
            await editor.note_removed(queue, counted, removed)

    def move(
        self, name: str, to: str, message_id: str = "", wanted: Filter = ALL, extent: str = ""
    ) -> Progress:
        """Moves the chosen ready messages to the back of another queue.

        A dead letter that is moved to where it came from is live again, as after a retry.
        """
        progress = self._move(name, to, message_id, wanted, extent)
        return self._actor.counting("move", name, progress, to=to, **_terms(message_id, wanted))

    async def _move(self, name: str, to: str, message_id: str, wanted: Filter, extent: str) -> Progress:
        if (source := stored_at(name)) == stored_at(to):
            raise ClientError("a queue's messages cannot be moved to itself")
        target = await self._target(to)

        def decide(stored: Envelope) -> Move:
            if true_origin(stored) == target:
                return Move(target, revived(stored, target))
            if Kind.DURABLE not in (source.kind, target.kind):
                return Move(target)
            headers = stored.headers()
            topic = headers.pop("destination", "")
            if target.kind is Kind.DURABLE:
                headers["destination"] = topic_header(self._broker, target, topic)
            return Move(target, stored.repacked(headers))

        async for total in self._relocate(name, [State.READY], message_id, wanted, decide, extent):
            yield total

    def retry(self, name: str, message_id: str = "", wanted: Filter = ALL, extent: str = "") -> Progress:
        """Sends the chosen dead letters back to their origins."""
        progress = self._retry(name, message_id, wanted, extent)
        return self._actor.counting("retry", name, progress, **_terms(message_id, wanted))

    async def _retry(self, name: str, message_id: str, wanted: Filter, extent: str) -> Progress:
        origins, total = await self._listings.origins(), 0
        queue, _ = await self._chosen(name, wanted)
        extent = str(await self._extent(queue, extent))  # Every pass uses the same extent.
        # Dead letters from streams' groups wait for another pass, once those groups are known to exist.
        while True:
            before = total
            async for count in self._relocate(
                name, [State.READY], message_id, wanted, origins.move_back, extent
            ):
                total = before + count
                yield total
            if (message_id and total) or not await origins.look_up_groups():
                return

    async def correct(self, name: str, message_id: str, correction: Correction) -> str:
        """Sends a dead letter back with another body or other headers, and returns the address it went to.

        One atomic step removes the original and stores the new form, and only if the original is still there.
        So of two who correct it at once, one succeeds and the other gets NotFound.
        """
        terms = {"body": correction.body is not None or None, "headers": ", ".join(correction.headers)}
        with self._actor.doing("correct", name, id=message_id, **terms) as noted:
            queue, wanted = await self._chosen(name, ALL)
            gone = NotFound(f"no message {quoted(message_id)} is ready in {quoted(address_of(queue))}")
            handle: str | None = message_id
            if not is_handle(message_id):
                handle = await self._only_handle(queue, [State.READY], message_id, wanted)
            if not (handle and (dead := await self._first_ready(queue, replace(wanted, id=handle)))):
                raise gone
            origins = await self._listings.origins()
            if not (await origins.is_retryable(dead) and (origin := true_origin(dead))):
                raise Conflict("it is not a dead letter, or has no origin that you can send it back to")
            noted |= {"to": address_of(origin), "sender": dead.headers().get(USER_HEADER)}
            move = Move(origin, await corrected(self._listings, dead, origin, correction))
            if not await self._relocate_one(queue, [State.READY], handle, Choice(lambda _: move)):
                raise gone
            noted["count"] = 1
        return address_of(origin)

    async def _first_ready(self, queue: Destination, wanted: Filter) -> Envelope | None:
        async with contextlib.aclosing(rows(self._store, queue, [State.READY], wanted=wanted)) as found:
            return await anext((row.found.envelope async for row in found if row.is_match), None)

    async def release(self, name: str, message_id: str, connection: str) -> int:
        """Requeues all that is held by the consumer of one message, by one connection, or by everyone.

        Such a consumer gets nothing more until it answers, since it would only take the same messages again.
        """
        with self._actor.doing("release", name, id=message_id, connection=connection) as noted:
            queue, pending_list, stored_id = await self._queue(name), "", ""
            if message_id:
                async for row in rows(self._store, queue, [State.PENDING]):
                    if is_named(row.found.envelope, message_id):
                        pending_list, stored_id = pending_list_of(row.found), message_id.partition(".")[0]
                        break
                else:
                    raise NotFound(f"no message {quoted(message_id)} is pending there")
            noted["count"] = count = await self._listings.census.release(
                queue, connection, pending_list, stored_id
            )
        return count

    async def _relocate(
        self, name: str, states: Sequence[State], message_id: str, wanted: Filter, decide: Decide, extent: str
    ) -> Progress:
        """Moves or drops each chosen message as `decide` says. Removing, moving and retrying all use it."""
        queue, wanted = await self._chosen(name, wanted)

        def if_chosen(stored: Envelope) -> Move | None:
            return decide(stored) if wanted.fits(stored) else None

        has_text = partial(wanted.is_in_body, self._store) if wanted.contains else None
        if not message_id:
            counted = await self._extent(queue, extent)
            slices = self._store.editor.relocate(queue, states, Choice(if_chosen, has_text), counted)
            async for total in _running_total(slices):
                yield total
        elif is_handle(message_id):
            yield await self._relocate_one(queue, states, message_id, Choice(if_chosen, has_text))
        elif handle := await self._only_handle(queue, states, message_id, wanted):
            yield await self._relocate_one(queue, states, handle, Choice(decide))
        else:
            yield 0

    async def _only_handle(
        self, queue: Destination, states: Sequence[State], message_id: str, wanted: Filter
    ) -> str | None:
        """Returns the handle of the wanted message with this id, or None if there is none.

        It raises Conflict if unlike messages have the id, which only reading the whole queue can tell.
        """
        origins: dict[str, str] = {}
        async for row in rows(self._store, queue, states):
            stored = row.found.envelope
            if (
                is_named(stored, message_id)
                and wanted.fits(stored)
                and await wanted.is_in_body(self._store, stored)
            ):
                origins[handle_of(stored)] = stored.headers().get("original-destination", "")
                if len(origins) > _MOST_HANDLES:
                    break
        if len(origins) > 1:
            raise _ambiguity(origins)
        return next(iter(origins), None)

    async def _relocate_one(
        self, queue: Destination, states: Sequence[State], handle: str, choice: Choice
    ) -> int:
        """Moves or drops the first message that has the handle, and returns 1, or 0 if it did not.

        It stops at the first because identical messages share a handle.
        """
        has_picked = False

        def if_named(stored: Envelope) -> Move | None:
            return choice.decide(stored) if not has_picked and is_named(stored, handle) else None

        async def is_picked(stored: Envelope) -> bool:
            nonlocal has_picked
            has_picked = not choice.confirm or await choice.confirm(stored)
            return has_picked

        async for count in self._store.editor.relocate(queue, states, Choice(if_named, is_picked)):
            if count:
                return count
            has_picked = False  # A consumer took it meanwhile, so the search goes on.
        return 0

    async def cancel(self, job_id: str) -> None:
        """Cancels a job or a delayed message, by the id under which it is listed."""
        if delayed := await find_delayed(self._listings, job_id):
            await self._cancel_delayed(*delayed)
        else:
            await self._cancel_job(job_id)

    async def _cancel_delayed(self, queue: Destination, found: Found) -> None:
        editor, message_id = self._store.editor, found.envelope.id.decode(errors="replace")
        with self._actor.doing("remove", address_of(queue), id=message_id) as noted:
            await self._listings.check_manage(queue)
            counted = await editor.extent(queue)
            if not await editor.relocate_one(queue, found, _DROP):
                raise NotFound(f"message {quoted(message_id)} is no longer delayed")
            noted["count"] = 1
            await editor.note_thinned(queue, counted)
            await editor.note_removed(queue, counted, 1)

    async def _cancel_job(self, job_id: str) -> None:
        """Removes every turn of the job, whether it is waiting or a node is about to fire it."""
        jobs = self._store.jobs
        with self._actor.doing("cancel", job_id):
            turns = [] if self._permissions.admin else await jobs.turns(job_id)
            may_cancel = self._permissions.admin or (turns and all(map(self._listings.is_own_job, turns)))
            if not (may_cancel and await jobs.cancel(job_id)):
                raise NotFound(f"no scheduled job {quoted(job_id)} is waiting")

    async def importer(self, name: str, job: str = "") -> Import:
        """Returns an import into the named target. A topic or stream takes only scheduled jobs.

        It needs an admin, since its lines may name any sender and any origin.
        """
        self._permissions.check_admin()
        if name.startswith(("/topic/", "/stream/")):
            match destinations(name, self._broker.settings):
                case [Destination(Kind.TOPIC | Kind.STREAM) as target]:
                    return Import(self._broker, target, job)
        return Import(self._broker, await self._listings.target(name), job)

    def import_lines(
        self, importer: Import, lines: Iterable[bytes], first_number: int, is_last: bool
    ) -> Progress:
        return self._actor.counting("import", importer.address, importer.run(lines, first_number, is_last))

    # Connections

    async def close_connection(self, connection_id: str) -> None:
        with self._actor.doing("close", connection_id):
            self._permissions.check_admin()
            if not await self._listings.census.close_connection(connection_id):
                raise NotFound(f"there is no connection {quoted(connection_id)}")
