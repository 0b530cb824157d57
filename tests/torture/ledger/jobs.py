"""The --jobs mode: a job queue with groups, retries, workers that crash, and poison that crashes them."""

import asyncio
import dataclasses
import tomllib
from pathlib import Path
from time import monotonic as now

from tests.torture.ledger.book import CHECKS, Book
from tests.torture.ledger.clients import Clients
from tests.torture.ledger.order import Turn, overtakings
from tests.torture.ledger.places import Places

POLICY = Path(__file__).with_name("jobs.toml")

_MOST_NACKS = tomllib.loads(POLICY.read_text())["queues"][0]["max_redeliveries"]
_WORKERS_PER_NODE, _GROUPS_PER_PRODUCER = 3, 20
_PREFETCHES = (1, 2, 10, 100, None)  # The last is the broker's default.
# Of each run of this many jobs, these two are poison. The first has a group, and the second has none.
_POISON_PERIOD, _GROUPED_POISON, _UNGROUPED_POISON = 400, 20, 40


@dataclasses.dataclass(eq=False, slots=True)
class Job(Turn):
    """A good job is done when it is first handled.

    A dead letter is seen some time after it is made, so poison counts as done from its last delivery.
    """

    is_poison: bool
    is_stubborn: bool  # It is NACKed as often as the policy allows.
    nacks: int = 0
    crashes: int = 0


class JobPlaces(Places):
    on_different_shards = (("jobs", "dead"),)

    def __init__(self, opt):
        super().__init__(opt)
        self.consumers = {"jobs": _WORKERS_PER_NODE * len(opt.node), "dead": len(opt.node)}
        self.queues = tuple(self.consumers)

    def subscription(self, queue, rng):
        if queue != "jobs":
            return super().subscription(queue, rng)
        ack, prefetch = rng.choice(("client", "client-individual")), rng.choice(_PREFETCHES)
        headers = {"id": "0", "destination": self.destination(queue), "ack": ack}
        return headers | {"prefetch-count": prefetch} if prefetch else headers


class JobBook(Book):
    checks = (*CHECKS, "disordered", "innocent", "spared", "unexplained", "left")

    def __init__(self, opt, places):
        super().__init__(opt, places)
        self.jobs = {}  # by id, in the order of sending
        self.random_drops = 0

    def job(self, id, group, sender, *, is_poison=False, is_stubborn=False):
        """Like `message`."""
        [entry], headers, body = self.message(id, "jobs")
        if is_poison:
            entry.sequels = (self._enter(id, "dead", entry.checksum),)
        self.jobs[id] = Job(entry, group, sender, is_poison, is_stubborn)
        return [entry], headers | {"JMSXGroupID": group} if group else headers, body

    def delivered(self, link, queue, headers, body):
        job = self.jobs.get(headers.get("ledger-id"))
        if job and queue == "dead":
            self._dead_lettered(job, headers)
        elif job and job.is_poison and not self.is_stale(link, job.entry):
            job.done_at = now()
        super().delivered(link, queue, headers, body)

    def _dead_lettered(self, job, headers):
        entry, cause = job.entry, headers.get("dlqDeliveryFailureCause", "")
        if not entry.sequels:
            self.flag("innocent", f"{entry.id}: {cause}")
            entry.sequels = (self._enter(entry.id, "dead", entry.checksum),)
            job.done_at = min(job.done_at, now())
        is_explained = "max_deliveries" in cause and "connection dropped" in cause and job.crashes
        if job.is_poison and not (
            is_explained and headers.get("original-destination") == self.places.destination("jobs")
        ):
            self.flag("unexplained", f"{entry.id} after {job.crashes} crashes: {cause}")
        entry.sequels[0].released = True
        self.acknowledged([entry])

    def missing(self):
        poison = [job.entry for job in self.jobs.values() if job.is_poison]
        return super().missing() | {"spared": [e for e in poison if e.deliveries and not e.arrivals]}

    def unproved(self):
        yield from super().unproved()
        if len({bool(job.group) for job in self.jobs.values() if job.is_poison and job.crashes}) < 2:
            yield "workers did not meet poison both in a group and outside one"
        if not any(job.group and job.nacks for job in self.jobs.values()):
            yield "no job of a group was NACKed"

    def report(self, aborted):
        jobs = self.jobs.values()
        self.found["disordered"] = list(
            overtakings(job for job in jobs if job.group and job.entry.deliveries)
        )
        print(
            f"jobs {len(jobs)}, groups {len({job.group for job in jobs} - {None})}, "
            f"NACKs {sum(job.nacks for job in jobs)}, random drops {self.random_drops}, "
            f"poison {sum(job.is_poison and job.entry.deliveries > 0 for job in jobs)}, "
            f"crashes on it {sum(job.crashes for job in jobs)}"
        )
        return super().report(aborted)


class JobClients(Clients):
    async def produce(self, link, rng, ids):
        """Ends with one more job in each of its groups, which shows that none of them is stuck."""
        await super().produce(link, rng, ids)
        for number in range(_GROUPS_PER_PRODUCER):
            id = next(ids)
            self._send(link, *self.book.job(id, _group_of(id, number), link))

    async def _send_next(self, link, rng, ids):
        id, place = next(ids), len(self.book.jobs) % _POISON_PERIOD
        is_poison = place in (_GROUPED_POISON, _UNGROUPED_POISON)
        is_grouped = place == _GROUPED_POISON if is_poison else rng.random() < 0.8
        # Low numbers come up most, so some groups always have jobs waiting.
        group = _group_of(id, int(_GROUPS_PER_PRODUCER * rng.random() ** 2)) if is_grouped else None
        self._send(
            link, *self.book.job(id, group, link, is_poison=is_poison, is_stubborn=rng.random() < 0.003)
        )
        return 1

    async def consume(self, link, rng, queue):
        if queue != "jobs":
            await super().consume(link, rng, queue)
        while not link.writer.is_closing():
            await asyncio.sleep(rng.uniform(0.001, 0.01) if self.producing else 0.001)
            if link.held and not (link.frozen or link.writer.is_closing()):
                self._work(link, rng)

    def _work(self, link, rng):
        entry, naming = link.held.pop(0)
        job = self.book.jobs.get(entry.id)
        if not job:  # The book has flagged it as corrupt.
            self._acknowledge(link, rng, [(entry, naming)])
        elif job.is_poison or rng.random() < 0.003:
            job.crashes += job.is_poison
            self.book.random_drops += not job.is_poison
            rng.choice((link.reset, link.writer.close))()
        elif job.nacks < _MOST_NACKS and (job.is_stubborn or rng.random() < 0.05):
            job.nacks += 1
            delay = {"x-delay": rng.choice((0, 10, 100, 300))} if rng.random() < 0.3 else {}
            link.send("NACK", naming | delay, vouches=[])
        else:
            job.done_at = min(job.done_at, now())
            self._acknowledge(link, rng, [(entry, naming)])

    async def inspect(self, _site):
        for queue in self.book.places.queues:
            figures = await self.statistics(self.book.places.destination(queue))
            # The size leaves out messages that wait to be retried, which only the counters show.
            size, counted = int(figures["size"]), int(figures["enqueueCount"]) - int(figures["dequeueCount"])
            if size or counted:
                self.book.flag("left", f"{size} in {queue}, and {counted} by its counters")


def _group_of(id, number):
    """Each group has one producer, whose name begins the ids of its messages."""
    return f"{id.partition('-')[0]}.g{number}"
