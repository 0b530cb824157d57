import pytest

from tests.fixtures import redis, servers, stored  # noqa: F401

# A test picks a policy by the first segment of its destination's name.
POLICIES = {
    "/queue/>": 'dead_letter_queue = "DLQ.<name>"; redelivery_delay = "10ms"; max_redeliveries = 2',
    "/queue/raw.>": 'format = "raw"',
    "/queue/capped.>": "max_length = 2",
    "/queue/ring.>": 'max_length = 2; overflow = "drop-oldest"',
    "/queue/spill.>": 'max_length = 2; overflow = "dead-letter"',
    "/queue/bytes-capped.>": 'max_bytes = "1kB"',
    "/queue/bytes-ring.>": 'max_bytes = "1kB"; overflow = "drop-oldest"',
    "/queue/bytes-spill.>": 'max_bytes = "1kB"; overflow = "dead-letter"',
    "/queue/DLQ.few.>": "max_length = 2",
    "/queue/DLQ.latest.>": 'max_length = 2; overflow = "drop-oldest"',
    "/queue/narrow.>": 'max_message_size = "1KiB"',
    "/queue/brief.>": 'message_ttl = "100ms"; expired = "dead-letter"',
    "/queue/fleeting.>": 'message_ttl = "100ms"; expired = "drop"',
    "/queue/mailbox.>": 'expire_after = "1s"',
    "/queue/impatient.>": 'ack_timeout = "100ms"',
    "/stream/>": 'dead_letter_queue = "DLQ.<name>"; redelivery_delay = "10ms"; max_redeliveries = 2',
    "/stream/short.>": "max_length = 2",
    "/stream/brief.>": 'message_ttl = "200ms"',
}
CONFIG = "".join(
    f'[[queues]]\nmatch = "{match}"\n' + rules.replace("; ", "\n") + "\n" for match, rules in POLICIES.items()
)


@pytest.fixture(scope="package")
def nodes(servers, redis):
    """A test's connections go to these two in turn."""
    return [servers.broker(redis=redis.url, config=CONFIG, idle_queue_time="2s") for _ in range(2)]


@pytest.fixture
def counter(redis):
    """counter(destination, name) reads one of a queue's or a stream's counters."""

    def counter(destination, name):
        _, kind, tag = destination.split("/", 2)
        key = f"hb:meta:{{{tag}}}" + ("{~stream/}" if kind == "stream" else "")
        return int(redis.client.hget(key, name) or 0)

    return counter


@pytest.fixture
def doomed(rig, redis, nodes):
    """A third node, for the test to kill."""
    return rig.broker(redis=redis.url, config=CONFIG, lease="2s")


@pytest.fixture
def solo(rig):
    """A node with its private Redis, so that a kill takes both."""
    return rig.broker(config=CONFIG)


@pytest.fixture
def browse(connect):
    """browse(queue, **headers) returns the messages that a browser is shown."""

    def browse(queue, **headers):
        client, shown = connect(), []
        client.subscribe(queue, headers={"browser": "true", **headers})
        while (message := client.message()).get("browser") != "end":
            shown.append(message)
        client.disconnect()
        return shown

    return browse
