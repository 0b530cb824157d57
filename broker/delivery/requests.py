"""A feed's questions in the batch in flight, and the credit that their answers may use."""

from collections.abc import Callable
from typing import TypeVar

from broker.delivery.rivals import Rivals
from broker.delivery.rota import Rota
from broker.delivery.subscription import Subscription
from broker.model.destination import Destination
from broker.store.batch import Step
from broker.store.claims import Question, Request, Standing

T = TypeVar("T")


class Requests:
    def __init__(
        self, queue: Destination, rota: Rota, rivals: Rivals, on_answered: Callable[[], None]
    ) -> None:
        self.reserved: dict[Subscription, int] = {}
        self._queue = queue
        self._rota = rota
        self._rivals = rivals
        self._on_answered = on_answered

    def reserve(self, subscription: Subscription, count: int) -> None:
        """Until the next answer."""
        subscription.reserved += count
        self.reserved[subscription] = self.reserved.get(subscription, 0) + count

    def ask(self, question: Question[T], on_answer: Callable[[Standing, T], None]) -> Step:
        def conclude(standing: Standing, answer: T) -> None:
            released = self._release()
            on_answer(standing, answer)
            for subscription in released:  # only now, when they have what the credit was for
                subscription.wake()
            self._rivals.are_present = bool(standing.contested)
            self._on_answered()

        return Request(self._queue, self._rivals.post(), question, conclude, self._refuse)

    def abandon(self) -> None:
        for subscription in self._release():
            subscription.wake()

    def _release(self) -> dict[Subscription, int]:
        reserved, self.reserved = self.reserved, {}
        for subscription, count in reserved.items():
            subscription.reserved -= count
        return reserved

    def _refuse(self, reason: str) -> None:
        self.abandon()
        for tap in list(self._rota.taps):
            tap.fail(reason)
