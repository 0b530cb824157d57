"""Connects a new subscription to whatever its destinations are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from broker.delivery.activemq.advisories import Advisories
from broker.delivery.connection.consumers import Consumers
from broker.delivery.connection.readers import Reader, Readers, browse
from broker.delivery.connection.unacked import Unacked
from broker.delivery.connection.wildcards import Watcher, Wildcards
from broker.delivery.consumer.connection import Connection
from broker.delivery.consumer.options import Durable
from broker.delivery.consumer.subscription import Subscription
from broker.delivery.publishing.publisher import Publisher, Sender
from broker.delivery.topics.subscribers import Lag, Subscriber, Topics
from broker.model.declaration import Declaration, Terms
from broker.model.destination import Destination, Kind, group_of, virtual_topic_of
from broker.model.envelope import Envelope
from broker.model.errors import Forbidden
from broker.model.pattern import Pattern
from broker.store import Declare, Publish, Route, Store, calls


class Origins(Protocol):
    """Lists what a node has for subscriptions to read from."""

    store: Store
    publisher: Publisher
    topics: Topics
    wildcards: Wildcards
    readers: Readers
    advisories: Advisories


@dataclass(slots=True)
class Sources:
    """Opens one connection's subscriptions, each in the way that its kind of destination needs."""

    origins: Origins
    sender: Sender
    connection: Connection
    consumers: Consumers
    unacked: Unacked
    lag: Lag

    def open(self, subscription: Subscription) -> None:
        """Starts a subscription as a browser, as a durable one, or else at each of its destinations."""
        options = subscription.options
        if options.browser:
            store = self.origins.store
            self._in_turn(subscription, lambda: store.spawn(browse(subscription, store, self.connection)))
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
        async def unbind() -> None:
            await self.origins.store.run(calls.unbind(durable.queue, await self._maker_of(durable)))

        self.sender.lane.wait_for(unbind)

    async def _maker_of(self, durable: Durable, wanted: Sequence[Destination] = ()) -> calls.Maker:
        """Describes the user by the topics that the durable subscription has, and those it is to have."""
        if not self.sender.permissions.admin:
            await self.origins.store.run(calls.clock())  # This brings the bindings up to date.
        return self.sender.as_maker([*self.origins.publisher.bindings.topics_of(durable.queue), *wanted])

    def _in_turn(self, subscription: Subscription, action: Callable[[], None]) -> None:
        """Calls `action` once the earlier frames have been applied, if the subscription is still active."""
        self.sender.lane.later(lambda: action() if subscription.active else None)

    def _open_queue(self, subscription: Subscription, queue: Destination) -> None:
        """Consumes a queue, first binding it if it is a virtual topic's, or watches a wildcard's queues."""
        lane, pattern = self.sender.lane, Pattern(queue)
        if topic := virtual_topic_of(queue):
            bind = calls.bind(queue, [Route(topic)], self.sender.as_maker([topic]))
            lane.wait_for(partial(self.origins.store.run, bind))
            lane.later(lambda: self._declare(subscription, queue, is_new=bind.result))
        # A system queue is watched too, since it should have no keys while it is unused.
        elif not pattern.is_literal or queue.kind is Kind.SYSTEM:
            watcher = Watcher(pattern, subscription, self.consumers, lane, self._check_topics)
            self.origins.wildcards.add(watcher)
            subscription.on_stop.append(partial(self.origins.wildcards.remove, watcher))
            return
        else:
            self._declare(subscription, queue)
        self.consumers.open(subscription, queue)

    def _check_topics(self, queue: Destination) -> None:
        self.origins.publisher.bindings.check_topics(self.sender.permissions, queue)

    def _declare(self, subscription: Subscription, destination: Destination, *, is_new: bool = False) -> None:
        if declaration := subscription.options.declaration:
            self.origins.publisher.declare(self.sender, destination, declaration, is_new=is_new)

    def _open_stream(self, subscription: Subscription, stream: Destination) -> None:
        """Consumes the queue of the subscription's group, or with no group reads the stream itself."""
        options, lane = subscription.options, self.sender.lane
        self._declare(subscription, stream)
        if options.group:
            lane.add(calls.locate(stream, options.after, options.group, self.sender.as_maker([stream])))
            self.consumers.open(subscription, group_of(stream, options.group))
            return
        self._read_stream(subscription, stream, known_as=stream)

    def open_by_alias(self, subscription: Subscription, alias: Destination) -> None:
        """Reads the stream that a queue's name has turned out to stand for."""
        try:
            self.sender.permissions.check_read(stream := Destination(Kind.STREAM, alias.name))
        except Forbidden as error:
            self.connection.fail(error, self.sender.lane.frame)
        else:
            self._read_stream(subscription, stream, known_as=alias)

    def _read_stream(self, subscription: Subscription, stream: Destination, known_as: Destination) -> None:
        """Starts a reader once Redis has found its first place. Its messages come from `known_as`."""
        options, lane = subscription.options, self.sender.lane
        deliver = partial(self.unacked.published, subscription, known_as)
        reader = Reader(stream, subscription, deliver, self.connection.fail)
        lane.add(calls.locate(stream, options.after).then(partial(self.origins.readers.start, reader)))

    def _open_durable(self, subscription: Subscription, durable: Durable) -> None:
        """Binds the durable subscription's queue to its topics, and then consumes that queue."""
        options, store, is_new = subscription.options, self.origins.store, False
        ignored_client = self.sender.client_id if options.no_local else ""
        routes = [Route(topic, options.selector_text, ignored_client) for topic in options.destinations]

        def consume() -> None:
            self._declare(subscription, durable.queue, is_new=is_new)
            # The connection that made the queue may have died before it could declare it.
            if durable.is_transient and not is_new:
                self.sender.lane.add(
                    Declare(durable.queue, Declaration(Terms(auto_delete=True)), is_new=True)
                )
            self.consumers.open(subscription, durable.queue)

        async def bind() -> None:
            nonlocal is_new
            maker = await self._maker_of(durable, options.destinations)
            is_new = await store.run(
                calls.bind(
                    durable.queue, routes, maker, sole=not durable.shared, keeps_backlog=options.keeps_backlog
                )
            )
            history = []
            if is_new and options.retroactive:
                history = await self._retained(list(options.destinations))
            async with store.internal_lane() as lane:
                for _, message in history:
                    if not options.selector or options.selector(message.all_headers()):
                        lane.publish(Publish(durable.queue), [message.item])

        self.sender.lane.wait_for(bind)
        # If it consumed sooner, it would keep open the pending list of the subscription that it replaces.
        self._in_turn(subscription, consume)

    def _open_topics(self, subscription: Subscription, patterns: list[Destination]) -> None:
        """Joins plain topics as of a time on Redis's clock, and has any history delivered first."""
        lane, listener = self.sender.lane, self.origins.store.listener
        subscriber = Subscriber(
            subscription, self.sender.connection, self.sender.who, self.lag, self.unacked.published
        )
        advisory = [pattern for pattern in patterns if pattern.kind is Kind.ADVISORY]

        def join(time: int) -> None:
            if subscription.active:
                subscriber.since = time
                self.origins.topics.add(subscriber, patterns)
                subscription.on_stop.append(partial(self.origins.topics.remove, subscriber, patterns))
                if advisory:
                    self.origins.advisories.want(advisory, +1)
                    subscription.on_stop.append(partial(self.origins.advisories.want, advisory, -1))

        async def catch_up() -> None:
            history = await self._retained(patterns) if subscription.options.retroactive else []
            for pattern in advisory:
                history += await self.origins.advisories.existing(pattern)
            if subscription.active:
                subscriber.put_first(history)

        if not listener.ready.is_set():
            lane.wait_for(listener.ready.wait)
        lane.add(calls.clock().then(join))
        if advisory or subscription.options.retroactive:
            lane.wait_for(catch_up)
        self._in_turn(subscription, subscriber.resume)

    async def _retained(self, patterns: list[Destination]) -> list[tuple[Destination, Envelope]]:
        """Returns the messages that the matching topics have kept, each once however many patterns match."""
        kept = {
            message.item: (pattern, message)
            for pattern in patterns
            if pattern.kind is Kind.TOPIC
            for message in await self.origins.store.catalogue.retained(Pattern(pattern))
        }
        return list(kept.values())
