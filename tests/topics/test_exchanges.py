"""Exchanges where they meet other features. The cases that RabbitMQ shares are in tests/peers."""

import pytest

from broker.config import load_settings
from broker.model.errors import StartupError
from tests.support.calls import Api, at, segment
from tests.support.layouts import Layout, queue_tables, runs_on
from tests.support.servers import eventually, free_port
from tests.support.talk import EACH, numbers
from tests.support.users import as_user, reload, user_table
from tests.support.wire import texts

EXCHANGES = '[exchanges]\njobs = "direct"\nevents = "topic"\nall = "fanout"\n'
POLICIES = {
    "/queue/ruled.>": 'dead_letter_exchange = "events"; dead_letter_queue = "DLQ.<name>"',
    "/queue/small.>": "max_length = 1",
    "/exchange/jobs/small.>": "max_length = 1",
}
CONFIG = (
    user_table("guest", "guest", admin=True)
    + user_table(
        "ann",
        read=["/queue/ann.>", "/exchange/events/ann.>", "/exchange/all/one"],
        write=["/queue/ann.>", "/queue/drop.>", "/exchange/events/ann.>", "/exchange/jobs"],
    )
    + queue_tables(POLICIES)
    + EXCHANGES
)
LASTING, REJECT = {"durable": "true", "auto-delete": "false"}, {"requeue": "false"}

pytestmark = pytest.mark.cluster
layout = runs_on(Layout("exchanges", config=CONFIG, http=True, settings={"lease": "2s"}))


@pytest.fixture
def api(nodes):
    return Api(nodes[0], "guest", "guest")


@pytest.fixture
def bind(api):
    return lambda queue, source: api.do("PUT", at(queue, f"/bindings/{segment(source)}"))


@pytest.fixture
def exchange(api, name):
    """Stores a topic exchange, and returns its name."""
    api.do("PUT", f"exchanges/{name}", {"type": "topic"})
    return name


def listed(api, exchange):
    return next((each for each in api.items("exchanges") if each["name"] == exchange), None)


def reject(subscriber, queue, count=1):
    worker = subscriber(queue, EACH)
    for message in worker.messages(count):
        worker.nack(message, REJECT)
    worker.disconnect()


# Definitions and bindings


def test_an_operator_defines_binds_and_unbinds(api, connect, subscriber, name):
    def run(*words):
        return api.output(*words, HOOFBEAT_LOGIN="guest", HOOFBEAT_PASSCODE="guest")

    run("exchange", "set", name, "topic")
    run("exchange", "bind", name, f"/exchange/{name}/a.*")
    for key in "b.x", "a.x", "a.y":
        connect().send(f"/exchange/{name}/{key}", key)
    assert run("exchanges", name).split()[2:] == [f"/queue/{name}", "a.*"]
    assert [name, "topic", "stored", "1", "0"] in [line.split() for line in run("exchanges").splitlines()]

    run("exchange", "unbind", name, f"/exchange/{name}/a.*")
    connect().send(f"/exchange/{name}/a.z", "too late")

    assert api.depths(name) == (2, 0, 0)
    message = subscriber(f"/queue/{name}").message()
    assert (message["original-destination"], message["routing-key"]) == (f"/exchange/{name}/a.x", "a.x")


@pytest.mark.parametrize(
    ("request_line", "body", "status", "cause"),
    [
        ("PUT exchanges/jobs", {"type": "topic"}, 409, "config file"),
        ("DELETE exchanges/jobs", None, 409, "config file"),
        ("DELETE exchanges/none", None, 404, "no exchange"),
        ("PUT exchanges/amq.mine", {"type": "topic"}, 400, "built in"),
        ("PUT exchanges/a%2Fb", {"type": "topic"}, 400, "letters"),
        ("PUT exchanges/mine", {"type": "headers"}, 400, "fanout"),
        ("PUT queues/q/bindings/%2Fexchange%2Fnone%2Fa", None, 400, "no exchange"),
        ("PUT queues/q/bindings/%2Fqueue%2Fa", None, 400, "not an exchange"),
        ("PUT queues/q.*/bindings/%2Fexchange%2Fjobs", None, 400, "one queue"),
        ("DELETE queues/q/bindings/%2Fexchange%2Fjobs", None, 404, "not bound"),
    ],
)
def test_a_wrong_change_is_refused(api, request_line, body, status, cause):
    answer = api.ask(*request_line.split(), body)

    assert (answer.status, cause in answer.body.decode()) == (status, True), answer


@pytest.mark.parametrize(
    ("line", "advice"),
    [('a = "fanuot"', "'fanout'"), ('a.b = "topic"', "quotes"), ('"amq.a" = "topic"', "amq")],
)
def test_a_wrong_table_is_refused(tmp_path, line, advice):
    (file := tmp_path / "hoofbeat.toml").write_text(f"[exchanges]\n{line}\n")

    with pytest.raises(StartupError, match=advice):
        load_settings(file, {}, {})


def test_a_variable_defines_exchanges():
    settings = load_settings(None, {"HOOFBEAT_EXCHANGES": "a.b=topic, c=Fanout"}, {})

    assert settings.exchanges == {"a.b": "topic", "c": "fanout"}


def test_a_reload_adds_an_exchange(rig):
    node = rig.broker(config=EXCHANGES)

    assert reload(node, EXCHANGES + 'new = "fanout"\n')["need_a_restart"] == []

    reader = rig.subscriber(node, "/exchange/new")
    rig.connect(node).send("/exchange/new/k", "a")
    assert reader.message().text == "a"


def test_a_change_of_type_empties_nothing_and_widens_no_binding(api, producer, durable, exchange):
    durable(source := f"/exchange/{exchange}/a.*").disconnect()
    producer.send(f"/exchange/{exchange}/a.1", "before")

    api.do("PUT", f"exchanges/{exchange}", {"type": "fanout"})
    for key in "b", "a.2":
        producer.send(f"/exchange/{exchange}/{key}", key)
    reader = durable(source)
    producer.send(f"/exchange/{exchange}/c", "c")

    assert texts(reader.messages(3)) == ["before", "a.2", "c"]
    assert [each["takes_every_key"] for each in listed(api, exchange)["bindings"]] == [True]


def test_a_removed_exchange_refuses_senders_and_loses_nothing(api, connect, subscriber, queue, exchange):
    source, sender = f"/exchange/{exchange}/a", connect()
    subscriber(source, headers={"x-queue-name": f"kept.{exchange}", **LASTING}).disconnect()
    sender.send_all(source, "ab")
    sender.send(queue, "dead", {"x-dead-letter-exchange": exchange, "x-dead-letter-routing-key": "a"})

    api.do("DELETE", f"exchanges/{exchange}")
    reject(subscriber, queue)

    assert "no exchange" in sender.refused("SEND", {"destination": source})["message"]
    assert texts(subscriber(f"/amq/queue/kept.{exchange}").messages(3)) == ["a", "b", "dead"]
    assert listed(api, exchange)["source"] == "undefined"


def test_reading_by_name_leaves_the_selector_and_takes_no_other(connect, producer, subscriber, name):
    terms = {"x-queue-name": name, "selector": "n = 1", **LASTING}
    subscriber(source := f"/exchange/jobs/{name}", headers=terms).disconnect()
    reader = subscriber(own := f"/amq/queue/{name}")

    for n in "21":
        producer.send(source, n, {"n": n})

    assert reader.message().text == "1"
    assert "selector" in connect().refused("SUBSCRIBE", {"id": "s", "destination": own, **terms})["message"]
    assert "send to its topic" in connect().refused("SEND", {"destination": own})["message"]


def test_delays_keys_and_dedupe_ids_hold(bind, producer, subscriber, name, exchange):
    bind(name, f"/exchange/{exchange}/#")
    to = f"/exchange/{exchange}/a"

    for _ in "12":
        producer.send(to, "once", {"dedupe-id": "d"})
    producer.send(to, "waits", {"replace-id": "k"})
    producer.send(to, "waits long", {"replace-id": "l", "x-delay": 3_600_000})
    answers = [producer.request("SEND", {"destination": to, "cancel-id": key}) for key in "kl"]
    producer.send(to, "late", {"x-delay": 20})

    assert [each["cancelled"] for each in answers] == ["1", "1"]
    assert texts(subscriber(f"/queue/{name}").messages(2)) == ["once", "late"]


def test_a_policy_on_some_keys_caps_their_subscriptions(producer, subscriber, name):
    subscriber(
        source := f"/exchange/jobs/small.{name}", headers={"x-queue-name": name, **LASTING}
    ).disconnect()
    producer.send(source, "a")

    assert "max_length" in producer.refused("SEND", {"destination": source})["message"]


# Grants


def dead_to(exchange, key=""):
    return {"x-dead-letter-exchange": exchange, "x-dead-letter-routing-key": key}


@pytest.mark.parametrize(
    ("command", "destination", "headers", "refusal"),
    [
        ("SUBSCRIBE", "/exchange/events/ann.#", {}, None),
        ("SUBSCRIBE", "/exchange/events/*.a", {}, "read '/exchange/events/*.a'"),
        ("SUBSCRIBE", "/exchange/events/#.ann", {}, "read '/exchange/events/#.ann'"),
        ("SUBSCRIBE", "/exchange/all/one", {}, "read '/exchange/all/one'"),  # It would get every key.
        ("SUBSCRIBE", "/exchange/jobs/ann.a", {}, "read '/exchange/jobs/ann.a'"),
        ("SEND", "/exchange/jobs/any.key", {}, None),
        ("SEND", "/exchange/events/bob.a", {}, "write to '/exchange/events/bob.a'"),
        ("SEND", "/queue/ann.a", dead_to("events", "ann.dead"), None),
        ("SEND", "/queue/ann.b", dead_to("jobs"), None),
        ("SEND", "/queue/ann.c", dead_to("events", "bob.dead"), "write to '/exchange/events/bob.dead'"),
        ("SEND", "/queue/ann.c", dead_to("events"), "write to '/exchange/events'"),
        ("SEND", "/queue/ann.c", dead_to("amq.topic"), "write to '/topic/#'"),
        ("SEND", "/queue/drop.a", dead_to("jobs"), "read '/queue/drop.a'"),
    ],
)
def test_grants(connect, command, destination, headers, refusal):
    ann = connect(headers=as_user("ann"))

    answer = ann.request(command, {"id": "s", "destination": destination, **headers})

    assert answer.get("message") == (refusal and f"user 'ann' may not {refusal}")


def test_a_queue_is_no_way_round_the_grants_on_its_exchange(nodes, bind, connect, subscriber, name):
    def refusal(destination):
        return connect(headers=as_user("ann")).refused("SUBSCRIBE", {"id": "s", "destination": destination})

    bind(f"ann.bound.{name}", f"/exchange/events/bob.{name}")
    for owner in "ann", "bob":
        terms = {"x-queue-name": f"ann.{owner}.{name}", **LASTING}
        subscriber(f"/exchange/events/{owner}.{name}", headers=terms).disconnect()

    for queue in f"/queue/ann.bound.{name}", f"/amq/queue/ann.bob.{name}":
        assert f"may not read '/exchange/events/bob.{name}'" in refusal(queue)["message"]
    assert "another user" in refusal(f"/amq/queue/ann.ann.{name}")["message"]
    seen = Api(nodes[0], "ann", as_user("ann")["passcode"]).items("exchanges")
    assert [(each["name"], each["unrouted"]) for each in seen] == [("events", None)]
    assert all(binding["key"].startswith("ann.") for binding in seen[0]["bindings"])


# Dead letters


def test_a_letter_reaches_each_queue_whole_and_can_be_sent_back(
    api, bind, producer, subscriber, name, exchange
):
    bind(f"plain.{name}", source := f"/exchange/{exchange}/#")
    named = subscriber(source, EACH, {"x-queue-name": f"named.{name}", **LASTING})
    live, body = subscriber(source), "x" * 5_000_000
    terms = {"receipt-message-id": "true", **dead_to(exchange)}
    sent = producer.request("SEND", {"destination": f"/queue/{name}", **terms}, body)

    reject(subscriber, f"/queue/{name}")

    for reader in named, live, subscriber(f"/queue/plain.{name}"):
        letter = reader.message()
        assert (letter["message-id"], letter.text == body) == (sent["message-id"], True)
        assert (letter["original-destination"], "hoofbeat-route" in letter) == (f"/queue/{name}", False)
    named.disconnect()
    assert api.do("POST", at(f"/durable/shared/named.{name}", "/retry")) == {"count": 1}
    (revived,) = api.items(at(name, "/messages"), most_bytes=0)
    assert not {"destination", "original-destination"} & revived["headers"].keys()


def test_what_no_queue_takes_is_kept_and_counted(api, bind, producer, subscriber, name):
    queue, before = f"ruled.{name}", listed(api, "events")["unrouted"]
    producer.send(f"/queue/{queue}", "nobody's", {"expiration": 1})
    kept = subscriber(f"/queue/DLQ.{queue}")
    assert kept.message()["unrouted-from"] == f"/exchange/events/{queue}"

    bind(f"small.{name}", f"/exchange/events/{queue}")
    producer.send_all(f"/queue/{queue}", ["fits", "does not"])
    reject(subscriber, f"/queue/{queue}", 2)

    assert (kept.message().text, api.bodies(f"small.{name}")) == ("does not", ["fits"])
    eventually(lambda: listed(api, "events")["unrouted"] == before + 2)
    series = f'hoofbeat_unrouted_dead_letters_total{{exchange="events"}} {before + 2}.0'
    eventually(lambda: series in api.ask("GET", "/metrics").body.decode().splitlines())


def test_a_command_says_where_a_queue_that_rabbitmq_would_name_is(api, subscriber, name):
    login = {"HOOFBEAT_LOGIN": "guest", "HOOFBEAT_PASSCODE": "guest"}
    subscriber(f"/exchange/events/{name}", headers={"x-queue-name": name, **LASTING})
    refusal = api.command("browse", f"/amq/queue/{name}", **login).stderr.decode()
    assert f"'/queue/{name}'" in refusal
    assert f"'/durable/shared/{name}'" in refusal
    api.output("browse", f"/durable/shared/{name}", **login)


@pytest.mark.parametrize("back", ["by the exchange", "by a dead-letter queue"])
def test_a_circle_of_expiries_ends_in_the_dead_letter_queue(
    api, bind, producer, subscriber, name, exchange, back
):
    second = dead_to(exchange, "a") if back == "by the exchange" else dead_to("", f"a.{name}")
    for own, terms in ("a", dead_to(exchange, "b")), ("b", second):
        bind(f"{own}.{name}", f"/exchange/{exchange}/{own}")
        subscriber(f"/queue/{own}.{name}", headers={"x-message-ttl": 1, **terms}).disconnect()

    producer.send(f"/exchange/{exchange}/a", name, {"test": name})

    assert subscriber("/queue/ActiveMQ.DLQ", headers={"selector": f"test = '{name}'"}).message().text == name
    eventually(lambda: listed(api, exchange)["unrouted"] == 1)
    assert api.depths(f"a.{name}") == api.depths(f"b.{name}") == (0, 0, 0)


def test_a_circle_of_full_queues_ends_and_loses_nothing(api, bind, producer, subscriber, name, exchange):
    for own, other in "ab", "ba":
        bind(f"{own}.{name}", f"/exchange/{exchange}/{own}")
        subscriber(
            f"/queue/{own}.{name}", headers={"x-max-length": 1, **dead_to(exchange, other)}
        ).disconnect()

    producer.send_all(f"/exchange/{exchange}/a", numbers(6), {"test": name})

    spilt = subscriber("/queue/ActiveMQ.DLQ", headers={"selector": f"test = '{name}'"}).messages(4)
    assert sorted(texts(spilt) + api.bodies(f"a.{name}") + api.bodies(f"b.{name}")) == numbers(6)


def test_letters_keep_their_order(bind, producer, subscriber, queue, name, exchange):
    bind(f"dead.{name}", f"/exchange/{exchange}/#")

    producer.send_all(queue, numbers(1001), {"x-max-length": 1, **dead_to(exchange)})

    assert texts(subscriber(f"/queue/dead.{name}").messages(1000)) == numbers(1000)


@pytest.mark.slow
def test_a_node_that_is_killed_while_it_routes_loses_and_doubles_nothing(rig, redis, name):
    settings = {"redis": redis.url, "namespace": name, "config": EXCHANGES, "lease": "1s"}
    api = Api(doomed := rig.broker(http_port=free_port(), **settings))
    for queue in "ab":
        api.do("PUT", at(queue, f"/bindings/{segment('/exchange/all')}"))
    producer, count = rig.connect(doomed), 5000
    producer.send_all("/queue/source", numbers(count), dead_to("all"))
    worker = rig.subscriber(doomed, "/queue/source", "client", {"prefetch-count": count})

    worker.nack(worker.messages(count)[-1], REJECT)
    eventually(lambda: redis.client.llen(f"{name}:queue:{{a}}"))
    doomed.kill()  # The first letters have arrived, and the rest need some 25 more transactions.

    api = Api(heir := rig.broker(http_port=free_port(), **settings))
    for queue in "ab":
        reader = rig.subscriber(heir, f"/queue/{queue}")
        assert sorted(texts([reader.message(30) for _ in range(count)]), key=int) == numbers(count)
    eventually(lambda: not redis.client.exists(f"{name}:queue:{{~system/dead-letters}}"))
    assert [api.do("GET", at(queue))["totals"]["enqueued"] for queue in "ab"] == [count, count]


@pytest.mark.parametrize("source", ["/exchange/events/", "/topic/"])
def test_each_source_of_a_bound_queue_has_keys_of_its_own(api, bind, producer, subscriber, name, source):
    bind(name, f"{source}{name}.*")
    for region, body in ("eu", "old"), ("us", "us"), ("uk", "uk"), ("eu", "eu"):
        producer.send(f"{source}{name}.{region}", body, {"replace-id": "price"})

    def cancel(destination):
        return producer.request("SEND", {"destination": destination, "cancel-id": "price"})["cancelled"]

    assert [cancel(f"{source}{name}.{region}") for region in ("other", "uk")] == ["0", "1"]
    first, second = subscriber(f"/queue/{name}").messages(2)
    assert texts([first, second]) == ["eu", "us"]

    producer.send(f"/queue/{name}.next", "passed on", first.headers | {"destination": f"/queue/{name}.next"})
    assert cancel(f"/queue/{name}.next") == "1"


@pytest.mark.parametrize("named_by", ["{}", "{}.>"])
def test_a_binding_ends_the_consumers_that_may_not_read_it(bind, connect, producer, name, named_by):
    readers = [connect(headers=as_user("ann")) for _ in "ab"]  # One is on each node.
    for reader in readers:
        reader.subscribe(named_by.format(queue := f"/queue/ann.{name}"), EACH, {"prefetch-count": 1})
    producer.send_all(queue, "ab")
    for reader in readers:
        reader.ack(reader.message())

    bind(queue, source := f"/exchange/events/bob.{name}")
    producer.send_all(source, ["secret"] * 2)

    assert [reader.read()["message"] for reader in readers] == [f"user 'ann' may not read '{source}'"] * 2


def test_the_subscribers_of_a_key_are_listed(api, bind, subscriber, name):
    bind(name, f"/exchange/events/{name}.*")
    subscriber("/topic/>")

    found = api.items(f"topics/{segment(f'/exchange/events/{name}.a')}/subscribers")

    assert [each["name"] for each in found] == [f"/queue/{name}"]
