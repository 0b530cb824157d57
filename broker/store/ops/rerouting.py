"""The step that gives dead letters to the queues that are bound to an exchange. See lua/ops/reroute.lua."""

from collections.abc import Callable

from broker.config import Policies
from broker.model.dead_letter_route import UNROUTED_COUNTER
from broker.model.destination import Destination
from broker.model.envelope import ID
from broker.model.exchange import exchange_and_key
from broker.store.ops.batch import OVERHEAD, Batch, Op, Step
from broker.store.ops.publishing import FanOut, OnRelayed, Relay


class _Share(Step):
    """Adds dead letters to one queue. With no `fallback`, they are those that no bound queue has taken."""

    def __init__(
        self,
        queue: Destination,
        items: list[bytes],
        topic: Destination,
        fallback: Destination | None,
        is_metered: bool,
    ) -> None:
        self.place: Destination = queue
        self.cost = OVERHEAD + sum(map(len, items))
        self._items = items
        self._counter = UNROUTED_COUNTER + exchange_and_key(topic)[0]
        self._fallback = fallback
        self._is_metered = is_metered

    def encode(self, batch: Batch) -> list[Op]:
        return [
            {
                "op": "reroute",
                "queue": batch.feed(self.place),
                # The letters are in Redis already, so one that is full must not hold them up.
                **batch.span(self._items, self.place, stored=False),
                "fallback": batch.far(self._fallback) if self._fallback else False,
                "counter": self._counter,
                "is_metered": self._is_metered,
            }
        ]


class Reroute(FanOut):
    """Copies dead letters to the bound queues and relays them. Those that none takes go to `fallback`."""

    def __init__(
        self,
        topic: Destination,
        route: Callable[[list[bytes]], dict[Destination, list[bytes]]],
        on_done: OnRelayed,
        copies: int,
        bulky: bool,
        *,
        fallback: Destination,
        is_metered: bool,
    ) -> None:
        super().__init__(topic, route, on_done, copies, bulky)
        self.kind = self  # Its route is its own, so no other step may join it.
        self._fallback = fallback
        self._is_metered = is_metered

    def split(self, policies: Policies) -> list[Step]:
        routed = self._route(self.items)
        self._relay = Relay(self._topic, self.items, self._on_done, self._bulky)
        self._relay.copied = sum(map(len, routed.values()))
        shares = [
            _Share(queue, items, self._topic, self._fallback, self._is_metered)
            for queue, items in routed.items()
        ]
        taken = {item[ID] for items in routed.values() for item in items}
        if left := [item for item in self.items if item[ID] not in taken]:
            shares.append(_Share(self._fallback, left, self._topic, None, self._is_metered))
        return [*shares, self._relay]
