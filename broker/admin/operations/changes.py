"""The operations that change something. All need an admin.

Those that can be long are generators of how many messages have been dealt with so far. They work in
atomic slices, so one that is abandoned part of the way has lost nothing.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from functools import partial

import structlog

from broker.admin.operations import dead_letters
from broker.admin.operations.browsing import rows
from broker.admin.operations.handles import handle_of, is_handle, is_named
from broker.admin.operations.importing import Import, topic_header
from broker.admin.operations.listings import Listings
from broker.admin.operations.names import address_of, destinations, stored_at
from broker.delivery.consumer.options import Durable
from broker.delivery.scheduler import JOB_ID_HEADER, JOBS
from broker.delivery.selector import Selector, parse_selector
from broker.model import envelope
from broker.model.destination import Destination, Kind
from broker.model.envelope import Envelope
from broker.model.errors import ClientError, Conflict, NotFound, quoted
from broker.store import Decide, Move, Route, State, calls

log = structlog.get_logger()

Progress = AsyncGenerator[int, None]

_WAITING = (State.READY, State.DELAYED)
_DROP = Move(None)
_MOST_HANDLES = 20  # to name in a refusal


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
        queue = await self._listings.target(name)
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

    async def create_durable(self, client_id: str, name: str, topics: str, selector: str, owner: str) -> str:
        """As its client's first SUBSCRIBE would. Returns its address. It never empties one that exists."""
        settings, queue = self._broker.settings, Durable.of_client(client_id, name).queue
        if max(len(client_id), len(name)) > settings.max_name_length:
            raise ClientError(f"a name is over {settings.max_name_length} characters (max_name_length)")
        routes = [Route(topic, selector) for topic in destinations(topics, settings)]
        if not all(route.pattern.kind in (Kind.TOPIC, Kind.ADVISORY) for route in routes):
            raise ClientError(f"{quoted(topics)} is not a topic, such as /topic/prices")
        if selector:
            parse_selector(selector)
        await self._store.run(calls.clock())  # any batch brings the bindings up to date
        if (old := self._broker.bindings.durables().get(queue)) and set(old) != set(routes):
            raise Conflict(f"{quoted(queue.name)} exists with another topic or selector; delete it first")
        await self._store.run(calls.bind(queue, routes, user=owner, admin=True))
        return address_of(queue)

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
            total += row.is_match and (
                not to_retry or dead_letters.origin_of(row.found.envelope, self._broker.bindings) is not None
            )
        return total

    def remove(
        self, name: str, *, message_id: str = "", selector: str = "", state: State | None = None
    ) -> Progress:
        """Drop ready messages, and cancel delayed ones."""
        if not (message_id or selector or state):
            return self.purge(name)  # which need not read them
        return self._relocate(name, [state] if state else _WAITING, message_id, selector, lambda _: _DROP)

    async def move(self, name: str, to: str, *, message_id: str = "", selector: str = "") -> Progress:
        """Move ready messages to the back of another queue."""
        if (source := stored_at(name)) == stored_at(to):
            raise ClientError("a queue's messages cannot be moved to itself")
        target = await self._listings.target(to)

        def decide(stored: Envelope) -> Move:
            if Kind.DURABLE not in (source.kind, target.kind):
                return Move(target)
            message = stored.message()
            topic = message.headers.pop("destination", "")
            if target.kind is Kind.DURABLE:
                message.headers["destination"] = topic_header(self._broker, target, topic)
            return Move(target, envelope.pack(message, stored.id))

        async for total in self._relocate(name, [State.READY], message_id, selector, decide):
            yield total

    def retry(self, name: str, *, message_id: str = "", selector: str = "") -> Progress:
        """Send dead letters back to their origins."""
        revival = partial(dead_letters.revival, bindings=self._broker.bindings)
        return self._relocate(name, [State.READY], message_id, selector, revival)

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

    async def importer(self, name: str, job: str = "") -> Import:
        """A topic or stream takes only scheduled jobs."""
        if name.startswith(("/topic/", "/stream/")):
            match destinations(name, self._broker.settings):
                case [Destination(Kind.TOPIC | Kind.STREAM) as target]:
                    return Import(self._broker, target, job)
        return Import(self._broker, await self._listings.target(name), job)

    # Connections

    async def close_connection(self, connection_id: str) -> None:
        if not await self._listings.census.close_connection(connection_id):
            raise NotFound(f"there is no connection {quoted(connection_id)}")
