"""The headers of SEND."""

from collections.abc import Callable

from broker.model.errors import ClientError
from broker.model.message import (
    GROUP_HEADER,
    HIGHEST_PRIORITY,
    LATEST_TIME,
    REPLACE_HEADER,
    USER_HEADER,
    Flag,
    Message,
    flags_for,
    now_ms,
)
from broker.model.schedule import FOREVER, Schedule, next_cron_time
from broker.stomp.dialects.unsupported import UNSUPPORTED, refuse_unsupported
from broker.stomp.headers import Headers, first_of, flag, number, optional
from frames import Frame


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


def read_delay(headers: Headers) -> int | None:
    """In ms. RabbitMQ marks a delay that has been served with a minus sign."""
    delays = number(headers, "AMQ_SCHEDULED_DELAY"), number(headers, "x-delay", least=-LATEST_TIME)
    given = [delay for delay in delays if delay is not None and delay >= 0]
    return given[0] or given[-1] if given else None


def _read_schedule(headers: Headers, message: Message) -> None:
    schedule = Schedule(
        at=number(headers, "AMQ_SCHEDULED_TIME") or 0,
        delay=read_delay(headers) or 0,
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
        message.flags |= flags_for(message.headers)


def _read_replace_id(headers: Headers, message: Message) -> None:
    message.headers.update({name: headers[name] for name in _REPLACE_IDS if name in headers})
    if replace_id := first_of(headers, *_REPLACE_IDS):
        message.headers[REPLACE_HEADER] = replace_id
        message.flags |= Flag.REPLACEABLE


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
    refuse_unsupported(headers)


_REPLACE_IDS = (REPLACE_HEADER, "_AMQ_LVQ_NAME")
_DEDUPE_IDS = ("dedupe-id", "_AMQ_DUPL_ID")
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
    **dict.fromkeys(_REPLACE_IDS, _read_replace_id),
    "broadcast": _read_broadcast,
    "x-max-length": _read_max_length,
    **dict.fromkeys(UNSUPPORTED, _refuse),
}
_HAS_A_READER = frozenset(_READERS)
_SPECIAL = _HAS_A_READER | {"transaction"}


def is_plain(headers: Headers) -> bool:
    """Whether a SEND's headers are all passed on as they are, and ask nothing of the broker."""
    return (
        _SPECIAL.isdisjoint(headers)
        and headers.get("persistent", "true") == "true"
        and "/temp-" not in headers.get("reply-to", "")
        and USER_HEADER not in "".join(headers)
    )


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
