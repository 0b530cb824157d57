"""Implements the operations that only look. A user sees what they may read, and a monitor every figure."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar
from urllib.parse import unquote

from broker.access import Actor, Permissions
from broker.admin.operations.browsing import ALL, OLDEST_FIRST, Filter, Order, Rows, rows
from broker.admin.operations.census import Census
from broker.admin.operations.dead_letters import Origins
from broker.admin.operations.names import (
    address_of,
    check_prefix,
    destinations,
    new_queue,
    respelling_of,
    stored_at,
)
from broker.admin.operations.views import (
    TOTALS,
    ConnectionView,
    DurableView,
    GroupView,
    HolderView,
    NodeView,
    Overview,
    Page,
    QueueView,
    StreamView,
    SubscriberView,
    TopicView,
)
from broker.config.profile import in_public
from broker.delivery.broker import Broker
from broker.delivery.publishing.bindings import Bindings
from broker.model.destination import Destination, Kind, group_of, stream_and_group
from broker.model.envelope import Envelope
from broker.model.errors import ClientError, Forbidden, NotFound, quoted
from broker.model.job import Job
from broker.model.pattern import Glob, Pattern, PatternIndex
from broker.store import Figures, Route, State, calls

T = TypeVar("T", QueueView, StreamView, TopicView)

_DESCRIBED_AT_ONCE = 250


def _page(items: list[T], limit: int) -> Page[T]:
    """Makes a page of the first `limit` items. Any item beyond those shows that there is a next page."""
    return Page(items[:limit], items[limit - 1].name if len(items) > limit else None)


def _page_of_topics(topics: list[TopicView], glob: str, after: str, limit: int) -> Page[TopicView]:
    wanted = Glob(glob.removeprefix("/topic/"))
    return _page([each for each in topics if each.name > after and wanted.matches(each.name)], limit)


def _durable_view(queue: QueueView, routes: Sequence[Route]) -> DurableView:
    spelling, *parts = map(unquote, queue.name.split("/"))
    client_id, name = parts if spelling == "client" else ("", parts[0])
    topics = [str(route.pattern) for route in routes]
    return DurableView(queue.name, client_id, name, topics, routes[0].selector, queue)


@dataclass(slots=True)
class Listings:
    """The view that one user has of the broker, for one request."""

    broker: Broker
    census: Census
    permissions: Permissions
    actor: Actor
    _longest_holds: dict[str, float] | None = None  # The nodes are asked once, when first needed.

    # Queues

    async def queues(self, glob: str = "*", after: str = "", limit: int = 1000) -> Page[QueueView]:
        found: list[QueueView] = []
        async with contextlib.aclosing(self.each_queue(glob, after)) as pages:
            async for views in pages:
                found += views
                if len(found) > limit:
                    break
        return _page(found, limit)

    async def each_queue(
        self, glob: str = "*", after: str = "", search: str = ""
    ) -> AsyncGenerator[list[QueueView], None]:
        """Yields every queue that matches, in order of name, a slice at a time.

        `search` keeps those with that text in their name, in any case.
        """
        async for names in self.names(Kind.QUEUE, glob.removeprefix("/queue/"), after):
            wanted = (
                [each for each in names if search.casefold() in str(each).casefold()] if search else names
            )
            yield [
                await self._view(each)
                for each in await self.broker.store.catalogue.figures(wanted)
                if each.exists
            ]

    async def queue(self, name: str) -> QueueView:
        """Describes a queue of any kind, or a stream, and raises NotFound if there is none.

        A group's `ready` includes the entries that it has yet to read.
        """
        if not self.permissions.monitor and await self.has_only_a_share(stored_at(name)):
            return await self._view_of_share(stored_at(name))
        figures = await self.existing(name, figures_only=True)
        if figures.queue.kind not in (Kind.STREAM, Kind.GROUP):
            return await self._view(figures)
        stream, group = stream_and_group(figures.queue)
        length, lags = await self.broker.store.catalogue.stream(stream)
        if not group:  # A stream is deleted with its groups, so it is in use if they are.
            groups = await self.broker.store.catalogue.figures([group_of(stream, each) for each in lags])
            figures = replace(figures, is_in_use=any(each.is_in_use for each in (figures, *groups)))
        return await self._view(figures, length if (lag := lags.get(group)) is None else lag)

    async def existing(self, name: str, *, figures_only: bool = False) -> Figures:
        """Returns the figures of a queue of any kind or a stream, or raises NotFound.

        It raises Forbidden unless the user may read its messages, or with `figures_only` may count them.
        """
        queue, catalogue = stored_at(name), self.broker.store.catalogue
        sources = await self._sources_of(queue)
        if not (figures_only and self.permissions.monitor):
            for source in sources:
                self.permissions.check_read(source)
        (figures,) = await catalogue.figures([queue])
        exists = bool(sources) if queue.kind is Kind.DURABLE else figures.exists
        if queue.kind in (Kind.STREAM, Kind.GROUP):
            length, lags = await catalogue.stream(sources[0])
            group = stream_and_group(queue)[1]
            if group:
                exists = group in lags
            elif length or lags:
                exists = True
        if not exists:
            noun = "durable subscription" if queue.kind is Kind.DURABLE else queue.kind
            shown = address_of(queue).split("/", 2)[2]
            raise NotFound(f"there is no {noun} {quoted(shown)}{respelling_of(name)}")
        if not (figures_only or self.permissions.admin):
            is_anothers = queue.kind is Kind.DURABLE and figures.owner not in ("", self.permissions.name)
            if is_anothers and not self.permissions.may_share([*sources]):
                raise Forbidden("the durable subscription belongs to another user")
            (await self.bindings()).check_topics(self.permissions, queue)
        return figures

    def may_manage(self, queue: Destination) -> bool:
        """Whether the user may change a destination of any kind, by the node's copy of the bindings."""
        permissions, topics = self.permissions, self.broker.bindings.topics_of(queue)
        if permissions.admin:
            return True
        if queue.kind is Kind.DURABLE:
            return bool(topics) and all(map(permissions.may_manage, topics))
        subject = stream_and_group(queue)[0] if queue.kind is Kind.GROUP else queue
        collected = (topic for topic in topics if topic.kind.is_topic)
        return permissions.may_manage(subject) and all(map(permissions.may_read, collected))

    async def check_manage(self, queue: Destination) -> None:
        if not self.permissions.admin:
            await self.bindings()
        if not self.may_manage(queue):
            raise Forbidden(
                f"user {quoted(self.permissions.name)} may not manage {quoted(address_of(queue))}"
            )

    # A manager's *share* of a dead-letter queue is the dead letters that came from what it manages.

    async def has_a_share(self, queue: Destination) -> bool:
        """Whether the queue is a dead-letter queue that the user does not manage, and may have a share of."""
        if not self.permissions.is_manager or queue.kind is not Kind.QUEUE or self.permissions.admin:
            return False
        await self.broker.store.catalogue.figures([queue])  # This brings its definition up to date.
        await self.bindings()
        return not self.may_manage(queue) and self.broker.policies.of(queue).retry.dead_letters is None

    async def has_only_a_share(self, queue: Destination) -> bool:
        """Whether the user may see no more of the queue than its share."""
        return not self.permissions.may_read(queue) and await self.has_a_share(queue)

    async def _view_of_share(self, queue: Destination) -> QueueView:
        counts, oldest = Counter[State](), 0
        for state in State:
            async for row in rows(self.broker.store, queue, [state], wanted=Filter(share=self.may_manage)):
                counts[state] += 1
                oldest = oldest or (row.found.envelope.enqueued if state is State.READY else 0)
        figures = Figures(queue, counts[State.READY], counts[State.DELAYED], 0, oldest, {})
        return replace(QueueView.of(figures, dead_letters=True), pending=counts[State.PENDING], is_share=True)

    async def dead_letter_queues(self) -> list[QueueView]:
        """Lists the dead-letter queues that have ready messages which the user may see, or count."""
        found = [
            view async for views in self.each_queue() for view in views if view.dead_letters and view.ready
        ]
        if self.permissions.monitor or not self.permissions.is_manager:
            return found
        async for names in self.broker.store.catalogue.queues():
            for queue in filter(self.broker.policies.is_named_for_dead_letters, names):
                if await self.has_only_a_share(queue) and (view := await self._view_of_share(queue)).ready:
                    found.append(view)
        return found

    async def origins(self) -> Origins:
        """Returns the means to find where dead letters go back to. A manager's go only where it manages."""
        may_manage = self.may_manage if self.permissions.is_manager else lambda origin: True
        return Origins(await self.bindings(), self.broker.store.catalogue, may_manage)

    async def bindings(self) -> Bindings:
        """Returns the bindings as they are now.

        Reading the clock is enough, since any batch brings the node's copy up to date.
        """
        await self.broker.store.run(calls.clock())
        return self.broker.bindings

    async def _sources_of(self, queue: Destination) -> list[Destination]:
        """Returns the destinations whose grants cover a queue.

        A durable subscription that does not exist has none.
        """
        if queue.kind is Kind.DURABLE:
            return (await self.bindings()).topics_of(queue)
        return [stream_and_group(queue)[0] if queue.kind is Kind.GROUP else queue]

    async def target(self, name: str) -> Destination:
        """Reads the name of a place to put messages in, and refuses one that looks like a mistake.

        It may be any queue, or a durable subscription or group that exists.
        """
        if (queue := stored_at(name)).kind in (Kind.DURABLE, Kind.GROUP):
            return (await self.existing(name)).queue
        (figures,) = await self.broker.store.catalogue.figures([queue])
        # Reading the figures has brought the queue's definition up to date.
        if self.broker.policies.of(queue).is_alias:
            stream = Destination(Kind.STREAM, queue.name)
            raise ClientError(f"{quoted(str(queue))} stands for {quoted(str(stream))}, and is not a queue")
        if figures.exists and queue.kind is Kind.QUEUE and not name.startswith("/topic/"):
            return queue  # A queue that exists is accepted, however odd its name.
        if name == new_queue(name, self.broker.settings).name:
            check_prefix(name)
            if await self._sources_of(Destination(Kind.DURABLE, name)):
                raise ClientError(f"{quoted(name)} is a durable subscription's id; put /durable/ before it")
        return queue

    async def _view(self, figures: Figures, unread: int = 0) -> QueueView:
        """Makes a queue's view. `unread` counts a stream's entries, which are shown as ready."""
        if self._longest_holds is None and figures.pending:
            self._longest_holds = await self.census.longest_holds()
        return QueueView.of(
            replace(figures, ready=figures.ready + unread) if unread else figures,
            dead_letters=self.broker.policies.of(figures.queue).retry.dead_letters is None,
            oldest_pending=self._longest_holds.get(figures.queue.path) if self._longest_holds else None,
            may_manage=self.may_manage(figures.queue),
            stored_backlogs=self.broker.store.trend_log.backlogs,
        )

    async def names(self, kind: Kind, text: str = "*", after: str = "") -> AsyncIterator[list[Destination]]:
        """Yields the destinations of one kind that fit a glob and that the user may see, in slices."""
        glob = Glob(text)
        async for page in self.broker.store.catalogue.queues(glob.prefix, after, kind):
            yield [each for each in page if glob.matches(each.name) and self.permissions.may_watch(each)]

    async def overview(self, visit: Callable[[list[QueueView]], None] | None = None) -> Overview:
        """Sums the figures of the queues that the user may see, and shows each slice to `visit`.

        It reads every queue, so it takes time in proportion to their number.
        """
        catalogue = self.broker.store.catalogue
        totals = Counter(await catalogue.past_totals() if self.permissions.monitor else {})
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
        self,
        name: str,
        states: Sequence[State],
        after: str = "",
        wanted: Filter = ALL,
        *,
        with_holders: bool = False,
        order: Order = OLDEST_FIRST,
    ) -> Rows:
        """Checks that the user may read a queue, and returns its rows, oldest first in each state.

        Only a stream can be read in another `order`.
        """
        if order != OLDEST_FIRST and (stored_at(name).kind is not Kind.STREAM or states != [State.READY]):
            raise ClientError("only a stream's entries can be read newest first, or from a time")
        if await self.has_only_a_share(queue := stored_at(name)):
            wanted = replace(wanted, share=self.may_manage)
        else:
            await self.existing(name)

        async def holds(pending_list: str, ids: list[str]) -> dict[str, HolderView]:
            found = await self.census.holds(queue, pending_list, ids)
            return {message_id: self._masked(holder) for message_id, holder in found.items()}

        return rows(self.broker.store, queue, states, after, wanted, holds if with_holders else None, order)

    async def export(self, name: str) -> Rows:
        """Yields a queue's messages in every state, and leaves an audit event with their count.

        It leaves out those that were replaced or cancelled while pending, which an import would bring back.
        """
        count = 0
        with self.actor.doing("export", name, count=count) as noted:
            async for row in await self.messages(name, list(State), wanted=Filter(superseded=False)):
                yield row
                count += 1
                noted["count"] = count

    async def holders(self, name: str) -> list[HolderView]:
        if not self.permissions.monitor and await self.has_only_a_share(stored_at(name)):
            return []
        queue = (await self.existing(name, figures_only=True)).queue
        return list(map(self._masked, await self.census.holders(queue)))

    def _masked(self, holder: HolderView) -> HolderView:
        """Hides who a holder is, unless the user is a monitor or the connection is their own."""
        may_see = self.permissions.monitor or holder.user == self.permissions.name
        return holder if may_see else HolderView(holder.seconds, holder.count)

    def is_own_job(self, job: Envelope) -> bool:
        """Whether the user has scheduled a job, or manages all of its destinations."""
        if self.permissions.admin or not (terms := Job.of(job)):
            return self.permissions.admin
        return terms.user == self.permissions.name or all(map(self.may_manage, terms.destinations))

    # Other destinations

    async def streams(self, glob: str = "*", after: str = "", limit: int = 1000) -> Page[StreamView]:
        found: list[StreamView] = []
        async for names in self.names(Kind.STREAM, glob.removeprefix("/stream/"), after):
            found += [await self._stream(name) for name in names[: limit + 1 - len(found)]]
            if len(found) > limit:
                break
        return _page(found, limit)

    async def _stream(self, stream: Destination) -> StreamView:
        catalogue = self.broker.store.catalogue
        length, lags = await catalogue.stream(stream)
        own, *groups = await catalogue.figures([stream, *(group_of(stream, name) for name in lags)])
        views = []
        for (name, lag), figures in zip(lags.items(), groups, strict=True):
            view = await self._view(figures, length if lag is None else lag)
            known = None if lag is None else view.ready
            views.append(
                GroupView(name, view.address, known, view.pending, view.delayed, view.consumers, view)
            )
        return StreamView(stream.name, length, own.total("enqueued"), own.total("trimmed"), views)

    async def topics(self, glob: str = "*", after: str = "", limit: int = 1000) -> Page[TopicView]:
        """Returns a page of topics. Each message counts under one name only, so the figures can be summed."""
        return _page_of_topics(await self._topics(), glob, after, limit)

    async def _topics(self) -> list[TopicView]:
        await self.bindings()  # The census counts them.
        may_watch = self.permissions.may_watch
        return [each for each in await self.census.topics() if may_watch(Destination(Kind.TOPIC, each.name))]

    async def topics_in_full(self, glob: str, after: str, limit: int) -> Page[TopicView]:
        """Does as `topics`, and adds what waits for subscribers, and to a wildcard the traffic under it."""
        topics = await self._topics()
        page = _page_of_topics(topics, glob, after, limit)
        shown = {Destination(Kind.TOPIC, each.name): replace(each) for each in page.items}
        wildcards, collectors = PatternIndex[Destination](), PatternIndex[Destination]()
        for place in (each for each in shown if not Pattern(each).is_literal):
            wildcards.add(place, place)
        for number, topic in enumerate(topics if wildcards else [], 1):
            for place in set(wildcards.match(Destination(Kind.TOPIC, topic.name))):
                if place.name != topic.name:
                    shown[place].enqueued += topic.enqueued
                    shown[place].dispatched += topic.dispatched
            if number % _DESCRIBED_AT_ONCE == 0:
                await asyncio.sleep(0)

        for queue, routes in (await self.bound(Kind.DURABLE) | await self.bound(Kind.QUEUE)).items():
            for route in routes:
                collectors.add(route.pattern, queue)
        takers = {place: set(collectors.match(place)) for place in shown}
        queues = list(set[Destination]().union(*takers.values()))
        views = dict(zip(queues, await self._views(queues), strict=True))
        for place, view in shown.items():
            view.waiting = sum(views[queue].ready + views[queue].delayed for queue in takers[place])
        return replace(page, items=list(shown.values()))

    async def subscribers(self, name: str) -> list[SubscriberView]:
        """Lists whatever takes a topic's messages, by name or by wildcard, with 500 connections at most."""
        topic = Destination(Kind.TOPIC, name.removeprefix("/topic/"))
        if name.startswith("/exchange/"):
            topic = destinations(name, self.broker.settings)[0]
        if not self.permissions.monitor:
            self.permissions.check_read(topic)
        found = [
            SubscriberView("live", connection.id, each.destinations, each.selector, connection.client_id)
            for connection in (await self.connections(of=topic)).items
            for each in connection.subscriptions
            if not each.durable
        ]
        bound = await self.bound(Kind.DURABLE) | await self.bound(Kind.QUEUE)
        queues = [
            queue
            for queue, routes in bound.items()
            if any(Pattern(each.pattern).matches(topic) for each in routes)
        ]
        for queue, view in zip(queues, await self._views(queues), strict=True):
            topics = [str(route.pattern) for route in bound[queue]]
            if queue.kind is Kind.DURABLE:
                durable = _durable_view(view, bound[queue])
                found.append(
                    SubscriberView("durable", view.address, topics, durable.selector, durable.client_id, view)
                )
            else:
                found.append(SubscriberView("virtual", view.address, topics, "", queue=view))
        return found

    async def bound(self, kind: Kind) -> dict[Destination, list[Route]]:
        """Returns the routes of the durable subscriptions or virtual-topic queues, in order of name."""
        bindings, may_watch = await self.bindings(), self.permissions.may_watch
        return {
            queue: routes
            for queue, routes in sorted(bindings.of_kind(kind).items())
            if all(may_watch(each.pattern) for each in routes) and (kind is Kind.DURABLE or may_watch(queue))
        }

    async def _views(self, queues: list[Destination]) -> list[QueueView]:
        return [
            await self._view(figures)
            for start in range(0, len(queues), _DESCRIBED_AT_ONCE)
            for figures in await self.broker.store.catalogue.figures(
                queues[start : start + _DESCRIBED_AT_ONCE]
            )
        ]

    async def durables(self, glob: str = "*", after: str = "", limit: int = 1000) -> Page[DurableView]:
        """Returns a page of the durable subscriptions whose ids match `glob`."""
        wanted, routes = Glob(glob.removeprefix("/durable/")), await self.bound(Kind.DURABLE)
        queues = [queue for queue in routes if queue.name > after and wanted.matches(queue.name)]
        views = await self._views(queues[:limit])
        items = [_durable_view(view, routes[queue]) for queue, view in zip(queues, views, strict=False)]
        return Page(items, items[-1].id if len(queues) > limit else None)

    # Connections and nodes

    async def connections(
        self, after: str = "", limit: int = 500, of: Destination | None = None, search: str = ""
    ) -> Page[ConnectionView]:
        """Returns a page of connections, or with `of` only that destination's consumers.

        An admin or monitor sees everyone's, and other users their own. Of a destination whose figures they
        may see, those get a row for every consumer, so that the rows agree with the figures.
        """
        user = None if self.permissions.monitor else self.permissions.name
        sources = await self._sources_of(of) if of and user is not None else []
        if of and user is not None and not (sources and all(map(self.permissions.may_watch, sources))):
            return Page([])
        found = await self.census.connections(after, limit + 1, user, of.path if of else None, search)
        return Page(found[:limit], found[limit - 1].id if len(found) > limit else None)

    async def nodes(self) -> list[NodeView]:
        """Lists the nodes, each with the settings in which it differs from this one."""
        is_monitor, differences = self.permissions.monitor, self.broker.store.registrar.differences
        nodes = await self.census.nodes(None if is_monitor else self.permissions.name)
        named = {lease: items if is_monitor else in_public(items) for lease, items in differences.items()}
        return [replace(node, differs_in=named.get(node.id, [])) for node in nodes]
