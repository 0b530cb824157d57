"""Carries out the requests that clients send to ActiveMQ.Scheduler.Management.

ActiveMQ has one store of jobs. Here they are in the scheduler's queue, and in each queue's delayed set, where
retries wait too. A user sees what it has scheduled itself and what is for destinations that it may read. Of
that, it may remove what is for destinations that it may write to.
"""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import NamedTuple

import structlog

from broker.access import Permissions
from broker.delivery.publishing.publisher import Publisher, Sender
from broker.model.destination import Destination
from broker.model.envelope import Envelope
from broker.model.errors import Forbidden
from broker.model.job import JOB_ID_HEADER, JOBS, Job
from broker.model.message import USER_HEADER, Message
from broker.model.schedule import Schedule, SchedulerRequest
from broker.store import Found, State, Store

log = structlog.get_logger()

_REPLIES_AT_ONCE, _REPLY_BYTES_AT_ONCE = 256, 2**20


class _Scheduled(NamedTuple):
    """A job, or a message that is delayed in its queue, in the terms that the two share."""

    id: str
    destinations: list[Destination]
    user: str
    job: Job | None

    @staticmethod
    def of(queue: Destination, stored: Envelope) -> "_Scheduled | None":
        """Returns None for a retry, or a job that is malformed."""
        headers = stored.headers()
        if not (job_id := headers.get(JOB_ID_HEADER)):
            return None
        if queue != JOBS:
            return (
                None if stored.deliveries else _Scheduled(job_id, [queue], headers.get(USER_HEADER, ""), None)
            )
        return _Scheduled(job_id, job.destinations, job.user, job) if (job := Job.of(stored)) else None


def _as_headers(schedule: Schedule) -> dict[str, str]:
    terms = {
        "TIME": schedule.at,
        "DELAY": schedule.delay,
        "PERIOD": schedule.period,
        "REPEAT": schedule.repeat,
    }
    return {
        f"AMQ_SCHEDULED_{name}": str(term) for name, term in (terms | {"CRON": schedule.cron}).items() if term
    }


class SchedulerTopic:
    """Takes requests, and has each carried out in its turn in the sender's lane."""

    def __init__(self, store: Store, publisher: Publisher) -> None:
        self._store = store
        self._publisher = publisher

    def request(self, sender: Sender, message: Message) -> None:
        assert message.request is not None
        work = _Work(self._store, self._publisher, sender.permissions, message.request)
        actions: dict[str, Callable[[], Awaitable[None]]] = {
            "BROWSE": partial(work.browse, message.reply_to),
            "REMOVE": work.remove,
            "REMOVEALL": work.remove_all,
        }
        sender.lane.wait_for(actions[message.request.action])


class _Work:
    """One request of one user."""

    def __init__(
        self, store: Store, publisher: Publisher, permissions: Permissions, request: SchedulerRequest
    ) -> None:
        self._store = store
        self._publisher = publisher
        self._permissions = permissions
        self._request = request

    # What the user may do

    def _may_read(self, destination: Destination) -> bool:
        """A temporary name is secret, so only an admin may learn of one from another's job."""
        if destination.kind.is_temporary:
            return self._permissions.admin
        with contextlib.suppress(Forbidden):
            self._publisher.bindings.check_topics(self._permissions, destination)
            return self._permissions.may_read(destination)
        return False

    def _may_see(self, scheduled: _Scheduled) -> bool:
        return scheduled.user == self._permissions.name or all(map(self._may_read, scheduled.destinations))

    def _may_remove(self, scheduled: _Scheduled) -> bool:
        return self._may_see(scheduled) and all(map(self._permissions.may_write, scheduled.destinations))

    # Where jobs are

    async def _queues(self) -> AsyncIterator[list[Destination]]:
        """Yields, in slices, the scheduler's queue and those in which the user may have any business."""
        yield [JOBS]
        async for queues in self._store.catalogue.queues():
            yield [each for each in queues if self._may_read(each) or self._permissions.may_write(each)]

    async def _queues_with_delays(self) -> AsyncIterator[Destination]:
        async for queues in self._queues():
            for figures in await self._store.catalogue.figures(queues):
                if figures.delayed:
                    yield figures.queue

    async def _under_way(self) -> AsyncIterator[tuple[_Scheduled, Envelope]]:
        """Yields the jobs in the request's range that are being fired, and so are in no delayed set."""
        async for stored in self._store.jobs.under_way():
            scheduled = _Scheduled.of(JOBS, stored)
            if scheduled and scheduled.job and self._request.start <= scheduled.job.due <= self._request.end:
                yield scheduled, stored

    async def _in_range(self) -> AsyncIterator[tuple[_Scheduled, Envelope]]:
        """Yields all that is next due in the request's range. A job that fires meanwhile may come twice."""
        async for each in self._under_way():
            yield each
        timetable = self._store.timetable.read(self._queues(), (self._request.start, 0, 0))
        async with contextlib.aclosing(timetable):
            async for queue, found in timetable:
                if found.place["due"] > self._request.end:
                    break
                if scheduled := _Scheduled.of(queue, found.envelope):
                    yield scheduled, found.envelope
        async for each in self._under_way():
            yield each

    # The actions

    async def browse(self, reply_to: tuple[Destination, ...]) -> None:
        """Sends a copy of each scheduled message to `reply_to`, the soonest first."""
        replies, size = list[Message](), 0
        shown = set[tuple[str, Destination]]()
        async for scheduled, stored in self._in_range():
            if not self._may_see(scheduled) or (name := (scheduled.id, scheduled.destinations[0])) in shown:
                continue
            if scheduled.job:
                shown.add(name)
            if whole := await self._store.bodies.read_if_stored(stored):
                replies.append(self._copy_of(scheduled, whole))
            if len(replies) >= _REPLIES_AT_ONCE or (size := size + stored.size) >= _REPLY_BYTES_AT_ONCE:
                await self._reply(reply_to, replies)
                replies, size = [], 0
        await self._reply(reply_to, replies)

    def _copy_of(self, scheduled: _Scheduled, stored: Envelope) -> Message:
        """Returns what a browse shows. It is the user's own message, and has no group, key or expiry."""
        if job := scheduled.job:
            headers, schedule = job.unwrap(stored).headers, job.schedule
        else:  # A delayed message has been given the time at which it is due.
            headers = stored.headers()
            due = headers.get("timestamp", "")
            schedule = Schedule(delay=max(0, int(due) - stored.enqueued) if due.isdecimal() else 0)
        origin = ",".join(map(str, scheduled.destinations))
        headers |= {**_as_headers(schedule), "original-destination": origin, "type": "Advisory"}
        headers.pop("persistent", None)
        if self._permissions.name:
            headers[USER_HEADER] = self._permissions.name
        return Message(headers, stored.body(), stored.priority)

    async def _reply(self, reply_to: tuple[Destination, ...], replies: list[Message]) -> None:
        async with self._store.internal_lane() as lane:
            for reply in replies:
                self._publisher.send(Sender(lane, permissions=self._permissions), reply_to, reply)

    async def remove(self) -> None:
        """Removes one job. As on ActiveMQ, it is no error if there is none with the id."""
        jobs, job_id = self._store.jobs, self._request.job_id
        turns = [_Scheduled.of(JOBS, stored) for stored in await jobs.turns(job_id)]
        if turns and all(each and self._may_remove(each) for each in turns):
            await jobs.cancel(job_id)
        async for queue in self._queues_with_delays():
            if queue != JOBS:
                await self._drop(queue, await jobs.delayed(queue, job_id))

    async def _drop(self, queue: Destination, messages: list[Found]) -> int:
        """Drops those of some delayed messages that the user may remove. Returns how many."""
        scheduled = (_Scheduled.of(queue, found.envelope) for found in messages)
        chosen = [found for found, each in zip(messages, scheduled) if each and self._may_remove(each)]
        return await self._store.editor.drop_delayed(queue, chosen)

    async def remove_all(self) -> None:
        """Removes all that is next due in the request's range.

        Most is dropped in slices. A job that was being fired meanwhile is then cancelled singly.
        """
        start, end, count = self._request.start, self._request.end, 0
        async for queue in self._queues_with_delays():
            async for messages in self._store.catalogue.find(queue, State.DELAYED, (start, 0, 0)):
                count += await self._drop(queue, [each for each in messages if each.place["due"] <= end])
                if messages[-1].place["due"] > end:
                    break
        for job_id in {each.id async for each, _ in self._in_range() if each.job and self._may_remove(each)}:
            count += await self._store.jobs.cancel(job_id)
        log.info("a client removed scheduled messages", user=self._permissions.name or None, count=count)
