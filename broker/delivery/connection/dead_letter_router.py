"""Carries dead letters to their exchanges. docs/design/exchanges.rst has the design.

A script cannot route a message, so it leaves the letter in a queue of the broker's own. One node at a time
consumes that, and ACKs each letter in the transaction that stores its copies.
"""

import asyncio
import contextlib
import hashlib
import itertools
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple, Protocol

from broker.background import Outage
from broker.delivery.connection.client import Client
from broker.delivery.connection.standing_consumer import StandingConsumer
from broker.delivery.consumer.connection import Connection, report_crash
from broker.delivery.consumer.options import AckMode, SubscriptionOptions
from broker.delivery.publishing.publisher import Publisher
from broker.delivery.topics.relays import MOST_UNREAD
from broker.model import exchange
from broker.model.dead_letter_route import (
    IN_TRANSIT,
    METERED_HEADER,
    ROUTE_HEADER,
    TRAIL_HEADER,
    UNROUTED_HEADER,
    DeadLetterRoute,
)
from broker.model.destination import SHARED_DEAD_LETTERS, Destination, Kind
from broker.model.envelope import Envelope
from broker.store import Publish

_PREFETCH, _PREFETCH_SIZE = 200, 2**20  # These bound one transaction.
_LONGEST_KEY = 1024


class Host(Protocol):
    """This is what the router needs of the broker."""

    publisher: Publisher

    def admit(self, connection: Connection) -> Client: ...


class _Way(NamedTuple):
    """Says how a letter is routed. Neighbours with the same way share a step."""

    topic: Destination
    fallback: Destination
    trail: frozenset[str]  # These are the marks of the queues that it may not go back to.
    is_circling: bool  # It has come round by way of dead-letter queues, so it goes to no bound queue.
    is_metered: bool

    def allows(self, queue: Destination) -> bool:
        return not (self.is_circling or (self.trail and _mark_of(queue) in self.trail))


class DeadLetterRouter(StandingConsumer):
    """Consumes the dead letters that are in transit, and publishes each to its exchange."""

    def __init__(self, host: Host) -> None:
        options = SubscriptionOptions(
            (IN_TRANSIT,), AckMode.INDIVIDUAL, _PREFETCH, _PREFETCH_SIZE, max_redeliveries=-1, exclusive=True
        )
        outage = Outage(
            "dead letters for exchanges are held up", "dead letters for exchanges are no longer held up"
        )
        super().__init__(host.admit, options, outage)
        self._host = host

    def deliver(self, source: Destination, envelopes: Sequence[Envelope], tokens: Sequence[str]) -> None:
        # The delivery has to be over before it can be answered.
        asyncio.get_running_loop().call_soon(self._carry, self._client, [*envelopes], [*tokens])

    def _carry(self, client: Client | None, letters: list[Envelope], tokens: list[str]) -> None:
        if not client or client is not self._client:
            return
        publisher = self._host.publisher
        is_bulk = sum(len(each.item) for each in letters) > MOST_UNREAD
        try:
            with (
                publisher.in_bulk(client.sender) if is_bulk else contextlib.nullcontext(),
                client.lane.atomic(),
            ):
                for token in tokens:
                    client.answer(token, None, None, None)
                for way, run in itertools.groupby(map(self._addressed, letters), key=itemgetter(0)):
                    items = [item for _, item in run]
                    if way:
                        publisher.send_dead(
                            client.sender,
                            way.topic,
                            items,
                            way.allows,
                            way.fallback,
                            is_metered=way.is_metered,
                        )
                    else:
                        client.lane.publish(Publish(Destination(Kind.QUEUE, SHARED_DEAD_LETTERS)), items)
            client.lane.later(self._outage.end)
        except Exception:
            report_crash(self.fail)

    def _addressed(self, letter: Envelope) -> tuple[_Way | None, bytes]:
        """Returns a letter's way, unless its route is damaged, and its envelope as the exchange gets it."""
        headers = letter.headers()
        try:
            route = DeadLetterRoute.read(headers.pop(ROUTE_HEADER, ""))
        except (ValueError, TypeError, AttributeError):
            return None, letter.item
        key = self._own_key(route.origin, headers) if route.key is None else route.key
        topic = exchange.at_key(route.exchange, key)
        trail, mark = headers.pop(TRAIL_HEADER, "").split(), _mark_of(route.origin)
        is_circling = mark in trail
        if route.is_unattended:
            headers[TRAIL_HEADER] = " ".join(trail := [*trail, mark])
        headers.pop(UNROUTED_HEADER, None)
        way = _Way(
            topic, route.fallback, frozenset(trail), is_circling, headers.pop(METERED_HEADER, "") == "true"
        )
        return way, letter.repacked({"destination": str(topic), **headers})

    def _own_key(self, origin: Destination, headers: dict[str, str]) -> str:
        """Returns the key with which a message came to its queue. One that was sent there has its name."""
        if origin.kind is Kind.DURABLE:
            kind, _, name = headers.get("original-destination", "").removeprefix("/").partition("/")
            key = name.partition("/")[2] if kind == Kind.EXCHANGE else name
        elif exchange.KEY_HEADER in headers and self._host.publisher.bindings.topics_of(origin):
            key = headers[exchange.KEY_HEADER]
        else:
            return str(origin).split("/", 2)[2]
        return "".join(filter(str.isprintable, key[:_LONGEST_KEY]))  # A client may have written the header.


def _mark_of(queue: Destination) -> str:
    """Returns what stands for a queue in a trail. It is a digest, since names may be long or private."""
    return hashlib.blake2b(queue.path.encode(), digest_size=6).hexdigest()
