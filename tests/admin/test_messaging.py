"""Sending, and receiving with a later ACK."""

import pytest

from tests.support.servers import eventually


def test_what_is_sent_reaches_a_stomp_consumer(api, subscriber, queue):
    message = {"destination": queue, "body": "AP8=", "encoding": "base64", "headers": {"priority": 7}}
    api.do("POST", "send", message)
    frame = subscriber(queue).message()
    assert (frame.body, frame["priority"]) == (b"\0\xff", "7")


def test_the_dialect_applies(api, queue, name):

    api.do("POST", "send", {"destination": queue, "headers": {"AMQ_SCHEDULED_DELAY": "600000"}})
    assert api.depths(name) == (0, 0, 1)
    repeated = {"destination": queue, "headers": {"dedupe-id": "once"}}
    assert [api.do("POST", "send", repeated)["receipt"] for _ in range(2)] == [{}, {"duplicate": "true"}]


@pytest.mark.parametrize(
    "mistake",
    [
        {"destination": ""},
        {"destination": "/exchange/x"},
        {"body": "!", "encoding": "base64"},
        {"headers": {"priority": "high"}},
        {"headers": {"a": "\0"}},
    ],
)
def test_a_bad_message_is_400(api, queue, mistake):
    assert api.ask("POST", "send", {"destination": queue, **mistake}).status == 400


def test_a_full_queue_is_409(api, name):
    statuses = [api.ask("POST", "send", {"destination": f"small.{name}"}).status for _ in range(4)]
    assert statuses == [200, 200, 200, 409]


def test_the_ack_may_arrive_at_another_node(api, other_api, producer, queue, name):
    producer.send_all(queue, ["first", "second"])
    received = api.do("POST", "receive", {"destination": queue})
    assert received["body"] == "first"
    assert api.depths(name) == (1, 1, 0)
    other_api.do("POST", "ack", {"token": received["token"]})
    assert api.depths(name) == (1, 0, 0)
    assert api.ask("POST", "ack", {"token": received["token"]}).status == 404
    assert api.items(f"queues/{name}/messages")[0]["deliveries"] == 0


def test_a_nack_can_dead_letter(api, producer, queue, name):
    producer.send(queue, "bad", {"test": name})
    token = api.do("POST", "receive", {"destination": queue, "wait": 0})["token"]
    api.do("POST", "nack", {"token": token, "requeue": False})
    assert api.bodies("ActiveMQ.DLQ", selector=f"test = '{name}'") == ["bad"]


def test_a_message_returns_when_its_hold_ends(api, producer, queue):
    producer.send(queue, "forgotten")
    first = api.do("POST", "receive", {"destination": queue, "hold": 0.1})
    again = api.do("POST", "receive", {"destination": queue, "wait": 10})
    assert (again["id"], again["headers"]["redelivered"]) == (first["id"], "true")
    assert api.ask("POST", "ack", {"token": first["token"]}).status == 404
    api.do("POST", "ack", {"token": again["token"]})


def test_receiving_takes_a_selector_and_may_find_nothing(api, producer, queue):
    producer.send(queue, "plain")
    choosy = {"destination": queue, "headers": {"selector": "colour = 'red'"}}
    assert api.ask("POST", "receive", {**choosy, "wait": 0}).status == 204
    producer.send(queue, "red", {"colour": "red"})
    assert api.do("POST", "receive", {**choosy, "wait": 10})["body"] == "red"


def test_a_receiver_that_leaves_stops_waiting(api, queue, name):
    with api.open("POST", "receive", {"destination": queue, "wait": 60}):
        eventually(lambda: api.items("connections", queue=name))
    eventually(lambda: not api.items("connections", queue=name))
