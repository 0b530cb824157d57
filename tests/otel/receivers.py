"""Two receivers of OTLP on loopback: a small one in this process, and a real OpenTelemetry Collector."""

import base64
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.servers import Server, eventually, is_listening


class Span(NamedTuple):
    raw: object  # the protobuf message
    attributes: dict
    resource: dict

    @property
    def summary(self):
        return self.raw.name.split()[0], self.attributes["hoofbeat.outcome"]


def _plain(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class _Receiving:
    """What both receivers offer. Each has a `port`, and `requests` for what it has taken."""

    @property
    def variables(self):
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.port}", "no_proxy": "127.0.0.1"}

    def spans(self, destination):
        return [
            Span(span, _plain(span.attributes), _plain(group.resource.attributes))
            for request in list(self.requests)
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
            if span.name.endswith(f" {destination}")
        ]

    def wait_for(self, destination, count):
        """Returns a destination's spans, once there are at least so many."""
        return eventually(lambda: len(found := self.spans(destination)) >= count and found, timeout=30)


class Receiver(_Receiving):
    """It answers with `status`, and only while `is_awake` is set."""

    def __init__(self):
        self.requests, self.headers, self.status = [], [], 200
        self.is_awake = threading.Event()
        self.is_awake.set()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                receiver.headers.append(self.headers)
                receiver.is_awake.wait()
                status = receiver.status if self.path == "/v1/traces" else 404
                if status == 200:
                    receiver.requests.append(ExportTraceServiceRequest.FromString(body))
                self.send_response(status)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.port = self._server.server_port

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.is_awake.set()
        self._server.shutdown()
        self._server.server_close()


class Collector(_Receiving, Server):
    """The program that the variable OTELCOL names. It writes what it takes to a file, as JSON."""

    def start(self):
        config = {
            "receivers": {"otlp": {"protocols": {"http": {"endpoint": f"127.0.0.1:{self.port}"}}}},
            "exporters": {"file": {"path": "spans.json", "flush_interval": "50ms"}},
            "service": {
                "telemetry": {"metrics": {"level": "none"}},
                "pipelines": {"traces": {"receivers": ["otlp"], "exporters": ["file"]}},
            },
        }
        (self.folder / "config.yaml").write_text(json.dumps(config))
        self.launch([os.environ["OTELCOL"], "--config", "file:config.yaml"])
        return self.wait_until(lambda: is_listening(self.port))

    @property
    def requests(self):
        *lines, _unfinished = (self.folder / "spans.json").read_text().split("\n")
        return [
            ParseDict(json.loads(line, object_hook=_respelt), ExportTraceServiceRequest()) for line in lines
        ]


def _respelt(fields):
    """OTLP's JSON has ids in hex, where protobuf's has base64."""
    ids = fields.keys() & {"traceId", "spanId", "parentSpanId"}
    return fields | {name: base64.b64encode(bytes.fromhex(fields[name])).decode() for name in ids}
