"""Moves Hoofbeat's delayed messages and scheduled jobs out to another broker.

Each is sent with its schedule, and then cancelled here. Its key lets the next run see that it has been sent.
"""

import contextlib
import threading
import uuid
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import cached_property
from http import HTTPStatus
from typing import Any

from cronsim import CronSim

from broker.bridge.bodies import UNCONVERTED
from broker.bridge.errors import Refused
from broker.bridge.lines import Line
from broker.bridge.link import Link
from broker.bridge.source import Peer, Product
from broker.bridge.targets import KEY_HEADER, Sender, key_to_send
from broker.cli.api import Api, Refusal, segment
from broker.cli.display import moment
from broker.cli.migrate.jobs import listing, remove, standard_cron
from broker.cli.migrate.tally import Tally
from broker.model.job import JOB_ID_HEADER, REFUSAL_HEADER
from broker.model.message import LATEST_TIME, now_ms
from broker.model.schedule import FOREVER

_REPLIES = "/temp-queue/jobs"
_IMMINENT = 2000  # What is due within this many ms is let fire first, or it could do so at both brokers.
_SLACK = 2000  # The target's time for a cron job may differ from ours by so many ms.
_WHOLE = 2**30  # No body has more bytes than this.
_PROBE_DELAY = 3_600_000  # ms


class Schedules:
    """Surveys or moves what waits for its time in the Hoofbeat that `api` and `link` lead to.

    `target_of` says where the messages for a destination go, or gives None if they are not wanted.
    """

    def __init__(
        self,
        link: Link,
        api: Api,
        into: Peer,
        sender: Sender,
        tally: Tally,
        target_of: Callable[[str], str | None],
    ) -> None:
        self._link = link
        self._api = api
        self._into = into
        self._sender = sender
        self._tally = tally
        self._target_of = target_of
        self._refused: set[str] = set()
        link.subscribe({"id": "jobs", "destination": _REPLIES})

    def survey(self) -> None:
        """Tells the tally what would move and what would stay, and takes nothing."""
        for listed, _, _ in self._movable():
            self._count(listed)

    def move(self, stop: threading.Event) -> None:
        """Moves what is scheduled now. A job that was about to fire gets a second pass, after it has."""
        self._sender.close()  # Nothing has kept its connection alive since the last call.
        if self._move_pass(stop, waits=True) and not stop.wait(_IMMINENT / 1000):
            self._move_pass(stop, waits=False)

    def _move_pass(self, stop: threading.Event, *, waits: bool) -> bool:
        """Moves what it can, and returns whether it has passed over anything that is about to fire."""
        has_passed_over, sent_before = False, None
        for listed, address, line in self._movable():
            if stop.is_set():
                break
            if sent_before is None:
                sent_before = self._jobs_there()
            is_sent = key_to_send(line["key"]) in sent_before
            if line["due"] < now_ms() + _IMMINENT and not is_sent:
                has_passed_over = True
                # A queue's message is left to its drain. A job that fires this often has no better moment.
                if waits or listed["job"]["is_in_queue"]:
                    continue
            try:
                if not is_sent:
                    list(self._sender.store(address, [line]))
                self._check_time(line)
            except (Refused, ValueError) as reason:
                self._leave(listed, str(reason))
                continue
            self._cancel(listed)
            self._count(listed)
        return has_passed_over

    def _movable(self) -> Iterator[tuple[Any, str, Line]]:
        """Yields what is wanted and can go, as it is listed, with its address at the target and its line."""
        seen = set(self._refused)  # A job that fires meanwhile is listed again.
        for listed in self._api.items("scheduled", kind="all", most_bytes=_WHOLE):
            self._link.keep_alive()
            addresses = [self._target_of(each) or "" for each in listed["job"]["destinations"]]
            if _key_of(listed) in seen or not any(addresses):
                continue
            seen.add(_key_of(listed))
            try:
                if not all(addresses):
                    raise ValueError("it is also for a destination that is not being moved")
                line = self._line(listed)
            except ValueError as reason:
                self._leave(listed, str(reason))
            else:
                yield listed, ",".join(addresses), line

    def _line(self, listed: Any) -> Line:
        """Turns what is listed into a line. Raises ValueError, with the reason, if it cannot go."""
        job, product = listed["job"], self._into.product
        if not all(each.startswith(("/queue/", "/topic/")) for each in job["destinations"]):
            raise ValueError("of the scheduled messages, only those for queues and topics can be moved")
        if product is Product.RABBITMQ:
            raise ValueError(
                "RabbitMQ takes no delays over STOMP. --follow moves a queue's messages once due"
            )
        if product is Product.ARTEMIS and (job["cron"] or job["repeat"] or len(job["destinations"]) > 1):
            raise ValueError(
                "Artemis has no repeats or composites. --follow moves a queue's messages once due"
            )
        if product is Product.ACTIVEMQ and not self._has_scheduler:
            raise ValueError("ActiveMQ would deliver it at once, since its schedulerSupport is off")
        if product is Product.ACTIVEMQ and job["repeat"] == FOREVER:
            raise ValueError("ActiveMQ takes no endless repeats over STOMP; a cron entry may do instead")
        schedule = {"period": job["period"], "repeat": job["repeat"]} if job["repeat"] else {}
        if job["cron"]:
            cron = activemq_cron(job["cron"]) if product is Product.ACTIVEMQ else job["cron"]
            schedule |= {"cron": cron, "delay": self._cron_delay(job["id"])}
            if product is Product.ACTIVEMQ and (schedule["delay"] or job["repeat"]):
                raise ValueError("ActiveMQ times the delay and repeats of a cron job differently")
        headers = {name: text for name, text in listed["headers"].items() if name != REFUSAL_HEADER}
        line = {name: listed[name] for name in ("body", "encoding")}
        due = listed["due"] or now_ms()
        if job["lifetime"]:
            headers["expires"] = str(min(due + job["lifetime"], LATEST_TIME))
        return line | {"headers": headers, "due": due, "schedule": schedule, "key": _key_of(listed)}

    def _cron_delay(self, job_id: str) -> int:
        """Returns the wait after each of a cron job's times, which only the scheduler's topic shows."""
        if job_id not in self._delays:
            del self._delays
        return self._delays.get(job_id, 0)

    @cached_property
    def _delays(self) -> dict[str, int]:
        listed = (frame.headers for frame in listing(self._link, _REPLIES, None))
        return {each[JOB_ID_HEADER]: int(each.get("AMQ_SCHEDULED_DELAY", 0)) for each in listed}

    def _cancel(self, listed: Any) -> None:
        try:
            self._api.call("DELETE", f"scheduled/{segment(listed['job']['id'])}")
        except Refusal as refusal:
            if refusal.status != HTTPStatus.NOT_FOUND:
                raise
            self._tally.add(
                _place(listed), 0, ["that fell due or was cancelled on the way, and is at the target too"]
            )

    def _count(self, listed: Any) -> None:
        self._tally.add(_place(listed), 1, [])

    def _leave(self, listed: Any, reason: str) -> None:
        self._refused.add(_key_of(listed))
        self._tally.leave_message(f"what is {_place(listed)}", listed["id"], reason)

    # The target's scheduler

    @contextlib.contextmanager
    def _scheduler(self) -> Iterator[Link]:
        with Link(self._into.address) as link:
            link.subscribe({"id": "jobs", "destination": _REPLIES, "transformation": UNCONVERTED})
            yield link

    @cached_property
    def _has_scheduler(self) -> bool:
        """Whether ActiveMQ holds back a delayed message, which is tried on a temporary topic."""
        probe = uuid.uuid4().hex
        with self._scheduler() as link:
            link.call(
                "SEND",
                {
                    "destination": "/temp-topic/probe",
                    "AMQ_SCHEDULED_DELAY": str(_PROBE_DELAY),
                    "probe": probe,
                },
            )
            held = [each for each in listing(link, _REPLIES, None) if each.headers.get("probe") == probe]
            for each in held:
                remove(link, each.headers[JOB_ID_HEADER])
        return bool(held)

    def _jobs_there(self, span: tuple[int, int] | None = None) -> dict[str, str]:
        """Returns the ids of the target's jobs by key. Artemis lists none, but skips a repeated key."""
        if not self._into.product.can_browse:
            return {}
        with self._scheduler() as link:
            listed = (frame.headers for frame in listing(link, _REPLIES, span))
            return {each.get(KEY_HEADER, ""): each[JOB_ID_HEADER] for each in listed}

    def _check_time(self, line: Line) -> None:
        """Takes a cron job back from the target, and raises ValueError, unless it is due when it is here."""
        cron, due, key = line["schedule"].get("cron"), line["due"], key_to_send(line["key"])
        if not cron:
            return
        slack = _SLACK + (60_000 if cron == "* * * * *" else 0)  # Old ActiveMQs begin at any second.
        if key in self._jobs_there((due - slack, due + slack)):
            return
        if job_id := self._jobs_there().get(key):
            with self._scheduler() as link:
                remove(link, job_id)
        raise ValueError(
            f"{cron!r} is next due at {moment(due)} here, and at another time in {self._into.product}."
            " Give that the zone of `timezone`; or run this again after the job has fired"
        )


def _key_of(listed: Any) -> str:
    return f"job {listed['job']['id']} {listed['job']['destinations']}"


def _place(listed: Any) -> str:
    return f"scheduled for {','.join(listed['job']['destinations'])}"


def activemq_cron(entry: str) -> str:
    """Rewrites a standard cron entry in plain lists of values, which ActiveMQ reads as everyone does.

    It raises ValueError, with the reason, if ActiveMQ would still fire at other times.
    """
    read = CronSim(entry.replace("?", "*"), datetime.now(UTC))
    fields = []
    for values, count in (
        (read.minutes, 60),
        (read.hours, 24),
        (read.days, 31),
        (read.months, 12),
        (read.weekdays, 7),
    ):
        if not all(isinstance(value, int) and value >= 0 for value in values):
            raise ValueError(f"ActiveMQ has no way to say {entry!r}")
        chosen = sorted(
            {value % 7 for value in values if isinstance(value, int)} if values is read.weekdays else values
        )
        fields.append("*" if len(chosen) == count else ",".join(map(str, chosen)))
    try:
        if not read.day_and and "*" in (fields[2], fields[4]):  # Either day will do, and one is every day.
            fields[2] = fields[4] = "*"
        return standard_cron(" ".join(fields))
    except ValueError as reason:
        raise ValueError(f"ActiveMQ cannot fire as {entry!r} does, since {reason}") from None
