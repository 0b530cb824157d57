"""The steps that move messages. Each has a Lua counterpart of the same name under lua/steps/."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from broker.model.destination import Destination, Kind
from broker.model.fate import EXPIRED_REASON, Consume, Fate, GiveUp, Requeue, Retry
from broker.store.batch import OVERHEAD, Batch, Op, Step
from broker.store.pending import Entry, PendingList, Removal, lease_of

# Opening or closing a pending list takes far longer than a small send, so fewer go in a batch.
_HOLDER_WEIGHT = 32 * OVERHEAD


class Atomic(Step):
    """Several steps that happen together or not at all."""

    def __init__(self, steps: list[Step]) -> None:
        self._steps = steps
        self._op_counts: list[int] = []
        self.weight = sum(step.weight for step in steps)

    def seal(self, lease: str) -> None:
        for step in self._steps:
            step.seal(lease)

    def encode(self, batch: Batch) -> list[Op]:
        parts = [step.encode(batch) for step in self._steps]
        self._op_counts = [len(ops) for ops in parts]
        return [op for ops in parts for op in ops]

    def finish(self, results: Sequence[Any]) -> None:
        start = 0
        for step, count in zip(self._steps, self._op_counts, strict=True):
            step.finish(results[start : start + count])
            start += count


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


class Settle(Step):
    """Take entries out of a pending list and send them to their fate."""

    def __init__(self, pending: PendingList, fate: Fate, promised: bool) -> None:
        self.pending = pending
        self.fate = fate
        self.repeatable = not promised
        self.entries: list[Entry] = []
        self._removal: Removal | None = None

    def seal(self, lease: str) -> None:
        self._removal = self._removal or self.pending.remove(self.entries)

    def encode(self, batch: Batch) -> list[Op]:
        pending, removal = self.pending, self._removal
        assert removal is not None
        if pending.lease != batch.lease and self.repeatable:
            return []  # the list has been requeued whole
        op: Op = {
            "op": "settle",
            "queue": batch.queue(pending.queue),
            **batch.pending(pending.queue, pending.holder),
            "count": len(self.entries),
            **removal._asdict(),
        }
        match self.fate:
            case Consume():
                del op["positions"]
            case Requeue():
                op.update(fate="requeue")
            case Retry(delay_ms):
                op.update(fate="retry", delay=delay_ms)
            case GiveUp(cause, graveyard, reason, as_body):
                burial = batch.burial(pending.queue, graveyard, reason)
                op.update(fate="give_up", cause=cause, burial=burial, as_body=as_body)
        return [op]


class Attach(Step):
    """Register a pending list and its number of consumers. A claim in the same batch may already use it."""

    repeatable = True
    weight = _HOLDER_WEIGHT

    def __init__(self, pending: PendingList, count_consumers: Callable[[], int]) -> None:
        self._pending = pending
        self._count_consumers = count_consumers  # called when it is sealed
        self._consumers = 0

    def seal(self, lease: str) -> None:
        self._consumers = self._count_consumers() if self._pending.lease == lease else 0

    def encode(self, batch: Batch) -> list[Op]:
        pending = self._pending
        if not self._consumers:
            return []
        queue = batch.queue(pending.queue)
        return [{"op": "attach", "queue": queue, "holder": pending.holder, "consumers": self._consumers}]


class Release(Step):
    """Requeue a whole pending list, in slices, and forget it. It relies on no positions."""

    repeatable = cleanup = True

    def __init__(
        self, queue: Destination, holder: str, held: int, on_done: Callable[[], None] | None = None
    ) -> None:
        self._queue = queue
        self._holder = holder
        self._on_done = on_done
        self.insistent = on_done is not None  # the janitor comes back to its own
        self.weight = _HOLDER_WEIGHT + OVERHEAD * held

    def encode(self, batch: Batch) -> list[Op]:
        lease = lease_of(self._holder)
        return [
            {
                "op": "release",
                "queue": batch.queue(self._queue),
                **batch.pending(self._queue, self._holder),
                "lease": lease,
                "lease_key": batch.key(batch.names.lease(lease)),
            }
        ]

    def finish(self, results: Sequence[Any]) -> bool:
        unfinished = bool(results[0])
        if self._on_done and not unfinished:
            self._on_done()
        return unfinished


class Tend(Step):
    """Do a slice of whatever time has made due on a queue."""

    repeatable = True

    def __init__(self, queue: Destination) -> None:
        self._queue = queue

    def encode(self, batch: Batch) -> list[Op]:
        burial = batch.burial(self._queue, batch.policies.of(self._queue).expired_go_to, EXPIRED_REASON)
        return [{"op": "tend", "queue": batch.queue(self._queue), "burial": burial}]


class Unlock(Step):
    """Free a name that a connection may have taken."""

    repeatable = cleanup = True

    def __init__(self, name: str, connection: str) -> None:
        self._name = name
        self._connection = connection

    def encode(self, batch: Batch) -> list[Op]:
        return [{"op": "unlock", "name": self._name, "owner": f"{batch.lease} {self._connection}"}]


class Key(str):
    """An argument of a Call that names a Redis key."""


class Call(Step):
    """Any one op that is safe to run twice. Queues and keys among its arguments are declared."""

    repeatable = True

    def __init__(self, op: str, on_result: Callable[[Any], None] | None = None, **arguments: object) -> None:
        self._op = {"op": op, **arguments}
        self._on_result = on_result
        self.result: Any = None

    def encode(self, batch: Batch) -> list[Op]:
        def declared(value: object) -> object:
            if isinstance(value, Destination):
                return batch.queue(value)
            return batch.key(value) if isinstance(value, Key) else value

        return [{name: declared(value) for name, value in self._op.items()}]

    def finish(self, results: Sequence[Any]) -> None:
        (self.result,) = results
        if self._on_result:
            self._on_result(self.result)
