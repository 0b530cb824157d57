"""Turns a message for any destination into steps in a lane."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from broker.delivery.routes import Routes
from broker.delivery.topics import Topics
from broker.model.destination import Destination, Kind
from broker.model.message import Message
from broker.store import envelope
from broker.store.lane import Lane
from broker.store.steps import FanOut, Publish, Retain
from broker.store.store import Store


@dataclass(slots=True)
class Sender:
    lane: Lane
    connection: str = ""
    client_id: str = ""


Handler = Callable[[Sender, Destination, Message, bytes], None]  # the last is the message's id


class Publisher:
    def __init__(self, store: Store, routes: Routes, topics: Topics) -> None:
        self.handlers: dict[Kind, Handler] = {
            kind: self._to_topic if kind.is_topic else self._to_queue for kind in Kind
        }
        self.postpone: Callable[[Sender, Sequence[Destination], Message, bytes], None]
        self._ids = store.message_ids
        self._routes = routes
        self._topics = topics

    def send(self, sender: Sender, destinations: Sequence[Destination], message: Message) -> None:
        """Copies to several destinations have one id, and are stored together or not at all."""
        message_id = next(self._ids)
        if message.schedule:
            self.postpone(sender, destinations, message, message_id)
        elif len(destinations) == 1:
            self.handlers[destinations[0].kind](sender, destinations[0], message, message_id)
        else:
            with sender.lane.atomic():
                for destination in destinations:
                    self.handlers[destination.kind](sender, destination, message, message_id)

    def _to_queue(self, sender: Sender, queue: Destination, message: Message, message_id: bytes) -> None:
        sender.lane.publish(queue, Publish, envelope.pack(message, message_id), message.expires)

    def _to_topic(self, sender: Sender, topic: Destination, message: Message, message_id: bytes) -> None:
        def start(_: object) -> FanOut:
            return FanOut(
                topic,
                route=partial(self._routes.copies, topic, sender.client_id),
                on_done=partial(self._topics.published, topic, origin=sender.connection),
                copies=self._routes.count(topic),
            )

        item = envelope.pack(addressed(message, topic), message_id)
        if not (message.retain and topic.kind is Kind.TOPIC):
            sender.lane.publish(topic, start, item, message.expires)
            return
        kept = replace(message, headers={**message.headers, "ActiveMQ.Retained": "true"})
        with sender.lane.atomic():
            sender.lane.publish(topic, start, item, message.expires)
            # As in ActiveMQ, an empty message clears what the topic has kept.
            sender.lane.add(
                Retain(topic, envelope.pack(addressed(kept, topic), message_id) if kept.body else None)
            )


def addressed(message: Message, topic: Destination) -> Message:
    """A topic's message names the topic, since a durable or wildcard subscription cannot."""
    if topic.kind is Kind.TEMP_TOPIC:
        return message  # its owner has a name of its own for it
    headers = {"destination": str(topic), **message.headers}
    return Message(headers, message.body, message.priority, message.expires, message.flags)
