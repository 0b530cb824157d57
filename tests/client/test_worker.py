import asyncio
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hoofbeat import GiveUp, Refused, Retry, Worker
from tests.client.helpers import PATIENCE, Gate, Inbox, hosts_of, in_background, program
from tests.support.servers import eventually
from tests.support.wire import texts


@pytest.fixture
def settled(stored):
    return lambda queue: eventually(lambda: not (stored.ready(queue) or stored.pending(queue)))


def test_a_job_is_acknowledged_only_when_its_handler_returns(client, work, queue, stored, settled):
    work(queue, gate := Gate())
    client.send(queue, "bale")
    (message,) = gate.take(1)
    assert (message.text, message.destination, message.delivery_count) == ("bale", queue, 1)
    assert stored.pending(queue) == [["bale"]]
    gate.opened.set()
    settled(queue)


def test_any_body_and_header_arrives_as_it_was_sent(client, work, queue):
    bodies = ["", "häy\0straw", "\n\n", b"\xff\0\r\n\r\n\0", b"\n" * 300_000, random.randbytes(2**21)]
    headers = {"a:b\nc": "d:\\n\r\n\ne", "größe": "ü"}
    work(queue, inbox := Inbox())
    client.send_all(queue, bodies, headers)
    messages = inbox.take(len(bodies))
    assert [each.body for each in messages] == [b.encode() if isinstance(b, str) else b for b in bodies]
    assert all(each.headers.items() >= headers.items() for each in messages)


def test_a_job_that_fails_is_retried_and_then_dead_lettered(client, work, queue, name, subscriber, caplog):
    counts = []

    def fail(message):
        counts.append(message.delivery_count)
        raise KeyError("id")

    work(queue, fail)
    client.send(queue, "a private body", {"token": "a private header"})
    assert subscriber(f"/queue/DLQ.{name}").message().text == "a private body"
    assert counts == [1, 2, 3, 4, 5, 6, 7]
    assert "KeyError: 'id'" in caplog.text
    assert "private" not in caplog.text


def test_a_handler_can_name_a_wait_and_give_up(client, work, queue, name, subscriber):
    times = []

    def handle(message):
        times.append(time.monotonic())
        raise Retry(after=0.3) if len(times) == 1 else GiveUp("no such parcel")

    work(queue, handle)
    client.send(queue, "bale")
    assert subscriber(f"/queue/DLQ.{name}").message().text == "bale"
    first, second = times
    assert second - first >= 0.29


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_so_many_handlers_run_at_a_time_and_no_more(client, work, queue, stored, settled, kind):
    gate = Gate()

    async def wait_at_gate(message):
        await asyncio.to_thread(gate, message)

    client.send_all(queue, list("abcde"))
    work(queue, gate if kind == "plain" else wait_at_gate, concurrency=3)
    assert sorted(gate.texts(3)) == ["a", "b", "c"]
    assert stored.ready(queue) == ["d", "e"]
    gate.opened.set()
    settled(queue)


def test_a_group_keeps_its_order_through_concurrency_and_retries(client, work, queue):
    done, running, overlaps = Inbox(), set(), []

    def handle(message):
        group = message.headers["JMSXGroupID"]
        if group in running:
            overlaps.append(group)
        running.add(group)
        time.sleep(random.random() / 200)
        running.discard(group)
        if int(message.text[1:]) % 4 == 1 and message.delivery_count == 1:
            raise Retry(after=0.02)
        done.put(message)

    client.send_all(queue, [(f"{g}{n}", {"JMSXGroupID": g}) for g in "abcde" for n in range(10)])
    work(queue, handle, concurrency=4)
    assert sorted(done.texts(50), key=lambda text: text[0]) == [f"{g}{n}" for g in "abcde" for n in range(10)]
    assert overlaps == []


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_a_handler_may_outlast_many_heartbeats(client, work, queue, settled, kind):
    inbox = Inbox()

    def block(message):
        time.sleep(2)
        inbox.put(message)

    async def block_the_loop(message):
        block(message)

    work(queue, block if kind == "plain" else block_the_loop, heartbeat=0.5)
    client.send(queue, "bale")
    inbox.take(1)
    settled(queue)
    assert inbox.empty()


def test_nothing_of_a_lost_connection_is_answered_or_begun(
    rig, here, there, client, work, queue, stored, caplog
):
    client.send_all(queue, ["a", "b"])
    with rig.proxy(here) as proxy:
        work(queue, gate := Gate(), hosts=hosts_of(proxy, there), prefetch=2)
        assert gate.texts(1) == ["a"]
    eventually(lambda: stored.ready(queue) == ["a", "b"])
    gate.opened.set()
    assert [(each.text, each.delivery_count) for each in gate.take(2)] == [("a", 2), ("b", 2)]
    assert "it will come again" in caplog.text


def test_a_stop_finishes_running_jobs_and_leaves_the_rest_untouched(client, work, queue, drain):
    client.send_all(queue, list("abcd"))
    worker = work(queue, gate := Gate(), concurrency=2)
    gate.take(2)
    worker.stop()
    gate.opened.set()
    worker.ended.result(PATIENCE)
    assert [(each.text, each.get("redelivered")) for each in drain(queue)] == [("c", None), ("d", None)]


def test_a_job_that_outlasts_the_grace_is_handed_back_as_no_crash(client, work, name, stored):
    queue = f"/queue/brittle.{name}"  # One crash would dead-letter a message.
    client.send(queue, "bale")
    worker = work(queue, gate := Gate(), grace=0.1)
    gate.take(1)
    worker.stop()
    worker.ended.result(PATIENCE)
    eventually(lambda: stored.ready(queue) == ["bale"])
    gate.opened.set()


@pytest.mark.parametrize(("grace", "left"), [(PATIENCE, []), (0, ["bale"])])
def test_serve_runs_handlers_on_the_callers_loop_and_drains_when_cancelled(
    client, hosts, queue, drain, grace, left
):
    async def main():
        began, may_end, ended = asyncio.Event(), asyncio.Event(), asyncio.Event()

        async def handle(message):
            began.set()
            try:
                await may_end.wait()
            finally:
                ended.set()

        serving = asyncio.create_task(Worker(queue, handle, hosts, grace=grace).serve())
        await began.wait()
        serving.cancel()
        if grace:
            asyncio.get_running_loop().call_later(0.05, may_end.set)
        await asyncio.wait([serving])
        await ended.wait()
        return serving.cancelled()

    client.send(queue, "bale")
    assert in_background(asyncio.run, main()).result(PATIENCE)
    assert texts(drain(queue)) == left


def test_many_workers_can_serve_on_one_loop(client, hosts, queue):
    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        await asyncio.gather(*(worker.serve() for worker in workers))

    inbox = Inbox()
    workers = [Worker(f"{queue}.{n}", inbox, hosts) for n in range(3)]
    serving = in_background(asyncio.run, main())
    try:
        client.send(",".join(f"{queue}.{n}" for n in range(3)), "bale")
        assert inbox.texts(3) == ["bale"] * 3
    finally:
        for worker in workers:
            worker.stop()
    serving.result(PATIENCE)


WORKER = """
    import multiprocessing, sys, time
    from hoofbeat import Worker

    class Talking(Worker):
        def stop(self):
            super().stop()
            print("stopping")

    def idle(began):
        began.set()
        time.sleep(60)

    def handle(message):
        if message.text == "fork":
            forking = multiprocessing.get_context("fork")
            child = forking.Process(target=idle, args=[began := forking.Event()])
            child.start()
            began.wait()
            child.terminate()
            child.join()
            print("child ended with", child.exitcode)
        else:
            print("began")
            sys.stdin.readline()

    Talking(sys.argv[2], handle, sys.argv[1]).run()
"""


def test_sigterm_lets_the_running_job_finish(tmp_path, client, hosts, queue, stored):
    client.send_all(queue, ["a", "b"])
    with program(tmp_path, WORKER, hosts[1], queue) as process:
        process.said("began")
        process.terminate()
        process.said("stopping")
        assert stored.pending(queue) == [["a"]]
        process.stdin.close()
        assert process.wait(PATIENCE) == 0
    assert (stored.ready(queue), stored.pending(queue)) == (["b"], [])


def test_a_second_signal_hands_the_running_job_back(tmp_path, client, hosts, queue, stored):
    client.send(queue, "a")
    with program(tmp_path, WORKER, hosts[1], queue) as process:
        process.said("began")
        process.terminate()
        process.said("stopping")
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 0  # The grace is longer.
    eventually(lambda: stored.ready(queue) == ["a"])


def test_a_process_that_a_handler_forks_can_be_terminated(tmp_path, client, hosts, queue, settled):
    client.send(queue, "fork")
    with program(tmp_path, WORKER, hosts[1], queue) as process:
        process.said("child ended with -15")
        settled(queue)


def test_the_job_of_a_killed_worker_goes_to_another(tmp_path, client, work, hosts, queue):
    client.send(queue, "a")
    with program(tmp_path, WORKER, hosts[0], queue) as process:
        process.said("began")
        work(queue, inbox := Inbox())
    assert [(each.text, each.delivery_count) for each in inbox.take(1)] == [("a", 2)]


def test_a_handler_that_exits_ends_the_worker_and_keeps_its_job(client, hosts, queue, stored):
    def leave(message):
        raise SystemExit(3)

    client.send(queue, "a")
    with pytest.raises(SystemExit, match="3"):
        in_background(Worker(queue, leave, hosts).run).result(PATIENCE)
    eventually(lambda: stored.ready(queue) == ["a"])


def test_a_refused_subscription_ends_the_worker(hosts, queue):
    worker = Worker(queue, print, hosts, concurrency=2, headers={"selector": "a = = 1"})
    with pytest.raises(Refused, match="selector"):
        in_background(worker.run).result(PATIENCE)


def test_a_worker_that_reaches_no_broker_keeps_trying_and_can_be_stopped(rig, here, work, queue, caplog):
    with rig.proxy(here) as gone:
        pass
    worker = work(queue, print, hosts=hosts_of(gone))
    eventually(lambda: "trying the broker again" in caplog.text)
    assert not worker.ended.done()


@pytest.mark.parametrize(
    ("destination", "headers"),
    [
        ("/topic/a", {"group": "g"}),
        ("topic://a", {"x-queue-name": "q", "activemq.retroactive": True}),
        ("/stream/a", {"x-queue-name": "q"}),
        ("/queue/a,/topic/b", {}),
        ("a", {"subscription-type": "multicast"}),
    ],
)
def test_concurrency_is_refused_where_each_consumer_would_get_a_copy(destination, headers):
    with pytest.raises(ValueError, match="can share"):
        Worker(destination, print, concurrency=2, headers=headers)


def test_concurrent_handlers_share_a_durable_subscription_or_a_group(client, work, jobs, name):
    kept, inbox = jobs(), Inbox()
    named = {"x-queue-name": name} if "topic" in kept.destination else {}
    kept.worker(named).disconnect()
    client.send_all(kept.destination, list("abcdef"))
    worker = work(kept.destination, inbox, concurrency=3, headers=kept.headers | named)
    assert sorted(inbox.texts(6)) == list("abcdef")
    worker.stop()
    worker.ended.result(PATIENCE)
    assert inbox.empty()


def test_a_client_id_resumes_a_durable_subscription(client, work, durable, topic, name):
    durable(topic).disconnect()
    client.send(topic, "kept")
    work(topic, inbox := Inbox(), client_id=name, headers={"activemq.subscriptionName": "feed"})
    assert inbox.texts(1) == ["kept"]


def test_a_handler_that_would_never_run_is_refused():
    def generator(message):
        yield

    with pytest.raises(TypeError, match="does not yield"):
        Worker("/queue/a", generator)
