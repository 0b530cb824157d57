"""The step that removes messages by their replace-ids. See lua/ops/withdraw.lua."""

from collections.abc import Callable, Sequence
from typing import Any

from broker.model import envelope
from broker.model.destination import Destination
from broker.model.job import JOB_ID_HEADER, JOBS, job_key
from broker.model.message import REPLACE_HEADER, Flag
from broker.store.ops.batch import OVERHEAD, Batch, Op, Step
from broker.store.records import Withdrawn


class Withdraw(Step):
    """Removes from a queue the waiting messages that have the replace-ids of some probes.

    They count as cancelled if there is an `on_cancelled` to be told, and otherwise as replaced. With
    `only_scheduled`, it takes only messages whose time has not yet come.
    """

    can_be_prepared = True

    def __init__(
        self,
        queue: Destination,
        probes: list[bytes],
        on_cancelled: Callable[[Withdrawn], None] | None = None,
        *,
        only_scheduled: bool = False,
    ) -> None:
        self.place: Destination = queue
        self.cost = OVERHEAD + sum(map(len, probes))
        self._probes = probes
        self._on_cancelled = on_cancelled
        self._only_scheduled = only_scheduled

    def encode(self, batch: Batch) -> list[Op]:
        terms = {
            "cause": "cancelled" if self._on_cancelled else "replaced",
            "only_scheduled": self._only_scheduled,
            "spares_newer": batch.names.is_cluster and not self._on_cancelled,
        }
        probes = batch.span(self._probes, stored=False)
        return [{"op": "withdraw", "queue": batch.queue(self.place), **probes, **terms}]

    def finish(self, results: Sequence[Any]) -> None:
        if self._on_cancelled:
            self._on_cancelled(Withdrawn._make(results[0]))


def replacing_delayed(topic: Destination, items: list[bytes]) -> list[Step]:
    """Returns a step by which a topic's messages replace the delayed ones that have their replace-ids.

    Those wait in the scheduler's queue. A copy that a job has sent is older than anything there.
    """
    probes = []
    for stored in map(envelope.unpack, items):
        if stored.flags & Flag.REPLACEABLE and JOB_ID_HEADER not in (headers := stored.headers()):
            key = job_key(headers[REPLACE_HEADER], topic, repeats=False)
            probes.append(envelope.probe(key, stored.id, stored.enqueued))
    return [Withdraw(JOBS, probes)] if probes else []
