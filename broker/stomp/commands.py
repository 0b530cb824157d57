"""Turns each frame of an open session into calls on its delivery `Client`.

Most SENDs ask nothing of the broker but to store the message, with a priority, an expiry or the like. After
one of those, or a plain ACK, the parser is told to expect more like it, and these *repeats* are handled in
runs (see frames/repeats.py). A run of SENDs becomes a `Series`, and any other SEND a `Message`.
"""

import contextlib
from collections.abc import Callable

from broker.delivery.broker import Broker
from broker.delivery.connection.client import Client
from broker.delivery.consumer.options import Durable
from broker.delivery.consumer.subscription import Subscription
from broker.delivery.publishing.broadcast import has_glob
from broker.delivery.publishing.publisher import Target
from broker.delivery.topics.relays import MOST_UNREAD
from broker.model.destination import Destination, Kind
from broker.model.errors import ClientError, Forbidden, quoted
from broker.model.message import Message, Series
from broker.stomp.dialects import scheduling, sending, subscribing
from broker.stomp.dialects.addresses import Addresses, Resolved, check_not_advisory
from broker.stomp.dialects.dialect import dialect_of
from broker.stomp.headers import optional, required
from broker.stomp.sink import MessageSink
from broker.stomp.write_buffer import WriteBuffer
from frames import Frame, Parser, Version, encode_headers
from frames.repeats import Rule, Run

_MOST_TARGETS = 256
# These two rules say which frames count as repeats of a SEND and of an ACK.
_SENDS = Rule(
    b"SEND",
    key=b"receipt",
    same=(b"destination", *map(str.encode, sending.SHARED_HEADERS)),
    columns=sending.COLUMNS,
    scope=b"transaction",
    body_size=MOST_UNREAD - 1,
)
_ACKS = Rule(b"ACK", key=b"id", same=(b"subscription",), needs_key=True)
_UNNAMED = "\0"  # This stands for the subscription of an ACK that names none, since no id can hold a NUL.


class Commands:
    """Has one connection's handlers for the frames that follow CONNECT. They raise, and `Session` answers."""

    def __init__(self, client: Client, parser: Parser, buffer: WriteBuffer, broker: Broker) -> None:
        self.parser = parser
        self.is_between_jobs = False  # The client only consumes, and has just answered all that it held.
        self._client = client
        self._holdings = client.holdings
        self._buffer = buffer
        self._settings = broker.settings
        self._publisher = broker.publisher
        self._bindings = broker.bindings
        self.dialect = dialect_of(broker.settings)
        self._addresses = Addresses(broker.settings, client.names.take_token, broker.bindings)
        # These are kept by the destination and x-queue-type headers. None means that no series can go there.
        self._targets: dict[tuple[str, str], Target | None] = {}
        self._has_sent = False
        self._epoch = -1  # This was the publisher's epoch when the targets were decided.
        # Subscriptions are kept by their id, or by their destination if they have none. An id may be used
        # again while earlier subscriptions drain, so each has a list, with the newest last.
        self._subscriptions: dict[str, list[Subscription]] = {}

    def take_repeats(self) -> bool:
        """Handles the next frames together if they repeat an earlier SEND or ACK, and says if so."""
        if self._epoch != self._publisher.epoch:
            self._forget_targets()
        pace = self._holdings.pace
        if not (run := self.parser.take_repeats(pace.turns()) if pace else self.parser.take_repeats()):
            return False
        if run.rule is _SENDS:
            if pace:
                pace.spend(len(run.keys))
            self._send_run(run)
        else:
            client = self._client
            client.unacked.ack(map(bytes.decode, run.keys), self._subscriptions.get(run.meaning))
            self.is_between_jobs = not (client.sender.last_message_id or client.unacked.by_token)
        return True

    def _send_run(self, run: Run) -> None:
        """Handles repeated SENDs. It leaves the lane at the last frame, or at one that is at fault."""
        client, series, destination = self._client, sending.read_series(run), run.meaning.destination
        transaction = run.scope.decode().replace("\\c", ":") if run.scope else None
        if any(run.keys):
            self._buffer.add_receipts(client.lane.frame, run.keys)
        elif not (run.meaning.is_persistent or transaction or series.dedupe_ids):
            series.is_volatile = True
        if client.try_series(destination, series, transaction):
            client.lane.frame += len(run.keys) - 1
            return
        for number, single in enumerate(series.singles(), client.lane.frame):
            client.lane.frame = number
            client.send_series(destination, single, transaction)

    def send(self, frame: Frame) -> None:
        headers, body = frame.headers, frame.body
        text = headers.get("destination") or required(frame, "destination")
        fits = sending.fits_a_series(headers, self.dialect) and len(body) < MOST_UNREAD
        target, message = self._target_at(text, headers.get("x-queue-type", "")) if fits else None, None
        if self._client.permissions.token:
            self._check_reply_to(headers)
        if target and sending.is_plain(headers):
            del headers["destination"]
            if "content-length" in headers:
                headers["content-length"] = str(len(body))
            self._client.send_series(
                target.destination, Series(target.lines, [encode_headers(headers)], [body])
            )
        else:
            message = self._send_with_options(frame, text)
        # Many clients connect in order to send one message, and would gain nothing by an approval.
        is_first, self._has_sent = not self._has_sent, True
        if target and target.takes_runs and (self.parser.buffered or not is_first):
            self.parser.expect_repeats(_SENDS, sending.meaning_of(headers, target, message))

    def _check_reply_to(self, headers: dict[str, str]) -> None:
        """Refuses a token's `reply-to` that would have a service write beyond the token's grants."""
        permissions = self._client.permissions
        for text in sending.reply_addresses(headers):
            for destination in self._addresses.resolve(text).destinations:
                if not (permissions.may_read(destination) or permissions.may_write(destination)):
                    raise Forbidden(
                        f"a token's reply-to must be within its grants, and {quoted(text)} is not"
                    )

    def _forget_targets(self) -> None:
        """Drops the remembered targets and expects no repeats, since names may now mean something else."""
        self._targets, self._epoch = {}, self._publisher.epoch
        self.parser.expect_nothing()

    def _as_granted(self, named: Resolved, check: Callable[[Destination], None]) -> Resolved:
        """Returns the stream of the same name if the user is allowed that and not the queue that they named.

        This lets a user whose grant is only on a stream reach it by its alias. In every other case `named` is
        returned as it is, and the client checks the permission later.
        """
        try:
            check(named.destinations[0])
        except Forbidden as refusal:
            with contextlib.suppress(Forbidden):
                check((alias := named.as_alias(refusal)).destinations[0])
                return alias
        return named

    def _announce(self, meaning: Destination) -> None:
        """Makes a new binding, which changes what a name means, hold at once here and then on every node.

        This connection's next frame may be read before Redis has the binding, so `Addresses` is told of it
        meanwhile.
        """

        def forget() -> None:
            self._addresses.being_bound.remove(meaning)
            self._forget_targets()

        self._addresses.being_bound.append(meaning)
        self._forget_targets()
        self._client.announce_bindings(forget)

    def _target_at(self, text: str, queue_type: str) -> Target | None:
        """Returns where a series with these headers goes, or None if none can be sent there."""
        if (text, queue_type) not in self._targets:
            if len(self._targets) >= _MOST_TARGETS:
                self._targets.clear()
            named = self._addresses.to_send_to(text, {"x-queue-type": queue_type})
            self._targets[text, queue_type] = self._client.target(named.destinations)
        return self._targets[text, queue_type]

    def _send_with_options(self, frame: Frame, text: str) -> Message:
        """Handles a SEND that is not plain, by reading its headers into a `Message`."""
        headers, longest = frame.headers, self._settings.max_name_length
        target = self._addresses.to_send_to(text, headers, is_glob=sending.wants_broadcast(headers))
        if self._client.permissions.name and not sending.wants_broadcast(headers):
            target = self._as_granted(target, self._client.permissions.check_write)
        del headers["destination"]
        transaction = headers.pop("transaction", "").strip() or None
        message = sending.read_message(frame, target, self.dialect, self._client.user, longest)
        destinations = target.destinations
        if (
            message.broadcast
            and has_glob(destinations)
            and (message.schedule or any(each.kind is not Kind.QUEUE for each in destinations))
        ):
            raise ClientError("a broadcast goes to queues, and cannot be scheduled")
        if scheduling.ACTION in headers and (request := scheduling.read_request(headers, destinations)):
            message.request, destinations = request, ()
        if reply_to := headers.get("reply-to"):
            self._prepare_for_reply(headers)
            if message.request or any(destination.kind is Kind.STATISTICS for destination in destinations):
                message.reply_to = check_not_advisory(self._addresses.read(reply_to))
        self._client.send(destinations, message, transaction)
        return message

    def _prepare_for_reply(self, headers: dict[str, str]) -> None:
        """Rewrites a temporary `reply-to` so that other connections can send to it.

        In RabbitMQ's style of replies, this also subscribes the connection to it.
        """
        own = headers["reply-to"].strip()
        if public := self._addresses.for_others(own):
            headers["reply-to"] = public
            if self.dialect.replies_subscribe and own not in self._subscriptions:
                self.subscribe(Frame("SUBSCRIBE", {"id": own, "destination": own}))

    def subscribe(self, frame: Frame) -> None:
        text = required(frame, "destination")
        source = self._addresses.to_subscribe_to(text, frame.headers)
        if self._client.permissions.name:
            source = self._as_granted(source, self._client.permissions.check_read)
        options = subscribing.read_subscription(
            frame, source, self._client.client_id, self._settings, self.dialect
        )
        destinations, needs_id = options.destinations, self.dialect.needs_subscription_id
        has_id = (needs_id and self._buffer.version is not Version.V1_0) or "id" in frame.headers
        key = self._id_of(frame) if has_id else text
        namesakes = self._subscriptions.setdefault(key, [])
        if namesakes and namesakes[-1].active:
            raise ClientError(f"subscription {quoted(key)} already exists on this connection")

        def forget() -> None:
            namesakes.remove(subscription)
            if not namesakes:
                del self._subscriptions[key]

        sole_source = destinations[0] if len(destinations) == 1 else None
        sink = MessageSink(
            self._buffer,
            key if has_id else None,
            text,
            sole_source,
            forget,
            json_maps=subscribing.wants_json_maps(frame),
            marks_first_delivery=self.dialect.marks_first_delivery,
        )
        subscription = self._client.subscribe(options, sink)
        namesakes.append(subscription)
        durable = options.durable
        if source.collects and source.collects not in self._bindings.topics_of(destinations[0]):
            self._announce(source.collects)
        elif durable and durable.is_named and not self._bindings.topics_of(durable.queue):
            self._announce(durable.queue)

    def unsubscribe(self, frame: Frame) -> None:
        drain, subscriptions = subscribing.wants_drain(frame), self._to_unsubscribe(frame)
        durable = self._to_remove(frame, subscriptions)
        if self.dialect.replies_subscribe:  # The next SEND with this as its `reply-to` must subscribe again.
            self.parser.expect_nothing()
        for subscription in subscriptions:
            self._client.unsubscribe(subscription, drain=drain)
        if durable and not drain:
            self._client.remove_durable(durable)

    def _to_unsubscribe(self, frame: Frame) -> list[Subscription]:
        """Returns the subscriptions that an UNSUBSCRIBE names, by their id or their destination.

        An unknown id gives an empty list and no error, since STOMP relays pass on ids that the broker never
        saw.
        """
        has_id = optional(frame.headers, "id") or ("id" in frame.headers and "" in self._subscriptions)
        if has_id or not optional(frame.headers, "destination"):
            return list(self._subscriptions.get(self._id_of(frame), ()))
        if namesakes := self._subscriptions.get(frame.headers["destination"].strip()):
            return list(namesakes)
        destinations = self._addresses.resolve(frame.headers["destination"], frame.headers).destinations
        everyone = (each for namesakes in self._subscriptions.values() for each in namesakes)
        return [each for each in everyone if each.options.destinations == destinations]

    def _to_remove(self, frame: Frame, subscriptions: list[Subscription]) -> Durable | None:
        """Returns the durable subscription that an UNSUBSCRIBE deletes, if it deletes one.

        An UNSUBSCRIBE only pauses a durable subscription, unless it has the headers that made it.
        """
        headers = subscribing.in_one_dialect(frame, (), self.dialect)
        named = subscribing.read_durable(headers, self._client.client_id)
        if named and not named.shared:
            return named
        if not subscribing.says_durable(headers):
            return None
        # The client need not repeat the other headers of its SUBSCRIBE.
        durable = subscriptions[-1].options.durable if subscriptions else named
        return durable if durable and durable.shared else None

    def ack(self, frame: Frame) -> None:
        name, among = self._named(frame)
        if "transaction" in frame.headers:
            self._client.answer(name, among, optional(frame.headers, "transaction"), None)
            return
        self._client.unacked.ack([name], among)
        # The session has taken the `receipt` header out. If this frame had one, its reply is the newest.
        has_receipt = self._buffer.replies and self._buffer.replies[-1][0] == self._client.lane.frame
        if not has_receipt and frame.headers.keys() <= {"id", "subscription", "content-length"}:
            subscription = frame.headers.get("subscription")
            self.parser.expect_repeats(_ACKS, _UNNAMED if subscription is None else subscription.strip())

    def nack(self, frame: Frame) -> None:
        self._client.answer(
            *self._named(frame),
            optional(frame.headers, "transaction"),
            subscribing.read_nack(frame, self.dialect),
        )

    def _named(self, frame: Frame) -> tuple[str, list[Subscription] | None]:
        """Returns the name by which an ACK or NACK means its message, and any subscriptions that it names.

        Clients put a token or a message id in `id` or in `message-id`, whatever their version.
        """
        headers = frame.headers
        name = headers.get("id", "").strip() or headers.get("message-id", "").strip()
        if not name:
            required(frame, "id" if self._buffer.version is Version.V1_2 else "message-id")
        subscription = headers.get("subscription")
        return name, None if subscription is None else self._subscriptions.get(subscription.strip())

    def begin(self, frame: Frame) -> None:
        self._client.begin(required(frame, "transaction"))

    def commit(self, frame: Frame) -> None:
        self._client.commit(required(frame, "transaction"))

    def abort(self, frame: Frame) -> None:
        self._client.abort(required(frame, "transaction"))

    def _id_of(self, frame: Frame) -> str:
        """Returns the id of a SUBSCRIBE or UNSUBSCRIBE. It may be empty, as on ActiveMQ and RabbitMQ."""
        name = frame.headers["id"].strip() if "id" in frame.headers else required(frame, "id")
        if len(name) > (longest := self._settings.max_name_length):
            raise ClientError(f"id is over {longest} characters (max_name_length)")
        return name


HANDLERS = {
    "SEND": Commands.send,
    "SUBSCRIBE": Commands.subscribe,
    "UNSUBSCRIBE": Commands.unsubscribe,
    "ACK": Commands.ack,
    "NACK": Commands.nack,
    "BEGIN": Commands.begin,
    "COMMIT": Commands.commit,
    "ABORT": Commands.abort,
}
