"""Format 1 is raised to 2 only when none of its nodes is running."""

import contextlib
import json
import subprocess
import threading
import time

import pytest
from redis import Redis

from tests.support.servers import HOOFBEAT, Broker


def mark_as_old(client):
    client.set("hb:format", 1)
    client.hset("hb:nodes", "old-1", 7)
    client.hset("hb:lease:old-1", mapping={"period": 1000, "serial": 3})


@contextlib.contextmanager
def old_node_running(client):
    ended = threading.Event()

    def beat():
        while not ended.is_set():
            client.hincrby("hb:nodes", "old-1")
            time.sleep(0.2)

    (beating := threading.Thread(target=beat)).start()
    try:
        yield
    finally:
        ended.set()
        beating.join()


def check(*arguments):
    return subprocess.run([*HOOFBEAT, "check", *arguments], capture_output=True, text=True, timeout=60)


@pytest.fixture
def redis(rig):
    """It has one lease of the release."""
    redis = rig.redis()
    mark_as_old(redis.client)
    return redis


def test_a_dead_node_s_lease_is_ended_with_the_upgrade(rig, redis):
    rig.broker(redis=redis.url)

    assert redis.client.get("hb:format") == b"3"
    assert not redis.client.hexists("hb:nodes", "old-1")


def test_only_the_node_that_upgrades_the_data_logs_it(rig, redis):
    first, second = (rig.broker(redis=redis.url) for _ in range(2))

    (event,) = first.events("upgraded the data")
    assert (event["old_format"], event["new_format"]) == (1, 3)
    assert not second.events("upgraded the data")


def test_a_running_node_keeps_the_new_one_out(tmp_path, redis):
    broker = Broker(tmp_path / "new", redis=redis.url)
    with old_node_running(redis.client), pytest.raises(AssertionError, match="stop them all"), broker:
        pass
    assert redis.keys() == ["hb:format", "hb:lease:old-1", "hb:nodes"]
    assert redis.client.get("hb:format") == b"1"


def test_check_fails_while_an_old_node_runs_and_then_warns_of_the_upgrade(redis):
    with old_node_running(redis.client):
        result = check("--redis", redis.url)
    assert (result.returncode, "stop them all" in result.stderr) == (1, True)

    result = check("--redis", redis.url)
    assert result.returncode == 0, result.stderr
    assert "warning: the data has format 1" in result.stdout
    assert redis.keys() == ["hb:format", "hb:lease:old-1", "hb:nodes"]
    assert redis.client.get("hb:format") == b"1"


def test_check_fails_while_an_old_node_runs_its_private_redis(rig, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    rig.broker(data_dir=folder)
    assert check("--data-dir", folder).returncode == 0

    mark_as_old(client := rig.enter_context(Redis(unix_socket_path=str(folder / "redis.sock"), protocol=2)))
    with old_node_running(client):
        result = check("--data-dir", folder)
    assert (result.returncode, "stop them all" in result.stderr) == (1, True)

    client.set("hb:format", 99)
    assert "needs a newer Hoofbeat" in check("--data-dir", folder).stderr


def test_a_dead_letter_queue_that_the_last_release_filled_is_known_to_be_one(rig):
    redis = rig.redis()
    redis.client.set("hb:format", 2)
    declared = {"dead_letters": {"queue": "0 failed"}}
    redis.client.hset("hb:meta:{jobs}", mapping={"declared": json.dumps(declared), "dead_lettered": 1})
    redis.client.lpush("hb:queue:{failed}", "letter")
    worker = rig.subscriber(rig.broker(redis=redis.url), "/queue/failed", "client-individual")

    worker.nack(worker.message(), {"requeue": "false"})

    assert worker.message().text == "letter"
