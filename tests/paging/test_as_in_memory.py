"""A queue that is in pages behaves as one in Redis does."""

import json
import random
import time

import pytest

from tests.support.backlog import bodies, pages_in
from tests.support.calls import at
from tests.support.servers import eventually
from tests.support.talk import EACH, ONE_AT_A_TIME, browse, send_each, work
from tests.support.wire import now_ms, texts


@pytest.mark.slow
def test_it_drains_in_order_and_leaves_nothing(backlogs, subscriber, name, queue, redis, page_store):
    sent = backlogs.fill(name, 500)
    assert backlogs.api.depths(name) == (500, 0, 0)
    assert redis.client.llen(f"hb:queue:{{{name}}}") <= 20
    assert len(pages_in(page_store, name)) > 30

    assert texts(work([subscriber(queue, EACH)], 500)[0]) == sent

    eventually(lambda: not pages_in(page_store, name), 20)
    assert {key.split(":")[1] for key in redis.keys(f"*{name}*")} <= {"meta", "holders", "demand"}
    assert backlogs.figures(name)["paged"] == 0


def test_workers_on_two_nodes_share_it(backlogs, subscriber, name, queue):
    sent = backlogs.fill(name, 400)

    shares = [texts(share) for share in work([subscriber(queue, EACH, ONE_AT_A_TIME) for _ in "ab"], 400)]

    assert all(share and share == sorted(share) for share in shares)
    assert sorted(shares[0] + shares[1]) == sent


@pytest.mark.slow
def test_what_is_requeued_or_retried_goes_to_the_front(backlogs, subscriber, name, queue):
    sent = backlogs.fill(name, 300)
    holder = subscriber(queue, EACH, {"activemq.prefetchSize": 100})
    holder.nack(holder.messages(100)[0], {"x-delay": 1500})
    holder.message()
    holder.disconnect()
    eventually(lambda: backlogs.api.depths(name) == (300, 0, 0))
    backlogs.await_paging(name)

    assert texts(work([subscriber(queue, EACH)], 300)[0]) == sent


def test_its_age_is_its_oldest_message_s(backlogs, name):
    began = time.monotonic()
    backlogs.fill(name, 100)
    time.sleep(1)
    backlogs.producer.send_all(f"/queue/{name}", bodies(100))
    backlogs.await_paging(name)

    assert 1 <= backlogs.figures(name)["oldest_age"] <= time.monotonic() - began + 0.1


def test_activemq_s_tools_see_its_whole_size(backlogs, name):
    backlogs.fill(name, 100)
    bean = (
        f"org.apache.activemq:type=Broker,brokerName=localhost,destinationType=Queue,destinationName={name}"
    )

    assert backlogs.api.do("GET", f"/api/jolokia/read/{bean}/QueueSize")["value"] == 100


@pytest.mark.parametrize("policy", ["short", "light"])
def test_a_cap_counts_what_is_paged(backlogs, connect, name, policy):
    backlogs.fill(name := f"{policy}.{name}", 300)

    assert "is full" in connect().refused("SEND", {"destination": f"/queue/{name}"}, "x")["message"]
    backlogs.api.do(
        "POST", f"queues/{name}/remove", {"id": backlogs.api.items(f"queues/{name}/messages")[50]["id"]}
    )
    connect().send(f"/queue/{name}", bodies(1)[0])
    assert "is full" in connect().refused("SEND", {"destination": f"/queue/{name}"}, "x")["message"]


def test_a_ring_drops_its_oldest_from_pages(backlogs, subscriber, name):
    backlogs.fill(name := f"ring.{name}", 300)

    backlogs.producer.send_all(f"/queue/{name}", bodies(120, 300))

    assert texts(work([subscriber(f"/queue/{name}", EACH)], 300)[0]) == bodies(300, 120)
    assert backlogs.figures(name)["totals"]["dropped"] == 120


def test_messages_expire_in_pages(backlogs, name):
    end = now_ms() + 3000
    sent = backlogs.fill(
        name, 300, lambda number: {"expires": end} if 100 <= number < 250 and number % 5 else {}
    )

    eventually(lambda: backlogs.api.depths(name) == (180, 0, 0), 20)

    expired = [body for body in sent[100:250] if int(body) % 5]
    # On a Cluster, dead letters reach their queue a moment after they leave their own.
    eventually(lambda: backlogs.api.depths(f"DLQ.{name}")[0] >= len(expired))
    assert backlogs.api.bodies(f"DLQ.{name}", limit=1000) == expired
    assert backlogs.api.bodies(name, limit=1000) == sorted({*sent} - {*expired})


def test_priorities_keep_their_order(backlogs, subscriber, name):
    sent = backlogs.fill(name := f"ranked.{name}", 300, lambda number: {"priority": 2 + 2 * (number % 3)})

    received = texts(work([subscriber(f"/queue/{name}", EACH)], 300)[0])

    assert received == sorted(sent, key=lambda body: -(int(body) % 3))


@pytest.mark.parametrize("wanted", ["n >= 50 AND n < 350", "n = 390 OR n = 200", "third = 1"])
def test_a_selector_takes_from_the_middle(backlogs, subscriber, name, queue, wanted):
    sent = backlogs.fill(name, 400, lambda number: {"n": number, "third": number % 3})
    matching = backlogs.api.bodies(name, limit=1000, selector=wanted)

    assert texts(work([subscriber(queue, EACH, {"selector": wanted})], len(matching))[0]) == matching

    rest = sorted({*sent} - {*matching})
    eventually(lambda: backlogs.api.depths(name) == (len(rest), 0, 0))
    last = subscriber(queue, EACH, {"selector": "n = 399"})
    assert last.message().text == rest.pop()
    assert texts(work([subscriber(queue, EACH)], len(rest))[0]) == rest


@pytest.mark.slow
def test_workers_on_one_node_get_their_groups_in_order(backlogs, rig, here, producer, name):
    """A take can then span two segments, of which the second closes its gaps as it becomes the first."""
    names = [f"{name}.{number}" for number in range(30)]
    for each in names:
        send_each(producer, f"/queue/{each}", [(body, {"JMSXGroupID": int(body) % 4}) for body in bodies(80)])

    for number, each in enumerate(names):
        backlogs.await_paging(each)
        workers = [rig.connect(here), rig.connect(here)]
        for worker in workers:
            worker.subscribe(f"/queue/{each}", EACH, {"prefetch-count": 2 + number % 2})
        shares = work(workers, 80)
        for group in range(4):
            parts = [[int(m.text) for m in share if m["JMSXGroupID"] == str(group)] for share in shares]
            assert sorted(parts) == [[], [*range(group, 80, 4)]]


@pytest.mark.slow
def test_a_few_expiries_leave_their_pages_as_they_are(backlogs, subscriber, drain, name, queue, page_store):
    soon = {"expires": now_ms() + 3000, "persistent": "true"}
    later = {"expires": now_ms() + 3500, "persistent": "true", "replace-id": "key"}
    expiring = {50: soon, 51: later, 130: soon, 210: soon}
    sent = backlogs.fill(name, 300, lambda number: expiring.get(number, {}))
    pages = pages_in(page_store, name)

    eventually(lambda: backlogs.figures(name)["totals"]["expired"] == 4, 15)

    assert {each.name for each in pages} <= {each.name for each in pages_in(page_store, name)}
    assert backlogs.api.depths(name) == (296, 0, 0)
    assert sorted(texts(drain(f"/queue/DLQ.{name}"))) == [sent[number] for number in expiring]
    assert texts(work([subscriber(queue, EACH)], 296)[0]) == [x for x in sent if int(x) not in expiring]


def test_other_groups_flow_past_one_that_is_stuck(backlogs, subscriber, name):
    name = f"strict.{name}"
    sent = backlogs.fill(name, 400, lambda number: {"JMSXGroupID": "stuck" if number < 200 else number % 7})
    stuck = subscriber(f"/queue/{name}", EACH, ONE_AT_A_TIME)
    first = stuck.message()

    others = texts(work([subscriber(f"/queue/{name}", EACH)], 200)[0])
    stuck.ack(first)

    assert sorted(others, key=lambda body: int(body) % 7) == sorted(
        sent[200:], key=lambda body: int(body) % 7
    )
    assert texts(work([stuck], 199)[0]) == sent[1:200]


def test_browsing_and_export_show_all_and_bring_little_back(backlogs, connect, name, queue):
    sent = backlogs.fill(name, 600)

    assert texts(browse(connect(), queue)) == sent
    assert [line["body"] for line in backlogs.api.ask("GET", f"queues/{name}/export").lines] == sent
    assert backlogs.figures(name)["paged"] > 300


@pytest.mark.parametrize("selector", ["", "third = 1", "n > 30 AND n < 270"])
def test_a_move_takes_just_what_it_names(backlogs, name, selector):
    sent = backlogs.fill(name, 300, lambda number: {"n": number, "third": number % 3})
    chosen = backlogs.api.bodies(name, limit=1000, selector=selector)

    moved = backlogs.api.do("POST", f"queues/{name}/move", {"to": f"to.{name}", "selector": selector})

    assert moved["count"] == len(chosen) > 0
    assert backlogs.api.bodies(f"to.{name}", limit=1000) == chosen
    assert backlogs.api.bodies(name, limit=1000) == sorted({*sent} - {*chosen})


@pytest.mark.parametrize(("method", "path"), [("POST", "/purge"), ("DELETE", "")])
@pytest.mark.slow
def test_purging_and_deleting_leave_nothing(backlogs, name, queue, redis, page_store, drain, method, path):
    backlogs.fill(name, 300, lambda number: {"replace-id": number})

    backlogs.api.do(method, f"queues/{name}{path}", {})

    eventually(lambda: not pages_in(page_store, name), 20)
    assert {key.split(":")[1] for key in redis.keys(f"*{name}*")} <= {"meta"}
    assert drain(queue) == []


def test_a_message_in_a_page_is_replaced(backlogs, subscriber, name, queue):
    sent = backlogs.fill(name, 200, lambda number: {"replace-id": number})
    replaced = [0, 7, *range(50, 100), 150]

    send_each(backlogs.producer, queue, [(f"new {number}", {"replace-id": number}) for number in replaced])

    assert backlogs.api.depths(name) == (200, 0, 0)
    kept = [body for body in sent if int(body) not in replaced]
    assert texts(work([subscriber(queue, EACH)], 200)[0]) == kept + [f"new {number}" for number in replaced]


def test_all_the_messages_with_one_key_are_cancelled_in_pages(backlogs, subscriber, name, queue):
    sent = bodies(200)
    lines = [json.dumps({"body": body, "headers": {"replace-id": str(int(body) % 2)}}) for body in sent]
    backlogs.api.do("POST", at(queue, "/import"), "\n".join(lines).encode())
    backlogs.await_paging(name)

    backlogs.producer.send(queue, "", {"cancel-id": "0"})

    assert backlogs.api.depths(name) == (100, 0, 0)
    assert texts(work([subscriber(queue, EACH)], 100)[0]) == sent[1::2]


def test_native_pushes_are_paged_and_keep_their_order(backlogs, subscriber, name, queue, redis):
    sent = bodies(400)
    redis.client.lpush(f"hb:queue:{{{name}}}", *sent[:200])
    backlogs.await_paging(name)
    backlogs.producer.send(queue, sent[200])
    redis.client.lpush(f"hb:queue:{{{name}}}", *sent[201:])

    assert texts(work([subscriber(queue, EACH)], 400)[0]) == sent


def test_a_raw_queue_stays_in_redis(backlogs, name, redis):
    backlogs.producer.send_all(f"/queue/raw.{name}", bodies(300))
    backlogs.fill(name, 100)

    assert redis.client.llen(f"hb:queue:{{raw.{name}}}") == 300


def test_durables_virtual_topics_and_dead_letters_are_paged(backlogs, durable, subscriber, name):
    topic, virtual = f"/topic/VirtualTopic.{name}", f"Consumer.a.VirtualTopic.{name}"
    durable(topic).disconnect()
    backlogs.api.do("PUT", f"queues/{virtual}")
    backlogs.producer.send_all(topic, sent := bodies(200))
    backlogs.await_paging(virtual)
    eventually(
        lambda: any(name in each["id"] and each["queue"]["paged"] for each in backlogs.api.items("durables"))
    )

    assert texts(work([durable(topic)], 200)[0]) == sent
    refuser = subscriber(f"/queue/{virtual}", "client")
    refuser.nack(refuser.messages(200)[-1], {"requeue": "false"})
    backlogs.await_paging(f"DLQ.{virtual}")
    assert backlogs.api.do("POST", f"queues/DLQ.{virtual}/retry", {})["count"] == 200
    assert texts(refuser.messages(200)) == sent


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_any_mix_of_operations_keeps_the_queue_as_a_list_would(backlogs, subscriber, name, queue, seed):
    chance, model, made, api = random.Random(seed), [], 0, backlogs.api
    for _ in range(25):
        count, low = chance.randint(1, 120), chance.randint(made - len(model) - 20, made)
        within = [body for body in model if low <= int(body) < low + count and int(body) % 4]
        selector = f"n >= {low} AND n < {low + count} AND quarter > 0"
        match chance.choice(["send", "send", "take", "hold", "select", "remove"]) if model else "send":
            case "send":
                new, made = bodies(count, made), made + count
                send_each(backlogs.producer, queue, [(b, {"n": int(b), "quarter": int(b) % 4}) for b in new])
                model += new
                time.sleep(0.3)
            case "take" | "hold" as action:
                worker = subscriber(queue, "client", {"activemq.prefetchSize": count})
                held = worker.messages(min(count, len(model)))
                assert texts(held) == model[:count]
                if action == "take":
                    worker.ack(held[-1])
                    del model[:count]
                worker.disconnect()
            case "select":
                worker = subscriber(queue, EACH, {"selector": selector})
                assert texts(work([worker], len(within))[0]) == within
                worker.disconnect()
                model = sorted({*model} - {*within})
            case "remove":
                assert api.do("POST", f"queues/{name}/remove", {"selector": selector})["count"] == len(within)
                model = sorted({*model} - {*within})
        assert api.depths(name) == (len(model), 0, 0)
    assert api.bodies(name, limit=10_000) == model


@pytest.mark.slow
def test_a_retry_returns_behind_earlier_messages_of_its_group_that_are_in_pages(
    backlogs, subscriber, name, queue
):
    sent = backlogs.fill(name, 300, lambda number: {"JMSXGroupID": "g"})
    leaver = subscriber(queue, EACH)
    held = leaver.messages(300)
    leaver.nack(held[280], {"x-delay": 6500})  # By then what is requeued has been paged out.
    leaver.disconnect()
    eventually(lambda: backlogs.api.depths(name) == (300, 0, 0), 30)

    assert texts(work([subscriber(queue, EACH)], 300)[0]) == sent
