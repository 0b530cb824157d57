"""A message's story, on two nodes. tests/combinations checks the events of one queue in every order."""

import pytest

from broker.admin.operations.stories import _in_order
from broker.model.destination import Destination, Kind
from broker.model.events import What
from broker.store import Entry
from tests.support.calls import Api, at
from tests.support.servers import eventually, free_port
from tests.support.talk import EACH, numbers
from tests.support.wire import encode, now_ms
from tests.trace.frugal import FrugalBroker

pytestmark = pytest.mark.cluster

HOUR = 3_600_000


def story(api, name):
    (only,) = api.do("GET", "trace", id=name)["stories"]
    return only


def told(api, name):
    return [each["event"] for each in story(api, name)["events"]]


def standings(api, name):
    return {each["destination"]: each["state"] for each in story(api, name)["now"]}


def test_it_says_who_sent_it_who_has_it_and_how_it_ended(connect, api, queue, name):
    sender, worker = (connect(headers={"client-id": f"{role}:{name}"}) for role in ("web", "worker"))
    began = now_ms()
    sender.send(queue, "a secret body", {"correlation-id": name})
    assert standings(api, name) == {queue: "ready"}
    worker.subscribe(queue, EACH)
    worker.nack(worker.message())
    message = worker.message()
    assert story(api, name)["now"][0]["client"]["client_id"] == f"worker:{name}"
    worker.ack(message)

    found = story(api, message["message-id"])

    assert told(api, name) == ["sent", "delivered", "nacked", "due", "delivered", "acknowledged"]
    clients = [each["client"]["client_id"] for each in found["events"] if each["client"]]
    assert clients == [f"web:{name}", f"worker:{name}", f"worker:{name}"]
    assert (found["names"], standings(api, name)) == ({"correlation-id": name}, {queue: "gone"})
    assert all(began - 1000 < each["time"] < now_ms() + 1000 for each in found["events"])


def test_no_body_is_kept(producer, api, redis, queue, name):
    api.do("GET", "tail", destination=queue)  # A watch has the nodes read the start of each body.
    producer.send(queue, f"correlation-id:x\ncorrelation-id:hidden-{name}", {"replace-id": name})
    story(api, name)
    ring = b"".join(
        chunk
        for key in redis.keys("hb:trace*")
        if "size" not in key
        for chunk in redis.client.lrange(key, 0, -1)
    )
    assert (name.encode() in ring, f"hidden-{name}".encode() in ring) == (True, False)


@pytest.mark.parametrize("header", ["correlation-id", "replace-id", "dedupe-id"])
@pytest.mark.parametrize("text", ['order: "4711"\\é', "x" * 300], ids=["awkward", "long"])
def test_it_is_found_by_any_of_its_names_and_not_by_a_part(producer, api, queue, name, header, text):
    producer.send(queue, "", {header: f"{name}{text}"})
    assert told(api, f" {name}{text} ") == ["sent"]
    assert api.do("GET", "trace", id=name)["stories"] == []


def test_a_timeout_a_dead_letter_and_an_operator_s_retry_are_one_story(producer, subscriber, api, name):
    queue, dead = f"/queue/impatient.{name}", f"/queue/DLQ.impatient.{name}"
    producer.send(queue, "", {"correlation-id": name})
    for _ in range(2):
        (worker := subscriber(queue, EACH)).message()
        eventually(lambda: told(api, name)[-1] != "delivered")
        worker.disconnect()
    eventually(lambda: standings(api, name) == {queue: "gone", dead: "ready"})
    api.do("POST", at(dead, "/retry"), {})

    events = story(api, name)["events"]

    assert [each["event"] for each in events] == [
        *("sent", "delivered", "timed-out", "due", "delivered", "timed-out"),
        *("dead-lettered", "arrived", "moved", "arrived"),
    ]
    assert ("ack timeout" in events[6]["reason"], events[8]["to"]) == (True, queue)
    assert standings(api, name) == {queue: "ready", dead: "gone"}


def test_what_a_cap_pushes_out_says_so(producer, api, name):
    producer.send(f"/queue/ring.{name}", "", {"correlation-id": name})
    producer.send(f"/queue/ring.{name}", "")
    assert (
        story(api, name)["events"][-1].items()
        >= {"event": "dropped", "reason": "the queue was over its cap"}.items()
    )


def test_a_topic_s_message_is_followed_to_each_subscriber(rig, nodes, producer, durable, api, topic, name):
    durable(topic).disconnect()
    readers = [rig.subscriber(node, topic) for node in nodes]
    rig.subscriber(nodes[0], topic, headers={"selector": "colour = 'red'"})
    producer.send(topic, "", {"correlation-id": name})
    for reader in readers:
        reader.message()

    assert told(api, name)[0] == "sent"
    assert sorted(told(api, name)) == ["copied", "delivered", "delivered", "sent"]
    assert sorted(standings(api, name).values()) == ["gone", "ready"]
    times = [each["time"] for each in story(api, name)["events"]]
    assert times == sorted(times)


def test_a_stream_keeps_what_a_group_has_acknowledged(producer, subscriber, api, name):
    worker = subscriber(stream := f"/stream/{name}", EACH, {"group": "g"})
    producer.send(stream, "", {"correlation-id": name})
    worker.ack(worker.message())
    assert standings(api, name) == {stream: "kept", f"/group/{name}/g": "gone"}


def test_a_job_and_its_copies_are_found_by_its_key(producer, subscriber, api, queue, name):
    reader = subscriber(queue, EACH)
    producer.send(queue, "", {"replace-id": name, "AMQ_SCHEDULED_PERIOD": HOUR, "AMQ_SCHEDULED_REPEAT": -1})
    job_id = reader.message()["scheduledJobId"]
    copy, job = api.do("GET", "trace", id=name)["stories"]
    assert ([each["event"] for each in job["events"]], job["now"][0]["state"]) == (
        ["sent", "fired"],
        "scheduled",
    )
    assert (job["id"], copy["now"][0]["state"]) == (job_id, "pending")

    producer.send(queue, "", {"cancel-id": name})

    assert api.do("GET", "trace", id=job_id)["stories"][1]["events"][-1]["event"] == "cancelled"


def test_a_message_that_skips_redis_has_a_story_too(rig, here, api, queue, name):
    reader, sender = rig.subscriber(here, queue), rig.connect(here)
    for number in range(20):
        sender.post("SEND", {"destination": queue, "correlation-id": f"{name}{number}"})
        reader.message()
    for number in range(20):
        eventually(
            lambda number=number: told(api, f"{name}{number}") == ["sent", "delivered", "acknowledged"]
        )


def test_what_a_killed_node_held_is_requeued_in_its_story(rig, doomed, producer, api, queue, name):
    producer.send(queue, "", {"correlation-id": name})
    rig.subscriber(doomed, queue, EACH).message()
    assert told(api, name) == ["sent", "delivered"]
    doomed.kill()
    eventually(lambda: told(api, name) == ["sent", "delivered", "requeued"])


def test_a_reader_sees_only_its_own_destinations_and_clients(producer, nodes, api, name):
    producer.send(f"/queue/shop.{name},/queue/bank.{name}", "", {"correlation-id": name})
    producer.send(f"/queue/bank.{name}", "", {"correlation-id": name})

    (event,) = story(Api(nodes[1], "shop", "guest"), name)["events"]

    assert (event["destination"], event["client"]["user"], event["client"]["peer"]) == (
        f"/queue/shop.{name}",
        "guest",
        "",
    )
    assert len(api.do("GET", "trace", id=name)["stories"]) == 2


def test_a_durable_s_name_does_not_give_its_next_user_the_past(rig, nodes, producer, subscriber, api, name):
    shared = {"durable": "true", "auto-delete": "false", "x-queue-name": name}
    worker = subscriber(f"/topic/bank.{name}", EACH, shared)
    producer.send(f"/topic/bank.{name}", "", {"correlation-id": name})
    worker.ack(message := worker.message())
    worker.disconnect()
    api.do("DELETE", at(durable := f"/durable/shared/{name}"))
    heir = rig.connect(nodes[0], headers={"login": "shop", "passcode": "guest"})
    heir.subscribe(f"/topic/shop.{name}", EACH, shared)
    heir.send(f"/topic/shop.{name}", "", {"correlation-id": name})
    heir.message()

    shop = Api(nodes[1], "shop", "guest")

    assert standings(shop, name) == {f"/topic/shop.{name}": "gone", durable: "pending"}
    assert shop.do("GET", "trace", id=message["message-id"])["stories"] == []


@pytest.fixture
def pooled(producer, subscriber, api, name):
    """Gives the shop's queue and the bank's, which have each put a copy of one message in /queue/pool."""
    queues = [f"/queue/{team}.pooled.{name}" for team in ("shop", "bank")]
    producer.send(",".join(queues), "", {"correlation-id": name})
    for queue in queues:
        (worker := subscriber(queue, EACH)).nack(worker.message(), {"requeue": "false"})
        worker.disconnect()
    eventually(lambda: told(api, name).count("arrived") == 2)
    return queues


def test_a_queue_that_had_two_copies_is_left_only_when_both_have_gone(pooled, api, name):
    for origin, standing in zip(pooled, ["ready", "gone"], strict=True):
        api.do("POST", at("pool", "/retry"), {"origin": origin})
        assert standings(api, name)["/queue/pool"] == standing


def test_a_manager_follows_its_own_dead_letter_and_no_other_copy(pooled, nodes, api, name):
    boss, (shop, _) = Api(nodes[1], "boss", "guest"), pooled
    assert standings(boss, name) == {shop: "gone", "/queue/pool": "ready"}
    assert standings(Api(nodes[1], "shop", "guest"), name) == {shop: "gone"}

    boss.do("POST", at("pool", "/retry"), {"origin": shop})

    eventually(lambda: standings(boss, name) == {shop: "ready", "/queue/pool": "gone"})
    assert told(boss, name)[3:] == ["dead-lettered", "arrived", "moved", "arrived"]


def test_a_manager_does_not_find_another_team_s_dead_letter(producer, subscriber, nodes, api, name):
    producer.send(queue := f"/queue/bank.pooled.{name}", "", {"correlation-id": name})
    (worker := subscriber(queue, EACH)).nack(worker.message(), {"requeue": "false"})
    producer.send("/queue/pool", "", {"correlation-id": name, "original-destination": "/queue/shop.a"})
    api.do("POST", at("pool", "/remove"), {"selector": f"JMSCorrelationID = '{name}'"})
    assert Api(nodes[1], "boss", "guest").do("GET", "trace", id=name)["stories"] == []


def test_only_the_latest_of_many_are_told(producer, api, queue, name):
    producer.send_all(queue, numbers(30), {"correlation-id": name})
    trace = api.do("GET", "trace", id=name)
    assert (len(trace["stories"]), trace["has_more"]) == (20, True)


def flood(client, queue, name, count=30_000):
    client.write(
        b"".join(encode("SEND", {"destination": queue, "correlation-id": f"{name}{n}"}) for n in range(count))
    )
    client.send(queue, "", {"correlation-id": f"{name}-last"})


def test_a_flood_is_sampled_and_says_so_while_other_queues_are_traced(rig, here, api, queue, name):
    flood(sender := rig.connect(here), queue, name)
    sender.send(f"{queue}.calm", "", {"correlation-id": name})

    assert told(api, name) == ["sent"]
    missing = (api.do("GET", "trace", id=f"{name}{n}") for n in range(29_000, 12_000, -1000))
    trace = next(each for each in missing if not each["stories"])
    assert queue in [gap["destination"] for gap in trace["gaps"]]
    api.do("DELETE", at(queue))
    first = api.do("GET", "trace", id=f"{name}0")
    assert (first["stories"][0]["now"][0]["state"], first["gaps"][0]["cause"]) == ("unknown", "sampled")


@pytest.mark.parametrize(("prefix", "count", "stories"), [("every", 15_000, 1), ("quiet", 1, 0)])
def test_the_policy_has_all_recorded_or_nothing(producer, api, name, prefix, count, stories):
    flood(producer, f"/queue/{prefix}.{name}", name, count)
    assert len(api.do("GET", "trace", id=f"{name}-last")["stories"]) == stories


def test_the_ring_is_bounded_and_says_how_far_back_it_reaches(rig):
    redis = rig.redis(appendfsync="no")
    config = '[[queues]]\nmatch = "a"\ntrace = "all"\n'
    node = rig.broker(redis=redis.url, http_port=free_port(), trace_size="200kB", config=config)
    api, sender = Api(node), rig.connect(node)
    sender.send("/queue/a", "", {"correlation-id": "old"})
    before = api.do("GET", "trace", id="old")
    for number in range(8):
        flood(sender, "/queue/a", f"{number}-", 1000)
        after = api.do("GET", "trace", id="old")

    assert (before["is_whole"], after["is_whole"], after["stories"]) == (True, False, [])
    assert after["reaches_back_to"] > before["reaches_back_to"]
    assert 100_000 < sum(map(len, redis.client.lrange("hb:trace", 0, -1))) <= 200_000
    assert told(api, "7--last") == ["sent"]


@pytest.mark.parametrize("watched", ["/queue/other", "/queue/users.>"])
def test_a_flood_over_many_queues_is_sampled_as_a_whole_and_leaves_older_stories(rig, tmp_path, watched):
    config = '[[queues]]\nmatch = "vital"\ntrace = "all"\n'
    node = rig.enter_context(
        FrugalBroker(tmp_path / "node", http_port=free_port(), trace_size="2MB", config=config)
    )
    api, sender = Api(node), rig.connect(node)
    sender.send("/queue/calm", "", {"correlation-id": "old"})
    for start in range(0, 20_000, 250):
        api.do("GET", "tail", destination=watched)
        queues = ["/queue/vital", *(f"/queue/users.{n}.inbox" for n in range(start, start + 250))]
        sender.send(",".join(queues), "", {"correlation-id": f"wide{start}"})

    assert told(api, "old") == ["sent"]
    assert "/queue/vital" in standings(api, "wide19750")
    for name in "old", "wide19750", "never sent":
        last = api.do("GET", "trace", id=name)["gaps"][-1:]
        if name != "wide19750" or len(standings(api, name)) < len(queues):
            assert [(gap["destination"], gap["cause"]) for gap in last] == [(">", "sampled")]

    def is_traced_again():
        sender.send("/queue/calm", "", {"correlation-id": "new"})
        return api.do("GET", "trace", id="new")["stories"]

    eventually(is_traced_again, timeout=30)


def test_a_stopping_node_writes_what_it_has(rig, doomed, api, queue, name):
    rig.connect(doomed).send(queue, "", {"correlation-id": name})
    doomed.terminate()
    assert told(api, name) == ["sent"]


def test_it_is_found_by_the_handle_that_a_browse_shows(producer, api, queue):
    producer.send(queue, "")
    (message,) = api.items(at(queue, "/messages"))
    assert story(api, message["handle"])["id"] == message["id"]


def test_a_key_with_a_dot_is_no_handle(producer, api, queue, name):
    producer.send(queue, "", {"correlation-id": name})
    assert api.do("GET", "trace", id=f"{name}.0123456789")["stories"] == []


def test_a_stream_is_not_said_to_keep_what_has_been_trimmed(producer, api, name):
    for each in "ab":
        producer.send(stream := f"/stream/{name}", "", {"correlation-id": name + each})
    api.do("POST", at(stream, "/trim"), {"keep": 1})
    assert [standings(api, name + each) for each in "ab"] == [{stream: "unknown"}, {stream: "kept"}]


def test_a_story_says_that_its_middle_is_left_out(producer, subscriber, api, name):
    producer.send(queue := f"/queue/every.{name}", "", {"correlation-id": name})
    worker = subscriber(queue, EACH)
    for _ in range(260):
        worker.unsubscribe(worker.message()["subscription"])
        worker.subscribe(queue, EACH)
    worker.message()

    events = story(api, name)["events"]

    assert len(events) == 500
    assert [(at, each["note"]) for at, each in enumerate(events) if each["note"]] == [
        (250, "22 events are left out here.")
    ]


def test_a_story_says_that_its_beginning_is_missing(rig, here, api, queue, name):
    api.do("PUT", f"policies/{name}", {"rules": {"trace": "off"}})
    (sender := rig.connect(here)).send(queue, "")
    api.do("DELETE", f"policies/{name}")
    sender.subscribe(queue, EACH)
    (event,) = story(api, sender.message()["message-id"])["events"]
    assert event["note"] == "What happened before this is not in the trace."


@pytest.mark.parametrize("before", [What.DUE, What.REQUEUED, What.NACKED])
def test_only_a_message_that_was_delayed_is_told_to_come_due(before):
    """Redis reports that of a ready message too, if it has waited for a page beside its group's retries."""
    queue = Destination(Kind.QUEUE, "hay")
    entries = [Entry(time, what, queue, {}, {"id": {}}) for time, what in enumerate([before, What.DUE])]

    kept = [each.what for each in _in_order(entries)]

    assert kept == ([before, What.DUE] if before is What.NACKED else [before])
