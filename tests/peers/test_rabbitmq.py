import time

import pytest

from tests.peers.django import run_django_stomp
from tests.peers.slips import *  # noqa: F403
from tests.support.talk import EACH
from tests.support.wire import credentials, texts

DIALECT = "rabbitmq"
KEYS = ["a", "b", "a.b", "a.c", "a.b.b.c"]


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [("a.#", "a a.b a.c a.b.b.c"), ("#.b", "b a.b"), ("a.#.c", "a.c a.b.b.c"), ("#.*.#.c", "a.c a.b.b.c")],
)
@pytest.mark.parametrize(
    "headers", [{}, {"durable": "true", "auto-delete": "false"}], ids=["plain", "durable"]
)
def test_a_hash_is_any_number_of_words(producer, subscriber, topic, pattern, matches, headers):
    reader = subscriber(f"{topic}.{pattern}", headers=headers)

    for key in KEYS:
        producer.send(f"{topic}.{key}", key)

    assert texts(reader.gather()) == matches.split()


def test_amq_topic_is_the_topics(producer, subscriber, name):
    readers = [subscriber(f"{prefix}{name}.*") for prefix in ("/topic/", "/exchange/amq.topic/")]

    producer.send(f"/exchange/amq.topic/{name}.a", "a")
    producer.send(f"/topic/{name}.b", "b")

    for reader in readers:
        assert [each["destination"] for each in reader.messages(2)] == [
            f"/topic/{name}.a",
            f"/topic/{name}.b",
        ]


def test_amq_direct_goes_by_the_whole_key_and_is_no_topic(producer, subscriber, name):
    starred, plain = (
        subscriber(f"/exchange/amq.direct/{name}.*"),
        subscriber(f"/exchange/amq.direct/{name}.a"),
    )
    everything = subscriber("/topic/#")

    producer.send(f"/exchange/amq.direct/{name}.a", "a")
    producer.send(f"/exchange/amq.direct/{name}.*", "star")

    assert texts(starred.gather()) == ["star"]
    assert [(each.text, each["destination"]) for each in plain.gather()] == [
        ("a", f"/exchange/amq.direct/{name}.a")
    ]
    everything.expect_silence()


def test_amq_fanout_ignores_keys(producer, subscriber):
    readers = [subscriber("/exchange/amq.fanout"), subscriber("/exchange/amq.fanout/x")]

    producer.send("/exchange/amq.fanout/y", "a")

    assert [reader.message().text for reader in readers] == ["a", "a"]


def test_an_unknown_exchange_is_refused(producer):
    assert producer.refused("SEND", {"destination": "/exchange/orders/a"})


def test_an_auto_delete_queue_goes_with_its_last_consumer(producer, subscriber, queue):
    terms = {"auto-delete": "true"}
    producer.send_all(queue, "ab", terms)
    first, second = subscriber(queue, EACH, terms), subscriber(queue, EACH, terms)
    first.messages(2)

    first.disconnect()
    assert sorted(texts(second.messages(2))) == ["a", "b"]
    second.disconnect()
    time.sleep(0.3)

    subscriber(queue, EACH, terms).expect_silence()


def test_a_named_queue_on_a_topic_is_shared_and_goes_with_its_consumers(producer, subscriber, topic, name):
    workers = [subscriber(topic, EACH, {"x-queue-name": name, "prefetch-count": 1}) for _ in "ab"]
    producer.send_all(topic, "abc")
    assert sorted(worker.message().text for worker in workers) == ["a", "b"]

    for worker in workers:
        worker.disconnect()
    time.sleep(0.3)

    subscriber(topic, EACH, {"x-queue-name": name}).expect_silence()


def test_durable_alone_removes_a_subscription(producer, consumer, topic):
    terms = {"id": "d", "durable": "true", "auto-delete": "false"}
    consumer.subscribe(topic, headers=terms)

    consumer.unsubscribe("d", {"durable": "true"})

    producer.send(topic, "a")
    consumer.subscribe(topic, headers=terms)
    consumer.expect_silence()


def test_x_max_priority_orders_a_queue(producer, subscriber, queue, name):
    terms = {"x-max-priority": 3}
    for priority in "", "1", "3", "9", "0":
        producer.send(queue, priority, {**terms, **({"priority": priority} if priority else {})})
    producer.send(f"/amq/queue/{name}", "2", {"priority": 2})

    assert texts(subscriber(f"/amq/queue/{name}").messages(6)) == ["3", "9", "2", "1", "", "0"]


@pytest.mark.parametrize("cause", ["rejected", "expired", "overflow"])
def test_dead_letters_go_where_the_queue_was_told(producer, subscriber, queue, name, cause):
    dead = subscriber(f"/queue/dead.{name}")
    terms = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": f"dead.{name}", "x-max-length": 1}

    producer.send(queue, "a", {**terms, **({"expiration": 50} if cause == "expired" else {})})
    if cause == "rejected":
        worker = subscriber(f"/amq/queue/{name}", EACH)
        worker.nack(worker.message(), {"requeue": "false"})
    elif cause == "overflow":
        producer.send(f"/amq/queue/{name}", "b")

    assert dead.message().text == "a"


def test_x_max_length_bytes_drops_the_oldest(producer, subscriber, queue, name):
    producer.send(queue, "aa", {"x-max-length-bytes": 5})
    producer.send_all(f"/amq/queue/{name}", ["bb", "cc"])

    assert texts(subscriber(f"/amq/queue/{name}").gather()) == ["bb", "cc"]


def test_x_expires_ends_an_unused_queue(producer, subscriber, queue):
    producer.send(queue, "a", {"x-expires": 300})
    time.sleep(1.5)

    subscriber(queue, headers={"x-expires": 300}).expect_silence()


@pytest.mark.parametrize(
    ("offset", "wanted"), [("first", "abcd"), ("offset=2", "cd"), ("offset=4", ""), ("next", "")]
)
def test_a_queue_can_be_a_stream(producer, subscriber, queue, name, offset, wanted):
    producer.send_all(queue, "abc", {"x-queue-type": "stream", "x-max-age": "1h"})
    producer.send(f"/amq/queue/{name}", "d")
    time.sleep(0.3)

    read = subscriber(
        f"/amq/queue/{name}", "client", {"prefetch-count": 10, "x-stream-offset": offset}
    ).gather(0.7)

    assert [(each.text, each["x-stream-offset"]) for each in read] == [
        (c, str("abcd".index(c))) for c in wanted
    ]


def test_a_queue_cannot_become_a_stream(connect, queue):
    connect().send(queue, "a")

    assert connect().refused("SEND", {"destination": queue, "x-queue-type": "stream"})


def test_a_subscription_needs_no_id(producer, consumer, queue):
    consumer.call("SUBSCRIBE", {"destination": queue})
    producer.send(queue, "a")

    assert "subscription" not in consumer.message()
    consumer.call("UNSUBSCRIBE", {"destination": queue})


def test_redelivered_is_false_at_first_and_a_nack_requeues_at_once(producer, subscriber, queue):
    producer.send_all(queue, "ab")
    worker = subscriber(queue, EACH, {"prefetch-count": 2})
    first, _ = worker.messages(2)

    worker.nack(first)

    assert (first["redelivered"], worker.message(0.8)["redelivered"]) == ("false", "true")


def test_a_temporary_reply_to_subscribes(producer, subscriber, queue):
    server = subscriber(queue)
    producer.send(queue, "ask", {"reply-to": "/temp-queue/r"})

    server.send(server.message()["reply-to"], "answer")

    assert producer.message()["subscription"] == "/temp-queue/r"


@pytest.mark.parametrize(
    "headers", [{"user-id": "another"}, {"expiration": "2027-01-31"}, {"x-max-age": "1h"}]
)
def test_a_wrong_property_is_refused(producer, queue, headers):
    assert producer.refused("SEND", {"destination": queue, **headers})


def test_the_server_header_names_rabbitmq(consumer):
    assert "RabbitMQ" in consumer.connected["server"]


@pytest.mark.parametrize("source", ["/topic/{}", "/queue/Consumer.A.VirtualTopic.{}"])
def test_django_listeners_share_a_named_queue(nodes, name, source):
    target = f"/topic/VirtualTopic.{name}" if "Virtual" in source else f"/topic/{name}"

    shares = run_django_stomp(nodes[0], source.format(name), target)

    assert sorted(shares[0] + shares[1]) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "terms", [{"exclusive": "true"}, {"auto-delete": "true"}, {"x-expires": 100}], ids=str
)
@pytest.mark.parametrize("command", ["SUBSCRIBE", "SEND"])
def test_a_header_does_not_end_a_queue_that_was_made_to_last(
    connect, producer, subscriber, queue, command, terms
):
    """RabbitMQ refuses the frame, and Hoofbeat ignores the header, as ActiveMQ does."""
    producer.send_all(queue, "ab")
    visitor = connect()

    visitor.request(command, {"id": "s", "destination": queue, "ack": EACH, **terms})
    visitor.close()
    time.sleep(0.5)

    assert sorted(texts(subscriber(queue).gather()))[-2:] == ["a", "b"]


@pytest.mark.parametrize("second", [{}, {"exclusive": "true"}], ids=str)
@pytest.mark.parametrize("kind", ["queue", "topic"])
def test_a_queue_that_was_made_exclusive_refuses_a_second_connection(connect, name, kind, second):
    frame = {"destination": f"/{kind}/{name}", **({"x-queue-name": name} if kind == "topic" else {})}
    owner = connect()
    owner.call("SUBSCRIBE", {"id": "1", "exclusive": "true", **frame})

    error = connect().refused("SUBSCRIBE", {"id": "1", **second, **frame})

    assert "exclusive" in error["message"] + error.text
    owner.call("SUBSCRIBE", {"id": "2", "exclusive": "true", **frame})


def test_queue_arguments_reach_the_consumer(producer, subscriber, queue):
    terms = {
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": "dead",
        "x-max-length": "9",
        "x-max-length-bytes": "1000",
        "x-max-priority": "3",
        "x-expires": "100000",
        "x-overflow": "drop-head",
        "x-queue-type": "classic",
        "auto-delete": "false",
    }
    producer.send(queue, "a", terms)

    assert subscriber(queue, headers=terms).message().headers.items() >= terms.items()


@pytest.mark.parametrize("command", ["SEND", "SUBSCRIBE"])
@pytest.mark.parametrize("destination", ["/topics/news", "/topic", "/queue", "/amq/news", "/exchange"])
def test_a_misspelt_prefix_is_refused(producer, command, destination):
    error = producer.refused(command, {"id": "s", "destination": destination})

    assert "destination" in error["message"]


def test_a_durable_subscription_needs_an_id(consumer, topic):
    error = consumer.refused("SUBSCRIBE", {"destination": topic, "durable": "true", "auto-delete": "false"})

    assert "'id'" in error.text


def test_a_stream_takes_x_max_length_bytes(producer, subscriber, queue):
    terms = {"x-queue-type": "stream", "x-max-length-bytes": 1000}
    producer.send_all(queue, "ab", terms)

    reader = subscriber(queue, "client", {**terms, "prefetch-count": 10, "x-stream-offset": "first"})

    assert texts(reader.messages(2)) == ["a", "b"]


def test_another_virtual_host_is_refused(dial):
    client = dial()

    client.post("CONNECT", {**credentials(), "accept-version": "1.2", "host": "/test"})

    error = client.read()
    assert error.command == "ERROR"
    assert "virtual host '/test'" in error.text.lower()
