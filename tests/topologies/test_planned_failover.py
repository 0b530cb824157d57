"""A replica is promoted while its primary is alive and has other replicas, or is behind a plain address."""

import contextlib
import itertools
import threading

import pytest

from tests.support.calls import Api
from tests.support.observe import page, send_until_receipted
from tests.support.sentinels import SERVICE, Pair, WatchedPair
from tests.support.servers import eventually, free_port
from tests.support.stored import Stored
from tests.support.wire import Closed, Silence
from tests.topologies.test_failover_default import waits


@contextlib.contextmanager
def sending(rig, broker, queue):
    """Sends numbers until the block ends or the broker refuses one. Gives the set of those receipted."""
    producer, receipted, is_over = rig.connect(broker), set(), threading.Event()

    def send():
        with contextlib.suppress(Closed):
            for body in map(str, itertools.count()):
                if (
                    is_over.is_set()
                    or producer.request("SEND", {"destination": queue}, body).command != "RECEIPT"
                ):
                    return
                receipted.add(body)

    (thread := threading.Thread(target=send)).start()
    try:
        eventually(lambda: receipted)
        yield receipted
    finally:
        is_over.set()
        thread.join()


def test_a_switchover_under_one_s_own_sentinel_closes_no_connection_and_repeats_nothing(rig, tmp_path):
    group = rig.enter_context(WatchedPair(tmp_path / "group", spares=1))
    one, two = (rig.broker(redis=group.url, http_port=free_port()) for _ in range(2))
    producer, worker = rig.connect(two), rig.subscriber(two, "/queue/held", "client")
    producer.send("/queue/held", "job")
    job = worker.message()
    for number in range(3000):
        producer.post("SEND", {"destination": "/queue/hay"}, str(number))

    done = Api(one).do("POST", "switchover", {"to": f"127.0.0.1:{group.replica.port}"})

    worker.ack(job)
    producer.send("/queue/hay", "end")
    assert [each.text for each in rig.subscriber(one, "/queue/hay").until("end")] == [*map(str, range(3000))]
    assert (done["new"], group.replica.client.role()[0]) == (f"127.0.0.1:{group.replica.port}", b"master")
    for sentinel in group.sentinels:
        state = sentinel.client.sentinel_master(SERVICE)
        assert (state["port"], state["num-other-sentinels"]) == (group.replica.port, 2)
    assert Api(one).ask("POST", "switchover", {"to": "elsewhere"}).status == 409


def test_sentinel_promotes_one_of_two_replicas(rig, tmp_path):
    group = rig.enter_context(WatchedPair(tmp_path / "group", spares=1))
    broker = rig.broker(redis=group.url, http_port=free_port())
    eventually(lambda: all(map(group.trusts_replica, group.sentinels)), 60)

    with sending(rig, broker, "/queue/hay") as receipted:
        group.sentinels[-1].client.execute_command("SENTINEL", "FAILOVER", SERVICE)
        group.await_promotion()
        eventually(lambda: broker.events("Redis is back"), 30)

    assert receipted - set(Stored(group.primary.client).ready("/queue/hay")) == set()
    assert "gone back" not in page(broker, "/healthz")


@pytest.mark.parametrize("manner", [(), ("FORCE",), ("TAKEOVER",)], ids=str)
def test_a_cluster_s_replica_is_told_to_take_over(rig, manner):
    cluster = rig.cluster(replicas=2, cluster_node_timeout=60_000)
    primary = cluster.primaries[0]
    queue, heir = cluster.queue_on(primary), cluster.replicas_of(primary)[0]
    broker = rig.broker(redis=cluster.url)

    with sending(rig, broker, queue) as receipted:
        if manner:  # Redis does not have it catch up first, and a replica may be behind at any moment.
            with heir.paused():
                order = threading.Thread(target=heir.cluster, args=("FAILOVER", *manner))
                order.start()
                threading.Event().wait(0.3)
            order.join()
        else:
            heir.cluster("FAILOVER")
        assert cluster.await_heir(primary) is heir
        send_until_receipted(rig, broker, queue, "after")

    assert receipted - set(Stored(heir.client).ready(queue)) == set()


@pytest.mark.parametrize("shape", ["sentinel", "cluster", "plain"])
def test_one_dead_replica_of_two_does_not_stop_the_broker(rig, tmp_path, shape):
    if shape == "cluster":
        group = rig.cluster(replicas=2, cluster_node_timeout=60_000)
        queue, replicas = group.queue_on(group.primaries[0]), group.replicas_of(group.primaries[0])
    else:
        group = rig.enter_context(
            (WatchedPair if shape == "sentinel" else Pair)(tmp_path / "group", spares=1)
        )
        queue, replicas = "/queue/hay", group.replicas
    broker = rig.broker(redis=group.url, http_port=free_port())
    producer = rig.connect(broker)
    producer.send(queue, "before")

    replicas[0].kill()
    producer.send(queue, "after")

    assert page(broker, "/healthz") == "ok\n"
    with replicas[1].paused():  # The other is still waited for.
        producer.post("SEND", {"destination": queue, "receipt": "held"})
        with pytest.raises(Silence):
            producer.read(0.5)
    assert producer.read()["receipt-id"] == "held"
    assert not broker.events("lost Redis")


@pytest.mark.parametrize("spares", [0, 1])
def test_a_managed_redis_fails_over_behind_one_address(rig, tmp_path, spares):
    group = rig.enter_context(Pair(tmp_path / "group", spares=spares))
    address = rig.proxy(group.primary)
    broker = rig.broker(redis=f"redis://127.0.0.1:{address.port}")

    with sending(rig, broker, "/queue/hay") as receipted:
        group.replica.client.execute_command("REPLICAOF", "NO", "ONE")
        threading.Event().wait(3)  # The name in the DNS changes some seconds later.
        address.switch_to(group.replica.port)
        assert receipted - set(Stored(group.replica.client).ready("/queue/hay")) == set()
        send_until_receipted(rig, broker, "/queue/hay", "after")

    assert {*receipted, "after"} - set(Stored(group.replica.client).ready("/queue/hay")) == set()


def test_a_replica_that_joins_a_plain_redis_is_waited_for_until_it_has_long_been_silent(rig):
    primary = rig.redis(repl_diskless_sync_delay=0)
    broker = rig.broker(redis=primary.url, redis_timeout="2s", http_port=free_port())
    producer = rig.connect(broker)
    producer.send("/queue/hay")
    assert waits(primary) == 0

    replica = rig.redis(replicaof=f"127.0.0.1 {primary.port}")
    eventually(lambda: replica.client.role()[3] == b"connected", 30)
    eventually(lambda: producer.send("/queue/hay") or waits(primary))
    with replica.paused():
        producer.send("/queue/hay")
        assert "no replica" in page(broker, "/healthz")

    eventually(lambda: page(broker, "/healthz") == "ok\n")
    assert not broker.events("lost Redis")


@pytest.mark.parametrize("spares", [0, 1])
def test_a_node_that_starts_during_a_managed_failover_gives_no_receipt_too_soon(rig, tmp_path, spares):
    group = rig.enter_context(Pair(tmp_path / "group", spares=spares))
    url = f"redis://127.0.0.1:{(address := rig.proxy(group.primary)).port}"
    rig.broker(redis=url)
    eventually(lambda: group.primary.client.exists("hb:replicas"))
    group.replica.client.execute_command("REPLICAOF", "NO", "ONE")
    threading.Timer(3, address.switch_to, [group.replica.port]).start()
    receipted = []

    with contextlib.suppress(AssertionError):  # It may also fail to start, when the address changes under it.
        rig.connect(rig.broker(redis=url)).send("/queue/hay", "late")
        receipted = ["late"]

    assert Stored(group.replica.client).ready("/queue/hay") == receipted


@pytest.mark.parametrize("spares", [0, 1])
def test_a_node_that_starts_beside_a_deposed_primary_gives_no_receipt(rig, tmp_path, spares):
    """Only one of the sentinels is on its side, and the replica has already left."""
    group = rig.enter_context(WatchedPair(tmp_path / "group", spares=spares))
    earlier = rig.broker(redis=group.url)
    eventually(lambda: group.primary.client.exists("hb:replicas"))
    earlier.terminate()
    group.replica.client.execute_command("REPLICAOF", "NO", "ONE")

    with group.sentinels[0].paused(), group.sentinels[1].paused(), pytest.raises(AssertionError) as refusal:
        rig.broker(redis=group.url, redis_timeout="3s")

    assert "may be about to be replaced" in str(refusal.value)


@pytest.mark.parametrize("to", ["an earlier write", "before the node began", "nothing"])
def test_a_node_says_that_redis_has_gone_back(rig, to):
    primary = rig.redis(repl_diskless_sync_delay=0)
    address, stale = rig.proxy(primary), rig.redis()

    def copy():
        stale.client.execute_command("REPLICAOF", "127.0.0.1", primary.port)
        eventually(lambda: stale.client.role()[3] == b"connected", 30)
        stale.client.execute_command("REPLICAOF", "NO", "ONE")

    if to == "before the node began":
        rig.broker(redis=primary.url).terminate()
        copy()
    broker = rig.broker(redis=f"redis://127.0.0.1:{address.port}", wait_replicas=0, http_port=free_port())
    if to == "an earlier write":
        copy()
    rig.connect(broker).send("/queue/hay", "lost")

    address.switch_to(stale.port)
    primary.kill()

    eventually(lambda: "Redis has gone back" in page(broker, "/healthz"))
    assert broker.events("Redis has lost writes that it had confirmed")


def test_a_restart_that_loses_nothing_and_a_lapsed_lease_are_not_taken_for_going_back(rig):
    server = rig.redis()
    broker, other = (rig.broker(redis=server.url, lease="1s", http_port=free_port()) for _ in range(2))
    rig.connect(broker).send("/queue/hay")

    server.kill()
    server.start()
    eventually(lambda: broker.events("Redis is back"))
    with broker.paused():
        eventually(lambda: other.events("lease lapsed") and len(server.keys("hb:lease:*")) == 1)
    eventually(lambda: len(broker.events("Redis is back")) > 1)

    eventually(lambda: page(broker, "/healthz") == page(other, "/healthz") == "ok\n")
