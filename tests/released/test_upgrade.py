"""Format 1 is raised to 2 only when none of its nodes is running."""

import threading
import time

import pytest

from tests.support.servers import Broker


@pytest.fixture
def redis(rig):
    """It has one lease of the release."""
    redis = rig.redis()
    redis.client.set("hb:format", 1)
    redis.client.hset("hb:nodes", "old-1", 7)
    redis.client.hset("hb:lease:old-1", mapping={"period": 1000, "serial": 3})
    return redis


def test_a_dead_node_s_lease_is_ended_with_the_upgrade(rig, redis):
    rig.broker(redis=redis.url)

    assert redis.client.get("hb:format") == b"2"
    assert not redis.client.hexists("hb:nodes", "old-1")


def test_a_running_node_keeps_the_new_one_out(tmp_path, redis):
    broker, ended = Broker(tmp_path / "new", redis=redis.url), threading.Event()

    def beat():
        while not ended.is_set():
            redis.client.hincrby("hb:nodes", "old-1")
            time.sleep(0.2)

    threading.Thread(target=beat).start()
    try:
        with pytest.raises(AssertionError, match="stop them all"), broker:
            pass
    finally:
        ended.set()
    assert redis.keys() == ["hb:format", "hb:lease:old-1", "hb:nodes"]
    assert redis.client.get("hb:format") == b"1"
