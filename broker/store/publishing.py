"""The steps that add messages. See lua/steps/publish.lua."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from broker.model.destination import Destination, Kind
from broker.store.batch import OVERHEAD, Batch, Op, Step
from broker.store.steps import Atomic


class Dedupe(NamedTuple):
    id: str
    window_ms: int

    def guard(self, batch: Batch, destination: Destination, ops: list[Op]) -> Op:
        # A digest, so that each id costs Redis the same.
        digest = hashlib.blake2b(self.id.encode(), digest_size=16).hexdigest()
        seen = batch.key(batch.names.seen(destination))
        return {"op": "once", "seen": seen, "id": digest, "window": self.window_ms, "ops": ops}


class Once(Atomic):
    """Steps that are skipped if their destination has had the same id within the window."""

    def __init__(
        self, destination: Destination, dedupe: Dedupe, on_repeat: Callable[[], None], steps: list[Step]
    ) -> None:
        super().__init__(steps)
        self._destination = destination
        self._dedupe = dedupe
        self._on_repeat = on_repeat

    def encode(self, batch: Batch) -> list[Op]:
        return [self._dedupe.guard(batch, self._destination, super().encode(batch))]

    def finish(self, results: Sequence[Any]) -> None:
        if results[0] == 0:
            self._on_repeat()
        else:
            super().finish(results[0])


class Run(Step):
    """A step that later messages of the same kind may join, until it is sealed."""

    kind: object  # equal for messages that may share a step
    copies = 1  # how many times Redis stores each

    def __init__(self) -> None:
        self.items: list[bytes] = []
        self.expires = 0  # the earliest among the items, or 0


class Publish(Run):
    """Add envelopes to a stream or the back of a queue: now, after `delay` ms, or `at` a time."""

    def __init__(self, queue: Destination, when: dict[str, int] | None = None) -> None:
        super().__init__()
        self._queue = queue
        self._when = when or {}

    def encode(self, batch: Batch) -> list[Op]:
        return [publish_op(batch, self._queue, batch.payloads(self.items), self.expires) | self._when]


def publish_op(batch: Batch, queue: Destination, payloads: Op, expires: int) -> Op:
    batch.fed.add(queue)
    op = "record" if queue.kind is Kind.STREAM else "publish"
    return {"op": op, "queue": batch.queue(queue), **payloads, "expires": expires, **batch.archive(queue)}


class Offer(Step):
    """A page of a broadcast: one envelope for those of the queues that exist and have room."""

    def __init__(self, queues: list[Destination], item: bytes, expires: int, dedupe: Dedupe | None) -> None:
        self.stored = self.full = self.repeated = 0
        self.weight = len(queues) * (len(item) + OVERHEAD)
        self._queues = queues
        self._item = item
        self._expires = expires
        self._dedupe = dedupe

    def encode(self, batch: Batch) -> list[Op]:
        payload = batch.payloads([self._item])
        ops = [publish_op(batch, queue, payload, self._expires) | {"op": "offer"} for queue in self._queues]
        if not self._dedupe:
            return ops
        return [self._dedupe.guard(batch, queue, [op]) for queue, op in zip(self._queues, ops, strict=True)]

    def finish(self, results: Sequence[Any]) -> None:
        if self._dedupe:
            self.repeated = results.count(0)
            results = [result[0] for result in results if result]
        self.stored, self.full = results.count(1), results.count(2)


class FanOut(Run):
    """Pass a topic's messages to bound queues and other nodes, and then to this node's subscribers."""

    def __init__(
        self,
        topic: Destination,
        route: Callable[[list[bytes]], dict[Destination, list[bytes]]],
        on_done: Callable[[list[bytes]], None],
        copies: int,
    ) -> None:
        super().__init__()
        self.copies = 1 + copies
        self._topic = topic
        self._route = route
        self._on_done = on_done

    def encode(self, batch: Batch) -> list[Op]:
        batch.routed = True
        copies = self._route(self.items)
        places = {id(items): batch.payloads(items) for items in {id(x): x for x in copies.values()}.values()}
        ops = [
            publish_op(batch, queue, places[id(items)], self.expires) | {"bound": True, "archive": False}
            for queue, items in copies.items()
        ]
        relayed = places.get(id(self.items)) or batch.payloads(self.items, stored=False)
        return [*ops, {"op": "relay", "topic": self._topic.path, **relayed, **batch.archive(self._topic)}]

    def finish(self, results: Sequence[Any]) -> None:
        self._on_done(self.items)


class Retain(Step):
    """Keep a topic's message for later subscribers, or with None forget the one that is kept."""

    def __init__(self, topic: Destination, item: bytes | None) -> None:
        self._topic = topic
        self._item = item
        self.weight = OVERHEAD + len(item or b"")

    def encode(self, batch: Batch) -> list[Op]:
        item = batch.payloads([self._item])["first"] if self._item else False
        return [
            {
                "op": "retain",
                "retained": batch.key(batch.names.retained),
                "topic": self._topic.name,
                "item": item,
            }
        ]
