"""Deliveries are never early for max_rate. benchmarks/max_rate.py measures how close to it they keep."""

import time

import pytest
from pydantic import ValidationError

from broker.config.policy_table import PolicyTable
from tests.support.jobs import on_queues
from tests.support.layouts import JOBS, runs_on
from tests.support.servers import eventually
from tests.support.talk import numbers, send_each, work
from tests.support.users import reload
from tests.support.wire import texts

pytestmark = pytest.mark.cluster
layout = runs_on(JOBS)


BURST = 3  # what 40 a second lets go at once after a rest


@pytest.mark.parametrize("headers", [{}, {"JMSXGroupID": "g"}], ids=["plain", "grouped"])
def test_the_rate_holds_over_all_nodes(jobs, producer, headers):
    jobs = jobs("paced")
    workers, start = [jobs.worker(), jobs.worker()], time.monotonic()
    producer.send_all(jobs.destination, numbers(40 + BURST), headers)

    shares = work(workers, 40 + BURST)

    assert time.monotonic() - start >= 1
    assert sorted(texts(shares[0] + shares[1]), key=int) == numbers(40 + BURST)


@on_queues
def test_retries_count(jobs, producer):
    jobs = jobs("paced")
    worker, start = jobs.worker({"activemq.maximumRedeliveries": -1}), time.monotonic()
    producer.send(jobs.destination, "job")

    for _ in range(20 + BURST):
        worker.nack(worker.message(), {"x-delay": 0})

    assert time.monotonic() - start >= 0.5


@on_queues
def test_a_selective_consumer_is_served_from_behind_a_backlog(jobs, producer):
    jobs = jobs("paced")
    send_each(producer, jobs.destination, [(n, {"kind": int(n) % 100}) for n in numbers(1000)])

    assert texts(jobs.worker({"selector": "kind = '7'"}).messages(10)) == numbers(1000)[7::100]


@on_queues
def test_a_kill_gives_no_fresh_allowance_and_listings_say_why_messages_wait(jobs, producer, rig, doomed, api):
    jobs = jobs("slow")
    name = jobs.destination.split("/")[2]
    producer.send_all(jobs.destination, "ab")
    worker = jobs.worker(client=rig.connect(doomed))
    worker.ack(worker.message())
    doomed.kill()

    jobs.worker().expect_silence(1)

    assert api.do("GET", f"queues/{name}")["rate_limited"]
    assert "rate limited" in api.output("queues", name)


def test_it_waits_without_polling_and_a_reload_changes_it(rig, queue):
    redis, policy = rig.redis(), '[[queues]]\nmatch = ">"\nmax_rate = "{}"\n'
    broker = rig.broker(redis=redis.url, config=policy.format("1/h"), lease="10m")
    rig.connect(broker).send_all(queue, "abc")
    worker = rig.subscriber(broker, queue)
    assert texts(worker.gather(1)) == ["a"]

    def count_claims():
        redis.client.echo("over")
        commands = iter(lambda: monitor.next_command()["command"], "ECHO over")
        return sum(command.startswith("HLEN hb:demand:") for command in commands)  # Every claim has one.

    with redis.client.monitor() as monitor:
        worker.expect_silence(2.5)
        assert count_claims() == 0

        reload(broker, policy.format("100/s"))
        assert texts(worker.messages(2)) == ["b", "c"]
        assert count_claims() > 0


@on_queues
def test_a_queue_below_its_rate_is_not_shown_as_limited(jobs, producer, api):
    jobs = jobs("paced")
    worker = jobs.worker()
    producer.send(jobs.destination, "job")
    worker.message()

    assert (
        eventually(lambda: api.do("GET", f"queues/{jobs.destination.split('/')[2]}"))["rate_limited"] is False
    )


@pytest.mark.parametrize(
    ("text", "per_second"),
    [("400/s", 400), ("600/m", 10), (" 1800 / Hour ", 0.5), ("5/10s", 0.5), ("2 per second", 2), (0, 0)],
)
def test_rates_are_read_as_people_write_them(text, per_second):
    assert PolicyTable(match=">", max_rate=text).max_rate == per_second


@pytest.mark.parametrize("text", [400, "400", "0/s", "1,000/h", "-1/s", "4/fortnight", "1/0s", "1/ ", True])
def test_a_rate_that_could_mean_several_things_is_refused(text):
    with pytest.raises(ValidationError, match="write a rate"):
        PolicyTable(match=">", max_rate=text)


@on_queues
@pytest.mark.parametrize("suspects", [1, 25])
def test_what_was_withheld_during_a_trial_still_takes_its_turn(jobs, producer, suspects):
    jobs = jobs("paced")
    producer.send_all(jobs.destination, numbers(suspects))
    for _ in range(2):
        worker = jobs.worker()
        worker.messages(suspects)
        worker.drop()
    producer.send_all(jobs.destination, numbers(30)[suspects:])
    worker = jobs.worker()
    on_trial = worker.message()
    worker.expect_silence(0.8)  # The rest are claimed meanwhile.

    start = time.monotonic()
    worker.ack(on_trial)

    assert texts(work([worker], 29)[0]) == numbers(30)[1:]
    assert time.monotonic() - start >= (29 - BURST) / 40
