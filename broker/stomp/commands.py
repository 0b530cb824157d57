"""The frames of an open session, each turned into calls on its client."""

from collections.abc import Callable, Sequence

from broker.config import Settings
from broker.delivery.client import Client
from broker.delivery.subscription import Delivery, Subscription
from broker.model.destination import Destination
from broker.model.errors import ClientError, quoted
from broker.stomp import dialect, render
from broker.stomp.headers import optional, required
from broker.stomp.outbox import Outbox
from broker.store.envelope import Envelope
from frames import Frame, Version


class MessageSink:
    """Writes one subscription's messages."""

    def __init__(self, outbox: Outbox, headers: dict[str, str], on_close: Callable[[], None]) -> None:
        self._outbox = outbox
        self._opening = render.opening(headers, outbox.version)
        self._on_close = on_close

    def deliver(self, source: Destination, envelopes: Sequence[Envelope], tokens: Sequence[str]) -> None:
        self._outbox.add_messages(self, render.render(self._opening, envelopes, tokens, self._outbox.version))

    def close(self) -> None:
        self._on_close()


class Commands:
    def __init__(self, client: Client, outbox: Outbox, settings: Settings) -> None:
        self._client = client
        self._outbox = outbox
        self._settings = settings
        # By id, or by destination in STOMP 1.0 if there is none. Any that are draining come first.
        self._subscriptions: dict[str, list[Subscription]] = {}

    def send(self, frame: Frame) -> None:
        headers = frame.headers
        text = headers.pop("destination", None) or required(frame, "destination")
        destination = dialect.read_destination(text, self._settings.max_name_length)
        transaction = headers.pop("transaction").strip() or None if "transaction" in headers else None
        self._client.send(destination, dialect.read_message(frame), transaction)

    def subscribe(self, frame: Frame) -> None:
        options = dialect.read_subscription(frame, self._settings)
        headers = {"destination": required(frame, "destination")}
        if self._outbox.version is not Version.V1_0 or optional(frame.headers, "id"):
            headers["subscription"] = self._name(frame, "id")
        key = headers.get("subscription", headers["destination"])
        namesakes = self._subscriptions.setdefault(key, [])
        if namesakes and namesakes[-1].active:
            raise ClientError(f"subscription {quoted(key)} already exists on this connection")

        def forget() -> None:
            namesakes.remove(subscription)
            if not namesakes:
                del self._subscriptions[key]

        subscription = self._client.subscribe(options, MessageSink(self._outbox, headers, forget))
        namesakes.append(subscription)

    def unsubscribe(self, frame: Frame) -> None:
        drain = dialect.wants_drain(frame)
        for subscription in self._to_unsubscribe(frame):
            self._client.unsubscribe(subscription, drain=drain)

    def _to_unsubscribe(self, frame: Frame) -> list[Subscription]:
        """None, if the id is unknown: relays pass on ids that the broker never saw."""
        if optional(frame.headers, "id") or not optional(frame.headers, "destination"):
            return list(self._subscriptions.get(required(frame, "id"), ()))
        destination = dialect.read_destination(frame.headers["destination"], self._settings.max_name_length)
        everyone = (each for namesakes in self._subscriptions.values() for each in namesakes)
        return [each for each in everyone if each.options.destination == destination]

    def ack(self, frame: Frame) -> None:
        self._client.ack(self._named_delivery(frame), optional(frame.headers, "transaction"))

    def nack(self, frame: Frame) -> None:
        transaction = optional(frame.headers, "transaction")
        self._client.nack(self._named_delivery(frame), transaction, requeue=dialect.wants_requeue(frame))

    def _named_delivery(self, frame: Frame) -> Delivery | None:
        """Clients put a token or a message id in `id` or in `message-id`, whatever their version."""
        headers = frame.headers
        name = headers.get("id", "").strip() or headers.get("message-id", "").strip()
        if not name:
            required(frame, "id" if self._outbox.version is Version.V1_2 else "message-id")
        among = (
            self._subscriptions.get(headers["subscription"].strip()) if "subscription" in headers else None
        )
        return self._client.find(name, among)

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
