"""What only a node knows of itself, gathered from all of them."""

import heapq
import os
import socket
from collections import Counter
from dataclasses import asdict
from typing import Any

from broker import __version__
from broker.admin.operations.views import ConnectionView, NodeView, SubscriptionView, TopicView
from broker.delivery.broker import Broker
from broker.delivery.connection.client import Client
from broker.delivery.consumer.subscription import Subscription
from broker.model.destination import Destination, Kind, group_of
from broker.model.message import now_ms
from broker.model.pattern import Pattern

_MOST_SUBSCRIPTIONS = 100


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
    )


def _reads(subscription: Subscription, destination: Destination) -> bool:
    options = subscription.options
    return any(
        Pattern(each).matches(destination) or group_of(each, options.group) == destination
        for each in options.destinations
    ) or bool(options.durable and options.durable.queue == destination)


class Census:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._started = now_ms()
        broker.store.peers.answerers.update(
            node=self._node, connections=self._connections, close=self._close, topics=self._topics
        )

    async def nodes(self) -> list[NodeView]:
        answers = {each["id"]: NodeView(**each) for each in await self._broker.store.peers.ask_all("node")}
        leases = sorted({*answers, *await self._broker.store.peers.live_leases()})
        return [answers.get(lease) or NodeView(lease, answering=False) for lease in leases]

    async def connections(
        self, after: str, limit: int, user: str | None, of: str | None
    ) -> list[ConnectionView]:
        """In order of id. `user` keeps one user's, and `of` the consumers of a destination, by its path."""
        answers = await self._broker.store.peers.ask_all(
            "connections", after=after, limit=limit, user=user, of=of
        )
        found = sorted((each for answer in answers for each in answer), key=lambda each: each["id"])[:limit]
        return [
            ConnectionView(
                **each | {"subscriptions": [SubscriptionView(**one) for one in each["subscriptions"]]}
            )
            for each in found
        ]

    async def close_connection(self, connection_id: str) -> bool:
        return any(await self._broker.store.peers.ask_all("close", connection_id=connection_id))

    async def topics(self) -> list[TopicView]:
        topics: dict[str, TopicView] = {}
        for answer in await self._broker.store.peers.ask_all("topics"):
            for name, (consumers, enqueued, dispatched) in answer.items():
                topic = topics.setdefault(name, TopicView(name))
                topic.consumers += consumers
                topic.enqueued += enqueued
                topic.dispatched += dispatched
        return [topics[name] for name in sorted(topics)]

    # This node's answers

    async def _node(self) -> dict[str, Any]:
        broker = self._broker
        return asdict(
            NodeView(
                id=broker.store.lease(),
                answering=True,
                host=socket.gethostname(),
                pid=os.getpid(),
                version=__version__,
                started=self._started,
                connections=len(broker.connections()),
                lost_to_lag=broker.topics.dropped,
            )
        )

    async def _connections(
        self, after: str, limit: int, user: str | None, of: str | None
    ) -> list[dict[str, Any]]:
        destination = Destination.at(of) if of else None

        def subscriptions(client: Client) -> list[Subscription]:
            return [each for each in client.subscriptions if not destination or _reads(each, destination)]

        wanted = (
            client
            for client in self._broker.connections()
            if client.id > after and user in (None, client.permissions.name)
            if not destination or subscriptions(client)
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
            )
            for client in heapq.nsmallest(limit, wanted, key=lambda client: client.id)
        ]

    async def _close(self, connection_id: str) -> bool:
        for client in self._broker.connections():
            if client.id == connection_id:
                client.expel("an operator closed the connection")
                return True
        return False

    async def _topics(self) -> dict[str, tuple[int, int, int]]:
        consumers = Counter(
            destination.name
            for client in self._broker.connections()
            for subscription in client.subscriptions
            for destination in subscription.options.destinations
            if destination.kind is Kind.TOPIC
        )
        traffic = self._broker.topics.traffic
        return {name: (consumers[name], *traffic.get(name, (0, 0))) for name in {*consumers, *traffic}}
