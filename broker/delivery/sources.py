"""Connects a new subscription to whatever its destinations are."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from broker.delivery.advisories import Advisories
from broker.delivery.browser import browse
from broker.delivery.deliveries import Deliveries
from broker.delivery.options import Durable
from broker.delivery.outlet import Outlet
from broker.delivery.publisher import Sender
from broker.delivery.readers import Reader, Readers
from broker.delivery.subscription import Subscription
from broker.delivery.taps import Taps
from broker.delivery.topics import Lag, Topics, TopicTap
from broker.delivery.wildcards import Watcher, Wildcards
from broker.model.destination import Destination, Kind, group_of, virtual_topic_of
from broker.model.pattern import Pattern
from broker.model.route import spell_routes
from broker.store.envelope import Envelope
from broker.store.publishing import Publish
from broker.store.steps import Call, Declare
from broker.store.store import Store


@dataclass(slots=True)
class Sources:
    """One connection's."""

    store: Store
    topics: Topics
    wildcards: Wildcards
    readers: Readers
    advisories: Advisories
    sender: Sender
    outlet: Outlet
    taps: Taps
    deliveries: Deliveries
    lag: Lag

    def open(self, subscription: Subscription) -> None:
        options = subscription.options
        if options.browser:
            self._in_turn(
                subscription,
                lambda: self.store.spawn(browse(subscription, self.store.catalogue, self.outlet)),
            )
            return
        if options.durable:
            self._open_durable(subscription, options.durable)
            return
        for queue in options.destinations:
            if queue.kind.is_stored:
                self._open_queue(subscription, queue)
            elif queue.kind is Kind.STREAM:
                self._open_stream(subscription, queue)
        if topics := [topic for topic in options.destinations if topic.kind.is_topic]:
            self._open_topics(subscription, topics)

    def remove_durable(self, durable: Durable) -> None:
        self.sender.lane.wait_for(
            partial(self.store.commits.call, "unbind", queue=durable.queue, **self._as_user())
        )

    def _as_user(self) -> dict[str, object]:
        """A durable subscription belongs to the user who made it."""
        permissions = self.sender.permissions
        return {"user": permissions.name or False, "admin": permissions.admin}

    def _in_turn(self, subscription: Subscription, action: Callable[[], None]) -> None:
        """Act once the frames before have been applied, unless the subscription has stopped by then."""
        self.sender.lane.later(lambda: action() if subscription.active else None)

    def _open_queue(self, subscription: Subscription, queue: Destination) -> None:
        lane, pattern = self.sender.lane, Pattern(queue)
        if topic := virtual_topic_of(queue):
            bind = partial(
                self.store.commits.call, "bind", queue=queue, routes=spell_routes([topic]), sole=False
            )
            lane.wait_for(bind)
        elif not pattern.is_literal or queue.kind is Kind.SYSTEM:  # which should have no keys while unused
            watcher = Watcher(pattern, subscription, self.taps, lane)
            self.wildcards.add(watcher)
            subscription.on_stop.append(partial(self.wildcards.remove, watcher))
            return
        self._tap(subscription, queue)

    def _tap(self, subscription: Subscription, queue: Destination) -> None:
        if limits := subscription.options.limits:
            self.sender.lane.add(Declare(queue, limits))
        self.taps.open(subscription, queue)

    def _open_stream(self, subscription: Subscription, stream: Destination) -> None:
        options, lane = subscription.options, self.sender.lane
        if options.group:
            lane.add(Call("locate", queue=stream, after=options.after, group=options.group))
            self.taps.open(subscription, group_of(stream, options.group))
            return
        deliver = partial(self.deliveries.published, subscription, stream)
        reader = Reader(stream, subscription, deliver, self.outlet.fail)
        lane.add(Call("locate", partial(self.readers.start, reader), queue=stream, after=options.after))

    def _open_durable(self, subscription: Subscription, durable: Durable) -> None:
        options, commits = subscription.options, self.store.commits
        ignored_client = self.sender.client_id if options.no_local else ""
        routes = spell_routes(list(options.destinations), options.selector_text, ignored_client)

        async def bind() -> None:
            is_new = await commits.call(
                "bind", queue=durable.queue, routes=routes, sole=not durable.shared, **self._as_user()
            )
            history = (
                await self._retained(list(options.destinations)) if is_new and options.retroactive else []
            )
            async with commits.errand() as lane:
                for _, message in history:
                    if not options.selector or options.selector(message.all_headers()):
                        lane.publish(durable.queue, Publish, message.item, message.expires)

        self.sender.lane.wait_for(bind)
        # Not sooner, or it would keep open the pending list of the subscription that it replaces.
        self._in_turn(subscription, partial(self._tap, subscription, durable.queue))

    def _open_topics(self, subscription: Subscription, patterns: list[Destination]) -> None:
        lane, listener = self.sender.lane, self.store.listener
        tap = TopicTap(subscription, self.sender.connection, self.lag, self.deliveries.published)
        advisory = [pattern for pattern in patterns if pattern.kind is Kind.ADVISORY]

        def join(time: int) -> None:
            if subscription.active:
                tap.since = time
                self.topics.add(tap, patterns)
                subscription.on_stop.append(partial(self.topics.remove, tap, patterns))
                if advisory:
                    self.advisories.want(advisory, +1)
                    subscription.on_stop.append(partial(self.advisories.want, advisory, -1))

        async def catch_up() -> None:
            history = await self._retained(patterns) if subscription.options.retroactive else []
            for pattern in advisory:
                history += await self.advisories.existing(pattern)
            if subscription.active:
                tap.put_first(history)

        if not listener.ready.is_set():
            lane.wait_for(listener.ready.wait)
        lane.add(Call("clock", join))
        if advisory or subscription.options.retroactive:
            lane.wait_for(catch_up)
        self._in_turn(subscription, tap.resume)

    async def _retained(self, patterns: list[Destination]) -> list[tuple[Destination, Envelope]]:
        """Each once, however many patterns match its topic."""
        kept = {
            message.item: (pattern, message)
            for pattern in patterns
            if pattern.kind is Kind.TOPIC
            for message in await self.store.catalogue.retained(Pattern(pattern))
        }
        return list(kept.values())
