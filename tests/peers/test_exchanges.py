"""Exchanges that an operator has defined, on Hoofbeat and on RabbitMQ."""

import json
import os
import subprocess

import pytest

from tests.peers.conftest import HAS_PEERS
from tests.support.rig import Rig
from tests.support.talk import EACH
from tests.support.wire import texts

EXCHANGES = {"jobs": "direct", "events": "topic", "all": "fanout", "dead": "topic"}
LASTING = {"durable": "true", "auto-delete": "false", "exclusive": "false"}


def define_exchanges(rabbitmq):
    terms = {"vhost": "/", "durable": True, "auto_delete": False, "internal": False, "arguments": {}}
    exchanges = [{"name": name, "type": kind, **terms} for name, kind in EXCHANGES.items()]
    (file := rabbitmq.folder / "exchanges.json").write_text(json.dumps({"exchanges": exchanges}))
    environment = {"HOME": str(rabbitmq.folder / "data"), "ERL_EPMD_PORT": str(rabbitmq.port + 1)}
    environment["RABBITMQ_CTL_ERL_ARGS"] = "-kernel inet_dist_use_interface {127,0,0,1}"
    for command in ["await_startup"], ["import_definitions", file]:
        control = ["rabbitmqctl", "-n", f"peer{rabbitmq.port}@localhost", *command]
        subprocess.run(control, env=os.environ | environment, check=True)


@pytest.fixture(scope="module", params=["hoofbeat", "real"] if HAS_PEERS else ["hoofbeat"])
def nodes(request, real, tmp_path_factory):
    if request.param == "real":
        define_exchanges(rabbitmq := real("rabbitmq"))
        yield [rabbitmq]
        return
    config = "[exchanges]\n" + "".join(f'{name} = "{kind}"\n' for name, kind in EXCHANGES.items())
    with Rig(tmp_path_factory.mktemp("exchanges")) as rig:
        yield [rig.broker(dialect="rabbitmq", config=config)]


def test_a_direct_exchange_goes_by_the_whole_key(producer, subscriber, name):
    reader = subscriber(f"/exchange/jobs/{name}.*")

    for key in "a", "*":
        producer.send(f"/exchange/jobs/{name}.{key}", key)

    message = reader.message()
    assert (message.text, message["destination"]) == ("*", f"/exchange/jobs/{name}.*")


@pytest.mark.parametrize(
    ("pattern", "matches"), [("a.*", "a.b a.c"), ("a.#", "a a.b a.c a.b.c"), ("#.c", "a.c a.b.c"), ("a", "a")]
)
def test_a_topic_exchange_goes_by_wildcards(producer, subscriber, name, pattern, matches):
    reader = subscriber(f"/exchange/events/{name}.{pattern}")

    producer.send(f"/topic/{name}.a.c", "a topic's")
    for key in "a", "b", "a.b", "a.c", "a.b.c":
        producer.send(f"/exchange/events/{name}.{key}", key)

    assert [(each.text, each["destination"]) for each in reader.gather()] == [
        (key, f"/exchange/events/{name}.{key}") for key in matches.split()
    ]


def test_an_empty_key_has_no_words(producer, subscriber):
    any_number, one = subscriber("/exchange/events/#"), subscriber("/exchange/events/*")

    producer.send("/exchange/events", "none")
    producer.send("/exchange/events/a", "one")

    assert (any_number.message().text, one.message().text) == ("none", "one")


@pytest.mark.parametrize("exchange", ["all", "amq.fanout"])
def test_a_fanout_ignores_keys_and_shows_them(producer, subscriber, exchange):
    readers = [subscriber(f"/exchange/{exchange}{key}") for key in ("", "/x")]
    sent = [f"/exchange/{exchange}/y.z", f"/exchange/{exchange}"]

    for destination in sent:
        producer.send(destination)

    for reader in readers:
        assert [each["destination"] for each in reader.messages(2)] == sent


@pytest.mark.parametrize("command", ["SEND", "SUBSCRIBE"])
def test_an_unknown_exchange_is_named(producer, command):
    error = producer.refused(command, {"id": "s", "destination": "/exchange/evnets/a"})

    assert "evnets" in error["message"] + error.text


def test_a_queue_with_two_bindings_gets_one_copy_and_is_read_by_its_name(producer, subscriber, name):
    for pattern in "a.*", "*.b":
        subscriber(
            f"/exchange/events/{name}.{pattern}", headers={"x-queue-name": name, **LASTING}
        ).disconnect()

    for key in "a.b", "c.c", "c.b":
        producer.send(f"/exchange/events/{name}.{key}", key)

    assert [each["destination"] for each in subscriber(f"/amq/queue/{name}").messages(2)] == [
        f"/exchange/events/{name}.{key}" for key in ("a.b", "c.b")
    ]


def test_an_auto_delete_queue_is_read_by_its_name_too(producer, subscriber, name):
    terms = {"x-queue-name": name, "prefetch-count": 1, "durable": "true", "exclusive": "false"}
    first = subscriber(f"/exchange/jobs/{name}", EACH, terms)
    producer.send_all(f"/exchange/jobs/{name}", "ab")

    assert (first.message().text, subscriber(f"/amq/queue/{name}").message().text) == ("a", "b")


@pytest.mark.parametrize("exchange", ["dead", "amq.topic"])
@pytest.mark.parametrize("key", ["", "given"])
@pytest.mark.parametrize("cause", ["rejected", "expired", "overflow"])
def test_dead_letters_go_to_an_exchange(producer, subscriber, queue, name, cause, key, exchange):
    dead = subscriber(f"/exchange/{exchange}/{name}.#", headers={"x-queue-name": f"dead.{name}"})
    terms = {"x-dead-letter-exchange": exchange, "x-max-length": 1}
    terms |= {"x-dead-letter-routing-key": f"{name}.{key}"} if key else {}

    producer.send(queue, "a", {**terms, **({"expiration": 50} if cause == "expired" else {})})
    if cause == "rejected":
        worker = subscriber(f"/amq/queue/{name}", EACH)
        worker.nack(worker.message(), {"requeue": "false"})
    elif cause == "overflow":
        producer.send(f"/amq/queue/{name}", "b")

    prefix, letter = "/topic" if exchange == "amq.topic" else f"/exchange/{exchange}", dead.message()
    assert (letter.text, letter["destination"]) == ("a", f"{prefix}/{name}.{key}".rstrip("."))


def test_a_rejected_job_waits_in_another_queue_and_comes_back_with_its_key(producer, subscriber, name):
    waiting = {"x-queue-name": f"wait.{name}", "x-message-ttl": 20, "x-dead-letter-exchange": "jobs"}
    subscriber(f"/exchange/dead/{name}", headers=waiting | LASTING).disconnect()
    worker = subscriber(
        f"/exchange/jobs/{name}", EACH, {"x-queue-name": name, "x-dead-letter-exchange": "dead"}
    )
    producer.send(f"/exchange/jobs/{name}", "a")

    for _ in range(4):
        job = worker.message()
        assert (job.text, job["destination"]) == ("a", f"/exchange/jobs/{name}")
        worker.nack(job, {"requeue": "false"})


def test_a_message_does_not_expire_into_the_same_queue(producer, subscriber, name):
    terms = {"x-queue-name": name, "x-message-ttl": 20, "x-dead-letter-exchange": "jobs", **LASTING}
    subscriber(f"/exchange/jobs/{name}", headers=terms).disconnect()
    witness = subscriber(f"/exchange/jobs/{name}", headers={"x-queue-name": f"witness.{name}"})

    producer.send(f"/exchange/jobs/{name}", "a")

    assert texts(witness.messages(2)) == ["a", "a"]
    witness.expect_silence()
