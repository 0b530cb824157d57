"""Redis users who may do little."""

import re
from pathlib import Path

import pytest
from redis.utils import str_if_bytes

import broker.store
from tests.support.calls import Api
from tests.support.sentinels import WatchedPair
from tests.support.servers import eventually, free_port
from tests.support.wire import DLQ, texts

MANUAL = (Path(__file__).parents[2] / "docs" / "deploying.rst").read_text()
LEAST = re.search(r"ACL SETUSER hoofbeat on >PASSWORD (.*?)\n\n", MANUAL, re.S)[1].split()


@pytest.fixture
def redis(rig):
    return rig.redis()


def grant(redis, *rules):
    """Returns the user's URL."""
    redis.client.execute_command("ACL", "SETUSER", "hoofbeat", "on", ">oats", *rules)
    return redis.url.replace("//", "//hoofbeat:oats@")


def test_the_documented_acl_has_every_command_that_a_script_names():
    scripts = "".join(file.read_text() for file in Path(broker.store.__file__).parent.glob("[lu]*/**/*.lua"))
    named = re.findall(r"\b(?:write|p?call)\('([A-Z]+)'", scripts)
    granted = {rule[1:].partition("|")[0] for rule in LEAST if rule.startswith("+")}

    assert named
    assert {command.lower() for command in named} - granted == set()


@pytest.mark.parametrize("shape", ["single", "cluster"])
def test_the_documented_acl_is_enough(rig, shape):
    redis = rig.cluster() if shape == "cluster" else rig.redis()
    servers, extra = (redis.primaries, ["+cluster|slots"]) if shape == "cluster" else ([redis], [])
    for server in servers:
        server.client.execute_command("ACL", "SETUSER", "hoofbeat", "on", ">oats", *LEAST, *extra)
    url = redis.url.replace("//", "//hoofbeat:oats@")
    first, second = rig.broker(redis=url, lease="1s"), rig.broker(redis=url, lease="1s")
    producer = rig.connect(first)

    sources = {"/topic/news": {}, "/stream/log": {"group": "g"}, "/queue/oats": {"selector": "kind = 'a'"}}
    for destination, headers in sources.items():
        consumer = rig.subscriber(second, destination, "client", headers)
        transaction = producer.begin()
        producer.send(destination, "x", {"kind": "a", "dedupe-id": "1", **transaction})
        producer.commit(transaction)
        consumer.ack(consumer.message())

    producer.send("/queue/late", "delayed", {"AMQ_SCHEDULED_DELAY": 10})
    redis.client.lpush("hb:queue:{native}", "pushed")
    for queue in ("/queue/late", "/queue/native"):
        consumer = rig.subscriber(second, queue, "client")
        consumer.nack(consumer.message(), {"requeue": "false"})
    assert texts(rig.subscriber(first, DLQ).messages(2)) == ["delayed", "pushed"]

    rig.holder(second, "/queue/hay", ["held"])
    second.kill()
    assert rig.subscriber(first, "/queue/hay").message().text == "held"
    assert first.terminate() == 0
    assert [entry for server in servers for entry in server.client.acl_log()] == []


@pytest.mark.slow
def test_the_documented_acl_is_enough_for_a_switchover(rig, tmp_path):
    of_servers = re.search(r"every replica\", ``(.*)``", MANUAL)[1].split()
    of_sentinels = " ".join(re.findall(r"``(\+sentinel\|.*)``", MANUAL)).split()
    group = rig.enter_context(WatchedPair(tmp_path / "group"))
    servers = [group.replica, group.primary]
    for each in *servers, *group.sentinels:
        rules = [*LEAST, *of_servers] if each in servers else of_sentinels
        each.client.execute_command("ACL", "SETUSER", "hoofbeat", "on", ">oats", *rules)
    url = group.url.replace("//", "//hoofbeat:oats@") + "?sentinel_username=hoofbeat&sentinel_password=oats"
    broker = rig.broker(redis=url, http_port=free_port())

    Api(broker).do("POST", "switchover", {"to": ""})

    rig.connect(broker).send("/queue/hay", "bale")
    for server in servers:
        server.client.connection_pool.disconnect()
    assert [server.client.role()[0] for server in servers] == [b"master", b"slave"]
    assert [entry for each in (*servers, *group.sentinels) for entry in each.client.acl_log()] == []


@pytest.mark.parametrize("from_the_start", [True, False])
def test_without_config_or_tracking_it_says_so_once_and_polls(rig, redis, from_the_start):
    forbidden = ["-config", "-client|tracking"]
    broker = rig.broker(redis=grant(redis, "~*", "&*", "+@all", *(forbidden if from_the_start else [])))
    queue, stream = rig.subscriber(broker, "/queue/hay"), rig.subscriber(broker, "/stream/log")
    grant(redis, *forbidden)

    def listeners():
        return {client["id"] for client in redis.client.client_list("pubsub")}

    for body in ("one", "two"):
        before = listeners()
        redis.client.client_kill_filter(_type="pubsub")
        eventually(lambda before=before: listeners() - before)
        stream.expect_silence()  # it looks once on reconnecting, which is not polling
        redis.client.lpush("hb:queue:{hay}", body)
        redis.client.xadd("hb:stream:{log}", {"body": body})
        assert (queue.message().text, stream.message().text) == (body, body)

    assert len(broker.events("Redis forbids CLIENT TRACKING")) == 1
    assert {str_if_bytes(entry["object"]) for entry in redis.client.acl_log()} == {"client|tracking"}
