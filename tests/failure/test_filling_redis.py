"""A filling Redis refuses the destinations that hold its memory, and lets pipelines drain it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.observe import page
from tests.support.servers import eventually, free_port
from tests.support.talk import EACH

pytestmark = pytest.mark.any_redis


LIMIT, JOB = 12_000_000, "x" * 1000
DURABLE = {"id": "d", "durable": "true", "auto-delete": "false"}


@pytest.fixture
def redis(rig):
    return rig.redis(maxmemory=LIMIT, appendonly="no")


@pytest.fixture
def broker(rig, redis):
    return rig.broker(redis=redis.url, http_port=free_port())


def fill(client, destination, headers=None, body=JOB):
    """Returns the reason for the refusal."""
    frame = {"destination": destination, **(headers or {})}
    for _ in range(2 * LIMIT // (20 * len(body))):
        for _ in range(19):
            client.post("SEND", frame, body)
        client.post("SEND", {**frame, "receipt": "r"}, body)
        if (answer := client.reply()).command == "ERROR":
            return answer["message"]
    pytest.fail("Redis never filled")


def used(redis):
    return redis.client.info("memory")["used_memory"]


@pytest.mark.parametrize(
    ("destination", "headers", "named"),
    [
        ("/queue/hog", {}, "/queue/hog"),
        ("/queue/hog", {"x-delay": 3_600_000}, "/queue/hog"),
        ("/stream/hog", {}, "/stream/hog"),
        ("/topic/hog", {}, "/durable/id/d/"),
        ("/temp-queue/hog", {}, "hog"),
    ],
    ids=["queue", "delayed", "stream", "durable", "temporary"],
)
def test_the_largest_is_refused_by_name_and_small_queues_go_on(
    rig, redis, broker, destination, headers, named
):
    if destination.startswith("/topic/"):
        rig.subscriber(broker, destination, EACH, DURABLE).disconnect()

    reason = fill(rig.connect(broker), destination, headers)

    assert named in reason
    assert "holds about" in reason
    assert used(redis) < 0.9 * LIMIT
    rig.connect(broker).send_all("/queue/small", [JOB] * 100)


def test_several_large_queues_still_leave_room(rig, redis, broker):
    for number in range(8):
        assert "Redis is full" in fill(rig.connect(broker), f"/queue/hog{number}")

    rig.connect(broker).send_all("/queue/small", [JOB] * 10)


def test_health_warns_before_anything_is_refused_and_until_it_is_drained(rig, redis, broker):
    producer = rig.connect(broker)
    while used(redis) < 0.63 * LIMIT:
        producer.send_all("/queue/hog", [JOB] * 50)

    eventually(lambda: "60% full" in page(broker, "/healthz"))
    assert 'hoofbeat_warning{name="memory"} 1' in page(broker, "/metrics")

    redis.client.delete("hb:queue:{hog}")
    eventually(lambda: page(broker, "/healthz") == "ok\n")


@pytest.mark.parametrize("state", ["filling", "over its limit"])
@pytest.mark.parametrize("way", ["transaction", "send first", "ack first"])
def test_a_pipeline_drains_it(rig, redis, broker, state, way):
    fill(rig.connect(broker), "/queue/results")
    rig.connect(broker).send_all("/queue/jobs", [JOB] * 100)
    if state == "over its limit":
        redis.client.config_set("maxmemory", LIMIT // 2)
    # Redis may have freed some of its buffers since the first refusal.
    assert "Redis is full" in fill(rig.connect(broker), "/queue/results")
    worker = rig.subscriber(broker, "/queue/jobs", EACH, {"prefetch-count": 1})

    for _ in range(100):
        job, within = worker.message(), worker.begin() if way == "transaction" else {}
        if way != "send first":
            worker.ack(job, within)
        worker.send("/queue/results", "ok", within)
        if way == "send first":
            worker.ack(job)
        if within:
            worker.commit(within)

    assert not redis.client.exists("hb:queue:{jobs}")


def test_a_nacked_message_pays_for_nothing(rig, redis, broker):
    worker, (job,) = rig.holder(broker, "/queue/jobs", [JOB])
    worker.nack(job, {"x-delay": 60_000})
    redis.client.config_set("maxmemory", 1)

    assert "Redis is full" in worker.refused("SEND", {"destination": "/queue/results"}, "ok")["message"]


def test_a_fan_out_that_cannot_fit_is_refused_before_it_starts(rig, redis, broker):
    for number in range(50):
        rig.subscriber(broker, "/topic/news", EACH, {**DURABLE, "id": number}).disconnect()

    refusal = rig.connect(broker).refused("SEND", {"destination": "/topic/news"}, "x" * 2**20)

    assert "copies" in refusal["message"]
    assert redis.client.info("memory")["used_memory_peak"] < LIMIT
    assert not redis.keys("hb:queue:*")
    rig.connect(broker).send("/topic/news", JOB)


def test_a_ring_at_its_cap_goes_on(rig):
    redis = rig.redis(maxmemory=LIMIT + 4_000_000, appendonly="no")  # Redis 8 counts Lua's memory too.
    broker = rig.broker(
        redis=redis.url, config='[[queues]]\nmatch = "ring"\nmax_length = 2500\noverflow = "drop-oldest"'
    )
    rig.connect(broker).send_all("/queue/ring", [JOB] * 2500)
    for number in range(3):
        fill(rig.connect(broker), f"/queue/hog{number}")

    rig.connect(broker).send_all("/queue/ring", [JOB] * 10)


def test_a_queue_answers_for_its_dead_letters(rig, redis):
    broker = rig.broker(
        redis=redis.url, config='[[queues]]\nmatch = "leaky"\nmax_length = 1\noverflow = "dead-letter"'
    )

    assert "with its dead letters" in fill(rig.connect(broker), "/queue/leaky")

    assert used(redis) < 0.9 * LIMIT
    redis.client.delete("hb:queue:{ActiveMQ.DLQ}")
    fill(rig.connect(broker), "/queue/hog")
    rig.connect(broker).send("/queue/leaky", JOB)


def test_a_queue_answers_for_what_its_consumers_hold(rig, redis, broker):
    rig.subscriber(broker, "/queue/held", EACH, {"prefetch-count": 30_000})
    reader = rig.subscriber(broker, "/queue/held", EACH, {"prefetch-count": 30_000})
    with ThreadPoolExecutor(1) as pool:
        pool.submit(reader.gather, 2)
        assert "/queue/held" in fill(rig.connect(broker), "/queue/held")

    assert used(redis) < 0.9 * LIMIT


def test_the_archive_s_feed_is_weighed_and_a_pipeline_drains_past_it(rig, redis):
    away = f'[archive]\nurl = "mysql://nobody@127.0.0.1:{free_port()}/none"\nmatch = ["/topic/t", "results"]'
    broker = rig.broker(redis=redis.url, config=away)
    worker, (job,) = rig.holder(broker, "/queue/jobs", [JOB])

    assert "archive" in fill(rig.connect(broker), "/topic/t")
    assert used(redis) < 0.9 * LIMIT

    redis.client.config_set("maxmemory", LIMIT // 2)
    worker.ack(job)
    worker.send("/queue/results", "ok")


def test_a_cluster_refuses_only_the_largest_of_a_shard(rig):
    broker = rig.broker(redis=rig.cluster(maxmemory=LIMIT).url)

    assert "/queue/hog" in fill(rig.connect(broker), "/queue/hog")

    for number in range(20):
        rig.connect(broker).send_all(f"/queue/small{number}", [JOB] * 5)
