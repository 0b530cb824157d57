"""A message that waits in the scheduler's queue, and the arithmetic of its turns.

A job's terms are JSON in one header, and never change. Its *turn* is in another: when it is next due, how
many steps it has taken, and a digest of its schedule. store/lua/jobs.lua copies that header from a job to
its replacement, if the two have one schedule.
"""

import contextlib
import hashlib
import json
from dataclasses import asdict, dataclass, replace
from datetime import tzinfo

from broker.model.destination import Destination, Kind
from broker.model.envelope import Envelope, pack
from broker.model.message import LATEST_TIME, REPLACE_HEADER, USER_HEADER, Flag, Message
from broker.model.schedule import FOREVER, Schedule, next_cron_time

JOBS = Destination(Kind.SYSTEM, "scheduler")
JOB_ID_HEADER, REFUSAL_HEADER = "scheduledJobId", "scheduledJobRefusal"
TERMS_HEADER, TURN_HEADER = "hoofbeat-job", "hoofbeat-turn"


def job_key(replace_id: str, destination: Destination, *, repeats: bool) -> str:
    """Returns the replace-id that a job has in the scheduler's queue, which all destinations share.

    A job that repeats has a key of its own, because a message that is sent for now leaves it alone.
    """
    return json.dumps([replace_id, destination.path, *(["repeats"] if repeats else [])])


@dataclass(frozen=True, slots=True)
class Job:
    """What is needed to fire a job, apart from its message. Times are in ms.

    A *step* is one firing. Each time that a cron entry names begins a *run*, which is the schedule's delay
    and repeats. A job with a key takes those steps itself, so that the key names all that is to come. One
    with no key hands each run to a job of its own, and so its runs may overlap.
    """

    destinations: list[Destination]
    schedule: Schedule
    due: int
    lifetime: int  # Each copy has so many ms before it expires. With 0 it never does.
    retain: bool
    flags: int
    replace_id: str = ""  # This is its key, and each copy's replace-id.
    user: str = ""  # This user scheduled it, if any did.
    step: int = 0  # It has taken so many steps, or with a cron entry so many of this run.

    # As it is stored

    @staticmethod
    def of(stored: Envelope) -> "Job | None":
        """Returns the job that a message of the scheduler's queue is, or None if it is malformed."""
        with contextlib.suppress(ValueError, KeyError, TypeError):
            headers = stored.headers()
            terms = json.loads(headers[TERMS_HEADER])
            terms["destinations"] = [*map(Destination.at, terms["destinations"])]
            terms["schedule"] = Schedule(**terms["schedule"])
            if terms.get("user") is None:  # In format 1, only a header says who.
                terms["user"] = headers.get(USER_HEADER, "")
            if TURN_HEADER in headers:  # Before format 3, the terms were written anew for each turn.
                terms["due"], terms["step"] = map(int, headers[TURN_HEADER].split()[:2])
            return Job(**terms)
        return None

    def wrap(self, message: Message, message_id: bytes, sent: int = 0) -> bytes:
        """Returns the envelope in which the job waits with its message."""
        terms = asdict(self) | {"destinations": [each.path for each in self.destinations]}
        del terms["step"]
        digest = hashlib.sha1(json.dumps(terms["schedule"]).encode(), usedforsecurity=False).hexdigest()
        headers = {
            **message.headers,
            TERMS_HEADER: json.dumps(terms),
            TURN_HEADER: f"{self.due} {self.step} {digest}",
        }
        if self.replace_id:
            repeats = not self.schedule.is_once
            headers[REPLACE_HEADER] = job_key(self.replace_id, self.destinations[0], repeats=repeats)
        flags = Flag.REPLACEABLE if self.replace_id else 0
        return pack(Message(headers, message.body, message.priority, flags=flags), message_id, sent)

    def unwrap(self, stored: Envelope) -> Message:
        """Returns the job's message, without the headers that only the scheduler needs."""
        message = stored.message()
        for name in TERMS_HEADER, TURN_HEADER, REFUSAL_HEADER:
            message.headers.pop(name, None)
        if self.replace_id:
            message.headers[REPLACE_HEADER] = self.replace_id
        job_id = message.headers.get(JOB_ID_HEADER) or stored.id.decode()
        return replace(message, retain=self.retain, flags=self.flags, job_id=job_id)

    # Its turns

    @property
    def _begins_with_a_wait(self) -> bool:
        """Whether the first step of a run sends nothing, since the run's delay comes after it."""
        return bool(self.schedule.cron and self.replace_id and self.schedule.delay)

    @property
    def sends_a_copy(self) -> bool:
        """Whether the step that is due sends the message."""
        return self.step > 0 or not self._begins_with_a_wait

    @property
    def handed_on(self) -> Schedule | None:
        """The schedule with which this step's copy is sent, if that stands for a whole run."""
        run = replace(self.schedule, at=0, cron="")
        return run if self.schedule.cron and not self.replace_id and (run.delay or run.repeat) else None

    @property
    def repeats_left(self) -> int:
        """How many deliveries follow the next one, or with a cron entry how many follow each run's first."""
        schedule = self.schedule
        return schedule.repeat if schedule.cron or schedule.repeat == FOREVER else schedule.repeat - self.step

    @property
    def wait(self) -> int | None:
        """How long the job was to wait for this step, or None if the step is for a fixed time."""
        schedule = self.schedule
        if self.step == 0:
            return None if schedule.at or schedule.cron else schedule.delay
        return schedule.delay if self.step == 1 and self._begins_with_a_wait else schedule.period

    def after(self, now: int, zone: tzinfo) -> "Job | None":
        """Returns the job as it is once the step that is due has been taken, or None if that is its last."""
        schedule = self.schedule
        last_step = 0 if self.handed_on else schedule.repeat + self._begins_with_a_wait
        if self.step < last_step or schedule.repeat == FOREVER:
            following = replace(self, step=self.step + 1)
            # Missed turns are not made up in a burst, and no change of the clock makes a wait longer.
            wait = following.wait or 0
            left = self.due + wait - now
            return replace(following, due=min(now + (left if 0 < left < wait else wait), LATEST_TIME))
        if schedule.cron:
            return replace(self, due=next_cron_time(schedule.cron, max(now, self.due), zone), step=0)
        return None
