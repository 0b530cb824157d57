"""`hoofbeat migrate` from the real brokers, killed on the way."""

import functools
import json
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import pytest

from benchmarks.compare import Peer
from tests.peers.conftest import HAS_PEERS
from tests.support.calls import Api
from tests.support.migration import Migration
from tests.support.servers import eventually, is_listening
from tests.support.wire import DLQ, now_ms, texts

PERSISTENT = {"persistent": "true"}
HOUR = 3_600_000


@pytest.fixture(params=["activemq", "activemq6"])
def activemq(request, real):
    return real(request.param)


@pytest.fixture
def artemis(real):
    return real("artemis")


@pytest.fixture
def rabbitmq(real):
    return real("rabbitmq")


@pytest.fixture(scope="module")
def peer_with(tmp_path_factory, request):
    """peer_with(kind, **variables) is one more real broker, which is started with that environment."""

    @functools.cache
    def peer_with(kind, **variables):
        if not HAS_PEERS:
            pytest.skip("make test-peers starts the real brokers")
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            peer = Peer(tmp_path_factory.mktemp(kind), kind, synced=False).__enter__()
        request.addfinalizer(peer.__exit__)
        return peer

    return peer_with


@pytest.fixture(params=["activemq", "activemq6"])
def openwire(request, real, peer_with):
    """An ActiveMQ whose port takes JMS clients too."""
    if request.param == "activemq6":
        return real("activemq6")
    return peer_with("activemq", ACTIVEMQ_SCHEME="auto")


@pytest.fixture
def bare(peer_with):
    """An ActiveMQ as Debian installs it, without XStream and Jettison."""
    return peer_with("activemq", ACTIVEMQ_SCHEME="auto", NO_XSTREAM="1")


def send_by_jms(activemq, destination, kinds, delay=0):
    java = ["java", "-cp", "/usr/share/activemq/lib/*", Path(__file__).with_name("JmsProducer.java")]
    url = f"tcp://127.0.0.1:{activemq.port}?jms.userName=guest&jms.password=guest"
    subprocess.run([*java, url, destination, str(delay), *kinds], check=True)


def kinds_here(migration, queue):
    return [each["headers"]["kind"] for each in migration.messages(queue)]


def kinds_left(rig, activemq, queue):
    return [each["kind"] for each in rig.subscriber(activemq, queue, "client").gather(1)]


def fill(client, destination, bodies, headers=PERSISTENT):
    """In transactions, so that the peer does not sync for each."""
    for start in range(0, len(bodies), 1000):
        transaction = client.begin()
        for body in bodies[start : start + 1000]:
            client.post("SEND", {"destination": destination, **headers, **transaction}, body)
        client.commit(transaction)


def assert_empty(rig, peer, queue):
    rig.connect(peer).send(queue, "end")
    assert texts(rig.subscriber(peer, queue).until("end")) == []


def jobs_at(rig, activemq, destination):
    return texts(listed_at(rig, activemq, destination))


def listed_at(rig, activemq, destination, **span):
    client = rig.subscriber(activemq, "/temp-queue/jobs", headers={"transformation": "none"})
    request = {"AMQ_SCHEDULER_ACTION": "BROWSE", "reply-to": "/temp-queue/jobs", **span}
    client.send("/topic/ActiveMQ.Scheduler.Management", "", request)
    client.send("/temp-queue/jobs", "end")
    return [job for job in client.until("end") if job["original-destination"] == destination]


def test_activemq_100_000_messages(rig, activemq, queue):
    migration, bodies = Migration(rig, activemq), [f"m{n}" for n in range(100_000)]
    # Consumers that have left make a line of requeued messages, which ActiveMQ would put ours behind.
    earlier = rig.subscriber(
        activemq, queue, "client", {"activemq.prefetchSize": 5000, "activemq.dispatchAsync": "true"}
    )
    fill(rig.connect(activemq), queue, bodies)
    earlier.messages(5000)
    earlier.disconnect()
    assert f"{queue}: 100,000 messages" in migration.run(queue, "--dry-run")

    migration.kill_at('"m1200"', queue)
    migration.kill_at('"m2400"', queue, stored=False)
    migration.kill_at('"m60000"', queue)
    migration.run(queue, "--idle", "3")

    assert migration.bodies(queue) == bodies
    assert_empty(rig, activemq, queue)


def test_activemq_durable(rig, activemq, topic, name):
    migration, bodies = Migration(rig, activemq), [f"m{n}" for n in range(3000)]
    terms = {"activemq.subscriptionName": "audit", "selector": "kind = 'a'"}
    client = rig.connect(activemq, headers={"client-id": name})
    client.subscribe(topic, headers=terms)
    client.disconnect()
    fill(rig.connect(activemq), topic, bodies, {**PERSISTENT, "kind": "a"})
    bystander = rig.subscriber(migration.target, topic)
    arguments = topic, "--durable", "audit", "--client-id", name, "--selector", "kind = 'a'"

    migration.kill_at('"m700"', *arguments)
    migration.kill_at('"m2100"', *arguments)
    migration.run(*arguments, "--idle", "3")

    for broker, backlog in ((migration.target, bodies), (activemq, [])):
        rig.connect(broker).send(topic, "end", {**PERSISTENT, "kind": "a"})
        client = rig.connect(broker, headers={"client-id": name})
        client.subscribe(topic, headers=terms)
        assert texts(client.until("end")) == backlog
    assert bystander.until("end") == []


def test_activemq_dead_letters(rig, activemq, queue):
    migration, bodies = Migration(rig, activemq), [f"m{n}" for n in range(1200)]
    fill(rig.connect(activemq), queue, bodies)
    consumer = rig.subscriber(activemq, queue, "client-individual")
    for _ in bodies:
        consumer.nack(consumer.message())

    migration.kill_at('"m100"', DLQ)
    migration.kill_at('"m1100"', DLQ)
    migration.run(DLQ)
    migration.output("retry", "--yes")

    assert migration.bodies(queue) == bodies


def test_activemq_scheduled_jobs(rig, activemq, queue, topic):
    migration, producer, start = Migration(rig, activemq), rig.connect(activemq), now_ms()
    delayed = [f"later{n}" for n in range(20)]
    producer.send_all(queue, delayed, {"AMQ_SCHEDULED_DELAY": HOUR, "expires": start + 5 * HOUR})
    producer.send(queue, "skewed", {"AMQ_SCHEDULED_DELAY": 2 * HOUR, "timestamp": 1000})
    producer.send(topic, "repeating", {"AMQ_SCHEDULED_PERIOD": 3 * HOUR, "AMQ_SCHEDULED_REPEAT": 4})
    producer.send(topic, "cron", {"AMQ_SCHEDULED_CRON": "0 12 */2 * ?", "colour": "red"})
    producer.send(f"{queue}-other", "unasked", {"AMQ_SCHEDULED_DELAY": HOUR})
    end = now_ms()
    assert f"scheduled for {queue}: 21 messages" in migration.run(queue, topic, "--dry-run")

    migration.kill_at('"later7"', queue, topic)
    migration.kill_at('"cron"', queue, topic)
    migration.run(queue, topic)

    messages, jobs = migration.messages(queue), migration.jobs()
    assert [each["body"] for each in messages] == [*delayed, "skewed"]
    assert sorted(each["body"] for each in jobs) == ["cron", "repeating"]
    here = {each["body"]: each for each in messages + jobs}
    for body, wait in (("later0", HOUR), ("skewed", 2 * HOUR), ("repeating", 3 * HOUR)):
        assert start + wait <= here[body]["due"] <= end + wait + 1000
    assert int(here["later0"]["headers"]["expires"]) > start + 5.9 * HOUR
    due = datetime.fromtimestamp(here["cron"]["due"] / 1000, UTC)
    assert (due.day % 2, due.hour, due.minute, here["cron"]["headers"]["colour"]) == (0, 12, 0, "red")
    assert jobs_at(rig, activemq, queue) == jobs_at(rig, activemq, topic) == []
    assert jobs_at(rig, activemq, f"{queue}-other") == ["unasked"]


def test_activemq_job_that_fires_between_a_kill_and_the_next_run(rig, activemq, queue):
    migration = Migration(rig, activemq)
    rig.connect(activemq).send(queue, "once", {**PERSISTENT, "AMQ_SCHEDULED_DELAY": 6000})
    migration.kill_at('"once"', queue)
    watcher = rig.subscriber(activemq, queue, "client")
    watcher.message()
    watcher.disconnect()

    migration.run(queue)

    assert migration.bodies(queue) == ["once"]
    assert_empty(rig, activemq, queue)


def test_activemq_takes_back_delays_and_schedules(rig, activemq, queue, topic):
    migration, start = Migration(rig, activemq), now_ms()
    producer, reminders = rig.connect(migration.target), [f"reminder{n}" for n in range(99)]
    producer.send_all(queue, reminders, {"AMQ_SCHEDULED_DELAY": 72 * HOUR, "expires": start + HOUR})
    producer.send(queue, "now")
    producer.send(
        topic,
        "repeating",
        {"AMQ_SCHEDULED_DELAY": HOUR, "AMQ_SCHEDULED_PERIOD": HOUR, "AMQ_SCHEDULED_REPEAT": 4},
    )
    producer.send(
        topic,
        "for ever",
        {"AMQ_SCHEDULED_DELAY": HOUR, "AMQ_SCHEDULED_PERIOD": HOUR, "AMQ_SCHEDULED_REPEAT": -1},
    )
    producer.send(
        topic,
        "often",
        {"AMQ_SCHEDULED_PERIOD": HOUR, "AMQ_SCHEDULED_DELAY": HOUR, "AMQ_SCHEDULED_REPEAT": 5000},
    )
    producer.send(topic, "cron", {"AMQ_SCHEDULED_CRON": "0 12 */2 * *", "expires": start + HOUR})
    producer.send(topic, "days", {"AMQ_SCHEDULED_CRON": "0 12 13 * 5"})

    def scheduled():
        return {
            each["body"]: each for each in Api(migration.target).items("scheduled", kind="all", limit=200)
        }

    before = scheduled()
    migration.kill_before_a_cancel(queue, topic)
    report = migration.output(*migration.back(queue, topic), status=1)

    for reason in "follows neither rule", "no endless repeats", "repeat value is too large":
        assert reason in report
    assert sorted(scheduled()) == ["days", "for ever", "often"]
    assert sorted(jobs_at(rig, activemq, queue)) == sorted(reminders)
    rig.connect(activemq).send(queue, "end", PERSISTENT)
    consumer = rig.subscriber(activemq, queue)
    assert texts(consumer.until("end")) == ["now"]
    consumer.disconnect()

    dues = [before[each]["due"] for each in reminders]
    on_time = listed_at(
        rig, activemq, queue, ACTION_START_TIME=min(dues) - 1000, ACTION_END_TIME=max(dues) + 5000
    )
    assert sorted(texts(on_time)) == sorted(reminders)
    assert all(abs(int(each["expires"]) - int(each["timestamp"]) - HOUR) < 60_000 for each in on_time)

    migration.run(topic)  # Bringing these in again shows when ActiveMQ had them due.
    for body in "repeating", "cron":
        assert abs(scheduled()[body]["due"] - before[body]["due"]) < 5000
        assert scheduled()[body]["job"]["repeat"] == before[body]["job"]["repeat"]
        assert abs(scheduled()[body]["job"]["lifetime"] - before[body]["job"]["lifetime"]) < 60_000


def test_activemq_does_not_take_back_a_cron_job_of_another_zone(rig, activemq, topic):
    migration = Migration(rig, activemq, timezone="Pacific/Chatham")
    rig.connect(migration.target).send(topic, "zone", {"AMQ_SCHEDULED_CRON": "0 12 * * *"})

    assert "at another time in ActiveMQ" in migration.output(*migration.back(topic), status=1)

    assert ([each["body"] for each in migration.jobs()], jobs_at(rig, activemq, topic)) == (["zone"], [])


def test_activemq_job_that_repeats_quickly(rig, activemq, topic):
    migration = Migration(rig, activemq)
    rig.connect(activemq).send(topic, "tick", {"AMQ_SCHEDULED_PERIOD": 200, "AMQ_SCHEDULED_REPEAT": 1000})
    migration.run(topic)
    assert texts(rig.subscriber(migration.target, topic).messages(3)) == ["tick"] * 3
    assert jobs_at(rig, activemq, topic) == []


def test_activemq_cron_jobs_that_would_fire_at_other_times_stay(rig, activemq, topic):
    migration, producer = Migration(rig, activemq, timezone="Pacific/Chatham"), rig.connect(activemq)
    producer.send(topic, "zone", {"AMQ_SCHEDULED_CRON": "0 12 * * *"})
    producer.send(topic, "days", {"AMQ_SCHEDULED_CRON": "0 12 13 * 5"})

    report = migration.run(topic, status=1)

    assert "Set `timezone`" in report
    assert "follows neither rule" in report
    assert migration.jobs() == []
    assert sorted(jobs_at(rig, activemq, topic)) == ["days", "zone"]


def test_activemq_without_xstream(rig, bare, queue):
    migration = Migration(rig, bare)
    rig.connect(bare).send(queue, "later", {"AMQ_SCHEDULED_DELAY": HOUR, "kind": "later"})
    rig.connect(bare).send(queue, "", {"kind": "signal"})
    send_by_jms(bare, queue, ["map", "last"])

    assert "does not show its consumers" in migration.run(queue, "--dry-run")
    assert "XStream" in migration.run(queue, "--take-empty", status=1)

    assert sorted(kinds_here(migration, queue)) == ["last", "later", "signal"]
    assert kinds_left(rig, bare, queue) == ["map"]


def test_activemq_messages_whose_bodies_do_not_come_stay(rig, openwire, queue):
    migration = Migration(rig, openwire)
    kinds = "first stream map unknown unknown object blob empty bytes unknown map last"
    send_by_jms(openwire, queue, kinds.split())
    assert "9 with no body in STOMP" in migration.decline(queue)

    report = migration.run(queue, status=1)

    assert (report.count("came with no body"), report.count("could not convert")) == (3, 3)
    assert "another consumer" not in report
    assert kinds_here(migration, queue) == ["first", "map", "object", "bytes", "map", "last"]
    assert ["hay" in body for body in migration.bodies(queue)] == [False, True, True, False, True, False]
    assert kinds_left(rig, openwire, queue) == ["stream", "unknown", "unknown", "blob", "empty", "unknown"]


def test_activemq_many_maps_among_many_objects_of_an_unknown_class(rig, openwire, queue):
    migration = Migration(rig, openwire)
    send_by_jms(openwire, queue, ["unknown"] * 300 + ["map"] * 1200 + ["unknown", "last"])

    migration.kill_at("jms-map-json", queue)
    migration.run(queue, "--take-empty", status=1)

    assert kinds_here(migration, queue) == ["map"] * 1200 + ["last"]
    assert kinds_left(rig, openwire, queue) == ["unknown"] * 301


def test_activemq_jobs_whose_bodies_do_not_come_stay(rig, openwire, queue):
    migration = Migration(rig, openwire)
    send_by_jms(openwire, queue, ["first", "unknown", "stream", "map", "last"], delay=HOUR)
    rig.connect(openwire).send(queue, "", {"AMQ_SCHEDULED_DELAY": HOUR, "kind": "signal"})

    report = migration.run(queue, status=1)

    assert (report.count("came with no body"), report.count("could not convert")) == (1, 1)
    here = {each["headers"]["kind"]: each for each in migration.messages(queue)}
    assert sorted(here) == ["first", "last", "map", "signal"]
    assert "hay" in here["map"]["body"]
    assert "transformation" not in here["first"]["headers"]
    assert jobs_at(rig, openwire, queue) == ["", ""]


@pytest.mark.parametrize(("odd", "moved", "left"), [("stream", ["map"], []), ("unknown", [], ["map"])])
def test_activemq_durable_with_a_body_that_does_not_come(rig, openwire, topic, name, odd, moved, left):
    migration, terms = Migration(rig, openwire), {"activemq.subscriptionName": "audit"}

    def subscriber(broker):
        client = rig.connect(broker, headers={"client-id": name})
        client.subscribe(topic, "client", terms)
        return client

    subscriber(openwire).disconnect()
    send_by_jms(openwire, topic, ["first", odd, "map", "last"])

    migration.run(topic, "--durable", "audit", "--client-id", name, "--selector", "", status=1)

    assert [each["kind"] for each in subscriber(migration.target).gather(1)] == ["first", *moved, "last"]
    assert [each["kind"] for each in subscriber(openwire).gather(1)] == [odd, *left]


def test_activemq_queues_with_consumers_and_excluded_ones_stay_with_their_jobs(rig, activemq, name):
    migration, producer = Migration(rig, activemq), rig.connect(activemq)
    worker, nothing = rig.connect(activemq, headers={"client-id": name}), {"selector": "urgent = 'yes'"}
    worker.subscribe(f"/queue/{name}.x,/queue/{name}.busy", "client", nothing)
    for each in ("busy", "idle", "unwanted"):
        producer.send(f"/queue/{name}.{each}", "now")
        producer.send(f"/queue/{name}.{each}", "later", {"AMQ_SCHEDULED_DELAY": HOUR})
    rig.subscriber(activemq, f"/queue/{name}.idle", headers={"browser": "true"})
    arguments = f"{name}.*", "--exclude", f"{name}.unwanted"

    report = migration.run(*arguments, status=1)

    assert f"/queue/{name}.busy stays at the source: it has a live consumer ({name})" in report
    assert "moved 2 messages" in report
    assert migration.bodies(f"{name}.idle") == ["now", "later"]
    assert "moved 2 messages" in migration.run(*arguments, "--compete")
    assert jobs_at(rig, activemq, f"/queue/{name}.unwanted") == ["later"]


def test_activemq_groups_from_another_header(rig, activemq, queue):
    migration, producer = Migration(rig, activemq), rig.connect(activemq)
    producer.send(queue, "1", {"JMSXGroupID": "a", "account": "a"})
    producer.send(queue, "2", {"JMSXGroupID": "b"})
    producer.send(queue, "3", {"JMSXGroupID": "c", "account": "c", "AMQ_SCHEDULED_DELAY": HOUR})

    assert "2 with a JMSXGroupID" in migration.decline(queue)
    assert "1 with a JMSXGroupID" in migration.decline(queue, "--group-from", "account")
    migration.run(queue, "--group-from", "account")

    assert [each["headers"].get("JMSXGroupID") for each in migration.messages(queue)] == ["a", None, "c"]


def test_activemq_wildcards_groups_and_maps(rig, activemq, name):
    migration, producer = Migration(rig, activemq), rig.connect(activemq)
    producer.send(f"/queue/{name}.a", "grouped", {"JMSXGroupID": "g", "type": "t", "note": "a:b"})
    a_map = "<map><entry><string>hay</string><string>dry</string></entry></map>"
    producer.send(f"/queue/{name}.b", a_map, {"transformation": "jms-map-xml"})
    producer.send(f"/queue/{name}.b", "")

    producer.send(f"/queue/{name}.c.*", "sent to a wildcard")
    assert "its name is a wildcard" in (listing := migration.run(f"{name}.>", "--dry-run"))
    assert f"/queue/{name}.a: 1 message\n  1 with a JMSXGroupID" in listing
    assert "moved 3 messages" in migration.run(f"{name}.>", status=1)

    (grouped,), (mapped, empty) = (migration.messages(f"{name}.{each}") for each in "ab")
    assert {"type": "t", "note": "a:b"}.items() <= grouped["headers"].items()
    assert json.loads(mapped["body"])["map"]["entry"] == {"string": ["hay", "dry"]}
    assert (empty["body"], empty["headers"].get("transformation")) == ("", None)


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_rabbitmq_queue_of_messages_that_are_nearly_all_alike(rig, rabbitmq, queue, kind):
    migration, producer = Migration(rig, rabbitmq), rig.connect(rabbitmq)
    bodies = [f"m{n}" if n % 2500 == 0 else "alike" for n in range(10_001)]
    producer.send_all(queue, bodies, {**PERSISTENT, "x-queue-type": kind})

    migration.kill_at('"m2500"', queue)
    migration.kill_at('"alike"', queue)
    migration.kill_at('"m5000"', queue, stored=False)
    # These two kills come just before and just after the source takes a batch's ACKs.
    proxy = rig.proxy(rabbitmq)
    migration.source_url = f"stomp://guest:guest@127.0.0.1:{proxy.port}"
    for catch in (proxy.catch_request, proxy.catch_reply):
        proxy.catch_request(b"COMMIT").release()
        migration.kill_in(catch(b"COMMIT"), queue)
    migration.run(queue, "--idle", "3")

    assert migration.bodies(queue) == bodies
    assert_empty(rig, rabbitmq, queue.replace("/queue/", "/amq/queue/"))


def test_rabbitmq_takes_back_a_queue_with_arguments_but_no_delay(rig, rabbitmq, queue):
    migration, bodies = Migration(rig, rabbitmq), [f"m{n}" for n in range(1200)]
    consumer = rig.subscriber(
        rabbitmq, queue, headers={"x-queue-type": "quorum", "prefetch-count": 100}, ack="client"
    )
    consumer.disconnect()
    rig.connect(migration.target).send_all(queue, bodies)
    rig.connect(migration.target).send(queue, "later", {"AMQ_SCHEDULED_DELAY": HOUR})

    assert "takes no delays" in migration.output(*migration.back(queue), status=1)

    assert migration.bodies(queue) == ["later"]
    migration.run(queue)
    assert migration.bodies(queue) == [*bodies, "later"]


def test_rabbitmq_dead_letters(rig, rabbitmq, name):
    migration, producer = Migration(rig, rabbitmq), rig.connect(rabbitmq)
    producer.send(f"/queue/{name}.dead", "made the queue", {"expires": "soon"})
    declared = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": f"{name}.dead"}
    consumer = rig.subscriber(rabbitmq, f"/queue/{name}", "client-individual", declared)
    producer.send(f"/amq/queue/{name}", "bad")
    consumer.nack(consumer.message(), {"requeue": "false"})

    assert "cannot show its messages" in migration.run(f"{name}.dead", "--dry-run")
    assert "cannot list its queues" in migration.run(f"{name}.*", status=2)
    assert "no queue" in migration.run(f"{name}.misspelt", status=1)
    migration.run(f"{name}.dead")
    migration.output("retry", f"{name}.dead", "--yes")

    assert migration.bodies(name) == ["bad"]
    assert migration.bodies(f"{name}.dead") == ["made the queue"]


def test_rabbitmq_durable_subscription(rig, rabbitmq, topic, name):
    migration = Migration(rig, rabbitmq, dialect="rabbitmq")
    terms = {"durable": "true", "auto-delete": "false", "x-queue-name": name}
    for broker in (rabbitmq, migration.target):
        rig.subscriber(broker, topic, headers=terms).disconnect()
    rig.connect(rabbitmq).send(topic, "kept")
    (durable,) = json.loads(migration.output("durables", "--json"))

    migration.run(name, "--to", durable["queue"]["address"])

    message = rig.subscriber(migration.target, topic, headers=terms).message()
    assert (message.text, message["destination"]) == ("kept", topic)


def test_rabbitmq_queue_is_moved_by_one_run_at_a_time(rig, rabbitmq, queue):
    migration = Migration(rig, rabbitmq)
    rig.connect(rabbitmq).send(queue, "first")
    migration.start(queue, "--follow")
    rig.subscriber(migration.target, queue).message()
    assert "another `hoofbeat migrate` is at work" in migration.run(queue, status=1)


def test_rabbitmq_that_hides_its_name(rig, peer_with, queue):
    hidden = peer_with(
        "rabbitmq", RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS="-rabbitmq_stomp hide_server_info true"
    )
    migration, bodies = Migration(rig, hidden), [f"m{n}" for n in range(1000)]
    rig.connect(hidden).send_all(queue, bodies)

    assert "--source-is" in migration.run(queue, "--dry-run", status=1)
    for wrong in ("hoofbeat", "activemq"):
        assert "cannot browse" in migration.run(queue, "--dry-run", "--source-is", wrong, status=1)
    assert "text or whole numbers" in migration.decline(queue, "--source-is", "rabbitmq")
    migration.run(queue, "--source-is", "rabbitmq")

    assert migration.bodies(queue) == bodies


def test_artemis_queue_of_messages_that_are_nearly_all_alike(rig, artemis, queue):
    migration = Migration(rig, artemis, dialect="artemis")
    bodies = [f"m{n}" if n % 2500 == 0 else "alike" for n in range(10_001)]
    fill(rig.connect(artemis), queue, bodies)

    migration.kill_at('"m2500"', queue)
    migration.kill_at('"alike"', queue)
    migration.kill_at('"m5000"', queue, stored=False)
    migration.kill_at('"m7500"', queue)
    artemis.kill()
    artemis.start()
    migration.run(queue, "--idle", "3")

    assert migration.bodies(queue) == bodies
    assert_empty(rig, artemis, queue)


def test_artemis_queue_is_moved_by_one_run_at_a_time(rig, artemis, queue):
    migration = Migration(rig, artemis)
    rig.connect(artemis).send(queue, "first")
    migration.start(queue, "--follow")
    rig.subscriber(migration.target, queue).message()
    assert "another `hoofbeat migrate` is at work" in migration.run(queue, status=1)


def test_artemis_takes_back_delays_but_no_repeats(rig, artemis, queue):
    migration = Migration(rig, artemis, dialect="artemis")
    producer, due = rig.connect(migration.target), now_ms() + 20_000
    producer.send(queue, "now")
    producer.send(queue, "later", {"AMQ_SCHEDULED_TIME": due})
    producer.send(queue, "cron", {"AMQ_SCHEDULED_CRON": "0 12 1 1 *"})

    migration.kill_before_a_cancel(queue)
    assert "has no repeats" in migration.output(*migration.back(queue), status=1)

    consumer = rig.subscriber(artemis, queue)
    assert migration.bodies(queue) == []
    assert [consumer.message(60).text for _ in range(2)] == ["now", "later"]
    assert now_ms() >= due
    consumer.expect_silence()


def test_artemis_headers_and_bodies(rig, artemis, name):
    migration, producer = Migration(rig, artemis, dialect="artemis"), rig.connect(artemis)
    kept = {"priority": "7", "correlation-id": "c", "type": "t", "own": "a:b", **PERSISTENT}
    kept |= {"_AMQ_GROUP_ID": "g", "expires": str(now_ms() + HOUR), "reply-to": "replies"}
    bodies = [b"text", "é".encode() * 200_000, b"\xff\0" * 200_000]
    for body in *bodies, b"":
        length = {"content-length": len(body)} if b"\0" in body else {}
        producer.send(name, body, {**kept, **length, "destination-type": "ANYCAST"})

    assert "came with no body" in migration.run(name, status=1)
    migration.run(name, "--take-empty")

    messages = rig.subscriber(migration.target, name).messages(4)
    assert [each.body for each in messages] == [*bodies, b""]
    for each in messages:
        assert each.headers.items() >= {**kept, "JMSXGroupID": "g"}.items()
        assert each["original-message-id"].isdecimal()
        assert not {"receipt", "destination-type", "_AMQ_LARGE_SIZE"} & each.headers.keys()


@pytest.mark.parametrize(
    ("prefix", "routing"), [("", "MULTICAST"), ("/topic/", "MULTICAST"), ("/queue/", "ANYCAST")]
)
def test_artemis_queue_of_an_address(rig, artemis, name, prefix, routing):
    migration = Migration(rig, artemis, dialect="artemis")
    queue, terms = f"{prefix}{name}::{name}.billing", {"subscription-type": routing}
    rig.subscriber(artemis, queue, headers=terms).disconnect()
    rig.connect(artemis).send_all(queue if routing == "ANYCAST" else prefix + name, "ab", PERSISTENT)

    migration.run(queue)

    assert texts(rig.subscriber(migration.target, queue, headers=terms).messages(2)) == ["a", "b"]


def test_artemis_durable(rig, artemis, topic, name):
    migration, bodies = Migration(rig, artemis, dialect="artemis"), [f"m{n}" for n in range(3000)]
    selector = "hyphenated_props:the-kind = 'a'"
    terms, headers = {"durable-subscription-name": "audit", "selector": selector}, {"the-kind": "a"}
    client = rig.connect(artemis, headers={"client-id": name})
    client.subscribe(topic, headers=terms)
    client.disconnect()
    fill(rig.connect(artemis), topic, bodies, {**PERSISTENT, **headers})
    arguments = topic, "--durable", "audit", "--client-id", name, "--selector", selector

    migration.kill_at('"m700"', *arguments)
    migration.kill_at('"m2100"', *arguments)
    migration.run(*arguments, "--idle", "3")

    for broker, backlog in ((migration.target, bodies), (artemis, [])):
        rig.connect(broker).send(topic, "end", headers)
        client = rig.connect(broker, headers={"client-id": name})
        client.subscribe(topic, headers=terms)
        assert texts(client.until("end")) == backlog


def test_artemis_dead_letters_and_scheduled_messages(rig, artemis, queue):
    migration, producer = Migration(rig, artemis, dialect="artemis"), rig.connect(artemis)
    producer.send(queue, "poison", PERSISTENT)
    for _ in range(10):  # This is Artemis's max-delivery-attempts.
        worker = rig.subscriber(artemis, queue, "client-individual")
        worker.message()
        worker.disconnect()

    migration.run("DLQ")
    migration.output("retry", "DLQ", "--yes")
    producer.send(queue, "later", {"AMQ_SCHEDULED_DELAY": 2000})
    migration.start(queue, "--follow")

    assert texts(rig.subscriber(migration.target, queue).messages(2)) == ["poison", "later"]


def test_artemis_messages_whose_bodies_do_not_come_stay(rig, artemis, queue):
    artemis.kill()
    settings = artemis.folder / "data/etc/broker.xml"
    settings.write_text(settings.read_text().replace("protocols=STOMP;", "protocols=STOMP,OPENWIRE;"))
    artemis.launch([artemis.folder / "data/bin/artemis", "run"])
    eventually(lambda: is_listening(artemis.port), timeout=120)
    migration = Migration(rig, artemis)
    send_by_jms(artemis, queue, ["first", "map", "wide", "object", "binary", "last"])
    send_by_jms(artemis, f"{queue}.maps", ["wide"])

    report = migration.run(queue, status=1)
    migration.run(f"{queue}.maps", "--take-empty", status=1)

    assert (report.count("came with no body"), report.count("is a JMS map")) == (2, 1)
    assert kinds_here(migration, queue) == ["first", "binary", "last"]
    assert kinds_left(rig, artemis, queue) == ["map", "wide", "object"]
    assert kinds_left(rig, artemis, f"{queue}.maps") == ["wide"]
