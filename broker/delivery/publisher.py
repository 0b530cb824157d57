"""Turns a message for any destination into steps in a lane."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from broker.access import ANYONE, Permissions
from broker.config import Policies
from broker.delivery.broadcast import Broadcast, objection
from broker.delivery.relays import MOST_UNREAD, Relays
from broker.delivery.routes import Routes
from broker.delivery.topics import Topics
from broker.model.destination import Destination, Kind
from broker.model.errors import ClientError, quoted
from broker.model.glob import Glob
from broker.model.message import Message
from broker.store import envelope
from broker.store.lane import Lane
from broker.store.publishing import Dedupe, FanOut, Once, Publish, Retain
from broker.store.steps import Declare
from broker.store.store import Store

# Repeats all join one step, which would be too heavy for a topic with many bound queues.
_MOST_COPIES_REPEATED = 4


@dataclass(slots=True)
class Sender:
    lane: Lane
    connection: str = ""
    client_id: str = ""
    permissions: Permissions = ANYONE
    last_message_id: bytes = b""
    last_was_plain: bool = False  # how the last message was handled did not depend on its body
    bulk: list[tuple[Destination, list[bytes], int]] | None = None  # see Publisher.in_bulk
    # Adds headers to the receipt of the frame with this ticket.
    annotate: Callable[[int, dict[str, str]], None] = lambda ticket, headers: None


Handler = Callable[[Sender, Destination, Message, bytes], None]  # the last is the message's id


class Publisher:
    def __init__(
        self, store: Store, routes: Routes, topics: Topics, relays: Relays, policies: Policies, window: float
    ) -> None:
        self.handlers: dict[Kind, Handler] = {
            kind: self._to_topic if kind.is_topic else self._to_queue for kind in Kind
        }
        self.postpone: Callable[[Sender, Sequence[Destination], Message, bytes], None]
        self._store = store
        self._ids = store.message_ids
        self._routes = routes
        self._topics = topics
        self._relays = relays
        self._policies = policies
        self._dedupe_window_ms = round(window * 1000)

    def send(self, sender: Sender, destinations: Sequence[Destination], message: Message) -> None:
        """Copies to several destinations have one id, and are stored together or not at all."""
        if sender.bulk is None and len(message.body) * len(destinations) > MOST_UNREAD:
            with self.in_bulk(sender):
                self.send(sender, destinations, message)
            return
        message_id, first = next(self._ids), destinations[0]
        sender.last_message_id = message_id
        is_special = message.schedule or message.dedupe_id or message.broadcast or message.max_length
        sender.last_was_plain = (
            len(destinations) == 1 and not is_special and self._policies.of(first).takes_anything
        )
        if sender.last_was_plain:
            self.handlers[first.kind](sender, first, message, message_id)  # what the rest comes down to
            return
        dedupe = Dedupe(message.dedupe_id, self._dedupe_window_ms) if message.dedupe_id else None
        if message.broadcast:
            self._broadcast(sender, destinations, message, message_id, dedupe)
        else:
            self._send_to_each(sender, destinations, message, message_id, dedupe)

    @contextlib.contextmanager
    def in_bulk(self, sender: Sender) -> Iterator[None]:
        """What the block sends to topics is relayed once it is stored, at the pace of the other nodes."""
        runs = sender.bulk = []
        sender.lane.end_run()
        try:
            yield
        finally:
            sender.bulk = None
        sender.lane.wait_for(partial(self._relays.send_bulk, runs))

    def _broadcast(
        self,
        sender: Sender,
        destinations: Sequence[Destination],
        message: Message,
        message_id: bytes,
        dedupe: Dedupe | None,
    ) -> None:
        """A name with no glob in it is sent to as usual, whether or not its queue exists."""
        note = partial(sender.annotate, sender.lane.ticket)
        if named := [each for each in destinations if Glob(each.name).is_literal]:
            self._send_to_each(sender, named, message, message_id, dedupe)
        if len(named) == len(destinations):
            note({"matched": str(len(named))})
            return
        job = Broadcast(
            self._store, self._policies, message, message_id, dedupe, sender.permissions.may_write
        )
        sender.lane.wait_for(partial(job.run, destinations, note), len(message.body))

    def _send_to_each(
        self,
        sender: Sender,
        destinations: Sequence[Destination],
        message: Message,
        message_id: bytes,
        dedupe: Dedupe | None,
    ) -> None:
        lane = sender.lane
        if dedupe:
            on_repeat = partial(sender.annotate, lane.ticket, {"duplicate": "true"})
            with lane.atomic_if(len(destinations) > 1):
                for destination in destinations:
                    with lane.atomic(partial(Once, destination, dedupe, on_repeat)):
                        self._send_now_or_later(sender, [destination], message, message_id)
        elif len(destinations) == 1:
            self._send_now_or_later(sender, destinations, message, message_id)
        else:
            with lane.atomic():
                self._send_now_or_later(sender, destinations, message, message_id)

    def can_repeat(self, sender: Sender) -> bool:
        run = sender.lane.open_run
        return sender.last_was_plain and run is not None and run.copies <= _MOST_COPIES_REPEATED

    def repeat(self, sender: Sender, bodies: list[bytes]) -> None:
        """Send the last message again with each of these bodies."""
        run = sender.lane.open_run
        assert run is not None
        sender.lane.publish_more(envelope.pack_like(run.items[-1], bodies, self._ids))

    def _send_now_or_later(
        self, sender: Sender, destinations: Sequence[Destination], message: Message, message_id: bytes
    ) -> None:
        rejects = False
        for destination in destinations:
            policy = self._policies.of(destination)
            if (policy.max_message_size or policy.max_bytes or policy.raw) and (
                misfit := objection(policy, message)
            ):
                raise ClientError(f"{quoted(str(destination))} cannot take the message: {misfit}")
            if message.max_length is not None and destination.kind.is_stored:
                sender.lane.add(Declare(destination, {"max_length": message.max_length}, with_message=True))
            if not message.schedule:
                self.handlers[destination.kind](sender, destination, message, message_id)
            rejects |= policy.overflow == "reject"
        if message.schedule:
            self.postpone(sender, destinations, message, message_id)
        if rejects:
            sender.lane.end_run()

    def _to_queue(self, sender: Sender, queue: Destination, message: Message, message_id: bytes) -> None:
        sender.lane.publish(queue, Publish, envelope.pack(message, message_id), message.expires)

    def _to_topic(self, sender: Sender, topic: Destination, message: Message, message_id: bytes) -> None:
        bulk = sender.bulk

        def on_done(items: list[bytes], time: int) -> None:
            if time and bulk is not None:
                bulk.append((topic, items, time))
            elif time:
                self._relays.note_sent(topic, items, time)
            self._topics.published(topic, items, sender.connection)

        def start(_: object) -> FanOut:
            return FanOut(
                topic,
                route=partial(self._routes.copies, topic, sender.client_id),
                on_done=on_done,
                copies=self._routes.count(topic),
                bulky=bulk is not None,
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
