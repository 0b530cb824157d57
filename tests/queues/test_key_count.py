"""Clients that come and go leave nothing in Redis."""

import contextlib

import pytest

from tests.support.servers import eventually

pytestmark = [pytest.mark.cluster, pytest.mark.any_redis]


def keys_at_rest(redis):
    """Returns Redis's keys, unless a node has one of the brief leases that it takes as it starts."""
    keys = redis.keys()
    slots = {key.partition("{")[2].partition("}")[0] for key in keys}
    return keys if len(slots) == 1 else None


@pytest.mark.slow
def test_1000_clients_put_the_key_count_back(rig, pytestconfig):
    redis = (rig.cluster if pytestconfig.getoption("cluster") else rig.redis)(appendfsync="no")
    nodes = [rig.broker(redis=redis.url, idle_queue_time="200ms", dedupe_window="200ms") for _ in range(2)]
    before = eventually(lambda: keys_at_rest(redis))

    for first in range(0, 1000, 100):
        clients = {n: rig.connect(nodes[n % 2], headers={"client-id": n}) for n in range(first, first + 100)}
        for n, client in clients.items():
            queue = f"/temp-queue/{n}" if n % 5 == 0 else f"/queue/users/{n}"
            client.post("SUBSCRIBE", {"id": "s", "destination": queue, "ack": "client", "x-max-length": 9})
            client.post("SUBSCRIBE", {"id": "t", "destination": f"/topic/{n}"})
            client.post("SUBSCRIBE", {"id": "u", "destination": f"/stream/{n}"})
            if n % 5 == 1:
                redis.client.lpush(f"hb:queue:{{users/{n}}}", "hello")
            else:
                client.post("SEND", {"destination": queue, "dedupe-id": n, "expiration": 600_000}, "hello")
        for n, client in clients.items():
            client.ack(client.message())
            if n % 3:
                client.post("DISCONNECT")
            client.close()

    # The trace's ring is one for the whole broker, has a fixed size, and appears with its first event.
    expected = sorted({*before, redis.shared("trace"), redis.shared("trace_size")})
    with contextlib.suppress(AssertionError):  # The next line names the keys that differ.
        eventually(lambda: redis.keys() == expected, timeout=30)
    assert redis.keys() == expected
    assert int(redis.client.hget(redis.shared("totals"), "acked")) == 1000
