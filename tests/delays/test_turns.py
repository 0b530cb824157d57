"""The arithmetic of a job's turns."""

from datetime import UTC

import pytest

from broker.model import envelope
from broker.model.destination import Destination, Kind
from broker.model.job import Job
from broker.model.message import Message
from broker.model.schedule import Schedule

MINUTE = 60_000


def job_with(key="k", **schedule):
    return Job([Destination(Kind.QUEUE, "a")], Schedule(**schedule), MINUTE, 0, False, 0, key)


def deliveries(job, count):
    """Fires the job on time, storing and reading it at each step. Returns the seconds of its first copies."""
    times = []
    while job and len(times) < count:
        job = Job.of(envelope.unpack(job.wrap(Message({}), next(envelope.message_ids()))))
        times += [job.due // 1000] * job.sends_a_copy
        job = job.after(job.due, UTC)
    return times


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"period": 1000, "repeat": 2}, [60, 61, 62]),
        ({"period": 1000, "repeat": -1}, [60, 61, 62, 63, 64]),
        ({"cron": "* * * * *"}, [60, 120, 180, 240, 300]),
        ({"cron": "* * * * *", "delay": 5000}, [65, 125, 185, 245, 305]),
        ({"cron": "* * * * *", "period": 1000, "repeat": 1}, [60, 61, 120, 121, 180]),
        ({"cron": "* * * * *", "delay": 5000, "period": 1000, "repeat": 1}, [65, 66, 125, 126, 185]),
        ({"cron": "* * * * *", "period": 40_000, "repeat": 2}, [60, 100, 140, 180, 220]),
    ],
)
def test_a_job_with_a_key_takes_every_step_itself(schedule, expected):
    assert deliveries(job_with(**schedule), 5) == expected


def test_a_cron_job_with_no_key_hands_each_run_on():
    job = job_with("", cron="* * * * *", delay=5, period=40_000, repeat=2)
    assert (job.handed_on, job.after(MINUTE, UTC).due) == (Schedule(0, 5, 40_000, 2), 2 * MINUTE)


@pytest.mark.parametrize(("late", "wait"), [(300, 700), (5000, 1000), (-5000, 1000)])
def test_missed_turns_are_not_made_up_and_no_wait_is_longer_than_the_period(late, wait):
    now = MINUTE + late
    assert job_with(period=1000, repeat=-1).after(now, UTC).due == now + wait
