"""The step of a SEND with a cancel-id."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from broker.config import Policies
from broker.model import envelope
from broker.model.destination import Destination, Kind, virtual_topic_of
from broker.model.job import JOBS, job_key
from broker.model.message import KEY_TOPIC_HEADER
from broker.store.ops.batch import OVERHEAD, Batch, Op, Step
from broker.store.ops.dedupe import Dedupe
from broker.store.ops.publishing import Atomic, Once, Relay
from broker.store.ops.withdrawing import Withdraw
from broker.store.records import Withdrawn

# Finding a message in the middle of a long list takes Redis as long as storing dozens.
_SEARCH_COST = 48 * OVERHEAD


class Cancel(Step):
    """Removes whatever waits for a destination under a key: in the scheduler's queue, and in `queues()`.

    `on_result` is told what was found in each of those places.
    """

    can_be_prepared = True

    def __init__(
        self,
        destination: Destination,
        key: str,
        message_id: bytes,
        frame: int,
        queues: Callable[[], list[Destination]],
        dedupe: Dedupe | None,
        on_result: Callable[[Withdrawn], None],
    ) -> None:
        self._destination = destination
        self._probe = partial(envelope.probe, key, message_id)
        self._job_probes = [
            envelope.probe(job_key(key, destination, repeats=repeats), message_id)
            for repeats in (False, True)
        ]
        self._frames = [frame]
        self._queues = queues
        self._dedupe = dedupe and dedupe._replace(ids=[f"cancel {destination.path}\n{dedupe.ids[0]}"])
        self._on_result = on_result
        self._whole: Atomic  # It was last encoded as this.
        self.cost = (OVERHEAD + len(key)) * len(self._job_probes) + (_SEARCH_COST + len(key)) * len(queues())

    def _probes_for(self, queue: Destination) -> list[bytes]:
        if self._destination in (queue, virtual_topic_of(queue)):
            return [self._probe()]
        header = "destination" if queue.kind is Kind.DURABLE else KEY_TOPIC_HEADER
        return [self._probe(origin={header: str(self._destination)})]

    def split(self, policies: Policies) -> list[Step]:
        withdrawals = [Withdraw(queue, self._probes_for(queue), self._on_result) for queue in self._queues()]
        withdrawals.append(Withdraw(JOBS, self._job_probes, self._on_result))
        steps: list[Step] = [*withdrawals]
        if self._dedupe:  # Each place checks the id for itself, since it alone can say what it has found.
            steps = [Once(each.place, self._dedupe, self._frames, [each]) for each in withdrawals]
        if self._destination.kind.is_topic:  # A relay of nothing has Redis check the node's bindings.
            steps.append(Relay(self._destination, [], lambda items, time, copied: None, bulky=True))
        return steps

    def encode(self, batch: Batch) -> list[Op]:
        self._whole = Atomic(self.split(batch.policies))
        return self._whole.encode(batch)

    def finish(self, results: Sequence[Any]) -> None:
        self._whole.finish(results)
