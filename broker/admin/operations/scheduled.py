"""Lists all that waits for its time: scheduled jobs, and the delayed messages of queues.

A delayed message is shown as a job with one turn. Its id says where it waits, so that cancelling it needs no
search.
"""

import contextlib
import re
from collections.abc import AsyncIterator

from broker.admin.operations.browsing import Row, Rows, mark_of
from broker.admin.operations.listings import Listings
from broker.admin.operations.views import JobView
from broker.model.destination import Destination
from broker.model.envelope import Envelope
from broker.model.errors import Forbidden
from broker.model.job import JOBS
from broker.store import FRONT, Found, State, rank_of

KINDS = "jobs", "delayed", "all"

_MOST_EXAMINED = 20_000  # A page ends after so many messages, however few of them it could show.
_DELAYED_ID = re.compile(r".+@([0-9a-f]{1,14})\.([0-9a-f]{1,10})\.([0-9a-f]{1,12})")


def _delayed_id(found: Found) -> str:
    return "{}@{:x}.{:x}.{:x}".format(found.envelope.id.decode(errors="replace"), *found.mark)


async def _readable_queues(listings: Listings) -> AsyncIterator[list[Destination]]:
    bindings, permissions = await listings.bindings(), listings.permissions

    def is_readable(queue: Destination) -> bool:
        with contextlib.suppress(Forbidden):
            bindings.check_topics(permissions, queue)
            return permissions.may_read(queue)
        return False

    async for queues in listings.broker.store.catalogue.queues():
        yield list(filter(is_readable, queues))


async def scheduled(listings: Listings, kind: str, after: str = "", search: str = "") -> Rows:
    """Yields the user's own jobs and the delayed messages of the queues that it may read, the soonest first.

    `search` is a text in an id, key, destination, cron entry or body, in any case. `kind` is one of KINDS.
    """
    listings.permissions.check_manager()
    store, zone, search = listings.broker.store, listings.broker.settings.timezone.key, search.casefold()

    async def sources() -> AsyncIterator[list[Destination]]:
        if kind != "delayed":
            yield [JOBS]
        if kind != "jobs":
            async for queues in _readable_queues(listings):
                yield queues

    async def has_text(stored: Envelope, job: JobView | None) -> bool:
        facts = [job.id, job.key, job.cron, *job.destinations] if job else []
        if not search or any(search in each.casefold() for each in facts):
            return True
        whole = await store.bodies.read_if_stored(stored)
        return whole is not None and search in whole.body().decode(errors="replace").casefold()

    examined, first = 0, mark_of(after, State.DELAYED) if after else FRONT
    async with contextlib.aclosing(store.timetable.read(sources(), first)) as messages:
        async for queue, found in messages:
            stored, examined = found.envelope, examined + 1
            if examined > _MOST_EXAMINED:
                yield Row(store, found, State.DELAYED, is_match=False, ends_page=True)
                return
            if queue != JOBS:
                job = JobView.of_delayed(stored, _delayed_id(found), queue, listings.may_manage(queue))
                yield Row(store, found, State.DELAYED, await has_text(stored, job), job=job)
            elif listings.is_own_job(stored):
                terms = JobView.of(stored, zone)
                yield Row(store, found, State.DELAYED, await has_text(stored, terms), job=terms)


async def find_delayed(listings: Listings, job_id: str) -> tuple[Destination, Found] | None:
    """Returns the delayed message that is listed under this id, and its queue, if it still waits."""
    if not (parts := _DELAYED_ID.fullmatch(job_id)):
        return None
    due, rank, sequence = (int(each, 16) for each in parts.groups())
    async for queues in _readable_queues(listings):
        for queue in (each for each in queues if rank_of(each) == rank):
            found = await listings.broker.store.timetable.at(queue, due, sequence)
            if found and _delayed_id(found) == job_id:
                return queue, found
    return None
