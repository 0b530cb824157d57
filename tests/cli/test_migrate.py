"""`hoofbeat migrate`, with a second Hoofbeat as the source. tests/peers has the real ones."""

import re
import signal

import pytest
from argon2 import PasswordHasher

from broker.bridge.lines import Rules, line_of
from broker.bridge.source import Product
from broker.cli.migrate.jobs import standard_cron
from broker.cli.migrate.schedules import activemq_cron
from broker.model.stomp_url import StompUrl
from frames import Frame
from tests.support.calls import Api, at
from tests.support.identity import Identity
from tests.support.migration import Migration, Recorder
from tests.support.servers import eventually, free_port
from tests.support.wire import DLQ, texts

HASHER = PasswordHasher(time_cost=1, memory_cost=64, parallelism=1)
EVERY_HOUR = {"AMQ_SCHEDULED_PERIOD": 3_600_000, "AMQ_SCHEDULED_REPEAT": 2}


@pytest.fixture
def source(rig):
    return rig.broker()


@pytest.fixture
def migration(rig, source):
    return Migration(rig, source)


def left_in(rig, source, queue):
    browser = rig.subscriber(source, queue, headers={"browser": "true"})
    return texts(iter(lambda: (frame := browser.message()).get("browser") != "end" and frame, False))


def test_bodies_and_headers_come_across_and_leave_the_source(rig, source, migration, queue):
    producer = rig.connect(source)
    headers = {"note": "a:b\nc é", "priority": "7", "expires": "4102444800000", "JMSXGroupID": "g"}
    producer.send(queue, "text", headers)
    producer.send(queue, b"\0\xff", {"content-length": 2, "persistent": "true"})
    before = rig.subscriber(source, queue, headers={"browser": "true"}).messages(2)

    assert f"{queue}: 2 messages\nmoved 2 messages" in migration.run(queue)

    after = rig.subscriber(migration.target, queue).messages(2)
    for old, new in zip(before, after, strict=True):
        assert (new.body, new.headers) == (old.body, {**old.headers, "subscription": new["subscription"]})
    assert left_in(rig, source, queue) == []


@pytest.mark.parametrize("server_name", ["Hoofbeat", "ActiveMQ/5"], ids=["keys in a note", "keys from ids"])
def test_kills_lose_double_and_reorder_nothing(rig, queue, server_name):
    source = rig.broker(server_name=server_name)
    migration, arguments = Migration(rig, source), (queue, "--no-scheduled")
    bodies = [f"m{n}" if n % 400 == 0 else "alike" for n in range(1201)]
    rig.connect(source).send_all(queue, bodies, {"timestamp": 1})

    migration.kill_at('"m400"', *arguments)
    migration.kill_at('"m1200"', *arguments)
    migration.run(*arguments)

    assert migration.bodies(queue) == bodies
    assert left_in(rig, source, queue) == []


def test_two_sources_may_give_their_messages_the_same_id(rig, queue):
    """Each node of an Artemis cluster counts its own."""
    sources = [rig.broker(server_name="ActiveMQ-Artemis/2", http_port=free_port()) for _ in "ab"]
    migration = Migration(rig, sources[0])
    for source, body in zip(sources, "ab", strict=True):
        Api(source).do("POST", at(queue, "/import"), {"id": "1" * 26, "body": body})
        migration.source_url = f"stomp://127.0.0.1:{source.port}"
        migration.run(queue)

    assert migration.bodies(queue) == ["a", "b"]


@pytest.mark.parametrize("name", ["/queues/orders", "/stream/orders", "/exchange/amq.direct/orders"])
def test_a_name_with_another_prefix_is_not_taken_for_an_empty_queue(migration, name):
    assert "put /queue/ before it" in migration.run(name, status=2)


def test_a_dry_run_counts_by_wildcard_and_a_move_takes_just_those(rig, source, migration):
    producer = rig.connect(source)
    producer.send_all("/queue/orders.eu", ["1", "2"], {"reply-to": "/temp-queue/r"})
    producer.send("/queue/orders.us.west", "3")
    producer.send("/queue/other", "4")

    listing = migration.run("orders.>", "none.*", "--dry-run")
    assert "/queue/orders.eu: 2 messages\n  2 with a temporary reply-to" in listing
    assert "/queue/orders.us.west: 1 message\n" in listing
    assert "No queue fits none.*" in listing
    assert "orders" not in migration.output("queues")

    assert "moved 3 messages" in migration.run("orders.>")
    assert migration.bodies("orders.eu") == ["1", "2"]
    assert left_in(rig, source, "/queue/other") == ["4"]


def test_follow_takes_new_messages_and_new_queues_until_it_is_interrupted(rig, source, migration):
    producer, consumer = rig.connect(source), rig.subscriber(migration.target, "/queue/live.*")
    producer.send("/queue/live.a", "1")
    process = migration.start("live.*", "--follow")
    assert consumer.message().text == "1"
    for name, body in (("a", "2"), ("b", "3")):
        producer.send(f"/queue/live.{name}", body)
        assert consumer.message().text == body

    process.send_signal(signal.SIGINT)
    assert "moved 3 messages" in process.communicate(timeout=30)[0]
    assert process.returncode == 0


def test_a_durable_backlog_goes_to_that_subscription_alone(rig, source, migration, topic):
    terms = {"activemq.subscriptionName": "audit", "selector": "n > 0"}
    for broker, client_id in ((source, "app"), (migration.target, "other")):
        client = rig.connect(broker, headers={"client-id": client_id})
        client.subscribe(topic, headers=terms)
        client.disconnect()
    rig.connect(source).send_all(topic, ["1", "2"], {"n": 1})
    arguments = topic, "--durable", "audit", "--client-id", "app"

    assert "give --selector too" in migration.run(*arguments, status=2)
    assert "another topic, selector" in migration.run(*arguments, "--selector", "n>0", status=1)
    migration.output("delete", "/durable/client/app/audit", "--yes")  # That run has made it here.
    said = migration.run(*arguments, "--selector", "n > 0")
    assert "moved 2 messages" in said
    assert "has yet to retry stays" in said
    assert "ActiveMQ" not in said
    assert "--into" not in said

    rig.connect(migration.target).send(topic, "new", {"n": 1})
    for client_id, backlog in (("app", ["1", "2"]), ("other", [])):
        client = rig.connect(migration.target, headers={"client-id": client_id})
        client.subscribe(topic, headers=terms)
        assert texts(client.until("new")) == backlog


def test_a_virtual_topics_queue_goes_on_collecting(rig, source, migration):
    queue, topic = "/queue/Consumer.A.VirtualTopic.t", "/topic/VirtualTopic.t"
    rig.subscriber(source, queue).disconnect()
    rig.connect(source).send(topic, "old")
    migration.run(">")
    rig.connect(migration.target).send(topic, "new")
    assert migration.bodies(queue) == ["old", "new"]


def test_dead_letters_can_be_retried(rig, source, migration, queue):
    consumer, (message,) = rig.holder(source, queue, ["bad"])
    consumer.nack(message, {"requeue": "false"})
    migration.run(DLQ)
    migration.output("retry", "--yes")
    assert migration.bodies(queue) == ["bad"]


def test_a_message_that_is_refused_stays_at_the_source_with_those_behind_it(rig, source, queue):
    migration = Migration(rig, source, max_body_size=100)
    rig.connect(source).send_all(queue, ["small", "x" * 101, "last"])
    assert "stays at the source: its body is over max_body_size" in migration.run(queue, status=1)
    assert migration.bodies(queue) == ["small"]
    assert left_in(rig, source, queue) == ["x" * 101, "last"]


def test_messages_that_another_consumer_holds_are_reported(rig, source, migration, queue):
    rig.holder(source, queue, ["held"])
    assert "another consumer holds messages" in migration.run(queue, "--compete", status=1)


def test_a_source_that_does_not_say_what_it_is_has_to_be_named(rig, queue):
    source = rig.broker(server_name="Postbox/1")
    migration = Migration(rig, source)
    rig.connect(source).send(queue, "kept")

    for arguments in ((), ("--dry-run",)):
        refusal = migration.run(queue, *arguments, status=1)
        assert "Postbox/1" in refusal
        assert "--source-is" in refusal
    assert left_in(rig, source, queue) == ["kept"]

    migration.run(queue, "--source-is", "hoofbeat")
    assert migration.bodies(queue) == ["kept"]


def test_a_source_cannot_be_named_as_something_that_it_says_it_is_not(migration, queue):
    assert "says that it is Hoofbeat" in migration.run(queue, "--source-is", "rabbitmq", status=1)


@pytest.mark.parametrize(
    ("server_name", "name"), [("Hoofbeat", "q.*"), ("ActiveMQ/5", "q.*"), ("RabbitMQ/4", "q.a")]
)
def test_no_subscription_is_in_auto_mode(rig, server_name, name):
    source = rig.broker(server_name=server_name)
    migration, proxy = Migration(rig, source), rig.enter_context(Recorder(source.port))
    migration.source_url = f"stomp://127.0.0.1:{proxy.port}"
    rig.connect(source).send("/queue/q.a", "1")

    migration.run(name, "--no-scheduled", "--dry-run")
    migration.run(name, "--no-scheduled")

    subscriptions = re.findall(rb"(?<!UN)SUBSCRIBE\n.*?\n\n", b"".join(proxy.requests), re.DOTALL)
    assert subscriptions
    assert [each for each in subscriptions if b"\nack:client-individual\n" not in each] == []


@pytest.mark.parametrize("server_name", ["ActiveMQ/5", "ActiveMQ-Artemis/2"])
def test_a_message_whose_body_may_not_have_come_stays_and_the_rest_move(rig, queue, server_name):
    source = rig.broker(server_name=server_name)
    migration, producer = Migration(rig, source), rig.connect(source)
    producer.send_all(queue, ["first", "", "last"])
    producer.send(queue, b"", {"content-length": 0})
    hollow = rig.subscriber(source, queue, headers={"browser": "true"}).messages(2)[1]

    report = migration.run(queue, "--no-scheduled", status=1)

    assert (
        f"the message {hollow['message-id']} in {queue} stays at the source: it came with no body" in report
    )
    assert "another consumer" not in report
    assert migration.bodies(queue) == ["first", "last", ""]
    assert left_in(rig, source, queue) == [""]

    migration.run(queue, "--no-scheduled", "--take-empty")
    assert migration.bodies(queue) == ["first", "last", "", ""]


def test_a_message_that_the_source_fails_to_convert_stays_whatever_the_options(rig, queue):
    """ActiveMQ drops the connection when it does not have an object's class."""
    source = rig.broker(server_name="ActiveMQ/5")
    migration, proxy = Migration(rig, source), rig.proxy(source)
    migration.source_url = f"stomp://127.0.0.1:{proxy.port}"
    rig.connect(source).send_all(queue, ["first", "", "last"])
    proxy.catch_request(b"jms-json").cut()

    assert "could not convert" in migration.run(queue, "--no-scheduled", "--take-empty", status=1)

    assert migration.bodies(queue) == ["first", "last"]
    assert left_in(rig, source, queue) == [""]


def test_a_long_list_of_messages_that_stay_is_cut_short(rig, queue):
    source = rig.broker(server_name="ActiveMQ/5")
    migration = Migration(rig, source)
    rig.connect(source).send_all(queue, [""] * 1200 + ["last"])

    report = migration.run(queue, "--no-scheduled", status=1)

    assert "1,195 more stay at the source" in report
    assert migration.bodies(queue) == ["last"]


@pytest.mark.parametrize(
    ("server_name", "warnings"),
    [
        ("ActiveMQ/5", ["1 with a JMSXGroupID", "--group-from", "1 with a temporary reply-to"]),
        ("RabbitMQ/4", ["text or whole numbers", "does not show its consumers"]),
    ],
)
def test_what_cannot_come_across_is_said_before_the_question(rig, queue, server_name, warnings):
    source = rig.broker(server_name=server_name)
    rig.connect(source).send(queue, "kept", {"JMSXGroupID": "g", "reply-to": "/temp-queue/r"})

    said = Migration(rig, source).decline(queue, "--no-scheduled")

    assert [each for each in warnings if each not in said] == []
    assert left_in(rig, source, queue) == ["kept"]


def test_groups_can_be_taken_from_another_header(rig, source, migration, queue):
    producer = rig.connect(source)
    for headers in ({"account": "a"}, {"account": "a", "JMSXGroupID": "own"}, {"account": ""}, {}):
        producer.send(queue, "x", headers)

    assert "2 with no `account`, and so in no group" in migration.decline(queue, "--group-from", "account")
    migration.run(queue, "--group-from", "account")

    groups = [each["headers"].get("JMSXGroupID") for each in migration.messages(queue)]
    assert groups == ["a", "own", None, None]


def test_excluded_queues_stay(rig, source, migration):
    names = ["/queue/orders.eu", "/queue/orders.us", "/queue/orders.test.a", "/queue/named"]
    for name in names:
        rig.connect(source).send(name, "x")
    exclusions = [f"--exclude={each}" for each in ("orders.test.>", "/queue/orders.us", "named", "ordres.eu")]

    report = migration.run("orders.>", "named", *exclusions)

    assert "--exclude ordres.eu fits none of the queues" in report
    assert [left_in(rig, source, name) for name in names] == [[], ["x"], ["x"], ["x"]]
    for wrong in ("a,b", "/queues/a", ""):
        migration.run("orders.>", "--exclude", wrong, status=2)


@pytest.mark.parametrize("subscribed", ["/queue/jobs.busy", "/queue/*.busy", "/queue/x,/queue/jobs.busy"])
def test_a_queue_with_a_live_consumer_is_left_alone_unless_told(rig, source, migration, subscribed):
    producer, worker = rig.connect(source), rig.connect(source, headers={"client-id": "billing"})
    worker.subscribe(subscribed, "client-individual", {"selector": "urgent = 'yes'"})
    for name in ("busy", "idle"):
        producer.send(f"/queue/jobs.{name}", name)

    report = migration.run("jobs.*", status=1)

    assert "/queue/jobs.busy stays at the source: it has a live consumer (billing)" in report
    assert migration.bodies("jobs.idle") == ["idle"]
    assert left_in(rig, source, "/queue/jobs.busy") == ["busy"]

    assert "has a live consumer (billing)" in migration.run("jobs.*", "--compete")
    assert migration.bodies("jobs.busy") == ["busy"]


def test_a_consumer_that_leaves_while_it_is_being_listed_does_not_count(rig, source, migration, queue):
    worker, _ = rig.holder(source, queue, ["held"])
    proxy = rig.proxy(source)
    migration.source_url = f"stomp://127.0.0.1:{proxy.port}"
    trap = proxy.catch_request(b"Advisory.Connection")
    process = migration.start(queue, "--idle", "0.7")
    trap.wait()
    worker.disconnect()
    trap.release()

    assert "moved 1 message" in process.communicate(timeout=30)[0]


def test_follow_leaves_a_new_queue_to_its_consumer(rig, source, migration):
    producer, consumer = rig.connect(source), rig.subscriber(migration.target, "/queue/live.*")
    producer.send("/queue/live.a", "1")
    process = migration.start("live.*", "--follow")
    assert consumer.message().text == "1"

    rig.subscriber(source, "/queue/live.busy", headers={"selector": "urgent = 'yes'"})
    producer.send("/queue/live.busy", "theirs")
    producer.send("/queue/live.idle", "2")
    assert consumer.message().text == "2"

    process.send_signal(signal.SIGINT)
    assert "/queue/live.busy stays at the source" in process.communicate(timeout=30)[0]
    assert left_in(rig, source, "/queue/live.busy") == ["theirs"]


@pytest.mark.parametrize("dialect", ["activemq", "rabbitmq", "artemis"])
def test_delayed_messages_that_stay_at_another_hoofbeat_are_reported(rig, dialect):
    source = rig.broker(dialect=dialect)
    migration, producer = Migration(rig, source), rig.connect(source)
    producer.send("/queue/q.mixed", "now")
    for name in ("mixed", "mixed", "later"):
        producer.send(f"/queue/q.{name}", "later", {"AMQ_SCHEDULED_DELAY": 3_600_000})

    for report in (migration.decline("q.*"), migration.run("q.*", status=1)):
        assert "what is delayed in /queue/q.mixed stays at the source: 2 messages" in report
        assert "what is delayed in /queue/q.later stays at the source: 1 message" in report
    assert migration.bodies("q.mixed") == ["now"]


def test_follow_reports_only_what_is_still_delayed_when_it_ends(rig, source, migration, queue):
    producer, consumer = rig.connect(source), rig.subscriber(migration.target, queue)
    for body, delay in (("soon", 3000), ("later", 3_600_000)):
        producer.send(queue, body, {"AMQ_SCHEDULED_DELAY": delay})
    process = migration.start(queue, "--follow")
    assert consumer.message().text == "soon"

    process.send_signal(signal.SIGINT)
    assert f"what is delayed in {queue} stays at the source: 1 message" in process.communicate(timeout=30)[0]
    assert process.returncode == 1


def test_the_target_is_refused_as_its_own_source_under_any_address(rig, migration, queue):
    migration.source_url = f"stomp://127.0.0.1:{rig.proxy(migration.target).port}"
    assert "is the Hoofbeat that --url names" in migration.run(queue, status=1)


@pytest.mark.parametrize("server_name", ["Hoofbeat", "ActiveMQ/5"])
def test_a_move_back_takes_delays_and_schedules_once_despite_a_kill(rig, queue, topic, server_name):
    old = rig.broker(server_name=server_name, http_port=free_port())
    migration, hour = Migration(rig, old), 3_600_000
    producer = rig.connect(migration.target)
    producer.send_all(queue, "ab")
    producer.send(queue, "later", {"AMQ_SCHEDULED_DELAY": hour, "expiration": hour})
    producer.send(
        topic,
        "repeating",
        {"AMQ_SCHEDULED_DELAY": 2 * hour, "AMQ_SCHEDULED_PERIOD": hour, "AMQ_SCHEDULED_REPEAT": 4},
    )
    producer.send(topic, "cron", {"AMQ_SCHEDULED_CRON": "0 12 1 */6 *", "colour": "red", "expiration": hour})
    producer.send(f"{queue}.other", "unasked", {"AMQ_SCHEDULED_DELAY": hour})

    def scheduled(broker):
        return {each["body"]: each for each in Api(broker).items("scheduled", kind="all")}

    before = scheduled(migration.target)
    migration.kill_before_a_cancel(queue, topic)
    assert "moved 5 messages" in migration.output(*migration.back(queue, topic))

    assert len(Api(old).items("scheduled", kind="all")) == 3
    assert list(scheduled(migration.target)) == ["unasked"]
    assert (left_in(rig, migration.target, queue), left_in(rig, old, queue)) == ([], ["a", "b"])
    for body, there in scheduled(old).items():
        assert abs(there["due"] - before[body]["due"]) < 10_000
        for term in ("destinations", "period", "repeat"):
            assert there["job"][term] == before[body]["job"][term]
    lives = (int(each["later"]["headers"]["expires"]) for each in (before, scheduled(old)))
    assert abs(next(lives) - next(lives)) < 10_000
    assert scheduled(old)["cron"]["headers"]["colour"] == "red"
    assert abs(scheduled(old)["cron"]["job"]["lifetime"] - hour) < 10_000
    assert scheduled(old)["repeating"]["job"]["lifetime"] == 0


def test_a_move_back_needs_this_hoofbeat_as_its_source_and_another_as_its_target(migration, queue):
    ours, theirs = f"stomp://127.0.0.1:{migration.target.port}", migration.source_url
    for source, into, words in ((theirs, ours, "must be the Hoofbeat"), (ours, ours, "is the Hoofbeat")):
        assert words in migration.output("migrate", source, queue, "--into", into, "--yes", status=1)


def test_a_move_back_leaves_the_jobs_of_streams_and_exchanges_and_says_so(rig, source, migration, name):
    elsewhere = [f"/exchange/amq.direct/{name}", f"/stream/{name}"]
    for destination in *elsewhere, f"/topic/{name}":
        rig.connect(migration.target).send(destination, "later", {"x-delay": 3_600_000, **EVERY_HOUR})

    said = migration.output(*migration.back(">", "/topic/>"), status=1)

    assert "only those for queues and topics" in said
    assert "moved 1 message" in said
    assert sorted(each["job"]["destinations"][0] for each in migration.jobs()) == elsewhere


def test_nothing_moves_unconfirmed(rig, source, migration, queue):
    rig.connect(source).send(queue, "stays")
    assert "add --yes" in migration.output("migrate", migration.source_url, queue, status=1)
    assert left_in(rig, source, queue) == ["stays"]


def test_tls_and_a_password_that_is_never_shown(rig, tmp_path, queue):
    identity, port, secret = Identity(tmp_path / "tls"), free_port(), "s3cr@t/#:x"
    users = "".join(
        f'[[users]]\nname = "{name}"\npassword_hash = "{HASHER.hash(password)}"\nadmin = true\n'
        for name, password in (("guest", "guest"), ("mover", secret))
    )
    source = rig.broker(config=users, tls_port=port, tls_cert=identity.cert, tls_key=identity.key)
    migration, trust = Migration(rig, source), ("--source-ca", str(identity.root))
    rig.connect(source).send(queue, "sealed")

    migration.source_url = f"stomp+ssl://mover:{secret}@127.0.0.1:{port}"
    untrusted = migration.run(queue, status=1)
    assert "certificate" in untrusted
    swapped = migration.output("migrate", queue, migration.source_url, status=2)
    migration.source_url = f"stomp+ssl://mover:{secret}-wrong@127.0.0.1:{port}"
    refused = migration.run(queue, *trust, status=1)
    assert "the source says" in refused
    migration.source_url = f"amqp://mover:{secret}@127.0.0.1:{port}"
    assert "s3cr" not in untrusted + swapped + refused + migration.run(queue, status=2)

    migration.source_url = f"stomp+ssl://mover@127.0.0.1:{port}"
    migration.run(queue, *trust, MIGRATE_PASSCODE=secret)
    assert eventually(lambda: migration.bodies(queue)) == ["sealed"]


@pytest.mark.parametrize(
    ("url", "parts"),
    [
        ("old", ("old", 61613, "/", "", "")),
        ("stomp://me:p%40ss@[::1]:7/%2Fprod", ("::1", 7, "/prod", "me", "p@ss")),
        (" STOMP+SSL://me@corp:a@b/c#d@old/ ", ("old", 61614, "/", "me@corp", "a@b/c#d")),
    ],
)
def test_a_source_url_is_read_as_people_write_it(url, parts):
    address = StompUrl.parse(url)
    assert (address.host, address.port, address.vhost, address.login, address.passcode) == parts


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("0 12 * * ?", "0 12 * * *"),
        ("5-50/10 9-17 * * 1-5", "10,20,30,40,50 9-17 * * 1-5"),
        ("0 0 */10 */4 *", "0 0 10,20,30 4,8,12 *"),
        ("0 0 1-31 * 1", "0 0 * * 1"),
    ],
)
def test_activemq_cron_entries_are_rewritten(theirs, ours):
    assert standard_cron(theirs) == ours


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("5-30/10 9 * * ?", "5,15,25 9 * * *"), ("0 0 * */6 SUN", "0 0 * 1,7 0"), ("0 0 1-31 * 7", "0 0 * * *")],
)
def test_cron_entries_are_rewritten_for_activemq(ours, theirs):
    assert activemq_cron(ours) == theirs


@pytest.mark.parametrize("entry", ["0 12 13 * 5", "0 0 L * *", "0 0 * * 1#2", "0 0 29 2 *"])
def test_a_cron_entry_that_activemq_cannot_follow_is_refused(entry):
    with pytest.raises(ValueError, match="ActiveMQ"):
        activemq_cron(entry)


@pytest.mark.parametrize("entry", ["0 12 13 * 5", "0 12 * * 7", "0 0 29 2 *", "5/10 * * * *", "0 0 * * MON"])
def test_a_cron_entry_with_no_standard_twin_is_refused(entry):
    with pytest.raises(ValueError, match=r"ActiveMQ|cannot be read"):
        standard_cron(entry)


@pytest.mark.parametrize(
    ("queue_name", "routing", "origin"),
    [("sales", "1", "/queue/sales"), ("other", "1", "/queue/sales"), ("bills", "0", "/queue/sales::bills")],
)
def test_an_artemis_dead_letter_names_its_origin(queue_name, routing, origin):
    headers = {"_AMQ_ORIG_ADDRESS": "sales", "_AMQ_ORIG_QUEUE": queue_name, "_AMQ_ORIG_ROUTING_TYPE": routing}
    line = line_of(Frame("MESSAGE", {"message-id": "7", **headers}), Product.ARTEMIS, Rules())
    assert line["headers"]["original-destination"] == origin
