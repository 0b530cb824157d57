"""Gathers the figures for a scrape, at a bounded cost however many queues and scrapers there are."""

import asyncio
import contextlib
import heapq
import time
import weakref
from dataclasses import dataclass

from broker.access import Permissions
from broker.admin.operations.bridges import FlowView, flows
from broker.admin.operations.exchanges import unrouted_counts
from broker.admin.operations.listings import Listings
from broker.admin.operations.timings import Timing, of_all_nodes
from broker.admin.operations.views import DurableView, NodeView, Overview, QueueView, StreamView, TopicView
from broker.model.job import JOBS

_CHEAP = 0.25  # A survey that takes more than this many seconds is reused by later scrapes.
_REUSE_FACTOR = 10  # It is reused for this many times as long as it took.
_PATIENCE = 3  # seconds that a scrape waits before it makes do with the survey before


@dataclass(frozen=True, slots=True)
class Survey:
    """The figures that one scrape reports, with a limited number of destinations of each kind."""

    began: float  # Both times are by the monotonic clock.
    good_until: float
    overview: Overview
    queues: list[QueueView]
    durables: list[DurableView]
    streams: list[StreamView]
    topics: list[TopicView]
    nodes: list[NodeView]
    timings: list[Timing]  # They are of all queues together, so only a monitor gets any.
    flows: list[FlowView]
    # These are for a monitor too.
    job_events: dict[str, int]
    unrouted: dict[str, int]


def _importance(queue: QueueView) -> tuple[bool, bool, int, int]:
    """Ranks a queue for one of the limited places in a survey. The greatest get them."""
    is_stuck = "held_too_long" in queue.attention
    return queue.dead_letters, is_stuck, queue.ready + queue.pending + queue.delayed, queue.consumers


async def _timings(listings: Listings) -> list[Timing]:
    return await of_all_nodes(listings.broker) if listings.permissions.monitor else []


async def _job_events(listings: Listings) -> dict[str, int]:
    if not listings.permissions.monitor:
        return {}
    (figures,) = await listings.broker.store.catalogue.figures([JOBS])
    return {event: figures.total(event) for event in ("cancelled", "replaced")}


async def _take(listings: Listings) -> Survey:
    most, began = listings.broker.settings.metrics_destinations, time.monotonic()
    queues: list[QueueView] = []

    def keep_deepest(views: list[QueueView]) -> None:
        queues[:] = heapq.nlargest(most, queues + views, _importance)

    overview = await listings.overview(keep_deepest)
    durables = (await listings.durables(limit=most)).items if most else []
    streams = (await listings.streams(limit=most)).items if most else []
    job_events = await _job_events(listings)
    unrouted = await unrouted_counts(listings) if listings.permissions.monitor else {}
    # The rest is not timed, since it costs little but would wait for a stuck node.
    took = time.monotonic() - began
    topics = (await listings.topics(limit=most)).items if most else []
    nodes, histograms, bridged = await asyncio.gather(listings.nodes(), _timings(listings), flows(listings))
    good_until = time.monotonic() + (_REUSE_FACTOR * took if took > _CHEAP else 0)
    return Survey(
        began,
        good_until,
        overview,
        queues,
        durables,
        streams,
        topics,
        nodes,
        histograms,
        bridged,
        job_events,
        unrouted,
    )


class _Surveyor:
    """Shares one survey among a user's scrapes.

    A survey outlives a scraper that gives up, so that it can serve the next.
    """

    def __init__(self) -> None:
        self._last: Survey | None = None
        self._running: asyncio.Task[Survey] | None = None

    async def latest(self, listings: Listings) -> Survey:
        """Returns the last survey if it is still good or a new one is slow, and otherwise a new one."""
        if self._last and time.monotonic() < self._last.good_until:
            return self._last
        if not self._running:
            self._running = asyncio.create_task(_take(listings))
            self._running.add_done_callback(self._note)
        running = asyncio.shield(self._running)
        if not self._last:
            return await running
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(running, _PATIENCE)
        return self._last

    def _note(self, task: asyncio.Task[Survey]) -> None:
        self._running = None
        if not (task.cancelled() or task.exception()):
            self._last = task.result()


_surveyors: weakref.WeakKeyDictionary[Permissions, _Surveyor] = weakref.WeakKeyDictionary()


async def latest_survey(listings: Listings) -> Survey:
    return await _surveyors.setdefault(listings.permissions, _Surveyor()).latest(listings)
