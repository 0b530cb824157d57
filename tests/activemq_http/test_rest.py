"""/api/message, called as ActiveMQ's curl examples call it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.activemq_http.caller import ANONYMOUS_IMAGE, FOREIGN_IMAGE, FORM, queue_bean
from tests.support.servers import eventually
from tests.support.wire import now_ms, texts


@pytest.mark.parametrize(
    ("target", "destination"),
    [
        ("/api/message/{}?type=queue", "/queue/{}"),
        ("/api/message?destination=queue://{}", "/queue/{}"),
        ("/api/message/{}", "/topic/{}"),
        ("/api/message/{}/a/b?type=queue", "/queue/{}.a.b"),
        ("/api/message?destination=topic://{}&type=queue", "/topic/{}"),
    ],
)
def test_a_form_is_sent(admin, subscriber, name, target, destination):
    reader = subscriber(destination.format(name))

    answer = admin.request("POST", target.format(name), "body=h%C3%A9llo+there", FORM)

    message = reader.message()
    assert (answer.status, answer.body, message.text) == (200, b"Message sent", "héllo there")
    assert answer.headers["messageID"] == message["message-id"]
    assert (message["persistent"], message["priority"]) == ("true", "5")
    assert "content-length" not in message


@pytest.mark.parametrize(
    ("content_type", "body"),
    [("application/json", b'{"body=": 1}'), (FORM["Content-Type"], b"a+b=c"), ("image/png", b"\xff\0\n")],
)
def test_a_raw_body_comes_back_unchanged(admin, name, content_type, body):
    target = f"/api/message/{name}?type=queue"
    admin.request("POST", target, body, {"Content-Type": content_type})
    assert admin.get(target).body == body


def test_parameters_become_headers(admin, subscriber, queue, name):
    special = "JMSCorrelationID=c&JMSReplyTo=answers&JMSType=t&JMSPriority=7&JMSTimeToLive=60000"
    form, before = "body=x&colour=bay&JMSDeliveryMode=non_persistent", now_ms()

    admin.request("POST", f"/api/message/{name}?type=queue&{special}", form, FORM)

    message = subscriber(queue).message()
    wanted = {
        "correlation-id": "c",
        "reply-to": "/queue/answers",
        "type": "t",
        "priority": "7",
        "colour": "bay",
    }
    assert wanted.items() <= message.headers.items()
    assert before <= int(message["expires"]) - 60000 <= now_ms()
    assert not {"persistent", "body", "JMSTimeToLive", "JMSDeliveryMode"} & message.headers.keys()


@pytest.mark.parametrize(
    ("method", "options"), [("GET", ""), ("DELETE", "&clientId=a&oneShot=true"), ("GET", "&clientId=a")]
)
def test_one_message_is_received(admin, producer, drain, queue, name, method, options):
    producer.send_all(queue, ["one", "two"], {"colour": "bay"})

    answer = admin.request(method, f"/api/message/{name}?type=queue&readTimeout=1000{options}")

    assert (answer.status, answer.body, answer.headers["colour"]) == (200, b"one", "bay")
    assert answer.headers["destination"] == f"queue://{name}"
    assert answer.headers["id"]
    (left,) = drain(queue)
    assert (left.text, left.get("redelivered")) == ("two", None)


def test_a_selector_chooses_and_no_message_is_204(admin, producer, queue, name):
    for region in ("eu", "us"):
        producer.send(queue, region, {"region": region})
    target, selector = f"/api/message/{name}?type=queue&readTimeout=", {"selector": "region = 'us'"}

    assert admin.get(f"{target}5000", selector).body == b"us"
    assert admin.get(f"{target}10", selector).status == 204


def test_a_receive_waits_for_a_message(admin, producer, queue, name):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(admin.get, f"/api/message/{name}?type=queue")
        eventually(lambda: admin.value(f"read/{queue_bean(name)}/ConsumerCount"))
        producer.send(queue, "late")
        assert waiting.result().body == b"late"


def test_a_client_id_keeps_a_topics_messages_between_requests(admin, producer, topic, name):
    target = f"/api/message/{name}?clientId={name}&readTimeout="
    assert admin.get(f"{target}0").status == 204

    producer.send_all(topic, "abc")
    assert admin.get(f"{target}5000", ANONYMOUS_IMAGE).status == 403
    assert [admin.get(f"{target}5000").body for _ in range(2)] == [b"a", b"b"]

    assert admin.request("POST", f"/api/message/{name}?clientId={name}&action=unsubscribe").status == 200
    assert admin.get(f"{target}50&oneShot=true").status == 204
    producer.send(topic, "unheard")
    assert admin.get(f"{target}50&oneShot=true").status == 204


def test_a_subscription_that_was_refused_is_refused_again(watcher, name):
    target = f"/api/message/{name}?clientId={name}&readTimeout=0"
    assert [watcher.get(target).status for _ in range(2)] == [403, 403]


def test_a_messages_headers_cannot_instruct_the_receiver(admin, producer, queue, name):
    headers = {
        "note": "é\r\nInjected: yes",
        "not a token": "x",
        "Set-Cookie": "a=b",
        "content-type": "text/html",
        "Transfer-Encoding": "chunked",
        "Access-Control-Allow-Origin": "*",
        "content-security-policy": "default-src *",
        "ID": "forged",
    }
    producer.send(queue, "<script>alert(1)</script>", headers)

    answer = admin.get(f"/api/message/{name}?type=queue")

    assert answer.body == b"<script>alert(1)</script>"
    assert answer.headers["note"].encode("latin-1").decode() == "é  Injected: yes"
    assert answer.headers["content-type"] == "application/xml"
    assert answer.headers["content-security-policy"].startswith("sandbox")
    assert answer.headers["id"] != "forged"
    for header in ("Injected", "Set-Cookie", "Transfer-Encoding", "Access-Control-Allow-Origin"):
        assert header not in answer.headers


@pytest.mark.parametrize(
    ("method", "target"),
    [
        ("POST", "/api/message"),
        ("POST", "/api/message/a?JMSTimeToLive=soon"),
        ("POST", "/api/message/a?JMSPriority=high"),
        ("GET", "/api/message/a?readTimeout=long"),
    ],
)
def test_a_mistake_is_explained(admin, method, target):
    answer = admin.request(method, target)
    assert (answer.status, answer.headers.get_content_type()) == (400, "text/plain")


def test_neither_a_foreign_page_nor_another_user_can_send_or_take(
    admin, watcher, producer, drain, queue, name
):
    producer.send(queue, "kept")
    target = f"/api/message/{name}?type=queue"

    for caller, headers in ((admin, FOREIGN_IMAGE), (admin, ANONYMOUS_IMAGE), (watcher, {})):
        assert caller.get(target, headers).status == 403
        assert caller.request("POST", target, "body=x", FORM | headers).status == 403
    assert texts(drain(queue)) == ["kept"]
