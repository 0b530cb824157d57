"""The spans of each kind of message. `make test-otel` runs these with a real Collector as the receiver."""

import os
import secrets
import time

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from opentelemetry.semconv._incubating.attributes import messaging_attributes

from tests.otel.receivers import Collector, Receiver
from tests.support.calls import Api
from tests.support.layouts import queue_tables
from tests.support.servers import eventually, free_port
from tests.support.talk import EACH
from tests.support.wire import now_ms

POLICIES = {
    "/queue/>": 'dead_letter_queue = "DLQ.<name>"; redelivery_delay = "10ms"; max_redeliveries = 1',
    "/queue/impatient.>": 'ack_timeout = "50ms"',
    "/queue/quiet.>": "trace = false",
    "/queue/raw.>": 'format = "raw"',
}
PARENT = "00f067aa0ba902b7"
WAITED, DONE = ("wait", "delivered"), ("process", "acknowledged")


@pytest.fixture(scope="module")
def receiver(servers, tmp_path_factory):
    is_real = "OTELCOL" in os.environ
    return servers.enter_context(Collector(tmp_path_factory.mktemp("collector")) if is_real else Receiver())


@pytest.fixture(scope="module")
def nodes(servers, receiver):
    variables = receiver.variables | {"OTEL_RESOURCE_ATTRIBUTES": "stable=north"}
    return [
        servers.broker(config=queue_tables(POLICIES), environment=variables, otel=True, http_port=free_port())
    ]


@pytest.fixture
def exported(connect, receiver):
    """exported(destination) returns all of its spans so far, since it waits for those of a later message."""

    def exported(destination):
        client, marker = connect(), f"/queue/marker.{secrets.token_hex(8)}"
        client.send(marker)
        client.subscribe(marker)
        receiver.wait_for(marker, 2)
        return receiver.spans(destination)

    return exported


def traceparent(trace_id, flags="01"):
    return {"traceparent": f"00-{trace_id}-{PARENT}-{flags}"}


def summaries(spans):
    return [span.summary for span in spans]


def test_a_wait_and_a_handling_join_the_sender_s_trace(producer, connect, exported, queue):
    trace_id, worker = secrets.token_hex(16), connect(headers={"client-id": "worker-1"})
    headers = traceparent(trace_id) | {"tracestate": "hay=bale", "correlation-id": "4711", "pin": "hush-hush"}
    times = [time.time_ns() - 1_000_000]  # A message's time is cut to whole milliseconds.
    producer.send(queue, "hush-hush", headers)
    times.append(time.time_ns())
    worker.subscribe(queue, EACH)
    message = worker.message()
    times.append(time.time_ns())
    worker.ack(message)
    times.append(time.time_ns())

    wait, handling = exported(queue)

    assert message["traceparent"] == headers["traceparent"]
    shared = {
        messaging_attributes.MESSAGING_SYSTEM: "hoofbeat",
        messaging_attributes.MESSAGING_DESTINATION_NAME: queue,
        messaging_attributes.MESSAGING_MESSAGE_ID: message["message-id"],
        messaging_attributes.MESSAGING_MESSAGE_CONVERSATION_ID: "4711",
        messaging_attributes.MESSAGING_MESSAGE_BODY_SIZE: 9,
        messaging_attributes.MESSAGING_CLIENT_ID: "worker-1",
        "hoofbeat.delivery_count": 1,
    }
    assert wait.attributes == shared | {"messaging.operation.name": "wait", "hoofbeat.outcome": "delivered"}
    assert handling.attributes == shared | {
        messaging_attributes.MESSAGING_OPERATION_NAME: "process",
        messaging_attributes.MESSAGING_OPERATION_TYPE: "process",
        "hoofbeat.outcome": "acknowledged",
    }
    assert (wait.raw.name, wait.raw.kind) == (f"wait {queue}", Span.SPAN_KIND_INTERNAL)
    assert (handling.raw.name, handling.raw.kind) == (f"process {queue}", Span.SPAN_KIND_CONSUMER)
    assert [link.span_id.hex() for link in handling.raw.links] == [PARENT]
    for span in (wait, handling):
        assert (span.raw.trace_id.hex(), span.raw.parent_span_id.hex()) == (trace_id, PARENT)
        assert (span.raw.trace_state, span.raw.status.code) == ("hay=bale", Status.STATUS_CODE_UNSET)
        assert span.resource.items() >= {"service.name": "hoofbeat", "stable": "north"}.items()
        assert "hush" not in str(span)
    assert times[0] <= wait.raw.start_time_unix_nano <= times[1] <= wait.raw.end_time_unix_nano <= times[2]
    assert handling.raw.start_time_unix_nano == wait.raw.end_time_unix_nano
    assert times[2] <= handling.raw.end_time_unix_nano <= times[3]


def test_each_attempt_has_its_spans_and_a_dead_letter_stays_in_the_trace(
    producer, subscriber, exported, queue, name
):
    trace_id, dead = secrets.token_hex(16), f"/queue/DLQ.{name}"
    producer.send(queue, "", traceparent(trace_id))
    worker = subscriber(queue, EACH)
    for _ in range(2):
        worker.nack(worker.message())
    (undertaker := subscriber(dead, EACH)).ack(undertaker.message())

    attempts, afterwards = exported(queue), exported(dead)

    assert (summaries(attempts), summaries(afterwards)) == (
        [WAITED, ("process", "nacked")] * 2,
        [WAITED, DONE],
    )
    assert [span.attributes["hoofbeat.delivery_count"] for span in attempts] == [1, 1, 2, 2]
    assert (attempts[1].attributes["error.type"], attempts[1].raw.status.code) == (
        "nacked",
        Status.STATUS_CODE_ERROR,
    )
    assert attempts[2].raw.start_time_unix_nano == attempts[1].raw.end_time_unix_nano
    assert afterwards[0].raw.start_time_unix_nano // 10**6 == attempts[3].raw.end_time_unix_nano // 10**6
    assert {span.raw.trace_id.hex() for span in attempts + afterwards} == {trace_id}


def test_a_handling_ends_when_its_consumer_leaves_or_takes_too_long(producer, subscriber, receiver, name):
    for queue, outcome in (f"/queue/{name}", "requeued"), (f"/queue/impatient.{name}", "timed-out"):
        producer.send(queue)
        (worker := subscriber(queue, EACH)).message()
        if outcome == "requeued":
            worker.disconnect()
        assert summaries(receiver.wait_for(queue, 2))[:2] == [WAITED, ("process", outcome)]


def test_a_message_that_expires_has_only_a_wait(producer, subscriber, receiver, exported, queue):
    producer.send(queue, "", {"expires": (expiry := now_ms() + 300)})
    eventually(lambda: now_ms() > expiry)
    subscriber(queue, EACH)
    receiver.wait_for(queue, 1)
    (wait,) = exported(queue)
    assert (wait.summary, wait.attributes["error.type"]) == (("wait", "expired"), "expired")


def test_a_sender_that_does_not_sample_is_obeyed(producer, subscriber, exported, queue):
    wanted = secrets.token_hex(16)
    producer.send(queue, "", traceparent(secrets.token_hex(16), "00"))
    producer.send(queue, "", traceparent(wanted))
    worker = subscriber(queue, "client")
    worker.ack(worker.messages(2)[-1])
    assert [span.raw.trace_id.hex() for span in exported(queue)] == [wanted] * 2


def test_a_bad_or_missing_traceparent_begins_a_trace_and_logs_nothing(
    nodes, producer, subscriber, exported, queue
):
    trace_id, logged = secrets.token_hex(16), nodes[0].log
    bad = ["", "é\n", "0" * 5000, f"00-{'0' * 32}-{PARENT}-01", f"ff-{trace_id}-{PARENT}-01"]
    for headers in [{}, *({"traceparent": text} for text in bad)]:
        producer.send(queue, f"\ntraceparent:00-{trace_id}-{PARENT}-01\n", headers)
    producer.send(queue, "", traceparent(trace_id) | {"tracestate": "no, = good"})
    worker = subscriber(queue, "client")
    worker.ack(worker.messages(7)[-1])

    spans = [span.raw for span in exported(queue)]

    waits, handlings = spans[0::2], spans[1::2]
    assert len({wait.trace_id for wait in waits}) == 7
    assert [wait.trace_id.hex() for wait in waits if wait.parent_span_id] == [trace_id]
    assert sum(each.parent_span_id == wait.span_id for wait, each in zip(waits, handlings, strict=True)) == 6
    assert nodes[0].log == logged


def test_a_topic_s_subscribers_each_have_their_spans(producer, subscriber, durable, exported, topic, name):
    readers, keeper = [subscriber(topic), subscriber(topic)], durable(topic)
    producer.send(topic)
    for reader in readers:
        reader.message()
    keeper.ack(keeper.message())
    found = [
        (span.summary, span.attributes.get(messaging_attributes.MESSAGING_DESTINATION_SUBSCRIPTION_NAME))
        for span in exported(topic)
    ]
    assert found == [(WAITED, None)] * 2 + [(each, f"client/{name}/feed") for each in (WAITED, DONE)]


def test_a_stream_s_group_is_named(producer, subscriber, exported, name):
    worker = subscriber(stream := f"/stream/{name}", EACH, {"group": "billing"})
    producer.send(stream)
    worker.ack(worker.message())
    groups = [
        span.attributes[messaging_attributes.MESSAGING_CONSUMER_GROUP_NAME] for span in exported(stream)
    ]
    assert groups == ["billing"] * 2


@pytest.mark.parametrize("policy", ["plain", "raw"])
def test_messages_that_need_no_ack_have_spans_too(producer, subscriber, receiver, exported, name, policy):
    worker = subscriber(queue := f"/queue/{policy}.{name}")
    for body in "123":
        producer.send(queue, body, {"persistent": "false"})
        worker.message()
    receiver.wait_for(queue, 6)
    spans = exported(queue)
    assert summaries(spans) == [WAITED, DONE] * 3
    assert all(span.raw.start_time_unix_nano > time.time_ns() - 600 * 10**9 for span in spans)


def test_a_queue_whose_trace_is_off_has_no_spans_even_if_watched(nodes, producer, subscriber, exported, name):
    worker = subscriber(queue := f"/queue/quiet.{name}", EACH)
    Api(nodes[0]).do("GET", "tail", destination=queue)
    producer.send(queue, "", traceparent(secrets.token_hex(16)))
    worker.ack(worker.message())
    assert exported(queue) == []


def test_a_burst_that_the_trace_would_sample_loses_no_span(producer, subscriber, receiver, queue):
    worker, trace_id = subscriber(queue), secrets.token_hex(16)
    producer.send_all(queue, [""] * 7000, traceparent(secrets.token_hex(16), "00"))
    producer.send(queue, "last", traceparent(trace_id))
    worker.until("last")
    assert [span.raw.trace_id.hex() for span in receiver.wait_for(queue, 2)] == [trace_id] * 2
