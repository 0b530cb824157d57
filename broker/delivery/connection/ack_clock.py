"""Times a connection's deliveries, for ack_timeout.

A worker cannot begin a message until it is done with those before it. So only the oldest is timed, from
when it was sent or when the last earlier one was answered.
"""

import asyncio
import heapq
import math
from collections import OrderedDict
from collections.abc import Callable
from time import monotonic

from broker.delivery.consumer.subscription import Delivery


class AckClock:
    def __init__(self, on_overdue: Callable[[Delivery, bool], None]) -> None:
        """`on_overdue` is also told whether the worker has answered nothing at all meanwhile."""
        # By token, oldest first. Each has when it was sent, and its timeout.
        self.timed: OrderedDict[str, tuple[Delivery, float, float]] = OrderedDict()
        self._on_overdue = on_overdue
        self._later_answers: list[tuple[int, float]] = []  # a heap, with each one's order and time
        self._free_since = self._last_answer = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._next_check = math.inf

    def start(self, delivery: Delivery, timeout: float) -> None:
        self.timed[delivery.token] = delivery, monotonic(), timeout
        if len(self.timed) == 1:
            self._set_timer()

    def note_answer(self, delivery: Delivery) -> None:
        self._last_answer = monotonic()
        if self.timed:
            heapq.heappush(self._later_answers, (delivery.order, self._last_answer))
            self._oldest()

    def drop(self, delivery: Delivery) -> None:
        if self.timed.pop(delivery.token, None) and self.timed:
            self._set_timer()

    def _oldest(self) -> tuple[Delivery, float, float]:
        """Also gives when its time began to run, and when that ends."""
        delivery, sent, timeout = next(iter(self.timed.values()))
        while self._later_answers and self._later_answers[0][0] < delivery.order:
            self._free_since = max(self._free_since, heapq.heappop(self._later_answers)[1])
        since = max(sent, self._free_since)
        return delivery, since, since + timeout

    def _set_timer(self) -> None:
        if (deadline := self._oldest()[2]) < self._next_check:
            self.stop()
            self._next_check = deadline
            self._timer = asyncio.get_running_loop().call_later(deadline - monotonic(), self._check)

    def _check(self) -> None:
        while self.timed and (oldest := self._oldest())[2] <= monotonic():
            self._on_overdue(oldest[0], self._last_answer <= oldest[1])
        self.stop()
        if self.timed:
            self._set_timer()

    def stop(self) -> None:
        self._next_check = math.inf
        if self._timer:
            self._timer.cancel()
