"""What the API and the commands show of messages, topics and consumers, and the order in which they do."""

import json

from tests.support.calls import at
from tests.support.servers import eventually

FUTURE = "2999-01-01T00:00"


def test_a_stream_is_read_backwards_and_from_a_time_or_an_entry(api, redis, name):
    stream = f"/stream/{name}"
    with redis.client.pipeline() as pipeline:
        for number in range(1200):  # Two entries share each millisecond, and they fill several slices.
            entry = f"{1_700_000_000_000 + number // 2}-{number % 2}"
            pipeline.xadd(f"hb:stream:{{{name}}}", {"body": number}, entry)
        pipeline.execute()

    def numbers(*arguments):
        return [int(each["body"]) for each in json.loads(api.output("browse", stream, "--json", *arguments))]

    first = api.do("GET", at(stream, "/messages"), order="newest", limit=700)
    rest = api.bodies(stream, order="newest", limit=700, after=first["next"])
    assert [each["body"] for each in first["items"]] + rest == [str(n) for n in reversed(range(1200))]
    assert numbers("--from", "1700000000002", "--limit", "3") == [4, 5, 6]
    assert numbers("--from", "1700000000002", "--newest-first") == [5, 4, 3, 2, 1, 0]
    assert api.bodies(stream, order="newest", **{"from": "1700000000001-0"}) == ["2", "1", "0"]
    assert api.bodies(stream, order="newest", **{"from": "0-0"}) == []
    assert api.ask("GET", at(name, "/messages"), order="newest").status == 400


def test_a_search_may_ignore_the_spacing_of_json_and_of_nothing_else(api, producer, queue):
    bodies = ['{"a":1,"b":[2,3]}', '{ "a": 1,\n  "b": [2] }', 'not json "a":1,"b":[2', '{"a":1,"b":[4]}']
    producer.send_all(queue, bodies)
    text = ' "a": 1,   "b": [     2'

    assert api.bodies(queue, contains=text) == []
    assert api.bodies(queue, contains=text, any_spacing="true") == bodies[:2]
    assert api.bodies(queue, contains="not json", any_spacing="true") == [bodies[2]]
    assert api.do("POST", at(queue, "/remove"), {"contains": text, "any_spacing": True}) == {"count": 2}


def test_an_import_keeps_the_time_of_sending(api, queue):
    for timestamp in "1700000000000", "1700000000", "9999999999999":
        api.do("POST", at(queue, "/import"), {"body": "hay", "headers": {"timestamp": timestamp}})

    old, in_seconds, later = api.items(at(queue, "/messages"))

    assert old["sent"] == 1_700_000_000_000 < old["enqueued"]
    assert [each["sent"] for each in (in_seconds, later)] == [in_seconds["enqueued"], later["enqueued"]]
    assert " 2023-11-14 22:13:20 " in api.output("browse", queue, TZ="UTC")


def test_a_wildcard_sums_its_topics_and_waiting_copies_are_told_apart(api, durable, producer, topic, name):
    durable(f"{topic}.*").disconnect()
    producer.send_all(f"{topic}.a", "abc")
    producer.send(f"{topic}.b", "d")

    rows = [line.split() for line in api.output("topics", f"{name}.*").splitlines()]

    assert rows == [
        ["NAME", "CONSUMERS", "ENQUEUED", "COPIES", "WAITING"],
        [f"{name}.*", "1", "4", "4", "4"],
        [f"{name}.a", "1", "3", "3", "4"],
        [f"{name}.b", "1", "1", "1", "4"],
    ]


def test_a_released_consumer_is_listed_as_stalled(api, producer, subscriber, queue):
    producer.send(queue, "hay")
    subscriber(queue, "client-individual").message()
    api.do("POST", at(queue, "/release"))
    eventually(lambda: api.do("GET", at(queue))["consumers"] == 0)

    assert api.output("connections", "--queue", queue).rstrip().endswith("stalled")


def test_commands_say_that_a_queue_is_in_use_before_they_ask_or_that_it_existed(api, subscriber, queue):
    subscriber(queue, "client-individual")

    assert b"has consumers" in api.command("delete", queue).stderr
    assert b"existed already" in api.command("create", queue).stderr
    assert api.command("create", f"{queue}.new").stderr == b""


def test_a_time_in_the_future_is_warned_of(api, producer, subscriber, name):
    subscriber(f"/stream/{name}", "client-individual", {"group": "g"}).disconnect()
    producer.send(f"/stream/{name}", "hay")

    with api.asking("rewind", name, "--group", "g", "--to", FUTURE, replies=b"n\n") as rewinding:
        pass
    with api.asking("trim", name, "--before", FUTURE, replies=b"n\n") as trimming:
        pass

    assert "in the future, so the group will skip" in rewinding.question
    assert "in the future, so every entry" in trimming.question
