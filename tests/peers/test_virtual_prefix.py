"""Virtual topics whose queues have two segments for the group, on Hoofbeat and on ActiveMQ."""

from pathlib import Path

import pytest

from tests.peers.conftest import HAS_PEERS
from tests.peers.java import JavaServer
from tests.support.rig import Rig
from tests.support.wire import texts

PREFIX = "Consumer.*.*."


class ActiveMQ(JavaServer):
    def __init__(self, folder):
        super().__init__(
            folder, "activemq6", PREFIX, sources=[Path(__file__).with_name("VirtualPrefix.java")]
        )
        self._command[self._command.index("Main")] = "VirtualPrefix"


@pytest.fixture(scope="module", params=["hoofbeat", "real"] if HAS_PEERS else ["hoofbeat"])
def nodes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    with ActiveMQ(folder) if request.param == "real" else Rig(folder) as server:
        yield [server if request.param == "real" else server.broker(virtual_topic_prefix=PREFIX)]


def test_each_queue_collects_while_nobody_is_subscribed(producer, subscriber, name):
    queues = [f"/queue/Consumer.app.{each}.VirtualTopic.{name}" for each in ("one", "two")]
    for queue in queues:
        subscriber(queue).disconnect()

    producer.send_all(f"/topic/VirtualTopic.{name}", "ab")

    for queue in queues:
        assert texts(subscriber(queue).messages(2)) == ["a", "b"]


def test_a_queue_collects_a_wildcard(producer, subscriber, name):
    reader = subscriber(f"/queue/Consumer.app.one.VirtualTopic.{name}.>")

    producer.send(f"/topic/VirtualTopic.{name}.build.done", "a")

    assert reader.message()["original-destination"] == f"/topic/VirtualTopic.{name}.build.done"


@pytest.mark.parametrize("group", ["app", "app.one.more"])
def test_a_name_of_another_shape_is_a_plain_queue(producer, subscriber, name, group):
    reader = subscriber(queue := f"/queue/Consumer.{group}.VirtualTopic.{name}")

    producer.send(f"/topic/VirtualTopic.{name}", "copy")
    producer.send(queue, "own")

    assert reader.message().text == "own"
