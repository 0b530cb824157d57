"""ActiveMQ's extensions to STOMP."""

import json
import time

import pytest

from tests.support.wire import DLQ, map_entries, now_ms, texts

PERSISTENT = {"persistent": "true"}
BROWSE = {"browser": "true"}


# The headers of a MESSAGE


def test_default_message_headers(producer, queue, subscriber):
    producer.send(queue, "x")
    message = subscriber(queue).message()
    assert (message["expires"], message["priority"]) == ("0", "4")
    assert abs(int(message["timestamp"]) - now_ms()) < 10_000
    assert "redelivered" not in message  # not "false": clients test for presence


def test_jms_headers_are_passed_on(producer, queue, subscriber):
    headers = {
        "persistent": "true",
        "priority": "7",
        "expires": str(now_ms() + 60_000),
        "timestamp": "1700000000000",
        "correlation-id": "c:1",
        "type": "Order",
        "reply-to": "/topic/replies",
    }
    producer.send(queue, "x", headers)
    message = subscriber(queue).message()
    assert {key: message.get(key) for key in headers} == headers


def test_server_header_mentions_activemq(producer):
    """stomp-php sends prefetch and durable headers only to a server whose name contains the word."""
    assert "activemq" in producer.connected["server"].lower()


# Selectors

ORDER = {
    "region": "eu",
    "qty": "10",
    "price": "2.5",
    "rush": "true",
    "who": "O'Neil",
    "priority": "7",
    "type": "Order",
    "correlation-id": "c1",
}


@pytest.mark.parametrize(
    ("matching", "failing"),
    [
        pytest.param("region = 'eu' AND who = 'O''Neil'", "region = 'EU'", id="strings"),
        pytest.param("qty > 9 AND qty = 10 AND qty = '10'", "qty < 9", id="text-compared-as-number"),
        pytest.param("price > 1.5 AND qty BETWEEN 10 AND 20", "qty NOT BETWEEN 1 AND 10", id="ranges"),
        pytest.param("rush = TRUE", "rush = FALSE", id="booleans"),
        pytest.param("region IN ('us', 'eu')", "region NOT IN ('us', 'eu')", id="in"),
        pytest.param("who LIKE 'O_N%'", "who LIKE 'O.N%'", id="like"),
        pytest.param(
            "absent IS NULL AND region is not null", "absent <> 'x' OR NOT (absent = 'x')", id="null"
        ),
        pytest.param("qty = 10 OR qty = 1 AND qty = 2", "(qty = 10 OR qty = 1) AND qty = 2", id="precedence"),
        pytest.param("JMSPriority > 6 AND JMSType = 'Order'", "JMSCorrelationID <> 'c1'", id="jms-names"),
    ],
)
def test_selector_language(producer, consumer, topic, matching, failing):
    for label, selector in [("matching", matching), ("failing", failing)]:
        consumer.subscribe(topic, headers={"id": label, "selector": f"({selector}) OR last = 'yes'"})
    producer.send(topic, "order", ORDER)
    producer.send(topic, "last", {"last": "yes"})
    before = consumer.until("last") + consumer.until("last")
    assert [message["subscription"] for message in before] == ["matching"]


def test_queue_selector_leaves_the_rest_in_order(producer, queue, subscriber, drain):
    for n, colour in enumerate(["red", "blue", "green", "blue", "red"]):
        producer.send(queue, str(n), {"colour": colour})
    picky = subscriber(queue, headers={"selector": "colour = 'blue'"})
    assert texts(picky.messages(2)) == ["1", "3"]
    picky.disconnect()
    assert texts(drain(queue)) == ["0", "2", "4"]


def test_replies_on_a_shared_queue_are_picked_by_correlation_id(producer, queue, subscriber):
    callers = {key: subscriber(queue, headers={"selector": f"JMSCorrelationID = '{key}'"}) for key in "ab"}
    for key in "cba":
        producer.send(queue, key, {"correlation-id": key})
    assert {key: caller.message().text for key, caller in callers.items()} == {"a": "a", "b": "b"}


def test_selector_finds_a_match_behind_a_deep_backlog(producer, queue, subscriber):
    producer.send_all(queue, ["hay"] * 1500)
    producer.send(queue, "needle", {"kind": "needle"})
    assert subscriber(queue, headers={"selector": "kind = 'needle'"}).message().text == "needle"


def test_malformed_selector_is_refused(consumer, queue):
    consumer.refused("SUBSCRIBE", {"id": "1", "destination": queue, "selector": "a = = 1"})


# Expiry and dead letters


def test_expired_messages_are_not_delivered(producer, queue, drain):
    """expires is a point in time, in ms since 1970, not a lifetime; 0 is never."""
    for body, expires in [
        ("soon", now_ms() + 200),
        ("1970", 60_000),
        ("never", 0),
        ("later", now_ms() + 60_000),
    ]:
        producer.send(queue, body, {"expires": expires})
    time.sleep(0.3)
    assert texts(drain(queue)) == ["never", "later"]


def test_expired_persistent_message_is_dead_lettered(producer, name, queue, subscriber, drain):
    graveyard = subscriber(DLQ, headers={"selector": f"test = '{name}'"})
    expires = now_ms() + 200
    producer.send(queue, "late", {**PERSISTENT, "test": name, "expires": expires})
    time.sleep(0.3)
    assert drain(queue) == []
    dead = graveyard.message()
    assert (dead.text, dead["original-destination"]) == ("late", queue)
    assert (dead["expires"], dead["originalExpiration"]) == ("0", str(expires))
    assert "expired" in dead["dlqDeliveryFailureCause"].lower()


def test_poison_message_reaches_the_dlq_intact(producer, name, queue, poison, drain):
    producer.send(queue, b"\0bad", {**PERSISTENT, "test": name, "correlation-id": "c", "content-length": 4})
    deliveries, dead = poison(queue)
    assert (dead["destination"], dead["original-destination"]) == (DLQ, queue)
    assert (dead.body, dead["correlation-id"]) == (b"\0bad", "c")
    assert dead["message-id"] == deliveries[0]["message-id"]
    assert drain(queue) == []


def test_poison_message_is_redelivered_six_times_first(producer, name, queue, poison):
    producer.send(queue, "bad", {**PERSISTENT, "test": name})
    deliveries, _ = poison(queue)
    assert [delivery.get("redelivered") for delivery in deliveries] == [None] + ["true"] * 6


def test_poison_message_is_kept_even_if_not_marked_persistent(producer, name, queue, poison):
    producer.send(queue, "bad", {"test": name})
    assert poison(queue)[1].text == "bad"


# Scheduling


def test_delayed_messages_wait_without_blocking_others(producer, queue, subscriber):
    reader = subscriber(queue)
    start = time.monotonic()
    producer.send(queue, "third", {"AMQ_SCHEDULED_DELAY": 1000})
    producer.send(queue, "second", {"AMQ_SCHEDULED_DELAY": 500, "k": "v"})
    producer.send(queue, "first")
    producer.disconnect()
    assert reader.message().text == "first"
    second = reader.message()
    assert time.monotonic() - start >= 0.49
    assert (second.text, second["k"]) == ("second", "v")
    assert reader.message().text == "third"
    assert time.monotonic() - start >= 0.99


def test_repeat_counts_the_deliveries_after_the_first(producer, queue, subscriber):
    reader = subscriber(queue)
    start = time.monotonic()
    schedule = {"AMQ_SCHEDULED_DELAY": 100, "AMQ_SCHEDULED_PERIOD": 200, "AMQ_SCHEDULED_REPEAT": 2}
    producer.send(queue, "tick", schedule)
    ticks = reader.messages(3)
    assert time.monotonic() - start >= 0.49
    assert len({tick["message-id"] for tick in ticks}) == 3
    assert len({tick["scheduledJobId"] for tick in ticks}) == 1
    assert not any(header.startswith("AMQ_SCHEDULED") for header in ticks[0].headers)
    reader.expect_silence(0.6)


def test_delayed_topic_message_goes_to_those_subscribed_when_it_is_due(producer, consumer, topic):
    producer.send(topic, "x", {"AMQ_SCHEDULED_DELAY": 600})
    consumer.subscribe(topic)
    assert consumer.message().text == "x"


# Message groups, exclusive and preferred consumers


def test_each_group_sticks_to_one_consumer_in_order(producer, queue, subscriber):
    workers = [subscriber(queue), subscriber(queue)]
    sent = [f"{group}{n}" for n, group in enumerate("aabcbbdacdda")]
    for body in sent:
        producer.send(queue, body, {"JMSXGroupID": body[0]})
    shares = [texts(worker.messages(1) + worker.gather()) for worker in workers]
    for group in "abcd":
        parts = [[body for body in share if body[0] == group] for share in shares]
        assert sorted(parts) == [[], [body for body in sent if body[0] == group]]


def test_group_waits_for_its_owner_and_moves_when_it_leaves(producer, queue, subscriber):
    owner = subscriber(queue, "client-individual", {"activemq.prefetchSize": 1})
    producer.send(queue, "1", {"JMSXGroupID": "g"})
    owner.message()
    other = subscriber(queue)
    producer.send(queue, "2", {"JMSXGroupID": "g"})
    producer.send(queue, "no group")
    assert other.until("no group") == []
    owner.drop()
    assert texts(other.messages(2)) == ["1", "2"]


def test_consumer_sees_the_group_id(producer, queue, subscriber):
    producer.send(queue, "x", {"JMSXGroupID": "g"})
    assert subscriber(queue).message()["JMSXGroupID"] == "g"


def test_exclusive_consumer_gets_everything_then_the_standby_does(producer, queue, subscriber):
    active, standby = (subscriber(queue, "client", {"activemq.exclusive": "true"}) for _ in range(2))
    producer.send_all(queue, "abcd")
    active.ack(active.messages(4)[1])
    active.drop()
    assert texts(standby.messages(2)) == ["c", "d"]


def test_exclusive_consumer_shuts_out_ordinary_ones(producer, queue, subscriber):
    subscriber(queue)
    exclusive = subscriber(queue, headers={"activemq.exclusive": "true"})
    producer.send_all(queue, "abcd")
    assert texts(exclusive.messages(4)) == list("abcd")


def test_consumer_of_higher_priority_is_filled_first(producer, queue, subscriber):
    fallback = subscriber(queue)
    preferred = subscriber(queue, "client", {"activemq.priority": 5, "activemq.prefetchSize": 3})
    for body in "abcd":
        producer.send(queue, body)
    assert texts(preferred.messages(3)) == ["a", "b", "c"]
    assert fallback.message().text == "d"


# Browsing


def test_browser_lists_the_queue_then_marks_the_end(producer, queue, subscriber, drain):
    producer.send_all(queue, "abc")
    browser = subscriber(queue, headers={**BROWSE, "id": "b"})
    *listed, end = browser.messages(4)
    assert texts(listed) == ["a", "b", "c"]
    assert (end["browser"], end["subscription"], end["destination"], end.body) == ("end", "b", queue, b"")
    browser.unsubscribe("b")
    assert [(m.text, m.get("redelivered")) for m in drain(queue)] == [("a", None), ("b", None), ("c", None)]


def test_browser_of_an_empty_queue_ends_at_once_and_sees_nothing_later(producer, queue, subscriber):
    browser = subscriber(queue, headers=BROWSE)
    assert browser.message()["browser"] == "end"
    producer.send(queue, "later")
    browser.expect_silence()


# Composite and wildcard destinations


def test_composite_send_reaches_each_destination(producer, queue, topic, subscriber):
    destinations = [f"{queue}.1", f"{queue}.2", topic]
    readers = [subscriber(destination) for destination in destinations]
    producer.send(",".join(destinations), "x")
    assert [reader.message()["destination"] for reader in readers] == destinations


def test_composite_subscription_reads_each_queue(producer, consumer, queue):
    consumer.post("SUBSCRIBE", {"id": "1", "destination": f"{queue}.1,{queue}.2"})
    for destination in (f"{queue}.1", f"{queue}.2"):
        producer.send(destination, "x")
        assert consumer.message()["destination"] == destination


def test_wildcard_consumer_reads_present_and_future_queues(connect, producer, queue, drain):
    producer.send(f"{queue}.old", "acked")
    producer.send(f"{queue}.too.deep", "unmatched")
    reader = connect()
    # No receipt: asking for one here can make ActiveMQ sit on the backlog.
    reader.post("SUBSCRIBE", {"id": "1", "destination": f"{queue}.*", "ack": "client-individual"})
    old = reader.message()
    reader.ack(old)
    producer.send(f"{queue}.new", "not acked")
    assert (old["destination"], reader.message()["destination"]) == (f"{queue}.old", f"{queue}.new")
    reader.disconnect()
    left = [texts(drain(f"{queue}.{suffix}")) for suffix in ("old", "new", "too.deep")]
    assert left == [[], ["not acked"], ["unmatched"]]


# Request and reply


@pytest.mark.parametrize("temp", ["/temp-queue/replies", "/temp-topic/replies"])
def test_temp_destination_of_one_name_is_private_to_each_caller(queue, subscriber, temp):
    server = subscriber(queue)
    callers = {key: subscriber(temp) for key in "ab"}
    for key, caller in callers.items():
        caller.send(queue, key, {"reply-to": temp, "correlation-id": key})
    for request in reversed(server.messages(2)):
        server.send(request["reply-to"], request.text.upper(), {"correlation-id": request["correlation-id"]})
    for key, caller in callers.items():
        reply = caller.message()
        assert (reply.text, reply["correlation-id"], reply["destination"]) == (key.upper(), key, temp)


def test_reply_waits_for_a_caller_that_subscribes_afterwards(producer, queue, subscriber):
    server = subscriber(queue)
    producer.send(queue, "ping", {"reply-to": "/temp-queue/r"})
    server.send(server.message()["reply-to"], "pong")
    producer.subscribe("/temp-queue/r")
    assert producer.message().text == "pong"


def test_server_survives_replying_to_a_caller_that_has_gone(producer, queue, subscriber):
    server, caller = subscriber(queue), subscriber("/temp-queue/r")
    caller.send(queue, "ping", {"reply-to": "/temp-queue/r"})
    request = server.message()
    caller.disconnect()
    server.request("SEND", {"destination": request["reply-to"]}, "too late")
    producer.send(queue, "next")
    assert server.message().text == "next"


def test_reply_to_that_is_no_destination_is_passed_on_as_it_is(producer, queue, subscriber):
    producer.send(queue, "x", {"reply-to": "worker-7"})
    assert subscriber(queue).message()["reply-to"] == "worker-7"


# Advisories


def test_consumer_advisory_counts_consumers(consumer, name, queue, subscriber):
    watcher = subscriber(f"/topic/ActiveMQ.Advisory.Consumer.Queue.{name}")
    first = consumer.subscribe(queue)
    consumer.subscribe(queue)
    consumer.unsubscribe(first)
    events = watcher.messages(3)
    assert [event["consumerCount"] for event in events] == ["1", "2", "1"]
    assert [list(json.loads(event.body)) for event in events] == [
        ["ConsumerInfo"],
        ["ConsumerInfo"],
        ["RemoveInfo"],
    ]
    assert events[0]["type"] == "Advisory"


def test_connection_advisory_names_the_client(connect, name, subscriber):
    watcher = subscriber("/topic/ActiveMQ.Advisory.Connection")
    connect("1.2", {"client-id": name})
    while name not in (event := watcher.message()).text:  # other connections may be announced too
        pass
    assert json.loads(event.body)["ConnectionInfo"]["clientId"] == name


def test_queue_advisory_announces_a_new_queue(producer, name, queue, subscriber):
    watcher = subscriber("/topic/ActiveMQ.Advisory.Queue")
    producer.send(queue, "x")
    while name not in (event := watcher.message()).text:  # existing queues may be announced first
        pass
    assert list(json.loads(event.body)) == ["DestinationInfo"]


# Statistics


@pytest.mark.parametrize("transformation", ["jms-map-json", "jms-map-xml"])
def test_queue_statistics(producer, name, queue, subscriber, transformation):
    producer.send_all(queue, "abcde")
    worker = subscriber(queue, "client-individual", {"activemq.prefetchSize": 1})
    worker.ack(worker.message())
    worker.message()
    monitor = subscriber("/temp-queue/stats", headers={"transformation": transformation})
    request = {"reply-to": "/temp-queue/stats", "correlation-id": "c"}
    monitor.send(f"/queue/ActiveMQ.Statistics.Destination.{name}", "", request)
    reply = monitor.message()
    assert (reply["transformation"], reply["correlation-id"]) == (transformation, "c")
    assert reply.text.startswith("{" if transformation.endswith("json") else "<map>")
    expected = {
        "destinationName": f"queue://{name}",
        "size": "4",  # includes the one delivered and not yet acknowledged
        "enqueueCount": "5",
        "dequeueCount": "1",
        "inflightCount": "1",
        "consumerCount": "1",
    }
    assert expected.items() <= map_entries(reply).items()


def test_broker_statistics(producer, queue, subscriber):
    producer.send(queue, "x")
    monitor = subscriber(f"{queue}.stats")
    monitor.send("/queue/ActiveMQ.Statistics.Broker", "", {"reply-to": f"{queue}.stats"})
    reply = monitor.message()
    assert reply["transformation"] == "jms-map-xml"  # the default
    statistics = map_entries(reply)
    assert statistics["brokerName"]
    assert int(statistics["size"]) >= 1
    assert int(statistics["enqueueCount"]) >= 1
    assert {"consumerCount", "dequeueCount", "memoryPercentUsage", "storePercentUsage"} <= statistics.keys()
