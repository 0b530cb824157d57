"""kill -9 and SIGTERM."""

import contextlib
import os
import signal
import time

import pytest
from redis import Redis

from tests.support.observe import is_alive
from tests.support.servers import eventually
from tests.support.stored import key
from tests.support.wire import encode, texts

pytestmark = pytest.mark.any_redis


BURST = [str(number) for number in range(2000)]


@contextlib.contextmanager
def private_redis(broker):
    with Redis(unix_socket_path=str(broker.folder / "hoofbeat-data" / "redis.sock"), protocol=2) as client:
        yield client


@pytest.fixture
def tmp_path(tmp_path_factory):
    """Short enough for the path of a unix socket."""
    return tmp_path_factory.mktemp("signals")


def start_burst(producer, queue):
    """Pipeline SENDs, and return once the first is receipted."""
    producer.write(b"".join(encode("SEND", {"destination": queue, "receipt": n}, n) for n in BURST))
    assert producer.reply()["receipt-id"] == BURST[0]


def backlog(rig, broker, queue):
    rig.connect(broker).send(queue, "end of backlog")
    return texts(rig.subscriber(broker, queue).until("end of backlog"))


@pytest.mark.parametrize("victim", ["broker", "broker-and-redis"])
def test_kill_9_of_the_broker_loses_nothing(rig, queue, victim):
    broker = rig.broker()
    worker, (acked, nacked, _, _) = rig.holder(broker, queue, ["acked", "nacked", "held", "held too"])
    worker.ack(acked)
    worker.nack(nacked)
    worker.send(f"{queue}.burst", "uncommitted", worker.begin())
    producer = rig.connect(broker)
    start_burst(producer, f"{queue}.burst")

    if victim == "broker-and-redis":
        (redis_pid,) = broker.children()
        broker.process.send_signal(signal.SIGSTOP)
        os.kill(redis_pid, signal.SIGKILL)
    broker.kill()
    receipted = 1 + len(producer.until_closed())
    broker.start()

    survivors = backlog(rig, broker, f"{queue}.burst")
    assert survivors == BURST[: len(survivors)]
    assert len(survivors) >= receipted
    returned = texts(rig.subscriber(broker, queue).messages(3))
    returned.remove("nacked")
    assert returned == ["held", "held too"]


def test_kill_9_of_the_private_redis_loses_nothing(rig, queue):
    broker = rig.broker()
    idle = rig.subscriber(broker, f"{queue}.idle")
    worker, (acked, _) = rig.holder(broker, queue, ["acked", "held"])
    worker.ack(acked)
    with private_redis(broker) as client:
        pid = client.info("server")["process_id"]
    producer = rig.connect(broker)
    start_burst(producer, f"{queue}.burst")

    os.kill(pid, signal.SIGKILL)

    eventually(lambda: broker.events("Redis is back"))
    with contextlib.suppress(OSError):  # it is closed already if a batch of its was in flight
        producer.post("DISCONNECT")
    receipted = 1 + sum(frame.command == "RECEIPT" for frame in producer.until_closed())
    survivors = backlog(rig, broker, f"{queue}.burst")
    assert survivors == BURST[: len(survivors)]
    assert len(survivors) >= receipted
    worker.close()
    assert rig.subscriber(broker, queue).message().text == "held"
    rig.connect(broker).send(f"{queue}.idle", "still here")
    assert idle.message().text == "still here"


def test_a_damaged_queue_does_not_keep_a_killed_broker_from_starting(rig, queue):
    broker = rig.broker()
    rig.holder(broker, f"{queue}.damaged", ["a"])
    rig.holder(broker, queue, ["b"])
    with broker.paused(), private_redis(broker) as client:
        client.set(key("queue", f"{queue}.damaged"), "not a list")
    broker.kill()

    broker.start()

    assert rig.subscriber(broker, queue).message().text == "b"


def test_sigterm_finishes_what_was_read_requeues_and_exits_0(rig, redis, stored, proxy, behind_proxy, queue):
    broker = behind_proxy()
    worker, (a, _, _) = rig.holder(broker, queue, ["a", "b", "c"])
    worker.send(f"{queue}.out", "uncommitted", worker.begin())
    slow_batch = proxy.catch_request(b"unfinished")
    worker.write(
        encode("SEND", {"destination": f"{queue}.out", "receipt": "send"}, "unfinished")
        + encode("ACK", {"id": a["ack"], "receipt": "ack"})
    )
    slow_batch.wait()

    broker.process.terminate()
    eventually(lambda: broker.events("stopping"))
    slow_batch.release()

    *receipts, goodbye = worker.until_closed()
    assert [(frame.command, frame["receipt-id"]) for frame in receipts] == [
        ("RECEIPT", "send"),
        ("RECEIPT", "ack"),
    ]
    assert "shutting down" in goodbye["message"]
    assert broker.process.wait(30) == 0
    assert stored.ready(queue) == ["b", "c"]
    assert stored.ready(f"{queue}.out") == ["unfinished"]
    assert stored.leases() == set()
    assert redis.keys("hb:lease:*") == redis.keys("hb:holders:*") == redis.keys("hb:pending:*") == []


def test_sigterm_stops_the_private_redis_and_keeps_its_data(rig, queue):
    broker = rig.broker()
    rig.holder(broker, queue, ["a", "b"])
    with private_redis(broker) as client:
        pid = client.info("server")["process_id"]

    assert broker.terminate() == 0

    with pytest.raises(ProcessLookupError):
        os.getpgid(pid)
    assert backlog(rig, broker.start(), queue) == ["a", "b"]


def alarms(broker):
    return [
        event["event"]
        for event in broker.events()
        if event["level"] != "info" and event["event"] != "connection closed"
    ]


@pytest.mark.parametrize("workers", [1, 2])
def test_the_private_redis_syncs_and_exits_after_kill_9_of_the_broker(rig, queue, workers):
    broker = rig.broker(workers=workers, fsync="no")
    rig.holder(broker, queue, ["a", "b"])
    family = broker.children()

    broker.process.kill()

    eventually(lambda: not any(map(is_alive, family)))
    assert not (broker.folder / "hoofbeat-data" / "redis.sock").exists()  # a killed Redis leaves it
    assert len(broker.events("stopped")) == (workers if workers > 1 else 0)
    assert backlog(rig, broker.start(), queue) == ["a", "b"]
    assert alarms(broker) == []


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("target", ["group", "every process"])
@pytest.mark.parametrize("notice", ["0s", "500ms"])
def test_sigterm_to_the_whole_family_is_a_clean_stop(rig, queue, workers, target, notice):
    broker = rig.broker(workers=workers, shutdown_notice=notice)
    rig.holder(broker, queue, ["a", "b"])
    family = broker.children()

    if target == "group":  # as a shell sends it
        os.killpg(broker.process.pid, signal.SIGTERM)
    else:  # as systemd does
        for pid in (broker.process.pid, *family):
            os.kill(pid, signal.SIGTERM)

    assert broker.process.wait(30) == 0
    assert alarms(broker) == []
    assert not any(map(is_alive, family))


@pytest.mark.parametrize("pause", [0, 0.05, 0.1])
def test_a_node_that_has_given_up_its_lease_leaves_redis_alone(rig, stored, broker, queue, pause):
    rig.holder(broker, queue, ["a", "b"])  # its socket stays open, so the node lingers
    rig.subscriber(broker, "/topic/news")
    rig.connect(broker).send(f"{queue}.later", "c", {"AMQ_SCHEDULED_DELAY": 300})
    time.sleep(pause)

    assert broker.terminate() == 0

    assert alarms(broker) == []
    assert stored.leases() == set()
