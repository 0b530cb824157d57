"""What format 2 added opens whole, and still binds. generate_format_2.py shows how it got there."""

from collections import Counter

import pytest

from tests.released.generate import AWKWARD, FAR_OFF, THEN
from tests.released.generate_format_2 import CENTURY, PAGED_DURABLE, bodies, lines, priority_of
from tests.released.samples import SINCE_FORMAT_2, deliveries, queues_of
from tests.support.servers import eventually
from tests.support.talk import EACH, browse, work
from tests.support.wire import now_ms, texts


@pytest.fixture(params=SINCE_FORMAT_2)
def broker(request, opened):
    return opened[request.param]


def test_counters_and_depths_go_on_from_where_they_were(broker):
    added = {
        "paged.held": {"returned": 4},
        "paged.mortal": {"expired": 30, "expired_to_dead_letters": 30},
        "declared.source": {"expired": 1, "expired_to_dead_letters": 1},
        "declared.grave": {"enqueued": 1},
        "declared.fleeting": {"returned": 2},
        "latest": {"returned": 2},
    }
    more_waiting = {"paged.mortal": -30, "declared.source": -1, "declared.grave": 1}

    def waiting(queue):
        return queue["ready"] + queue["pending"] + queue["delayed"]

    for name in set(broker.scene["newer_queues"]) - {"declared.lapsed"}:
        before, now = broker.scene["queues"][name], broker.queues[name]
        assert +Counter(now["totals"]) == Counter(before["totals"]) + Counter(added.get(name)), name
        assert waiting(now) == waiting(before) + more_waiting.get(name, 0), name
    assert broker.queues["paged.drained"]["paged"] == broker.scene["queues"]["paged.drained"]["paged"] > 0


# Pages


def test_held_messages_return_to_the_front_of_a_paged_queue(drain):
    messages = drain("/queue/paged.held")

    assert deliveries(messages) == [(each, 1 + (int(each) < 5)) for each in bodies([0, *range(2, 200)])]
    assert all(AWKWARD.items() <= message.headers.items() for message in messages)


def test_priorities_hold_across_pages(producer, subscriber):
    producer.send("/queue/paged.ranked", "new", {"priority": 5})
    producer.send("/queue/paged.ranked", "end", {"priority": 0})

    old = bodies(sorted(range(150), key=priority_of, reverse=True))
    assert texts(subscriber("/queue/paged.ranked").until("end")) == [*old[:50], "new", *old[50:]]


def test_paged_messages_expire_when_they_are_due(drain):
    assert texts(drain("/queue/DLQ.paged.mortal")) == bodies(range(0, 90, 3))
    assert [(int(each.text), int(each["expires"])) for each in drain("/queue/paged.mortal")] == [
        (number, FAR_OFF if number % 3 == 1 else 0) for number in range(90) if number % 3
    ]


def test_each_paged_group_goes_to_one_consumer_in_order(subscriber):
    workers = [subscriber("/queue/paged.grouped", EACH, {"prefetch-count": 2}) for _ in range(2)]

    shares = work(workers, 80)

    for group in range(4):
        parts = [[each.text for each in share if each["JMSXGroupID"] == str(group)] for share in shares]
        assert sorted(parts) == [[], bodies(range(group, 80, 4))]


def test_paged_messages_stay_replaced_and_can_be_replaced(producer, drain):
    for number in (1, 40, 17):
        producer.send("/queue/paged.replaced", f"third {number}", {"replace-id": number})

    found = texts(drain("/queue/paged.replaced"))

    newer = ["second 0", "second 18", "third 1", "third 17", "third 40"]
    assert sorted(each for each in found if not each.isdigit()) == newer
    assert [each for each in found if each.isdigit()] == bodies(sorted({*range(80)} - {0, 1, 17, 18, 40}))


def test_max_bytes_counts_what_is_in_pages_and_not_what_was_replaced(connect, producer, subscriber):
    room = 10_000 - 79 * 100 - 10
    refusal = connect().refused("SEND", {"destination": "/queue/paged.light"}, "n" * (room + 1))
    assert "max_bytes is 10000" in refusal["message"]

    producer.send("/queue/paged.light", "n" * room)

    found = texts(subscriber("/queue/paged.light").until("n" * room))
    assert found == [*bodies([*range(5), *range(6, 80)]), "s" * 10]


def test_a_declared_byte_limit_drops_the_oldest_from_a_page(broker, producer, subscriber):
    producer.send_all("/queue/paged.ring", bodies([80, 81]))

    eventually(lambda: broker.api.depths("paged.ring") == (80, 0, 0))
    assert texts(subscriber("/queue/paged.ring").messages(80)) == bodies(range(2, 82))


def test_a_durable_subscription_s_pages_are_read(producer, subscriber):
    producer.send("/topic/paged", "end")

    assert texts(subscriber("/topic/paged", headers=PAGED_DURABLE).until("end")) == bodies(range(60))


def test_the_pages_of_emptied_queues_are_deleted(rig, opened):
    """It takes all the samples at once, since a page is deleted only after some seconds."""
    brokers = [opened[sample] for sample in SINCE_FORMAT_2]
    for broker in brokers:
        assert texts(rig.subscriber(broker, "/queue/paged.drained").messages(60)) == bodies(range(60))
        assert broker.api.do("POST", "queues/paged.purged/purge") == {"count": 60}

    def left_over(broker):
        files, queues = {file.name for file in broker.pages.glob("*/*")}, queues_of(broker)
        return {name for name, pages in broker.scene["pages_of"].items() if files & {*pages}} - {
            name for name, queue in queues.items() if queue["ready"]
        }

    for broker in brokers:
        assert {"paged.drained", "paged.purged"} <= broker.scene["pages_of"].keys()
        eventually(lambda: not left_over(broker), 30)  # noqa: B023
        assert b"page" not in broker.api.ask("GET", "/healthz").body


# Declarations. No frame here repeats one. That of x-max-length is in test_at_rest.py.


def test_x_max_length_bytes(producer, subscriber):
    producer.send("/queue/declared.bytes", "end")

    assert texts(subscriber("/queue/declared.bytes").until("end")) == ["bbbb"]


def test_x_overflow(connect, producer, subscriber):
    producer.send("/queue/declared.rejects", "3")

    assert "is full" in connect().refused("SEND", {"destination": "/queue/declared.rejects"})["message"]
    assert texts(subscriber("/queue/declared.rejects").messages(3)) == ["1", "2", "3"]


def test_x_message_ttl(producer, subscriber):
    before = now_ms()
    producer.send("/queue/declared.ttl", "new")

    old, new = subscriber("/queue/declared.ttl").messages(2)

    assert (old.text, new.text) == ("old", "new")
    assert THEN * 1000 <= int(old["expires"]) - CENTURY < before <= int(new["expires"]) - CENTURY <= now_ms()


def test_x_expires(broker):
    """The one that is left is empty, and has been idle for far longer than `idle_queue_time`."""
    assert broker.scene["queues"]["declared.lapsed"]["ready"] == 1
    assert {"declared.lapsed", "declared.lasting"} & queues_of(broker).keys() == {"declared.lasting"}


def test_x_max_priority(producer, subscriber):
    producer.send("/queue/declared.ranked", "new", {"priority": 5})

    assert texts(subscriber("/queue/declared.ranked").messages(3)) == ["high", "new", "low"]


def test_x_dead_letter_routing_key(subscriber):
    worker = subscriber("/queue/declared.source", EACH)

    worker.nack(worker.message(), {"requeue": "false"})

    letters = subscriber("/queue/declared.grave").messages(3)
    assert texts(letters) == ["dead", "stale", "alive"]
    assert {each["original-destination"] for each in letters} == {"/queue/declared.source"}


def test_auto_delete(broker, subscriber):
    consumer = subscriber("/queue/declared.fleeting", EACH)
    assert deliveries(consumer.messages(2)) == [("1", 2), ("2", 2)]

    consumer.disconnect()

    eventually(lambda: "declared.fleeting" not in queues_of(broker))


def numbered(messages):
    return [(each.text, int(each["x-stream-offset"])) for each in messages]


def test_a_queue_s_name_stands_for_its_stream_whose_numbers_go_on(producer, subscriber):
    producer.send("/queue/declared.log", "d")

    by_own_name = subscriber("/stream/declared.log", headers={"offset": "first"})
    by_number = subscriber("/amq/queue/declared.log", headers={"x-stream-offset": "offset=2"})

    assert numbered(by_own_name.messages(4)) == [("a", 0), ("b", 1), ("c", 2), ("d", 3)]
    assert numbered(by_number.messages(2)) == [("c", 2), ("d", 3)]


def test_x_max_age(broker, producer, subscriber):
    eventually(lambda: broker.api.items("streams", glob="declared.aged")[0]["trimmed"] == 3)

    producer.send("/queue/declared.aged", "d")

    reader = subscriber("/queue/declared.aged", headers={"x-stream-offset": "first"})
    assert numbered([reader.message()]) == [("d", 3)]


def test_a_queue_of_an_artemis_address_goes_on_collecting(producer, subscriber):
    producer.send("/topic/sales", "to the topic")
    producer.send("sales", "to the bare name")

    assert texts(subscriber("sales::billing").messages(3)) == ["old", "to the topic", "to the bare name"]


# Jobs


def test_a_suspect_is_dead_lettered_at_its_next_crash(subscriber, drain):
    """Only a message that its worker holds alone is charged, so this shows that the others were withheld."""
    worker = subscriber("/queue/fragile", EACH)
    assert deliveries([suspect := worker.message()]) == [("poison", 3)]
    assert "hoofbeat-crashes" not in suspect

    worker.drop()

    assert texts(subscriber("/queue/fragile").messages(2)) == ["good 1", "good 2"]
    letter = subscriber("/queue/DLQ.fragile").message()
    assert (letter.text, "delivered 3 times" in letter["dlqDeliveryFailureCause"]) == ("poison", True)


def test_a_group_s_retries_return_in_order_and_one_that_is_not_due_holds_its_group(
    broker, producer, subscriber
):
    producer.send("/queue/retrying", "end")
    consumer = subscriber("/queue/retrying")
    assert deliveries(consumer.until("end")) == [("a1", 2), ("a2", 2), ("a3", 1), ("c1", 1)]
    (waiting,) = broker.api.items("queues/retrying/messages", state="delayed")
    assert waiting["body"] == "b1"

    broker.api.output("remove", "retrying", waiting["id"], "--yes")

    assert consumer.message().text == "b2"


def test_messages_that_were_held_ready_or_delayed_can_be_replaced(broker, producer, consumer):
    """Format 2 did not record that a held message had been overtaken, so it comes back beside the newer."""
    assert texts(browse(consumer, "/queue/latest")) == ["held 1", "overtaken 1", "overtaken 2", "ready 1"]

    for key in ("held", "overtaken", "ready", "delayed"):
        producer.send("/queue/latest", f"{key} 3", {"replace-id": key})

    found = texts(browse(consumer, "/queue/latest"))
    assert found == ["held 3", "ready 3", "overtaken 3", "delayed 3"]
    assert broker.api.depths("latest") == (4, 0, 0)


def test_imports_go_on_from_their_checkpoints(broker):
    assert broker.api.output("import", "imported", feed=lines("abcx")) == "imported 1 message\n"
    answer = broker.api.do("POST", "queues/imported/import", lines("dey"), job="nightly")

    assert answer == {"count": 1, "skipped": 2}
    assert broker.api.bodies("imported") == [*"abcdexy"]
