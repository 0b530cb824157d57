"""What real STOMP clients put on the wire, and what each of them needs in return."""

import contextlib
import socket
import struct
import time

import pytest

from tests.support.layouts import ONE_NODE, runs_on
from tests.support.wire import VERSIONS, Silence, encode, texts

EACH = "client-individual"


layout = runs_on(ONE_NODE)


@pytest.fixture(scope="module")
def redis(servers):
    return servers.redis()


@pytest.fixture(scope="module")
def tuned(servers, redis):
    """A broker with the settings that some clients need."""
    return servers.broker(
        redis=redis.url, reply_style="rabbitmq", server_name="RabbitMQ/4.2.5", heartbeat_grace=100
    )


@pytest.fixture
def greet(dial):
    """greet(headers) sends a CONNECT with just these headers, and returns the connected client."""

    def greet(headers, command="CONNECT"):
        client = dial()
        client.post(command, headers)
        client.expect_connected()
        return client

    return greet


def await_beats(client, count):
    wanted, deadline = client.eols + count, time.monotonic() + 10
    while client.eols < wanted:
        assert time.monotonic() < deadline, "the heart-beats stopped"
        with contextlib.suppress(Silence):
            pytest.fail(f"expected only heart-beats, got {client.read(0.02)}")


# Connecting


@pytest.mark.parametrize("version", ["1.1", "1.2"])
def test_stomp_py_and_stompjs_may_omit_host(greet, version):
    assert greet({"accept-version": version}).version == version


@pytest.mark.parametrize("host", ["mq.example.com", "127.0.0.1", "default", "/test", ""])
def test_any_host_that_stompit_or_stompest_names_is_accepted(greet, host):
    assert greet({"accept-version": "1.2", "host": host}).version == "1.2"


@pytest.mark.parametrize(
    ("settings", "taken", "refused"),
    [
        ({}, ["/", "", "mq", "mq.example.com:61613", "127.0.0.1", "[::1]", "fe80::1%eth0"], ["/test", "a/b"]),
        ({"virtual_host": "shop"}, ["shop", "", "localhost", "mq.example.com", "::1"], ["/", "test"]),
    ],
)
def test_rabbitmq_s_dialect_tells_a_server_s_name_from_a_virtual_host(rig, redis, settings, taken, refused):
    broker = rig.broker(redis=redis.url, namespace=f"hosts{len(settings)}", dialect="rabbitmq", **settings)
    for host in taken:
        rig.connect(broker, headers={"host": host})
    for host in refused:
        (client := rig.dial(broker)).post("CONNECT", {"host": host})
        (error,) = client.until_closed()
        assert (error["code"], "virtual_host" in error["message"]) == ("forbidden", True)


@pytest.mark.parametrize("command", ["STOMP", "CONNECT"])
def test_stomp_py_greeting_is_not_unescaped(greet, name, command):
    client = greet({"accept-version": "1.2", "client-id": rf"{name}\c\t"}, command)
    assert rf"session:{name}\c\t" in client.connected.lines


@pytest.mark.parametrize("version", VERSIONS)
def test_go_stomp_may_escape_its_passcode(greet, version):
    assert greet({"accept-version": version, "login": "guest", "passcode": r"a\cb"}).version == version


@pytest.mark.parametrize(
    ("offer", "chosen"), [(None, "1.0"), ("1.2,1.1,1.0", "1.2"), ("1.1,1.0", "1.1"), ("1.0,1.2,1.1", "1.2")]
)
def test_ruby_and_stompjs_get_the_highest_shared_version(greet, offer, chosen):
    assert greet({"accept-version": offer} if offer else {}).connected["version"] == chosen


@pytest.mark.parametrize(
    ("offer", "answer"),
    [(None, "0,0"), ("", "0,0"), (" 1000 , 2000 ", "2000,1000"), ("1000:1000", "1000,1000")],
)
def test_absent_or_hand_typed_heart_beat_is_understood(connect, offer, answer):
    assert connect("1.2", None if offer is None else {"heart-beat": offer}).connected["heart-beat"] == answer


def test_stompman_gets_a_version_and_heart_beats_that_are_not_zero(connect):
    connected = connect("1.2", {"heart-beat": "1000,1000"}).connected
    assert (connected["version"], connected["heart-beat"]) == ("1.2", "1000,1000")


def test_stomp_php_finds_its_dialect_in_the_server_header(rig, tuned, producer):
    assert producer.connected["server"].startswith("Hoofbeat/")
    assert producer.connected["server"].endswith(" (ActiveMQ compatible)")
    assert rig.connect(tuned).connected["server"] == "RabbitMQ/4.2.5"


# Heart-beats


def test_stomp_py_gets_beats_more_often_than_agreed(connect):
    client, start = connect("1.2", {"heart-beat": "0,1000"}), time.monotonic()
    await_beats(client, 4)
    assert time.monotonic() - start < 4


def test_stomp_py_gets_beats_while_redis_is_stalled(rig, tuned, redis, queue):
    client = rig.connect(tuned, headers={"heart-beat": "0,100"})
    with redis.paused():
        client.post("SEND", {"destination": queue, "receipt": "stored"})
        await_beats(client, 4)
    assert client.read()["receipt-id"] == "stored"


def test_any_byte_from_stompit_counts_as_a_beat(connect, drain, queue):
    client = connect("1.2", {"heart-beat": "300,0"})
    client.write(f"SEND\ndestination:{queue}\nreceipt:slow\n\n".encode())
    for _ in range(30):
        client.write(b"x")
        time.sleep(0.05)
    client.write(b"\0")
    assert client.read()["receipt-id"] == "slow"
    assert texts(drain(queue)) == ["x" * 30]


def test_hidden_stompjs_tab_lives_as_long_as_the_grace_allows(rig, tuned, connect, queue):
    indulged = rig.connect(tuned, headers={"heart-beat": "100,0"})
    promised_nothing = connect("1.2", {"heart-beat": "0,0"})
    (error,) = connect("1.2", {"heart-beat": "200,0"}).until_closed()
    assert "heart-beat" in error["message"]
    indulged.send(queue)
    promised_nothing.send(queue)


def test_stompit_is_not_timed_out_while_the_broker_has_stopped_reading(rig, redis, queue):
    client = rig.connect(rig.broker(redis=redis.url, namespace="paused"), headers={"heart-beat": "300,0"})
    with redis.paused():
        client.post("SEND", {"destination": queue})
        time.sleep(0.1)  # the first goes to Redis, and the second has to wait
        client.post("SEND", {"destination": queue, "receipt": "stored"}, "x" * 3_000_000)
        time.sleep(1.3)
    assert client.read().command == "RECEIPT"


def test_spring_relay_keeps_its_system_connection_among_idle_browsers(greet, topic):
    offer = {"accept-version": "1.1,1.2", "login": "guest", "passcode": "guest", "heart-beat": "10000,10000"}
    system, *browsers = (greet(offer) for _ in range(101))
    for browser in browsers:
        browser.subscribe(topic)
        browser.write(b"\n")
    for browser in browsers[50:]:
        browser.close()
    system.send(topic, "news")
    assert system.connected["heart-beat"] == "10000,10000"
    assert {browser.message().text for browser in browsers[:50]} == {"news"}


# Framing and headers


def test_python_booleans_from_stomp_py_and_django_stomp(producer, subscriber, name, queue):
    producer.send(queue, "x", {"persistent": "True", "test": name})
    worker = subscriber(queue, EACH)
    worker.nack(message := worker.message(), {"requeue": "False"})
    assert message["persistent"] == "true"
    assert subscriber("/queue/ActiveMQ.DLQ", headers={"selector": f"test = '{name}'"}).message().text == "x"


def test_old_stomp_js_is_told_that_content_length_counts_bytes(producer, drain, queue):
    producer.post("SEND", {"destination": queue, "content-length": len("héé")}, "héé")
    (error,) = producer.until_closed()
    assert "bytes" in error["message"]
    assert drain(queue) == []


def test_stompit_body_without_content_length_ends_at_the_nul(producer, subscriber, queue):
    producer.write(b"".join(encode("SEND", {"destination": queue}, body) for body in ("a\n\nb", "c")))
    messages = subscriber(queue).messages(2)
    assert [(each.text, each.get("content-length")) for each in messages] == [("a\n\nb", None), ("c", None)]


def test_ruby_puts_content_headers_on_every_frame(connect, drain, queue):
    extra = {"content-length": 0, "content-type": "text/plain; charset=UTF-8"}
    client = connect("1.2", extra)
    subscription = client.subscribe(queue, EACH, extra)
    client.send(queue, "x", {"suppress_content_length": "true"})
    client.ack(client.message(), extra)
    client.unsubscribe(subscription, extra)
    client.call("DISCONNECT", extra)
    assert drain(queue) == []


def test_legacy_stomp_js_leaves_colons_and_backslashes_unescaped(connect, subscriber, queue):
    connect("1.1").write(f"SEND\ndestination:{queue}\npath:C:\\temp\n\n\0".encode())
    assert subscriber(queue).message()["path"] == r"C:\temp"


def test_legacy_stomp_js_never_has_to_unescape_an_id(producer, subscriber, queue):
    producer.send(queue, "x", {"reply-to": "/temp-queue/r", "AMQ_SCHEDULED_DELAY": 1})
    reader = subscriber(queue, EACH)
    message = reader.message()
    ids = [message[header] for header in ("message-id", "ack", "reply-to", "scheduledJobId")]
    assert not set("".join(ids) + reader.connected["session"]) & set(":\\")


def test_stomp_py_and_stompjs_do_not_escape_header_names(producer, subscriber, queue):
    producer.write(f"SEND\ndestination:{queue}\ndir\\temp:1\nns:key:2\nend\\:3\n\n\0".encode())
    message = subscriber(queue).message()
    assert (message["dir\\temp"], message["ns"], message["end\\"]) == ("1", "key:2", "3")


@pytest.mark.parametrize("version", ["1.1", "1.2"])
def test_hand_written_space_after_the_colon_is_trimmed_from_control_headers(connect, queue, version):
    client = connect(version)
    client.write(f"SUBSCRIBE\nid: 1\ndestination: {queue}\nack: client\n\n\0".encode())
    client.write(f"SEND\ndestination: {queue}\npriority: 7\nnote: hi \nreceipt: sent\n\n\0".encode())
    assert client.reply()["receipt-id"] == "sent"
    message = client.message()
    expected = {"subscription": "1", "destination": queue, "priority": "7", "note": " hi "}
    assert expected.items() <= message.headers.items()


def test_first_of_rubys_repeated_headers_wins(producer, subscriber, queue):
    producer.write(f"SEND\ndestination:{queue}\ndestination:{queue}.other\ntag:1\ntag:2\n\n\0".encode())
    assert [line for line in subscriber(queue).message().lines if line.startswith("tag:")] == ["tag:1"]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("eol", ["\n", "\r\n"], ids=["stompit", "ruby-crlf"])
def test_line_ends_within_and_after_frames(connect, subscriber, queue, version, eol):
    frame = f"SEND{eol}destination:{queue}{eol}k:v{eol}{eol}x\0{eol}"
    connect(version).write(frame.encode() * 2)
    assert [(each.text, each["k"]) for each in subscriber(queue).messages(2)] == [("x", "v")] * 2


@pytest.mark.parametrize("form", ["{}", "/queue/{}/a/b"], ids=["stompman-bare", "spring-slashes"])
def test_destination_is_echoed_as_it_was_subscribed(producer, subscriber, name, form):
    destination = form.format(name)
    producer.send(f"/queue/{destination.removeprefix('/queue/')}", "x")
    assert subscriber(destination).message()["destination"] == destination


@pytest.mark.parametrize("prefix", ["", "/queue/", "queue://", "/amq/queue/"])
@pytest.mark.parametrize("form", ["{0}{1}.*", "/topic/{1}, {0}{1}.a"], ids=["wildcard", "composite"])
def test_a_queue_among_several_is_spelt_as_they_were_subscribed(producer, subscriber, name, prefix, form):
    producer.send(f"/queue/{name}.a", "x")
    assert subscriber(form.format(prefix, name)).message()["destination"] == f"{prefix}{name}.a"


# Subscribing


def test_acks_that_name_no_subscription_are_not_taken_for_the_one_with_an_empty_id(consumer, drain, queue):
    consumer.subscribe(f"{queue}.other", EACH, {"id": ""})
    consumer.subscribe(queue, EACH)
    consumer.send_all(queue, "abcdef")
    consumer.write(b"".join(encode("ACK", {"id": each["message-id"]}) for each in consumer.messages(6)))
    consumer.disconnect()
    assert drain(queue) == []


def test_spring_relay_unsubscribes_from_an_id_that_the_broker_never_saw(consumer, queue):
    consumer.unsubscribe("sub-0")
    consumer.send(queue)


def test_stomp_py_1_0_subscribes_and_unsubscribes_by_destination(connect, drain, queue):
    client = connect("1.0")
    client.call("SUBSCRIBE", {"destination": queue})
    client.send(queue, "during")
    assert client.message().text == "during"
    client.call("UNSUBSCRIBE", {"destination": queue})
    assert drain(queue) == []


def test_id_wins_when_stomp_php_unsubscribes_with_a_destination_too(consumer, topic):
    leaving, staying = consumer.subscribe(topic), consumer.subscribe(topic)
    consumer.unsubscribe(leaving, {"destination": topic})
    consumer.send_all(topic, "ab")
    assert [message["subscription"] for message in consumer.messages(2)] == [staying] * 2


@pytest.mark.parametrize("kind", ["queue", "topic"])
@pytest.mark.parametrize("ack", ["auto", EACH])
def test_stompit_gets_no_message_after_the_receipt_for_unsubscribe(producer, consumer, name, kind, ack):
    destination = f"/{kind}/{name}"
    subscription = consumer.subscribe(destination, ack)
    producer.write(encode("SEND", {"destination": destination}, "x" * 500) * 3000)
    consumer.read()
    consumer.unsubscribe(subscription)
    producer.send(destination)
    consumer.post("DISCONNECT", {"receipt": "bye"})
    assert [frame.command for frame in consumer.until_closed()] == ["RECEIPT"]


@pytest.mark.parametrize("kind", ["queue", "topic"])
def test_django_stomp_speaks_both_dialects_at_once(connect, producer, name, kind):
    destination = f"/{kind}/{name}"
    dead_letters = {"x-dead-letter-routing-key": f"DLQ.{name}", "x-dead-letter-exchange": ""}
    headers = {
        **dead_letters,
        "activemq.prefetchSize": 1,
        "prefetch-count": 1,
        "x-queue-name": name,
        "durable": "true",
        "auto-delete": "false",
        "activemq.subcriptionName": name,
    }
    worker = connect("1.1", {"client-id": name})
    worker.unsubscribe(worker.subscribe(destination, EACH, headers))
    producer.send(destination, "a", {**dead_letters, "persistent": "true"})
    producer.send(destination, "b")
    worker.subscribe(destination, EACH, headers)
    first = worker.message()
    worker.expect_silence(0.1)
    worker.ack(first)
    assert (first.text, worker.message().text) == ("a", "b")


def test_stomp_php_prefetch_of_one_does_not_stall_auto_mode(producer, subscriber, queue):
    producer.send_all(queue, "abcdef")
    assert texts(subscriber(queue, "auto", {"activemq.prefetchSize": 1}).messages(6)) == list("abcdef")


def test_go_stomp_gets_replies_without_subscribing_in_rabbitmq_style(rig, tuned, queue):
    server, caller = rig.subscriber(tuned, queue), rig.connect(tuned)
    for body in "ab":
        caller.send(queue, body, {"reply-to": "/temp-queue/x"})
        reply_to = server.message()["reply-to"]
        assert reply_to.startswith("/reply-queue/")
        server.send(reply_to, body.upper())
        reply = caller.message()
        assert (reply.text, reply["subscription"]) == (body.upper(), "/temp-queue/x")


def test_go_stomp_is_not_subscribed_implicitly_by_default(producer, subscriber, queue):
    server = subscriber(queue)
    producer.send(queue, "ping", {"reply-to": "/temp-queue/x"})
    server.send(server.message()["reply-to"], "pong")
    subscription = producer.subscribe("/temp-queue/x")
    assert producer.message()["subscription"] == subscription


# Acknowledging


def test_stompest_and_go_stomp_acknowledge_individually_in_1_0(producer, subscriber, drain, queue):
    producer.send_all(queue, "abc")
    worker = subscriber(queue, EACH, {"id": "w"}, "1.0")
    worker.ack(worker.messages(3)[1], {"subscription": "w"})
    worker.disconnect()
    assert texts(drain(queue)) == ["a", "c"]


@pytest.mark.parametrize("command", ["ACK", "NACK"])
@pytest.mark.parametrize(
    "naming",
    [
        pytest.param({"id": "message-id"}, id="stomp-php"),
        pytest.param({"message-id": "message-id"}, id="ruby"),
        pytest.param({"id": "ack", "message-id": "message-id", "subscription": "subscription"}, id="stompit"),
    ],
)
def test_1_2_answer_may_name_the_message_id(producer, subscriber, queue, command, naming):
    producer.send_all(queue, "ab")
    worker = subscriber(queue, EACH, {"activemq.prefetchSize": 1})
    message = worker.message()
    worker.call(command, {header: message[source] for header, source in naming.items()})
    assert worker.message().text == "b"


def test_workers_late_ack_is_ignored_once_the_message_is_requeued(producer, consumer, drain, queue):
    producer.send(queue, "x")
    subscription = consumer.subscribe(queue, EACH)
    message = consumer.message()
    consumer.unsubscribe(subscription)
    consumer.ack(message)
    assert texts(drain(queue)) == ["x"]


def test_workers_late_ack_counts_while_it_still_holds_the_message(producer, consumer, drain, queue):
    producer.send(queue, "x")
    subscription = consumer.subscribe(queue, EACH)
    message = consumer.message()
    consumer.unsubscribe(subscription, {"drain": "true"})
    consumer.ack(message)
    consumer.disconnect()
    assert drain(queue) == []


@pytest.mark.parametrize("ack", ["auto", EACH])
def test_applications_needless_ack_is_ignored(producer, subscriber, queue, ack):
    worker = subscriber(queue, ack, version="1.1")
    producer.send(queue, "a")
    message = worker.message()
    worker.ack(message)
    worker.ack(message)
    producer.send(queue, "b")
    assert worker.message().text == "b"


def test_ruby_unreceive_sends_a_message_back_with_the_brokers_headers(producer, subscriber, queue):
    producer.send(queue, "x", {"content-length": 1})
    subscriber(queue, EACH).disconnect()
    worker = subscriber(queue, EACH)
    old = worker.message()
    worker.send(
        f"{queue}.again", old.body, {**old.headers, "destination": f"{queue}.again", "redelivered": "true"}
    )
    new = subscriber(f"{queue}.again", EACH, {"id": "fresh"}).message()
    assert len(new.lines) == len(new.headers)
    assert not {"redelivered", "delivery-count", "receipt"} & new.headers.keys()
    assert all(new[header] != old[header] for header in ("ack", "message-id", "subscription"))


# Receipts and leaving


def test_stomp_php_gets_a_receipt_for_every_frame_in_order(producer, queue, topic):
    transaction = {"transaction": "t"}
    frames = [
        ("SEND", {"destination": queue}),
        ("BEGIN", transaction),
        ("SUBSCRIBE", {"id": "1", "destination": f"{queue}.*"}),
        ("SEND", {"destination": topic, **transaction}),
        ("ACK", {"id": "unknown"}),
        ("COMMIT", transaction),
        ("SUBSCRIBE", {"id": "2", "destination": topic}),
        ("NACK", {"id": "unknown"}),
        ("BEGIN", transaction),
        ("ABORT", transaction),
        ("UNSUBSCRIBE", {"id": "1"}),
        ("DISCONNECT", {}),
    ]
    wire = (encode(command, {**headers, "receipt": n}) for n, (command, headers) in enumerate(frames))
    producer.write(b"".join(wire))
    assert [frame["receipt-id"] for frame in producer.until_closed()] == list(map(str, range(len(frames))))


def test_spring_closes_straight_after_disconnect_and_loses_nothing(producer, subscriber, queue):
    bodies = list(map(str, range(500)))
    producer.write(b"".join(encode("SEND", {"destination": queue}, body) for body in bodies))
    producer.post("DISCONNECT")
    producer.close()
    assert texts(subscriber(queue).messages(500)) == bodies


def test_stompit_resets_after_the_receipt_for_disconnect_and_loses_nothing(producer, drain, queue):
    producer.write(encode("SEND", {"destination": queue}, "x") * 500)
    producer.call("DISCONNECT")
    producer.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    producer.close()
    assert len(drain(queue)) == 500
