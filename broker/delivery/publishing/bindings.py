"""Keeps this node's copy of the bindings, which say which queues take copies of which topics.

Redis has the original. See lua/bindings.lua.
"""

from dataclasses import dataclass
from functools import lru_cache

import structlog

from broker.access import Permissions
from broker.config import Policies
from broker.delivery.selector import Selector, parse_selector
from broker.model import envelope
from broker.model.destination import Destination, Kind, virtual_topic_of
from broker.model.errors import ClientError
from broker.model.exchange import KEY_HEADER, Exchanges, exchange_and_key
from broker.model.message import KEY_TOPIC_HEADER, Flag
from broker.model.pattern import PatternIndex
from broker.store import Route

log = structlog.get_logger()


@dataclass(frozen=True, slots=True, eq=False)
class _Bound:
    """Holds one route of a binding, with its selector parsed."""

    route: Route
    queue: Destination | None  # It is None if the binding is that of a node which wants advisories.
    selector: Selector | None


class Bindings:
    """Finds the queues that are bound to a topic, and the topics that a queue is bound to."""

    def __init__(self, policies: Policies) -> None:
        self.exchanges: Exchanges = {}  # These are the ones that operators have defined.
        self._policies = policies
        self._by_name: dict[Destination | str, list[_Bound]] = {}
        self._index: PatternIndex[_Bound] = PatternIndex()
        self._match = lru_cache(maxsize=256)(self._index.match)

    def apply(self, changes: dict[Destination | str, list[Route]], *, afresh: bool) -> None:
        """Replaces the routes of each binding in `changes`. With `afresh`, every other binding is removed."""
        self._match.cache_clear()
        removed: dict[Destination | str, list[Route]] = {name: [] for name in self._by_name} if afresh else {}
        for name, routes in (removed | changes).items():
            for bound in self._by_name.pop(name, ()):
                self._index.discard(bound.route.pattern, bound)
            queue = name if isinstance(name, Destination) else None
            try:
                new = [
                    _Bound(each, queue, parse_selector(each.selector) if each.selector else None)
                    for each in routes
                ]
            except ClientError as error:
                log.error("ignored a malformed binding", name=str(name), cause=str(error))
                continue
            for bound in new:
                self._by_name.setdefault(name, []).append(bound)
                self._index.add(bound.route.pattern, bound)
            if queue and queue.kind is Kind.DURABLE:
                self._policies.follow_topic(queue, min((route.pattern for route in routes), default=None))

    @property
    def has_advisory_listeners(self) -> bool:
        return self._index.has_kind(Kind.ADVISORY)

    def durables(self) -> dict[Destination, list[Route]]:
        return self.of_kind(Kind.DURABLE)

    def of_kind(self, kind: Kind) -> dict[Destination, list[Route]]:
        queues = (name for name in self._by_name if isinstance(name, Destination) and name.kind is kind)
        return {queue: [bound.route for bound in self._by_name[queue]] for queue in queues}

    def topics_of(self, queue: Destination) -> list[Destination]:
        return [bound.route.pattern for bound in self._by_name.get(queue, ())]

    def check_topics(self, permissions: Permissions, queue: Destination) -> None:
        """Raises Forbidden unless the user may read each topic that the queue takes copies of."""
        for topic in self.topics_of(queue):
            if topic.kind.is_topic:
                permissions.check_read(topic)

    def has_further_topics(self, queue: Destination) -> bool:
        """Whether a queue has topics that its consumers may not have named when they subscribed."""
        topics = self.topics_of(queue)
        return len(topics) > 1 or (queue.kind is Kind.QUEUE and topics not in ([], [virtual_topic_of(queue)]))

    def has_collector(self, topic: Destination, prefix: str) -> bool:
        """Returns whether a queue whose name begins with `prefix` takes copies of the topic."""
        return any(each.kind is Kind.QUEUE and each.name.startswith(prefix) for each in self.queues_of(topic))

    def queues_of(self, topic: Destination) -> list[Destination]:
        return [bound.queue for bound in self._match(topic) if bound.queue]

    def count(self, topic: Destination) -> int:
        """Returns how many routes match the topic, including those of nodes that want advisories."""
        return len(self._match(topic)) if self._index else 0

    def copies(
        self, topic: Destination, client_id: str, items: list[bytes]
    ) -> dict[Destination, list[bytes]]:
        """Returns the envelopes that each bound queue gets of those that a client has sent to the topic.

        Queues that get them all share one list, so that it travels to Redis once.
        """
        selectors: dict[Destination, list[Selector | None]] = {}
        for bound in self._match(topic):
            if bound.queue and not (client_id and bound.route.ignored_client == client_id):
                selectors.setdefault(bound.queue, []).append(bound.selector)
        copies: dict[Destination, list[bytes]] = {}
        plain: dict[bool, list[bytes]] = {}  # These are the copies for plain queues, by `names_topic`.
        headers: list[dict[str, str]] = []
        for queue, tests in selectors.items():
            if queue.kind is Kind.QUEUE:
                if not plain:
                    has_keys = envelope.any_replaces(items)
                names_topic = has_keys and virtual_topic_of(queue) != topic
                if names_topic not in plain:
                    plain[names_topic] = [_for_plain_queue(topic, item, names_topic) for item in items]
                copies[queue] = plain[names_topic]
            elif not all(tests):
                copies[queue] = items
            else:
                if not headers:
                    headers = [envelope.unpack(item).all_headers() for item in items]
                wanted = (any(test(each) for test in tests if test) for each in headers)
                if chosen := [item for item, is_wanted in zip(items, wanted, strict=True) if is_wanted]:
                    copies[queue] = chosen
        return copies


def _for_plain_queue(topic: Destination, item: bytes, names_topic: bool) -> bytes:
    """Returns the envelope as a plain queue stores it, with the topic as `original-destination`.

    A dead letter keeps its origin there, so that an operator can send it back. With `names_topic`, which is
    for a queue that collects other topics too, a message's key is marked as this topic's alone.
    """
    stored = envelope.unpack(item)
    headers, is_dead = stored.headers(), stored.flags & Flag.DEAD
    destination = headers.pop("destination")
    if not is_dead:
        headers["original-destination"] = destination
    if names_topic and stored.flags & Flag.REPLACEABLE:
        headers[KEY_TOPIC_HEADER] = destination
    if is_dead or topic.kind is Kind.EXCHANGE:
        headers[KEY_HEADER] = exchange_and_key(topic)[1]
    return stored.repacked(headers)
