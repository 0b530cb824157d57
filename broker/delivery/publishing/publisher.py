"""Turns a message for any destination into steps in a lane."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from broker.access import ANYONE, Permissions
from broker.config import Policies
from broker.config.policy import Policy
from broker.delivery.publishing.bindings import Bindings
from broker.delivery.publishing.broadcast import Broadcast, objection
from broker.delivery.publishing.receipts import Annotate, Cancels, Ids
from broker.delivery.topics.relays import MOST_UNREAD, Relays
from broker.delivery.topics.subscribers import Topics
from broker.model import envelope
from broker.model.declaration import Declaration, Terms
from broker.model.destination import TOPICS, Destination, Kind
from broker.model.errors import ClientError, quoted
from broker.model.events import Who
from broker.model.message import USER_HEADER, Flag, Message, Series
from broker.model.pattern import Glob
from broker.store import Cancel, Declare, Dedupe, FanOut, Lane, Once, Publish, Reroute, Retain, Store, calls
from frames import encode_headers

# A run of repeated frames is one step, which would be too heavy for a topic with many bound queues.
_MOST_COPIES_OF_A_RUN = 4
_STREAM = Kind.STREAM  # A member of an enumeration is slow to look up.
_ALWAYS = contextlib.nullcontext()


@dataclass(slots=True)
class Sender:
    """Says who is sending, and in which lane. The broker's own messages need only the lane."""

    lane: Lane
    connection: str = ""
    client_id: str = ""
    permissions: Permissions = ANYONE
    who: Who = field(default_factory=list)
    last_message_id: bytes = b""
    # Within `Publisher.in_bulk`, this gathers what is to be relayed.
    bulk: list[tuple[Destination, list[bytes], int]] | None = None
    # This adds headers to the receipt of the frame with the given number.
    annotate: Annotate = lambda frame, headers: None
    # Within `Publisher.as_one`, these gather what the COMMIT's RECEIPT is to say.
    ids: Ids | None = None
    cancels: Cancels | None = None

    def as_maker(self, sources: Sequence[Destination]) -> calls.Maker:
        """Describes the user to Redis, for a queue that collects from these topics or this stream."""
        permissions = self.permissions
        return calls.Maker(
            permissions.name,
            may_share=permissions.may_share(sources),
            may_adopt=all(map(permissions.may_read, sources)),
            max_durables=permissions.user.max_durables if permissions.user else 0,
        )


class Target(NamedTuple):
    """Holds what is decided once about a destination, for each series that a connection sends there."""

    destination: Destination
    lines: bytes  # The broker adds these header lines to each message.
    takes_runs: bool  # If it is true, repeated frames may be stored together, in one call.


Handler = Callable[[Sender, Destination, Message, bytes], None]  # The last argument is the message's id.


class Publisher:
    """Records a message in its sender's lane, in the way that its destinations and headers call for.

    The broker sets `postpone`, `ask_scheduler` and the handler for statistics, since their code is in
    higher layers.
    """

    def __init__(
        self,
        store: Store,
        bindings: Bindings,
        topics: Topics,
        relays: Relays,
        policies: Policies,
        window: float,
    ) -> None:
        self.handlers: dict[Kind, Handler] = {
            kind: self._to_topic if kind.is_topic else self._to_queue for kind in Kind
        }
        self.postpone: Callable[[Sender, Sequence[Destination], Message, bytes], None]
        self.ask_scheduler: Callable[[Sender, Message], None]
        self.ids = envelope.message_ids()
        self.epoch = 0  # It rises when targets may no longer be right.
        self._store = store
        self._tracer = store.tracer
        self.bindings = bindings
        self._topics = topics
        self._relays = relays
        self._policies = policies
        self._dedupe_window_ms = round(window * 1000)

    def review(self) -> None:
        """Has connections decide on their targets again, since policies or bindings have changed."""
        self.epoch += 1

    def target(self, sender: Sender, destination: Destination) -> Target | None:
        """Returns what a series needs in order to go to the destination, or None if none can."""
        if destination.kind is Kind.STATISTICS:
            return None
        headers = {USER_HEADER: user} if (user := sender.permissions.name) else {}
        if not destination.kind.is_topic:
            return Target(destination, encode_headers(headers), takes_runs=True)
        lines = encode_headers(addressed(Message(headers), destination).headers)
        return Target(destination, lines, self.bindings.count(destination) < _MOST_COPIES_OF_A_RUN)

    def send_series(self, sender: Sender, destination: Destination, series: Series) -> None:
        """Records the messages of as many frames, from the lane's present one on.

        If it raises ClientError, it has recorded nothing. A topic's series has one dedupe-id at most.
        """
        policy, is_topic = self._policies.of(destination), destination.kind in TOPICS
        # Redis checks the sizes of what it stores, and a plain topic stores nothing.
        if policy.raw or (is_topic and (policy.max_message_size or policy.max_bytes)):
            for body, flags, expires in zip(series.bodies, series.flags, series.expiries, strict=False):
                _check_fit(destination, policy, Message({}, body, expires=expires, flags=flags))
        if series.declaration:
            self.declare(sender, destination, series.declaration, with_message=True)
        items, dedupe = envelope.pack_series(series, self.ids), None
        sender.last_message_id = items[-1][envelope.ID]
        if self._tracer.modes[destination]:
            self._tracer.note_sender(sender.who, [item[envelope.ID] for item in items])
        if series.wants_ids:
            _give_ids(sender, [item[envelope.ID] for item in items])
        if series.dedupe_ids:
            dedupe = Dedupe(series.dedupe_ids, self._dedupe_window_ms, partial(_note_repeat, sender))
        if not is_topic:
            self._store_in(
                destination, policy, sender.lane, items, series.is_ordinary, dedupe, series.is_volatile
            )
            return
        with _unless_repeated(sender.lane, destination, dedupe):
            self._fan_out(sender, destination, items)

    def send(self, sender: Sender, destinations: Sequence[Destination], message: Message) -> None:
        """Records any message.

        Copies to several destinations have one id, and are stored together or not at all.
        """
        if message.request:
            self.ask_scheduler(sender, message)
            return
        if sender.bulk is None and len(message.body) * len(destinations) > MOST_UNREAD:
            with self.in_bulk(sender):
                self.send(sender, destinations, message)
            return
        message_id = sender.last_message_id = next(self.ids)
        dedupe = None
        if message.dedupe_id:
            dedupe = Dedupe([message.dedupe_id], self._dedupe_window_ms, partial(_note_repeat, sender))
        if message.cancel_id:
            self._cancel(sender, destinations, message.cancel_id, message_id, dedupe)
            return
        self._tracer.note_sender(sender.who, [message_id])
        if message.wants_id:
            _give_ids(sender, [message_id])
        if message.broadcast:
            self._broadcast(sender, destinations, message, message_id, dedupe)
        else:
            self._send_to_each(sender, destinations, message, message_id, dedupe)

    def _cancel(
        self,
        sender: Sender,
        destinations: Sequence[Destination],
        key: str,
        message_id: bytes,
        dedupe: Dedupe | None,
    ) -> None:
        """Removes whatever waits under a key at any of the destinations, from all of them or from none."""
        lane = sender.lane
        on_result = (sender.cancels or Cancels(sender.annotate, lane.frame)).add()
        with lane.atomic():
            for each in destinations:
                if not (each.kind.is_stored or each.kind.is_topic) or self._policies.of(each).raw:
                    raise ClientError(f"{quoted(str(each))} keeps no replace-ids, so it takes no cancel-id")
                queues = partial(self._queues_fed_by, each)
                lane.add(Cancel(each, key, message_id, lane.frame, queues, dedupe, on_result))

    def _queues_fed_by(self, destination: Destination) -> list[Destination]:
        if not destination.kind.is_topic:
            return [destination]
        return [*dict.fromkeys(self.bindings.queues_of(destination))]

    @contextlib.contextmanager
    def as_one(self, sender: Sender) -> Iterator[None]:
        """Has what the block sends stored all or nothing, and answered by the present frame's RECEIPT."""
        frame = sender.lane.frame
        ids = sender.ids = Ids(sender.annotate, frame)
        sender.cancels = Cancels(sender.annotate, frame)
        try:
            with sender.lane.atomic():
                yield
        finally:
            sender.ids = sender.cancels = None
        ids.report()

    @contextlib.contextmanager
    def in_bulk(self, sender: Sender) -> Iterator[None]:
        """Has what the block sends to topics relayed once it is stored, at the pace of the other nodes."""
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
        """Sends a message whose destinations may be globs.

        A name with no glob in it is sent to as usual, whether or not its queue exists.
        """
        note = partial(sender.annotate, sender.lane.frame)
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
        """Sends to all the destinations or to none. Each checks any dedupe-id for itself."""
        lane = sender.lane
        if dedupe:
            with lane.atomic() if len(destinations) > 1 else contextlib.nullcontext():
                for destination in destinations:
                    with _unless_repeated(lane, destination, dedupe):
                        self._send_now_or_later(sender, [destination], message, message_id)
        elif len(destinations) == 1:
            self._send_now_or_later(sender, destinations, message, message_id)
        else:
            with lane.atomic():
                self._send_now_or_later(sender, destinations, message, message_id)

    def _send_now_or_later(
        self, sender: Sender, destinations: Sequence[Destination], message: Message, message_id: bytes
    ) -> None:
        """Checks the message against each destination's policy, and then sends or schedules it."""
        for destination in destinations:
            _check_fit(destination, self._policies.of(destination), message)
            if message.flags & Flag.REPLACEABLE and destination.kind is Kind.STREAM:
                raise ClientError(f"{quoted(str(destination))} keeps every entry, so it takes no replace-id")
            if message.declaration:
                self.declare(sender, destination, message.declaration, with_message=True)
            if not message.schedule:
                self.handlers[destination.kind](sender, destination, message, message_id)
        if message.schedule:
            self.postpone(sender, destinations, message, message_id)

    def declare(
        self,
        sender: Sender,
        destination: Destination,
        declaration: Declaration,
        *,
        with_message: bool = False,
        is_new: bool = False,
    ) -> None:
        """Records a step for whatever in the declaration applies to the destination, if anything does."""
        if not (declaration := self.applicable(declaration, destination)).is_empty:
            maker = sender.as_maker([declaration.collects]) if declaration.collects else calls.NOBODY
            sender.lane.declare(
                Declare(destination, declaration, maker, with_message=with_message, is_new=is_new)
            )

    def has_new_limit(self, declaration: Declaration, queue: Destination) -> bool:
        """Whether the declaration asks for a cap that the queue is not known to have."""
        asked = self.applicable(declaration, queue).terms
        caps = Terms(max_length=asked.max_length, max_bytes=asked.max_bytes)
        return not self._policies.definition_of(queue).terms.cover(caps)

    def applicable(self, declaration: Declaration, destination: Destination) -> Declaration:
        """Returns the declaration, less what means nothing for this destination or is known to hold."""
        terms = declaration.terms
        if destination.kind is Kind.STREAM:
            kept = Terms(max_bytes=terms.max_bytes, keep_ms=terms.keep_ms, has_alias=terms.has_alias)
            return declaration._replace(terms=kept)
        if not destination.kind.is_stored:
            return Declaration()
        if terms.dead_letters and (
            terms.dead_letters == destination or self._policies.of(destination).names_dead_letters
        ):
            terms = terms._replace(dead_letters=None)
        if terms.keep_ms:
            terms = terms._replace(keep_ms=0)
        is_new_topic = declaration.collects and declaration.collects not in self.bindings.topics_of(
            destination
        )
        return Declaration(terms, declaration.collects if is_new_topic else None)

    def _to_queue(self, sender: Sender, queue: Destination, message: Message, message_id: bytes) -> None:
        items, is_ordinary = [envelope.pack(message, message_id)], not (message.flags or message.expires)
        policy = self._policies.of(queue)
        self._store_in(queue, policy, sender.lane, items, is_ordinary, replaces=message.replaces)

    def _store_in(
        self,
        queue: Destination,
        policy: Policy,
        lane: Lane,
        items: list[bytes],
        is_ordinary: bool,
        dedupe: Dedupe | None = None,
        is_volatile: bool = False,
        replaces: bool = True,
    ) -> None:
        if queue.kind is _STREAM or policy.archive or not replaces:
            lane.publish(Publish(queue, dedupe=dedupe, replaces=replaces), items)
        else:
            lane.send(queue, items, is_ordinary, dedupe, is_volatile)

    def _to_topic(self, sender: Sender, topic: Destination, message: Message, message_id: bytes) -> None:
        items = [envelope.pack(addressed(message, topic), message_id)]
        if not (message.retain and topic.kind is Kind.TOPIC):
            self._fan_out(sender, topic, items, message.replaces)
            return
        kept = replace(message, headers={**message.headers, "ActiveMQ.Retained": "true"})
        with sender.lane.atomic():
            self._fan_out(sender, topic, items, message.replaces)
            # As in ActiveMQ, an empty message clears what the topic has kept.
            sender.lane.add(
                Retain(topic, envelope.pack(addressed(kept, topic), message_id) if kept.body else None)
            )

    def _fan_out(self, sender: Sender, topic: Destination, items: list[bytes], replaces: bool = True) -> None:
        """Records a step that copies a topic's messages to the bound queues and relays them."""
        route = partial(self.bindings.copies, topic, sender.client_id)
        on_done, is_bulk = self._on_relayed(sender, topic), sender.bulk is not None
        step = FanOut(topic, route, on_done, self.bindings.count(topic), is_bulk, replaces=replaces)
        sender.lane.publish(step, items)

    def send_dead(
        self,
        sender: Sender,
        topic: Destination,
        letters: list[bytes],
        allows: Callable[[Destination], bool],
        fallback: Destination,
        *,
        is_metered: bool,
    ) -> None:
        """Does as `_fan_out` for dead letters, which nothing may refuse.

        Only the queues that it `allows` get copies, and `fallback` gets each letter that none takes.
        """

        def route(items: list[bytes]) -> dict[Destination, list[bytes]]:
            copies = self.bindings.copies(topic, "", items)
            return {queue: each for queue, each in copies.items() if allows(queue)}

        on_done, is_bulk = self._on_relayed(sender, topic), sender.bulk is not None
        step = Reroute(
            topic,
            route,
            on_done,
            self.bindings.count(topic),
            is_bulk,
            fallback=fallback,
            is_metered=is_metered,
        )
        sender.lane.publish(step, letters)

    def _on_relayed(self, sender: Sender, topic: Destination) -> Callable[[list[bytes], int, int], None]:
        """Returns what gives a topic's messages to this node's own subscribers, once Redis has them."""
        bulk = sender.bulk

        def on_done(run: list[bytes], time: int, copied: int) -> None:
            if time and bulk is not None:
                bulk.append((topic, run, time))
            elif time:
                self._relays.note_sent(topic, run, time)
            self._topics.published(topic, run, sender.connection, copied)

        return on_done


def _check_fit(destination: Destination, policy: Policy, message: Message) -> None:
    if reason := objection(policy, message):
        raise ClientError(f"{quoted(str(destination))} cannot take the message: {reason}")


def _give_ids(sender: Sender, ids: list[bytes]) -> None:
    """Has RECEIPTs give the ids of messages that came in as many frames, from the lane's present one on."""
    if sender.ids:
        sender.ids.add(ids)
        return
    for frame, message_id in enumerate(ids, sender.lane.frame):
        sender.annotate(frame, {"message-id": message_id.decode()})


def _note_repeat(sender: Sender, frame: int) -> None:
    sender.annotate(frame, {"duplicate": "true"})


def _unless_repeated(
    lane: Lane, destination: Destination, dedupe: Dedupe | None
) -> AbstractContextManager[None]:
    """Has what the block records for one message skipped, if the destination has had its dedupe-id."""
    return lane.atomic(partial(Once, destination, dedupe, [lane.frame])) if dedupe else _ALWAYS


def addressed(message: Message, topic: Destination) -> Message:
    """Returns the message with its topic in a header, as a durable or wildcard subscription cannot say it."""
    if topic.kind is Kind.TEMP_TOPIC:
        return message  # Its owner has a name of its own for it.
    headers = {"destination": str(topic), **message.headers}
    return Message(headers, message.body, message.priority, message.expires, message.flags)
