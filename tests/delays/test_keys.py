"""A replace-id names a job of any kind, on two nodes."""

import contextlib
import itertools
import time

import pytest

from tests.support.layouts import JOBS, runs_on
from tests.support.servers import eventually
from tests.support.stored import key
from tests.support.talk import EACH
from tests.support.wire import Silence, now_ms, texts

pytestmark = pytest.mark.cluster
layout = runs_on(JOBS)

HOUR = 3_600_000
KEY = {"replace-id": "report"}
DELAYED = {**KEY, "x-delay": HOUR}
HOURLY = {**KEY, "AMQ_SCHEDULED_DELAY": HOUR, "AMQ_SCHEDULED_PERIOD": HOUR, "AMQ_SCHEDULED_REPEAT": -1}
CRON = {**KEY, "AMQ_SCHEDULED_CRON": "0 0 29 2 *"}
KINDS = {"delayed": DELAYED, "repeating": HOURLY, "cron": CRON}
WAITING_JOBS = "hb:delayed:{~system/scheduler}"


@pytest.fixture(params=["queue", "topic"])
def destination(request, name, connect):
    yield f"/{request.param}/{name}"
    connect().send(f"/{request.param}/{name}", "", {"cancel-id": "report"})


@pytest.fixture
def scheduled(redis, name, queue):
    """scheduled() gives the last letter of each message that waits for this test, and when it is due."""

    def scheduled():
        jobs = redis.client.zrange(WAITING_JOBS, 0, -1, withscores=True)
        delayed = redis.client.zrange(key("delayed", queue), 0, -1, withscores=True)
        own = [job for job in jobs if name.encode() in job[0]]
        return [(chr(item[-1]), due) for item, due in own + delayed]

    return scheduled


@pytest.mark.parametrize(("first", "second"), [*itertools.product(KINDS, KINDS)])
def test_a_scheduled_message_replaces_one_of_any_kind(connect, destination, scheduled, first, second):
    for body, kind in ("a", first), ("b", second), ("c", second):
        connect().send(destination, body, KINDS[kind])

    assert [body for body, _ in scheduled()] == ["c"]


def test_kinds_replace_each_other_within_one_write(producer, destination, scheduled):
    for body, headers in zip("abcd", (CRON, DELAYED, HOURLY, DELAYED)):
        producer.post("SEND", {"destination": destination, **headers}, body)
    producer.send("/topic/unheard", "")

    assert [body for body, _ in scheduled()] == ["d"]


def test_a_key_is_for_one_destination(producer, queue, topic, scheduled):
    for destination in queue, topic, f"{topic}.b":
        producer.send(destination, "a", CRON)
    assert len(scheduled()) == 3
    producer.send(f"{queue},{topic},{topic}.b", "", {"cancel-id": "report"})


@pytest.mark.parametrize("repeats", [1, 3], ids=["alone", "in a run"])
def test_a_message_for_now_replaces_a_delayed_one_and_leaves_a_repeating_job(
    producer, destination, scheduled, repeats
):
    producer.send(destination, "a", DELAYED)
    producer.send_all(destination, ["now"] * repeats, KEY)
    assert scheduled() == []

    producer.send(destination, "b", CRON)
    producer.send_all(destination, ["now"] * repeats, KEY)
    assert [body for body, _ in scheduled()] == ["b"]


def test_an_unchanged_schedule_keeps_its_turn_and_a_changed_one_does_not(connect, destination, scheduled):
    connect().send(destination, "a", HOURLY)
    ((_, due),) = scheduled()
    time.sleep(0.01)

    connect().send(destination, "b", HOURLY)
    assert scheduled() == [("b", due)]

    connect().send(destination, "c", {**HOURLY, "AMQ_SCHEDULED_PERIOD": 2 * HOUR})
    assert scheduled()[0][1] > due


def test_a_schedule_that_replaces_nothing_has_a_turn_of_its_own(producer, destination, scheduled):
    producer.send(destination, "a", HOURLY)
    time.sleep(0.01)

    producer.send(destination, "b", {**HOURLY, "replace-existing": "false"})

    due = dict(scheduled())
    assert due["b"] > due["a"]


def test_a_delay_that_is_sent_again_begins_again(producer, destination, scheduled):
    producer.send(destination, "a", DELAYED)
    ((_, due),) = scheduled()
    time.sleep(0.01)
    producer.send(destination, "b", DELAYED)
    assert scheduled()[0][1] > due


def test_sending_it_again_neither_fires_it_nor_takes_the_copy_that_waits(producer, queue, drain, scheduled):
    at_once = {**HOURLY, "AMQ_SCHEDULED_DELAY": 0}
    producer.send(queue, "a", at_once)
    eventually(lambda: any(due > now_ms() for _, due in scheduled()))

    producer.send(queue, "b", at_once)

    assert (texts(drain(queue)), [body for body, _ in scheduled()]) == (["a"], ["b"])
    producer.send(queue, "", {"cancel-id": "report"})


def test_no_turn_is_lost_or_doubled_however_often_it_is_sent_again(connect, subscriber, topic, api, name):
    """The SENDs find the job delayed, ready and held. They stop in good time, lest one begin it afresh."""
    reader, senders = subscriber(topic), [connect(), connect()]
    schedule, copies = {**KEY, "AMQ_SCHEDULED_PERIOD": 2, "AMQ_SCHEDULED_REPEAT": 199}, []
    for number in range(3000):
        senders[number % 2].send(topic, str(number), schedule)
        with contextlib.suppress(Silence):
            copies.append(reader.message(0.001))
        if len(copies) > 100:
            break
    assert len(copies) > 100
    copies += reader.messages(200 - len(copies))

    eventually(lambda: not api.items("scheduled", search=name))
    reader.expect_silence()
    assert copies[-1].text == str(number)


def test_a_turn_that_a_worker_sends_back_for_later_leaves_the_job(producer, subscriber, queue, scheduled):
    worker = subscriber(queue, EACH)
    producer.send(queue, "a", {**HOURLY, "AMQ_SCHEDULED_DELAY": 0})
    turn = worker.message()

    worker.send(queue, "r", {**DELAYED, "scheduledJobId": turn["scheduledJobId"]})

    assert [body for body, _ in scheduled()] == ["a", "r"]
    producer.send(queue, "", {"cancel-id": "report"})
