"""cancel-id, on two nodes."""

import json
import re

import pytest

from tests.support.calls import Api, at
from tests.support.jobs import on_queues
from tests.support.layouts import JOBS, runs_on
from tests.support.servers import eventually
from tests.support.talk import EACH, numbers, send_each
from tests.support.wire import texts

pytestmark = pytest.mark.cluster
layout = runs_on(JOBS)

HOUR = 3_600_000
KEY = {"replace-id": "order:1"}
KINDS = {
    "ready": {},
    "delayed": {"x-delay": HOUR},
    "repeating": {"AMQ_SCHEDULED_DELAY": HOUR, "AMQ_SCHEDULED_PERIOD": HOUR, "AMQ_SCHEDULED_REPEAT": -1},
    "cron": {"AMQ_SCHEDULED_CRON": "0 0 29 2 *"},
}
stored = pytest.mark.parametrize("jobs", ["queue", "topic"], indirect=True)


def cancel(client, destination, key="order:1", **more):
    """Returns what the RECEIPT adds."""
    receipt = client.request("SEND", {"destination": destination, "cancel-id": key, **more})
    assert receipt.command == "RECEIPT", receipt
    return {name: value for name, value in receipt.headers.items() if name != "receipt-id"}


@stored
@pytest.mark.parametrize("kind", KINDS)
def test_it_removes_a_message_of_any_kind_and_no_other(jobs, connect, api, name, kind):
    jobs = jobs()
    connect().send(jobs.destination, "goes", {**KEY, **KINDS[kind]})
    connect().send(jobs.destination, "stays", {"replace-id": "order:2"})

    assert cancel(connect(), f"{jobs.destination}.other") == {"cancelled": "0"}
    assert cancel(connect(), jobs.destination) == {"cancelled": "1"}
    assert cancel(connect(), jobs.destination) == {"cancelled": "0"}

    assert (texts(jobs.backlog()), api.items("scheduled", search=name)) == (["stays"], [])


def test_it_is_counted_and_makes_no_queue(producer, api, queue, name):
    assert cancel(producer, queue) == {"cancelled": "0"}
    assert api.ask("GET", f"queues/{name}").status == 404

    producer.send(queue, "", KEY)
    cancel(producer, queue)

    assert (api.do("GET", f"queues/{name}")["totals"]["cancelled"], tuple(api.depths(name))) == (1, (0, 0, 0))


def test_a_cancelled_job_is_counted(producer, api, queue):
    def counted():
        text = api.ask("GET", "/metrics").body.decode()
        return float(re.search(r'job_events_total{event="cancelled"} (.*)', text)[1])

    producer.send(queue, "", {**KEY, **KINDS["cron"]})
    before = counted()

    cancel(producer, queue)

    eventually(lambda: counted() == before + 1)


@stored
@pytest.mark.parametrize("way", ["nack", "kill"])
def test_one_that_a_consumer_holds_does_not_come_back(jobs, producer, rig, request, way):
    jobs = jobs()
    producer.send(jobs.destination, "held", KEY)
    producer.send(jobs.destination, "other")
    node = request.getfixturevalue("doomed") if way == "kill" else None
    worker = jobs.worker(client=node and rig.connect(node))
    held, other = worker.messages(2)

    assert cancel(producer, jobs.destination) == {"cancelled": "0", "held": "true"}
    if node:
        node.kill()
    else:
        worker.nack(held)
        worker.nack(other)
    worker = jobs.worker() if node else worker

    assert worker.message().text == "other"
    producer.send(jobs.destination, "end")
    assert worker.until("end") == []


def test_a_quick_repeat_stops_at_once_wherever_it_is(connect, subscriber, topic):
    reader, sender, canceller = subscriber(topic), connect(), connect()
    for _ in range(15):
        sender.send(topic, "tick", {**KEY, "AMQ_SCHEDULED_PERIOD": 1, "AMQ_SCHEDULED_REPEAT": -1})
        reader.messages(3)
        assert cancel(canceller, topic) == {"cancelled": "1"}
        reader.gather(0.02)
    reader.expect_silence()


@on_queues
def test_a_cancelled_retry_no_longer_holds_up_its_group(jobs, producer):
    jobs = jobs("strict")
    send_each(producer, jobs.destination, [("a", {**KEY, "JMSXGroupID": "g"}), ("b", {"JMSXGroupID": "g"})])
    worker = jobs.worker()
    worker.nack(worker.message(), {"x-delay": HOUR})

    cancel(producer, jobs.destination)

    assert worker.message().text == "b"


def test_in_a_transaction_it_waits_for_the_commit_whose_receipt_counts(producer, queue, drain):
    send_each(producer, queue, [(key, {"replace-id": key}) for key in "abc"])
    cancel(producer, queue, "a", **(transaction := producer.begin()))
    producer.abort(transaction)

    transaction = producer.begin()
    assert [cancel(producer, queue, key, **transaction) for key in "bcd"] == [{}] * 3
    producer.send(queue, "new", {"replace-id": "c", **transaction})

    assert producer.request("COMMIT", transaction)["cancelled"] == "2"
    assert texts(drain(queue)) == ["a", "new"]


def test_pipelined_cancels_are_each_answered(producer, queue, drain):
    send_each(producer, queue, [(key, {"replace-id": key}) for key in numbers(40)])
    for key in range(20, 60):
        producer.post("SEND", {"destination": queue, "cancel-id": key, "receipt": key})

    assert [producer.reply()["cancelled"] for _ in range(40)] == ["1"] * 20 + ["0"] * 20
    assert texts(drain(queue)) == numbers(20)


def test_a_composite_is_cancelled_at_one_destination_or_at_all(producer, queue, topic):
    producer.send(f"{queue},{topic},{queue}.b", "", {**KEY, "x-delay": HOUR})

    assert cancel(producer, topic) == {"cancelled": "1"}
    assert cancel(producer, f"{queue},{topic},{queue}.b") == {"cancelled": "1"}
    assert [cancel(producer, each) for each in (queue, f"{queue}.b")] == [{"cancelled": "0"}] * 2


@stored
@pytest.mark.parametrize("kind", ["ready", "cron"])
def test_with_a_dedupe_id_a_resent_cancel_spares_a_newer_message(jobs, producer, kind):
    jobs, once = jobs(), {"dedupe-id": "first"}
    producer.send(jobs.destination, "old", {**KEY, **KINDS[kind]})
    assert cancel(producer, jobs.destination, **once) == {"cancelled": "1"}
    producer.send(jobs.destination, "new", {**KEY, **KINDS[kind]})

    assert cancel(producer, jobs.destination, **once) == {"cancelled": "0", "duplicate": "true"}
    assert cancel(producer, jobs.destination) == {"cancelled": "1"}


@pytest.mark.parametrize(
    ("destination", "headers", "complaint"),
    [
        ("/stream/a", {}, "takes no cancel-id"),
        ("/queue/raw.a", {}, "takes no cancel-id"),
        ("/queue/a", {"cancel-id": " "}, "cancel-id is empty"),
        ("/queue/a", KEY, "stores nothing"),
        ("/queue/a", {"x-delay": 5}, "stores nothing"),
        ("/queue/a*", {"broadcast": "true"}, "stores nothing"),
    ],
)
def test_a_cancel_that_makes_no_sense_says_why(producer, destination, headers, complaint):
    error = producer.refused("SEND", {"destination": destination, "cancel-id": "k", **headers})
    assert complaint in str(error)


def test_http_and_the_command_line_have_it(producer, consumer, nodes, api, queue):
    send_each(producer, queue, [(key, {"replace-id": key}) for key in ("held", "a", "b")])
    consumer.subscribe(queue, EACH, {"prefetch-count": 1})
    consumer.message()

    def by_http(key):
        return api.do("POST", "cancel", {"destination": queue, "key": key})

    def by_command(key):
        done = Api(nodes[1]).command("cancel", queue, key, "--port", str(nodes[1].port))
        return done.returncode, (done.stdout + done.stderr).decode()

    assert by_http("a") == {"cancelled": True, "held": False}
    assert by_http("held") == {"cancelled": False, "held": True}
    assert by_command("b") == (0, "cancelled\n")
    assert by_command("b") == (1, "Error: nothing is waiting with that key\n")


def test_nothing_is_left_in_redis(producer, queue, topic, name, traces):
    for destination in queue, topic:
        producer.send(destination, "", {**KEY, **KINDS["cron"]})
        cancel(producer, destination)
    eventually(lambda: not traces(name))


@pytest.mark.parametrize("kind", ["durable", "virtual"])
def test_topics_that_feed_one_queue_have_keys_of_their_own(connect, producer, name, kind):
    topic = f"/topic/{name}" if kind == "durable" else f"/topic/VirtualTopic.{name}"
    source, terms = f"{topic}.>", {"durable": "true", "auto-delete": "false", "id": name}
    if kind == "virtual":
        source, terms = f"/queue/Consumer.a.VirtualTopic.{name}.>", {"id": name}
    (first := connect()).subscribe(source, EACH, terms)
    first.disconnect()
    for event, body in ("shipped", "old"), ("billed", "billed"), ("lost", "lost"), ("shipped", "shipped"):
        producer.send(f"{topic}.{event}", body, KEY)

    assert [cancel(producer, f"{topic}.{event}")["cancelled"] for event in ("other", "lost")] == ["0", "1"]

    producer.send(f"{topic}.end", "end")
    (reader := connect()).subscribe(source, EACH, terms)
    assert texts(reader.until("end")) == ["shipped", "billed"]


def test_a_cancel_with_a_body_is_refused(producer, queue):
    assert "takes no body" in str(
        producer.refused("SEND", {"destination": queue, "cancel-id": "k"}, "a refund")
    )


def test_an_export_leaves_out_what_will_not_be_delivered_again(producer, consumer, api, queue):
    send_each(producer, queue, [(key, {"replace-id": key}) for key in ("cancelled", "replaced", "held")])
    consumer.subscribe(queue, EACH, {"prefetch-count": 3})
    consumer.messages(3)
    cancel(producer, queue, "cancelled")
    producer.send(queue, "newer", {"replace-id": "replaced"})

    lines = api.command("export", queue).stdout.splitlines()

    assert sorted(json.loads(line)["body"] for line in lines) == ["held", "newer"]


def test_an_import_replaces_nothing(api, queue, name, drain):
    """On another broker, replace-id may have been a header of the application's own."""
    soon, job = {"due": 2**42}, {"schedule": {"period": HOUR, "repeat": -1}, "due": 2**42}
    lines = [{"body": body, "headers": KEY} for body in "ab"] + [
        {"body": "later", "headers": KEY, **soon}
    ] * 2
    lines += [{"body": "job", "headers": {**KEY, "scheduledJobId": f"ID:{name}:{n}"}, **job} for n in (1, 2)]

    api.do("POST", at(queue, "/import"), "\n".join(map(json.dumps, lines)).encode())

    assert texts(drain(queue)) == ["a", "b"]
    waiting = [each["body"] for each in api.items("scheduled", search=name, kind="all")]
    assert sorted(waiting) == ["job", "job", "later", "later"]


def import_lines(api, queue, bodies, **fields):
    lines = [json.dumps({"body": body, "headers": KEY, **fields}) for body in bodies]
    api.do("POST", at(queue, "/import"), "\n".join(lines).encode())


@pytest.mark.parametrize("taken", [0, 1, 2])
def test_it_removes_every_message_with_the_key(api, producer, queue, name, taken):
    import_lines(api, queue, "abc")
    import_lines(api, queue, "de", due=2**42)
    producer.send(queue, "stays", {"replace-id": "order:2"})
    for body in "bc"[:taken]:  # These leave from behind the first.
        (listed,) = (each for each in api.items(at(queue, "/messages")) if each["body"] == body)
        api.do("POST", at(queue, "/remove"), {"id": listed["handle"]})

    assert cancel(producer, queue) == {"cancelled": "1"}

    assert (api.bodies(name), api.depths(name)) == (["stays"], (1, 0, 0))
    assert cancel(producer, queue) == {"cancelled": "0"}


def test_the_key_names_the_rest_when_one_has_gone_to_a_consumer(api, producer, subscriber, queue, name):
    import_lines(api, queue, "abc")
    consumer = subscriber(queue, EACH, {"prefetch-count": 1})
    assert consumer.message().text == "a"

    assert cancel(producer, queue) == {"cancelled": "1", "held": "true"}

    consumer.disconnect()
    eventually(lambda: api.depths(name) == (0, 0, 0))


def test_it_removes_copies_that_share_an_id(api, producer, queue, name):
    sources = [f"{queue}.{each}" for each in "abc"]
    producer.send(",".join(sources), "copy", KEY)
    for source in sources:
        api.do("POST", at(source, "/move"), {"to": queue})
    eventually(lambda: api.depths(name) == (3, 0, 0))

    assert cancel(producer, queue) == {"cancelled": "1"}

    assert api.depths(name) == (0, 0, 0)


def test_a_key_with_too_many_messages_is_not_cancelled_in_part(api, connect, queue, name):
    import_lines(api, queue, map(str, range(1200)))

    refusal = connect().refused("SEND", {"destination": queue, "cancel-id": "order:1"})
    assert "more than 500 messages" in refusal["message"]
    assert api.depths(name) == (1200, 0, 0)

    for value in "xyz":
        connect().send(queue, value, KEY)
        assert api.bodies(name, limit=1000)[-1] == value
    assert api.bodies(name) == ["z"]


def test_cancels_in_a_row_each_remove_all_that_have_their_key(api, producer, queue, name):
    lines = [json.dumps({"body": str(n), "headers": {"replace-id": str(n % 20)}}) for n in range(60)]
    api.do("POST", at(queue, "/import"), "\n".join(lines).encode())

    for key in range(1, 20):
        producer.post("SEND", {"destination": queue, "cancel-id": key, "receipt": key})

    answers = [producer.reply() for _ in range(19)]
    assert [(each["receipt-id"], each["cancelled"]) for each in answers] == [
        (str(n), "1") for n in range(1, 20)
    ]
    assert api.bodies(name) == ["0", "20", "40"]
