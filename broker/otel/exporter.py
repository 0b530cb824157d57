"""The process that makes spans of a node's events and sends them by OTLP. Its standard input is the line.

It takes the next events only when it has dealt with the last, so all that waits is in the node's backlog.
"""

import contextlib
import logging
import os
import pickle
import signal
import socket
from http import HTTPStatus

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from broker import __version__
from broker.model.events import Event
from broker.otel import spans
from broker.otel.line import LENGTH, Report, packed
from broker.otel.stages import Stages

_SPANS_IN_A_REQUEST = 512
_NICENESS = 5  # Where processors are short, messages come before their spans.
_PHRASES = frozenset(status.phrase for status in HTTPStatus)


class _Complaints(logging.Handler):
    """Keeps the gist of what the SDK logs, without the values that it quotes, which may be secret."""

    def __init__(self) -> None:
        super().__init__()
        self.templates: list[str] = []
        self.cause = ""  # This says why the last request failed.

    def emit(self, record: logging.LogRecord) -> None:
        self.templates.append(str(record.msg).replace("%s", "..."))
        for value in record.args or ():
            if isinstance(value, Exception):
                self.cause = type(value).__name__
            elif isinstance(value, str) and value in _PHRASES:
                self.cause = f"the receiver answered {value}"


class Exporter:
    """Holds the SDK's parts, which take their options from the standard OTEL_* variables."""

    def __init__(self) -> None:
        self._complaints = _Complaints()
        logging.basicConfig(level=logging.WARNING, handlers=[self._complaints])
        ours = Resource.create({"service.name": "hoofbeat", "service.version": __version__})
        provider = TracerProvider(
            resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        self._finished = InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(self._finished))
        self._tracer = provider.get_tracer("hoofbeat", __version__)
        self._otlp = OTLPSpanExporter()
        self._stages = Stages()
        self.warnings = tuple(dict.fromkeys(self._complaints.templates))

    def export(self, events: list[Event]) -> Report:
        """Sends the spans that these events end. After a request has failed, the rest are given up too."""
        for event in events:
            for stage in self._stages.ended_by(event):
                spans.record(self._tracer, stage)
        finished, sent = self._finished.get_finished_spans(), 0
        self._finished.clear()
        forgotten, self._stages.forgotten = self._stages.forgotten, 0
        self._complaints.templates.clear()
        self._complaints.cause = "the receiver did not take them in time"
        while request := finished[sent : sent + _SPANS_IN_A_REQUEST]:
            if self._otlp.export(request) is not SpanExportResult.SUCCESS:
                return Report(self._complaints.cause, (), sent, len(finished) - sent, forgotten)
            sent += len(request)
        return Report(sent=sent, forgotten=forgotten)


def serve(line: socket.socket) -> None:
    """Exports until the node closes the line."""
    try:
        exporter = Exporter()
    except (ValueError, RuntimeError) as error:
        # The SDK's text may quote a variable's value, so only names are passed on.
        names = [name for name in os.environ if name.startswith("OTEL_") and name in str(error)]
        line.sendall(packed(Report(f"the SDK refuses {', '.join(names) or 'an OTEL_* variable'}")))
        return
    line.sendall(packed(Report(warnings=exporter.warnings)))
    os.nice(_NICENESS)
    with line.makefile("rb") as incoming:
        while len(prefix := incoming.read(LENGTH.size)) == LENGTH.size:
            (size,) = LENGTH.unpack(prefix)
            if len(data := incoming.read(size)) == size:
                line.sendall(packed(exporter.export(pickle.loads(data))))


if __name__ == "__main__":
    # A signal to all of the broker's processes must not end this one before the node's last events have come.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(ConnectionError):
        serve(socket.socket(fileno=0))
