"""Steps of general use. publishing.py, claims.py and holding.py have those that move messages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from broker.config import Policies
from broker.model.destination import Destination
from broker.model.fate import EXPIRED_REASON
from broker.store.batch import Batch, Op, Step


class Atomic(Step):
    """Several steps that happen together or not at all."""

    portable = True

    def __init__(self, steps: list[Step]) -> None:
        self._steps = steps
        self._op_counts: list[int] = []
        self.weight = sum(step.weight for step in steps)

    def parts(self, policies: Policies) -> list[Step]:
        return [part for step in self._steps for part in step.parts(policies)]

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


class Tend(Step):
    """Do a slice of whatever time has made due on a queue."""

    repeatable = True

    def __init__(self, queue: Destination, *, unlisted: bool = False) -> None:
        self.place: Destination = queue
        self._unlisted = unlisted

    def encode(self, batch: Batch) -> list[Op]:
        burial = batch.burial(self.place, batch.policies.of(self.place).expired_go_to, EXPIRED_REASON)
        return [
            {"op": "tend", "queue": batch.queue(self.place), "burial": burial, "unlisted": self._unlisted}
        ]


class Barrier(Step):
    """Finishes once the batch that is in flight for a queue has, with its claims."""

    repeatable = True
    weight = 1

    def __init__(self, queue: Destination) -> None:
        self.place = queue


class Unlock(Step):
    """Free a name that a connection may have taken."""

    repeatable = cleanup = True

    def __init__(self, name: str, connection: str, place: Destination | None) -> None:
        self.place = place
        self._name = name
        self._connection = connection

    def encode(self, batch: Batch) -> list[Op]:
        return [{"op": "unlock", "name": self._name, "owner": f"{batch.lease} {self._connection}"}]


class Key(str):
    """An argument of a Call that names a Redis key."""


class Call(Step):
    """Any one op that is safe to run twice. Queues and keys among its arguments are declared.

    It runs in the slot of its `queue`, or of `place`.
    """

    repeatable = True

    def __init__(
        self,
        op: str,
        on_result: Callable[[Any], None] | None = None,
        place: Destination | None = None,
        **arguments: Any,
    ) -> None:
        self.place = arguments.get("queue", place)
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


class Declare(Call):
    """Set the limits that a client has asked for on a queue."""

    portable = True

    def __init__(self, queue: Destination, limits: Mapping[str, int], *, with_message: bool = False) -> None:
        super().__init__("declare", queue=queue, limits=limits, more=int(with_message))
