import pytest

from tests.support.rig import Rig
from tests.support.stored import Stored

# Small enough to reach in a test.
SETTINGS = {
    "idle_queue_time": "500ms",
    "prefetch_size": 100_000,
    "max_body_size": 200_000,
    "max_header_size": 2000,
    "max_headers": 20,
    "max_name_length": 100,
    "max_subscriptions": 5,
    "max_transactions": 3,
    "max_transaction_size": 300_000,
    "connect_timeout": "2s",
}


@pytest.fixture(scope="package")
def servers(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("queues")) as rig:
        yield rig


@pytest.fixture(scope="package")
def redis(servers):
    return servers.redis()


@pytest.fixture(scope="package")
def broker(servers, redis):
    return servers.broker(redis=redis.url, **SETTINGS)


@pytest.fixture
def nodes(broker):
    return [broker]


@pytest.fixture
def stored(redis):
    return Stored(redis.client)
