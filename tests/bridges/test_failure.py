"""Bridges whose brokers, nodes and processes die, or that cannot work as they are set up."""

from types import SimpleNamespace

import pytest
from argon2 import PasswordHasher

from tests.support.bridges import (
    PATIENCE,
    Traffic,
    bridged,
    flows,
    kill_bridge,
    processes_of,
    table,
    wait_until_running,
)
from tests.support.calls import Api
from tests.support.identity import Identity
from tests.support.servers import eventually, free_port
from tests.support.wire import texts

HASHER = PasswordHasher(time_cost=1, memory_cost=64, parallelism=1)
DURABLE = {"activemq.subscriptionName": "audit"}


def auditor(rig, broker):
    client = rig.connect(broker, headers={"client-id": "auditor"})
    client.subscribe("/topic/news", headers=DURABLE)
    return client


@pytest.mark.slow
def test_kills_under_traffic_lose_double_and_reorder_nothing(rig):
    there = rig.broker(lease="1s")
    here = bridged(
        rig, there, {"lease": "1s"}, inbound=["in", "/topic/news"], outbound=["out", "/topic/news"]
    )
    for broker in here, there:
        auditor(rig, broker).disconnect()
    wait_until_running(here)
    ways = (
        (there, "/queue/in", ""),
        (here, "/queue/out", ""),
        (here, "/topic/news", "h"),
        (there, "/topic/news", "t"),
    )

    with (
        Traffic(*ways[0]) as inward,
        Traffic(*ways[1]) as outward,
        Traffic(*ways[2]) as ours,
        Traffic(*ways[3]) as theirs,
    ):
        for victim in None, there, here:
            for each in inward, outward, ours, theirs:
                each.wait_for_more()
            if victim:
                victim.kill()
                victim.start()
            else:
                kill_bridge(here)
            carried = flows(here)["outbound", "/queue/out"]["carried"]
            eventually(
                lambda old=carried: flows(here)["outbound", "/queue/out"]["carried"] > old + 20, PATIENCE
            )
            wait_until_running(here)

    for broker, destination, label in ways:
        rig.connect(broker).send(destination, f"end{label}")
    inward.check(texts(rig.subscriber(here, "/queue/in").until("end")))
    outward.check(texts(rig.subscriber(there, "/queue/out").until("end")))
    for broker in here, there:
        client, news = auditor(rig, broker), []
        while not {"endh", "endt"} <= set(news):
            news.append(client.message().text)
        ours.check([each for each in news if each[0] == "h"])
        theirs.check([each for each in news if each[0] == "t"])


@pytest.mark.parametrize(("direction", "marker"), [("outbound", b"second"), ("inbound", b"ACK\n")])
def test_a_batch_that_is_stored_and_not_acknowledged_is_not_stored_again(rig, direction, marker):
    there = rig.broker()
    proxy = rig.proxy(there)
    here = bridged(rig, proxy, **{direction: ["q"]})
    source, target = (here, there) if direction == "outbound" else (there, here)
    consumer, producer = rig.subscriber(target, "/queue/q"), rig.connect(source)
    trap = (proxy.catch_reply if direction == "outbound" else proxy.catch_request)(marker)

    producer.send("/queue/q", "second")
    trap.wait()
    assert consumer.message().text == "second"
    kill_bridge(here)
    trap.cut()
    producer.send_all("/queue/q", ["second", "end"])

    assert texts(consumer.until("end")) == ["second"]


@pytest.mark.slow
def test_one_node_runs_a_bridge_and_another_takes_over(rig):
    there, redis = rig.broker(), rig.redis()
    nodes = [bridged(rig, there, {"redis": redis.url, "lease": "1s"}, outbound=["q"]) for _ in "ab"]
    consumer = rig.subscriber(there, "/queue/q")
    wait_until_running(nodes[0])
    (runner,) = (each for each in nodes if processes_of(each))
    (spare,) = (each for each in nodes if each is not runner)
    rig.connect(spare).send("/queue/q", "before")
    assert consumer.message().text == "before"
    first = flows(spare)["outbound", "/queue/q"]["node"]

    runner.kill()
    rig.connect(spare).send("/queue/q", "after")

    assert consumer.message().text == "after"
    assert flows(spare)["outbound", "/queue/q"]["node"] not in (first, None)


def test_a_topic_is_collected_before_the_other_broker_has_ever_answered(rig):
    absent = SimpleNamespace(port=free_port())
    here = bridged(rig, absent, outbound=["/topic/news"])
    rig.connect(here).send("/topic/news", "early")
    eventually(lambda: "cannot reach the other broker" in flows(here)["outbound", "/topic/news"]["cause"])
    assert flows(here)["outbound", "/topic/news"]["waiting"] == 1

    there = rig.broker()
    subscriber = rig.subscriber(there, "/topic/news")
    assert here.terminate() == 0
    here.config_file.write_text(table(there, outbound=["/topic/news"]))
    here.start()

    assert subscriber.message().text == "early"


def test_a_bridge_to_its_own_broker_carries_nothing(rig):
    own = SimpleNamespace(port=free_port())
    here = bridged(rig, own, {"port": own.port}, inbound=["q"])
    eventually(lambda: "leads back to this broker" in flows(here)["inbound", "/queue/q"]["cause"])


def test_tls_logins_and_a_password_that_is_never_shown(rig, tmp_path):
    identity, port, file = Identity(tmp_path / "tls"), free_port(), tmp_path / "passcode"

    def user(name, password, grant):
        return f'[[users]]\nname = "{name}"\npassword_hash = "{HASHER.hash(password)}"\n{grant}\n'

    guest, grants = user("guest", "guest", "admin = true"), '["/queue/q", "/queue/hoofbeat-migrate.>"]'
    mover = user("mover", "s3cr@t", f"read = {grants}\nwrite = {grants}")
    there = rig.broker(config=guest + mover, tls_port=port, tls_cert=identity.cert, tls_key=identity.key)
    file.write_text("s3cr@t-old\n")
    keys = {
        "url": f"stomp+ssl://mover@127.0.0.1:{port}",
        "passcode_file": str(file),
        "ca_file": str(identity.root),
    }
    here = bridged(
        rig,
        there,
        more=guest + user("team", "secret", 'read = ["/queue/q"]'),
        inbound=["q"],
        outbound=["other"],
        **keys,
    )
    rig.connect(there).send("/queue/q", "sealed")

    eventually(lambda: "passcode is wrong" in flows(here, "guest", "guest")["inbound", "/queue/q"]["cause"])
    shown = (
        str(flows(here, "guest", "guest")) + Api(here, "guest", "guest").ask("GET", "/metrics").body.decode()
    )
    (flow,) = flows(here, "team").values()
    assert (flow["destination"], flow["state"], flow["peer"], flow["cause"]) == (
        "/queue/q",
        "retrying",
        "",
        "",
    )

    file.write_text("s3cr@t\n")
    assert rig.subscriber(here, "/queue/q").message(PATIENCE).text == "sealed"
    assert "s3cr" not in shown + here.log
