"""Gives plain topics' messages to this node's subscribers, and holds in memory what they cannot take yet."""

import itertools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import structlog

from broker.config import Policies
from broker.delivery.consumer.connection import Shared, report_crash
from broker.delivery.consumer.subscription import Subscription
from broker.model import envelope
from broker.model.destination import Destination, Kind
from broker.model.envelope import Envelope
from broker.model.errors import ClientError, Code, quoted
from broker.model.events import What, Who
from broker.model.pattern import PatternIndex
from broker.store import Tracer

log = structlog.get_logger()

_ENVELOPE_OVERHEAD = 400  # An envelope takes so many bytes of memory beyond its item.
_MOST_AT_ONCE, _MOST_BYTES_AT_ONCE = 2000, 2**20
_TOPICS_COUNTED = 10_000
_SUBSCRIBERS_NAMED = 8
_LATEST_RELAY = 30_000_000  # A relay that seems older than this many µs is from a clock that was set back.


@dataclass(slots=True)
class Lag:
    """Counts the bytes that wait in memory for one connection's topic subscriptions, and what they lose."""

    fail: Callable[[ClientError], None]
    on_growth: Callable[[], None]
    size: int = 0
    dropped: int = 0


class _Limit(NamedTuple):
    """Gives a topic's max_lag in bytes, and what happens beyond it."""

    size: int
    drops: bool  # If it is true the oldest messages are dropped, and otherwise the connection is closed.


@dataclass(slots=True)
class _Backlog:
    """Holds the messages that wait for one subscription under one limit.

    Each has a rising number, which shows which of a subscription's backlogs has the oldest message.
    """

    messages: deque[tuple[int, Destination, Envelope]] = field(default_factory=deque)
    size: int = 0


class Subscriber:
    """Delivers topic messages to one subscription, and keeps them in backlogs while it has no credit."""

    def __init__(
        self,
        subscription: Subscription,
        connection: str,
        who: Who,
        lag: Lag,
        deliver: Callable[[Subscription, Destination, list[Envelope]], None],
    ) -> None:
        self.subscription = subscription
        self.who = who
        self.since = 0  # This is when it began, in µs by Redis's clock.
        self.lag = lag
        self.declined = 0  # It did not want so many messages of the last run that it was offered.
        self._ignored_origin = connection if subscription.options.no_local else None
        self._deliver = deliver
        self._backlogs: defaultdict[_Limit, _Backlog] = defaultdict(_Backlog)
        self._numbers = itertools.count()
        # While this is true it waits for `resume`, which is called at the start and when credit returns.
        self._waiting = True

    def offer(self, topic: Destination, run: Shared, origin: str, limit: _Limit) -> int:
        """Delivers or keeps the messages of a run that it wants. Returns how many the limit made it drop."""
        subscription = self.subscription
        if origin == self._ignored_origin or not subscription.active:
            self.declined = len(run)
            return 0
        envelopes: list[Envelope] = run
        self.declined = 0
        if selector := subscription.selector:
            envelopes = list(itertools.compress(run, map(selector, run.headers)))
            self.declined = len(run) - len(envelopes)
        if not envelopes:
            return 0
        if subscription.auto and not self._waiting and subscription.credit:
            self._deliver(subscription, topic, envelopes)
            return 0
        backlog = self._backlogs[limit]
        backlog.messages.extend(zip(self._numbers, itertools.repeat(topic), envelopes))
        self._resize(backlog, sum(map(_size, envelopes)))
        if not self._waiting:
            self.resume()
        self.lag.on_growth()
        return self._enforce(backlog, topic, limit)

    def _enforce(self, backlog: _Backlog, topic: Destination, limit: _Limit) -> int:
        """Applies the limit, by dropping the oldest messages or failing the connection.

        Returns how many went.
        """
        if backlog.size > limit.size and not limit.drops:
            excess = f"over {limit.size} bytes of messages for {quoted(str(topic))} wait for it (max_lag)"
            self.lag.fail(ClientError(f"the connection is too slow: {excess}", Code.MEMORY_LIMIT))
            return 0
        before = len(backlog.messages)
        while backlog.size > limit.size:
            self._pop(backlog)
        dropped = before - len(backlog.messages)
        if dropped and not self.lag.dropped:
            log.warning("a lagging subscriber is losing its oldest messages", topic=str(topic))
        self.lag.dropped += dropped
        return dropped

    def put_first(self, history: list[tuple[Destination, Envelope]]) -> None:
        """Puts messages from before the subscription began ahead of all others, without doubling any."""
        live = {message.id for backlog in self._backlogs.values() for *_, message in backlog.messages}
        selector, backlog = self.subscription.selector, self._backlogs[_Limit(0, False)]
        for topic, message in history:
            if message.id not in live and (not selector or selector(message.all_headers())):
                backlog.messages.append((-1, topic, message))
                self._resize(backlog, _size(message))

    def _oldest(self) -> _Backlog | None:
        waiting = (backlog for backlog in self._backlogs.values() if backlog.messages)
        return min(waiting, key=lambda backlog: backlog.messages[0][0], default=None)

    def resume(self) -> None:
        """Delivers from the backlogs while there is credit, and asks to be called again if any is left."""
        subscription = self.subscription
        while (backlog := self._oldest()) and (credit := subscription.credit):
            messages, envelopes = backlog.messages, list[Envelope]()
            topic, count = messages[0][1], min(credit, _MOST_AT_ONCE)
            room = min(subscription.room, _MOST_BYTES_AT_ONCE)
            while messages and messages[0][1] == topic and room > 0 and len(envelopes) < count:
                message = self._pop(backlog)
                if not message.has_expired():
                    envelopes.append(message)
                    room -= len(message.item)
            if envelopes:
                self._deliver(subscription, topic, envelopes)
        self._waiting = backlog is not None
        if self._waiting:
            subscription.starved[self] = self.resume

    def clear(self) -> None:
        for backlog in self._backlogs.values():
            backlog.messages.clear()
            self._resize(backlog, -backlog.size)

    def _pop(self, backlog: _Backlog) -> Envelope:
        *_, message = backlog.messages.popleft()
        self._resize(backlog, -_size(message))
        return message

    def _resize(self, backlog: _Backlog, change: int) -> None:
        backlog.size += change
        self.lag.size += change


def _size(message: Envelope) -> int:
    return len(message.item) + _ENVELOPE_OVERHEAD


class Topics:
    """Matches each topic message against the patterns of this node's subscribers, and counts the traffic."""

    def __init__(self, policies: Policies, tracer: Tracer) -> None:
        self.dropped = 0  # Subscribers have lost so many messages, by lagging or through missed relays.
        # This counts each topic's messages in and out, with the most lately used topic last.
        self.traffic = OrderedDict[str, tuple[int, int]]()
        self._policies = policies
        self._tracer = tracer
        self._index: PatternIndex[Subscriber] = PatternIndex()

    def add(self, subscriber: Subscriber, patterns: list[Destination]) -> None:
        for pattern in patterns:
            self._index.add(pattern, subscriber)

    def remove(self, subscriber: Subscriber, patterns: list[Destination]) -> None:
        for pattern in patterns:
            self._index.discard(pattern, subscriber)
        subscriber.clear()

    def published(self, topic: Destination, items: list[bytes], origin: str, copied: int) -> None:
        """Delivers what a connection of this node has sent.

        `copied` counts the copies that bound queues got.
        """
        self._count(topic, len(items), copied)
        if self._tracer.modes[topic]:
            self._tracer.note(topic, items, (What.SENT, {}))
        if subscribers := self._index.match(topic):
            self.fan_out(subscribers, topic, list(map(envelope.unpack, items)), origin)

    @property
    def has_subscribers(self) -> bool:
        return bool(self._index)

    def listening(self, topic: Destination, time: int) -> list[Subscriber]:
        """Returns the topic's subscribers that had subscribed by a time on Redis's clock."""
        return [
            subscriber
            for subscriber in self._index.match(topic)
            if not 0 < subscriber.since - time < _LATEST_RELAY
        ]

    def note_missed(self, topic: Destination, time: int, count: int) -> int:
        """Counts messages that were never heard as lost to each subscriber.

        Returns how many deliveries that cost.
        """
        subscribers = self.listening(topic, time)
        for subscriber in subscribers:
            subscriber.lag.dropped += count
        self.dropped += count * len(subscribers)
        return count * len(subscribers)

    def fan_out(
        self, subscribers: list[Subscriber], topic: Destination, envelopes: list[Envelope], origin: str
    ) -> None:
        """Offers the unexpired messages to each subscriber.

        `origin` is the sender's connection, if it is here.
        """
        run = Shared(message for message in envelopes if not (message.expires and message.has_expired()))
        policy = self._policies.of(topic)
        dispatched = len(run) * len(subscribers)
        limit = _Limit(policy.max_lag, policy.drops_when_lagging)
        for subscriber in subscribers:
            try:
                self.dropped += subscriber.offer(topic, run, origin, limit)
                dispatched -= subscriber.declined
            except Exception:
                report_crash(subscriber.lag.fail)
        self._count(topic, 0, dispatched)
        if dispatched and self._tracer.modes[topic]:
            self._trace(subscribers, topic, run)

    def _trace(self, subscribers: list[Subscriber], topic: Destination, run: Shared) -> None:
        """Notes who has been given a run. Past the first few subscribers, it only notes how many more."""
        takers = [each for each in subscribers if each.declined < len(run)]
        for taker in takers[:_SUBSCRIBERS_NAMED]:
            selector = taker.subscription.selector
            wanted = itertools.compress(run, map(selector, run.headers)) if selector else run
            self._tracer.note(topic, [each.item for each in wanted], (What.DELIVERED, {"who": taker.who}))
        if others := sum(not each.declined for each in takers[_SUBSCRIBERS_NAMED:]):
            self._tracer.note(topic, [each.item for each in run], (What.DELIVERED, {"subscribers": others}))

    def _count(self, topic: Destination, enqueued: int, dispatched: int) -> None:
        if topic.kind is Kind.TOPIC:
            before = self.traffic.pop(topic.name, (0, 0))
            self.traffic[topic.name] = before[0] + enqueued, before[1] + dispatched
            if len(self.traffic) > _TOPICS_COUNTED:
                self.traffic.popitem(last=False)
