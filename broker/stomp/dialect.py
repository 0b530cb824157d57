"""Turns ActiveMQ's and RabbitMQ's headers into typed options. Nothing behind it knows their spelling.

docs/headers.rst lists them all.
"""

import re
from collections.abc import Callable
from urllib.parse import parse_qsl

from broker.config.settings import MOST_PREFETCH, Settings
from broker.delivery.options import AckMode, Durable, SubscriptionOptions
from broker.delivery.selector import parse_selector
from broker.model import jms_map
from broker.model.destination import Destination, Kind
from broker.model.errors import ClientError, quoted
from broker.model.message import GROUP_HEADER, HIGHEST_PRIORITY, LATEST_TIME, Flag, Message, now_ms
from broker.model.pattern import Pattern
from broker.model.schedule import FOREVER, Schedule, next_cron_time
from broker.stomp.addresses import OPTIONS
from broker.stomp.headers import first_of, flag, moment, number, optional
from frames import Frame

Headers = dict[str, str]

# SEND


def _read_priority(headers: Headers, message: Message) -> None:
    if (priority := number(headers, "priority")) is not None:
        message.priority = min(priority, HIGHEST_PRIORITY)


def _read_timestamp(headers: Headers, message: Message) -> None:
    if (timestamp := number(headers, "timestamp")) is not None:
        message.headers["timestamp"] = str(timestamp)


def _read_expiry(headers: Headers, message: Message) -> None:
    """`expires` is a time, and the other two are lifetimes. The earliest counts."""
    times = [number(headers, "expires") or 0]
    for name in ("expiration", "x-message-ttl"):
        if (lifetime := number(headers, name)) is not None:
            times.append(min(now_ms() + lifetime, LATEST_TIME))
            message.headers[name] = str(lifetime)
    message.expires = min(filter(None, times), default=0)


def _read_schedule(headers: Headers, message: Message) -> None:
    # RabbitMQ marks a delay that has been served with a minus sign.
    delay = number(headers, "AMQ_SCHEDULED_DELAY") or max(
        0, number(headers, "x-delay", least=-LATEST_TIME) or 0
    )
    schedule = Schedule(
        at=number(headers, "AMQ_SCHEDULED_TIME") or 0,
        delay=delay,
        period=number(headers, "AMQ_SCHEDULED_PERIOD") or 0,
        repeat=number(headers, "AMQ_SCHEDULED_REPEAT", least=FOREVER) or 0,
        cron=optional(headers, "AMQ_SCHEDULED_CRON") or "",
    )
    if schedule.repeat == FOREVER and (schedule.cron or not schedule.period):
        raise ClientError("AMQ_SCHEDULED_REPEAT:-1 needs an AMQ_SCHEDULED_PERIOD, and no AMQ_SCHEDULED_CRON")
    if schedule.cron:
        next_cron_time(schedule.cron, min(schedule.at, now_ms()) or now_ms())
    if schedule.at or schedule.delay or not schedule.is_once:
        message.schedule = schedule


def _read_group(headers: Headers, message: Message) -> None:
    if (sequence := number(headers, "JMSXGroupSeq", least=-LATEST_TIME)) is not None:
        message.headers["JMSXGroupSeq"] = str(sequence)
    if group := optional(headers, GROUP_HEADER):
        message.headers[GROUP_HEADER] = group
        message.flags |= Flag.GROUPED | (Flag.CLOSES_GROUP if (sequence or 0) < 0 else 0)


def _read_retain(headers: Headers, message: Message) -> None:
    message.retain = flag(headers, "ActiveMQ.Retain")


def _read_body_type(headers: Headers, message: Message) -> None:
    """Consumers tell bytes from text by whether there is a content-length."""
    kind = headers["amq-msg-type"].strip().lower()
    if kind == "bytes":
        message.headers["content-length"] = str(len(message.body))
    elif kind == "text" and b"\0" not in message.body:
        message.headers.pop("content-length", None)


def _drop(headers: Headers, message: Message) -> None:
    """The broker writes these itself, and a relay sends them back with the rest."""


def _read_dedupe_id(headers: Headers, message: Message) -> None:
    message.dedupe_id = first_of(headers, *_DEDUPE_IDS) or ""
    message.headers.update({name: headers[name] for name in _DEDUPE_IDS if name in headers})


def _read_broadcast(headers: Headers, message: Message) -> None:
    message.broadcast = flag(headers, "broadcast")


def _read_max_length(headers: Headers, message: Message) -> None:
    message.max_length = number(headers, "x-max-length", least=1)


def _refuse(headers: Headers, message: Message) -> None:
    _refuse_unsupported(headers, _UNSUPPORTED)


_DEDUPE_IDS = ("dedupe-id", "_AMQ_DUPL_ID")
_UNSUPPORTED = ("AMQ_SCHEDULER_ACTION", "x-overflow", "x-max-length-bytes", "x-expires")
# These headers are taken out of a message and given to their reader, which may put them back.
_READERS: dict[str, Callable[[Headers, Message], None]] = {
    "priority": _read_priority,
    "timestamp": _read_timestamp,
    **dict.fromkeys(("expires", "expiration", "x-message-ttl"), _read_expiry),
    **dict.fromkeys(
        (f"AMQ_SCHEDULED_{x}" for x in ("DELAY", "PERIOD", "REPEAT", "CRON", "TIME")), _read_schedule
    ),
    "x-delay": _read_schedule,
    **dict.fromkeys((GROUP_HEADER, "JMSXGroupSeq"), _read_group),
    "ActiveMQ.Retain": _read_retain,
    "amq-msg-type": _read_body_type,
    **dict.fromkeys(("message-id", "subscription", "ack", "redelivered", "delivery-count"), _drop),
    **dict.fromkeys(("browser", "ActiveMQ.Retained", "JMSXUserID"), _drop),
    **dict.fromkeys(_DEDUPE_IDS, _read_dedupe_id),
    "broadcast": _read_broadcast,
    "x-max-length": _read_max_length,
    **dict.fromkeys(_UNSUPPORTED, _refuse),
}
_HAS_A_READER = frozenset(_READERS)


def read_message(frame: Frame) -> Message:
    """Takes over the frame's headers, from which those that address it have been removed."""
    headers = frame.headers
    message = Message(headers, frame.body)
    if "content-length" in headers:
        headers["content-length"] = str(len(frame.body))
    if headers.get("persistent", "true") != "true" and headers.pop("persistent").strip().lower() == "true":
        headers["persistent"] = "true"  # and never "false": some clients only test for the header
    if not _HAS_A_READER.isdisjoint(headers):
        taken = {name: headers.pop(name) for name in list(headers) if name in _READERS}
        for reader in dict.fromkeys(map(_READERS.__getitem__, taken)):
            reader(taken, message)
    return message


# SUBSCRIBE and UNSUBSCRIBE

_ENTRY_ID = re.compile(r"(?:offset=)?([0-9]{1,19})(?:-([0-9]{1,19}))?")
_DURABLE_NAMES = (
    "activemq.subscriptionName",
    "activemq.subcriptionName",  # a misspelling that ActiveMQ accepts and clients send
    "durable-subscription-name",
)


def read_subscription(
    frame: Frame, destinations: tuple[Destination, ...], client_id: str, settings: Settings
) -> SubscriptionOptions:
    headers = {**_destination_options(frame.headers["destination"]), **frame.headers}
    _refuse_unsupported(headers, _UNSUPPORTED)
    selector = first_of(headers, "selector", "activemq.selector") or ""
    browser = flag(headers, "browser")
    if browser and not all(destination.kind.is_stored for destination in destinations):
        raise ClientError("only a queue can be browsed")
    group, limits = _stream_group(headers, destinations, settings), _limits(headers)
    if group and selector:
        raise ClientError("a group gets every message of its stream, so it cannot have a selector")
    return SubscriptionOptions(
        destinations=destinations,
        ack=_ack_mode(headers),
        prefetch=_prefetch(headers, settings.prefetch),
        redelivery_delay_ms=number(headers, "activemq.redeliveryDelay"),
        max_redeliveries=number(headers, "activemq.maximumRedeliveries", least=-1),
        selector_text=selector,
        selector=parse_selector(selector) if selector else None,
        exclusive=flag(headers, "activemq.exclusive"),
        priority=_consumer_priority(headers),
        no_local=flag(headers, "activemq.noLocal") or flag(headers, "no-local"),
        retroactive=flag(headers, "activemq.retroactive"),
        durable=_durable_for(destinations, headers, client_id, settings.max_name_length),
        ack_timeout_ms=number(headers, "ack-timeout"),
        limits=limits,
        group=group,
        after=_entry_before(headers),
        browser=browser,
        since=(moment(headers, "since") or 0) if browser else 0,
        limit=number(headers, "limit") if browser else None,
    )


def read_durable(headers: Headers, client_id: str) -> Durable | None:
    """The durable subscription that a SUBSCRIBE or UNSUBSCRIBE names, in either dialect."""
    name = first_of(headers, *_DURABLE_NAMES)
    if name and client_id:
        return Durable.of_client(client_id, name)
    if (flag(headers, "durable") or flag(headers, "persistent")) and not flag(headers, "auto-delete", True):
        if shared_name := optional(headers, "x-queue-name"):
            return Durable.named(shared_name)
        return Durable.of_topic(optional(headers, "destination") or "", optional(headers, "id") or "")
    if name:
        raise ClientError("a durable subscription needs a client-id on CONNECT")
    return None


def wants_json_maps(subscribe: Frame) -> bool:
    return (optional(subscribe.headers, "transformation") or "").lower() in (jms_map.JSON, "jms-json")


def wants_requeue(nack: Frame) -> bool:
    return flag(nack.headers, "requeue", default=True)


def wants_drain(unsubscribe: Frame) -> bool:
    return flag(unsubscribe.headers, "drain")


def _durable_for(
    destinations: tuple[Destination, ...], headers: Headers, client_id: str, longest: int
) -> Durable | None:
    if not all(destination.kind in (Kind.TOPIC, Kind.ADVISORY) for destination in destinations):
        # A client that speaks both dialects at once sends these for queues too, which are durable anyway.
        if first_of(headers, *_DURABLE_NAMES) and "durable" not in headers:
            raise ClientError("a durable subscription needs a topic; a queue is durable already")
        return None
    if len(first_of(headers, *_DURABLE_NAMES, "x-queue-name") or "") > longest:
        raise ClientError(f"the durable subscription's name is over {longest} characters (max_name_length)")
    durable = read_durable(headers, client_id)
    if not durable and optional(headers, "x-queue-name"):
        raise ClientError("x-queue-name on a topic needs durable:true and auto-delete:false")
    return durable


def _limits(headers: Headers) -> dict[str, int]:
    limits = {
        "max_length": number(headers, "x-max-length", least=1),
        "ttl": number(headers, "x-message-ttl", least=1),
    }
    return {name: min(value, 2**48) for name, value in limits.items() if value is not None}


def _stream_group(headers: Headers, destinations: tuple[Destination, ...], settings: Settings) -> str:
    streams = [destination for destination in destinations if destination.kind is Kind.STREAM]
    if len(streams) < len(destinations) and first_of(headers, "group", "offset", "x-stream-offset"):
        raise ClientError("group and offset are for streams, whose names begin with /stream/")
    if not all(Pattern(stream).is_literal for stream in streams):
        raise ClientError("a stream is subscribed to by its name, not by a wildcard")
    group = optional(headers, "group") or ""
    if len(group) > settings.max_name_length or not group.isprintable():
        raise ClientError(f"group must be printable, and at most {settings.max_name_length} characters")
    return group


def _entry_before(headers: Headers) -> str:
    """Where to begin in a stream, as the id after which to read. An offset names the first entry wanted."""
    name = "offset" if optional(headers, "offset") else "x-stream-offset"
    text = (optional(headers, name) or "next").lower()
    if text in ("next", "last"):
        return text
    if match := _ENTRY_ID.fullmatch("0" if text == "first" else text):
        time, sequence = int(match[1]), int(match[2] or 0)
    elif text.startswith("timestamp="):  # RabbitMQ's, in seconds
        time, sequence = 1000 * (number({name: text.removeprefix("timestamp=")}, name) or 0), 0
    else:
        try:
            time, sequence = moment(headers, name) or 0, 0
        except ClientError:
            raise ClientError(
                f"{name} must be first, next, an entry id or an ISO time, not {quoted(text)}"
            ) from None
    if sequence:
        return f"{time}-{sequence - 1}"
    return f"{time - 1}-{2**64 - 1}" if time else "0-0"


def _destination_options(destination: str) -> Headers:
    """`?consumer.x=y` after a name means the header `activemq.x:y`."""
    _, found, rest = destination.strip().partition(OPTIONS)
    pairs = parse_qsl(found[1:] + rest)
    return {name.replace("consumer.", "activemq.", 1): value for name, value in pairs if "consumer." in name}


def _ack_mode(headers: Headers) -> AckMode:
    text = optional(headers, "ack") or AckMode.AUTO
    try:
        return AckMode(text.lower())
    except ValueError:
        raise ClientError(f"ack must be auto, client or client-individual, not {quoted(text)}") from None


def _prefetch(headers: Headers, default: int) -> int:
    if (size := number(headers, "activemq.prefetchSize")) is not None:
        return min(size or 1, MOST_PREFETCH)  # 0 asks ActiveMQ for polling, which STOMP cannot do
    if (count := number(headers, "prefetch-count")) is not None:
        return min(count or MOST_PREFETCH, MOST_PREFETCH)  # 0 asks RabbitMQ for no limit
    return default


def _consumer_priority(headers: Headers) -> int:
    name = "activemq.priority" if "activemq.priority" in headers else "x-priority"
    return min(number(headers, name, least=-(2**31)) or 0, 2**31)


def _refuse_unsupported(headers: Headers, names: tuple[str, ...]) -> None:
    for name in names:
        if headers.get(name, "").strip().lower() not in ("", "false"):
            raise ClientError(f"the header {name!r} is not supported")
