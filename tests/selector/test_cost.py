"""Work does not grow with the messages that a consumer has passed over, as bytes read from Redis show."""

import contextlib
import time

import pytest

from tests.support.talk import EACH, ONE_AT_A_TIME
from tests.support.wire import texts

pytestmark = pytest.mark.cluster


SKIPPED = 5000
LITTLE = SKIPPED * 10  # One reading of the skipped messages' heads takes ten times as much.


@pytest.fixture
def redis(rig):
    return rig.redis(appendonly="no")


@pytest.fixture(params=[1, 2], ids=["one-node", "two-nodes"])
def nodes(rig, redis, request):
    config = '[[queues]]\nmatch = "untraced.>"\ntrace = "off"\n'  # The trace reads each message at its ACK.
    return [rig.broker(redis=redis.url, idle_queue_time="200ms", config=config) for _ in range(request.param)]


@contextlib.contextmanager
def reading_little(redis):
    def bytes_read():
        return redis.client.info("stats")["total_net_output_bytes"]

    before = bytes_read()
    yield
    assert bytes_read() - before < LITTLE


def test_a_nack_by_a_selective_consumer_reads_only_what_came_back(redis, producer, subscriber, queue):
    producer.send_all(queue, ["hay"] * SKIPPED)
    picky = subscriber(queue, EACH, {"selector": "kind = 'needle'", "activemq.redeliveryDelay": 0})
    producer.send(queue, "needle", {"kind": "needle"})
    message = picky.message()

    with reading_little(redis):
        for _ in range(3):
            picky.nack(message)
            message = picky.message()
        producer.send(queue, "next", {"kind": "needle"})
        assert picky.message().text == "next"


@pytest.mark.parametrize("closer_is", ["behind", "ahead"])
def test_closing_a_group_does_not_read_another_groups_backlog(redis, producer, subscriber, queue, closer_is):
    stuck = subscriber(queue, EACH, ONE_AT_A_TIME)
    producer.send(queue, "held", {"JMSXGroupID": "stuck"})
    stuck.message()
    worker = subscriber(queue, EACH, ONE_AT_A_TIME)
    producer.send(queue, "first", {"JMSXGroupID": "g"})
    first, closing = worker.message(), {"JMSXGroupID": "g", "JMSXGroupSeq": -1}
    if closer_is == "ahead":
        producer.send(queue, "last", closing)
    producer.send_all(queue, ["waiting"] * SKIPPED, {"JMSXGroupID": "stuck"})
    if closer_is == "behind":
        worker.ack(first)
        producer.send(queue, "second", {"JMSXGroupID": "g"})
        first = worker.message()
        producer.send(queue, "last", closing)
    other = subscriber(queue)
    producer.send(queue, "no group")
    other.message()

    with reading_little(redis):
        worker.ack(first)
        assert worker.message().text == "last"
        producer.send(queue, "anew", {"JMSXGroupID": "g"})
        assert other.message().text == "anew"


def test_an_idle_wildcard_consumer_keeps_its_place(redis, producer, subscriber, queue):
    producer.send_all(f"{queue}.a", ["hay"] * SKIPPED)
    picky = subscriber(f"{queue}.*", headers={"selector": "kind = 'needle'"})
    producer.send(f"{queue}.a", "needle", {"kind": "needle"})
    picky.message()

    with reading_little(redis):
        time.sleep(1)
        producer.send(f"{queue}.a", "next", {"kind": "needle"})
        assert picky.message().text == "next"


def test_a_queue_goes_back_to_plain_claims_once_its_groups_have_passed(rig, redis, nodes, name):
    queue = f"/queue/untraced.{name}"
    client = rig.subscriber(nodes[0], queue)
    client.send(queue, "grouped", {"JMSXGroupID": "g"})
    client.send(queue, "plain")
    assert texts(client.messages(2)) == ["grouped", "plain"]
    client.send(queue, "plain")
    client.message()
    redis.client.config_resetstat()

    for _ in range(20):
        client.send(queue, "plain")
        client.message()

    assert "cmdstat_lrange" not in redis.client.info("commandstats")


@pytest.mark.parametrize("headers", [{}, {"dedupe-id": "1"}, {"JMSXGroupID": "g"}])
def test_a_refused_send_makes_no_work_for_a_wildcard_subscriber(rig, redis, headers):
    broker = rig.broker(redis=redis.url, max_queues=1)
    producer, watcher = rig.connect(broker), rig.subscriber(broker, "/queue/a.>")
    producer.send("/queue/a.one", "x")
    assert watcher.message().text == "x"

    assert "max_queues" in producer.refused("SEND", {"destination": "/queue/a.two", **headers})["message"]

    watcher.expect_silence()


def test_a_selective_consumer_needs_no_notice_of_what_came_while_it_was_busy(rig, redis, queue):
    """The poll comes once a second, so it cannot be what serves all of these."""
    redis.client.execute_command("ACL", "SETUSER", "default", "-client|tracking")
    broker = rig.broker(redis=redis.url)
    producer = rig.connect(broker)
    picky = rig.subscriber(broker, queue, EACH, {**ONE_AT_A_TIME, "selector": "kind = 'needle'"})
    producer.send(queue, "first", {"kind": "needle"})
    message, deadline = picky.message(), time.monotonic() + 15

    for number in range(30):
        producer.send(queue, str(number), {"kind": "needle"})
        picky.ack(message)
        message = picky.message(max(0.001, deadline - time.monotonic()))
        assert message.text == str(number)


def test_a_new_worker_does_not_read_a_stuck_group_again(rig, redis, nodes, queue):
    stuck, first = (rig.subscriber(nodes[0], queue, EACH, ONE_AT_A_TIME) for _ in range(2))
    producer = rig.connect(nodes[0])
    producer.send_all(queue, ["waiting"] * SKIPPED, {"JMSXGroupID": "stuck"})
    producer.send_all(queue, ["one", "two"])
    assert {stuck.message().text, first.message().text} == {"waiting", "one"}

    with reading_little(redis):
        assert rig.subscriber(nodes[0], queue).message().text == "two"


def test_consumers_at_different_places_both_read_in_wide_windows(rig, redis, nodes, queue):
    producer = rig.connect(nodes[0])
    producer.send_all(queue, ["hay"] * 4 * SKIPPED)
    for kind in "ab":
        producer.send(queue, kind, {"kind": kind})
    redis.client.config_resetstat()

    pickers = [rig.subscriber(nodes[0], queue, headers={"selector": f"kind = '{kind}'"}) for kind in "ab"]

    assert [picker.message(15).text for picker in pickers] == ["a", "b"]
    assert redis.client.info("commandstats")["cmdstat_evalsha"]["calls"] < 300
