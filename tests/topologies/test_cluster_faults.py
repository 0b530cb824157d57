"""Faults at the worst moments of the work that spans a cluster's slots."""

import contextlib
import itertools
import time

import pytest
from redis.crc import REDIS_CLUSTER_HASH_SLOTS as SLOTS

from broker.model.job import JOBS
from broker.store.keys import Keys
from tests.support.cluster import queue_key, slot_of
from tests.support.rig import Rig
from tests.support.servers import eventually
from tests.support.wire import Silence, encode, texts

KEYS = Keys("hb", cluster=True)
LONG = "60s"  # a lease or a timeout that must play no part


@pytest.fixture(scope="module")
def proxied(tmp_path_factory):
    """A cluster whose shards each announce a proxy's port as their own."""
    with Rig(tmp_path_factory.mktemp("proxied")) as rig:
        cluster = rig.cluster(appendfsync="no")
        for server in cluster.primaries:
            server.proxy = rig.proxy(server)
            server.client.config_set("cluster-announce-port", server.proxy.port)
        ports = {server.proxy.port for server in cluster.primaries}
        for server in cluster.primaries:
            eventually(lambda: {row[2][1] for row in server.cluster("SLOTS")} == ports, 30)  # noqa: B023
        yield cluster


@pytest.fixture
def cluster(proxied):
    for server in proxied.primaries:
        server.client.flushall()
    return proxied


@pytest.fixture
def home(cluster):
    return cluster.owner_of(KEYS.home)


@pytest.fixture
def others(cluster, home):
    return [server for server in cluster.primaries if server is not home]


@pytest.fixture
def start(rig, cluster):
    """start(**settings) is a node that has finished its first look at every slot."""

    def looks():
        stats = (server.client.info("commandstats") for server in cluster.primaries)
        return sum(each.get("cmdstat_exists", {}).get("calls", 0) for each in stats)

    def start(**settings):
        before = looks()
        node = rig.broker(redis=cluster.url, **{"lease": LONG, "redis_timeout": LONG, **settings})
        eventually(lambda: looks() >= before + SLOTS, 30)
        return node

    return start


def op(name):
    return f'"op":"{name}"'.encode()


def virtual_queue_on(cluster, server):
    """A virtual topic, and a consumer's queue of it that lives on this shard."""
    queue = cluster.queue_on(server, "/queue/Consumer.A.VirtualTopic.t")
    return queue.replace("/queue/Consumer.A.", "/topic/"), queue


def bind(rig, node, queue):
    rig.subscriber(node, queue).disconnect()


def waiting_in(rig, node, queue):
    client = rig.connect(node)
    client.send(queue, "end")
    client.subscribe(queue)
    return client.until("end")


def send_together(client, *sends):
    """In one write. Returns the answer to the last."""
    *first, (headers, body) = sends
    last = encode("SEND", {**headers, "receipt": "last"}, body)
    client.write(b"".join(encode("SEND", *send) for send in first) + last)
    return client.reply()


def reply_if_any(client, patience=1):
    with contextlib.suppress(Silence):
        return client.read(patience)


@contextlib.contextmanager
def full(server):
    server.client.config_set("maxmemory", 1)
    try:
        yield
    finally:
        server.client.config_set("maxmemory", "1gb")


# Letters


def test_subscriber_gets_what_follows_its_receipt_while_another_node_carries_its_route(
    rig, cluster, home, others, start
):
    first, second = start(), start()
    topic, queue = virtual_queue_on(cluster, others[0])
    subscribe = {"id": "s", "destination": queue, "receipt": "r"}
    consumer, rival = rig.connect(first), rig.connect(second)
    look = others[0].proxy.catch_request(op("outgoing"))
    consumer.post("SUBSCRIBE", subscribe)
    look.wait()
    finish = home.proxy.catch_request(op("finish"))
    rival.post("SUBSCRIBE", subscribe)
    finish.wait()
    look.release()

    if not reply_if_any(consumer):
        finish.release()
        consumer.reply()
    rig.connect(first).send(topic, "after the receipt")
    finish.release()
    rival.reply()

    assert texts(consumer.gather() + rival.gather()) == ["after the receipt"]


# A topic's dedupe-ids


def test_a_copy_keeps_its_place_among_what_is_sent_straight_to_its_queue(rig, cluster, others, start):
    node = start()
    topic, queue = virtual_queue_on(cluster, others[0])
    bind(rig, node, queue)

    send_together(
        rig.connect(node),
        ({"destination": queue, "dedupe-id": "1"}, "1"),
        ({"destination": topic, "dedupe-id": "2"}, "2"),
        ({"destination": topic, "dedupe-id": "2"}, "repeat"),
        ({"destination": queue}, "3"),
        ({"destination": topic, "dedupe-id": "4"}, "4"),
        ({"destination": queue}, "5"),
    )

    assert texts(waiting_in(rig, node, queue)) == ["1", "2", "3", "4", "5"]


def test_repeats_need_no_room_in_a_collecting_queue(rig, cluster, others, start):
    topic, queue = virtual_queue_on(cluster, others[0])
    node = start(config=f'[[queues]]\nmatch = "{queue}"\nmax_length = 2\n')
    bind(rig, node, queue)
    producer = rig.connect(node)
    first, second, third = (({"destination": topic, "dedupe-id": each}, each) for each in "abc")

    assert send_together(producer, first).command == "RECEIPT"
    assert send_together(producer, first, first, first, second).command == "RECEIPT"
    assert send_together(producer, second, first)["duplicate"] == "true"
    assert "is full" in send_together(producer, first, third)["message"]

    consumer = rig.subscriber(node, queue)
    assert texts(consumer.messages(2)) == ["a", "b"]
    assert "duplicate" not in send_together(rig.connect(node), third)
    assert consumer.message().text == "c"


def test_a_collecting_queues_cap_holds_while_a_copy_is_on_its_way(rig, cluster, others, start):
    topic, queue = virtual_queue_on(cluster, others[0])
    config = f'[[queues]]\nmatch = "{queue}"\nmax_length = 1\n'
    node, other_node = start(config=config), start(config=config)
    bind(rig, node, queue)
    producer, rival = rig.connect(node), rig.connect(other_node)
    finish = others[0].proxy.catch_request(op("finish"))
    producer.post("SEND", {"destination": topic, "dedupe-id": "1", "receipt": "r"}, "copy")
    finish.wait()

    assert "is full" in rival.refused("SEND", {"destination": queue}, "straight")["message"]
    finish.release()
    assert producer.reply().command == "RECEIPT"
    assert others[0].client.llen(queue_key(queue)) == 1


def test_whoever_finishes_a_dead_nodes_commit_skips_its_repeats(rig, cluster, others, start):
    doomed, survivor = start(lease="1s"), start(lease="1s")
    topic, queue = virtual_queue_on(cluster, others[0])
    bind(rig, survivor, queue)
    producer = rig.connect(doomed)
    producer.send(topic, "old", {"dedupe-id": "old"})
    finish = others[0].proxy.catch_request(op("finish"))
    ids = "old", "new", "new", "newer"
    producer.write(b"".join(encode("SEND", {"destination": topic, "dedupe-id": each}, each) for each in ids))
    finish.wait()

    doomed.kill()
    finish.cut()

    eventually(lambda: not others[0].keys("hb:part:*"), 20)
    assert texts(waiting_in(rig, survivor, queue)) == ["old", "new", "newer"]


def test_full_shard_posts_the_right_messages_or_refuses_them(rig, cluster, home, start):
    node = start()
    for number in itertools.count():
        consumer = rig.connect(node, headers={"client-id": f"c{number}"})
        headers = {"activemq.subscriptionName": "d", "selector": "wanted = 'yes'"}
        consumer.subscribe("/topic/t", headers=headers)
        if not home.keys(f"hb:meta:*c{number}*"):
            break
        consumer.unsubscribe("s1", {"activemq.subscriptionName": "d"})

    with full(home):
        answer = send_together(
            rig.connect(node),
            ({"destination": "/topic/t", "wanted": "yes", "dedupe-id": "1"}, "1"),
            ({"destination": "/topic/t", "wanted": "no"}, "unwanted"),
            ({"destination": "/topic/t", "wanted": "yes"}, "2"),
        )

    assert texts(consumer.gather()) == (["1", "2"] if answer.command == "RECEIPT" else [])


# Crossings


def test_lost_reply_to_a_prepare_leaves_no_keys(rig, cluster, others, start):
    node = start(idle_queue_time="300ms")
    deciding, preparing = map(cluster.queue_on, others)
    client = rig.connect(node)
    trap = others[1].proxy.catch_reply(op("prepare"))
    client.post("SEND", {"destination": f"{deciding},{preparing}"}, "x")
    trap.wait()
    trap.cut()
    assert client.reply().command == "ERROR"

    with contextlib.suppress(AssertionError):
        eventually(lambda: not others[0].keys(), 5)
    assert {key: others[0].client.hgetall(key) for key in others[0].keys("hb:lease:*")} == {}


def test_sends_that_timed_out_before_they_began_are_dropped(rig, cluster, others, start):
    node = start(redis_timeout="500ms")
    deciding, preparing = map(cluster.queue_on, others)
    rig.connect(node).send(deciding, "before")
    with cluster.half_moved(slot := slot_of(queue_key(deciding)), others[1]):
        rig.connect(node).refused("SEND", {"destination": deciding}, "finds the outage")
        for _ in range(3):
            rig.connect(node).refused("SEND", {"destination": f"{deciding},{preparing}"}, "refused")
    eventually(lambda: node.events("Redis is back"))
    rig.connect(node).send(f"{deciding},{preparing}", "accepted")
    cluster.move_slot(slot, others[0])

    assert texts(waiting_in(rig, node, preparing)) == ["accepted"]


def test_cap_holds_against_crossings_that_overlap(rig, cluster, others, start):
    deciding, capped = cluster.queue_on(others[0]), cluster.queue_on(others[1], "/queue/capped")
    node = start(config=f'[[queues]]\nmatch = "{capped}"\nmax_length = 1\n')
    clients = [rig.connect(node) for _ in range(5)]
    with node.paused():
        for client in clients:
            client.post("SEND", {"destination": f"{deciding},{capped}", "receipt": "r"}, "x")
    for client in clients:
        client.reply()

    assert others[1].client.llen(queue_key(capped)) == 1


def test_repeating_message_is_not_held_up_by_another_ones_shard(rig, cluster, home, others, start):
    node = start()
    jobs = cluster.owner_of(KEYS.slot_of(JOBS))
    slow = next(server for server in others if server is not jobs)
    stuck, free = cluster.queue_on(slow), cluster.queue_on(home)
    producer, consumer = rig.connect(node), rig.subscriber(node, free)
    repeating = {"AMQ_SCHEDULED_PERIOD": 100, "AMQ_SCHEDULED_REPEAT": 1000}
    trap = slow.proxy.catch_request(op("prepare"))
    producer.send(stuck, "stuck", repeating)
    trap.wait()

    producer.send(free, "free", repeating)
    try:
        assert consumer.message(3).text == "free"
    finally:
        trap.release()


# A connection that waits for a slot


@pytest.fixture
def away(cluster, others):
    """A virtual topic's queue, whose slot is not served during the test."""
    _, queue = virtual_queue_on(cluster, others[0])
    slot = slot_of(queue_key(queue))
    with cluster.half_moved(slot, others[1]):
        yield queue
    cluster.move_slot(slot, others[0])


@pytest.fixture
def impatient(start):
    return start(redis_timeout="500ms")


def test_send_behind_a_binding_that_waits_is_answered(rig, cluster, home, impatient, away):
    client = rig.connect(impatient)
    client.post("SUBSCRIBE", {"id": "s", "destination": away})
    client.post("SEND", {"destination": cluster.queue_on(home), "receipt": "r"}, "x")

    assert client.read(6).command in ("RECEIPT", "ERROR")


def test_the_error_says_when_a_slot_is_half_moved(rig, impatient, away):
    error = rig.connect(impatient).refused("SEND", {"destination": away}, "x")

    assert "half moved" in error["message"]


def test_the_error_says_when_shards_disagree_about_a_slot(rig, cluster, others, impatient):
    owner, unaware = others
    queue = cluster.queue_on(owner)
    slot = slot_of(queue_key(queue))
    owner.cluster("SETSLOT", slot, "NODE", unaware.id)
    try:
        error = rig.connect(impatient).refused("SEND", {"destination": queue}, "x")
    finally:
        owner.cluster("SETSLOT", slot, "NODE", owner.id)

    assert f"slot {slot}: its servers disagree" in error["message"]


def test_messages_return_when_a_consumer_leaves_with_a_binding_that_waits(
    rig, cluster, home, impatient, away
):
    queue = cluster.queue_on(home)
    holder, _ = rig.holder(impatient, queue, ["held"])
    holder.post("SUBSCRIBE", {"id": "s", "destination": away})
    holder.drop()

    assert rig.subscriber(impatient, queue).message(6).text == "held"


def test_connect_with_a_client_id_is_refused_while_home_is_away(rig, cluster, home, others, impatient):
    client = rig.dial(impatient)
    with cluster.half_moved(KEYS.home, others[0]):
        client.post("CONNECT", {"client-id": "c"})
        answer = reply_if_any(client, 6)
    cluster.move_slot(KEYS.home, home)

    assert answer
    assert answer.command == "ERROR"


def test_written_messages_are_settled_while_another_subscription_waits(rig, cluster, home, impatient, away):
    queue = cluster.queue_on(home)
    consumer = rig.subscriber(impatient, queue)
    names, slot = (f"/queue/{number}" for number in itertools.count()), slot_of(queue_key(away))
    same_slot = next(name for name in names if slot_of(queue_key(name)) == slot)
    consumer.post("SUBSCRIBE", {"id": "s", "destination": same_slot})
    eventually(lambda: impatient.events("lost Redis"))
    rig.connect(impatient).send_all(queue, ["x"] * 5000)
    consumer.messages(5000)

    eventually(lambda: not home.keys("hb:pending:*"), 4)


# A node that stalls


def test_stalled_node_tells_a_consumer_that_has_no_credit(rig, cluster, others, start):
    queue = cluster.queue_on(others[0])
    # So many that the patrol does not come by.
    others[0].client.mset({f"other:{queue_key(queue)}:{n}": "" for n in range(200_000)})
    stalled, other = start(lease="1s"), start(lease="1s")
    holder, _ = rig.holder(stalled, queue, ["held"], {"activemq.prefetchSize": 1})
    with stalled.paused():
        assert rig.subscriber(other, queue).message().text == "held"

    assert holder.read(3).command == "ERROR"


def test_an_idle_slot_follows_a_silent_primarys_replacement(rig):
    cluster = rig.cluster(replicas=1)
    home = cluster.primary_of(cluster.shared("nodes"))
    deposed = next(primary for primary in cluster.primaries if primary is not home)
    queue, (heir,) = cluster.queue_on(deposed), cluster.replicas_of(deposed)
    producer = rig.connect(rig.broker(redis=cluster.url, lease="60s"))
    producer.send(queue, "before")
    time.sleep(2)

    with deposed.paused():
        eventually(lambda: heir.is_primary, 30)
        time.sleep(4)  # for the node to read the map of slots again
        producer.send(queue, "after")

    assert heir.client.llen(queue_key(queue)) == 2
