"""The deliveries that a connection may acknowledge, by either of their names."""

import itertools
from collections import defaultdict

from broker.delivery.subscription import Delivery, Subscription
from broker.store.envelope import Envelope

_DELIVERY_SIZE = 512  # bytes of memory, with its entries in dictionaries


class Holdings:
    def __init__(self, connection_id: str) -> None:
        # A client may ACK on a new connection what an old one gave it, so tokens never repeat.
        self._prefix = f"{connection_id}-"
        self._numbers = itertools.count(1)
        self._by_token: dict[str, Delivery] = {}
        # Most clients name deliveries by token, so this is built when it is first needed.
        self._by_message_id: defaultdict[bytes, list[Delivery]] | None = None

    @property
    def size(self) -> int:
        return _DELIVERY_SIZE * len(self._by_token)

    def issue(self, subscription: Subscription, envelopes: list[Envelope], *, stored: bool) -> list[Delivery]:
        prefix = "" if subscription.auto else self._prefix  # nobody is told of those tokens
        return [
            Delivery(subscription, number, f"{prefix}{number}", envelope, stored)
            for envelope, number in zip(envelopes, self._numbers, strict=False)
        ]

    def add(self, deliveries: list[Delivery]) -> list[str]:
        """Returns their tokens."""
        tokens = [delivery.token for delivery in deliveries]
        self._by_token.update(zip(tokens, deliveries, strict=True))
        if self._by_message_id is not None:
            for delivery in deliveries:
                self._by_message_id[delivery.message_id].append(delivery)
        return tokens

    def remove(self, delivery: Delivery) -> None:
        del self._by_token[delivery.token]
        if self._by_message_id is not None:
            self._by_message_id[delivery.message_id].remove(delivery)
            if not self._by_message_id[delivery.message_id]:
                del self._by_message_id[delivery.message_id]

    def remove_all(self, deliveries: list[Delivery]) -> None:
        if self._by_message_id is None:
            for delivery in deliveries:
                del self._by_token[delivery.token]
        else:
            for delivery in deliveries:
                self.remove(delivery)

    def find(self, name: str, among: list[Subscription] | None) -> Delivery | None:
        """By token, or else by message id. If several have the id, `among` tells them apart."""
        if delivery := self._by_token.get(name):
            return delivery
        if name.startswith(self._prefix):
            return None
        if self._by_message_id is None:
            self._by_message_id = defaultdict(list)
            for delivery in self._by_token.values():
                self._by_message_id[delivery.message_id].append(delivery)
        namesakes = self._by_message_id.get(name.encode(), ())
        answered = None  # by an open transaction, so it is meant only if there is no other
        for copy in namesakes:
            if not among or copy.subscription in among:
                if copy.token in copy.subscription.unacked:
                    return copy
                answered = answered or copy
        return answered
