"""What a bridge carries while all is well, and what it shows of that. The tests share two brokers."""

import json

import pytest

from tests.support.bridges import PATIENCE, bridged, flows, wait_until_running
from tests.support.calls import Api, at
from tests.support.rig import Rig
from tests.support.servers import eventually, free_port
from tests.support.wire import texts

ORDERS = {
    "cancel-id": "k",
    "receipt-message-id": "true",
    "AMQ_SCHEDULER_ACTION": "REMOVEALL",
    "AMQ_SCHEDULED_DELAY": "3600000",
    "broadcast": "true",
    "transaction": "none",
    "x-max-length": "1",
    "dedupe-id": "same",
}
SMALL = '[[queues]]\nmatch = "/queue/*.small"\nmax_length = 2\n'
SMALL += '[[queues]]\nmatch = "/queue/*.narrow"\nmax_length = 5\n'


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("pair")) as rig:
        there = rig.broker(config=SMALL.replace("*", "out"), http_port=free_port())
        names = ("plain", "orders", "small", "keyed", "narrow")
        here = bridged(
            rig,
            there,
            more=SMALL.replace("*", "in"),
            inbound=[*(f"in.{each}" for each in names), "/topic/news", "/topic/digest"],
            outbound=[*(f"/queue/out.{each}" for each in names), "/topic/news"],
            warn_after="1s",
        )
        wait_until_running(here)
        yield here, there


@pytest.fixture(params=["in", "out"])
def way(request, pair):
    """The first part of a queue's name, and the brokers that it is carried from and to."""
    return request.param, *(pair if request.param == "out" else reversed(pair))


def test_a_queue_keeps_its_bodies_headers_and_order(rig, way):
    prefix, source, target = way
    queue, producer = f"/queue/{prefix}.plain", rig.connect(source)
    kept = {
        "note": "a:b\nc é",
        "priority": "7",
        "expires": "4102444800000",
        "JMSXGroupID": "g",
        "timestamp": "5",
    }
    bodies, binary = [str(n) for n in range(1200)], b"\0\xff" * 400_000

    producer.send(queue, binary, {"content-length": len(binary), **kept})
    producer.send_all(queue, bodies)

    first, *rest = rig.subscriber(target, queue).messages(1201)
    assert first.body == binary
    assert first.headers.items() >= kept.items()
    assert texts(rest) == bodies
    assert "content-length" not in rest[0]
    eventually(lambda: Api(source).depths(queue) == (0, 0, 0))


def test_a_messages_own_headers_give_no_orders(rig, way):
    prefix, source, target = way
    queue = f"/queue/{prefix}.orders"
    lines = [{"body": name, "headers": {name: value}} for name, value in ORDERS.items()] * 2
    Api(source).do("POST", at(queue, "/import"), "\n".join(map(json.dumps, lines)).encode())

    messages = rig.subscriber(target, queue).messages(len(lines))

    assert texts(messages) == [*ORDERS] * 2
    for each in messages:
        assert each[each.text if prefix == "in" else f"original-{each.text}"] == ORDERS[each.text]


def test_messages_that_share_a_key_all_cross_and_keep_it(rig, way):
    prefix, source, target = way
    queue, lines = (
        f"/queue/{prefix}.keyed",
        [{"body": body, "headers": {"replace-id": "k"}} for body in "abc"],
    )
    Api(source).do("POST", at(queue, "/import"), "\n".join(map(json.dumps, lines)).encode())

    eventually(lambda: Api(source).depths(queue) == (0, 0, 0))

    assert Api(target).bodies(queue) == ["a", "b", "c"]
    rig.connect(target).send(queue, "", {"cancel-id": "k"})
    assert Api(target).bodies(queue) == []


def test_a_backlog_crosses_a_cap_that_is_smaller_than_a_batch(rig, way):
    prefix, source, target = way
    queue, bodies = f"/queue/{prefix}.narrow", [str(n) for n in range(12)]
    reader = rig.subscriber(target, queue)

    Api(source).do("POST", at(queue, "/import"), "\n".join(json.dumps({"body": n}) for n in bodies).encode())

    assert texts(reader.messages(12)) == bodies


def test_the_queue_that_has_a_flows_keys_asks_for_no_attention(rig, pair):
    api = Api(pair[0])
    for queue in "/queue/hoofbeat-migrate.note", "/queue/unread":
        rig.connect(pair[0]).send(queue, "waits")

    listed = [each["address"] for each in api.items("attention")]

    assert [each for each in listed if each.endswith(("note", "unread"))] == ["/queue/unread"]


def test_a_topic_that_goes_both_ways_makes_no_echo(rig, pair):
    subscribers = [rig.subscriber(each, "/topic/news") for each in pair]
    producers = [rig.connect(each) for each in pair]

    # An echo of one message would be ahead of the next, which takes the same way.
    for number in range(5):
        producers[number % 2].send("/topic/news", str(number))
        assert [each.message().text for each in subscribers] == [str(number)] * 2


def test_a_message_that_is_passed_on_to_another_topic_is_no_echo(rig, pair):
    here, there = pair
    forwarder, reader = rig.subscriber(there, "/topic/news"), rig.subscriber(here, "/topic/digest")
    rig.connect(here).send("/topic/news", "story")

    marks = {name: value for name, value in forwarder.message().headers.items() if name.startswith("bridged")}
    assert marks["bridged-by"] == "link"
    forwarder.send("/topic/digest", "story", marks)

    assert reader.message().text == "story"


def test_a_full_queue_holds_up_its_flow_and_that_shows_everywhere(rig, pair, way):
    (prefix, source, target), api = way, Api(pair[0])
    queue, direction, producer = f"/queue/{prefix}.small", f"{prefix}bound", rig.connect(source)
    producer.send_all(queue, "ab")
    eventually(lambda: flows(pair[0])[direction, queue]["carried"] == 2)
    producer.send(queue, "c")

    (warning,) = eventually(lambda: [each for each in api.items("warnings") if "bridge" in each])
    flow = flows(pair[0])[direction, queue]
    labels = f'{{bridge="link",destination="{queue}",direction="{direction}"}}'
    metrics = api.ask("GET", "/metrics").body.decode()
    (row,) = (line for line in api.output("bridges").splitlines() if queue in line)

    assert "link" in warning
    assert (flow["state"], flow["waiting"]) == ("retrying", 1 if prefix == "out" else None)
    assert flow["lag"] >= 1
    assert "retrying" in row
    assert "max_length" in row
    assert f"hoofbeat_bridge_up{labels} 0.0" in metrics
    assert f"hoofbeat_bridge_carried_total{labels} 2.0" in metrics
    assert f"hoofbeat_bridge_lag_seconds{labels} 0.0" not in metrics
    assert 'hoofbeat_warning{name="bridge"} 1.0' in metrics

    assert texts(rig.subscriber(target, queue).messages(3)) == ["a", "b", "c"]
    eventually(lambda: warning not in api.items("warnings"), PATIENCE)
