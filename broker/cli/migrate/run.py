"""Decides what one run of the command is to move, and runs the threads that move it."""

import contextlib
import copy
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import click

from broker.bridge import census
from broker.bridge.backlogs import Drain
from broker.bridge.errors import MoveError, Refused
from broker.bridge.lines import Line, Rules, shortfalls
from broker.bridge.link import Link
from broker.bridge.source import BATCH, Backlog, Durable, Peer, Product
from broker.bridge.targets import Sender
from broker.cli.api import Api
from broker.cli.display import harmless
from broker.cli.migrate.importing import importer
from broker.cli.migrate.jobs import Jobs
from broker.cli.migrate.schedules import Schedules
from broker.cli.migrate.survey import note_delayed, survey
from broker.cli.migrate.tally import Tally
from broker.model.destination import Destination, Kind
from broker.model.flow import OWN_PREFIX, destination_of
from broker.model.pattern import Pattern

_AT_ONCE = 16  # At most this many backlogs are moved at once, unless they are followed.
_LOOK_AGAIN = 3  # seconds between looks for new queues and jobs
_REDRAW = 0.1  # seconds
_MOST_NAMED = 3  # A report names at most this many of a queue's consumers.
_UNSEEN = {
    Product.ACTIVEMQ: "ActiveMQ does not list a job whose `expires` has passed, though it will fire it.",
    Product.RABBITMQ: "Messages in a delayed exchange come only once they are due, so use --follow for them.",
    Product.ARTEMIS: "Scheduled messages come only once they are due, so use --follow for them.",
    Product.HOOFBEAT: "What `hoofbeat scheduled` lists stays at the source, unless the command is run"
    " there with --into.",
}


@dataclass
class Run:
    """One run of the command, with what the user has asked for. Making one checks the names."""

    source: Peer
    api: Api
    names: Sequence[str]  # The names are as the user wrote them.
    durable: Durable | None
    to: str | None
    with_jobs: bool
    rules: Rules = field(default_factory=Rules)
    excluded: Sequence[str] = ()  # These are names and wildcards, as the user wrote them.
    competes: bool = False  # Queues that have live consumers are moved too.
    into: Peer | None = None  # If this is set, it is the target, and `api` is the source's.
    tally: Tally = field(default_factory=Tally)
    stop: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        product = self.source.product
        self.with_jobs &= (product is Product.ACTIVEMQ or bool(self.into)) and not self.durable
        self._patterns = {name: Pattern(self._destination_of(name)) for name in self.names}
        self._exclusions = {name: Pattern(self._destination_of(name)) for name in self.excluded}
        self._fitting: set[Destination] = set()  # These queues have fitted a name, wanted or not.
        # Each queue has here the client ids of its consumers, as they were when it was found.
        self._consumers: dict[Destination, list[str]] = {}
        self._sees_consumers = product.can_browse
        if self.durable and product is Product.RABBITMQ:
            raise click.UsageError(
                "RabbitMQ's durable subscription is a queue; name that, with --to /durable/ID"
            )
        if self.durable:
            return
        for name, pattern in (self._patterns | self._exclusions).items():
            if name.startswith("/") and name == pattern.destination.name and product is not Product.ARTEMIS:
                raise click.UsageError(
                    f"{harmless(name)} is not a queue or a topic; for a queue of that whole name,"
                    " put /queue/ before it"
                )
        for name, pattern in self._patterns.items():
            if pattern.destination.kind is Kind.TOPIC and not self.with_jobs:
                raise click.UsageError(f"{harmless(name)} is a topic; --durable names a subscription to it")
            is_wildcard = not pattern.is_literal or (product is Product.ARTEMIS and "#" in name.split("."))
            if is_wildcard and not product.can_browse:
                raise click.UsageError(f"{product} cannot list its queues over STOMP, so name each of them")

    def _destination_of(self, name: str) -> Destination:
        """Reads a name as the source would. To Artemis, `address::queue` is a queue whatever its prefix."""
        destination = destination_of(name)
        is_qualified = self.source.product is Product.ARTEMIS and "::" in destination.name
        return destination._replace(kind=Kind.QUEUE) if is_qualified else destination

    def backlogs(self) -> list[Backlog]:
        """Lists what is to be moved now: the subscription, or else the queues that fit the names.

        It leaves out queues that are excluded, or that have live consumers unless the run competes with them.
        """
        if self.durable:
            name = self.names[0]
            topic = destination_of(name)._replace(kind=Kind.TOPIC)
            return [Backlog(self.source.spell(topic, name), self.to or "", self.durable)]
        wanted = {name: each for name, each in self._patterns.items() if each.destination.kind is Kind.QUEUE}
        named = {each.destination: name for name, each in wanted.items() if each.is_literal}
        odd = []
        if wildcards := [each for each in wanted.values() if not each.is_literal]:
            listed = census.queues(self.source.address)
            found = [each for each in listed if any(wildcard.matches(each) for wildcard in wildcards)]
            named = {each: str(each) for each in found if Pattern(each).is_literal} | named
            odd = [each for each in found if each not in named and not self._is_excluded(each)]
        self._fitting.update(named)
        self._look_for_consumers([each for each in named if not self._is_excluded(each)])
        judged = [each for each in named if each in self._consumers or not self._sees_consumers]
        named = {each: named[each] for each in judged if not self._is_left_alone(each)}
        # A SEND to a wildcard makes a queue, which ActiveMQ serves to consumers of the queues that fit.
        for each in odd:
            is_served = any(map(Pattern(each).matches, named))
            self.tally.leave(str(each), None if is_served else "its name is a wildcard")
        return [
            Backlog(self.source.spell(each, name), self._target_of(each, name))
            for each, name in named.items()
        ]

    def _target_of(self, queue: Destination, typed: str) -> str:
        if not self.into:
            return self.to or self.source.target_of(queue, typed)
        return self.into.spell_as_target(destination_of(self.to) if self.to else queue, self.to or typed)

    def _look_for_consumers(self, queues: list[Destination]) -> None:
        """Notes the consumers of the queues that are new to this run.

        Each queue is judged once, so that a consumer which restarts does not lose its queue to us.
        """
        if not self._sees_consumers or not (new := [each for each in queues if each not in self._consumers]):
            return
        if (consumers := census.consumers(self.source.address)) is None:
            self._sees_consumers = bool(self._consumers)  # A source that has told us before is asked again.
            return
        for each in new:
            clients = [consumer.client_id for consumer in consumers if consumer.queues.matches(each)]
            self._consumers[each] = clients
            if clients and not self.competes:
                advice = "Stop it first" if len(clients) == 1 else "Stop them first"
                self.tally.leave(str(each), f"it has {_in_words(clients)}. {advice}, or pass --compete")

    def _is_excluded(self, destination: Destination) -> bool:
        return any(each.matches(destination) for each in self._exclusions.values())

    def _is_left_alone(self, destination: Destination) -> bool:
        is_in_use = bool(self._consumers.get(destination)) and not self.competes
        return is_in_use or self._is_excluded(destination)

    def _target_of_jobs(self, name: str) -> str | None:
        """Returns where the jobs for a destination go, or None if they stay at the source.

        A job for a composite destination stays if any part of that is left alone.
        """
        is_wanted = any(each.matches(destination_of(name)) for each in self._patterns.values())
        if not name or not is_wanted or any(map(self._is_left_alone, map(destination_of, name.split(",")))):
            return None
        if not self.into:
            return self.to or name
        destination = destination_of(name)
        typed = (each for each, pattern in self._patterns.items() if pattern.destination == destination)
        return self._target_of(destination, next(typed, name))

    def survey(self, backlogs: list[Backlog]) -> list[str]:
        """Says what a move would take, what it would change or leave, and what cannot be known beforehand."""
        product, tally, unseen = self.source.product, self.tally.for_survey(), []
        for each in backlogs:
            if product.can_browse and not each.durable:
                survey(self.source, each, self.rules, tally)
                if not (self.into and self.with_jobs):
                    note_delayed(self.source, each, tally)
            else:
                unseen.append(f"{each}: {product} cannot show its messages without handing them out")
        if self.with_jobs:
            with Link(self.source.address) as link, self._jobs(link, tally) as jobs:
                jobs.survey()
        return [*tally.report(), *unseen, *self._notes_on_names(), *self._warnings()]

    @contextlib.contextmanager
    def _jobs(self, link: Link, tally: Tally) -> Iterator[Jobs | Schedules]:
        """Gives what moves the source's scheduled messages. The link is to the source."""
        if not self.into:
            yield Jobs(link, self.rules, copy.copy(self.api), tally, self._target_of_jobs)
            return
        with contextlib.closing(Sender(self.into)) as sender:
            yield Schedules(link, self.api, self.into, sender, tally, self._target_of_jobs)

    def _notes_on_names(self) -> Iterator[str]:
        """Yields notes on names that fit nothing, on exclusions, and on queues that are competed for."""
        if not self.durable:
            for name, pattern in self._patterns.items():
                if pattern.destination.kind is Kind.QUEUE and not any(map(pattern.matches, self._fitting)):
                    yield f"No queue fits {name}. Listing them needs the source's advisories."
        for name, pattern in self._exclusions.items():
            if count := sum(map(pattern.matches, self._fitting)):
                yield f"--exclude {name} leaves out {count:,} of the queues."
            elif pattern.destination.kind is Kind.QUEUE:
                yield f"--exclude {name} fits none of the queues."
        for each, clients in self._consumers.items():
            if clients and self.competes:
                yield f"{each} has {_in_words(clients)}, and so some of its messages may not come here."

    def _warnings(self) -> Iterator[str]:
        """Yields what this kind of source does not show over STOMP."""
        product = self.source.product
        if not self.durable and not self._sees_consumers:
            yield f"This {product} does not show its consumers over STOMP. Check that they have stopped."
        if product is Product.ACTIVEMQ and not self.rules.group_from:
            yield "ActiveMQ does not deliver JMSXGroupID, so groups are lost without --group-from."
        if product is Product.RABBITMQ:
            yield (
                "RabbitMQ delivers only the headers that are text or whole numbers. Those of other types,"
                " such as an AMQP client's booleans, times, lists and tables, are lost. So is x-death."
            )
        if product is Product.ARTEMIS:
            yield (
                "Artemis counts each run that is given a message and does not take it as a failed delivery,"
                " and dead-letters the message after max-delivery-attempts of those."
            )
            yield (
                "Artemis garbles a JMS stream message over STOMP, or holds it back unseen. If there may be"
                " any, drain them with a JMS client first."
            )
        if self.into and self.into.product in (Product.ACTIVEMQ, Product.RABBITMQ):
            yield f"{self.into.product} cannot skip a repeat, so a kill may double {BATCH} messages a queue."
        if self.durable and product is Product.HOOFBEAT:
            yield "What the subscription has yet to retry stays at the source."
        elif not (self.into or (self.durable and product is Product.ACTIVEMQ)):
            yield _UNSEEN[product]

    def move(self, backlogs: list[Backlog], idle: float | None) -> Iterator[int]:
        """Moves everything, and yields the running count. With no `idle` time, it goes on until `stop`."""
        threads = _Threads(self.stop)
        if self.with_jobs:  # They go first, since one that fires meanwhile adds to a queue.
            threads.start("scheduled jobs", partial(self._move_jobs, follow=False))
            while threads.wait(0):
                yield self.tally.total
        if idle is None:
            threads.start("new queues", partial(self._follow_queues, threads, set(backlogs)))
            if self.with_jobs:
                threads.start("scheduled jobs", partial(self._move_jobs, follow=True))
        for backlog in backlogs:
            while idle is not None and threads.wait(_AT_ONCE - 1):
                yield self.tally.total
            self._start_drain(threads, backlog, idle)
        while threads.wait(0):
            yield self.tally.total
        yield self.tally.total
        threads.raise_failure()

    def _start_drain(self, threads: "_Threads", backlog: Backlog, idle: float | None) -> None:
        threads.start(str(backlog), partial(self._drain, backlog, idle))

    def _drain(self, backlog: Backlog, idle: float | None) -> None:
        self.tally.add(str(backlog), 0)
        target = Sender(self.into) if self.into else importer(self.api)
        Drain(self.source, backlog, self.rules, target, _Overseer(self, backlog), idle, self.stop).run()
        if self.stop.is_set():
            note_delayed(self.source, backlog, self.tally)

    def _follow_queues(self, threads: "_Threads", known: set[Backlog]) -> None:
        """Starts a drain for each new queue that fits the names, until the run stops."""
        while not self.stop.wait(_LOOK_AGAIN):
            for backlog in set(self.backlogs()) - known:
                known.add(backlog)
                self._start_drain(threads, backlog, None)

    def _move_jobs(self, *, follow: bool) -> None:
        with self.source.lock(OWN_PREFIX + "jobs") as link, self._jobs(link, self.tally) as jobs:
            jobs.move(self.stop)
            while follow and not self.stop.wait(_LOOK_AGAIN):
                jobs.move(self.stop)


@dataclass(frozen=True, slots=True)
class _Overseer:
    """Enters what one drain does in the run's tally, and ends the drain at the target's first failure."""

    run: Run
    backlog: Backlog

    def note_moved(self, lines: list[Line]) -> None:
        found = [each for line in lines for each in shortfalls(line, self.run.rules)]
        self.run.tally.add(str(self.backlog), len(lines), found)

    def note_left(self, message_id: str, reason: str) -> None:
        self.run.tally.leave_message(str(self.backlog), message_id, reason)

    def note_stuck(self, reason: str) -> None:
        self.run.tally.leave(f"the rest of {self.backlog}", reason)

    def note_silence(self) -> None:
        """Counts delayed messages, so that one which falls due is seen by this or by the browse."""
        note_delayed(self.run.source, self.backlog, self.run.tally)

    def note_caught_up(self, as_of: float) -> None:
        pass

    def wait_for_target(self, failure: MoveError) -> None:
        if not isinstance(failure, Refused):
            raise failure
        target = self.run.into.product if self.run.into else Product.HOOFBEAT
        raise MoveError(f"{target} refused the next message, which stays at the source: {failure}")


def _in_words(clients: list[str]) -> str:
    """Describes a queue's consumers by their client ids."""
    names = sorted(set(clients))
    shown = ", ".join(names[:_MOST_NAMED] + ["..."] * (len(names) > _MOST_NAMED))
    return f"a live consumer ({shown})" if len(clients) == 1 else f"{len(clients):,} live consumers ({shown})"


class _Threads:
    """Runs work in threads. The first to fail sets `stop`, which ends the others."""

    def __init__(self, stop: threading.Event) -> None:
        self._stop = stop
        self._threads: list[threading.Thread] = []
        self._failures: queue.SimpleQueue[Exception] = queue.SimpleQueue()

    def start(self, title: str, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except (click.ClickException, MoveError) as error:
                self._failures.put(click.ClickException(harmless(f"{title}: {error}")))
                self._stop.set()
            except Exception as error:
                self._failures.put(error)
                self._stop.set()

        if not self._stop.is_set():
            thread = threading.Thread(target=guarded, daemon=True)
            thread.start()
            self._threads.append(thread)

    def wait(self, most: int) -> bool:
        """Returns whether more than `most` threads are at work, in which case it first waits a moment."""
        if len(busy := [each for each in self._threads if each.is_alive()]) > most:
            busy[0].join(_REDRAW)
        return len(busy) > most

    def raise_failure(self) -> None:
        if not self._failures.empty():
            raise self._failures.get()
