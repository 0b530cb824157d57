"""Turning the export on and off, and a receiver or an exporter that fails."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from broker.config import Settings
from broker.model.errors import StartupError
from broker.otel import check_otel
from tests.otel.receivers import Receiver
from tests.support.observe import is_alive, refusal
from tests.support.servers import eventually
from tests.support.talk import EACH

lengthy = pytest.mark.skipif("OTELCOL" not in os.environ, reason="make test-otel runs it")


@pytest.fixture
def receiver(rig):
    return rig.enter_context(Receiver())


@pytest.fixture
def start(rig, receiver, shared_redis, name):
    def start(config="", otel=True, **variables):
        environment = receiver.variables | variables
        return rig.broker(
            config=config, environment=environment, otel=otel, redis=shared_redis.url, namespace=name
        )

    return start


def handle(rig, node, queue, count=1, headers=None):
    worker = rig.subscriber(node, queue, "client")
    rig.connect(node).send_all(queue, [""] * count, headers)
    worker.ack(worker.messages(count)[-1])
    worker.disconnect()


def dropped(node, what):
    return sum(each[what] for each in node.events("spans were dropped"))


def test_the_last_spans_are_sent_though_every_process_is_told_to_stop(rig, start, receiver, queue):
    node = start(OTEL_SERVICE_NAME="barn")
    rig.connect(node).send(queue)
    rig.subscriber(node, queue, EACH).message()
    (exporter,) = node.children()
    os.kill(exporter, signal.SIGTERM)

    assert node.terminate() == 0

    spans = receiver.spans(queue)
    assert [span.summary for span in spans] == [("wait", "delivered"), ("process", "requeued")]
    assert spans[0].resource["service.name"] == "barn"
    assert (is_alive(exporter), node.events("spans were dropped")) == (False, [])


@lengthy
def test_each_worker_exports_its_own_deliveries(rig, receiver, shared_redis, name, queue):
    node = rig.broker(
        environment=receiver.variables, otel=True, workers=2, redis=shared_redis.url, namespace=name
    )
    assert len(node.children()) == 2
    for _ in range(10):
        handle(rig, node, queue)
    assert (node.terminate(), len(receiver.spans(queue))) == (0, 20)


def test_the_standard_sampler_decides(rig, start, receiver, queue):
    node = start(OTEL_TRACES_SAMPLER="parentbased_always_off")
    handle(rig, node, queue)
    handle(rig, node, queue, headers={"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"})
    node.terminate()
    assert [span.raw.trace_id.hex() for span in receiver.spans(queue)] == ["a" * 32] * 2


def test_a_refusal_is_logged_and_counted_and_no_secret_is(rig, start, receiver, queue):
    node = start(OTEL_EXPORTER_OTLP_HEADERS="x-key=hush-1,hush-2")
    receiver.status = 401
    handle(rig, node, queue)
    (outage,) = eventually(lambda: node.events("spans cannot be exported"))
    receiver.status = 200
    handle(rig, node, queue)
    node.terminate()
    assert (outage["cause"], receiver.headers[0]["x-key"]) == ("the receiver answered Unauthorized", "hush-1")
    assert (len(receiver.spans(queue)), dropped(node, "spans")) == (2, 2)
    assert node.events("OpenTelemetry reports")
    assert node.events("spans are exported again")
    assert "hush" not in node.log


def test_an_exporter_is_replaced_if_it_dies_and_does_not_outlive_its_node(rig, start, receiver, queue):
    node = start()
    os.kill(*node.children(), signal.SIGKILL)
    handle(rig, node, queue)
    eventually(lambda: node.events("spans cannot be exported"))
    handle(rig, node, f"{queue}.later")
    receiver.wait_for(f"{queue}.later", 2)
    (exporter,) = node.children()
    node.process.kill()
    eventually(lambda: not is_alive(exporter))


@lengthy
def test_a_receiver_that_hangs_holds_up_neither_messages_nor_the_stop(rig, start, receiver, queue):
    node = start(OTEL_EXPORTER_OTLP_TIMEOUT="600")
    receiver.is_awake.clear()
    handle(rig, node, queue)
    eventually(lambda: receiver.headers)
    handle(rig, node, queue, 10)
    assert node.terminate() == 0
    assert dropped(node, "events") == 22


@pytest.mark.slow
def test_the_backlog_is_bounded_and_the_export_goes_on_afterwards(rig, start, receiver, queue):
    node, count = start(OTEL_EXPORTER_OTLP_TIMEOUT="600"), 500
    receiver.is_awake.clear()
    handle(rig, node, f"{queue}.first")
    eventually(lambda: receiver.headers)
    for _ in range(5):  # Their events take 50 MB.
        handle(rig, node, queue, count // 5, {"padding": "x" * 50_000})
    receiver.is_awake.set()
    eventually(lambda: handle(rig, node, f"{queue}.later") or receiver.spans(f"{queue}.later"), timeout=60)
    node.terminate()
    whole = len(receiver.spans(queue)) // 2
    assert whole <= count // 3
    assert dropped(node, "events") >= 2 * (count - whole)


@lengthy
def test_a_flood_is_sampled_while_the_exporter_is_behind(rig, start, receiver, queue):
    node = start(OTEL_EXPORTER_OTLP_TIMEOUT="600", OTEL_TRACES_SAMPLER="parentbased_always_off")
    receiver.is_awake.clear()
    handle(rig, node, queue, headers={"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"})
    eventually(lambda: receiver.headers)
    handle(rig, node, queue, 60, {"padding": "x" * 50_000})
    worker = rig.subscriber(node, queue)
    rig.connect(node).send_all(queue, [""] * 15_000)
    worker.messages(15_000)
    receiver.is_awake.set()
    node.terminate()
    assert dropped(node, "pauses") > 0


@pytest.mark.parametrize("how", [{"otel": False}, {"OTEL_SDK_DISABLED": "true"}], ids=["unset", "disabled"])
def test_when_it_is_off_nothing_is_loaded_started_or_sent(rig, start, receiver, queue, how):
    node = start(PYTHONPROFILEIMPORTTIME="1", **how)
    handle(rig, node, queue)
    assert node.children() == set()
    node.terminate()
    assert "broker.process.node" in node.log
    # redis-py loads the SDK's metrics by itself wherever they are installed.
    ours = ("broker.otel.", "opentelemetry.sdk.trace", "opentelemetry.exporter")
    assert ([each for each in ours if each in node.log], receiver.headers) == ([], [])


def test_without_the_extra_it_says_what_to_install(receiver, tmp_path):
    program = "import sys; sys.modules['opentelemetry'] = None; from broker.cli import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", program, "serve"],
        env={"HOOFBEAT_OTEL": "true", "PYTHONPATH": str(Path(__file__).parents[2]), **receiver.variables},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert 'pip install ".[otel]"' in result.stderr


def test_a_variable_that_the_sdk_refuses_is_named(receiver, tmp_path):
    environment = receiver.variables | {"OTEL_SPAN_LINK_COUNT_LIMIT": "many"}
    line = refusal(tmp_path, otel=True, environment=environment, log_level="error")
    assert "OTEL_SPAN_LINK_COUNT_LIMIT" in line


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/json"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "user:hush@127.0.0.1:4318"),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://127.0.0.1:hush"),
        ("OTEL_TRACES_EXPORTER", "zipkin"),
    ],
)
def test_what_cannot_work_is_refused(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(StartupError, match=f"^{variable} must be") as refused:
        check_otel(Settings(otel=True))
    assert "hush" not in str(refused.value)
