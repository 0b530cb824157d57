"""Fixtures for tests that talk to running brokers."""

import itertools
import uuid

import pytest

from tests.support.cluster import Cluster
from tests.support.rig import Rig
from tests.support.servers import Broker, Redis
from tests.support.wire import DLQ, Client


def pytest_addoption(parser):
    parser.addoption("--cluster", action="store_true", help="make the Redis that tests share a Cluster")
    parser.addoption("--s3", action="store_true", help="have tests/paging use SeaweedFS as the page store")
    parser.addoption("--haproxy", action="store_true", help="run the tests that need HAProxy")


@pytest.fixture(scope="session")
def lone_node(tmp_path_factory):
    """A broker with its private Redis."""
    with Broker(tmp_path_factory.mktemp("lone")) as node:
        yield node


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory, pytestconfig):
    shape = Cluster if pytestconfig.getoption("cluster") else Redis
    with shape(tmp_path_factory.mktemp("redis")) as redis:
        yield redis


@pytest.fixture(scope="session")
def node_pair(tmp_path_factory, shared_redis):
    with (
        Broker(tmp_path_factory.mktemp("first"), redis=shared_redis.url) as first,
        Broker(tmp_path_factory.mktemp("second"), redis=shared_redis.url) as second,
    ):
        yield [first, second]


@pytest.fixture(scope="session")
def node_with_workers(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("workers"), workers=2) as node:
        yield node


@pytest.fixture(scope="session")
def nodes_on_cluster(tmp_path_factory):
    """Two nodes on a Redis Cluster of three shards."""
    with Rig(tmp_path_factory.mktemp("cluster")) as rig:
        url = rig.cluster().url
        yield [rig.broker(redis=url), rig.broker(redis=url)]


@pytest.fixture(scope="module")
def broker_settings():
    """A module or folder overrides this to shape `broker`. The text of a config file goes under "config"."""
    return {}


@pytest.fixture(scope="module")
def broker(tmp_path_factory, broker_settings):
    """One broker for a module's tests."""
    with Broker(tmp_path_factory.mktemp("broker"), **broker_settings) as node:
        yield node


@pytest.fixture(params=["one-node", "two-nodes"])
def nodes(request):
    """The brokers that a test's connections are spread over. They outlive the test."""
    if request.param == "one-node":
        return [request.getfixturevalue("lone_node")]
    return request.getfixturevalue("node_pair")


@pytest.fixture
def rig(tmp_path):
    """For a test that needs servers of its own."""
    with Rig(tmp_path) as rig:
        yield rig


@pytest.fixture
def name():
    """A word no other test uses, fit for a destination, a client id or a selector."""
    return f"t{uuid.uuid4().hex[:12]}"


@pytest.fixture
def queue(name):
    return f"/queue/{name}"


@pytest.fixture
def topic(name):
    return f"/topic/{name}"


@pytest.fixture
def dial(nodes):
    """dial() opens a socket to the next node and says nothing. All are closed when the test ends."""
    clients, turns = [], itertools.cycle(nodes)

    def dial():
        clients.append(Client(next(turns).port))
        return clients[-1]

    yield dial
    for client in clients:
        client.close()


@pytest.fixture
def connect(dial):
    """connect(version, headers) opens a STOMP connection."""
    return lambda version="1.2", headers=None: dial().connect(version, headers)


@pytest.fixture
def producer(connect):
    return connect()


@pytest.fixture
def consumer(connect):
    return connect()


@pytest.fixture
def subscriber(connect):
    """subscriber(destination, ack, headers, version) is a new connection, already subscribed."""

    def subscriber(destination, ack="auto", headers=None, version="1.2"):
        client = connect(version)
        client.subscribe(destination, ack, headers)
        return client

    return subscriber


@pytest.fixture
def durable(connect, name):
    """durable(topic, ...) connects under this test's client id and (re)opens a durable subscription.

    The subscription's id is "d" and its name is "feed", unless `headers` say otherwise.
    """

    def durable(topic, ack="client-individual", headers=None, version="1.2"):
        client = connect(version, {"client-id": name})
        client.subscribe(topic, ack, {"id": "d", "activemq.subscriptionName": "feed", **(headers or {})})
        return client

    return durable


@pytest.fixture
def drain(connect):
    """drain(queue) consumes and returns what waits in a queue that has no other consumer."""

    def drain(queue):
        client = connect()
        client.send(queue, "end of backlog")
        client.subscribe(queue)
        backlog = client.until("end of backlog")
        client.disconnect()
        return backlog

    return drain


@pytest.fixture
def poison(connect, name):
    """poison(queue) NACKs a message, sent with the header test:<name>, until it is dead-lettered.

    Returns the deliveries that were NACKed and the message as it came out of the dead-letter queue.
    """

    def poison(queue):
        client = connect()
        dead = client.subscribe(DLQ, headers={"selector": f"test = '{name}'"})
        client.subscribe(queue, "client-individual", {"activemq.redeliveryDelay": 0})
        deliveries = []
        while (message := client.message())["subscription"] != dead:
            deliveries.append(message)
            assert len(deliveries) < 20, "redelivered without end"
            client.nack(message)
        client.disconnect()
        return deliveries, message

    return poison
