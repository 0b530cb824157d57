import re

import pytest

from tests.support.talk import EACH
from tests.support.wire import now_ms, texts

DIALECT = "artemis"
ANYCAST, TO_ANYCAST = {"subscription-type": "ANYCAST"}, {"destination-type": "ANYCAST"}
MULTICAST, TO_MULTICAST = {"subscription-type": "MULTICAST"}, {"destination-type": "MULTICAST"}
DURABLE_NAMES = [
    "durable-subscription-name",
    "durable-subscriber-name",
    "activemq.subscriptionName",
]


def test_connected_names_artemis_and_echoes_a_request_id(connect):
    connected = connect(headers={"request-id": "7"}).connected

    assert "ActiveMQ-Artemis" in connected["server"]
    assert connected["response-id"] == "7"


def test_the_usual_headers_come_through(producer, subscriber, queue):
    headers = {"correlation-id": "c", "type": "t", "reply-to": "/queue/r", "content-type": "a/b", "own": "x"}
    headers |= {"persistent": "true", "priority": "7", "expires": str(now_ms() + 60_000)}
    producer.send(queue, "a", headers)

    assert subscriber(queue).message().headers.items() >= {**headers, "destination": queue}.items()


def test_redelivered_is_false_at_first(producer, subscriber, queue):
    producer.send(queue, "a")
    first = subscriber(queue, EACH)
    assert first.message()["redelivered"] == "false"

    first.disconnect()

    assert subscriber(queue).message()["redelivered"] == "true"


@pytest.mark.parametrize("own_id", [{}, {"id": ""}], ids=["none", "empty"])
def test_a_subscription_needs_no_id(producer, consumer, queue, own_id):
    consumer.call("SUBSCRIBE", {"destination": queue, **own_id})
    producer.send(queue, "a")

    assert consumer.message().text == "a"


# Addresses


def test_anycast_makes_a_bare_name_a_queue(producer, subscriber, name):
    producer.send(f"news.{name}", "a", TO_ANYCAST)

    message = subscriber(f"news.{name}", headers=ANYCAST).message()

    assert (message.text, message["destination"]) == ("a", f"news.{name}")


def test_multicast_makes_a_bare_name_a_topic(producer, subscriber, name):
    readers = [subscriber(name, headers=MULTICAST) for _ in "ab"]

    producer.send_all(name, "ab", TO_MULTICAST)

    for reader in readers:
        assert [(each.text, each["destination"]) for each in reader.messages(2)] == [("a", name), ("b", name)]


def test_a_multicast_address_needs_no_routing_type(producer, subscriber, name):
    address = f"news.{name}.eu"
    producer.send(address, "unheard")
    readers = [subscriber(each) for each in (address, address, f"news.{name}.#")]

    producer.send_all(address, "abc")

    for reader in readers:
        assert [(each.text, each["destination"]) for each in reader.messages(3)] == [
            (c, address) for c in "abc"
        ]


def test_a_bare_name_reaches_an_anycast_queue(producer, subscriber, name):
    worker = subscriber(name, headers=ANYCAST)

    producer.send(name, "a")

    assert worker.message().text == "a"


def test_a_queue_and_a_topic_may_have_one_name(producer, subscriber, queue, topic):
    reader = subscriber(topic)

    producer.send(queue, "queue")
    producer.send(topic, "topic")

    assert (reader.message().text, subscriber(queue).message().text) == ("topic", "queue")


@pytest.mark.parametrize("kind", ["queue", "topic"])
@pytest.mark.parametrize(("wildcard", "ends"), [("*", [".a"]), ("#", ["", ".a", ".a.b"])])
def test_wildcards(producer, subscriber, name, kind, wildcard, ends):
    reader = subscriber(f"/{kind}/{name}.{wildcard}")

    for end in "", ".a", ".a.b":
        producer.send(f"/{kind}/{name}{end}")

    found = reader.messages(len(ends)) + reader.gather()
    assert sorted(each["destination"] for each in found) == [f"/{kind}/{name}{end}" for end in ends]


@pytest.mark.parametrize(("prefix", "headers"), [("", {}), ("", MULTICAST), ("/topic/", {})], ids=str)
def test_each_queue_of_an_address_collects_it(producer, subscriber, name, prefix, headers):
    billing, audit = (f"{prefix}{name}::{name}.{each}" for each in ("billing", "audit"))
    for queue in billing, audit:
        subscriber(queue, headers=headers).disconnect()

    producer.send(prefix + name, "both")
    producer.send(audit, "one")
    producer.send(prefix + name, "end")

    assert texts(subscriber(billing, headers=headers).until("end")) == ["both"]
    assert texts(subscriber(audit, headers=headers).until("end")) == ["both", "one"]


@pytest.mark.parametrize(("prefix", "headers"), [("", ANYCAST), ("/queue/", {})], ids=str)
def test_the_queues_of_an_anycast_address_share_it(producer, subscriber, name, prefix, headers):
    workers = [subscriber(f"{prefix}{name}::{name}.{each}", headers=headers) for each in "xy"]

    producer.send_all(prefix + name, "abcd")

    assert sorted(each.text for worker in workers for each in worker.gather(1)) == list("abcd")


# Durable subscriptions


@pytest.mark.parametrize("header", DURABLE_NAMES)
@pytest.mark.parametrize("form", ["/topic/{}", "news.{}"])
def test_a_durable_subscription_collects_until_it_is_removed(connect, producer, name, form, header):
    address, terms = form.format(name), {"id": "d", header: "audit"}
    client = connect(headers={"client-id": name})
    client.subscribe(address, headers=terms)
    client.disconnect()
    producer.send(address, "kept")

    client = connect(headers={"client-id": name})
    client.subscribe(address, headers=terms)
    message = client.message()
    assert (message.text, message["destination"]) == ("kept", address)

    client.unsubscribe("d", terms)
    producer.send(address, "unheard")
    client.subscribe(address, headers=terms)
    producer.send(address, "end")
    assert client.until("end") == []


def test_a_durable_subscription_needs_a_client_id(consumer, topic):
    assert consumer.refused("SUBSCRIBE", {"id": "d", "destination": topic, DURABLE_NAMES[0]: "audit"})


@pytest.mark.parametrize(("prefix", "headers"), [("", ANYCAST), ("/queue/", {})], ids=str)
def test_a_queue_ignores_a_durable_name(connect, producer, name, prefix, headers):
    client = connect(headers={"client-id": name})
    client.subscribe(prefix + name, headers={DURABLE_NAMES[0]: "audit", **headers})

    producer.send(f"/queue/{name}", "a")

    assert client.message().text == "a"


def test_no_local_hides_a_connection_s_own_messages(producer, subscriber, topic):
    reader = subscriber(topic, headers={"no-local": "true"})

    reader.send(topic, "own")
    producer.send(topic, "other")

    assert reader.message().text == "other"


# Headers of its own


@pytest.mark.parametrize("header", ["AMQ_SCHEDULED_DELAY", "AMQ_SCHEDULED_TIME"])
def test_a_message_can_be_scheduled(producer, subscriber, queue, header):
    worker, start = subscriber(queue), now_ms()

    producer.send(queue, "a", {header: 500 + (start if header.endswith("TIME") else 0)})

    assert worker.message().text == "a"
    assert now_ms() >= start + 490


def test_a_duplicate_id_is_stored_once(producer, subscriber, queue):
    producer.send_all(queue, "ab", {"_AMQ_DUPL_ID": "1"})
    producer.send(queue, "end")

    assert texts(subscriber(queue).until("end")) == ["a"]


def test_a_group_goes_to_one_consumer(producer, subscriber, queue):
    workers, group = [subscriber(queue) for _ in "ab"], {"_AMQ_GROUP_ID": "g", "_AMQ_GROUP_SEQUENCE": "1"}

    producer.send_all(queue, "abcd", group)

    none, everything = sorted((worker.gather(1) for worker in workers), key=len)
    assert (none, texts(everything)) == ([], list("abcd"))
    assert everything[0].headers.items() >= group.items()


@pytest.mark.parametrize(("size", "least", "most"), [(0, 1, 1), (5000, 2, 6), (-1, 30, 30)])
def test_the_consumer_window_counts_bytes(producer, subscriber, queue, size, least, most):
    producer.send_all(queue, ["x" * 1000] * 30)

    worker = subscriber(queue, EACH, {"consumer-window-size": size})

    assert len(worker.messages(least) + worker.gather()) <= most


@pytest.mark.parametrize(
    "selector",
    [
        "n = '10'",
        "convert_string_expressions:n > 9 AND rush = TRUE",
        "no_convert_string_expressions:n = '10'",
        "hyphenated_props:trace-id = 'x'",
        "no_hyphenated_props:n = '10'",
        "convert_string_expressions:hyphenated_props:trace-id = 'x' AND n - 1 = 9",
        "\"trace-id\" = 'x'",
        "AMQPriority = 7",
        "AMQDurable = 'DURABLE'",
        "AMQGroupID = 'g'",
        "_AMQ_GROUP_ID = 'g'",
        "AMQExpiration > 0 AND AMQTimestamp > 0",
        "JMSCorrelationID = 'c' AND JMSType = 't'",
    ],
    ids=lambda selector: re.sub(r"\W+", "-", selector),
)
@pytest.mark.parametrize("kind", ["queue", "topic"])
def test_selectors(producer, subscriber, name, kind, selector):
    destination = f"/{kind}/{name}"
    reader = subscriber(destination, headers={"selector": selector})
    headers = {"n": 10, "rush": "true", "trace-id": "x", "priority": 7, "persistent": "true"}
    headers |= {"JMSXGroupID": "g", "expires": now_ms() + 60_000, "correlation-id": "c", "type": "t"}

    producer.send(destination, "other", {"n": 9})
    producer.send(destination, "wanted", headers)

    assert reader.message().text == "wanted"


def test_a_selector_can_name_a_topic_s_address(producer, subscriber, topic, name):
    reader = subscriber(f"{topic}.*", headers={"selector": f"AMQAddress = '{name}.b'"})

    for end in "ab":
        producer.send(f"{topic}.{end}", end)

    assert reader.message().text == "b"
