"""replace-id."""

import pytest

from tests.support.jobs import on_queues
from tests.support.layouts import JOBS, runs_on
from tests.support.servers import eventually
from tests.support.talk import numbers, send_each
from tests.support.wire import texts

pytestmark = pytest.mark.cluster
layout = runs_on(JOBS)


DRAFT = {"replace-id": "draft"}
stored = pytest.mark.parametrize("jobs", ["queue", "topic"], indirect=True)


def name_of(jobs):
    return jobs.destination.split("/")[2]


def address_of(jobs, api):
    """Returns the API's name for the queue or durable subscription that holds the jobs."""
    if jobs.destination.startswith("/queue/"):
        return name_of(jobs)
    (durable,) = api.items("durables", glob=f"*{name_of(jobs)}*")
    return durable["queue"]["address"]


@stored
@pytest.mark.parametrize("header", ["replace-id", "_AMQ_LVQ_NAME"])
def test_a_ready_message_is_replaced_where_it_stands(jobs, connect, header):
    jobs = jobs()
    for body, headers in [("a", {}), ("old", {header: "x"}), ("b", {header: "y"}), ("new", {header: " x "})]:
        connect().send(jobs.destination, body, headers)

    assert texts(jobs.backlog()) == ["a", "new", "b"]


@stored
def test_three_drafts_sent_ahead_run_once_with_the_last(jobs, connect):
    jobs = jobs()
    worker = jobs.worker()
    for body in "123":
        connect().send(jobs.destination, body, {**DRAFT, "x-delay": 1500})

    message = worker.message()
    assert (message.text, message["replace-id"]) == ("3", "draft")
    worker.expect_silence(0.7)


@on_queues
@pytest.mark.parametrize(("first", "second", "depths"), [(0, 60_000, (0, 0, 1)), (60_000, 0, (1, 0, 0))])
def test_ready_and_delayed_replace_each_other_and_it_is_counted(jobs, producer, api, first, second, depths):
    jobs = jobs()
    producer.send(jobs.destination, "old", {**DRAFT, "x-delay": first})
    producer.send(jobs.destination, "new", {**DRAFT, "x-delay": second})

    assert tuple(api.depths(name_of(jobs))) == depths
    assert api.do("GET", f"queues/{name_of(jobs)}")["totals"]["replaced"] == 1


@on_queues
def test_one_that_a_consumer_holds_is_left_and_one_that_came_back_is_replaced(jobs, producer, api):
    jobs = jobs()
    worker = jobs.worker()
    producer.send(jobs.destination, "held", DRAFT)
    held = worker.message()
    producer.send(jobs.destination, "refused", DRAFT)
    worker.nack(worker.message(), {"x-delay": 60_000})
    worker.ack(held)
    worker.disconnect()

    producer.send(jobs.destination, "newest", DRAFT)

    assert texts(jobs.backlog()) == ["newest"]
    totals = api.do("GET", f"queues/{name_of(jobs)}")["totals"]
    assert (totals["acked"], totals["replaced"]) == (1, 1)


GIVING_BACK = {
    "nack": lambda worker, message: worker.nack(message, {"x-delay": 200}),
    "unsubscribe": lambda worker, _: worker.unsubscribe("jobs"),
    "crash": lambda worker, _: worker.drop(),
}


@stored
@pytest.mark.parametrize("headers", [{}, {"JMSXGroupID": "v1"}], ids=["plain", "grouped"])
@pytest.mark.parametrize("newer", ["acked first", "acked afterwards"])
@pytest.mark.parametrize("way", GIVING_BACK)
def test_an_older_value_never_follows_a_newer_one(jobs, producer, redis, api, way, newer, headers):
    jobs = jobs()
    first = jobs.worker({"prefetch-count": 1})
    producer.send(jobs.destination, "v1", {**DRAFT, **headers})
    older, second = first.message(), jobs.worker()
    producer.send(jobs.destination, "v2", DRAFT)
    message = second.message()

    if newer == "acked first":
        second.ack(message)
    GIVING_BACK[way](first, older)
    if newer == "acked afterwards":
        second.ack(message)

    # Nobody acknowledges the older value, so the queue becomes empty only if the broker has discarded it.
    address = address_of(jobs, api)
    eventually(lambda: api.depths(address) == (0, 0, 0))
    assert second.gather(0.05) + (first.gather(0.05) if way == "nack" else []) == []
    assert not redis.keys(f"hb:held:*{name_of(jobs)}*")


@on_queues
@pytest.mark.parametrize("way", GIVING_BACK)
def test_the_newest_value_comes_back_as_any_message_does(jobs, producer, way):
    jobs = jobs()
    worker = jobs.worker()
    for body in "v1", "v2":
        producer.send(jobs.destination, body, DRAFT)
        message = worker.message()

    GIVING_BACK[way](worker, message)

    assert texts((worker if way == "nack" else jobs.worker()).gather(0.6)) == ["v2"]


@on_queues
def test_a_pipelined_run_keeps_the_last_of_each_id(jobs, producer):
    jobs = jobs()
    send_each(producer, jobs.destination, [(n, {"replace-id": int(n) % 10}) for n in numbers(1000)])

    assert texts(jobs.backlog()) == numbers(1000)[-10:]


@on_queues
def test_it_is_found_after_others_have_left_from_before_and_behind_it(jobs, producer):
    jobs = jobs()
    hay, straw = ("hay", {"kind": "hay"}), ("straw", {"kind": "straw"})
    send_each(producer, jobs.destination, [*[hay, straw] * 50, ("old", DRAFT), *[hay] * 30])
    picky = jobs.worker({"selector": "kind = 'hay' OR kind = 'needle'"}, ack="auto")
    picky.messages(80)

    producer.send(jobs.destination, "new", {**DRAFT, "kind": "needle"})

    assert picky.message().text == "new"
    assert texts(jobs.backlog()) == ["straw"] * 50


@on_queues
def test_a_replacement_has_its_own_priority_and_does_not_overtake_its_group(jobs, producer):
    jobs = jobs("ranked")
    group = {"JMSXGroupID": "g"}
    first = [("old", DRAFT), ("one", {"replace-id": "g"}), ("two", group)]
    send_each(producer, jobs.destination, first)
    producer.send(jobs.destination, "low", {**DRAFT, "priority": 1})
    producer.send(jobs.destination, "three", {"replace-id": "g", **group})

    assert texts(jobs.backlog({"priority": 0})) == ["two", "three", "low"]


@on_queues
def test_a_full_queue_takes_a_replacement_and_nothing_else(jobs, producer):
    jobs = jobs("capped")
    send_each(producer, jobs.destination, [("a", {}), ("old", DRAFT), ("new", DRAFT)])

    assert (
        "full"
        in producer.refused("SEND", {"destination": jobs.destination, "replace-id": "other"})["message"]
    )
    assert texts(jobs.worker().gather(0.5)) == ["a", "new"]


@on_queues
def test_it_works_through_a_kill_and_leaves_no_index_behind(jobs, producer, rig, doomed, redis, api):
    jobs = jobs()
    send_each(rig.connect(doomed), jobs.destination, [("old", DRAFT), ("purged", {"replace-id": "other"})])
    doomed.kill()
    producer.send(jobs.destination, "new", DRAFT)
    assert api.bodies(name_of(jobs)) == ["new", "purged"]

    jobs.worker({"prefetch-count": 1}).message()
    api.output("purge", name_of(jobs), "--yes")

    assert not redis.keys(f"hb:replaceable:*{name_of(jobs)}*")


@pytest.mark.parametrize("destination", ["/stream/any", "/queue/raw.any"])
def test_a_destination_that_cannot_replace_says_so(producer, destination):
    assert "replace-id" in producer.refused("SEND", {"destination": destination, **DRAFT})["message"]


@on_queues
def test_a_new_value_replaces_all_that_an_operator_has_moved_in(jobs, producer, api):
    source, target = jobs("source"), jobs("target")
    producer.send(target.destination, "v1", DRAFT)
    producer.send(source.destination, "v2", DRAFT)
    api.output("move", name_of(source), name_of(target), "--yes")

    producer.send(target.destination, "v3", DRAFT)

    assert api.bodies(name_of(target)) == ["v3"]


@stored
def test_a_message_can_have_a_key_and_replace_nothing(jobs, producer):
    jobs = jobs()
    producer.send(jobs.destination, "first", DRAFT)
    producer.send(jobs.destination, "second", {**DRAFT, "replace-existing": "false"})

    assert texts(jobs.backlog()) == ["first", "second"]


def test_a_broadcast_can_have_a_key_and_replace_nothing(producer, api, queue, name):
    producer.send(f"{queue}.a", "first", DRAFT)

    producer.send(f"{queue}.*", "second", {**DRAFT, "replace-existing": "false", "broadcast": "true"})

    assert api.bodies(f"{name}.a") == ["first", "second"]
