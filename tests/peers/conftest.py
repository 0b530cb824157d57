import os

import pytest

from benchmarks.compare import Peer
from tests.peers.java import JavaServer
from tests.support.rig import Rig
from tests.support.wire import Client

HAS_PEERS = bool(os.environ.get("PEERS"))
LOGIN = {"login": "guest", "passcode": "guest", "host": "/"}
# Artemis makes any new address multicast. The cases that rely on that use these names.
SETTINGS = {"artemis": {"multicast_addresses": "news.>"}}


@pytest.fixture(scope="session")
def real(tmp_path_factory, request):
    """real("activemq") is that broker, started when it is first asked for.

    The other kinds are "activemq6", "rabbitmq" and "artemis".
    """
    started = {}

    def real(kind):
        if not HAS_PEERS:
            pytest.skip("make test-peers starts the real brokers")
        if kind not in started:
            folder = tmp_path_factory.mktemp(kind)
            peer = (
                JavaServer(folder, kind, "data") if kind == "activemq6" else Peer(folder, kind, synced=False)
            )
            started[kind] = peer.__enter__()
            request.addfinalizer(started[kind].__exit__)
        return started[kind]

    return real


@pytest.fixture(scope="package")
def ours(tmp_path_factory):
    started = {}
    with Rig(tmp_path_factory.mktemp("ours")) as rig:

        def ours(kind):
            if kind not in started:
                started[kind] = rig.broker(dialect=kind, **SETTINGS.get(kind, {}))
            return started[kind]

        yield ours


@pytest.fixture(params=["hoofbeat", "real"] if HAS_PEERS else ["hoofbeat"])
def nodes(request, ours, real):
    """A module names its dialect in DIALECT."""
    return [(real if request.param == "real" else ours)(request.module.DIALECT)]


@pytest.fixture
def connect(dial):
    def connect(version="1.2", headers=None) -> Client:
        return dial().connect(version, {**LOGIN, **(headers or {})})

    return connect
