"""The basics of the Python client, which speaks plain STOMP."""

import threading

import pytest

from hoofbeat import GiveUp, Producer, Refused
from tests.client.helpers import Gate, Inbox, hosts_of, working
from tests.support.servers import Broker
from tests.support.wire import DLQ, now_ms, texts

DIALECT = "activemq"


@pytest.fixture
def hosts(nodes):
    return hosts_of(*nodes)


@pytest.fixture
def client(hosts):
    with Producer(hosts) as producer:
        yield producer


def test_text_and_bytes_are_sent_handled_and_acknowledged(client, hosts, queue, drain):
    client.send(queue, "häy", {"note": "a:b\nc"})
    client.send_all(queue, [b"\xff\0", *map(str, range(50))])
    with working(queue, inbox := Inbox(), hosts):
        text, binary, *rest = inbox.take(52)
    assert (text.text, text.headers["note"], binary.body) == ("häy", "a:b\nc", b"\xff\0")
    assert [each.text for each in rest] == [str(n) for n in range(50)]
    assert drain(queue) == []


def test_a_job_that_is_given_up_is_dead_lettered(client, hosts, queue, name, subscriber):
    def give_up(message):
        raise GiveUp

    dead = subscriber(DLQ, headers={"selector": f"test = '{name}'"})
    with working(queue, give_up, hosts):
        client.send(queue, "bale", {"test": name})
        assert dead.message().text == "bale"


def test_a_delayed_message_waits(client, queue, subscriber):
    consumer, began = subscriber(queue), now_ms()
    client.send(queue, "bale", delay=0.5)
    assert consumer.message().text == "bale"
    assert now_ms() >= began + 500


def test_a_request_gets_its_reply(client, hosts, queue):
    async def shout(request):
        return request.text.upper()

    with working(queue, shout, hosts):
        assert [client.ask(queue, word).text for word in ("walk", "trot")] == ["WALK", "TROT"]


def test_groups_keep_their_order_among_concurrent_handlers(client, hosts, queue):
    with working(queue, inbox := Inbox(), hosts, concurrency=3):
        client.send_all(queue, [(f"{g}{n}", {"JMSXGroupID": g}) for n in range(10) for g in "abc"])
        seen = inbox.texts(30)
    assert sorted(seen, key=lambda text: text[0]) == [f"{g}{n}" for g in "abc" for n in range(10)]


def test_a_stop_waits_for_a_job_that_outlasts_the_heartbeats(client, hosts, queue, drain):
    client.send_all(queue, ["a", "b"])
    with working(queue, gate := Gate(), hosts, heartbeat=0.5):
        gate.take(1)
        threading.Timer(2, gate.opened.set).start()
    assert texts(drain(queue)) == ["b"]


def test_a_bad_message_is_refused_and_the_next_is_sent(client, queue, drain):
    with pytest.raises(Refused):
        client.send(queue, "bad", {"transaction": "never begun"})
    client.send(queue, "good")
    assert texts(drain(queue)) == ["good"]


def test_a_cancel_is_never_stored_as_a_message(client, queue, drain, nodes):
    client.send(queue, "bale", replace_id="k")
    if isinstance(nodes[0], Broker):
        assert client.cancel(queue, "k")
        assert drain(queue) == []
    else:
        with pytest.raises(Refused, match="cannot cancel"):
            client.cancel(queue, "k")
        assert texts(drain(queue)) == ["bale"]
