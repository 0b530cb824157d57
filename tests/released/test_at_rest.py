"""What every release could store opens whole. generate.py shows how it got there."""

import time
from collections import Counter

import pytest

from tests.released.generate import (
    AWKWARD,
    BINARY,
    DURABLE,
    FAR_OFF,
    HOUR,
    IDLE_VIRTUAL,
    SHARED,
    VIRTUAL,
)
from tests.released.samples import SAMPLES, deliveries, open_at_rest
from tests.support.wire import DLQ, now_ms, texts


@pytest.fixture(params=SAMPLES)
def broker(request, opened):
    return opened[request.param]


def lasting(headers):
    return {name: value for name, value in headers.items() if name not in ("subscription", "ack", "browser")}


def has_awkward_headers(message):
    return AWKWARD.items() <= message.headers.items()


def test_ready_messages_have_the_headers_that_the_release_gave_them(broker, drain):
    messages = drain("/queue/ready")

    assert [message.body for message in messages] == [b"awkward", BINARY, b""]
    assert [lasting(each.headers) for each in messages] == [
        *map(lasting, broker.scene["headers"]["/queue/ready"])
    ]
    assert has_awkward_headers(messages[0])
    assert (messages[2]["priority"], messages[2]["expires"]) == ("7", str(FAR_OFF))


@pytest.mark.parametrize(
    ("queue", "expected"),
    [
        ("held", [("0", 3), ("1", 2), ("3", 2), ("5", 2), ("6", 2), ("8", 1), ("9", 1)]),
        ("later", [("first", 1), ("second", 1), ("third", 1)]),
        ("retried", [("nacked", 2), ("behind", 1)]),
        ("mortal", [("fresh", 1)]),
        ("bare", [("1", 1), ("2", 1)]),
        ("~odd{name}%7B", [("odd", 1)]),
        ("hourly", [("tick", 1)] * 2),
        ("thrice", [("tock", 1)] * 3),
    ],
)
def test_each_message_comes_out_once_and_in_order(drain, queue, expected):
    assert deliveries(drain(f"/queue/{queue}")) == expected


def test_counters_go_on_from_where_they_were(broker):
    added = {
        "held": {"returned": 5},
        "ranked": {"returned": 1},
        "native": {"returned": 1},
        "grouped": {"returned": 3},
        "later": {"enqueued": 3},
        "mortal": {"expired": 1, "expired_to_dead_letters": 1},
        "ActiveMQ.DLQ": {"enqueued": 1},
        "hourly": {"enqueued": 1},
        "thrice": {"enqueued": 3},
        "leap": {"enqueued": 1},
    }
    newer = broker.scene.get("newer_queues", [])  # test_since_format_2.py checks these
    queues = {
        name: queue for name, queue in broker.queues.items() if name not in [*newer, "DLQ.paged.mortal"]
    }
    before = {
        name: Counter(each["totals"]) for name, each in broker.scene["queues"].items() if name not in newer
    }
    expected = {name: before.get(name, Counter()) + Counter(added.get(name)) for name in {*before, *added}}

    assert {name: +Counter(queue["totals"]) for name, queue in queues.items()} == expected
    assert {(queue["pending"], queue["consumers"]) for queue in queues.values()} == {(0, 0)}
    assert {name: queue["delayed"] for name, queue in queues.items() if queue["delayed"]} == {"later": 1}
    deleted = 4 if newer else 3  # the messages of /queue/gone, and of a queue whose x-expires has passed
    assert broker.totals_of_deleted_queues == {"enqueued": deleted, "dropped": deleted}


def test_priorities_hold_among_old_and_new_messages(producer, subscriber):
    producer.send("/queue/ranked", "new", {"priority": 5})
    producer.send("/queue/ranked", "end", {"priority": 0})

    found = deliveries(subscriber("/queue/ranked").until("end"))

    assert found == [("high 1", 2), ("high 2", 1), ("new", 1), ("usual 1", 1), ("usual 2", 1), ("low", 1)]


def test_a_cap_counts_the_old_bytes(connect, producer, subscriber):
    assert (
        "max_bytes is 30" in connect().refused("SEND", {"destination": "/queue/capped"}, "c" * 9)["message"]
    )
    producer.send("/queue/capped", "c" * 8)

    assert texts(subscriber("/queue/capped").messages(3)) == ["a" * 10, "b" * 12, "c" * 8]


def test_a_length_that_a_client_declared_still_binds(drain):
    assert texts(drain("/queue/short")) == ["3"]  # The end marker has pushed out "2".


def test_a_paused_queue_stays_paused(broker, subscriber):
    consumer = subscriber("/queue/paused")
    consumer.expect_silence()

    broker.api.do("POST", "queues/paused/resume")

    assert deliveries(consumer.messages(2)) == [("1", 1), ("2", 1)]


def test_a_dead_letter_is_whole_and_can_be_retried(broker, subscriber, drain):
    rejected, expired = subscriber(DLQ, headers={"browser": "true"}).messages(2)
    assert [lasting(rejected.headers)] == [*map(lasting, broker.scene["headers"][DLQ])]
    assert (expired.text, expired["original-destination"]) == ("stale", "/queue/mortal")
    consumer = subscriber("/queue/doomed")

    assert broker.api.do("POST", "queues/ActiveMQ.DLQ/retry", {"id": rejected["message-id"]}) == {"count": 1}

    assert has_awkward_headers(consumer.message())
    assert texts(drain(DLQ)) == ["stale"]


def test_durable_subscriptions_keep_their_messages_and_routes(connect, producer, subscriber):
    producer.send("/topic/horses", "4", {"colour": "grey"})
    producer.send("/topic/horses.foals", "5", {"colour": "bay"})
    producer.send("/topic/horses", "end", {"colour": "bay"})

    owner = connect(headers={"client-id": "stable"})
    owner.subscribe("/topic/horses", headers=DURABLE)

    assert deliveries(owner.until("end")) == [("1", 2), ("3", 2)]
    shared = subscriber("/topic/horses.>", headers=SHARED).until("end")
    assert deliveries(shared) == [(body, 1) for body in "12345"]


@pytest.mark.parametrize(("queue", "old"), [(VIRTUAL, ["old"]), (IDLE_VIRTUAL, [])])
def test_a_virtual_topics_queue_goes_on_collecting(producer, drain, queue, old):
    topic = "/topic/" + queue.removeprefix("/queue/Consumer.barn.")
    producer.send(topic, "new")

    messages = drain(queue)

    assert texts(messages) == [*old, "new"]
    assert {message["original-destination"] for message in messages} == {topic}


@pytest.mark.parametrize("sample", ["format 1", "format 2 on one Redis"])
def test_a_group_waits_for_its_dead_owners_messages(rig, tmp_path, sample):
    broker = open_at_rest(rig, tmp_path, sample)

    consumer = rig.subscriber(broker, "/queue/grouped")

    found = deliveries(consumer.messages(5))
    by_group = sorted(found, key=lambda delivery: delivery[0][0])
    assert by_group == [("a1", 2), ("a2", 1), ("b1", 2), ("b-1", 2), ("c1", 1)]
    consumer.expect_silence()


def test_a_stream_replays_and_its_group_goes_on_from_its_place(producer, subscriber):
    producer.send("/stream/events", "end")

    replayed = subscriber("/stream/events", headers={"offset": "first"}).until("end")
    resumed = subscriber("/stream/events", headers={"group": "billing"}).until("end")

    assert texts(replayed) == ["1", "2", "3", "4", "native", "6", "7"]
    assert deliveries(resumed) == [("2", 2), ("4", 2), ("native", 2), ("6", 2), ("7", 1)]
    assert all(map(has_awkward_headers, [*replayed[:4], *resumed[:2]]))
    assert [each["offset"] for each in resumed] == [replayed[n]["offset"] for n in (1, 3, 4, 5, 6)]


def test_a_retained_message_is_kept(subscriber):
    message = subscriber("/topic/weather", headers={"activemq.retroactive": "true"}).message()

    assert (message.text, message["ActiveMQ.Retained"]) == ("rain", "true")
    assert has_awkward_headers(message)


def test_a_dedupe_id_is_remembered(producer, drain):
    receipt = producer.request("SEND", {"destination": "/queue/once", "dedupe-id": "order-1"}, "again")

    assert receipt["duplicate"] == "true"
    assert texts(drain("/queue/once")) == ["first"]


def test_native_items_keep_their_place(drain):
    messages = drain("/queue/native")

    found = [(message.body, message.get("delivery-count")) for message in messages]
    assert found == [(b"held", "2"), (b"\xff\x00 pushed", None), (b"sent", None)]


def test_jobs_keep_their_ids_and_wait_for_their_next_turn(broker, drain):
    (fired,) = drain("/queue/leap")
    old = {job["body"]: job["headers"]["scheduledJobId"] for job in broker.scene["jobs"]}
    assert (fired["scheduledJobId"], has_awkward_headers(fired)) == (old["leap day"], True)

    jobs = broker.api.items("scheduled")

    del old["tock"]  # It has had all its turns.
    assert sorted((job["body"], job["headers"]["scheduledJobId"]) for job in jobs) == sorted(old.items())
    due = {job["body"]: job["due"] for job in jobs}
    assert now_ms() < due["tick"] <= now_ms() + HOUR
    assert (due["leap day"] > now_ms(), time.gmtime(due["leap day"] // 1000)[1:5]) == (True, (2, 29, 0, 0))
    assert due["far off"] == FAR_OFF
