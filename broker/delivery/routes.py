"""This node's copy of the bindings: which queues take copies of which topics. See lua/bindings.lua."""

import json
from dataclasses import dataclass, replace

import structlog

from broker.config import Policies
from broker.delivery.selector import Selector, parse_selector
from broker.model.destination import Destination, Kind
from broker.model.errors import ClientError
from broker.model.pattern import PatternIndex
from broker.store import envelope
from broker.store.keys import queue_of, tag_of

log = structlog.get_logger()


@dataclass(frozen=True, slots=True, eq=False)
class Route:
    pattern: Destination
    queue: Destination | None  # None for a node that listens to advisories
    selector_text: str
    selector: Selector | None
    ignored_client: str


class Routes:
    def __init__(self, policies: Policies) -> None:
        self._policies = policies
        self._by_name: dict[bytes, list[Route]] = {}
        self._index: PatternIndex[Route] = PatternIndex()

    def apply(self, changes: list[bytes], *, afresh: bool) -> None:
        """Take alternating names and their routes."""
        updates = dict.fromkeys(self._by_name if afresh else (), b"{}")
        updates.update(zip(changes[::2], changes[1::2], strict=True))
        for name, routes in updates.items():
            for route in self._by_name.pop(name, ()):
                self._index.discard(route.pattern, route)
            queue = queue_of(name)
            try:
                new = [_read_route(queue, *entry) for entry in json.loads(routes).items()]
            except (ValueError, KeyError, AttributeError, ClientError) as error:
                log.error("ignored a malformed binding", name=name, cause=str(error))
                continue
            for route in new:
                self._by_name.setdefault(name, []).append(route)
                self._index.add(route.pattern, route)
            if queue and queue.kind is Kind.DURABLE:
                self._policies.follow_topic(queue, min((route.pattern for route in new), default=None))

    @property
    def has_advisory_listeners(self) -> bool:
        return self._index.has_kind(Kind.ADVISORY)

    def durables(self) -> dict[Destination, list[Route]]:
        bound = ((routes[0].queue, routes) for routes in self._by_name.values())
        return {queue: routes for queue, routes in bound if queue and queue.kind is Kind.DURABLE}

    def topics_of(self, queue: Destination) -> list[Destination]:
        return [route.pattern for route in self._by_name.get(tag_of(queue).encode(), ())]

    def count(self, topic: Destination) -> int:
        return len(self._index.match(topic)) if self._index else 0

    def copies(
        self, topic: Destination, client_id: str, items: list[bytes]
    ) -> dict[Destination, list[bytes]]:
        """What each bound queue gets. Queues that get the same share a list, so that it travels once."""
        selectors: dict[Destination, list[Selector | None]] = {}
        for route in self._index.match(topic):
            if route.queue and not (client_id and route.ignored_client == client_id):
                selectors.setdefault(route.queue, []).append(route.selector)
        copies: dict[Destination, list[bytes]] = {}
        virtual: list[bytes] = []
        headers: list[dict[str, str]] = []
        for queue, tests in selectors.items():
            if queue.kind is Kind.QUEUE:
                copies[queue] = virtual = virtual or [_for_virtual_consumer(item) for item in items]
            elif not all(tests):
                copies[queue] = items
            else:
                headers = headers or [envelope.unpack(item).all_headers() for item in items]
                wanted = (any(test(each) for test in tests if test) for each in headers)
                if chosen := [item for item, is_wanted in zip(items, wanted, strict=True) if is_wanted]:
                    copies[queue] = chosen
        return copies


def _read_route(queue: Destination | None, pattern: str, terms_json: str) -> Route:
    terms = json.loads(terms_json)
    selector = parse_selector(terms["selector"]) if terms["selector"] else None
    return Route(Destination.at(pattern), queue, terms["selector"], selector, terms["ignored_client"])


def _for_virtual_consumer(item: bytes) -> bytes:
    stored = envelope.unpack(item)
    message = stored.message()
    headers = dict(message.headers)
    headers["original-destination"] = headers.pop("destination")
    return envelope.pack(replace(message, headers=headers), stored.id)
