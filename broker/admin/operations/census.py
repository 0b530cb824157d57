"""Gathers from all nodes what only each node knows: its connections, topics and deliveries."""

import asyncio
import heapq
import itertools
import os
import re
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import asdict, replace
from typing import Any

from broker import __version__
from broker.admin.operations.names import address_of
from broker.admin.operations.views import ConnectionView, HolderView, NodeView, SubscriptionView, TopicView
from broker.delivery.broker import Broker
from broker.delivery.connection.client import Client
from broker.delivery.consumer.subscription import Delivery, State, Subscription
from broker.model.destination import Destination, Kind, group_of
from broker.model.errors import Code
from broker.model.message import now_ms
from broker.model.pattern import Pattern, PatternIndex

_CONNECTION_ID = re.compile(r"[0-9a-f]{14}\.[0-9]+")
_MOST_SUBSCRIPTIONS = 100
_AT_ONCE = 250  # Other work gets a turn after this many connections or topics.


def _view(subscription: Subscription) -> SubscriptionView:
    options = subscription.options
    # A temporary destination's name is all that keeps it private.
    names = [f"/{each.kind}/" if each.kind.is_temporary else str(each) for each in options.destinations]
    return SubscriptionView(
        names,
        options.ack,
        options.prefetch,
        options.selector_text,
        len(subscription.unacked),
        not subscription.active,
        address_of(options.durable.queue) if options.durable else "",
        subscription.state is State.STALLED,
    )


def _reads(subscription: Subscription, destination: Destination) -> bool:
    """Returns whether a subscription takes a destination's messages, or is that group or durable."""
    options = subscription.options
    return any(
        Pattern(each).matches(destination) or group_of(each, options.group) == destination
        for each in options.destinations
    ) or bool(options.durable and options.durable.queue == destination)


def _fits(client: Client, text: str) -> bool:
    """Returns whether a connection's names or destinations contain a text, which must be casefolded.

    A whole id finds only its own connection, and not those whose numbers begin with the same digits.
    """
    if _CONNECTION_ID.fullmatch(text):
        return text == client.id
    names = (name for each in client.subscriptions for name in _view(each).destinations)
    facts = itertools.chain((client.id, client.peer, client.user, client.client_id), names)
    return any(text in each.casefold() for each in facts)


def _holder(client: Client, deliveries: list[Delivery]) -> dict[str, Any]:
    """Returns the fields of a HolderView for some of a connection's deliveries, the oldest first."""
    seconds = round(time.monotonic() - deliveries[0].sent, 3)
    facts = {"connection": client.id, "client_id": client.client_id, "user": client.user, "peer": client.peer}
    return {"seconds": seconds, "count": len(deliveries), **facts}


class Census:
    """Puts questions to every node, this one too, and merges their answers.

    The public methods ask, and the private ones of the same names answer for this node.
    """

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._started = now_ms()
        broker.store.peers.answerers.update(
            node=self._node,
            connections=self._connections,
            close=self._close,
            topics=self._topics,
            longest_holds=self._longest_holds,
            holders=self._holders,
            holds=self._holds,
            release=self._release,
        )

    async def nodes(self, user: str | None) -> list[NodeView]:
        """Lists the nodes, including those that hold a lease and do not answer.

        With a `user`, it counts only that user's connections.
        """
        answers = {
            each["id"]: NodeView(**each) for each in await self._broker.store.peers.ask_all("node", user=user)
        }
        leases = sorted({*answers, *await self._broker.store.peers.live_leases()})
        return [answers.get(lease) or NodeView(lease, answering=False) for lease in leases]

    async def connections(
        self, after: str, limit: int, user: str | None, of: str | None, search: str
    ) -> list[ConnectionView]:
        """Lists connections in order of id.

        `of` keeps the consumers of the destination with that path. `user` keeps one user's connections, and
        among such consumers the figures of the others.
        """
        answers = await self._broker.store.peers.ask_all(
            "connections", after=after, limit=limit, user=user, of=of, search=search.casefold()
        )
        found = sorted((each for answer in answers for each in answer), key=lambda each: each["id"])[:limit]
        return [
            ConnectionView(
                **each | {"subscriptions": [SubscriptionView(**one) for one in each["subscriptions"]]}
            )
            for each in found
        ]

    async def close_connection(self, connection_id: str) -> bool:
        """Closes a connection at whichever node has it. Returns whether any did."""
        return any(await self._broker.store.peers.ask_all("close", connection_id=connection_id))

    async def topics(self) -> list[TopicView]:
        """Lists the topics that have subscribers or traffic, in order of name.

        A wildcard is listed too, and its subscribers count for every topic that it matches.
        """
        broker, topics = self._broker, dict[str, TopicView]()
        subscribers = Counter[tuple[str, ...]]()  # They are counted by the topics that they name.
        for traffic, subscriptions in await broker.store.peers.ask_all("topics"):
            subscribers.update({tuple(names): count for names, count in subscriptions})
            for name, (enqueued, dispatched) in traffic.items():
                topic = topics.setdefault(name, TopicView(name))
                topic.enqueued += enqueued
                topic.dispatched += dispatched
        for routes in (broker.bindings.durables() | broker.bindings.of_kind(Kind.QUEUE)).values():
            subscribers[tuple(each.pattern.name for each in routes if each.pattern.kind is Kind.TOPIC)] += 1
        index = PatternIndex[tuple[str, ...]]()
        for names in subscribers:
            for name in names:
                index.add(Destination(Kind.TOPIC, name), names)
                topics.setdefault(name, TopicView(name))
        for number, topic in enumerate(topics.values()):
            topic.consumers = sum(
                subscribers[each] for each in index.match(Destination(Kind.TOPIC, topic.name))
            )
            if number % _AT_ONCE == 0:
                await asyncio.sleep(0)
        return [topics[name] for name in sorted(topics)]

    async def longest_holds(self) -> dict[str, float]:
        """Returns the seconds for which each queue's oldest pending message has been held, by its path."""
        longest: dict[str, float] = {}
        for answer in await self._broker.store.peers.ask_all("longest_holds"):
            for path, seconds in answer.items():
                longest[path] = max(seconds, longest.get(path, 0))
        return longest

    async def holders(self, queue: Destination) -> list[HolderView]:
        """Lists the connections that hold a queue's messages, with the longest hold first."""
        answers = await self._broker.store.peers.ask_all("holders", path=queue.path)
        return sorted(
            (HolderView(**each) for answer in answers for each in answer), key=lambda each: -each.seconds
        )

    async def holds(self, queue: Destination, pending_list: str, ids: list[str]) -> dict[str, HolderView]:
        """Returns who holds each of some messages in one pending list, by the message's id."""
        answers = await self._broker.store.peers.ask_all(
            "holds", path=queue.path, holder=pending_list, ids=ids
        )
        return {name: HolderView(**each) for answer in answers for name, each in answer.items()}

    async def release(self, queue: Destination, connection: str, pending_list: str, message_id: str) -> int:
        """Has the nodes requeue all that some of a queue's consumers hold, and returns how many.

        Each of the last three arguments narrows the choice of consumers, unless it is empty.
        """
        terms = {"connection": connection, "holder": pending_list, "message_id": message_id}
        return sum(await self._broker.store.peers.ask_all("release", path=queue.path, **terms))

    # This node's answers

    async def _node(self, user: str | None) -> dict[str, Any]:
        broker = self._broker
        return asdict(
            NodeView(
                id=broker.store.lease(),
                answering=True,
                host=socket.gethostname(),
                pid=os.getpid(),
                version=__version__,
                started=self._started,
                connections=sum(user in (None, each.permissions.name) for each in broker.connections()),
                lost_to_lag=broker.topics.dropped,
                warnings=list(broker.store.health.warnings.values()),
            )
        )

    async def _connections(
        self, after: str, limit: int, user: str | None, of: str | None, search: str = ""
    ) -> list[dict[str, Any]]:
        destination = Destination.at(of) if of else None

        def subscriptions(client: Client) -> list[Subscription]:
            return [each for each in client.subscriptions if not destination or _reads(each, destination)]

        def is_shown(client: Client) -> bool:
            return user in (None, client.permissions.name)

        def anonymous(client: Client) -> ConnectionView:
            views = [
                replace(_view(each), destinations=[str(destination)], selector="", durable="")
                for each in subscriptions(client)
            ]
            return ConnectionView(
                client.id, "", "", "", "", client.opened, 0, len(views), views[:_MOST_SUBSCRIPTIONS]
            )

        wanted = (
            client
            for client in self._broker.connections()
            if client.id > after and (is_shown(client) or (destination and not search))
            if not destination or subscriptions(client)
            if not search or _fits(client, search)
        )
        return [
            asdict(
                ConnectionView(
                    id=client.id,
                    node=self._broker.store.lease(),
                    peer=client.peer,
                    user=client.user,
                    client_id=client.client_id,
                    opened=client.opened,
                    memory=client.memory,
                    subscription_count=len(client.subscriptions),
                    subscriptions=list(map(_view, subscriptions(client)[:_MOST_SUBSCRIPTIONS])),
                )
                if is_shown(client)
                else anonymous(client)
            )
            for client in heapq.nsmallest(limit, wanted, key=lambda client: client.id)
        ]

    async def _close(self, connection_id: str) -> bool:
        for client in self._broker.connections():
            if client.id == connection_id:
                client.expel("an operator closed the connection", Code.EXPELLED)
                return True
        return False

    async def _topics(self) -> tuple[dict[str, tuple[int, int]], list[tuple[tuple[str, ...], int]]]:
        """Returns each topic's traffic, and how many live subscriptions each set of topics has."""
        subscribers = Counter(
            tuple(each.name for each in subscription.options.destinations if each.kind is Kind.TOPIC)
            for client in self._broker.connections()
            for subscription in client.subscriptions
            if not subscription.options.durable
        )
        return dict(self._broker.topics.traffic), list(subscribers.items())

    async def _holding(self) -> AsyncIterator[Client]:
        """Yields the connections that hold any message, and now and then gives other work a turn."""
        cost = 0
        for client in self._broker.connections():
            if count := len(client.unacked.by_token):
                cost += 100 + count  # A connection costs as much as a hundred deliveries.
                if cost > 100 * _AT_ONCE:
                    cost = 0
                    await asyncio.sleep(0)
                yield client

    async def _held_from(self, path: str, holder: str = "") -> AsyncIterator[tuple[Client, list[Delivery]]]:
        """Yields each connection that holds messages of a queue, with those deliveries, oldest first."""
        queue = Destination.at(path)
        async for client in self._holding():
            if deliveries := [
                each
                for each in client.unacked.by_token.values()
                if each.pending is not None
                and each.pending.queue == queue
                and holder in ("", each.pending.holder)
            ]:
                yield client, deliveries

    async def _longest_holds(self) -> dict[str, float]:
        since: dict[str, float] = {}
        async for client in self._holding():
            oldest = {each.pending: each.sent for each in reversed(client.unacked.by_token.values())}
            for pending, sent in oldest.items():
                if pending is not None and not pending.queue.kind.is_temporary:
                    since[pending.queue.path] = min(sent, since.get(pending.queue.path, sent))
        return {path: round(time.monotonic() - sent, 3) for path, sent in since.items()}

    async def _holders(self, path: str) -> list[dict[str, Any]]:
        return [_holder(client, deliveries) async for client, deliveries in self._held_from(path)]

    async def _holds(self, path: str, holder: str, ids: list[str]) -> dict[str, dict[str, Any]]:
        wanted = {each.encode() for each in ids}
        return {
            each.message_id.decode(): _holder(client, [each])
            async for client, deliveries in self._held_from(path, holder)
            for each in reversed(deliveries)
            if each.message_id in wanted
        }

    async def _release(self, path: str, connection: str, holder: str, message_id: str) -> int:
        count, wanted = 0, message_id.encode()
        async for client, deliveries in self._held_from(path, holder):
            if connection in ("", client.id) and client in self._broker.clients:
                chosen = {each.subscription for each in deliveries if wanted in (b"", each.message_id)}
                count += client.unacked.release(chosen)
        return count
