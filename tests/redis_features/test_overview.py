"""One plain case of each feature, on two nodes."""

import json

import pytest

from tests.support.rig import Rig
from tests.support.servers import eventually
from tests.support.wire import DLQ, texts

CONFIG = """
[[queues]]
match = "/queue/capped.>"
max_length = 2

[[queues]]
match = "/queue/small.>"
max_bytes = 5
overflow = "dead-letter"

[[queues]]
match = "/queue/raw.>"
format = "raw"

[[queues]]
match = "/queue/brief.>"
message_ttl = "100ms"

[[queues]]
match = "/stream/short.>"
max_length = 2
"""


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("overview")) as rig:
        yield rig


@pytest.fixture(scope="module")
def redis(rig):
    return rig.redis()


@pytest.fixture(scope="module")
def nodes(rig, redis):
    return [rig.broker(redis=redis.url, config=CONFIG) for _ in range(2)]


def test_a_native_push_is_delivered_and_listed(redis, name, queue, subscriber):
    redis.client.lpush(f"hb:queue:{{{name}}}", b"same", b"same")
    eventually(lambda: redis.client.zscore("hb:queues", name) is not None, timeout=2)
    assert texts(subscriber(queue).messages(2)) == ["same", "same"]


def test_a_raw_queue_stays_bare_through_a_requeue(redis, name, producer, subscriber):
    producer.send(f"/queue/raw.{name}", "bale", {"k": "v"})
    holder = subscriber(f"/queue/raw.{name}", "client")
    holder.message()
    holder.disconnect()
    assert redis.client.rpop(f"hb:queue:{{raw.{name}}}") == b"bale"


def test_each_group_gets_every_entry_and_keeps_its_place(redis, name, producer, subscriber):
    stream = f"/stream/{name}"
    producer.send_all(stream, "ab", {"k": "v"})
    redis.client.xadd(f"hb:stream:{{{name}}}", {"colour": "bay"})
    for group in "xy":
        worker = subscriber(stream, "client-individual", {"group": group, "offset": "first"})
        a, b, native = worker.messages(3)
        assert (a.text, a["k"], a["destination"], json.loads(native.body)) == (
            "a",
            "v",
            stream,
            {"colour": "bay"},
        )
        worker.ack(a)
        worker.disconnect()
    assert texts(subscriber(stream, headers={"group": "x", "offset": "first"}).messages(1)) == ["b"]
    assert subscriber(stream, headers={"offset": b["offset"]}).message().text == "b"


def test_a_waiting_reader_and_group_get_new_entries(name, producer, subscriber):
    producer.send(f"/stream/{name}", "old")
    readers = [subscriber(f"/stream/{name}", headers=headers) for headers in ({}, {}, {"group": "g"})]
    bodies = [str(n) for n in range(3000)]
    producer.send_all(f"/stream/{name}", bodies)
    for reader in readers:
        assert texts(reader.messages(3000)) == bodies


def test_a_stream_keeps_its_newest(name, producer, subscriber):
    producer.send_all(f"/stream/short.{name}", "abcd")
    assert texts(subscriber(f"/stream/short.{name}", headers={"offset": "first"}).messages(2)) == ["c", "d"]


def test_a_broadcast_reaches_the_queues_that_match(queue, producer, drain):
    for user in "abz":
        producer.send(f"{queue}/{user}", "own")
    receipt = producer.request("SEND", {"destination": f"{queue}/[a..m]*", "broadcast": "true"}, "all")
    assert receipt["matched"] == "2"
    assert [texts(drain(f"{queue}/{user}")) for user in "abz"] == [["own", "all"], ["own", "all"], ["own"]]


def test_a_full_queue_rejects(name, producer, subscriber):
    for body in "ab":
        producer.post("SEND", {"destination": f"/queue/capped.{name}"}, body)
    assert "max_length is 2" in producer.refused("SEND", {"destination": f"/queue/capped.{name}"})["message"]
    assert texts(subscriber(f"/queue/capped.{name}").gather()) == ["a", "b"]


@pytest.mark.parametrize(("policy", "cause"), [("small", "overflow"), ("brief", "expired")])
def test_overflow_and_lifetime_dead_letter(name, producer, subscriber, policy, cause):
    producer.send_all(f"/queue/{policy}.{name}", ["old", "new"], {"test": name})
    dead = subscriber(DLQ, headers={"selector": f"test = '{name}'"}).message()
    assert dead.text == "old"
    assert cause in dead["dlqDeliveryFailureCause"]


def test_x_max_length_drops_the_oldest(queue, producer, subscriber):
    producer.send_all(queue, "abcd", {"x-max-length": 2})
    assert texts(subscriber(queue).gather()) == ["c", "d"]


def test_a_message_held_too_long_is_retried(queue, producer, subscriber):
    producer.send(queue, "job")
    hung = subscriber(queue, "client", {"ack-timeout": 100, "activemq.redeliveryDelay": 0})
    assert [message.get("delivery-count") for message in hung.messages(2)] == [None, "2"]


def test_a_repeated_send_is_stored_once(queue, connect, drain):
    headers = {"destination": queue, "dedupe-id": "1"}
    assert [connect().request("SEND", headers, "x").get("duplicate") for _ in range(2)] == [None, "true"]
    assert texts(drain(queue)) == ["x"]
