"""What clients declare holds on every node, within policies and permissions; and Artemis's addresses."""

import time

import pytest

from tests.support.calls import Api, at
from tests.support.layouts import DISPATCH, runs_on
from tests.support.servers import eventually, free_port
from tests.support.talk import EACH, statistics
from tests.support.users import cheap_hash
from tests.support.wire import DLQ, encode, texts

pytestmark = pytest.mark.cluster
layout = runs_on(DISPATCH)


MULTICAST, TO_MULTICAST = {"subscription-type": "MULTICAST"}, {"destination-type": "MULTICAST"}
DJANGO = {"durable": "true", "auto-delete": "false", "activemq.prefetchSize": 1}


def dead_letters_to(name):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": name}


def test_multicast_makes_a_bare_name_a_topic(producer, subscriber, name):
    readers = [subscriber(name, headers=MULTICAST) for _ in "ab"]

    producer.send_all(name, "ab", TO_MULTICAST)

    assert [texts(reader.messages(2)) for reader in readers] == [["a", "b"]] * 2


@pytest.mark.parametrize("headers", [{}, TO_MULTICAST])
def test_a_queue_of_an_address_collects_it(connect, subscriber, name, headers):
    for queue in "billing", "audit":
        subscriber(f"{name}::{queue}").disconnect()

    connect().send(name, "both", headers)
    connect().send(f"{name}::audit", "one")

    assert texts(subscriber(f"{name}::billing").gather()) == ["both"]
    assert texts(subscriber(f"{name}::audit").gather()) == ["both", "one"]


def test_the_queues_of_an_anycast_address_share_it(producer, subscriber, name):
    producer.send(name, "a", {"destination-type": "ANYCAST"})

    assert subscriber(f"{name}::q", headers={"subscription-type": "ANYCAST"}).message().text == "a"


def test_two_colons_in_a_queue_s_name_are_only_that(producer, subscriber, name):
    reader = subscriber(f"/queue/{name}::Mailer")

    producer.send(f"/topic/{name}", "topic")
    producer.send(f"/queue/{name}::Mailer", "queue")

    assert texts(reader.gather()) == ["queue"]


def test_artemis_s_other_headers(producer, subscriber, queue):
    producer.send(queue, "late", {"_AMQ_SCHED_DELIVERY": int(time.time() * 1000) + 60_000})
    producer.send_all(queue, "ab", {"_AMQ_GROUP_ID": "g", "priority": 7})

    worker = subscriber(queue, EACH, {"consumer-window-size": 0, "selector": "AMQPriority = 7"})

    assert [(each.text, each["JMSXGroupID"]) for each in worker.gather()] == [("a", "g")]
    assert statistics(producer, f"Destination.{queue.removeprefix('/queue/')}")[0]["delayedCount"] == "1"


def test_a_stream_is_found_by_its_queue_s_name_at_once_on_any_node(connect, queue, name):
    first, second = connect(), connect()
    first.post("SEND", {"destination": queue, "x-queue-type": "stream"}, "a")
    first.send(queue, "b")
    second.post("SEND", {"destination": f"/amq/queue/{name}"}, "c")
    second.send(f"/amq/queue/{name}", "d")

    second.subscribe(f"/stream/{name}", headers={"offset": "first"})

    assert texts(second.messages(4)) == [*"abcd"]


def test_x_overflow_can_reject(connect, queue):
    connect().send(queue, "a", {"x-max-length": 1, "x-overflow": "reject-publish"})

    assert "is full" in connect().refused("SEND", {"destination": queue})["message"]


@pytest.mark.parametrize("declares", [True, False], ids=["in-the-burst", "by-another"])
def test_a_burst_fills_a_queue_that_rejects_before_it_is_refused(connect, subscriber, queue, declares):
    terms = {"x-max-length": 50, "x-overflow": "reject-publish"}
    producer, burst = connect(), [encode("SEND", {"destination": queue, "receipt": n}) for n in range(2, 99)]
    if declares:
        burst[:0] = [encode("SEND", {"destination": queue, **terms}), encode("SEND", {"destination": queue})]
    else:
        connect().send(queue, "", terms)
        producer.send(queue, "")

    producer.write(b"".join(burst))

    answers = [(answer.command, answer["receipt-id"]) for answer in producer.until_closed()]
    assert answers == [*(("RECEIPT", str(n)) for n in range(2, 50)), ("ERROR", "50")]
    assert len(subscriber(queue).messages(50)) == 50


@pytest.mark.parametrize("kind", ["durable", "virtual"])
def test_a_burst_to_a_topic_fills_a_bound_queue_that_rejects(connect, subscriber, durable, name, kind):
    topic, terms = f"/topic/VirtualTopic.{name}", {"x-max-length": 50, "x-overflow": "reject-publish"}
    if kind == "durable":
        durable(topic, headers=terms).disconnect()
    else:
        subscriber(f"/queue/Consumer.A.VirtualTopic.{name}", headers=terms).disconnect()
    producer = connect()
    producer.send(topic, "")

    producer.write(b"".join(encode("SEND", {"destination": topic, "receipt": n}) for n in range(1, 99)))

    answers = [(answer.command, answer["receipt-id"]) for answer in producer.until_closed()]
    assert answers == [*(("RECEIPT", str(n)) for n in range(1, 50)), ("ERROR", "50")]


def test_a_byte_limit_drops_nothing_that_is_stored(connect, queue):
    connect().send_all(queue, ["aa", "bb"])

    assert (
        "already holds"
        in connect().refused("SEND", {"destination": queue, "x-max-length-bytes": 3})["message"]
    )


@pytest.mark.slow
def test_full_queues_that_dead_letter_to_each_other_come_to_rest(producer, subscriber, name):
    for own, other in ("a", "b"), ("b", "a"):
        producer.send(f"/queue/{name}.{own}", own, {"x-max-length": 1, **dead_letters_to(f"{name}.{other}")})

    producer.send(f"/queue/{name}.a", "more")

    time.sleep(0.5)
    assert len(subscriber(f"/queue/{name}.*").gather()) == 2


def test_a_worker_that_hangs_does_not_end_its_auto_delete_queue(producer, subscriber, queue):
    worker = subscriber(
        queue, EACH, {"auto-delete": "true", "ack-timeout": 200, "activemq.redeliveryDelay": 0}
    )
    producer.send_all(queue, "ab")
    first, _ = worker.messages(2)
    time.sleep(0.7)

    worker.ack(first)

    assert sorted(texts(worker.messages(2))) == ["a", "b"]


@pytest.mark.parametrize(
    ("command", "headers", "advice"),
    [
        ("SEND", {"destination": "/exchange/amq.headers"}, "amq.topic"),
        ("SEND", {"x-dead-letter-exchange": "dlx"}, "there is no exchange 'dlx'"),
        ("SEND", {"x-dead-letter-exchange": ""}, "name the queue in x-dead-letter-routing-key"),
        ("SEND", {"x-overflow": "reject-publish-dlx"}, "reject-publish"),
        ("SEND", dead_letters_to("a,b"), "not the name of a queue"),
        ("SUBSCRIBE", {"destination": "*.eu::billing"}, "wildcard"),
        ("SEND", {"x-queue-type": "lazy"}, "classic"),
        ("SEND", {"x-max-priority": 255, "priority": 200}, "0 to 9"),
        ("SEND", {"destination-type": "MULTICAST"}, "/topic/"),
        ("SEND", {"AMQ_SCHEDULER_ACTION": "BROWSE"}, "is for /topic/ActiveMQ.Scheduler.Management"),
        ("SUBSCRIBE", {"activemq.clientId": "c"}, "CONNECT"),
        ("SUBSCRIBE", {"x-queue-type": "stream", "x-expires": 9}, "x-max-age"),
    ],
)
def test_a_refusal_says_what_to_use(producer, queue, command, headers, advice):
    assert advice in producer.refused(command, {"id": "s", "destination": queue, **headers})["message"]


@pytest.mark.parametrize("at_once", [True, False])
def test_a_stream_keeps_the_newest_entries_that_make_up_its_x_max_length_bytes(
    producer, subscriber, queue, at_once
):
    terms = {"x-queue-type": "stream", "x-max-length-bytes": 10}
    bodies = ["aaaa"] * 1200 + ["bbbbbb", "c", "dd", "eeee"]
    producer.send(queue, "first", terms)
    transaction = producer.begin() if at_once else {}
    producer.send_all(queue, bodies, {**terms, **transaction})
    if at_once:
        producer.commit(transaction)

    def kept():
        return texts(subscriber(queue, headers={"x-stream-offset": "first"}).until("eeee"))

    eventually(lambda: len(kept()) <= 3)
    assert kept() == ["bbbbbb", "c", "dd"]


def test_a_frame_in_two_dialects_leaves_no_durable_behind(rig):
    broker = rig.broker(http_port=free_port())
    for topic, name in ("/topic/t", "t"), ("/topic/VirtualTopic.t", "Consumer.A.VirtualTopic.t"):
        rig.subscriber(broker, topic, EACH, {**DJANGO, "x-queue-name": name}).disconnect()

    assert Api(broker).items("durables") == []


def test_an_auto_delete_queue_goes_some_time_after_its_consumer_s_node(rig):
    redis = rig.redis()
    doomed, other = (rig.broker(redis=redis.url, lease="1s", idle_queue_time="1s") for _ in "ab")
    worker = rig.subscriber(doomed, "/queue/q", EACH, {"auto-delete": "true"})
    worker.send("/queue/q", "a")
    worker.message()

    doomed.kill()

    eventually(lambda: not redis.keys("*{q}*"), 20)
    rig.subscriber(other, "/queue/q").expect_silence()


USERS = f"""
[[queues]]
match = "ruled"
dead_letter_queue = "ActiveMQ.DLQ"
[[users]]
name = "u"
password_hash = "{cheap_hash("p")}"
read = ["mine.>", "ruled", "ActiveMQ.DLQ", "sales::q", "/topic/a.*", "/exchange/amq.direct/u*"]
write = ["mine.>", "ruled", "theirs", "sales::q", "/topic/news"]
[[users]]
name = "root"
password_hash = "{cheap_hash("p")}"
admin = true
"""


@pytest.mark.parametrize(
    ("command", "headers", "denied"),
    [
        ("SEND", {"destination": "mine.a", **dead_letters_to("other")}, "write to '/queue/other'"),
        ("SEND", {"destination": "theirs", **dead_letters_to("mine.a")}, "read '/queue/theirs'"),
        ("SEND", {"destination": "theirs", "auto-delete": "true"}, "read '/queue/theirs'"),
        ("SUBSCRIBE", {"destination": "sales::q"}, "read '/topic/sales'"),
        ("SUBSCRIBE", {"destination": "/topic/a.#"}, "read '/topic/a.#'"),
        ("SUBSCRIBE", {"destination": "/exchange/amq.direct/other"}, "read '/exchange/amq.direct/other'"),
        ("SUBSCRIBE", {"destination": "/exchange/amq.direct/u1"}, None),
        ("SEND", {"destination": "mine.a", **dead_letters_to("mine.dead")}, None),
    ],
)
def test_a_declaration_gives_no_more_than_the_grants(guarded, rig, command, headers, denied):
    answer = rig.connect(guarded, headers={"login": "u", "passcode": "p"}).request(
        command, {"id": 1, **headers}
    )

    assert denied in answer["message"] if denied else answer.command == "RECEIPT"


def test_a_policy_s_dead_letter_queue_wins_and_needs_no_permission(guarded, rig):
    client = rig.connect(guarded, headers={"login": "u", "passcode": "p"})
    client.send("ruled", "a", dead_letters_to("other"))
    client.subscribe("ruled", EACH)

    client.nack(client.message(), {"requeue": "false"})

    client.subscribe(DLQ)
    assert client.message().text == "a"


def test_a_queue_of_an_address_is_read_only_by_readers_of_its_topic(guarded, rig):
    root, user = (rig.connect(guarded, headers={"login": each, "passcode": "p"}) for each in ("root", "u"))
    root.unsubscribe(root.subscribe("mine.eu.sales::q"))
    root.send("/topic/mine.eu.sales", "before")

    user.subscribe("mine.eu.>")
    root.send("/topic/mine.eu.sales", "after")
    root.send("/queue/mine.eu.open", "open")

    api = Api(guarded, "u", "p")
    statuses = [api.ask("GET", at("mine.eu.sales::q", each)).status for each in ("/messages", "/export")]
    assert (texts(user.gather(1.2)), statuses) == (["open"], [403, 403])
    diversion = {"destination": "/queue/mine.eu.sales::q", **dead_letters_to("mine.dead")}
    assert "may not read '/topic/mine.eu.sales'" in user.refused("SEND", diversion)["message"]


def test_http_checks_the_grant_on_what_the_headers_make_of_a_name(guarded):
    def status(destination, headers):
        sending = {"destination": destination, "headers": headers}
        return Api(guarded, "u", "p").ask("POST", "send", sending).status

    assert status("news", TO_MULTICAST) == 200
    assert status("theirs", TO_MULTICAST) == status("theirs", {"x-max-length": "1"}) == 403
    assert status("/amq/queue/theirs", {"priority": "high"}) == 400


@pytest.fixture(scope="module")
def guarded(servers):
    return servers.broker(config=USERS, http_port=free_port())


# A definition holds at once, at every node


@pytest.mark.parametrize("way", ["plain", "delayed", "in a transaction", "with a dedupe-id"])
def test_what_is_sent_to_a_new_alias_reaches_its_stream_from_any_node(connect, queue, way):
    reader, producer = connect(), connect()
    reader.subscribe(queue, headers={"x-queue-type": "stream"})

    headers = {"delayed": {"x-delay": 20}, "with a dedupe-id": {"dedupe-id": "1"}}.get(way, {})
    producer.send(queue, "a", producer.begin() if way == "in a transaction" else headers)
    if way == "in a transaction":
        producer.commit({"transaction": "tx"})

    message = reader.message()
    assert (message.text, message["x-stream-offset"]) == ("a", "0")


@pytest.mark.parametrize("headers", [{}, {"x-stream-offset": "next"}, {"group": "g"}], ids=str)
def test_a_subscriber_to_a_new_alias_reads_its_stream_from_any_node(connect, queue, headers):
    producer, reader = connect(), connect()
    producer.send(queue, "before", {"x-queue-type": "stream"})

    reader.post("SUBSCRIBE", {"id": "s", "destination": queue, **headers})
    reader.send(queue, "after")

    message = reader.message()
    # A group's messages name their stream, however the group was joined.
    destination = queue.replace("/queue/", "/stream/") if "group" in headers else queue
    assert (message.text, message["destination"]) == ("after", destination)


def test_an_alias_passes_on_what_a_redis_client_pushes_and_ends_with_its_stream(rig):
    redis = rig.redis()
    first, second = (rig.broker(redis=redis.url, http_port=free_port()) for _ in "ab")
    reader, producer = (
        rig.subscriber(first, "/queue/q", headers={"x-queue-type": "stream"}),
        rig.connect(second),
    )
    producer.send("/queue/q", "sent")
    redis.client.lpush("hb:queue:{q}", "pushed")
    assert texts(reader.messages(2)) == ["sent", "pushed"]
    assert Api(second).items("queues") == []
    reader.disconnect()

    Api(first).do("DELETE", at("/stream/q"))
    producer.send("/queue/q", "queued")

    assert Api(first).bodies("q") == ["queued"]
    assert not redis.keys("hb:stream:*")


def test_an_address_is_known_at_every_node_once_its_subscribe_is_receipted(connect, name):
    reader, producer = connect(), connect()
    producer.send(name, "before")

    reader.subscribe(f"{name}::billing")
    producer.send(name, "after")

    assert reader.message().text == "after"


def test_a_declared_dead_letter_queue_keeps_its_letters_and_their_origin(rig):
    broker = rig.broker(http_port=free_port())
    worker, (job,) = rig.holder(broker, "/queue/jobs", ["a"], dead_letters_to("dead"))
    worker.nack(job, {"requeue": "false"})
    mourner = rig.subscriber(broker, "/queue/dead", EACH, {"activemq.redeliveryDelay": 0})

    mourner.nack(mourner.message(), {"requeue": "false"})

    assert mourner.message()["original-destination"] == "/queue/jobs"
    assert {each["name"]: each["dead_letters"] for each in Api(broker).items("queues")} == {
        "dead": True,
        "jobs": False,
    }


def test_a_queue_that_jobs_expire_into_keeps_its_own_dead_letter_queue(producer, subscriber, name):
    worker, mourner = (
        subscriber(f"/queue/{name}", EACH),
        subscriber(DLQ, headers={"selector": f"test = '{name}'"}),
    )
    producer.send(f"/queue/{name}.wait", "job", {"expiration": 1, "test": name, **dead_letters_to(name)})

    worker.nack(worker.message(), {"requeue": "false"})

    assert mourner.message()["original-destination"] == f"/queue/{name}"


@pytest.mark.parametrize("kind", ["queue", "durable"])
@pytest.mark.parametrize("shape", ["redis", "cluster"])
def test_a_node_s_first_burst_fills_a_rejecting_queue_and_no_more(rig, shape, kind):
    url = getattr(rig, shape)().url
    first, second = rig.broker(redis=url), rig.broker(redis=url, lease="10m")
    destination, producer = "/queue/q" if kind == "queue" else "/topic/t", rig.connect(second)
    terms = {"x-max-length": 5, "x-overflow": "reject-publish", "durable": "true", "auto-delete": "false"}
    rig.subscriber(first, destination, headers={"id": "s", **terms}).disconnect()

    producer.write(b"".join(encode("SEND", {"destination": destination, "receipt": n}) for n in range(20)))

    answers = [(answer.command, answer["receipt-id"]) for answer in producer.until_closed()]
    assert answers == [*(("RECEIPT", str(n)) for n in range(5)), ("ERROR", "5")]
    assert len(rig.subscriber(first, destination, headers={"id": "s", **terms}).gather()) == 5


def test_one_connection_can_declare_many_queues_at_once(producer, subscriber, name):
    producer.timeout = 30  # On a Cluster, each queue takes several synced round trips.
    for number in range(200):
        for body in "abc":
            producer.post("SEND", {"destination": f"/queue/{name}.{number}", "x-max-length": 1}, body)
    producer.send(f"/queue/{name}", "done")

    assert texts(subscriber(f"/queue/{name}.*").gather(1)) == ["c"] * 200


@pytest.mark.parametrize("first", ["/queue/", "/stream/"])
def test_a_stream_and_its_alias_share_their_dedupe_ids(connect, name, first):
    connect().send(f"/queue/{name}", "begins", {"x-queue-type": "stream"})
    connect().send(first + name, "once", {"dedupe-id": "a"})

    for kind in "/queue/", "/stream/":
        receipt = connect().request("SEND", {"destination": kind + name, "dedupe-id": "a"}, "again")
        assert receipt.get("duplicate") == "true"


def test_a_selector_on_artemis_s_size_is_refused_since_it_would_never_match(consumer, queue):
    error = consumer.refused("SUBSCRIBE", {"id": "s", "destination": queue, "selector": "AMQSize > 9"})

    assert "AMQSize is not known" in error["message"]
