"""A group's lag is what it will still be given, whatever has been taken out of its stream."""

import pytest

from tests.support.servers import eventually

GROUP = {"group": "audit"}


def lag(api, stream):
    (view,) = api.items("streams", glob=stream)
    (group,) = view["groups"]
    return group["lag"]


def key(stream):
    return f"hb:stream:{{{stream.removeprefix('/stream/')}}}"


def add(redis, stream, count, body="x"):
    with redis.client.pipeline(transaction=False) as pipeline:
        for _ in range(count):
            pipeline.xadd(key(stream), {"body": body})
        return [each.decode() for each in pipeline.execute()]


def read(redis, stream, count):
    redis.client.xreadgroup("audit", "other", {key(stream): ">"}, count, noack=True)


def test_a_group_that_trimming_has_overtaken(api, redis, subscriber, producer, name):
    stream = f"/stream/short.{name}"
    reader = subscriber(stream, "auto", GROUP)
    producer.send_all(stream, ["early"] * 10)
    reader.messages(10)
    reader.disconnect()
    producer.send_all(stream, ["late"] * 990)
    assert lag(api, stream) == 100
    for count, left in [(30, 70), (60, 10), (10, 0)]:
        read(redis, stream, count)
        assert lag(api, stream) == left
    producer.send_all(stream, "abc")
    assert lag(api, stream) == 3


def test_entries_that_have_aged_out(api, subscriber, producer, name):
    stream = f"/stream/brief.{name}"
    reader = subscriber(stream, "auto", GROUP)
    producer.send(stream)
    reader.message()
    reader.disconnect()
    producer.send_all(stream, "abc")
    eventually(lambda: api.items("streams", glob=stream)[0]["length"] == 0)
    assert lag(api, stream) == 0


def test_entries_that_another_program_has_deleted(api, redis, subscriber, name):
    subscriber(stream := f"/stream/{name}", "auto", GROUP).disconnect()
    ids = add(redis, stream, 20)
    read(redis, stream, 5)
    redis.client.xdel(key(stream), ids[2], ids[4], ids[10], ids[19])
    assert lag(api, stream) == 13


@pytest.mark.parametrize("offset", [0, 700, 2500, 2999])
def test_a_group_that_was_made_at_an_offset(api, redis, producer, name, offset):
    producer.send(stream := f"/stream/{name}")
    redis.client.xgroup_create(key(stream), "audit", add(redis, stream, 3000)[offset])
    assert lag(api, stream) == 2999 - offset


def test_a_long_way_from_both_ends_the_stream_is_not_read_through(api, redis, subscriber, name):
    subscriber(stream := f"/stream/{name}", "auto", GROUP).disconnect()
    add(redis, stream, 50, "x" * 2**20)
    read(redis, stream, 25)
    redis.client.xtrim(key(stream), 49, approximate=False)
    assert lag(api, stream) == 25
    redis.client.xdel(key(stream), add(redis, stream, 1)[0])
    assert lag(api, stream) is None  # only reading all of one side could tell
    redis.client.unlink(key(stream))
