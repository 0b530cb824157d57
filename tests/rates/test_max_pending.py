"""max_pending, on two nodes."""

import time

import pytest

from tests.support.jobs import on_queues
from tests.support.layouts import JOBS, runs_on
from tests.support.servers import eventually
from tests.support.talk import numbers, send_each, work
from tests.support.wire import texts

pytestmark = pytest.mark.cluster
layout = runs_on(JOBS)


def held_by(workers, count):
    """Waits until the workers have so many new messages between them, and returns each with its worker."""
    held = []

    def has_enough():
        held.extend((worker, message) for worker in workers for message in worker.gather(0.001))
        return len(held) >= count

    eventually(has_enough)
    return held


@pytest.mark.parametrize(
    ("jobs", "feature"),
    [("queue", ""), ("topic", ""), ("stream", ""), ("queue", "groups"), ("queue", "selectors")],
    indirect=["jobs"],
)
def test_no_more_are_in_flight_over_all_nodes(jobs, producer, feature):
    jobs = jobs("three")
    workers = [jobs.worker({"selector": "priority = 4"} if feature == "selectors" else {}) for _ in range(4)]
    messages = [(n, {"JMSXGroupID": int(n) % 7} if feature == "groups" else {}) for n in numbers(15)]
    send_each(producer, jobs.destination, messages)

    held, done = held_by(workers, 3), []
    while held:
        held += held_by(workers, 0)
        assert len(held) == min(3, 15 - len(done))
        worker, message = held.pop(0)
        worker.ack(message)
        done.append(message.text)
        held += held_by(workers, int(len(done) + len(held) < 15))

    assert sorted(done, key=int) == numbers(15)


@on_queues
def test_its_places_go_round_the_workers(jobs, producer):
    jobs = jobs("single")
    workers = [jobs.worker() for _ in range(4)]
    producer.send_all(jobs.destination, numbers(80))

    shares = work(workers, 80)

    assert min(map(len, shares)) >= 10


@on_queues
@pytest.mark.parametrize("way", ["nack", "reject", "commit", "drop", "kill"])
def test_a_place_comes_back_however_its_message_leaves(jobs, producer, rig, request, way):
    jobs = jobs("single")
    node = request.getfixturevalue("doomed") if way == "kill" else None
    first = jobs.worker(client=node and rig.connect(node))
    producer.send_all(jobs.destination, "ab")
    message = first.message()
    first.unsubscribe("jobs", {"drain": "true"})
    second = jobs.worker()
    second.expect_silence(0.05)

    if way in ("nack", "reject"):
        first.nack(message, {"x-delay": 60_000} if way == "nack" else {"requeue": "false"})
    elif way == "commit":
        first.ack(message, transaction := first.begin())
        first.commit(transaction)
    else:
        node.kill() if node else first.drop()

    assert second.message().text == ("a" if way in ("drop", "kill") else "b")
    second.expect_silence(0.05)


@on_queues
@pytest.mark.skipif("config.getoption('cluster')", reason="it reads the figures of a single Redis")
def test_a_full_queue_costs_redis_nothing_while_it_waits(jobs, producer, redis):
    jobs = jobs("single")
    worker = jobs.worker({"selector": "priority = 4"})
    producer.send_all(jobs.destination, "ab")
    worker.message()

    def batches():
        return redis.client.info("commandstats")["cmdstat_evalsha"]["calls"]

    before = batches()
    time.sleep(0.3)
    assert batches() - before < 60


@on_queues
def test_auto_consumers_get_everything(jobs, producer):
    jobs = jobs("single")
    worker = jobs.worker(ack="auto")
    producer.send_all(jobs.destination, numbers(20))
    assert texts(worker.messages(20)) == numbers(20)
