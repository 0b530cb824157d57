import pytest

from tests.fixtures import redis, servers, stored  # noqa: F401

# A test chooses a policy by the first segment of its destination's name.
POLICIES = """
[[queues]]
match = "/queue/ranked.>"
priority = true
redelivery_delay = "10ms"

[[queues]]
match = "/topic/ranked.>"
priority = true

[[queues]]
match = "/topic/strict.>"
max_lag = 100000

[[queues]]
match = "/topic/lossy.>"
max_lag = 100000
on_lag = "drop-oldest"

[[queues]]
match = "/queue/own.*.once"
max_redeliveries = 0

[[queues]]
match = "/queue/own.>"
expired = "dead-letter"
dead_letter_queue = "DLQ.<name>"
redelivery_delay = "100ms"
backoff = 3
max_redeliveries = 2

[[queues]]
match = "/queue/own.*.fragile"
max_deliveries = 2

[[queues]]
match = "/queue/own.*.fleeting"
expired = "drop"

[[queues]]
match = "/queue/own.*.capped"
backoff = 100
max_redelivery_delay = "150ms"
max_redeliveries = 3

[[queues]]
match = "/topic/own.>"
expired = "dead-letter"
dead_letter_queue = "DLQ.<name>"
max_redeliveries = 0
"""


@pytest.fixture(scope="package")
def nodes(servers, redis):
    """Two nodes. Connections that name neither go to each in turn."""
    return [servers.broker(config=POLICIES, redis=redis.url, idle_queue_time="300ms") for _ in range(2)]


@pytest.fixture
def here(nodes):
    return nodes[0]


@pytest.fixture
def there(nodes):
    return nodes[1]


@pytest.fixture
def traces(redis):
    """traces(word) lists the keys, index entries and fields in Redis that mention a word."""

    def traces(word):
        client = redis.client
        indexes = [redis.shared("queues"), *redis.keys("hb:due*")]
        entries = [entry for index in indexes for entry in client.zrange(index, 0, -1)]
        for table in redis.keys("hb:[blr]*"):  # bindings, leases, locks and retained messages
            entries += client.hkeys(table) if client.type(table) == b"hash" else []
        return redis.keys(f"*{word}*") + [entry for entry in entries if word.encode() in entry]

    return traces
