"""One connection's steps, in the order that Redis must apply them."""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import structlog

from broker.model.errors import INTERNAL_ERROR, ClientError, Refused
from broker.model.fate import CONSUME, Fate
from broker.store.batch import OVERHEAD, Step
from broker.store.holding import Settle
from broker.store.pending import Entry
from broker.store.publishing import Run
from broker.store.steps import Atomic
from broker.store.wire.link import REDIS_TROUBLE

log = structlog.get_logger()

_HEAVIEST_RUN = 2**18  # a run of sends or ACKs is cut here, so that batches can be
_ACK_WEIGHT = 64

K = TypeVar("K")
Spawn = Callable[[Coroutine[Any, Any, None]], None]


class LaneOwner(Protocol):
    def lane_advanced(self) -> None:
        """Some steps have finished."""

    def lane_failed(self, ticket: int, error: ClientError) -> None:
        """The step with this ticket failed or may have. None recorded after it will run, bar clean-up."""


class LaneHost(Protocol):
    spawn: Spawn

    def lane_has_work(self, lane: "Lane") -> None: ...

    def lane_has_chores(self, lane: "Lane") -> None:
        """Work that can wait a moment for company."""

    def retry_soon(self, step: Step) -> None:
        """Keep trying a clean-up step that was refused, without holding up its lane."""


class Later(Step):
    def __init__(self, record: Callable[[], None]) -> None:
        self.record = record


class _Job(Step):
    def __init__(self, work: Callable[[], Awaitable[object]], size: int, promised: bool) -> None:
        self.work = work
        self.task: asyncio.Task[Any] | None = None
        self.repeatable = not promised
        self.weight = OVERHEAD + size


class Lane:
    """Recording is synchronous and cheap: a run of like frames becomes one step."""

    def __init__(self, owner: LaneOwner, host: LaneHost) -> None:
        self.ticket = 0  # given to the steps now being recorded; the owner advances it
        self.weight = 0  # of the steps that wait
        self.failed = False
        self._failed_at = math.inf  # the ticket that the owner was told of
        self._owner = owner
        self._host = host
        self._waiting: deque[Step] = deque()
        self._in_flight: list[Step] = []
        self._job: _Job | None = None  # the one that is running
        self._run: Step | None = None  # the last step, while more may join it

    @property
    def first_unfinished(self) -> float:
        """Every frame with a lower ticket has been applied."""
        return min(
            self._job.ticket if self._job else math.inf,
            self._in_flight[0].ticket if self._in_flight else math.inf,
            self._waiting[0].ticket if self._waiting else math.inf,
        )

    @property
    def has_work(self) -> bool:
        return bool(self._waiting) and not self._job

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._in_flight or self._job)

    @property
    def backlog(self) -> int:
        """The weight of its steps, bar those that the cap on a batch bounds."""
        return self.weight

    # Recording

    def add(self, step: Step, *, can_wait: bool = False) -> None:
        """If it `can_wait`, it goes with the next batch that has another cause, or very soon."""
        if self.failed and not step.cleanup:
            return
        step.ticket = self.ticket
        self.weight += step.weight
        self._waiting.append(step)
        self._run = None
        if can_wait:
            self._host.lane_has_chores(self)
        else:
            self._host.lane_has_work(self)

    def hurry(self) -> None:
        """Someone awaits the steps that could otherwise have waited."""
        if self._waiting:
            self._host.lane_has_work(self)

    def publish(self, kind: K, start: Callable[[K], Run], item: bytes, expires: int) -> None:
        """Add an item to the last step if that is a run of this kind, or else to one that `start` makes."""
        run = self._run
        if not (isinstance(run, Run) and run.kind == kind and run.weight < _HEAVIEST_RUN):
            self.add(run := start(kind))
            self._run, run.kind = run, kind
        run.items.append(item)
        if expires:
            run.expires = min(run.expires or expires, expires)
        weight = (len(item) + OVERHEAD) * run.copies
        run.weight += weight
        self.weight += weight

    @property
    def open_run(self) -> Run | None:
        """The last step, if more items may join it."""
        return self._run if isinstance(self._run, Run) and self._run.weight < _HEAVIEST_RUN else None

    def publish_more(self, items: list[bytes]) -> None:
        """Add to the open run items that are like its last."""
        run = self._run
        assert isinstance(run, Run)
        run.items += items
        weight = (sum(map(len, items)) + OVERHEAD * len(items)) * run.copies
        run.weight += weight
        self.weight += weight

    def end_run(self) -> None:
        """Let nothing join the last step, so that Redis can refuse it alone."""
        self._run = None

    def settle(self, entry: Entry, fate: Fate, *, promised: bool) -> None:
        """`promised` means that a client asked for it, and must be told if the outcome is unknown."""
        run = self._run
        if not (
            isinstance(run, Settle)
            and run.pending is entry.pending
            and (run.fate is fate or run.fate == fate)
            and run.repeatable is not promised
            and run.weight < _HEAVIEST_RUN
        ):
            self.add(run := Settle(entry.pending, fate, promised), can_wait=fate is CONSUME)
            self._run = run
        run.entries.append(entry)
        weight = _ACK_WEIGHT if fate is CONSUME else OVERHEAD
        run.weight += weight
        self.weight += weight

    def consume_all(self, entries: Sequence[Entry], *, promised: bool) -> None:
        """As `settle` for each. They are all of one pending list."""
        self.settle(entries[0], CONSUME, promised=promised)
        run = self._run
        assert isinstance(run, Settle)
        run.entries += entries[1:]
        run.weight += _ACK_WEIGHT * (len(entries) - 1)
        self.weight += _ACK_WEIGHT * (len(entries) - 1)

    def later(self, record: Callable[[], None]) -> None:
        """Keep a place for steps that depend on the batch in flight. `record` is called once it is over."""
        self.add(Later(record))

    def wait_for(
        self, work: Callable[[], Awaitable[object]], size: int = 0, *, promised: bool = True
    ) -> None:
        """Run `work` once all before it has finished, and hold all after it until it has.

        It is for what takes several round trips. If it raises ClientError, the lane fails.
        `size` is the bytes that it keeps in memory while it waits. Unless `promised`, it sits out an outage.
        """
        self.add(_Job(work, size, promised))

    @contextlib.contextmanager
    def atomic(self, group: Callable[[list[Step]], Step] = Atomic) -> Iterator[None]:
        """Make the steps recorded in the block all or nothing. Its jobs follow them."""
        with self._aside() as steps:
            yield
        jobs = [step for step in steps if isinstance(step, _Job)]
        if len(jobs) < len(steps):
            self.add(group([step for step in steps if not isinstance(step, _Job)]))
        for job in jobs:
            self.add(job)

    def atomic_if(self, needed: bool) -> contextlib.AbstractContextManager[None]:
        """A step on its own is atomic anyway, and may then be joined by the next."""
        return self.atomic() if needed else contextlib.nullcontext()

    @contextlib.contextmanager
    def _aside(self) -> Iterator[deque[Step]]:
        waiting, weight = self._waiting, self.weight
        self._waiting, self._run = deque(), None
        try:
            yield self._waiting
        finally:
            self._waiting, self.weight, self._run = waiting, weight, None

    # For the host

    def take(self, room: int, lease: str) -> list[Step]:
        """Seal and return the next steps, of about this weight in all. `conclude` or `give_up` follows."""
        for step in self._next_steps(room):
            step.seal(lease)
            self._in_flight.append(step)
        return list(self._in_flight)

    def _may_follow(self, last: Step, step: Step) -> bool:
        """In the same batch. Clean-up may need further ones, and what follows it has to wait for them."""
        return not isinstance(step, _Job) and (step.cleanup or not last.cleanup)

    def _next_steps(self, room: int) -> Iterator[Step]:
        self._run = None
        waiting, last = self._waiting, None
        while waiting and room > 0 and not self._job:
            step = waiting[0]
            if last and not self._may_follow(last, step):
                break
            waiting.popleft()
            self.weight -= step.weight
            if isinstance(step, Later):
                self._expand(step)
            elif isinstance(step, _Job):
                self._job = step
                self._host.spawn(self._work(step))
            else:
                room -= step.weight
                yield (last := step)

    def _expand(self, later: Later) -> None:
        ticket, self.ticket = self.ticket, later.ticket
        with self._aside() as steps:
            later.record()
        self.ticket = ticket
        self._put_back(list(steps))

    async def _work(self, job: _Job) -> None:
        job.task = asyncio.current_task()
        try:
            await job.work()
        except ClientError as error:
            self.fail(job.ticket, error)
        except REDIS_TROUBLE as trouble:
            self.fail(job.ticket, ClientError(f"Redis is unavailable: {trouble}"))
        except Exception:
            log.exception("a connection's job crashed")
            self.fail(job.ticket, ClientError(INTERNAL_ERROR))
        self._job = None
        self._host.lane_has_work(self)

    def conclude(self, outcomes: list[object]) -> None:
        """Take the outcome of each step in flight, as lua/commit.lua gives them."""
        again, refusal = [], None
        for step, outcome in zip(self._in_flight, outcomes, strict=True):
            if isinstance(outcome, list):
                if step.finish(outcome):
                    again.append(step)
            elif isinstance(outcome, bytes):
                refusal = refusal or (step.ticket, Refused(outcome.decode(errors="replace")))
                if step.insistent:
                    self._host.retry_soon(step)
        self._in_flight.clear()
        self._put_back(again)
        if refusal:
            self.fail(*refusal)
        self._owner.lane_advanced()

    def give_up(self, reason: str, *, waiting_too: bool = False) -> None:
        """The batch in flight has no known outcome. Fail, unless its steps can just run again."""
        doubtful = [*self._in_flight, *(self._waiting if waiting_too else ())]
        self._put_back(list(self._in_flight))
        self._in_flight.clear()
        if not all(step.repeatable or isinstance(step, Later) for step in doubtful):
            first = self._job or doubtful[0]  # a running job is in doubt too
            self.fail(first.ticket, ClientError(reason))
        self._owner.lane_advanced()  # it may have joined the batch only to be told that its job had ended

    def _put_back(self, steps: list[Step]) -> None:
        if steps:
            self._waiting.extendleft(reversed(steps))
            self.weight += sum(step.weight for step in steps)
            self._host.lane_has_work(self)

    def fail(self, ticket: int, error: ClientError) -> None:
        self._waiting = deque(step for step in self._waiting if step.cleanup)
        self.weight = sum(step.weight for step in self._waiting)
        self._run = None
        self.failed = True
        if self._waiting:
            self._host.lane_has_work(self)
        if ticket < self._failed_at:  # steps in different slots fail in any order
            self._failed_at = ticket
            self._owner.lane_failed(ticket, error)
