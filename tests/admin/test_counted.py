"""A change to many messages takes only those that its question counted."""

import pytest

from tests.support.calls import at
from tests.support.servers import eventually
from tests.support.stored import key
from tests.support.wire import DLQ, texts

LATER, SOONER = {"AMQ_SCHEDULED_DELAY": 900_000}, {"AMQ_SCHEDULED_DELAY": 600_000}


@pytest.mark.parametrize("command", [["purge"], ["remove", "--selector", "kind = 'hay'"]], ids=" ".join)
@pytest.mark.parametrize("prefix", ["", "ranked."])
def test_what_is_sent_or_scheduled_during_the_question_stays(api, producer, name, command, prefix):
    queue, hay = f"/queue/{prefix}{name}", {"kind": "hay"}
    producer.send_all(queue, ["old"] * 11, hay)
    producer.send_all(queue, ["old"] * 2, hay | LATER)
    with api.asking(*command, queue) as talk:
        producer.send_all(queue, ["new"] * 500, hay)
        producer.send(queue, "urgent", hay | {"priority": 9})
        producer.send(queue, "sooner", hay | SOONER)
    assert "13 messages" in talk.question
    assert talk.output.endswith(" 13 messages")
    assert sorted(api.bodies(queue, limit=1000)) == ["new"] * 500 + ["urgent"]
    assert api.bodies(queue, state="delayed") == ["sooner"]


@pytest.mark.parametrize("command", ["purge", "move"])
@pytest.mark.parametrize("popped", [3, 10])
def test_newcomers_stay_though_another_program_pops_and_pushes(api, producer, redis, name, command, popped):
    queue = f"/queue/raw.{name}"
    producer.send_all(queue, [f"old {number}" for number in range(10)])
    with api.asking(command, queue, *([f"/queue/{name}"] if command == "move" else [])) as talk:
        redis.client.rpop(key("queue", queue), popped)
        redis.client.lpush(key("queue", queue), "pushed")
        producer.send_all(queue, ["sent"] * 2)
    assert talk.output.endswith(f" {10 - popped} messages")
    assert api.bodies(queue) == ["pushed", "sent", "sent"]


@pytest.mark.slow
def test_a_purge_spares_what_is_scheduled_while_it_runs(api, producer, queue):
    for _ in range(10):
        producer.send_all(queue, ["old"] * 3000, LATER)
    with api.open("POST", at(queue, "/purge"), headers={"Accept": "application/x-ndjson"}) as connection:
        response = connection.getresponse()
        response.readline()
        producer.send_all(queue, ["new"] * 5, SOONER)
        response.read()
    assert api.bodies(queue, state="delayed") == ["new"] * 5


def test_a_move_leaves_newcomers_though_the_counted_have_gone(api, producer, drain, queue):
    producer.send_all(queue, "abc")
    with api.asking("move", queue, f"{queue}.to") as talk:
        drain(queue)
        producer.send_all(queue, "xyz")
    assert talk.output == "moved 0 messages"
    assert api.bodies(queue) == list("xyz")


def test_a_retry_leaves_those_that_died_since(api, producer, subscriber, queue, name):
    producer.send_all(queue, "abc", {"test": name})
    worker = subscriber(queue, "client-individual")
    first, second, third = worker.messages(3)
    worker.nack(third, {"requeue": "false"})
    with api.asking("retry", "--origin", queue) as talk:
        worker.nack(first, {"requeue": "false"})
        worker.nack(second, {"requeue": "false"})
    assert talk.output == "retried 1 message"
    assert api.bodies(DLQ, origin=queue) == ["a", "b"]


def test_a_message_that_was_pending_at_the_count_stays(api, producer, subscriber, queue):
    producer.send_all(queue, ["held", "a", "b", "c"])
    holder = subscriber(queue, "client-individual", {"prefetch-count": 1})
    holder.message()
    with api.asking("purge", queue) as talk:
        other = subscriber(queue, "client-individual", {"prefetch-count": 1})
        other.message()
        holder.disconnect()
        eventually(lambda: api.depths(queue) == (3, 1, 0))
    assert talk.output == "purged 2 messages"
    assert api.bodies(queue) == ["held"]


def test_a_newer_value_stays_in_the_place_of_a_counted_one(api, producer, queue):
    producer.send(queue, "old", {"replace-id": "a"})
    producer.send(queue, "old", {"replace-id": "b"})
    with api.asking("purge", queue):
        producer.send(queue, "new", {"replace-id": "a"})
    assert api.bodies(queue) == ["new"]


def test_the_counted_go_though_a_selector_has_taken_others_from_behind_them(api, producer, subscriber, queue):
    producer.send_all(queue, ["stranded"] * 3)
    worker = subscriber(queue, "auto", {"selector": "kind = 'hay'"})
    with api.asking("purge", queue) as talk:
        producer.send(queue, "new")
        producer.send_all(queue, ["hay"] * 10, {"kind": "hay"})
        worker.messages(10)
    assert talk.output == "purged 3 messages"
    assert api.bodies(queue) == ["new"]


def test_a_queue_that_was_made_again_is_left_alone(api, producer, queue):
    producer.send(queue, "old")
    with api.asking("purge", queue) as talk:
        api.do("DELETE", at(queue))
        producer.send(queue, "new")
    assert "deleted since it was counted" in talk.errors
    assert api.bodies(queue) == ["new"]


@pytest.mark.parametrize("command", ["purge stream", "purge group", "move group"])
def test_a_streams_later_entries_stay(api, producer, subscriber, queue, name, command):
    stream, group = f"/stream/{name}", f"/group/{name}/g"
    subscriber(stream, "auto", {"group": "g"}).disconnect()
    producer.send_all(stream, "ab")
    verb, target = command.split()[0], stream if "stream" in command else group
    with api.asking(verb, target, *([queue] if verb == "move" else [])) as talk:
        producer.send_all(stream, "xyz")
    assert talk.output.endswith(" 2 messages")
    assert api.bodies(target) == list("xyz")


def test_a_purge_does_not_turn_back_a_group_that_has_read_on(api, producer, subscriber, name):
    stream = f"/stream/{name}"
    subscriber(stream, "auto", {"group": "g"}).disconnect()
    producer.send(stream, "a")
    with api.asking("purge", f"/group/{name}/g"):
        producer.send(stream, "b")
        member = subscriber(stream, "auto", {"group": "g"})
        assert texts(member.messages(2)) == ["a", "b"]
    member.expect_silence()


@pytest.mark.parametrize(("kind", "headers"), [("queue", {}), ("queue", LATER), ("stream", {})], ids=str)
@pytest.mark.parametrize(("reply", "status"), [(b"n\n", 200), (b"y\n", 404)])
def test_delete_asks_again_if_more_have_come(api, producer, name, kind, headers, reply, status):
    address = f"/{kind}/{name}"
    producer.send(address, "old")
    with api.asking("delete", address, replies=b"y\n" + reply) as talk:
        producer.send(address, "new", headers)
    assert "since it was counted" in talk.errors
    assert api.ask("GET", at(address)).status == status


def test_delete_asks_once_if_none_have_come(api, producer, queue):
    producer.send(queue, "old")
    with api.asking("delete", queue):
        pass
    assert api.ask("GET", at(queue)).status == 404


def test_an_extent_serves_at_any_node_and_only_for_its_queue(api, other_api, producer, queue):
    producer.send(f"{queue},{queue}.other", "old")
    extent = api.do("GET", at(queue, "/count"), extent="true")["extent"]
    producer.send(queue, "new")
    for target, wrong in (f"{queue}.other", extent), (queue, "1.2"), (queue, ""), (queue, f"{extent}.1"):
        assert api.ask("POST", at(target, "/purge"), {"extent": wrong}).status == 400
    assert other_api.do("POST", at(queue, "/purge"), {"extent": extent}) == {"count": 1}
    assert other_api.do("POST", at(queue, "/purge"), {"extent": extent}) == {"count": 0}


def change_after_count(api, verb, queue):
    """Counts now, and returns a function that purges or moves what was counted."""
    extent = api.do("GET", at(queue, "/count"), extent="true")["extent"]
    target = {"to": f"/queue/to{queue.replace('/', '.')}"} if verb == "move" else {}
    return lambda: api.do("POST", at(queue, f"/{verb}"), {"extent": extent, **target})["count"]


@pytest.mark.parametrize("verb", ["purge", "move"])
@pytest.mark.parametrize("way_in", ["move", "import", "commit"])
@pytest.mark.parametrize("picked", ["counted", "newer"])
def test_an_old_message_that_comes_after_the_count_stays(
    api, producer, subscriber, queue, verb, way_in, picked
):
    producer.send_all(f"{queue}.other", "xyz")
    exported = api.output("export", f"{queue}.other").encode()
    producer.post("BEGIN", {"transaction": "t"})
    producer.send_all(queue, "xyz", {"transaction": "t"})
    producer.send_all(queue, "ab")
    producer.send_all(queue, ["counted"] * 3, {"kind": "counted"})
    change = change_after_count(api, verb, queue)
    if way_in == "move":
        api.do("POST", at(f"{queue}.other", "/move"), {"to": queue})
    elif way_in == "import":
        api.output("import", queue, feed=exported)
    else:
        producer.post("COMMIT", {"transaction": "t"})
    producer.send_all(queue, ["newer"] * 3, {"kind": "newer"})
    worker = subscriber(queue, "auto", {"selector": f"kind = '{picked}'"})
    worker.messages(3)
    worker.disconnect()
    eventually(lambda: api.depths(queue) == (8, 0, 0))
    assert change() == (2 if picked == "counted" else 5)
    assert api.bodies(queue) == list("xyz") + ["newer"] * 3 * (picked == "counted")


def test_a_message_that_comes_due_after_the_count_is_not_moved(api, producer, subscriber, queue):
    producer.send(queue, "a")
    producer.send(queue, "b", {"kind": "hay"})
    producer.send(queue, "due", {"AMQ_SCHEDULED_DELAY": 1500})
    counted = api.do("GET", at(queue, "/count"), extent="true")
    subscriber(queue, "auto", {"selector": "kind = 'hay'"}).message()
    eventually(lambda: api.depths(queue) == (2, 0, 0))
    moved = api.do("POST", at(queue, "/move"), {"extent": counted["extent"], "to": f"{queue}.to"})
    assert moved["count"] == counted["count"] - 1


@pytest.mark.parametrize("verb", ["purge", "move"])
def test_a_replacement_that_is_committed_after_the_count_stays(api, producer, queue, verb):
    for label in "abc":
        producer.send(queue, "old", {"replace-id": label})
    producer.send(queue, "counted", {"replace-id": "c"})
    producer.post("BEGIN", {"transaction": "t"})
    producer.send(queue, "new", {"replace-id": "a", "transaction": "t"})
    change = change_after_count(api, verb, queue)
    producer.post("COMMIT", {"transaction": "t"})
    eventually(lambda: "new" in api.bodies(queue))
    assert change() == 2
    assert api.bodies(queue) == ["new"]


@pytest.mark.parametrize("verb", ["purge", "move"])
def test_counted_messages_that_share_a_key_all_go_beside_a_replacement(api, producer, queue, verb):
    api.do("POST", at(queue, "/import"), b'{"body": "old", "headers": {"replace-id": "a"}}\n' * 3)
    producer.send(queue, "old", {"replace-id": "b"})
    change = change_after_count(api, verb, queue)
    producer.send(queue, "new", {"replace-id": "b"})
    assert change() == 3
    assert api.bodies(queue) == ["new"]


@pytest.mark.parametrize("verb", ["purge", "move"])
def test_an_entry_that_is_moved_in_from_another_group_stays(api, producer, subscriber, name, verb):
    ours, theirs = f"/group/{name}/ours", f"/group/{name}/theirs"
    for group in "ours", "theirs":
        subscriber(f"/stream/{name}", "auto", {"group": group}).disconnect()
    producer.send_all(f"/stream/{name}", "ab")
    change = change_after_count(api, verb, ours)
    api.do("POST", at(theirs, "/move"), {"to": ours})
    assert change() <= 2
    assert api.bodies(ours)[:2] == ["a", "b"]


def test_an_earlier_count_holds_after_a_later_one(api, producer, subscriber, queue):
    producer.send(queue, "first")
    earlier = change_after_count(api, "purge", queue)
    producer.send(queue, "second")
    later = change_after_count(api, "purge", queue)
    producer.send(queue, "third")
    producer.send_all(queue, ["hay"] * 5, {"kind": "hay"})
    subscriber(queue, "auto", {"selector": "kind = 'hay'"}).messages(5)
    assert (earlier(), api.bodies(queue)) == (1, ["second", "third"])
    assert (later(), api.bodies(queue)) == (1, ["third"])


def test_a_message_that_is_returned_while_a_move_runs_stays(api, producer, subscriber, queue):
    producer.send(queue, "held")
    holder = subscriber(queue, "client-individual", {"prefetch-count": 1})
    holder.message()
    producer.send_all(queue, ["old"] * 20_000)
    streaming = {"Accept": "application/x-ndjson"}
    with api.open("POST", at(queue, "/move"), {"to": f"{queue}.to"}, streaming) as connection:
        response = connection.getresponse()
        response.readline()
        holder.disconnect()
        response.read()
    assert api.bodies(queue) == ["held"]
