"""A password and TLS, where the broker learns of servers that its URL does not name."""

import pytest

from tests.support.sentinels import WatchedPair
from tests.topologies.observe import refusal
from tests.transports.identity import Identity

PASSWORD = "p@ss/w:rd?"


@pytest.fixture
def identity(tmp_path):
    return Identity(tmp_path / "identity")


def test_sentinel(rig, identity, tmp_path):
    pair = rig.enter_context(WatchedPair(tmp_path / "pair", PASSWORD, tls=identity))
    broker = rig.broker(redis=pair.url, wait_replicas=1)

    consumer, [message] = rig.holder(broker, "/queue/hay", ["bale"])
    consumer.ack(message)

    assert message.text == "bale"
    assert "certificate" in refusal(tmp_path / "untrusting", redis=pair.url.partition("?")[0])


def test_cluster(rig, identity, tmp_path):
    cluster = rig.cluster(password=PASSWORD, tls=identity)
    url = f"{cluster.url.partition(',')[0]}?{cluster.url.partition('?')[2]}"  # it must find the other shards
    broker = rig.broker(redis=url)

    for primary in cluster.primaries:
        consumer, [message] = rig.holder(broker, cluster.queue_on(primary), ["bale"])
        consumer.ack(message)
        assert message.text == "bale"

    assert "certificate" in refusal(tmp_path / "untrusting", redis=url.partition("?")[0])
    wrong = refusal(tmp_path / "guessing", redis=url.replace("p%40ss", "guess"))
    assert "password" in wrong
    assert "guess" not in wrong
    assert "p@ss" not in broker.log
    assert "p%40ss" not in broker.log
