"""Turns ActiveMQ's and RabbitMQ's headers into typed options. Nothing behind it knows their spelling."""

import re
from functools import lru_cache

from broker.config.settings import MOST_PREFETCH, Settings
from broker.delivery.options import AckMode, SubscriptionOptions
from broker.model.destination import Destination, Kind
from broker.model.errors import ClientError, quoted
from broker.model.message import DEFAULT_PRIORITY, HIGHEST_PRIORITY, Message
from broker.model.pattern import is_wildcard
from broker.stomp.headers import flag, number, optional, required
from frames import Frame

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_UNSUPPORTED_PREFIXES = ("/topic/", "/temp-queue/", "/temp-topic/", "/remote-temp-", "/stream/", "/exchange/")

# The broker writes these itself. A relay sends them back with the rest, and they are dropped.
_BROKER_OWNED = frozenset(
    {"message-id", "subscription", "ack", "redelivered", "delivery-count", "browser", "JMSXUserID"}
)
_UNSUPPORTED_ON_SEND = frozenset(
    {
        *("AMQ_SCHEDULED_DELAY", "AMQ_SCHEDULED_PERIOD", "AMQ_SCHEDULED_REPEAT", "AMQ_SCHEDULED_CRON"),
        *("AMQ_SCHEDULED_TIME", "x-delay", "expires", "expiration", "JMSXGroupID", "ActiveMQ.Retain"),
        *("broadcast", "dedupe-id", "_AMQ_DUPL_ID", "x-max-length", "x-message-ttl"),
    }
)
_UNSUPPORTED_ON_SUBSCRIBE = frozenset(
    {
        *("selector", "browser", "activemq.exclusive", "activemq.priority", "activemq.subscriptionName"),
        *("ack-timeout", "x-max-length", "x-message-ttl", "group", "offset", "x-stream-offset"),
    }
)
_NEEDS_A_LOOK = _BROKER_OWNED | _UNSUPPORTED_ON_SEND | {"priority", "timestamp", "amq-msg-type"}


@lru_cache(maxsize=4096)
def read_destination(text: str, longest: int) -> Destination:
    text = text.strip()
    name = text.removeprefix("/queue/")
    if not name:
        raise ClientError("the destination has no name")
    if len(name) > longest:
        raise ClientError(f"the destination's name is over {longest} characters (max_name_length)")
    if _CONTROL_CHARACTER.search(name):
        raise ClientError(f"the destination {quoted(text)} holds a control character")
    if text.startswith(_UNSUPPORTED_PREFIXES) or "," in name:
        raise ClientError(f"the destination {quoted(text)} is not supported: name one queue")
    return Destination(Kind.QUEUE, name)


def read_message(frame: Frame) -> Message:
    """Takes over the frame's headers, from which those that address it have been removed."""
    headers = frame.headers
    message = Message(headers, frame.body)
    if "content-length" in headers:
        headers["content-length"] = str(len(frame.body))
    if headers.get("persistent", "true") != "true" and headers.pop("persistent").strip().lower() == "true":
        headers["persistent"] = "true"  # and never "false": some clients only test for the header
    if _NEEDS_A_LOOK.isdisjoint(headers):
        return message

    _refuse_unsupported(headers, _UNSUPPORTED_ON_SEND)
    priority = number(headers, "priority")
    message.priority = DEFAULT_PRIORITY if priority is None else min(priority, HIGHEST_PRIORITY)
    if (timestamp := number(headers, "timestamp")) is None:
        headers.pop("timestamp", None)
    else:
        headers["timestamp"] = str(timestamp)
    # Consumers tell bytes from text by whether there is a content-length.
    kind = headers.pop("amq-msg-type", "").strip().lower()
    if kind == "bytes":
        headers["content-length"] = str(len(frame.body))
    elif kind == "text" and b"\0" not in frame.body:
        headers.pop("content-length", None)
    for name in (*_BROKER_OWNED, "priority", "expires"):
        headers.pop(name, None)
    return message


def read_subscription(frame: Frame, settings: Settings) -> SubscriptionOptions:
    headers = frame.headers
    destination = read_destination(required(frame, "destination"), settings.max_name_length)
    if is_wildcard(destination):
        raise ClientError("wildcard subscriptions are not supported")
    _refuse_unsupported(headers, _UNSUPPORTED_ON_SUBSCRIBE)
    return SubscriptionOptions(
        destination=destination,
        ack=_ack_mode(headers),
        prefetch=_prefetch(headers, settings.prefetch),
        redelivery_delay_ms=number(headers, "activemq.redeliveryDelay"),
        max_redeliveries=number(headers, "activemq.maximumRedeliveries", least=-1),
    )


def wants_requeue(nack: Frame) -> bool:
    return flag(nack.headers, "requeue", default=True)


def wants_drain(unsubscribe: Frame) -> bool:
    return flag(unsubscribe.headers, "drain")


def _ack_mode(headers: dict[str, str]) -> AckMode:
    text = optional(headers, "ack") or AckMode.AUTO
    try:
        return AckMode(text.lower())
    except ValueError:
        raise ClientError(f"ack must be auto, client or client-individual, not {quoted(text)}") from None


def _prefetch(headers: dict[str, str], default: int) -> int:
    if (size := number(headers, "activemq.prefetchSize")) is not None:
        return min(size or 1, MOST_PREFETCH)  # 0 asks ActiveMQ for polling, which STOMP cannot do
    if (count := number(headers, "prefetch-count")) is not None:
        return min(count or MOST_PREFETCH, MOST_PREFETCH)  # 0 asks RabbitMQ for no limit
    return default


def _refuse_unsupported(headers: dict[str, str], names: frozenset[str]) -> None:
    for name in names.intersection(headers):
        if headers[name].strip().lower() not in ("", "0", "false"):
            raise ClientError(f"the header {name!r} is not supported")
