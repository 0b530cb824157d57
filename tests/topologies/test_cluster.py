"""Two nodes on a Redis Cluster of three shards, from the example in conf/."""

import itertools
import socket
import time

import pytest

from tests.support.calls import Api
from tests.support.cluster import queue_key, slot_of
from tests.support.layouts import Layout, runs_on
from tests.support.observe import refusal
from tests.support.servers import eventually
from tests.support.wire import DLQ, QUIET, encode, texts

EACH = "client-individual"
SHARDS = range(3)
POLICIES = """
[[queues]]
match = "/queue/capped.>"
max_length = 1
overflow = "reject"

[[queues]]
match = "/topic/capped.>"
max_length = 1
overflow = "reject"
"""


# The nodes' timeout is so long that whatever waits for a paused shard fails its test.
layout = runs_on(
    Layout(
        "shards",
        redis="cluster",
        config=POLICIES,
        http=True,
        settings={"redis_timeout": "10m", "lease": "2s"},
    )
)


@pytest.fixture(scope="module")
def cluster(redis):
    return redis


@pytest.fixture
def dial(rig, nodes):
    turns = itertools.cycle(nodes)
    return lambda: rig.dial(next(turns))


@pytest.fixture
def doomed(rig, cluster):
    """A third node, to kill."""
    return rig.broker(redis=cluster.url, lease="1s")


@pytest.fixture
def spread(cluster):
    """spread(form) fills in the {} so as to make a name for each shard. `tag` comes before it in its keys."""

    def name_on(primary, form, tag):
        names = map(form.format, itertools.count())
        return next(name for name in names if cluster.primary_of(queue_key(tag + name)) is primary)

    return lambda form, tag="": [name_on(primary, form, tag) for primary in cluster.primaries]


@pytest.fixture
def queues(spread, queue):
    """One on each shard."""
    return spread(queue + ".{}")


@pytest.fixture
def durables(spread, name):
    """The SUBSCRIBE headers of a durable subscription on each shard."""
    return [
        {"durable": "true", "auto-delete": "false", "x-queue-name": each}
        for each in spread(name + ".{}", "~durable/shared/")
    ]


@pytest.fixture
def contents(drain):
    return lambda queues: [texts(drain(queue)) for queue in queues]


def short(queue):
    return queue.removeprefix("/queue/")


def hold(client, queue, *bodies):
    client.send_all(queue, bodies)
    client.subscribe(queue, EACH)
    return client.messages(len(bodies))


def forward(client, messages, destinations, body):
    """Returns the transaction, still open."""
    transaction = client.begin()
    for message in messages:
        client.ack(message, transaction)
    for destination in destinations:
        client.send(destination, body, transaction)
    return transaction


def test_a_queue_lives_on_the_shard_that_has_its_slot(cluster, producer, queues, name):
    for queue in queues:
        producer.send(queue, "hay")

    for primary, queue in zip(cluster.primaries, queues, strict=True):
        assert primary.keys(f"hb:queue:*{name}*") == [queue_key(queue)]


# Transactions and order


@pytest.mark.parametrize(("ending", "left", "sent"), [("COMMIT", [], ["out"]), ("ABORT", ["in"], [])])
def test_a_transaction_spans_shards(consumer, spread, queue, queues, contents, ending, left, sent):
    sources = spread(queue + ".source{}")
    held = [message for source in sources for message in hold(consumer, source, "in")]

    consumer.call(ending, forward(consumer, held, queues, "out"))
    consumer.disconnect()

    assert contents(queues) == [sent] * 3
    assert contents(sources) == [left] * 3


@pytest.mark.parametrize("shard", SHARDS)
def test_a_full_queue_refuses_the_whole_transaction(
    producer, consumer, subscriber, spread, name, queue, queues, contents, shard
):
    sources, full = spread(queue + ".source{}"), spread(f"/queue/capped.{name}.{{}}")[shard]
    producer.send(full, "only")
    held = [message for source in sources for message in hold(consumer, source, "in")]

    error = consumer.refused("COMMIT", forward(consumer, held, [*queues, full, *queues], "out"))

    assert "full" in error["message"]
    for source in sources:
        assert subscriber(source).message()["redelivered"] == "true"
    assert contents(queues) == [[]] * 3
    reader = subscriber(full)
    assert reader.message().text == "only"
    producer.send(full, "there is room again")
    assert reader.message().text == "there is room again"


@pytest.mark.parametrize("shard", SHARDS)
def test_a_transaction_and_a_send_in_one_batch_cannot_both_take_the_last_place(
    rig, cluster, nodes, subscriber, spread, name, queues, contents, shard
):
    small = spread(f"/queue/capped.{name}.{{}}")[shard]
    blocker, sender, committer = (rig.connect(nodes[0]) for _ in range(3))
    transaction = forward(committer, [], [*queues, small], "committed")

    with cluster.primaries[shard].paused():
        blocker.post("SUBSCRIBE", {"id": 1, "destination": small, "selector": "never = 1"})
        blocker.expect_silence()  # its batch is stuck, so the next two frames share one
        sender.post("SEND", {"destination": small}, "sent")
        sender.expect_silence()
        committer.post("COMMIT", transaction)
        committer.expect_silence()

    [error] = committer.until_closed()
    assert "full" in error["message"]
    assert subscriber(small).message().text == "sent"
    assert contents(queues) == [[]] * 3


@pytest.mark.parametrize("paused", ["home", "another"])
def test_a_commit_that_a_killed_node_began_is_finished_or_undone(
    rig, cluster, doomed, subscriber, spread, queue, contents, paused
):
    home = cluster.primary_of("hb")
    slow = next(each for each in cluster.primaries if (each is home) == (paused == "home"))
    forwarders = []
    for number, source in enumerate(spread(queue + ".source{}")):
        client, targets = rig.connect(doomed), spread(f"{queue}.target{number}.{{}}")
        message, _ = hold(client, source, "in", "never acknowledged")
        forwarders.append((client, forward(client, [message], targets, "out"), source, targets))

    with slow.paused():
        for client, transaction, *_ in forwarders:
            client.post("COMMIT", {**transaction, "receipt": "commit"})
        client.expect_silence()
        doomed.kill()

    for *_, source, targets in forwarders:
        undone = subscriber(source).until("never acknowledged")
        assert texts(undone) in ([], ["in"])
        for target in [] if undone else targets:
            reader = subscriber(target, EACH)
            reader.ack(reader.message())
            reader.disconnect()
        assert contents(targets) == [[]] * 3


@pytest.mark.parametrize("shard", SHARDS)
def test_nothing_counts_after_a_refused_send(
    producer, subscriber, spread, name, queue, queues, contents, shard
):
    sources, full = spread(queue + ".source{}"), spread(f"/queue/capped.{name}.{{}}")[shard]
    producer.send(full, "only")
    held = [message for source in sources for message in hold(producer, source, "in")]
    frames = [
        *(encode("SEND", {"destination": each}, "before") for each in queues),
        encode("SEND", {"destination": full}, "one too many"),
        *(encode("SEND", {"destination": each, "receipt": "after"}, "after") for each in queues),
        *(encode("ACK", producer.naming(message)) for message in held),
    ]

    producer.write(b"".join(frames))

    assert [frame.command for frame in producer.until_closed()] == ["ERROR"]
    assert contents(queues) == [["before"]] * 3
    assert [subscriber(source).message().text for source in sources] == ["in"] * 3


def test_order_holds_while_a_connection_alternates_between_shards(producer, subscriber, queues):
    consumers = [subscriber(queue) for queue in queues]
    destinations = [*queues, ",".join(queues)] * 50

    producer.write(
        b"".join(
            encode("SEND", {"destination": destination, "receipt": number}, str(number))
            for number, destination in enumerate(destinations)
        )
    )

    assert [int(producer.reply()["receipt-id"]) for _ in destinations] == list(range(len(destinations)))
    for queue, consumer in zip(queues, consumers, strict=True):
        expected = [str(number) for number, each in enumerate(destinations) if queue in each.split(",")]
        assert texts(consumer.messages(len(expected))) == expected


# Features whose work spans shards


def test_rejected_and_expired_messages_are_dead_lettered(producer, subscriber, name, queues, contents):
    for queue in queues:
        producer.send(queue, "rejected", {"test": name})
        consumer = subscriber(queue, EACH)
        consumer.nack(consumer.message(), {"requeue": "false"})
        consumer.disconnect()
        producer.send(queue, "expired", {"test": name, "expiration": 1, "persistent": "true"})

    undertaker = subscriber(DLQ, headers={"selector": f"test = '{name}'"})

    letters = [(each["original-destination"], each.text) for each in undertaker.messages(6)]
    assert sorted(letters) == sorted(itertools.product(queues, ["rejected", "expired"]))
    assert contents(queues) == [[]] * 3
    undertaker.expect_silence()


def test_each_durable_subscription_gets_each_message_once(producer, subscriber, topic, durables):
    for durable in durables:
        subscriber(topic, headers=durable).disconnect()
    listener = subscriber(topic)

    producer.send_all(topic, "abc")
    for _ in range(2):
        producer.send(topic, "d", {"dedupe-id": "d"})
    producer.send(topic, "end")

    for consumer in [listener, *(subscriber(topic, headers=durable) for durable in durables)]:
        assert texts(consumer.until("end")) == list("abcd")


def test_a_full_durable_subscription_refuses_the_send_for_all(connect, subscriber, name, durables):
    topic, (lagging, *prompt) = f"/topic/capped.{name}", durables
    subscriber(topic, headers=lagging).disconnect()
    connect().send(topic, "fills it")
    consumers = [subscriber(topic, headers=durable) for durable in prompt]

    assert "full" in connect().refused("SEND", {"destination": topic}, "refused")["message"]

    consumers.append(subscriber(topic, headers=lagging))
    assert consumers[-1].message().text == "fills it"
    connect().send(topic, "fits")
    assert [consumer.message().text for consumer in consumers] == ["fits"] * 3


def test_a_virtual_topic_feeds_queues_on_every_shard(producer, subscriber, spread, name, contents):
    queues = spread(f"/queue/Consumer.g{{}}.VirtualTopic.{name}")
    for queue in queues:
        subscriber(queue).disconnect()

    producer.send_all(f"/topic/VirtualTopic.{name}", "abc")

    assert contents(queues) == [list("abc")] * 3


def test_a_dedupe_id_counts_for_each_destination(connect, queues, contents):
    def is_duplicate(destination):
        receipt = connect().request("SEND", {"destination": destination, "dedupe-id": "1"}, "once")
        assert receipt.command == "RECEIPT", receipt
        return "duplicate" in receipt

    assert not is_duplicate(queues[0])
    is_duplicate(",".join(queues))  # new to two of them
    assert all(map(is_duplicate, [*queues, ",".join(queues)]))
    assert contents(queues) == [["once"]] * 3


def test_a_broadcast_reaches_every_shard(producer, consumer, queue, queues, contents):
    for each in queues:
        producer.send(each, "own")
    frame = {"destination": f"{queue}.*", "broadcast": "true", "dedupe-id": "1"}

    assert consumer.request("SEND", frame, "all")["matched"] == "3"
    producer.call("SEND", frame, "all")

    assert contents(queues) == [["own", "all"]] * 3


def test_a_wildcard_finds_queues_on_every_shard(producer, subscriber, spread, queue, queues):
    for each in queues:
        producer.send(each, "old")
    consumer = subscriber(f"{queue}.*")
    for each in spread(queue + ".new{}"):
        producer.send(each, "new")

    assert sorted(texts(consumer.messages(6))) == ["new"] * 3 + ["old"] * 3


def test_delays_outlive_the_node_that_set_them(
    rig, doomed, subscriber, spread, queue, queues, topic, durables
):
    repeating = spread(queue + ".repeating{}")
    for durable in durables:
        subscriber(topic, headers=durable).disconnect()
    producer, delay = rig.connect(doomed), {"AMQ_SCHEDULED_DELAY": 700}
    for destination in (*queues, topic):
        producer.send(destination, "late", delay)
    for each in repeating:
        producer.send(each, "again", {**delay, "AMQ_SCHEDULED_REPEAT": 1, "AMQ_SCHEDULED_PERIOD": 50})

    doomed.kill()

    for consumer in [*map(subscriber, queues), *(subscriber(topic, headers=each) for each in durables)]:
        assert consumer.message().text == "late"
    for consumer in map(subscriber, repeating):
        assert texts(consumer.messages(2)) == ["again"] * 2


def test_a_temporary_queue_takes_replies_and_goes_with_its_connection(
    cluster, connect, subscriber, name, queues
):
    temporary = f"/temp-queue/reply{name}"
    caller = subscriber(temporary)
    for queue in queues:
        caller.send(queue, "ping", {"reply-to": temporary})
        server = subscriber(queue, EACH)
        request = server.message()
        server.commit(forward(server, [request], [request["reply-to"]], "pong"))
        assert caller.message().text == "pong"
    server.send(request["reply-to"], "next week", {"AMQ_SCHEDULED_DELAY": 604_800_000})
    assert cluster.keys(f"*reply{name}*")

    caller.drop()

    eventually(lambda: not cluster.keys(f"*reply{name}*"))
    connect().send(request["reply-to"], "too late")
    assert cluster.keys(f"*reply{name}*") == []


def test_streams_on_every_shard(cluster, producer, subscriber, name, queues):
    streams = [f"/stream/{short(queue)}" for queue in queues]
    followers = [subscriber(stream) for stream in streams]
    undertaker = subscriber(DLQ, headers={"selector": f"test = '{name}'"})

    producer.send(",".join(streams), "sent", {"test": name})

    for queue, stream, follower in zip(queues, streams, followers, strict=True):
        cluster.client.xadd(f"hb:stream:{{{short(queue)}}}", {"body": "added"})
        assert texts(follower.messages(2)) == ["sent", "added"]
        member = subscriber(stream, EACH, {"group": "g", "offset": "first"})
        sent, added = member.messages(2)
        member.ack(added)
        member.nack(sent, {"requeue": "false"})
        assert undertaker.message()["original-destination"] == stream


def test_a_native_push_is_delivered_from_every_shard(cluster, subscriber, spread, queue, queues):
    for each in queues:
        consumer = subscriber(each)
        cluster.client.lpush(queue_key(each), "awaited")
        assert consumer.message().text == "awaited"
    for each in spread(queue + ".unknown{}"):
        cluster.client.lpush(queue_key(each), "early")
        assert subscriber(each).message().text == "early"


def test_an_operator_lists_and_moves_across_shards(nodes, producer, name, queues, contents):
    api, names = Api(nodes[1]), [short(queue) for queue in queues]
    for queue, bodies in zip(queues, ["a", "bc", "def"], strict=True):
        producer.send_all(queue, bodies)

    listed = [(each["name"], each["ready"]) for each in api.items("queues", glob=f"{name}.*")]
    assert listed == sorted(zip(names, [1, 2, 3], strict=True))
    assert api.do("POST", f"queues/{names[1]}/move", {"to": names[0]}) == {"count": 2}
    assert api.do("POST", f"queues/{names[2]}/move", {"to": names[0]}) == {"count": 3}
    assert contents(queues) == [list("abcdef"), [], []]


def test_a_move_to_another_shard_stops_at_a_full_queue(nodes, producer, spread, name, queues):
    api, source, small = Api(nodes[0]), short(queues[0]), short(spread(f"/queue/capped.{name}.{{}}")[1])
    producer.send_all(source, "abc")

    assert api.ask("POST", f"queues/{source}/move", {"to": small}).status == 409

    assert (api.bodies(small), api.bodies(source)) == (["a"], ["b", "c"])


# Shards in trouble


def test_a_queue_waits_while_its_slot_is_half_moved(cluster, producer, consumer, connect, queues):
    moving, *others = queues
    [held] = hold(consumer, moving, "before")

    with cluster.half_moved(slot_of(queue_key(moving)), cluster.primaries[1]):
        producer.post("SEND", {"destination": moving, "receipt": "sent"}, "during")
        consumer.post("ACK", {**consumer.naming(held), "receipt": "acked"})
        for queue in others:
            assert texts(hold(connect(), queue, "elsewhere")) == ["elsewhere"]
        producer.expect_silence()

    assert [client.reply().command for client in (producer, consumer)] == ["RECEIPT"] * 2
    cluster.client.lpush(queue_key(moving), "after")
    assert texts(consumer.messages(2)) == ["during", "after"]


@pytest.mark.parametrize("shard", SHARDS)
def test_a_paused_shard_stalls_only_those_who_use_it(cluster, connect, subscriber, topic, queues, shard):
    slow, stalled = cluster.primaries[shard], queues.pop(shard)
    waiting, senders = subscriber(stalled), [connect(), connect()]  # a sender on each node

    with slow.paused():
        for sender in senders:
            sender.post("SEND", {"destination": stalled, "receipt": "sent"}, "stalled")
        for queue in queues:
            consumer = subscriber(queue, EACH)
            connect().send(queue, "prompt")
            consumer.ack(consumer.message())
        consumer.commit(forward(consumer, [], queues, "both"))
        assert consumer.message().text == "both"
        if slow is not cluster.primary_of("hb"):
            listener = connect(headers={"client-id": topic})
            listener.subscribe(topic)
            connect().send(topic, "news")
            assert listener.message().text == "news"

    assert [sender.reply().command for sender in senders] == ["RECEIPT"] * 2
    assert texts(waiting.messages(2)) == ["stalled"] * 2


def test_a_nack_is_answered_when_the_batch_after_its_dead_letter_fails(rig, cluster, nodes, queue):
    """The pauses line up a batch in which the consumer has no step, and only awaits its RECEIPT."""
    graveyard = cluster.primary_of(queue_key(DLQ))
    source = next(each for each in cluster.primaries if each not in (graveyard, cluster.primary_of("hb")))
    queue = cluster.queue_on(source, queue)
    consumer, [message] = rig.holder(nodes[0], queue, ["rejected"])
    senders = [rig.connect(nodes[0]) for _ in range(2)]
    operator = rig.enter_context(socket.create_connection(("127.0.0.1", source.port)))

    with graveyard.paused():
        consumer.post("NACK", {**consumer.naming(message), "requeue": "false", "receipt": "nacked"})
        time.sleep(0.15)
        with source.paused():
            for sender in senders:  # one for the batch in flight, and one for the next
                sender.post("SEND", {"destination": queue})
                time.sleep(0.35)
            operator.sendall(b"CLIENT PAUSE 500 WRITE\r\n")
        time.sleep(0.2)
        source.client.client_kill_filter(_type="normal")

    assert consumer.reply().command in ("RECEIPT", "ERROR")


def test_the_home_slot_can_move(cluster, connect, producer, subscriber, topic, durables):
    consumers = [subscriber(topic), *(subscriber(topic, headers=durable) for durable in durables)]
    old = cluster.primary_of("hb")
    new = next(each for each in cluster.primaries if each is not old)

    with cluster.half_moved(slot_of("hb"), new):
        producer.post("SEND", {"destination": topic, "receipt": "sent"}, "during")
        time.sleep(QUIET)  # for both nodes to run into it

    assert producer.reply().command == "RECEIPT"
    senders = [connect(), connect()]  # one on each node
    for sender in senders:
        sender.send(topic, "after")
    # A plain subscriber's node can deliver its own producer's message before it hears another node's.
    assert sorted(texts(consumers[0].messages(3))) == ["after", "after", "during"]
    for durable in consumers[1:]:
        assert texts(durable.messages(3)) == ["during", "after", "after"]
    listener = subscriber(f"{topic}.plain")

    def hears_both_nodes():
        for sender, body in zip(senders, "ab", strict=True):
            sender.send(f"{topic}.plain", body)
        return set(texts(listener.gather())) == {"a", "b"}

    with old.paused():
        eventually(hears_both_nodes)


def test_idle_queues_leave_keys_only_in_the_home_slot(rig, cluster, name, queues):
    def strays():
        return [key for key in cluster.keys(f"{name}:*") if slot_of(key) != slot_of(name)]

    client = rig.connect(rig.broker(redis=cluster.url, namespace=name, idle_queue_time="200ms", lease="1s"))
    held = [message for queue in queues for message in hold(client, queue, "in")]
    client.commit(forward(client, held, queues, "out"))
    for message in client.messages(3):
        client.nack(message, {"requeue": "false"})
    client.subscribe(DLQ)
    client.messages(3)
    assert strays()

    client.disconnect()

    eventually(lambda: not strays(), 30)


# Starting


def test_a_plain_url_at_a_cluster_node_is_one_plain_line(cluster, tmp_path):
    assert "redis+cluster://" in refusal(tmp_path, redis=f"redis://127.0.0.1:{cluster.primaries[0].port}")


def test_a_cluster_url_at_a_plain_redis_is_one_plain_line(rig, tmp_path):
    line = refusal(tmp_path / "node", redis=rig.redis().url.replace("redis:", "redis+cluster:"))

    assert "+cluster" in line
