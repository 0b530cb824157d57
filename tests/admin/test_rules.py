"""The rules in force for a destination, as the API and `hoofbeat policies` give them."""

import json
import re

import pytest
from argon2 import PasswordHasher
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from broker.admin.operations.rules import spell_duration, spell_rate, spell_size
from broker.config.policy_table import PolicyTable
from broker.model.units import Duration, Rate, Size
from tests.admin.conftest import ADMIN
from tests.support.calls import Api, at
from tests.support.layouts import Layout, runs_on
from tests.support.servers import eventually, free_port
from tests.support.users import reload
from tests.support.wire import DLQ

TABLES = """
[[queues]]
match = "/queue/orders.>"
redelivery_delay = "30s"
max_length = 1000
max_bytes = "1MB"
max_rate = "5/m"
dead_letter_queue = "DLQ.<name>"

[[queues]]
match = "/queue/orders.eu.*"
redelivery_delay = "1h30m"

[[queues]]
match = "/queue/raw.>"
format = "raw"

[[queues]]
match = "/topic/prices.>"
max_lag = "2MiB"
max_length = 7

[[queues]]
match = "/stream/log.>"
max_length = 100
ack_timeout = "500ms"

[[queues]]
match = "default"
max_length = 1

[[queues]]
match = "declared"
max_length = 2
"""
DEFAULT, DECLARED = {"kind": "default", "match": None}, {"kind": "declared", "match": None}


layout = runs_on(Layout("rules", redis=ADMIN, config=TABLES, http=True, settings={"namespace": "rules"}))


def table(match):
    return {"kind": "config", "match": match}


def ask(api, address):
    return api.do("GET", at(address, "/policies"))


def names(api, address):
    return {rule["name"] for rule in ask(api, address)["rules"]}


def chosen(api, address):
    """The text and the source of each rule that is not a default."""
    rules = ask(api, address)["rules"]
    return {rule["name"]: (rule["text"], rule["source"]) for rule in rules if rule["source"] != DEFAULT}


def test_a_name_has_rules_before_it_has_a_queue_and_asking_makes_none(api, name):
    queue = f"/queue/orders.eu.{name}"
    assert chosen(api, queue) == {
        "redelivery_delay": ("1h30m", table("/queue/orders.eu.*")),
        "dead_letter_queue": (f"DLQ.orders.eu.{name}", table("/queue/orders.>")),
        "max_rate": ("5/m", table("/queue/orders.>")),
        "max_length": ("1000", table("/queue/orders.>")),
        "max_bytes": ("1MB", table("/queue/orders.>")),
    }
    answer = ask(api, queue)
    assert (answer["address"], answer["exists"], answer["alias_of"]) == (queue, False, None)
    assert answer["rules"][0]["value"] == 5400
    assert [rule["source"] for rule in answer["rules"][5:]] == [DEFAULT] * (len(answer["rules"]) - 5)
    assert api.ask("GET", at(queue)).status == 404


def test_a_plain_queue_has_every_default_but_those_of_topics(api, queue):
    texts = {rule["name"]: rule["text"] for rule in ask(api, queue)["rules"]}
    assert texts.keys() == PolicyTable.model_fields.keys() - {"match", "max_lag", "on_lag"}
    some = ("backoff", "max_redelivery_delay", "priority", "ack_timeout", "max_bytes", "dead_letter_queue")
    assert [texts[name] for name in some] == ["2", "1m", "false", "none", "none", "ActiveMQ.DLQ"]


def test_another_node_shows_each_declaration_and_deletion_at_once(nodes, rig, api, other_api, queue):
    client = rig.connect(nodes[0])
    assert chosen(other_api, queue) == {}
    for limit in (5, 50):
        client.send(queue, "a", {"x-max-length": limit})
        assert chosen(other_api, queue) == {
            "max_length": (str(limit), DECLARED),
            "overflow": ("drop-oldest", DECLARED),
        }
    api.do("DELETE", at(queue))
    assert chosen(other_api, queue) == chosen(api, queue) == {}
    assert ask(other_api, queue)["exists"] is False
    client.subscribe(queue, headers={"x-message-ttl": 1500, "auto-delete": "true"})
    assert chosen(other_api, queue) == {
        "message_ttl": ("1500ms", DECLARED),
        "auto_delete": ("true", DECLARED),
    }


def test_the_stricter_of_a_table_and_a_declaration_is_shown(nodes, rig, other_api, name):
    queue = f"/queue/orders.{name}"
    rig.connect(nodes[0]).send(queue, "a", {"x-max-length": 5000, "x-max-length-bytes": 2048})
    rules = chosen(other_api, queue)
    assert rules["max_length"] == ("1000", table("/queue/orders.>"))
    assert rules["max_bytes"] == ("2KiB", DECLARED)


def test_an_alias_has_the_rules_of_its_stream_until_that_is_deleted(nodes, rig, api, other_api, name):
    alias, stream = f"/queue/log.{name}", f"/stream/log.{name}"
    assert chosen(other_api, alias) == {}
    rig.connect(nodes[0]).send(alias, "a", {"x-queue-type": "stream", "x-max-age": "7D"})
    answer = ask(other_api, alias)
    assert (answer["alias_of"], answer["exists"]) == (stream, True)
    assert answer["rules"] == ask(api, stream)["rules"]
    assert chosen(other_api, alias)["message_ttl"] == ("7d", DECLARED)
    assert f"is an alias of the stream {stream}" in other_api.command("policies", alias).stderr.decode()
    api.do("DELETE", at(stream))
    assert ask(other_api, alias)["alias_of"] is None
    assert "message_ttl" not in chosen(other_api, stream)


def test_a_dead_letter_queue_says_that_it_has_none(nodes, rig, other_api, queue, name):
    declared = f"/queue/{name}.dead"
    assert not ask(other_api, declared)["is_dead_letter_queue"]
    worker, (message,) = rig.holder(nodes[0], queue, ["a"], {"x-dead-letter-routing-key": f"{name}.dead"})
    assert chosen(other_api, queue)["dead_letter_queue"] == (f"{name}.dead", DECLARED)
    worker.nack(message, {"requeue": "false"})
    eventually(lambda: ask(other_api, declared)["exists"])
    for address in (DLQ, "DLQ.orders.eu", declared):
        answer = ask(other_api, address)
        rules = {rule["name"]: rule["text"] for rule in answer["rules"]}
        assert answer["is_dead_letter_queue"]
        assert rules["dead_letter_queue"] == "none"
        assert not rules.keys() & {"max_redeliveries", "max_deliveries", "expired"}
    assert "is a dead-letter queue, so it has none" in other_api.command("policies", DLQ).stderr.decode()


def test_topics_and_streams_show_their_own_rules_and_what_they_pass_on(api, name):
    def scopes(address):
        return {rule["name"]: rule["only_for"] for rule in ask(api, address)["rules"]}

    of_topic = {"max_lag": None, "on_lag": None, "max_message_size": None, "max_length": "durable"}
    of_topic["trace"] = None
    assert scopes(f"/topic/prices.{name}") == scopes(f"topic://prices.{name}") == of_topic
    assert chosen(api, f"/topic/prices.{name}")["max_lag"] == ("2MiB", table("/topic/prices.>"))
    of_stream = {"max_length": None, "message_ttl": None, "max_message_size": None, "ack_timeout": "group"}
    of_stream["trace"] = None
    assert scopes(f"/stream/log.{name}") == of_stream


def test_groups_and_raw_queues_leave_out_what_they_cannot_use(api, name):
    assert chosen(api, f"/group/log.{name}/audit") == {"ack_timeout": ("500ms", table("/stream/log.>"))}
    assert not names(api, f"/group/log.{name}/audit") & {"max_length", "overflow", "priority", "format"}
    assert not names(api, f"raw.{name}") & {"message_ttl", "priority", "max_deliveries"}


def test_a_durable_subscription_has_its_topics_tables_at_every_node(nodes, rig, api, other_api, name):
    client = rig.connect(nodes[0], headers={"client-id": name})
    client.subscribe(f"/topic/prices.{name}", headers={"activemq.subscriptionName": "feed"})
    (durable,) = api.items("durables", glob=f"*{name}*")
    assert chosen(other_api, durable["queue"]["address"]) == {"max_length": ("7", table("/topic/prices.>"))}
    assert other_api.ask("GET", at("/durable/nobody", "/policies")).status == 404


@pytest.mark.parametrize(("queue", "limit"), [("default", "1"), ("declared", "2")])
def test_a_table_may_match_a_queue_that_is_named_like_a_source(api, queue, limit):
    assert chosen(api, queue) == {"max_length": (limit, table(f"/queue/{queue}"))}


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("orders.*", "plain name of one queue"),
        ("a,b", "plain name of one queue"),
        ("/topic/prices.>", "plain name of one topic"),
        ("/topic/a,/queue/b", "plain name of one topic"),
        ("/queues/orders", "looks mistyped"),
        ("/group/log", "does not name a stream's group"),
    ],
)
def test_a_name_that_is_not_one_destination_is_refused(api, address, cause):
    answer = api.ask("GET", at(address, "/policies"))
    assert answer.status == 400
    assert cause in answer.json["error"]


def test_a_reload_changes_what_is_shown(rig, redis, queue):
    config = '[[queues]]\nmatch = "{}"\nmax_length = {}'
    node = rig.broker(
        redis=redis.url, namespace="reloaded", http_port=free_port(), config=config.format(queue, 5)
    )
    rig.connect(node).send(queue, "a", {"x-max-length": 10})
    assert chosen(Api(node), queue)["max_length"] == ("5", table(queue))
    reload(node, config.format(queue, 20))
    assert chosen(Api(node), queue)["max_length"] == ("10", DECLARED)
    reload(node, config.format("/queue/>", 7))
    assert chosen(Api(node), queue)["max_length"] == ("7", table("/queue/>"))


def test_rules_are_for_those_who_may_see_the_figures(rig, redis):
    secret = PasswordHasher(time_cost=1, memory_cost=8, parallelism=1).hash("secret")
    grants = {
        "root": "admin = true",
        "watcher": "monitor = true",
        "clerk": 'read = ["mine.>", "/topic/mine"]',
    }
    users = [f'[[users]]\nname = "{user}"\npassword_hash = "{secret}"\n{grants[user]}\n' for user in grants]
    node = rig.broker(redis=redis.url, namespace="granted", http_port=free_port(), config="".join(users))
    root = rig.connect(node, headers={"login": "root", "passcode": "secret"})
    root.send("/queue/mine.alias", "a", {"x-queue-type": "stream"})
    own, others = ["mine.a", "/topic/mine"], ["theirs", "/topic/a", "/stream/a", "/group/a/b", "mine.alias"]

    def statuses(user, addresses):
        return {Api(node, user).ask("GET", at(address, "/policies")).status for address in addresses}

    assert statuses("clerk", own) == statuses("watcher", own + others) == {200}
    assert statuses("clerk", others) == {403}


def test_the_command_for_people_and_for_scripts(api, name):
    result = api.command("policies", f"orders.{name}")
    rows = [re.split(r"  +", line) for line in result.stdout.decode().splitlines()]
    assert rows[:2] == [
        ["RULE", "VALUE", "FROM"],
        ["redelivery_delay", "30s", 'config file, match = "/queue/orders.>"'],
    ]
    assert ["backoff", "2", "default"] in rows
    assert "does not exist now" in result.stderr.decode()
    assert json.loads(api.output("policies", f"orders.{name}", "--json")) == ask(api, f"orders.{name}")
    assert "for its durable subscriptions" in api.output("policies", "/topic/prices.a")


@pytest.mark.parametrize(
    ("kind", "spell", "texts"),
    [
        (Duration, spell_duration, ["0s", "250ms", "30s", "1m", "1h30m", "7d"]),
        (Size, spell_size, ["1B", "1500B", "64KiB", "1MB", "64MiB", "2GB"]),
        (Rate, spell_rate, ["400/s", "100/m", "1/h", "3/d", "1/7s", "1/7d"]),
    ],
)
def test_usual_values_are_spelt_as_they_were_written(kind, spell, texts):
    assert [spell(TypeAdapter(kind).validate_python(text)) for text in texts] == texts


@given(st.integers(1, 10**10), st.integers(1, 10**6))
def test_what_is_spelt_reads_back_as_the_same_value(number, period):
    assert TypeAdapter(Size).validate_python(spell_size(number)) == number
    assert TypeAdapter(Duration).validate_python(spell_duration(number / 1000)) == pytest.approx(
        number / 1000, rel=1e-12
    )
    assert TypeAdapter(Rate).validate_python(spell_rate(number / period)) == pytest.approx(number / period)
