"""The trend while nodes die, and while Redis is small, full, damaged or partly away."""

import random

import pytest

from broker.admin.operations import intervals
from broker.admin.operations.intervals import BROKER, RESOLUTIONS, Interval, Row
from tests.support.calls import at
from tests.support.servers import eventually
from tests.topologies.test_acl import LEAST
from tests.trend.clocked import Clock, ClockedBroker, Watcher


@pytest.fixture
def start(rig, tmp_path):
    """start(url) runs a node and gives its watcher, once there is a sample. All share a clock."""
    clock, names = Clock(tmp_path), iter("abc")

    def start(url, **settings):
        node = rig.enter_context(ClockedBroker(tmp_path / next(names), clock, redis=url, **settings))
        (watcher := Watcher(clock, node)).await_sample()
        return watcher

    return start


def test_one_node_samples_and_another_goes_on_when_it_is_killed(rig, start):
    redis = rig.redis(appendfsync="no")
    first, second = start(redis.url, lease="2s"), start(redis.url, lease="2s")
    producer = rig.connect(second.node)
    rig.subscriber(second.node, "/queue/hay", "client", {"activemq.prefetchSize": 1})

    def burst():
        producer.send_all("/queue/hay", ["hay"] * 200)
        producer.send("/topic/news", "news")
        second.tick()

    for _ in range(7):
        burst()
    since = eventually(lambda: second.attention("/queue/hay")["since"])
    assert second.series("hay", "enqueued", 7) == [200] * 7
    assert second.series("/topic/news", "enqueued", 7) == [1] * 7

    first.node.kill()
    burst()
    burst()

    assert second.series("hay", "ready", 9) == [200 * number - 1 for number in range(1, 10)]
    assert second.series("hay", "enqueue_rate", 3) == [20, None, 20]
    assert second.attention("/queue/hay")["since"] == since


def test_it_survives_a_restart_of_everything_and_counters_that_fall(rig, start):
    redis = rig.redis()
    watcher = start(redis.url)
    rig.connect(watcher.node).send_all("/queue/hay", "abc")
    watcher.tick()
    assert watcher.node.terminate() == 0
    redis.kill()
    redis.start()
    watcher.clock.advance(50)
    watcher.node.start()
    watcher.await_sample()
    redis.client.hset("hb:meta:{hay}", "enqueued", 1)
    watcher.tick()
    rig.connect(watcher.node).send("/queue/hay", "d")
    watcher.tick()

    points = watcher.trend("hay")["points"]
    assert [(point["time"] - points[0]["time"]) // 1000 for point in points] == [0, 10, 60, 70, 80]
    assert [point["enqueued"] for point in points] == [0, 3, 0, 0, 1]
    assert [point["ready"] for point in points] == [0, 3, 3, 3, 4]


def full_rings(size):
    """Returns every field of the rings, as many busy queues with names that hardly compress would fill it."""
    chance = random.Random(1)
    rows = {f"queue/{chance.randbytes(16).hex()}": Row(*chance.sample(range(9999), 9)) for _ in range(3000)}
    packed = Interval(0, 10_000, {BROKER: Row(*[10**9] * 9), **rows}).packed(size)
    return {each.field(place * each.step): packed for each in RESOLUTIONS for place in range(each.length)}


def test_it_keeps_within_its_bounds_and_goes_on_in_a_full_redis_with_the_least_acl(rig, start):
    redis = rig.redis(appendfsync="no")
    redis.client.execute_command("ACL", "SETUSER", "hoofbeat", "on", ">oats", *LEAST)
    watcher = start(redis.url.replace("//", "//hoofbeat:oats@"))
    rig.connect(watcher.node).send_all("/queue/deep", ["hay"] * 9)

    def size():
        return redis.client.memory_usage("hb:trend", samples=0)

    redis.client.hset("hb:trend", mapping=full_rings(intervals.size_for(0)))
    assert 7e6 < size() < 10e6 - intervals.BACKLOGS_WORTH * 2**14

    redis.client.config_set("maxmemory", 32 * 2**20)
    with redis.client.pipeline() as shallow:
        for _ in range(300):
            shallow.lpush(f"hb:queue:{{{random.randbytes(8).hex()}}}", "hay")
        shallow.lpush("hb:queue:{zz}", "hay").execute()
    eventually(lambda: redis.client.zcard("hb:queues") == 302, 30)
    watcher.tick()
    assert size() < 32 * 2**20 / 64
    assert watcher.series("deep", "ready", 1) == [9]
    assert watcher.series(None, "ready", 1) == [310]
    assert (watcher.trend("zz", "0s")["points"], watcher.trend("zz", "0s")["is_partial"]) == ([], True)

    redis.client.config_set("maxmemory", 1)
    watcher.tick()
    assert size() < 100_000
    assert watcher.series(None, "ready", 1) == [310]
    assert redis.client.acl_log() == []


def test_idle_queues_take_no_room_and_damage_does_not_stop_it(rig, start):
    redis = rig.redis(appendfsync="no")
    watcher = start(redis.url, lease="10m")
    for number in range(200):
        watcher.api.do("PUT", at(f"idle.{number}"))
    rig.connect(watcher.node).send("/queue/still", "hay")
    watcher.tick()
    rig.connect(watcher.node).send("/queue/changed", "hay")
    with redis.client.monitor() as monitor:
        watcher.tick()
        redis.client.echo("over")
        commands = iter(lambda: monitor.next_command()["command"], "ECHO over")
        assert sum(command.count('"op":"describe"') for command in commands) == 1

    stored = redis.client.hget("hb:trend", intervals.FINEST.field(1000 * watcher.clock.now))
    assert Interval.unpack(stored).rows.keys() == {BROKER, "queue/still", "queue/changed"}

    redis.client.hset("hb:trend", mapping=dict.fromkeys(redis.client.hkeys("hb:trend"), "rubbish"))
    redis.client.set("hb:meta:{idle.1}", "rubbish")
    watcher.tick()
    assert watcher.series("still", "ready", 1) == [1]

    redis.client.set("hb:trend", "rubbish")
    eventually(lambda: watcher.node.events("the trend is not being kept"))
    redis.client.delete("hb:trend")
    eventually(lambda: watcher.node.events("the trend is being kept again"))
    watcher.tick()
    assert watcher.series("still", "ready", 1) == [1]


@pytest.mark.slow
def test_a_shard_that_is_away_does_not_hide_the_others(rig, start):
    cluster = rig.cluster(cluster_require_full_coverage="no")
    watcher = start(cluster.url)
    home = cluster.primary_of("hb")
    away = next(server for server in cluster.primaries if server is not home)
    near, far = (cluster.queue_on(server, "/queue/hay") for server in (home, away))
    producer = rig.connect(watcher.node)
    producer.send_all(far, "ab")
    eventually(lambda: len(watcher.api.items("queues")) == 1)
    watcher.tick()

    with away.paused():
        producer.send(near, "c")
        watcher.tick()
        assert watcher.series(near, "ready", 1) == [1]
        assert watcher.series(None, "ready", 1) == [3]
        assert watcher.trend(far)["is_partial"]
