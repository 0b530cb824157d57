"""A batch whose reply does not come has an unknown outcome."""

import pytest

from tests.support.servers import eventually
from tests.support.wire import texts

pytestmark = pytest.mark.any_redis


def expect_error_and_close(client):
    frames = client.until_closed()
    assert [frame.command for frame in frames] == ["ERROR"]
    assert "Redis" in frames[0]["message"]
    return frames[0]


@pytest.mark.parametrize("reply", ["lost", "swallowed"])
def test_a_send_with_no_reply_is_neither_receipted_nor_replayed(
    rig, stored, proxy, behind_proxy, queue, reply
):
    broker = behind_proxy(redis_timeout="1s" if reply == "swallowed" else "10s")
    producer = rig.connect(broker)
    trap = proxy.catch_reply(b"doubtful")

    producer.post("SEND", {"destination": queue, "receipt": "first"}, "doubtful")
    trap.wait()
    producer.post("SEND", {"destination": queue, "receipt": "second"}, "behind it")
    if reply == "lost":
        trap.cut()

    assert expect_error_and_close(producer)["receipt-id"] == "first"
    eventually(lambda: broker.events("Redis is back"))
    rig.connect(broker).send(queue, "afterwards")
    assert stored.ready(queue) == ["doubtful", "afterwards"]


def test_a_batch_that_lands_late_does_nothing(rig, stored, proxy, behind_proxy, queue):
    broker = behind_proxy(redis_timeout="1s")
    holder, (message,) = rig.holder(broker, queue, ["held"])
    producer = rig.connect(broker)
    trap = proxy.catch_request(b"overdue")
    producer.post("SEND", {"destination": queue, "receipt": "r"}, "overdue")
    expect_error_and_close(producer)
    eventually(lambda: broker.events("Redis is back"))

    trap.release()
    eventually(lambda: trap.reply)

    assert stored.ready(queue) == []
    assert stored.pending(queue) == [["held"]]
    rig.connect(broker).send(queue, "afterwards")
    assert holder.message().text == "afterwards"
    holder.ack(message)
    assert stored.pending(queue) == [["afterwards"]]


@pytest.mark.parametrize(("lost", "left"), [("request", ["a", "b", "c"]), ("reply", ["b", "c"])])
def test_an_ack_in_doubt_removes_no_other_message(rig, stored, proxy, behind_proxy, queue, lost, left):
    holder, (a, _, _) = rig.holder(behind_proxy(), queue, ["a", "b", "c"])
    trap = (proxy.catch_request if lost == "request" else proxy.catch_reply)(b'"acks"')
    trap.cut()

    holder.post("ACK", {**holder.naming(a), "receipt": "r"})

    expect_error_and_close(holder)
    eventually(lambda: not stored.pending(queue))
    assert stored.ready(queue) == left


def test_a_commit_in_doubt_is_applied_whole_and_once(rig, stored, proxy, behind_proxy, queue):
    worker, (job, _) = rig.holder(behind_proxy(), queue, ["job", "next job"])
    transaction = worker.begin()
    worker.ack(job, transaction)
    worker.send(f"{queue}.out", "outcome", transaction)
    proxy.catch_reply(b"outcome").cut()

    worker.post("COMMIT", {**transaction, "receipt": "r"})

    expect_error_and_close(worker)
    eventually(lambda: not stored.pending(queue))
    assert stored.ready(queue) == ["next job"]
    assert stored.ready(f"{queue}.out") == ["outcome"]


@pytest.mark.parametrize("ack", ["auto", "client-individual"])
def test_a_claim_with_no_reply_still_reaches_its_idle_subscriber(
    rig, stored, proxy, behind_proxy, queue, ack
):
    broker = behind_proxy()
    subscriber = rig.subscriber(broker, queue, ack)
    trap = proxy.catch_reply(b"a sack of oats")
    rig.connect(broker).post("SEND", {"destination": queue}, "a sack of oats")
    trap.wait()
    assert stored.pending(queue) == [["a sack of oats"]]

    trap.cut()

    assert subscriber.message().text == "a sack of oats"
    rig.connect(broker).send(queue, "afterwards")
    assert texts(subscriber.until("afterwards")) == []


def test_a_claim_whose_reply_outlasts_the_lease_is_not_delivered(rig, proxy, behind_proxy, redis, queue):
    cut_off, other = behind_proxy(lease="1s", redis_timeout="60s"), rig.broker(redis=redis.url, lease="1s")
    first = rig.subscriber(cut_off, queue, "client-individual")
    trap = proxy.catch_reply(b"held up")
    rig.connect(cut_off).post("SEND", {"destination": queue}, "held up")
    trap.wait()
    second = rig.subscriber(other, queue, "client-individual")
    second.ack(second.message())
    second.disconnect()

    trap.release()
    eventually(lambda: cut_off.events("Redis is back"))
    rig.connect(cut_off).send(queue, "afterwards")

    assert first.message().text == "afterwards"
