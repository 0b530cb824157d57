"""Jolokia's protocol, and the operations that scripts call through it."""

import json
import re
from urllib.parse import quote

import pytest

from tests.activemq_http.caller import ANONYMOUS_IMAGE, BROKER, FOREIGN_IMAGE, queue_bean
from tests.support.wire import texts

DEAD_LETTERS = queue_bean("ActiveMQ.DLQ")


@pytest.fixture
def mbean(producer, queue, name):
    """Of a queue that holds "eu" and "us", each with that as its `region`."""
    for region in ("eu", "us"):
        producer.send(queue, region, {"region": region})
    return queue_bean(name)


@pytest.mark.parametrize(("method", "operation"), [("GET", "purge"), ("GET", "purge()"), ("POST", "purge")])
def test_purge(admin, mbean, drain, queue, method, operation):
    answer = admin.request(
        method, f"/api/jolokia/exec/{mbean}/{operation}", None, {"Origin": "http://localhost"}
    )

    assert (answer.json["status"], answer.json["value"]) == (200, None)
    assert drain(queue) == []


def test_purging_a_queue_that_was_forgotten_for_being_empty_succeeds(admin, name):
    assert admin.value(f"exec/{queue_bean(name)}/purge") is None


def test_dead_letters_are_retried_singly_or_all_at_once(admin, mbean, subscriber, queue):
    worker = subscriber(queue, "client-individual", {"activemq.maximumRedeliveries": 0})
    first, second = worker.messages(2)
    worker.nack(first)
    worker.nack(second)

    assert admin.value(f"exec/{DEAD_LETTERS}/retryMessage(java.lang.String)/{second['message-id']}") is True
    assert worker.message().text == "us"
    assert admin.value(f"exec/{DEAD_LETTERS}/retryMessages") == 1
    assert worker.message().text == "eu"


def test_move_matching_messages(admin, mbean, drain, queue, name):
    operation = "moveMatchingMessagesTo(java.lang.String,java.lang.String)"
    call = {
        "type": "EXEC",
        "mbean": mbean,
        "operation": operation,
        "arguments": ["region = 'eu'", f"{name}.eu"],
    }

    assert admin.post_jolokia(call)["value"] == 1
    assert (texts(drain(f"{queue}.eu")), texts(drain(queue))) == (["eu"], ["us"])


def test_remove_matching_messages(admin, mbean, drain, queue):
    selector = quote("region = 'eu' OR region = 'a!/b'")
    assert admin.value(f"exec/{mbean}/removeMatchingMessages/{selector}") == 1
    assert texts(drain(queue)) == ["us"]


def test_remove_message_takes_only_the_one_named(admin, mbean, subscriber, drain, queue):
    first = subscriber(queue, headers={"browser": "true"}).message()["message-id"]

    for empty in ('""', "[null]"):
        assert admin.jolokia(f"exec/{mbean}/removeMessage/{quote(empty)}")["status"] == 400
    assert [admin.value(f"exec/{mbean}/removeMessage/{first}") for _ in range(2)] == [True, False]
    assert texts(drain(queue)) == ["us"]


def test_a_shared_id_is_refused_with_handles_that_work(admin, drain, queue, name):
    shared = "0123456789abcd-00000000001"
    lines = "".join(json.dumps({"id": shared, "body": body}) + "\n" for body in "ab")
    admin.request("POST", f"/api/v1/queues/{name}/import", lines)

    refusal = admin.jolokia(f"exec/{queue_bean(name)}/removeMessage/{shared}")
    assert refusal["status"] == 409
    _, second = re.findall(rf"{shared}\.\w+", refusal["error"])
    assert admin.value(f"exec/{queue_bean(name)}/removeMessage/{second}") is True
    assert texts(drain(queue)) == ["a"]


def test_a_move_that_stops_says_how_far_it_got(admin, mbean, name):
    answer = admin.jolokia(f"exec/{mbean}/moveMatchingMessagesTo/TRUE/small.{name}")
    assert answer["status"] == 409
    assert answer["error"].endswith("(messages dealt with by then: 1)")


def test_a_posted_call_may_have_a_byte_order_mark(admin):
    assert admin.request("POST", "/api/jolokia/", '\ufeff{"type": "version"}'.encode()).json["status"] == 200


def test_pause_and_resume(admin, mbean, subscriber, queue):
    admin.value(f"exec/{mbean}/pause")
    reader = subscriber(queue)
    reader.expect_silence()
    assert admin.value(f"read/{mbean}/Paused") is True

    admin.value(f"exec/{mbean}/resume")
    assert texts(reader.messages(2)) == ["eu", "us"]


def test_add_and_remove_a_queue(admin, name):
    admin.value(f"exec/{BROKER}/addQueue/{name}")
    assert admin.value(f"read/{queue_bean(name)}")["Name"] == name
    admin.value(f"exec/{BROKER}/removeQueue/{name}")
    assert admin.jolokia(f"read/{queue_bean(name)}")["status"] == 404


def test_any_user_may_ask_for_the_health(watcher):
    assert watcher.value(f"exec/{BROKER},service=Health/healthStatus") == "Good"


def test_the_brokers_totals(admin, producer, subscriber, queue):
    names = ["TotalMessageCount", "TotalEnqueueCount", "TotalDequeueCount"]
    before = admin.value(f"read/{BROKER}/{','.join(names)}")
    producer.send_all(queue, "abc")
    reader = subscriber(queue, "client-individual")
    reader.ack(reader.message())

    after = admin.value(f"read/{BROKER}")

    assert [after[name] - before[name] for name in names] == [2, 3, 1]
    assert after["TotalConsumerCount"] >= 1
    assert after["MemoryPercentUsage"] == after["StorePercentUsage"] < 100


def test_a_name_may_be_reordered_encoded_or_escaped(admin, producer, queue, name):
    producer.send(f"{queue}/a!b")
    escaped = f"{name}!/a!!b"
    reordered = (
        f"org.apache.activemq:destinationName={escaped},type=Broker,destinationType=Queue,brokerName=stable"
    )

    for spelling in (queue_bean(escaped), reordered, quote(reordered), quote(reordered, safe="")):
        assert admin.value(f"read/{spelling}/QueueSize/") == 1
    assert admin.get(f"/api/jolokia?p=/read/{quote(reordered)}/QueueSize").json["value"] == 1


def test_patterns_are_searched_and_read(admin, mbean, name):
    canonical = (
        f"org.apache.activemq:brokerName=stable,destinationName={name},destinationType=Queue,type=Broker"
    )

    assert admin.value(f"search/*:destinationName={name[:-1]}*,*") == [canonical]
    assert admin.value(f"read/{mbean}*/QueueSize,Unknown") == {canonical: {"QueueSize": 2}}
    assert admin.value(f"read/{mbean}*/QueueSize/*/QueueSize") == {canonical: 2}
    assert admin.value("search/org.apache.activemq:type=Broker,brokerName=*") == [
        "org.apache.activemq:brokerName=stable,type=Broker"
    ]
    assert admin.value("search/java.lang:*") == []


def test_a_bulk_request_is_answered_in_order_and_survives_a_bad_call(admin, mbean):
    read = {"type": "read", "mbean": mbean, "attribute": ["QueueSize"]}

    answers = admin.post_jolokia([read, 7, {"type": "exec", "mbean": mbean, "operation": "purge"}, read])

    assert [each["status"] for each in answers] == [200, 400, 200, 200]
    assert [each.get("value") for each in answers] == [{"QueueSize": 2}, None, None, {"QueueSize": 0}]


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("version", 200),
        ("read", 400),
        ("read/nonsense", 400),
        (f"write/{BROKER}/BrokerName/x", 400),
        (f"read/{BROKER}/Unknown", 404),
        (f"read/{BROKER}/BrokerName/deeper", 404),
        (f"read/{queue_bean('a').replace('stable', 'other')}/QueueSize", 404),
        (f"exec/{queue_bean('a')}/unknown", 400),
        (f"exec/{queue_bean('a')}/purge/extra", 400),
        (f"exec/{queue_bean('*')}/purge", 400),
    ],
)
def test_a_calls_status_is_in_the_body(admin, path, status):
    answer = admin.get(f"/api/jolokia/{path}")
    assert (answer.status, answer.json["status"]) == (200, status)


def test_a_body_that_is_not_json_is_refused(admin):
    answer = admin.request("POST", "/api/jolokia", "{")
    assert (answer.status, answer.json["status"]) == (400, 400)


def test_neither_a_foreign_page_nor_a_reader_can_purge(admin, watcher, mbean):
    target = f"/api/jolokia/exec/{mbean}/purge"

    for headers in (
        FOREIGN_IMAGE,
        ANONYMOUS_IMAGE,
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "none"},
    ):
        assert admin.get(target, headers).status == 403
    assert watcher.get(target).status == 403
    assert admin.value(f"read/{mbean}/QueueSize") == 2


def test_ignore_errors_reads_the_attributes_that_there_are(admin, mbean):
    call = {"type": "read", "mbean": mbean, "attribute": ["QueueSize", "Colour"]}
    assert admin.post_jolokia(call)["status"] == 404
    assert admin.jolokia(f"read/{mbean}/Colour?ignoreErrors=true")["status"] == 404

    for values in (
        admin.value(f"read/{mbean}/QueueSize,Colour?ignoreErrors=true"),
        admin.post_jolokia({**call, "config": {"ignoreErrors": True}})["value"],
    ):
        assert values["QueueSize"] == 2
        assert re.fullmatch(r"ERROR: .*Colour.*AttributeNotFoundException\)", values["Colour"])
