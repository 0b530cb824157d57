"""Finding what is wrong: sorting, searching, hints, holders, dead letters and subscribers."""

import json

import pytest

from tests.support.calls import Api, at
from tests.support.servers import eventually, free_port
from tests.support.wire import DLQ, now_ms, texts


def test_queues_are_sorted_over_all_pages_with_totals(api, producer, queue, name):
    for suffix, depth in zip("abcd", (1, 3, 2, 3), strict=True):
        producer.send_all(f"{queue}.{suffix}", "x" * depth)
    first = api.do("GET", "queues", search=name.upper(), sort="ready", limit=3)
    second = api.do("GET", "queues", search=name, sort="ready", limit=3, after=first["next"])
    assert [each["name"][-1] for each in first["items"] + second["items"]] == list("bdca")
    assert (first["total"], first["sums"]["ready"], second["next"]) == (4, 9, None)
    assert api.output("queues", f"{name}*", "--sort", "ready").splitlines()[1].startswith(f"{name}.b")
    assert api.ask("GET", "queues", sort="colour").status == 400


def test_attention_covers_every_kind(api, producer, subscriber, durable, queue, topic, name):
    durable(topic).disconnect()
    subscriber(f"/stream/{name}", "auto", {"group": "g"}).disconnect()
    subscriber(f"{queue}.fine")
    for each in (queue, topic, f"/stream/{name}"):
        producer.send(each, "waits")
    found = {
        each["address"]: each["attention"]
        for each in api.items("attention", limit=1000)
        if name in each["address"]
    }
    addresses = [queue, f"/durable/client/{name}/feed", f"/group/{name}/g"]
    assert found == {each: ["no_consumers"] for each in addresses}
    assert [each["name"] for each in api.items("queues", search=name, attention="true")] == [name]
    assert "no consumers" in api.output("attention")


def test_bodies_are_searched_and_counted(api, producer, queue, name):
    bodies = [f"order {number} é%." if number % 500 == 7 else "other" for number in range(1600)]
    producer.send_all(queue, bodies, {"note": "é%."})
    producer.send(queue, "late é%.", {"AMQ_SCHEDULED_DELAY": 600_000})
    result = api.command("browse", name, "--contains", "é%.", "--limit", "3", "--json")
    assert [each["body"] for each in json.loads(result.stdout)] == [f"order {n} é%." for n in (7, 507, 1007)]
    assert result.stderr == b"4 messages matched\n"
    assert api.output("remove", name, "--contains", "é%.", "-y") == "removed 5 messages\n"
    assert api.depths(name) == (1596, 0, 0)


@pytest.mark.parametrize(
    ("selector", "hint"),
    [
        ("order-id = 4711", 'write "order-id"'),
        ('order = "4711"', "write '4711'"),
        ("region = eu", "write 'eu'"),
        ("regoin = 'eu'", "did you mean 'region'"),
        ("region = 'a-b'", "values such as 'eu'"),
    ],
)
def test_a_selector_that_matches_nothing_is_explained(api, producer, queue, name, selector, hint):
    producer.send(queue, "", {"order-id": 4711, "order": 4711, "region": "eu"})
    (given,) = api.do("GET", at(name, "/count"), selector=selector)["hints"]
    assert hint in given


def test_a_held_message_names_its_holder_and_is_released(
    api, other_api, connect, producer, subscriber, queue, name
):
    stuck = connect("1.2", {"client-id": name})
    stuck.subscribe(queue, "client-individual")
    producer.send_all(queue, "ab")
    held = stuck.messages(2)
    for each in (api, other_api):
        pending = each.items(at(name, "/messages"), state="pending")
        assert [message["holder"]["client_id"] for message in pending] == [name, name]
        assert [(holder["client_id"], holder["count"]) for holder in each.items(at(name, "/holders"))] == [
            (name, 2)
        ]
        assert each.do("GET", at(name))["oldest_pending"] > 0
    assert name in api.output("holders", name)
    assert name in api.output("browse", name, "--state", "pending")
    assert f'oldest_pending_seconds{{queue="{name}"}}' in api.ask("GET", "/metrics").body.decode()
    assert api.output("release", name, "--id", pending[1]["handle"], "-y") == "released 2 messages\n"
    eventually(lambda: api.depths(name) == (2, 0, 0))
    stuck.expect_silence()
    stuck.ack(held[0])
    assert texts(stuck.messages(2)) == ["a", "b"]
    assert other_api.do("POST", at(name, "/release"), {"connection": "nobody"}) == {"count": 0}
    assert other_api.do("POST", at(name, "/release")) == {"count": 2}
    assert texts(subscriber(queue).messages(2)) == ["a", "b"]


def test_dead_letters_are_grouped_and_dealt_with_by_group(api, producer, subscriber, queue, name):
    began = now_ms()
    for origin, bodies in ((f"{queue}.a", "12"), (f"{queue}.b", "3")):
        producer.send_all(origin, bodies)
        consumer = subscriber(origin, "client-individual")
        for message in consumer.messages(len(bodies)):
            consumer.nack(message, {"requeue": "false"})
        consumer.disconnect()
    many, one = [each for each in api.items(at(DLQ, "/dead-letters")) if name in each["origin"]]
    assert (many["origin"], many["count"], many["retryable"], one["count"]) == (f"{queue}.a", 2, 2, 1)
    assert began <= many["first_died"] <= many["last_died"] <= one["first_died"]
    assert name in api.output("dead-letters")
    assert api.do("POST", at(DLQ, "/retry"), {"origin": many["origin"], "reason": "other"}) == {"count": 0}
    assert (
        api.output("retry", "--origin", f"{name}.a", "--reason", many["reason"], "-y")
        == "retried 2 messages\n"
    )
    assert api.do("POST", at(DLQ, "/remove"), {"origin": one["origin"]}) == {"count": 1}
    assert api.bodies(f"{name}.a") == ["1", "2"]


def test_a_topic_counts_and_lists_every_kind_of_subscriber(api, producer, subscriber, durable, name):
    short = f"VirtualTopic.{name}.eu"
    durable(f"/topic/{short}").disconnect()
    wild = subscriber(f"/topic/VirtualTopic.{name}.*")
    subscriber(f"/topic/{short}", "auto", {"selector": "never = 1"})
    subscriber(f"/queue/Consumer.a.{short}")
    producer.send(f"/topic/{short}", "news")
    wild.message()
    assert api.items("topics", glob=short) == [
        {"name": short, "consumers": 4, "enqueued": 1, "dispatched": 3, "waiting": 1}
    ]
    assert [each["kind"] for each in api.items(f"topics/{short}/subscribers")] == [
        "live",
        "live",
        "durable",
        "virtual",
    ]
    assert f"/durable/client/{name}/feed" in api.output("subscribers", short)


def test_jobs_and_connections_are_searched(api, connect, producer, topic, name):
    connect("1.2", {"client-id": name})
    assert [each["client_id"] for each in api.items("connections", search=name.upper())] == [name]
    producer.send(topic, "", {"AMQ_SCHEDULED_CRON": "0 3 1 1 *"})
    (job,) = [each["job"] for each in api.items("scheduled", search=name)]
    assert (job["destinations"], job["cron"]) == ([topic], "0 3 1 1 *")
    assert "0 3 1 1 *" in api.output("scheduled", "--search", name)
    api.do("DELETE", f"scheduled/{job['id']}")


def test_a_connections_memory_follows_what_it_holds(api, subscriber, producer, queue, name):
    consumer = subscriber(queue, "client-individual")
    (before,) = api.items("connections", queue=name)
    producer.send_all(queue, "abc")
    consumer.messages(3)
    (after,) = api.items("connections", queue=name)
    assert after["memory"] > before["memory"]


def test_mistyped_names_get_suggestions(api, producer, queue, name):
    producer.send(f"{queue}.held", "a")
    assert f"did you mean {queue}.held" in api.command("browse", f"{name}.hled").stderr.decode()
    note = api.command("move", f"{name}.held", f"{name}.hled", "-y").stderr.decode()
    assert f"is a new queue; did you mean {queue}.held" in note
    assert api.command("move", f"{name}.hled", f"{name}.held", "-y").stderr == b""


def test_a_search_reads_pages_too(rig, tmp_path):
    node = rig.broker(
        redis=rig.redis().url,
        http_port=free_port(),
        page_store=tmp_path / "pages",
        page_above=0,
        page_size="64KB",
    )
    api = Api(node)
    rig.connect(node).send_all("deep", [f"<{number}>{'x' * 1000}" for number in range(3000)])
    eventually(lambda: api.do("GET", "queues/deep")["paged"] > 1000)
    assert api.do("GET", "queues/deep/count", contains="00>") == {"count": 29}
    assert [body[:5] for body in api.bodies("deep", contains="<777>")] == ["<777>"]
