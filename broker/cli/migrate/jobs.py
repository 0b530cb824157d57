"""Moves ActiveMQ's scheduled jobs.

Its scheduler lists jobs without their due times, but can list just those that are due within a span.
So the times are found by splitting spans.
"""

import statistics
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from broker.bridge.bodies import (
    AS_JSON,
    IN_DOUBT,
    UNCONVERTED,
    convert,
    is_in_doubt,
    reason_to_leave,
    with_body_of,
)
from broker.bridge.errors import Refused
from broker.bridge.keys import job_key
from broker.bridge.lines import Line, Rules, line_of, shortfalls
from broker.bridge.link import Link
from broker.bridge.source import Product
from broker.cli.api import Api, Refusal, segment
from broker.cli.display import moment
from broker.cli.migrate.importing import importer
from broker.cli.migrate.tally import Tally
from broker.model.message import LATEST_TIME, now_ms
from frames import Frame

_MANAGEMENT, _REPLIES = "/topic/ActiveMQ.Scheduler.Management", "/temp-queue/jobs"
_PRECISION = 500  # Due times are found to within this many ms, to which ActiveMQ itself rounds a job's start.
_IMMINENT = 2000  # A repeating job that is due within this many ms could fire at both brokers.
_MOST_PASSES = 40
_TERMS = ("DELAY", "PERIOD", "REPEAT", "CRON")

_CRON_RANGES = ((0, 59), (0, 23), (1, 31), (1, 12), (0, 6))
_DAY_OF_MONTH, _MONTH, _DAY_OF_WEEK = 2, 3, 4
_SHORTEST_MONTHS = {2: 28, 4: 30, 6: 30, 9: 30, 11: 30}


class _Job(NamedTuple):
    """One of ActiveMQ's scheduled jobs, as its scheduler lists it."""

    frame: Frame
    id: str
    destination: str
    sent: int  # ms since 1970, by its producer's clock
    wait: int  # ms before its first turn, or between a cron time and the turn
    period: int
    repeat: int
    cron: str

    @staticmethod
    def of(frame: Frame) -> "_Job":
        headers = frame.headers
        delay, period, repeat = (int(headers.get(f"AMQ_SCHEDULED_{name}", 0)) for name in _TERMS[:3])
        return _Job(
            frame,
            id=headers["scheduledJobId"],
            destination=headers.get("original-destination", ""),
            sent=int(headers.get("timestamp", 0)),
            wait=max(0, delay if delay > 0 else period),
            period=max(0, period),
            repeat=max(-1, repeat),
            cron=headers.get("AMQ_SCHEDULED_CRON", "").strip(),
        )

    def __str__(self) -> str:
        return f"the job {self.id} for {self.destination}"

    @property
    def place(self) -> str:
        """The heading under which the tally counts this job."""
        return f"scheduled for {self.destination}"

    @property
    def is_in_doubt(self) -> bool:
        return is_in_doubt(self.frame, Product.ACTIVEMQ)


class Jobs:
    """Surveys or moves the scheduled jobs of one ActiveMQ.

    `target_of` says where the jobs for a destination go here, or gives None if they are not wanted.
    """

    def __init__(
        self, link: Link, rules: Rules, api: Api, tally: Tally, target_of: Callable[[str], str | None]
    ) -> None:
        self._link = link
        self._rules = rules
        self._api = api
        self._tally = tally
        self._target_of = target_of
        self._refused: set[str] = set()
        # By default ActiveMQ converts what it lists, and one job that it cannot convert ends the connection.
        link.subscribe({"id": "jobs", "destination": _REPLIES, "transformation": UNCONVERTED})

    def survey(self) -> None:
        """Tells the tally which jobs would move and which would stay, and takes none."""
        for job in self._list():
            try:
                found = list(_shortfalls(job, _line(job, now_ms(), self._rules), self._rules))
            except ValueError as reason:
                self._tally.leave(str(job), str(reason))
            else:
                self._tally.add(job.place, 1, [*found, IN_DOUBT] if job.is_in_doubt else found)

    def move(self, stop: threading.Event) -> None:
        """Moves the jobs that exist now. One that fires during the search for its time needs another pass."""
        wanted = {job.id for job in self._list()}
        for _ in range(_MOST_PASSES):
            wanted -= self._refused
            if not (jobs := [job for job in self._list() if job.id in wanted]):
                return
            for due, found in self._by_due_time(jobs, 0, LATEST_TIME, now_ms()):
                self._move(due, found)
                if stop.is_set():
                    return
            if stop.wait(_PRECISION / 2000):
                return
        for job in self._list():
            if job.id in wanted and job.id not in self._refused:
                self._tally.leave(str(job), "it fires too often for its next time to be found")

    def _list(self, span: tuple[int, int] | None = None) -> list[_Job]:
        """Lists the wanted jobs, or with a span only those that are due within it."""
        listed = listing(self._link, _REPLIES, span)
        return [
            _Job.of(each) for each in listed if self._target_of(each.headers.get("original-destination", ""))
        ]

    def _by_due_time(
        self, jobs: list[_Job], first: int, last: int, now: int
    ) -> Iterator[tuple[int, list[_Job]]]:
        """Finds when jobs are due, by splitting the span from `first` to `last` until it is short.

        It yields the end of each short span, with the jobs that were just now seen to be due within it.
        """
        if not jobs:
            return
        ids = {job.id for job in jobs}
        if last - first < _PRECISION:
            yield last, [job for job in self._list((first, last)) if job.id in ids]
            return
        # Most jobs are due just after the wait that they asked for, or very soon, so those splits come first.
        likely = {job.sent + job.wait for job in jobs} | {now}
        splits = [at + more for at in likely for more in (0, _PRECISION) if first <= at + more < last]
        split = statistics.median_low(splits) if splits else (first + last) // 2
        early = {job.id for job in self._list((first, split))}
        yield from self._by_due_time([job for job in jobs if job.id in early], first, split, now)
        yield from self._by_due_time([job for job in jobs if job.id not in early], split + 1, last, now)

    def _move(self, due: int, jobs: list[_Job]) -> None:
        """Stores the jobs that are due at one time, and removes each from the source once it is stored.

        One that is about to fire is left for a later pass, if it has a later turn that is far enough off.
        """
        doubtful = [job.id for job in jobs if job.is_in_doubt]
        conversions = convert(self._link, doubtful, partial(_list_as_json, (due - _PRECISION, due)))
        for job in jobs:
            can_wait = job.cron or (job.repeat and job.period > 2 * _IMMINENT)
            if can_wait and abs(due - now_ms()) < _IMMINENT:
                continue
            try:
                whole = self._with_body(job, conversions.get(job.id))
                line = _line(whole, due, self._rules)
                if job.cron:
                    self._store_cron(job, line, due)
                else:
                    self._store(job, line | {"key": job_key(job.id, whole.frame.body)})
            except (ValueError, Refusal, Refused) as reason:
                self._refused.add(job.id)
                self._tally.leave(str(job), str(reason))
                continue
            remove(self._link, job.id)
            self._tally.add(job.place, 1, _shortfalls(job, line, self._rules))

    def _with_body(self, job: _Job, converted: Frame | None) -> _Job:
        """Returns the job with its whole body. Raises ValueError, with the reason, if that has not come."""
        if not job.is_in_doubt:
            return job
        if reason := reason_to_leave(converted, job.id, Product.ACTIVEMQ, take_empty=self._rules.take_empty):
            raise ValueError(reason)
        assert converted is not None
        return job._replace(frame=with_body_of(converted, job.frame))

    def _store(self, job: _Job, line: Line) -> None:
        for _ in importer(self._api).store(self._target_of(job.destination) or "", [line]):
            pass

    def _store_cron(self, job: _Job, line: Line, due: int) -> None:
        """Stores a cron job, but cancels it and raises ValueError unless it is due when it was there.

        Neither broker tells its time zone, so only the due times can show that the zones differ.
        """
        if not self._find_here(job):
            self._store(job, line)
        if not (here := self._find_here(job)):
            return  # It is firing.
        # ActiveMQ adds the wait to a job's first time, and older ones count `* * * * *` from any second.
        slack = (job.wait if job.repeat else 0) + (60_000 if job.cron == "* * * * *" else 0) + _IMMINENT
        if not due - slack <= here["due"] <= due:
            self._api.call("DELETE", f"scheduled/{segment(job.id)}")
            raise ValueError(
                f"{job.cron!r} is next due at {moment(due)} there, and at {moment(here['due'])} here."
                " Set `timezone` to ActiveMQ's; or if the job has yet to fire, run this again after it"
            )

    def _find_here(self, job: _Job) -> Any:
        """Returns the job as Hoofbeat lists it, or None."""
        jobs = self._api.items("scheduled", most_bytes=1)
        return next((each for each in jobs if each["headers"].get("scheduledJobId") == job.id), None)


def remove(link: Link, job_id: str) -> None:
    link.call(
        "SEND", {"destination": _MANAGEMENT, "AMQ_SCHEDULER_ACTION": "REMOVE", "scheduledJobId": job_id}
    )


def listing(link: Link, replies: str, span: tuple[int, int] | None) -> Iterator[Frame]:
    """Yields the jobs in the order in which they are due. A span includes both its ends."""
    request = {"destination": _MANAGEMENT, "AMQ_SCHEDULER_ACTION": "BROWSE", "reply-to": replies}
    if span:
        request |= {"ACTION_START_TIME": str(span[0]), "ACTION_END_TIME": str(span[1])}
    link.post("SEND", request)
    link.post("SEND", {"destination": replies})  # It comes back behind the answers.
    while True:
        frame = link.expect("jobs")
        link.post("ACK", {"id": frame.headers["ack"]})
        if "scheduledJobId" not in frame.headers:
            return
        yield frame


def _list_as_json(span: tuple[int, int], link: Link, ids: str) -> Iterator[tuple[str, Frame]]:
    """Yields the jobs with these ids, each beside its id, with their bodies converted to JSON.

    The answers go to a topic, since in a queue those that the selector turns down would block the rest.
    """
    replies, selector = "/temp-topic/jobs", f"scheduledJobId IN ({ids}) OR scheduledJobId IS NULL"
    link.subscribe({"id": "jobs", "destination": replies, "selector": selector, "transformation": AS_JSON})
    for frame in listing(link, replies, span):
        yield frame.headers["scheduledJobId"], frame


def _line(job: _Job, due: int, rules: Rules) -> Line:
    """Turns a job into a line to import. Raises ValueError, with the reason, if it cannot come across."""
    line = line_of(job.frame, Product.ACTIVEMQ, rules)
    headers = line["headers"]
    # The listing overwrites these, as it does `persistent`.
    for name in (
        "type",
        "original-destination",
        "original-message-id",
        *(f"AMQ_SCHEDULED_{x}" for x in _TERMS),
    ):
        headers.pop(name, None)
    headers["persistent"] = "true"
    if expires := int(headers.get("expires", 0)):  # Both brokers count a lifetime from each turn.
        headers["expires"] = str(now_ms() + expires - job.sent)
    if not job.cron:
        return line | {"due": due, "schedule": {"period": job.period, "repeat": _repeats_left(job, due)}}
    if job.id.count(":") < 3:  # The scheduler made it, with its parent's headers. A producer's id is longer.
        raise ValueError("it is the repeats of a cron job's last turn, which end by themselves")
    try:
        cron = standard_cron(job.cron)
    except ValueError as reason:
        raise ValueError(f"no standard cron entry fires as {job.cron!r} does, since {reason}") from None
    repeats = {"delay": job.wait, "period": job.period, "repeat": job.repeat} if job.repeat else {}
    return line | {"schedule": {"cron": cron, **repeats}}


def _repeats_left(job: _Job, due: int) -> int:
    """Returns how many repeats a job has left.

    ActiveMQ shows only how many were asked for, so the turns that it has had are told from the time.
    """
    if job.repeat <= 0 or not job.period:
        return job.repeat
    elapsed = due - (job.sent + job.wait) - 2 * _PRECISION
    return max(0, job.repeat - max(0, round(elapsed / job.period)))


def _shortfalls(job: _Job, line: Line, rules: Rules) -> Iterator[str]:
    """Yields what will not be as it was in a job, worded to follow a count of messages."""
    yield from shortfalls(line, rules)
    yield "losing a `type`, `transformation` or JMSXGroupID if it has one, since ActiveMQ lists none"
    if job.repeat > 0 and not job.cron:
        yield "whose remaining repeats are worked out from the time, which ActiveMQ's downtime makes too few"
    if job.cron and (cron := line["schedule"]["cron"]) != job.cron:
        yield f"with {job.cron!r}, which is {cron!r} in standard cron"


def standard_cron(entry: str) -> str:
    """Rewrites one of ActiveMQ's cron entries as a standard one that fires at the same times.

    It raises ValueError, with the reason, if no standard entry does so.
    """
    fields = entry.split()
    try:
        chosen = [_cron_values(text, *span) for text, span in zip(fields, _CRON_RANGES, strict=True)]
    except (ValueError, ZeroDivisionError):
        raise ValueError("it cannot be read") from None
    whole = [set(range(low, high + 1)) for low, high in _CRON_RANGES]
    if not all(values and values <= every for values, every in zip(chosen, whole, strict=True)):
        raise ValueError("a value is out of range for ActiveMQ, which then skips turns")
    if chosen[_DAY_OF_MONTH] != whole[_DAY_OF_MONTH] and chosen[_DAY_OF_WEEK] != whole[_DAY_OF_WEEK]:
        raise ValueError("with both a day of the month and a day of the week, ActiveMQ follows neither rule")
    too_short = {month for month, days in _SHORTEST_MONTHS.items() if days < min(chosen[_DAY_OF_MONTH])}
    if chosen[_MONTH] != whole[_MONTH] and chosen[_MONTH] & too_short:
        raise ValueError("in a month that lacks the day, ActiveMQ fires in the next one")
    standard = []
    for text, values, every in zip(fields, chosen, whole, strict=True):
        if values == every:
            standard.append("*")
        elif "/" in text:  # A step means something else in standard cron, so its values are listed.
            standard.append(",".join(map(str, sorted(values))))
        else:
            standard.append(text)
    return " ".join(standard)


def _cron_values(text: str, low: int, high: int) -> set[int]:
    """Returns the values that one field of a cron entry chooses, as ActiveMQ reads it.

    There a step applies to the whole list before it, and keeps the values that it divides.
    """
    listed, _, step = text.partition("/")
    values: set[int] = set()
    for part in listed.split(","):
        first, _, last = (f"{low}-{high}" if part in ("*", "?") else part).partition("-")
        values.update(range(int(first), int(last or first) + 1))
    return {value for value in values if value % int(step or 1) == 0}
