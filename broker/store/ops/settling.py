"""The steps on pending lists. See lua/ops/settle.lua and holders.lua."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from broker.model.destination import Destination
from broker.model.events import What
from broker.model.fate import CONSUME, DeadLetter, Fate, Requeue, Retry
from broker.store.ops.batch import OVERHEAD, Batch, Op, Step
from broker.store.ops.pending import PendingList, lease_of

# Opening or closing a pending list takes far longer than a small send, so fewer go in a batch.
_HOLDER_COST = 32 * OVERHEAD


def _naming(batch: Batch, op: str, queue: Destination, holder: str) -> Op:
    pending = batch.key(batch.names.pending(queue, holder))
    return {"op": op, "queue": batch.queue(queue), "holder": holder, "pending": pending}


class Settle(Step):
    """Takes messages out of a pending list, and sends them to their fate."""

    can_be_prepared = True

    def __init__(self, pending: PendingList, fate: Fate, promised: bool) -> None:
        self.place: Destination = pending.queue
        self.pending = pending
        self.pins = pending.holder
        self.fate = fate
        self.repeatable = not promised
        self.numbers: list[int] = []
        self._removal: Op = {}
        self._gone_before = 0  # So many entries had left the list when the step was frozen.

    def absorb(self, later: Step) -> bool:
        terms = self.pending, self.fate, self.repeatable
        if not (isinstance(later, Settle) and (later.pending, later.fate, later.repeatable) == terms):
            return False
        self.numbers += later.numbers
        return True

    def freeze(self, lease: str) -> None:
        if not self._removal:
            pending, removal = self.pending, self.pending.plan(self.numbers)
            self._removal = {"count": removal, "trim": removal} if isinstance(removal, int) else {**removal}
            self._gone_before = pending.added - len(pending.numbers)
            if self.fate is not CONSUME:
                self._removal["positions"] = pending.positions(self.numbers)
            pending.apply(removal)

    def encode(self, batch: Batch) -> list[Op]:
        if self.pending.lease != batch.lease and self.repeatable:
            return []  # The list has been requeued whole.
        op = _naming(batch, "settle", self.place, self.pins) | batch.removal(self._removal)
        op["length"] = self.pending.added - self._gone_before
        answer = What.TIMED_OUT if self.repeatable else What.NACKED  # Only a NACK is promised to anybody.
        match self.fate:
            case Requeue():
                op.update(fate="requeue")
            case Retry(delay_ms):
                op.update(fate="retry", delay=delay_ms, answer=answer)
            case DeadLetter(cause, _, as_body, is_unseen) as fate:
                op.update(answer=What.WITHHELD if is_unseen else answer)
                rule = batch.dead_letter_rule(self.place, fate)
                op.update(fate="give_up", cause=cause, dead_letter_rule=rule, as_body=as_body)
        return [op]


class Dispose(Step):
    """Takes a job out of a pending list by its value. It `fires`, or else is put off.

    `instead` is to wait in its place, as `when` says with a `delay` or an `at`. Afterwards, `is_waiting` says
    whether it does, which is not so if the job has been cancelled or replaced.
    """

    can_be_prepared = True

    def __init__(
        self,
        pending: PendingList,
        item: bytes,
        instead: bytes = b"",
        when: Mapping[str, int] = {},
        *,
        fires: bool = False,
    ) -> None:
        self.place: Destination = pending.queue
        self.pins = pending.holder
        self.cost = OVERHEAD + len(item) + len(instead)
        self.is_waiting = False
        self._items = [item, instead]
        self._terms = {**when, "fires": fires}

    def encode(self, batch: Batch) -> list[Op]:
        places = batch.span(self._items, stored=False)  # One takes the other's room.
        items = {"item": places["first"], "instead": bool(self._items[1]) and places["last"]}
        return [_naming(batch, "dispose", self.place, self.pins) | items | self._terms]

    def finish(self, results: Sequence[Any]) -> None:
        self.is_waiting = bool(results[0])


class Suspect(Step):
    """Records on some messages of a pending list that its connection has crashed, before it is released."""

    repeatable = cleanup = True

    def __init__(self, pending: PendingList, suspects: list[tuple[int, bytes, str]]) -> None:
        """Each suspect has its number, in rising order; its id; and its new record, or "" to clear it."""
        self.place: Destination = pending.queue
        self.cost = 4 * OVERHEAD * len(suspects)
        self._pending = pending
        self._suspects = suspects
        self._positions: list[int] = []

    def freeze(self, lease: str) -> None:
        self._positions = self._pending.positions(number for number, _, _ in self._suspects)

    def encode(self, batch: Batch) -> list[Op]:
        if self._pending.lease != batch.lease:
            return []
        suspects = [
            (position, message_id.decode(), record or False)
            for position, (_, message_id, record) in zip(self._positions, self._suspects, strict=True)
        ]
        return [_naming(batch, "suspect", self.place, self._pending.holder) | {"suspects": suspects}]


class Attach(Step):
    """Registers a pending list and its number of consumers. A claim in the same batch may already use it."""

    repeatable = True
    cost = _HOLDER_COST

    def __init__(
        self,
        pending: PendingList,
        count_consumers: Callable[[], int],
        left: str = "",
        *,
        by_name: bool = False,
        locks: bool = False,
        divert: Callable[[int], bool] = lambda frame: False,
    ) -> None:
        """`left` is the name of a consumer that has stopped sharing the list, and whose groups are free.

        A queue that was made exclusive belongs to the consumer that `locks` it, and refuses others who come
        `by_name`. A wildcard's consumer is let in and given nothing, so that its other queues go on.
        If Redis refuses the step, `divert` is given its frame, and returns whether the consumer goes
        elsewhere.
        """
        self._terms = {"left": left or False, "by_name": by_name, "locks": locks}
        self.place = pending.queue
        self._pending = pending
        self._count_consumers = count_consumers  # This is called when the step is frozen.
        self._consumers = 0
        self._divert = divert

    def instead(self) -> list[Step] | None:
        return [] if self._divert(self.frame) else None

    def finish(self, results: Sequence[Any]) -> None:
        self._pending.is_attached |= bool(results)

    def freeze(self, lease: str) -> None:
        self._consumers = self._count_consumers() if self._pending.lease == lease else 0

    def encode(self, batch: Batch) -> list[Op]:
        pending = self._pending
        if not self._consumers:
            return []
        terms = {"holder": pending.holder, "consumers": self._consumers, **self._terms}
        return [{"op": "attach", "queue": batch.queue(pending.queue), **terms}]


class Bar(Step):
    """Stops claims on a queue until this pending list, which stays empty, is released."""

    repeatable = True

    def __init__(self, pending: PendingList) -> None:
        self.place = pending.queue
        self._pending = pending

    def encode(self, batch: Batch) -> list[Op]:
        if self._pending.lease != batch.lease:
            return []
        return [{"op": "bar", "queue": batch.queue(self._pending.queue), "holder": self._pending.holder}]


class Release(Step):
    """Requeues a whole pending list, in slices, and forgets it. It relies on no positions."""

    repeatable = cleanup = True

    def __init__(
        self,
        queue: Destination,
        holder: str,
        held: int,
        on_done: Callable[[], None] | None = None,
        *,
        has_left: bool = False,
    ) -> None:
        """`has_left` says that its consumers have gone for good, which ends an auto-delete queue."""
        self._has_left = has_left
        self.place: Destination = queue
        self._holder = holder
        self._on_done = on_done
        self.retries_if_refused = on_done is not None  # The janitor retries its own.
        self.cost = _HOLDER_COST + OVERHEAD * held

    def encode(self, batch: Batch) -> list[Op]:
        lease = lease_of(self._holder)
        record = batch.key(batch.names.lease(batch.slot, lease))
        terms = {"lease": lease, "lease_key": record, "has_left": self._has_left}
        return [_naming(batch, "release", self.place, self._holder) | terms]

    def finish(self, results: Sequence[Any]) -> bool:
        unfinished = bool(results[0])
        if self._on_done and not unfinished:
            self._on_done()
        return unfinished
