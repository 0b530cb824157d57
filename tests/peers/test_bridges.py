"""Bridges to the real brokers, under traffic, while each part is killed."""

import contextlib
import os
import subprocess

import pytest

from benchmarks.compare import Peer
from broker.bridge.source import BATCH
from tests.peers.conftest import HAS_PEERS
from tests.peers.java import JavaServer
from tests.support.bridges import (
    PATIENCE,
    PERSISTENT,
    Traffic,
    bridged,
    flows,
    kill_bridge,
    wait_until_running,
)
from tests.support.calls import Api, at
from tests.support.servers import eventually
from tests.support.wire import texts

pytestmark = pytest.mark.skipif(not HAS_PEERS, reason="make test-peers starts the real brokers")


@pytest.fixture(scope="module", params=["activemq", "activemq6", "rabbitmq", "artemis"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def peer(kind, tmp_path_factory):
    """A broker of this file's own, since it is killed. It syncs, or it would lose messages by itself."""
    folder = tmp_path_factory.mktemp(kind)
    with JavaServer(folder, kind, "data") if kind == "activemq6" else Peer(folder, kind, synced=True) as peer:
        yield peer


def auditor(rig, broker, topic, name, kind=""):
    client = rig.connect(broker, headers={"client-id": name})
    shared = {"durable": "true", "auto-delete": "false", "x-queue-name": name}
    client.subscribe(topic, headers=shared if kind == "rabbitmq" else {"activemq.subscriptionName": "audit"})
    return client


def test_there_and_back_under_traffic_and_kills(rig, peer, kind, name):
    """A queue goes each way and a topic both ways. What went out is then brought back."""
    outward, inward, topic = f"/queue/{name}.out", f"/queue/{name}.in", f"/topic/{name}"
    rig.subscriber(peer, inward).disconnect()  # RabbitMQ must have the queue.
    here = bridged(rig, peer, {"lease": "1s"}, inbound=[inward, topic], outbound=[outward, topic])
    for broker, its_kind in (here, ""), (peer, kind):
        auditor(rig, broker, topic, name, its_kind).disconnect()
    wait_until_running(here)
    ways = (here, outward, "o"), (peer, inward, "i"), (here, topic, "h"), (peer, topic, "p")
    victims = None, peer, here, None

    with contextlib.ExitStack() as stack:
        traffic = {way[2]: stack.enter_context(Traffic(*way)) for way in ways}
        for victim in victims:
            for each in traffic.values():
                each.wait_for_more(100)
            if victim:
                victim.kill()
                victim.start()
            else:
                kill_bridge(here)
            before = flows(here)
            eventually(
                lambda old=before: all(
                    each["carried"] > old[key]["carried"] + 50 for key, each in flows(here).items()
                ),
                PATIENCE,
            )

    for broker, destination, label in ways:
        rig.connect(broker).send(destination, f"end-{label}", PERSISTENT)
    repeats = 0 if kind == "artemis" else BATCH * len(victims)  # The others cannot skip a key.
    crashed = BATCH if kind == "rabbitmq" else 0  # Its own crash may tear the transaction with the keys.
    traffic["i"].check(texts(rig.subscriber(here, inward).until("end-i")), crashed)
    for broker, its_kind in (here, ""), (peer, kind):
        client, news = auditor(rig, broker, topic, name, its_kind), []
        while not {"end-h", "end-p"} <= set(news):
            news.append(client.message().text)
        traffic["h"].check([each for each in news if each[0] == "h"], repeats if its_kind else 0)
        traffic["p"].check([each for each in news if each[0] == "p"], 0 if its_kind else crashed)

    # The way back is another bridge, which takes what the first has left there.
    eventually(lambda: flows(here)["outbound", outward]["waiting"] == 0, PATIENCE)
    home = bridged(rig, peer, name="back", inbound=[outward])
    returned = rig.subscriber(home, outward).until("end-o")
    traffic["o"].check(texts(returned), repeats)
    assert len({each["dedupe-id"] for each in returned}) == len(set(texts(returned)))


def test_bodies_and_headers_there_and_back(rig, peer, name):
    queue = f"/queue/{name}"
    here = bridged(rig, peer, outbound=[queue])
    kept = {"note": "a:b é", "priority": "7", "correlation-id": "c", "type": "t", "cancel-id": "k"}
    orders = {"AMQ_SCHEDULED_DELAY": "3600000", "AMQ_SCHEDULER_ACTION": "REMOVEALL", "x-max-length": "1"}
    Api(here).do("POST", at(queue, "/import"), {"body": "text", "headers": kept | orders})
    rig.connect(here).send(queue, b"\xff\0" * 200_000, {"content-length": 400_000, "expiration": 3_600_000})
    eventually(lambda: flows(here)["outbound", queue]["carried"] == 2, PATIENCE)

    text, binary = rig.subscriber(bridged(rig, peer, name="back", inbound=[queue]), queue).messages(2)

    assert (text.text, binary.body) == ("text", b"\xff\0" * 200_000)
    assert (
        text.headers.items() >= (kept | {f"original-{key}": value for key, value in orders.items()}).items()
    )
    assert int(binary["expires"]) > 0


def test_a_full_queue_at_rabbitmq_holds_up_its_flow(rig, peer, kind, queue):
    if kind != "rabbitmq":
        pytest.skip("the others refuse a message with an ERROR")
    policy = (
        "set_policy",
        "cap",
        queue.removeprefix("/queue/"),
        '{"max-length": 5, "overflow": "reject-publish"}',
    )
    variables = {**os.environ, "HOME": str(peer.folder / "data"), "ERL_EPMD_PORT": str(peer.port + 1)}
    subprocess.run(["rabbitmqctl", "-n", f"peer{peer.port}@localhost", *policy], env=variables, check=True)
    rig.subscriber(peer, queue, headers={"x-queue-type": "classic"}).disconnect()
    here, bodies = bridged(rig, peer, outbound=[queue]), [str(n) for n in range(12)]
    wait_until_running(here)
    rig.connect(here).send_all(queue, bodies)
    eventually(lambda: flows(here)["outbound", queue]["state"] == "retrying", PATIENCE)

    consumer = rig.subscriber(peer, queue.replace("/queue/", "/amq/queue/"))

    arrived = texts(consumer.until("11"))
    assert list(dict.fromkeys(arrived)) == bodies[:-1]
    assert len(arrived) <= 11 + 5
