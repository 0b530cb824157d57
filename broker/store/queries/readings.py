"""Reads the figures of many queues again and again, at little cost for those that have not changed.

Each queue gets a *glance* (lua/glance.lua). Only one that has changed and holds messages is then described.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from broker.model.destination import Destination
from broker.store.client.link import REDIS_TROUBLE
from broker.store.cluster.slots import Slots
from broker.store.meta import PENDING_GAINS, PENDING_LOSSES
from broker.store.queries.catalogue import Catalogue, Figures
from broker.store.script import GLANCE

_SHARD_PATIENCE = 1  # seconds
# A queue with either of these fields may have ready messages outside its public list.
_OTHER_LISTS = "sealed", "has_priorities"
_FIELDS = ("created", "enqueued", *PENDING_GAINS, *PENDING_LOSSES, *_OTHER_LISTS)


class Reading(NamedTuple):
    """Holds those of a queue's figures that the trend is made from."""

    ready: int = 0
    pending: int = 0
    delayed: int = 0
    consumers: int = 0  # They are counted only when the queue has changed, and holds messages.
    oldest: int = 0  # This is when the oldest ready message was sent, or 0.
    created: int = 0  # The two counters began at this time.
    enqueued: int = 0
    acked: int = 0
    glance: bytes = b""

    @staticmethod
    def of(figures: Figures, glance: bytes) -> "Reading":
        counters = map(figures.total, ("created", "enqueued", "acked"))
        depths = figures.ready, max(0, figures.pending), figures.delayed
        return Reading._make((*depths, figures.consumers, figures.oldest, *counters, glance))


def _reading_if_empty(queue: Destination, glance: bytes) -> Reading | None:
    """Returns the reading of a queue that holds no message, for which a glance tells everything."""
    try:
        listed, delayed, *numbers = map(int, glance.split())
        figures = Figures(queue, 0, 0, 0, 0, dict(zip(_FIELDS, numbers, strict=True)))
    except ValueError:  # Another program has damaged the meta hash.
        return Reading(glance=glance)
    may_hold_any = listed or delayed or figures.pending or any(map(figures.total, _OTHER_LISTS))
    return None if may_hold_any else Reading.of(figures, glance)


class Readings:
    """Takes readings of queues. Trouble with Redis is raised as ClientError or TimeoutError."""

    def __init__(self, slots: Slots, catalogue: Catalogue) -> None:
        self._state = slots.state
        self._catalogue = catalogue

    async def take(
        self, queues: Sequence[Destination], earlier: Mapping[str, Reading]
    ) -> dict[Destination, Reading]:
        """Reads a slice of queues, and reuses the `earlier` reading, by path, of each that is unchanged.

        It leaves out those whose shard does not answer, so that one shard does not hide the rest.
        """
        by_slot = defaultdict[int, list[Destination]](list)
        for queue in queues:
            by_slot[self._state.keys.slot_of(queue)].append(queue)
        readings, changed = dict[Destination, Reading](), dict[Destination, bytes]()
        for glances in await asyncio.gather(*(self._glance(slot, some) for slot, some in by_slot.items())):
            for queue, glance in glances.items():
                if (known := earlier.get(queue.path)) and known.glance == glance:
                    readings[queue] = known
                elif reading := _reading_if_empty(queue, glance):
                    readings[queue] = reading
                else:
                    changed[queue] = glance
        if changed:
            async with asyncio.timeout(self._state.server.timeout):
                for figures in await self._catalogue.figures([*changed]):
                    readings[figures.queue] = Reading.of(figures, changed[figures.queue])
        return readings

    async def _glance(self, slot: int, queues: list[Destination]) -> dict[Destination, bytes]:
        server = self._state.server
        if server.is_cluster and self._state.is_slow(slot):
            return {}
        keys = [
            key
            for each in map(self._state.keys.queue, queues)
            for key in (each.meta, each.ready, each.delayed)
        ]
        with contextlib.suppress(*REDIS_TROUBLE, TimeoutError):
            async with asyncio.timeout(_SHARD_PATIENCE if server.is_cluster else None):
                glances = await server.read(slot, "EVAL", GLANCE.source, len(keys), *keys, *_FIELDS)
            return dict(zip(queues, glances, strict=True))
        return {}
