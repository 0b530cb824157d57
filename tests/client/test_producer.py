import gc
import itertools
import logging
import threading
import time
from datetime import timedelta

import pytest

from hoofbeat import Cancellation, NoReply, Producer, Refused, Unconfirmed
from tests.client.helpers import PATIENCE, Inbox, Script, hosts_of, in_background, program
from tests.support.servers import eventually, free_port
from tests.support.wire import now_ms, texts

BAD = {"priority": "high"}  # The broker refuses this header for good.


def test_a_message_is_stored_when_send_returns(client, queue, stored):
    client.send(queue, "bale")
    assert stored.ready(queue) == ["bale"]


def test_send_returns_the_id_of_what_it_stored(client, queue, drain):
    ids = [client.send(queue, "a"), client.send(queue, "b", dedupe_id="b")]
    assert client.send(queue, "b", dedupe_id="b") is None
    assert [each["message-id"] for each in drain(queue)] == ids


def test_a_consumer_can_tell_text_from_bytes(client, queue, drain):
    for body in ("häy", b"hay", b""):
        client.send(queue, body)
    assert [each.get("content-length") for each in drain(queue)] == [None, "3", "0"]


def test_keywords_become_headers(client, queue, subscriber):
    consumer, began = subscriber(queue), now_ms()
    client.send(queue, "old", delay=600, replace_id="k")
    client.send(queue, "new", {"n": 7, "ok": True}, delay=timedelta(seconds=0.1), replace_id="k", group="g")
    message = consumer.message()
    assert now_ms() >= began + 100
    expected = {"n": "7", "ok": "true", "JMSXGroupID": "g", "replace-id": "k", "persistent": "true"}
    assert (message.text, message.headers.items() >= expected.items()) == ("new", True)


def test_a_callers_dedupe_id_holds_across_producers(client, hosts, queue, stored):
    client.send(queue, "first", dedupe_id="7")
    with Producer(hosts[1]) as other:
        other.send(queue, "by keyword", dedupe_id="7")
        other.send(queue, "by header", {"dedupe-id": 7})
        other.send_all(queue, [("in bulk", {"_AMQ_DUPL_ID": "7"})])
    assert stored.ready(queue) == ["first"]


def test_zero_is_a_dedupe_id_like_any_other(client, queue, stored):
    client.send(queue, "first", dedupe_id=0)
    assert client.send(queue, "again", dedupe_id=0) is None
    assert stored.ready(queue) == ["first"]


def test_a_message_that_is_sent_on_with_its_headers_is_no_repeat(client, queue, drain):
    client.send(queue, b"first")
    (first,) = drain(queue)
    client.send(queue, "second, and longer", first.headers)
    assert texts(drain(queue)) == ["second, and longer"]


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda client, queue: client.send(queue, {"id": 7}), "str or bytes, not dict"),
        (lambda client, queue: client.send(queue, "\ud800"), "surrogates"),
        (lambda client, queue: client.send(queue, "a", {"note": "\0SEND"}), "cannot carry"),
        (lambda client, queue: client.send(queue, "a", cron=""), "cron is blank"),
        (lambda client, queue: client.send(queue, "a", replace_id=" "), "replace_id is blank"),
        (lambda client, queue: client.send(queue, "a", delay=float("nan")), "number of seconds"),
        (lambda client, queue: client.send_all(queue, "abc"), "many bodies"),
        (lambda client, queue: client.send_all(queue, ["a"], {"dedupe-id": "x"}), "only the first"),
        (lambda client, queue: client.cancel(queue, " "), "needs the replace_id"),
    ],
)
def test_a_mistake_is_named_and_sends_nothing(client, queue, stored, call, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        call(client, queue)
    assert stored.ready(queue) == []


@pytest.mark.parametrize("catch", ["catch_request", "catch_reply"])
def test_a_send_that_is_cut_off_is_stored_once_through_another_node(rig, here, there, queue, stored, catch):
    proxy = rig.proxy(here)
    trap = getattr(proxy, catch)(b"bale")
    sending = in_background(Producer(hosts_of(proxy, there)).send, queue, "bale")
    trap.wait()
    trap.cut()
    sending.result(PATIENCE)
    assert stored.ready(queue) == ["bale"]


def test_a_bulk_send_that_is_cut_off_is_stored_once_and_in_order(rig, here, there, queue, stored):
    proxy, bodies = rig.proxy(here), [f"bale {n}." for n in range(2500)]
    trap = proxy.catch_reply(b"bale 1500.")
    sending = in_background(Producer(hosts_of(proxy, there)).send_all, queue, bodies)
    trap.wait()
    trap.cut()
    assert sending.result(PATIENCE) == 2500
    assert stored.ready(queue) == bodies


def test_a_node_that_goes_silent_is_left_for_another(rig, here, there, queue, stored):
    proxy = rig.proxy(here)
    proxy.catch_reply(b"bale")
    Producer(hosts_of(proxy, there), heartbeat=0.2).send(queue, "bale")
    assert stored.ready(queue) == ["bale"]


def test_an_unconfirmed_message_can_be_sent_again_under_its_id(rig, here, client, queue, stored):
    proxy = rig.proxy(here)
    proxy.catch_reply(b"bale")
    with pytest.raises(Unconfirmed, match="no RECEIPT came") as caught:
        Producer(hosts_of(proxy), timeout=1).send(queue, "bale")
    eventually(lambda: stored.ready(queue))
    client.send(queue, "bale", dedupe_id=caught.value.dedupe_id)
    assert stored.ready(queue) == ["bale"]


def test_an_outage_is_logged_once_and_its_cause_is_raised(caplog):
    with pytest.raises(Unconfirmed, match=r"127\.0\.0\.1:\d+: .*refused"):
        Producer(f"127.0.0.1:{free_port()}", timeout=0.5).send("/queue/a", "bale")
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


def test_a_last_try_that_runs_out_of_time_does_not_hide_the_cause():
    with Script() as script:
        sending = in_background(Producer(hosts_of(script), timeout=2).send, "/queue/a", "bale")
        script.accept()
        script.read()
        script.write("ERROR\nmessage:the queue is full\nretry:true\n\n\0")
        with pytest.raises(Unconfirmed, match=r"CONNECT was not answered.*the queue is full"):
            sending.result(PATIENCE)


def test_a_host_that_is_down_is_passed_over(hosts, queue, stored):
    Producer(f"127.0.0.1:{free_port()}, stomp://{hosts[0]}").send(queue, "bale")
    assert stored.ready(queue) == ["bale"]


@pytest.mark.parametrize(("greeting", "seconds"), [("", 301), ("dedupe-window:20000\n", 11)])
def test_nothing_is_resent_once_its_dedupe_id_may_be_forgotten(monkeypatch, greeting, seconds):
    with Script() as script:
        sending = in_background(Producer(hosts_of(script), timeout=3600).send, "/queue/a", "bale")
        script.accept(greeting)
        assert script.read().endswith("bale")
        later = time.time() + seconds
        monkeypatch.setattr(time, "time", lambda: later)
        script.link.close()
        script.accept(greeting)
        with pytest.raises(Unconfirmed, match="could be stored twice"):
            sending.result(PATIENCE)
        assert script.read() == ""


def test_a_brokers_short_dedupe_window_is_heeded(rig, queue):
    proxy = rig.proxy(rig.broker(dedupe_window="10ms"))
    trap = proxy.catch_reply(b"bale")
    sending = in_background(Producer(hosts_of(proxy)).send, queue, "bale")
    trap.wait()
    trap.cut()
    with pytest.raises(Unconfirmed, match="could be stored twice"):
        sending.result(PATIENCE)


def test_a_frame_behind_several_heartbeats_is_not_dropped():
    with Script() as script:
        sending = in_background(Producer(hosts_of(script)).send, "/queue/a", "bale")
        script.accept()
        script.read()
        script.write("\n\n\nRECEIPT\nreceipt-id:sent\nmessage-id:7\n\n\0")
        assert sending.result(PATIENCE) == "7"


def test_a_broker_that_stops_reading_does_not_hold_a_send_for_ever():
    with Script() as script:
        sending = in_background(Producer(hosts_of(script), timeout=1).send, "/queue/a", bytes(2**25))
        script.accept()
        with pytest.raises(Unconfirmed):
            sending.result(PATIENCE)


def test_a_refusal_is_raised_in_its_own_thread_only(client, queue, stored):
    def send_good(thread):
        for n in range(30):
            client.send(queue, f"{thread} {n}")

    good = [in_background(send_good, thread) for thread in "abc"]
    for _ in range(15):
        with pytest.raises(Refused, match="priority") as caught:
            client.send(queue, "bad", BAD)
    assert caught.value.code == "bad-frame"
    assert [each.result(PATIENCE) for each in good] == [None] * 3
    by_thread = sorted(stored.ready(queue), key=lambda text: text[0])
    assert by_thread == [f"{thread} {n}" for thread in "abc" for n in range(30)]


def test_a_body_that_is_refused_while_it_is_written_raises_at_once(client, queue):
    with pytest.raises(Refused, match="limit"):
        client.send(queue, bytes(2**25))


def test_a_full_queue_holds_up_only_its_own_sender_until_it_has_room(client, name, queue, stored, subscriber):
    capped = f"/queue/capped.{name}"
    sending = in_background(client.send_all, capped, list("abcdef"))
    eventually(lambda: stored.ready(capped) == ["a", "b"])
    client.send(queue, "passes")
    assert not sending.done()
    assert texts(subscriber(capped).messages(6)) == list("abcdef")
    assert sending.result(PATIENCE) == 6


def test_a_refusal_in_bulk_says_how_many_were_stored(client, queue, stored):
    before = [str(n) for n in range(1200)]
    with pytest.raises(Refused) as caught:
        client.send_all(queue, [*before, ("bad", BAD), "after"])
    assert caught.value.confirmed == 1200
    assert stored.ready(queue) == before


def test_what_came_before_a_mistake_in_bulk_is_stored(client, queue, stored):
    with pytest.raises(TypeError, match="not int"):
        client.send_all(queue, ["a", "b", 3, "d"])
    assert stored.ready(queue) == ["a", "b"]


@pytest.mark.parametrize(("size", "most"), [(1, 1000), (2**18, 4)])
def test_a_bulk_send_reads_only_so_far_ahead_of_the_broker(size, most):
    taken = itertools.count()
    with Script() as script:
        endless = (bytes(size) for _ in taken)
        sending = in_background(Producer(hosts_of(script), timeout=0.5).send_all, "/queue/a", endless)
        script.accept()
        with pytest.raises(Unconfirmed):
            sending.result(PATIENCE)
    assert next(taken) == most


def test_a_bulk_send_can_do_without_dedupe_ids(client, queue, drain):
    client.send_all(queue, ["a", ("b", {"own": 1})], {"shared": 1}, dedupe=False)
    seen = [(each.get("dedupe-id"), each["shared"], each.get("own")) for each in drain(queue)]
    assert seen == [(None, "1", None), (None, "1", "1")]


def test_both_sides_of_a_fork_can_send(tmp_path, hosts, queue, stored):
    code = """
        import os, sys
        from hoofbeat import Producer

        with Producer(sys.argv[1], timeout=10) as producer:
            producer.send(sys.argv[2], "before")
            child = os.fork()
            for n in range(20):
                producer.send(sys.argv[2], "parent" if child else "child")
            if child:
                assert os.wait()[1] == 0
                producer.send(sys.argv[2], "after")
    """
    with program(tmp_path, code, hosts[0], queue) as process:
        assert process.wait(PATIENCE) == 0
    assert sorted(stored.ready(queue)) == ["after", "before", *["child"] * 20, *["parent"] * 20]


def test_a_producer_that_is_dropped_leaves_no_thread(hosts, queue):
    before, producer = set(threading.enumerate()), Producer(hosts)
    producer.send(queue, "a")
    producer.send(queue, "b")
    (reader,) = set(threading.enumerate()) - before
    del producer
    gc.collect()
    reader.join(PATIENCE)
    assert not reader.is_alive()


def test_each_thread_gets_the_reply_to_its_own_request(client, work, queue):
    work(queue, lambda request: request.text.upper(), concurrency=2)
    asking = [in_background(client.ask, queue, word) for word in ("walk", "trot", "canter")]
    assert [each.result(PATIENCE).text for each in asking] == ["WALK", "TROT", "CANTER"]
    assert client.ask(queue, "whoa").body == b"WHOA"


def test_a_request_that_nobody_answers_in_time_expires(client, queue, stored):
    client.send(queue, "stays")
    with pytest.raises(NoReply, match="within 1 s"):
        client.ask(queue, "too late", timeout=1)
    eventually(lambda: stored.ready(queue) == ["stays"])


def test_a_reply_that_comes_too_late_does_not_fail_the_job(client, work, queue):
    requests, gave_up = Inbox(), threading.Event()

    def answer(request):
        requests.put(request)
        gave_up.wait(PATIENCE)
        return request.text

    work(queue, answer)
    gave_up.set()
    client.ask(queue, "warm")
    gave_up.clear()
    with pytest.raises(NoReply):
        client.ask(queue, "late", timeout=1)
    gave_up.set()
    assert client.ask(queue, "next").text == "next"
    assert requests.texts(3) == ["warm", "late", "next"]
    assert requests.empty()


def test_a_request_is_not_stored_twice_if_its_connection_is_lost(rig, here, there, queue, stored):
    proxy = rig.proxy(here)
    trap = proxy.catch_reply(b"whoa")
    asking = in_background(Producer(hosts_of(proxy, there)).ask, queue, "whoa")
    trap.wait()
    eventually(lambda: stored.ready(queue))
    trap.cut()
    with pytest.raises(NoReply, match="has been lost"):
        asking.result(PATIENCE)
    assert stored.ready(queue) == ["whoa"]


@pytest.mark.parametrize(
    "when", [{}, {"delay": 600}, {"cron": "0 0 1 1 *"}], ids=["ready", "delayed", "cron"]
)
def test_a_message_is_cancelled_by_its_key_through_another_node(client, hosts, queue, stored, when):
    client.send(queue, "stays", replace_id="other")
    client.send(queue, "goes", replace_id="k", **when)
    with Producer(hosts[1]) as other:
        first, second = other.cancel(queue, "k"), other.cancel(queue, "k")
    assert (first, second) == (Cancellation(True, held=False), Cancellation(False, held=False))
    assert (bool(first), bool(second)) == (True, False)
    assert stored.ready(queue) == ["stays"]


def test_a_cancel_that_is_resent_spares_a_newer_message(rig, here, there, client, queue, stored):
    client.send(queue, "old", replace_id="the key")
    proxy = rig.proxy(here)
    trap = proxy.catch_reply(b"the key")
    cancelling = in_background(Producer(hosts_of(proxy, there)).cancel, queue, "the key")
    trap.wait()
    client.send(queue, "new", replace_id="the key")
    trap.cut()
    assert cancelling.result(PATIENCE).cancelled is None
    assert stored.ready(queue) == ["new"]


def test_a_broker_that_cannot_cancel_is_sent_no_cancel():
    with Script() as script:
        cancelling = in_background(Producer(hosts_of(script)).cancel, "/queue/a", "k")
        script.accept()
        assert "destination:/temp-queue/" in script.read()
        script.write("RECEIPT\nreceipt-id:sent\n\n\0")
        with pytest.raises(Refused, match="cannot cancel"):
            cancelling.result(PATIENCE)
        assert script.read() == ""
