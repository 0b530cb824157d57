"""ActiveMQ's scheduler topic. Each case also runs on the real broker."""

import pytest

from tests.support.scheduler_topic import HOUR, ask, jobs_for
from tests.support.servers import eventually
from tests.support.wire import now_ms, texts

DIALECT = "activemq"


@pytest.fixture(params=["queue", "topic"])
def destination(request, name, connect):
    yield f"/{request.param}/{name}"
    ask(connect(), "REMOVEALL")


def test_browse_shows_each_job_with_its_schedule_and_leaves_it(producer, consumer, destination):
    repeats = {"AMQ_SCHEDULED_DELAY": 2 * HOUR, "AMQ_SCHEDULED_PERIOD": HOUR, "AMQ_SCHEDULED_REPEAT": 3}
    producer.send(destination, "repeats", repeats)
    producer.send(destination, "once", {"AMQ_SCHEDULED_DELAY": HOUR, "colour": "red", "persistent": "true"})
    producer.send(destination, "cron", {"AMQ_SCHEDULED_CRON": "0 0 1 1 *"})

    shown = {job.text: job for job in jobs_for(consumer, destination)}

    assert shown["once"].headers.items() >= {"colour": "red", "type": "Advisory"}.items()
    assert abs(int(shown["once"]["AMQ_SCHEDULED_DELAY"]) - HOUR) < 1000
    assert shown["repeats"].headers.items() >= {name: str(value) for name, value in repeats.items()}.items()
    assert shown["cron"]["AMQ_SCHEDULED_CRON"] == "0 0 1 1 *"
    ids = {job["scheduledJobId"] for job in jobs_for(consumer, destination)}
    assert ids == {job["scheduledJobId"] for job in shown.values()}
    assert len(ids) == 3


def test_remove_takes_one_job_and_ignores_an_id_that_is_unknown(producer, consumer, destination):
    producer.send_all(destination, "ab", {"AMQ_SCHEDULED_DELAY": HOUR})
    (job,) = (each for each in jobs_for(consumer, destination) if each.text == "a")

    for _ in range(2):
        ask(producer, "REMOVE", scheduledJobId=job["scheduledJobId"])

    assert texts(jobs_for(consumer, destination)) == ["b"]


def test_a_delivered_turn_names_the_job_to_remove(producer, consumer, subscriber, destination):
    reader = subscriber(destination)
    producer.send(
        destination,
        "tick",
        {"AMQ_SCHEDULED_DELAY": 1, "AMQ_SCHEDULED_PERIOD": HOUR, "AMQ_SCHEDULED_REPEAT": 9},
    )
    turn = reader.message()
    eventually(lambda: jobs_for(consumer, destination))

    ask(producer, "REMOVE", scheduledJobId=turn["scheduledJobId"])

    assert jobs_for(consumer, destination) == []


def test_a_range_of_times_limits_browse_and_removeall(producer, consumer, destination):
    for hours in 1, 3, 5:
        producer.send(destination, str(hours), {"AMQ_SCHEDULED_DELAY": hours * HOUR})
    middle = {"ACTION_START_TIME": now_ms() + 2 * HOUR, "ACTION_END_TIME": now_ms() + 4 * HOUR}
    assert texts(jobs_for(consumer, destination, **middle)) == ["3"]

    ask(producer, "REMOVEALL", **middle)
    assert texts(jobs_for(consumer, destination)) == ["1", "5"]

    ask(producer, "REMOVEALL")
    assert jobs_for(consumer, destination) == []


def test_removeall_leaves_what_is_ready(producer, subscriber, queue):
    producer.send(queue, "ready")
    ask(producer, "REMOVEALL")
    assert subscriber(queue).message().text == "ready"
