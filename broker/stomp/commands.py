"""The frames of an open session, each turned into calls on its client."""

from collections.abc import Callable

from broker.config import Settings
from broker.delivery.broadcast import has_glob
from broker.delivery.client import Client
from broker.delivery.options import Durable
from broker.delivery.subscription import Delivery, Subscription
from broker.model.destination import Kind
from broker.model.errors import ClientError, quoted
from broker.stomp import dialect
from broker.stomp.addresses import Addresses
from broker.stomp.headers import optional, required
from broker.stomp.outbox import Outbox
from broker.stomp.sink import MessageSink
from frames import Frame, Parser, Version


class Commands:
    def __init__(self, client: Client, outbox: Outbox, settings: Settings) -> None:
        self._client = client
        self._outbox = outbox
        self._settings = settings
        self._addresses = Addresses(settings, client.names.take_token)
        self._send_is_model = False  # the last SEND's headers would mean the same with any body
        # By id, or by destination in STOMP 1.0 if there is none. Any that are draining come first.
        self._subscriptions: dict[str, list[Subscription]] = {}

    @property
    def handlers(self) -> dict[str, Callable[[Frame], None]]:
        methods = (
            self.send,
            self.subscribe,
            self.unsubscribe,
            self.ack,
            self.nack,
            self.begin,
            self.commit,
            self.abort,
        )
        return {method.__name__.upper(): method for method in methods}

    def send(self, frame: Frame) -> None:
        headers = frame.headers
        destinations = self._addresses.to_send_to(
            headers.pop("destination", "") or required(frame, "destination")
        )
        transaction = headers.pop("transaction").strip() or None if "transaction" in headers else None
        retyped = "amq-msg-type" in headers  # which acts on what the body holds
        message = dialect.read_message(frame)
        if (
            message.broadcast
            and has_glob(destinations)
            and (message.schedule or any(each.kind is not Kind.QUEUE for each in destinations))
        ):
            raise ClientError("a broadcast goes to queues, and cannot be scheduled")
        if reply_to := headers.get("reply-to"):
            self._prepare_for_reply(headers)
            if any(destination.kind is Kind.STATISTICS for destination in destinations):
                message.reply_to = self._addresses.to_send_to(reply_to)
        self._client.send(destinations, message, transaction)
        self._send_is_model = transaction is None and not retyped

    def take_repeats(self, frame: Frame, had_receipt: bool, parser: Parser) -> int:
        """Handle together the frames that repeat the one just handled. Returns how many."""
        lane, headers = self._client.lane, frame.headers
        if frame.command == "SEND" and self._send_is_model and self._client.can_repeat_send:
            receipts, bodies = parser.take_repeats("receipt")
            if bodies:
                self._outbox.add_receipts(lane.ticket + 1, receipts)
                self._client.repeat_send(bodies)
        elif frame.command == "ACK" and "id" in headers and not (had_receipt or "transaction" in headers):
            names, bodies = parser.take_repeats("id")
            if names:
                self._client.ack_all(names, self._subscriptions.get(headers.get("subscription", "").strip()))
        else:
            return 0
        lane.ticket += len(bodies)
        return len(bodies)

    def _prepare_for_reply(self, headers: dict[str, str]) -> None:
        own = headers["reply-to"].strip()
        if public := self._addresses.for_others(own):
            headers["reply-to"] = public
            if self._settings.reply_style == "rabbitmq" and own not in self._subscriptions:
                self.subscribe(Frame("SUBSCRIBE", {"id": own, "destination": own}))

    def subscribe(self, frame: Frame) -> None:
        text = required(frame, "destination")
        destinations = self._addresses.to_subscribe_to(text)
        options = dialect.read_subscription(frame, destinations, self._client.client_id, self._settings)
        has_id = self._outbox.version is not Version.V1_0 or optional(frame.headers, "id")
        key = self._name(frame, "id") if has_id else text
        namesakes = self._subscriptions.setdefault(key, [])
        if namesakes and namesakes[-1].active:
            raise ClientError(f"subscription {quoted(key)} already exists on this connection")

        def forget() -> None:
            namesakes.remove(subscription)
            if not namesakes:
                del self._subscriptions[key]

        sole_source = destinations[0] if len(destinations) == 1 else None
        json_maps = dialect.wants_json_maps(frame)
        sink = MessageSink(
            self._outbox, key if has_id else None, text, sole_source, forget, json_maps=json_maps
        )
        subscription = self._client.subscribe(options, sink)
        namesakes.append(subscription)

    def unsubscribe(self, frame: Frame) -> None:
        drain, subscriptions = dialect.wants_drain(frame), self._to_unsubscribe(frame)
        durable = self._to_remove(frame, subscriptions)
        for subscription in subscriptions:
            self._client.unsubscribe(subscription, drain=drain)
        if durable and not drain:
            self._client.remove_durable(durable)

    def _to_unsubscribe(self, frame: Frame) -> list[Subscription]:
        """None, if the id is unknown: relays pass on ids that the broker never saw."""
        if optional(frame.headers, "id") or not optional(frame.headers, "destination"):
            return list(self._subscriptions.get(required(frame, "id"), ()))
        destinations = self._addresses.read(frame.headers["destination"])
        everyone = (each for namesakes in self._subscriptions.values() for each in namesakes)
        return [each for each in everyone if each.options.destinations == destinations]

    def _to_remove(self, frame: Frame, subscriptions: list[Subscription]) -> Durable | None:
        """An UNSUBSCRIBE only pauses a durable subscription, unless it has the headers that made it."""
        named = dialect.read_durable(frame.headers, self._client.client_id)
        if named and named.shared and subscriptions:
            return subscriptions[-1].options.durable  # the frame need not repeat the destination
        return named

    def ack(self, frame: Frame) -> None:
        transaction = optional(frame.headers, "transaction") if "transaction" in frame.headers else None
        self._client.ack(self._named_delivery(frame, transaction), transaction)

    def nack(self, frame: Frame) -> None:
        transaction = optional(frame.headers, "transaction")
        self._client.nack(
            self._named_delivery(frame, transaction), transaction, requeue=dialect.wants_requeue(frame)
        )

    def _named_delivery(self, frame: Frame, transaction: str | None) -> Delivery | None:
        """Clients put a token or a message id in `id` or in `message-id`, whatever their version."""
        headers = frame.headers
        name = headers.get("id", "").strip() or headers.get("message-id", "").strip()
        if not name:
            required(frame, "id" if self._outbox.version is Version.V1_2 else "message-id")
        among = (
            self._subscriptions.get(headers["subscription"].strip()) if "subscription" in headers else None
        )
        delivery = self._client.find(name, among)
        if transaction and not delivery:
            self._client.note_stray_answer(name, among, transaction)
        return delivery

    def begin(self, frame: Frame) -> None:
        self._client.begin(required(frame, "transaction"))

    def commit(self, frame: Frame) -> None:
        self._client.commit(required(frame, "transaction"))

    def abort(self, frame: Frame) -> None:
        self._client.abort(required(frame, "transaction"))

    def _name(self, frame: Frame, header: str) -> str:
        name = required(frame, header)
        if len(name) > (longest := self._settings.max_name_length):
            raise ClientError(f"{header} is over {longest} characters (max_name_length)")
        return name
