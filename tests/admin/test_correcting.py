"""Editing a dead letter and sending it back in one step."""

import base64
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.calls import Api, at
from tests.support.servers import eventually
from tests.support.users import cheap_hash
from tests.support.wire import DLQ

CORRECT = at(DLQ, "/correct")


@pytest.fixture
def dead(api, name):
    """dead() lists this test's dead letters. They are removed when it ends."""
    selector = f"test = '{name}'"
    yield lambda: api.items(at(DLQ, "/messages"), selector=selector)
    api.ask("POST", at(DLQ, "/remove"), {"selector": selector})


@pytest.fixture
def kill(producer, subscriber, dead, name):
    """kill(destination, bodies) makes dead letters, and returns them as they are listed."""

    def kill(destination, bodies, headers=None, worker=None):
        worker = worker or subscriber(destination, "client-individual")
        producer.send_all(destination, bodies, {"test": name, **(headers or {})})
        for message in worker.messages(len(bodies)):
            worker.nack(message, {"requeue": "false"})
        worker.disconnect()
        eventually(lambda: len(dead()) == len(bodies))
        return dead()

    return kill


def test_it_goes_back_changed_under_its_id_and_is_audited(api, kill, dead, drain, queue):
    letter, other = kill(queue, ["tpyo", "other"], {"colour": "red", "size": "9"})
    headers = {"colour": "a:b\nc", "size": None, "priority": "7"}

    answer = api.do("POST", CORRECT, {"id": letter["handle"], "body": "no\0typo", "headers": headers})

    (back,) = drain(queue)
    assert answer == {"to": queue}
    assert (back.body, back["message-id"]) == (b"no\0typo", letter["id"])
    assert [back.get(each) for each in headers] == list(headers.values())
    assert not {"original-destination", "dlqDeliveryFailureCause"} & back.headers.keys()
    assert dead() == [other]
    (entry,) = api.items("audit", queue=queue, action="correct")
    assert entry["details"] == {
        "id": letter["handle"],
        "to": queue,
        "count": 1,
        "body": True,
        "headers": "colour, size, priority",
    }


def test_of_two_who_correct_at_once_only_one_does(api, other_api, kill, dead, drain, queue):
    letters = kill(queue, list("abcdefgh"))

    def correct(who, letter):
        return who.ask("POST", CORRECT, {"id": letter["handle"], "body": letter["body"].upper()}).status

    with ThreadPoolExecutor(2) as pool:
        for letter in letters:
            assert sorted(pool.map(correct, [api, other_api], [letter] * 2)) == [200, 404]

    assert [each.text for each in drain(queue)] == list("ABCDEFGH")
    assert dead() == []


def test_a_refusal_leaves_the_dead_letter_as_it_was(api, kill, dead, producer, name):
    queue = f"/queue/small.{name}"
    (letter,) = kill(queue, ["hay"])
    wrong = {
        "sets the header": {"headers": {"JMSXUserID": "root"}},
        "sets the header 'original": {"headers": {"original-destination": "/queue/other"}},
        "only on a SEND": {"headers": {"AMQ_SCHEDULED_DELAY": "5"}},
        "priority must": {"headers": {"priority": "high"}},
        "whole number": {"headers": {"JMSXGroupSeq": "x"}},
        "NUL": {"headers": {"a": "\0"}},
        "max_header_size": {"headers": {"a": "x" * 500_000}},
        "Base64": {"body": "?", "encoding": "base64"},
    }
    for cause, change in wrong.items():
        answer = api.ask("POST", CORRECT, {"id": letter["id"], **change})
        assert (answer.status, cause in answer.json["error"]) == (400, True), answer

    producer.send_all(queue, "abc")
    answer = api.ask("POST", CORRECT, {"id": letter["id"], "body": "oats"})

    assert (answer.status, "max_length" in answer.json["error"]) == (409, True)
    assert (dead(), api.bodies(queue)) == ([letter], list("abc"))


def test_a_message_that_only_claims_to_be_dead_is_refused(api, producer, dead, queue, name):
    producer.send(DLQ, "forged", {"test": name, "original-destination": queue})
    assert api.ask("POST", CORRECT, {"id": dead()[0]["handle"], "body": "x"}).status == 409
    assert len(dead()) == 1


def test_a_durables_dead_letter_goes_back_to_it_alone(api, kill, durable, subscriber, topic):
    (letter,) = kill(topic, ["old"], worker=durable(topic))
    bystander = subscriber(topic)

    api.do("POST", CORRECT, {"id": letter["handle"], "body": "new"})

    back = durable(topic).message()
    assert (back.text, back["destination"]) == ("new", topic)
    assert bystander.gather() == []


def test_the_command_takes_a_body_from_standard_input(api, kill, drain, queue):
    (letter,) = kill(queue, ["old"], {"size": "9"})
    arguments = "correct", DLQ, letter["handle"], "-y"
    assert b"`retry` sends" in api.command(*arguments).stderr

    said = api.output(*arguments, "--body-file", "-", "-H", "a:b", "--remove-header", "size", feed=b"\xff\0")

    (back,) = drain(queue)
    assert (back.body, back["a"], back.get("size")) == (b"\xff\0", "b", None)
    assert queue in said


def test_a_dead_letter_that_is_moved_back_is_live_again(api, kill, queue):
    first, second = kill(queue, "ab")

    api.do("POST", at(DLQ, "/move"), {"id": first["handle"], "to": queue})
    api.do("POST", at(DLQ, "/move"), {"id": second["handle"], "to": f"{queue}.held"})

    (back,), (held,) = (api.items(at(each, "/messages")) for each in (queue, f"{queue}.held"))
    assert (back["dead"], "dlqDeliveryFailureCause" in back["headers"]) == (False, False)
    assert held["dead"]


def test_a_manager_must_be_allowed_to_write_and_becomes_the_sender(guarded, name):
    root, team, queue = Api(guarded, "root"), Api(guarded, name), f"/queue/{name}.a"
    root.do("PUT", f"users/{name}", {"password_hash": cheap_hash("secret"), "manage": [queue]})
    for origin in queue, f"/queue/other.{name}":
        headers = {"original-destination": origin, "JMSXUserID": "root", "test": name}
        root.do("POST", at(DLQ, "/import"), {"body": "old", "headers": headers})
    own, others = (each["handle"] for each in root.items(at(DLQ, "/messages"), selector=f"test = '{name}'"))
    assert team.ask("POST", CORRECT, {"id": own, "body": "new"}).status == 403
    root.do("PUT", f"users/{name}", {"write": [queue, f"/queue/other.{name}"]})
    assert team.ask("POST", CORRECT, {"id": others, "body": "new"}).status == 404
    assert team.ask("POST", CORRECT, {"id": own, "headers": {"reply-to": "/queue/secret"}}).status == 403
    large = base64.b64encode(bytes(2**16 + 1)).decode()
    assert team.ask("POST", CORRECT, {"id": own, "body": large, "encoding": "base64"}).status == 400

    team.do("POST", CORRECT, {"id": own, "body": "new"})

    (back,) = root.items(at(queue, "/messages"))
    assert (back["body"], back["headers"]["JMSXUserID"]) == ("new", name)
    assert root.items("audit", queue=queue, action="correct")[0]["details"]["sender"] == "root"
    root.do("DELETE", f"users/{name}")
    for each in DLQ, queue:
        root.do("DELETE", at(each))
