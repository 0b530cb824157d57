"""One run of the command: what it is to move, and the threads that do so."""

import copy
import queue
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import click

from broker.cli.api import Api
from broker.cli.display import harmless
from broker.cli.migrate.backlogs import Drain, survey
from broker.cli.migrate.jobs import Jobs
from broker.cli.migrate.link import Link
from broker.cli.migrate.source import OWN_PREFIX, Backlog, Durable, Product, Source
from broker.cli.migrate.tally import Tally
from broker.model.destination import Destination, Kind
from broker.model.pattern import Pattern

_AT_ONCE = 16  # backlogs, unless they are followed
_LOOK_AGAIN = 3  # seconds between looks for new queues and jobs
_REDRAW = 0.1  # seconds


def destination_of(text: str) -> Destination:
    match = re.fullmatch(r"(?:/(?:amq/)?(queue|topic)/|(queue|topic)://)?(.*)", text, re.DOTALL)
    assert match is not None
    return Destination(Kind(match[1] or match[2] or Kind.QUEUE), match[3])


@dataclass
class Run:
    source: Source
    api: Api
    names: Sequence[str]  # as the user wrote them
    durable: Durable | None
    to: str | None
    with_jobs: bool
    tally: Tally = field(default_factory=Tally)
    stop: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        product = self.source.product
        self.with_jobs &= product is Product.ACTIVEMQ and not self.durable
        self._patterns = {name: Pattern(destination_of(name)) for name in self.names}
        if self.durable and product is Product.RABBITMQ:
            raise click.UsageError(
                "RabbitMQ's durable subscription is a queue; name that, with --to /durable/ID"
            )
        for name, pattern in self._patterns.items() if not self.durable else ():
            if name.startswith("/") and name == pattern.destination.name and product is not Product.ARTEMIS:
                raise click.UsageError(
                    f"{harmless(name)} is not a queue or a topic; for a queue of that whole name,"
                    " put /queue/ before it"
                )
            if pattern.destination.kind is Kind.TOPIC and not self.with_jobs:
                raise click.UsageError(f"{harmless(name)} is a topic; --durable names a subscription to it")
            if not pattern.is_literal and not product.can_browse:
                raise click.UsageError(f"{product} cannot list its queues over STOMP, so name each of them")

    def backlogs(self) -> list[Backlog]:
        if self.durable:
            name = self.names[0]
            topic = destination_of(name)._replace(kind=Kind.TOPIC)
            return [Backlog(self.source.spell(topic, name), self.to or "", self.durable)]
        wanted = {name: each for name, each in self._patterns.items() if each.destination.kind is Kind.QUEUE}
        named = {each.destination: name for name, each in wanted.items() if each.is_literal}
        if wildcards := [each for each in wanted.values() if not each.is_literal]:
            found = [each for each in self.source.queues() if any(p.matches(each) for p in wildcards)]
            named = {each: str(each) for each in found if Pattern(each).is_literal} | named
            # A SEND to a wildcard makes a queue, which ActiveMQ serves to consumers of the queues that fit.
            for odd in set(found) - set(named):
                is_served = any(map(Pattern(odd).matches, named))
                self.tally.leave(str(odd), None if is_served else "its name is a wildcard")
        return [Backlog(self.source.spell(each, name), self.to or str(each)) for each, name in named.items()]

    def unmatched(self, backlogs: list[Backlog]) -> list[str]:
        """The wildcards that fit no queue."""
        found = [destination_of(each.destination) for each in backlogs]
        return [
            name
            for name, each in self._patterns.items()
            if each.destination.kind is Kind.QUEUE
            and not each.is_literal
            and not any(map(each.matches, found))
        ]

    def _target_of_jobs(self, destination: str) -> str | None:
        is_wanted = any(each.matches(destination_of(destination)) for each in self._patterns.values())
        return (self.to or destination) if destination and is_wanted else None

    def survey(self, backlogs: list[Backlog]) -> list[Backlog]:
        """Tally what a move would take. Returns the backlogs that cannot be counted."""
        uncounted = [each for each in backlogs if not survey(self.source, each, self.tally)]
        if self.with_jobs:
            with Link(self.source.address) as link:
                Jobs(link, self.api, self.tally, self._target_of_jobs).survey()
        return uncounted

    def move(self, backlogs: list[Backlog], idle: float | None) -> Iterator[int]:
        """Yields the running count. With no `idle` time, it goes on until `stop` is set."""
        crew = _Crew(self.stop)
        if self.with_jobs:  # They go first, since one that fires meanwhile adds to a queue.
            crew.start("scheduled jobs", partial(self._move_jobs, follow=False))
            while crew.wait(0):
                yield self.tally.total
        if idle is None:
            crew.start("new queues", partial(self._follow_queues, crew, set(backlogs)))
            if self.with_jobs:
                crew.start("scheduled jobs", partial(self._move_jobs, follow=True))
        for backlog in backlogs:
            while idle is not None and crew.wait(_AT_ONCE - 1):
                yield self.tally.total
            self._start_drain(crew, backlog, idle)
        while crew.wait(0):
            yield self.tally.total
        yield self.tally.total
        crew.raise_failure()

    def _start_drain(self, crew: "_Crew", backlog: Backlog, idle: float | None) -> None:
        api = copy.copy(self.api)  # Each has its own `last_report`.
        crew.start(str(backlog), Drain(self.source, backlog, api, self.tally, idle, self.stop).run)

    def _follow_queues(self, crew: "_Crew", known: set[Backlog]) -> None:
        while not self.stop.wait(_LOOK_AGAIN):
            for backlog in set(self.backlogs()) - known:
                known.add(backlog)
                self._start_drain(crew, backlog, None)

    def _move_jobs(self, *, follow: bool) -> None:
        with self.source.lock(OWN_PREFIX + "jobs") as link:
            jobs = Jobs(link, copy.copy(self.api), self.tally, self._target_of_jobs)
            jobs.move(self.stop)
            while follow and not self.stop.wait(_LOOK_AGAIN):
                jobs.move(self.stop)


class _Crew:
    """Threads, of which the first to fail stops the others."""

    def __init__(self, stop: threading.Event) -> None:
        self._stop = stop
        self._threads: list[threading.Thread] = []
        self._failures: queue.SimpleQueue[Exception] = queue.SimpleQueue()

    def start(self, title: str, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except click.ClickException as error:
                self._failures.put(click.ClickException(f"{harmless(title)}: {error.message}"))
                self._stop.set()
            except Exception as error:
                self._failures.put(error)
                self._stop.set()

        if not self._stop.is_set():
            thread = threading.Thread(target=guarded, daemon=True)
            thread.start()
            self._threads.append(thread)

    def wait(self, most: int) -> bool:
        """Whether more than `most` are at work, in which case it has waited a moment."""
        if len(busy := [each for each in self._threads if each.is_alive()]) > most:
            busy[0].join(_REDRAW)
        return len(busy) > most

    def raise_failure(self) -> None:
        if not self._failures.empty():
            raise self._failures.get()
