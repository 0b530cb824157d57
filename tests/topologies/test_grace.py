"""A stopping node lets its consumers finish."""

import signal

import pytest

from tests.support.servers import eventually
from tests.support.talk import EACH


@pytest.fixture
def two(rig):
    redis = rig.redis(appendfsync="no")
    return rig.broker(redis=redis.url, shutdown_grace="1m"), rig.broker(redis=redis.url)


def begin_to_stop(node):
    node.process.terminate()
    eventually(lambda: node.events("waiting for consumers to finish"))


def test_a_job_in_hand_is_finished_once_and_no_more_are_handed_out(rig, two):
    stopping, other = two
    busy, idle = (rig.subscriber(stopping, queue, EACH) for queue in ("/queue/a", "/queue/b"))
    (results := rig.connect(stopping)).send("/queue/a", "long job")
    job = busy.message()

    begin_to_stop(stopping)
    assert idle.until_closed()[-1]["code"] == "shutting-down"
    results.send("/queue/a", "next job")
    busy.ack(job)

    assert [frame.command for frame in busy.until_closed()] == ["ERROR"]
    assert stopping.process.wait(30) == 0
    message = rig.subscriber(other, "/queue/a").message()
    assert (message.text, "redelivered" in message) == ("next job", False)


@pytest.mark.parametrize("end", ["time", "signal"])
def test_what_is_not_finished_in_time_or_at_a_second_signal_is_requeued(rig, two, end):
    stopping = rig.broker(redis=two[0].settings["redis"], shutdown_grace="200ms") if end == "time" else two[0]
    rig.connect(stopping).send("/queue/a", "endless job")
    rig.subscriber(stopping, "/queue/a", EACH).message()

    begin_to_stop(stopping)
    if end == "signal":
        stopping.process.send_signal(signal.SIGINT)

    assert stopping.process.wait(30) == 0
    assert rig.subscriber(two[1], "/queue/a").message()["redelivered"] == "true"
