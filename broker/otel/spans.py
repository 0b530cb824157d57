"""Turns a stage into spans, with the names of OpenTelemetry's semantic conventions for messaging."""

from urllib.parse import unquote

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from broker.model.destination import Kind, stream_and_group
from broker.model.events import What
from broker.model.message import Flag
from broker.otel.stages import Stage

_FAILURES = frozenset({What.NACKED, What.TIMED_OUT, What.DEAD_LETTERED, What.EXPIRED, What.DROPPED})
_LONGEST_TEXT = 256  # A client's id or correlation id is cut to so many characters.
_extract = TraceContextTextMapPropagator().extract


def record(tracer: trace.Tracer, stage: Stage) -> None:
    """Makes the span of a stage's wait and that of its handling, if the sampler wants them."""
    headers, delivery = stage.message.headers(), stage.delivery
    context = _extract(headers)
    sender = trace.get_current_span(context).get_span_context()
    # A durable subscription's copy names its topic.
    name = headers.get("destination") if stage.destination.kind is Kind.DURABLE else None
    name = name or str(stage.destination)
    waited_until = delivery.time if delivery else stage.ended
    # A sender's node and Redis each have a clock, and the two may differ.
    waited_from = min(_start_of_wait(stage, headers), waited_until)

    wait = tracer.start_span(f"wait {name}", context, start_time=1000 * waited_from)
    if not wait.is_recording():
        return
    attributes = _attributes_of(stage, headers) | {"messaging.destination.name": name}
    wait.set_attributes(attributes | {"messaging.operation.name": "wait"})
    if not delivery or stage.outcome is What.DELIVERED:
        _end(wait, stage.outcome, waited_until)
        return
    _end(wait, What.DELIVERED, waited_until)

    handling = tracer.start_span(
        f"process {name}",
        context if sender.is_valid else trace.set_span_in_context(wait),
        trace.SpanKind.CONSUMER,
        attributes | {"messaging.operation.name": "process", "messaging.operation.type": "process"},
        [trace.Link(sender)] if sender.is_valid else [],
        start_time=1000 * delivery.time,
    )
    _end(handling, stage.outcome, max(stage.ended, delivery.time))


def _start_of_wait(stage: Stage, headers: dict[str, str]) -> int:
    """Returns it in µs since 1970."""
    if stage.returned:
        return stage.returned
    died = headers.get("dead-lettered-at", "") if stage.message.flags & Flag.DEAD else ""
    return 1000 * (int(died) if died.isdecimal() and len(died) < 20 else stage.message.enqueued)


def _attributes_of(stage: Stage, headers: dict[str, str]) -> dict[str, str | int]:
    destination, message, delivery = stage.destination, stage.message, stage.delivery
    attributes: dict[str, str | int] = {
        "messaging.system": "hoofbeat",
        "messaging.message.id": message.id.decode(errors="replace"),
        "messaging.message.body.size": message.body_size,
    }
    if correlation_id := headers.get("correlation-id"):
        attributes["messaging.message.conversation_id"] = correlation_id[:_LONGEST_TEXT]
    if destination.kind is Kind.GROUP:
        attributes["messaging.consumer.group.name"] = stream_and_group(destination)[1]
    if destination.kind is Kind.DURABLE:
        attributes["messaging.destination.subscription.name"] = unquote(destination.name)
    if delivery:
        attributes["hoofbeat.delivery_count"] = delivery.number
    if delivery and delivery.who:
        connection, _user, client_id, _address = delivery.who
        attributes["messaging.client.id"] = (client_id or connection)[:_LONGEST_TEXT]
    return attributes


def _end(span: trace.Span, outcome: What, time: int) -> None:
    span.set_attribute("hoofbeat.outcome", outcome.value)
    if outcome in _FAILURES:
        span.set_attribute("error.type", outcome.value)
        span.set_status(trace.StatusCode.ERROR)
    span.end(1000 * time)
