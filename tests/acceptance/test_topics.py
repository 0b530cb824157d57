"""Topics: fan-out, wildcards, durable subscriptions and virtual topics."""

import pytest

from tests.support.wire import VERSIONS, credentials, texts

PERSISTENT = {"persistent": "true"}
FEED = {"activemq.subscriptionName": "feed"}  # the name the `durable` fixture subscribes under


# Fan-out


def test_every_subscriber_gets_every_message_in_order(producer, topic, subscriber):
    listeners = [subscriber(topic, version=version) for version in VERSIONS]
    bodies = [str(n) for n in range(100)]
    producer.send_all(topic, bodies)
    for listener in listeners:
        assert texts(listener.messages(100)) == bodies


def test_late_subscriber_gets_no_history(producer, topic, subscriber):
    producer.send(topic, "before", PERSISTENT)
    listener = subscriber(topic)
    producer.send(topic, "after")
    assert listener.until("after") == []


def test_two_subscriptions_on_one_connection_get_a_copy_each(producer, consumer, topic):
    ids = {consumer.subscribe(topic, "client-individual") for _ in range(2)}
    producer.send(topic, "x")
    copies = consumer.messages(2)
    assert {copy["subscription"] for copy in copies} == ids
    for copy in copies:
        consumer.ack(copy)


def test_queue_and_topic_of_one_name_are_unrelated(producer, queue, topic, subscriber, drain):
    listener = subscriber(topic)
    producer.send(queue, "queued")
    producer.send(topic, "published")
    assert listener.until("published") == []
    assert texts(drain(queue)) == ["queued"]


def test_stalled_subscriber_delays_nobody_and_catches_up(producer, topic, subscriber):
    stalled = subscriber(topic, "client-individual", {"activemq.prefetchSize": 1})
    brisk = subscriber(topic)
    producer.send_all(topic, "abc")
    assert texts(brisk.messages(3)) == ["a", "b", "c"]
    message = stalled.message()
    stalled.expect_silence()
    for body in "bc":
        stalled.ack(message)
        message = stalled.message()
        assert message.text == body


def test_no_local_hides_only_this_connections_messages(producer, topic, subscriber):
    chatty, other = subscriber(topic, headers={"activemq.noLocal": "true"}), subscriber(topic)
    chatty.send(topic, "mine")
    producer.send(topic, "theirs")
    assert chatty.until("theirs") == []
    assert texts(other.messages(2)) == ["mine", "theirs"]


# Wildcards


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        (".*", [".eu", ".us"]),
        (".*.paid", [".eu.paid", ".us.paid"]),
        (".eu.>", [".eu", ".eu.paid", ".eu.paid.late"]),
        (".*.paid.>", [".eu.paid", ".us.paid", ".eu.paid.late"]),
        (".e*", []),
    ],
)
def test_wildcards(producer, consumer, topic, pattern, matches):
    """* is one whole segment; > is the rest, even when nothing is left."""
    consumer.subscribe(topic + pattern)
    for suffix in ["", ".eu", ".us", ".eu.paid", ".us.paid", ".eu.paid.late", "/eu"]:
        producer.send(topic + suffix, "x")
    messages = consumer.messages(len(matches)) + consumer.gather(0.1)
    assert [message["destination"] for message in messages] == [topic + suffix for suffix in matches]


# Durable subscriptions


@pytest.mark.parametrize("version", VERSIONS)
def test_durable_collects_while_offline(producer, topic, durable, version):
    durable(topic, version=version).disconnect()
    producer.send_all(topic, "abc", PERSISTENT)
    messages = durable(topic, version=version).messages(3)
    assert [(m.text, m["destination"]) for m in messages] == [(body, topic) for body in "abc"]


def test_durable_collects_messages_not_marked_persistent(producer, topic, durable):
    durable(topic).disconnect()
    producer.send(topic, "x")
    assert durable(topic).message().text == "x"


def test_durable_redelivers_only_what_was_not_acked(producer, topic, durable):
    client = durable(topic)
    producer.send_all(topic, "abc", PERSISTENT)
    client.ack(client.messages(3)[1])
    client.drop()
    producer.send(topic, "end", PERSISTENT)
    assert texts(durable(topic).until("end")) == ["a", "c"]


def test_durable_is_known_by_name_not_by_subscription_id(producer, topic, durable):
    durable(topic, headers={"id": "old"}).disconnect()
    producer.send(topic, "x", PERSISTENT)
    assert durable(topic, headers={"id": "new"}).message()["subscription"] == "new"


def test_same_name_under_another_client_id_is_another_subscription(connect, producer, name, topic):
    def attach(client_id):
        client = connect("1.2", {"client-id": client_id})
        client.subscribe(topic, headers=FEED)
        return client

    client_ids = [f"{name}-1", f"{name}-2"]
    for client_id in client_ids:
        attach(client_id).disconnect()
    producer.send(topic, "x", PERSISTENT)
    assert [attach(client_id).message().text for client_id in client_ids] == ["x", "x"]


def test_plain_unsubscribe_only_pauses_a_durable(producer, topic, durable):
    client = durable(topic)
    client.unsubscribe("d")
    producer.send(topic, "kept", PERSISTENT)
    client.subscribe(topic, headers=FEED)
    assert client.message().text == "kept"


def test_unsubscribe_with_the_name_removes_a_paused_durable(producer, topic, durable):
    client = durable(topic)
    client.unsubscribe("d")
    producer.send(topic, "discarded", PERSISTENT)
    client.unsubscribe("d", FEED)
    producer.send(topic, "never collected", PERSISTENT)
    client.subscribe(topic, headers=FEED)
    producer.send(topic, "fresh", PERSISTENT)
    assert client.until("fresh") == []


def test_removing_a_durable_that_does_not_exist_is_survived(connect, producer, name, topic):
    """Applications reset their subscription at start-up, the first start included."""
    client = connect("1.2", {"client-id": name})
    client.request("UNSUBSCRIBE", {"id": "d", **FEED})
    client.subscribe(topic, headers=FEED)
    producer.send(topic, "x")
    assert client.message().text == "x"


def test_moving_a_durable_to_another_topic_starts_afresh(producer, topic, durable):
    durable(f"{topic}.old").disconnect()
    producer.send(f"{topic}.old", "stale", PERSISTENT)
    client = durable(f"{topic}.new")
    producer.send(f"{topic}.old", "stale", PERSISTENT)
    producer.send(f"{topic}.new", "fresh", PERSISTENT)
    assert client.until("fresh") == []


def test_client_id_in_use_is_refused_and_the_holder_is_undisturbed(dial, producer, name, topic, durable):
    holder, rival = durable(topic), dial()
    rival.post("CONNECT", {**credentials(), "accept-version": "1.2", "client-id": name})
    assert [frame.command for frame in rival.until_closed()] == ["ERROR"]
    producer.send(topic, "x")
    assert holder.message().text == "x"


def test_durable_subscription_to_a_queue_is_refused(connect, name, queue):
    connect("1.2", {"client-id": name}).refused("SUBSCRIBE", {"id": "d", "destination": queue, **FEED})


# Virtual topics


def test_virtual_topic_copies_to_each_consumer_queue_and_to_plain_subscribers(producer, name, subscriber):
    topic = f"/topic/VirtualTopic.{name}"
    destinations = [topic, f"/queue/Consumer.A.VirtualTopic.{name}", f"/queue/Consumer.B.VirtualTopic.{name}"]
    readers = [subscriber(destination) for destination in destinations]
    producer.send(topic, "x", {"k": "v"})
    messages = [reader.message() for reader in readers]
    assert [(m["destination"], m["k"]) for m in messages] == [(each, "v") for each in destinations]
    assert messages[1]["original-destination"] == topic


def test_virtual_topic_queue_collects_from_its_first_subscription_on(producer, name, subscriber, drain):
    topic, queue = f"/topic/VirtualTopic.{name}", f"/queue/Consumer.A.VirtualTopic.{name}"
    producer.send(topic, "too early")
    subscriber(queue).disconnect()
    producer.send_all(topic, "ab")
    assert texts(drain(queue)) == ["a", "b"]


def test_virtual_topic_workers_of_one_group_compete(producer, name, subscriber):
    queue = f"/queue/Consumer.A.VirtualTopic.{name}"
    workers = [subscriber(queue, "client", {"activemq.prefetchSize": 1}) for _ in range(2)]
    producer.send_all(f"/topic/VirtualTopic.{name}", "ab")
    assert sorted(worker.message().text for worker in workers) == ["a", "b"]
