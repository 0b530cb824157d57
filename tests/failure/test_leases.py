"""Leases, fencing and the sweep."""

import time

import pytest

from tests.support.servers import eventually
from tests.support.stored import key
from tests.support.wire import texts

pytestmark = pytest.mark.any_redis


def wait_for_renewals(stored, count):
    """Until some node has renewed its lease this many times more. Five renewals make a period."""
    before = stored.beats()
    eventually(lambda: any(beat >= before.get(lease, 0) + count for lease, beat in stored.beats().items()))


def test_a_dead_nodes_messages_go_to_a_consumer_on_another_node(rig, redis, stored, queue):
    doomed, survivor = (rig.broker(redis=redis.url, lease="1s") for _ in range(2))
    rig.holder(doomed, queue, ["a", "b", "c"])
    heir = rig.subscriber(survivor, queue)

    doomed.kill()

    inherited = heir.messages(3)
    assert texts(inherited) == ["a", "b", "c"]
    assert {message["redelivered"] for message in inherited} == {"true"}
    eventually(lambda: len(redis.keys("hb:lease:*")) == 1 and not redis.keys("hb:lapsed"))
    assert len(stored.leases()) == 1


def test_a_restarted_node_takes_a_new_lease_and_clears_its_old_one(rig, redis, stored, queue):
    broker = rig.broker(redis=redis.url, lease="1s")
    rig.holder(broker, queue, ["a", "b"])
    (old,) = stored.leases()

    broker.kill()
    broker.start()

    assert texts(rig.subscriber(broker, queue).messages(2)) == ["a", "b"]
    (new,) = stored.leases()
    assert new != old


@pytest.mark.parametrize(("holders", "watchers"), [("2s", "2s"), ("60s", "1s")], ids=["alike", "unlike"])
def test_a_live_node_keeps_its_lease_and_its_messages(rig, redis, stored, queue, holders, watchers):
    holder, (message,) = rig.holder(rig.broker(redis=redis.url, lease=holders), queue, ["a"])
    (lease,) = stored.leases()
    rig.broker(redis=redis.url, lease=watchers)

    wait_for_renewals(stored, 8)

    assert lease in stored.leases()
    holder.ack(message)
    assert stored.ready(queue) == stored.pending(queue) == []


@pytest.mark.parametrize(
    ("fault", "redis_timeout"),
    [("restart", "10s"), ("pause", "10s"), ("pause", "1s")],
    ids=["restart", "pause-within-the-timeout", "pause-of-several-timeouts"],
)
def test_a_redis_outage_lapses_nobody(rig, redis, stored, queue, fault, redis_timeout):
    first, _ = (rig.broker(redis=redis.url, lease="2s", redis_timeout=redis_timeout) for _ in range(2))
    holder, (message,) = rig.holder(first, queue, ["a"])
    leases = stored.leases()
    wait_for_renewals(stored, 1)

    if fault == "restart":
        redis.kill()
        time.sleep(2.5)
        redis.start()
    else:
        with redis.paused():
            time.sleep(3)
    wait_for_renewals(stored, 3)

    assert stored.leases() == leases
    holder.ack(message)
    assert stored.ready(queue) == stored.pending(queue) == []


def test_writing_the_trace_leaves_the_serial_number_alone(rig, redis, stored, queue):
    """A stall at that moment would otherwise cost the node its lease, and its consumers their messages."""
    rig.holder(rig.broker(redis=redis.url), queue, ["a"])
    (record,) = redis.keys("hb:lease:*")
    serial = redis.client.hget(record, "serial")

    eventually(lambda: redis.client.exists(redis.shared("trace")))

    assert redis.client.hget(record, "serial") == serial


def test_a_node_that_wakes_from_a_pause_is_fenced(rig, redis, stored, queue):
    sleeper = rig.broker(redis=redis.url, lease="1s")
    (old_lease,) = stored.leases()
    other = rig.broker(redis=redis.url, lease="1s")
    acking, (stale,) = rig.holder(sleeper, queue, ["a"])
    silent, _ = rig.holder(sleeper, f"{queue}.silent", ["b"])
    idle = rig.subscriber(sleeper, f"{queue}.idle", "client-individual")
    heir = rig.subscriber(other, queue, "client-individual")

    with sleeper.paused():
        assert heir.message()["message-id"] == stale["message-id"]
        acking.post("ACK", {"id": stale["ack"], "receipt": "too late"})

    assert [frame.command for frame in acking.until_closed()] == ["ERROR"]
    assert [frame.command for frame in silent.until_closed()] == ["ERROR"]
    assert stored.pending(queue) == [["a"]]
    rig.connect(other).send(f"{queue}.idle", "c")
    assert idle.message().text == "c"
    assert old_lease not in stored.leases()
    assert len(stored.leases()) == 2


@pytest.mark.parametrize("forgotten", [[], ["holders", "demand"]], ids=["with-holder", "list-alone"])
def test_what_an_unknown_lease_holds_is_swept(rig, redis, stored, queue, forgotten):
    broker = rig.broker(redis=redis.url, lease="1s")
    rig.holder(broker, queue, ["a", "b"])
    (lease,) = stored.leases()
    broker.kill()
    redis.client.delete("hb:nodes", f"hb:lease:{lease}", *(key(role, queue) for role in forgotten))

    broker.start()

    eventually(lambda: stored.ready(queue) == ["a", "b"])
    assert redis.keys("hb:pending:*") == redis.keys("hb:holders:*") == []


def test_the_sweep_spares_a_live_holder(rig, redis, stored, queue):
    holder, (message,) = rig.holder(rig.broker(redis=redis.url, lease="1s"), queue, ["mine"])

    redis.client.lpush(f"{key('pending', queue)}:nobody.1", "stray")

    assert holder.message().text == "stray"
    holder.ack(message)
    assert stored.pending(queue) == [["stray"]]


@pytest.mark.parametrize("attempt", ["claim", "settle"])
def test_nothing_moves_without_a_holder_entry(rig, redis, stored, broker, queue, attempt):
    holder, (message,) = rig.holder(broker, queue, ["a"])
    redis.client.delete(key("holders", queue))

    if attempt == "claim":
        rig.connect(broker).send(queue, "b")
    else:
        holder.post("ACK", {"id": message["ack"], "receipt": "ack"})

    assert [frame.command for frame in holder.until_closed()] == ["ERROR"]
    assert stored.ready(queue) == (["a", "b"] if attempt == "claim" else ["a"])
