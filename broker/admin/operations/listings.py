"""The operations that only look. A user sees what they may read."""

import contextlib
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar
from urllib.parse import unquote

from broker.access import Permissions
from broker.admin.operations.browsing import Rows, rows
from broker.admin.operations.census import Census
from broker.admin.operations.names import address_of, check_prefix, new_queue, stored_at
from broker.admin.operations.views import (
    TOTALS,
    ConnectionView,
    DurableView,
    GroupView,
    NodeView,
    Overview,
    Page,
    QueueView,
    StreamView,
    TopicView,
)
from broker.delivery.broker import Broker
from broker.delivery.scheduler import JOBS
from broker.model.destination import Destination, Kind, group_of, stream_and_group
from broker.model.errors import ClientError, Forbidden, NotFound, quoted
from broker.model.glob import Glob
from broker.store import Figures, Route, State, calls

T = TypeVar("T", QueueView, StreamView, TopicView)

_DESCRIBED_AT_ONCE = 250


def _page(items: list[T], limit: int) -> Page[T]:
    return Page(items[:limit], items[limit - 1].name if len(items) > limit else None)


def _durable_view(figures: Figures, routes: Sequence[Route]) -> DurableView:
    spelling, *parts = map(unquote, figures.queue.name.split("/"))
    client_id, name = parts if spelling == "client" else ("", parts[0])
    topics = [str(route.pattern) for route in routes]
    return DurableView(figures.queue.name, client_id, name, topics, routes[0].selector, QueueView.of(figures))


@dataclass(slots=True)
class Listings:
    broker: Broker
    census: Census
    permissions: Permissions

    # Queues

    async def queues(self, glob: str = "*", after: str = "", limit: int = 1000) -> Page[QueueView]:
        found: list[QueueView] = []
        async with contextlib.aclosing(self.each_queue(glob, after)) as pages:
            async for views in pages:
                found += views
                if len(found) > limit:
                    break
        return _page(found, limit)

    async def each_queue(self, glob: str = "*", after: str = "") -> AsyncGenerator[list[QueueView], None]:
        """Every match, in order of name, a slice at a time."""
        async for names in self._names(Kind.QUEUE, glob.removeprefix("/queue/"), after):
            yield [
                self._view(each) for each in await self.broker.store.catalogue.figures(names) if each.exists
            ]

    async def queue(self, name: str) -> QueueView:
        """Of any kind. A group's `ready` includes the entries that it has yet to read. Raises NotFound."""
        figures = await self.existing(name, figures_only=True)
        view, (stream, group) = self._view(figures), stream_and_group(figures.queue)
        if figures.queue.kind not in (Kind.STREAM, Kind.GROUP):
            return view
        length, lags = await self.broker.store.catalogue.stream(stream)
        unread = lags.get(group) if group else length
        return replace(view, ready=view.ready + (length if unread is None else unread))

    async def existing(self, name: str, *, figures_only: bool = False) -> Figures:
        """Of something whose messages the user may read, or with `figures_only` may count."""
        queue, catalogue = stored_at(name), self.broker.store.catalogue
        sources = await self._sources_of(queue)
        for source in () if figures_only and self.permissions.monitor else sources:
            self.permissions.check_read(source)
        (figures,) = await catalogue.figures([queue])
        exists = bool(sources) if queue.kind is Kind.DURABLE else figures.exists
        if queue.kind in (Kind.STREAM, Kind.GROUP):
            length, lags = await catalogue.stream(sources[0])
            group = stream_and_group(queue)[1]
            exists = group in lags if group else exists or bool(length or lags)
        if not exists:
            noun = "durable subscription" if queue.kind is Kind.DURABLE else queue.kind
            raise NotFound(f"there is no {noun} {quoted(address_of(queue).split('/', 2)[2])}")
        if not (figures_only or self.permissions.admin or figures.owner in ("", self.permissions.name)):
            raise Forbidden("the durable subscription belongs to another user")
        return figures

    async def _sources_of(self, queue: Destination) -> list[Destination]:
        """The destinations whose grants cover it. A durable subscription that does not exist has none."""
        if queue.kind is Kind.DURABLE:
            await self.broker.store.run(calls.clock())  # any batch brings the bindings up to date
            return self.broker.bindings.topics_of(queue)
        return [stream_and_group(queue)[0] if queue.kind is Kind.GROUP else queue]

    async def target(self, name: str) -> Destination:
        """Where messages may be put: any queue, or a durable subscription or group that exists."""
        if stored_at(name).kind in (Kind.DURABLE, Kind.GROUP):
            return (await self.existing(name)).queue
        queue = new_queue(name, self.broker.settings)
        (figures,) = await self.broker.store.catalogue.figures([queue])
        if name == queue.name and not figures.exists:
            check_prefix(name)
            if await self._sources_of(Destination(Kind.DURABLE, name)):
                raise ClientError(f"{quoted(name)} is a durable subscription's id; put /durable/ before it")
        return queue

    def _view(self, figures: Figures) -> QueueView:
        return QueueView.of(
            figures, dead_letters=self.broker.policies.of(figures.queue).retry.dead_letters is None
        )

    async def _names(self, kind: Kind, text: str, after: str) -> AsyncIterator[list[Destination]]:
        glob = Glob(text)
        async for page in self.broker.store.catalogue.queues(glob.prefix, after, kind):
            yield [each for each in page if glob.matches(each.name) and self.permissions.may_read(each)]

    async def overview(self, visit: Callable[[list[QueueView]], None] | None = None) -> Overview:
        """It reads every queue, so it takes time in proportion to their number. `visit` sees each slice."""
        catalogue = self.broker.store.catalogue
        totals = Counter(await catalogue.past_totals() if self.permissions.admin else {})
        sums, rates = Counter[str](), [0.0, 0.0]
        async for views in self.each_queue():
            if visit:
                visit(views)
            for view in views:
                totals.update(view.totals)
                sums.update(queues=1, ready=view.ready, pending=view.pending, delayed=view.delayed)
                sums.update(consumers=view.consumers)
                rates = [rates[0] + view.enqueue_rate, rates[1] + view.ack_rate]
        used, most = await catalogue.memory()
        return Overview(
            **{name: sums[name] for name in ("queues", "ready", "pending", "delayed", "consumers")},
            enqueue_rate=rates[0],
            ack_rate=rates[1],
            totals={name: totals[name] for name in TOTALS},
            redis_memory=used,
            redis_max_memory=most,
        )

    # Messages

    async def messages(
        self, name: str, states: Sequence[State], after: str = "", since: int = 0, selector: str = ""
    ) -> Rows:
        """A queue's messages, oldest first in each state."""
        queue = (await self.existing(name)).queue
        return rows(self.broker.store.catalogue, queue, states, after, since, selector)

    def scheduled_jobs(self, after: str = "") -> Rows:
        """Repeating messages, and delayed ones for topics and streams. `scheduledJobId` names each."""
        self.permissions.check_admin()
        return rows(self.broker.store.catalogue, JOBS, [State.DELAYED], after)

    # Other destinations

    async def streams(self, glob: str = "*", after: str = "", limit: int = 1000) -> Page[StreamView]:
        found: list[StreamView] = []
        async for names in self._names(Kind.STREAM, glob.removeprefix("/stream/"), after):
            found += [await self._stream(name) for name in names[: limit + 1 - len(found)]]
            if len(found) > limit:
                break
        return _page(found, limit)

    async def _stream(self, stream: Destination) -> StreamView:
        catalogue = self.broker.store.catalogue
        length, lags = await catalogue.stream(stream)
        own, *groups = await catalogue.figures([stream, *(group_of(stream, name) for name in lags)])
        views = [
            GroupView(
                name,
                address_of(each.queue),
                None if lag is None else lag + each.ready,
                each.pending,
                each.delayed,
                each.consumers,
            )
            for (name, lag), each in zip(lags.items(), groups, strict=True)
        ]
        return StreamView(stream.name, length, own.total("enqueued"), own.total("trimmed"), views)

    async def topics(self, glob: str = "*", after: str = "", limit: int = 1000) -> Page[TopicView]:
        wanted = Glob(glob.removeprefix("/topic/"))
        found = [
            topic
            for topic in await self.census.topics()
            if topic.name > after and wanted.matches(topic.name)
            if self.permissions.may_read(Destination(Kind.TOPIC, topic.name))
        ]
        return _page(found, limit)

    async def durables(self, glob: str = "*", after: str = "", limit: int = 1000) -> Page[DurableView]:
        """`glob` is matched against the id."""
        await self.broker.store.run(calls.clock())  # any batch brings the bindings up to date
        wanted, readable = Glob(glob), self.permissions.may_read
        routes = {
            queue: routes
            for queue, routes in sorted(self.broker.bindings.durables().items())
            if queue.name > after
            and wanted.matches(queue.name)
            and all(readable(each.pattern) for each in routes)
        }
        queues, views = list(routes)[:limit], []
        for start in range(0, len(queues), _DESCRIBED_AT_ONCE):
            for figures in await self.broker.store.catalogue.figures(
                queues[start : start + _DESCRIBED_AT_ONCE]
            ):
                views.append(_durable_view(figures, routes[figures.queue]))
        return Page(views, queues[-1].name if len(routes) > limit else None)

    # Connections and nodes

    async def connections(
        self, after: str = "", limit: int = 500, of: Destination | None = None
    ) -> Page[ConnectionView]:
        """An admin sees everyone's, and others their own. `of` keeps only its consumers."""
        user = None if self.permissions.admin else self.permissions.name
        found = await self.census.connections(after, limit + 1, user, of.path if of else None)
        return Page(found[:limit], found[limit - 1].id if len(found) > limit else None)

    async def nodes(self) -> list[NodeView]:
        return await self.census.nodes()
