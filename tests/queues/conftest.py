import pytest

from tests.fixtures import redis, servers, stored  # noqa: F401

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
def broker(servers, redis):
    return servers.broker(redis=redis.url, **SETTINGS)


@pytest.fixture
def nodes(broker):
    return [broker]
