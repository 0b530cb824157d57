"""Plain topics: fan-out to this node's subscribers. Nothing here is stored."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass

import structlog

from broker.config import Policies
from broker.delivery.outlet import Shared
from broker.delivery.subscription import Subscription
from broker.model.destination import Destination, Kind
from broker.model.errors import quoted
from broker.model.pattern import PatternIndex
from broker.store import envelope
from broker.store.envelope import Envelope

log = structlog.get_logger()

_ENVELOPE_OVERHEAD = 400  # bytes of memory beyond its item
_MOST_AT_ONCE, _MOST_BYTES_AT_ONCE = 2000, 2**20
_TOPICS_COUNTED = 10_000
_LATEST_RELAY = 30_000_000  # µs; a relay that seems older than this is from a clock that was set back


@dataclass(slots=True)
class Lag:
    """What waits in memory for one connection's topic subscriptions."""

    fail: Callable[[str], None]
    on_growth: Callable[[], None]
    size: int = 0
    dropped: int = 0


class TopicTap:
    """One subscription's place among the topics."""

    def __init__(
        self,
        subscription: Subscription,
        connection: str,
        lag: Lag,
        deliver: Callable[[Subscription, Destination, list[Envelope]], None],
    ) -> None:
        self.subscription = subscription
        self.since = 0  # when it began, in µs by Redis's clock
        self.lag = lag
        self._ignored_origin = connection if subscription.options.no_local else None
        self._deliver = deliver
        self._backlog: deque[tuple[Destination, Envelope]] = deque()
        self._waiting = True  # for `resume`, which is called at the start and when credit returns

    def offer(self, topic: Destination, run: Shared, origin: str) -> None:
        subscription = self.subscription
        if origin == self._ignored_origin or not subscription.active:
            return
        envelopes: list[Envelope] = run
        if selector := subscription.selector:
            envelopes = list(itertools.compress(run, map(selector, run.headers)))
        if not envelopes:
            return
        if subscription.auto and not self._waiting and subscription.credit:
            self._deliver(subscription, topic, envelopes)
            return
        self._backlog.extend((topic, message) for message in envelopes)
        self.lag.size += sum(map(_size, envelopes))
        if not self._waiting:
            self.resume()

    def put_first(self, history: list[tuple[Destination, Envelope]]) -> None:
        """Messages from before the subscription began."""
        selector, live = self.subscription.selector, {message.id for _, message in self._backlog}
        for topic, message in reversed(history):
            if message.id not in live and (not selector or selector(message.all_headers())):
                self._backlog.appendleft((topic, message))
                self.lag.size += _size(message)

    def resume(self) -> None:
        subscription, backlog = self.subscription, self._backlog
        while backlog and (credit := subscription.credit):
            topic, envelopes = backlog[0][0], list[Envelope]()
            room = min(subscription.credit_size, _MOST_BYTES_AT_ONCE)
            while (
                backlog
                and backlog[0][0] == topic
                and room > 0
                and len(envelopes) < min(credit, _MOST_AT_ONCE)
            ):
                message = self._pop()
                if not message.has_expired():
                    envelopes.append(message)
                    room -= len(message.item)
            if envelopes:
                self._deliver(subscription, topic, envelopes)
        self._waiting = bool(backlog)
        if backlog:
            subscription.starved.append(self.resume)

    def shed(self, limit: int) -> int:
        """Drop the oldest until the connection's lag is within the limit. Returns how many."""
        before = len(self._backlog)
        while self._backlog and self.lag.size > limit:
            self._pop()
        return before - len(self._backlog)

    def _pop(self) -> Envelope:
        _, message = self._backlog.popleft()
        self.lag.size -= _size(message)
        return message


def _size(message: Envelope) -> int:
    return len(message.item) + _ENVELOPE_OVERHEAD


class Topics:
    def __init__(self, policies: Policies) -> None:
        self.dropped = 0  # messages that lagging subscribers have lost
        self.traffic: OrderedDict[str, tuple[int, int]] = (
            OrderedDict()
        )  # messages in and out, lately used last
        self._policies = policies
        self._index: PatternIndex[TopicTap] = PatternIndex()

    def add(self, tap: TopicTap, patterns: list[Destination]) -> None:
        for pattern in patterns:
            self._index.add(pattern, tap)

    def remove(self, tap: TopicTap, patterns: list[Destination]) -> None:
        for pattern in patterns:
            self._index.discard(pattern, tap)
        tap.shed(-1)

    def published(self, topic: Destination, items: list[bytes], origin: str) -> None:
        """By a connection of this node."""
        self._count(topic, len(items), 0)
        if taps := self._index.match(topic):
            self._fan_out(taps, topic, list(map(envelope.unpack, items)), origin)

    def relayed(self, payload: bytes) -> None:
        """From another node, as the `relay` step sends it."""
        try:
            label, _, items = payload.partition(b"\n")
            time, _, path = label.decode().partition(" ")
            topic, sent = Destination.at(path), int(time)
            taps = [tap for tap in self._index.match(topic) if not 0 < tap.since - sent < _LATEST_RELAY]
            envelopes = envelope.split(items) if taps else []
        except ValueError as error:
            log.warning("ignored a malformed message on the topics channel", cause=str(error))
        else:
            self._fan_out(taps, topic, envelopes, origin="")

    def _fan_out(
        self, taps: list[TopicTap], topic: Destination, envelopes: list[Envelope], origin: str
    ) -> None:
        run = Shared(message for message in envelopes if not (message.expires and message.has_expired()))
        policy = self._policies.of(topic)
        self._count(topic, 0, len(run) * len(taps))
        for tap in taps:
            tap.offer(topic, run, origin)
            if tap.lag.size:
                tap.lag.on_growth()
            if tap.lag.size <= policy.max_lag:
                continue
            if policy.drops_when_lagging:
                self._shed(tap, topic, policy.max_lag)
            else:
                tap.lag.fail(
                    f"the connection is too slow: over {policy.max_lag} bytes of messages for "
                    f"{quoted(str(topic))} wait for it (max_lag)"
                )

    def _shed(self, tap: TopicTap, topic: Destination, limit: int) -> None:
        if not tap.lag.dropped:
            log.warning("a lagging subscriber is losing its oldest messages", topic=str(topic))
        dropped = tap.shed(limit)
        tap.lag.dropped += dropped
        self.dropped += dropped

    def _count(self, topic: Destination, enqueued: int, dispatched: int) -> None:
        if topic.kind is Kind.TOPIC:
            before = self.traffic.pop(topic.name, (0, 0))
            self.traffic[topic.name] = before[0] + enqueued, before[1] + dispatched
            if len(self.traffic) > _TOPICS_COUNTED:
                self.traffic.popitem(last=False)
