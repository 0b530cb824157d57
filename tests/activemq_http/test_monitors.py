"""The requests of KEDA's scaler, predic8's Nagios plugin and Telegraf's input."""

import time
from urllib.parse import quote_plus
from xml.etree import ElementTree

import pytest

from tests.activemq_http.caller import BROKER, queue_bean, topic_bean


def keda(caller, name):
    headers = {
        "Content-Type": "application/json",
        "Origin": f"http://127.0.0.1:{caller.port}",
        "User-Agent": "Go-http-client/1.1",
    }
    answer = caller.get(f"/api/jolokia/read/{queue_bean(name)}/QueueSize", headers)
    assert answer.status == 200
    return answer.json


def telegraf(caller, page):
    answer = caller.get(f"/admin/xml/{page}.jsp", {"User-Agent": "Go-http-client/1.1"})
    root = ElementTree.fromstring(answer.body)
    assert (answer.status, root.tag) == (200, page)
    return [(each.attrib, each.find("stats").attrib) for each in root.findall(page.removesuffix("s"))]


def test_keda_counts_waiting_and_unacknowledged_messages(admin, producer, subscriber, queue, name):
    producer.send_all(queue, "abc")
    subscriber(queue, "client", {"activemq.prefetchSize": 1}).message()

    answer = keda(admin, name)

    assert answer.pop("timestamp") in range(int(time.time()) - 60, int(time.time()) + 1)
    request = {"type": "read", "mbean": queue_bean(name), "attribute": "QueueSize"}
    assert answer == {"request": request, "value": 3, "status": 200}


def test_an_absent_queue_is_empty_to_keda_and_absent_to_nagios(admin, name):
    assert keda(admin, name)["value"] == 0
    for mbean in (queue_bean(name), topic_bean(name)):
        answer = admin.get(f"/api/jolokia/read/{mbean}")
        assert (answer.status, answer.json["status"]) == (200, 404)
        assert answer.json["error_type"] == "javax.management.InstanceNotFoundException"


@pytest.mark.parametrize("ending", ["", "/with/slashes", ":colon", "=a?b*c", "[1]_'x"])
def test_nagios_follows_the_brokers_list_to_each_queue(admin, producer, queue, name, ending):
    producer.send(f"/amq/queue/{name}{ending}")

    queues = admin.value(f"read/{BROKER}")["Queues"]
    (own,) = (each["objectName"] for each in queues if name in each["objectName"])
    found = admin.value(f"read/{own}")

    assert (found["Name"], found["QueueSize"]) == (name + ending, 1)


def test_nagios_finds_that_a_queue_exists(admin, producer, queue, name):
    producer.send(f"{queue}/é")
    assert admin.jolokia(f"read/{queue_bean(quote_plus(f'{name}/é'))}")["status"] == 200


def test_nagios_reads_the_health(admin):
    assert admin.value(f"read/{BROKER},service=Health")["CurrentStatus"] == "Good"


def test_nagios_tells_active_subscribers_from_absent_ones(admin, durable, connect, topic, name):
    def subscribers():
        listed = admin.value(f"read/{topic_bean(name)}")["Subscriptions"]
        found = [admin.value(f"read/{each['objectName']}") for each in listed]
        return sorted((each["ClientId"], each["DestinationName"], each["Active"]) for each in found)

    lasting, passing = durable(topic), connect(headers={"client-id": "ID:passing"})
    passing.subscribe(topic)
    assert subscribers() == [("ID:passing", name, True), (name, name, True)]

    lasting.disconnect()
    passing.disconnect()
    assert subscribers() == [(name, name, False)]


def test_telegraf_reads_queues_whatever_their_names(admin, producer, subscriber, queue, name):
    ending = '<script>"&é\uffff'
    producer.send_all(queue + ending, "abc")
    reader = subscriber(queue + ending, "client-individual")
    reader.ack(reader.message())

    stats = {"size": "2", "consumerCount": "1", "enqueueCount": "3", "dequeueCount": "1"}
    assert ({"name": name + ending.replace("\uffff", "\ufffd")}, stats) in telegraf(admin, "queues")


def test_telegraf_reads_topics_with_activemqs_trailing_space(admin, producer, subscriber, topic, name):
    reader = subscriber(topic)
    producer.send(topic)
    reader.message()

    stats = {"size": "0", "consumerCount": "1", "enqueueCount": "1", "dequeueCount": "1"}
    assert ({"name": f"{name} "}, stats) in telegraf(admin, "topics")


def test_telegraf_reads_durable_subscribers(admin, producer, durable, topic, name):
    def own():
        (found,) = (each for each in telegraf(admin, "subscribers") if each[0]["clientId"] == name)
        return found

    client = durable(topic, headers={"selector": "n < 2"})
    labels, _ = own()
    assert labels["active"] == "yes"
    assert labels["connectionId"] != "NOTSET"
    client.disconnect()
    producer.send(topic, headers={"n": 1})

    labels, stats = own()
    assert labels == {
        "clientId": name,
        "subscriptionName": "feed",
        "connectionId": "NOTSET",
        "destinationName": name,
        "selector": "n < 2",
        "active": "no",
    }
    assert stats == {
        "pendingQueueSize": "1",
        "dispatchedQueueSize": "0",
        "dispatchedCounter": "0",
        "enqueueCounter": "1",
        "dequeueCounter": "0",
    }


def test_a_monitor_sees_only_what_its_user_may_read(watcher, producer, queue, name):
    producer.send(f"{queue},/queue/public.{name}")

    assert keda(watcher, f"public.{name}")["value"] == 1
    assert watcher.jolokia(f"read/{queue_bean(name)}/QueueSize")["status"] == 403
    assert [labels["name"] for labels, _ in telegraf(watcher, "queues")] == [f"public.{name}"]
    assert telegraf(watcher, "topics") == telegraf(watcher, "subscribers") == []
