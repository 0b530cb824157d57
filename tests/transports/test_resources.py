import contextlib
import resource
import subprocess
import sys

import pytest

from tests.support.servers import eventually
from tests.support.stored import key
from tests.support.wire import Closed


def test_websocket_libraries_are_not_imported_until_a_port_needs_them():
    check = (
        "import sys, broker.process.node\n"
        "assert not {'wsproto', 'cryptography.x509', 'OpenSSL'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_running_out_of_descriptors_is_survived_and_logged_once(rig, queue):
    redis = rig.redis()
    broker = rig.broker(redis=redis.url)
    resource.prlimit(broker.process.pid, resource.RLIMIT_NOFILE, (80, 80))
    early = rig.subscriber(broker, queue)
    crowd = [rig.dial(broker) for _ in range(200)]

    assert crowd[0].until_closed() == []
    redis.client.client_kill_filter(_type="normal")
    eventually(lambda: len(redis.client.client_list("normal")) > 1)
    redis.client.lpush(key("queue", queue), "Redis can still be reached")
    assert early.message().text == "Redis can still be reached"
    assert len(broker.events("out of file descriptors")) == 1
    assert len(broker.events()) < 20

    def connects():
        with contextlib.suppress(Closed, ConnectionError):
            return rig.connect(broker)

    for client in crowd:
        client.close()
    eventually(connects).send(queue, "back")


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_new_connection_is_closed_when_users_have_every_descriptor(rig):
    broker = rig.broker()
    resource.prlimit(broker.process.pid, resource.RLIMIT_NOFILE, (80, 80))

    # It is not left in the backlog, where it would keep the listener readable and the loop busy.
    with pytest.raises((Closed, ConnectionError)):  # noqa: PT012
        for _ in range(80):
            rig.connect(broker)

    assert len(broker.events("out of file descriptors")) == 1
