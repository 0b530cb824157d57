"""The steps that move messages. Each has a Lua counterpart of the same name under lua/steps/."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from broker.model.destination import Destination
from broker.model.fate import Consume, DeadLetter, Fate, Requeue, Retry
from broker.store.batch import OVERHEAD, Batch, Op, Step
from broker.store.pending import Entry, PendingList, Removal, lease_of
from frames import Version
from frames.escaping import escape_value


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


class Publish(Step):
    """Add envelopes to the back of a queue."""

    def __init__(self, queue: Destination) -> None:
        self.queue = queue
        self.items: list[bytes] = []

    def encode(self, batch: Batch) -> list[Op]:
        batch.fed.add(self.queue)
        first, last = batch.payloads(self.items)
        return [{"op": "publish", "queue": batch.queue(self.queue), "first": first, "last": last}]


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
            **_naming(batch, pending.queue, pending.holder),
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
            case DeadLetter(queue, reason):
                op.update(
                    fate="dead",
                    dead_letters=batch.queue(queue),
                    origin=escape_value(str(pending.queue), Version.V1_2),
                    reason=escape_value(reason, Version.V1_2),
                )
        return [op]


class Attach(Step):
    """Register a pending list. A claim in the same batch may already use it."""

    repeatable = True

    def __init__(self, pending: PendingList, on_sealed: Callable[[], None]) -> None:
        self._pending = pending
        self._on_sealed = on_sealed

    def seal(self, lease: str) -> None:
        if self._pending.lease == lease:
            self._on_sealed()

    def encode(self, batch: Batch) -> list[Op]:
        if self._pending.lease != batch.lease:
            return []
        return [{"op": "attach", "queue": batch.queue(self._pending.queue), "holder": self._pending.holder}]


class Release(Step):
    """Requeue a whole pending list, in slices, and forget it. It relies on no positions."""

    repeatable = cleanup = True

    def __init__(
        self, queue: Destination, holder: str, held: int, on_done: Callable[[], None] | None = None
    ) -> None:
        self._queue = queue
        self._holder = holder
        self._on_done = on_done
        self.weight = OVERHEAD * (1 + held)

    def encode(self, batch: Batch) -> list[Op]:
        lease = lease_of(self._holder)
        return [
            {
                "op": "release",
                "queue": batch.queue(self._queue),
                **_naming(batch, self._queue, self._holder),
                "lease": lease,
                "lease_key": batch.key(batch.names.lease(lease)),
            }
        ]

    def finish(self, results: Sequence[Any]) -> bool:
        unfinished = bool(results[0])
        if self._on_done and not unfinished:
            self._on_done()
        return unfinished


class Taker(NamedTuple):
    """A consumer's part in a claim."""

    pending: PendingList
    most: int
    size: int


class Want(NamedTuple):
    """What a node tells the others about its consumers of a queue. See lua/demand.lua."""

    weight: int = 0


class Claimed(NamedTuple):
    left: int  # ready, and this node may take them
    withheld: int  # ready, and left for other nodes
    contested: bool  # other nodes consume the queue too
    dispatched: int  # how many the queue has ever handed out
    items: list[list[bytes] | int]  # for each taker its envelopes, or a number if its list is gone


class Claim(Step):
    """Move ready messages to the takers' pending lists."""

    def __init__(
        self,
        queue: Destination,
        takers: list[Taker],
        want: Want,
        *,
        most: int,
        size: int,
        insist_at: int | None,
        on_claimed: Callable[[Claimed], None],
        on_refused: Callable[[str], None],
    ) -> None:
        self._queue = queue
        self._takers = takers
        self._want = want._asdict() if insist_at is None else {**want._asdict(), "insist_at": insist_at}
        self._most = most
        self._size = size
        self._on_claimed = on_claimed
        self._on_refused = on_refused

    def encode(self, batch: Batch) -> list[Op]:
        takers = [
            {**_naming(batch, self._queue, taker.pending.holder), "count": taker.most, "size": taker.size}
            for taker in self._takers
        ]
        return [
            {
                "op": "claim",
                "queue": batch.queue(self._queue),
                "want": self._want,
                "count": self._most,
                "size": self._size,
                "takers": takers,
            }
        ]

    def finish(self, results: Sequence[Any]) -> None:
        self._on_claimed(Claimed(*results[0]))

    def refused(self, reason: str) -> None:
        self._on_refused(reason)


class Call(Step):
    """One op whose result is awaited. Queues among the arguments are declared as keys."""

    repeatable = True

    def __init__(self, op: str, keys: dict[str, str] | None = None, **arguments: object) -> None:
        self._op = {"op": op, **arguments}
        self._keys = keys or {}
        self.result: Any = None

    def encode(self, batch: Batch) -> list[Op]:
        op = {
            name: batch.queue(value) if isinstance(value, Destination) else value
            for name, value in self._op.items()
        }
        return [op | {name: batch.key(key) for name, key in self._keys.items()}]

    def finish(self, results: Sequence[Any]) -> None:
        (self.result,) = results


def _naming(batch: Batch, queue: Destination, holder: str) -> Op:
    return {"holder": holder, "pending": batch.key(batch.names.pending(queue, holder))}
