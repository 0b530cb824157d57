"""One list of the scheduler's jobs and all queues' delayed messages."""

import json
import random

from tests.support.calls import Api, at, segment
from tests.support.users import cheap_hash

HOUR = 3_600_000
LATER = 4_000_000_000_000  # ms since 1970


def store(api, destination, lines):
    api.do("POST", at(destination, "/import"), "\n".join(map(json.dumps, lines)).encode())


def pages(api, **query):
    while True:
        page = api.do("GET", "scheduled", kind="all", **query)
        yield page["items"]
        if not (after := page["next"]):
            return
        query["after"] = after


def test_delayed_messages_are_listed_among_jobs_with_their_keys(api, producer, queue, topic, name):
    producer.send(queue, "third", {"x-delay": 3 * HOUR, "replace-id": "reminder:7"})
    producer.send(topic, "second", {"x-delay": 2 * HOUR, "replace-id": "digest"})
    producer.send(f"{queue}.b", "first", {"x-delay": HOUR})

    found = api.items("scheduled", kind="all", search=name)

    assert [(each["body"], each["job"]["key"], each["job"]["destinations"]) for each in found] == [
        ("first", "", [f"{queue}.b"]),
        ("second", "digest", [topic]),
        ("third", "reminder:7", [queue]),
    ]
    assert found[1]["headers"]["replace-id"] == "digest"
    assert "hoofbeat-job" not in found[1]["headers"]
    assert [each["body"] for each in api.items("scheduled", kind="all", search="REMINDER:7")] == ["third"]
    assert [each["body"] for each in api.items("scheduled", search=name)] == ["second"]
    assert [each["body"] for each in api.items("scheduled", search=name, kind="delayed")] == [
        "first",
        "third",
    ]
    assert api.ask("GET", "scheduled", kind="some").status == 400
    for each in found:
        api.do("DELETE", f"scheduled/{segment(each['job']['id'])}")
    assert api.items("scheduled", kind="all", search=name) == []


def test_pages_have_each_message_of_many_queues_once_and_in_order(api, queue, name):
    chance, dues = random.Random(1), {}
    for number in range(40):
        # Few due times are in use, so pages end among messages of several queues that are due together.
        own = {f"{number} {n}": LATER + chance.randrange(9) for n in range(chance.choice([1, 1, 2, 20]))}
        store(api, f"{queue}.{number}", [{"body": body, "due": due} for body, due in own.items()])
        dues |= own

    listed = [(each["due"], each["body"]) for page in pages(api, search=name, limit=17) for each in page]

    assert [due for due, _ in listed] == sorted(dues.values())
    assert sorted(listed) == sorted((due, body) for body, due in dues.items())
    for number in range(40):
        api.do("DELETE", at(f"{queue}.{number}"))


def test_a_search_of_very_many_comes_in_pages_of_bounded_work(api, producer, queue, name):
    store(api, queue, [{"body": "hay", "due": LATER}] * 20_001 + [{"body": f"needle {name}", "due": LATER}])

    found = [[each["body"] for each in page] for page in pages(api, search=f"needle {name}")]

    api.do("DELETE", at(queue))
    assert found == [[], [f"needle {name}"]]


def test_cancelling_a_delayed_message_takes_that_copy_alone(api, other_api, producer, queue, name):
    producer.send(f"{queue}.a,{queue}.b", "reminder", {"x-delay": HOUR})
    producer.send(f"{queue}.a", "another", {"x-delay": 2 * HOUR})
    job = api.items("scheduled", kind="all", search=f"{name}.a")[0]["job"]["id"]
    assert api.ask("DELETE", f"scheduled/{segment('0' + job)}").status == 404

    with other_api.asking("scheduled", "--cancel", job) as talk:
        pass

    assert f"'reminder' to {queue}.a" in talk.question
    assert [api.bodies(f"{name}.{each}", state="delayed") for each in "ab"] == [["another"], ["reminder"]]
    assert [entry["action"] for entry in api.items("audit", queue=f"{name}.a")] == ["remove"]
    assert api.ask("DELETE", f"scheduled/{segment(job)}").status == 404
    for each in "ab":
        api.do("DELETE", at(f"{queue}.{each}"))


def test_the_command_gives_keys_periods_and_time_zones(api, producer, queue, topic, name):
    producer.send(queue, "reminder", {"x-delay": HOUR, "replace-id": "parcel-7"})
    producer.send(topic, "leap", {"AMQ_SCHEDULED_CRON": "0 3 29 2 *"})
    repeating = {"AMQ_SCHEDULED_DELAY": HOUR, "AMQ_SCHEDULED_PERIOD": 36 * HOUR, "AMQ_SCHEDULED_REPEAT": 2}
    producer.send(topic, "often", repeating)

    table = api.output("scheduled", "--search", name, TZ="Asia/Tokyo")

    for text in ("parcel-7", "0 3 29 2 * (UTC)", "every 1d 12h, 2 more", " JST "):
        assert text in table
    for each in api.items("scheduled", kind="all", search=name):
        api.do("DELETE", f"scheduled/{segment(each['job']['id'])}")


def test_a_manager_sees_what_it_may_read_and_cancels_what_it_manages(guarded):
    root, team = Api(guarded, "root"), Api(guarded, "team")
    grants = {"read": ["/queue/later.read"], "manage": ["/queue/later.own"]}
    root.do("PUT", "users/team", {"password_hash": cheap_hash("secret"), **grants})
    for number, each in enumerate(["own", "read", "secret"]):
        store(root, f"later.{each}", [{"body": each, "due": LATER + number}])
    jobs = {
        each["body"]: segment(each["job"]["id"])
        for each in root.items("scheduled", kind="all", search="later.")
    }

    seen = [(each["body"], each["job"]["may_cancel"]) for each in team.items("scheduled", kind="all")]
    statuses = {body: team.ask("DELETE", f"scheduled/{job}").status for body, job in jobs.items()}

    assert seen == [("own", True), ("read", False)]
    assert statuses == {"own": 200, "read": 403, "secret": 404}
    root.do("DELETE", "users/team")
    for each in jobs:
        root.do("DELETE", f"queues/later.{each}")
